"""Compiled descent steps through the samples' Gram matrix, at a cost that does not grow with n.

Under the square loss, the negative gradient G is an affine function of the teacher minus the
student, A* − A. Let F have a row for each of the n samples, with the lower triangle of the sample's
matrix. Then the lower triangle of G is

    (FᵀF·e + Fᵀ·noise)/n,

where e is the lower triangle of A* − A with its off-diagonal entries doubled. The Gram matrix FᵀF,
of size d(d+1)/2, is computed once. These steps pay when n is well above that size.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qsweep._jit import linalg
from qsweep._jit.aligned_arrays import padded
from qsweep._jit.compiler import helper
from qsweep._jit.linalg import matmul
from qsweep._jit.simd import LANES, as_matrix
from qsweep._jit.workspace import Workspace
from qsweep._util.array_types import Array
from qsweep.engines.objectives.gram_matrix import Gram
from qsweep.engines.state.kernel_data_and_losses import Problem, teacher_minus_student
from qsweep.model.sensing import lower_triangle


@functools.lru_cache(maxsize=2)
def _triangle_indices(d: int) -> tuple[NDArray[np.uint32], NDArray[np.uint32], Array]:
    """Return where the entries of a d × d lower triangle lie in a flattened, padded matrix.

    The three arrays hold each entry's flat index, the flat index of its transpose, and the number
    of times that it occurs in a symmetric matrix: 1 on the diagonal and 2 off it.
    """
    rows, columns = lower_triangle(d)
    below, above = rows * padded(d) + columns, columns * padded(d) + rows
    return below.astype(np.uint32), above.astype(np.uint32), 2.0 - (rows == columns)


class GramSteps(NamedTuple):
    """The data and workspace for descent steps through the Gram matrix of the samples' entries."""

    below: NDArray[np.uint32]  # the flat index of each entry of the lower triangle
    above: NDArray[np.uint32]  # the flat index of its transpose
    counts: Array  # 1 for an entry on the diagonal, and 2 for the others
    gram: Array  # FᵀF
    offset: Array  # the lower triangle of ηG at A = A*, for the learning rate η
    # Scratch
    square: Array  # A* − A, and then ηG
    before: Array  # the weights before the step
    entries: Array  # e
    scaled_neg_grad: Array  # the lower triangle of ηG

    @classmethod
    def load(
        cls, problem: Problem, gram: Gram, learning_rate: float, workspace: Workspace
    ) -> "GramSteps":
        """Copy the problem's Gram matrix into the `workspace`, for steps at this learning rate."""
        size = len(gram.noise)

        def build() -> GramSteps:
            row = padded(size, LANES)
            arrays = workspace.allocate(
                gram=(row, row),
                offset=(row,),
                square=problem.teacher.shape,
                before=(padded(problem.m), padded(problem.d)),
                entries=(row,),
                scaled_neg_grad=(row,),
            )
            return cls(*_triangle_indices(problem.d), **arrays)

        self = workspace.keep(cls, build)
        self.gram[:size, :size] = gram.matrix
        self.offset[:size] = learning_rate / problem.n * gram.noise
        return self


# An empty placeholder for runs that take no such steps, so that one compiled kernel serves all
# runs.
UNUSED = GramSteps(*_triangle_indices(0), *(np.zeros((0,) * rank) for rank in (2, 1, 2, 2, 1, 1)))


@helper
def take_steps(stepper: GramSteps, problem: Problem, weights: Array, count: int) -> None:
    """Take `count` descent steps through the Gram matrix, updating `weights` in place."""
    flat, decay_factor = (
        as_matrix(stepper.square, 1, stepper.square.size)[0],
        1 - problem.learning_rate * problem.weight_decay,
    )
    for _ in range(count):
        teacher_minus_student(problem.teacher, weights, stepper.square)
        for k in range(len(stepper.below)):
            stepper.entries[k] = stepper.counts[k] * flat[stepper.below[k]]
        linalg.copy(stepper.scaled_neg_grad, stepper.offset)
        linalg.add_product(
            stepper.scaled_neg_grad,
            problem.learning_rate / problem.n,
            stepper.gram,
            stepper.entries,
        )
        for k in range(len(stepper.below)):
            flat[stepper.below[k]] = flat[stepper.above[k]] = stepper.scaled_neg_grad[k]
        linalg.copy(stepper.before, weights)
        matmul(weights, stepper.before, stepper.square, alpha=1.0, beta=decay_factor)
