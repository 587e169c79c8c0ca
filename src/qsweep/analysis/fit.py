"""Extrapolating the threshold α_c from convergence times, as in section B.3 of the paper."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from statsmodels.regression.linear_model import OLS

from qsweep.analysis.power_law import OK, TOO_FEW, ZERO_TIME, fit_power_laws
from qsweep.analysis.settings import Fit
from qsweep.errors import QsweepError
from qsweep.model.losses import Array

_BATCH_ENTRIES = 2_000_000  # bounds the bootstrap's memory


@dataclass(frozen=True, eq=False)
class ThresholdFit:
    """T ≈ amplitude·(α − α_c)^−θ. Unless `status` is "ok", it says why the numbers are None."""

    status: str
    points: int
    cells: pd.DataFrame = field(repr=False)  # alpha, runs, recovered, median_time, fitted
    alpha_c: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    bootstrap_low: float | None = None
    bootstrap_high: float | None = None
    window_low: float | None = None
    window_high: float | None = None
    theta: float | None = None
    amplitude: float | None = None
    alpha_half: float | None = None  # where half the seeds recover; needs no fit

    def record(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "cells"}


def _numbers(table: pd.DataFrame, name: str) -> Array:
    if name not in table:
        raise QsweepError(f"the table needs a column '{name}'; it has {list(table.columns)}")
    try:
        values: Array = pd.to_numeric(table[name]).to_numpy(dtype=float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise QsweepError(f"column '{name}' must hold numbers: {error}") from None
    return values


class _Cells:
    """The times at each α, sorted, with runs that never recovered at +∞."""

    def __init__(self, table: pd.DataFrame) -> None:
        alpha, time = _numbers(table, "alpha"), _numbers(table, "time")
        for name, values, bad, rule in [
            ("alpha", alpha, ~((alpha > 0) & (alpha < np.inf)), "positive and finite"),
            ("time", time, time < 0, "at least 0"),
        ]:
            if bad.any():
                row = table.index[bad.argmax()]
                raise QsweepError(f"{name} must be {rule} (got {values[bad][0]} in row {row})")
        time = np.where(np.isnan(time), np.inf, time)
        alpha = np.round(alpha, 12)  # 0.1 + 0.2 and 0.3 are one cell
        self.seeds, seed = 0, np.zeros(len(time), int)
        if "seed" in table:
            seed, labels = pd.factorize(table["seed"], sort=True)
            if (seed < 0).any():
                raise QsweepError(f"seed is missing in row {table.index[seed.argmin()]}")
            twice = pd.DataFrame({"alpha": alpha, "seed": seed}).duplicated().to_numpy()
            if twice.any():
                k = twice.argmax()
                raise QsweepError(
                    f"row {table.index[k]} repeats alpha = {alpha[k]:g} with seed {labels[seed[k]]}"
                    "; fit each d, m_star and setting apart"
                )
            self.seeds = len(labels)
        order = np.lexsort((seed, time, alpha))
        self.alpha, starts = np.unique(alpha[order], return_index=True)
        self.times = np.split(time[order], starts[1:])[: len(starts)]
        self.owners = np.split(seed[order], starts[1:])[: len(starts)]

    def summarise(self, counts: NDArray[np.int64]) -> tuple[Array, Array]:
        """Medians and recovered shares, with seed s taken counts[row, s] times."""
        medians, shares = np.zeros((2, len(counts), len(self.alpha)))
        for k, (times, owners) in enumerate(zip(self.times, self.owners, strict=True)):
            weights = counts[:, owners]
            below = weights.cumsum(axis=1)
            total = below[:, -1:]
            lower, upper = (2 * below >= total).argmax(axis=1), (2 * below > total).argmax(axis=1)
            medians[:, k] = times[lower] / 2 + times[upper] / 2
            shares[:, k] = weights @ np.isfinite(times) / np.maximum(total[:, 0], 1)
        return medians, shares


def _usable(medians: Array, shares: Array, settings: Fit) -> NDArray[np.bool_]:
    return (shares >= settings.min_recovered - 1e-12) & (medians > 0) & np.isfinite(medians)


def _t_interval(alpha: Array, times: Array, alpha_c: float, theta: float, level: float) -> Array:
    """Student's t on the model linearised at the optimum, with points − 3 degrees of freedom."""
    gap = alpha - alpha_c
    design = np.column_stack([np.ones_like(gap), -np.log(gap), theta / gap])
    regression = OLS(np.log(times), design).fit()
    low, high = regression.conf_int(1 - level)[2]
    return alpha_c + (high - low) / 2 * np.array([-1.0, 1.0])


