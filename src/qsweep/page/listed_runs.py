"""The runs that the page lists one by one, with their numbers and their curves.

A large study has too many runs for one file. The page then lists the first few seeds of each
outcome in each cell, so that a rare outcome is never left out.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qsweep._util.array_types import Array
from qsweep.analysis.varied_settings import certified_by
from qsweep.engines.settings import OUTCOMES
from qsweep.page.packed_arrays import PackedArrays
from qsweep.store.result_tables import Results

ENDINGS = [*OUTCOMES, "error"]
# The most runs that are listed, and the most numbers in their curves. They bound the page's size.
MOST_RUNS, MOST_NUMBERS = 100_000, 12e6
_MOST_SEEDS = 300  # of one outcome in one cell, which bounds the time to answer a click
_MOST_SAMPLES = 160  # of one run's recording. A loss curve never has more
_MOST_ENTRIES = 6  # of a recorded array
_KEYS = ["group", "n", "seed"]
_NUMBERS = [
    *["time", "final_time", "train_loss", "population_loss", "mse", "overlap", "best_loss"],
    *["learning_rate", "stable_learning_rate"],
]


def _curve_columns(results: Results) -> dict[str, dict[str, int]]:
    """Return the columns that the page draws, by table, each with its number of curves."""
    recording = results.recording
    arrays = {"eigenvalues", "hessian", *(use.name for use in recording.plugin_observables)}
    arrays -= set(recording.scalars)
    recorded = {
        name: _MOST_ENTRIES if name in arrays else 1
        for name in recording.names
        if name not in ("student", "weights")
    }
    tables = {"curves": {"population_loss": 1, "train_loss": 1}, "trajectories": recorded}
    return {table: columns for table, columns in tables.items() if columns}


def _run_starts(batch: pa.RecordBatch) -> np.ndarray:
    """Return the indices of the rows of a table of curves at which another run begins."""
    keys = [batch["group"].indices.to_numpy(), batch["n"].to_numpy(), batch["seed"].to_numpy()]
    changes = np.any([key[1:] != key[:-1] for key in keys], axis=0)
    return np.flatnonzero(np.append(True, changes))


def _entries(column: pa.Array, count: int) -> Iterator[Array]:
    """Yield a column of numbers, or the first `count` entries of a column of lists, with NaNs."""
    if not pa.types.is_list(column.type):
        yield column.to_numpy(zero_copy_only=False)
        return
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    values = np.append(column.flatten().to_numpy(zero_copy_only=False), np.nan)
    for k in range(count):
        yield values[np.where(k < lengths, lengths.cumsum() - lengths + k, -1)]


class ListedRuns:
    """The runs of a study that its page lists, in order of group, sample size and seed.

    Attributes:
        counts: For each cell, by the number of its group and its n, how many runs had each ending.
        runs: The listed runs' rows, with the columns `place` for their group's number and `ending`.
    """

    def __init__(self, results: Results) -> None:
        self._results, self._curves = results, _curve_columns(results)
        self._numbers = [*_NUMBERS, *results.recording.scalars]
        wanted = [*_KEYS, "outcome", "error", "unique", "optimal", *self._numbers]
        runs = results.read("runs", wanted)
        runs["place"] = pd.Index(results.thresholds["group"]).get_indexer(runs["group"])
        runs["ending"] = pd.Index(ENDINGS).get_indexer(runs["outcome"].fillna("error"))
        runs = runs.sort_values(["place", "n", "seed"], ignore_index=True)
        alike = runs.groupby(["place", "n", "ending"])
        self.counts = (
            alike.size().unstack(fill_value=0).reindex(columns=range(len(ENDINGS)), fill_value=0)
        )
        ranks = alike.cumcount()
        ranks = ranks[ranks < _MOST_SEEDS].sort_values(kind="stable")
        self.runs = runs.loc[ranks.index[: self._room(len(runs))].sort_values()].reset_index()

    def _room(self, total: int) -> int:
        """Return how many of the study's `total` runs have room on the page."""
        numbers = 0.0
        for table, columns in self._curves.items():
            samples = min(self._results.length(table) / max(total, 1), _MOST_SAMPLES)
            numbers += samples * (1 + sum(columns.values()))
        return int(min(MOST_RUNS, MOST_NUMBERS / max(numbers, 1)))

    def _samples(self, table: str) -> tuple[np.ndarray, list[Array]]:
        """Return the listed runs' samples in a table of curves, in order of run and time.

        The first array gives each sample's run. The list holds the times, and then each curve.
        """
        columns, listed = self._curves[table], pd.MultiIndex.from_frame(self.runs[_KEYS])
        owners, parts = [np.zeros(0, int)], [np.zeros((1 + sum(columns.values()), 0))]
        for batch in self._results.batches(table, [*_KEYS, "time", *columns]):
            starts = _run_starts(batch)
            keys = pd.MultiIndex.from_frame(batch.select(_KEYS).take(starts).to_pandas())
            lengths = np.diff(starts, append=len(batch))
            owner, length = (np.repeat(x, lengths) for x in (listed.get_indexer(keys), lengths))
            before_end = np.repeat(starts, lengths) + length - 1 - np.arange(len(batch))
            kept = (owner >= 0) & (before_end % -(-length // _MOST_SAMPLES) == 0)
            batch = batch.filter(kept)
            curves = [x for name, count in columns.items() for x in _entries(batch[name], count)]
            owners.append(owner[kept])
            parts.append(np.array([batch["time"].to_numpy(), *curves]))
        owner = np.concatenate(owners)
        order = np.argsort(owner, kind="stable")
        return owner[order], list(np.concatenate(parts, axis=1)[:, order])

    def _certified_from(self) -> pd.Series:
        """Return each listed run's least n at which its seed's teacher is certified unique."""
        settings = certified_by(self._results.thresholds).iloc[self.runs["place"]]
        seeds = settings.assign(seed=self.runs["seed"].to_numpy())
        sizes = seeds.merge(self._results.certificates[[*seeds, "n_unique"]], how="left")
        return sizes["n_unique"].where(self.runs["unique"].notna())

    def pack(self, arrays: PackedArrays) -> dict[str, Any]:
        """Add the listed runs to the page's `arrays`, and return what describes those arrays."""
        runs, panels = self.runs, []
        arrays.add("seed", runs["seed"], "i8")
        arrays.add("ending", runs["ending"], "u1")
        errors, messages = pd.factorize(runs["error"])
        arrays.add("error", errors)
        arrays.add("n_unique", self._certified_from())
        for name in ("unique", "optimal"):
            arrays.add(name, runs[name].astype(float))
        for name in self._numbers:
            arrays.add(f"run {name}", runs[name])
        # Runs share their steps though not their times, so the steps compress to almost nothing.
        rates = runs["learning_rate"].to_numpy(float)
        for table, columns in self._curves.items():
            owner, (times, *curves) = self._samples(table)
            arrays.add(f"{table} from", owner.searchsorted(np.arange(len(runs) + 1)), "u4")
            arrays.add_curve(f"{table} steps", times / rates[owner])
            for name, count in columns.items():
                names = [f"{table}: {name} {k}" for k in range(count)]
                for entry in names:
                    arrays.add_curve(entry, curves.pop(0))
                panels.append({"name": name, "table": table, "curves": names})
        return {"numbers": self._numbers, "errors": list(messages), "panels": panels}
