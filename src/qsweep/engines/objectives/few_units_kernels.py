"""Passes over the inputs for a few rows V, at 2nd flops for each row and product.

Such products are bound by memory. So both, XVᵀ and the gathering of its multiples, are taken on
one block of samples while it is in the cache. The inputs are read where they lie: a row's last
vector overlaps the one before it, and the last samples of a block stand in for any that it lacks.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._jit.compiler import Kernel, helper, inline
from qsweep._jit.linalg import add_rows, inner, norm_squared, put_rows
from qsweep._jit.simd import (
    WIDE_BYTES,
    load,
    load_wide,
    muladd,
    numbers,
    row_sums,
    store,
    subtract_squares,
    zeros,
)
from qsweep._util.array_types import Array

_BLOCK_BYTES = 8192


class Pass(NamedTuple):
    """For m rows. Arrays over the samples are padded with zeros."""

    block: int  # samples
    unit: float  # of the inputs
    centred: bool
    inputs: Any  # X/unit, in either precision
    given: Array  # V
    result: Array  # shaped like V
    activations: Array  # VXᵀ/unit
    shares: Array  # each sample's weight in each row of the result
    packed: Any  # V and the result in the inputs' precision, with their last vectors apart
    total: Any

    @classmethod
    def build(cls, inputs: Any, unit: float, centred: bool, m: int) -> "Pass":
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
    """The Hessian of a mean loss, at some weights W."""

    weights: Array
    activations: Array  # WXᵀ
    slopes: Array  # one row: ∂ℓ/∂prediction for each sample
    second_derivatives: Array  # and its derivative
    carried: Array  # a row for `bend`
    size: Array  # one number: about the largest of the terms that these give


@inline
def _lanes(p: Pass) -> int:
    """A constant to the compiler."""
    return WIDE_BYTES // p.inputs.itemsize


@inline
def _four_samples(p: Pass, k: int, j: int) -> tuple[Any, Any, Any, Any]:
    x, last, at = p.inputs, len(p.inputs) - 1, min(j, p.inputs.shape[1] - _lanes(p))
    return (
        load_wide(x, k, at, 1, 1),
        load_wide(x, min(k + 1, last), at, 1, 1),
        load_wide(x, min(k + 2, last), at, 1, 1),
        load_wide(x, min(k + 3, last), at, 1, 1),
    )


def _projection(rows: int) -> Callable[[Pass, int, int], None]:
    @inline
    def project(p: Pass, i: int, k: int) -> None:
        """The activations of `rows` rows from i on, for four samples from k on."""
        x0, x1, x2, x3 = _four_samples(p, k, 0)
        part = load_wide(p.packed, i, 0, rows, 1)
        a, b = muladd(part, x0, -0.0), muladd(part, x1, -0.0)
        c, d = muladd(part, x2, -0.0), muladd(part, x3, -0.0)
        for j in range(_lanes(p), p.packed.shape[1], _lanes(p)):
            x0, x1, x2, x3 = _four_samples(p, k, j)
            part = load_wide(p.packed, i, j, rows, 1)
            a, b = muladd(part, x0, a), muladd(part, x1, b)
            c, d = muladd(part, x2, c), muladd(part, x3, d)
        store(p.activations, i, k, row_sums(a))
        store(p.activations, i, k + 1, row_sums(b))
        store(p.activations, i, k + 2, row_sums(c))
        store(p.activations, i, k + 3, row_sums(d))

    return project


def _gathering(rows: int) -> Callable[[Pass, int, int], None]:
    @inline
    def gather(p: Pass, i: int, k: int) -> None:
        """Add the shares of four samples from k on, to `rows` rows of the total from i on."""
        a, b = load(p.shares, i, k, rows, 1), load(p.shares, i, k + 1, rows, 1)
        c, d = load(p.shares, i, k + 2, rows, 1), load(p.shares, i, k + 3, rows, 1)
        for j in range(0, p.total.shape[1], _lanes(p)):
            x0, x1, x2, x3 = _four_samples(p, k, j)
            part = muladd(b, x1, muladd(a, x0, load_wide(p.total, i, j, rows, 1)))
            store(p.total, i, j, muladd(d, x3, muladd(c, x2, part)))

    return gather


_project_one, _project_two = _projection(1), _projection(2)
_gather_one, _gather_two = _gathering(1), _gathering(2)


@helper
def _project(p: Pass, top: int, end: int) -> None:
    m = len(p.given)
    for k in range(top, end, 4):
        for i in range(0, m - 1, 2):
            _project_two(p, i, k)
        if m % 2:
            _project_one(p, m - 1, k)
    for k in range(end, (end + 3) // 4 * 4):
        for i in range(m):
            p.activations[i, k] = 0.0


@helper
def _gather(p: Pass, top: int, end: int) -> None:
    m = len(p.given)
    for k in range(top, end, 4):
        for i in range(0, m - 1, 2):
            _gather_two(p, i, k)
        if m % 2:
            _gather_one(p, m - 1, k)


@helper
def _begin(p: Pass) -> None:
    (m, d), width = p.given.shape, p.packed.shape[1]
    whole = d // _lanes(p) * _lanes(p)
    for i in range(m):
        for j in range(whole):
            p.packed[i, j] = p.given[i, j]
        for j in range(whole, d):
            p.packed[i, j + width - d] = p.given[i, j]
        for j in range(width):
            p.total[i, j] = 0


@helper
def _finish(p: Pass, factor: float) -> None:
    (m, d), width = p.given.shape, p.packed.shape[1]
    whole = d // _lanes(p) * _lanes(p)
    for i in range(m):
        for j in range(whole):
            p.result[i, j] = factor * p.total[i, j]
        for j in range(whole, d):
            p.result[i, j] = factor * p.total[i, j + width - d]


@Kernel
def activate(p: Pass) -> None:
    _begin(p)
    _project(p, 0, len(p.inputs))


@Kernel
def gather(p: Pass) -> None:
    """result ← shares·X/n."""
    _begin(p)
    _gather(p, 0, len(p.inputs))
    _finish(p, 1 / len(p.inputs))


class Steps(NamedTuple):
    """Of descent under the square loss."""

    labels: Array  # one row
    decay: float
    sphere: float  # ‖W‖², if it is held; else 0


@Kernel
def descend(p: Pass, steps: Steps, rate: float, count: int) -> None:
    """Move the given weights. The activations and the result, WG, are those of the last step."""
    n, m, labels = len(p.inputs), len(p.given), steps.labels
    for _ in range(count):
        _begin(p)
        offset, total = norm_squared(p.given) if p.centred else 0.0, zeros(1, 4)
        for top in range(0, n, p.block):
            end = min(top + p.block, n)
            _project(p, top, end)
            for k in range(top, end, 4):
                residuals = muladd(load(labels, 0, k, 1, 4), 1.0, offset)
                for i in range(m):
                    residuals = subtract_squares(residuals, load(p.activations, i, k, 1, 4))
                for i in range(m):
                    store(p.shares, i, k, muladd(load(p.activations, i, k, 1, 4), residuals, -0.0))
                total = muladd(residuals, 1.0, total)
            _gather(p, top, end)
        _finish(p, 1 / n)
        if p.centred:
            mean = (numbers(row_sums(total))[0] - offset * (labels.size - n)) / n
            add_rows(p.result, -mean, p.given)
        put_rows(p.given, 1 - rate * steps.decay, p.given)
        add_rows(p.given, rate, p.result)
        if steps.sphere:
            put_rows(p.given, math.sqrt(steps.sphere / norm_squared(p.given)), p.given)


@helper
def bend(p: Pass, c: Curvature, reach: float) -> None:
    """result ← the Hessian's product with the given rows V, which should have a size near 1.

    With a `reach`, it is the square loss's change of −WG at W + reach·V, over that reach. The
    residuals there are unknowns of their own, as in `rosenbrock`. They follow their tangents, plus
    the `carried` bend of the call before. The rest of their bend pulls on W alone.
    """
    n, m, shrink, step = len(p.inputs), len(p.given), 1 / c.size[0], reach * p.unit
    offset = inner(c.weights, p.given) / p.unit if p.centred else 0.0
    square = norm_squared(p.given) / p.unit**2 if p.centred else 0.0
    all_slopes = all_changes = zeros(1, 4)
    _begin(p)
    for top in range(0, n, p.block):
        end = min(top + p.block, n)
        _project(p, top, end)
        for k in range(top, end, 4):
            change, bent = muladd(zeros(1, 4), 0.0, -offset), muladd(zeros(1, 4), 0.0, -square)
            for i in range(m):
                own, moved = load(c.activations, i, k, 1, 4), load(p.activations, i, k, 1, 4)
                change, bent = muladd(own, moved, change), muladd(moved, moved, bent)
            second_derivatives, slopes = (
                load(c.second_derivatives, 0, k, 1, 4),
                load(c.slopes, 0, k, 1, 4),
            )
            change = muladd(muladd(second_derivatives, 2.0, -0.0), change, -0.0)
            if reach:
                bent = muladd(muladd(second_derivatives, step, -0.0), bent, -0.0)
                slopes = muladd(change, step, muladd(load(c.carried, 0, k, 1, 4), 1.0, slopes))
                change = muladd(bent, 1.0, change)
                store(c.carried, 0, k, muladd(bent, step, -0.0))
            all_slopes, all_changes = (
                muladd(slopes, 1.0, all_slopes),
                muladd(change, 1.0, all_changes),
            )
            slopes, change = muladd(slopes, shrink, -0.0), muladd(change, shrink, -0.0)
            for i in range(m):
                own, moved = load(c.activations, i, k, 1, 4), load(p.activations, i, k, 1, 4)
                store(p.shares, i, k, muladd(own, change, muladd(moved, slopes, -0.0)))
        _gather(p, top, end)
    _finish(p, p.unit**2 / (shrink * n))
    if p.centred:
        add_rows(p.result, -numbers(row_sums(all_slopes))[0] / n, p.given)
        add_rows(p.result, -p.unit * numbers(row_sums(all_changes))[0] / n, c.weights)


@Kernel
def respond(p: Pass, c: Curvature, finite: bool) -> None:
    """`bend`, for given rows of any size: as a `finite` move, or else as a direction."""
    size = math.sqrt(norm_squared(p.given)) + 1e-300
    put_rows(p.given, 1 / size, p.given)
    bend(p, c, size if finite else 0.0)
    put_rows(p.result, size, p.result)
