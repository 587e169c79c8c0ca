"""Sets of (seed, n) pairs, in memory that grows with their number however they are spread."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from qsweep.engines.recording import NOTHING, Recording

Integers = NDArray[np.int64]


class Block(NamedTuple):
    """Every pair of a sample size and a seed. Both rise, and a range of seeds starts at 0."""

    sizes: list[int]
    seeds: Sequence[int]
    certify: bool
    in_d2: bool = False  # whether the sizes were given as n/d²
    recording: Recording = NOTHING


def _distinct(*parts: Sequence[int] | Integers) -> Integers:
    """As `np.unique`, but quick for parts that are each in order."""
    arrays = [np.zeros(0, np.int64), *(np.asarray(part, np.int64) for part in parts)]
    values = np.sort(np.concatenate(arrays), kind="stable")
    return values[np.append(True, values[1:] != values[:-1])[: len(values)]]


class _Union:
    """Blocks as the seeds from 0 up that each size has, and the listed pairs beyond those."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.sizes = _distinct(*(block.sizes for block in blocks))
        self.counted = np.zeros(len(self.sizes), np.int64)
        self._listed = [block for block in blocks if not isinstance(block.seeds, range)]
        for block in blocks:
            if isinstance(block.seeds, range):
                np.maximum.at(self.counted, self.sizes.searchsorted(block.sizes), len(block.seeds))
        self.top = int(self.counted.max(initial=0))
        listed = _distinct(*(block.seeds for block in self._listed))
        self.beyond = listed[listed >= self.top]

    def extras(self, most: float = np.inf) -> Integers:
        """The keys of the listed pairs. The search ends once there are more than `most`."""
        keys = np.zeros(0, np.int64)
        for block in self._listed:
            seeds, columns = np.array(block.seeds)[:, None], self.sizes.searchsorted(block.sizes)
            rows = np.where(seeds < self.top, seeds, self.top + self.beyond.searchsorted(seeds))
            keys = _distinct(
                keys, (rows * len(self.sizes) + columns)[seeds >= self.counted[columns]]
            )
            if len(keys) > most:
                break
        return keys

    def keys(self) -> Integers:
        bands, low = [], 0
        for high in _distinct(self.counted):
            starts = np.arange(low, high)[:, None] * len(self.sizes)
            bands.append((starts + np.flatnonzero(self.counted >= high)).ravel())
            low = high
        return _distinct(*bands, self.extras())


def count(blocks: Sequence[Block], most: int) -> int:
    """How many pairs the blocks have together, exactly if that is at most `most`."""
    if len(blocks) == 1:
        return len(blocks[0].sizes) * len(blocks[0].seeds)
    union = _Union([block for block in blocks if block.sizes])
    counted = int(union.counted.sum())
    return counted + len(union.extras(most - counted))


class Grid(NamedTuple):
    """A set of pairs. The pair of seeds[i] and sizes[j] has the key i·len(sizes) + j."""

    seeds: Integers
    sizes: Integers
    keys: Integers  # rising
    recording: Recording = NOTHING  # what is wanted along its runs, where it is work to do

    @classmethod
    def union(cls, blocks: Sequence[Block]) -> Self:
        if len(blocks) == 1:
            sizes, seeds = blocks[0][:2]
            rows = np.arange(len(seeds)) if isinstance(seeds, range) else np.array(seeds, np.int64)
            return cls(rows, np.array(sizes, np.int64), np.arange(len(seeds) * len(sizes)))
        union = _Union(blocks)
        return cls(np.append(np.arange(union.top), union.beyond), union.sizes, union.keys())

    @classmethod
    def of_pairs(
        cls,
        seeds: Sequence[int] | Integers,
        sizes: Sequence[int] | Integers,
        recording: Recording = NOTHING,
    ) -> Self:
        rows, columns = _distinct(seeds), _distinct(sizes)
        keys = rows.searchsorted(seeds) * len(columns) + columns.searchsorted(sizes)
        return cls(rows, columns, _distinct(keys), recording)

    @property
    def total(self) -> int:
        return len(self.keys)

    def part(self, chosen: NDArray[np.bool_] | slice) -> Self:
        whole = not isinstance(chosen, slice) and chosen.all()
        return self if whole else self._replace(keys=self.keys[chosen])

    def without(self, other: "Grid") -> Self:
        return self.part(other.locate(*map(np.array, self.pairs())) < 0)

    def windows(self, length: int) -> Iterator[Self]:
        return (self.part(slice(top, top + length)) for top in range(0, self.total, length))

    def pairs(self) -> tuple[list[int], list[int]]:
        """The seed and the n of each pair."""
        rows, columns = np.divmod(self.keys, len(self.sizes))
        return self.seeds[rows].tolist(), self.sizes[columns].tolist()

    def columns(self) -> Integers:
        """The index of each pair's n."""
        return self.keys - self.keys // len(self.sizes) * len(self.sizes)  # quicker than %

    def counts(self) -> Integers:
        """How many seeds each size has."""
        if self.total == len(self.seeds) * len(self.sizes):
            return np.full(len(self.sizes), len(self.seeds))
        return np.bincount(self.columns(), minlength=len(self.sizes))

    def locate(self, seeds: Integers, sizes: Integers) -> Integers:
        """Each pair's place in the set, or −1."""
        if not self.total:
            return np.full(len(seeds), -1)
        rows = np.minimum(self.seeds.searchsorted(seeds), len(self.seeds) - 1)
        columns = np.minimum(self.sizes.searchsorted(sizes), len(self.sizes) - 1)
        keys = rows * len(self.sizes) + columns
        places = np.minimum(self.keys.searchsorted(keys), self.total - 1)
        found = (self.seeds[rows] == seeds) & (self.sizes[columns] == sizes)
        return np.where(found & (self.keys[places] == keys), places, -1)
