"""Estimating the recovery threshold of one group of runs, in α = n/d.

α_c is where a power law through the median convergence times T diverges. It is fitted by two
recipes: that of the paper's section B.3, and a calibrated one whose interval allows for shared
seeds and for corrections to the law. The result also holds `alpha_half`, at which half of the seeds
recover. See docs/science/thresholds.md.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Never

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep.analysis import fit_warnings
from qsweep.analysis.fit_settings import Fit
from qsweep.analysis.power_law import (
    MIN_POINTS,
    NO_DIVERGENCE,
    OK,
    OWN_SUCCESS,
    PURE,
    TOO_FEW,
    ZERO_TIME,
    Correction,
    PowerLaws,
    fit_power_laws,
    has_trend,
)
from qsweep.analysis.table_validation import Table
from qsweep.analysis.times_by_alpha import Cells
from qsweep.engines.settings import Training

# The normal prior on b in T ∝ (α − α_c)^−θ·α^b has the mean PRIOR_SHARE·θ and the standard
# deviation PRIOR_SPREAD. The mean is halfway between the pure law, b = 0, and b = θ, at which T
# levels off far from α_c. Gradient descent on the standard model has b ≈ 0.75·θ. The prior is wide
# enough for good data to overrule it. `python -m benchmarks coverage` measures the resulting
# intervals.
PRIOR_SHARE, PRIOR_SPREAD = 0.5, 1.0
# The numbers of bootstrap resamples for the calibrated interval, and for scaling the prior. Both
# are heuristics that trade time against Monte Carlo noise.
RESAMPLES = 400
_PILOT_RESAMPLES = 40
# The rounds of grid refinement in a resample's fit. They find α_c to about a thousandth of its
# distance from the lowest α.
_RESAMPLE_ROUNDS = 3
# The default of `min_recovered`: the share of seeds that must recover in the paper's recipe.
_PAPERS_SHARE = Fit.model_fields["min_recovered"].default


class PaperRecipe:
    """The paper's recipe for α_c: an unweighted fit of T ∝ (α − α_c)^−θ to the median times T.

    Only the cells in which at least `least_share` of the runs recovered are fitted.

    Attributes:
        cells: The runs at each α.
        used: A mask of the cells that are fitted.
        weights: Each cell's weight in the fit.
        prior: The prior on the exponent b of a correction α^b. This recipe fixes b = 0.
    """

    prior = PURE

    def __init__(self, cells: Cells, least_share: float) -> None:
        self.cells, self._least_share = cells, least_share
        self.weights = np.ones(len(cells.alpha))
        self.used = self.usable(cells.medians, cells.shares)

    def usable(self, medians: Array, shares: Array) -> NDArray[np.bool_]:
        """Return a mask of the cells to fit: enough runs recovered, and 0 < median time < ∞."""
        return (shares >= self._least_share - 1e-12) & (medians > 0) & np.isfinite(medians)

    def fit(self, used: NDArray[np.bool_]) -> PowerLaws:
        """Return a power law fitted to the median times for each row of `used`, a mask of cells."""
        medians = np.broadcast_to(self.cells.medians, used.shape)
        return fit_power_laws(self.cells.alpha, medians, used * self.weights, self.prior)

    def resampled(self, count: int) -> Array:
        """Return the estimates of α_c from `count` bootstrap resamples of the seeds.

        A resample with fewer than three usable cells is dropped. An estimate at a bound of its
        search range is kept, since dropping it would narrow the interval.
        """
        rng, estimates = np.random.default_rng(1), [np.zeros(0)]
        for medians, shares in self.cells.resample(count):
            used = self.usable(medians, shares)
            # Each resample draws its own mean for the prior, so that the spread of α_c includes
            # the uncertainty in b that the data do not remove.
            spread = PRIOR_SPREAD if self.prior.variance else 0.0
            prior = self.prior._replace(offset=rng.normal(0, spread, len(used)))
            laws = fit_power_laws(
                self.cells.alpha, medians, used * self.weights, prior, _RESAMPLE_ROUNDS
            )
            estimates.append(laws.alpha_c[used.sum(axis=1) >= MIN_POINTS - 1])
        return np.concatenate(estimates)

    def half_width(self, alpha_c: float, theta: float, confidence: float) -> float:
        """Return the half-width of the confidence interval on α_c, by the paper's recipe.

        It is Student's t interval for the law linearised at the fitted `alpha_c` and `theta`, with
        points − 3 degrees of freedom.
        """
        from statsmodels.regression.linear_model import OLS

        gap = self.cells.alpha[self.used] - alpha_c
        design = np.column_stack([np.ones_like(gap), -np.log(gap), theta / gap])
        regression = OLS(np.log(self.cells.medians[self.used]), design).fit()
        low, high = regression.conf_int(1 - confidence)[2]
        return float(high - low) / 2


class CalibratedRecipe(PaperRecipe):
    """The calibrated recipe for α_c: a weighted fit of T ∝ (α − α_c)^−θ·α^b to the median times T.

    Every finite median is used, weighted by the inverse of its sampling variance, and b has a
    normal prior. The interval on α_c comes from bootstrap resamples of whole seeds.
    """

    def __init__(self, cells: Cells, least_share: float) -> None:
        # The weights already discount the cells in which few runs recover. So `least_share` is
        # applied only if it is stricter than the default.
        super().__init__(cells, least_share if least_share > _PAPERS_SHARE else 0.5)
        variances = cells.log_variances()
        known = np.flatnonzero(variances > 0)
        # Each variance is itself noisy, so its logarithm is averaged with those of its neighbours.
        # A cell with no variance, because its median is infinite or its runs tie, interpolates one.
        logs = np.convolve(np.pad(np.log(variances[known]), 1, "edge"), [1 / 3] * 3, "valid")
        self.weights = np.exp(-np.interp(cells.alpha, cells.alpha[known], logs))
        self.prior = Correction(PRIOR_SHARE, PRIOR_SPREAD**2 / self._scatter())

    @staticmethod
    def applies(cells: Cells) -> bool:
        """Return whether the data allow the calibrated recipe, which needs sampling variances.

        There must be several seeds, and the times must vary in most cells with a finite median.
        """
        variances = cells.log_variances()
        return cells.seeds > 1 and (variances > 0).sum() > np.isfinite(variances).sum() / 2

    def _scatter(self) -> float:
        """Return the share of the medians' sampling variance that appears as scatter about the law.

        Only this share limits how well the data determine the correction exponent b, so it sets the
        weight of the prior on b. The rest comes from seeds that the cells share, and moves the
        curve as a whole. The share is estimated from the residuals of fits to bootstrap resamples.
        """
        ratios = []
        for medians, shares in self.cells.resample(_PILOT_RESAMPLES):
            used = self.usable(medians, shares)
            flat_prior = Correction(variance=1e8 / self.weights.min())
            laws = fit_power_laws(self.cells.alpha, medians, used * self.weights, flat_prior, 6)
            dof = used.sum(axis=1) - 4
            # A resample has twice the variance: that of the sample, and that of resampling.
            ratios += list(laws.misfit[dof > 0] / dof[dof > 0] / 2)
        return max(float(np.median(ratios)), 1e-12) if ratios else 1.0

    def half_width(self, alpha_c: float, theta: float, confidence: float) -> float:
        """Return the half-width of the confidence interval on α_c, from bootstrap resamples.

        It is the standard deviation of α_c over resamples of the seeds, times Student's t quantile
        with seeds − 1 degrees of freedom. `alpha_c` and `theta` are not used.
        """
        dof = max(np.median(self.cells.runs[self.used]) - 1, 1)
        spread = self.resampled(RESAMPLES).std(ddof=1)
        return float(stdtrit(dof, (1 + confidence) / 2) * spread)


# More statuses of a fit, besides those of `power_law`.
NO_TIME, TRAPPED, CONTRADICTED = "no dynamics", "trapped", "contradicted"


@dataclass(frozen=True, eq=False)
class ThresholdFit:
    """The result of `fit_threshold`: two estimates of the α = n/d from which runs recover.

    `alpha_c` comes from the convergence times, whose median is fitted by T ≈ amplitude·(α −
    α_c)^−θ·(α/α_c)^correction. `alpha_half` comes from the share of seeds that recover. A number
    that could not be estimated is None, which is also its default.

    Attributes:
        status: "ok" if α_c can be quoted. "unstable runs" if α_c is given, but may be too high. Any
            other status says why there is no α_c. `alpha_half` does not depend on the status.
        points: The number of values of α that the law was fitted to.
        cells: A row for each α, with `alpha`, `runs`, the share `recovered` and its interval from
            `recovered_low` to `recovered_high`, `median_time`, and whether that was `fitted`.
        alpha_c: The α at which the median time diverges.
        ci_low, ci_high: The Student's t interval of α_c, which is calibrated if the table has
            seeds.
        bootstrap_low, bootstrap_high: The percentiles of α_c over resamples of the seeds.
        window_low, window_high: The range of α_c over fits to narrower windows of α.
        theta, amplitude, correction: The law's other parameters.
        alpha_half: The α at which the share of seeds that recover crosses one half.
        alpha_half_low, alpha_half_high: The interval of `alpha_half`. An end is None if no α on
            that side has a share that differs significantly from one half.
        transition_width: The length of the range of α over which the share rises from 1/4 to 3/4.
        alpha_c_plain, ci_plain_low, ci_plain_high: α_c and its interval by the paper's recipe.
        warning: A message if runs were trapped, or if unstable or unfinished runs may have moved an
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
        """Return a dictionary of every attribute except `cells`."""
        return {name: value for name, value in vars(self).items() if name != "cells"}


