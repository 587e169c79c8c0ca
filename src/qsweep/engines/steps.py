"""Exact gradient-descent steps: 4nd² flops each, with nothing allocated.

With W = Bᵀ, a step is P = WXᵀ, a scaling of P's columns by the residuals y − Σ P², and
W ← (1 − ηλ)W + (η/n)PX. Samples run along the vector lanes, so no sum crosses lanes.
"""

from collections.abc import Callable

from qsweep.engines.intrinsics import load, muladd, store, subtract_squares, zeros
from qsweep.engines.jit import helper, inline
from qsweep.engines.linalg import BLAS_ENTRIES, matmul, tile_width, tiled_matmul
from qsweep.engines.problem import Problem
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
def _tiled_steps(p: Problem, weights: Array, scratch: Array, count: int, m: int, d: int) -> None:
    padded = len(p.inputs)
    labels = p.labels.reshape(1, padded)
    keep = 1 - p.learning_rate * p.weight_decay
    for _ in range(count):
        j = 0
        while j < padded:
            width = tile_width(padded - j)
            if width == 12:
                _project12(scratch, weights, p.columns, labels, j, m, d)
            elif width == 8:
                _project8(scratch, weights, p.columns, labels, j, m, d)
            else:
                _project4(scratch, weights, p.columns, labels, j, m, d)
            j += width
        tiled_matmul(weights, scratch, p.step_inputs, m, d, p.n, 1.0, keep)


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
def take_steps(p: Problem, weights: Array, scratch: Array, residuals: Array, count: int) -> None:
    """Advance `weights` by `count` steps."""
    m, d = weights.shape
    if p.inputs.size > BLAS_ENTRIES:
        _blas_steps(p, weights, scratch, residuals, count)
    elif m == d == 4:  # constant sizes let the compiler unroll loops this short
        _tiled_steps(p, weights, scratch, count, 4, 4)
    elif m == d == 8:
        _tiled_steps(p, weights, scratch, count, 8, 8)
    else:
        _tiled_steps(p, weights, scratch, count, m, d)
