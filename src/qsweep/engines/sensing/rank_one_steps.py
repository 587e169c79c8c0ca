"""Exact gradient-descent steps: 4nd² flops each, with nothing allocated.

With W = Bᵀ, a step is P = WXᵀ, a scaling of P's columns by the residuals y − Σ P², and
W ← (1 − ηλ)W + (η/n)PX. Samples run along the vector lanes, so no sum crosses lanes.
Descent commutes with rotations of the inputs, and at middling d the steps are taken in a
basis where X is lower triangular, which saves a tenth of the work at n = 3d.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qsweep.engines.native.intrinsics import (
    LANES,
    NARROW,
    WIDE,
    as_matrix,
    load,
    muladd,
    store,
    strided,
    subtract_squares,
    zeros,
)
from qsweep.engines.native.jit import helper, inline
from qsweep.engines.native.linalg import (
    BLAS_ENTRIES,
    add,
    inner,
    matmul,
    tile_panel,
    tile_width,
    tiled_matmul,
    total,
)
from qsweep.engines.native.memory import allocate, padded
from qsweep.engines.problem import Problem
from qsweep.model.losses import Array

ROTATE_FROM = 16  # the d from which triangular inputs pay


class FusedSteps(NamedTuple):
    n: int
    centred: bool
    learning_rate: float
    weight_decay: float
    labels: Array
    covariance: Array
    rotation: Array  # Q and Qᵀ, which make XQ lower triangular; empty, for Q = I
    columns: Array  # (XQ)ᵀ
    inputs: Array  # (η/n)·XQ
    # Scratch
    products: Array  # P
    residuals: Array
    turned: Array  # WQ, or WΣ

    @classmethod
    def build(cls, sensing: Any, p: Problem) -> "FusedSteps":
        side, centred, width = len(sensing.columns), sensing.centred, padded(p.m)
        rows = padded(p.n, LANES)  # so that every vector is aligned
        turns = side >= ROTATE_FROM and side * rows <= BLAS_ENTRIES and not centred
        arrays = allocate(
            labels=(rows,),
            rotation=(2 * turns, side, side),
            columns=(side, rows),
            inputs=(rows, side),
            products=(width, rows),
            residuals=(rows,),
            turned=(width, side),
        )
        columns = arrays["columns"]
        arrays["labels"][: p.n], columns[:, : p.n] = p.labels[: p.n], sensing.columns[:, : p.n]
        if turns:
            basis, columns[:] = np.linalg.qr(columns, mode="complete")
            arrays["rotation"][:] = basis, basis.T
        np.multiply(columns.T, p.learning_rate / p.n, out=arrays["inputs"])
        arrays["covariance"] = sensing.covariance
        rates: dict[str, Any] = {"learning_rate": p.learning_rate, "weight_decay": p.weight_decay}
        return cls(n=p.n, centred=centred, **rates, **arrays)

    @helper
    def take_steps(self, weights: Array, count: int) -> None:
        m, d = weights.shape
        if self.centred or self.inputs.size > BLAS_ENTRIES:
            _unfused_steps(self, weights, count)
        elif m == d == 4:
            _steps4(self, weights, count)
        elif m == d == 8:
            _steps8(self, weights, count)
        elif not self.rotation.size:
            _tiled_steps(self, weights, count, m=m, d=d, lower=False)
        elif count:
            matmul(self.turned, weights, self.rotation[0], alpha=1.0, beta=0.0)
            _tiled_steps(self, self.turned, count, m=m, d=d, lower=True)
            matmul(weights, self.turned, self.rotation[1], alpha=1.0, beta=0.0)


def _project(width: int) -> Callable[..., None]:
    @inline
    def project(s: FusedSteps, weights: Array, labels: Array, j: int, m: int, d: int) -> None:
        """Columns j to j + width of P, each times its residual."""
        out, columns = s.products, s.columns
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


_project4, _project8, _project12 = map(_project, (4, 8, 12))
_project16, _project24, _project32 = map(_project, (16, 24, 32))
_whole8 = tile_panel(8, height=8)


@inline
def _tiled_steps(s: FusedSteps, weights: Array, count: int, m: int, d: int, lower: bool) -> None:
    rows = len(s.inputs)
    # Restating the shapes makes the strides constants too.
    weights, inputs = strided(as_matrix(weights, m, d)), strided(as_matrix(s.inputs, rows, d))
    products = strided(s.products)
    labels = as_matrix(s.labels, 1, rows)
    keep = 1 - s.learning_rate * s.weight_decay
    for _ in range(count):
        j = 0
        while j < rows:
            # Unrolled at d = 8, tiles of 12 would spill out of narrow registers.
            width = 8 if NARROW and d == 8 and rows - j > 8 else tile_width(rows - j)
            depth = min(d, j + width) if lower else d
            if WIDE and width == 32:
                _project32(s, weights, labels, j=j, m=m, d=depth)
            elif WIDE and width == 24:
                _project24(s, weights, labels, j=j, m=m, d=depth)
            elif WIDE and width == 16:
                _project16(s, weights, labels, j=j, m=m, d=depth)
            elif NARROW and width == 12:
                _project12(s, weights, labels, j=j, m=m, d=depth)
            elif NARROW and width == 4:
                _project4(s, weights, labels, j=j, m=m, d=depth)
            else:
                _project8(s, weights, labels, j=j, m=m, d=depth)
            j += width
        if WIDE and m == d == 8:
            _whole8(weights, products, inputs, j=0, rows=8, span=range(s.n), alpha=1.0, beta=keep)
        else:
            sizes = m, d, s.n
            tiled_matmul(weights, products, inputs, sizes, alpha=1.0, beta=keep, lower=lower)


def _square_steps(size: int) -> Callable[..., None]:
    @helper
    def steps(s: FusedSteps, weights: Array, count: int) -> None:
        _tiled_steps(s, weights, count, m=size, d=size, lower=False)

    return steps


# Constant sizes let the compiler unroll loops this short.
_steps4, _steps8 = _square_steps(4), _square_steps(8)


@helper
def _unfused_steps(s: FusedSteps, weights: Array, count: int) -> None:
    products, residuals, shaped = s.products, s.residuals, s.centred and s.covariance.size > 0
    for _ in range(count):
        matmul(products, weights, s.columns, alpha=1.0, beta=0.0)
        if shaped:
            matmul(s.turned, weights, s.covariance, alpha=1.0, beta=0.0)
        trace = inner(s.turned if shaped else weights, weights) if s.centred else 0.0
        for k in range(len(residuals)):
            residuals[k] = s.labels[k] + trace
        for i in range(len(products)):
            for k in range(len(residuals)):
                residuals[k] -= products[i, k] ** 2
        for i in range(len(products)):
            for k in range(len(residuals)):
                products[i, k] *= residuals[k]
        mean = total(residuals[: s.n]) / s.n if s.centred else 0.0
        shrink = s.weight_decay + (0.0 if shaped else mean)
        matmul(weights, products, s.inputs, alpha=1.0, beta=1 - s.learning_rate * shrink)
        if shaped:
            add(weights, -s.learning_rate * mean, s.turned)
