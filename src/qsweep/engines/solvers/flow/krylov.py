"""Implicit steps for few units, whose system, of size md, is never formed.

Conjugate gradients solve it from products, and a step's four solves share their directions.
"""

import numpy as np
from scipy.linalg import lapack

from qsweep._jit.struct_references import Reference
from qsweep._util.array_types import Array
from qsweep.engines.flop_counts import Size
from qsweep.engines.objectives.few_units import FewUnits, ThinPoint
from qsweep.engines.objectives.few_units_products import Hessian
from qsweep.engines.objectives.objective import Point
from qsweep.engines.solvers.flow import conjugate_gradients
from qsweep.engines.solvers.flow.rodas3 import GAMMA, Rodas, TooLong
from qsweep.engines.solvers.flow.step_control import Step
from qsweep.engines.state import stopping
from qsweep.engines.state.task import Task

SOLVED_WITHIN = 3e-3  # of the first stage's right side
# Products are in single precision while a step is at most this long, in units of 1/Λ.
ROUGH_REACH = 1e7
_SLOPE_SHARE = 0.3  # of the slopes' size, that the preconditioner takes for G's


class Krylov(Rodas):
    _objective: FewUnits

    def __init__(self, task: Task, progress: np.ndarray, for_descent: bool, price: float) -> None:
        super().__init__(task, progress, for_descent, price)
        (m, d), inputs = task.weights.shape, self._objective.sensing.inputs
        self._size = Size.of(task.instance._ensemble)._replace(few_units=m)
        room = self._size.directions(len(inputs))
        self._system = conjugate_gradients.System.build(m, d, room)
        self._hessian = Hessian((m, d), len(inputs))
        self._reference, self._products = Reference(self._system), self._objective.products_for(m)
        self._variances = np.einsum("kj,kj->j", inputs, inputs) / len(inputs)
        self._variance = float(self._variances.mean())
        self._least = (1e-16 * stopping.label_size(task.limits)) ** 2

    def _is_costly(self, step: Step) -> bool:
        """Accuracy limits factored steps too. One does for about two of these, and for more where
        these have become very short."""
        cost = self._size.solving_passes(self._task.instance.n, step.products)
        return bool(cost * max(2, self._task.time / (30 * step.length)) > self._price)

    def _linearise(self, base: Point, shift: float) -> None:
        assert isinstance(base, ThinPoint)
        objective, system, held = self._objective, self._system, base.multiplier
        bends = objective.bends(base.predictions)
        stiffness = self._hessian.fill(base.weights, base.activations, base.slopes, bends)
        values, system.turn[:], _ = lapack.dsyev(stiffness)
        sizes = np.abs(values[:, None]) + _SLOPE_SHARE * base.fit.slope
        system.diagonal[:] = sizes * self._variances + (shift + np.maximum(held, 0.0))
        system.normal[:] = objective.constraint.normal(base.weights)
        system.progress[0] = shift + held, self._least, 0, 0
        rough = values[-1] * self._variance < ROUGH_REACH * GAMMA * shift
        self._pass = self._products.single if rough else self._products.double

    def _solve(self, right_side: Array, first: bool) -> Array:
        self._system.residual[:] = right_side
        parts = self._reference, self._pass.reference, self._hessian.reference
        if conjugate_gradients.solve(*parts, SOLVED_WITHIN * first) == conjugate_gradients.FAILED:
            raise TooLong
        return self._system.solution.copy()

    def _velocity(self, base: Point, weights: Array) -> Array:
        """That of the square loss comes from its change, for which a rough pass will do."""
        if not self._objective.is_square:
            return super()._velocity(base, weights)
        change = self._hessian.response(self._pass, weights - base.weights, finite=True)
        return self._objective.constraint.velocity(weights, base.pull - change)

    def _cost(self) -> int:
        return 4 + int(self._system.progress["products"][0])
