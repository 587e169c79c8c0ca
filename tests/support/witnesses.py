"""Checking a certificate as a user would."""

import warnings

import cvxpy
import numpy as np

from qsweep import certify


def complement(teacher):
    values, vectors = np.linalg.eigh(teacher)
    return vectors[:, values <= 1e-10 * values[-1]]


def checked_verdict(instance, proof=None):
    """The verdict, after checking its witness as a user would."""
    proof, x, teacher = proof or certify(instance), instance.inputs, instance.teacher
    if proof.unique is False:
        change = proof.rival - teacher
        assert (
            np.abs(((x @ change) * x).sum(axis=1)).max()
            <= 1e-8 * np.abs(change).max() * (x**2).sum(axis=1).max()
        )
        assert np.linalg.eigvalsh(proof.rival)[0] >= -1e-12 * np.abs(proof.rival).max()
        assert np.abs(change).max() > 1e-9 * np.abs(teacher).max()
    elif proof.multipliers is not None:
        dual, v = x.T @ (proof.multipliers[:, None] * x), complement(teacher)
        assert np.abs(dual @ teacher).max() <= 1e-9 * np.abs(dual).max() * np.abs(teacher).max()
        assert np.linalg.eigvalsh(v.T @ dual @ v)[0] > 0
    elif proof.unique:
        lifted = np.array([np.outer(row, row).ravel() for row in x])
        assert np.linalg.matrix_rank(lifted) == instance.d * (instance.d + 1) // 2
    return proof.unique


def cvxpy_says(instance, criterion):
    """Whether the teacher is the only fit, or the only one of least trace. None if unclear.

    It takes the most trace that a fit can put outside the teacher's range, or that it can save.
    """
    x, teacher, d = instance.inputs, instance.teacher / instance.teacher.trace().real, instance.d
    x = x / np.linalg.norm(x, axis=1, keepdims=True)
    real = cvxpy.real if np.iscomplexobj(x) else cvxpy.Expression.cast_to_const
    fit = cvxpy.Variable((d, d), **{"hermitian" if np.iscomplexobj(x) else "symmetric": True})
    values, vectors = np.linalg.eigh(teacher)
    null = vectors[:, values < 1e-10]
    gain = (
        -cvxpy.trace(fit - teacher)
        if criterion == "least-trace"
        else cvxpy.trace(null.conj().T @ fit @ null)
    )
    fits = real(cvxpy.sum(cvxpy.multiply(x.conj() @ (fit - teacher), x), axis=1)) == 0
    problem = cvxpy.Problem(cvxpy.Maximize(real(gain)), [fits, fit >> 0])
    try:
        with warnings.catch_warnings(action="ignore"):
            problem.solve("CLARABEL")
    except cvxpy.SolverError:
        return None
    low, high = (3e-7, 3e-6) if criterion == "least-trace" else (1e-4, 1e-3)
    return None if low < problem.value < high else bool(problem.value < high)
