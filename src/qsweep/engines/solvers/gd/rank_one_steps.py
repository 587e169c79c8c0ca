"""Compiled descent steps for the square loss with rank-one sensing, plain or centred.

Let W be the m × d weights, X the n × d inputs, y the labels, η the learning rate and λ the weight
decay. A step costs up to 4nd² flops, and allocates nothing:

- Compute the activations P = WXᵀ, which have a column for each sample.
- Scale each column of P by the sample's residual, y − Σ P², with the sum over the hidden units.
- Set W ← (1 − ηλ)W + (η/n)PX.

On small problems the first two parts are fused, and run on tiles of P in vector registers. The
samples lie along the vector lanes, so no sum crosses lanes.

At moderate d, the steps run in a basis of d samples X₁. The state is then V = WX₁ᵀ in place of W. V
is itself the first d columns of P, so those columns cost nothing, which saves a sixth of the work
at n = 3d. In this basis P = V(XX₁⁻¹)ᵀ, and the step is V ← (1 − ηλ)V + (η/n)P·XX₁ᵀ.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from qsweep._jit.aligned_arrays import padded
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
from qsweep._jit.workspace import Workspace
from qsweep._util.array_types import Array
from qsweep.engines.state.kernel_data_and_losses import Problem

# A basis of samples is used if d ≥ BASIS_FROM and n ≤ BASIS_SAMPLES·d. Both are heuristics. The
# basis saves the fraction d/(2n) of a step's flops, which must repay its padding and set-up.
BASIS_FROM, BASIS_SAMPLES = 13, 8
# A basis X₁ is refused unless max|X₁⁻¹|·max|X| is below this, since its condition number magnifies
# rounding. The value is a heuristic, which trades accuracy against how often the basis is used.
_WORST_CONDITION = 100.0


def _basis_first(inputs: Array, labels: Array) -> tuple[Array, Array] | None:
    """Choose d samples as a basis, by LU factorisation of the inputs with partial pivoting.

    Return the table [inputs, labels] with those samples moved to the top, and the inverse of their
    d × d matrix of inputs. Return None if that matrix is singular or ill-conditioned.
    """
    d = inputs.shape[1]
    factors, swaps, _ = lapack.dgetrf(inputs)
    inverse, singular = lapack.dgetri(factors[:d], np.arange(d))
    if singular or not np.abs(inverse).max() * np.abs(inputs).max() < _WORST_CONDITION:
        return None
    return lapack.dlaswp(np.column_stack([inputs, labels]), swaps), inverse


class FusedSteps(NamedTuple):
    """The data and workspace for compiled descent steps with rank-one sensing.

    The inputs are stored in the layout that the steps read, and in a basis of samples if that pays.
    """

    n: int  # the number of samples, counting the empty ones that pad a basis
    centred: bool
    learning_rate: float  # for kernels only: each run assigns its own to its `Reference`
    weight_decay: float
    labels: Array
    covariance: Array  # the inputs' covariance Σ, for centring; empty if Σ is the identity
    into_basis: Array  # X₁ᵀ; empty if no basis is used
    out_of_basis: Array  # the inverse of X₁ᵀ; empty if no basis is used
    columns: Array  # Xᵀ, or (XX₁⁻¹)ᵀ in a basis
    inputs: Array  # (η/n)·X, or (η/n)·XX₁ᵀ in a basis
    # Scratch
    products: Array  # the activations P
    residuals: Array
    transformed: Array  # V in a basis, or WΣ under centred sensing

    @classmethod
    def _build(cls, problem: Problem, head: int, workspace: Workspace) -> "FusedSteps":
        """Allocate the steps' arrays, for a basis that takes up `head` columns of P, or none."""
        d, side, width = problem.d, padded(problem.d), padded(problem.m)
        n, length = (problem.n + head - d, head) if head else (problem.n, side)
        rows = padded(n, LANES)
        arrays = workspace.allocate(
            labels=(rows,),
            into_basis=(side, head),
            out_of_basis=(head, side),
            columns=(length, rows),
            inputs=(rows, length),
            products=(width, rows),
            residuals=(rows,),
            transformed=(width, length),
        )
        return cls(
            n=n,
            centred=problem.sensing.centred,
            learning_rate=math.nan,
            weight_decay=problem.weight_decay,
            covariance=problem.sensing.covariance,
            **arrays,
        )

    @classmethod
    def load(cls, problem: Problem, learning_rate: float, workspace: Workspace) -> "FusedSteps":
        """Lay out the problem's labels and inputs in the `workspace`, for steps at this rate.

        They are put in a basis of samples if the sizes suit one, and a well-conditioned one exists.
        """
        n, d, sensing = problem.n, problem.d, problem.sensing
        inputs, labels, rate = sensing.inputs[:n, :d], problem.labels[:n], learning_rate / n
        # The basis takes up `head` columns of P. It is padded so that every vector is aligned.
        head = padded(d, LANES)
        small = head * padded(n + head - d, LANES) <= BLAS_ENTRIES and not sensing.centred
        pays = small and BASIS_FROM <= d <= n <= BASIS_SAMPLES * d
        basis_and_inverse = _basis_first(inputs, labels) if pays else None
        head = head if basis_and_inverse else 0
        self = workspace.keep((cls, head), lambda: cls._build(problem, head, workspace))
        if basis_and_inverse:
            table, inverse = basis_and_inverse
            basis, others = table[:d, :d].T, table[d:, :d]
            self.into_basis[:d, :d], self.out_of_basis[:d, :d] = basis, inverse.T
            self.labels[:d], self.inputs[:d, :d] = table[:d, d], rate * basis.T @ basis
            labels, columns, inputs = table[d:, d], others @ inverse, others @ basis
        else:
            columns = inputs
        self.labels[head : self.n], self.columns[:d, head : self.n] = labels, columns.T
        np.multiply(inputs, rate, out=self.inputs[head : self.n, :d])
        return self

    @helper
    def take_steps(self, weights: Array, count: int) -> None:
        """Take `count` descent steps on `weights` in place, by the fastest code for their size."""
        (m, d), head = weights.shape, len(self.out_of_basis)
        if self.centred or self.inputs.size > BLAS_ENTRIES:
            _unfused_steps(self, weights, count)
        elif m == d == 4:
            _steps4(self, weights, count)
        elif m == d == 8:
            _steps8(self, weights, count)
        else:
            state = self.transformed if head else weights
            if head:
                matmul(state, weights, self.into_basis, alpha=1.0, beta=0.0)
            _tiled_steps(self, state, count, m=m, d=state.shape[1], head=head)
            if head:  # map back only the move, so that weights at rest gain no rounding error
                matmul(state, weights, self.into_basis, alpha=-1.0, beta=1.0)
                matmul(weights, state, self.out_of_basis, alpha=1.0, beta=1.0)


