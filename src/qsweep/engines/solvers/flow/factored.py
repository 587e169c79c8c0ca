"""Implicit steps for any loss, sensing and constraint, which factor a matrix in NumPy.

A step solves (S + Cᵀ·diag(σ)·C)·V = F. S multiplies each hidden unit by the d × d matrix
shift + μ − G. C has a row for each sample: the gradient of its prediction, times the root of the
loss's second derivative there, whose sign is σ. By Woodbury's identity that takes a factorisation
of S, and one of K = diag(σ) + C·S⁻¹·Cᵀ, which has a row for each sample. The sphere is one more
row of C, with σ = 0: a sample that is infinitely stiff.
"""

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.objectives.constraints import Sphere
from qsweep.engines.objectives.objective import Point
from qsweep.engines.solvers.flow.rodas3 import Rodas, TooLong

_PRODUCTS = 10  # about what a small step costs


def _inverse(matrix: Array) -> tuple[Array, Array]:
    """The reciprocals of a symmetric matrix's eigenvalues, and its eigenvectors."""
    if not np.isfinite(matrix).all():
        raise TooLong
    values, vectors = np.linalg.eigh(matrix)
    return 1 / values, vectors


class Factored(Rodas):
    def _stiff_rows(self, base: Point) -> tuple[Array, Array]:
        """C and σ. With more samples than weights, fewer rows give the same Cᵀ·diag(σ)·C."""
        objective, size = self._objective, base.weights.size
        rows = objective.sensing.jacobian(base.weights).reshape(-1, size)
        stiffness = np.full(len(rows), 2 / len(rows)) * objective.bends(base.predictions)
        rows, stiffness = rows[stiffness != 0], stiffness[stiffness != 0]
        if len(rows) > size:
            reciprocals, vectors = _inverse((rows.T * stiffness) @ rows)
            rows, stiffness = vectors.T, 1 / reciprocals
        rows, signs = rows * np.sqrt(np.abs(stiffness))[:, None], np.where(stiffness < 0, -1.0, 1.0)
        if not isinstance(objective.constraint, Sphere):
            return rows, signs
        normal = objective.constraint.normal(base.weights).ravel()
        length = np.abs(rows).max(initial=0.0) or 1.0  # like the others, which limits rounding
        return np.vstack([rows, length * normal]), np.append(signs, 0.0)

    def _linearise(self, base: Point, shift: float) -> None:
        (m, d), (self._rows, signs) = base.weights.shape, self._stiff_rows(base)
        scales, vectors = _inverse((shift + base.multiplier) * np.eye(d) - base.descent)
        self._resolvent = (vectors * scales) @ vectors.T
        self._responses = (self._rows.reshape(-1, d) @ self._resolvent).reshape(self._rows.shape)
        self._scales, self._vectors = _inverse(np.diag(signs) + self._responses @ self._rows.T)
        # By Sylvester's law of inertia, the whole matrix is positive definite just if this holds.
        if (self._scales < 0).sum() != m * (scales < 0).sum() + (signs < 0).sum():
            raise TooLong

    def _solve(self, right_side: Array, first: bool) -> Array:
        pushes = self._responses @ right_side.ravel()
        reactions = self._vectors @ (self._scales * (pushes @ self._vectors))
        return (right_side - (reactions @ self._rows).reshape(right_side.shape)) @ self._resolvent

    def _cost(self) -> int:
        return _PRODUCTS
