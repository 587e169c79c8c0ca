"""The data as the stiff solver sees them, in whichever of two spaces is smaller.

The solver carries a dual vector u, tied to the student by `measure(A* − A) + offset = R·u`,
with G = spread(u).

- By sample: u holds the n residuals, measure(C) = (xᵀCx), and R = I.
- By entry: u holds the d(d+1)/2 entries of G in an orthonormal basis, measure reads entries
  in that basis, and R is the inverse of the data's Gram matrix there. A step's cost then no
  longer depends on n.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from qsweep.engines import linalg, monitor
from qsweep.engines.jit import helper
from qsweep.engines.linalg import matmul
from qsweep.engines.problem import Problem, Scratch, allocate, padded
from qsweep.machine import require_memory
from qsweep.model.losses import Array

# Nearer to d(d+1)/2 than this, the Gram matrix is ill-conditioned and the saving small.
BY_ENTRY_FROM = 1.15
# With fewer samples than this, setting up costs more than it saves.
BY_ENTRY_SAMPLES = 48
_ROOT2 = math.sqrt(2)


class Sensing(NamedTuple):
    by_entry: bool
    metric: Array  # R, when by entry
    offset: Array
    least_loss: float  # E_n where u = 0


def _by_entry(p: Problem) -> Sensing | None:
    require_memory(8 * 4 * (p.d * (p.d + 1) / 2) ** 2, "this run")
    rows, columns = np.tril_indices(p.d)
    size = len(rows)
    weights = np.where(rows == columns, 1.0, _ROOT2)
    gram, pull = np.zeros((size, size)), np.zeros(size)
    for start in range(0, p.n, 1024):
        inputs = p.inputs[start : start + 1024]
        features = inputs[:, rows] * inputs[:, columns] * weights
        gram += features.T @ features
        pull += p.noise[start : start + 1024] @ features
    norm = np.abs(gram).sum(axis=0).max()
    root, failed = lapack.dpotrf(gram.T, overwrite_a=True)
    if failed or lapack.dpocon(root, norm)[0] < 1e-9:
        return None  # the data do not see every entry, as with Rademacher inputs
    upper = lapack.dpotri(root, overwrite_c=True)[0]
    metric, offset = allocate((padded(size), padded(size)), (padded(size),))
    metric[:size, :size] = p.n * (upper + np.triu(upper, 1).T)
    offset[:size] = metric[:size, :size] @ pull / p.n
    np.fill_diagonal(metric[size:, size:], 1.0)
    unexplained = max(0.0, float(p.noise @ p.noise - pull @ offset[:size]))
    return Sensing(True, metric, offset, unexplained / (2 * p.n))


def choose_sensing(p: Problem) -> Sensing:
    pays = p.n >= max(BY_ENTRY_FROM * p.d * (p.d + 1) / 2, BY_ENTRY_SAMPLES)
    compressed = _by_entry(p) if pays else None
    return compressed or Sensing(False, np.zeros((0, 0)), p.noise, 0.0)


@helper
def add_entries(d: int, matrix: Array, out: Array) -> None:
    """out += the coordinates of the symmetric part of `matrix`."""
    at = 0
    for i in range(d):
        for j in range(i):
            out[at + j] += (matrix[i, j] + matrix[j, i]) / _ROOT2
        out[at + i] += matrix[i, i]
        at += i + 1


@helper
def violation(
    p: Problem, s: Sensing, matrix: Array, dual: Array, weight: float, w: Scratch, out: Array
) -> None:
    """out ← measure(matrix) + offset − weight·R·dual."""
    linalg.copy(out, s.offset)
    if s.by_entry:
        add_entries(p.d, matrix, out)
        for i in range(len(out)):
            out[i] -= weight * linalg.dot(s.metric[i], dual)
    else:
        monitor.quadratic_forms(p.columns, matrix, w.wide, out)
        linalg.add(out, -weight, dual)


@helper
def spread(p: Problem, s: Sensing, dual: Array, w: Scratch, out: Array) -> None:
    """out ← the matrix G that `dual` stands for. Padding must be zero beforehand."""
    if not s.by_entry:
        monitor.moment(p, dual, w.wide, out)
        return
    at = 0
    for i in range(p.d):
        for j in range(i):
            out[i, j] = out[j, i] = dual[at + j] / _ROOT2
        out[i, i] = dual[at + i]
        at += i + 1


@helper
def train_loss(p: Problem, s: Sensing, dual: Array) -> float:
    if not s.by_entry:
        return linalg.dot(dual, dual) / (2 * p.n)
    total = 0.0
    for i in range(len(dual)):
        total += dual[i] * linalg.dot(s.metric[i], dual)
    return s.least_loss + total / 2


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
def couple(
    p: Problem, s: Sensing, weights: Array, resolvent: Array, w: Scratch, spare: Array, out: Array
) -> None:
    """The upper triangle of R + 2·measure(M·spread(·)·A), for M = `resolvent`.

    By sample this is I + (2/n)(XMXᵀ)∘(XAXᵀ). `spare` has m rows and a strip of rows more.
    """
    if s.by_entry:
        matmul(w.squares[0], weights.T, weights, 1.0, 0.0)
        _couple_entries(p.d, s.metric, resolvent, w.squares[0], out)
        return
    products, strip = spare[: len(weights)], spare[len(weights) :]
    matmul(products, weights, p.columns, 1.0, 0.0)
    matmul(w.wide, resolvent, p.columns, 2 / p.n, 0.0)
    n = len(out)
    for top in range(0, n, len(strip)):
        end = min(top + len(strip), n)
        matmul(out[top:end, top:], p.inputs[top:end], w.wide[:, top:], 1.0, 0.0)
        matmul(strip[: end - top, top:], products[:, top:end].T, products[:, top:], 1.0, 0.0)
        for i in range(top, end):
            into, gram = out[i, top:], strip[i - top, top:]
            for k in range(len(into)):
                into[k] *= gram[k]
            out[i, i] += 1.0
