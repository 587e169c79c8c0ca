"""The batches of `engines.batches`, drawn inside a kernel."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._jit.compiler import inline
from qsweep._jit.simd import LANES, load, store
from qsweep._util.array_types import Array
from qsweep.engines.objectives import objective
from qsweep.engines.objectives.compiled_operator import CompiledBatch
from qsweep.engines.solvers.sgd.batches import ALL, SOME, Batches, random_bits


class Pool(NamedTuple):
    """What batches are taken from: the training set, or the fresh samples of some steps."""

    mode: int
    key: np.uint64
    samples: Array
    labels: Array
    order: NDArray[np.int64]
    rows: NDArray[np.uint64]  # scratch; unsigned, or numba would test each for a negative index
    batch: CompiledBatch

    @classmethod
    def build(cls, source: Batches, width: int) -> "Pool":
        size, columns = source.size, source.pool.sensing.inputs.shape[1]

        def room(rows: int) -> dict[str, Array]:
            return allocate(samples=(padded(rows), padded(columns)), labels=(padded(rows),))

        own = room(len(source.order))
        scratch = allocate(shares=(padded(size),), products=(padded(size), padded(width, LANES)))
        batch = CompiledBatch(size, **(own if source.mode == ALL else room(size)), **scratch)
        rows = np.zeros(size, np.uint64)
        return cls(source.mode, source.key, **own, order=source.order, rows=rows, batch=batch)

    def fill(self, source: objective.Batch) -> None:
        n, columns = source.sensing.inputs.shape
        self.samples[:n, :columns], self.labels[:n] = source.sensing.inputs, source.labels


@inline
def load_batch(pool: Pool, step: int) -> None:
    batch, order = pool.batch, pool.order
    if pool.mode == ALL:
        return
    first, rows = step * batch.size, pool.rows
    if pool.mode == SOME:
        for k in range(batch.size):  # apart from the swaps, this loop runs in vectors
            uniform = np.int64(random_bits(pool.key, np.uint64(first + k))) * 2.0**-53
            rows[k] = k + int(uniform * (len(order) - k))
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
