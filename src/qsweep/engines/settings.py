"""The settings of training, and the ways a run can end."""

import math
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from qsweep.fields import Choice, Real, Section, to_choice, to_real, to_whole

AUTO = "auto"
MAX_STEPS, MAX_RATE = 10**18, 1e12
OUTCOMES = ("recovered", "overfit", "stalled", "oscillating", "diverged", "unfinished")
UNSTABLE = ("oscillating", "diverged")


def paper_budget(d: int) -> int:
    """2·log₂(d)·10⁷ steps (B.2), with d = 1 given the budget of d = 2."""
    return round(2e7 * math.log2(max(d, 2)))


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

    engine: Annotated[Literal["gd", "gd-exact", "flow"], Choice] = Field(
        default="gd",
        description="`gd`: descent, leaping where that gives the same answer. "
        "`gd-exact`: every step. `flow`: the limit η → 0",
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
        "If left out, 1e15, or `paper` for `gd-exact`",
    )
    weight_decay: Real = Field(
        default=0.0, ge=0, le=1e12, description="λ: descent minimises E_n + λ·tr A"
    )

    def budget(self, d: int) -> int:
        """`max_steps` as a number."""
        if isinstance(self.max_steps, int):
            return self.max_steps
        on_paper = self.max_steps == "paper" or self.engine == "gd-exact"
        return paper_budget(d) if on_paper else 10**15
