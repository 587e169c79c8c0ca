"""A resolved study: exactly which runs and certificates it consists of."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from qsweep import __version__
from qsweep.engines.recording import NOTHING, Recording
from qsweep.engines.settings import Training
from qsweep.model.settings import Ensemble
from qsweep.store.identity import Subject
from qsweep.sweep.pairs import Block, Grid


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

    def grid(self) -> Grid:
        return Grid.union([block for block in self.blocks if block.sizes])

    def certified(self) -> list[Block]:
        """A certificate covers every n of a seed, and is filed under n = 0."""
        return [block._replace(sizes=[0]) for block in self.blocks if block.certify]

    def sort_key(self) -> tuple[Any, ...]:
        return tuple((value is not None, value) for value in self.subject.columns().values())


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
                "in_d2": any(block.in_d2 for block in group.blocks),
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
