"""The config's section `fit`: the settings with which thresholds are estimated from runs."""

from pydantic import Field

from qsweep._util.settings_validation import Real, Section, Whole


class Fit(Section):
    """The settings with which the threshold α_c and its intervals are estimated from runs.

    Changing them needs no new runs, except that `confidence` affects which runs a search for a
    `precision` asks for.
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
