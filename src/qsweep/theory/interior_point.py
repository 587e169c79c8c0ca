"""Finding a positive definite matrix in a subspace of symmetric matrices, or in its complement.

The subspace holds the p × p matrices Y = Σ y·vvᵀ, with one vector v for each sample, whose
multipliers y obey linear constraints. Its orthogonal complement holds the matrices C. A primal-dual
interior-point method minimises the duality gap tr(SZ) = p·(a + b) over

    Z = Y + a·I ≻ 0 with tr Z = p,        S = C + b·I ≻ 0 with tr C = p.

S is the primal matrix and Z the dual. At the optimum a = −b, so one of the two shifts turns
negative on the way, which makes its Y or C positive definite. An iterate need not be feasible, so
one from a neighbouring problem is a good start. The method uses the scaling of Nesterov and Todd
(SIAM Journal on Optimization, 1998) and the corrector of Mehrotra (the same journal, 1992).

The number of samples may be left open. The Newton system for fewer samples is a leading block of
the system for more, so one Cholesky factor predicts the optimal b for every number of samples. Each
step then heads for the number at which b changes sign, and one path of iterates finds the witnesses
on both sides of it.
"""

import bisect
from collections.abc import Iterator
from typing import NamedTuple, Self

from qsweep.devices.numpy_device import Array, Device

# The constants below are heuristics. They affect the number of steps and whether a solve ends
# undecided, but not the truth of a verdict, since `certificate` checks every witness. This one is
# the most Newton steps in one solve.
_MAX_ROUNDS = 40
# A solve stops at this gap a + b. The gap starts near 1, and rounding dominates well before this.
_SMALLEST_GAP = 1e-13
# The solver chooses the number of samples only below this gap. At a wider gap, its prediction of
# the threshold is worse than the caller's guess.
_PREDICTS_BELOW = 0.3
# It also needs matrices of at least this size p. In smaller ones, one sample changes too much.
_PREDICTS_FROM = 20
# The centring parameter: each step aims at this share of the current gap.
_CENTRING = 0.2
# A step goes at most this share of the way to the boundary of the positive definite cone.
_TO_BOUNDARY = 0.9
# The step lengths that are tried, as fractions of a full Newton step.
_STEP_LENGTHS = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02, 0.005, 1e-3, 0)


class Point(NamedTuple):
    """An iterate of the interior-point method: a primal S and a dual Z, in Nesterov–Todd form.

    S = R·Λ·Rᵀ and Z = R⁻ᵀ·Λ·R⁻¹, so in the coordinates scaled by R both equal the diagonal matrix
    Λ.

    Attributes:
        scaling: The matrix R.
        values: The diagonal of Λ.
    """

    scaling: Array
    values: Array

    @classmethod
    def cold(cls, device: Device, size: int) -> Self:
        """Return the default starting iterate, at which both matrices are the identity."""
        return cls(device.eye(size), device.zeros(size) + 1)

    @property
    def gap(self) -> float:
        """The duality gap tr(SZ) of the primal and dual matrices, divided by their dimension."""
        return float(self.values @ self.values) / len(self.values)


class Candidate(NamedTuple):
    """The unverified witness, if any, that one Newton step of the interior-point method found.

    Attributes:
        samples: The number of leading samples that the step used.
        multipliers: A y for which Y = Σ y·vvᵀ is positive definite, with zeros for the later
            samples; or None.
        block: A positive definite matrix C in the orthogonal complement of all such Y; or None.
    """

    samples: int
    multipliers: Array | None
    block: Array | None


def outer_sum(rows: Array, weights: Array) -> Array:
    """Return Σ w·zzᵀ over the rows z of `rows` and their `weights` w.

    The positive and the negative weights each take one symmetric product, which costs half as much
    as a general product.
    """
    positive, negative = (
        rows[part] * abs(weights[part, None]) ** 0.5 for part in (weights > 0, weights < 0)
    )
    return positive.T @ positive - negative.T @ negative


