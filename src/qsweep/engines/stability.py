"""The sharpness Λ of the loss, which decides the learning rates that descent can bear."""

import math
from collections.abc import Callable

import numpy as np

from qsweep.engines.settings import MAX_RATE, Training
from qsweep.model.instance import Instance
from qsweep.model.losses import Array, quadratic_forms
from qsweep.model.sampling import spectral_weights
from qsweep.model.sensing import GOE

# Advice stays this far below 2/Λ, since the path can be sharper than its end.
_MARGIN = 0.8


def _top_eigenvalue(product: Callable[[Array], Array], shape: tuple[int, ...]) -> float:
    """Of a symmetric linear map on arrays of this shape."""
    from scipy.sparse.linalg import LinearOperator, eigsh  # slow to import, and rarely needed

    def flat(vector: Array) -> Array:
        return product(vector.reshape(shape)).ravel()

    size = math.prod(shape)
    if size <= 32:
        return float(np.linalg.eigvalsh([flat(unit) for unit in np.eye(size)])[-1])
    start = np.random.default_rng(0).standard_normal(size)
    # ARPACK's tolerance is relative to the eigenvalue, so that must be kept away from 0.
    shift = float(np.linalg.norm(flat(start)) / np.linalg.norm(start))
    if not shift:  # no data to speak of
        return 0.0
    operator = LinearOperator((size, size), lambda v: flat(v) + shift * v.ravel(), dtype=float)
    top = eigsh(operator, 1, which="LA", v0=start, tol=1e-5, return_eigenvectors=False)[0]
    return float(top) - shift


def sharpness(instance: Instance, weights: Array, weight_decay: float) -> float:
    """The top eigenvalue of −∂Ẇ/∂W at A = WᵀW. Descent is stable there if ηΛ < 2."""
    sensing = instance.operator
    descent = sensing.adjoint(instance.labels - sensing.measure(weights.T @ weights))

    def hessian(direction: Array) -> Array:
        pull = 2 * weights @ sensing.adjoint(sensing.measure(weights.T @ direction))
        return pull - direction @ descent + weight_decay * direction

    return _top_eigenvalue(hessian, weights.shape)


def gain(instance: Instance) -> float:
    """The top eigenvalue of E_n's Hessian in A."""
    sensing = instance.operator
    return _top_eigenvalue(lambda a: sensing.adjoint(sensing.measure(a)), instance.teacher.shape)


def sharpness_bound(instance: Instance, weights: Array, gain: float) -> float:
    """2·gain·‖A‖ − G's lowest eigenvalue: quick, and without weight decay."""
    sensing, student = instance.operator, weights.T @ weights
    descent = sensing.adjoint(sensing.measure(instance.teacher - student) + instance.noise)
    spectra = np.linalg.eigvalsh([student, -descent])
    return float(2 * gain * spectra[0, -1] + spectra[1, -1])


def _target(instance: Instance) -> Array:
    """The teacher or, if the labels are all noise, what they suggest in its place."""
    if instance.teacher.any():
        return instance.teacher
    units = spectral_weights(instance._ensemble, instance.operator, instance.noise)
    return units.T @ units / (len(units) * instance._ensemble.init_scale)


def teacher_sharpness(instance: Instance, weight_decay: float) -> float:
    values, vectors = np.linalg.eigh(_target(instance))
    kept = values >= 1e-12 * values[-1]
    return sharpness(instance, (vectors * np.sqrt(np.abs(values))).T[kept], weight_decay)


def stable_rate(sharpest: float, learning_rate: float) -> float:
    """A rate to try after `learning_rate` failed, rounded down to two digits."""
    rate = _MARGIN * 2 / sharpest if sharpest > 0 else math.inf
    if rate > _MARGIN * learning_rate:  # the trouble was at a point that was not examined
        rate = learning_rate / 2
    return _two_digits(rate)


def _sample_sharpness(instance: Instance, start: Array) -> float:
    """About the most that one sample's loss has, at the start or at a fit."""
    students = _target(instance), start
    if instance.sensing == GOE:
        return 3.0 * instance.d * max(student.trace() for student in students)
    sizes = np.maximum(*(quadratic_forms(instance.inputs, student) for student in students))
    return 3 * float(((sizes + np.abs(instance.noise)) * (instance.inputs**2).sum(axis=1)).max())


def automatic_rate(instance: Instance, training: Training) -> float:
    """1/Λ, rounded down to two digits, for a bound Λ on the sharpness at the start and at any fit.

    The sharpness is at most λ plus the top eigenvalue of the operator's curvature less G. Every
    fit measures the labels, and has G = 0. Descent would bear twice this rate, which leaves room
    for the path between them. A batch adds its share of one sample's sharpness, and momentum
    lengthens the steps.
    """
    sensing, labels = instance.operator, instance.labels
    weights = instance.weights / math.sqrt(len(instance.weights))
    measured = sensing.measure(weights.T @ weights)
    at_fit, at_start = sensing.curvature(np.abs(labels)), sensing.curvature(measured)
    if at_fit is None or at_start is None:  # with no bound, twice what can be seen
        bound = 2 * max(teacher_sharpness(instance, 0), sharpness(instance, weights, 0))
    else:
        bound = np.linalg.eigvalsh([at_fit, at_start - sensing.adjoint(labels - measured)]).max()
    size = training.batch(instance.n)
    if size < instance.n or training.online:
        bound += _sample_sharpness(instance, weights.T @ weights) / size
    return _two_digits((1 - training.momentum) / max(bound + training.weight_decay, 1 / MAX_RATE))


def _two_digits(rate: float) -> float:
    unit = 10.0 ** (math.floor(math.log10(rate)) - 1)
    return float(f"{math.floor(rate / unit) * unit:.2g}")
