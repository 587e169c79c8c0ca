"""Checking a certificate as a user would."""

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
