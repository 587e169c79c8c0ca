"""Constraints on the weights W: none (`Free`), or a fixed norm (`Sphere`).

Under either, the gradient flow moves the weights along W(G − μ), where G = −∂E_n/∂A is the negative
gradient of the training loss in the student A = WᵀW. For free weights, μ is the weight decay λ. On
the sphere, μ is a Lagrange multiplier that changes along the run.
"""

import math

import numpy as np

from qsweep._util.array_types import Array


class Free:
    """The constraint that allows any weights, and the base class of `Sphere`.

    `decay` is the weight decay λ. In whitened coordinates it is an array, with a value for each
    coordinate.
    """

    def __init__(self, decay: float | Array) -> None:
        self.decay = decay

    def velocity(self, weights: Array, neg_weight_grad: Array) -> Array:
        """Return dW/dt under the gradient flow, from the weights W and the product WG.

        G is the negative gradient of the training loss in the student A = WᵀW.
        """
        return neg_weight_grad - self.decay * weights

    def retract(self, weights: Array) -> Array:
        """Return the nearest weights that satisfy the constraint."""
        return weights

    def tangent(self, weights: Array, direction: Array) -> Array:
        """Return the projection of `direction` on the constraint's tangent space at `weights`."""
        return direction

    def normal(self, weights: Array) -> Array | float:
        """Return the unit vector along which the weights may not move, or 0 if there is none."""
        return 0.0

    def drag(self, multiplier: float | Array) -> float:
        """Return the factor by which the constraint slows gradient descent: 1 for free weights.

        On the sphere, scaling the weights back after a step shortens the step by 1 + η(μ − λ), for
        the learning rate η, the Lagrange `multiplier` μ and the weight decay λ. The factor is never
        taken below 0.5.
        """
        return 1.0

    def in_plane(self, base: Array, reached: Array, velocity: Array) -> Array:
        """Return the flow's velocity in the coordinates of the tangent plane at the weights `base`.

        Args:
            base: The weights at which the plane touches the constraint's surface.
            reached: The point of the plane whose velocity is wanted.
            velocity: The velocity at `retract(reached)`, on the surface.
        """
        return velocity


class Sphere(Free):
    """The constraint that holds ‖W‖², which is the student's trace tr A, at the value `size`."""

    # The learning rate η of the descent steps that the flow stands in for, which `drag` needs. It
    # stays 0 for the gradient flow itself.
    rate = 0.0

    def __init__(self, decay: float, size: float) -> None:
        super().__init__(decay)
        self.size = size

    def multiplier(self, weights: Array, direction: Array) -> float:
        """Return ⟨W, direction⟩/‖W‖², the coefficient of the weights W in `direction`.

        If the direction is the unconstrained velocity WG, this is the Lagrange multiplier μ for
        which W(G − μ) is tangent to the sphere.
        """
        return float(np.vdot(weights, direction) / np.vdot(weights, weights))

    def velocity(self, weights: Array, neg_weight_grad: Array) -> Array:
        multiplier = self.multiplier(weights, neg_weight_grad)
        return (neg_weight_grad - multiplier * weights) / self.drag(multiplier)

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
