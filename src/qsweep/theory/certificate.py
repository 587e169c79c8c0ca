"""Deciding whether the teacher is the only positive semidefinite matrix that fits the data.

Let U span the teacher's range and V its complement. One of two witnesses settles it:

- multipliers y whose Y = Σ y·xxᵀ has YU = 0 and VᵀYV ≻ 0. Any fit A has tr(YA) = 0, so it
  lives on U, where the data must then determine it;
- a symmetric C with xᵀCx = 0 for all x and VᵀCV ≻ 0, which makes A* + εC a rival.

The matrices VᵀYV form a subspace and the VᵀCV its orthogonal complement, so at most one of
them meets the positive definite cone. `separation` finds out which, and its candidates are
checked here.
"""

import functools
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas, lapack

from qsweep.errors import QsweepError
from qsweep.machine import blas_threads, require_memory
from qsweep.model.instance import Instance
from qsweep.model.losses import Array, quadratic_forms
from qsweep.model.precision import Rank, judge_rank
from qsweep.model.sensing import RANK_ONE
from qsweep.theory.separation import Point, Subspace, follow

_RANK_CUT = 1e-12  # singular values below this share of the largest count as zero
_RESIDUAL = 1e-9  # how far a witness may miss its equations, relative to its size
_ROUNDS_BACK = 2  # a path's last points are too close to the edge of the cone to start from
_THREADS_FROM = 2000  # samples
_BLOCK = 64  # columns of LAPACK's workspace


@dataclass(frozen=True, eq=False)
class Certificate:
    """The verdict and its witness. `unique` is None where rounding leaves it open.

    A unique teacher comes with `multipliers`, unless the data determine every symmetric matrix.
    """

    unique: bool | None
    multipliers: Array | None = field(default=None, repr=False)
    rival: Array | None = field(default=None, repr=False)


@functools.lru_cache(maxsize=4)
def _places(rank: int, d: int) -> tuple[NDArray[np.intp], ...]:
    return np.triu_indices(rank, 0, d)


def _features(points: Array, rank: int) -> Array:
    """Row k is x_k·x_kᵀ in an orthonormal basis, without the block beyond `rank`."""
    i, j = _places(rank, points.shape[1])
    return points[:, i] * points[:, j] * np.where(i == j, 1.0, np.sqrt(2))


def _matrix(coordinates: Array, rank: int, d: int) -> Array:
    """The symmetric C with xᵀCx = _features(x)·coordinates."""
    i, j = _places(rank, d)
    matrix = np.zeros((d, d))
    matrix[i, j] = matrix[j, i] = coordinates * np.where(i == j, 1.0, np.sqrt(0.5))
    return matrix


def _pivoted(matrix: Array) -> tuple[Array, NDArray[np.intp], Array]:
    """QR with pivoting, as LAPACK packs it: R over the reflectors, the order, and their scales.

    For small matrices SciPy's `qr` takes three times as long, and Q is seldom needed.
    """
    if not matrix.size:
        return matrix, np.arange(matrix.shape[1]), np.zeros(0)
    packed, order, scales, *_ = lapack.dgeqp3(matrix, lwork=_BLOCK * (matrix.shape[1] + 1))
    return packed, order - 1, scales


def _divide(triangle: Array, right_side: Array, transposed: bool = False) -> Array:
    """Reads the upper triangle alone."""
    if not right_side.size:
        return right_side
    return lapack.dtrtrs(triangle, right_side, trans=transposed)[0]


def _rank(triangle: Array) -> int:
    pivots = np.abs(triangle.diagonal())
    return int((pivots > _RANK_CUT * pivots.max(initial=1e-3)).sum())


def _blind_direction(features: Array) -> Array | None:
    """A unit vector that all rows are orthogonal to, if there is one."""
    if not len(features):
        return np.eye(features.shape[1], 1)[:, 0]
    triangle, order, _ = _pivoted(features)
    rank = _rank(triangle)
    if rank == features.shape[1]:
        return None
    vector = np.zeros(features.shape[1])
    vector[order[:rank]] = _divide(triangle[:rank, :rank], -triangle[:rank, rank])
    vector[order[rank]] = 1
    return vector / np.linalg.norm(vector)


class Certifier:
    """Verdicts for one teacher. Each search starts from where the last one went."""

    def __init__(self, teacher: Array, rank: Rank | int) -> None:
        """`rank` is as judged from a given teacher, or that with which the teacher was drawn."""
        values, vectors = np.linalg.eigh(teacher)
        self.teacher, self.spectrum, self.basis = teacher, values[::-1], vectors[:, ::-1]
        self.rank, self.exact = rank if isinstance(rank, Rank) else judge_rank(values, drawn=rank)
        self.start: Point | None = None
        self.independent = 0  # this many leading inputs are known each to add an equation

    def certify(self, inputs: Array) -> Certificate:
        """The inputs of all calls are leading rows of one matrix."""
        n, d = inputs.shape
        require_memory(8 * 4 * n * min(n, d**2), "this certificate")
        with blas_threads(None if n >= _THREADS_FROM else 1):
            verdict = _Search(self, inputs).decide()
        # A rival is one at any higher rank too, but multipliers hold for this rank alone.
        return verdict if self.exact or verdict.multipliers is None else Certificate(None)


