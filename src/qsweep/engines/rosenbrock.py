"""One step of the stiff solver: RODAS4 (Hairer and Wanner, Solving ODEs II, section VI.4).

The flow is solved as a differential-algebraic system in the weights and the dual vector u of
`sensing`, on a clock s that runs as dt/ds = g = exp(ρs) within the step:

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

from qsweep.engines import linalg, monitor, sensing
from qsweep.engines.intrinsics import as_matrix
from qsweep.engines.jit import helper, inline
from qsweep.engines.linalg import matmul
from qsweep.engines.problem import Problem, Scratch, State, allocate
from qsweep.engines.sensing import Sensing
from qsweep.model.losses import Array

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


class Solver(NamedTuple):
    start: Array  # the point at which the step begins
    point: Array  # a stage's argument; after a step, its end
    stages: Array  # the last is also the error estimate
    resolvent: Array
    system: Array
    pivots: Array
    spare: Array
    correction: Array


def make_solver(s: Sensing, state: State) -> Solver:
    (m, d), size = state.weights.shape, len(s.offset)
    length = m * d + d * d + size
    strip = 4 if size < linalg.LAPACK_SIZE else 128
    return Solver(
        *allocate(
            *[(length,), (length,), (len(_NODES), length), (d, d), (size, size), (6, size)],
            *[(m + strip, size), (length,)],
        )
    )


@inline
def unpack(point: Array, like: Array) -> tuple[Array, Array, Array]:
    """Views of W, G and u in a point, for weights shaped `like`."""
    m, d = like.shape
    split = m * d + d * d
    return as_matrix(point, m, d), as_matrix(point[m * d :], d, d), point[split:]


@helper
def linearise(p: Problem, s: Sensing, point: Array, h: float, z: Solver, w: Scratch) -> bool:
    """Factor I/(γh) − Jacobian at `point`. False unless that is positive definite."""
    weights, descent, _ = unpack(point, w.narrow[0])
    linalg.shifted(z.resolvent, 1 / (GAMMA * h) + p.weight_decay, -1.0, descent)
    negative = linalg.invert(z.resolvent)
    if negative and p.m == p.d:
        return False
    sensing.couple(p, s, weights, z.resolvent, w, z.spare, z.system)
    # Near a narrow student's local minimum M is indefinite though the whole is not; by
    # Sylvester's law of inertia, the reduced system then has m negative eigenvalues for each.
    return linalg.factor(z.system, z.pivots, negative == 0) == p.m * negative


@helper
def _respond(p: Problem, s: Sensing, weights: Array, z: Solver, w: Scratch, out: Array) -> None:
    """Solve for out's u, given its right-hand side there, and add the response of W."""
    move, descent, dual = unpack(out, weights)
    linalg.solve(z.system, z.pivots, dual)
    sensing.spread(p, s, dual, w, descent)
    matmul(w.narrow[0], weights, descent, 1.0, 0.0)
    matmul(move, w.narrow[0], z.resolvent, 1.0, 1.0)


@helper
def step(p: Problem, s: Sensing, h: float, rate: float, z: Solver, w: Scratch) -> None:
    """Fill the stages and z.point for a step of length h from z.start, linearised there."""
    base, _, base_dual = unpack(z.start, w.narrow[0])
    weights, descent, dual = unpack(z.point, base)
    force = w.narrow[0]
    for i in range(len(_NODES)):
        linalg.copy(z.point, z.start)
        for j in range(i):
            linalg.add(z.point, _A[i, j], z.stages[j])
        stretch, drift = math.exp(rate * _NODES[i] * h), _DRIFTS[i] * h * rate
        move, _, right_side = unpack(z.stages[i], base)

        monitor.velocity(weights, descent, p.weight_decay * stretch, force)
        linalg.add(force, -drift * p.weight_decay, base)
        for j in range(i):
            linalg.add(force, _C[i, j] / h, z.stages[j])
        matmul(move, force, z.resolvent, 1.0, 0.0)

        linalg.copy(w.difference, p.teacher)
        matmul(w.difference, weights.T, weights, -1.0, 1.0)
        matmul(w.difference, base.T, move, -2.0, 1.0)
        linalg.add(dual, -drift * stretch, base_dual)  # the last two stages have no drift
        sensing.violation(p, s, w.difference, dual, 1 / stretch, w, right_side)
        _respond(p, s, base, z, w, z.stages[i])
    linalg.add(z.point, 1.0, z.stages[-1])


@helper
def interpolate(theta: float, stretch: float, z: Solver, like: Array) -> None:
    """Set z.point to the solution at θ of the last step, with G and u divided by `stretch`."""
    linalg.copy(z.point, z.start)
    for j in range(len(_NODES)):
        weight = theta * (_DENSE[0, j] + (1 - theta) * (_DENSE[1, j] + theta * _DENSE[2, j]))
        linalg.add(z.point, weight, z.stages[j])
    duals = z.point[like.size :]
    for k in range(len(duals)):
        duals[k] /= stretch


@helper
def reconcile(p: Problem, s: Sensing, z: Solver, w: Scratch) -> None:
    """Move the weights in z.point until their residuals are the ones that u holds.

    Steps are accurate relative to √E, which can be far above the true residuals. Newton's
    method, with the system as last linearised, removes the difference.
    """
    weights, _, dual = unpack(z.point, w.narrow[0])
    move, _, right_side = unpack(z.correction, weights)
    for _round in range(3):
        monitor.population_loss(p, weights, w.difference)
        sensing.violation(p, s, w.difference, dual, 1.0, w, right_side)
        for k in range(move.size):
            z.correction[k] = 0.0
        _respond(p, s, weights, z, w, z.correction)
        linalg.add(weights, 1.0, move)
