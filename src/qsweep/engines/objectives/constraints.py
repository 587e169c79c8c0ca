"""Where the weights may go. A constraint acts as a weight decay μ that follows the run."""

import math

import numpy as np

from qsweep._util.array_types import Array


class Free:
    """The velocity is W(G − μ), with μ = λ. In whitened coordinates, each has its own λ."""

    def __init__(self, decay: float | Array) -> None:
        self.decay = decay

    def velocity(self, weights: Array, pull: Array) -> Array:
        return pull - self.decay * weights

    def retract(self, weights: Array) -> Array:
        """The nearest weights that are allowed."""
        return weights

    def tangent(self, weights: Array, direction: Array) -> Array:
        """The part of a direction along which the weights may move."""
        return direction

    def normal(self, weights: Array) -> Array | float:
        """The unit vector along which they may not."""
        return 0.0

    def drag(self, multiplier: float | Array) -> float:
        """The factor by which the velocity falls short of W(G − μ)."""
        return 1.0

    def in_plane(self, base: Array, reached: Array, velocity: Array) -> Array:
        """That of `reached`, in the tangent plane at `base`, from that of its retraction."""
        return velocity


class Sphere(Free):
    """tr A, which is ‖W‖², stays at `size`."""

    # That of the steps for which the flow stands in. Scaling back shortens one by 1 + η(μ − λ).
    rate = 0.0

    def __init__(self, decay: float, size: float) -> None:
        super().__init__(decay)
        self.size = size

    def multiplier(self, weights: Array, pull: Array) -> float:
        """μ, where WG = `pull`."""
        return float(np.vdot(weights, pull) / np.vdot(weights, weights))

    def velocity(self, weights: Array, pull: Array) -> Array:
        held = self.multiplier(weights, pull)
        return (pull - held * weights) / self.drag(held)

    def retract(self, weights: Array) -> Array:
        return weights * math.sqrt(self.size / np.vdot(weights, weights))

    def tangent(self, weights: Array, direction: Array) -> Array:
        return direction - self.multiplier(weights, direction) * weights

    def normal(self, weights: Array) -> Array:
        return weights / math.sqrt(self.size)

    def drag(self, multiplier: float | Array) -> float:
        return max(float(1 + self.rate * (multiplier - self.decay)), 0.5)

    def in_plane(self, base: Array, reached: Array, velocity: Array) -> Array:
        stretch = math.sqrt(np.vdot(reached, reached) / self.size)
        return stretch * (velocity - self.multiplier(base, velocity) * reached)
