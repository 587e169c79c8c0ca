"""Which samples each step of an optimiser sees."""

from typing import TypeVar

import numpy as np

from qsweep._jit.compiler import shared
from qsweep.engines.objectives.objective import Batch
from qsweep.engines.settings import MAX_STEPS
from qsweep.engines.solvers.base_solver import State
from qsweep.engines.state.task import Task
from qsweep.model import sampling

Bits = TypeVar("Bits", np.uint64, np.ndarray)
ALL, SOME, FRESH = range(3)
_FRESH_ENTRIES = 2**18  # drawn at once. It decides the data, so it can never change
_PICKS = 4096  # worked out at once
# Those of SplitMix64 (Steele, Lea and Flood, 2014), whose k-th number needs none before it.
_STRIDE, _FIRST, _SECOND = map(
    np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


@shared
def random_bits(key: np.uint64, k: Bits) -> Bits:
    """The k-th number of a stream, below 2⁵³."""
    z = key + (k + np.uint64(1)) * _STRIDE
    z = (z ^ (z >> np.uint64(30))) * _FIRST
    z = (z ^ (z >> np.uint64(27))) * _SECOND
    return (z ^ (z >> np.uint64(31))) >> np.uint64(11)


class Batches:
    """They are taken from a `pool`: the training set, or the fresh samples of some steps."""

    def __init__(self, task: Task) -> None:
        self._instance, self._part, n = task.instance, -1, task.instance.n
        self.pool, self.size = task.objective.data, task.training.batch(n)
        self.mode = FRESH if task.training.online else ALL if self.size == n else SOME
        if self.mode == FRESH:
            self._fresh = task.instance._fresh()
            entries = self.size * self.pool.sensing.inputs[0].size
            n = self.size * max(_FRESH_ENTRIES // entries, 1)
        self.order = np.arange(
            n
        )  # a permutation of the pool, of which each batch shuffles the head
        self.key = self._stream(0).integers(2**64, dtype=np.uint64)
        self._picks: dict[int, list[int]] = {}
        self.prepare(0)

    def _stream(self, part: int) -> np.random.Generator:
        return sampling.batch_stream(self._instance._ensemble, self._instance._seed, part)

    def state(self) -> State:
        return {"order": self.order} if self.mode == SOME else {}

    def prepare(self, step: int) -> int:
        """Make the pool serve this step. Returns the first step that it does not serve."""
        if self.mode != FRESH:
            return MAX_STEPS + 1
        steps = len(self.order) // self.size
        if self._part != step // steps:
            self._part = step // steps
            self.pool = Batch(*self._fresh(self._stream(self._part + 1), len(self.order)))
        return (self._part + 1) * steps

    def _shuffled(self, step: int) -> np.ndarray:
        size, order = self.size, self.order.data
        if step not in self._picks:
            steps = range(step, step + max(_PICKS // size, 1))
            numbers = np.arange(steps.start * size, steps.stop * size, dtype=np.uint64)
            uniform, places = random_bits(self.key, numbers) * 2.0**-53, np.arange(size)
            picks = places + (uniform.reshape(-1, size) * (len(order) - places)).astype(int)
            self._picks = dict(zip(steps, picks.tolist(), strict=True))
        for k, other in enumerate(self._picks[step]):
            order[k], order[other] = order[other], order[k]
        return self.order[:size]

    def take(self, step: int) -> Batch:
        """Steps must come in their order."""
        if self.mode == ALL:
            return self.pool
        self.prepare(step)
        first = step * self.size % len(self.order)
        rows = self._shuffled(step) if self.mode == SOME else slice(first, first + self.size)
        return Batch(self.pool.sensing.select(rows), self.pool.labels[rows])
