"""Seeded draws.

Each ingredient has its own stream, keyed by (seed, d, m*) alone, and data are nested: the
n-sample set is the first n rows of its stream. So a run depends on no grid, engine or job.
"""

import numpy as np

from qsweep.model.losses import Array
from qsweep.model.sensing import GOE
from qsweep.model.settings import Ensemble

_TEACHER, _INPUTS, _WEIGHTS, _NOISE = range(4)


def _normal(ensemble: Ensemble, seed: int, stream: int, *shape: int, start: int = 0) -> Array:
    key = (ensemble.d, ensemble.m_star, stream, *([start] if start else []))
    sequence = np.random.SeedSequence(seed, spawn_key=key)
    return np.random.Generator(np.random.PCG64(sequence)).standard_normal(shape)


def _eigenvalues(ensemble: Ensemble) -> Array | None:
    if ensemble.spectrum is not None:
        return np.array(ensemble.spectrum)
    if ensemble.spectrum_exponent is not None:
        law = np.arange(1.0, ensemble.rank + 1) ** -ensemble.spectrum_exponent
        return law / law.sum() * (ensemble.d if ensemble.teacher == "gaussian" else ensemble.rank)
    return np.ones(ensemble.rank) if ensemble.teacher == "orthonormal" else None


def draw_teacher(ensemble: Ensemble, seed: int) -> Array:
    units = _normal(ensemble, seed, _TEACHER, ensemble.m_star, ensemble.d)
    eigenvalues = _eigenvalues(ensemble)
    if eigenvalues is None:
        teacher = units.T @ units / ensemble.m_star
    elif len(eigenvalues) == ensemble.d and np.ptp(eigenvalues) == 0:
        teacher = np.diag(eigenvalues)  # exactly a multiple of I, in any basis
    else:
        factor = np.linalg.qr(units[: ensemble.rank].T)[0] * np.sqrt(eigenvalues)
        teacher = factor @ factor.T
    return ensemble.teacher_scale * teacher


def draw_inputs(ensemble: Ensemble, seed: int, n: int) -> Array:
    """As the ensemble's operator takes them."""
    if ensemble.sensing == GOE:
        diagonal = np.equal(*np.tril_indices(ensemble.d))
        triangles = _normal(ensemble, seed, _INPUTS, n, len(diagonal))
        triangles[:, diagonal] *= np.sqrt(2)
        return triangles
    inputs = _normal(ensemble, seed, _INPUTS, n, ensemble.d)
    if ensemble.inputs == "rademacher":
        return np.copysign(1.0, inputs)
    if ensemble.inputs == "sphere":
        return inputs * (np.sqrt(ensemble.d) / np.linalg.norm(inputs, axis=1, keepdims=True))
    return inputs


def draw_noise(ensemble: Ensemble, seed: int, n: int) -> Array:
    if not ensemble.label_noise:
        return np.zeros(n)
    return ensemble.label_noise * _normal(ensemble, seed, _NOISE, n)


def draw_weights(ensemble: Ensemble, seed: int, start: int = 0) -> Array:
    """The student's m hidden units, as rows: A(0) = (1/m) Σ wwᵀ."""
    m, d = ensemble.width, ensemble.d
    if ensemble.init == "identity":
        return np.sqrt(ensemble.init_scale * m) * np.eye(m, d)
    return np.sqrt(ensemble.init_scale) * _normal(ensemble, seed, _WEIGHTS, m, d, start=start)