class _Search:
    """The problem in the teacher's eigenbasis, range first, with inputs of unit length."""

    def __init__(self, owner: Certifier, inputs: Array) -> None:
        self.owner, self.rank, self.n = owner, owner.rank, len(inputs)
        lengths = np.linalg.norm(inputs, axis=1)
        self.rows = np.flatnonzero(lengths)
        self.lengths = lengths[self.rows]
        self.points = inputs[self.rows] / self.lengths[:, None] @ owner.basis

    def decide(self) -> Certificate:
        (n, d), rank = self.points.shape, self.rank
        if rank == d or n >= d * (d + 1) // 2:
            blind = _blind_direction(_features(self.points, d))
            if blind is None:
                return Certificate(True)
            if rank == d:
                return self._rival(_matrix(blind, d, d))
        if (n < d or not rank) and (rival := self._unseen()):
            return rival

        chosen = self._independent()
        # YU = 0 binds `seen` multipliers to the others. Pivoting picks well-conditioned ones.
        tangent = _features(self.points[chosen], rank)
        triangle, order, scales = _pivoted(tangent.T)
        chosen, seen = chosen[order], _rank(triangle)
        if seen < tangent.shape[1]:
            if rival := self._unseen():
                return rival
            blind = _blind_direction(_features(self.points[:, :rank], rank))
            if blind is not None:
                return self._rival(np.pad(_matrix(blind, rank, rank), (0, d - rank)))
        bound = triangle[:seen, :seen]
        # An equation missed by δ can be met by a change of about δ times this.
        leverage = 10 / abs(bound[-1, -1]) if seen else 0.0

        def complete(block: Array) -> Certificate:
            """The rival whose VᵀCV is `block`."""
            wanted = -quadratic_forms(self.points[chosen[:seen], rank:], block)
            coordinates = np.zeros(len(triangle))
            if seen:
                coordinates[:seen] = _divide(bound, wanted, transposed=True)
                q = triangle[:, :seen], scales[:seen]
                coordinates = lapack.dormqr("L", "N", *q, coordinates, lwork=1)[0]
            direction = _matrix(coordinates, rank, d)
            direction[rank:, rank:] = block
            return self._rival(direction)

        if seen == len(chosen):
            return complete(np.eye(d - rank))
        coupling = _divide(bound, triangle[:seen, seen:])
        space = Subspace(self.points[:, rank:], chosen, coupling)
        for start in filter(None, [self.owner.start, Point.cold(d - rank)]):
            path: deque[Point] = deque(maxlen=_ROUNDS_BACK + 1)
            for point, multipliers, block in follow(space, start):
                path.append(point)
                if multipliers is not None:
                    verdict = self._multipliers(chosen, multipliers, leverage)
                else:
                    verdict = Certificate(None) if block is None else complete(block)
                if verdict.unique is not None:
                    self.owner.start = path[0]
                    return verdict
        return Certificate(None)

    def _independent(self) -> NDArray[np.intp]:
        """Repeated samples, and others that add no equation, keep the multiplier 0."""
        n = len(self.points)
        if n <= self.owner.independent:
            return np.arange(n)
        gram = blas.dsyrk(1.0, self.points.T, trans=1)
        _, order, count, _ = lapack.dpstrf(np.square(gram, out=gram), tol=1e-13, overwrite_a=1)
        self.owner.independent = n if count == n else self.owner.independent
        return np.sort(order[:count] - 1).astype(np.intp)

    def _unseen(self) -> Certificate | None:
        """The rival along a direction that no input has a part in, if there is one."""
        unseen = _blind_direction(self.points)
        return None if unseen is None else self._rival(np.outer(unseen, unseen), semidefinite=True)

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
        full = np.zeros(self.n)
        full[self.rows[chosen]] = multipliers / self.lengths[chosen] ** 2
        return Certificate(True, multipliers=full)

    def _rival(self, direction: Array, semidefinite: bool = False) -> Certificate:
        """Check C = `direction`, and step along it as far as is safely PSD."""
        rank, teacher = self.rank, self.owner.teacher
        spectrum, basis = self.owner.spectrum, self.owner.basis
        direction = direction / np.linalg.norm(direction)
        miss = np.linalg.norm(quadratic_forms(self.points, direction)) + 1e-15
        if miss > _RESIDUAL:
            return Certificate(None)
        inside, cross, block = (
            direction[:rank, :rank],
            direction[rank:, :rank],
            direction[rank:, rank:],
        )
        step = spectrum[0] if rank else 1.0
        if rank and not semidefinite:
            if block.any():
                if np.linalg.eigvalsh(block)[0] <= 10 * miss:
                    return Certificate(None)
                inside = inside - cross.T @ np.linalg.solve(block, cross)  # Schur complement
            root = np.sqrt(spectrum[:rank])
            step = 0.9 / max(-np.linalg.eigvalsh(inside / np.outer(root, root))[0], 1 / step)
        change = step * basis @ direction @ basis.T
        rival = teacher + (change + change.T) / 2
        slack = max(-spectrum[-1], 0.0) + 1e-13 * np.abs(rival).max()
        if np.linalg.eigvalsh(rival)[0] < -slack or np.array_equal(rival, teacher):
            return Certificate(None)
        return Certificate(False, rival=rival)


def require_certifiable(instance: object) -> None:
    if not isinstance(instance, Instance):
        raise QsweepError(f"expected a qsweep.Instance, got {type(instance).__name__}")
    if instance.teacher is None:
        raise QsweepError("a certificate says whether the teacher is the only fit, so it needs one")
    if instance.sensing != RANK_ONE:
        raise QsweepError(f"certificates are for {RANK_ONE} sensing (got {instance.sensing})")
    if instance.noise.any():
        raise QsweepError("a certificate needs noise-free labels: the teacher does not fit these")


def certify(instance: Instance) -> Certificate:
    """Decide whether the teacher is the only PSD matrix that fits, and return a checked witness."""
    require_certifiable(instance)
    return Certifier(instance.teacher, instance._rank).certify(instance.inputs)
