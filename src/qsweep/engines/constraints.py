"""Where the weights may go. A constraint acts as a weight decay μ that follows the run."""

import math

import numpy as np

from qsweep.model.losses import Array


class Free:
    """The velocity is W(G − μ), with μ = λ."""

    def __init__(self, decay: float) -> None:
        self.decay = decay

    def multiplier(self, weights: Array, pull: Array) -> float:
        """μ, where WG = `pull`."""
        return self.decay

    def velocity(self, weights: Array, pull: Array) -> Array:
        return pull - self.decay * weights

    def retract(self, weights: Array) -> Array:
        """The nearest weights that are allowed."""
        return weights

    def tangent(self, weights: Array, direction: Array) -> Array:
        """The part of a direction along which the weights may move."""
        return direction


class Sphere(Free):
    """tr A, which is ‖W‖², stays at `size`."""

    # That of the steps for which the flow stands in. Scaling back shortens one by 1 + η(μ − λ).
    rate = 0.0

    def __init__(self, decay: float, size: float) -> None:
        super().__init__(decay)
        self._size = size

    def multiplier(self, weights: Array, pull: Array) -> float:
        return float(np.vdot(weights, pull) / np.vdot(weights, weights))

    def velocity(self, weights: Array, pull: Array) -> Array:
        held = self.multiplier(weights, pull)
        return (pull - held * weights) / max(1 + self.rate * (held - self.decay), 0.5)

    def retract(self, weights: Array) -> Array:
        return weights * math.sqrt(self._size / np.vdot(weights, weights))

    def tangent(self, weights: Array, direction: Array) -> Array:
        return direction - self.multiplier(weights, direction) * weights
