"""What is known of each engine without loading it. Nothing here imports numba.

The settings of training, and the ways a run can end.
"""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from qsweep._util.validation import Real, Section, to_choice, to_real, to_whole
from qsweep.model.model_settings import Ensemble, Samples
from qsweep.model.sensing import RANK_ONE
from qsweep.plugins.config_keys import Value
from qsweep.plugins.plugin_registry import REGISTERED, PluginUse, bind, to_name


def paper_budget(d: int) -> int:
    """2·log₂(d)·10⁷ steps (B.2), with d = 1 given the budget of d = 2."""
    return round(2e7 * math.log2(max(d, 2)))


class Engine(NamedTuple):
    """The defaults suit a method that takes every step."""

    summary: str
    budget: Callable[[int], int] = paper_budget  # `max_steps` at a given d, if that is left out
    timed: bool = True  # if not, it has no learning rate, and its clock counts iterations
    flows: bool = False  # it can stop at any time, and not only after whole steps
    takes: tuple[str, ...] = ()  # of the `training` keys that only some engines have
    adaptive: bool = False  # it treats each weight apart, so no rotation or merger of units is free
    runs_on_gpu: bool = False  # its solver works on PyTorch's tensors too
    bayesian: bool = False  # it estimates A* under the Gaussian prior, and minimises nothing
    has_weights: bool = True  # if not, it gives A alone
    wakes_units: bool = False  # it may move a hidden unit that is zero
    whitens: bool = False  # its answer does not depend on the inputs' coordinates, so it picks them


ENGINES = {
    "gd": Engine(
        summary="descent, leaping where that gives the same answer",
        budget=lambda d: 10**15,
    ),
    "gd-exact": Engine(
        summary="every step",
    ),
    "flow": Engine(
        summary="the limit η → 0",
        budget=lambda d: 10**15,
        flows=True,
        runs_on_gpu=True,
    ),
    "erm": Engine(
        summary="the minimiser of E_n + λ·tr A at the student's width",
        budget=lambda d: 100_000,
        timed=False,
        runs_on_gpu=True,
        whitens=True,
    ),
    "amp": Engine(
        summary="message passing, the Bayes-optimal estimate of a Gaussian teacher",
        budget=lambda d: 2000,
        timed=False,
        runs_on_gpu=True,
        bayesian=True,
        has_weights=False,
    ),
    "sgd": Engine(
        summary="steps on batches, with momentum",
        budget=lambda d: 10**7,
        takes=("batch_size", "online", "momentum", "temperature"),
    ),
    "adam": Engine(
        summary="Adam, with β = (0.9, 0.999) and ε = 1e-8",
        budget=lambda d: 10**7,
        takes=("batch_size", "online"),
        adaptive=True,
    ),
}

_OPTIMISER = Engine(
    summary="a user's optimiser",
    budget=lambda d: 10**7,
    takes=("batch_size", "online"),
    adaptive=True,
    wakes_units=True,
)
LANGEVIN = ENGINES["sgd"]._replace(wakes_units=True)
_ESTIMATOR = Engine(
    summary="a user's estimator",
    budget=lambda d: 1,
    timed=False,
    has_weights=False,
)


def traits_of(engine: str | PluginUse) -> Engine:
    """Return what is known of a built-in engine, or of a user's optimiser or estimator.

    Args:
        engine: The value of the setting `engine`.
    """
    if not isinstance(engine, PluginUse):
        return ENGINES[engine]
    stored = engine.traits
    if engine.kind == REGISTERED:
        timed, flows, adaptive = (flag in stored for flag in ("timed", "flows", "adaptive"))
        return Engine("a stored engine", timed=timed, flows=flows, adaptive=adaptive, takes=stored)
    if engine.kind == "estimator":
        return _ESTIMATOR
    return _OPTIMISER._replace(takes=_OPTIMISER.takes + stored)


AUTO = "auto"
LOSSES = SQUARE, NORMALISED, AMPLITUDE = "square", "normalised", "amplitude"
SPHERE, _LOSS_OFFSET = "sphere", 0.1
MAX_STEPS, MAX_RATE = 10**18, 1e30
PAPER_RATE, PAPER_THRESHOLD = 0.003, 1e-5
OUTCOMES = ("recovered", "overfit", "stalled", "oscillating", "diverged", "unfinished")
UNSTABLE = ("oscillating", "diverged")
CURVE_VALUES = ["time", "train_loss", "population_loss"]