def _estimate(recipe: PaperRecipe, confidence: float) -> dict[str, Any]:
    """Fit the power law by `recipe`, and return the results as fields of `ThresholdFit`.

    They are the status and, if that is "ok", the law's parameters and the t interval on α_c.
    """
    cells, used = recipe.cells, recipe.used
    if used.sum() < MIN_POINTS:
        return {"status": ZERO_TIME if not used.any() and (cells.medians == 0).any() else TOO_FEW}
    law = recipe.fit(used[None])
    if law.status[0] != OK:
        return {"status": str(law.status[0])}
    alpha_c, theta, correction, intercept = (float(values[0]) for values in law[1:5])
    if not has_trend(cells.alpha[used], cells.medians[used]):
        return {"status": NO_DIVERGENCE}
    half_width = recipe.half_width(alpha_c, theta, confidence)
    return {
        "status": OK,
        "alpha_c": alpha_c,
        "ci_low": alpha_c - half_width,
        "ci_high": alpha_c + half_width,
        "theta": theta,
        "correction": correction,
        "amplitude": math.exp(min(intercept + correction * math.log(alpha_c), 700)),
    }


def _bootstrap(recipe: PaperRecipe, settings: Fit) -> dict[str, float]:
    """Return `bootstrap_low` and `bootstrap_high`: percentiles of α_c over resamples of the seeds.

    The result is empty unless more than half of the requested resamples give an estimate.
    """
    values = recipe.resampled(settings.bootstrap if recipe.cells.seeds > 1 else 0)
    if len(values) <= settings.bootstrap / 2:
        return {}
    low, high = np.quantile(values, [(1 - settings.confidence) / 2, (1 + settings.confidence) / 2])
    return {"bootstrap_low": float(low), "bootstrap_high": float(high)}


