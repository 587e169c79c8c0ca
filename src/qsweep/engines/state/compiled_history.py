"""Compiled functions with which a kernel reads and fills a run's history (see `history`)."""

import math

import numpy as np

from qsweep._jit.compiler import helper, inline
from qsweep._jit.linalg import matmul
from qsweep._jit.simd import fortran
from qsweep._util.array_types import Array
from qsweep.engines.state.history import Curve, Observations

# Flags for LAPACK's dsyev: compute no eigenvectors, and read the lower triangle.
_VALUES_ONLY, _LOWER = ord("N"), ord("L")


@inline
def next_sample(curve: Curve) -> float:
    """Return the step at which the loss curve's next sample is due, or 4e18 if none is left."""
    k = curve.filled[0]
    return curve.steps[k] if 0 <= k < len(curve.steps) else 4e18


@inline
def due(observations: Observations) -> float:
    """Return the time at which the observables are next due to be recorded, or ∞ if never."""
    k = observations.filled[0]
    return observations.times[k] if 0 <= k < len(observations.times) else np.inf


@inline
def due_step(observations: Observations, rate: float) -> int:
    """Return the step nearest to the next observation's time, at the learning rate `rate`."""
    return int(min(due(observations) / rate + 0.5, 4e18))


@helper
def observe_at(observations: Observations, weights: Array) -> None:
    """Record the observables of the student with these `weights` in the next free row.

    The mean squared error and the overlap are always recorded. The student matrix, the weights and
    the eigenvalues are recorded if `observations` has rows for them.
    """
    k, teacher, student = observations.filled[0], observations.teacher, observations.square
    d = len(teacher)
    matmul(student, weights.T, weights, alpha=1.0, beta=0.0)
    error = inner = student_square = teacher_square = 0.0
    for i in range(d):
        for j in range(d):
            error += (student[i, j] - teacher[i, j]) ** 2
            inner += student[i, j] * teacher[i, j]
            student_square += student[i, j] ** 2
            teacher_square += teacher[i, j] ** 2
    norms = math.sqrt(student_square) * math.sqrt(teacher_square)
    observations.mse[k], observations.overlap[k] = error / d, inner / norms if norms else 0.0
    for i in range(d if len(observations.student) else 0):
        for j in range(d):
            observations.student[k, i, j] = student[i, j]
    for i in range(observations.weights.shape[1] if len(observations.weights) else 0):
        for j in range(d):
            observations.weights[k, i, j] = weights[i, j]
    if len(observations.eigenvalues):
        work = observations.work
        arguments = (_VALUES_ONLY, _LOWER, d, student, len(student), work, work[d:], 7 * d, 0)
        solved = student_square < np.inf and fortran("dsyev", arguments) == 0
        for i in range(d):
            observations.eigenvalues[k, i] = work[d - 1 - i] if solved else np.nan
    observations.filled[0] += 1
