"""Two ways from cells to α_c: the paper's (section B.3), and one whose interval is calibrated.

The threshold of one group of runs: α_c from convergence times, and `alpha_half`.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Never

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit

from qsweep._util.array_types import Array
from qsweep.analysis import diagnostics
from qsweep.analysis.cells import Cells
from qsweep.analysis.fit_settings import Fit
from qsweep.analysis.power_law import (
    MIN_POINTS,
    NO_DIVERGENCE,
    OK,
    PURE,
    TOO_FEW,
    ZERO_TIME,
    Correction,
    PowerLaws,
    fit_power_laws,
    has_trend,
)
from qsweep.analysis.table_validation import Table
from qsweep.engines.settings import Training

# The prior on b in T ∝ (α − α_c)^−θ·α^b: its mean is halfway between the pure law and b = θ, at
# which T levels off far from α_c. Descent on our model has b ≈ 0.75·θ. Good data overrule it.
PRIOR_SHARE, PRIOR_SPREAD = 0.5, 1.0
RESAMPLES = 400
_PILOT_RESAMPLES = 40
_COARSE = 3  # rounds that find a resample's α_c to a thousandth of its gap
_PAPERS_SHARE = Fit.model_fields["min_recovered"].default


class Plain:
    """The pure law through the α at which `min_recovered` of the seeds recovered."""

    prior = PURE

    def __init__(self, cells: Cells, least_share: float) -> None:
        self.cells, self._least_share = cells, least_share
        self.precision = np.ones(len(cells.alpha))
        self.used = self.usable(cells.medians, cells.shares)

    def usable(self, medians: Array, shares: Array) -> NDArray[np.bool_]:
        return (shares >= self._least_share - 1e-12) & (medians > 0) & np.isfinite(medians)

    def fit(self, used: NDArray[np.bool_]) -> PowerLaws:
        """A law for each row of `used`."""
        medians = np.broadcast_to(self.cells.medians, used.shape)
        return fit_power_laws(self.cells.alpha, medians, used * self.precision, self.prior)

    def resampled(self, count: int) -> Array:
        """α_c for resamples of the seeds. One at a bound counts: leaving it out would narrow
        the interval."""
        rng, estimates = np.random.default_rng(1), [np.zeros(0)]
        for medians, shares in self.cells.resample(count):
            used = self.usable(medians, shares)
            # Drawing the prior's mean too makes the spread cover what the data leave open of b.
            spread = PRIOR_SPREAD if self.prior.variance else 0.0
            prior = self.prior._replace(offset=rng.normal(0, spread, len(used)))
            laws = fit_power_laws(self.cells.alpha, medians, used * self.precision, prior, _COARSE)
            estimates.append(laws.alpha_c[used.sum(axis=1) >= MIN_POINTS - 1])
        return np.concatenate(estimates)

    def half_width(self, alpha_c: float, theta: float, confidence: float) -> float:
        """Student's t on the model linearised at the optimum: points − 3 degrees of freedom."""
        from statsmodels.regression.linear_model import OLS

        gap = self.cells.alpha[self.used] - alpha_c
        design = np.column_stack([np.ones_like(gap), -np.log(gap), theta / gap])
        regression = OLS(np.log(self.cells.medians[self.used]), design).fit()
        low, high = regression.conf_int(1 - confidence)[2]
        return float(high - low) / 2


class Calibrated(Plain):
    """The corrected law through every finite median, each weighted by its sampling error."""

    def __init__(self, cells: Cells, least_share: float) -> None:
        # The weights do the work of the paper's cut, so only a stricter one is applied.
        super().__init__(cells, least_share if least_share > _PAPERS_SHARE else 0.5)
        variances = cells.log_variances()
        known = np.flatnonzero(variances > 0)
        # Each variance is itself noisy, so it is pooled with its neighbours'. A cell that enters
        # only in resamples, or whose runs tie, takes theirs.
        logs = np.convolve(np.pad(np.log(variances[known]), 1, "edge"), [1 / 3] * 3, "valid")
        self.precision = np.exp(-np.interp(cells.alpha, cells.alpha[known], logs))
        self.prior = Correction(PRIOR_SHARE, PRIOR_SPREAD**2 / self._scatter())

    @staticmethod
    def applies(cells: Cells) -> bool:
        """Whether seeds show the sampling error: most finite medians have a spread of runs."""
        variances = cells.log_variances()
        return cells.seeds > 1 and (variances > 0).sum() > np.isfinite(variances).sum() / 2

    def _scatter(self) -> float:
        """The share of a median's variance that roughens the curve, and so blurs b.

        The rest, which comes of shared seeds, moves the curve as a whole.
        """
        ratios = []
        for medians, shares in self.cells.resample(_PILOT_RESAMPLES):
            used = self.usable(medians, shares)
            free = Correction(variance=1e8 / self.precision.min())
            laws = fit_power_laws(self.cells.alpha, medians, used * self.precision, free, 6)
            freedom = used.sum(axis=1) - 4
            # A resample has the sample's noise and as much again of its own.
            ratios += list(laws.misfit[freedom > 0] / freedom[freedom > 0] / 2)
        return max(float(np.median(ratios)), 1e-12) if ratios else 1.0

    def half_width(self, alpha_c: float, theta: float, confidence: float) -> float:
        """Student's t on the spread over resamples, with seeds − 1 degrees of freedom."""
        freedom = max(np.median(self.cells.runs[self.used]) - 1, 1)
        spread = self.resampled(RESAMPLES).std(ddof=1)
        return float(stdtrit(freedom, (1 + confidence) / 2) * spread)


