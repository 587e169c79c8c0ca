"""A resolved study: exactly which runs and certificates it consists of."""

import functools
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qsweep import __version__
from qsweep.analysis.precision_search import Counts, Goal, Progress
from qsweep.engines.default_threshold import default_threshold
from qsweep.engines.recording import NOTHING, Recording
from qsweep.engines.settings import Training, default_rate
from qsweep.model.model_settings import Ensemble
from qsweep.store.identity import DECLARED, SETTING_NAMES, RunSpec
from qsweep.store.run_grid import Block, Grid


class Search(NamedTuple):
    """A sweep entry with a `precision`, in one group."""

    goal: Goal
    entry: Block  # the sizes to start from, and all the seeds that it may take
    progress: Progress

    def blocks(self, counts: Counts) -> list[Block]:
        """The runs, or the certificates, with this many of its first seeds at each n."""
        return [
            self.entry._replace(
                sizes=sorted(n for n in counts if n and counts[n] == count),
                seeds=self.entry.seeds[:count],
            )
            for count in sorted(set(counts.values()))
        ]


@dataclass
class Group:
    """The runs that share all settings but n and the seed. Each group gets one fit."""

    ensemble: Ensemble
    training: Training
    blocks: list[Block]  # the fixed grids
    searches: list[Search] = field(default_factory=list)  # by runs, then by certificates alone

    @property
    def all_blocks(self) -> list[Block]:
        """With what the searches have asked for so far."""
        return self.blocks + [b for s in self.searches for b in s.blocks(s.progress.counts)]

    @functools.cached_property
    def spec(self) -> RunSpec:
        return RunSpec(self.ensemble, self.training)

    @property
    def key(self) -> str:
        return self.spec.key

    @property
    def in_d2(self) -> bool:
        return any(block.in_d2 for block in self.all_blocks)

    def grid(self) -> Grid:
        return Grid.union([block for block in self.all_blocks if block.sizes])

    @property
    def recording(self) -> Recording:
        """Those of its blocks that record at all record alike."""
        blocks = [*self.blocks, *(search.entry for search in self.searches)]
        return next((b.recording for b in blocks if b.sizes and b.recording.record), NOTHING)

    def recorded(self) -> Grid:
        """The runs that have its `recording`."""
        blocks = [block for block in self.all_blocks if block.sizes and block.recording.record]
        return Grid.union(blocks)._replace(recording=self.recording)

    def records(self, seeds: ArrayLike, sizes: ArrayLike) -> NDArray[np.bool_]:
        """Which of these runs have it."""
        return self.recorded().locate(np.asarray(seeds), np.asarray(sizes)) >= 0

    def work(self) -> list[Grid]:
        """Its runs, each once: those that record, and the others."""
        grids = [self.recorded()]
        if any(block.sizes and not block.recording.record for block in self.all_blocks):
            grids.append(self.grid().without(grids[0]) if grids[0].total else self.grid())
        return [grid for grid in grids if grid.total]

    def certified(self) -> list[Block]:
        """A certificate covers every n of a seed, and is filed under n = 0."""
        return [block._replace(sizes=[0]) for block in self.all_blocks if block.certify]

    def sort_key(self) -> tuple[Any, ...]:
        cells = self.spec.columns()
        keys = [(k, isinstance(cells[k], str), cells[k] or 0) for k in self.spec.arguments()]
        return (*((cells[name] is not None, cells[name]) for name in SETTING_NAMES), keys)


