"""Extrapolating a threshold α(d), measured at several dimensions d, to its limit as d → ∞.

"The extrapolation" in docs/science/limit.md gives the method, and how often its status is right.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import boxcox, fdtri, stdtrit

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep.analysis.fit_settings import Fit
from qsweep.analysis.power_law import OK
from qsweep.analysis.table_validation import Table, as_table, numbers, require

MIN_DIMENSIONS = 4  # three parameters, and one point to test them
TOO_FEW_D, NOT_CONSTRAINED, GROWS = "too few d", "not constrained", "grows"
BORROWED = "the exponent 2/5 is borrowed from the convex problem; no theory gives it here"
# A finite-size form is α∞ + Σ c·d^−p, and is given by its exponents p. `FORM` is how the
# statistical dimension approaches its limit; its exponent comes from the edge of the semicircle
# law. `OTHER_FORMS` show how much the fitted limit depends on that choice.
FORM = (2 / 5, 4 / 5)
OTHER_FORMS = ((2 / 5,), (1 / 3, 2 / 3), (1 / 2, 1.0))
# The exponents p, from −1 to 3, of the curves a + b·d^−p that are compared with `FORM`. p = 0
# stands for a line in log d, and the curves with p ≤ 0 have no limit.
_EXPONENTS = np.r_[-60:0:6, 0:30, 30:181:10] / 60
# The smallest leading exponent among the finite-size forms above.
_SLOWEST_LIMIT = 1 / 3
# A best-fitting exponent p below this is no sign of a limit; raising it gives the status "grows"
# more often. This constant and the next are heuristics, which `python -m benchmarks.limits` tests.
_NEARLY_LOG = 0.1
# The status "ok" needs the half-width of the limit's 95% interval to be at most this share of the
# limit; raising it lets looser limits be quoted.
_MAX_RELATIVE_ERROR = 0.2


@dataclass(frozen=True, eq=False)
class LimitFit:
    """The result of extrapolating a threshold α(d) to d → ∞.

    A number that could not be estimated is None, which is also its default.

    Attributes:
        status: "ok" if the data determine a limit. "not constrained" if they do not; the numbers
            then show only how loose the fit is. "grows" if α rises as log d or faster, so that
            there is a slope and no limit. "too few d" with fewer than four values of d.
        points: The number of values of d.
        alpha_limit: α∞ in the fitted form α∞ + a·d^(−2/5) + b·d^(−4/5).
        ci_low, ci_high: The confidence interval of α∞, given that form.
        form_low, form_high: The range of α∞ over other finite-size forms.
        log_slope: The slope of a straight line through α against the natural logarithm of d.
        log_slope_low, log_slope_high: The confidence interval of that slope.
        note: A caveat, set if no theory supports the form for these thresholds. In a study it is
            also set if some of the thresholds have a warning.
    """

    status: str
    points: int
    alpha_limit: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    form_low: float | None = None
    form_high: float | None = None
    log_slope: float | None = None
    log_slope_low: float | None = None
    log_slope_high: float | None = None
    note: str | None = None


def _design(d: Array, exponents: tuple[float, ...]) -> Array:
    """Return the design matrix of the form α∞ + Σ c·d^−p, with one term for each exponent p."""
    return d[:, None] ** -np.array([0, *exponents])


def _power_design(d: Array, exponent: Array | float) -> Array:
    """Return the design matrix of the curve a + b·d^−p, or a stack of them for an array of p.

    The second column is the Box–Cox transform (1 − d^−p)/p, which becomes log d at p = 0.
    """
    curved = boxcox(d, -np.asarray(exponent)[..., None])
    return np.stack([np.ones_like(curved), curved], axis=-1)


class _Options(Fit):
    """The keyword arguments of `fit_limit`, as a model that validates them."""

    convex: bool


class Thresholds(NamedTuple):
    """Estimates of one threshold at several dimensions d, with the fits that extrapolate them.

    Attributes:
        d: The dimensions, in increasing order.
        alpha: The threshold, in n/d, at each dimension.
        variance: The sampling variance of each threshold. If it is NaN, the scatter about the
            fitted curve is used instead.
        freedom: The degrees of freedom of each variance.
        weight: The weight of each threshold in the least-squares fits.
    """

    d: Array
    alpha: Array
    variance: Array
    freedom: Array
    weight: Array

    @classmethod
    def of_seeds(cls, d: Array, alpha: Array) -> Self:
        """Return the mean threshold at each dimension, with its variance, from single seeds.

        `d` and `alpha` have one entry for each seed at each dimension.
        """
        cells = pd.Series(alpha).groupby(d).agg(["mean", "var", "count"])
        dimensions, (mean, sample_variance, count) = (
            cells.index.to_numpy(float),
            cells.to_numpy(float).T,
        )
        known = sample_variance > (1e-12 * mean) ** 2
        if not known.any():
            return cls(
                dimensions,
                mean,
                np.full(len(dimensions), np.nan),
                count - 1,
                np.ones(len(dimensions)),
            )
        # The sample variance of a few seeds would make a noisy weight, so the weights come from a
        # power law in d that is fitted to the variances.
        degree, dof = int(known.sum() > 1), count[known] - 1
        law = np.polyfit(
            np.log(dimensions[known]), np.log(sample_variance[known]), degree, w=np.sqrt(dof)
        )
        smooth = np.exp(np.polyval(law, np.log(dimensions)))
        variance = np.where(known, sample_variance, smooth) / count
        return cls(
            dimensions, mean, variance, np.where(known, count - 1, dof.max()), count / smooth
        )

    def _fit_matrix(self, design: Array, start: int = 0) -> Array:
        """Return the weighted least-squares matrix that maps thresholds to a curve's coefficients.

        The first `start` thresholds are left out of the fit.
        """
        root = np.sqrt(self.weight[start:])
        return np.linalg.pinv(root[:, None] * design[..., start:, :]) * root

    def _misfit(self, design: Array) -> Array:
        """Return a fit's weighted sum of squared residuals, for one design matrix or a stack."""
        return np.square(self.alpha - design @ self._fit_matrix(design) @ self.alpha) @ self.weight

    def curve(self, d: Array) -> Array:
        """Return the fitted form α∞ + a·d^(−2/5) + b·d^(−4/5), evaluated at the dimensions `d`."""
        return _design(d, FORM) @ self._fit_matrix(_design(self.d, FORM)) @ self.alpha

    def line(self, d: Array) -> Array:
        """Return the fitted straight line in log d, evaluated at the dimensions `d`."""
        return _power_design(d, 0.0) @ self._fit_matrix(_power_design(self.d, 0.0)) @ self.alpha

    def _coefficient(self, design: Array, index: int, confidence: float) -> tuple[float, float]:
        """Return coefficient `index` of the weighted fit, and the half-width of its t interval."""
        influence = self._fit_matrix(design)[index]
        if np.isnan(self.variance).any():
            dof = float(len(self.d) - design.shape[1])
            variance_terms = influence**2 * self._misfit(design) / dof
        else:
            variance_terms = influence**2 * self.variance
            dof = (
                1 / ((variance_terms / variance_terms.sum()) ** 2 / self.freedom).sum()
            )  # Welch–Satterthwaite
        half_width = stdtrit(dof, (1 + confidence) / 2) * np.sqrt(variance_terms.sum())
        return float(influence @ self.alpha), float(half_width)

    def _unit_variance(self, misfit: float) -> tuple[float, float]:
        """Return the variance of a threshold of weight 1, and its degrees of freedom.

        Differences between sums of squared residuals are measured against this variance. It comes
        from the sampling variances, unless those are unknown or an F test at the level 0.001 finds
        them too small to explain `misfit`. It then comes from `misfit`, the weighted sum of squared
        residuals of a curve with three parameters.
        """
        residual_dof, dof = len(self.d) - 3.0, float(self.freedom.sum())
        if not np.isnan(self.variance).any():
            unit_variance = float(np.average(self.variance * self.weight, weights=self.freedom))
            if misfit / residual_dof <= unit_variance * fdtri(residual_dof, dof, 0.999):
                return unit_variance, dof
        return max(misfit / residual_dof, 1e-20 * float(self.alpha**2 @ self.weight)), residual_dof

    def _status(self, limit: float, half_width: float, convex: bool) -> str:
        """Return "ok", "grows" or "not constrained": whether the thresholds have a limit in d.

        The finite-size form, a constant, a line in log d and the curves a + b·d^−p are compared by
        their sums of squared residuals, in one-sided t tests.

        Args:
            limit: The fitted limit α∞.
            half_width: The half-width of its 95% interval.
            convex: Whether theory supports the form, which then needs less evidence.
        """
        form = float(self._misfit(_design(self.d, FORM)))
        powers = self._misfit(_power_design(self.d / self.d[0], _EXPONENTS))
        unit_variance, dof = self._unit_variance(min(form, powers.min()))

        def beats(better: float, worse: float, level: float) -> bool:
            """Return whether the misfit `better` is below `worse`, significantly at `level`."""
            return bool(worse - better > unit_variance * stdtrit(dof, 1 - level) ** 2)

        unbounded, best = powers[_EXPONENTS <= 0].min(), powers.min()
        flat, straight = (float(self._misfit(_power_design(self.d, 0.0)[:, :k])) for k in (1, 2))
        drifts = beats(straight, flat, 0.005)
        # If theory supports the form, it is accepted unless a curve without a limit fits
        # significantly better. Otherwise the form must fit significantly better than all of those.
        form_accepted = (
            not beats(unbounded, form, 0.005) if convex else beats(form, unbounded, 0.001)
        )
        if (
            drifts
            and np.diff(self.line(self.d[[0, -1]])) > 0
            and _EXPONENTS[powers.argmin()] < _NEARLY_LOG
            and beats(best, powers[_EXPONENTS >= _SLOWEST_LIMIT].min(), 0.01)
            and not form_accepted
        ):
            return GROWS
        levels_off = form_accepted or not drifts or (convex and beats(best, unbounded, 0.05))
        if not np.isnan(self.variance).any():  # widen the interval if the form fits badly
            half_width *= np.sqrt(self._unit_variance(form)[0] / self._unit_variance(0.0)[0])
        return OK if levels_off and half_width <= _MAX_RELATIVE_ERROR * limit else NOT_CONSTRAINED

    def extrapolate(self, confidence: float, convex: bool) -> LimitFit:
        """Fit the thresholds against d, and return their limit as d → ∞ with its status.

        `confidence` is the level of the intervals. `convex` says that these are thresholds for a
        unique positive semidefinite fit, a convex problem for which theory gives the finite-size
        form.
        """
        points = len(self.d)
        if points < MIN_DIMENSIONS:
            return LimitFit(TOO_FEW_D, points)
        design = _design(self.d, FORM)
        status = self._status(*self._coefficient(design, 0, 0.95), convex)
        slope, half_width = self._coefficient(_power_design(self.d, 0.0), 1, confidence)
        fit = LimitFit(
            status,
            points,
            log_slope=slope,
            log_slope_low=slope - half_width,
            log_slope_high=slope + half_width,
        )
        if status == GROWS:
            return fit
        limit, half_width = self._coefficient(design, 0, confidence)
        forms = [
            limit,
            *(self._fit_matrix(_design(self.d, f))[0] @ self.alpha for f in OTHER_FORMS),
        ]
        if points > MIN_DIMENSIONS:
            forms.append(self._fit_matrix(design, 1)[0] @ self.alpha[1:])
        return replace(
            fit,
            alpha_limit=limit,
            ci_low=limit - half_width,
            ci_high=limit + half_width,
            form_low=float(min(forms)),
            form_high=float(max(forms)),
            note=None if convex else BORROWED,
        )