def quadratic_forms(device: Device, rows: Array, symmetric: Array) -> Array:
    """Return zᵀMz for each row z of `rows`, where M is the matrix `symmetric`.

    Only one triangle of M is multiplied, which halves the cost.
    """
    halved = device.shift(device.copy(symmetric), -symmetric.diagonal() / 2)
    return 2 * device.xp.linalg.vecdot(device.times_lower(rows, halved.T), rows)


class Subspace:
    """The subspace of matrices Y = Σ y·vvᵀ whose multipliers y obey linear constraints.

    The vectors v are the rows of `points`. The first k multipliers are "basic": they follow from
    the other, "free" ones by y[:k] = −coupling·y[k:], where `coupling` has k rows.

    Attributes:
        size: The dimension p of the matrices.
        n_basic: The number k of basic multipliers.
        traces: The trace of I, followed by the trace of the Y that each free multiplier generates.
    """

    def __init__(self, device: Device, points: Array, coupling: Array) -> None:
        self.device, self.points, self.coupling = device, points, coupling
        self.size, self.n_basic = points.shape[1], len(coupling)
        self.traces = device.prepend(self.size, self.reduce((points**2).sum(1)))

    def expand(self, free: Array) -> Array:
        """Return all multipliers: the basic ones that the constraints determine, then `free`."""
        return self.device.xp.concat([-(self.coupling @ free), free])

    def reduce(self, values: Array) -> Array:
        """Map a value for each sample to one for each free multiplier: the adjoint of `expand`."""
        return values[self.n_basic :] - values[: self.n_basic] @ self.coupling

    def gram(self, scaled_points: Array) -> Array:
        """Return the Gram matrix of the subspace's basis, in its lower triangle only.

        The basis has one matrix Σ y·vvᵀ for each free multiplier, and the inner product is
        Frobenius's. The vectors v are the rows of `scaled_points`, which are `points` in the
        iterate's scaled coordinates.
        """
        device, basic, free = (
            self.device,
            scaled_points[: self.n_basic],
            scaled_points[self.n_basic :],
        )
        gram = device.gram(free)
        gram *= gram
        if not self.n_basic:
            return gram
        basic_gram, cross = device.gram(basic), free @ basic.T
        basic_gram *= basic_gram
        cross *= cross
        half = device.times_lower(
            self.coupling.T, device.shift(basic_gram, -basic_gram.diagonal() / 2)
        )
        half -= cross
        return device.rank_2k_update(gram, self.coupling, half.T)


class _Step(NamedTuple):
    """A full Newton step of the interior-point method.

    Attributes:
        primal: The change in the primal matrix S = C + b·I, in scaled coordinates.
        dual: The change in the dual matrix Z = Y + a·I, in scaled coordinates.
        unknowns: The shift a, followed by the free multipliers of Y, after the step.
        offset: The shift b after the step.
        samples: The number of leading samples that the step uses.
    """

    primal: Array
    dual: Array
    unknowns: Array
    offset: float
    samples: int


