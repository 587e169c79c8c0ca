"""Following the flow of few units by implicit steps whose system, of size md, is never formed.

The scheme is RODAS3 (Sandu et al., Atmos. Environ. 31, 1997): third order, L-stable, and with
four linear solves a step, which conjugate gradients share.
"""

import math

import numpy as np
from scipy.linalg import lapack

from qsweep.engines import stopping
from qsweep.engines.few_units import FewUnits, ThinPoint
from qsweep.engines.kernels import conjugate
from qsweep.engines.methods.matrix_free import MatrixFree, Step
from qsweep.engines.native.references import Reference
from qsweep.engines.objective import Point
from qsweep.engines.sensing.thin import Hessian
from qsweep.engines.solvers import Size
from qsweep.engines.task import Task
from qsweep.model.losses import Array

GAMMA = 0.5
SOLVED_WITHIN = 3e-3  # of the first stage's right side
# Products are in single precision while a step is at most this long, in units of 1/Λ.
ROUGH_REACH = 1e7
_SLOPE_SHARE = 0.3  # of the slopes' size, that the preconditioner takes for G's


class _Unsolved(ArithmeticError):
    """The step is too long."""


class Krylov(MatrixFree):
    tolerances = 1e-2, 2e-3
    _objective: FewUnits

    def __init__(self, task: Task, progress: np.ndarray, for_descent: bool, price: float) -> None:
        super().__init__(task, progress, for_descent, price)
        (m, d), inputs = task.weights.shape, self._objective.sensing.inputs
        self._size = Size.of(task.instance._ensemble)._replace(few_units=m)
        room = self._size.directions(len(inputs))
        self._system = conjugate.System.build(m, d, room)
        self._hessian = Hessian((m, d), len(inputs))
        self._reference, self._products = Reference(self._system), self._objective.products_for(m)
        self._variances = np.einsum("kj,kj->j", inputs, inputs) / len(inputs)
        self._variance = float(self._variances.mean())
        self._least = (1e-16 * stopping.label_size(task.limits)) ** 2

    def _probe(self, base: Point, rounds: int) -> None:
        """These steps are stable at any Λ. Only descent needs more than its order."""
        super()._probe(base, rounds if self._for_descent else 1)

    def _is_costly(self, step: Step) -> bool:
        """Accuracy limits factored steps too. One does for about two of these, and for more where
        these have become very short."""
        cost = self._size.solving_passes(self._task.instance.n, step.products)
        return bool(cost * max(2, self._task.time / (30 * step.length)) > self._price)

    def _linearise(self, base: ThinPoint, h: float) -> None:
        """Of the flow in the plane that touches the constraint at the base."""
        objective, system, held = self._objective, self._system, base.multiplier
        bends = objective.bends(base.predictions)
        stiffness = self._hessian.fill(base.weights, base.activations, base.slopes, bends)
        self._drag = objective.constraint.drag(held)
        shift = self._drag / (GAMMA * h)
        values, system.turn[:], _ = lapack.dsyev(stiffness)
        sizes = np.abs(values[:, None]) + _SLOPE_SHARE * base.fit.slope
        system.diagonal[:] = sizes * self._variances + (shift + max(held, 0.0))
        system.normal[:] = objective.constraint.normal(base.weights)
        system.progress[0] = shift + held, self._least, 0, 0
        rough = h * values[-1] * self._variance < ROUGH_REACH
        self._pass = self._products.single if rough else self._products.double

    def _solve(self, force: Array, tolerance: float = 0.0) -> Array:
        np.multiply(force, self._drag, out=self._system.residual)
        parts = self._reference, self._pass.reference, self._hessian.reference
        if conjugate.solve(*parts, tolerance) == conjugate.FAILED:
            raise _Unsolved
        return self._system.solution.copy()

    def _force(self, base: Point, move: Array) -> Array:
        """At a stage. The square loss's comes from its change, for which a rough pass will do."""
        objective, constraint = self._objective, self._objective.constraint
        reached = base.weights + move
        weights = constraint.retract(reached)
        if objective.is_square:
            change = self._hessian.response(self._pass, weights - base.weights, finite=True)
            velocity = constraint.velocity(weights, base.pull - change)
        else:
            velocity = objective.at(weights).velocity
        return constraint.in_plane(base.weights, reached, velocity)

    def _step(self, base: Point, h: float) -> Step | None:
        assert isinstance(base, ThinPoint)
        if not math.isfinite(base.fit.slope):
            return None
        self._linearise(base, h)
        try:
            first = self._solve(base.velocity, SOLVED_WITHIN)
            second = self._solve(base.velocity + (4 / h) * first)
            lag = (first - second) / h
            third = self._solve(self._force(base, 2 * first) + lag)
            move = 2 * first + third
            slip = self._solve(self._force(base, move) + lag - (8 / (3 * h)) * third)
        except _Unsolved:
            return None
        # The velocities themselves would magnify what is left in the stiff directions.
        move, start = move + slip, 5 * first - second
        end = self._objective.at(self._objective.constraint.retract(base.weights + move))
        products = 4 + int(self._system.progress["products"][0])
        return Step(base, end, h, slip, (start, 2 * move - start), products)
