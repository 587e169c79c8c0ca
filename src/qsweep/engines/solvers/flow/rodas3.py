"""Following the flow by linearly implicit steps, which are stable at any length.

The scheme is RODAS3 (Sandu et al., Atmos. Environ. 31, 1997): third order, L-stable, and with
four linear solves a step. All four have the matrix I/(γh) + H, where H is the Hessian in W.
Subclasses say how to solve with it.
"""

import math
from abc import abstractmethod

from qsweep._util.array_types import Array
from qsweep.engines.objectives.objective import Point
from qsweep.engines.solvers.flow.step_control import MatrixFree, Step

GAMMA = 0.5


class TooLong(ArithmeticError):
    """The step's matrix is not positive definite, or rounding keeps it from being solved."""


class Rodas(MatrixFree):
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
            slip = solve(self._force(base, move) + lag - (8 / (3 * h)) * third)
        except TooLong:
            return None
        # The velocities themselves would magnify what is left in the stiff directions.
        move, start = move + slip, 5 * first - second
        end = self._objective.at(self._objective.constraint.retract(base.weights + move))
        return Step(base, end, h, slip, (start, 2 * move - start), self._cost())
