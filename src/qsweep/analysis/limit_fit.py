"""Extrapolating thresholds to d → ∞."""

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
# A form is α∞ + Σ c·d^−p over its exponents p. Ours comes from the semicircle's edge, and is that
# of the statistical dimension. The others show how much the answer rests on it.
FORM = (2 / 5, 4 / 5)
OTHER_FORMS = ((2 / 5,), (1 / 3, 2 / 3), (1 / 2, 1.0))
# The exponents of the rival curves a + b·d^−p, in which p = 0 stands for log d
_EXPONENTS = np.r_[-60:0:6, 0:30, 30:181:10] / 60
_SLOWEST_LIMIT = 1 / 3  # the least leading exponent of the forms above
_NEARLY_LOG = 0.1  # a best exponent below this is no sign of a limit
_LOOSEST = 0.2  # the widest half-width that pins a limit, as a share of it


@dataclass(frozen=True, eq=False)
class LimitFit:
    """What a threshold α(d) does as d → ∞. A number that could not be had is None, its default.

    Attributes:
        status: "ok" if the data pin a limit. "not constrained" if they do not; the numbers then
            show only how loose the fit is. "grows" if α rises as log d or faster, so that there is
            a slope and no limit. "too few d" with fewer than four values of d.
        points: How many values of d there were.
        alpha_limit: α∞ in α∞ + a·d^(−2/5) + b·d^(−4/5).
        ci_low, ci_high: Its sampling interval, given that form.
        form_low, form_high: Its range over other forms.
        log_slope: The slope of a straight line through α against the natural logarithm of d.
        log_slope_low, log_slope_high: Its interval.
        note: Says so if the form is borrowed, with no theory to back it.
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
    return d[:, None] ** -np.array([0, *exponents])


def _powers(d: Array, exponent: Array | float) -> Array:
    """The design of a + b·d^−p, or a stack of them. As p → 0 it becomes a line in log d."""
    curved = boxcox(d, -np.asarray(exponent)[..., None])
    return np.stack([np.ones_like(curved), curved], axis=-1)


class _Options(Fit):
    convex: bool


class Thresholds(NamedTuple):
    """A threshold at each d, with the variance of that figure and its degrees of freedom.

    Variances of NaN are unknown; the scatter about the fitted form then stands in for them.
    """

    d: Array
    alpha: Array
    variance: Array
    freedom: Array
    weight: Array

    @classmethod
    def of_seeds(cls, d: Array, alpha: Array) -> Self:
        """The mean at each d."""
        cells = pd.Series(alpha).groupby(d).agg(["mean", "var", "count"])
        sizes, (mean, spread, count) = cells.index.to_numpy(float), cells.to_numpy(float).T
        known = spread > (1e-12 * mean) ** 2
        if not known.any():
            return cls(sizes, mean, np.full(len(sizes), np.nan), count - 1, np.ones(len(sizes)))
        # A few seeds' own variance would make a noisy weight, so weights follow a power of d.
        degree, freedom = int(known.sum() > 1), count[known] - 1
        law = np.polyfit(np.log(sizes[known]), np.log(spread[known]), degree, w=np.sqrt(freedom))
        smooth = np.exp(np.polyval(law, np.log(sizes)))
        variance = np.where(known, spread, smooth) / count
        return cls(sizes, mean, variance, np.where(known, count - 1, freedom.max()), count / smooth)

    def _solver(self, design: Array, start: int = 0) -> Array:
        """The matrix that takes thresholds, from the `start`-th on, to a curve's coefficients."""
        root = np.sqrt(self.weight[start:])
        return np.linalg.pinv(root[:, None] * design[..., start:, :]) * root

    def _misfit(self, design: Array) -> Array:
        """The weighted sum of squared residuals, for one design or a stack of them."""
        return np.square(self.alpha - design @ self._solver(design) @ self.alpha) @ self.weight

    def curve(self, d: Array) -> Array:
        """The fitted form with a limit."""
        return _design(d, FORM) @ self._solver(_design(self.d, FORM)) @ self.alpha

    def line(self, d: Array) -> Array:
        """The fitted line in log d."""
        return _powers(d, 0.0) @ self._solver(_powers(self.d, 0.0)) @ self.alpha

    def _coefficient(self, design: Array, index: int, confidence: float) -> tuple[float, float]:
        """With the half-width of its t interval."""
        influence = self._solver(design)[index]
        if np.isnan(self.variance).any():
            freedom = float(len(self.d) - design.shape[1])
            parts = influence**2 * self._misfit(design) / freedom
        else:
            parts = influence**2 * self.variance
            freedom = 1 / ((parts / parts.sum()) ** 2 / self.freedom).sum()  # Welch–Satterthwaite
        half = stdtrit(freedom, (1 + confidence) / 2) * np.sqrt(parts.sum())
        return float(influence @ self.alpha), float(half)

    def _noise(self, misfit: float) -> tuple[float, float]:
        """The unit of a misfit, and its degrees of freedom.

        It is the sampling variance, unless even the best curve, with this misfit, is too far off.
        """
        spare, freedom = len(self.d) - 3.0, float(self.freedom.sum())
        if not np.isnan(self.variance).any():
            unit = float(np.average(self.variance * self.weight, weights=self.freedom))
            if misfit / spare <= unit * fdtri(spare, freedom, 0.999):
                return unit, freedom
        return max(misfit / spare, 1e-20 * float(self.alpha**2 @ self.weight)), spare

    def _status(self, limit: float, half: float, convex: bool) -> str:
        """Curves are compared by their misfits, in one-sided t tests."""
        form = float(self._misfit(_design(self.d, FORM)))
        powers = self._misfit(_powers(self.d / self.d[0], _EXPONENTS))
        unit, freedom = self._noise(min(form, powers.min()))

        def beats(better: float, worse: float, level: float) -> bool:
            return bool(worse - better > unit * stdtrit(freedom, 1 - level) ** 2)

        endless, best = powers[_EXPONENTS <= 0].min(), powers.min()
        flat, straight = (float(self._misfit(_powers(self.d, 0.0)[:, :k])) for k in (1, 2))
        drifts = beats(straight, flat, 0.005)
        # With theory behind it the form stands until it is refuted. Without, it must win.
        form_stands = not beats(endless, form, 0.005) if convex else beats(form, endless, 0.001)
        if (
            drifts
            and np.diff(self.line(self.d[[0, -1]])) > 0
            and _EXPONENTS[powers.argmin()] < _NEARLY_LOG
            and beats(best, powers[_EXPONENTS >= _SLOWEST_LIMIT].min(), 0.01)
            and not form_stands
        ):
            return GROWS
        levels_off = form_stands or not drifts or (convex and beats(best, endless, 0.05))
        if not np.isnan(self.variance).any():  # the form's own error counts too
            half *= np.sqrt(self._noise(form)[0] / self._noise(0.0)[0])
        return OK if levels_off and half <= _LOOSEST * limit else NOT_CONSTRAINED

    def extrapolate(self, confidence: float, convex: bool) -> LimitFit:
        """If the threshold is that of the `convex` problem, theory gives the form."""
        points = len(self.d)
        if points < MIN_DIMENSIONS:
            return LimitFit(TOO_FEW_D, points)
        design = _design(self.d, FORM)
        status = self._status(*self._coefficient(design, 0, 0.95), convex)
        slope, half = self._coefficient(_powers(self.d, 0.0), 1, confidence)
        fit = LimitFit(
            status, points, log_slope=slope, log_slope_low=slope - half, log_slope_high=slope + half
        )
        if status == GROWS:
            return fit
        limit, half = self._coefficient(design, 0, confidence)
        forms = [limit, *(self._solver(_design(self.d, f))[0] @ self.alpha for f in OTHER_FORMS)]
        if points > MIN_DIMENSIONS:
            forms.append(self._solver(design, 1)[0] @ self.alpha[1:])
        return replace(
            fit,
            alpha_limit=limit,
            ci_low=limit - half,
            ci_high=limit + half,
            form_low=float(min(forms)),
            form_high=float(max(forms)),
            note=None if convex else BORROWED,
        )


