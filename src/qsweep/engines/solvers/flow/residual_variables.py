"""The dual vector u, in which the compiled RODAS4 integrator carries the residuals.

The integrator treats u as an unknown beside the weights. u determines the negative gradient
G = −∂E_n/∂A of the training loss E_n, and a constraint ties u to the student A and teacher A*:

    G = spread(u),        measure(A* − A) + offset = R·u.

Each step solves a linear system of the size of u, so u takes the smaller of two forms:

- By sample: u holds the n residuals. `measure` and `spread` are the sensing operator and its
  adjoint, `offset` is the label noise, and the metric R is the identity.
- By entry: u holds the d(d+1)/2 coordinates of G in an orthonormal basis of symmetric matrices.
  `measure` gives a matrix's coordinates, `offset` is the least-squares fit to the label noise, and
  R is the inverse of the samples' mean Gram matrix in that basis. A step's cost then does not
  depend on n.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from qsweep._jit import linalg
from qsweep._jit.aligned_arrays import padded
from qsweep._jit.compiler import helper
from qsweep._jit.linalg import matmul
from qsweep._jit.workspace import Workspace
from qsweep._util.array_types import Array
from qsweep.engines.flop_counts import BY_ENTRY_FROM
from qsweep.engines.objectives import compiled_sensing_interface as sensing
from qsweep.engines.objectives.gram_matrix import Gram
from qsweep.engines.objectives.objective import Objective
from qsweep.engines.state.kernel_arguments import CompiledTask
from qsweep.engines.state.kernel_data_and_losses import Problem
from qsweep.model.sensing import lower_triangle, unfold

# The form by entry also needs this many samples, or setting it up costs more than it saves. The
# value is a heuristic.
BY_ENTRY_SAMPLES = 48
_ROOT2 = math.sqrt(2)


class DualSpace(NamedTuple):
    """The data that define the dual vector u, which holds either residuals or gradient entries.

    If `by_entry`, u holds the coordinates of the negative gradient G. Otherwise u holds the n
    residuals. The module's docstring gives the constraint that ties u to the student.
    """

    n: int
    d: int
    sensing: Any  # the compiled sensing operator
    by_entry: bool
    least_loss: float  # the training loss where u = 0, which each run assigns to its `Reference`
    metric: Array  # the matrix R if `by_entry`, and otherwise empty
    offset: Array  # the constraint's constant term, which comes from the label noise
    # Scratch
    student: Array
    unit: Array  # R·u/2, if `by_entry`


@functools.lru_cache(maxsize=2)
def _coordinate_scales(d: int) -> Array:
    """Return the factors that turn a symmetric matrix's lower triangle into coordinates.

    The factors are 1 on the diagonal and √2 off it, which makes the basis orthonormal.
    """
    return np.where(np.equal(*lower_triangle(d)), 1.0, _ROOT2)


def _least_squares(objective: Objective, metric: Array, neg_grad: Array) -> tuple[Array, float]:
    """Fit a symmetric matrix to the label noise. Return its coordinates and its training loss.

    `metric` is the inverse of the samples' mean Gram matrix, and `neg_grad` holds the coordinates
    of the negative gradient at the teacher. Iterative refinement lets the loss fall to rounding
    level if the noise can be fitted exactly.
    """
    sensing, noise, d = objective.sensing, objective.instance.noise, objective.instance.d
    best, scales = np.zeros(len(neg_grad)), _coordinate_scales(d)
    if not noise.any():
        return best, 0.0
    for _ in range(3):
        best += metric @ neg_grad
        residuals = noise - sensing.measure(unfold(best / scales))
        neg_grad = sensing.adjoint(residuals)[lower_triangle(d)] * scales
    return best, float(residuals @ residuals) / (2 * len(noise))


def _space(problem: Problem, by_entry: bool, workspace: Workspace) -> DualSpace:
    """Return the `workspace`'s dual space of one form. Its metric and offset by entry are zero."""

    def build() -> DualSpace:
        size = padded(problem.d * (problem.d + 1) // 2) * by_entry
        arrays = workspace.allocate(
            metric=(size, size),
            offset=(size,),
            student=problem.teacher.shape,
            unit=problem.noise.shape,
        )
        if not by_entry:
            arrays["offset"] = problem.noise
        return DualSpace(problem.n, problem.d, problem.sensing, by_entry, math.nan, **arrays)

    return workspace.keep((DualSpace, by_entry), build)


def _entry_form(compiled: CompiledTask, data: Gram) -> tuple[DualSpace, float] | None:
    """Return the task's dual space by entry, and the training loss where the dual vector is 0.

    `data` is the samples' Gram matrix, which is inverted to give the metric R. Return None if it is
    singular or nearly so.
    """
    task, problem = compiled.task, compiled.problem
    scales, n = _coordinate_scales(problem.d), problem.n
    gram, size = data.matrix * scales, len(scales)
    gram *= scales[:, None]
    norm = lapack.dlange("1", gram.T)
    root, failed = lapack.dpotrf(gram.T, overwrite_a=True)
    if failed or lapack.dpocon(root, norm)[0] < 1e-9:
        return None  # the data do not determine every entry of A, as with Rademacher inputs
    upper = lapack.dpotri(root, overwrite_c=True)[0]
    space = _space(problem, True, task.workspace)
    upper.flat[:: size + 1] /= 2
    upper *= n
    metric = np.add(upper, upper.T, out=space.metric[:size, :size])
    space.offset[:size], least_loss = _least_squares(
        task.objective, metric, data.noise * scales / n
    )
    np.fill_diagonal(space.metric[size:, size:], 1.0)
    return space, least_loss


def choose(compiled: CompiledTask) -> tuple[DualSpace, float]:
    """Return the task's dual space, and the training loss where the dual vector is 0.

    The space is by entry if there are enough samples, and else by sample.
    """
    problem = compiled.problem
    enough_samples = problem.n >= max(
        BY_ENTRY_FROM * problem.d * (problem.d + 1) / 2, BY_ENTRY_SAMPLES
    )
    data = compiled.gram if enough_samples else None
    entry_form = _entry_form(compiled, data) if data else None
    return entry_form or (_space(problem, False, compiled.task.workspace), 0.0)


@helper
def _add_entries(d: int, matrix: Array, out: Array) -> None:
    """Add to `out` the d(d+1)/2 orthonormal coordinates of the symmetric part of `matrix`."""
    at = 0
    for i in range(d):
        for j in range(i):
            out[at + j] += (matrix[i, j] + matrix[j, i]) * (1 / _ROOT2)
        out[at + i] += matrix[i, i]
        at += i + 1


@helper
def from_residuals(space: DualSpace, residuals: Array, neg_grad: Array, out: Array) -> None:
    """Set `out` to the dual vector of a point with these residuals and this negative gradient."""
    if space.by_entry:
        for k in range(len(out)):
            out[k] = 0.0
        _add_entries(space.d, neg_grad, out)
    else:
        linalg.copy(out, residuals)


@helper
def constraint_residual(
    space: DualSpace, matrix: Array, dual: Array, weight: float, out: Array
) -> None:
    """Set `out` to the residual of the constraint that ties the dual vector to the student.

    That is measure(matrix) + offset − weight·R·dual, where R is the space's metric. With the
    teacher minus the student as `matrix`, and a `weight` of 1, it is zero if the two are
    consistent.
    """
    linalg.copy(out, space.offset)
    if space.by_entry:
        _add_entries(space.d, matrix, out)
        linalg.add_product(out, -weight, space.metric, dual)
    else:
        sensing.measure(space.sensing, matrix, out)
        linalg.add(out, -weight, dual)


@helper
def spread(space: DualSpace, dual: Array, out: Array) -> None:
    """Set `out` to the negative gradient G, a d × d matrix, that the vector `dual` represents.

    The padding of `out` must be zero beforehand.
    """
    if not space.by_entry:
        sensing.adjoint(space.sensing, dual, out)
        return
    at = 0
    for i in range(space.d):
        for j in range(i):
            out[i, j] = out[j, i] = dual[at + j] * (1 / _ROOT2)
        out[i, i] = dual[at + i]
        at += i + 1


@helper
def train_loss(space: DualSpace, dual: Array) -> float:
    """Return the training loss at the point that the dual vector `dual` represents."""
    if not space.by_entry:
        return linalg.dot(dual, dual) / (2 * space.n)
    for k in range(len(dual)):
        space.unit[k] = 0.0
    linalg.add_product(space.unit, 0.5, space.metric, dual)
    return space.least_loss + linalg.dot(dual, space.unit)


@helper
def _couple_entries(d: int, metric: Array, resolvent: Array, student: Array, out: Array) -> None:
    """Set the upper triangle of `out` to an implicit step's matrix, for a dual vector by entry.

    That is `metric` plus the matrix of the map X ↦ MXA + AXM on symmetric d × d matrices, in
    orthonormal coordinates. M is the `resolvent`, and A is the `student`.
    """
    row = 0
    for i in range(d):
        for j in range(i + 1):
            outer = 1 / _ROOT2 if i == j else 1.0
            mi, mj, ai, aj = resolvent[i], resolvent[j], student[i], student[j]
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
def form_implicit_system(space: DualSpace, weights: Array, resolvent: Array, out: Array) -> None:
    """Set the upper triangle of `out` to the matrix of an implicit step's reduced linear system.

    This is the system for the dual vector u that is left when the weights W are eliminated. Its
    matrix maps u to R·u + 2·measure(M·spread(u)·A), where R is the space's metric, M is the
    `resolvent`, and A = WᵀW.
    """
    if not space.by_entry:
        sensing.form_implicit_system(space.sensing, weights, resolvent, out)
        return
    matmul(space.student, weights.T, weights, alpha=1.0, beta=0.0)
    _couple_entries(space.d, space.metric, resolvent=resolvent, student=space.student, out=out)