def fit_limit(table: Table, confidence: float = 0.95, *, convex: bool = False) -> LimitFit:
    """Extrapolate the mean threshold at each d to d → ∞, or find that the data have no limit.

    The form α∞ + a·d^(−2/5) + b·d^(−4/5) is fitted by weighted least squares, and is tested against
    curves without a limit, such as a line in log d.

    Args:
        table: A DataFrame, or what makes one, with the columns `d` and `alpha`, and at least four
            values of d. With a row for each seed, their spread gives the errors. With one row for
            each d, the scatter about the curve does.
        confidence: The level of the intervals. The status does not depend on it. Default: 0.95.
        convex: Whether these are thresholds for a unique fit, as from `unique_threshold`, for
            which theory gives the form. If not, the data must themselves show that they level
            off, and the result's `note` says that the form is borrowed. Default: False.

    Raises:
        QsweepError: If the table or a setting is invalid.
    """
    options, rows = _Options.parse({"confidence": confidence, "convex": convex}), as_table(table)
    d, alpha = numbers(rows, "d"), numbers(rows, "alpha")
    require(rows, "d", (d >= 1) & (d < np.inf), "finite and at least 1")
    require(rows, "alpha", (alpha > 0) & (alpha < np.inf), "positive and finite")
    if "m_star" in rows and rows["m_star"].nunique() > 1:
        raise QsweepError(
            "the table has several m_star, each with a limit of its own; "
            "pass the rows of one m_star"
        )
    return Thresholds.of_seeds(d, alpha).extrapolate(options.confidence, options.convex)
