"""Extrapolating thresholds to d → ∞."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from qsweep.analysis.columns import as_table, numbers, require
from qsweep.analysis.power_law import OK
from qsweep.analysis.settings import Fit
from qsweep.errors import QsweepError
from qsweep.model.losses import Array

MIN_DIMENSIONS = 4  # three parameters, and one point to test them
TOO_FEW_D = "too few d"
# A form is α∞ + Σ c·d^−p over its exponents p. Ours comes from the semicircle's edge, and is that
# of the statistical dimension. The others show how much the answer rests on it.
FORM = (2 / 5, 4 / 5)
OTHER_FORMS = ((2 / 5,), (1 / 3, 2 / 3), (1 / 2, 1.0))


@dataclass(frozen=True, eq=False)
class LimitFit:
    """α(d) → `alpha_limit`. Unless `status` is "ok", it says why the numbers are None."""

    status: str
    points: int  # how many d there were
    alpha_limit: float | None = None
    ci_low: float | None = None  # sampling error, given the form
    ci_high: float | None = None
    form_low: float | None = None  # the range over other forms
    form_high: float | None = None


def _design(d: Array, exponents: tuple[float, ...]) -> Array:
    return d[:, None] ** -np.array([0, *exponents])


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

    def _solver(self, exponents: tuple[float, ...], start: int = 0) -> Array:
        """The matrix that takes thresholds, from the `start`-th on, to a form's coefficients."""
        root = np.sqrt(self.weight[start:])
        return np.linalg.pinv(root[:, None] * _design(self.d[start:], exponents)) * root

    def curve(self, d: Array) -> Array:
        return _design(d, FORM) @ self._solver(FORM) @ self.alpha

    def extrapolate(self, confidence: float) -> LimitFit:
        points = len(self.d)
        if points < MIN_DIMENSIONS:
            return LimitFit(TOO_FEW_D, points)
        influence = self._solver(FORM)[0]
        limit = float(influence @ self.alpha)
        if np.isnan(self.variance).any():
            freedom = points - 1.0 - len(FORM)
            parts = influence**2 * np.square(self.alpha - self.curve(self.d)).sum() / freedom
        else:
            parts = influence**2 * self.variance
            freedom = 1 / ((parts / parts.sum()) ** 2 / self.freedom).sum()  # Welch–Satterthwaite
        half = float(stdtrit(freedom, (1 + confidence) / 2) * np.sqrt(parts.sum()))
        forms = [limit, *(float(self._solver(form)[0] @ self.alpha) for form in OTHER_FORMS)]
        if points > MIN_DIMENSIONS:
            forms.append(float(self._solver(FORM, 1)[0] @ self.alpha[1:]))
        return LimitFit(OK, points, limit, limit - half, limit + half, min(forms), max(forms))


def fit_limit(table: Any, confidence: float = 0.95) -> LimitFit:
    """Fit α∞ + a·d^(−2/5) + b·d^(−4/5) to the mean threshold at each d.

    `table` has the columns `d` and `alpha`, with a row for each seed, and at least four values
    of d.
    """
    level, table = Fit.parse({"confidence": confidence}).confidence, as_table(table)
    d, alpha = numbers(table, "d"), numbers(table, "alpha")
    require(table, "d", (d >= 1) & (d < np.inf), "finite and at least 1")
    require(table, "alpha", (alpha > 0) & (alpha < np.inf), "positive and finite")
    if "m_star" in table and table["m_star"].nunique() > 1:
        raise QsweepError("the table has several m_star, each with a limit of its own; pass one")
    return Thresholds.of_seeds(d, alpha).extrapolate(level)
