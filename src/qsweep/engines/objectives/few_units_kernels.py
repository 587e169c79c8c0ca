"""Compiled passes over the n × d inputs X that multiply them by a few rows V.

A pass has two halves, each of 2nd flops for each row. "Projecting" computes the activations VXᵀ.
"Gathering" sums the inputs, each times a coefficient, into a result that is shaped like V. Both
halves are bound by memory, so they are done together on one block of samples while it is in the
CPU's cache.

The inputs need no padded copy. If d is not a multiple of the SIMD vector's length, an input's last
vector overlaps the one before it. Samples are taken four at a time, and the last sample is
repeated, with a coefficient of zero, to fill the last four.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._jit.compiler import Kernel, helper, inline
from qsweep._jit.linalg import add_rows, inner, norm_squared, scaled_copy
from qsweep._jit.simd import (
    WIDE_BYTES,
    load,
    load_wide,
    muladd,
    numbers,
    prefetch,
    row_sums,
    store,
    subtract_squares,
    zeros,
)
from qsweep._util.array_types import Array

# About how many bytes of the inputs make one block. It is a heuristic: a block should stay in the
# fastest cache between the two halves of a pass.
_BLOCK_BYTES = 8192


class Pass(NamedTuple):
    """The arrays of a compiled pass over the inputs X, for a matrix V of m rows.

    The caller writes V into `given`, runs a kernel, and reads `result` or `activations`. Arrays
    with a column for each sample are padded with zeros.
    """

    block: int  # the number of samples in a block
    unit: float  # the scale by which the inputs have been divided
    centred: bool  # whether a sample's matrix is xxᵀ − I, and not xxᵀ
    inputs: Any  # X/unit, in float32 or float64
    given: Array  # V
    result: Array  # shaped like V
    activations: Array  # VXᵀ/unit
    shares: Array  # each sample's coefficient in each row of the result
    # V and the running sum for the result, in the inputs' precision. The columns that do not fill a
    # whole SIMD vector lie at the end of the last one, to match the overlapping load of an input.
    packed: Any
    total: Any

    @classmethod
    def build(cls, inputs: Any, unit: float, centred: bool, m: int) -> "Pass":
        """Allocate a pass for m rows, over `inputs` that have already been divided by `unit`."""
        (n, d), lanes = inputs.shape, WIDE_BYTES // inputs.itemsize
        rows, wide = (m, padded(d, lanes)), (m, padded(n))
        return cls(
            block=padded(_BLOCK_BYTES // inputs[0].nbytes + 1),
            unit=unit,
            centred=centred,
            inputs=inputs,
            **allocate(given=(m, d), result=(m, d), activations=wide, shares=wide),
            **allocate(inputs.dtype.type, packed=rows, total=rows),
        )


class Curvature(NamedTuple):
    """The arrays that define the Hessian of the training loss at some weights W, for kernels."""

    weights: Array
    activations: Array  # WXᵀ, for the inputs X
    slopes: Array  # one row: the derivative of each sample's loss ℓ in its prediction
    second_derivatives: Array  # one row: the second derivative of each sample's ℓ
    carried: Array  # one row: the residuals' quadratic term from the last finite move in `bend`
    size: Array  # one number: the scale of the Hessian's terms, by which `bend` divides its sums


@inline
def _lanes(work: Pass) -> int:
    """Return how many of the inputs' numbers fit in a SIMD vector, a compile-time constant."""
    return WIDE_BYTES // work.inputs.itemsize


@inline
def _four_samples(work: Pass, k: int, j: int) -> tuple[Any, Any, Any, Any]:
    """Load one SIMD vector, from feature j on, of each of the inputs of samples k to k + 3.

    A load that would run past the last feature starts earlier. The last sample stands in for any
    sample beyond it.
    """
    x, last, start = work.inputs, len(work.inputs) - 1, min(j, work.inputs.shape[1] - _lanes(work))
    return (
        load_wide(x, k, start, 1, 1),
        load_wide(x, min(k + 1, last), start, 1, 1),
        load_wide(x, min(k + 2, last), start, 1, 1),
        load_wide(x, min(k + 3, last), start, 1, 1),
    )


def _projection(rows: int) -> Callable[[Pass, int, int], None]:
    """Return a compiled function that finds the activations of `rows` rows on four samples."""

    @inline
    def project(work: Pass, i: int, k: int) -> None:
        """Store the activations of `rows` rows from row i on, for samples k to k + 3."""
        x0, x1, x2, x3 = _four_samples(work, k, 0)
        part = load_wide(work.packed, i, 0, rows, 1)
        a, b = muladd(part, x0, -0.0), muladd(part, x1, -0.0)
        c, d = muladd(part, x2, -0.0), muladd(part, x3, -0.0)
        for j in range(_lanes(work), work.packed.shape[1], _lanes(work)):
            x0, x1, x2, x3 = _four_samples(work, k, j)
            part = load_wide(work.packed, i, j, rows, 1)
            a, b = muladd(part, x0, a), muladd(part, x1, b)
            c, d = muladd(part, x2, c), muladd(part, x3, d)
        store(work.activations, i, k, row_sums(a))
        store(work.activations, i, k + 1, row_sums(b))
        store(work.activations, i, k + 2, row_sums(c))
        store(work.activations, i, k + 3, row_sums(d))

    return project