def _to_engine(value: object) -> str | PluginUse:
    return to_name("engine", ENGINES, value)


def _to_loss(value: object) -> str | PluginUse:
    return to_name("loss", LOSSES, "normalised" if to_choice(value) == "normalized" else value)


def _to_constraint(value: object) -> object:
    return "none" if value is None else to_choice(value)


def _to_budget(value: object) -> object:
    if value is None or to_choice(value) == "paper":
        return to_choice(value)
    try:
        steps = to_whole(value)
    except ValueError:
        steps = -1
    if not 0 <= steps <= MAX_STEPS:
        raise ValueError("must be 'paper' or a whole number from 0 to 1e18")
    return steps


def _to_rate(value: object) -> object:
    if to_choice(value) == AUTO:
        return AUTO
    try:
        rate = to_real(value)
    except ValueError as error:
        raise ValueError(f"{error}, or 'auto'") from None
    if not 0 < rate <= MAX_RATE:
        raise ValueError("must be greater than 0 and at most 1e30, or 'auto'")
    return rate


def _to_batch(value: object) -> object:
    return None if to_choice(value) == "n" else value


def default_rate(engine: Engine) -> float | str:
    """`auto` for an engine that has a limit of stability, and else the paper's rate.

    Args:
        engine: What is known of the engine.
    """
    return AUTO if engine.timed and not (engine.adaptive or engine.flows) else PAPER_RATE


