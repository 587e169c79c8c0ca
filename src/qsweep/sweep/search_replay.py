"""A study's searches for a precision: where each starts, and how far the store takes it.

Nothing is saved of a search but its runs. It is gone through from the start each time, and is shown
only the results that it has asked for, so whatever else is stored cannot move it.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qsweep.analysis.half_recovery import Shares, Tally
from qsweep.analysis.precision_search import Counts, Goal, follow
from qsweep.engines.recording import NOTHING
from qsweep.store.arrow_conversion import to_integers
from qsweep.store.run_grid import Block, Grid
from qsweep.store.shards import Store
from qsweep.store.study import Group, Search, Study, entry_of
from qsweep.theory.thresholds import grid_centre

# The cap on sizes: a multiple of the expected threshold or, if that is more, of the largest start.
_PAST_EXPECTED, _PAST_START = 16, 4

Answer = Callable[[Counts], Shares | None]


def new_search(
    group: Group, block: Block, precision: float, confidence: float, runs: int
) -> Search:
    """One that starts from the block's sizes, takes its seeds in order, and has at most `runs`."""
    largest = max(block.sizes, default=0)
    farthest = max(_PAST_EXPECTED * grid_centre(group.ensemble), _PAST_START * largest)
    goal = Goal(
        precision,
        confidence,
        group.ensemble.d,
        start=block.sizes,
        most_seeds=len(block.seeds),
        most_samples=min(round(farthest), group.ensemble.most_samples),
        most_runs=runs,
        timed=group.training.traits.timed,
    )
    return Search(goal, block, follow(goal, lambda counts: None))


class Stored:
    """The shares that a search sees: those of its own runs, and of its group's fixed grids."""

    def __init__(self, store: Store, group: Group, search: Search) -> None:
        self._search, self._trains = search, bool(search.goal.start)
        recorded = all(b.recording.record for b in [search.entry, *group.blocks] if b.sizes)
        recording = group.recording if recorded else NOTHING
        self._shard_set = store.shard_set(
            group.spec if self._trains else group.spec.certifier(), recording
        )
        self._group = replace(group, searches=[])

    @functools.cached_property
    def _rows(self) -> tuple[np.ndarray, ...]:
        """Seeds, sizes, whether there was an error, and the time or the smallest unique n."""
        column = "time" if self._trains else "n_unique"
        rows = [[np.zeros(0, kind) for kind in (np.int64, np.int64, bool, float)]]
        for shard in self._shard_set.shards():
            if (table := self._shard_set.read(shard, ["seed", "n", "error", column])) is not None:
                failed = np.array(table["error"].is_valid().to_pylist(), bool)
                values = np.array(table[column].to_pylist(), float)
                rows.append([to_integers(table["seed"]), to_integers(table["n"]), failed, values])
        return tuple(map(np.concatenate, zip(*rows, strict=True)))

    def _grid(self, counts: Counts) -> Grid:
        group = replace(self._group, blocks=self._group.blocks + self._search.blocks(counts))
        return group.grid() if self._trains else Grid.union(group.certified())

    def __call__(self, counts: Counts) -> Shares | None:
        """None while a result is missing. One that ended in an error is left out, as in the fit."""
        goal, grid, (seeds, sizes, failed, values) = (
            self._search.goal,
            self._grid(counts),
            self._rows,
        )
        places = grid.locate(seeds, sizes)
        if len(np.unique(places[places >= 0])) < grid.total:
            return None
        sound = np.flatnonzero((places >= 0) & ~failed)
        sound = sound[np.unique(places[sound], return_index=True)[1]]  # a run may be stored twice
        seeds, sizes, values = seeds[sound], sizes[sound], values[sound]
        if not self._trains:
            return Shares.of_thresholds(values[np.isfinite(values)], goal.d, goal.confidence)
        tallies = [
            Tally.of(n / goal.d, np.isfinite(values[sizes == n]), seeds[sizes == n])
            for n in np.unique(sizes).tolist()
        ]
        return Shares(tallies, goal.confidence, 1 / goal.d)


def answered(study: Study, answer_for: Callable[[Group, Search], Answer]) -> Study:
    """The study with each search taken as far as its answers go."""

    def moved(group: Group) -> list[Search]:
        return [s._replace(progress=follow(s.goal, answer_for(group, s))) for s in group.searches]

    if not study.searches:
        return study
    groups = [replace(group, searches=moved(group)) for group in study.groups]
    return replace(study, groups=groups)


def so_far(study: Study, store: Store) -> Study:
    """The study with all that its searches ask for, up to the first round that the store lacks."""
    return answered(study, functools.partial(Stored, store))


def reports(study: Study) -> list[str]:
    """For each search, the settings that tell it from the others, and what it has shown."""
    block = Block([1], [0], certify=True)
    entries = [entry_of(group.spec, block) for group, _ in study.searches]
    names = dict.fromkeys(name for entry in entries for name in entry)
    varied = [name for name in names if len({repr(entry.get(name)) for entry in entries}) > 1]
    lines = []
    for group, search in study.searches:
        settings = group.spec.settings() | group.spec.arguments()
        shown = [name for name in dict.fromkeys(["d", "m_star", *varied]) if name in settings]
        label = ", ".join(f"{name} = {settings[name]}" for name in shown)
        lines.append(f"{label}: {search.progress.words}")
    return lines
