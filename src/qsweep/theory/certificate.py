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
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from qsweep.devices.choice import DeviceName, choose_device
from qsweep.devices.costs import CERTIFICATES_FROM
from qsweep.devices.host import HOST, Array, Device, Indices, to_host
from qsweep.errors import QsweepError
from qsweep.machine import blas_threads
from qsweep.model.instance import Instance
from qsweep.model.precision import Rank, judge_rank
from qsweep.model.sensing import RANK_ONE
from qsweep.theory.separation import Point, Subspace, follow

_RANK_CUT = 1e-12  # singular values below this share of the largest count as zero
_RESIDUAL = 1e-9  # how far a witness may miss its equations, relative to its size
_ROUNDS_BACK = 2  # a path's last points are too close to the edge of the cone to start from
_THREADS_FROM = 2000  # samples


@dataclass(frozen=True, eq=False)
class Certificate:
    """The verdict of `certify`, and its witness.

    Attributes:
        unique: Whether the teacher is the only PSD fit. None where rounding leaves it open.
        multipliers: The n numbers y that prove it unique. None (the default) with any other
            verdict, or if the data determine every symmetric matrix.
        rival: Another PSD matrix that fits, if the teacher is not unique. Default None.
    """

    unique: bool | None
    multipliers: Array | None = field(default=None, repr=False)
    rival: Array | None = field(default=None, repr=False)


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
    """The symmetric C with xᵀCx = _features(x)·coordinates."""
    i, j, norms = _places(rank, d)
    matrix = device.zeros(d, d)
    matrix[i, j] = matrix[j, i] = coordinates / device.put(norms)
    return matrix


def _forms(points: Array, matrix: Array) -> Array:
    return ((points @ matrix) * points).sum(1)


def _rank(triangle: Array) -> int:
    pivots = np.abs(to_host(triangle.diagonal()))
    return int((pivots > _RANK_CUT * pivots.max(initial=1e-3)).sum())


def _blind_direction(device: Device, features: Array) -> Array | None:
    """A unit vector that all rows are orthogonal to, if there is one."""
    triangle, order, _ = device.pivoted_qr(features)
    rank = _rank(triangle)
    if rank == features.shape[1]:
        return None
    vector = device.zeros(features.shape[1])
    if rank:
        vector[order[:rank]] = device.divide(triangle[:rank, :rank], -triangle[:rank, rank])
    vector[order[rank]] = 1
    return vector / device.xp.linalg.norm(vector)


class Certifier:
    """Verdicts for one teacher. Each search starts from where the last one went."""

    def __init__(self, teacher: Array, rank: Rank | int, device: Device = HOST) -> None:
        """`rank` is as judged from a given teacher, or that with which the teacher was drawn."""
        self.device = device
        with device.reporting_failures():
            self.teacher = device.put(teacher)
            values, vectors = device.xp.linalg.eigh(self.teacher)
            values, self.basis = to_host(values), device.xp.flip(vectors, (1,))
        self.spectrum = values[::-1]
        self.rank, self.exact = rank if isinstance(rank, Rank) else judge_rank(values, drawn=rank)
        self.start: Point | None = None
        self.independent = 0  # this many leading inputs are known each to add an equation

    def certify(self, inputs: Array) -> Certificate:
        """The inputs of all calls are leading rows of one matrix."""
        n, d = inputs.shape
        self.device.require_memory(8 * 4 * n * min(n, d**2), "this certificate")
        with blas_threads(None if n >= _THREADS_FROM else 1), self.device.reporting_failures():
            verdict = _Search(self, inputs).decide()
        # A rival is one at any higher rank too, but multipliers hold for this rank alone.
        return verdict if self.exact or verdict.multipliers is None else Certificate(None)

    def snapshot(self) -> dict[str, Array | float]:
        """The next start, in the inputs' coordinates: each device finds another basis for V."""
        if self.start is None:
            return {}
        stretch, values, multipliers, shift = self.start
        axes = self.basis[:, self.rank :] @ stretch
        arrays = {"axes": axes, "values": values, "multipliers": multipliers}
        return {name: to_host(array) for name, array in arrays.items()} | {"shift": shift}

    def restore(self, snapshot: Mapping[str, Array]) -> None:
        if "axes" in snapshot:
            axes, values, multipliers = (
                self.device.put(snapshot[name]) for name in ("axes", "values", "multipliers")
            )
            stretch = self.basis[:, self.rank :].T @ axes
            self.start = Point(stretch, values, multipliers, float(snapshot["shift"]))


