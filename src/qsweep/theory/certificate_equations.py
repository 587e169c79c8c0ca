"""The linear algebra of the uniqueness certificate: eliminating its equality constraints.

The certificate needs multipliers y such that Y = Σ y·xxᵀ has YU = 0, where U spans the teacher's
range and V its complement. Those equations say that Y is orthogonal to the teacher's tangent space,
which holds the symmetric matrices C with VᵀCV = 0. This module solves them for some multipliers in
terms of the others, and finds matrices that the data cannot detect.

`points` are the inputs x in the teacher's eigenbasis, with the `rank` coordinates in its range
first.
"""

import functools

import numpy as np

from qsweep.devices.numpy_device import Array, Device, Indices, to_host
from qsweep.theory.interior_point import Subspace, quadratic_forms

# Pivots of a QR factorisation below this share of the largest count as zero. It is a heuristic,
# some thousands of times float64's rounding error.
_RANK_CUT = 1e-12


@functools.lru_cache(maxsize=4)
def _entry_positions(rank: int, d: int) -> tuple[Indices, Indices, Array]:
    """Return the positions i ≤ j in the first `rank` rows of a d × d matrix, and their weights.

    The result is the row indices, the column indices and the weights. A weight is 1 on the diagonal
    and √2 off it, which makes the weighted entries orthonormal coordinates of a symmetric matrix.
    """
    i, j = np.triu_indices(rank, 0, d)
    return i, j, np.where(i == j, 1.0, np.sqrt(2))


def features(device: Device, points: Array, rank: int) -> Array:
    """Return, for each point x, a row with the coordinates of xxᵀ in an orthonormal basis.

    Entries of xxᵀ whose row and column both lie beyond the first `rank` are left out.
    """
    i, j, norms = _entry_positions(rank, points.shape[1])
    return points[:, i] * points[:, j] * device.put(norms)


def matrix_of(device: Device, coordinates: Array, rank: int, d: int) -> Array:
    """Return the symmetric d × d matrix C that has these `coordinates` in the basis of `features`.

    So xᵀCx = features(x)·coordinates. C is zero where both row and column lie beyond `rank`.
    """
    i, j, norms = _entry_positions(rank, d)
    matrix = device.zeros(d, d)
    matrix[i, j] = matrix[j, i] = coordinates / device.put(norms)
    return matrix


def _rank(triangle: Array) -> int:
    """Return a matrix's numerical rank, from the triangular factor of its pivoted QR."""
    pivots = np.abs(to_host(triangle.diagonal()))
    return int((pivots > _RANK_CUT * pivots.max(initial=1e-3)).sum())


def null_vector(device: Device, rows: Array) -> Array | None:
    """Return a unit vector orthogonal to all `rows`, or None if they span the whole space."""
    triangle, order, _ = device.pivoted_qr(rows)
    rank = _rank(triangle)
    if rank == rows.shape[1]:
        return None
    vector = device.zeros(rows.shape[1])
    if rank:
        vector[order[:rank]] = device.divide(triangle[:rank, :rank], -triangle[:rank, rank])
    vector[order[rank]] = 1
    return vector / device.xp.linalg.norm(vector)


def null_matrix(device: Device, points: Array, size: int) -> Array | None:
    """Return a nonzero symmetric C with xᵀCx = 0 for all `points` x, or None if there is none.

    C is restricted to be zero outside its leading `size` × `size` block.
    """
    null = null_vector(device, features(device, points[:, :size], size))
    if null is None:
        return None
    matrix = device.zeros(points.shape[1], points.shape[1])
    matrix[:size, :size] = matrix_of(device, null, size, size)
    return matrix


class Elimination:
    """The constraints YU = 0 on Y = Σ y·xxᵀ, solved for some multipliers y in terms of the others.

    U spans the teacher's range. A QR factorisation with pivoting chooses a well-conditioned set of
    "basic" multipliers, which the remaining "free" ones determine.

    Args:
        device: Where the arrays are.
        points: The inputs x in the teacher's eigenbasis, with the coordinates in its range first.
        rank: The teacher's rank.
        rows: The indices of the points that get a multiplier.

    Attributes:
        rows: Those indices, reordered so that the basic samples come first.
        n_basic: The number of basic samples.
        complete: Whether the constraints have full rank, so that the samples detect every nonzero
            symmetric matrix in the teacher's tangent space.
        sensitivity: An estimate of how much the multipliers must change to remove a residual of
            size 1 from the constraints.
    """

    def __init__(self, device: Device, points: Array, rank: int, rows: Indices) -> None:
        self._device, self._points, self._rank = device, points, rank
        tangent = features(device, points[rows], rank)
        triangle, order, scales = device.pivoted_qr(tangent.T)
        self.rows, self.n_basic = rows[order], _rank(triangle)
        self.complete, n_basic = self.n_basic == tangent.shape[1], self.n_basic
        self._reflectors, self._scales = device.copy(triangle[:, :n_basic]), scales[:n_basic]
        self._coupling = device.divide(triangle[:n_basic, :n_basic], triangle[:n_basic, n_basic:])
        self.sensitivity = 10 / abs(float(triangle[n_basic - 1, n_basic - 1])) if n_basic else 0.0

    def extend(self, rows: Indices) -> None:
        """Append the samples with the indices `rows`, in that order, as free multipliers.

        The elimination must be `complete`.
        """
        xp = self._device.xp
        basic, added = (
            features(self._device, self._points[part], self._rank).T
            for part in (self.rows[: self.n_basic], rows)
        )
        self._coupling = xp.concat([self._coupling.T, xp.linalg.solve(basic, added).T]).T
        self.rows = np.concatenate([self.rows, rows])

    def subspace(self, samples: int) -> Subspace:
        """Return the subspace of matrices VᵀYV that the first `samples` of `rows` can form.

        Here Y = Σ y·xxᵀ obeys the constraints YU = 0, and V spans the teacher's null space.
        """
        outside = self._points[self.rows[:samples], self._rank :]
        return Subspace(self._device, outside, self._coupling[:, : samples - self.n_basic])

    def direction(self, block: Array) -> Array:
        """Complete `block` to a symmetric d × d matrix C with xᵀCx = 0 for the basic samples x.

        C is in the teacher's eigenbasis, and `block` is its part on the teacher's null space. The
        other entries are the solution of least norm.
        """
        device, rank, n_basic = self._device, self._rank, self.n_basic
        coordinates = device.zeros(len(self._reflectors))
        if n_basic:
            right_side = -quadratic_forms(device, self._points[self.rows[:n_basic], rank:], block)
            coordinates[:n_basic] = device.divide(
                self._reflectors[:n_basic], right_side, transposed=True
            )
            coordinates = device.reflect(self._reflectors, self._scales, coordinates)
        direction = matrix_of(device, coordinates, rank, self._points.shape[1])
        direction[rank:, rank:] = block
        return direction