def fit_limit(table: Table, confidence: float = 0.95, *, convex: bool = False) -> LimitFit:
    """Extrapolate the mean threshold at each d to d → ∞, or find that the data have no limit.

    The form is α∞ + a·d^(−2/5) + b·d^(−4/5), and its rival is a line in log d.

    Args:
        table: A DataFrame, or what makes one, with the columns `d` and `alpha`, and at least four
            values of d. With a row for each seed, their spread gives the errors. With one row for
            each d, the scatter about the curve does.
        confidence: The level of the intervals. The status does not depend on it. Default: 0.95.
        convex: Whether these are thresholds for a unique fit, as from `unique_threshold`, for
            which theory gives the form. If not, the data must themselves show that they level
            off, and the result's `note` says that the form is borrowed. Default: False.

    Raises:
        QsweepError: If the table or a setting is not sound.
    """
    options, rows = _Options.parse({"confidence": confidence, "convex": convex}), as_table(table)
    d, alpha = numbers(rows, "d"), numbers(rows, "alpha")
    require(rows, "d", (d >= 1) & (d < np.inf), "finite and at least 1")
    require(rows, "alpha", (alpha > 0) & (alpha < np.inf), "positive and finite")
    if "m_star" in rows and rows["m_star"].nunique() > 1:
        raise QsweepError("the table has several m_star, each with a limit of its own; pass one")
    return Thresholds.of_seeds(d, alpha).extrapolate(options.confidence, options.convex)
