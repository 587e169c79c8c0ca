"""A table of convergence times, validated and split into cells: the runs at each α = n/d."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import ndtri

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep.analysis.half_recovery_point import Shares, Tally
from qsweep.analysis.table_validation import Table, as_table, levels, numbers, require

# The most array entries that one batch of bootstrap resamples may hold. It is a heuristic: larger
# batches take more memory and fewer Python calls.
_BATCH_ENTRIES = 2_000_000


def _alpha_per_sample(table: pd.DataFrame) -> float:
    """Return 1/d, the change in α from one more sample, or 0 if the table has no single d."""
    if list(table.columns).count("d") != 1:
        return 0.0
    d = pd.to_numeric(table["d"], errors="coerce").astype(float).unique()
    return 1 / float(d[0]) if len(d) == 1 and d[0] >= 1 else 0.0


class Cells:
    """The convergence times of one group of runs, split by α = n/d and sorted within each α.

    The runs at one α are a cell. A run that never recovered the teacher has the time +∞. The source
    table needs the columns `alpha` and `time`, and may have `seed`, `outcome` and `d`.

    Attributes:
        alpha: The distinct values of α, in increasing order. The sequences below follow this order.
        times: Each cell's convergence times, in increasing order.
        seed_indices: For each of those times, the run's seed, numbered from 0.
        seeds: The number of distinct seeds, or 0 if the table has no column `seed`.
        runs: The number of runs in each cell.
        medians: Each cell's median time, which is infinite unless most of its runs recovered.
        shares: The share of each cell's runs that recovered.
    """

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
                raise QsweepError(
                    f"seed is missing in row {table.index[seed.argmin()]}; "
                    "give every row a seed, or drop the column"
                )
            duplicated = pd.DataFrame({"alpha": alpha, "seed": seed}).duplicated().to_numpy()
            if duplicated.any():
                k = duplicated.argmax()
                raise QsweepError(
                    f"row {table.index[k]} repeats alpha = {alpha[k]:g} with seed {labels[seed[k]]}"
                    "; fit each d, m_star and setting separately"
                )
            self.seeds = len(labels)
        order = np.lexsort((seed, time, alpha))
        self.alpha, starts = np.unique(alpha[order], return_index=True)
        self.times = np.split(time[order], starts[1:])[: len(starts)]
        self.seed_indices = np.split(seed[order], starts[1:])[: len(starts)]

        self.runs = np.array([len(times) for times in self.times], int)
        outcome = table["outcome"].to_numpy(str) if "outcome" in table else np.full(len(time), "")
        self._outcomes = np.split(outcome[order], starts[1:])[: len(starts)]
        self._alpha_step = _alpha_per_sample(table)
        (self.medians,), (self.shares,) = self._summarise(np.ones((1, max(self.seeds, 1)), int))

    def _summarise(self, counts: NDArray[np.int64]) -> tuple[Array, Array]:
        """Return each cell's median time and recovered share, for each resample of the seeds.

        Resample r contains seed s `counts[r, s]` times. Both results have a row for each resample
        and a column for each cell.
        """
        medians, shares = np.zeros((2, len(counts), len(self.alpha)))
        for k, (times, seed_indices) in enumerate(zip(self.times, self.seed_indices, strict=True)):
            weights = counts[:, seed_indices]
            cumulative = weights.cumsum(axis=1)
            total = cumulative[:, -1:]
            lower, upper = (
                (2 * cumulative >= total).argmax(axis=1),
                (2 * cumulative > total).argmax(axis=1),
            )
            medians[:, k] = times[lower] / 2 + times[upper] / 2
            shares[:, k] = weights @ np.isfinite(times) / np.maximum(total[:, 0], 1)
        return medians, shares

    def resample(self, count: int) -> Iterator[tuple[Array, Array]]:
        """Yield the median times and recovered shares of `count` bootstrap resamples, in batches.

        Each array has a row for each resample and a column for each cell. A resample draws whole
        seeds with replacement, because one seed's runs at different α are correlated. The random
        stream is fixed, so every call gives the same resamples.
        """
        rng = np.random.default_rng(0)
        batch = max(1, _BATCH_ENTRIES // max(self.seeds, 60 * len(self.alpha)))
        for start in range(0, count, batch):
            probabilities = np.full(self.seeds, 1 / self.seeds)
            yield self._summarise(
                rng.multinomial(self.seeds, probabilities, min(batch, count - start))
            )

    def log_variances(self) -> Array:
        """Return the sampling variance of the logarithm of each cell's median time.

        The median of k normal values has the variance (π/2)·σ²/k. The spread σ of the log times is
        estimated from the distance between their median and their lower quartile, since the step
        budget may have cut the slower runs short. The result is NaN for a cell whose median is zero
        or infinite.
        """
        spreads = np.full(len(self.alpha), np.nan)
        for k in np.flatnonzero((self.medians > 0) & (self.medians < np.inf)):
            faster = self.times[k][: self.runs[k] // 2 + 1]
            quartile = np.interp(0.25 * (self.runs[k] - 1), np.arange(len(faster)), faster)
            spreads[k] = np.log(self.medians[k] / max(quartile, 1e-6 * self.medians[k])) / ndtri(
                0.75
            )
        return np.pi / 2 * spreads**2 / self.runs

    def count(self, *outcomes: str) -> NDArray[np.int64]:
        """Return, for each cell, the number of runs whose outcome is one of `outcomes`."""
        return np.array(
            [np.isin(cell_outcomes, outcomes).sum() for cell_outcomes in self._outcomes], int
        )

    def recovery(self, confidence: float, also: str | None = None) -> Shares:
        """Return the share of runs that recovered at each α, with intervals at level `confidence`.

        Runs whose outcome is `also` are counted as recovered too.
        """
        tallies = [
            Tally.of(alpha, np.isfinite(times) | (outcomes == also), seeds if self.seeds else None)
            for alpha, times, outcomes, seeds in zip(
                self.alpha, self.times, self._outcomes, self.seed_indices, strict=True
            )
        ]
        return Shares(tallies, confidence, self._alpha_step)
