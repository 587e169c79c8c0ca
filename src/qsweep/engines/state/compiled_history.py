"""Filling a run's history from inside a kernel."""

import math

import numpy as np

from qsweep._jit.compiler import helper, inline
from qsweep._jit.linalg import matmul
from qsweep._jit.simd import fortran
from qsweep._util.array_types import Array
from qsweep.engines.state.history import Curve, Observations

_VALUES_ONLY, _LOWER = ord("N"), ord("L")


@inline
def next_sample(curve: Curve) -> float:
    """The step at which the next sample is due."""
    k = curve.filled[0]
    return curve.steps[k] if 0 <= k < len(curve.steps) else 4e18


@inline
def due(taken: Observations) -> float:
    """The time of the next observation; ∞ once no row is left."""
    k = taken.filled[0]
    return taken.times[k] if 0 <= k < len(taken.times) else np.inf


@inline
def due_step(taken: Observations, rate: float) -> int:
    """The step that is nearest to the next observation's time."""
    return int(min(due(taken) / rate + 0.5, 4e18))


@helper
def observe_at(taken: Observations, weights: Array) -> None:
    """Take the observation that is due."""
    k, teacher, student = taken.filled[0], taken.teacher, taken.square
    d = len(teacher)
    matmul(student, weights.T, weights, alpha=1.0, beta=0.0)
    apart = along = size = target = 0.0
    for i in range(d):
        for j in range(d):
            apart += (student[i, j] - teacher[i, j]) ** 2
            along += student[i, j] * teacher[i, j]
            size += student[i, j] ** 2
            target += teacher[i, j] ** 2
    sizes = math.sqrt(size) * math.sqrt(target)
    taken.mse[k], taken.overlap[k] = apart / d, along / sizes if sizes else 0.0
    for i in range(d if len(taken.student) else 0):
        for j in range(d):
            taken.student[k, i, j] = student[i, j]
    for i in range(taken.weights.shape[1] if len(taken.weights) else 0):
        for j in range(d):
            taken.weights[k, i, j] = weights[i, j]
    if len(taken.eigenvalues):
        work = taken.work
        problem = (_VALUES_ONLY, _LOWER, d, student, len(student), work, work[d:], 7 * d, 0)
        sound = size < np.inf and fortran("dsyev", problem) == 0
        for i in range(d):
            taken.eigenvalues[k, i] = work[d - 1 - i] if sound else np.nan
    taken.filled[0] += 1
