"""Starting a study's searches for a precision, and replaying them on the stored results.

A search adds runs in rounds, until the interval on the α at which half the seeds recover is narrow
enough. It saves no state besides its runs. It is replayed from its start each time, and sees only
the results that it has asked for and those of its group's fixed grids, so no other stored result
can change its course.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from qsweep._util.array_types import Array
from qsweep.analysis.fit_settings import Fit, Success
from qsweep.analysis.half_recovery_point import Shares, Tally
from qsweep.analysis.precision_search import Counts, Goal, follow
from qsweep.engines.recording_settings import NOTHING
from qsweep.store import final_values
from qsweep.store.arrow_conversion import to_integers
from qsweep.store.seed_and_size_sets import Block, Grid
from qsweep.store.shards import Store
from qsweep.store.study_definition import Group, Search, Study, entry_of
from qsweep.theory.thresholds import grid_centre

# A search tries sample sizes up to 16 times the expected threshold or, if that is more, 4 times its
# largest starting size. These heuristic caps end a search in which nothing recovers.
_MAX_OVER_EXPECTED, _MAX_OVER_START = 16, 4

# Takes the number of seeds that a search wants at each n, and returns the share of them that
# recover at each n, or None if some of the results are missing.
Answer = Callable[[Counts], Shares | None]


def new_search(group: Group, block: Block, precision: float, fit: Fit, max_runs: int) -> Search:
    """Return a search for a precision that has asked for its first round, and has no results.

    Args:
        group: The group of runs whose threshold is sought.
        block: The sample sizes to start from, and the seeds that may be used, in order.
        precision: The half-width, in α = n/d, at which the interval is narrow enough.
        fit: The settings of the fit, for the interval's level and the measure of success.
        max_runs: The most runs that the search may ask for.
    """
    largest = max(block.sizes, default=0)
    max_size = max(_MAX_OVER_EXPECTED * grid_centre(group.ensemble), _MAX_OVER_START * largest)
    goal = Goal(
        precision,
        fit.confidence,
        group.ensemble.d,
        start=block.sizes,
        most_seeds=len(block.seeds),
        most_samples=min(round(max_size), group.ensemble.most_samples),
        most_runs=max_runs,
        timed=group.training.traits.timed and not fit.success,
    )
    return Search(goal, block, follow(goal, lambda counts: None), fit.success)


class StoredShares:
    """A callable that answers one search with the shares of seeds that recover, from the store.

    The shares count only the search's own runs and those of its group's fixed grids.
    """

    def __init__(self, store: Store, group: Group, search: Search) -> None:
        self._search, self._trains = search, bool(search.goal.start)
        recorded = all(
            block.recording.record for block in [search.entry, *group.blocks] if block.sizes
        )
        recording = group.recording if recorded else NOTHING
        self._shard_set = store.shard_set(
            group.spec if self._trains else group.spec.certificate_spec(), recording
        )
        self._group = replace(group, searches=[])

    def _tested_values(self, runs: pa.Table, success: Success) -> Array:
        """Return the column that the user's measure of success tests, for all rows of a shard."""
        spec, column = self._group.spec, success.column
        scalars = [column] * (column in self._shard_set.recording.scalars)
        if column in runs.column_names:
            return final_values.with_nans(runs[column])
        if (values := final_values.derived(runs, spec, scalars).get(column)) is not None:
            return final_values.with_nans(values)
        settings = spec.columns() | {"delta": spec.ensemble.noise_per_d}
        return np.full(len(runs), settings.get(column), float)

    @functools.cached_property
    def _rows(self) -> tuple[np.ndarray, ...]:
        """Five arrays over all stored results: seed, n, whether it failed or diverged, and a value.

        A run's value is its convergence time, or what the user's measure of success tests. That of
        a certificate is the smallest n at which the teacher is the only fit. It is NaN if absent.
        """
        column = "time" if self._trains else "n_unique"
        success = self._search.success if self._trains else None
        wanted = None if success else ["seed", "n", "error", column]
        rows = [[np.zeros(0, kind) for kind in (np.int64, np.int64, bool, bool, float)]]
        for shard in self._shard_set.shards():
            if (table := self._shard_set.read(shard, wanted)) is None:
                continue
            failed = np.array(table["error"].is_valid().to_pylist(), bool)
            if success:
                diverged = np.array(table["outcome"].to_pylist(), object) == "diverged"
                values = self._tested_values(table, success)
            else:
                diverged, values = np.zeros(len(table), bool), final_values.with_nans(table[column])
            rows.append(
                [to_integers(table["seed"]), to_integers(table["n"]), failed, diverged, values]
            )
        return tuple(map(np.concatenate, zip(*rows, strict=True)))

    def _grid(self, counts: Counts) -> Grid:
        """Return the (seed, n) pairs that `counts` asks for, with those of the fixed grids."""
        group = replace(self._group, blocks=self._group.blocks + self._search.blocks(counts))
        return group.grid() if self._trains else Grid.union(group.certified())

    def __call__(self, counts: Counts) -> Shares | None:
        """Return the shares that recover among `counts` seeds at each n, or None if any is missing.

        A result that ended in an error counts as present, but is left out of the shares, as it is
        left out of the fit.
        """
        goal, success, grid = self._search.goal, self._search.success, self._grid(counts)
        seeds, sizes, failed, diverged, values = self._rows
        indices = grid.locate(seeds, sizes)
        if len(np.unique(indices[indices >= 0])) < grid.total:
            return None
        valid = np.flatnonzero((indices >= 0) & ~failed)
        valid = valid[np.unique(indices[valid], return_index=True)[1]]  # a run may be stored twice
        seeds, sizes, values = seeds[valid], sizes[valid], values[valid]
        if not self._trains:
            return Shares.of_thresholds(values[np.isfinite(values)], goal.d, goal.confidence)
        met = success.met_by(values, diverged[valid]) if success else np.isfinite(values)
        tallies = [
            Tally.of(n / goal.d, met[sizes == n], seeds[sizes == n])
            for n in np.unique(sizes).tolist()
        ]
        return Shares(tallies, goal.confidence, 1 / goal.d)


def replay_searches(study: Study, answer_for: Callable[[Group, Search], Answer]) -> Study:
    """Return a copy of the study with each search advanced as far as its answers go.

    `answer_for(group, search)` returns the function that gives that search each round's results.
    """

    def replayed(group: Group) -> list[Search]:
        return [
            search._replace(progress=follow(search.goal, answer_for(group, search)))
            for search in group.searches
        ]

    if not study.searches:
        return study
    groups = [replace(group, searches=replayed(group)) for group in study.groups]
    return replace(study, groups=groups)


def so_far(study: Study, store: Store) -> Study:
    """Return the study with each search advanced through the results that are in the store.

    The study then includes the first round of each search that the store does not yet hold in full.
    """
    return replay_searches(study, functools.partial(StoredShares, store))


def reports(study: Study) -> list[str]:
    """Return a line of text for each search, with its distinguishing settings and its progress."""
    block = Block([1], [0], certify=True)
    entries = [entry_of(group.spec, block) for group, _ in study.searches]
    names = dict.fromkeys(name for entry in entries for name in entry)
    varied = [name for name in names if len({repr(entry.get(name)) for entry in entries}) > 1]
    lines = []
    for group, search in study.searches:
        settings = group.spec.settings() | group.spec.arguments()
        shown = [name for name in dict.fromkeys(["d", "m_star", *varied]) if name in settings]
        label = ", ".join(filter(None, [group.name, *(f"{k} = {settings[k]}" for k in shown)]))
        lines.append(f"{label}: {search.progress.words}")
    return lines
