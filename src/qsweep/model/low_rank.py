"""Matrices of a rank far below d, held as their factors."""

import numpy as np

from qsweep._util.array_types import Array

_THIN_FROM = 64  # below this d, kernels that form whole matrices beat the calls of NumPy
_ROUNDING = 1e-14  # of a matrix's norm


def most_rows(d: int) -> int:
    """Of a factor through which a product costs far less than through its d × d matrix."""
    return d // 16 if d >= _THIN_FROM else 0


def thin_factor(matrix: Array) -> Array | None:
    """Few rows F with FᵀF equal to a semidefinite matrix up to rounding, if there are such.

    They are those of a pivoted Cholesky factorisation.
    """
    if not most_rows(d := len(matrix)):
        return None
    left = matrix.diagonal().copy()
    rows, count, least = np.zeros((most_rows(d), d)), 0, _ROUNDING * left.sum()
    while left[pivot := left.argmax()] > least and count < len(rows):
        rows[count] = (matrix[pivot] - rows[:count, pivot] @ rows[:count]) / left[pivot] ** 0.5
        left -= rows[count] ** 2
        count += 1
    if left[pivot] > least:
        return None
    rest = np.dot(rows[:count].T.copy(), rows[:count])
    rest -= matrix
    return rows[:count] if np.vdot(rest, rest) <= _ROUNDING**2 * np.vdot(matrix, matrix) else None


class ThinMatrix:
    """FᵀF, from which other matrices WᵀW are told apart without cancellation."""

    def __init__(self, factor: Array) -> None:
        _, values, self._basis = np.linalg.svd(factor, full_matrices=False)
        self._core = np.diag(values**2)

    def excess(self, weights: Array) -> tuple[Array, Array]:
        """Rows L and R such that WᵀW − FᵀF is the symmetric part of LᵀR."""
        inside = weights @ self._basis.T
        outside = weights - inside @ self._basis
        along = (inside.T @ inside - self._core) @ self._basis + 2 * inside.T @ outside
        return np.concatenate((self._basis, outside)), np.concatenate((along, outside))