def _project(width: int) -> Callable[..., None]:
    """Return a compiled function that computes residual-scaled activations for `width` samples.

    The width is then a compile-time constant, as a register tile needs.
    """

    @inline
    def project(stepper: FusedSteps, weights: Array, labels: Array, j: int, m: int, d: int) -> None:
        """Set columns j to j + width of `stepper.products` to the activations times the residuals.

        The activations are the m × d `weights` times the inputs of those samples.
        """
        out, columns = stepper.products, stepper.columns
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
def _scale_basis_columns(out: Array, state: Array, labels: Array, head: int) -> None:
    """Set the first `head` columns of `out` to the basis samples' activations times residuals.

    In a basis of samples, those activations are the `state` itself, so no product is needed.
    """
    for j in range(0, head, LANES):
        residuals = load(labels, 0, j, 1, LANES)
        for i in range(0, len(state), 4):
            residuals = subtract_squares(residuals, load(state, i, j, 4, LANES))
        for i in range(0, len(state), 4):
            store(out, i, j, muladd(load(state, i, j, 4, LANES), residuals, -0.0))


@inline
def _tiled_steps(
    stepper: FusedSteps, weights: Array, count: int, m: int, d: int, head: int
) -> None:
    """Take `count` fused descent steps on register tiles, updating the m × d `weights` in place.

    `head` is the padded number of basis samples, or 0 if no basis is used. With a basis, `weights`
    is the state in that basis. The sizes are arguments so that a caller can make them constants.
    """
    rows = len(stepper.inputs)
    # Restating the shapes lets the compiler treat the strides as constants too.
    weights, inputs = strided(as_matrix(weights, m, d)), strided(as_matrix(stepper.inputs, rows, d))
    products = strided(stepper.products)
    labels = as_matrix(stepper.labels, 1, rows)
    decay_factor = 1 - stepper.learning_rate * stepper.weight_decay
    for _ in range(count):
        _scale_basis_columns(products, weights, labels, head)
        j = head
        while j < rows:
            # At d = 8 the loop is unrolled, and tiles of width 12 would not fit in narrow
            # registers.
            width = 8 if NARROW and d == 8 and rows - j > 8 else tile_width(rows - j)
            if WIDE and width == 32:
                _project32(stepper, weights, labels, j=j, m=m, d=d)
            elif WIDE and width == 24:
                _project24(stepper, weights, labels, j=j, m=m, d=d)
            elif WIDE and width == 16:
                _project16(stepper, weights, labels, j=j, m=m, d=d)
            elif NARROW and width == 12:
                _project12(stepper, weights, labels, j=j, m=m, d=d)
            elif NARROW and width == 4:
                _project4(stepper, weights, labels, j=j, m=m, d=d)
            else:
                _project8(stepper, weights, labels, j=j, m=m, d=d)
            j += width
        tiled_matmul(
            weights, products, inputs, sizes=(m, d, stepper.n), alpha=1.0, beta=decay_factor
        )


