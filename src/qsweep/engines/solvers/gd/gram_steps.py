"""Exact steps whose cost does not grow with n, for when n is above d(d+1)/2.

G is an affine function of the entries of A* − A, whose matrix the data fix once and for all.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qsweep._jit import linalg
from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._jit.compiler import helper
from qsweep._jit.linalg import matmul
from qsweep._jit.simd import LANES, as_matrix
from qsweep._util.array_types import Array
from qsweep.engines.objectives.gram_matrix import Gram
from qsweep.engines.state.compiled_problem import Problem, shortfall
from qsweep.model.sensing import lower_triangle


@functools.lru_cache(maxsize=2)
def _places(d: int) -> tuple[NDArray[np.uint32], NDArray[np.uint32], Array]:
    """Each entry's place in a padded matrix, its mirror image's, and how many places it has."""
    rows, columns = lower_triangle(d)
    below, above = rows * padded(d) + columns, columns * padded(d) + rows
    return below.astype(np.uint32), above.astype(np.uint32), 2.0 - (rows == columns)


class GramSteps(NamedTuple):
    below: NDArray[np.uint32]
    above: NDArray[np.uint32]
    counts: Array
    gram: Array
    offset: Array  # ηG at A = A*
    # Scratch
    square: Array
    before: Array
    entries: Array
    pull: Array

    @classmethod
    def build(cls, p: Problem, gram: Gram) -> "GramSteps":
        below, above, counts = _places(p.d)
        size = len(counts)
        row = padded(size, LANES)
        arrays = allocate(
            gram=(row, row),
            offset=(row,),
            square=p.teacher.shape,
            before=(padded(p.m), padded(p.d)),
            entries=(row,),
            pull=(row,),
        )
        arrays["gram"][:size, :size] = gram.matrix
        arrays["offset"][:size] = p.learning_rate / p.n * gram.noise
        return cls(below, above, counts, **arrays)


UNUSED = GramSteps(*_places(0), *(np.zeros((0,) * rank) for rank in (2, 1, 2, 2, 1, 1)))


@helper
def take_steps(s: GramSteps, p: Problem, weights: Array, count: int) -> None:
    flat, keep = as_matrix(s.square, 1, s.square.size)[0], 1 - p.learning_rate * p.weight_decay
    for _ in range(count):
        shortfall(p.teacher, weights, s.square)
        for k in range(len(s.below)):
            s.entries[k] = s.counts[k] * flat[s.below[k]]
        linalg.copy(s.pull, s.offset)
        linalg.add_product(s.pull, p.learning_rate / p.n, s.gram, s.entries)
        for k in range(len(s.below)):
            flat[s.below[k]] = flat[s.above[k]] = s.pull[k]
        linalg.copy(s.before, weights)
        matmul(weights, s.before, s.square, alpha=1.0, beta=keep)
