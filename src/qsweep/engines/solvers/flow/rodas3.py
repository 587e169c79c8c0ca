"""Following the flow by linearly implicit steps, which are stable at any length.

The scheme is RODAS3 (Sandu et al., Atmos. Environ. 31, 1997): third order, L-stable, and with
four linear solves a step. All four have the matrix I/(γh) + H, where H is the Hessian in W.
Subclasses say how to solve with it.

Implicit steps for any loss, sensing and constraint, which factor a matrix in NumPy.

A step solves (S + Cᵀ·diag(σ)·C)·V = F. S multiplies each hidden unit by the d × d matrix
shift + μ − G. C has a row for each sample: the gradient of its prediction, times the root of the
loss's second derivative there, whose sign is σ. By Woodbury's identity that takes a factorisation
of S, and one of K = diag(σ) + C·S⁻¹·Cᵀ, which has a row for each sample. The sphere is one more
row of C, with σ = 0: a sample that is infinitely stiff.
"""

import math
from abc import abstractmethod

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.objectives.constraints import Sphere
from qsweep.engines.objectives.objective import Point
from qsweep.engines.solvers.flow.step_control import Step, StepControl

GAMMA = 0.5


class TooLong(ArithmeticError):
    """The step's matrix is not positive definite, or rounding keeps it from being solved."""


class Rodas3(StepControl):
    """The flow is linearised in the plane that touches the constraint at the step's start."""

    tolerances = 1e-2, 2e-3

    @abstractmethod
    def _linearise(self, base: Point, shift: float) -> None:
        """Prepare to solve with shift·I + H at this point."""

    @abstractmethod
    def _solve(self, right_side: Array, first: bool) -> Array:
        """Solve with that matrix. `first` says whether this is the step's first solve."""

    @abstractmethod
    def _cost(self) -> int:
        """What the last step cost, in products with the data."""

    def _velocity(self, base: Point, weights: Array) -> Array:
        """The velocity at a stage's weights, which are near those of `base`."""
        return self._objective.at(weights).velocity

    def _probe(self, base: Point, rounds: int) -> None:
        """These steps are stable at any Λ. Only descent needs more than its order."""
        self._measure_sharpness(base, rounds if self._for_descent else 1)

    def _force(self, base: Point, move: Array) -> Array:
        constraint, reached = self._objective.constraint, base.weights + move
        velocity = self._velocity(base, constraint.retract(reached))
        return constraint.in_plane(base.weights, reached, velocity)

    def _step(self, base: Point, h: float) -> Step | None:
        if not math.isfinite(base.fit.slope):
            return None
        drag = self._objective.constraint.drag(base.multiplier)

        def solve(force: Array, first: bool = False) -> Array:
            return self._solve(drag * force, first)

        try:
            self._linearise(base, drag / (GAMMA * h))
            first = solve(base.velocity, first=True)
            second = solve(base.velocity + (4 / h) * first)
            lag = (first - second) / h
            third = solve(self._force(base, 2 * first) + lag)
            move = 2 * first + third
            local_error = solve(self._force(base, move) + lag - (8 / (3 * h)) * third)
        except TooLong:
            return None
        # The velocities themselves would magnify what is left in the stiff directions.
        move, start = move + local_error, 5 * first - second
        end = self._objective.at(self._objective.constraint.retract(base.weights + move))
        return Step(base, end, h, local_error, (start, 2 * move - start), self._cost())


_PRODUCTS = 10  # about what a small step costs


def _inverse(matrix: Array) -> tuple[Array, Array]:
    """The reciprocals of a symmetric matrix's eigenvalues, and its eigenvectors."""
    if not np.isfinite(matrix).all():
        raise TooLong
    values, vectors = np.linalg.eigh(matrix)
    return 1 / values, vectors


class FactoredRodas3(Rodas3):
    def _stiff_rows(self, base: Point) -> tuple[Array, Array]:
        """C and σ. With more samples than weights, fewer rows give the same Cᵀ·diag(σ)·C."""
        objective, size = self._objective, base.weights.size
        rows = objective.sensing.jacobian(base.weights).reshape(-1, size)
        stiffness = np.full(len(rows), 2 / len(rows)) * objective.second_derivatives(
            base.predictions
        )
        rows, stiffness = rows[stiffness != 0], stiffness[stiffness != 0]
        if len(rows) > size:
            reciprocals, vectors = _inverse((rows.T * stiffness) @ rows)
            rows, stiffness = vectors.T, 1 / reciprocals
        rows, signs = rows * np.sqrt(np.abs(stiffness))[:, None], np.where(stiffness < 0, -1.0, 1.0)
        if not isinstance(objective.constraint, Sphere):
            return rows, signs
        normal = objective.constraint.normal(base.weights).ravel()
        length = np.abs(rows).max(initial=0.0) or 1.0  # like the others, which limits rounding
        return np.vstack([rows, length * normal]), np.append(signs, 0.0)

    def _linearise(self, base: Point, shift: float) -> None:
        (m, d), (self._rows, signs) = base.weights.shape, self._stiff_rows(base)
        scales, vectors = _inverse((shift + base.multiplier) * np.eye(d) - base.neg_grad)
        self._resolvent = (vectors * scales) @ vectors.T
        self._responses = (self._rows.reshape(-1, d) @ self._resolvent).reshape(self._rows.shape)
        self._scales, self._vectors = _inverse(np.diag(signs) + self._responses @ self._rows.T)
        # By Sylvester's law of inertia, the whole matrix is positive definite just if this holds.
        if (self._scales < 0).sum() != m * (scales < 0).sum() + (signs < 0).sum():
            raise TooLong

    def _solve(self, right_side: Array, first: bool) -> Array:
        pushes = self._responses @ right_side.ravel()
        reactions = self._vectors @ (self._scales * (pushes @ self._vectors))
        return (right_side - (reactions @ self._rows).reshape(right_side.shape)) @ self._resolvent

    def _cost(self) -> int:
        return _PRODUCTS
