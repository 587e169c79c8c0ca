"""A table of convergence times, checked and sorted into one cell for each α."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import ndtri

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep.analysis.half_recovery import Shares, Tally
from qsweep.analysis.table_validation import Table, as_table, levels, numbers, require

_BATCH_ENTRIES = 2_000_000  # bounds the memory that resamples take


def _one_sample(table: pd.DataFrame) -> float:
    """The α of one sample, if the table says what d is; else 0."""
    if list(table.columns).count("d") != 1:
        return 0.0
    d = pd.to_numeric(table["d"], errors="coerce").astype(float).unique()
    return 1 / float(d[0]) if len(d) == 1 and d[0] >= 1 else 0.0


class Cells:
    """The times at each α, sorted, with runs that never recovered at +∞."""

    def __init__(self, source: Table) -> None:
        table = as_table(source)
        alpha, time = numbers(table, "alpha"), numbers(table, "time")
        require(table, "alpha", (alpha > 0) & (alpha < np.inf), "positive and finite")
        require(table, "time", ~(time < 0), "at least 0")
        time = np.where(np.isnan(time), np.inf, time)
        alpha = np.round(levels(alpha), 12)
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

        self.runs = np.array([len(times) for times in self.times], int)
        outcome = table["outcome"].to_numpy(str) if "outcome" in table else np.full(len(time), "")
        self._outcomes = np.split(outcome[order], starts[1:])[: len(starts)]
        self._step = _one_sample(table)
        (self.medians,), (self.shares,) = self._summarise(np.ones((1, max(self.seeds, 1)), int))

    def _summarise(self, counts: NDArray[np.int64]) -> tuple[Array, Array]:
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

    def resample(self, count: int) -> Iterator[tuple[Array, Array]]:
        """Batches of medians and shares, from resamples of whole seeds, which cells share."""
        rng = np.random.default_rng(0)
        batch = max(1, _BATCH_ENTRIES // max(self.seeds, 60 * len(self.alpha)))
        for start in range(0, count, batch):
            chances = np.full(self.seeds, 1 / self.seeds)
            yield self._summarise(rng.multinomial(self.seeds, chances, min(batch, count - start)))

    def log_variances(self) -> Array:
        """The sampling variance of each log median; NaN unless the median is finite and positive.

        It is judged from the runs that are faster than the median, which no budget has cut short.
        """
        spreads = np.full(len(self.alpha), np.nan)
        for k in np.flatnonzero((self.medians > 0) & (self.medians < np.inf)):
            faster = self.times[k][: self.runs[k] // 2 + 1]
            lower = np.interp(0.25 * (self.runs[k] - 1), np.arange(len(faster)), faster)
            spreads[k] = np.log(self.medians[k] / max(lower, 1e-6 * self.medians[k])) / ndtri(0.75)
        return np.pi / 2 * spreads**2 / self.runs

    def count(self, *outcomes: str) -> NDArray[np.int64]:
        """How many runs of each cell ended in one of these ways."""
        return np.array([np.isin(own, outcomes).sum() for own in self._outcomes], int)

    def recovery(self, confidence: float, also: str | None = None) -> Shares:
        """The shares that recovered, or ended with the outcome `also`."""
        tallies = [
            Tally.of(alpha, np.isfinite(times) | (outcomes == also), seeds if self.seeds else None)
            for alpha, times, outcomes, seeds in zip(
                self.alpha, self.times, self._outcomes, self.owners, strict=True
            )
        ]
        return Shares(tallies, confidence, self._step)
