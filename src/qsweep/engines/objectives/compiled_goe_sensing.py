"""The compiled operator for `goe` sensing, in which each sample is a whole symmetric matrix."""

from typing import NamedTuple

from qsweep._jit import linalg
from qsweep._jit.aligned_arrays import padded
from qsweep._jit.compiler import helper
from qsweep._jit.linalg import matmul
from qsweep._jit.workspace import Workspace
from qsweep._util.array_types import Array
from qsweep.engines.objectives.compiled_sensing_interface import CompiledBatch
from qsweep.model.instance import Instance

# How many columns of an implicit step's system are formed at once. It is a heuristic: more columns
# make larger and faster matrix products, and need more scratch memory.
_STRIP = 64


@helper
def _fold(d: int, matrix: Array, out: Array) -> None:
    """Pack a d × d matrix into the vector `out`, adding each upper entry to its mirror image.

    The dot product of `out` with the lower triangle of a symmetric M is then tr(M·matrix). This is
    the compiled form of `model.sensing.fold`.
    """
    row_start = 0
    for i in range(d):
        for j in range(i):
            out[row_start + j] = matrix[i, j] + matrix[j, i]
        out[row_start + i] = matrix[i, i]
        row_start += i + 1


@helper
def _unfold(d: int, triangle: Array, out: Array) -> None:
    """Set `out` to the symmetric d × d matrix with this packed lower triangle, zero-padded."""
    for i in range(len(out)):
        for j in range(i + 1):
            out[i, j] = out[j, i] = triangle[i * (i + 1) // 2 + j] if i < d else 0.0


class CompiledGoe(NamedTuple):
    """The data and scratch space of `goe` sensing, in the form that kernels take.

    Sample k measures a student A as tr(Z_k·A), for a symmetric matrix Z_k. The compiled methods are
    described in `compiled_sensing_interface`.
    """

    n: int
    d: int
    triangles: Array  # row k is the packed lower triangle of Z_k
    # Scratch
    folded: Array  # a matrix that `_fold` has packed
    total: Array  # a weighted sum of a batch's triangles
    weights: Array  # W
    student: Array  # A = WᵀW, or a multiple of it
    sample: Array  # one Z_k as a whole matrix, or another d × d matrix
    resolvent_product: Array  # R·Z_k, for the resolvent R
    images: Array  # R·Z_k·A for several samples, each packed into a column

    @classmethod
    def load(cls, instance: Instance, width: int, workspace: Workspace) -> "CompiledGoe":
        """Return the `workspace`'s operator, with an instance's samples copied into it.

        `width` is the number of rows of the weights, with their padding.
        """
        samples, square = instance.operator.inputs, (padded(instance.d), padded(instance.d))
        n, size = samples.shape

        def build() -> CompiledGoe:
            arrays = workspace.allocate(
                triangles=(padded(n), padded(size)),
                folded=(padded(size),),
                total=(padded(size),),
                weights=(width, square[0]),
                student=square,
                sample=square,
                resolvent_product=square,
                images=(padded(size), _STRIP),
            )
            return cls(n=n, d=instance.d, **arrays)

        self = workspace.keep(cls, build)
        self.triangles[:n, :size] = samples
        return self

    @helper
    def measure(self, matrix: Array, out: Array) -> None:
        _fold(self.d, matrix, self.folded)
        for k in range(self.n):
            out[k] += linalg.dot(self.triangles[k], self.folded)

    @helper
    def adjoint(self, values: Array, out: Array) -> None:
        for at in range(len(self.folded)):
            self.folded[at] = 0.0
        for k in range(self.n):
            linalg.add(self.folded, values[k] / self.n, self.triangles[k])
        _unfold(self.d, self.folded, out)

    @helper
    def batch_neg_grad(self, batch: CompiledBatch, factor: Array, out: Array) -> None:
        transposed = self.weights
        for i in range(factor.shape[0]):
            for j in range(len(transposed)):
                transposed[j, i] = factor[i, j]
        matmul(self.student, factor[:, : len(transposed)], transposed, alpha=1.0, beta=0.0)
        _fold(self.d, self.student, self.folded)
        for at in range(len(self.total)):
            self.total[at] = 0.0
        for k in range(batch.size):
            residual = batch.labels[k] - linalg.dot(batch.samples[k], self.folded)
            linalg.add(self.total, residual / batch.size, batch.samples[k])
        _unfold(self.d, self.total, self.sample)
        matmul(out, self.sample, factor, alpha=1.0, beta=0.0)

    @helper
    def population_loss(self, difference: Array) -> float:
        return linalg.norm_squared(difference)

    @helper
    def form_implicit_system(self, weights: Array, resolvent: Array, out: Array) -> None:
        matmul(self.student, weights.T, weights, alpha=2 / self.n, beta=0.0)
        for left in range(0, len(out), _STRIP):
            end = min(left + _STRIP, len(out))
            for k in range(left, end):
                _unfold(self.d, self.triangles[k], self.sample)
                matmul(self.resolvent_product, resolvent, self.sample, alpha=1.0, beta=0.0)
                matmul(self.sample, self.resolvent_product, self.student, alpha=1.0, beta=0.0)
                _fold(self.d, self.sample, self.folded)
                for at in range(len(self.folded)):
                    self.images[at, k - left] = self.folded[at]
            images = self.images[:, : end - left]
            matmul(out[:end, left:end], self.triangles[:end], images, alpha=1.0, beta=0.0)
        for k in range(len(out)):
            out[k, k] += 1.0
