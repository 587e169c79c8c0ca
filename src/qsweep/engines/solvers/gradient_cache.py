"""What the minimiser carries from one iteration to the next, and asks of the data.

The minimiser for few units, which carries no G.
"""

from functools import partial

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.objectives.few_units import FewUnits, FewUnitsPoint
from qsweep.engines.objectives.objective import Objective, Point, student_change
from qsweep.engines.objectives.sharpness_and_rates import top_eigenpair
from qsweep.engines.solvers.base_solver import State


class DenseGradientCache:
    """G, whose changes are taken in low precision."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self._device, d = objective, objective.device, objective.instance.d
        self._neg_grad = self._response = self._device.zeros(d, d)

    def state(self) -> State:
        return {"descent": self._neg_grad}

    def retake(self, point: Point) -> None:
        self._neg_grad[:] = point.neg_grad

    def _stiffness(self, change: Array) -> float:
        response, dot = self._objective.products.response(change), self._device.dot
        return float(-dot(change, response) / dot(change, change))

    def mean_stiffness(self) -> float:
        """The square loss's curvature along a random change of A."""
        probe = self._device.put(np.random.default_rng(0).standard_normal(self._neg_grad.shape))
        return self._stiffness(probe + probe.T)

    def stiffness(self, direction: Array) -> float:
        """The same, along a unit vector's outer square."""
        return self._stiffness(self._device.xp.outer(direction, direction))

    def slack(self, weights: Array) -> float:
        """The root mean square of the eigenvalues of G − λ."""
        return self._device.norm(self._less_decay(self._neg_grad)) / len(self._neg_grad) ** 0.5

    def _less_decay(self, neg_grad: Array) -> Array:
        return self._device.shift(self._device.copy(neg_grad), -self._objective.constraint.decay)

    def steepest(self, point: Point) -> tuple[float, Array]:
        """The top eigenpair of G − λ."""
        pulls, directions = self._device.xp.linalg.eigh(self._less_decay(point.neg_grad))
        return float(pulls[-1]), directions[:, -1]

    def attempt(self, weights: Array, move: Array) -> tuple[float, float]:
        """By how much this move would change E_n and λ·tr A."""
        change = student_change(weights, move)
        self._response, train = self._objective.changes(weights, self._neg_grad, change)
        return train, float((self._objective.constraint.decay * change.diagonal()).sum())

    def accept(self, weights: Array) -> Array:
        """The velocity at these weights, to which the last attempt has led."""
        self._neg_grad += self._response
        return self._objective.velocity(weights, self._neg_grad)


def _net_pull(point: Point, rows: Array) -> Array:
    """rows·(G − λ)."""
    return point.fit.times_neg_grad(rows) - point.multiplier * rows


class FewUnitsGradientCache:
    """As `CarriedDescent`. All follows from the weights, so the point only saves a pass."""

    def __init__(self, objective: FewUnits) -> None:
        self._objective = objective
        self._point: FewUnitsPoint | None = None
        self._probes = np.random.default_rng(0).standard_normal((2, objective.instance.d))

    def state(self) -> State:
        return {}

    def retake(self, point: Point) -> None:
        assert isinstance(point, FewUnitsPoint)
        self._point = point

    def _at(self, weights: Array) -> FewUnitsPoint:
        if self._point is None or not (self._point.weights == weights).all():
            self._point = FewUnitsPoint(self._objective, weights.copy())
        return self._point

    def mean_stiffness(self) -> float:
        (one, other), predict = self._probes, self._objective.sensing.predict
        measured = predict(one[None]) - predict(other[None])
        size = (one @ one) ** 2 + (other @ other) ** 2 - 2 * (one @ other) ** 2
        return float(np.mean(measured**2) / size)

    def stiffness(self, direction: Array) -> float:
        return float(np.mean(self._objective.sensing.predict(direction[None]) ** 2))

    def slack(self, weights: Array) -> float:
        probe = self._probes[:1]
        return float(np.linalg.norm(_net_pull(self._at(weights), probe)) / np.linalg.norm(probe))

    def steepest(self, point: Point) -> tuple[float, Array]:
        pull, direction = top_eigenpair(partial(_net_pull, point), (1, self._objective.instance.d))
        return pull, direction[0]

    def attempt(self, weights: Array, move: Array) -> tuple[float, float]:
        objective, base = self._objective, self._at(weights)
        growth, moved = (2 * weights + move) * move, base.products.activations(move)
        penalty = float((objective.constraint.decay * growth).sum())
        change = ((2 * base.activations + moved) * moved).sum(axis=0)
        change -= growth.sum() * objective.sensing.zero_mean
        if objective.is_square:
            return float(np.mean((base.slopes + change / 2) * change)), penalty
        losses = objective.loss(base.predictions + change, objective.data.labels)[0]
        return float(np.mean(losses)) - base.train, penalty

    def accept(self, weights: Array) -> Array:
        return self._at(weights).velocity
