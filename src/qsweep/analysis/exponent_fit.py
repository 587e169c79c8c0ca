"""Fitting the exponent of a power law y ∝ x^exponent, and testing whether a curve follows one."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.polynomial import Legendre
from numpy.typing import NDArray
from scipy.special import fdtrc, stdtrit

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep.analysis.fit_settings import Fit
from qsweep.analysis.power_law import OK, TOO_FEW
from qsweep.analysis.table_validation import Table, as_table, levels, numbers, require

NO_POWER_LAW = "not a power law"
# The significance level of the test for curvature on logarithmic axes.
_SIGNIFICANCE = 0.01
# With small enough errors, any real curve is significantly curved. So the power law is rejected
# only if the local slope also differs from the mean slope by this share of it, and by this absolute
# amount. Both are heuristics; docs/science/scaling.md gives the rates of rejection that result.
_BEND_SHARE, _MIN_BEND = 0.1, 0.02
# The highest degree of polynomial that a line is tested against, and a floor on the slope's
# standard error that stands for rounding. The degree is a heuristic: a higher one detects finer
# wiggles, and has less power against a simple bend.
_MAX_DEGREE, _ROUNDING = 5, 1e-12


@dataclass(frozen=True)
class ExponentFit:
    """The result of `fit_exponent`: the power law y ≈ amplitude·x^exponent, and whether it holds.

    Attributes:
        status: `ok`, `not a power law` or `too few points`.
        exponent: The slope of log y against log x. For `not a power law` it is only the mean slope
            over this range. For `too few points` it is None, as are its interval and `amplitude`.
        ci_low: The lower end of the exponent's Student's t interval.
        ci_high: The upper end of that interval.
        amplitude: The law's y at x = 1.
        points: The number of distinct values of x.
    """

    status: str
    exponent: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    amplitude: float | None = None
    points: int = 0


class _SlopeStatistics(NamedTuple):
    """The uncertainty of a fitted slope, and the result of testing the line for lack of fit.

    Attributes:
        error: The slope's standard error.
        dof: The degrees of freedom of that standard error.
        p_value: The probability of so large a misfit if the true curve is a line.
    """

    error: float
    dof: int
    p_value: float


def _fit_lines(x: Array, y: Array) -> tuple[Array, Array]:
    """Fit a least-squares line to each row of `y` against `x`; return the slopes and residuals.

    Points at which `y` is NaN are left out, and get the residual 0.
    """
    x = np.where(np.isnan(y), np.nan, x)
    x, y = (np.nan_to_num(v - np.nanmean(v, axis=-1, keepdims=True)) for v in (x, y))
    slopes = np.vecdot(x, y) / np.vecdot(x, x)
    return slopes, y - slopes[..., None] * x


def _jackknife_statistics(
    x: Array, y: Array, x_index: NDArray[np.intp], seed: NDArray[np.intp]
) -> _SlopeStatistics:
    """Return the slope's jackknife standard error over seeds, and a test of the line's fit.

    Whole seeds are left out, since one seed's runs at different x may be correlated in any way. If
    every seed has every x, this gives the t interval of the seeds' own slopes. Lack of fit is
    judged by an F test, with the degrees of freedom corrected as by Huynh and Feldt (Journal of
    Educational Statistics, 1976).

    Args:
        x: The distinct values of the abscissa.
        y: The ordinate of each row of the table.
        x_index: For each row, the index of its abscissa in `x`.
        seed: For each row, its seed, numbered from 0.
    """
    seeds = int(seed.max()) + 1
    values, present = np.zeros((2, seeds, len(x)))
    values[seed, x_index], present[seed, x_index] = y, 1
    residuals = _fit_lines(x, values.sum(axis=0) / present.sum(axis=0))[1]
    with np.errstate(invalid="ignore"):
        slopes, jackknife_residuals = _fit_lines(
            x, (values.sum(axis=0) - values) / (present.sum(axis=0) - present)
        )
    variances = (
        np.linalg.svd(jackknife_residuals - jackknife_residuals.mean(axis=0), compute_uv=False) ** 2
    )
    variances = np.maximum(variances * (seeds - 1) / seeds, 1e-100)
    effective_rank = variances.sum() ** 2 / (variances @ variances)
    numerator_dof = np.clip(
        (seeds * effective_rank - 2) / max(seeds - 1 - effective_rank, 1e-9), 1, len(x) - 2
    )
    p_value = fdtrc(
        numerator_dof, numerator_dof * (seeds - 1), residuals @ residuals / variances.sum()
    )
    return _SlopeStatistics(float(slopes.std() * np.sqrt(seeds - 1)), seeds - 1, float(p_value))


def _independent_statistics(x: Array, y: Array) -> _SlopeStatistics:
    """Return the slope's standard error for independent points, and a test of the line's fit.

    The line is compared by F tests with polynomials of higher degree, as far as the number of
    points allows. The smallest p-value is multiplied by the number of tests (Bonferroni).
    """
    degrees = np.arange(1, min(_MAX_DEGREE, len(np.unique(x)) - 1, len(x) - 2) + 1)
    misfits = np.array([((Legendre.fit(x, y, k)(x) - y) ** 2).sum() for k in degrees]) + 1e-100
    added_dof, residual_dof = degrees[1:] - 1, len(x) - degrees[1:] - 1
    p_values = fdtrc(
        added_dof,
        residual_dof,
        np.maximum(misfits[0] / misfits[1:] - 1, 0) * residual_dof / added_dof,
    )
    error = np.sqrt(misfits[0] / (len(x) - 2) / (len(x) * x.var()))
    return _SlopeStatistics(
        float(error), len(x) - 2, float(p_values.min(initial=1) * len(p_values))
    )


def _seed_indices(
    table: pd.DataFrame, name: str, x_index: NDArray[np.intp]
) -> NDArray[np.intp] | None:
    """Return each row's seed, numbered from 0, or None if a jackknife over seeds does not apply.

    The jackknife applies if rows share seeds, and two values of x remain whichever seed is left
    out. `name` is the column of x, and `x_index` numbers each row's x. Two rows with the same x and
    seed raise a QsweepError.
    """
    if "seed" not in table or table["seed"].nunique() == len(table):
        return None
    seed, labels = pd.factorize(table["seed"], sort=True)
    require(table, "seed", seed >= 0, "given")
    duplicated = pd.DataFrame({"x": x_index, "seed": seed}).duplicated().to_numpy()
    if duplicated.any():
        k = duplicated.argmax()
        raise QsweepError(
            f"row {table.index[k]} repeats {name} = {table[name].iloc[k]} with seed "
            f"{labels[seed[k]]}; fit each d, m_star and setting separately"
        )
    alone = np.bincount(x_index)[x_index] == 1
    return seed if x_index.max() + 1 - np.bincount(seed, alone).max() >= 2 else None


def fit_exponent(
    table: Table, x: str = "n", y: str = "mse", *, confidence: float = 0.95
) -> ExponentFit:
    """Fit y = amplitude·x^exponent by least squares on logarithms, and test whether it holds.

    A falling y has a negative exponent. The result also has a confidence interval on the exponent.

    Args:
        table: A DataFrame, or what makes one, such as one group's rows of `results.runs`. Rows with
            the same `seed`, if there is such a column, may be correlated; others are independent.
            Rows with no y, or with the `outcome` `diverged`, are left out.
        x: The column of sizes, all above 0. Default "n".
        y: The column of values, all above 0. Default "mse".
        confidence: The level of the interval. Default 0.95.
    """
    confidence, table = Fit.parse({"confidence": confidence}).confidence, as_table(table)
    table = table[~np.isnan(numbers(table, y))]
    if "outcome" in table:
        table = table[~table["outcome"].isin(["diverged"])]
    sizes, values = numbers(table, x), numbers(table, y)
    for name, column in [(x, sizes), (y, values)]:
        require(table, name, (column > 0) & (column < np.inf), "positive and finite")
    sizes = levels(sizes)
    _, first, x_index = np.unique(sizes, return_index=True, return_inverse=True)
    if len(first) < 3:
        return ExponentFit(TOO_FEW, points=len(first))
    log_x, log_y = np.log(sizes[first]), np.log(values)
    means = np.bincount(x_index, log_y) / np.bincount(x_index)
    if (seed := _seed_indices(table, x, x_index)) is None:
        stats, (slope, intercept) = (
            _independent_statistics(log_x[x_index], log_y),
            np.polyfit(log_x[x_index], log_y, 1),
        )
    else:
        stats, (slope, intercept) = (
            _jackknife_statistics(log_x, log_y, x_index, seed),
            np.polyfit(log_x, means, 1),
        )
    # If a parabola misses its least-squares line by r at the ends of the range, then their slopes
    # there differ by 6r divided by the length of the range.
    slope_change = 6 * np.abs(means - intercept - slope * log_x).max() / np.ptp(log_x)
    curved = stats.p_value < _SIGNIFICANCE and slope_change > max(
        _BEND_SHARE * abs(slope), _MIN_BEND
    )
    half_width = stdtrit(stats.dof, (1 + confidence) / 2) * max(stats.error, _ROUNDING)
    with np.errstate(over="ignore"):
        slope, half_width, amplitude = float(slope), float(half_width), float(np.exp(intercept))
    status = NO_POWER_LAW if curved else OK
    return ExponentFit(status, slope, slope - half_width, slope + half_width, amplitude, len(first))
