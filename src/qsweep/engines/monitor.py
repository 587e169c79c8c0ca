"""Watching a run: its losses, its curve, and whether it has come to an end."""

from qsweep.engines import linalg
from qsweep.engines.jit import helper
from qsweep.engines.linalg import matmul, norm_squared
from qsweep.engines.problem import OVERFIT, RUNNING, STALLED, Problem, Scratch, State
from qsweep.model.losses import Array

# Losses below this share of the problem's scale say more about rounding than about the run.
LOSS_FLOOR = 1e-20
# A wrong fit has E_n → 0 exponentially while E stays. Slow runs that do recover come close to
# the paper's ratio of 1e9·d once budgets are long, so the test is far stricter.
OVERFIT_RATIO = 1e19
# A run is at rest when its velocity is this small beside the forces that cancel in it.
REST = 1e-9


@helper
def loss_norm(p: Problem, difference: Array) -> float:
    """The population loss of a symmetric difference of matrices."""
    trace = diagonal = rest = 0.0
    for i in range(p.d):
        trace += difference[i, i]
        diagonal += difference[i, i] ** 2
        for j in range(i):
            rest += difference[i, j] ** 2
    return p.loss_factor * (2 * rest + p.diagonal_weight * diagonal + trace**2 / 2)


@helper
def population_loss(p: Problem, weights: Array, difference: Array) -> float:
    """E. Leaves A* − A in `difference`."""
    linalg.copy(difference, p.teacher)
    matmul(difference, weights.T, weights, -1.0, 1.0)
    return loss_norm(p, difference)


@helper
def quadratic_forms(columns: Array, matrix: Array, wide: Array, out: Array) -> None:
    """out += xᵀ·matrix·x for each sample."""
    matmul(wide, matrix, columns, 1.0, 0.0)
    for i in range(0, len(wide), 4):
        for k in range(len(out)):
            out[k] += (
                wide[i, k] * columns[i, k]
                + wide[i + 1, k] * columns[i + 1, k]
                + wide[i + 2, k] * columns[i + 2, k]
                + wide[i + 3, k] * columns[i + 3, k]
            )


@helper
def moment(p: Problem, residuals: Array, wide: Array, out: Array) -> None:
    """out ← (1/n) Σ r·xxᵀ."""
    for i in range(len(wide)):
        for k in range(len(residuals)):
            wide[i, k] = p.columns[i, k] * residuals[k]
    matmul(out, wide, p.inputs, 1 / p.n, 0.0)


@helper
def observe(p: Problem, weights: Array, w: Scratch) -> tuple[float, float]:
    """(E_n, E) at `weights`. Leaves the residuals and G in the scratch space."""
    population = population_loss(p, weights, w.difference)
    linalg.copy(w.residuals, p.noise)
    quadratic_forms(p.columns, w.difference, w.wide, w.residuals)
    moment(p, w.residuals, w.wide, w.descent)
    return linalg.dot(w.residuals, w.residuals) / (2 * p.n), population


@helper
def velocity(weights: Array, descent: Array, decay: float, out: Array) -> None:
    """out ← W(G − λ)."""
    linalg.copy(out, weights)
    matmul(out, weights, descent, 1.0, -decay)


@helper
def record(state: State, time: float, train: float, population: float) -> None:
    """Add a sample to the curve, in place of the last one if that is no earlier."""
    progress = state.progress[0]
    if progress.samples and state.curve[progress.samples - 1, 0] >= time:
        progress.samples -= 1
    row = state.curve[progress.samples]
    row[0], row[1], row[2] = time, train, population
    progress.samples += 1


@helper
def grows_slower(p: Problem, weights: Array, descent: Array, rate: float, w: Scratch) -> bool:
    """Whether every direction that the student spans, however faintly, grows below `rate`."""
    if p.m == p.d:
        linalg.shifted(w.squares[0], rate + p.weight_decay, -1.0, descent)
        return linalg.factor(w.squares[0], w.pivots, True) == 0
    basis, image = w.narrow[2], w.narrow[3]
    linalg.copy(basis, weights)
    linalg.orthonormalise(basis, p.m)
    matmul(image, basis, descent, 1.0, 0.0)
    matmul(w.squares[1], basis.T, basis, 1.0, 0.0)
    matmul(w.squares[0], image.T, basis, 1.0, 0.0)
    matmul(w.difference, w.squares[1], w.squares[0], 1.0, 0.0)
    linalg.shifted(w.squares[0], rate + p.weight_decay, -1.0, w.difference)
    return linalg.factor(w.squares[0], w.pivots, True) == 0


@helper
def surely_stable(p: Problem, descent: Array, w: Scratch) -> bool:
    """A cheap sufficient test that ηΛ < 2, where Λ is the Hessian's top eigenvalue.

    By Cauchy–Schwarz, Λ is at most the top eigenvalue of (2/n) Σ (xᵀAx)·xxᵀ − G + λ, and
    xᵀAx = y − r. The bound is tight for a student of rank one.
    """
    margin = w.squares[0]
    linalg.shifted(margin, 2 / p.learning_rate - p.weight_decay, -1.0, p.curvature)
    linalg.add(margin, 3.0, descent)
    return linalg.factor(margin, w.pivots, True) == 0


@helper
def hopeless(
    p: Problem, weights: Array, descent: Array, train: float, population: float, w: Scratch
) -> int:
    """OVERFIT or STALLED if the run has settled away from the teacher, else RUNNING."""
    floor = LOSS_FLOOR * p.scale
    if p.weight_decay == 0:
        fitted = train * OVERFIT_RATIO < population
        at_rounding = train < 1e-6 * floor and train * 1e14 < population
        if population > floor and (fitted or at_rounding):
            return OVERFIT
        if train < floor:
            return RUNNING
    force = (2 * train) ** 0.5 + p.weight_decay
    size = max(norm_squared(weights), p.scale**0.5)
    velocity(weights, descent, p.weight_decay, w.narrow[2])
    if norm_squared(w.narrow[2]) > (REST * force) ** 2 * size:
        return RUNNING
    # Near a saddle the velocity is tiny too, but some faint direction is still growing.
    return STALLED if grows_slower(p, weights, descent, 1e3 * REST * force, w) else RUNNING
