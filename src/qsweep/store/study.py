"""A resolved study: exactly which runs and certificates it consists of."""

import functools
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from qsweep import __version__
from qsweep.engines.recording import NOTHING, Recording
from qsweep.engines.registry import ENGINES
from qsweep.engines.settings import Training
from qsweep.model.settings import Ensemble
from qsweep.store.identity import DECLARED, Subject
from qsweep.store.pairs import Block, Grid


@dataclass
class Group:
    """The runs that share all settings but n and the seed. Each group gets one fit."""

    ensemble: Ensemble
    training: Training
    blocks: list[Block]

    @functools.cached_property
    def subject(self) -> Subject:
        return Subject(self.ensemble, self.training)

    @property
    def key(self) -> str:
        return self.subject.key

    @property
    def in_d2(self) -> bool:
        return any(block.in_d2 for block in self.blocks)

    def grid(self) -> Grid:
        return Grid.union([block for block in self.blocks if block.sizes])

    def certified(self) -> list[Block]:
        """A certificate covers every n of a seed, and is filed under n = 0."""
        return [block._replace(sizes=[0]) for block in self.blocks if block.certify]

    def sort_key(self) -> tuple[Any, ...]:
        return tuple((value is not None, value) for value in self.subject.columns().values())


def entry_of(subject: Subject, block: Block, always: Iterable[str] = ()) -> dict[str, Any]:
    """The sweep entry of a block, with the settings that are not at their defaults, or `always`."""
    settings, d, named = subject.settings(), subject.ensemble.d, set(always)
    usual = {name: field.default for name, field in DECLARED.items()} | {"m": d}
    if subject.training is not None:
        usual["max_steps"] = settings["max_steps"] and ENGINES[subject.training.engine].budget(d)
    named |= {name for name in settings if settings[name] != usual[name]}
    named |= {"init"} if subject.ensemble.starts > 1 else set()
    entry = {name: value for name, value in settings.items() if name in named}
    entry |= {"delta": None} if "delta" in named else {}
    if entry.get("spectrum"):
        entry["spectrum"] = list(entry["spectrum"])
    if block.in_d2 and block.sizes:  # rounded up, so that the floor gives n back
        entry["n_over_d2"] = [-(-n * 10**9 // d**2) / 1e9 for n in block.sizes]
    else:
        entry |= {"n": list(block.sizes)} if block.sizes else {"train": False}
    seeds = block.seeds
    entry["seeds"] = len(seeds) if seeds[-1] == len(seeds) - 1 else list(seeds)
    implied = block.certify or subject.ensemble.why_no_certificate()
    return entry if implied else entry | {"certify": False}


@dataclass
class Study:
    groups: list[Group]
    recording: Recording = NOTHING

    def _certified(self) -> dict[Subject, list[Block]]:
        blocks: dict[Subject, list[Block]] = {}
        for group in self.groups:
            if certified := group.certified():
                blocks.setdefault(group.subject.certifier(), []).extend(certified)
        return blocks

    def certificates(self) -> list[tuple[Subject, Grid]]:
        return [(subject, Grid.union(some)) for subject, some in self._certified().items()]

    @functools.cached_property
    def work(self) -> list[tuple[Subject, Grid]]:
        """Everything to compute: runs, then certificates."""
        runs = [(group.subject, group.grid()) for group in self.groups]
        return [(subject, grid) for subject, grid in runs if grid.total] + self.certificates()

    def in_d2(self, keys: Container[str] | None = None) -> bool:
        """Whether the sample sizes of these groups, or of all, were given as n/d²."""
        chosen = (group for group in self.groups if keys is None or group.key in keys)
        trained = [group for group in chosen if any(block.sizes for block in group.blocks)]
        return bool(trained) and all(group.in_d2 for group in trained)

    def to_config(self) -> dict[str, Any]:
        sweeps = [entry_of(group.subject, block) for group in self.groups for block in group.blocks]
        return {"sweeps": sweeps, **(self.recording.to_dict() if self.recording.record else {})}

    def to_dict(self) -> dict[str, Any]:
        groups = [
            {
                "settings": group.subject.settings(),
                "blocks": [
                    {
                        "n": block.sizes,
                        "seeds": len(block.seeds)
                        if isinstance(block.seeds, range)
                        else block.seeds,
                        "certify": block.certify,
                    }
                    for block in group.blocks
                ],
                "group": group.key,
                "in_d2": group.in_d2,
            }
            for group in self.groups
        ]
        return {"qsweep": __version__, "groups": groups, **self.recording.to_dict()}

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> Self:
        groups = []
        for saved in description["groups"]:
            subject = Subject.from_settings(saved["settings"])
            assert subject.training is not None
            blocks = [
                Block(
                    block["n"],
                    range(seeds) if isinstance(seeds := block["seeds"], int) else seeds,
                    certify=block["certify"],
                    in_d2=saved.get("in_d2", False),
                )
                for block in saved["blocks"]
            ]
            groups.append(Group(subject.ensemble, subject.training, blocks))
        return cls(groups, Recording.from_dict(description))
