"""The choice of each optimiser step's batch: the whole training set, a minibatch or fresh data."""

from typing import TypeVar

import numpy as np

from qsweep._jit.compiler import shared
from qsweep.engines.objectives.objective import Batch
from qsweep.engines.settings import MAX_STEPS
from qsweep.engines.solvers.base_solver import State
from qsweep.engines.state.training_task import Task
from qsweep.model import sampling

Bits = TypeVar("Bits", np.uint64, np.ndarray)
# A step sees the whole training set, a random subset of it, or freshly drawn samples.
FULL_BATCH, MINIBATCH, ONLINE = range(3)
# About this many input entries (2 MB) are drawn at once for online steps. The value decides which
# samples a seed gives, so it must never change.
_FRESH_ENTRIES = 2**18
# About this many random indices are computed at once, to spread the cost of a NumPy call. A
# heuristic that does not affect results.
_INDICES_AT_ONCE = 4096
# The increment and the two multipliers of the random generator SplitMix64 (Steele, Lea and Flood,
# 2014). Its k-th number can be computed without the earlier ones.
_INCREMENT, _MULTIPLIER_1, _MULTIPLIER_2 = map(
    np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


@shared
def random_bits(key: np.uint64, k: Bits) -> Bits:
    """Return the k-th random integer below 2⁵³ of the SplitMix64 stream with the seed `key`.

    `k` may also be an array of positions in the stream.
    """
    bits = key + (k + np.uint64(1)) * _INCREMENT
    bits = (bits ^ (bits >> np.uint64(30))) * _MULTIPLIER_1
    bits = (bits ^ (bits >> np.uint64(27))) * _MULTIPLIER_2
    return (bits ^ (bits >> np.uint64(31))) >> np.uint64(11)


class Batches:
    """The reproducible sequence of batches for the steps of one run.

    Attributes:
        mode: `FULL_BATCH`, `MINIBATCH` or `ONLINE`.
        size: The number of samples in a batch.
        pool: The samples from which batches are taken. This is the training set or, for online
            training, a block of fresh samples that serves several steps.
        order: A permutation of the pool's indices. A minibatch is its first `size` entries,
            which are shuffled anew for each step.
        key: The seed of the random numbers for that shuffle.
    """

    def __init__(self, task: Task) -> None:
        self._instance, self._block_number, n = task.instance, -1, task.instance.n
        self.pool, self.size = task.objective.data, task.training.batch(n)
        self.mode = ONLINE if task.training.online else FULL_BATCH if self.size == n else MINIBATCH
        if self.mode == ONLINE:
            self._draw_fresh = task.instance._fresh()
            entries = self.size * self.pool.sensing.inputs[0].size
            n = self.size * max(_FRESH_ENTRIES // entries, 1)
        self.order = np.arange(n)
        self.key = self._stream(0).integers(2**64, dtype=np.uint64)
        self._swap_targets: dict[int, list[int]] = {}
        self.prepare(0)

    def _stream(self, part: int) -> np.random.Generator:
        """Return a seeded generator: part 0 gives the shuffle's key, and later parts fresh data."""
        return sampling.batch_stream(self._instance._ensemble, self._instance._seed, part)

    def state(self) -> State:
        """Return the arrays for a checkpoint: the samples' order for minibatches, or else none."""
        return {"order": self.order} if self.mode == MINIBATCH else {}

    def prepare(self, step: int) -> int:
        """Fill the pool with samples for `step`, and return the first step that it cannot serve.

        Only online training ever draws a new pool.
        """
        if self.mode != ONLINE:
            return MAX_STEPS + 1
        steps = len(self.order) // self.size
        if self._block_number != step // steps:
            self._block_number = step // steps
            stream = self._stream(self._block_number + 1)
            sensing, scores = self._draw_fresh(stream, len(self.order))
            self.pool = Batch(sensing, sensing.link(scores))
        return (self._block_number + 1) * steps

    def _shuffled(self, step: int) -> np.ndarray:
        """Return the sample indices of this step's minibatch, by a partial Fisher–Yates shuffle."""
        size, order = self.size, self.order.data
        if step not in self._swap_targets:
            steps = range(step, step + max(_INDICES_AT_ONCE // size, 1))
            numbers = np.arange(steps.start * size, steps.stop * size, dtype=np.uint64)
            uniform, places = random_bits(self.key, numbers) * 2.0**-53, np.arange(size)
            picks = places + (uniform.reshape(-1, size) * (len(order) - places)).astype(int)
            self._swap_targets = dict(zip(steps, picks.tolist(), strict=True))
        for k, other in enumerate(self._swap_targets[step]):
            order[k], order[other] = order[other], order[k]
        return self.order[:size]

    def take(self, step: int) -> Batch:
        """Return the batch for step number `step`.

        Call this for the steps in order, since each minibatch continues the last one's shuffle.
        """
        if self.mode == FULL_BATCH:
            return self.pool
        self.prepare(step)
        first = step * self.size % len(self.order)
        rows = self._shuffled(step) if self.mode == MINIBATCH else slice(first, first + self.size)
        return Batch(self.pool.sensing.select(rows), self.pool.labels[rows])
