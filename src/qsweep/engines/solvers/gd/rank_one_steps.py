"""Exact gradient-descent steps: up to 4nd² flops each, with nothing allocated.

With W = Bᵀ, a step is P = WXᵀ, a scaling of P's columns by the residuals y − Σ P², and
W ← (1 − ηλ)W + (η/n)PX. Samples run along the vector lanes, so no sum crosses lanes.

At middling d, the state is instead the part of P that belongs to d of the samples, V = WX₁ᵀ.
Those columns then cost nothing, which saves a sixth of the work at n = 3d. The others are
V(XX₁⁻¹)ᵀ, and the step is V ← (1 − ηλ)V + (η/n)P·XX₁ᵀ.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._jit.compiler import helper, inline
from qsweep._jit.linalg import BLAS_ENTRIES, add, inner, matmul, tile_width, tiled_matmul, total
from qsweep._jit.simd import (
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
from qsweep._util.array_types import Array
from qsweep.engines.state.compiled_problem import Problem

# A basis of samples pays from this d, and up to this n/d.
BASIS_FROM, BASIS_SAMPLES = 13, 8
_WORST_CONDITION = 100.0  # of such a basis, in its largest entries


def _basis_first(inputs: Array, labels: Array) -> tuple[Array, Array] | None:
    """The rows of [X, y] with a well-conditioned X₁ at the top, and X₁⁻¹, if there is one."""
    d = inputs.shape[1]
    factors, swaps, _ = lapack.dgetrf(inputs)
    inverse, singular = lapack.dgetri(factors[:d], np.arange(d))
    if singular or not np.abs(inverse).max() * np.abs(inputs).max() < _WORST_CONDITION:
        return None
    return lapack.dlaswp(np.column_stack([inputs, labels]), swaps), inverse


class FusedSteps(NamedTuple):
    n: int  # with the empty samples that pad a basis
    centred: bool
    learning_rate: float
    weight_decay: float
    labels: Array
    covariance: Array
    into_basis: Array  # X₁ᵀ and its inverse; empty if the state is W
    out_of_basis: Array
    columns: Array  # Xᵀ, or (XX₁⁻¹)ᵀ
    inputs: Array  # (η/n)·X, or (η/n)·XX₁ᵀ
    # Scratch
    products: Array  # P
    residuals: Array
    turned: Array  # V, or WΣ

    @classmethod
    def build(cls, sensing: Any, p: Problem) -> "FusedSteps":
        n, d, side, width = p.n, p.d, padded(p.d), padded(p.m)
        inputs, labels, rate = sensing.inputs[:n, :d], p.labels[:n], p.learning_rate / n
        head = padded(d, LANES)  # so that every vector is aligned
        small = head * padded(n + head - d, LANES) <= BLAS_ENTRIES and not sensing.centred
        pays = small and BASIS_FROM <= d <= n <= BASIS_SAMPLES * d
        found = _basis_first(inputs, labels) if pays else None
        n, head, length = (n + head - d, head, head) if found else (n, 0, side)
        rows = padded(n, LANES)
        arrays = allocate(
            labels=(rows,),
            into_basis=(side, head),
            out_of_basis=(head, side),
            columns=(length, rows),
            inputs=(rows, length),
            products=(width, rows),
            residuals=(rows,),
            turned=(width, length),
        )
        if found:
            table, inverse = found
            basis, others = table[:d, :d].T, table[d:, :d]
            arrays["into_basis"][:d, :d], arrays["out_of_basis"][:d, :d] = basis, inverse.T
            arrays["labels"][:d], arrays["inputs"][:d, :d] = table[:d, d], rate * basis.T @ basis
            labels, columns, inputs = table[d:, d], others @ inverse, others @ basis
        else:
            columns = inputs
        arrays["labels"][head:n], arrays["columns"][:d, head:n] = labels, columns.T
        np.multiply(inputs, rate, out=arrays["inputs"][head:n, :d])
        arrays["covariance"] = sensing.covariance
        rates: dict[str, Any] = {"learning_rate": p.learning_rate, "weight_decay": p.weight_decay}
        return cls(n=n, centred=sensing.centred, **rates, **arrays)

    @helper
    def take_steps(self, weights: Array, count: int) -> None:
        (m, d), head = weights.shape, len(self.out_of_basis)
        if self.centred or self.inputs.size > BLAS_ENTRIES:
            _unfused_steps(self, weights, count)
        elif m == d == 4:
            _steps4(self, weights, count)
        elif m == d == 8:
            _steps8(self, weights, count)
        else:
            state = self.turned if head else weights
            if head:
                matmul(state, weights, self.into_basis, alpha=1.0, beta=0.0)
            _tiled_steps(self, state, count, m=m, d=state.shape[1], head=head)
            if head:  # only the move goes back, so weights at rest gain no rounding error
                matmul(state, weights, self.into_basis, alpha=-1.0, beta=1.0)
                matmul(weights, state, self.out_of_basis, alpha=1.0, beta=1.0)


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


@inline
def _weigh_basis(out: Array, state: Array, labels: Array, head: int) -> None:
    """As `project`, for the first `head` columns of P, which are the state itself."""
    for j in range(0, head, LANES):
        residuals = load(labels, 0, j, 1, LANES)
        for i in range(0, len(state), 4):
            residuals = subtract_squares(residuals, load(state, i, j, 4, LANES))
        for i in range(0, len(state), 4):
            store(out, i, j, muladd(load(state, i, j, 4, LANES), residuals, -0.0))


@inline
def _tiled_steps(s: FusedSteps, weights: Array, count: int, m: int, d: int, head: int) -> None:
    rows = len(s.inputs)
    # Restating the shapes makes the strides constants too.
    weights, inputs = strided(as_matrix(weights, m, d)), strided(as_matrix(s.inputs, rows, d))
    products = strided(s.products)
    labels = as_matrix(s.labels, 1, rows)
    keep = 1 - s.learning_rate * s.weight_decay
    for _ in range(count):
        _weigh_basis(products, weights, labels, head)
        j = head
        while j < rows:
            # Unrolled at d = 8, tiles of 12 would spill out of narrow registers.
            width = 8 if NARROW and d == 8 and rows - j > 8 else tile_width(rows - j)
            if WIDE and width == 32:
                _project32(s, weights, labels, j=j, m=m, d=d)
            elif WIDE and width == 24:
                _project24(s, weights, labels, j=j, m=m, d=d)
            elif WIDE and width == 16:
                _project16(s, weights, labels, j=j, m=m, d=d)
            elif NARROW and width == 12:
                _project12(s, weights, labels, j=j, m=m, d=d)
            elif NARROW and width == 4:
                _project4(s, weights, labels, j=j, m=m, d=d)
            else:
                _project8(s, weights, labels, j=j, m=m, d=d)
            j += width
        tiled_matmul(weights, products, inputs, sizes=(m, d, s.n), alpha=1.0, beta=keep)


def _square_steps(size: int) -> Callable[..., None]:
    @helper
    def steps(s: FusedSteps, weights: Array, count: int) -> None:
        _tiled_steps(s, weights, count, m=size, d=size, head=0)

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
