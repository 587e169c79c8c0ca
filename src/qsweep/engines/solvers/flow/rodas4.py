"""One step of the stiff solver: RODAS4 (Hairer and Wanner, Solving ODEs II, section VI.4).

The flow is solved as a differential-algebraic system in the weights and the dual vector u of
`dual_space`, on a clock s that runs as dt/ds = g = exp(ρs) within the step:

    dW/ds = W·(spread(u) − λg),        0 = measure(A* − WᵀW) + offset − R·u/g.

Carrying u as an unknown keeps a stage's small error in W from being magnified by the
stiffness, so steps go on growing at any t. With ρ = 1/t, the power laws of the slow tail
become gentle exponentials and u is nearly constant.

Eliminating W with M = (I/(γh) − G + λ)⁻¹ leaves one symmetric system, of the size of u.
A point of the solver is one vector that packs W, G = spread(u) and u.
"""

import math
from typing import NamedTuple

import numpy as np

from qsweep._jit import linalg
from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._jit.compiler import helper, inline
from qsweep._jit.linalg import matmul
from qsweep._jit.simd import as_matrix
from qsweep._util.array_types import Array
from qsweep.engines.solvers.flow import dual_space
from qsweep.engines.solvers.flow.dual_space import DualSpace
from qsweep.engines.state.compiled_problem import Problem, shortfall, velocity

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
# The solution at θ ∈ [0, 1] of a step weighs the stages by θ·(b₀ + (1 − θ)(b₁ + θ·b₂)).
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
    m: int
    weight_decay: float
    teacher: Array
    space: DualSpace
    start: Array  # the point at which the step begins
    point: Array  # a stage's argument; after a step, its end
    stages: Array  # the last is also the error estimate
    resolvent: Array
    system: Array
    pivots: Array
    # Scratch
    force: Array  # shaped like W
    difference: Array
    correction: Array

    @classmethod
    def build(cls, p: Problem, space: DualSpace) -> "Rodas4":
        m, d, size = padded(p.m), padded(p.d), len(space.offset)
        length = m * d + d * d + size
        arrays = allocate(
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
        return cls(m=p.m, weight_decay=p.weight_decay, teacher=p.teacher, space=space, **arrays)


@inline
def unpack(point: Array, like: Array) -> tuple[Array, Array, Array]:
    """Views of W, G and u in a point, for weights shaped `like`."""
    m, d = like.shape
    split = m * d + d * d
    return as_matrix(point, m, d), as_matrix(point[m * d :], d, d), point[split:]


@helper
def linearise(z: Rodas4, point: Array, h: float) -> bool:
    """Factor I/(γh) − Jacobian at `point`. False unless that is positive definite."""
    weights, neg_grad, _ = unpack(point, z.force)
    linalg.shifted(z.resolvent, neg_grad, scale=-1.0, shift=1 / (GAMMA * h) + z.weight_decay)
    negative = linalg.invert(z.resolvent)
    if negative and z.m == z.space.d:
        return False
    dual_space.couple(z.space, weights, z.resolvent, out=z.system)
    # Near a narrow student's local minimum M is indefinite though the whole is not; by
    # Sylvester's law of inertia, the reduced system then has m negative eigenvalues for each.
    return linalg.factor(z.system, z.pivots, negative == 0) == z.m * negative


@helper
def _respond(z: Rodas4, weights: Array, out: Array) -> None:
    """Solve for out's u, given its right-hand side there, and add the response of W."""
    move, neg_grad, dual = unpack(out, weights)
    linalg.solve(z.system, z.pivots, dual)
    dual_space.spread(z.space, dual, neg_grad)
    matmul(z.force, weights, neg_grad, alpha=1.0, beta=0.0)
    matmul(move, z.force, z.resolvent, alpha=1.0, beta=1.0)


@helper
def step(z: Rodas4, h: float, rate: float) -> None:
    """Fill the stages and z.point for a step of length h from z.start, linearised there."""
    base, _, base_dual = unpack(z.start, z.force)
    weights, neg_grad, dual = unpack(z.point, base)
    for i in range(len(_NODES)):
        linalg.copy(z.point, z.start)
        for j in range(i):
            linalg.add(z.point, _A[i, j], z.stages[j])
        stretch, drift = math.exp(rate * _NODES[i] * h), _DRIFTS[i] * h * rate
        move, _, right_side = unpack(z.stages[i], base)

        velocity(weights, neg_grad, z.weight_decay * stretch, out=z.force)
        linalg.add(z.force, -drift * z.weight_decay, base)
        for j in range(i):
            linalg.add(z.force, _C[i, j] / h, z.stages[j])
        matmul(move, z.force, z.resolvent, alpha=1.0, beta=0.0)

        shortfall(z.teacher, weights, z.difference)
        matmul(z.difference, base.T, move, alpha=-2.0, beta=1.0)
        linalg.add(dual, -drift * stretch, base_dual)  # the last two stages have no drift
        dual_space.violation(z.space, z.difference, dual, weight=1 / stretch, out=right_side)
        _respond(z, base, z.stages[i])
    linalg.add(z.point, 1.0, z.stages[-1])


@helper
def interpolate(z: Rodas4, theta: float, stretch: float) -> None:
    """Set z.point to the solution at θ of the last step, with G and u divided by `stretch`."""
    linalg.copy(z.point, z.start)
    for j in range(len(_NODES)):
        weight = theta * (_DENSE[0, j] + (1 - theta) * (_DENSE[1, j] + theta * _DENSE[2, j]))
        linalg.add(z.point, weight, z.stages[j])
    duals = z.point[z.force.size :]
    shrink = 1 / stretch
    for k in range(len(duals)):
        duals[k] *= shrink


@helper
def reconcile(z: Rodas4) -> None:
    """Move the weights in z.point until their residuals are the ones that u holds.

    Steps are accurate relative to √E, which can be far above the true residuals. Newton's
    method, with the system as last linearised, removes the difference.
    """
    weights, _, dual = unpack(z.point, z.force)
    move, _, right_side = unpack(z.correction, weights)
    for _round in range(3):
        shortfall(z.teacher, weights, z.difference)
        dual_space.violation(z.space, z.difference, dual, weight=1.0, out=right_side)
        for k in range(move.size):
            z.correction[k] = 0.0
        _respond(z, weights, z.correction)
        linalg.add(weights, 1.0, move)
