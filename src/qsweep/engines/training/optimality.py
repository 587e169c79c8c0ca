"""Whether a student is a global minimum of E_n + λ·tr A, at any width."""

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

# How nearly an optimal student meets the conditions for a minimum, relative to the forces on it.
OPTIMAL_WITHIN = 1e-4
_EXACT = 1e-12  # a fit with this share of the loss of A = 0 leaves no force to compare with
# Of features scaled to one size, a combination with less variance than this cannot be judged.
_FAINTEST = 1e-10


def _factor(forces: Array) -> Array:
    """An invertible L with LLᵀ = `forces`, which may be singular and badly scaled."""
    sizes = np.sqrt(np.where(forces.diagonal() > 0, forces.diagonal(), 1.0))
    balanced = forces / np.outer(sizes, sizes) + _FAINTEST * np.eye(len(forces))
    return sizes[:, None] * np.linalg.cholesky(balanced)


class _Balance(NamedTuple):
    """Of G − λ, with each direction judged by the forces along it."""

    on_student: float  # ‖(G − λ)A‖
    size: float  # ‖A‖
    top: Callable[[], float]  # its largest eigenvalue


def _balance(point: Point, force: float) -> _Balance:
    instance, device, student = point.objective.instance, point.objective.device, point.student
    pull = device.shift(device.copy(point.neg_grad), -point.multiplier)
    if force and not instance._is_isotropic:
        decay = to_host(point.objective.constraint.decay * device.eye(len(student)))
        forces = point.fit.slope * instance._spread + decay
        factor = _factor(forces / force)
        inverse = np.linalg.inv(factor / factor.diagonal()[:, None]) / factor.diagonal()
        factor, inverse = device.put(factor), device.put(inverse)
        pull, student = inverse @ pull @ inverse.T, factor.T @ student @ factor
    return _Balance(
        device.norm(pull @ student),
        device.norm(student),
        lambda: float(device.xp.linalg.eigvalsh(pull)[-1]),
    )


def _thin_balance(point: Point) -> _Balance:
    """For isotropic inputs, from products with few rows."""
    weights, held = point.weights, point.multiplier
    pull, gram = point.neg_weight_grad - held * weights, weights @ weights.T
    return _Balance(
        abs(float(np.vdot(pull @ pull.T, gram))) ** 0.5,
        float(np.linalg.norm(gram)),
        lambda: top_eigenpair(point.fit.times_neg_grad, weights[:1].shape)[0] - float(held),
    )


def _empty_loss(limits: Limits, point: Point) -> float:
    """About half the mean squared residual of A = 0."""
    objective, noise = point.objective, point.objective.instance.noise
    signal = objective.population_loss(objective.teacher) * limits.units.gain
    return signal + float(noise @ noise) / (2 * len(noise))


def _is_stationary(limits: Limits, point: Point, at_any_width: bool) -> bool:
    """Whether (G − λ)A = 0 and, `at_any_width`, also G − λ ⪯ 0."""
    objective, force = point.objective, stopping.force(limits, point.fit.slope)
    thin = objective.few_units and point.has_weights and objective.instance._is_isotropic
    found = _thin_balance(point) if thin else _balance(point, force)
    slack = OPTIMAL_WITHIN * force
    size = max(found.size, OPTIMAL_WITHIN * _empty_loss(limits, point) ** 0.5 / limits.units.sample)
    balanced = found.on_student <= slack * size < np.inf
    return bool(balanced and (not at_any_width or found.top() <= slack))


def moves_along_faint_inputs(limits: Limits, point: Point) -> bool:
    """Whether a student that seems to be at rest is still pulled along inputs of tiny variance.

    Args:
        limits: The run's scales.
        point: Where it seems to be at rest.
    """
    if point.objective.instance._is_isotropic or point.objective.has_kink:
        return False
    fits = point.fit.misfit + point.penalty <= _EXACT * _empty_loss(limits, point)
    return not (fits or _is_stationary(limits, point, at_any_width=False))


def is_optimal(limits: Limits, point: Point, stopped: bool) -> bool | None:
    """A stationary point is optimal if the loss is convex. If that is in doubt, None.

    At a perfect fit no force is left to compare with, but nothing can do better. The same goes
    for a close fit that was `stopped` at the threshold on its way there.
    """
    objective, fit, xp = point.objective, point.fit, point.objective.device.xp
    if not np.isfinite(fit.train):
        return False
    if not point.has_weights:
        spectrum = xp.linalg.eigvalsh(point.student)
        if spectrum[0] < -OPTIMAL_WITHIN * spectrum[-1]:  # no network computes it
            return False
    noise, decay = objective.instance.noise, limits.weight_decay
    within = OPTIMAL_WITHIN if stopped and not (decay or noise.any()) else _EXACT
    if not fit.misfit + point.penalty <= within * _empty_loss(limits, point):
        if not _is_stationary(limits, point, at_any_width=True):
            return None if objective.has_kink else False  # at a kink, a minimum has a gradient
        if has_faint_combination(objective.instance, decay, _FAINTEST):
            return None
    return objective.is_above_tangent(point) or None
