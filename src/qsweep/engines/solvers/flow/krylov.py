"""Conjugate gradients for (shift + Hessian)·V = B, on the weights of few units.

The stages of one step share their matrix, and have much of their right sides in common. So every
direction is kept: a later stage starts from its best combination of them, and adds conjugate ones.

Implicit steps for few units, whose system, of size md, is never formed.

Conjugate gradients solve it from products, and a step's four solves share their directions.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from qsweep._jit.aligned_arrays import allocate
from qsweep._jit.compiler import Kernel, helper
from qsweep._jit.linalg import add_rows, inner, norm_squared, put_rows
from qsweep._jit.struct_references import Reference
from qsweep._util.array_types import Array
from qsweep.engines.flop_counts import Size
from qsweep.engines.objectives.few_units import FewUnits, FewUnitsPoint
from qsweep.engines.objectives.few_units_kernels import Curvature, Pass, bend
from qsweep.engines.objectives.few_units_products import Hessian
from qsweep.engines.objectives.objective import Point
from qsweep.engines.solvers.flow.rodas3 import GAMMA, Rodas3, TooLong
from qsweep.engines.solvers.flow.step_control import Step
from qsweep.engines.state import stopping
from qsweep.engines.state.task import Task

SOLVED, FAILED = range(2)
# Rounding leaves some of the residual along the kept directions, where no new one can reach it.
_REVISIT = 16  # iterations
_PROGRESS = [
    ("shift", "f8"),
    ("target", "f8"),  # for the residual's squared size, as the preconditioner measures it
    ("kept", "i8"),  # directions
    ("products", "i8"),
]


class System(NamedTuple):
    """The preconditioner is diagonal once the units are turned."""

    progress: np.ndarray  # one _PROGRESS record
    turn: Array  # m × m
    diagonal: Array  # the rest is m × d, like W
    normal: Array  # a unit vector to which all is held orthogonal, or zeros
    residual: Array  # B, to begin with
    solution: Array
    turned: Array  # scratch
    directions: Array  # a stack, each with a product of 1 with its image
    images: Array

    @classmethod
    def build(cls, m: int, d: int, room: int) -> "System":
        """Once there is no `room` for more directions, each new one replaces the last."""
        rows = dict.fromkeys(["diagonal", "normal", "residual", "solution", "turned"], (m, d))
        kept = dict.fromkeys(["directions", "images"], (room, m, d))
        return cls(np.zeros(1, _PROGRESS), **allocate(turn=(m, m), **rows, **kept))


@helper
def _hold(s: System, rows: Array) -> None:
    add_rows(rows, -inner(rows, s.normal), s.normal)


@helper
def _mix(out: Array, mixing: Array, rows: Array) -> None:
    for a in range(len(out)):
        put_rows(out[a], mixing[a, 0], rows[0])
        for b in range(1, len(out)):
            add_rows(out[a], mixing[a, b], rows[b])


@helper
def _precondition(s: System, out: Array) -> None:
    _mix(s.turned, s.turn.T, s.residual)
    for a in range(len(out)):
        for j in range(out.shape[1]):
            s.turned[a, j] /= s.diagonal[a, j]
    _mix(out, s.turn, s.turned)
    _hold(s, out)


@helper
def _follow(s: System, k: int) -> None:
    share = inner(s.directions[k], s.residual)
    add_rows(s.solution, share, s.directions[k])
    add_rows(s.residual, -share, s.images[k])


@Kernel
def solve(s: System, p: Pass, c: Curvature, tolerance: float) -> int:
    """FAILED if the matrix is not positive definite, or rounding keeps the target out of reach.

    A `tolerance`, relative to this right side, raises the target for it and those that follow.
    """
    progress, direction, image = s.progress[0], p.given, p.result
    put_rows(s.solution, 0.0, s.normal)
    _hold(s, s.residual)
    for attempt in range(3 * direction.size):
        for k in range(0 if attempt % _REVISIT else progress.kept):
            _follow(s, k)
        _precondition(s, direction)
        left = inner(s.residual, direction)
        if attempt == 0:
            progress.target += tolerance**2 * left
        if left <= progress.target:
            add_rows(s.solution, 1.0, direction)  # which needs no product
            return SOLVED
        for k in range(progress.kept):
            add_rows(direction, -inner(s.images[k], direction), s.directions[k])
        _hold(s, direction)  # again, or rounding would grow from one direction to the next
        put_rows(direction, norm_squared(direction) ** -0.5, direction)
        bend(p, c, 0.0)
        progress.products += 1
        add_rows(image, progress.shift, direction)
        _hold(s, image)
        curvature, slot = inner(direction, image), min(progress.kept, len(s.images) - 1)
        if not curvature > 0:
            break
        put_rows(s.directions[slot], curvature**-0.5, direction)
        put_rows(s.images[slot], curvature**-0.5, image)
        progress.kept = slot + 1
        _follow(s, slot)
    return FAILED


SOLVED_WITHIN = 3e-3  # of the first stage's right side
# Products are in single precision while a step is at most this long, in units of 1/Λ.
ROUGH_REACH = 1e7
_SLOPE_SHARE = 0.3  # of the slopes' size, that the preconditioner takes for G's


class Krylov(Rodas3):
    _objective: FewUnits

    def __init__(self, task: Task, progress: np.ndarray, for_descent: bool, price: float) -> None:
        super().__init__(task, progress, for_descent, price)
        (m, d), inputs = task.weights.shape, self._objective.sensing.inputs
        self._size = Size.of(task.instance._ensemble)._replace(few_units=m)
        room = self._size.directions(len(inputs))
        self._system = System.build(m, d, room)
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
        assert isinstance(base, FewUnitsPoint)
        objective, system, held = self._objective, self._system, base.multiplier
        second_derivatives = objective.second_derivatives(base.predictions)
        stiffness = self._hessian.fill(
            base.weights, base.activations, base.slopes, second_derivatives
        )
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
        if solve(*parts, SOLVED_WITHIN * first) == FAILED:
            raise TooLong
        return self._system.solution.copy()

    def _velocity(self, base: Point, weights: Array) -> Array:
        """That of the square loss comes from its change, for which a rough pass will do."""
        if not self._objective.is_square:
            return super()._velocity(base, weights)
        change = self._hessian.response(self._pass, weights - base.weights, finite=True)
        return self._objective.constraint.velocity(weights, base.neg_weight_grad - change)

    def _cost(self) -> int:
        return 4 + int(self._system.progress["products"][0])
