"""The test of whether a student is a global minimum of the objective, among students of any width.

The objective is E_n + λ·tr A, with E_n the training loss, λ the weight decay and A the student. For
a convex loss, a positive semidefinite A is a global minimum exactly if (G − λI)A = 0 and
G − λI ⪯ 0, where G = −∂E_n/∂A. These are the Karush–Kuhn–Tucker (KKT) conditions.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qsweep._util.array_types import Array
from qsweep.devices.numpy_device import to_host
from qsweep.engines.objectives.objective import Point
from qsweep.engines.objectives.sharpness_and_rates import top_eigenpair
from qsweep.engines.objectives.whitening import has_faint_combination
from qsweep.engines.state import stopping
from qsweep.engines.state.stopping import Limits

# The tolerance on the optimality conditions, relative to the terms that cancel in G − λ. A
# heuristic, which must be looser than the tolerances at which the solvers stop.
OPTIMAL_WITHIN = 1e-4
# A fit counts as exact if its loss is below this fraction of the zero student's. Its gradient is
# then too small to set a scale for the conditions. A heuristic.
_EXACT_FIT = 1e-12
# With each input column scaled to the same size, optimality cannot be judged along a combination of
# columns whose variance is below this. A heuristic margin above rounding.
_MIN_VARIANCE = 1e-10


def _regularised_cholesky(matrix: Array) -> Array:
    """Return an invertible Cholesky factor L with LLᵀ ≈ `matrix`.

    The matrix may be singular and badly scaled, so it is scaled to a unit diagonal and slightly
    regularised first.
    """
    sizes = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1.0))
    balanced = matrix / np.outer(sizes, sizes) + _MIN_VARIANCE * np.eye(len(matrix))
    return sizes[:, None] * np.linalg.cholesky(balanced)


class _Conditions(NamedTuple):
    """The quantities in a student's optimality conditions, (G − λ)A = 0 and G − λ ⪯ 0.

    A is the student, G the negative gradient and λ the weight decay. For inputs that are not
    isotropic, the matrices are rescaled so that the gradient has one scale in all directions.
    """

    violation: float  # ‖(G − λ)A‖
    size: float  # ‖A‖
    top_eigenvalue: Callable[[], float]  # computes the largest eigenvalue of G − λ


def _dense_conditions(point: Point, force: float) -> _Conditions:
    """Return the quantities in the optimality conditions at `point`, from d × d matrices.

    `force` is the size of the terms that cancel in the gradient (see `stopping.force`). Unless the
    inputs are isotropic, each direction is rescaled by the size of those terms along it.
    """
    instance, device, student = point.objective.instance, point.objective.device, point.student
    neg_grad = device.shift(device.copy(point.neg_grad), -point.multiplier)
    if force and not instance._is_isotropic:
        decay = to_host(point.objective.constraint.decay * device.eye(len(student)))
        forces = point.fit.slope * instance._spread + decay
        factor = _regularised_cholesky(forces / force)
        inverse = np.linalg.inv(factor / factor.diagonal()[:, None]) / factor.diagonal()
        factor, inverse = device.put(factor), device.put(inverse)
        neg_grad, student = inverse @ neg_grad @ inverse.T, factor.T @ student @ factor
    return _Conditions(
        device.norm(neg_grad @ student),
        device.norm(student),
        lambda: float(device.xp.linalg.eigvalsh(neg_grad)[-1]),
    )


def _few_units_conditions(point: Point) -> _Conditions:
    """Return the quantities in the optimality conditions at `point`, forming no d × d matrix.

    This is for a student with few hidden units, on isotropic inputs.
    """
    weights, multiplier = point.weights, point.multiplier
    velocity, gram = point.neg_weight_grad - multiplier * weights, weights @ weights.T
    return _Conditions(
        abs(float(np.vdot(velocity @ velocity.T, gram))) ** 0.5,
        float(np.linalg.norm(gram)),
        lambda: top_eigenpair(point.fit.times_neg_grad, weights[:1].shape)[0] - float(multiplier),
    )


def _zero_student_loss(limits: Limits, point: Point) -> float:
    """Return an estimate of half the mean squared residual of the zero student."""
    objective = point.objective
    signal = objective.teacher_size * limits.units.gain
    return signal + objective.noise_size / (2 * objective.instance.n)


def _is_stationary(limits: Limits, point: Point, at_any_width: bool) -> bool:
    """Return whether the student A is a stationary point: (G − λ)A = 0, within the tolerance.

    G is the negative gradient and λ the weight decay. With `at_any_width`, also require G − λ ⪯ 0,
    which says that no further hidden unit could lower the objective.
    """
    objective, force = point.objective, stopping.force(limits, point.fit.slope)
    tolerance, few_units = OPTIMAL_WITHIN * force, objective.few_units and point.has_weights
    least_size = OPTIMAL_WITHIN * _zero_student_loss(limits, point) ** 0.5 / limits.units.sample

    def is_at_rest(conditions: _Conditions) -> bool:
        return conditions.violation <= tolerance * max(conditions.size, least_size) < np.inf

    # A sensing on the weights is spared the d × d matrices if the student plainly still moves.
    if few_units and objective.sensing.on_weights and not is_at_rest(_few_units_conditions(point)):
        return False
    is_thin = few_units and objective.instance._is_isotropic
    conditions = _few_units_conditions(point) if is_thin else _dense_conditions(point, force)
    return bool(
        is_at_rest(conditions) and (not at_any_width or conditions.top_eigenvalue() <= tolerance)
    )


def moves_along_faint_inputs(limits: Limits, point: Point) -> bool:
    """Return whether a seemingly stalled student has a gradient along inputs of tiny variance.

    The usual test for stalling misses such a gradient. This test rescales each direction by the
    inputs' variance along it.

    Args:
        limits: The run's limits, which hold its scales.
        point: The student that passed the test for stalling.
    """
    if point.objective.instance._is_isotropic or point.objective.has_kink:
        return False
    fits = point.fit.misfit + point.penalty <= _EXACT_FIT * _zero_student_loss(limits, point)
    return not (fits or _is_stationary(limits, point, at_any_width=False))


def is_optimal(limits: Limits, point: Point, stopped: bool) -> bool | None:
    """Return whether the student at `point` is a global minimum of the objective, at any width.

    A student is optimal if it meets the optimality conditions and the loss is convex. A perfect fit
    needs no test of its gradient, since nothing can do better. Nor does a close fit that the
    threshold stopped on its way to being perfect.

    Args:
        limits: The run's limits, which hold its scales.
        point: The final student.
        stopped: Whether the run ended by reaching the loss threshold.

    Returns:
        True or False, or None if the test cannot tell: where the loss has a kink or is not convex,
        the sensing has a link, or the inputs' columns are too nearly dependent.
    """
    objective, fit, xp = point.objective, point.fit, point.objective.device.xp
    if not math.isfinite(fit.train):
        return False
    if not point.has_weights:
        spectrum = xp.linalg.eigvalsh(point.student)
        if spectrum[0] < -OPTIMAL_WITHIN * spectrum[-1]:  # not positive semidefinite, so no WᵀW
            return False
    noise, decay = objective.instance.noise, limits.weight_decay
    fit_tolerance = OPTIMAL_WITHIN if stopped and not (decay or noise.any()) else _EXACT_FIT
    if not fit.misfit + point.penalty <= fit_tolerance * _zero_student_loss(limits, point):
        if not _is_stationary(limits, point, at_any_width=True):
            # At a kink of the loss, the gradient need not vanish at a minimum.
            return None if objective.has_kink else False
        if has_faint_combination(objective.instance, decay, _MIN_VARIANCE):
            return None
    return objective.is_above_tangent(point) or None
