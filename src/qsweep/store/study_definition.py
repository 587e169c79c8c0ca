"""`Study`: the exact runs and certificates that a config asks for, with all settings resolved.

A study is a list of groups. A group is the runs that share every setting except the sample size n
and the seed. The module also converts a study to JSON and back, and to a config.
"""

import functools
import itertools
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qsweep import __version__
from qsweep.analysis.fit_settings import Success
from qsweep.analysis.precision_search import Counts, Goal, Progress
from qsweep.engines.default_loss_threshold import default_threshold
from qsweep.engines.recording_settings import NOTHING, Recording
from qsweep.engines.settings import Training, default_rate
from qsweep.model.model_settings import CRITERIA, LEAST_TRACE, UNIQUE, Ensemble
from qsweep.store.run_identity import DECLARED, SETTING_NAMES, RunSpec
from qsweep.store.seed_and_size_sets import Block, Grid


class Search(NamedTuple):
    """An adaptive search for one group's recovery threshold, from a sweep entry with `precision`.

    Attributes:
        goal: The precision to reach, and the limits on the search.
        entry: The sample sizes to start from, and all the seeds that the search may use.
        progress: The runs that the search has asked for so far, and whether it has ended.
        success: The user's own test of which runs succeed, if there is one.
    """

    goal: Goal
    entry: Block
    progress: Progress
    success: Success | None = None

    def blocks(self, counts: Counts) -> list[Block]:
        """Return the blocks of runs that use the search's first `counts[n]` seeds at each size n.

        The entry for n = 0 stands for certificates, and gives a block without sample sizes.
        """
        return [
            self.entry._replace(
                sizes=sorted(n for n in counts if n and counts[n] == count),
                seeds=self.entry.seeds[:count],
            )
            for count in sorted(set(counts.values()))
        ]


@dataclass
class Group:
    """The runs of a study that share all settings except the sample size n and the seed.

    One recovery threshold is fitted for each group.

    Attributes:
        ensemble: The settings of the model.
        training: The settings of training.
        blocks: The fixed grids of sample sizes and seeds that the config lists.
        searches: The adaptive searches: first one that trains, then one that only certifies. Either
            may be absent.
        name: The name that the config gives these runs, if any. It is no part of their identity.
    """

    ensemble: Ensemble
    training: Training
    blocks: list[Block]
    searches: list[Search] = field(default_factory=list)
    name: str | None = None

    @property
    def all_blocks(self) -> list[Block]:
        """The group's fixed blocks, and the blocks that its searches have asked for so far."""
        return self.blocks + [b for s in self.searches for b in s.blocks(s.progress.counts)]

    @functools.cached_property
    def spec(self) -> RunSpec:
        """The run spec that identifies the group's results in the store."""
        return RunSpec(self.ensemble, self.training)

    @property
    def key(self) -> str:
        """The group's unique name, as in the tables' column `group` and in the store's folders."""
        return self.spec.key

    @property
    def in_d2(self) -> bool:
        """Whether the config gave any of the group's sample sizes as n/d²."""
        return any(block.in_d2 for block in self.all_blocks)

    def grid(self) -> Grid:
        """Return the (seed, n) pairs of all the group's training runs."""
        return Grid.union([block for block in self.all_blocks if block.sizes])

    @property
    def recording(self) -> Recording:
        """The recording settings that the group's recording blocks share, or `NOTHING`."""
        blocks = [*self.blocks, *(search.entry for search in self.searches)]
        return next((b.recording for b in blocks if b.sizes and b.recording.record), NOTHING)

    def recorded(self) -> Grid:
        """Return the (seed, n) pairs of the group's runs that record quantities during training."""
        blocks = [block for block in self.all_blocks if block.sizes and block.recording.record]
        return Grid.union(blocks)._replace(recording=self.recording)

    def records(self, seeds: ArrayLike, sizes: ArrayLike) -> NDArray[np.bool_]:
        """Return, for each run (seeds[k], sizes[k]), whether it records quantities in training."""
        return self.recorded().locate(np.asarray(seeds), np.asarray(sizes)) >= 0

    def work(self) -> list[Grid]:
        """Return the group's runs as up to two disjoint grids: with recording, and without."""
        grids = [self.recorded()]
        if any(block.sizes and not block.recording.record for block in self.all_blocks):
            grids.append(self.grid().without(grids[0]) if grids[0].total else self.grid())
        return [grid for grid in grids if grid.total]

    def certified(self, criterion: str = UNIQUE) -> list[Block]:
        """Return the blocks of seeds for which the group wants certificates by this criterion.

        One certificate covers every sample size of its seed, so each block has the single
        placeholder size n = 0.
        """
        return [
            block._replace(sizes=[0]) for block in self.all_blocks if criterion in block.criteria
        ]

    def sort_key(self) -> tuple[Any, ...]:
        """Return a key that orders groups by their settings, then by their plugins' arguments."""
        cells = self.spec.columns()
        keys = [(k, isinstance(cells[k], str), cells[k] or 0) for k in self.spec.arguments()]
        cells |= {"field": self.ensemble.field}  # which a plugin's key may have replaced
        return (*((cells[name] is not None, cells[name]) for name in SETTING_NAMES), keys)


