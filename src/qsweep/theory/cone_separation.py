"""Which of a subspace of symmetric matrices and its complement meets the definite cone.

The subspace holds the p × p matrices Y = Σ y·vvᵀ whose multipliers y obey linear constraints,
and its complement the matrices C. A primal-dual interior-point method (Nesterov–Todd scaling,
with Mehrotra's corrector) minimises the gap tr(SZ) = p·(a + b) over

    Z = Y + a·I ≻ 0 with tr Z = p,        S = C + b·I ≻ 0 with tr C = p.

At the optimum a = −b, so one of the two shifts turns negative on the way, and leaves its matrix
definite. A point need not be feasible, so one from a neighbouring problem is a good start.

The number of samples may be left open. The Newton system of fewer samples is a leading block of
that of more, so one Cholesky factor predicts the optimal b for each number. A round then steps
towards the problem at which that changes sign, and one path finds the witnesses on both sides.
"""

import bisect
from collections.abc import Iterator
from typing import NamedTuple, Self

from qsweep.devices.numpy_device import Array, Device

_MAX_ROUNDS = 40
_SMALLEST_GAP = 1e-13  # of a + b, which starts near 1; rounding has taken over long before
_PREDICTS_BELOW = 0.3  # a wider gap predicts the threshold worse than the caller guesses it
_PREDICTS_FROM = 20  # and so does a smaller p, where one sample changes too much
_AIM = 0.2  # each step aims at this share of the gap
_TO_BOUNDARY = 0.9  # and goes at most this share of the way to the edge of the cone
_STEP_LENGTHS = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02, 0.005, 1e-3, 0)


class Point(NamedTuple):
    """S = R·Λ·Rᵀ and Z = R⁻ᵀ·Λ·R⁻¹: in the coordinates that R stretches, both are diagonal."""

    stretch: Array  # R
    values: Array  # the diagonal of Λ

    @classmethod
    def cold(cls, device: Device, size: int) -> Self:
        return cls(device.eye(size), device.zeros(size) + 1)

    @property
    def gap(self) -> float:
        return float(self.values @ self.values) / len(self.values)


class Round(NamedTuple):
    """What one Newton step found, if anything, for this many leading samples."""

    samples: int
    multipliers: Array | None  # a y whose Y is definite, with zeros for the later samples
    block: Array | None  # a definite C


def outer_sum(rows: Array, weights: Array) -> Array:
    """Σ weight·zzᵀ over the rows z, by two symmetric products, which cost half a general one."""
    up, down = (rows[part] * abs(weights[part, None]) ** 0.5 for part in (weights > 0, weights < 0))
    return up.T @ up - down.T @ down


def forms(device: Device, rows: Array, symmetric: Array) -> Array:
    """zᵀMz for each row z. One triangle of M is enough."""
    halved = device.shift(device.copy(symmetric), -symmetric.diagonal() / 2)
    return 2 * device.xp.linalg.vecdot(device.times_lower(rows, halved.T), rows)


class Subspace:
    """The Y made of `points`, with y[:k] = −coupling·y[k:] for a coupling of k rows."""

    def __init__(self, device: Device, points: Array, coupling: Array) -> None:
        self.device, self.points, self.coupling = device, points, coupling
        self.size, self.bound = points.shape[1], len(coupling)
        # The trace of I, and then of each free multiplier's Y.
        self.traces = device.prepend(self.size, self.reduce((points**2).sum(1)))

    def expand(self, free: Array) -> Array:
        return self.device.xp.concat([-(self.coupling @ free), free])

    def reduce(self, values: Array) -> Array:
        """The adjoint of `expand`."""
        return values[self.bound :] - values[: self.bound] @ self.coupling

    def gram(self, stretched: Array) -> Array:
        """The lower triangle of the inner products of the Y that each free multiplier makes."""
        device, bound, free = self.device, stretched[: self.bound], stretched[self.bound :]
        gram = device.gram(free)
        gram *= gram
        if not self.bound:
            return gram
        own, cross = device.gram(bound), free @ bound.T
        own *= own
        cross *= cross
        half = device.times_lower(self.coupling.T, device.shift(own, -own.diagonal() / 2))
        half -= cross
        return device.add_both_products(gram, self.coupling, half.T)


class _Step(NamedTuple):
    primal: Array  # ΔS, stretched
    dual: Array  # ΔZ, stretched
    unknowns: Array  # a and the free multipliers, after a full step
    offset: float  # b after a full step
    samples: int


