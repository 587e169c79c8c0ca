"""Gradient flow on the population loss, which is training with infinitely many Gaussian inputs.

For the student A and the teacher A*, the population loss is E = tr D² + ½(tr D)² with D = A − A*.
This module integrates the flow, and gives the paper's bounds and rates for it. Every trajectory
starts at time 0.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep._util.python_values import plain_arguments
from qsweep.model.population_losses import population_loss


def integrate(
    velocity: Callable[[Array], Array], start: Array, times: ArrayLike, *, rough: bool = False
) -> Array:
    """Solve ẏ = velocity(y) by LSODA, and return y at each of `times`, along the first axis.

    Args:
        velocity: The function from a state to its derivative, of the same shape.
        start: The state at time 0.
        times: Non-negative, increasing times.
        rough: Whether a relative tolerance of 1e-7 will do, in place of 1e-10. Default False.
    """
    from scipy.integrate import solve_ivp  # slow to import, and most figures need none

    at = np.atleast_1d(np.asarray(times, dtype=float))
    if not (at.size and np.isfinite(at).all() and at[0] >= 0 and (np.diff(at) > 0).all()):
        raise QsweepError("times must be finite, non-negative and increasing")
    if at[-1] == 0:
        return start[None].copy()
    solution = solve_ivp(
        lambda _, y: velocity(y.reshape(start.shape)).ravel(),
        (0.0, at[-1]),
        start.ravel(),
        method="LSODA",
        t_eval=at,
        rtol=1e-7 if rough else 1e-10,
        atol=1e-8 if rough else 1e-13,
    )
    if not solution.success:
        raise QsweepError(f"the flow could not be integrated: {solution.message}")
    return solution.y.T.reshape(len(at), *start.shape)


def _matrices(teacher: ArrayLike, start: ArrayLike | None) -> tuple[Array, Array]:
    """Return the teacher and the initial student as float arrays. A `start` of None gives I."""
    target = np.asarray(teacher, dtype=float)
    return target, np.eye(len(target)) if start is None else np.asarray(start, dtype=float)


def _velocity(student: Array, teacher: Array) -> Array:
    """Return dA/dt for the student A under gradient flow on the population loss."""
    error = teacher - student
    half = np.trace(error) * student + 2 * error @ student
    return half + half.T


@plain_arguments
def matrix_flow(teacher: ArrayLike, times: ArrayLike, start: ArrayLike | None = None) -> Array:
    """Return the student A(t) at each of `times`, under gradient flow on the population loss.

    The flow is Ȧ = GA + AG, where G = tr(A* − A)·I + 2(A* − A) is the negative gradient of the
    loss. The matrices are stacked along the first axis.

    Args:
        teacher: A*, d × d.
        times: Non-negative, increasing times.
        start: A(0), d × d. The default, None, is I.
    """
    target, initial = _matrices(teacher, start)
    return integrate(lambda student: _velocity(student, target), initial, times)


@plain_arguments
def eigenvalue_flow(spectrum: ArrayLike, times: ArrayLike) -> Array:
    """Return the student's eigenvalues under the population flow from A = I, a row for each time.

    The student stays diagonal in the teacher's eigenbasis. By the paper's (A.49), its eigenvalues
    λ_i follow d log λ_i/dt = 2·Σ_j (λ*_j − λ_j) + 4(λ*_i − λ_i), where λ* are the teacher's.

    Args:
        spectrum: All d eigenvalues of the teacher.
        times: Non-negative, increasing times.
    """
    target = np.asarray(spectrum, dtype=float)

    def velocity(logarithms: Array) -> Array:
        error = target - np.exp(logarithms)
        return 2 * error.sum() + 4 * error

    return np.exp(integrate(velocity, np.zeros(len(target)), times))


@plain_arguments
def eigenvalue_loss(spectrum: ArrayLike, eigenvalues: ArrayLike) -> Array:
    """Return the population loss of students that share the teacher's eigenvectors.

    It is Σ e² + ½(Σ e)² over the differences e between their eigenvalues and the teacher's. There
    is one loss for each row of `eigenvalues`, which may come from `eigenvalue_flow`.

    Args:
        spectrum: All d eigenvalues of the teacher.
        eigenvalues: The student's, in the same order, with a row for each time.
    """
    error = np.asarray(eigenvalues, dtype=float) - np.asarray(spectrum, dtype=float)
    return (error**2).sum(axis=-1) + error.sum(axis=-1) ** 2 / 2


@plain_arguments
def loss_bound(teacher: ArrayLike, times: ArrayLike, start: ArrayLike | None = None) -> Array:
    """Return the paper's upper bound (A.43) on the population loss E at each of `times`.

    The bound is E(0) / (1 + 2E(0) ∫ ds / tr[(A − A*)A⁻¹(A − A*)]), with the integral taken along
    the population flow A(s) from 0 to t. For a teacher of full rank the integrand grows
    exponentially, so the bound is meaningful only until A equals A* to rounding.

    Args:
        teacher: A*, d × d.
        times: Non-negative, increasing times.
        start: A(0), d × d. The default, None, is I.
    """
    target, initial = _matrices(teacher, start)
    initial_loss = population_loss(initial - target)

    def velocity(state: Array) -> Array:
        student = state[1:].reshape(target.shape)
        rate = 1 / (_weighted_error(student, target) + 1e-16)
        return np.concatenate([[rate], _velocity(student, target).ravel()])

    integral = integrate(velocity, np.concatenate([[0.0], initial.ravel()]), times)[:, 0]
    return initial_loss / (1 + 2 * initial_loss * integral)


def _weighted_error(student: Array, teacher: Array) -> float:
    """Return tr[(A − A*)A⁻¹(A − A*)], for the student A and the teacher A*."""
    error = student - teacher
    return float(np.trace(error @ np.linalg.solve(student, error)))


@plain_arguments
def bound_constant(teacher: ArrayLike, students: ArrayLike) -> float:
    """Return the constant C in the bound E(t) ≤ E(0) / (1 + 2·C·E(0)·t) on the population loss E.

    By the paper's (A.46), 1/C is the maximum of tr[(A − A*)A⁻¹(A − A*)] along the flow. Here the
    maximum is taken over the given `students`.

    Args:
        teacher: A*, d × d.
        students: A(t) at some times, stacked as by `matrix_flow`.
    """
    target = np.asarray(teacher, dtype=float)
    return 1 / max(_weighted_error(student, target) for student in np.asarray(students, float))


@plain_arguments
def late_loss(d: int, m_star: int, times: ArrayLike) -> Array:
    """Return the late-time asymptote of the population loss, for a teacher of width m* < d.

    It is (d − m*)(m* + 2)/(16(d + 2)t²), whatever the teacher's nonzero eigenvalues are.

    Args:
        d: The input dimension.
        m_star: The teacher's width m*.
        times: Positive times.
    """
    if not 0 < m_star < d:
        raise QsweepError("the 1/t² law needs 0 < m_star < d; for m_star ≥ d, use exponential_rate")
    return (d - m_star) * (m_star + 2) / (16 * (d + 2) * np.asarray(times, dtype=float) ** 2)


@plain_arguments
def exponential_rate(spectrum: ArrayLike) -> float:
    """Return the rate κ at which the population loss decays, as exp(−κt), for a full-rank teacher.

    It is twice the slowest rate of the eigenvalues' flow (A.49), linearised at the teacher.

    Args:
        spectrum: All d eigenvalues of the teacher.
    """
    target = np.asarray(spectrum, dtype=float)
    if not (target > 0).all():
        raise QsweepError(
            "the rate is exponential only if all d eigenvalues are positive; for a teacher of "
            "lower rank, use late_loss"
        )
    root = np.sqrt(target)
    return float(2 * np.linalg.eigvalsh(4 * np.diag(target) + 2 * np.outer(root, root))[0])


@plain_arguments
def inverse_by_sde(
    teacher: ArrayLike,
    time: float,
    start: ArrayLike | None = None,
    *,
    paths: int = 20_000,
    steps: int = 500,
    seed: int = 0,
) -> Array:
    """Estimate the inverse of the student A(time) under the population flow, by Monte Carlo.

    By the paper's (A.21) and (A.22), A⁻¹ is the mean of zzᵀ over paths of dz = tr(A − A*)z
    dt − 2A*z dt + 2 dW, where W is a Wiener process. The paths are integrated by the stochastic
    Heun scheme.

    Args:
        teacher: A*, d × d.
        time: When to take the mean.
        start: A(0), d × d. The default, None, is I.
        paths: How many paths are drawn. Default 20,000.
        steps: How many steps each takes. Default 500.
        seed: The seed of their noise. Default 0.
    """
    target, initial = _matrices(teacher, start)
    rng, dt = np.random.default_rng(seed), time / steps
    students = matrix_flow(target, np.linspace(0, time, steps + 1), initial)
    drifts = [np.trace(a - target) * np.eye(len(a)) - 2 * target for a in students]
    z = rng.multivariate_normal(np.zeros(len(target)), np.linalg.inv(initial), paths)
    for k in range(steps):
        noise, slope = 2 * np.sqrt(dt) * rng.standard_normal(z.shape), z @ drifts[k]
        z = z + noise + dt / 2 * (slope + (z + noise + dt * slope) @ drifts[k + 1])
    return z.T @ z / paths


@plain_arguments
def inverse_trace(teacher: ArrayLike, student: ArrayLike) -> float:
    """Return tr(A*·A⁻¹·A*), which tends to tr A* along the population flow: the paper's (A.24).

    Args:
        teacher: A*, d × d.
        student: A, d × d and invertible.
    """
    target = np.asarray(teacher, dtype=float)
    return float(np.trace(target @ np.linalg.solve(np.asarray(student, dtype=float), target)))
