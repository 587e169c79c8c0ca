"""A compiled pass over the inputs x that gives the residuals r = y − xᵀAx and the sum Σ r·xxᵀ.

Both products use only a lower triangle, so together they cost 2nd² flops. A block of samples stays
in the CPU's cache between the two. The features run along the SIMD lanes in both, so the inputs are
needed in one layout only.

A "tile" is a block of a matrix that is held in vector registers. A "panel" is a group of a matrix's
columns that is one tile wide.
"""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._jit.compiler import Kernel, helper
from qsweep._jit.simd import WIDE, WIDE_BYTES, WIDE_REGISTERS, load_wide, muladd, store
from qsweep._jit.struct_references import Reference
from qsweep._util.array_types import Array

# A tile is VECTORS SIMD vectors wide and ROWS rows high, and fills the available registers. The
# width keeps ROWS at 8 or fewer: the addresses of more rows would not fit in registers.
VECTORS = 3 if WIDE else 2
ROWS = WIDE_REGISTERS // VECTORS
# The samples in a block, which must be a multiple of ROWS. The size is a heuristic: a larger block
# reloads the tiles of the sum less often, and a smaller one fits a faster cache.
BLOCK = 96


class _Pass(NamedTuple):
    """The arrays with which one thread computes the residuals r and Σ r·xxᵀ of its inputs x."""

    d: int
    inputs: Any  # a row for each sample, and spare rows into which the last tiles may read
    form: Any  # the matrix A, folded onto its lower triangle and stored in panels
    residuals: Array  # the labels at first, from which the pass subtracts xᵀAx
    total: Any  # the lower triangle of Σ r·xxᵀ, stored in panels
    # Scratch, with a row for each sample of a block
    sums: Any  # the partial sums of xᵀAx, one for each column of a panel
    scaled: Any  # r·x, for the columns of one panel


@helper
def _measure(work: _Pass, inputs: Any, residuals: Array) -> None:
    """Subtract xᵀAx from the residual of each input x of a block, for the pass's matrix A."""
    sums, width = work.sums, work.sums.shape[1]
    for s in range(len(inputs)):
        for lane in range(width):
            sums[s, lane] = 0
    for panel in range(len(work.form)):
        form, j = work.form[panel], panel * width
        for s in range(0, len(inputs), ROWS):
            first = load_wide(form, j, 0, 1, VECTORS)
            tile = muladd(load_wide(inputs, s, j, ROWS, 0), first, -0.0)
            for k in range(j + 1, work.d):
                row = load_wide(form, k, 0, 1, VECTORS)
                tile = muladd(load_wide(inputs, s, k, ROWS, 0), row, tile)
            features = load_wide(inputs, s, j, ROWS, VECTORS)
            store(sums, s, 0, muladd(tile, features, load_wide(sums, s, 0, ROWS, VECTORS)))
    for s in range(len(inputs)):
        measured = 0.0
        for lane in range(width):
            measured += sums[s, lane]
        residuals[s] -= measured


@helper
def _add_outer_products(work: _Pass, inputs: Any, residuals: Array) -> None:
    """Add r·xxᵀ to the lower triangle of the pass's total, for each input x and its residual r."""
    scaled, width, columns = work.scaled, work.scaled.shape[1], inputs.T
    for panel in range(len(work.total)):
        total, j = work.total[panel], panel * width
        for s in range(len(inputs)):
            store(scaled, s, 0, muladd(load_wide(inputs, s, j, 1, VECTORS), residuals[s], -0.0))
        for i in range(j, work.d, ROWS):
            tile = load_wide(total, i, 0, ROWS, VECTORS)
            for s in range(len(inputs)):
                row = load_wide(scaled, s, 0, 1, VECTORS)
                tile = muladd(load_wide(columns, i, s, ROWS, 0), row, tile)
            store(total, i, 0, tile)


@Kernel
def _sweep(work: _Pass, start: int, stop: int) -> None:
    """Compute the residuals of the samples from `start` up to `stop`, and add up their r·xxᵀ."""
    for top in range(start, stop, BLOCK):
        end = min(top + BLOCK, stop)
        _measure(work, work.inputs[top:end], work.residuals[top:end])
        _add_outer_products(work, work.inputs[top:end], work.residuals[top:end])


def _unit(values: Array | float) -> float:
    """Return the smallest power of 2 above all the values' magnitudes, to rescale them exactly."""
    return 2.0 ** math.frexp(max(np.max(values), -np.min(values), 1e-100))[1]


@functools.lru_cache(maxsize=1)
def _doubling(d: int) -> Array:
    """Return the d × d mask with 2 below the diagonal, 1 on it and 0 above it.

    Multiplying a symmetric matrix by the mask, entry by entry, gives a lower triangular matrix with
    the same quadratic form.
    """
    return 2 * np.tri(d) - np.eye(d)


class Inputs:
    """A copy of the n × d inputs in float32 or float64, laid out for the compiled pass `sweep`.

    The copy is divided by a power of 2 near its largest entry, so that float32 does not overflow.
    """

    def __init__(self, inputs: Array, precision: type[np.floating]) -> None:
        (self._n, self._d), self._precision = inputs.shape, precision
        lanes = WIDE_BYTES // np.dtype(precision).itemsize
        self._width, stride = VECTORS * lanes, padded(self._d, lanes)
        if stride // lanes % 8 == 0:  # rows this far apart would compete for the same cache sets
            stride += lanes
        self._unit = _unit(inputs)
        self._inputs = allocate(precision, rows=(padded(self._n, ROWS) + 3, stride))["rows"]
        np.divide(inputs, self._unit, out=self._inputs[: self._n, : self._d], casting="same_kind")

    def sweep(self, matrix: Array, labels: Array | float, threads: int) -> tuple[Array, Array]:
        """Return the residuals r = label − xᵀ·matrix·x of all inputs x, and the sum Σ r·xxᵀ.

        `matrix` must be symmetric. The samples are shared among at most `threads` threads.
        """
        n, d, width = self._n, self._d, self._width
        panels, rows = padded(d, width) // width, padded(n, ROWS)
        unit = max(_unit(matrix) * self._unit**2, _unit(labels))
        lower = np.zeros((d, panels * width), self._precision)
        lower[:, :d] = matrix * _doubling(d) * (self._unit**2 / unit)
        form = allocate(self._precision, form=(panels, d, width))["form"]
        form[:] = lower.reshape(d, panels, width).swapaxes(0, 1)
        residuals = np.zeros(rows)
        residuals[:n] = labels / unit

        def work(start: int) -> Any:
            scratch = {"sums": (BLOCK, width), "scaled": (BLOCK, width)}
            buffers = allocate(self._precision, total=(panels, d + ROWS, width), **scratch)
            arrays = _Pass(d=d, inputs=self._inputs, form=form, residuals=residuals, **buffers)
            _sweep(Reference(arrays), start, min(start + per_thread, rows))
            return arrays.total

        per_thread = padded(-(-rows // threads), BLOCK)
        if per_thread >= rows:
            total = work(0)
        else:
            with ThreadPoolExecutor(threads) as pool:
                total = sum(pool.map(work, range(0, rows, per_thread)))
        half = total.swapaxes(0, 1).reshape(d + ROWS, -1)[:d, :d] * _doubling(d)
        return unit * residuals[:n], (half + half.T) * (unit * self._unit**2 / 2)