NO_TIME, TRAPPED, CONTRADICTED = "no dynamics", "trapped", "contradicted"


@dataclass(frozen=True, eq=False)
class ThresholdFit:
    """Two estimates of one threshold: from the times, and from the share that recovers.

    The median time follows T ≈ amplitude·(α − α_c)^−θ·(α/α_c)^correction. A number that could not
    be had is None, which is also the default of each.

    Attributes:
        status: "ok" if α_c can be quoted. "unstable runs" if it is given, but may be too high.
            Any other status says why the power law has no numbers. `alpha_half` does not need it.
        points: How many α the law was fitted to.
        cells: A row for each α, with `alpha`, `runs`, the share `recovered` and its interval from
            `recovered_low` to `recovered_high`, `median_time`, and whether that was `fitted`.
        alpha_c: Where the median time diverges.
        ci_low, ci_high: Its t interval, which is calibrated if the table has seeds.
        bootstrap_low, bootstrap_high: Its percentiles over resamples of the seeds.
        window_low, window_high: Its range over narrower windows of α.
        theta, amplitude, correction: The law's other parameters.
        alpha_half: Where the share of seeds that recover crosses one half.
        alpha_half_low, alpha_half_high: Its interval. An end is None if no α on that side has a
            share that differs significantly from one half.
        transition_width: The range of α over which the share rises from 1/4 to 3/4.
        alpha_c_plain, ci_plain_low, ci_plain_high: α_c and its interval by the paper's recipe.
        warning: Set if runs were trapped, or if unstable or unfinished runs may have moved an
            estimate.
    """

    status: str
    points: int
    cells: pd.DataFrame = field(repr=False)
    alpha_c: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    bootstrap_low: float | None = None
    bootstrap_high: float | None = None
    window_low: float | None = None
    window_high: float | None = None
    theta: float | None = None
    amplitude: float | None = None
    alpha_half: float | None = None
    correction: float | None = None
    alpha_c_plain: float | None = None
    ci_plain_low: float | None = None
    ci_plain_high: float | None = None
    warning: str | None = None
    alpha_half_low: float | None = None
    alpha_half_high: float | None = None
    transition_width: float | None = None

    def record(self) -> dict[str, str | float | None]:
        """Every attribute but `cells`, by name."""
        return {name: value for name, value in vars(self).items() if name != "cells"}


def _estimate(recipe: Plain, confidence: float) -> dict[str, Any]:
    """The status and, if that is OK, the law with its t interval."""
    cells, used = recipe.cells, recipe.used
    if used.sum() < MIN_POINTS:
        return {"status": ZERO_TIME if not used.any() and (cells.medians == 0).any() else TOO_FEW}
    law = recipe.fit(used[None])
    if law.status[0] != OK:
        return {"status": str(law.status[0])}
    alpha_c, theta, correction, intercept = (float(values[0]) for values in law[1:5])
    if not has_trend(cells.alpha[used], cells.medians[used]):
        return {"status": NO_DIVERGENCE}
    half = recipe.half_width(alpha_c, theta, confidence)
    return {
        "status": OK,
        "alpha_c": alpha_c,
        "ci_low": alpha_c - half,
        "ci_high": alpha_c + half,
        "theta": theta,
        "correction": correction,
        "amplitude": math.exp(min(intercept + correction * math.log(alpha_c), 700)),
    }


def _bootstrap(recipe: Plain, settings: Fit) -> dict[str, float]:
    """The percentile interval from resampling whole seeds."""
    values = recipe.resampled(settings.bootstrap if recipe.cells.seeds > 1 else 0)
    if len(values) <= settings.bootstrap / 2:
        return {}
    low, high = np.quantile(values, [(1 - settings.confidence) / 2, (1 + settings.confidence) / 2])
    return {"bootstrap_low": float(low), "bootstrap_high": float(high)}


