"""The settings of the fit."""

from pydantic import Field

from qsweep._util.validation import Real, Section, Whole


class Fit(Section):
    """How α_c is extrapolated. Changing these trains nothing, but for a search's `confidence`."""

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
