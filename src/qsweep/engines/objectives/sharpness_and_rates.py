"""The sharpness of the objective, and the learning rates that are chosen from it.

The sharpness Λ is the top eigenvalue of the Hessian of half the objective in the weights W.
Gradient descent at the learning rate η is stable where ηΛ < 2. See "The learning rate" in
docs/science/methods.md.
"""

import math
from collections.abc import Callable

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.objectives.constraints import Sphere
from qsweep.engines.objectives.objective import Objective, Point
from qsweep.engines.settings import MAX_RATE, Training
from qsweep.model.sampling import spectral_directions

# An advised rate is this fraction of the limit 2/Λ, since a run's path can be sharper than the
# points that were examined. It is a heuristic, and docs/science/methods.md says how often the
# advice fails.
_MARGIN = 0.8
# Heuristic limits on a retried learning rate times the sharpness at the start. `lowered_rate` gives
# up below the first, and cuts a rate that is above the second.
_FAR_TOO_LOW, _FAR_TOO_HIGH = 1e-6, 10.0


def top_eigenpair(
    product: Callable[[Array], Array],
    shape: tuple[int, ...],
    tolerance: float = 1e-5,
    seed: int = 0,
) -> tuple[float, Array]:
    """Return the largest eigenvalue of a symmetric linear map, and its unit eigenvector.

    The map's matrix is formed if it has at most 32 rows. Otherwise ARPACK's Lanczos method is used.

    Args:
        product: Applies the map to an array.
        shape: The shape of the arrays on which the map acts, and of the eigenvector.
        tolerance: The relative accuracy that is asked of ARPACK.
        seed: The seed of ARPACK's random starting vector.
    """
    from scipy.sparse.linalg import LinearOperator, eigsh  # slow to import, and rarely needed

    def flat(vector: Array) -> Array:
        return product(vector.reshape(shape)).ravel()

    size = math.prod(shape)
    if size <= 32:
        values, vectors = np.linalg.eigh([flat(unit) for unit in np.eye(size)])
        return float(values[-1]), vectors[:, -1].reshape(shape)
    start = np.random.default_rng(seed).standard_normal(size)
    # ARPACK's tolerance is relative only for an eigenvalue that is not small. So the map is scaled
    # to a size near 1, and shifted by the identity.
    unit = float(np.linalg.norm(flat(start)) / np.linalg.norm(start))
    if not unit:  # the map is zero
        return 0.0, (start / np.linalg.norm(start)).reshape(shape)
    operator = LinearOperator((size, size), lambda v: flat(v) / unit + v.ravel(), dtype=float)
    (top,), vectors = eigsh(operator, 1, which="LA", v0=start, tol=tolerance)
    return (float(top) - 1) * unit, vectors.reshape(shape)


def sharpness(point: Point, second_derivatives: Array | float | None = None) -> float:
    """Return the sharpness Λ at a point: the top eigenvalue of the Hessian in the weights.

    The Hessian is that of half the objective, so descent at the rate η is stable there if ηΛ < 2.

    Args:
        point: The student at which the Hessian is taken.
        second_derivatives: Values to use for the second derivatives of the samples' losses, in
            place of those at the point.
    """
    return top_eigenpair(point.objective.hessian(point, second_derivatives), point.weights.shape)[0]


def top_curvature(objective: Objective) -> float:
    """Return the top eigenvalue of the square loss's Hessian in the matrix A, not in the weights.

    That Hessian is the map A ↦ adjoint(measure(A)), which depends on the samples alone.
    """
    sensing, shape = objective.sensing, objective.instance.teacher.shape
    return top_eigenpair(lambda a: sensing.adjoint(sensing.measure(a)), shape)[0]


def sharpness_bound(point: Point, curvature: float) -> float:
    """Return a cheap upper bound on the top eigenvalue of the Hessian in the weights at a point.

    The bound is 2·ℓ″·curvature·‖A‖ + λ, minus the lowest eigenvalue of the negative gradient G.
    Here `curvature` is the result of `top_curvature`, ℓ″ is the largest second derivative of a
    sample's loss, ‖A‖ is the student's top eigenvalue, and λ is the weight decay.
    """
    spectra, objective = np.linalg.eigvalsh([point.student, -point.neg_grad]), point.objective
    steepest = max(np.max(objective.second_derivatives(point.predictions)), 0.0) * curvature
    return float(2 * steepest * spectra[0, -1] + spectra[1, -1]) + objective.decay


