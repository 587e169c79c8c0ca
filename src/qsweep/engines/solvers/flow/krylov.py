"""A matrix-free implicit integrator of the gradient flow, for students of few hidden units.

The scheme is RODAS3, whose formulas are in `rodas3` (Sandu et al., Atmos. Environ. 31, 1997). A
step solves four systems

    (shift·I + H)·V = B,

where H is the Hessian in the m × d weights W, and V and B are shaped like W. The matrix, of size
md, is never formed. Preconditioned conjugate gradients (Hestenes and Stiefel, J. Res. Natl. Bur.
Stand. 49, 1952) solve the systems from products with H.

The four systems share their matrix, and have similar right sides. So the search directions are
kept. A later solve starts from the best combination of the kept directions, and adds new directions
that are conjugate to them.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from qsweep._jit.aligned_arrays import allocate
from qsweep._jit.compiler import Kernel, helper
from qsweep._jit.linalg import add_rows, inner, norm_squared, scaled_copy
from qsweep._jit.struct_references import Reference
from qsweep._util.array_types import Array
from qsweep.engines.objectives.few_units_kernels import Curvature, Pass, bend
from qsweep.engines.objectives.few_units_objective import FewUnits, FewUnitsPoint
from qsweep.engines.objectives.few_units_products import Hessian
from qsweep.engines.objectives.objective import Point
from qsweep.engines.solvers.flow.rodas3 import GAMMA, Rodas3, TooLong
from qsweep.engines.solvers.flow.step_control import Step
from qsweep.engines.state import stopping
from qsweep.engines.state.training_task import Task

SOLVED, FAILED = range(2)
# Rounding leaves some of the residual along the kept directions, where no new direction can reach
# it. So the solve minimises along all kept directions again after every this many iterations. The
# value is a heuristic, which trades that extra work against stalling.
_REVISIT_EVERY = 16
_PROGRESS = [
    ("shift", "f8"),  # the multiple of the identity in the matrix, with the weight decay
    ("target", "f8"),  # a solve ends once the residual's preconditioned squared norm is this small
    ("kept", "i8"),  # the number of search directions that are stored
    ("products", "i8"),  # the number of products with the Hessian in this step so far
]


class System(NamedTuple):
    """The workspace of conjugate gradients: preconditioner, residual, solution and directions.

    The preconditioner rotates the m hidden units, divides each entry by `diagonal`, and rotates
    back. It takes out the spread of the student's eigenvalues and of the inputs' variances.
    """

    progress: np.ndarray  # one _PROGRESS record
    rotation: Array  # m × m and orthogonal
    diagonal: Array  # m × d like the weights, as are the arrays below
    normal: Array  # the sphere's unit normal, to which all vectors stay orthogonal, or zeros
    residual: Array  # the caller puts the right side B here before a solve
    solution: Array
    rotated: Array  # scratch
    directions: Array  # a stack of search directions p, each scaled so that pᵀ·matrix·p = 1
    images: Array  # the matrix times each direction

    @classmethod
    def build(cls, m: int, d: int, room: int) -> "System":
        """Allocate a zeroed workspace for m × d weights, which can store `room` search directions.

        Once the store is full, each new direction replaces the most recent one.
        """
        rows = dict.fromkeys(["diagonal", "normal", "residual", "solution", "rotated"], (m, d))
        kept = dict.fromkeys(["directions", "images"], (room, m, d))
        return cls(np.zeros(1, _PROGRESS), **allocate(rotation=(m, m), **rows, **kept))


@helper
def _remove_normal(system: System, rows: Array) -> None:
    """Remove from `rows`, in place, their component along the constraint's normal, if any."""
    add_rows(rows, -inner(rows, system.normal), system.normal)


@helper
def _mix_rows(out: Array, mixing: Array, rows: Array) -> None:
    """Set `out` to the matrix product mixing·rows, for a square `mixing`. No padding is needed."""
    for a in range(len(out)):
        scaled_copy(out[a], mixing[a, 0], rows[0])
        for b in range(1, len(out)):
            add_rows(out[a], mixing[a, b], rows[b])


@helper
def _precondition(system: System, out: Array) -> None:
    """Set `out` to the preconditioned residual, made orthogonal to the constraint's normal."""
    _mix_rows(system.rotated, system.rotation.T, system.residual)
    for a in range(len(out)):
        for j in range(out.shape[1]):
            system.rotated[a, j] /= system.diagonal[a, j]
    _mix_rows(out, system.rotation, system.rotated)
    _remove_normal(system, out)


@helper
def _minimise_along(system: System, k: int) -> None:
    """Take the exact line-search step along stored direction k, updating solution and residual."""
    step_length = inner(system.directions[k], system.residual)
    add_rows(system.solution, step_length, system.directions[k])
    add_rows(system.residual, -step_length, system.images[k])


