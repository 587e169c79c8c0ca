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

    It seeks the change that no input detects, and that points furthest into the PSD cone and, for
    least trace, towards a lower trace. Asking for the best fit itself would be ill-posed wherever
    the teacher is the answer, and the solver's errors would then look like rivals.
    """
    x, d = instance.inputs / np.linalg.norm(instance.inputs, axis=1, keepdims=True), instance.d
    real = cvxpy.real if np.iscomplexobj(x) else cvxpy.Expression.cast_to_const
    change = cvxpy.Variable((d, d), **{"hermitian" if np.iscomplexobj(x) else "symmetric": True})
    values, vectors = np.linalg.eigh(instance.teacher)
    null, margin = vectors[:, values < 1e-10 * values[-1]], cvxpy.Variable()
    outside = null.conj().T @ change @ null
    rules = [
        real(cvxpy.sum(cvxpy.multiply(x.conj() @ change, x), axis=1)) == 0,
        real(cvxpy.trace(outside)) == 1,
        outside >> margin * np.eye(null.shape[1]),
        *[real(cvxpy.trace(change)) <= -margin] * (criterion == "least-trace"),
    ]
    problem = cvxpy.Problem(cvxpy.Maximize(margin), rules)
    with warnings.catch_warnings(action="ignore"):
        problem.solve("SCS", eps=1e-8)
    return None if abs(problem.value) < 1e-6 else bool(problem.value < 0)
