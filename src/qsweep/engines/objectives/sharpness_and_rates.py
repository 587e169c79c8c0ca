"""The sharpness Λ of the loss, which decides the learning rates that descent can bear."""

import math
from collections.abc import Callable

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.objectives.constraints import Sphere
from qsweep.engines.objectives.objective import Objective, Point
from qsweep.engines.settings import MAX_RATE, Training
from qsweep.model.sampling import spectral_directions

# Advice stays this far below 2/Λ, since the path can be sharper than its end.
_MARGIN = 0.8
_FAR_TOO_LOW, _FAR_TOO_HIGH = 1e-6, 10.0  # a rate, times the pace at the start


def top_eigenpair(
    product: Callable[[Array], Array],
    shape: tuple[int, ...],
    tolerance: float = 1e-5,
    seed: int = 0,
) -> tuple[float, Array]:
    """Of a symmetric linear map on arrays of this shape."""
    from scipy.sparse.linalg import LinearOperator, eigsh  # slow to import, and rarely needed

    def flat(vector: Array) -> Array:
        return product(vector.reshape(shape)).ravel()

    size = math.prod(shape)
    if size <= 32:
        values, vectors = np.linalg.eigh([flat(unit) for unit in np.eye(size)])
        return float(values[-1]), vectors[:, -1].reshape(shape)
    start = np.random.default_rng(seed).standard_normal(size)
    # ARPACK's tolerance is relative only for an eigenvalue that is not small, so it is kept near 1.
    unit = float(np.linalg.norm(flat(start)) / np.linalg.norm(start))
    if not unit:  # no data to speak of
        return 0.0, (start / np.linalg.norm(start)).reshape(shape)
    operator = LinearOperator((size, size), lambda v: flat(v) / unit + v.ravel(), dtype=float)
    (top,), vectors = eigsh(operator, 1, which="LA", v0=start, tol=tolerance)
    return (float(top) - 1) * unit, vectors.reshape(shape)


def sharpness(point: Point, second_derivatives: Array | float | None = None) -> float:
    """The top eigenvalue of −∂Ẇ/∂W. Descent is stable there if ηΛ < 2.

    Args:
        point: Where it is taken.
        bends: Second derivatives of the loss, in place of those at that point.
    """
    return top_eigenpair(point.objective.hessian(point, second_derivatives), point.weights.shape)[0]


def top_curvature(objective: Objective) -> float:
    """The top eigenvalue of the square loss's Hessian in A."""
    sensing, shape = objective.sensing, objective.instance.teacher.shape
    return top_eigenpair(lambda a: sensing.adjoint(sensing.measure(a)), shape)[0]


def sharpness_bound(point: Point, curvature: float) -> float:
    """A quick one, from the `top_curvature`, ‖A‖ and G's lowest eigenvalue."""
    spectra, objective = np.linalg.eigvalsh([point.student, -point.neg_grad]), point.objective
    steepest = max(np.max(objective.second_derivatives(point.predictions)), 0.0) * curvature
    return float(2 * steepest * spectra[0, -1] + spectra[1, -1]) + objective.decay


def target(objective: Objective) -> Point:
    """The teacher or, if the labels are all noise, what they suggest in its place."""
    instance = objective.instance
    student = instance.teacher
    if not student.any():
        units = spectral_directions(instance._ensemble, objective.sensing, instance.noise)
        wanted, found = map(np.linalg.norm, (instance.noise, objective.sensing.predict(units)))
        student = units.T @ units * (wanted / found if wanted and found else 1.0)
    return objective.at(objective.factor_of(student))


def stable_rate(sharpest: float, learning_rate: float) -> float:
    """A rate to try after `learning_rate` failed, rounded down to two digits."""
    rate = _MARGIN * 2 / sharpest if sharpest > 0 else math.inf
    if rate > _MARGIN * learning_rate:  # the trouble was at a point that was not examined
        rate = learning_rate / 2
    return _two_digits(rate)


def lowered_rate(start: Point, advice: float) -> float | None:
    """After an automatic rate failed: the advice, if no faster than the start's own pace allows.

    None once it is so low that no rate is likely to help.
    """
    pace = sharpness_bound(start, top_curvature(start.objective))
    pace = abs(pace) + float(np.linalg.norm(start.neg_grad, 2))
    rate = _two_digits(1 / pace) if advice * pace > _FAR_TOO_HIGH else advice
    return rate if rate * pace > _FAR_TOO_LOW else None


def automatic_rate(objective: Objective, training: Training, n: int) -> float:
    """1/Λ, rounded down to two digits, for a bound Λ on the sharpness at the start and at any fit.

    The sharpness is at most λ plus the top eigenvalue of the operator's curvature less G. Every
    fit measures the labels, and has G = 0. Descent would bear twice this rate, which leaves room
    for the path between them. A batch adds its share of one sample's sharpness, and momentum
    lengthens the steps.

    Args:
        objective: That of the training set or, for online steps, of some fresh samples.
        training: The settings.
        n: The size of the training set.
    """
    instance, (sensing, labels), size = objective.instance, objective.data, training.batch(n)
    if everywhere := objective.sharpness_everywhere(size):
        return _two_digits((1 - training.momentum) / everywhere)
    weights = instance.weights / math.sqrt(len(instance.weights))
    start = objective.at(objective.constraint.retract(weights))
    measured = start.predictions
    second_derivatives = objective.largest_second_derivatives(measured)
    at_fit = objective.top_of_curvature(second_derivatives * np.abs(labels), np.zeros(len(labels)))
    at_start = objective.top_of_curvature(
        second_derivatives * measured, objective.slopes(measured, labels)
    )
    if at_fit is None or at_start is None:  # with no bound, twice what can be seen
        seen = (sharpness(point, second_derivatives) for point in (target(objective), start))
        bound = 2 * (max(seen) - objective.decay)
        if isinstance(objective.constraint, Sphere):  # whose Hessian leaves out the pull along W
            bound += 2 * abs(float(start.multiplier))
    else:
        bound = max(at_fit, at_start)
    if size < instance.n or training.online:
        students, spread = (target(objective).student, start.student), instance._spread
        alone = max(sensing.sample_sharpness(a, instance.noise, spread) for a in students)
        bound += float(np.max(second_derivatives)) * alone / size
    return _two_digits((1 - training.momentum) / max(bound + objective.decay, 1 / MAX_RATE))


def _two_digits(rate: float) -> float:
    unit = 10.0 ** (math.floor(math.log10(rate)) - 1)
    return float(f"{math.floor(rate / unit) * unit:.2g}")