@Kernel
def solve(system: System, data_pass: Pass, hessian: Curvature, tolerance: float) -> int:
    """Solve (shift·I + H)·V = B by preconditioned conjugate gradients, reusing stored directions.

    Return SOLVED, with V in `system.solution`. Return FAILED if the matrix is not positive
    definite, or if rounding keeps the residual above its target.

    Args:
        system: The workspace, with the right side B in its `residual`.
        data_pass: The inputs and buffers for a product with the data.
        hessian: The Hessian H at the start of the step.
        tolerance: The residual allowed, relative to this right side. It is added to the stored
            target, so later solves keep the same absolute accuracy if they pass 0.
    """
    progress, direction, image = system.progress[0], data_pass.given, data_pass.result
    scaled_copy(system.solution, 0.0, system.normal)
    _remove_normal(system, system.residual)
    for iteration in range(3 * direction.size):
        for k in range(0 if iteration % _REVISIT_EVERY else progress.kept):
            _minimise_along(system, k)
        _precondition(system, direction)
        squared_residual = inner(system.residual, direction)
        if iteration == 0:
            progress.target += tolerance**2 * squared_residual
        if squared_residual <= progress.target:
            add_rows(system.solution, 1.0, direction)  # a last correction, which needs no product
            return SOLVED
        for k in range(progress.kept):
            add_rows(direction, -inner(system.images[k], direction), system.directions[k])
        _remove_normal(system, direction)  # again, or rounding would grow with each direction
        scaled_copy(direction, norm_squared(direction) ** -0.5, direction)
        bend(data_pass, hessian, 0.0)
        progress.products += 1
        add_rows(image, progress.shift, direction)
        _remove_normal(system, image)
        direction_curvature, slot = (
            inner(direction, image),
            min(progress.kept, len(system.images) - 1),
        )
        if not direction_curvature > 0:
            break
        scaled_copy(system.directions[slot], direction_curvature**-0.5, direction)
        scaled_copy(system.images[slot], direction_curvature**-0.5, image)
        progress.kept = slot + 1
        _minimise_along(system, slot)
    return FAILED


# The residual that a step's solves may leave, relative to the right side of its first solve. The
# value is a heuristic: a smaller one costs more products, and a larger one adds to the step's
# error.
SOLVED_WITHIN = 3e-3
# Products are taken in single precision while hΛ is below this, for the step's length h and the
# Hessian's top eigenvalue Λ. hΛ is about the system's condition number, and 10⁷ is about the
# reciprocal of single precision's rounding error.
ROUGH_REACH = 1e7
# The preconditioner takes the size of the negative gradient G to be this fraction of the root mean
# square of the loss's slopes. The value is a heuristic, which affects how fast the solves converge.
_SLOPE_SHARE = 0.3


class Krylov(Rodas3):
    """The RODAS3 integrator for few hidden units, which solves its systems by conjugate gradients.

    It needs only products with the data, and forms no d × d matrix. Its arguments are those of
    `StepControl`.
    """

    _objective: FewUnits

    def __init__(self, task: Task, progress: np.ndarray, for_descent: bool, price: float) -> None:
        super().__init__(task, progress, for_descent, price)
        (m, d), inputs = task.weights.shape, self._objective.sensing.inputs
        self._size = task.costs
        room = self._size.directions(len(inputs))
        self._system = System.build(m, d, room)
        self._hessian = Hessian((m, d), len(inputs))
        self._reference, self._products = Reference(self._system), self._objective.products_for(m)
        self._variances = np.einsum("kj,kj->j", inputs, inputs) / len(inputs)
        self._variance = float(self._variances.mean())
        self._least_target = (1e-16 * stopping.label_size(task.limits)) ** 2

    def _is_costly(self, step: Step) -> bool:
        """Return whether steps that factor a matrix would be cheaper than more steps like this.

        Accuracy limits the length of factoring steps too. One of them is taken to replace two
        conjugate-gradient steps, or as many as advance the time t by t/30 if that is more.
        """
        cost = self._size.solving_passes(self._task.instance.n, step.products)
        return bool(cost * max(2, self._task.time / (30 * step.length)) > self._price)

    def _linearise(self, base: Point, shift: float) -> None:
        assert isinstance(base, FewUnitsPoint)
        objective, system, multiplier = self._objective, self._system, base.multiplier
        second_derivatives = objective.second_derivatives(base.predictions)
        stiffness = self._hessian.fill(
            base.weights, base.activations, base.slopes, second_derivatives
        )
        values, system.rotation[:], _ = lapack.dsyev(stiffness)
        sizes = np.abs(values[:, None]) + _SLOPE_SHARE * base.fit.slope
        system.diagonal[:] = sizes * self._variances + (shift + np.maximum(multiplier, 0.0))
        system.normal[:] = objective.constraint.normal(base.weights)
        system.progress[0] = shift + multiplier, self._least_target, 0, 0
        rough = values[-1] * self._variance < ROUGH_REACH * GAMMA * shift
        self._pass = self._products.single if rough else self._products.double

    def _solve(self, right_side: Array, first: bool) -> Array:
        self._system.residual[:] = right_side
        parts = self._reference, self._pass.reference, self._hessian.reference
        if solve(*parts, SOLVED_WITHIN * first) == FAILED:
            raise TooLong
        return self._system.solution.copy()

    def _velocity(self, base: Point, weights: Array) -> Array:
        """Return the velocity dW/dt at a stage's `weights`, which are near those of `base`.

        For the square loss, only the change from `base` is computed, and single precision is often
        enough for that change.
        """
        if not self._objective.is_square:
            return super()._velocity(base, weights)
        change = self._hessian.response(self._pass, weights - base.weights, finite=True)
        return self._objective.constraint.velocity(weights, base.neg_weight_grad - change)

    def _cost(self) -> int:
        return 4 + int(self._system.progress["products"][0])
