"""The settings of training, and the ways a run can end."""

import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from qsweep.engines.registry import ENGINES, paper_budget
from qsweep.fields import Real, Section, to_choice, to_real, to_whole

AUTO = "auto"
MAX_STEPS, MAX_RATE = 10**18, 1e12
OUTCOMES = ("recovered", "overfit", "stalled", "oscillating", "diverged", "unfinished")
UNSTABLE = ("oscillating", "diverged")
CURVE_VALUES = ["time", "train_loss", "population_loss"]


def _to_engine(value: object) -> object:
    name = to_choice(value)
    if not isinstance(name, str) or name not in ENGINES:
        *others, last = map(repr, ENGINES)
        raise ValueError(f"must be {', '.join(others)} or {last}")
    return name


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
        raise ValueError("must be greater than 0 and at most 1e12, or 'auto'")
    return rate


class Training(Section):
    """How a student is trained. As with `Model`, these defaults can never change."""

    engine: Annotated[str, BeforeValidator(_to_engine)] = Field(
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
        "If left out, 1e15; `paper` for `gd-exact`, and 100,000 iterations for `erm`",
    )
    weight_decay: Real = Field(
        default=0.0, ge=0, le=1e12, description="λ: descent minimises E_n + λ·tr A"
    )
    max_time: Annotated[Real, Field(gt=0, le=1e30)] | None = Field(
        default=None, description="A budget in time, in place of `max_steps`"
    )

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if self.max_time is not None and self.max_steps is not None:
            raise ValueError("give max_steps or max_time, not both")
        if self.max_time is not None and not ENGINES[self.engine].timed:
            raise ValueError(f"{self.engine} has no time; limit its iterations with max_steps")
        return self

    def budget(self, d: int) -> int | None:
        """`max_steps` as a number, unless the budget is in time."""
        if self.max_time is not None:
            return None
        if isinstance(self.max_steps, int):
            return self.max_steps
        return paper_budget(d) if self.max_steps == "paper" else ENGINES[self.engine].budget(d)

    def steps(self, d: int, rate: float) -> int:
        """The budget in steps of this size: the fewest that reach `max_time`, if that is given."""
        reaching = min((self.max_time or 0.0) / rate * (1 - 1e-12), MAX_STEPS)
        return self.budget(d) or max(math.ceil(reaching), 1)
