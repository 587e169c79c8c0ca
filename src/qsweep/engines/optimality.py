"""Whether a student is a global minimum of E_n + λ·tr A, at any width."""

import numpy as np

from qsweep.engines import stopping
from qsweep.engines.objective import Point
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


def _is_stationary(limits: Limits, point: Point, empty: float) -> bool:
    """Whether G − λ ⪯ 0 and (G − λ)A = 0. Each direction is judged by the forces along it."""
    instance, device = point.objective.instance, point.objective.device
    if not device.xp.isfinite(point.descent).all():
        return False
    slope, student, decay = point.fit.slope, point.student, limits.weight_decay
    pull, force = (
        device.shift(device.copy(point.descent), -point.multiplier),
        stopping.force(limits, slope),
    )
    if force and not instance._is_isotropic:
        factor = _factor((slope * instance._spread + decay * np.eye(len(student))) / force)
        inverse = np.linalg.inv(factor / factor.diagonal()[:, None]) / factor.diagonal()
        factor, inverse = device.put(factor), device.put(inverse)
        pull, student = inverse @ pull @ inverse.T, factor.T @ student @ factor
    slack = OPTIMAL_WITHIN * force
    size = max(device.norm(student), OPTIMAL_WITHIN * empty**0.5 / limits.units.sample)
    return bool(
        device.norm(pull @ student) <= slack * size and device.xp.linalg.eigvalsh(pull)[-1] <= slack
    )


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
