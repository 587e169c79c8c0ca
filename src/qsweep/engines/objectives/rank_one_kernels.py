"""Residuals and their adjoint in one pass over many inputs, at 2nd² flops.

Both products use only a lower triangle. A block of samples stays in the cache between them,
and features run along the vector lanes, so the inputs are needed in one layout only.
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

VECTORS = 3 if WIDE else 2  # across a tile. With more than 8 rows, their addresses would spill
ROWS = WIDE_REGISTERS // VECTORS
BLOCK = 96  # samples


class _Pass(NamedTuple):
    d: int
    inputs: Any  # X, with spare rows, into which the last tiles may read
    form: Any  # the matrix as a lower triangle, in panels of a tile's width
    residuals: Array  # what the measurements are taken from
    total: Any  # Σ r·xxᵀ, in panels likewise
    # Scratch, with a row for each sample of a block
    sums: Any
    scaled: Any


@helper
def _measure(p: _Pass, inputs: Any, residuals: Array) -> None:
    sums, width = p.sums, p.sums.shape[1]
    for s in range(len(inputs)):
        for lane in range(width):
            sums[s, lane] = 0
    for panel in range(len(p.form)):
        form, j = p.form[panel], panel * width
        for s in range(0, len(inputs), ROWS):
            first = load_wide(form, j, 0, 1, VECTORS)
            tile = muladd(load_wide(inputs, s, j, ROWS, 0), first, -0.0)
            for k in range(j + 1, p.d):
                row = load_wide(form, k, 0, 1, VECTORS)
                tile = muladd(load_wide(inputs, s, k, ROWS, 0), row, tile)
            own = load_wide(inputs, s, j, ROWS, VECTORS)
            store(sums, s, 0, muladd(tile, own, load_wide(sums, s, 0, ROWS, VECTORS)))
    for s in range(len(inputs)):
        measured = 0.0
        for lane in range(width):
            measured += sums[s, lane]
        residuals[s] -= measured


@helper
def _spread(p: _Pass, inputs: Any, residuals: Array) -> None:
    scaled, width, columns = p.scaled, p.scaled.shape[1], inputs.T
    for panel in range(len(p.total)):
        total, j = p.total[panel], panel * width
        for s in range(len(inputs)):
            store(scaled, s, 0, muladd(load_wide(inputs, s, j, 1, VECTORS), residuals[s], -0.0))
        for i in range(j, p.d, ROWS):
            tile = load_wide(total, i, 0, ROWS, VECTORS)
            for s in range(len(inputs)):
                row = load_wide(scaled, s, 0, 1, VECTORS)
                tile = muladd(load_wide(columns, i, s, ROWS, 0), row, tile)
            store(total, i, 0, tile)


@Kernel
def _sweep(p: _Pass, start: int, stop: int) -> None:
    for top in range(start, stop, BLOCK):
        end = min(top + BLOCK, stop)
        _measure(p, p.inputs[top:end], p.residuals[top:end])
        _spread(p, p.inputs[top:end], p.residuals[top:end])


def _unit(values: Array | float) -> float:
    """A power of 2 near the largest size among the values."""
    return 2.0 ** math.frexp(max(np.max(values), -np.min(values), 1e-100))[1]


@functools.lru_cache(maxsize=1)
def _doubling(d: int) -> Array:
    """What folds a symmetric matrix onto its lower triangle."""
    return 2 * np.tri(d) - np.eye(d)


class Inputs:
    """A copy of the inputs in one precision, scaled to suit it."""

    def __init__(self, inputs: Array, precision: type[np.floating]) -> None:
        (self._n, self._d), self._precision = inputs.shape, precision
        lanes = WIDE_BYTES // np.dtype(precision).itemsize
        self._width, stride = VECTORS * lanes, padded(self._d, lanes)
        if stride // lanes % 8 == 0:  # such rows would compete for the same places in the cache
            stride += lanes
        self._unit = _unit(inputs)
        self._inputs = allocate(precision, rows=(padded(self._n, ROWS) + 3, stride))["rows"]
        np.divide(inputs, self._unit, out=self._inputs[: self._n, : self._d], casting="same_kind")

    def sweep(self, matrix: Array, labels: Array | float, threads: int) -> tuple[Array, Array]:
        """r = labels − xᵀ·matrix·x for a symmetric matrix, and Σ r·xxᵀ."""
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
            own = allocate(self._precision, total=(panels, d + ROWS, width), **scratch)
            p = _Pass(d=d, inputs=self._inputs, form=form, residuals=residuals, **own)
            _sweep(Reference(p), start, min(start + share, rows))
            return p.total

        share = padded(-(-rows // threads), BLOCK)
        if share >= rows:
            total = work(0)
        else:
            with ThreadPoolExecutor(threads) as pool:
                total = sum(pool.map(work, range(0, rows, share)))
        half = total.swapaxes(0, 1).reshape(d + ROWS, -1)[:d, :d] * _doubling(d)
        return unit * residuals[:n], (half + half.T) * (unit * self._unit**2 / 2)
