"""Least squares for log T = c − θ·log(α − α_c), profiled over α_c."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qsweep.model.losses import Array

MIN_POINTS = 4  # three parameters, and one degree of freedom for the interval
MIN_GROWTH = 2.0  # times that vary by less than this factor show no divergence
_NEAREST = 1e-6  # α_c is sought from 0 up to this share below the lowest α

OK = "ok"
TOO_FEW = "too few points"
NO_DIVERGENCE = "no divergence"
AT_BOUND = "optimum at a bound"
ZERO_TIME = "recovered at time 0"


class PowerLaws(NamedTuple):
    """One entry for each data set; the numbers mean something only where `status` is OK."""

    status: NDArray[np.str_]
    alpha_c: Array
    theta: Array
    intercept: Array


def fit_power_laws(alpha: Array, times: Array, used: NDArray[np.bool_]) -> PowerLaws:
    """Fit each row of `times` on its `used` entries. `alpha` is increasing.

    For a given α_c the fit is linear. So α_c is found on a grid in log(α_min − α_c), which
    needs no starting guess, and the grid is then narrowed around its best point.
    """
    rows = np.arange(len(times))
    weights = used / np.maximum(used.sum(axis=1, keepdims=True), 1)
    logs = np.log(np.where(used, times, 1.0))
    mean_log = (weights * logs).sum(axis=1)
    centred = np.where(used, logs - mean_log[:, None], 0.0)
    first = used.argmax(axis=1)
    lowest = alpha[first]
    beyond = np.maximum(alpha - lowest[:, None], 0.0)

    floor, ceiling = np.log(_NEAREST * lowest), np.log(lowest)
    low, high = floor, ceiling
    for points in [60] + [9] * 12:
        grid = np.linspace(low, high, points, axis=1)
        x = np.log(beyond[:, None, :] + np.exp(grid)[:, :, None])
        mean_x = np.einsum("rgp,rp->rg", x, weights)
        x -= mean_x[:, :, None]
        variance = np.einsum("rgp,rgp,rp->rg", x, x, weights) + 1e-300
        slope = np.einsum("rgp,rp->rg", x, weights * centred) / variance
        misfit = centred[:, None, :] - slope[:, :, None] * x
        best = np.einsum("rgp,rgp,rp->rg", misfit, misfit, weights).argmin(axis=1)
        low, high = (
            grid[rows, np.maximum(best - 1, 0)],
            grid[rows, np.minimum(best + 1, points - 1)],
        )

    gap, theta = grid[rows, best], -slope[rows, best]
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
    return PowerLaws(status, lowest - np.exp(gap), theta, mean_log + theta * mean_x[rows, best])
