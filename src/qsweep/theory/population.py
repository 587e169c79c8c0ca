"""Gradient flow on the population loss, for Gaussian inputs.

`times` are non-negative and increasing; every trajectory starts at time 0.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from qsweep._util.array_types import Array
from qsweep._util.coercion import plain_arguments
from qsweep._util.errors import QsweepError
from qsweep.model.population_losses import population_loss


def integrate(
    velocity: Callable[[Array], Array], start: Array, times: ArrayLike, *, rough: bool = False
) -> Array:
    """The solution of ẏ = velocity(y) at each time, stacked along the first axis.

    Args:
        velocity: From a state to its derivative, of the same shape.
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
    target = np.asarray(teacher, dtype=float)
    return target, np.eye(len(target)) if start is None else np.asarray(start, dtype=float)


def _velocity(student: Array, teacher: Array) -> Array:
    error = teacher - student
    half = np.trace(error) * student + 2 * error @ student
    return half + half.T


@plain_arguments
def matrix_flow(teacher: ArrayLike, times: ArrayLike, start: ArrayLike | None = None) -> Array:
    """A(t) under Ȧ = GA + AG, with G = tr(A* − A)·I + 2(A* − A).

    Args:
        teacher: A*, d × d.
        times: Non-negative, increasing times.
        start: A(0), d × d. The default, None, is I.
    """
    target, initial = _matrices(teacher, start)
    return integrate(lambda student: _velocity(student, target), initial, times)


@plain_arguments
def eigenvalue_flow(spectrum: ArrayLike, times: ArrayLike) -> Array:
    """The eigenvalues of A(t) from A(0) = I, by (A.49), given all d of the teacher's.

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
    """E for each row of `eigenvalue_flow`.

    Args:
        spectrum: All d eigenvalues of the teacher.
        eigenvalues: The student's, in the same order, with a row for each time.
    """
    error = np.asarray(eigenvalues, dtype=float) - np.asarray(spectrum, dtype=float)
    return (error**2).sum(axis=-1) + error.sum(axis=-1) ** 2 / 2


@plain_arguments
def loss_bound(teacher: ArrayLike, times: ArrayLike, start: ArrayLike | None = None) -> Array:
    """The bound (A.43): E(0) / (1 + 2E(0) ∫ ds / tr[(A − A*)A⁻¹(A − A*)]).

    For a teacher of full rank the integrand grows exponentially, so the bound is meaningful
    only until A reaches A* to rounding.

    Args:
        teacher: A*, d × d.
        times: Non-negative, increasing times.
        start: A(0), d × d. The default, None, is I.
    """
    target, initial = _matrices(teacher, start)
    first = population_loss(initial - target)

    def velocity(state: Array) -> Array:
        student = state[1:].reshape(target.shape)
        rate = 1 / (_weighted_error(student, target) + 1e-16)
        return np.concatenate([[rate], _velocity(student, target).ravel()])

    integral = integrate(velocity, np.concatenate([[0.0], initial.ravel()]), times)[:, 0]
    return first / (1 + 2 * first * integral)


def _weighted_error(student: Array, teacher: Array) -> float:
    error = student - teacher
    return float(np.trace(error @ np.linalg.solve(student, error)))


@plain_arguments
def bound_constant(teacher: ArrayLike, students: ArrayLike) -> float:
    """C of (A.46) over a sampled trajectory, for E(t) ≤ E(0) / (1 + 2·C·E(0)·t).

    Args:
        teacher: A*, d × d.
        students: A(t) at some times, stacked as by `matrix_flow`.
    """
    target = np.asarray(teacher, dtype=float)
    return 1 / max(_weighted_error(student, target) for student in np.asarray(students, float))


@plain_arguments
def late_loss(d: int, m_star: int, times: ArrayLike) -> Array:
    """The limit E → p(m* + 2)/(16(d + 2)t²) for m* < d, with p = d − m*, whatever the spectrum.

    Args:
        d: The input dimension.
        m_star: The teacher's width m*.
        times: Positive times.
    """
    if not 0 < m_star < d:
        raise QsweepError("the 1/t² law needs 0 < m_star < d; see exponential_rate")
    return (d - m_star) * (m_star + 2) / (16 * (d + 2) * np.asarray(times, dtype=float) ** 2)


@plain_arguments
def exponential_rate(spectrum: ArrayLike) -> float:
    """κ in E ~ exp(−κt) for a teacher of full rank, from (A.49) linearised at the teacher.

    Args:
        spectrum: All d eigenvalues of the teacher.
    """
    target = np.asarray(spectrum, dtype=float)
    if not (target > 0).all():
        raise QsweepError("the rate is exponential only if all d eigenvalues are positive")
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
    """A⁻¹(time) as the mean of zzᵀ over paths of dz = tr(A − A*)z dt − 2A*z dt + 2 dW.

    These are (A.21) and (A.22), stepped by the stochastic Heun scheme.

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
        kick, slope = 2 * np.sqrt(dt) * rng.standard_normal(z.shape), z @ drifts[k]
        z = z + kick + dt / 2 * (slope + (z + kick + dt * slope) @ drifts[k + 1])
    return z.T @ z / paths


@plain_arguments
def inverse_trace(teacher: ArrayLike, student: ArrayLike) -> float:
    """tr(A*A⁻¹A*), which tends to tr A* along the flow (A.24).

    Args:
        teacher: A*, d × d.
        student: A, d × d and invertible.
    """
    target = np.asarray(teacher, dtype=float)
    return float(np.trace(target @ np.linalg.solve(np.asarray(student, dtype=float), target)))
