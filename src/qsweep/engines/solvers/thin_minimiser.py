"""The minimiser for few units, which carries no G."""

from functools import partial

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.objectives.few_units import FewUnits, ThinPoint
from qsweep.engines.objectives.objective import Point
from qsweep.engines.objectives.sharpness_and_rates import top_eigenpair
from qsweep.engines.solvers.base_solver import State


def _net_pull(point: Point, rows: Array) -> Array:
    """rows·(G − λ)."""
    return point.fit.pull(rows) - point.multiplier * rows


class CarriedPoint:
    """As `CarriedDescent`. All follows from the weights, so the point only saves a pass."""

    def __init__(self, objective: FewUnits) -> None:
        self._objective = objective
        self._point: ThinPoint | None = None
        self._probes = np.random.default_rng(0).standard_normal((2, objective.instance.d))

    def state(self) -> State:
        return {}

    def retake(self, point: Point) -> None:
        assert isinstance(point, ThinPoint)
        self._point = point

    def _at(self, weights: Array) -> ThinPoint:
        if self._point is None or not (self._point.weights == weights).all():
            self._point = ThinPoint(self._objective, weights.copy())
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
