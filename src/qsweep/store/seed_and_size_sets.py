"""Sets of (seed, n) pairs, which say which runs to compute. n is the number of samples.

A `Block` is a full product of seeds and sample sizes. A `Grid` is any set of pairs, such as a union
of blocks. Its memory grows with the number of pairs, however sparsely they are spread.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from qsweep.engines.recording_settings import NOTHING, Recording
from qsweep.model.model_settings import LEAST_TRACE, UNIQUE

Integers = NDArray[np.int64]


class Block(NamedTuple):
    """A rectangular set of runs: every combination of some sample sizes and some seeds.

    Attributes:
        sizes: The sample sizes n, in increasing order.
        seeds: The seeds, in increasing order. If they are a `range`, it starts at 0.
        certify: Whether uniqueness certificates are wanted for these seeds too.
        in_d2: Whether the config gave the sample sizes as n/d².
        recording: What to record along the runs.
        least_trace: Whether certificates of least trace are wanted for these seeds.
    """

    sizes: list[int]
    seeds: Sequence[int]
    certify: bool
    in_d2: bool = False
    recording: Recording = NOTHING
    least_trace: bool = False

    @property
    def criteria(self) -> list[str]:
        """The criteria by which these seeds are certified."""
        return [UNIQUE] * self.certify + [LEAST_TRACE] * self.least_trace


def _distinct(*parts: Sequence[int] | Integers) -> Integers:
    """Return the sorted distinct integers of all the parts.

    This is faster than `np.unique` when each part is already sorted.
    """
    arrays = [np.zeros(0, np.int64), *(np.asarray(part, np.int64) for part in parts)]
    values = np.sort(np.concatenate(arrays), kind="stable")
    return values[np.append(True, values[1:] != values[:-1])[: len(values)]]


class _Union:
    """A compact form of the union of blocks, which can be counted without listing every pair.

    Blocks whose seeds are a range from 0 are reduced to one count for each sample size. The pairs
    of blocks with explicit lists of seeds are enumerated separately.

    Attributes:
        sizes: All the sample sizes, sorted.
        counted: For each sample size, how many seeds from 0 upwards the ranges cover.
        top: The largest of those counts.
        beyond: The explicitly listed seeds that are at least `top`, sorted.
    """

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
        """Return the `Grid` keys of the explicitly listed pairs that no range of seeds covers.

        The result may be incomplete once it has more than `most` keys.
        """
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
        """Return the sorted `Grid` keys of all the (seed, n) pairs in the union."""
        bands, low = [], 0
        for high in _distinct(self.counted):
            starts = np.arange(low, high)[:, None] * len(self.sizes)
            bands.append((starts + np.flatnonzero(self.counted >= high)).ravel())
            low = high
        return _distinct(*bands, self.extras())


def count(blocks: Sequence[Block], most: int) -> int:
    """Return the number of distinct (seed, n) pairs in the blocks.

    Counting may stop early beyond `most`, so a result above `most` is only a lower bound.
    """
    if len(blocks) == 1:
        return len(blocks[0].sizes) * len(blocks[0].seeds)
    union = _Union([block for block in blocks if block.sizes])
    counted = int(union.counted.sum())
    return counted + len(union.extras(most - counted))


class Grid(NamedTuple):
    """A set of (seed, n) pairs, each of which stands for one run with n samples.

    Attributes:
        seeds: The sorted seeds that the pairs may use.
        sizes: The sorted sample sizes n that the pairs may use.
        keys: One integer for each pair, in increasing order. The pair (seeds[i], sizes[j]) has the
            key i·len(sizes) + j.
        recording: What to record along the runs, if the grid describes work to do.
    """

    seeds: Integers
    sizes: Integers
    keys: Integers
    recording: Recording = NOTHING

    @classmethod
    def union(cls, blocks: Sequence[Block]) -> Self:
        """Return the grid of all the (seed, n) pairs that are in at least one of the blocks."""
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
        """Return the grid of the pairs (seeds[k], sizes[k]), with duplicates removed."""
        rows, columns = _distinct(seeds), _distinct(sizes)
        keys = rows.searchsorted(seeds) * len(columns) + columns.searchsorted(sizes)
        return cls(rows, columns, _distinct(keys), recording)

    @property
    def total(self) -> int:
        """The number of (seed, n) pairs in the grid."""
        return len(self.keys)

    def part(self, chosen: NDArray[np.bool_] | slice) -> Self:
        """Return the grid of the pairs that `chosen`, a mask or a slice over `keys`, selects."""
        whole = not isinstance(chosen, slice) and chosen.all()
        return self if whole else self._replace(keys=self.keys[chosen])

    def without(self, other: "Grid") -> Self:
        """Return the grid of the pairs that are in this grid and not in `other`."""
        return self.part(other.locate(*map(np.array, self.pairs())) < 0)

    def windows(self, length: int) -> Iterator[Self]:
        """Split the grid into consecutive grids of at most `length` pairs each."""
        return (self.part(slice(start, start + length)) for start in range(0, self.total, length))

    def pairs(self) -> tuple[list[int], list[int]]:
        """Return two parallel lists: the seed of each pair, and its sample size n."""
        rows, columns = np.divmod(self.keys, len(self.sizes))
        return self.seeds[rows].tolist(), self.sizes[columns].tolist()

    def columns(self) -> Integers:
        """Return, for each pair, the index of its sample size n in `sizes`."""
        return self.keys - self.keys // len(self.sizes) * len(self.sizes)  # quicker than %

    def counts(self) -> Integers:
        """Return, for each sample size in `sizes`, the number of seeds that are paired with it."""
        if self.total == len(self.seeds) * len(self.sizes):
            return np.full(len(self.sizes), len(self.seeds))
        return np.bincount(self.columns(), minlength=len(self.sizes))

    def locate(self, seeds: Integers, sizes: Integers) -> Integers:
        """Return the index in this grid of each pair (seeds[k], sizes[k]), or −1 if absent."""
        if not self.total:
            return np.full(len(seeds), -1)
        rows = np.minimum(self.seeds.searchsorted(seeds), len(self.seeds) - 1)
        columns = np.minimum(self.sizes.searchsorted(sizes), len(self.sizes) - 1)
        keys = rows * len(self.sizes) + columns
        positions = np.minimum(self.keys.searchsorted(keys), self.total - 1)
        on_axes = (self.seeds[rows] == seeds) & (self.sizes[columns] == sizes)
        return np.where(on_axes & (self.keys[positions] == keys), positions, -1)