def _window_range(recipe: Plain) -> dict[str, float]:
    """The range of α_c when up to two of the lowest points and a third of the highest go."""
    count, index = recipe.used.sum(), recipe.used.cumsum() - 1
    cuts = [(low, high) for low in range(3) for high in {0, count // 6, count // 3}]
    laws = recipe.fit(np.array([recipe.used & (index >= a) & (index < count - b) for a, b in cuts]))
    values = laws.alpha_c[laws.status == OK].tolist()
    return {"window_low": min(values), "window_high": max(values)} if len(values) > 1 else {}


def _predicted_times(law: dict[str, Any], alpha: Array) -> Array:
    """The law's median time at each α, which is infinite up to α_c."""
    with np.errstate(all="ignore"):
        gap, ratio = np.maximum(alpha - law["alpha_c"], 0), alpha / law["alpha_c"]
        return law["amplitude"] * gap ** -law["theta"] * ratio ** law["correction"]


def _unless_contradicted(law: dict[str, Any], cells: Cells) -> dict[str, Any]:
    if law["status"] != OK:
        return law
    predicted = _predicted_times(law, cells.alpha)
    return (
        {"status": CONTRADICTED}
        if diagnostics.contradicts(cells, law["alpha_c"], predicted)
        else law
    )


def fit_cells(cells: Cells, options: Fit, training: Training | None = None) -> ThresholdFit:
    """Both estimates of the threshold, with what casts doubt on them.

    Args:
        cells: The runs.
        options: The settings of the fit.
        training: How the runs were trained, if that is known. Counts of iterations follow no
            law, and advice names only settings that the runs have.
    """
    shares = cells.recovery(options.confidence)
    crossing, used = shares.crossing(), np.zeros(len(cells.alpha), bool)
    numbers = plain = dict[str, Any](status=NO_TIME)
    trapped, unstable = None, diagnostics.unstable(cells, training)
    unfinished = diagnostics.unfinished(cells, crossing, options.confidence, training)
    if training is None or training.traits.timed:
        recipe = Plain(cells, options.min_recovered)
        numbers = plain = _estimate(recipe, options.confidence)
        if Calibrated.applies(cells):
            recipe = Calibrated(cells, options.min_recovered)
            numbers = _estimate(recipe, options.confidence)
        trapped, used = diagnostics.trapped(cells, crossing, numbers.get("alpha_c")), recipe.used
        if trapped:
            numbers = plain = {"status": TRAPPED}
        numbers, plain = _unless_contradicted(numbers, cells), _unless_contradicted(plain, cells)
        if numbers["status"] == OK:
            numbers = numbers | _bootstrap(recipe, options) | _window_range(recipe)
            numbers["status"] = diagnostics.UNSTABLE_RUNS if unstable else OK
    numbers = {**numbers, **shares.record()}
    summary = {
        "alpha": cells.alpha,
        "runs": cells.runs,
        "recovered": cells.shares,
        "median_time": cells.medians,
        "fitted": used,
        "recovered_low": shares.low,
        "recovered_high": shares.high,
    }
    return ThresholdFit(
        **numbers,
        points=int(used.sum()),
        cells=pd.DataFrame(summary),
        alpha_c_plain=plain.get("alpha_c"),
        ci_plain_low=plain.get("ci_low"),
        ci_plain_high=plain.get("ci_high"),
        warning=diagnostics.joined(trapped, unstable, unfinished),
    )


def fit_threshold(
    table: Table,
    *,
    confidence: float = 0.95,
    min_recovered: float = 0.7,
    bootstrap: int = 400,
    **unknown: Never,
) -> ThresholdFit:
    """Find where the median convergence time diverges, and where half of the seeds recover.

    Args:
        table: A DataFrame, or what makes one, with a row for each run and the columns `alpha` and
            `time`. A time of NaN or inf marks a run that never recovered; keep such rows, since
            dropping them biases both estimates low. Three more columns are used if they are there.
            With `seed`, the interval on α_c is calibrated; without it, the fit is the paper's.
            `outcome`, as in a study's runs, tells of trapped, unstable and unfinished runs.
            `d` tells which α are one sample apart, and so leave no doubt about what lies between.
        confidence: The level of all intervals. Default: 0.95.
        min_recovered: An α enters the paper's fit if at least this share of its seeds recovered.
            Above 0.7, this holds for the calibrated fit too. Default: 0.7.
        bootstrap: Resamples for the percentile interval, or 0 for none. Default: 400.
        unknown: Any other key is refused, as in the config's section `fit`.

    Raises:
        QsweepError: If the table or a setting is not sound.
    """
    given = {"confidence": confidence, "min_recovered": min_recovered, "bootstrap": bootstrap}
    options = Fit.parse(given | unknown)
    return fit_cells(Cells(table), options)
