"""The config's section `fit`: the settings with which thresholds are estimated from runs."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep._util.settings_validation import Real, Section, Whole

# The columns of `runs` that a run may lack because of how it went. It then fails a test of them.
_OPTIONAL = ("time", "late_slope", "stable_learning_rate", "best_loss", "best_time")


class Success(Section):
    """The config key `fit.success`: a user's own test, on the table `runs`, of which runs succeed.

    With both bounds, the value must lie between them.
    """

    column: str
    below: Real | None = None
    above: Real | None = None

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.below is None and self.above is None:
            raise ValueError("give a bound, as in {column: mse, below: 1e-3}")
        if self.below is not None and self.above is not None and self.below <= self.above:
            raise ValueError(f"no value is both below {self.below:g} and above {self.above:g}")
        return self

    def __str__(self) -> str:
        bounds = {"above": self.above, "below": self.below}
        words = [f"{side} {bound:.12g}" for side, bound in bounds.items() if bound is not None]
        return f"{self.column} {' and '.join(words)}"

    def met_by(self, values: Array, diverged: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return whether each run succeeds. A run that diverged never does.

        Args:
            values: Each run's value in the tested column, with NaN for none.
            diverged: Whether each run diverged.

        Raises:
            QsweepError: If a run lacks a value that it should have.
        """
        if self.column not in _OPTIONAL and (missing := (np.isnan(values) & ~diverged).sum()):
            raise QsweepError(
                f"fit.success tests {self.column}, which is missing or NaN for {missing:,} runs "
                "that did not diverge. Test another column or, if an earlier release stored those "
                "runs without it, delete their folders in the store to compute them again"
            )
        below = self.below is None or values < self.below
        above = self.above is None or values > self.above
        return np.asarray(~diverged & below & above)


class Fit(Section):
    """The settings with which the threshold α_c and its intervals are estimated from runs.

    Changing them needs no new runs, except that `confidence` and `success` affect which runs a
    search for a `precision` asks for.
    """

    confidence: Real = Field(
        default=0.95, gt=0, lt=1, description="The confidence level of all intervals"
    )
    min_recovered: Real = Field(
        default=0.7,
        ge=0.5,
        le=1,
        description="The least share of seeds that must recover at a sample ratio α, for that α "
        "to enter the paper's fit (`alpha_c_plain`). A value above 0.7 applies to the calibrated "
        "fit (`alpha_c`) too",
    )
    bootstrap: Whole = Field(
        default=400,
        ge=0,
        le=100_000,
        description="The number of times that the seeds are resampled for the bootstrap interval "
        "on `alpha_c`. 0 skips that interval",
    )
    success: Success | None = Field(
        default=None,
        description="[Your own measure of success]"
        "(../guides/exploring.md#your-own-measure-of-success), such as "
        "`{column: mse, below: 1e-3}` or `{column: overlap, above: 0.9}`. If left out, a run "
        "succeeds if it recovers",
    )
