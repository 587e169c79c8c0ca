"""Which samples each step of an optimiser sees."""

from typing import Any, NamedTuple

import numpy as np

from qsweep.engines.native.intrinsics import LANES, load, store
from qsweep.engines.native.jit import inline
from qsweep.engines.native.memory import allocate, padded
from qsweep.engines.settings import MAX_STEPS, Training
from qsweep.errors import QsweepError
from qsweep.model import sampling
from qsweep.model.instance import Instance
from qsweep.model.losses import Array

ALL, SOME, FRESH = range(3)
_FRESH_ENTRIES = 2**18  # drawn at once. It decides the data, so it can never change
# Those of SplitMix64 (Steele, Lea and Flood, 2014), whose k-th number needs none before it.
_STRIDE, _FIRST, _SECOND = map(
    np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


class Batch(NamedTuple):
    size: int
    samples: Array  # as the operator takes them
    labels: Array
    # Scratch, with a row for each sample
    shares: Array
    products: Array  # with a column for each hidden unit, in whole vectors


class Pool(NamedTuple):
    """What batches are taken from: the training set, or the fresh samples of some steps."""

    mode: int
    key: np.uint64
    samples: Array
    labels: Array
    order: Any  # a permutation of the samples, of which each batch shuffles the head
    rows: Any  # scratch: those of the batch
    batch: Batch


@inline
def _uniform(key: np.uint64, k: int) -> float:
    z = key + np.uint64(k + 1) * _STRIDE
    z = (z ^ (z >> np.uint64(30))) * _FIRST
    z = (z ^ (z >> np.uint64(27))) * _SECOND
    return float(np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(11))) * 2.0**-53


@inline
def load_batch(pool: Pool, step: int) -> None:
    batch, order = pool.batch, pool.order
    if pool.mode == ALL:
        return
    first, rows = step * batch.size, pool.rows
    if pool.mode == SOME:
        for k in range(batch.size):  # apart from the swaps, this loop runs in vectors
            rows[k] = k + int(_uniform(pool.key, first + k) * (len(order) - k))
        for k in range(batch.size):
            other = rows[k]
            rows[k] = order[other]
            order[other], order[k] = order[k], rows[k]
    else:
        for k in range(batch.size):
            rows[k] = first % len(order) + k
    columns = batch.samples.shape[1]
    whole = columns // 16 * 16
    for k in range(batch.size):
        row = rows[k]
        batch.labels[k] = pool.labels[row]
        for j in range(0, whole, 16):
            store(batch.samples, k, j, load(pool.samples, row, j, 1, 16))
    for j in range(whole, columns, 4):
        for k in range(batch.size):
            store(batch.samples, k, j, load(pool.samples, rows[k], j, 1, 4))


class Batches:
    def __init__(self, instance: Instance, training: Training, width: int) -> None:
        self._instance, self._part = instance, -1
        given = instance.operator.inputs
        n, columns = given.shape
        size = training.batch(n)
        mode = FRESH if training.online else ALL if size == n else SOME
        if mode == FRESH:
            if instance.noise.any() and not instance._ensemble.label_noise:
                raise QsweepError(
                    "online training draws fresh labels, so it needs a teacher, and either no "
                    "noise or the label_noise of Instance.draw"
                )
            n = size * max(_FRESH_ENTRIES // (size * columns), 1)

        def room(rows: int) -> dict[str, Array]:
            return allocate(samples=(padded(rows), padded(columns)), labels=(padded(rows),))

        own = room(n)
        if mode != FRESH:
            own["samples"][:n, :columns], own["labels"][:n] = given, instance.labels
        scratch = allocate(shares=(padded(size),), products=(padded(size), padded(width, LANES)))
        batch = Batch(size, **(own if mode == ALL else room(size)), **scratch)
        key = self._stream(0).integers(2**64, dtype=np.uint64)
        rows = np.zeros(size, np.uint64)  # unsigned, or numba would test each for a negative index
        self.pool = Pool(mode, key, **own, order=np.arange(n), rows=rows, batch=batch)

    def _stream(self, part: int) -> np.random.Generator:
        return sampling.batch_stream(self._instance._ensemble, self._instance._seed, part)

    def state(self) -> dict[str, Any]:
        return {"order": self.pool.order} if self.pool.mode == SOME else {}

    def prepare(self, step: int) -> int:
        """Make the pool serve this step. Returns the first step that it does not serve."""
        pool, instance = self.pool, self._instance
        if pool.mode != FRESH:
            return MAX_STEPS + 1
        count, steps = len(pool.order), len(pool.order) // pool.batch.size
        if self._part != step // steps:
            self._part = step // steps
            stream, ensemble = self._stream(self._part + 1), instance._ensemble
            samples = sampling.isotropic_inputs(
                ensemble, stream.standard_normal((count, ensemble.columns))
            )
            if instance._covariance is not None:
                samples = samples @ instance._covariance.root
            pool.samples[:count, : samples.shape[1]] = samples
            pool.labels[:count] = instance._operator(samples).measure(instance.teacher)
            if ensemble.label_noise:
                pool.labels[:count] += ensemble.label_noise * stream.standard_normal(count)
        return (self._part + 1) * steps
