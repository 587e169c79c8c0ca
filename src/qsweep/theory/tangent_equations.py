"""The data's equations along the teacher's range, and the multipliers that they bind.

Points are inputs in the teacher's eigenbasis, range first.
"""

import functools

import numpy as np

from qsweep.devices.numpy_device import Array, Device, Indices, to_host
from qsweep.theory.cone_separation import Subspace, forms

_RANK_CUT = 1e-12  # singular values below this share of the largest count as zero


@functools.lru_cache(maxsize=4)
def _places(rank: int, d: int) -> tuple[Indices, Indices, Array]:
    """The rows and columns of the entries, and the norms of the matrices that they stand for."""
    i, j = np.triu_indices(rank, 0, d)
    return i, j, np.where(i == j, 1.0, np.sqrt(2))


def _features(device: Device, points: Array, rank: int) -> Array:
    """Row k is x_k·x_kᵀ in an orthonormal basis, without the block beyond `rank`."""
    i, j, norms = _places(rank, points.shape[1])
    return points[:, i] * points[:, j] * device.put(norms)


def _matrix(device: Device, coordinates: Array, rank: int, d: int) -> Array:
    """The symmetric d × d matrix C with xᵀCx = _features(x)·coordinates."""
    i, j, norms = _places(rank, d)
    matrix = device.zeros(d, d)
    matrix[i, j] = matrix[j, i] = coordinates / device.put(norms)
    return matrix


def _rank(triangle: Array) -> int:
    pivots = np.abs(to_host(triangle.diagonal()))
    return int((pivots > _RANK_CUT * pivots.max(initial=1e-3)).sum())


def blind_vector(device: Device, rows: Array) -> Array | None:
    """A unit vector that all rows are orthogonal to, if there is one."""
    triangle, order, _ = device.pivoted_qr(rows)
    rank = _rank(triangle)
    if rank == rows.shape[1]:
        return None
    vector = device.zeros(rows.shape[1])
    if rank:
        vector[order[:rank]] = device.divide(triangle[:rank, :rank], -triangle[:rank, rank])
    vector[order[rank]] = 1
    return vector / device.xp.linalg.norm(vector)


def blind_matrix(device: Device, points: Array, size: int) -> Array | None:
    """A symmetric C with xᵀCx = 0 for all points, and zero beyond its leading `size` × `size`."""
    blind = blind_vector(device, _features(device, points[:, :size], size))
    if blind is None:
        return None
    matrix = device.zeros(points.shape[1], points.shape[1])
    matrix[:size, :size] = _matrix(device, blind, size, size)
    return matrix


class Elimination:
    """YU = 0 binds some multipliers to the others. Pivoting picks well-conditioned ones.

    Attributes:
        rows: The samples that have a multiplier, with the `bound` ones first.
        complete: Whether these see every matrix along the teacher's range.
        leverage: An equation missed by δ can be met by a change of about δ times this.
    """

    def __init__(self, device: Device, points: Array, rank: int, rows: Indices) -> None:
        self._device, self._points, self._rank = device, points, rank
        tangent = _features(device, points[rows], rank)
        triangle, order, scales = device.pivoted_qr(tangent.T)
        self.rows, self.bound = rows[order], _rank(triangle)
        self.complete, bound = self.bound == tangent.shape[1], self.bound
        self._reflectors, self._scales = device.copy(triangle[:, :bound]), scales[:bound]
        self._coupling = device.divide(triangle[:bound, :bound], triangle[:bound, bound:])
        self.leverage = 10 / abs(float(triangle[bound - 1, bound - 1])) if bound else 0.0

    def extend(self, rows: Indices) -> None:
        """Add free samples after the others, in this order. It must be `complete`."""
        xp = self._device.xp
        bound, added = (
            _features(self._device, self._points[part], self._rank).T
            for part in (self.rows[: self.bound], rows)
        )
        self._coupling = xp.concat([self._coupling.T, xp.linalg.solve(bound, added).T]).T
        self.rows = np.concatenate([self.rows, rows])

    def subspace(self, samples: int) -> Subspace:
        """The VᵀYV that this many leading `rows` can make."""
        outside = self._points[self.rows[:samples], self._rank :]
        return Subspace(self._device, outside, self._coupling[:, : samples - self.bound])

    def direction(self, block: Array) -> Array:
        """The C whose VᵀCV is `block`, with xᵀCx = 0 for the bound samples."""
        device, rank, bound = self._device, self._rank, self.bound
        coordinates = device.zeros(len(self._reflectors))
        if bound:
            wanted = -forms(device, self._points[self.rows[:bound], rank:], block)
            coordinates[:bound] = device.divide(self._reflectors[:bound], wanted, transposed=True)
            coordinates = device.reflect(self._reflectors, self._scales, coordinates)
        direction = _matrix(device, coordinates, rank, self._points.shape[1])
        direction[rank:, rank:] = block
        return direction