class Training(Section):
    """How a student is trained."""

    engine: Annotated[str | PluginUse, PlainValidator(_to_engine)] = Field(
        default="gd",
        description=". ".join(f"`{name}`: {engine.summary}" for name, engine in ENGINES.items()),
    )
    learning_rate: Annotated[float | Literal["auto"], BeforeValidator(_to_rate)] = Field(
        default="auto",
        description="η; time is η × steps. `auto`: a rate that is stable for each instance. "
        "If it is left out, `adam` and your own optimisers take 0.003, and so does `flow`, for "
        "which it only sets the clock",
    )
    threshold: Real = Field(
        default=PAPER_THRESHOLD,
        ge=0,
        description="A run has recovered when its population loss is below this; 0 never stops it. "
        "If left out or `auto`, it is [scaled](model.md#the-default-threshold) for a teacher of "
        "unusual size",
    )
    max_steps: Annotated[int | Literal["paper"] | None, BeforeValidator(_to_budget)] = Field(
        default=None,
        description="Descent steps, leapt or taken, up to 1e18; 0 scores the start; `paper` is "
        "2·log₂(d)·10⁷. If left out, 1e15; `paper` for `gd-exact`, 1e7 for `sgd` and `adam`, "
        "100,000 iterations for `erm` and 2,000 for `amp`",
    )
    weight_decay: Real = Field(
        default=0.0, ge=0, le=1e30, description="λ: descent minimises E_n + λ·tr A"
    )
    max_time: Annotated[Real, Field(gt=0, le=1e50)] | None = Field(
        default=None, description="A budget in time, in place of `max_steps`"
    )
    batch_size: Annotated[Samples | None, BeforeValidator(_to_batch)] = Field(
        default=None,
        description="For `sgd` and `adam`: the samples in a step. If left out or above n, all n",
    )
    online: bool = Field(
        default=False, description="For `sgd` and `adam`: every batch is fresh data, of any size"
    )
    momentum: Real = Field(default=0.0, ge=0, lt=1, description="For `sgd`: v ← momentum·v + g")
    loss: Annotated[str | PluginUse, PlainValidator(_to_loss)] = Field(
        default=SQUARE,
        description="Each sample's share of E_n: `square`, which is r²/2, or [`normalised` or "
        "`amplitude`](landscape.md#losses-the-sphere-and-noise)",
    )
    loss_offset: Real = Field(
        default=_LOSS_OFFSET, ge=1e-6, le=1e6, description="c, for `loss: normalised`"
    )
    constraint: Annotated[Literal["none", "sphere"], BeforeValidator(_to_constraint)] = Field(
        default="none", description="`sphere` holds tr A at tr A*"
    )
    temperature: Real = Field(
        default=0.0, ge=0, le=1e30, description="For `sgd`: T, of Langevin noise on the weights"
    )

    @model_validator(mode="before")
    @classmethod
    def _with_pieces_and_defaults(cls, values: object) -> object:
        values = bind(values, Training.model_fields)
        if not isinstance(values, Mapping):
            return values
        given = dict(values)
        if isinstance(threshold := given.get("threshold"), str) and to_choice(threshold) == AUTO:
            del given["threshold"]
        with contextlib.suppress(ValueError):  # the field itself reports an unknown engine
            rate = default_rate(traits_of(_to_engine(given.get("engine", "gd"))))
            if rate != AUTO:
                given.setdefault("learning_rate", rate)
        return given

    @model_validator(mode="after")
    def _supported(self) -> Self:
        engine = self.traits
        for key in ("batch_size", "online", "momentum", "temperature"):
            if getattr(self, key) and key not in engine.takes:
                able = " and ".join(name for name in ENGINES if key in ENGINES[name].takes)
                raise ValueError(f"{key} is for {able}, and engine {self.engine} has none")
        if self.loss_offset != _LOSS_OFFSET and self.loss != "normalised":
            raise ValueError(f"loss_offset is for loss: normalised, not {self.loss}")
        if self.constraint == SPHERE and not engine.timed:
            raise ValueError(
                f"{self.engine} takes no steps that can be held to the sphere; use flow or gd"
            )
        if self.learning_rate == AUTO and engine.adaptive:
            raise ValueError(
                f"learning_rate: auto finds a stable rate, and {self.engine} has no limit of "
                "stability; give a number, such as 0.001"
            )
        return self

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if self.max_time is not None and self.max_steps is not None:
            raise ValueError("give max_steps or max_time, not both")
        if self.max_time is not None and not self.traits.timed:
            raise ValueError(f"{self.engine} has no time; limit its iterations with max_steps")
        return self

    @property
    def traits(self) -> Engine:
        return LANGEVIN if self.temperature and self.engine == "sgd" else traits_of(self.engine)

    @property
    def engine_kind(self) -> str:
        """The name of a built-in engine, or else "optimiser" or "estimator"."""
        return self.engine.kind if isinstance(self.engine, PluginUse) else self.engine

    @property
    def observable_arguments(self) -> dict[str, Value]:
        return {}

    @property
    def uses_rate(self) -> bool:
        """Whether the learning rate changes the engine's steps, and not only its clock."""
        if isinstance(self.engine, PluginUse) and self.engine.kind == "optimiser":
            return "learning_rate" in self.engine.traits
        return self.traits.timed and not self.traits.flows

    @property
    def is_ordinary(self) -> bool:
        """Whether one of our engines minimises the square loss, with free weights and no noise."""
        plain = (self.loss, self.constraint, self.temperature) == (SQUARE, "none", 0)
        return plain and not isinstance(self.engine, PluginUse)

    def obstacle(self, ensemble: Ensemble) -> str | None:
        """Why the engine cannot train on this model, if it cannot."""
        if self.loss == "amplitude" and ensemble.sensing != RANK_ONE:
            return (
                f"loss: amplitude takes roots, so it is for {RANK_ONE} sensing; use loss: square "
                "or normalised"
            )
        if not self.traits.bayesian:
            return None
        if not ensemble.wishart:
            return (
                f"{self.engine} has the Gaussian teacher as its prior, so it takes no other "
                "teacher, spectrum, spectrum_exponent or teacher_norm; use erm or flow"
            )
        if not ensemble.isotropic:
            return (
                f"{self.engine} is for Gaussian inputs that are isotropic, and our sensings; use "
                "erm or flow"
            )
        if self.weight_decay or ensemble.starts > 1 or self.loss != SQUARE:
            return (
                f"{self.engine} minimises nothing, so it takes no weight_decay, starts or loss; "
                "use erm or flow"
            )
        return None

    def batch(self, n: int) -> int:
        """The samples in a step."""
        size = self.batch_size or n
        return size if self.online else min(size, n)

    def budget(self, d: int) -> int | None:
        """`max_steps` as a number, unless the budget is in time."""
        if self.max_time is not None:
            return None
        if isinstance(self.max_steps, int):
            return self.max_steps
        return paper_budget(d) if self.max_steps == "paper" else self.traits.budget(d)

    def steps(self, d: int, rate: float) -> int:
        """The budget in steps of this size: the fewest that reach `max_time`, if that is given."""
        reaching = min((self.max_time or 0.0) / rate * (1 - 1e-12), MAX_STEPS)
        return max(math.ceil(reaching), 1) if (budget := self.budget(d)) is None else budget


class Observed(Training):
    """With the arguments of the observables that it records, which tell runs apart as axes do."""

    observing: tuple[tuple[str, Value], ...]

    @property
    def observable_arguments(self) -> dict[str, Value]:
        return dict(self.observing)