def target(objective: Objective) -> Point:
    """Return the point towards which training is expected to go, which is the teacher.

    If the teacher is zero, as it is for data that have labels alone, a spectral estimate stands in
    for it. The estimate is scaled so that its predictions have the labels' norm.
    """
    instance = objective.instance
    student = instance.teacher
    if not student.any():
        units = spectral_directions(instance._ensemble, objective.sensing, instance.noise)
        label_norm, prediction_norm = map(
            np.linalg.norm, (instance.noise, objective.sensing.predict(units))
        )
        scale = label_norm / prediction_norm if label_norm and prediction_norm else 1.0
        student = units.T @ units * scale
    return objective.at(objective.factor_of(student))


def stable_rate(sharpest: float, learning_rate: float) -> float:
    """Return a learning rate to try after `learning_rate` proved unstable, to two digits.

    The rate is 0.8 × 2/Λ, where Λ is `sharpest`, the largest top eigenvalue of the Hessian that was
    seen. If that is not clearly below the failed rate, it is half of the failed rate.
    """
    rate = _MARGIN * 2 / sharpest if sharpest > 0 else math.inf
    if rate > _MARGIN * learning_rate:  # the instability was at a point that was not examined
        rate = learning_rate / 2
    return _two_digits(rate)


def lowered_rate(start: Point, advice: float) -> float | None:
    """Return the learning rate at which to restart a run whose automatic rate proved unstable.

    That is the advised rate `advice`, unless it is far too high for the sharpness at the initial
    student `start`. It is then the inverse of that sharpness, which is taken as `sharpness_bound`
    plus the gradient's norm. The result is None once the rate is so low that no rate is likely to
    help.
    """
    start_sharpness = sharpness_bound(start, top_curvature(start.objective))
    start_sharpness = abs(start_sharpness) + float(np.linalg.norm(start.neg_grad, 2))
    rate = _two_digits(1 / start_sharpness) if advice * start_sharpness > _FAR_TOO_HIGH else advice
    return rate if rate * start_sharpness > _FAR_TOO_LOW else None


def automatic_rate(objective: Objective, training: Training, n: int) -> float:
    """Return the learning rate for `learning_rate: auto`: 1/Λ, rounded down to two digits.

    Λ bounds the Hessian's top eigenvalue at the initial student and at any student that fits the
    data. Descent is stable up to twice this rate, which leaves room for the path between the two.

    The bound is the weight decay plus the result of `Objective.top_of_curvature`. It is the same at
    every fit, since a fit's predictions are the labels and its gradient is zero. If the sensing has
    no such bound, twice the sharpness at the start or at the teacher is used. A minibatch adds one
    sample's sharpness divided by the batch's size. Momentum lengthens the steps, so the rate is
    multiplied by 1 − momentum.

    Args:
        objective: The objective on the training set or, for online steps, on some fresh samples.
        training: The training settings.
        n: The size of the training set.
    """
    instance, (sensing, labels), batch_size = objective.instance, objective.data, training.batch(n)
    if global_bound := objective.sharpness_everywhere(batch_size):
        return _two_digits((1 - training.momentum) / global_bound)
    weights = instance.weights / math.sqrt(len(instance.weights))
    start = objective.at(objective.constraint.retract(weights))
    measured = start.predictions
    second_derivatives = objective.largest_second_derivatives(measured)
    fitted = np.abs(objective.perfect_predictions)
    at_fit = objective.top_of_curvature(second_derivatives * fitted, np.zeros(fitted.shape))
    at_start = objective.top_of_curvature(
        second_derivatives * measured, objective.slopes(measured, labels)
    )
    if at_fit is None or at_start is None:  # the sensing has no bound
        sharpnesses = (sharpness(point, second_derivatives) for point in (target(objective), start))
        bound = 2 * (max(sharpnesses) - objective.decay)
        # The Hessian on the sphere leaves out the gradient's component along W.
        if isinstance(objective.constraint, Sphere):
            bound += 2 * abs(float(start.multiplier))
    else:
        bound = max(at_fit, at_start)
    if batch_size < instance.n or training.online:
        students, spread = (target(objective).student, start.student), instance._spread
        one_sample = max(sensing.sample_sharpness(a, instance.noise, spread) for a in students)
        bound += float(np.max(second_derivatives)) * one_sample / batch_size
    return _two_digits((1 - training.momentum) / max(bound + objective.decay, 1 / MAX_RATE))


def _two_digits(rate: float) -> float:
    """Return a positive rate rounded down to two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(rate)) - 1)
    return float(f"{math.floor(rate / unit) * unit:.2g}")
