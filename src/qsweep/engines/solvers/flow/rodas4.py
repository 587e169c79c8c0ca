"""One compiled step of RODAS4, the stiff Rosenbrock scheme of order 4, on the gradient flow.

The flow is solved as a differential-algebraic system. Its unknowns are the weights W and the dual
vector u, which carries the residuals; `residual_variables` defines u, spread, measure, offset and
R. Within a step, the independent variable is a logarithmic clock s, with dt/ds = g = exp(ρs):

    dW/ds = W·(spread(u) − λg),        0 = measure(A* − WᵀW) + offset − R·u/g.

A* is the teacher and λ is the weight decay. In these equations u includes the factor g. Carrying u
as an unknown keeps the stiffness from magnifying a stage's small error in W, so the steps go on
growing at any time t. With the clock rate ρ = 1/t, the power laws of the slow tail become gentle
exponentials, and u is nearly constant.

Write the system as D·dy/ds = f(s, y), where y = (W, u), D is 1 on W and 0 on u, and J = ∂f/∂y. A
step of length h solves for six stages K_i:

    (D/(γh) − J)·K_i = f(α_i·h, y + Σ_j a_ij·K_j) + D·Σ_j c_ij·K_j/h + γ_i·h·∂f/∂s.

It ends at the last stage's argument plus K₆, and K₆ is the estimate of its error. Eliminating W by
the resolvent M = (I/(γh) − G + λ)⁻¹, where G = spread(u) is the negative gradient, leaves one
symmetric system of the size of u. A "point" here is one flat vector that packs W, G and u.

Reference: Hairer and Wanner, Solving ODEs II, section VI.4.
"""

import math
from typing import NamedTuple

import numpy as np

from qsweep._jit import linalg
from qsweep._jit.aligned_arrays import padded
from qsweep._jit.compiler import helper, inline
from qsweep._jit.linalg import matmul
from qsweep._jit.simd import as_matrix
from qsweep._jit.workspace import Workspace
from qsweep._util.array_types import Array
from qsweep.engines.solvers.flow import residual_variables
from qsweep.engines.solvers.flow.residual_variables import DualSpace
from qsweep.engines.state.kernel_data_and_losses import Problem, teacher_minus_student, velocity

# The published coefficients of RODAS4. In the formula above, GAMMA is γ, _A holds a_ij, _C holds
# c_ij, _NODES holds α_i and _DRIFTS holds γ_i.
GAMMA = 0.25
_A5 = [1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950]
_A = np.array(
    [
        [0, 0, 0, 0, 0],
        [1.544, 0, 0, 0, 0],
        [0.9466785280815826, 0.2557011698983284, 0, 0, 0],
        [3.314825187068521, 2.896124015972201, 0.9986419139977817, 0, 0],
        [*_A5, 0],
        [*_A5, 1],
    ]
)
_C = np.array(
    [
        [0, 0, 0, 0, 0],
        [-5.6688, 0, 0, 0, 0],
        [-2.430093356833875, -0.2063599157091915, 0, 0, 0],
        [-0.1073529058151375, -9.594562251023355, -20.47028614809616, 0, 0],
        [7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160, 0],
        [
            *[8.083246795921522, -7.981132988064893, -31.52159432874371],
            *[16.31930543123136, -6.058818238834054],
        ],
    ]
)
_NODES = np.array([0, 0.386, 0.21, 0.63, 1, 1])
_DRIFTS = np.array([0.25, -0.1043, 0.1035, -0.0362, 0, 0])
# The dense output, with the rows b₀, b₁ and b₂. The solution at the fraction θ of a step is the
# start plus the stages, weighted by θ·(b₀ + (1 − θ)(b₁ + θ·b₂)).
_DENSE = np.array(
    [
        [*_A5, 1, 1],
        [
            *[10.12623508344586, -7.487995877610167, -34.80091861555747],
            *[-7.992771707568823, 1.025137723295662, 0],
        ],
        [
            *[-0.6762803392801253, 6.087714651680015, 16.43084320892478],
            *[24.76722511418386, -6.594389125716872, 0],
        ],
    ]
)


class Rodas4(NamedTuple):
    """The workspace of a RODAS4 step: its start and end, its stages and its factored matrices."""

    m: int  # the number of hidden units, without padding
    weight_decay: float
    teacher: Array
    space: DualSpace
    start: Array  # the point at which the step begins
    point: Array  # a stage's argument during a step, and the step's end afterwards
    stages: Array  # one row for each stage; the last row is also the error estimate
    resolvent: Array  # M
    system: Array  # the reduced system for u, as factored by `linalg.factor`
    pivots: Array  # the pivots of that factorisation
    # Scratch
    force: Array  # shaped like W
    difference: Array
    correction: Array

    @classmethod
    def build(cls, problem: Problem, space: DualSpace, workspace: Workspace) -> "Rodas4":
        """Allocate the arrays of a problem's steps, with a dual vector from this `space`."""
        m, d, size = padded(problem.m), padded(problem.d), len(space.offset)
        length = m * d + d * d + size
        arrays = workspace.allocate(
            start=(length,),
            point=(length,),
            stages=(len(_NODES), length),
            resolvent=(d, d),
            system=(size, size),
            pivots=(6, size),
            force=(m, d),
            difference=(d, d),
            correction=(length,),
        )
        return cls(
            m=problem.m,
            weight_decay=problem.weight_decay,
            teacher=problem.teacher,
            space=space,
            **arrays,
        )


