"""The exponent of a power law, y ∝ x^exponent, and whether a curve is one."""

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
_CHANCE = 0.01  # that noise alone passes for a bend
# With small errors every curve bends. It counts if the slope strays by this share, and this much.
_BEND_SHARE, _LEAST_BEND = 0.1, 0.02
_MOST_DEGREE, _ROUNDING = 5, 1e-12


@dataclass(frozen=True)
class ExponentFit:
    """y ≈ amplitude·x^exponent.

    Attributes:
        status: `ok`, `not a power law` or `too few points`.
        exponent: The slope of log y against log x. For `not a power law` it is only the mean slope
            over this range, and for `too few points` it and the next three are None.
        ci_low: The lower end of its t interval.
        ci_high: The upper end.
        amplitude: The law's y at x = 1.
        points: How many values of x there were.
    """

    status: str
    exponent: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    amplitude: float | None = None
    points: int = 0


class _Doubt(NamedTuple):
    error: float  # the slope's standard error
    freedom: int
    straight: float  # the chance of so large a misfit, if the truth is a line


def _lines(x: Array, y: Array) -> tuple[Array, Array]:
    """For each row of y, which has NaN at unused points: its slope, and its residuals."""
    x = np.where(np.isnan(y), np.nan, x)
    x, y = (np.nan_to_num(v - np.nanmean(v, axis=-1, keepdims=True)) for v in (x, y))
    slopes = np.vecdot(x, y) / np.vecdot(x, x)
    return slopes, y - slopes[..., None] * x


def _over_seeds(x: Array, y: Array, place: NDArray[np.intp], seed: NDArray[np.intp]) -> _Doubt:
    """By leaving out whole seeds, whose runs at different x may be correlated in any way.

    Where every seed has every x, this is the t interval of the seeds' own slopes. The misfit is
    judged by an F test with the degrees of freedom of Huynh and Feldt.
    """
    seeds = int(seed.max()) + 1
    values, there = np.zeros((2, seeds, len(x)))
    values[seed, place], there[seed, place] = y, 1
    residuals = _lines(x, values.sum(axis=0) / there.sum(axis=0))[1]
    with np.errstate(invalid="ignore"):
        slopes, others = _lines(x, (values.sum(axis=0) - values) / (there.sum(axis=0) - there))
    powers = np.linalg.svd(others - others.mean(axis=0), compute_uv=False) ** 2
    powers = np.maximum(powers * (seeds - 1) / seeds, 1e-100)
    seen = powers.sum() ** 2 / (powers @ powers)
    shapes = np.clip((seeds * seen - 2) / max(seeds - 1 - seen, 1e-9), 1, len(x) - 2)
    straight = fdtrc(shapes, shapes * (seeds - 1), residuals @ residuals / powers.sum())
    return _Doubt(float(slopes.std() * np.sqrt(seeds - 1)), seeds - 1, float(straight))


def _over_rows(x: Array, y: Array) -> _Doubt:
    """For independent rows. The line is tested against polynomials, if there are rows to spare."""
    degrees = np.arange(1, min(_MOST_DEGREE, len(np.unique(x)) - 1, len(x) - 2) + 1)
    misfits = np.array([((Legendre.fit(x, y, k)(x) - y) ** 2).sum() for k in degrees]) + 1e-100
    added, left = degrees[1:] - 1, len(x) - degrees[1:] - 1
    chances = fdtrc(added, left, np.maximum(misfits[0] / misfits[1:] - 1, 0) * left / added)
    error = np.sqrt(misfits[0] / (len(x) - 2) / (len(x) * x.var()))
    return _Doubt(float(error), len(x) - 2, float(chances.min(initial=1) * len(chances)))


def _seeds(table: pd.DataFrame, name: str, place: NDArray[np.intp]) -> NDArray[np.intp] | None:
    """Each row's seed, numbered from 0, if rows share seeds and any one seed can be left out."""
    if "seed" not in table or table["seed"].nunique() == len(table):
        return None
    seed, labels = pd.factorize(table["seed"], sort=True)
    require(table, "seed", seed >= 0, "given")
    twice = pd.DataFrame({"x": place, "seed": seed}).duplicated().to_numpy()
    if twice.any():
        k = twice.argmax()
        raise QsweepError(
            f"row {table.index[k]} repeats {name} = {table[name].iloc[k]} with seed "
            f"{labels[seed[k]]}; fit each d, m_star and setting apart"
        )
    alone = np.bincount(place)[place] == 1
    return seed if place.max() + 1 - np.bincount(seed, alone).max() >= 2 else None


def fit_exponent(
    table: Table, x: str = "n", y: str = "mse", *, confidence: float = 0.95
) -> ExponentFit:
    """Fit y = amplitude·x^exponent, by least squares on logarithms. A falling y has exponent < 0.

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
    _, first, place = np.unique(sizes, return_index=True, return_inverse=True)
    if len(first) < 3:
        return ExponentFit(TOO_FEW, points=len(first))
    at, logs = np.log(sizes[first]), np.log(values)
    means = np.bincount(place, logs) / np.bincount(place)
    if (seed := _seeds(table, x, place)) is None:
        doubt, (slope, intercept) = _over_rows(at[place], logs), np.polyfit(at[place], logs, 1)
    else:
        doubt, (slope, intercept) = _over_seeds(at, logs, place, seed), np.polyfit(at, means, 1)
    # A parabola that misses its line by r at the ends has a slope there that is off by 6r/span.
    bend = 6 * np.abs(means - intercept - slope * at).max() / np.ptp(at)
    bent = doubt.straight < _CHANCE and bend > max(_BEND_SHARE * abs(slope), _LEAST_BEND)
    half = stdtrit(doubt.freedom, (1 + confidence) / 2) * max(doubt.error, _ROUNDING)
    with np.errstate(over="ignore"):
        slope, half, amplitude = float(slope), float(half), float(np.exp(intercept))
    status = NO_POWER_LAW if bent else OK
    return ExponentFit(status, slope, slope - half, slope + half, amplitude, len(first))