class _Search:
    """The problem in the teacher's eigenbasis, range first, with inputs of unit length."""

    def __init__(self, owner: Certifier, inputs: Array) -> None:
        self.owner, self.rank, self.n, self.device = owner, owner.rank, len(inputs), owner.device
        self.linalg, inputs = self.device.xp.linalg, self.device.put(inputs)
        lengths = self.linalg.norm(inputs, axis=1)
        self.rows = np.flatnonzero(to_host(lengths))
        self.lengths = lengths[self.rows]
        self.points = inputs[self.rows] / self.lengths[:, None] @ owner.basis

    def decide(self) -> Certificate:
        (n, d), rank, device = self.points.shape, self.rank, self.device
        if rank == d or n >= d * (d + 1) // 2:
            blind = _blind_direction(device, _features(device, self.points, d))
            if blind is None:
                return Certificate(True)
            if rank == d:
                return self._rival(_matrix(device, blind, d, d))
        if (n < d or not rank) and (rival := self._unseen()):
            return rival

        chosen = self._independent()
        # YU = 0 binds `seen` multipliers to the others. Pivoting picks well-conditioned ones.
        tangent = _features(device, self.points[chosen], rank)
        triangle, order, scales = device.pivoted_qr(tangent.T)
        chosen, seen = chosen[order], _rank(triangle)
        if seen < tangent.shape[1]:
            if rival := self._unseen():
                return rival
            blind = _blind_direction(device, _features(device, self.points[:, :rank], rank))
            if blind is not None:
                direction = device.zeros(d, d)
                direction[:rank, :rank] = _matrix(device, blind, rank, rank)
                return self._rival(direction)
        bound = triangle[:seen, :seen]
        # An equation missed by δ can be met by a change of about δ times this.
        leverage = 10 / abs(float(bound[-1, -1])) if seen else 0.0

        def complete(block: Array) -> Certificate:
            """The rival whose VᵀCV is `block`."""
            wanted = -_forms(self.points[chosen[:seen], rank:], block)
            coordinates = device.zeros(len(triangle))
            if seen:
                coordinates[:seen] = device.divide(bound, wanted, transposed=True)
                coordinates = device.reflect(triangle[:, :seen], scales[:seen], coordinates)
            direction = _matrix(device, coordinates, rank, d)
            direction[rank:, rank:] = block
            return self._rival(direction)

        if seen == len(chosen):
            return complete(device.eye(d - rank))
        coupling = device.divide(bound, triangle[:seen, seen:])
        space = Subspace(device, self.points[:, rank:], chosen, coupling)
        for start in filter(None, [self.owner.start, Point.cold(device, d - rank)]):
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

    def _independent(self) -> Indices:
        """Repeated samples, and others that add no equation, keep the multiplier 0."""
        n = len(self.points)
        if n <= self.owner.independent:
            return np.arange(n)
        gram = self.device.gram(self.points)
        gram *= gram
        chosen = self.device.independent(gram, tolerance=1e-13)
        self.owner.independent = n if len(chosen) == n else self.owner.independent
        return chosen

    def _unseen(self) -> Certificate | None:
        """The rival along a direction that no input has a part in, if there is one."""
        unseen = _blind_direction(self.device, self.points)
        return None if unseen is None else self._rival(unseen[:, None] * unseen, semidefinite=True)

    def _multipliers(self, chosen: Indices, multipliers: Array, leverage: float) -> Certificate:
        """Check the multipliers, and restate them for the inputs as given."""
        points, rank = self.points[chosen], self.rank
        multipliers = multipliers / abs(multipliers).max()
        dual = (points.T * multipliers) @ points
        miss = self.linalg.norm(dual[:rank]) + 1e-15
        lowest = self.linalg.eigvalsh(dual[rank:, rank:])[0]
        if miss > _RESIDUAL or lowest <= miss * max(leverage, 10):
            return Certificate(None)
        full = np.zeros(self.n)
        full[self.rows[chosen]] = to_host(multipliers / self.lengths[chosen] ** 2)
        return Certificate(True, multipliers=full)

    def _rival(self, direction: Array, semidefinite: bool = False) -> Certificate:
        """Check C = `direction`, and step along it as far as is safely PSD."""
        rank, teacher = self.rank, self.owner.teacher
        spectrum, basis = self.owner.spectrum, self.owner.basis
        direction = direction / self.linalg.norm(direction)
        miss = self.linalg.norm(_forms(self.points, direction)) + 1e-15
        if miss > _RESIDUAL:
            return Certificate(None)
        inside, cross, block = (
            direction[:rank, :rank],
            direction[rank:, :rank],
            direction[rank:, rank:],
        )
        step = float(spectrum[0]) if rank else 1.0
        if rank and not semidefinite:
            if block.any():
                if self.linalg.eigvalsh(block)[0] <= 10 * miss:
                    return Certificate(None)
                inside = inside - cross.T @ self.linalg.solve(block, cross)  # Schur complement
            root = self.device.put(np.sqrt(spectrum[:rank]))
            lowest = float(self.linalg.eigvalsh(inside / (root[:, None] * root))[0])
            step = 0.9 / max(-lowest, 1 / step)
        change = step * basis @ direction @ basis.T
        rival = teacher + (change + change.T) / 2
        slack = max(-spectrum[-1], 0.0) + 1e-13 * float(abs(rival).max())
        if self.linalg.eigvalsh(rival)[0] < -slack or (rival == teacher).all():
            return Certificate(None)
        return Certificate(False, rival=to_host(rival))


def require_certifiable(instance: object) -> None:
    if not isinstance(instance, Instance):
        raise QsweepError(f"expected a qsweep.Instance, got {type(instance).__name__}")
    if instance.teacher is None:
        raise QsweepError("a certificate says whether the teacher is the only fit, so it needs one")
    if instance.sensing != RANK_ONE:
        raise QsweepError(f"certificates are for {RANK_ONE} sensing (got {instance.sensing})")
    if instance.noise.any():
        raise QsweepError("a certificate needs noise-free labels: the teacher does not fit these")


def certify(instance: Instance, *, device: DeviceName = "cpu") -> Certificate:
    """Decide whether the teacher is the only PSD matrix that fits, and return a checked witness.

    Args:
        instance: Inputs under rank-one sensing, labelled by a teacher with no noise.
        device: "cpu" (the default), or "cuda" or "cuda:1" for a GPU, which takes over from 500
            samples on. A `torch.device` is used at any size. The witness is a NumPy array.
    """
    require_certifiable(instance)
    chosen = choose_device(device, worthwhile=instance.n >= CERTIFICATES_FROM)
    return Certifier(instance.teacher, instance._rank, chosen).certify(instance.inputs)