class _Newton:
    """The Newton system of the interior-point method at one iterate, and the steps it gives.

    The unknowns are the shift a of the dual matrix Z = Y + a·I, followed by the free multipliers of
    Y. Call `factor` first. Right-hand sides are stored after the forward substitution with the
    Cholesky factor. Truncating such a vector then gives the system without the last samples.
    """

    def __init__(self, space: Subspace, point: Point) -> None:
        self._space, self._point, self._device = space, point, space.device
        self._shift = space.device.shift
        self._scaled_points = space.points @ point.scaling
        self._metric = (
            point.scaling.T @ point.scaling
        )  # the I in Z = Y + a·I, in scaled coordinates

    def factor(self) -> bool:
        """Form the Newton system and take its Cholesky factor; return whether that succeeded.

        The system is numerically singular near the optimum, or if I lies in the subspace. Its
        diagonal is then raised by a relative 1e-14, or failing that 1e-11.
        """
        space, device, values = self._space, self._device, self._point.values
        system = device.zeros(len(space.traces), len(space.traces)).T  # by columns, for LAPACK
        system[1:, 1:] = space.gram(self._scaled_points)
        system[:, 0] = self._measure(self._metric)
        for jitter in (0.0, 1e-14, 1e-11):
            if jitter:
                self._shift(system, jitter * system.diagonal())
            if (factor := device.cholesky(device.copy(system))) is not None:
                break
        else:
            return False
        residual = space.reduce(self._scaled_points**2 @ values)
        residual = device.prepend(self._metric.diagonal() @ values - space.size, residual)
        self._factor, self._residual = factor, device.substitute(factor, residual)
        self._traces = device.substitute(factor, space.traces)
        return True

    def predict(self, fewest: int) -> int:
        """Predict the smallest sample size, from `fewest` up, at which the teacher is unique.

        That is the first size at which a full Newton step to the optimum gives the primal shift
        b ≥ 0. If there is none, return the number of all samples.
        """
        sums = (self._residual * self._traces).cumsum(0)[fewest - self._space.n_basic : -1]
        return fewest + int((sums < self._space.size).sum())

    def _solve(self, forward: Array, trace: float, samples: int) -> tuple[Array, float]:
        """Finish a Newton solve for the first `samples` samples; return the unknowns and b.

        `forward` is the right-hand side after forward substitution. The primal shift b is chosen so
        that the matrix Y + a·I of the unknowns has the given `trace`. The multipliers of later
        samples are 0.
        """
        kept, padded = slice(1 + samples - self._space.n_basic), self._device.zeros(len(forward))
        forward, traces = forward[kept], self._traces[kept]
        offset = float((traces @ forward - trace) / (traces @ traces))
        padded[kept] = forward - offset * traces
        return self._device.substitute(self._factor, padded, transposed=True), offset

    def _is_definite(self, matrix: Array) -> bool:
        """Return whether `matrix` is positive definite, by a Cholesky that may overwrite it."""
        return self._device.cholesky(matrix.T) is not None

    def _combine(self, unknowns: Array) -> Array:
        """Return the matrix Y + a·I, in scaled coordinates, from a and Y's free multipliers."""
        total = outer_sum(self._scaled_points, self._space.expand(unknowns[1:]))
        return total + unknowns[0] * self._metric

    def _measure(self, matrix: Array) -> Array:
        """Return the inner products of a scaled `matrix` with I and with the subspace's basis.

        This is the adjoint of `_combine`.
        """
        measured = self._space.reduce(quadratic_forms(self._device, self._scaled_points, matrix))
        return self._device.prepend(self._device.dot(self._metric, matrix), measured)

    def _forward_residual(self, primal: Array) -> Array:
        """Return the residual of a primal matrix's constraints, after forward substitution.

        `primal` is S = C + b·I in scaled coordinates, and the residual is taken at b = 0. The
        result is a right-hand side for `_solve`.
        """
        residual = self._measure(primal)
        residual[0] -= self._space.size
        return self._device.substitute(self._factor, residual)

    def step(self, samples: int) -> _Step:
        """Return Mehrotra's predictor-corrector step for the first `samples` samples.

        The predictor aims at the optimum. The corrector adds the predictor's second-order term, and
        aims at the central path. It is solved as a change to the predictor, which also removes the
        predictor's rounding error.
        """
        space, device, values = self._space, self._device, self._point.values
        predictor, _ = self._solve(self._residual, space.size, samples)
        primal = -self._combine(predictor)
        dual = self._shift(-primal, -values)
        product = primal @ dual
        second_order = (product + product.T) / (-values[:, None] - values)
        primal += self._shift(second_order, _CENTRING * self._point.gap / values)
        forward = self._forward_residual(self._shift(device.copy(primal), values))
        change, offset = self._solve(forward, space.size - space.traces @ predictor, samples)
        correction = self._combine(change)
        return _Step(primal - correction, dual + correction, predictor + change, offset, samples)

    def step_length(self, change: Array) -> float:
        """Return the longest tabulated step along `change` that stays safely positive definite.

        `change` is a step of the primal or of the dual matrix, in scaled coordinates. The length is
        a fraction of that step, and may be 0.
        """

        def safe(length: float) -> bool:
            return self._is_definite(
                self._shift(length / _TO_BOUNDARY * change, self._point.values)
            )

        return _STEP_LENGTHS[bisect.bisect_left(_STEP_LENGTHS[:-1], True, key=safe)]

    def find_multipliers(self, step: _Step) -> Array | None:
        """Return the multipliers y after the full dual step if Σ y·vvᵀ ≻ 0, and else None."""
        dual = self._shift(step.dual - step.unknowns[0] * self._metric, self._point.values)
        return self._space.expand(step.unknowns[1:]) if self._is_definite(dual) else None

    def find_block(self, step: _Step, length: float) -> Array | None:
        """Return a positive definite C orthogonal to the subspace, if the primal step gives one.

        C comes from the primal matrix after a step of this `length`; the result is None if it is
        not positive definite. A partial step leaves some infeasibility, which the correction of
        least norm removes. The residual is computed afresh, so that the correction also removes the
        step's rounding error.
        """
        _, offset = self._solve(self._residual, 0.0, step.samples)
        if length * step.offset + (1 - length) * offset >= 0:
            return None
        scaling, primal = self._point.scaling, self._shift(length * step.primal, self._point.values)
        correction, offset = self._solve(self._forward_residual(primal), 0.0, step.samples)
        block = scaling @ (primal - self._combine(correction)) @ scaling.T
        block = self._shift((block + block.T) / 2, -offset)
        return block if self._is_definite(self._device.copy(block)) else None

    def move(self, step: _Step, primal_length: float, dual_length: float) -> Point | None:
        """Return the next iterate, after a primal and a dual step of the given lengths.

        Return None if both lengths are 0, if a matrix is not positive definite after its step, or
        if the duality gap has fallen to rounding level.
        """
        device, values = self._device, self._point.values
        root = device.cholesky(self._shift(primal_length * step.primal, values).T)
        if root is None or primal_length == dual_length == 0:
            return None
        product = device.times_lower(self._shift(dual_length * step.dual, values), root)
        squares, vectors = device.xp.linalg.eigh(device.times_lower(product.T, root))
        if not (squares[0] > 0 and squares.mean() > _SMALLEST_GAP):
            return None
        scaling = device.times_lower(self._point.scaling, root) @ (vectors * squares**-0.25)
        return Point(scaling, squares**0.5)


