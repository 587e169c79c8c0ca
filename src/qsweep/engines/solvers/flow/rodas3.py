"""Linearly implicit integrators of the gradient flow in NumPy, by the Rosenbrock scheme RODAS3.

RODAS3 has order 3 and is L-stable, so stiffness does not limit a step's length h. Let F = dW/dt be
the velocity of the weights W, H = −∂F/∂W the Hessian, and M = I/(γh) + H with γ = 1/2. A step is

    M·K₁ = F(W)
    M·K₂ = F(W) + 4K₁/h
    M·K₃ = F(W + 2K₁) + (K₁ − K₂)/h
    M·K₄ = F(W + 2K₁ + K₃) + (K₁ − K₂ − 8K₃/3)/h

It ends at W + 2K₁ + K₃ + K₄, and K₄ is the estimate of its error. The class `Rodas3` holds the
scheme, and its subclasses solve the systems: `FactoredRodas3` directly, and `krylov.Krylov` by
conjugate gradients.

Reference: Sandu et al., Atmos. Environ. 31, 1997.
"""

import math
from abc import abstractmethod

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.objectives.constraints import Sphere
from qsweep.engines.objectives.objective import Point
from qsweep.engines.solvers.flow.step_control import Step, StepControl

GAMMA = 0.5  # the scheme's coefficient γ


class TooLong(ArithmeticError):
    """Raised when an implicit step's linear system cannot be solved, so the step must be shorter.

    Either the matrix is not positive definite, or rounding prevents the solve.
    """


class Rodas3(StepControl):
    """The base class of the integrators that take RODAS3 steps. Subclasses solve the systems.

    If the weights are held on a sphere, each step is taken in the tangent plane at its start, and
    its end is projected back onto the sphere.
    """

    # Heuristics. With them, the convergence time of few units is right within about 0.2%.
    tolerances = 1e-2, 2e-3

    @abstractmethod
    def _linearise(self, base: Point, shift: float) -> None:
        """Prepare to solve systems with the matrix shift·I + H, where H is the Hessian at `base`.

        May raise TooLong if the matrix is not positive definite.
        """

    @abstractmethod
    def _solve(self, right_side: Array, first: bool) -> Array:
        """Return the solution V of (shift·I + H)·V = `right_side`, for the prepared Hessian H.

        `first` says whether this is the first of the step's four solves.
        """

    @abstractmethod
    def _cost(self) -> int:
        """Return the cost of the last step, in products with the data."""

    def _velocity(self, base: Point, weights: Array) -> Array:
        """Return the velocity dW/dt at a stage's `weights`, which are near those of `base`."""
        return self._objective.at(weights).velocity

    def _update_sharpness(self, base: Point, rounds: int) -> None:
        """Update the estimate of the sharpness Λ, by only one Lanczos step unless this is a leap.

        Implicit steps are stable at any Λ, and need only its order of magnitude. A leap that stands
        in for descent takes all `rounds` Lanczos steps, because the stability of descent depends on
        Λ.
        """
        self._measure_sharpness(base, rounds if self._for_descent else 1)

    def _stage_velocity(self, base: Point, move: Array) -> Array:
        """Return the velocity at the weights of `base` plus `move`, for a stage's right side.

        Under a constraint, the velocity is expressed in the tangent plane at `base`.
        """
        constraint, reached = self._objective.constraint, base.weights + move
        velocity = self._velocity(base, constraint.retract(reached))
        return constraint.in_plane(base.weights, reached, velocity)

    def _step(self, base: Point, h: float) -> Step | None:
        if not math.isfinite(base.fit.slope):
            return None
        drag = self._objective.constraint.drag(base.multiplier)

        def solve(right_side: Array, first: bool = False) -> Array:
            return self._solve(drag * right_side, first)

        try:
            self._linearise(base, drag / (GAMMA * h))
            first = solve(base.velocity, first=True)
            second = solve(base.velocity + (4 / h) * first)
            coupling = (first - second) / h
            third = solve(self._stage_velocity(base, 2 * first) + coupling)
            move = 2 * first + third
            local_error = solve(self._stage_velocity(base, move) + coupling - (8 / (3 * h)) * third)
        except TooLong:
            return None
        # The slopes for interpolation come from the stages. The velocities at the two ends would
        # magnify what is left of the error in the stiff directions.
        move, start_slope = move + local_error, 5 * first - second
        end = self._objective.at(self._objective.constraint.retract(base.weights + move))
        return Step(base, end, h, local_error, (start_slope, 2 * move - start_slope), self._cost())