class _Newton:
    """The optimality conditions, linearised at a point. The shift a is the first multiplier.

    Right sides are kept halfway through the solve, after the forward substitution. To drop the last
    samples is then to cut them short.
    """

    def __init__(self, space: Subspace, point: Point) -> None:
        self._space, self._point, self._device = space, point, space.device
        self._shift = space.device.shift
        self._stretched = space.points @ point.stretch
        self._metric = point.stretch.T @ point.stretch  # the I in Z, stretched

    def factor(self) -> bool:
        """Near the optimum, or if I is a Y, the system is singular to rounding: nudge it."""
        space, device, values = self._space, self._device, self._point.values
        system = device.zeros(len(space.traces), len(space.traces)).T  # by columns, for LAPACK
        system[1:, 1:] = space.gram(self._stretched)
        system[:, 0] = self._measure(self._metric)
        for nudge in (0.0, 1e-14, 1e-11):
            if nudge:
                self._shift(system, nudge * system.diagonal())
            if (factor := device.cholesky(device.copy(system))) is not None:
                break
        else:
            return False
        missed = space.reduce(self._stretched**2 @ values)
        missed = device.prepend(self._metric.diagonal() @ values - space.size, missed)
        self._factor, self._missed = factor, device.substitute(factor, missed)
        self._traces = device.substitute(factor, space.traces)
        return True

    def predict(self, fewest: int) -> int:
        """The fewest samples with which a step to the optimum ends at b ≥ 0, or else all."""
        sums = (self._missed * self._traces).cumsum(0)[fewest - self._space.bound : -1]
        return fewest + int((sums < self._space.size).sum())

    def _solve(self, halfway: Array, trace: float, samples: int) -> tuple[Array, float]:
        """The unknowns whose matrix has this trace, and the b that makes that possible."""
        kept, whole = slice(1 + samples - self._space.bound), self._device.zeros(len(halfway))
        halfway, traces = halfway[kept], self._traces[kept]
        offset = float((traces @ halfway - trace) / (traces @ traces))
        whole[kept] = halfway - offset * traces
        return self._device.substitute(self._factor, whole, transposed=True), offset

    def _is_definite(self, matrix: Array) -> bool:
        """Overwrites `matrix`."""
        return self._device.cholesky(matrix.T) is not None

    def _combine(self, unknowns: Array) -> Array:
        """Y + a·I, stretched."""
        total = outer_sum(self._stretched, self._space.expand(unknowns[1:]))
        return total + unknowns[0] * self._metric

    def _measure(self, matrix: Array) -> Array:
        """The adjoint of `_combine`."""
        measured = self._space.reduce(forms(self._device, self._stretched, matrix))
        return self._device.prepend(self._device.dot(self._metric, matrix), measured)

    def _halfway(self, primal: Array) -> Array:
        """What a stretched S misses its equations by at b = 0, halfway through the solve."""
        missed = self._measure(primal)
        missed[0] -= self._space.size
        return self._device.substitute(self._factor, missed)

    def step(self, samples: int) -> _Step:
        """A step towards the central path, with the second-order term of a step to the optimum.

        It is solved as a change to that step, which also removes that step's rounding.
        """
        space, device, values = self._space, self._device, self._point.values
        trial, _ = self._solve(self._missed, space.size, samples)
        primal = -self._combine(trial)
        dual = self._shift(-primal, -values)
        product = primal @ dual
        bend = (product + product.T) / (-values[:, None] - values)
        primal += self._shift(bend, _AIM * self._point.gap / values)
        halfway = self._halfway(self._shift(device.copy(primal), values))
        change, offset = self._solve(halfway, space.size - space.traces @ trial, samples)
        correction = self._combine(change)
        return _Step(primal - correction, dual + correction, trial + change, offset, samples)

    def step_length(self, change: Array) -> float:
        def safe(length: float) -> bool:
            return self._is_definite(
                self._shift(length / _TO_BOUNDARY * change, self._point.values)
            )

        return _STEP_LENGTHS[bisect.bisect_left(_STEP_LENGTHS[:-1], True, key=safe)]

    def find_multipliers(self, step: _Step) -> Array | None:
        """A y with Y ≻ 0, from the end of the full dual step."""
        dual = self._shift(step.dual - step.unknowns[0] * self._metric, self._point.values)
        return self._space.expand(step.unknowns[1:]) if self._is_definite(dual) else None

    def find_block(self, step: _Step, length: float) -> Array | None:
        """A C ≻ 0, from the end of the primal step of this length.

        A short step leaves part of the point's infeasibility, which the least change removes. The
        end is measured afresh, so that the change also removes the step's rounding.
        """
        _, offset = self._solve(self._missed, 0.0, step.samples)
        if length * step.offset + (1 - length) * offset >= 0:
            return None
        stretch, primal = self._point.stretch, self._shift(length * step.primal, self._point.values)
        least, offset = self._solve(self._halfway(primal), 0.0, step.samples)
        block = stretch @ (primal - self._combine(least)) @ stretch.T
        block = self._shift((block + block.T) / 2, -offset)
        return block if self._is_definite(self._device.copy(block)) else None

    def move(self, step: _Step, primal: float, dual: float) -> Point | None:
        """The point after steps of these lengths. None if there is no way on."""
        device, values = self._device, self._point.values
        root = device.cholesky(self._shift(primal * step.primal, values).T)
        if root is None or primal == dual == 0:
            return None
        product = device.times_lower(self._shift(dual * step.dual, values), root)
        squares, vectors = device.xp.linalg.eigh(device.times_lower(product.T, root))
        if not (squares[0] > 0 and squares.mean() > _SMALLEST_GAP):
            return None
        stretch = device.times_lower(self._point.stretch, root) @ (vectors * squares**-0.25)
        return Point(stretch, squares**0.5)


def follow(space: Subspace, start: Point, fewest: int, guess: int) -> Iterator[Round | Point]:
    """What each Newton step finds and then where it ends, until rounding stops them.

    A step is for `fewest` or more leading samples. Their number starts at `guess`. It changes only
    at a smaller gap than at its last change, since a change sets the path back, and two numbers
    could take turns for ever.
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
        yield Round(samples, multipliers, block)
        if (moved := newton.move(step, primal, dual)) is None:
            return
        yield (point := moved)