def _bootstrap(cells: _Cells, settings: Fit) -> Array | tuple[None, None]:
    """The percentile interval from resampling whole seeds, which cells have in common."""
    rng = np.random.default_rng(0)
    estimates = [np.zeros(0)]
    batch = max(1, _BATCH_ENTRIES // max(cells.seeds, 60 * len(cells.alpha)))
    for start in range(0, settings.bootstrap if cells.seeds > 1 else 0, batch):
        size = min(batch, settings.bootstrap - start)
        counts = rng.multinomial(cells.seeds, np.full(cells.seeds, 1 / cells.seeds), size)
        medians, shares = cells.summarise(counts)
        laws = fit_power_laws(cells.alpha, medians, _usable(medians, shares, settings))
        # An optimum at a bound still counts: leaving it out would narrow the interval.
        estimates.append(laws.alpha_c[laws.status != TOO_FEW])
    values = np.concatenate(estimates)
    if len(values) <= settings.bootstrap / 2:
        return None, None
    return np.quantile(values, [(1 - settings.confidence) / 2, (1 + settings.confidence) / 2])


def _window_range(alpha: Array, times: Array) -> tuple[float, float] | tuple[None, None]:
    """The range of α_c when up to two of the lowest points and a third of the highest go."""
    count, index = len(alpha), np.arange(len(alpha))
    cuts = [(low, high) for low in range(3) for high in {0, count // 6, count // 3}]
    used = np.array([(index >= low) & (index < count - high) for low, high in cuts])
    laws = fit_power_laws(alpha, np.broadcast_to(times, used.shape), used)
    values = laws.alpha_c[laws.status == OK]
    return (values.min(), values.max()) if len(values) > 1 else (None, None)


def _half_point(alpha: Array, shares: Array) -> float | None:
    """Where the recovered share last rises through one half, interpolated."""
    below = np.flatnonzero(shares < 0.5)
    if not len(below) or below[-1] == len(alpha) - 1:
        return None
    pair = slice(below[-1], below[-1] + 2)
    return float(np.interp(0.5, shares[pair], alpha[pair]))


def fit_threshold(table: Any, **settings: Any) -> ThresholdFit:
    """Fit the median convergence time at each α to a power law that diverges at α_c.

    `table` has the columns `alpha`, `time` and optionally `seed`. A time of NaN or inf marks a
    run that never recovered; keep such rows, since dropping them biases α_c low. Takes the
    config's `fit` keys: `confidence`, `min_recovered` and `bootstrap`.
    """
    options = Fit.parse(settings)
    cells = _Cells(pd.DataFrame(table))
    medians, shares = cells.summarise(np.ones((1, max(cells.seeds, 1)), np.int64))
    used = _usable(medians, shares, options)
    summary = pd.DataFrame(
        {
            "alpha": cells.alpha,
            "runs": [len(times) for times in cells.times],
            "recovered": shares[0],
            "median_time": medians[0],
            "fitted": used[0],
        }
    )
    points, half = int(used.sum()), _half_point(cells.alpha, shares[0])
    if not points:
        status = ZERO_TIME if (medians == 0).any() else TOO_FEW
        return ThresholdFit(status, 0, summary, alpha_half=half)
    law = fit_power_laws(cells.alpha, medians, used)
    if law.status[0] != OK:
        return ThresholdFit(str(law.status[0]), points, summary, alpha_half=half)

    alpha, times = cells.alpha[used[0]], medians[used]
    alpha_c, theta = law.alpha_c[0], law.theta[0]
    numbers = [
        alpha_c,
        *_t_interval(alpha, times, alpha_c, theta, options.confidence),
        *_bootstrap(cells, options),
        *_window_range(alpha, times),
        theta,
        math.exp(min(law.intercept[0], 700)),
        half,
    ]
    return ThresholdFit(OK, points, summary, *(None if x is None else float(x) for x in numbers))