# The cost that `FactoredRodas3` reports for any step, in products with the data. It is a rough
# figure for a small problem.
_NOMINAL_PRODUCTS = 10


def _inverse_eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """Return the reciprocals of a symmetric matrix's eigenvalues, and its eigenvectors.

    Raise TooLong if any entry of the matrix is not finite.
    """
    if not np.isfinite(matrix).all():
        raise TooLong
    values, vectors = np.linalg.eigh(matrix)
    return 1 / values, vectors


class FactoredRodas3(Rodas3):
    """The RODAS3 integrator that solves its systems directly, for any loss, sensing or constraint.

    The step's matrix is written as S + Cᵀ·diag(σ)·C:

    - S multiplies each hidden unit by the d × d matrix (shift + μ)·I − G. G is the negative
      gradient of the training loss in the student, and μ is the weight decay or the sphere's
      multiplier.
    - C has a row for each sample: the gradient of the sample's prediction, scaled by the root of
      the size of the loss's second derivative there. σ holds the signs of those derivatives.

    By Woodbury's identity, a solve needs only the inverses of S and of K = diag(σ) + C·S⁻¹·Cᵀ,
    which has a row for each sample. The sphere adds its normal as one more row of C, with σ = 0,
    and so acts as an infinitely stiff sample.
    """

    def _gauss_newton_rows(self, base: Point) -> tuple[Array, Array]:
        """Return C and the signs σ for which Cᵀ·diag(σ)·C is the Hessian's Gauss–Newton part.

        C has a row for each sample. If the samples outnumber the weights, an eigendecomposition
        reduces C to one row for each weight. On the sphere, a last row holds the normal, with
        σ = 0.
        """
        objective, size = self._objective, base.weights.size
        rows, stiffness = objective.gauss_newton(base)
        rows, stiffness = rows[stiffness != 0], stiffness[stiffness != 0]
        if len(rows) > size:
            reciprocals, vectors = _inverse_eigenpairs((rows.T * stiffness) @ rows)
            rows, stiffness = vectors.T, 1 / reciprocals
        rows, signs = rows * np.sqrt(np.abs(stiffness))[:, None], np.where(stiffness < 0, -1.0, 1.0)
        if not isinstance(objective.constraint, Sphere):
            return rows, signs
        normal = objective.constraint.normal(base.weights).ravel()
        # Scale the normal like the other rows, which limits rounding.
        length = np.abs(rows).max(initial=0.0) or 1.0
        return np.vstack([rows, length * normal]), np.append(signs, 0.0)

    def _linearise(self, base: Point, shift: float) -> None:
        (m, d), (self._rows, signs) = base.weights.shape, self._gauss_newton_rows(base)
        reciprocals, vectors = _inverse_eigenpairs(
            (shift + base.multiplier) * np.eye(d) - base.neg_grad
        )
        self._resolvent = (vectors * reciprocals) @ vectors.T
        self._resolved_rows = (self._rows.reshape(-1, d) @ self._resolvent).reshape(
            self._rows.shape
        )
        self._reciprocals, self._vectors = _inverse_eigenpairs(
            np.diag(signs) + self._resolved_rows @ self._rows.T
        )
        # By Sylvester's law of inertia, the whole matrix is positive definite if and only if K has
        # m negative eigenvalues for each one of the d × d matrix, and one for each negative σ.
        if (self._reciprocals < 0).sum() != m * (reciprocals < 0).sum() + (signs < 0).sum():
            raise TooLong

    def _solve(self, right_side: Array, first: bool) -> Array:
        projections = self._resolved_rows @ right_side.ravel()
        multipliers = self._vectors @ (self._reciprocals * (projections @ self._vectors))
        return (right_side - (multipliers @ self._rows).reshape(right_side.shape)) @ self._resolvent

    def _cost(self) -> int:
        return _NOMINAL_PRODUCTS
