"""The data as the stiff solver sees them, in whichever of two spaces is smaller.

The solver carries a dual vector u, tied to the student by `measure(A* − A) + offset = R·u`,
with G = spread(u).

- By sample: u holds the n residuals, measure is the operator's, and R = I.
- By entry: u holds the d(d+1)/2 entries of G in an orthonormal basis, measure reads entries
  in that basis, and R is the inverse of the data's Gram matrix there. A step's cost then no
  longer depends on n.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from qsweep._jit import linalg
from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._jit.compiler import helper
from qsweep._jit.linalg import matmul
from qsweep._util.array_types import Array
from qsweep.engines.objectives import compiled_operator as sensing
from qsweep.engines.objectives.gram_matrix import Gram
from qsweep.engines.objectives.objective import Objective
from qsweep.engines.state.compiled_task import CompiledTask
from qsweep.model.sensing import lower_triangle, unfold

# Nearer to d(d+1)/2 than this, the Gram matrix is ill-conditioned and the saving small.
BY_ENTRY_FROM = 1.15
# With fewer samples than this, setting up costs more than it saves.
BY_ENTRY_SAMPLES = 48
_ROOT2 = math.sqrt(2)


class DualSpace(NamedTuple):
    n: int
    d: int
    sensing: Any
    by_entry: bool
    least_loss: float  # E_n where u = 0
    metric: Array  # R, when by entry
    offset: Array
    # Scratch
    student: Array
    unit: Array  # a unit vector or, when by entry, R·u
    spread: Array
    pushed: Array


@functools.lru_cache(maxsize=2)
def _lengths(d: int) -> Array:
    """What turns a lower triangle into coordinates."""
    return np.where(np.equal(*lower_triangle(d)), 1.0, _ROOT2)


def _least_squares(objective: Objective, metric: Array, pull: Array) -> tuple[Array, float]:
    """The coordinates of the matrix that best explains the labels' noise, and E_n there.

    Refining them against the residuals lets that E_n fall to rounding, if they can be fitted.
    """
    sensing, noise, d = objective.sensing, objective.instance.noise, objective.instance.d
    best, lengths = np.zeros(len(pull)), _lengths(d)
    if not noise.any():
        return best, 0.0
    for _ in range(3):
        best += metric @ pull
        residuals = noise - sensing.measure(unfold(best / lengths))
        pull = sensing.adjoint(residuals)[lower_triangle(d)] * lengths
    return best, float(residuals @ residuals) / (2 * len(noise))


def _by_entry(objective: Objective, data: Gram) -> tuple[float, Array, Array] | None:
    """The least loss, the metric and the offset."""
    lengths, n = _lengths(objective.instance.d), objective.instance.n
    gram, size = data.matrix * lengths, len(lengths)
    gram *= lengths[:, None]
    norm = lapack.dlange("1", gram.T)
    root, failed = lapack.dpotrf(gram.T, overwrite_a=True)
    if failed or lapack.dpocon(root, norm)[0] < 1e-9:
        return None  # the data do not see every entry, as with Rademacher inputs
    upper = lapack.dpotri(root, overwrite_c=True)[0]
    metric, offset = allocate(metric=(padded(size), padded(size)), offset=(padded(size),)).values()
    upper.flat[:: size + 1] /= 2
    upper *= n
    np.add(upper, upper.T, out=metric[:size, :size])
    offset[:size], least = _least_squares(objective, metric[:size, :size], data.noise * lengths / n)
    np.fill_diagonal(metric[size:, size:], 1.0)
    return least, metric, offset


def choose(compiled: CompiledTask) -> DualSpace:
    p = compiled.shared.problem
    pays = p.n >= max(BY_ENTRY_FROM * p.d * (p.d + 1) / 2, BY_ENTRY_SAMPLES)
    data = compiled.gram if pays else None
    found = _by_entry(compiled.task.objective, data) if data else None
    least, metric, offset = found or (0.0, np.zeros((0, 0)), p.noise)
    square = p.teacher.shape
    scratch = allocate(student=square, unit=p.noise.shape, spread=square, pushed=square)
    return DualSpace(p.n, p.d, p.sensing, found is not None, least, metric, offset, **scratch)


@helper
def _add_entries(d: int, matrix: Array, out: Array) -> None:
    """out += the coordinates of the symmetric part of `matrix`."""
    at = 0
    for i in range(d):
        for j in range(i):
            out[at + j] += (matrix[i, j] + matrix[j, i]) * (1 / _ROOT2)
        out[at + i] += matrix[i, i]
        at += i + 1


@helper
def adopt(s: DualSpace, residuals: Array, neg_grad: Array, out: Array) -> None:
    """out ← the u of these residuals, whose G is `descent`."""
    if s.by_entry:
        for k in range(len(out)):
            out[k] = 0.0
        _add_entries(s.d, neg_grad, out)
    else:
        linalg.copy(out, residuals)


@helper
def violation(s: DualSpace, matrix: Array, dual: Array, weight: float, out: Array) -> None:
    """out ← measure(matrix) + offset − weight·R·dual."""
    linalg.copy(out, s.offset)
    if s.by_entry:
        _add_entries(s.d, matrix, out)
        linalg.add_product(out, -weight, s.metric, dual)
    else:
        sensing.measure(s.sensing, matrix, out)
        linalg.add(out, -weight, dual)


@helper
def spread(s: DualSpace, dual: Array, out: Array) -> None:
    """out ← the matrix G that `dual` stands for. Padding must be zero beforehand."""
    if not s.by_entry:
        sensing.adjoint(s.sensing, dual, out)
        return
    at = 0
    for i in range(s.d):
        for j in range(i):
            out[i, j] = out[j, i] = dual[at + j] * (1 / _ROOT2)
        out[i, i] = dual[at + i]
        at += i + 1


@helper
def train_loss(s: DualSpace, dual: Array) -> float:
    if not s.by_entry:
        return linalg.dot(dual, dual) / (2 * s.n)
    for k in range(len(dual)):
        s.unit[k] = 0.0
    linalg.add_product(s.unit, 0.5, s.metric, dual)
    return s.least_loss + linalg.dot(dual, s.unit)


@helper
def _couple_entries(d: int, metric: Array, m: Array, a: Array, out: Array) -> None:
    row = 0
    for i in range(d):
        for j in range(i + 1):
            outer = 1 / _ROOT2 if i == j else 1.0
            mi, mj, ai, aj = m[i], m[j], a[i], a[j]
            for k in range(i, d):
                start = k * (k + 1) // 2
                into, base = out[row, start:], metric[row, start:]
                c0, c1, c2, c3 = outer * mj[k], outer * ai[k], outer * mi[k], outer * aj[k]
                for q in range(k):
                    into[q] = base[q] + c0 * ai[q] + c1 * mj[q] + c2 * aj[q] + c3 * mi[q]
                into[k] = base[k] + _ROOT2 * (c0 * ai[k] + c2 * aj[k])
            for q in range(d * (d + 1) // 2, len(out)):
                out[row, q] = 0.0
            row += 1
    for k in range(row, len(out)):
        linalg.copy(out[k], metric[k])


@helper
def couple(s: DualSpace, weights: Array, resolvent: Array, out: Array) -> None:
    """The upper triangle of R + 2·measure(M·spread(·)·A), for M = `resolvent`."""
    if not s.by_entry and sensing.couple(s.sensing, weights, resolvent, out):
        return
    matmul(s.student, weights.T, weights, alpha=1.0, beta=0.0)
    if s.by_entry:
        _couple_entries(s.d, s.metric, m=resolvent, a=s.student, out=out)
        return
    for k in range(len(out)):
        s.unit[k] = 1.0
        linalg.copy(out[k], s.unit)
        sensing.adjoint(s.sensing, s.unit, s.spread)
        matmul(s.pushed, resolvent, s.spread, alpha=2.0, beta=0.0)
        matmul(s.spread, s.pushed, s.student, alpha=1.0, beta=0.0)
        sensing.measure(s.sensing, s.spread, out[k])
        s.unit[k] = 0.0
