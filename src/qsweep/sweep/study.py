"""A resolved study: exactly which runs and certificates it consists of."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from qsweep import __version__
from qsweep.engines.settings import Training
from qsweep.model.settings import Ensemble
from qsweep.store.identity import Subject

Integers = NDArray[np.int64]


class Block(NamedTuple):
    """Every pair of a sample size and a seed."""

    sizes: list[int]
    seeds: Sequence[int]
    certify: bool


class Grid(NamedTuple):
    """A set of (seed, n) pairs: `mask` has a row for each seed and a column for each size."""

    seeds: Integers
    sizes: Integers
    mask: NDArray[np.bool_]

    @classmethod
    def union(cls, blocks: Sequence[Block]) -> Self:
        parts = [(_integers(block.seeds), _integers(block.sizes)) for block in blocks]
        empty = [np.zeros(0, np.int64)]
        seeds, sizes = (np.unique(np.concatenate(empty + [p[k] for p in parts])) for k in (0, 1))
        mask = np.zeros((len(seeds), len(sizes)), bool)
        for some_seeds, some_sizes in parts:
            mask[np.ix_(seeds.searchsorted(some_seeds), sizes.searchsorted(some_sizes))] = True
        return cls(seeds, sizes, mask)

    @property
    def total(self) -> int:
        return int(self.mask.sum())

    def locate(self, seeds: Integers, sizes: Integers) -> Integers:
        """Each pair's flat index in the mask, or −1 if it is not in the set."""
        rows = np.minimum(self.seeds.searchsorted(seeds), len(self.seeds) - 1)
        columns = np.minimum(self.sizes.searchsorted(sizes), len(self.sizes) - 1)
        found = (self.seeds[rows] == seeds) & (self.sizes[columns] == sizes)
        return np.where(found & self.mask[rows, columns], rows * len(self.sizes) + columns, -1)


def _integers(values: Sequence[int]) -> Integers:
    return np.arange(len(values)) if isinstance(values, range) else np.array(values, np.int64)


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

    def span(self) -> int:
        """The size of the group's mask, found without building it."""
        sizes = {n for block in self.blocks for n in block.sizes}
        counted = max((len(b.seeds) for b in self.blocks if isinstance(b.seeds, range)), default=0)
        listed = {s for b in self.blocks if isinstance(b.seeds, list) for s in b.seeds}
        return max(len(sizes), 1) * (counted + sum(seed >= counted for seed in listed))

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

    def certificates(self) -> list[tuple[Subject, Grid]]:
        blocks: dict[Subject, list[Block]] = {}
        for group in self.groups:
            for block in group.certified():
                blocks.setdefault(group.subject.certifier(), []).append(block)
        return [(subject, Grid.union(some)) for subject, some in blocks.items()]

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
            }
            for group in self.groups
        ]
        return {"qsweep": __version__, "groups": groups}

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> Self:
        groups = []
        for saved in description["groups"]:
            subject = Subject.from_settings(saved["settings"])
            assert subject.training is not None
            blocks = [
                Block(b["n"], range(s) if isinstance(s := b["seeds"], int) else s, b["certify"])
                for b in saved["blocks"]
            ]
            groups.append(Group(subject.ensemble, subject.training, blocks))
        return cls(groups)
