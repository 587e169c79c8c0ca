"""Positive semidefinite d × d matrices of a rank far below d, held as factors with few rows."""

import numpy as np

from qsweep._util.array_types import Array

# The smallest d at which factors are used. Below it, compiled kernels that form whole matrices are
# faster than the NumPy calls on factors. The value is a heuristic.
_THIN_FROM = 64
_ROUNDING = 1e-14  # the error allowed in a factorisation, relative to the matrix's norm


def most_rows(d: int) -> int:
    """Return the most rows that a factor F may have to be used in place of the d × d matrix FᵀF.

    That is d/16, a heuristic at which products through F are far cheaper, or 0 if d is small.
    """
    return d // 16 if d >= _THIN_FROM else 0


def thin_factor(matrix: Array) -> Array | None:
    """Return a factor F with few rows and FᵀF = `matrix` up to rounding, or None if there is none.

    The matrix is positive semidefinite. F comes from a pivoted Cholesky factorisation, which is
    abandoned after `most_rows(d)` rows.
    """
    if not most_rows(d := len(matrix)):
        return None
    remaining = matrix.diagonal().copy()
    rows, count, tolerance = np.zeros((most_rows(d), d)), 0, _ROUNDING * remaining.sum()
    while remaining[pivot := remaining.argmax()] > tolerance and count < len(rows):
        rows[count] = (matrix[pivot] - rows[:count, pivot] @ rows[:count]) / remaining[pivot] ** 0.5
        remaining -= rows[count] ** 2
        count += 1
    if remaining[pivot] > tolerance:
        return None
    residual = np.dot(rows[:count].T.copy(), rows[:count])
    residual -= matrix
    return (
        rows[:count]
        if np.vdot(residual, residual) <= _ROUNDING**2 * np.vdot(matrix, matrix)
        else None
    )


class ThinMatrix:
    """A low-rank matrix FᵀF, held so that WᵀW − FᵀF can be computed without cancellation."""

    def __init__(self, factor: Array) -> None:
        _, values, self._basis = np.linalg.svd(factor, full_matrices=False)
        self._core = np.diag(values**2)

    def excess(self, weights: Array) -> tuple[Array, Array]:
        """Return L and R, both with few rows, such that WᵀW − FᵀF is the symmetric part of LᵀR.

        W is `weights`, and F is this matrix's factor. W is split into its parts inside and outside
        the row space of F, so that the subtraction happens in a small matrix.
        """
        inside = weights @ self._basis.T
        outside = weights - inside @ self._basis
        along = (inside.T @ inside - self._core) @ self._basis + 2 * inside.T @ outside
        return np.concatenate((self._basis, outside)), np.concatenate((along, outside))
