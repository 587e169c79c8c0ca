"""The training settings, the table of engines and their traits, and the outcomes of a run.

An engine is what a user picks with the setting `engine`, such as `gd` or `erm`. This module
describes the engines without loading their solvers, so it does not import numba.
"""

import contextlib
import math
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from qsweep._util.errors import QsweepError
from qsweep._util.settings_validation import Real, Section, to_choice, to_real, to_whole
from qsweep.model.model_settings import Ensemble, Samples
from qsweep.model.sensing import RANK_ONE
from qsweep.plugins.config_keys import Value
from qsweep.plugins.plugin_registry import REGISTERED, PluginUse, bind, to_name


def paper_budget(d: int) -> int:
    """Return the paper's budget of descent steps in dimension d, which is 2·log₂(d)·10⁷.

    The formula is from the paper's appendix B.2. It gives 0 at d = 1, which therefore gets the
    budget of d = 2.
    """
    return round(2e7 * math.log2(max(d, 2)))


class Engine(NamedTuple):
    """The traits of a training engine, which are known without loading its solver.

    The defaults describe plain gradient descent that takes every step.

    Attributes:
        summary: A few words on the engine, for the config's reference and help.
        budget: Gives the default `max_steps` in dimension d.
        timed: Whether time is learning rate × steps. If not, the engine has no learning rate, and
            its time counts iterations.
        flows: Whether it integrates in continuous time, and so can stop between whole steps.
        takes: The optional training keys that it accepts, such as `batch_size`.
        adaptive: Whether it treats each weight separately, as Adam does. Rotating or merging the
            hidden units would then change the run.
        runs_on_gpu: Whether its solver also works on PyTorch's tensors.
        bayesian: Whether it estimates the teacher under a Gaussian prior, and minimises no loss.
        has_weights: Whether it gives the weights W, and not only the student A = WᵀW.
        wakes_units: Whether it may move a hidden unit whose weights are all zero.
        whitens: Whether it may work on whitened inputs, because its answer does not depend on the
            inputs' coordinates.
    """

    summary: str
    budget: Callable[[int], int] = paper_budget
    timed: bool = True
    flows: bool = False
    takes: tuple[str, ...] = ()
    adaptive: bool = False
    runs_on_gpu: bool = False
    bayesian: bool = False
    has_weights: bool = True
    wakes_units: bool = False
    whitens: bool = False


