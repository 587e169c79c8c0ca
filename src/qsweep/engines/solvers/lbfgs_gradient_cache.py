"""The gradient caches through which the L-BFGS solver evaluates the objective.

The objective is E_n + λ·tr A, with E_n the training loss, λ the weight decay and A = WᵀW the
student. G = −∂E_n/∂A is the negative gradient. The caches have the same methods: one keeps G as
a d × d matrix, and the others compute everything from the weights.
"""

from functools import partial

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.objectives.few_units_objective import FewUnits, FewUnitsPoint
from qsweep.engines.objectives.objective import Objective, Point, student_change
from qsweep.engines.objectives.sharpness_and_rates import top_eigenpair
from qsweep.engines.objectives.structured_objective import StructuredObjective
from qsweep.engines.solvers.base_solver import State
from qsweep.model.population_losses import half_square


class DenseGradientCache:
    """A cache of the d × d negative gradient G = −∂E_n/∂A of the training loss, for L-BFGS.

    Each accepted step adds its change to G. That change is computed in low precision, so the solver
    must call `refresh` from time to time.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective, self._device, d = objective, objective.device, objective.instance.d
        self._neg_grad = self._trial_change = self._device.zeros(d, d)

    def state(self) -> State:
        """Return the cached negative gradient, by its name in a checkpoint."""
        return {"descent": self._neg_grad}

    def refresh(self, point: Point) -> None:
        """Replace the cached negative gradient with the full-precision one at `point`."""
        self._neg_grad[:] = point.neg_grad

    def _curvature(self, change: Array) -> float:
        """Return the square loss's curvature (Rayleigh quotient) along a `change` of student."""
        response, dot = self._objective.products.response(change), self._device.dot
        return float(-dot(change, response) / dot(change, change))

    def mean_curvature(self) -> float:
        """Estimate the square loss's mean curvature in the student A, along a random direction."""
        probe = self._device.put(np.random.default_rng(0).standard_normal(self._neg_grad.shape))
        return self._curvature(probe + probe.T)

    def curvature_along(self, direction: Array) -> float:
        """Return the square loss's curvature in the student along vvᵀ, for unit `direction` v."""
        return self._curvature(self._device.xp.outer(direction, direction))

    def gradient_scale(self, weights: Array) -> float:
        """Return the root mean square eigenvalue of G − λI, the objective's negative gradient in A.

        G comes from the cache, so `weights` is not used. λ is the weight decay.
        """
        return self._device.norm(self._minus_decay(self._neg_grad)) / len(self._neg_grad) ** 0.5

    def _minus_decay(self, neg_grad: Array) -> Array:
        """Return G − λI as a new matrix, where G is `neg_grad` and λ is the weight decay."""
        return self._device.shift(self._device.copy(neg_grad), -self._objective.constraint.decay)

    def steepest_direction(self, point: Point) -> tuple[float, Array]:
        """Return the top eigenvalue and eigenvector of the negative gradient G − λI at `point`.

        A new hidden unit along that eigenvector lowers the objective fastest.
        """
        eigenvalues, eigenvectors = self._device.xp.linalg.eigh(self._minus_decay(point.neg_grad))
        return float(eigenvalues[-1]), eigenvectors[:, -1]

    def attempt(self, weights: Array, move: Array) -> tuple[float, float]:
        """Return the changes in the training loss and the penalty λ·tr A for a trial step.

        The step adds `move` to `weights`. Its change of the gradient is kept for `accept`.
        """
        change = student_change(weights, move)
        self._trial_change, train_change = self._objective.changes(weights, self._neg_grad, change)
        return train_change, float((self._objective.constraint.decay * change.diagonal()).sum())

    def accept(self, weights: Array) -> Array:
        """Apply the last trial step to the cached gradient G, and return the velocity W(G − λ).

        `weights` is W after that step, and λ is the weight decay.
        """
        self._neg_grad += self._trial_change
        return self._objective.velocity(weights, self._neg_grad)


def _times_neg_grad(point: Point, rows: Array) -> Array:
    """Return rows·(G − λI), where G = −∂E_n/∂A at `point` and λ is the weight decay."""
    return point.fit.times_neg_grad(rows) - point.multiplier * rows