def _square_steps(size: int) -> Callable[..., None]:
    """Return a compiled function that takes fused descent steps on size × size weights."""

    @helper
    def steps(stepper: FusedSteps, weights: Array, count: int) -> None:
        _tiled_steps(stepper, weights, count, m=size, d=size, head=0)

    return steps


# Constant sizes let the compiler unroll loops this short.
_steps4, _steps8 = _square_steps(4), _square_steps(8)


@helper
def _unfused_steps(stepper: FusedSteps, weights: Array, count: int) -> None:
    """Take `count` descent steps on `weights` in place, by whole matrix products.

    This serves centred sensing, and problems that are too large for register tiles.
    """
    products, residuals, has_covariance = (
        stepper.products,
        stepper.residuals,
        stepper.centred and stepper.covariance.size > 0,
    )
    for _ in range(count):
        matmul(products, weights, stepper.columns, alpha=1.0, beta=0.0)
        if has_covariance:
            matmul(stepper.transformed, weights, stepper.covariance, alpha=1.0, beta=0.0)
        trace = (
            inner(stepper.transformed if has_covariance else weights, weights)
            if stepper.centred
            else 0.0
        )
        for k in range(len(residuals)):
            residuals[k] = stepper.labels[k] + trace
        for i in range(len(products)):
            for k in range(len(residuals)):
                residuals[k] -= products[i, k] ** 2
        for i in range(len(products)):
            for k in range(len(residuals)):
                products[i, k] *= residuals[k]
        mean = total(residuals[: stepper.n]) / stepper.n if stepper.centred else 0.0
        shrink = stepper.weight_decay + (0.0 if has_covariance else mean)
        matmul(
            weights, products, stepper.inputs, alpha=1.0, beta=1 - stepper.learning_rate * shrink
        )
        if has_covariance:
            add(weights, -stepper.learning_rate * mean, stepper.transformed)
