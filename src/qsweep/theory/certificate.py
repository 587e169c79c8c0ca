"""Deciding whether the teacher is the only positive semidefinite matrix that fits the data.

Let U span the teacher's range and V its complement. One of two witnesses settles it:

- multipliers y whose Y = Σ y·xxᵀ has YU = 0 and VᵀYV ≻ 0. Any fit A has tr(YA) = 0, so it
  lives on U, where the data must then determine it;
- a symmetric C with xᵀCx = 0 for all x and VᵀCV ≻ 0, which makes A* + εC a rival.

The matrices VᵀYV form a subspace and the VᵀCV its orthogonal complement, so at most one of
them meets the positive definite cone. `separation` finds out which, and its candidates are
checked here.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from qsweep._util.errors import QsweepError
from qsweep._util.machine import CERTIFICATES_FROM, blas_threads
from qsweep.devices.device_selection import DeviceName, choose_device
from qsweep.devices.numpy_device import HOST, Array, Device, Indices, to_host
from qsweep.model.instance import Instance
from qsweep.model.sensing import RANK_ONE
from qsweep.model.teacher_rank import Rank, judge_rank
from qsweep.theory.cone_separation import Point, Round, follow, forms, outer_sum
from qsweep.theory.tangent_equations import Elimination, blind_matrix, blind_vector

_RESIDUAL = 1e-9  # how far a witness may miss its equations, relative to its size
_THREADS_FROM = 2000  # samples
_PAUSES_FROM = 1000  # samples; with fewer, a whole path takes seconds at most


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
        with self.working(len(inputs)):
            return _Problem(self, inputs).decide()

    def window(self, inputs: Array, fewest: int) -> "Window | None":
        """For `fewest` or more of these rows. None unless they are in general position."""
        d, rank = len(self.teacher), self.rank
        # Outside these sizes counting decides, with no path.
        fewest = max(fewest, d * rank - rank * (rank - 1) // 2 + 1)
        most = min(len(inputs), d * (d + 1) // 2 - 1)
        if not rank or fewest > most:
            return None
        with self.working(most):
            problem = _Problem(self, inputs[:most])
            if len(problem.independent()) < most:
                return None
            elimination = Elimination(self.device, problem.points, rank, np.arange(fewest))
            if not elimination.complete:
                return None
            elimination.extend(np.arange(fewest, most))
        return Window(problem, elimination, range(fewest, most + 1))

    @contextlib.contextmanager
    def working(self, n: int) -> Iterator[None]:
        self.device.require_memory(8 * 4 * n * min(n, len(self.teacher) ** 2), "this certificate")
        with blas_threads(None if n >= _THREADS_FROM else 1), self.device.reporting_failures():
            yield

    def snapshot(self) -> dict[str, Array]:
        """The next start, in the inputs' coordinates: each device finds another basis for V."""
        if self.start is None:
            return {}
        axes = self.basis[:, self.rank :] @ self.start.stretch
        return {"axes": to_host(axes), "values": to_host(self.start.values)}

    def restore(self, snapshot: Mapping[str, Array]) -> None:
        if "axes" in snapshot:
            axes, values = (self.device.put(snapshot[name]) for name in ("axes", "values"))
            self.start = Point(self.basis[:, self.rank :].T @ axes, values)


@dataclass
class Window:
    """Sample sizes that share one path, which heads for the threshold."""

    problem: "_Problem"
    elimination: Elimination
    sizes: range
    _path: Iterator[tuple[int, Certificate] | None] | None = None

    def among(self, low: int, last: int) -> range:
        """Its sizes above `low`, up to `last`."""
        return range(max(self.sizes.start, low + 1), min(self.sizes.stop, last + 1))

    def certify(self, sizes: range, guess: int) -> tuple[int, Certificate] | None:
        """The first verdict that the path meets for one of these sizes, and that size.

        A long path returns None after each step, and goes on when the call is repeated.
        """
        path = self._path or self.problem.separate(self.elimination, sizes, guess)
        with self.problem.owner.working(sizes[-1]):
            found = next(path)
        self._path = None if found else path
        return found


