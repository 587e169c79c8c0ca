"""Whether a student is a global minimum of E_n + λ·tr A, at any width."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qsweep.engines import stopping
from qsweep.engines.objective import Point
from qsweep.engines.stability import top_eigenpair
from qsweep.engines.stopping import Limits
from qsweep.model.losses import Array

# How nearly an optimal student meets the conditions for a minimum, relative to the forces on it.
OPTIMAL_WITHIN = 1e-4
# Of features scaled to one size, a combination with less variance than this is rounding.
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


def _balance(limits: Limits, point: Point, force: float) -> _Balance:
    instance, device, student = point.objective.instance, point.objective.device, point.student
    pull = device.shift(device.copy(point.descent), -point.multiplier)
    if force and not instance._is_isotropic:
        forces = point.fit.slope * instance._spread + limits.weight_decay * np.eye(len(student))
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
    pull, gram = point.pull - held * weights, weights @ weights.T
    return _Balance(
        abs(float(np.vdot(pull @ pull.T, gram))) ** 0.5,
        float(np.linalg.norm(gram)),
        lambda: top_eigenpair(point.fit.pull, weights[:1].shape)[0] - held,
    )


def _is_stationary(limits: Limits, point: Point, empty: float) -> bool:
    """Whether G − λ ⪯ 0 and (G − λ)A = 0."""
    objective, force = point.objective, stopping.force(limits, point.fit.slope)
    thin = objective.few_units and point.has_weights and objective.instance._is_isotropic
    found = _thin_balance(point) if thin else _balance(limits, point, force)
    slack = OPTIMAL_WITHIN * force
    size = max(found.size, OPTIMAL_WITHIN * empty**0.5 / limits.units.sample)
    return bool(found.on_student <= slack * size < np.inf and found.top() <= slack)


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
    empty = objective.population_loss(objective.teacher) * limits.units.gain
    empty += float(noise @ noise) / (2 * len(noise))
    within = OPTIMAL_WITHIN if stopped and not (decay or noise.any()) else 1e-12
    fits = fit.misfit + decay * point.size <= within * empty
    if not (fits or _is_stationary(limits, point, empty)):
        return False
    return objective.is_above_tangent(point) or None
