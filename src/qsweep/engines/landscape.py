"""The losses and their gradient in NumPy, for methods whose time goes into large products."""

from typing import NamedTuple

import numpy as np

from qsweep.engines import stopping
from qsweep.engines.course import Setting
from qsweep.engines.native.jit import Kernel
from qsweep.engines.native.references import Reference
from qsweep.engines.record import record
from qsweep.engines.stopping import Moment, Stop
from qsweep.model.losses import Array
from qsweep.plugins import load


class Spot(NamedTuple):
    """Some weights, and what is known there."""

    weights: Array
    difference: Array  # A* − A
    descent: Array  # G
    velocity: Array  # W(G − λ)
    train: float
    population: float


@Kernel
def _verdict(stop: Stop, now: Moment) -> int:
    return stopping.verdict(stop, Moment(now.weights, now.descent, now.train, now.population))


def student_change(weights: Array, move: Array) -> Array:
    """(W + V)ᵀ(W + V) − WᵀW, without cancellation."""
    half = (weights + move / 2).T @ move
    return half + half.T


class Landscape:
    def __init__(self, setting: Setting) -> None:
        operator = setting.instance.operator
        self._setting, self.loss = setting, operator.population_loss
        self.products = load(operator.products)(operator)

    def velocity(self, weights: Array, descent: Array) -> Array:
        return weights @ descent - self._setting.decay * weights

    def at(self, weights: Array) -> Spot:
        """In double precision."""
        instance = self._setting.instance
        difference = instance.teacher - weights.T @ weights
        residuals, descent = self.products.residuals(-difference, instance.noise)
        return Spot(
            weights=weights,
            difference=difference,
            descent=descent,
            velocity=self.velocity(weights, descent),
            train=float(residuals @ residuals) / (2 * instance.n),
            population=self.loss(difference),
        )

    def here(self) -> Spot:
        return self.at(self._setting.weights.copy())

    def record(self, spot: Spot) -> None:
        record(self._setting.curve, self._setting.time, spot.train, spot.population)

    def verdict(self, spot: Spot, stop: Stop) -> int:
        """By the same tests as for the compiled methods."""
        weights, descent = np.zeros(stop.velocity.shape), np.zeros(stop.margin.shape)
        m, d = spot.weights.shape
        weights[:m, :d], descent[:d, :d] = spot.weights, spot.descent
        now = Moment(weights, descent, train=spot.train, population=spot.population)
        return _verdict(Reference(stop), Reference(now))

    def conclude(self) -> Array:
        """As `Method.conclude`."""
        spot = self.here()
        self.record(spot)
        return spot.descent