class WeightsGradientCache:
    """The counterpart of `DenseGradientCache` that computes every quantity from the weights.

    Only the latest point and the latest trial are cached, to save passes over the data, so a
    checkpoint needs nothing from this cache.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._point: Point | None = None
        self._trial: Point | None = None
        self._probes = np.random.default_rng(0).standard_normal((2, objective.instance.d))

    def state(self) -> State:
        """Return no arrays, since the cached point can be recomputed from the weights."""
        return {}

    def refresh(self, point: Point) -> None:
        """Cache `point`, so that later calls at its weights reuse its products with the data."""
        self._point = point

    def _at(self, weights: Array) -> Point:
        """Return the point at `weights`: a cached one if it matches, or else a new one."""
        cached = (p for p in (self._point, self._trial) if p and (p.weights == weights).all())
        self._point = next(cached, None) or self._objective.at(weights.copy())
        return self._point

    def mean_curvature(self) -> float:
        """Estimate the square loss's mean curvature in the student A, along a random uuᵀ − vvᵀ."""
        (u, v), predict = self._probes, self._objective.sensing.predict
        measured = predict(u[None]) - predict(v[None])
        squared_norm = (u @ u) ** 2 + (v @ v) ** 2 - 2 * (u @ v) ** 2
        return float(2 * half_square(measured) / squared_norm)

    def curvature_along(self, direction: Array) -> float:
        """Return the square loss's curvature in the student along vvᵀ, for unit `direction` v."""
        return 2 * half_square(self._objective.sensing.predict(direction[None]))

    def gradient_scale(self, weights: Array) -> float:
        """Estimate the root mean square eigenvalue of the negative gradient G − λI at `weights`.

        The estimate comes from one product with a random vector.
        """
        probe = self._probes[:1]
        return float(
            np.linalg.norm(_times_neg_grad(self._at(weights), probe)) / np.linalg.norm(probe)
        )

    def steepest_direction(self, point: Point) -> tuple[float, Array]:
        """Return the top eigenvalue and eigenvector of the negative gradient G − λI at `point`.

        For few units, Lanczos's method finds them from products, without forming G. It would not
        converge at a wide student's minimum, where many eigenvalues are 0.
        """
        if not self._objective.few_units:
            return DenseGradientCache(self._objective).steepest_direction(point)
        eigenvalue, direction = top_eigenpair(
            partial(_times_neg_grad, point), (1, self._objective.instance.d)
        )
        return eigenvalue, direction[0]

    def attempt(self, weights: Array, move: Array) -> tuple[float, float]:
        """Return the changes in the training loss and the penalty λ·tr A for a trial step.

        The step adds `move` to `weights`.
        """
        base, self._trial = self._at(weights), self._objective.at(weights + move)
        penalty_change = (self._objective.constraint.decay * (2 * weights + move) * move).sum()
        return self._trial.train - base.train, float(penalty_change)

    def accept(self, weights: Array) -> Array:
        """Return the gradient flow's velocity W(G − λ) at the `weights` W of an accepted step."""
        return self._at(weights).velocity


class FewUnitsGradientCache(WeightsGradientCache):
    """The cache for the kernels of few hidden units, whose trials suffer no cancellation."""

    def attempt(self, weights: Array, move: Array) -> tuple[float, float]:
        objective, base = self._objective, self._at(weights)
        assert isinstance(base, FewUnitsPoint)
        squares_change, activations_change = (
            (2 * weights + move) * move,
            base.products.activations(move),
        )
        penalty_change = float((objective.constraint.decay * squares_change).sum())
        change = ((2 * base.activations + activations_change) * activations_change).sum(axis=0)
        change -= squares_change.sum() * objective.sensing.zero_mean
        if objective.is_square:
            return float(np.mean((base.slopes + change / 2) * change)), penalty_change
        losses = objective.loss(base.predictions + change, objective.data.labels)[0]
        return float(np.mean(losses)) - base.train, penalty_change


def gradient_cache(objective: Objective) -> DenseGradientCache | WeightsGradientCache:
    """Return an empty cache of the kind that suits `objective`."""
    if isinstance(objective, FewUnits):
        return FewUnitsGradientCache(objective)
    structured = isinstance(objective, StructuredObjective)
    return WeightsGradientCache(objective) if structured else DenseGradientCache(objective)