def _gathering(rows: int) -> Callable[[Pass, int, int], None]:
    """Return a compiled function that adds four weighted inputs to `rows` rows of the total."""

    @inline
    def gather(work: Pass, i: int, k: int) -> None:
        """Add samples k to k + 3, times their `shares`, to `rows` rows of `total` from row i on."""
        a, b = load(work.shares, i, k, rows, 1), load(work.shares, i, k + 1, rows, 1)
        c, d = load(work.shares, i, k + 2, rows, 1), load(work.shares, i, k + 3, rows, 1)
        # These samples are in the cache already, which leaves the memory free to fetch the next.
        ahead = (k + work.block) * work.inputs.shape[1]
        for j in range(0, work.total.shape[1], _lanes(work)):
            x0, x1, x2, x3 = _four_samples(work, k, j)
            prefetch(work.inputs, ahead + 4 * j, 4)
            part = muladd(b, x1, muladd(a, x0, load_wide(work.total, i, j, rows, 1)))
            store(work.total, i, j, muladd(d, x3, muladd(c, x2, part)))

    return gather


_project_one, _project_two = _projection(1), _projection(2)
_gather_one, _gather_two = _gathering(1), _gathering(2)


@helper
def _project(work: Pass, top: int, end: int) -> None:
    """Store the activations of all the given rows, for the samples from `top` up to `end`."""
    m = len(work.given)
    for k in range(top, end, 4):
        for i in range(0, m - 1, 2):
            _project_two(work, i, k)
        if m % 2:
            _project_one(work, m - 1, k)
    for k in range(end, (end + 3) // 4 * 4):
        for i in range(m):
            work.activations[i, k] = 0.0


@helper
def _gather(work: Pass, top: int, end: int) -> None:
    """Add the inputs of the samples from `top` up to `end`, times their `shares`, to `total`."""
    m = len(work.given)
    for k in range(top, end, 4):
        for i in range(0, m - 1, 2):
            _gather_two(work, i, k)
        if m % 2:
            _gather_one(work, m - 1, k)


@helper
def _begin(work: Pass) -> None:
    """Start a pass: copy the given rows into their packed layout, and set the total to zero."""
    (m, d), width = work.given.shape, work.packed.shape[1]
    whole = d // _lanes(work) * _lanes(work)
    for i in range(m):
        for j in range(whole):
            work.packed[i, j] = work.given[i, j]
        for j in range(whole, d):
            work.packed[i, j + width - d] = work.given[i, j]
        for j in range(width):
            work.total[i, j] = 0


@helper
def _finish(work: Pass, factor: float) -> None:
    """End a pass: unpack the total into `result`, multiplied by `factor`."""
    (m, d), width = work.given.shape, work.packed.shape[1]
    whole = d // _lanes(work) * _lanes(work)
    for i in range(m):
        for j in range(whole):
            work.result[i, j] = factor * work.total[i, j]
        for j in range(whole, d):
            work.result[i, j] = factor * work.total[i, j + width - d]


@Kernel
def activate(work: Pass) -> None:
    """Set `activations` to VXᵀ, for the given rows V and the pass's inputs X."""
    _begin(work)
    _project(work, 0, len(work.inputs))


@Kernel
def gather(work: Pass) -> None:
    """Set `result` to shares·X/n: each row is a weighted mean of the pass's n inputs."""
    _begin(work)
    _gather(work, 0, len(work.inputs))
    _finish(work, 1 / len(work.inputs))


class Steps(NamedTuple):
    """The labels and settings that the kernel `descend` needs for its steps on the square loss."""

    labels: Array  # one row
    decay: float  # the weight decay λ
    sphere: float  # the value at which ‖W‖² is held, or 0 if the weights are free
    in_pairs: bool  # whether the rows are held in pairs, which stand for complex hidden units


@helper
def _restore_pairs(rows: Array) -> None:
    """Project `rows`, in place, on those that `model.complex_field.paired` can give."""
    for i in range(0, len(rows), 2):
        for j in range(0, rows.shape[1], 2):
            real, imaginary = rows[i, j] + rows[i + 1, j + 1], rows[i, j + 1] - rows[i + 1, j]
            rows[i, j] = rows[i + 1, j + 1] = real / 2
            rows[i, j + 1], rows[i + 1, j] = imaginary / 2, -imaginary / 2


@Kernel
def descend(work: Pass, steps: Steps, rate: float, count: int) -> None:
    """Take `count` steps of gradient descent on the square loss, on the weights in `given`.

    Each step is W ← W + rate·W(G − λ), followed by rescaling if W is held on a sphere. G is the
    negative gradient of the training loss in A = WᵀW, and λ is the weight decay. Afterwards
    `activations` holds WXᵀ and `result` holds WG, both from before the last step.
    """
    n, m, labels = len(work.inputs), len(work.given), steps.labels
    for _ in range(count):
        _begin(work)
        offset, total = norm_squared(work.given) if work.centred else 0.0, zeros(1, 4)
        for top in range(0, n, work.block):
            end = min(top + work.block, n)
            _project(work, top, end)
            for k in range(top, end, 4):
                residuals = muladd(load(labels, 0, k, 1, 4), 1.0, offset)
                for i in range(m):
                    residuals = subtract_squares(residuals, load(work.activations, i, k, 1, 4))
                for i in range(m):
                    store(
                        work.shares,
                        i,
                        k,
                        muladd(load(work.activations, i, k, 1, 4), residuals, -0.0),
                    )
                total = muladd(residuals, 1.0, total)
            _gather(work, top, end)
        _finish(work, 1 / n)
        if work.centred:
            mean = (numbers(row_sums(total))[0] - offset * (labels.size - n)) / n
            add_rows(work.result, -mean, work.given)
        scaled_copy(work.given, 1 - rate * steps.decay, work.given)
        add_rows(work.given, rate, work.result)
        if steps.in_pairs:
            _restore_pairs(work.given)
        if steps.sphere:
            scaled_copy(work.given, math.sqrt(steps.sphere / norm_squared(work.given)), work.given)


@helper
def bend(work: Pass, curvature: Curvature, reach: float) -> None:
    """Set `result` to the product of the training loss's Hessian with the given rows V.

    The Hessian is the derivative of −WG in the weights W of `curvature`, where G is the negative
    gradient of the loss in A = WᵀW. It leaves out weight decay. V should have a norm near 1.

    If `reach` is not 0, which is for the square loss only, the result is a finite difference: the
    change of −WG from W to W + reach·V, divided by `reach`. The residuals at the new weights are
    then treated as unknowns of their own, as in `solvers.flow.rodas4`. Where they multiply W, they
    are exact. Where they multiply V, their term that is quadratic in the move is the one from the
    previous call, which is kept in `curvature.carried`.
    """
    n, m, inverse_size, step = (
        len(work.inputs),
        len(work.given),
        1 / curvature.size[0],
        reach * work.unit,
    )
    offset = inner(curvature.weights, work.given) / work.unit if work.centred else 0.0
    square = norm_squared(work.given) / work.unit**2 if work.centred else 0.0
    all_slopes = all_changes = zeros(1, 4)
    _begin(work)
    for top in range(0, n, work.block):
        end = min(top + work.block, n)
        _project(work, top, end)
        for k in range(top, end, 4):
            change, quadratic = muladd(zeros(1, 4), 0.0, -offset), muladd(zeros(1, 4), 0.0, -square)
            for i in range(m):
                at_weights, at_move = (
                    load(curvature.activations, i, k, 1, 4),
                    load(work.activations, i, k, 1, 4),
                )
                change, quadratic = (
                    muladd(at_weights, at_move, change),
                    muladd(at_move, at_move, quadratic),
                )
            second_derivatives, slopes = (
                load(curvature.second_derivatives, 0, k, 1, 4),
                load(curvature.slopes, 0, k, 1, 4),
            )
            change = muladd(muladd(second_derivatives, 2.0, -0.0), change, -0.0)
            if reach:
                quadratic = muladd(muladd(second_derivatives, step, -0.0), quadratic, -0.0)
                slopes = muladd(
                    change, step, muladd(load(curvature.carried, 0, k, 1, 4), 1.0, slopes)
                )
                change = muladd(quadratic, 1.0, change)
                store(curvature.carried, 0, k, muladd(quadratic, step, -0.0))
            all_slopes, all_changes = (
                muladd(slopes, 1.0, all_slopes),
                muladd(change, 1.0, all_changes),
            )
            slopes, change = muladd(slopes, inverse_size, -0.0), muladd(change, inverse_size, -0.0)
            for i in range(m):
                at_weights, at_move = (
                    load(curvature.activations, i, k, 1, 4),
                    load(work.activations, i, k, 1, 4),
                )
                store(work.shares, i, k, muladd(at_weights, change, muladd(at_move, slopes, -0.0)))
        _gather(work, top, end)
    _finish(work, work.unit**2 / (inverse_size * n))
    if work.centred:
        add_rows(work.result, -numbers(row_sums(all_slopes))[0] / n, work.given)
        add_rows(work.result, -work.unit * numbers(row_sums(all_changes))[0] / n, curvature.weights)


@Kernel
def respond(work: Pass, curvature: Curvature, finite: bool) -> None:
    """Set `result` to the change of the loss's gradient along the given rows, of any norm.

    This scales the rows to norm 1, calls `bend`, and scales the result back. If `finite`, the rows
    are a finite move of the weights. Otherwise they are a direction, and the result is their
    product with the Hessian.
    """
    size = math.sqrt(norm_squared(work.given)) + 1e-300
    scaled_copy(work.given, 1 / size, work.given)
    bend(work, curvature, size if finite else 0.0)
    scaled_copy(work.result, size, work.result)
