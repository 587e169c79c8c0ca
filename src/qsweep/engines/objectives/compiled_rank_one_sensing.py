"""The compiled operator for `rank-one` and `centred` sensing.

The matrix of a sample with the input x is xxᵀ or, if it is centred, xxᵀ − Σ, where Σ is the inputs'
covariance. X is the n × d matrix of all the inputs.
"""

from typing import NamedTuple

import numpy as np

from qsweep._jit import linalg
from qsweep._jit.aligned_arrays import padded
from qsweep._jit.compiler import helper, inline
from qsweep._jit.linalg import matmul
from qsweep._jit.simd import LANES, as_matrix, load, muladd, row_sums, store, zeros
from qsweep._jit.workspace import Workspace
from qsweep._util.array_types import Array
from qsweep.engines.objectives.compiled_sensing_interface import CompiledBatch
from qsweep.model import population_losses
from qsweep.model.instance import Instance
from qsweep.model.sensing import HeldOut

# How many rows of an implicit step's system are formed at once, if the system is large. It is a
# heuristic: more rows make larger and faster matrix products, and need more scratch memory.
_STRIP = 128


@helper
def _quadratic_forms(columns: Array, matrix: Array, wide: Array, out: Array) -> None:
    """Add xᵀ·matrix·x to out[k], where x is column k of `columns`, for every k.

    `wide` is scratch space of the same shape as `columns`.
    """
    matmul(wide, matrix, columns, alpha=1.0, beta=0.0)
    row = as_matrix(out, 1, len(out))
    for k in range(0, len(out), 4):
        even, odd = load(row, 0, k, 1, 4), zeros(1, 4)
        for i in range(0, len(wide), 2):
            even = muladd(load(wide, i, k, 1, 4), load(columns, i, k, 1, 4), even)
            odd = muladd(load(wide, i + 1, k, 1, 4), load(columns, i + 1, k, 1, 4), odd)
        store(row, 0, k, muladd(even, 1.0, odd))


@helper
def _offset(operator: "CompiledRankOne", matrix: Array) -> float:
    """Return tr(Σ·matrix), which centring subtracts from each measurement. Σ is the covariance."""
    return (
        linalg.inner(operator.covariance, matrix)
        if operator.covariance.size
        else linalg.trace(matrix)
    )


@helper
def _centre(operator: "CompiledRankOne", weights: Array, resolvent: Array, out: Array) -> None:
    """Turn an implicit step's system `out` for the samples xxᵀ into that for the samples xxᵀ − Σ.

    Entry (k, l) of the upper triangle gains (2/n)(tr ΣRΣA − v_k − v_l). Here R is `resolvent`, A =
    WᵀW is the student, and v_k = xᵀRΣAx for the input x of sample k.
    """
    matmul(operator.student, weights.T, weights, alpha=1.0, beta=0.0)
    if operator.covariance.size:
        matmul(operator.margin, operator.covariance, operator.student, alpha=1.0, beta=0.0)
        linalg.copy(operator.student, operator.margin)
    matmul(operator.margin, resolvent, operator.student, alpha=2 / operator.n, beta=0.0)
    half = _offset(operator, operator.margin) / 2
    for k in range(len(operator.crossed)):
        operator.crossed[k] = -half
    _quadratic_forms(operator.columns, operator.margin, operator.wide, operator.crossed)
    for k in range(operator.n):
        for other in range(k, operator.n):
            out[k, other] -= operator.crossed[k] + operator.crossed[other]


@helper
def _held_out_loss(operator: "CompiledRankOne", difference: Array) -> float:
    """Return the held-out estimate of the population loss, for `difference` = teacher − student.

    The estimate is half the mean square of the samples' measurements of `difference`. This is the
    compiled form of `model.sensing.HeldOut.loss`.
    """
    values = operator.held_values
    if operator.moments.size:
        k, total = 0, 0.0
        for i in range(operator.d):
            for j in range(i + 1):
                values[k] = difference[i, j] + difference[j, i] if j < i else difference[i, i]
                k += 1
        for i in range(k):
            above = linalg.dot(operator.moments[i, :i], values[:i])
            total += values[i] * (2 * above + operator.moments[i, i] * values[i])
        return abs(total)
    values[:] = -_offset(operator, difference) if operator.centred else 0.0
    _quadratic_forms(operator.held_columns, difference, operator.held_wide, values)
    return linalg.dot(values[: operator.held_count], values[: operator.held_count]) / (
        2 * operator.held_count
    )