@inline
def unpack(point: Array, like: Array) -> tuple[Array, Array, Array]:
    """Return views of the weights, the negative gradient and the dual vector in a packed `point`.

    `like` is any array with the shape of the padded weights.
    """
    m, d = like.shape
    split = m * d + d * d
    return as_matrix(point, m, d), as_matrix(point[m * d :], d, d), point[split:]


@helper
def linearise(rodas: Rodas4, point: Array, h: float) -> bool:
    """Factor the matrix of a step of length h, with the Jacobian taken at `point`.

    The matrix is I/(γh) − Jacobian, and its factors are stored in the workspace `rodas`. Return
    whether it is positive definite. If it is not, the step must be shortened.
    """
    weights, neg_grad, _ = unpack(point, rodas.force)
    linalg.shifted(
        rodas.resolvent, neg_grad, scale=-1.0, shift=1 / (GAMMA * h) + rodas.weight_decay
    )
    negative = linalg.invert(rodas.resolvent)
    if negative and rodas.m == rodas.space.d:
        return False
    residual_variables.form_implicit_system(rodas.space, weights, rodas.resolvent, out=rodas.system)
    # Near a narrow student's local minimum, M is indefinite although the whole matrix is positive
    # definite. By Sylvester's law of inertia, the reduced system then has m negative eigenvalues
    # for each negative eigenvalue of M.
    return linalg.factor(rodas.system, rodas.pivots, negative == 0) == rodas.m * negative


@helper
def _solve_reduced(rodas: Rodas4, weights: Array, out: Array) -> None:
    """Solve the factored reduced system for the dual vector, and back-substitute for the weights.

    `out` is a packed point whose dual part holds the right side. That part becomes the solution u,
    the gradient part becomes G = spread(u), and weights·G·resolvent is added to the weights part.
    """
    move, neg_grad, dual = unpack(out, weights)
    linalg.solve(rodas.system, rodas.pivots, dual)
    residual_variables.spread(rodas.space, dual, neg_grad)
    matmul(rodas.force, weights, neg_grad, alpha=1.0, beta=0.0)
    matmul(move, rodas.force, rodas.resolvent, alpha=1.0, beta=1.0)


@helper
def step(rodas: Rodas4, h: float, clock_rate: float) -> None:
    """Take one RODAS4 step of length h from `rodas.start`, and leave its end in `rodas.point`.

    `linearise` must have been called at the start, with the same h. The length is measured on the
    step's clock s, for which dt/ds = exp(clock_rate·s). The end's gradient and dual vector still
    include the factor dt/ds, which `interpolate` removes.
    """
    base, _, base_dual = unpack(rodas.start, rodas.force)
    weights, neg_grad, dual = unpack(rodas.point, base)
    for i in range(len(_NODES)):
        linalg.copy(rodas.point, rodas.start)
        for j in range(i):
            linalg.add(rodas.point, _A[i, j], rodas.stages[j])
        clock_speed, drift = math.exp(clock_rate * _NODES[i] * h), _DRIFTS[i] * h * clock_rate
        move, _, right_side = unpack(rodas.stages[i], base)

        velocity(weights, neg_grad, rodas.weight_decay * clock_speed, out=rodas.force)
        linalg.add(rodas.force, -drift * rodas.weight_decay, base)
        for j in range(i):
            linalg.add(rodas.force, _C[i, j] / h, rodas.stages[j])
        matmul(move, rodas.force, rodas.resolvent, alpha=1.0, beta=0.0)

        teacher_minus_student(rodas.teacher, weights, rodas.difference)
        matmul(rodas.difference, base.T, move, alpha=-2.0, beta=1.0)
        linalg.add(dual, -drift * clock_speed, base_dual)  # γ_i is 0 in the last two stages
        residual_variables.constraint_residual(
            rodas.space, rodas.difference, dual, weight=1 / clock_speed, out=right_side
        )
        _solve_reduced(rodas, base, rodas.stages[i])
    linalg.add(rodas.point, 1.0, rodas.stages[-1])


@helper
def interpolate(rodas: Rodas4, theta: float, clock_speed: float) -> None:
    """Set `rodas.point` to the solution at the fraction `theta` of the last step.

    The gradient and the dual vector are divided by `clock_speed`. Pass dt/ds at `theta`, the rate
    of time on the step's clock, to get their true values.
    """
    linalg.copy(rodas.point, rodas.start)
    for j in range(len(_NODES)):
        weight = theta * (_DENSE[0, j] + (1 - theta) * (_DENSE[1, j] + theta * _DENSE[2, j]))
        linalg.add(rodas.point, weight, rodas.stages[j])
    duals = rodas.point[rodas.force.size :]
    shrink = 1 / clock_speed
    for k in range(len(duals)):
        duals[k] *= shrink


@helper
def reconcile(rodas: Rodas4) -> None:
    """Correct the weights in `rodas.point`, so that their residuals match its dual vector.

    A step is accurate relative to the root of the population loss, which can be far above the true
    residuals. Three Newton iterations remove the mismatch, with the matrix that `linearise` last
    factored.
    """
    weights, _, dual = unpack(rodas.point, rodas.force)
    move, _, right_side = unpack(rodas.correction, weights)
    for _round in range(3):
        teacher_minus_student(rodas.teacher, weights, rodas.difference)
        residual_variables.constraint_residual(
            rodas.space, rodas.difference, dual, weight=1.0, out=right_side
        )
        for k in range(move.size):
            rodas.correction[k] = 0.0
        _solve_reduced(rodas, weights, rodas.correction)
        linalg.add(weights, 1.0, move)