class _Problem:
    """The data in the teacher's eigenbasis, range first, with inputs of unit length."""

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
            blind = blind_matrix(device, self.points, d)
            if blind is None:
                return Certificate(True)
            if rank == d:
                return self._rival(blind)
        if (n < d or not rank) and (rival := self._unseen()):
            return rival
        elimination = Elimination(device, self.points, rank, self.independent())
        if not elimination.complete:
            if rival := self._unseen():
                return rival
            if (blind := blind_matrix(device, self.points, rank)) is not None:
                return self._rival(blind)
        samples = len(elimination.rows)
        if samples == elimination.bound:
            return self._rival(elimination.direction(device.eye(d - rank)))
        path = self.separate(elimination, range(samples, samples + 1), samples)
        return next(filter(None, path))[1]

    def separate(
        self, elimination: Elimination, sizes: range, guess: int
    ) -> Iterator[tuple[int, Certificate] | None]:
        """One of these numbers of the elimination's rows, and its verdict.

        Before that comes a None for each pause, at which the owner's start is on the path.
        """
        space, samples, warm = elimination.subspace(sizes[-1]), guess, self.owner.start
        for start in filter(None, [warm, Point.cold(self.device, space.size)]):
            for found in follow(space, start, sizes[0], guess):
                if isinstance(found, Point):
                    self.owner.start = found
                    if samples >= _PAUSES_FROM:
                        yield None
                    continue
                samples, verdict = found.samples, self._check(elimination, found)
                if verdict.unique is not None:
                    # A rival is one at any higher rank too. Multipliers hold for this rank alone.
                    holds = self.owner.exact or not verdict.unique
                    yield samples, verdict if holds else Certificate(None)
                    return
        self.owner.start = warm  # where a path has stalled is no start for the next
        yield samples, Certificate(None)

    def _check(self, elimination: Elimination, found: Round) -> Certificate:
        dropped = len(elimination.rows) - found.samples
        if found.multipliers is not None:
            return self._multipliers(elimination, found.multipliers[: found.samples], dropped)
        if found.block is not None:
            return self._rival(elimination.direction(found.block), dropped)
        return Certificate(None)

    def independent(self) -> Indices:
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
        unseen = blind_vector(self.device, self.points)
        return None if unseen is None else self._rival(unseen[:, None] * unseen, semidefinite=True)

    def _multipliers(
        self, elimination: Elimination, multipliers: Array, dropped: int
    ) -> Certificate:
        """Check the multipliers, and restate them for the inputs, less the `dropped` last ones."""
        chosen, rank = elimination.rows[: len(multipliers)], self.rank
        multipliers = multipliers / abs(multipliers).max()
        dual = outer_sum(self.points[chosen], multipliers)
        miss = self.linalg.norm(dual[:rank]) + 1e-15
        lowest = self.linalg.eigvalsh(dual[rank:, rank:])[0]
        if miss > _RESIDUAL or lowest <= miss * max(elimination.leverage, 10):
            return Certificate(None)
        full = np.zeros(self.n - dropped)
        full[self.rows[chosen]] = to_host(multipliers / self.lengths[chosen] ** 2)
        return Certificate(True, multipliers=full)

    def _rival(self, direction: Array, dropped: int = 0, semidefinite: bool = False) -> Certificate:
        """Check C = `direction` on all but the `dropped` last inputs, and step safely along it."""
        rank, teacher = self.rank, self.owner.teacher
        spectrum, basis = self.owner.spectrum, self.owner.basis
        direction = direction / self.linalg.norm(direction)
        points = self.points[: len(self.points) - dropped]
        miss = self.linalg.norm(forms(self.device, points, direction)) + 1e-15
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