def _held_out_shapes(held_out: HeldOut | None, side: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the fields of `CompiledRankOne` that hold the held-out samples, by name.

    They hold the samples' second moments if those are known, and else the inputs themselves, padded
    to `side` features. The arrays that are not needed are empty.
    """
    empty = {"moments": (0, 0), "held_columns": (0, 0), "held_wide": (0, 0), "held_values": (0,)}
    if held_out is None:
        return empty
    if held_out.moments is not None:
        return empty | {"moments": held_out.moments.shape, "held_values": (len(held_out.moments),)}
    wide = (side, padded(len(held_out.operator.inputs)))
    return empty | {"held_columns": wide, "held_wide": wide, "held_values": wide[1:]}


class CompiledRankOne(NamedTuple):
    """The data and scratch space of `rank-one` or `centred` sensing, in the form that kernels take.

    The compiled methods are described in `compiled_sensing_interface`.
    """

    n: int
    d: int
    centred: bool
    loss_weights: tuple[float, ...]  # the population loss's coefficients: see `population_weights`
    covariance: Array  # Σ. Both it and its square root are empty if Σ = I
    root: Array
    inputs: Array  # X
    columns: Array  # Xᵀ
    curvature: Array  # the mean of 2y·xxᵀ over the samples, where y is the label
    # Held-out samples, on which the population loss is estimated if it has no closed form
    held_count: int  # their number, or 0
    moments: Array  # half the second moments of their matrices' entries, if d is small
    held_columns: Array  # otherwise, their inputs as columns
    # Scratch
    held_wide: Array  # a matrix times `held_columns`
    held_values: Array  # the held-out samples' measurements, or a packed matrix
    wide: Array  # a matrix times Xᵀ
    products: Array  # the activations WXᵀ
    strip: Array  # some rows of XAXᵀ
    crossed: Array  # a number for each sample
    student: Array  # A = WᵀW, or ΣA
    margin: Array  # a d × d matrix, such as the one that `is_sharpness_below` factors
    half: Array  # D·root, for the difference D of teacher and student
    whole: Array  # root·D·root
    pivots: Array  # the workspace of `linalg.factor`

    @classmethod
    def _build(cls, instance: Instance, width: int, workspace: Workspace) -> "CompiledRankOne":
        """Allocate an operator for samples like the instance's, and for `width` padded rows."""
        n, d, held_out = instance.n, instance.d, instance._held_out
        rows, side = padded(n), padded(d)
        covariance_shape = (0, 0) if instance._covariance is None else (side, side)
        arrays = workspace.allocate(
            **_held_out_shapes(held_out, side),
            **dict.fromkeys(["covariance", "root", "half", "whole"], covariance_shape),
            inputs=(rows, side),
            columns=(side, rows),
            curvature=(side, side),
            wide=(side, rows),
            products=(width, rows),
            strip=(4 if rows < linalg.LAPACK_SIZE else _STRIP, rows),
            crossed=(rows,),
            student=(side, side),
            margin=(side, side),
            pivots=(6, side),
        )
        centred = instance.operator.zero_mean
        weights = population_losses.population_weights(instance.distribution, d, centred)
        count = len(held_out.operator.inputs) if held_out else 0
        return cls(n=n, d=d, centred=centred, loss_weights=weights, held_count=count, **arrays)

    @classmethod
    def load(
        cls, instance: Instance, labels: Array, width: int, workspace: Workspace
    ) -> "CompiledRankOne":
        """Return the `workspace`'s operator, filled with an instance's samples and `labels`.

        `width` is the number of rows of the weights, with their padding.
        """
        self = workspace.keep(cls, lambda: cls._build(instance, width, workspace))
        n, d, held_out = self.n, self.d, instance._held_out
        if held_out and held_out.moments is not None:
            self.moments[:] = held_out.moments
        elif held_out:
            self.held_columns[:d, : self.held_count] = held_out.operator.inputs.T
        if instance._covariance is not None:
            self.covariance[:d, :d], self.root[:d, :d] = instance._covariance
        self.inputs[:n, :d] = instance.inputs
        self.columns[:] = self.inputs.T
        self.wide[:, :n] = self.columns[:, :n] * (2 / n * labels)
        np.matmul(self.wide, self.inputs, out=self.curvature)
        return self

    @helper
    def measure(self, matrix: Array, out: Array) -> None:
        _quadratic_forms(self.columns, matrix, self.wide, out)
        if self.centred:
            trace = _offset(self, matrix)
            for k in range(self.n):
                out[k] -= trace

    @helper
    def adjoint(self, values: Array, out: Array) -> None:
        wide, row = self.wide, as_matrix(values, 1, len(values))
        for i in range(0, len(wide), 4):
            for k in range(0, len(values), 4):
                part = load(self.columns, i, k, 4, 4)
                store(wide, i, k, muladd(part, load(row, 0, k, 1, 4), -0.0))
        matmul(out, wide, self.inputs, alpha=1 / self.n, beta=0.0)
        if self.centred:
            mean = linalg.total(values[: self.n]) / self.n
            if self.covariance.size:
                linalg.add(out, -mean, self.covariance)
            for i in range(0 if self.covariance.size else self.d):
                out[i, i] -= mean

    @inline
    def batch_neg_grad(self, batch: CompiledBatch, factor: Array, out: Array) -> None:
        products, offset, weight = batch.products, 0.0, 1 / batch.size
        if self.centred:
            if self.covariance.size:
                matmul(out, self.covariance, factor, alpha=1.0, beta=0.0)
            else:
                linalg.copy(out, factor)
            offset = linalg.inner(out, factor)
        matmul(products[:, : factor.shape[1]], batch.samples, factor, alpha=1.0, beta=0.0)
        labels = as_matrix(batch.labels, len(products), 1)
        shares = as_matrix(batch.shares, len(products), 1)
        for k in range(0, len(products), 4):
            squares = zeros(4, LANES)
            for j in range(0, products.shape[1], LANES):
                part = load(products, k, j, 4, LANES)
                squares = muladd(part, part, squares)
            target = muladd(load(labels, k, 0, 4, 1), weight, offset * weight)
            store(shares, k, 0, muladd(row_sums(squares), -weight, target))
        for k in range(0, len(products), 4):
            share = load(shares, k, 0, 4, 1)
            for j in range(0, products.shape[1], LANES):
                store(products, k, j, muladd(load(products, k, j, 4, LANES), share, -0.0))
        mean = linalg.total(batch.shares[: batch.size]) if self.centred else 0.0
        matmul(out, batch.samples.T, products[:, : factor.shape[1]], alpha=1.0, beta=-mean)

    @helper
    def population_loss(self, difference: Array) -> float:
        if self.held_count:
            return _held_out_loss(self, difference)
        overall, on_diagonal, on_trace = self.loss_weights
        if self.root.size:
            matmul(self.half, difference, self.root, alpha=1.0, beta=0.0)
            matmul(self.whole, self.root, self.half, alpha=1.0, beta=0.0)
            difference = self.whole
        trace = linalg.trace(difference)
        if on_diagonal == 1 and on_trace >= 0:
            return overall * (linalg.norm_squared(difference) + on_trace * trace**2)
        mean = trace / self.d if on_trace < 0 else 0.0  # as in `model.population_losses`
        diagonal = off_diagonal = 0.0
        for i in range(self.d):
            diagonal += (difference[i, i] - mean) ** 2
            for j in range(i):
                off_diagonal += difference[i, j] ** 2
        return overall * (2 * off_diagonal + on_diagonal * diagonal + max(on_trace, 0.0) * trace**2)

    @helper
    def form_implicit_system(self, weights: Array, resolvent: Array, out: Array) -> None:
        """Write an implicit step's n × n system into the upper triangle of `out`.

        The system is I + (2/n)(XRXᵀ)∘(XAXᵀ), where X holds the inputs, R is `resolvent`, A = WᵀW is
        the student, and ∘ multiplies entry by entry. Centred sensing adds the terms of `_centre`.
        """
        products, strip, wide = self.products, self.strip, self.wide
        matmul(products, weights, self.columns, alpha=1.0, beta=0.0)
        matmul(wide, resolvent, self.columns, alpha=2 / self.n, beta=0.0)
        for top in range(0, len(out), len(strip)):
            end = min(top + len(strip), len(out))
            matmul(out[top:end, top:], self.inputs[top:end], wide[:, top:], alpha=1.0, beta=0.0)
            left, right = products[:, top:end].T, products[:, top:]
            matmul(strip[: end - top, top:], left, right, alpha=1.0, beta=0.0)
            for i in range(top, end, 4):
                for k in range(i, len(out), 4):
                    gram = load(strip, i - top, k, 4, 4)
                    store(out, i, k, muladd(load(out, i, k, 4, 4), gram, -0.0))
        for i in range(len(out)):
            out[i, i] += 1.0
        if self.centred:
            _centre(self, weights, resolvent, out)

    @helper
    def is_sharpness_below(self, neg_grad: Array, limit: float) -> bool:
        """Return True if a cheap bound proves that the Hessian's top eigenvalue is below `limit`.

        That eigenvalue is at most the top eigenvalue of C − 3G, where G is `neg_grad` and C is the
        mean of 2y·xxᵀ over the samples. So the test is whether limit·I − C + 3G is positive
        definite. The bound does not hold for centred sensing, which always gets False.
        """
        if self.centred:
            return False
        linalg.shifted(self.margin, self.curvature, scale=-1.0, shift=limit)
        linalg.add(self.margin, 3.0, neg_grad)
        return linalg.factor(self.margin, self.pivots, True) == 0