def follow_path(
    space: Subspace, start: Point, fewest: int, guess: int
) -> Iterator[Candidate | Point]:
    """Run the interior-point method, yielding each Newton step's `Candidate` and then its `Point`.

    The iteration ends when rounding prevents progress, or after `_MAX_ROUNDS` steps. The caller
    stops earlier once a candidate passes its check.

    Each step uses some number of leading samples, which moves towards the predicted threshold of
    uniqueness. The number changes only at a smaller duality gap than at its last change, since a
    change sets the iteration back, and two numbers could otherwise alternate for ever.

    Args:
        space: The subspace of the matrices Y, for the largest number of samples.
        start: The first iterate.
        fewest: The smallest number of samples that a step may use.
        guess: The number of samples that the first step uses.
    """
    point, samples = start, guess
    changes_below = _PREDICTS_BELOW if space.size >= _PREDICTS_FROM else 0.0
    for _ in range(_MAX_ROUNDS):
        newton = _Newton(space, point)
        if not newton.factor():
            return
        if point.gap < changes_below and (predicted := newton.predict(fewest)) != samples:
            samples, changes_below = predicted, point.gap
        step = newton.step(samples)
        if not space.device.xp.isfinite(step.unknowns).all():
            return
        primal, dual = newton.step_length(step.primal), newton.step_length(step.dual)
        multipliers = newton.find_multipliers(step)
        block = newton.find_block(step, primal) if multipliers is None else None
        yield Candidate(samples, multipliers, block)
        if (moved := newton.move(step, primal, dual)) is None:
            return
        yield (point := moved)
