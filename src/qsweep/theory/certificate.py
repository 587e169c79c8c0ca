"""Deciding whether the teacher is the only positive semidefinite matrix that fits the data.

Let U span the teacher's range and V its complement. One of two witnesses settles it:

- multipliers y whose Y = Σ y·xxᵀ has YU = 0 and VᵀYV ≻ 0. Any fit A has tr(YA) = 0, so it
  lives on U, where the data must then determine it;
- a symmetric C with xᵀCx = 0 for all x and VᵀCV ≻ 0, which makes A* + εC a rival.

The matrices VᵀYV form a subspace and the VᵀCV its orthogonal complement, so at most one of
them meets the positive definite cone. Projection and rescaling finds out which.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy import linalg
from scipy.linalg import lapack

from qsweep.errors import QsweepError
from qsweep.machine import blas_threads, require_memory
from qsweep.model.instance import Instance
from qsweep.model.losses import Array, quadratic_forms

_RANK_CUT = 1e-12  # singular values below this share of the largest count as zero
_RESIDUAL = 1e-9  # how far a witness may miss its equations, relative to its size
_MAX_ROUNDS = 60
_THREADS_FROM = 2000  # samples


@dataclass(frozen=True, eq=False)
class Certificate:
    """The verdict and its witness. `unique` is None where rounding leaves it open.

    A unique teacher comes with `multipliers`, unless the data determine every symmetric matrix.
    """

    unique: bool | None
    multipliers: Array | None = field(default=None, repr=False)
    rival: Array | None = field(default=None, repr=False)


def _features(points: Array, rank: int) -> Array:
    """Row k is x_k·x_kᵀ in an orthonormal basis, without the block beyond `rank`."""
    i, j = np.triu_indices(rank, 0, points.shape[1])
    return points[:, i] * points[:, j] * np.where(i == j, 1.0, np.sqrt(2))


def _matrix(coordinates: Array, rank: int, d: int) -> Array:
    """The symmetric C with xᵀCx = _features(x)·coordinates."""
    i, j = np.triu_indices(rank, 0, d)
    matrix = np.zeros((d, d))
    matrix[i, j] = matrix[j, i] = coordinates * np.where(i == j, 1.0, np.sqrt(0.5))
    return matrix


def _rank(triangle: Array) -> int:
    pivots = np.abs(triangle.diagonal())
    return int((pivots > _RANK_CUT * pivots.max(initial=1e-3)).sum())


def _blind_direction(features: Array) -> Array | None:
    """A unit vector that all rows are orthogonal to, if there is one."""
    if not len(features):
        return np.eye(features.shape[1], 1)[:, 0]
    triangle, order = linalg.qr(features, mode="r", pivoting=True, check_finite=False)
    rank = _rank(triangle)
    if rank == features.shape[1]:
        return None
    vector = np.zeros(features.shape[1])
    vector[order[:rank]] = linalg.solve_triangular(triangle[:rank, :rank], -triangle[:rank, rank])
    vector[order[rank]] = 1
    return vector / np.linalg.norm(vector)


def _step_length(values: Array, toll: float) -> float:
    """The s that about maximises Σ log(1 + s·values) − s·toll, by damped Newton steps."""
    s = 0.0
    for _ in range(30):
        ratios = values / (1 + s * values)
        slope, curvature = ratios.sum() - toll, ratios @ ratios + 1e-300
        decrement = abs(slope) / math.sqrt(curvature)
        s += slope / curvature / (1 + decrement)
        if decrement < 0.1:
            break
    return s


def _candidates(outside: Array, null: Array) -> Iterator[tuple[bool, Array]]:
    """Yield (True, y) with VᵀYV ≻ 0, or (False, VᵀCV) with that ≻ 0, as they are found.

    `outside` holds the Vᵀx, and `null` spans the y with YU = 0. Each round projects I on
    the VᵀYV, in coordinates stretched by R, and tests both parts. R then takes a Newton step
    to maximise log det S − μ·tr S, where S = RRᵀ ranges over I + VᵀCV. Lowering μ only once S
    is central keeps the witnesses far better conditioned than μ = 0 does.
    """
    identity = stretch = np.eye(outside.shape[1])
    mu = 0.01
    for _ in range(_MAX_ROUNDS):
        z, metric = outside @ stretch, stretch.T @ stretch
        gram = z @ z.T
        targets = np.array([gram.diagonal(), quadratic_forms(z, metric)])
        _, solution, failed = lapack.dposv(null.T @ gram**2 @ null, (targets @ null).T)
        if failed:
            return
        multipliers, of_metric = (null @ solution).T
        projection = (z.T * multipliers) @ z
        remainder = identity - projection
        if not lapack.dpotrf(projection)[1]:
            yield True, multipliers
        elif not lapack.dpotrf(remainder)[1]:
            yield False, stretch @ remainder @ stretch.T
        newton = remainder - mu * (metric - (z.T * of_metric) @ z)
        values, vectors = np.linalg.eigh(newton)
        length = _step_length(values, mu * float(np.vdot(metric, newton)))
        stretch = stretch @ (vectors * np.sqrt(1 + length * values))
        if values @ values < 1.5:
            mu /= 10


class _Search:
    """The problem in the teacher's eigenbasis, range first, with inputs of unit length."""

    def __init__(self, instance: Instance) -> None:
        self.instance = instance
        values, vectors = np.linalg.eigh(instance.teacher)
        self.spectrum, self.basis = values[::-1], vectors[:, ::-1]
        self.rank = int((values > _RANK_CUT * values[-1]).sum())
        lengths = np.linalg.norm(instance.inputs, axis=1)
        self.rows = np.flatnonzero(lengths)
        self.lengths = lengths[self.rows]
        self.points = instance.inputs[self.rows] / self.lengths[:, None] @ self.basis

    def decide(self) -> Certificate:
        (n, d), rank = self.points.shape, self.rank
        if rank == d or n >= d * (d + 1) // 2:
            blind = _blind_direction(_features(self.points, d))
            if blind is None:
                return Certificate(True)
            if rank == d:
                return self._rival(_matrix(blind, d, d))
        unseen = _blind_direction(self.points)
        if unseen is not None:
            return self._rival(np.outer(unseen, unseen), semidefinite=True)

        # Repeated samples, and others that add no equation, keep the multiplier 0.
        _, order, count, _ = lapack.dpstrf((self.points @ self.points.T) ** 2, tol=1e-13)
        chosen = np.sort(order[:count] - 1)
        tangent = _features(self.points[chosen], rank)
        q, triangle, order = linalg.qr(tangent, pivoting=True, check_finite=False)
        seen = _rank(triangle)
        if seen < tangent.shape[1]:
            blind = _blind_direction(_features(self.points[:, :rank], rank))
            if blind is not None:
                return self._rival(np.pad(_matrix(blind, rank, rank), (0, d - rank)))
        # An equation missed by δ can be met by a change of about δ times this.
        leverage = 10 / abs(triangle[seen - 1, seen - 1]) if seen else 0.0

        def complete(block: Array) -> Certificate:
            """The rival whose VᵀCV is `block`."""
            wanted = -quadratic_forms(self.points[chosen, rank:], block) @ q[:, :seen]
            coordinates = np.zeros(tangent.shape[1])
            coordinates[order[:seen]] = linalg.solve_triangular(triangle[:seen, :seen], wanted)
            direction = _matrix(coordinates, rank, d)
            direction[rank:, rank:] = block
            return self._rival(direction)

        if seen == count:
            return complete(np.eye(d - rank))
        for unique, witness in _candidates(self.points[chosen, rank:], q[:, seen:]):
            verdict = self._multipliers(chosen, witness, leverage) if unique else complete(witness)
            if verdict.unique is not None:
                return verdict
        return Certificate(None)

    def _multipliers(
        self, chosen: NDArray[np.intp], multipliers: Array, leverage: float
    ) -> Certificate:
        """Check the multipliers, and restate them for the inputs as given."""
        points, rank = self.points[chosen], self.rank
        multipliers = multipliers / np.abs(multipliers).max()
        dual = (points.T * multipliers) @ points
        miss = np.linalg.norm(dual[:rank]) + 1e-15
        lowest = np.linalg.eigvalsh(dual[rank:, rank:])[0]
        if miss > _RESIDUAL or lowest <= miss * max(leverage, 10):
            return Certificate(None)
        full = np.zeros(self.instance.n)
        full[self.rows[chosen]] = multipliers / self.lengths[chosen] ** 2
        return Certificate(True, multipliers=full)

    def _rival(self, direction: Array, semidefinite: bool = False) -> Certificate:
        """Check C = `direction`, and step along it as far as is safely PSD."""
        rank = self.rank
        direction = direction / np.linalg.norm(direction)
        miss = np.linalg.norm(quadratic_forms(self.points, direction)) + 1e-15
        if miss > _RESIDUAL:
            return Certificate(None)
        inside, cross, block = (
            direction[:rank, :rank],
            direction[rank:, :rank],
            direction[rank:, rank:],
        )
        step = self.spectrum[0] if rank else 1.0
        if rank and not semidefinite:
            if block.any():
                if np.linalg.eigvalsh(block)[0] <= 10 * miss:
                    return Certificate(None)
                inside = inside - cross.T @ np.linalg.solve(block, cross)  # Schur complement
            root = np.sqrt(self.spectrum[:rank])
            step = 0.9 / max(-np.linalg.eigvalsh(inside / np.outer(root, root))[0], 1 / step)
        change = step * self.basis @ direction @ self.basis.T
        rival = self.instance.teacher + (change + change.T) / 2
        slack = max(-self.spectrum[-1], 0.0) + 1e-13 * np.abs(rival).max()
        if np.linalg.eigvalsh(rival)[0] < -slack or np.array_equal(rival, self.instance.teacher):
            return Certificate(None)
        return Certificate(False, rival=rival)


def certify(instance: Instance) -> Certificate:
    """Decide whether the teacher is the only PSD matrix that fits, and return a checked witness."""
    if not isinstance(instance, Instance):
        raise QsweepError(f"expected a qsweep.Instance, got {type(instance).__name__}")
    if instance.noise.any():
        raise QsweepError("a certificate needs noise-free labels: the teacher does not fit these")
    require_memory(8 * 4 * instance.n * min(instance.n, instance.d**2), "this certificate")
    with blas_threads(None if instance.n >= _THREADS_FROM else 1):
        return _Search(instance).decide()
