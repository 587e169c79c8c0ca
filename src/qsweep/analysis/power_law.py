"""Least squares for log T = c − θ·log(α − α_c) + b·log α, profiled over α_c."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr

from qsweep._util.array_types import Array

MIN_POINTS = 4  # three parameters, and one degree of freedom for the interval
MIN_GROWTH = 2.0  # times that vary by less than this factor show no divergence
# The one-sided level of the test for θ > 0. It is strict because α_c is free to favour a trend.
TREND_LEVEL = 0.001
_NEAREST = 1e-6  # α_c is sought from 0 up to this share below the lowest α

OK = "ok"
TOO_FEW = "too few points"
NO_DIVERGENCE = "no divergence"
AT_BOUND = "optimum at a bound"
ZERO_TIME = "recovered at time 0"


class Correction(NamedTuple):
    """A normal prior on b, with mean share·θ + offset. The default is the pure law, b = 0.

    Its variance is on the scale on which a point's variance is 1/weight.
    """

    share: float = 0.0
    variance: float = 0.0
    offset: Array | float = 0.0  # may have an entry for each data set


PURE = Correction()


class PowerLaws(NamedTuple):
    """One entry for each data set; the numbers mean something only where `status` is OK."""

    status: NDArray[np.str_]
    alpha_c: Array
    theta: Array
    correction: Array  # b
    intercept: Array
    misfit: Array  # the weighted sum of squared residuals, with the prior's


def fit_power_laws(
    alpha: Array, times: Array, weights: Array, prior: Correction = PURE, rounds: int = 12
) -> PowerLaws:
    """Fit each row of `times` where its `weights` are not 0. `alpha` is increasing.

    For a given α_c the fit is linear. So α_c is found on a grid in log(α_min − α_c), which
    needs no starting guess, and each of `rounds` narrows the grid fourfold about its best point.
    """
    rows, used, log_alpha = np.arange(len(times)), weights > 0, np.log(alpha)
    logs = np.log(np.where(used, times, 1.0))
    offset = np.broadcast_to(prior.offset, len(rows))
    weight = np.asarray(weights, float)[:, :, None]
    total = weight.sum(axis=1, keepdims=True) + 1e-300

    # Arrays below have the axes (data set, grid, α).
    def mean(values: Array) -> Array:
        return values @ weight / total

    lever = log_alpha - mean(log_alpha[None, None])
    stiffness = prior.variance / (1 + prior.variance * (lever**2 @ weight))

    def residuals(values: Array) -> tuple[Array, Array]:
        """What c and b leave of the values, and that b."""
        values = values - mean(values)
        slope = stiffness * (values @ (weight * lever.mT))
        return values - slope * lever, slope

    def inner(one: tuple[Array, Array], other: tuple[Array, Array]) -> Array:
        penalty = one[1] * other[1] / prior.variance if prior.variance else 0.0
        return (one[0] * other[0]) @ weight + penalty

    y = residuals((logs - offset[:, None] * log_alpha)[:, None])
    lowest = alpha[used.argmax(axis=1)]
    beyond = np.maximum(alpha - lowest[:, None], 0.0)[:, None]
    floor, ceiling = np.log(_NEAREST * lowest), np.log(lowest)
    low, high = floor, ceiling
    for points in [60] + [9] * rounds:
        grid = np.linspace(low, high, points, axis=1)
        shape = prior.share * log_alpha - np.log(beyond + np.exp(grid)[:, :, None])
        x = residuals(shape)
        slope = inner(x, y) / (inner(x, x) + 1e-300)
        left = y[0] - slope * x[0], y[1] - slope * x[1]
        misfits = inner(left, left)[:, :, 0]
        best = misfits.argmin(axis=1)
        low, high = (grid[rows, np.clip(best + side, 0, points - 1)] for side in (-1, 1))

    gap, theta = grid[rows, best], slope[rows, best, 0]
    correction = prior.share * theta + offset + left[1][rows, best, 0]
    law = correction[:, None] * log_alpha - theta[:, None] * np.log(
        beyond[:, 0] + np.exp(gap)[:, None]
    )
    growth = np.where(used, logs, -np.inf).max(axis=1) - np.where(used, logs, np.inf).min(axis=1)
    status = np.select(
        [
            used.sum(axis=1) < MIN_POINTS,
            (growth < np.log(MIN_GROWTH)) | (theta <= 0),
            np.minimum(gap - floor, ceiling - gap) < 1e-4,
        ],
        [TOO_FEW, NO_DIVERGENCE, AT_BOUND],
        OK,
    )
    intercept = mean((logs - law)[:, None])[:, 0, 0]
    return PowerLaws(
        status, lowest - np.exp(gap), theta, correction, intercept, misfits[rows, best]
    )


def has_trend(alpha: Array, times: Array) -> bool:
    """Whether the best pure law falls significantly, by Student's t on the scatter about it."""
    law = fit_power_laws(alpha, times[None], np.ones((1, len(alpha))), rounds=6)
    explained, freedom = np.log(times).var() * len(alpha) - law.misfit[0], len(alpha) - 2
    score = np.sqrt(max(explained, 0.0) * freedom / (law.misfit[0] + 1e-100))
    return bool(law.theta[0] > 0 and stdtr(freedom, -score) < TREND_LEVEL)