ENGINES = {
    "gd": Engine(
        summary="gradient descent, which leaps over steps where that gives the same answer",
        budget=lambda d: 10**15,
    ),
    "gd-exact": Engine(
        summary="gradient descent, with every step taken",
    ),
    "flow": Engine(
        summary="gradient flow, the limit of descent as the learning rate goes to 0",
        budget=lambda d: 10**15,
        flows=True,
        runs_on_gpu=True,
    ),
    "erm": Engine(
        summary="direct minimisation of training loss plus weight decay, at the student's width",
        budget=lambda d: 100_000,
        timed=False,
        runs_on_gpu=True,
        whitens=True,
    ),
    "amp": Engine(
        summary="approximate message passing, the Bayes-optimal estimate of a Gaussian teacher",
        budget=lambda d: 2000,
        timed=False,
        runs_on_gpu=True,
        bayesian=True,
        has_weights=False,
    ),
    "sgd": Engine(
        summary="stochastic gradient descent, with optional momentum",
        budget=lambda d: 10**7,
        takes=("batch_size", "online", "momentum", "temperature"),
    ),
    "adam": Engine(
        summary="the Adam optimiser, with β = (0.9, 0.999) and ε = 1e-8",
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
# `sgd` at a temperature above 0, whose noise moves even a hidden unit that is zero.
LANGEVIN = ENGINES["sgd"]._replace(wakes_units=True)
_ESTIMATOR = Engine(
    summary="a user's estimator",
    budget=lambda d: 1,
    timed=False,
    has_weights=False,
)


def traits_of(engine: str | PluginUse) -> Engine:
    """Return the traits of a built-in engine, or of an optimiser or estimator plugin.

    Args:
        engine: The value of the setting `engine`.
    """
    if not isinstance(engine, PluginUse):
        return ENGINES[engine]
    stored = engine.traits
    if engine.kind == REGISTERED:  # a user's engine in a store of format 3, which can only be read
        timed, flows, adaptive = (flag in stored for flag in ("timed", "flows", "adaptive"))
        return Engine("a stored engine", timed=timed, flows=flows, adaptive=adaptive, takes=stored)
    if engine.kind == "estimator":
        return _ESTIMATOR
    return _OPTIMISER._replace(takes=_OPTIMISER.takes + stored)


AUTO = "auto"
LOSSES = SQUARE, NORMALISED, AMPLITUDE = "square", "normalised", "amplitude"
SPHERE, _LOSS_OFFSET = "sphere", 0.1  # a value of `constraint`, and the default of `loss_offset`
MAX_STEPS, MAX_RATE = 10**18, 1e30  # the largest `max_steps` and `learning_rate` that are accepted
PAPER_RATE, PAPER_THRESHOLD = 0.003, 1e-5  # the paper's learning rate and loss threshold
# The ways in which a run can end. "When a run stops" in docs/science/methods.md gives their tests.
OUTCOMES = ("recovered", "overfit", "stalled", "oscillating", "diverged", "unfinished")
UNSTABLE = ("oscillating", "diverged")
CURVE_VALUES = ["time", "train_loss", "population_loss"]  # the columns of a run's loss curve


def _to_engine(value: object) -> str | PluginUse:
    return to_name("engine", ENGINES, value)


def _to_loss(value: object) -> str | PluginUse:
    return to_name("loss", LOSSES, "normalised" if to_choice(value) == "normalized" else value)


def _to_constraint(value: object) -> object:
    return "none" if value is None else to_choice(value)


def _to_budget(value: object) -> object:
    """Parse the setting `max_steps` into None, "paper" or a whole number of steps."""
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
    """Parse the setting `learning_rate` into "auto" or a positive number."""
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
    """Turn a `batch_size` of "n", the whole training set, into None, and pass on other values."""
    return None if to_choice(value) == "n" else value


def default_rate(engine: Engine) -> float | str:
    """Return the learning rate that an engine takes if the user gives none.

    That is "auto" for an engine whose steps are unstable above some rate, as those of gradient
    descent are, and the paper's 0.003 for any other.

    Args:
        engine: The engine's traits.
    """
    return AUTO if engine.timed and not (engine.adaptive or engine.flows) else PAPER_RATE


class Training(Section):
    """The settings of training: the engine, its learning rate and budget, and the loss."""

    engine: Annotated[str | PluginUse, PlainValidator(_to_engine)] = Field(
        default="gd",
        description="The algorithm that trains the student. "
        + ". ".join(f"`{name}`: {engine.summary}" for name, engine in ENGINES.items()),
    )
    learning_rate: Annotated[float | Literal["auto"], BeforeValidator(_to_rate)] = Field(
        default="auto",
        description="The learning rate η. Time is η × steps. `auto` finds a stable rate for each "
        "run. If left out, it is 0.003 for `adam`, for your own optimisers and for `flow`, which "
        "uses it only to convert steps to time",
    )
    threshold: Real = Field(
        default=PAPER_THRESHOLD,
        ge=0,
        description="The loss threshold: a run has recovered the teacher, and stops, when its "
        "population loss falls below this value. With 0, no run stops that way. If left out or "
        "`auto`, it is [scaled](../science/model.md#the-default-threshold) for an unusually "
        "large or small teacher",
    )
    max_steps: Annotated[int | Literal["paper"] | None, BeforeValidator(_to_budget)] = Field(
        default=None,
        description="The most steps that a run may take, up to 1e18, counting those that it leaps "
        "over. 0 only evaluates the start, and `paper` means 2·log₂(d)·10⁷. If left out, it is "
        "1e15 for `gd` and `flow`, `paper` for `gd-exact`, 1e7 for `sgd` and `adam`, 100,000 "
        "iterations for `erm` and 2,000 for `amp`",
    )
    weight_decay: Real = Field(
        default=0.0,
        ge=0,
        le=1e30,
        description="The weight decay λ. Training minimises the training loss plus λ·tr A, where "
        "A is the student's matrix. A value like `0.5/n` is divided by each run's number of "
        "samples",
    )
    max_time: Annotated[Real, Field(gt=0, le=1e50)] | None = Field(
        default=None,
        description="The longest that a run may train, as a time (learning rate × steps). Give it "
        "in place of `max_steps`",
    )
    batch_size: Annotated[Samples | None, BeforeValidator(_to_batch)] = Field(
        default=None,
        description="The number of samples in each step of `sgd` or `adam`. If it is left out or "
        "above n, a step uses all n",
    )
    online: bool = Field(
        default=False,
        description="Whether each step of `sgd` or `adam` draws fresh samples. `batch_size` may "
        "then exceed n",
    )
    momentum: Real = Field(
        default=0.0,
        ge=0,
        lt=1,
        description="The momentum of `sgd`. Each step follows the velocity v ← momentum·v + g, "
        "where g is the gradient",
    )
    loss: Annotated[str | PluginUse, PlainValidator(_to_loss)] = Field(
        default=SQUARE,
        description="The loss of one sample, whose mean is the training loss. `square` is half "
        "the squared error. [`normalised`](../science/landscape.md#losses-the-sphere-and-noise) "
        "gives large labels less weight, and `amplitude` compares square roots",
    )
    loss_offset: Real = Field(
        default=_LOSS_OFFSET,
        ge=1e-6,
        le=1e6,
        description="For `loss: normalised`, the constant c that is added to a label's relative "
        "size before the loss is divided by it",
    )
    constraint: Annotated[Literal["none", "sphere"], BeforeValidator(_to_constraint)] = Field(
        default="none",
        description="A constraint on the student during training. `sphere` holds the trace of its "
        "matrix equal to the teacher's",
    )
    temperature: Real = Field(
        default=0.0,
        ge=0,
        le=1e30,
        description="The temperature of the Langevin noise, which is Gaussian noise that `sgd` "
        "adds to the weights at each step",
    )

    weight_decay_times_n: Real = Field(
        default=0.0,
        ge=0,
        le=1e30,
        description="The weight decay multiplied by the number of samples, in place of "
        "`weight_decay`. `weight_decay: 0.5/n` sets this to 0.5",
    )

    @model_validator(mode="before")
    @classmethod
    def _with_plugins_and_defaults(cls, values: object) -> object:
        """Prepare the raw settings for validation.

        Plugins are bound to their arguments, `threshold: auto` is treated as if it were left out,
        a weight decay like "0.5/n" becomes `weight_decay_times_n`, and the engine's default
        learning rate is filled in.
        """
        values = bind(values, Training.model_fields)
        if not isinstance(values, Mapping):
            return values
        given = dict(values)
        if isinstance(threshold := given.get("threshold"), str) and to_choice(threshold) == AUTO:
            del given["threshold"]
        decay = given.get("weight_decay")
        if isinstance(decay, str) and (over_n := re.fullmatch(r"(.*?) */ *n", decay.strip())):
            try:
                given |= {"weight_decay": 0.0, "weight_decay_times_n": to_real(over_n[1])}
            except ValueError:
                raise QsweepError(
                    f"weight_decay: must be a number, or like 0.5/n (got {decay!r})"
                ) from None
        with contextlib.suppress(ValueError):  # the field itself reports an unknown engine
            rate = default_rate(traits_of(_to_engine(given.get("engine", "gd"))))
            if rate != AUTO:
                given.setdefault("learning_rate", rate)
        return given

    @model_validator(mode="after")
    def _supported(self) -> Self:
        """Refuse settings that the chosen engine or loss does not support."""
        engine = self.traits
        for key in ("batch_size", "online", "momentum", "temperature"):
            if getattr(self, key) and key not in engine.takes:
                supporting = " and ".join(name for name in ENGINES if key in ENGINES[name].takes)
                raise ValueError(
                    f"{key} is for {supporting}, and engine {self.engine} has none; remove "
                    f"{key}, or change the engine"
                )
        if self.loss_offset != _LOSS_OFFSET and self.loss != "normalised":
            raise ValueError(
                f"loss_offset is for loss: normalised, not {self.loss}; remove loss_offset, or "
                "change the loss"
            )
        if self.weight_decay and self.weight_decay_times_n:
            raise ValueError("give weight_decay or weight_decay_times_n, not both")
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
        """Refuse `max_time` together with `max_steps`, or for an engine that has no time."""
        if self.max_time is not None and self.max_steps is not None:
            raise ValueError("give max_steps or max_time, not both")
        if self.max_time is not None and not self.traits.timed:
            raise ValueError(f"{self.engine} has no time; limit its iterations with max_steps")
        return self

    @property
    def traits(self) -> Engine:
        """The traits of the chosen engine, which for `sgd` depend on the temperature."""
        return LANGEVIN if self.temperature and self.engine == "sgd" else traits_of(self.engine)

    @property
    def engine_kind(self) -> str:
        """The name of the built-in engine or, for a plugin, "optimiser" or "estimator"."""
        return self.engine.kind if isinstance(self.engine, PluginUse) else self.engine

    @property
    def observable_arguments(self) -> dict[str, Value]:
        """The arguments of the recorded observable plugins. Only an `Observed` has any."""
        return {}

    @property
    def uses_rate(self) -> bool:
        """Whether the learning rate changes the engine's steps, and not only their times."""
        if isinstance(self.engine, PluginUse) and self.engine.kind == "optimiser":
            return "learning_rate" in self.engine.traits
        return self.traits.timed and not self.traits.flows

    @property
    def is_ordinary(self) -> bool:
        """Whether a built-in engine trains on the square loss, with no sphere or temperature."""
        plain = (self.loss, self.constraint, self.temperature) == (SQUARE, "none", 0)
        return plain and not isinstance(self.engine, PluginUse)

    @property
    def decays(self) -> bool:
        """Whether there is any weight decay."""
        return bool(self.weight_decay or self.weight_decay_times_n)

    def at(self, n: int) -> Self:
        """Return the settings of a run on n samples, in which the weight decay is a number."""
        if not self.weight_decay_times_n:
            return self
        decay = self.weight_decay_times_n / n
        return self.model_copy(update={"weight_decay": decay, "weight_decay_times_n": 0.0})

    def obstacle(self, ensemble: Ensemble) -> str | None:
        """Return a message that says why these settings cannot train this model, or None."""
        if self.loss == "amplitude" and ensemble.sensing != RANK_ONE:
            return (
                "loss: amplitude takes square roots of the predictions, so it is for "
                f"{RANK_ONE} sensing; use loss: square or normalised"
            )
        if not self.traits.bayesian:
            return None
        if ensemble.field != "real":
            return f"{self.engine} is for real signals, not field: complex; use erm or flow"
        if not ensemble.wishart:
            return (
                f"{self.engine} has the Gaussian teacher as its prior, so it takes no other "
                "teacher, spectrum, spectrum_exponent or teacher_norm; use erm or flow"
            )
        if not ensemble.isotropic:
            return (
                f"{self.engine} is for Gaussian inputs that are isotropic, under a built-in "
                "sensing; use erm or flow"
            )
        if self.decays or ensemble.starts > 1 or self.loss != SQUARE:
            return (
                f"{self.engine} minimises nothing, so it takes no weight_decay, starts or loss; "
                "use erm or flow"
            )
        return None

    def batch(self, n: int) -> int:
        """Return the number of samples in one step's batch, for a training set of n samples."""
        size = self.batch_size or n
        return size if self.online else min(size, n)

    def budget(self, d: int) -> int | None:
        """Return a run's budget of steps in dimension d, or None if `max_time` is set."""
        if self.max_time is not None:
            return None
        if isinstance(self.max_steps, int):
            return self.max_steps
        return paper_budget(d) if self.max_steps == "paper" else self.traits.budget(d)

    def steps(self, d: int, rate: float) -> int:
        """Return the most steps that a run may take in dimension d, at the learning rate `rate`.

        If the budget is given as `max_time`, this is the fewest steps that reach that time.
        """
        to_max_time = min((self.max_time or 0.0) / rate * (1 - 1e-12), MAX_STEPS)
        return max(math.ceil(to_max_time), 1) if (budget := self.budget(d)) is None else budget


class Observed(Training):
    """Training settings that also hold the arguments of the recorded observable plugins.

    Those arguments are part of a run's identity, so a sweep can vary them like any other setting.
    """

    observing: tuple[tuple[str, Value], ...]  # each argument's name and value

    @property
    def observable_arguments(self) -> dict[str, Value]:
        return dict(self.observing)
