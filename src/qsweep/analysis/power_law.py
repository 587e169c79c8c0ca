"""Weighted least squares for a power law by which the convergence time T diverges at α_c.

The law is log T = c − θ·log(α − α_c) + b·log α, with α = n/d. The pure law has b = 0, and b
corrects it far from α_c. The fit is linear in c, θ and b, and is profiled over α_c.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr

from qsweep._util.array_types import Array

MIN_POINTS = 4  # three parameters, and one degree of freedom for the interval
# Times that vary by less than this factor show no divergence. It is a heuristic: a lower factor
# gives estimates from grids that lie far from α_c.
MIN_GROWTH = 2.0
# The one-sided level of the test for θ > 0. It is strict because α_c is fitted too, which favours a
# trend. docs/science/thresholds.md gives the rate of false estimates on trendless noise.
TREND_LEVEL = 0.001
# α_c is sought from 0 up to (1 − this) times the lowest α that is fitted.
_NEAREST = 1e-6

# The statuses of a fit.
OK = "ok"
TOO_FEW = "too few points"
NO_DIVERGENCE = "no divergence"
AT_BOUND = "optimum at a bound"
ZERO_TIME = "recovered at time 0"
OWN_SUCCESS = "own measure of success"  # which has no time, so no law is fitted


class Correction(NamedTuple):
    """A normal prior on the coefficient b in the law T ∝ (α − α_c)^−θ·α^b.

    The prior's mean is share·θ + offset. The defaults fix b = 0, which is the pure power law.

    Attributes:
        share: The multiple of θ in the mean.
        variance: The prior's variance, on the scale on which a point's variance is 1/weight.
        offset: The constant in the mean: one number, or one for each data set.
    """

    share: float = 0.0
    variance: float = 0.0
    offset: Array | float = 0.0


PURE = Correction()


class PowerLaws(NamedTuple):
    """Fits of log T = c − θ·log(α − α_c) + b·log α, as arrays with an entry for each data set.

    Attributes:
        status: "ok", or why the fit failed. The numbers are estimates only where it is "ok".
        alpha_c: α_c, at which the time T diverges.
        theta: The exponent θ.
        correction: The coefficient b.
        intercept: The constant c.
        misfit: The weighted sum of squared residuals, plus the penalty from the prior on b.
    """

    status: NDArray[np.str_]
    alpha_c: Array
    theta: Array
    correction: Array
    intercept: Array
    misfit: Array


def fit_power_laws(
    alpha: Array, times: Array, weights: Array, prior: Correction = PURE, rounds: int = 12
) -> PowerLaws:
    """Fit log T = c − θ·log(α − α_c) + b·log α to each row of `times`, by weighted least squares.

    For a given α_c the fit is linear. So α_c is found on a grid in log(α_min − α_c), where α_min is
    the lowest α in use. This needs no starting guess.

    Args:
        alpha: The values of α, in increasing order.
        times: The times T, with a row for each data set and a column for each α.
        weights: The weight of each log T, in the same shape. A weight of 0 leaves the point out.
        prior: The prior on b. The default fixes b = 0.
        rounds: How many times the grid is narrowed fourfold about its best point.
    """
    rows, used, log_alpha = np.arange(len(times)), weights > 0, np.log(alpha)
    logs = np.log(np.where(used, times, 1.0))
    offset = np.broadcast_to(prior.offset, len(rows))
    weight = np.asarray(weights, float)[:, :, None]
    total = weight.sum(axis=1, keepdims=True) + 1e-300

    # Arrays below have the axes (data set, grid, α).
    def mean(values: Array) -> Array:
        return values @ weight / total

    centred_log_alpha = log_alpha - mean(log_alpha[None, None])
    ridge_factor = prior.variance / (1 + prior.variance * (centred_log_alpha**2 @ weight))

    def residuals(values: Array) -> tuple[Array, Array]:
        """Regress `values` on 1 and log α, under the prior on b; return the residuals and slope."""
        values = values - mean(values)
        slope = ridge_factor * (values @ (weight * centred_log_alpha.mT))
        return values - slope * centred_log_alpha, slope

    def inner(one: tuple[Array, Array], other: tuple[Array, Array]) -> Array:
        """Return the weighted inner product of two `residuals` results, with the prior's term."""
        penalty = one[1] * other[1] / prior.variance if prior.variance else 0.0
        return (one[0] * other[0]) @ weight + penalty

    y = residuals((logs - offset[:, None] * log_alpha)[:, None])
    lowest = alpha[used.argmax(axis=1)]
    above_lowest = np.maximum(alpha - lowest[:, None], 0.0)[:, None]
    floor, ceiling = np.log(_NEAREST * lowest), np.log(lowest)
    low, high = floor, ceiling
    for points in [60] + [9] * rounds:
        grid = np.linspace(low, high, points, axis=1)
        regressor = prior.share * log_alpha - np.log(above_lowest + np.exp(grid)[:, :, None])
        x = residuals(regressor)
        slope = inner(x, y) / (inner(x, x) + 1e-300)
        remainder = y[0] - slope * x[0], y[1] - slope * x[1]
        misfits = inner(remainder, remainder)[:, :, 0]
        best = misfits.argmin(axis=1)
        low, high = (grid[rows, np.clip(best + side, 0, points - 1)] for side in (-1, 1))

    log_gap, theta = grid[rows, best], slope[rows, best, 0]
    correction = prior.share * theta + offset + remainder[1][rows, best, 0]
    law = correction[:, None] * log_alpha - theta[:, None] * np.log(
        above_lowest[:, 0] + np.exp(log_gap)[:, None]
    )
    growth = np.where(used, logs, -np.inf).max(axis=1) - np.where(used, logs, np.inf).min(axis=1)
    status = np.select(
        [
            used.sum(axis=1) < MIN_POINTS,
            (growth < np.log(MIN_GROWTH)) | (theta <= 0),
            np.minimum(log_gap - floor, ceiling - log_gap) < 1e-4,
        ],
        [TOO_FEW, NO_DIVERGENCE, AT_BOUND],
        OK,
    )
    intercept = mean((logs - law)[:, None])[:, 0, 0]
    return PowerLaws(
        status, lowest - np.exp(log_gap), theta, correction, intercept, misfits[rows, best]
    )


def has_trend(alpha: Array, times: Array) -> bool:
    """Return whether `times` fall significantly as `alpha` grows.

    The pure power law T ∝ (α − α_c)^−θ is fitted without weights, and θ > 0 is tested by a
    one-sided Student's t on the scatter about it.
    """
    law = fit_power_laws(alpha, times[None], np.ones((1, len(alpha))), rounds=6)
    explained, dof = np.log(times).var() * len(alpha) - law.misfit[0], len(alpha) - 2
    t_statistic = np.sqrt(max(explained, 0.0) * dof / (law.misfit[0] + 1e-100))
    return bool(law.theta[0] > 0 and stdtr(dof, -t_statistic) < TREND_LEVEL)
