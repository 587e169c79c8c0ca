"""Exact gradient-descent steps: 4nd² flops each, with nothing allocated.

With W = Bᵀ, a step is P = WXᵀ, a scaling of P's columns by the residuals y − Σ P², and
W ← (1 − ηλ)W + (η/n)PX. Samples run along the vector lanes, so no sum crosses lanes.
Descent commutes with rotations of the inputs, and at middling d the steps are taken in a
basis where X is lower triangular, which saves a tenth of the work at n = 3d.
"""

from collections.abc import Callable

from qsweep.engines.intrinsics import as_matrix, load, muladd, store, subtract_squares, zeros
from qsweep.engines.jit import helper, inline
from qsweep.engines.linalg import matmul, tile_width, tiled_matmul
from qsweep.engines.problem import BLAS_ENTRIES, Problem, Scratch
from qsweep.model.losses import Array


def _project(width: int) -> Callable[..., None]:
    @inline
    def project(
        out: Array, weights: Array, columns: Array, labels: Array, j: int, m: int, d: int
    ) -> None:
        """Columns j to j + width of P, each times its residual."""
        residuals = load(labels, 0, j, 1, width)
        tile = zeros(4, width)
        for i in range(0, m, 4):
            tile = zeros(4, width)
            for k in range(d):
                tile = muladd(load(weights, i, k, 4, 1), load(columns, k, j, 1, width), tile)
            residuals = subtract_squares(residuals, tile)
            if i + 4 < m:
                store(out, i, j, tile)
        store(out, m - 4, j, muladd(tile, residuals, -0.0))
        for i in range(0, m - 4, 4):
            store(out, i, j, muladd(load(out, i, j, 4, width), residuals, -0.0))

    return project


_project4, _project8, _project12 = _project(4), _project(8), _project(12)


@inline
def _tiled_steps(
    p: Problem, weights: Array, scratch: Array, count: int, m: int, d: int, lower: bool
) -> None:
    padded = len(p.inputs)
    # Restating the shapes makes the strides constants too.
    weights, inputs = as_matrix(weights, m, d), as_matrix(p.step_inputs, padded, d)
    labels = as_matrix(p.labels, 1, padded)
    keep = 1 - p.learning_rate * p.weight_decay
    for _ in range(count):
        j = 0
        while j < padded:
            # Unrolled at d = 8, tiles of 12 would spill out of the registers.
            width = min(8, padded - j) if d == 8 else tile_width(padded - j)
            depth = min(d, j + width) if lower else d
            if width == 12:
                _project12(scratch, weights, p.step_columns, labels, j, m, depth)
            elif width == 8:
                _project8(scratch, weights, p.step_columns, labels, j, m, depth)
            else:
                _project4(scratch, weights, p.step_columns, labels, j, m, depth)
            j += width
        tiled_matmul(weights, scratch, inputs, (m, d, p.n), 1.0, keep, lower)


def _square_steps(size: int) -> Callable[..., None]:
    @helper
    def steps(p: Problem, weights: Array, scratch: Array, count: int) -> None:
        _tiled_steps(p, weights, scratch, count, size, size, False)

    return steps


# Constant sizes let the compiler unroll loops this short.
_steps4, _steps8 = _square_steps(4), _square_steps(8)


@helper
def _blas_steps(p: Problem, weights: Array, scratch: Array, residuals: Array, count: int) -> None:
    products = scratch[: len(weights)]
    for _ in range(count):
        matmul(products, weights, p.columns, 1.0, 0.0)
        for k in range(len(residuals)):
            residuals[k] = p.labels[k]
        for i in range(len(products)):
            for k in range(len(residuals)):
                residuals[k] -= products[i, k] ** 2
        for i in range(len(products)):
            for k in range(len(residuals)):
                products[i, k] *= residuals[k]
        matmul(weights, products, p.step_inputs, 1.0, 1 - p.learning_rate * p.weight_decay)


@helper
def take_steps(p: Problem, weights: Array, w: Scratch, count: int) -> None:
    """Advance `weights` by `count` steps."""
    m, d = weights.shape
    if p.inputs.size > BLAS_ENTRIES:
        _blas_steps(p, weights, w.wide, w.residuals, count)
    elif m == d == 4:
        _steps4(p, weights, w.wide, count)
    elif m == d == 8:
        _steps8(p, weights, w.wide, count)
    elif not p.rotation.size:
        _tiled_steps(p, weights, w.wide, count, m, d, False)
    elif count:
        turned = w.narrow[3]
        matmul(turned, weights, p.rotation[0], 1.0, 0.0)
        _tiled_steps(p, turned, w.wide, count, m, d, True)
        matmul(weights, turned, p.rotation[1], 1.0, 0.0)
