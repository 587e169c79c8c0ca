"""The config's section `fit`: the settings with which thresholds are estimated from runs."""

from pydantic import Field

from qsweep._util.settings_validation import Real, Section, Whole


class Fit(Section):
    """The settings with which the threshold α_c and its intervals are estimated from runs.

    Changing them needs no new runs, except that `confidence` affects which runs a search for a
    `precision` asks for.
    """

    confidence: Real = Field(default=0.95, gt=0, lt=1, description="The level of all intervals")
    min_recovered: Real = Field(
        default=0.7,
        ge=0.5,
        le=1,
        description="An α enters the paper's fit if at least this share of its seeds recovered. "
        "Above 0.7, this holds for the calibrated fit too",
    )
    bootstrap: Whole = Field(
        default=400,
        ge=0,
        le=100_000,
        description="Resamples for the percentile interval; 0 for none",
    )
