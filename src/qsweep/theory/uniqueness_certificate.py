"""Deciding whether the teacher A* is the only positive semidefinite (PSD) matrix that fits.

A matrix A fits if xᵀAx = xᵀA*x for every input x. Let the columns of U span the teacher's range,
and those of V its orthogonal complement. One of two witnesses settles the question:

- Unique: multipliers y, one for each input, whose Y = Σ y·xxᵀ has YU = 0 and VᵀYV ≻ 0. Any PSD fit
  A then has tr(YA) = 0, so its range lies in that of U, where the data must determine it.
- Not unique: a symmetric C with xᵀCx = 0 for all inputs and VᵀCV ≻ 0. For small ε, A* + εC is then
  a "rival": another PSD matrix that fits.

The matrices VᵀYV form a subspace and the VᵀCV its orthogonal complement, so at most one of the two
contains a positive definite matrix. `certificate_equations` constructs the subspace,
`interior_point` searches both by an interior-point method, and this module checks the candidates
with a margin for rounding.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from qsweep._util.cores_and_memory import blas_threads
from qsweep.devices.numpy_device import HOST, Array, Device, Indices, to_host
from qsweep.model.teacher_rank import Rank, judge_rank
from qsweep.theory.certificate_equations import Elimination, null_matrix, null_vector
from qsweep.theory.interior_point import Candidate, Point, follow_path, outer_sum, quadratic_forms

# The largest residual that a witness may leave in its equations, relative to its size. It is a
# heuristic: a lower one leaves more cases undecided, and a higher one makes the proof weaker.
RESIDUAL = 1e-9
# From this many samples on, BLAS may use all its threads; below, it gets one. It is a heuristic for
# the size at which threads repay their overhead.
_THREADS_FROM = 2000
# From this many samples on, the solver pauses after each Newton step so that it can be
# checkpointed. With fewer, a whole solve takes seconds at most.
_PAUSES_FROM = 1000


@dataclass(frozen=True, eq=False)
class Certificate:
    """The result of `certify`: whether the teacher is the only fit to the data, with a witness.

    Attributes:
        unique: Whether the teacher is the only positive semidefinite matrix that fits, or under
            the criterion "least-trace" the only one of least trace. None if rounding errors leave
            that undecided.
        multipliers: The proof of uniqueness: a number y for each input x, such that Σ y·xxᵀ
            vanishes on the teacher's range and is positive definite on its complement. For least
            trace, that holds for I − Σ y·xxᵀ, and for complex inputs xxᴴ replaces xxᵀ. None (the
            default) with any other verdict, or if the data determine the matrix or its trace.
        rival: Another positive semidefinite matrix that fits, if the teacher is not unique. For
            least trace, its trace is not above the teacher's. Default None.
    """

    unique: bool | None
    multipliers: Array | None = field(default=None, repr=False)
    rival: Array | None = field(default=None, repr=False)


class Certifier:
    """Certifies uniqueness of the fit for one teacher, on nested sets of inputs.

    Each interior-point solve is warm-started from the last iterate of the previous solve.

    Attributes:
        spectrum, basis: The teacher's eigenvalues, largest first, and its eigenvectors as columns.
        rank: The number of eigenvalues that are certainly positive.
        exact: Whether the other eigenvalues are certainly zero.
        start: The iterate from which the next solve starts, or None before the first.
        independent: A number of leading inputs whose matrices xxᵀ are known to be linearly
            independent.
        checks_range: Whether to look for a rival whose range lies in the teacher's. A caller that
            has ruled those out may switch it off.
    """

    def __init__(self, teacher: Array, rank: Rank | int, device: Device = HOST) -> None:
        """Diagonalise `teacher` on `device`.

        `rank` is either a `Rank` that was judged from the teacher's entries, or the integer rank
        with which the teacher was drawn.
        """
        self.device = device
        with device.reporting_failures():
            self.teacher = device.put(teacher)
            values, vectors = device.xp.linalg.eigh(self.teacher)
            values, self.basis = to_host(values), device.xp.flip(vectors, (1,))
        self.spectrum = values[::-1]
        self.judged_rank = rank if isinstance(rank, Rank) else judge_rank(values, drawn=rank)
        self.rank, self.exact = self.judged_rank
        self.start: Point | None = None
        self.independent, self.checks_range = 0, True

    def problem(self, inputs: Array) -> "Problem":
        """Return the question that this certifier answers, for these `inputs`."""
        return Problem(self, inputs)

    def _null_basis(self) -> Array:
        """Return the columns that span the space in which the solver's iterates lie."""
        return self.basis[:, self.rank :]

    def certify(self, inputs: Array) -> Certificate:
        """Return the certificate of whether the teacher is the only PSD fit on these `inputs`.

        Across calls, `inputs` must always be leading rows of the same matrix.
        """
        with self.working(len(inputs)):
            return self.problem(inputs).decide()

    def window(self, inputs: Array, fewest: int) -> "Window | None":
        """Prepare one solve for all sample sizes from `fewest` up to the number of `inputs`.

        Sample size n stands for the first n rows. The range is clipped to the sizes that need the
        interior-point method. Return None if no such size is left, or if the inputs are not in
        general position.
        """
        d, rank = len(self.teacher), self.rank
        # Outside these sizes, counting equations and unknowns decides without a solve.
        fewest = max(fewest, d * rank - rank * (rank - 1) // 2 + 1)
        most = min(len(inputs), d * (d + 1) // 2 - 1)
        if not rank or fewest > most:
            return None
        with self.working(most):
            problem = self.problem(inputs[:most])
            if len(problem.independent()) < most:
                return None
            elimination = problem.eliminate(np.arange(fewest))
            if not elimination.complete:
                return None
            elimination.extend(np.arange(fewest, most))
        return Window(problem, elimination, range(fewest, most + 1))

    @contextlib.contextmanager
    def working(self, n: int) -> Iterator[None]:
        """Return a context manager in which to compute a certificate on `n` samples.

        It checks that the device has enough memory, sets the number of BLAS threads, and reports a
        failure of the device as a QsweepError.
        """
        self.device.require_memory(8 * 4 * n * min(n, len(self.teacher) ** 2), "this certificate")
        with blas_threads(None if n >= _THREADS_FROM else 1), self.device.reporting_failures():
            yield

    def snapshot(self) -> dict[str, Array]:
        """Return the warm start of the next solve as NumPy arrays for a checkpoint; {} if none.

        It is expressed in the inputs' coordinates, because each device may choose a different basis
        for the teacher's null space.
        """
        if self.start is None:
            return {}
        axes = self._null_basis() @ self.start.scaling
        return {"axes": to_host(axes), "values": to_host(self.start.values)}

    def restore(self, snapshot: Mapping[str, Array]) -> None:
        """Set the warm start of the next solve from the result of `snapshot`, if that has one."""
        if "axes" in snapshot:
            axes, values = (self.device.put(snapshot[name]) for name in ("axes", "values"))
            self.start = Point(self._null_basis().T @ axes, values)


@dataclass
class Window:
    """A range of sample sizes that one interior-point solve handles together.

    The solver moves between the sizes, towards the one at which the fit becomes unique.

    Attributes:
        problem: The inputs, up to the largest size.
        elimination: The constraints on the multipliers of those inputs.
        sizes: The sample sizes.
    """

    problem: "Problem"
    elimination: Elimination
    sizes: range
    _path: Iterator[tuple[int, Certificate] | None] | None = None

    def among(self, low: int, last: int) -> range:
        """Return the window's sample sizes n with `low` < n ≤ `last`."""
        return range(max(self.sizes.start, low + 1), min(self.sizes.stop, last + 1))

    def certify(self, sizes: range, guess: int) -> tuple[int, Certificate] | None:
        """Solve until one of `sizes` has a verdict, and return that size with its certificate.

        The solver starts at the size `guess`. A large problem returns None after each Newton step,
        so that it can be checkpointed, and continues when the call is repeated.
        """
        path = self._path or self.problem.separate(self.elimination, sizes, guess)
        with self.problem.owner.working(sizes[-1]):
            result = next(path)
        self._path = None if result else path
        return result


class Problem:
    """The question of whether the teacher is the only PSD fit, for one set of inputs.

    Attributes:
        owner: The `Certifier` that holds the teacher and the warm start.
        rows, lengths: The indices and the lengths of the inputs that are not zero.
        points: Those inputs, scaled to unit length and expressed in the teacher's eigenbasis. The
            first `rank` coordinates lie in the teacher's range.
    """

    def __init__(self, owner: Certifier, inputs: Array) -> None:
        self.owner, self.rank, self.n, self.device = owner, owner.rank, len(inputs), owner.device
        self.linalg, inputs = self.device.xp.linalg, self.device.put(inputs)
        lengths = self.linalg.norm(inputs, axis=1)
        self.rows = np.flatnonzero(to_host(lengths))
        self.lengths = lengths[self.rows]
        self.points = inputs[self.rows] / self.lengths[:, None] @ owner.basis

    def eliminate(self, rows: Indices) -> Elimination:
        """Return the constraints on the multipliers of the points with these indices, solved."""
        return Elimination(self.device, self.points, self.rank, rows)

    def decide(self) -> Certificate:
        """Return the certificate for all of this problem's inputs.

        Linear algebra alone settles the cases where the data determine every symmetric matrix,
        where the teacher has full rank, and where the inputs are too few or too degenerate. The
        interior-point method decides the rest.
        """
        (n, d), rank, device = self.points.shape, self.rank, self.device
        if rank == d or n >= d * (d + 1) // 2:
            null = null_matrix(device, self.points, d)
            if null is None:
                return Certificate(True)
            if rank == d:
                return self._rival(null)
        if (n < d or not rank) and (rival := self._null_space_rival()):
            return rival
        elimination = self.eliminate(self.independent())
        if not elimination.complete:
            if rival := self._null_space_rival():
                return rival
            if (null := self._null_in_range()) is not None:
                return self._rival(null)
        samples = len(elimination.rows)
        if samples == elimination.n_basic:
            return self._rival(elimination.direction(device.eye(d - rank)))
        path = self.separate(elimination, range(samples, samples + 1), samples)
        return next(filter(None, path))[1]

    def separate(
        self, elimination: Elimination, sizes: range, guess: int
    ) -> Iterator[tuple[int, Certificate] | None]:
        """Run the interior-point method, and yield a sample size from `sizes` with its certificate.

        A size counts leading rows of `elimination`, and the solver starts at the size `guess`. It
        tries the warm start and then a cold start. If neither gives a witness that passes its
        check, the certificate is undecided. Before the result, a large problem yields None after
        each Newton step, when `owner.start` holds the current iterate.
        """
        space, samples, warm = elimination.subspace(sizes[-1]), guess, self.owner.start
        extra = len(space.points) - sizes[-1]  # the points that are no samples
        for start in filter(None, [warm, Point.cold(self.device, space.size)]):
            for event in follow_path(space, start, sizes[0] + extra, guess + extra):
                if isinstance(event, Point):
                    self.owner.start = event
                    if samples >= _PAUSES_FROM:
                        yield None
                    continue
                samples = event.samples - extra
                verdict = self._check(elimination, event._replace(samples=samples))
                if verdict.unique is not None:
                    # If the teacher's true rank may be higher than `rank`, a rival is still a
                    # rival, but the multipliers prove nothing.
                    holds = self.owner.exact or not verdict.unique
                    yield samples, verdict if holds else Certificate(None)
                    return
        self.owner.start = warm  # the iterate of a stalled solve is a bad warm start
        yield samples, Certificate(None)

    def _check(self, elimination: Elimination, candidate: Candidate) -> Certificate:
        """Verify a Newton step's candidate witness, and return the resulting certificate.

        The certificate is undecided if the step has no candidate, or if the candidate fails.
        """
        dropped = len(elimination.rows) - candidate.samples
        if candidate.multipliers is not None:
            return self._check_multipliers(
                elimination, candidate.multipliers[: candidate.samples], dropped
            )
        if candidate.block is not None:
            return self._rival(elimination.direction(candidate.block), dropped)
        return Certificate(None)

    def independent(self) -> Indices:
        """Return the indices of a largest set of inputs whose xxᵀ are linearly independent.

        The other inputs, such as repeated ones, add no equation, and keep the multiplier 0.
        """
        n = len(self.points)
        if n <= self.owner.independent:
            return np.arange(n)
        gram = self.device.gram(self.points)
        gram *= gram
        chosen = self.device.independent(gram, tolerance=1e-13)
        self.owner.independent = n if len(chosen) == n else self.owner.independent
        return chosen

    def _null_in_range(self) -> Array | None:
        """Return a symmetric matrix on the teacher's range that no input detects, or else None."""
        return null_matrix(self.device, self.points, self.rank) if self.owner.checks_range else None

    def _null_space_rival(self) -> Certificate | None:
        """Return the certificate from a rival A* + ε·vvᵀ, where v is orthogonal to every input.

        Return None if the inputs span the whole space, so that there is no such v.
        """
        null = null_vector(self.device, self.points)
        return None if null is None else self._rival(null[:, None] * null, semidefinite=True)

    def _check_multipliers(
        self, elimination: Elimination, multipliers: Array, dropped: int, identity: float = 0.0
    ) -> Certificate:
        """Verify that `multipliers` prove the teacher unique, and return the certificate.

        Y = Σ y·xxᵀ must vanish on the teacher's range, and be positive definite on its complement
        by a margin above that residual; otherwise the certificate is undecided. The certificate's
        multipliers are for the original inputs, without the last `dropped` of them. A positive
        `identity` adds that multiple of I to Y, and the proof is then one of least trace.
        """
        chosen, rank = elimination.rows[: len(multipliers)], self.rank
        scale = abs(multipliers).max()
        multipliers, identity = multipliers / scale, identity / float(scale)
        dual = self.device.shift(outer_sum(self.points[chosen], multipliers), identity)
        residual = self.linalg.norm(dual[:rank]) + 1e-15
        lowest = self.linalg.eigvalsh(dual[rank:, rank:])[0]
        lowest = min(lowest, identity or lowest)
        if residual > RESIDUAL or lowest <= residual * max(elimination.sensitivity, 10):
            return Certificate(None)
        full = np.zeros(self.n - dropped)
        full[self.rows[chosen]] = to_host(multipliers / self.lengths[chosen] ** 2)
        return Certificate(True, multipliers=-full / identity if identity else full)

    def _rival(self, direction: Array, dropped: int = 0, semidefinite: bool = False) -> Certificate:
        """Build another PSD fit A* + εC along C = `direction`, and return it as a certificate.

        C is given in the teacher's eigenbasis, and must have xᵀCx = 0 for all inputs but the last
        `dropped`. The step ε is short enough to keep the matrix positive semidefinite, which any
        step does if C itself is `semidefinite`. The certificate is undecided if a check fails.
        """
        rank, teacher = self.rank, self.owner.teacher
        spectrum, basis = self.owner.spectrum, self.owner.basis
        direction = direction / self.linalg.norm(direction)
        points = self.points[: len(self.points) - dropped]
        residual = self.linalg.norm(quadratic_forms(self.device, points, direction)) + 1e-15
        if residual > RESIDUAL:
            return Certificate(None)
        inside, cross, block = (
            direction[:rank, :rank],
            direction[rank:, :rank],
            direction[rank:, rank:],
        )
        step = float(spectrum[0]) if rank else 1.0
        if rank and not semidefinite:
            if block.any():
                if self.linalg.eigvalsh(block)[0] <= 10 * residual:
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