def _window_range(recipe: PaperRecipe) -> dict[str, float]:
    """Return `window_low` and `window_high`: the range of α_c over fits to narrower ranges of α.

    The fits leave out up to two of the lowest points and up to a third of the highest. The result
    is empty if fewer than two of them succeed.
    """
    count, index = recipe.used.sum(), recipe.used.cumsum() - 1
    cuts = [(low, high) for low in range(3) for high in {0, count // 6, count // 3}]
    laws = recipe.fit(np.array([recipe.used & (index >= a) & (index < count - b) for a, b in cuts]))
    values = laws.alpha_c[laws.status == OK].tolist()
    return {"window_low": min(values), "window_high": max(values)} if len(values) > 1 else {}


def _predicted_times(law: dict[str, Any], alpha: Array) -> Array:
    """Return the median time that the fitted `law` predicts at each α; it is infinite up to α_c."""
    with np.errstate(all="ignore"):
        gap, ratio = np.maximum(alpha - law["alpha_c"], 0), alpha / law["alpha_c"]
        return law["amplitude"] * gap ** -law["theta"] * ratio ** law["correction"]


def _unless_contradicted(law: dict[str, Any], cells: Cells) -> dict[str, Any]:
    """Return the fitted `law`, or just the status "contradicted" if most runs fail above α_c."""
    if law["status"] != OK:
        return law
    predicted = _predicted_times(law, cells.alpha)
    return (
        {"status": CONTRADICTED}
        if fit_warnings.contradicts(cells, law["alpha_c"], predicted)
        else law
    )


def fit_cells(cells: Cells, options: Fit, training: Training | None = None) -> ThresholdFit:
    """Estimate α_c and `alpha_half` from one group's runs, with their intervals and warnings.

    Args:
        cells: The runs' convergence times at each α.
        options: The settings of the fit.
        training: How the runs were trained, if that is known. No power law is fitted for an engine
            that counts iterations instead of time, and warnings advise only on settings that the
            engine has.
    """
    shares = cells.recovery(options.confidence)
    crossing, used = shares.crossing(), np.zeros(len(cells.alpha), bool)
    estimate = paper_estimate = dict[str, Any](status=NO_TIME)
    trapped, unstable = None, fit_warnings.unstable(cells, training)
    unfinished = fit_warnings.unfinished(cells, crossing, options.confidence, training)
    if options.success:  # the times are then only marks of success, and any run may be unfinished
        estimate, unfinished = {"status": OWN_SUCCESS}, None
    elif training is None or training.traits.timed:
        recipe = PaperRecipe(cells, options.min_recovered)
        estimate = paper_estimate = _estimate(recipe, options.confidence)
        if CalibratedRecipe.applies(cells):
            recipe = CalibratedRecipe(cells, options.min_recovered)
            estimate = _estimate(recipe, options.confidence)
        trapped, used = fit_warnings.trapped(cells, crossing, estimate.get("alpha_c")), recipe.used
        if trapped:
            estimate = paper_estimate = {"status": TRAPPED}
        estimate, paper_estimate = (
            _unless_contradicted(estimate, cells),
            _unless_contradicted(paper_estimate, cells),
        )
        if estimate["status"] == OK:
            estimate = estimate | _bootstrap(recipe, options) | _window_range(recipe)
            estimate["status"] = fit_warnings.UNSTABLE_RUNS if unstable else OK
    estimate = {**estimate, **shares.record()}
    summary = {
        "alpha": cells.alpha,
        "runs": cells.runs,
        "recovered": cells.shares,
        "median_time": np.nan if options.success else cells.medians,
        "fitted": used,
        "recovered_low": shares.low,
        "recovered_high": shares.high,
    }
    return ThresholdFit(
        **estimate,
        points=int(used.sum()),
        cells=pd.DataFrame(summary),
        alpha_c_plain=paper_estimate.get("alpha_c"),
        ci_plain_low=paper_estimate.get("ci_low"),
        ci_plain_high=paper_estimate.get("ci_high"),
        warning=fit_warnings.joined(trapped, unstable, unfinished),
    )


def fit_threshold(
    table: Table,
    *,
    confidence: float = 0.95,
    min_recovered: float = 0.7,
    bootstrap: int = 400,
    **unknown: Never,
) -> ThresholdFit:
    """Estimate the α at which the median convergence time diverges, and at which half recover.

    Args:
        table: A DataFrame, or what makes one, with a row for each run and the columns `alpha` and
            `time`. A time of NaN or inf marks a run that never recovered; keep such rows, since
            dropping them biases both estimates low. Three more columns are used if they are there.
            With `seed`, the interval on α_c is calibrated; without it, the fit is the paper's.
            `outcome`, as in a study's runs, allows warnings of trapped, unstable and unfinished
            runs. `d` shows which α are one sample apart, so that the interval on `alpha_half` need
            not allow for a curved share between them.
        confidence: The level of all intervals. Default: 0.95.
        min_recovered: An α enters the paper's fit if at least this share of its seeds recovered.
            Above 0.7, this holds for the calibrated fit too. Default: 0.7.
        bootstrap: Resamples for the percentile interval, or 0 for none. Default: 400.
        unknown: Any other key is refused, as in the config's section `fit`.

    Raises:
        QsweepError: If the table or a setting is invalid.
    """
    given = {"confidence": confidence, "min_recovered": min_recovered, "bootstrap": bootstrap}
    if "success" in unknown:
        raise QsweepError("success is for studies; here, set the time of each failed run to NaN")
    options = Fit.parse(given | unknown)
    return fit_cells(Cells(table), options)
