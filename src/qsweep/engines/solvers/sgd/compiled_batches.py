"""The choice of batches inside compiled kernels, which gives the same batches as `Batches`."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._jit.compiler import inline
from qsweep._jit.simd import LANES, load, store
from qsweep._util.array_types import Array
from qsweep.engines.objectives import objective
from qsweep.engines.objectives.compiled_sensing_interface import CompiledBatch
from qsweep.engines.solvers.sgd.batches import FULL_BATCH, MINIBATCH, Batches, random_bits


class Pool(NamedTuple):
    """The samples from which a kernel takes its batches, in padded arrays, and the current batch.

    The samples are the training set or, for online training, a block of fresh samples.
    """

    mode: int  # FULL_BATCH, MINIBATCH or ONLINE
    key: np.uint64  # the seed of the shuffle that picks minibatches
    samples: Array
    labels: Array
    order: NDArray[np.int64]  # the permutation of the samples, shared with `Batches`
    # Scratch space for the batch's sample indices. They are unsigned, because numba would otherwise
    # test each one for a negative index.
    rows: NDArray[np.uint64]
    batch: CompiledBatch  # the current step's batch

    @classmethod
    def build(cls, source: Batches, width: int) -> "Pool":
        """Allocate an empty pool for the batches of `source`, and a student of `width` units."""
        size, columns = source.size, source.pool.sensing.inputs.shape[1]

        def sample_arrays(rows: int) -> dict[str, Array]:
            """Allocate padded arrays for this many samples and their labels."""
            return allocate(samples=(padded(rows), padded(columns)), labels=(padded(rows),))

        pool_arrays = sample_arrays(len(source.order))
        scratch = allocate(shares=(padded(size),), products=(padded(size), padded(width, LANES)))
        batch = CompiledBatch(
            size, **(pool_arrays if source.mode == FULL_BATCH else sample_arrays(size)), **scratch
        )
        rows = np.zeros(size, np.uint64)
        return cls(
            source.mode, source.key, **pool_arrays, order=source.order, rows=rows, batch=batch
        )

    def fill(self, source: objective.Batch) -> None:
        """Copy the samples and labels of `source` into the pool's padded arrays."""
        n, columns = source.sensing.inputs.shape
        self.samples[:n, :columns], self.labels[:n] = source.sensing.inputs, source.labels


@inline
def load_batch(pool: Pool, step: int) -> None:
    """Copy the samples and labels for step number `step` from the pool into `pool.batch`.

    A minibatch is picked by a partial Fisher–Yates shuffle, and an online batch is the next run of
    rows. A full batch needs no copy.
    """
    batch, order = pool.batch, pool.order
    if pool.mode == FULL_BATCH:
        return
    first, rows = step * batch.size, pool.rows
    if pool.mode == MINIBATCH:
        for k in range(batch.size):  # kept apart from the swaps below, so that it vectorises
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
    wide_columns = columns // 16 * 16
    for k in range(batch.size):
        row = rows[k]
        batch.labels[k] = pool.labels[row]
        for j in range(0, wide_columns, 16):
            store(batch.samples, k, j, load(pool.samples, row, j, 1, 16))
    for j in range(wide_columns, columns, 4):
        for k in range(batch.size):
            store(batch.samples, k, j, load(pool.samples, rows[k], j, 1, 4))