def entry_of(spec: RunSpec, block: Block, always: Iterable[str] = ()) -> dict[str, Any]:
    """The sweep entry of a block, with the settings that are not at their defaults, or `always`."""
    settings, d, named = spec.settings(), spec.ensemble.d, set(always)
    usual = {name: field.default for name, field in DECLARED.items()} | {"m": d}
    if (training := spec.training) is not None:
        usual["max_steps"] = None if training.max_time else training.traits.budget(d)
        usual["learning_rate"] = default_rate(training.traits)
        # The default threshold of a user's model is known only where its pieces are loaded.
        own = spec.ensemble.has_custom_teacher or spec.ensemble.has_custom_samples
        usual["threshold"] = None if own else default_threshold(spec.ensemble)
    named |= {name for name in settings if name in usual and settings[name] != usual[name]}
    named |= {name for use in spec.uses if use.kind == "optimiser" for name in use.traits}
    named |= {"init"} if spec.ensemble.starts > 1 else set()
    entry = {name: value for name, value in settings.items() if name in named}
    entry |= {"delta": None} if "delta" in named else {}
    entry |= spec.arguments()
    entry |= {name: list(value) for name, value in entry.items() if isinstance(value, tuple)}
    if block.in_d2 and block.sizes:  # rounded up, so that the floor gives n back
        entry["n_over_d2"] = [-(-n * 10**9 // d**2) / 1e9 for n in block.sizes]
    else:
        entry |= {"n": list(block.sizes)} if block.sizes else {"train": False}
    seeds = block.seeds
    entry["seeds"] = len(seeds) if seeds[-1] == len(seeds) - 1 else list(seeds)
    implied = block.certify or spec.ensemble.why_no_certificate()
    return entry if implied else entry | {"certify": False}


def _record_keys(recording: Recording) -> dict[str, Any]:
    """As a config has them."""
    names = list(map(str, recording.record))
    return recording.to_dict() | {"record": names} if names else {}


def _block_to_dict(block: Block, usual: Recording) -> dict[str, object]:
    seeds = len(block.seeds) if isinstance(block.seeds, range) else block.seeds
    own = {} if block.recording == usual else block.recording.to_dict()
    return {"n": block.sizes, "seeds": seeds, "certify": block.certify, **own}


def _block_from_dict(saved: Mapping[str, Any], in_d2: bool, usual: Recording) -> Block:
    seeds = range(saved["seeds"]) if isinstance(saved["seeds"], int) else saved["seeds"]
    recording = Recording.from_dict(saved) if "record" in saved else usual
    return Block(saved["n"], seeds, certify=saved["certify"], in_d2=in_d2, recording=recording)


def _search_to_dict(search: Search, usual: Recording) -> dict[str, object]:
    counts = sorted(map(list, search.progress.counts.items()))
    progress = search.progress._asdict() | {"counts": counts}
    return {"goal": search.goal._asdict(), "entry": _block_to_dict(search.entry, usual), **progress}


def _search_from_dict(saved: Mapping[str, Any], in_d2: bool, usual: Recording) -> Search:
    progress = Progress(dict(saved["counts"]), saved["words"], saved["ended"])
    return Search(Goal(**saved["goal"]), _block_from_dict(saved["entry"], in_d2, usual), progress)


@dataclass
class Study:
    groups: list[Group]
    recording: Recording = NOTHING  # all that any group records, and the times if they share them
    plugins: tuple[str, ...] = ()  # as the config names them

    @functools.cached_property
    def by_key(self) -> dict[str, Group]:
        return {group.key: group for group in self.groups}

    @property
    def searches(self) -> list[tuple[Group, Search]]:
        return [(group, search) for group in self.groups for search in group.searches]

    @property
    def is_settled(self) -> bool:
        """Whether it is known which runs it consists of."""
        return all(search.progress.ended for _, search in self.searches)

    def _certified(self) -> dict[RunSpec, list[Block]]:
        blocks: dict[RunSpec, list[Block]] = {}
        for group in self.groups:
            if certified := group.certified():
                blocks.setdefault(group.spec.certifier(), []).extend(certified)
        return blocks

    def certificates(self) -> list[tuple[RunSpec, Grid]]:
        return [(spec, Grid.union(some)) for spec, some in self._certified().items()]

    @functools.cached_property
    def work(self) -> list[tuple[RunSpec, Grid]]:
        """Everything to compute: runs, then certificates."""
        runs = [(group.spec, grid) for group in self.groups for grid in group.work()]
        return runs + self.certificates()

    def in_d2(self, keys: Container[str] | None = None) -> bool:
        """Whether the sample sizes of these groups, or of all, were given as n/d²."""
        chosen = (group for group in self.groups if keys is None or group.key in keys)
        trained = [group for group in chosen if any(block.sizes for block in group.all_blocks)]
        return bool(trained) and all(group.in_d2 for group in trained)

    def to_config(self) -> dict[str, Any]:
        grids: list[tuple[Group, Block, dict[str, float]]] = [
            *((group, block, {}) for group in self.groups for block in group.blocks),
            *((group, s.entry, {"precision": s.goal.precision}) for group, s in self.searches),
        ]
        alike = all(block.recording == self.recording for _, block, _ in grids)
        sweeps = [
            entry_of(group.spec, block) | more | ({} if alike else _record_keys(block.recording))
            for group, block, more in grids
        ]
        config: dict[str, Any] = {"plugins": list(self.plugins)} if self.plugins else {}
        return config | (_record_keys(self.recording) if alike else {}) | {"sweeps": sweeps}

    def to_dict(self) -> dict[str, Any]:
        groups = [
            {
                "settings": group.spec.settings(),
                "blocks": [_block_to_dict(block, self.recording) for block in group.blocks],
                "group": group.key,
                "in_d2": group.in_d2,
            }
            | (
                {"searches": [_search_to_dict(search, self.recording) for search in group.searches]}
                if group.searches
                else {}
            )
            for group in self.groups
        ]
        own = self.recording.to_dict() | {"plugins": list(self.plugins)}
        return {"qsweep": __version__, "groups": groups, **own}

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> Self:
        groups, usual = [], Recording.from_dict(description)
        for saved in description["groups"]:
            spec = RunSpec.from_settings(saved["settings"])
            assert spec.training is not None
            in_d2 = saved.get("in_d2", False)
            blocks = [_block_from_dict(block, in_d2, usual) for block in saved["blocks"]]
            searches = [_search_from_dict(one, in_d2, usual) for one in saved.get("searches", [])]
            groups.append(Group(spec.ensemble, spec.training, blocks, searches))
        return cls(groups, usual, tuple(description.get("plugins", ())))
