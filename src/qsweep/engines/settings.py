"""The settings of training, and the ways a run can end."""

import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from qsweep.engines.registry import ENGINES, Engine, paper_budget, traits_of
from qsweep.fields import Real, Section, to_choice, to_real, to_whole
from qsweep.model.settings import Ensemble, Samples, one_of
from qsweep.pieces.keys import Value
from qsweep.pieces.registry import Use, bind, to_name

AUTO, SQUARE = "auto", "square"
LOSSES = (SQUARE,)
MAX_STEPS, MAX_RATE = 10**18, 1e30
OUTCOMES = ("recovered", "overfit", "stalled", "oscillating", "diverged", "unfinished")
UNSTABLE = ("oscillating", "diverged")
CURVE_VALUES = ["time", "train_loss", "population_loss"]


def _to_engine(value: object) -> str | Use:
    return to_name("engine", ENGINES, value)


def _to_budget(value: object) -> object:
    if value is None or to_choice(value) == "paper":
        return to_choice(value)
    try:
        steps = to_whole(value)
    except ValueError:
        steps = 0
    if not 1 <= steps <= MAX_STEPS:
        raise ValueError("must be 'paper' or a whole number from 1 to 1e18")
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


class Training(Section):
    """How a student is trained. As with `Model`, these defaults can never change."""

    engine: Annotated[str | Use, PlainValidator(_to_engine)] = Field(
        default="gd",
        description=". ".join(f"`{name}`: {engine.summary}" for name, engine in ENGINES.items()),
    )
    learning_rate: Annotated[float | Literal["auto"], BeforeValidator(_to_rate)] = Field(
        default=0.003,
        description="η; time is η × steps. `auto`: a rate that is stable for each instance",
    )
    threshold: Real = Field(
        default=1e-5,
        ge=0,
        description="A run has recovered when its population loss is below this; 0 never stops it",
    )
    max_steps: Annotated[int | Literal["paper"] | None, BeforeValidator(_to_budget)] = Field(
        default=None,
        description="Descent steps, leapt or taken, up to 1e18; `paper` is 2·log₂(d)·10⁷. "
        "If left out, 1e15; `paper` for `gd-exact`, 1e7 for `sgd` and `adam`, 100,000 "
        "iterations for `erm` and 2,000 for `amp`",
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
    loss: Annotated[str | Use, one_of("loss", LOSSES)] = Field(
        default=SQUARE, description="Each sample's share of E_n. `square`: r²/2"
    )

    @model_validator(mode="before")
    @classmethod
    def _with_pieces(cls, values: object) -> object:
        return bind(values, Training.model_fields)

    @model_validator(mode="after")
    def _supported(self) -> Self:
        engine = self.traits
        for key in ("batch_size", "online", "momentum"):
            if getattr(self, key) and key not in engine.takes:
                able = " and ".join(name for name in ENGINES if key in ENGINES[name].takes)
                raise ValueError(f"{key} is for {able}, and engine {self.engine} has none")
        if self.learning_rate == AUTO and engine.adaptive:
            raise ValueError(
                f"learning_rate: auto finds a stable rate, and {self.engine} has no limit of "
                "stability; give a number, such as 0.001"
            )
        if self.learning_rate == AUTO and self.online:
            raise ValueError(
                "learning_rate: auto judges by the training set, which online steps never see; "
                "give a number"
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
        return traits_of(self.engine)

    @property
    def observable_arguments(self) -> dict[str, Value]:
        return {}

    @property
    def has_own_pieces(self) -> bool:
        return isinstance(self.engine, Use) or isinstance(self.loss, Use)

    def obstacle(self, ensemble: Ensemble) -> str | None:
        """Why the engine cannot train on this model, if it cannot."""
        if not self.traits.bayesian:
            return None
        if not ensemble.wishart:
            return (
                f"{self.engine} has the Gaussian teacher as its prior, so it takes no other "
                "teacher, spectrum, spectrum_exponent or teacher_norm"
            )
        if not ensemble.isotropic:
            return f"{self.engine} is for Gaussian inputs that are isotropic, and our sensings"
        if self.weight_decay or ensemble.starts > 1 or self.loss != SQUARE:
            return f"{self.engine} minimises nothing, so it takes no weight_decay, starts or loss"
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
        return self.budget(d) or max(math.ceil(reaching), 1)


class Observed(Training):
    """With the arguments of the observables that it records, which tell runs apart as axes do."""

    observing: tuple[tuple[str, Value], ...]

    @property
    def observable_arguments(self) -> dict[str, Value]:
        return dict(self.observing)