def entry_of(spec: RunSpec, block: Block, always: Iterable[str] = ()) -> dict[str, Any]:
    """Return an entry for a config's `sweeps` that asks for exactly the runs of one block.

    Args:
        spec: The settings of the runs. Those at their default values are left out of the entry.
        block: The sample sizes and the seeds.
        always: The names of settings to include even at their default values.
    """
    settings, d, included = spec.settings(), spec.ensemble.d, set(always)
    defaults = {name: field.default for name, field in DECLARED.items()} | {"m": d}
    if (training := spec.training) is not None:
        defaults["max_steps"] = None if training.max_time else training.traits.budget(d)
        defaults["learning_rate"] = default_rate(training.traits)
        # The default threshold of a user's model is known only where its plugins are loaded.
        custom_model = spec.ensemble.has_custom_teacher or spec.ensemble.has_custom_samples
        defaults["threshold"] = None if custom_model else default_threshold(spec.ensemble)
    included |= {name for name in settings if name in defaults and settings[name] != defaults[name]}
    included |= {name for use in spec.uses if use.kind == "optimiser" for name in use.traits}
    included |= {"init"} if spec.ensemble.starts > 1 else set()
    entry = {name: value for name, value in settings.items() if name in included}
    entry |= {"delta": None} if "delta" in included else {}
    if decay := entry.pop("weight_decay_times_n", None):
        entry["weight_decay"] = f"{decay}/n"
    entry |= spec.arguments()
    entry |= {name: list(value) for name, value in entry.items() if isinstance(value, tuple)}
    if block.in_d2 and block.sizes:  # round n/d² up, so that ⌊ratio·d²⌋ is n again
        entry["n_over_d2"] = [-(-n * 10**9 // d**2) / 1e9 for n in block.sizes]
    else:
        entry |= {"n": list(block.sizes)} if block.sizes else {"train": False}
    seeds = block.seeds
    entry["seeds"] = len(seeds) if seeds[-1] == len(seeds) - 1 else list(seeds)
    if LEAST_TRACE in (criteria := block.criteria if spec.criterion == UNIQUE else [LEAST_TRACE]):
        return entry | {"certify": criteria}
    implied = block.certify or spec.ensemble.why_no_certificate()
    return entry if implied else entry | {"certify": False}


def _record_keys(recording: Recording) -> dict[str, Any]:
    """Return the config keys `record` and `record_times` for a recording, or {} if it is empty."""
    names = list(map(str, recording.record))
    return recording.to_dict() | {"record": names} if names else {}


def _block_to_dict(block: Block, default: Recording) -> dict[str, object]:
    """Return a block as a dict for JSON, with its recording only if that is not the `default`."""
    seeds = len(block.seeds) if isinstance(block.seeds, range) else block.seeds
    recording = {} if block.recording == default else block.recording.to_dict()
    least_trace = {"least_trace": True} if block.least_trace else {}
    return {"n": block.sizes, "seeds": seeds, "certify": block.certify, **recording, **least_trace}


def _block_from_dict(saved: Mapping[str, Any], in_d2: bool, default: Recording) -> Block:
    """Rebuild a block from its saved dict. A block that saved no recording gets the `default`."""
    seeds = range(saved["seeds"]) if isinstance(saved["seeds"], int) else saved["seeds"]
    recording = Recording.from_dict(saved) if "record" in saved else default
    return Block(
        saved["n"], seeds, saved["certify"], in_d2, recording, saved.get("least_trace", False)
    )


def _search_to_dict(search: Search, default: Recording) -> dict[str, object]:
    counts = sorted(map(list, search.progress.counts.items()))
    progress = search.progress._asdict() | {"counts": counts}
    return {
        "goal": search.goal._asdict(),
        "entry": _block_to_dict(search.entry, default),
        **progress,
        **({"success": search.success.model_dump()} if search.success else {}),
    }


def _search_from_dict(saved: Mapping[str, Any], in_d2: bool, default: Recording) -> Search:
    progress = Progress(dict(saved["counts"]), saved["words"], saved["ended"])
    entry, success = _block_from_dict(saved["entry"], in_d2, default), saved.get("success")
    return Search(Goal(**saved["goal"]), entry, progress, success and Success.parse(success))


@dataclass
class Study:
    """All the runs and certificates that a config asks for, arranged in groups of equal settings.

    Attributes:
        groups: The groups of runs. Within a group, only the sample size and the seed vary.
        recording: Every quantity that any group records, with the recording times if the groups
            share them.
        plugins: The plugin files, as the config names them.
    """

    groups: list[Group]
    recording: Recording = NOTHING
    plugins: tuple[str, ...] = ()

    @functools.cached_property
    def by_key(self) -> dict[str, Group]:
        """The study's groups, by their keys."""
        return {group.key: group for group in self.groups}

    @property
    def searches(self) -> list[tuple[Group, Search]]:
        """Every adaptive search of the study, paired with its group."""
        return [(group, search) for group in self.groups for search in group.searches]

    @property
    def is_settled(self) -> bool:
        """Whether all adaptive searches have ended, so that the study's list of runs is final."""
        return all(search.progress.ended for _, search in self.searches)

    def _certified(self) -> dict[RunSpec, list[Block]]:
        """Return the blocks of seeds to certify, by the spec of their certificates."""
        blocks: dict[RunSpec, list[Block]] = {}
        for criterion, group in itertools.product(CRITERIA, self.groups):
            if certified := group.certified(criterion):
                blocks.setdefault(group.spec.certificate_spec(criterion), []).extend(certified)
        return blocks

    def certificates(self) -> list[tuple[RunSpec, Grid]]:
        """Return each certificate spec that the study needs, with the grid of seeds to certify."""
        return [(spec, Grid.union(blocks)) for spec, blocks in self._certified().items()]

    @functools.cached_property
    def certificate_names(self) -> dict[RunSpec, str | None]:
        """The name of the groups that share each certificate spec, or None if they differ."""
        names: dict[RunSpec, set[str | None]] = {}
        for group in self.groups:
            if any(map(group.certified, CRITERIA)):
                names.setdefault(group.spec.certificate_spec(), set()).add(group.name)
        return {spec: None if len(used) > 1 else used.pop() for spec, used in names.items()}

    @functools.cached_property
    def work(self) -> list[tuple[RunSpec, Grid]]:
        """All that the study needs, stored or not, as (spec, grid): runs, then certificates."""
        runs = [(group.spec, grid) for group in self.groups for grid in group.work()]
        return runs + self.certificates()

    def in_d2(self, keys: Container[str] | None = None) -> bool:
        """Return whether the config gave sample sizes as n/d² for every group that trains.

        If `keys` is given, only the groups with those keys count. Without any group that trains,
        the result is False.
        """
        chosen = (group for group in self.groups if keys is None or group.key in keys)
        trained = [group for group in chosen if any(block.sizes for block in group.all_blocks)]
        return bool(trained) and all(group.in_d2 for group in trained)

    def to_config(self) -> dict[str, Any]:
        """Return a config that reproduces the study, with one sweep entry per block or search."""
        grids: list[tuple[Group, Block, dict[str, float]]] = [
            *((group, block, {}) for group in self.groups for block in group.blocks),
            *(
                (group, search.entry, {"precision": search.goal.precision})
                for group, search in self.searches
            ),
        ]
        same_recording = all(block.recording == self.recording for _, block, _ in grids)
        sweeps = [
            ({"name": group.name} if group.name else {})
            | entry_of(group.spec, block)
            | more
            | ({} if same_recording else _record_keys(block.recording))
            for group, block, more in grids
        ]
        config: dict[str, Any] = {"plugins": list(self.plugins)} if self.plugins else {}
        return (
            config | (_record_keys(self.recording) if same_recording else {}) | {"sweeps": sweeps}
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the study as a dict for JSON, from which `from_dict` rebuilds it."""
        groups = [
            {
                "settings": group.spec.settings(),
                "blocks": [_block_to_dict(block, self.recording) for block in group.blocks],
                "group": group.key,
                "in_d2": group.in_d2,
            }
            | ({"name": group.name} if group.name else {})
            | (
                {"searches": [_search_to_dict(search, self.recording) for search in group.searches]}
                if group.searches
                else {}
            )
            for group in self.groups
        ]
        shared = self.recording.to_dict() | {"plugins": list(self.plugins)}
        return {"qsweep": __version__, "groups": groups, **shared}

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> Self:
        """Rebuild a study from the dict that `to_dict` returned."""
        groups, recording = [], Recording.from_dict(description)
        for saved in description["groups"]:
            spec = RunSpec.from_settings(saved["settings"])
            assert spec.training is not None
            in_d2 = saved.get("in_d2", False)
            blocks = [_block_from_dict(block, in_d2, recording) for block in saved["blocks"]]
            searches = [
                _search_from_dict(search, in_d2, recording) for search in saved.get("searches", [])
            ]
            groups.append(Group(spec.ensemble, spec.training, blocks, searches, saved.get("name")))
        return cls(groups, recording, tuple(description.get("plugins", ())))
