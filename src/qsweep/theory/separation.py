"""Which of a subspace of symmetric matrices and its complement meets the definite cone.

The subspace holds the p × p matrices Y = Σ y·vvᵀ whose multipliers y obey linear constraints,
and its complement the matrices C. A primal-dual interior-point method (Nesterov–Todd scaling,
with Mehrotra's corrector) minimises the gap tr(SZ) = p·(a + b) over

    Z = Y + a·I ≻ 0 with tr Z = p,        S = C + b·I ≻ 0 with tr C = p.

At the optimum a = −b, so one of the two shifts turns negative on the way, and leaves its matrix
definite. A point need not be feasible, so one from a neighbouring problem is a good start.
"""

import bisect
from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import NamedTuple, Self

from qsweep.devices.host import Array, Device, Indices

_MAX_ROUNDS = 40
_SMALLEST_GAP = 1e-13  # of a + b, which starts near 1; rounding has taken over long before
_AIM = 0.3  # each step aims at this share of the gap
_TO_BOUNDARY = 0.9  # and goes at most this share of the way to the edge of the cone
_STEP_LENGTHS = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02, 0.005, 1e-3, 0)


class Point(NamedTuple):
    """S = R·Λ·Rᵀ and Z = R⁻ᵀ·Λ·R⁻¹: in the coordinates that R stretches, both are diagonal."""

    stretch: Array  # R
    values: Array  # the diagonal of Λ
    multipliers: Array  # y, for every sample that has been met
    shift: float  # a

    @classmethod
    def cold(cls, device: Device, size: int) -> Self:
        return cls(device.eye(size), device.zeros(size) + 1, device.zeros(0), 1.0)


class Round(NamedTuple):
    """What one Newton step found, if anything."""

    start: Point
    multipliers: Array | None  # a y whose Y is definite
    block: Array | None  # a definite C


class Subspace:
    """The Y made of `points[rows]`, with y[:k] = −coupling·y[k:] for a coupling of k rows."""

    def __init__(self, device: Device, points: Array, rows: Indices, coupling: Array) -> None:
        self.device, self.points, self.rows, self.coupling = device, points[rows], rows, coupling
        self.samples, self.size = points.shape
        self.bound = len(coupling)
        # The trace of each free multiplier's Y, and then of I.
        self.traces = device.append(self.reduce((self.points**2).sum(1)), self.size)

    def expand(self, free: Array) -> Array:
        return self.device.xp.concat([-(self.coupling @ free), free])

    def reduce(self, values: Array) -> Array:
        """The adjoint of `expand`."""
        return values[self.bound :] - values[: self.bound] @ self.coupling

    def gram(self, stretched: Array) -> Array:
        """The lower triangle of the inner products of the Y that each free multiplier makes."""
        bound, free = stretched[: self.bound], stretched[self.bound :]
        gram = self.device.gram(free)
        gram *= gram
        if not self.bound:
            return gram
        own, cross = bound @ bound.T, free @ bound.T
        own *= own
        cross *= cross
        own /= 2
        half = self.coupling.T @ own
        half -= cross
        return self.device.add_both_products(gram, self.coupling, half.T)


class _Step(NamedTuple):
    primal: Array  # ΔS, stretched
    dual: Array  # ΔZ, stretched
    free: Array  # the change in the free multipliers, then in a
    offset: float  # b after a full step


class _Newton:
    """The optimality conditions, linearised at a point. The shift a is one more multiplier."""

    def __init__(self, space: Subspace, point: Point, feasible: bool) -> None:
        self._space, self._point, self._device = space, point, space.device
        self._shift, append = space.device.shift, space.device.append
        self._stretched = space.points @ point.stretch
        self._metric = point.stretch.T @ point.stretch  # the I in Z, stretched
        self._free = append(point.multipliers[space.rows[space.bound :]], point.shift)
        # Z − Y − a·I, stretched. It costs an eighth of a round, and a full step removes it.
        self.miss = None if feasible else self._shift(-self._combine(self._free), point.values)
        if self.miss is not None and abs(self.miss).max() < 1e-9 * point.values.min():
            self.miss = None

    def factor(self) -> bool:
        """Near the optimum, or if I is a Y, the system is singular to rounding: nudge it."""
        device, size = self._device, len(self._free)
        system = device.zeros(size, size).T  # by columns, as LAPACK takes it
        system[:-1, :-1] = self._space.gram(self._stretched)
        system[-1] = self._measure(self._metric)
        for nudge in (0.0, 1e-14, 1e-11):
            if nudge:
                self._shift(system, nudge * system.diagonal())
            if (factor := device.cholesky(device.copy(system))) is not None:
                self._factor = factor
                self._along_traces = self._solve(self._space.traces)
                return True
        return False

    def _solve(self, right_side: Array) -> Array:
        return self._device.cholesky_solve(self._factor, right_side)

    def _is_definite(self, matrix: Array) -> bool:
        """Overwrites `matrix`."""
        return self._device.cholesky(matrix.T) is not None

    def _combine(self, free: Array) -> Array:
        """Y + a·I, stretched."""
        z = self._stretched
        return (z.T * self._space.expand(free[:-1])) @ z + free[-1] * self._metric

    def _measure(self, matrix: Array) -> Array:
        """The adjoint of `_combine`."""
        forms = self._space.reduce(self._device.forms(self._stretched, matrix))
        return self._device.append(forms, self._device.dot(self._metric, matrix))

    def _step(self, aim: Array | None) -> _Step:
        """The step with Λ + ΔS + ΔZ = `aim` (or 0) that ends on both sets of equations."""
        size, traces = self._space.size, self._space.traces
        terms = [term for term in (aim, self.miss) if term is not None]
        right_side = self._measure(reduce(add, terms)) if terms else 0 * traces
        right_side[-1] -= size
        free = self._solve(right_side)
        offset = (traces @ (self._free + free) - size) / (traces @ self._along_traces)
        free -= offset * self._along_traces
        dual = self._combine(free)
        if self.miss is not None:
            dual -= self.miss
        primal = -dual if aim is None else aim - dual
        return _Step(self._shift(primal, -self._point.values), dual, free, offset)

    def corrected_step(self) -> _Step:
        """A step towards the central path, with the second-order term of a step to the optimum."""
        values, trial = self._point.values, self._step(None)
        product = trial.primal @ trial.dual
        bend = (product + product.T) / (-values[:, None] - values)
        return self._step(self._shift(bend, _AIM * (values @ values / len(values)) / values))

    def step_length(self, change: Array) -> float:
        def safe(length: float) -> bool:
            return self._is_definite(
                self._shift(length / _TO_BOUNDARY * change, self._point.values)
            )

        return _STEP_LENGTHS[bisect.bisect_left(_STEP_LENGTHS[:-1], True, key=safe)]

    def find_multipliers(self, step: _Step, length: float) -> Array | None:
        """A y with Y ≻ 0, from the end of the dual step of this length or of the full one."""
        for s in sorted({length, 1.0}):
            free = self._free + s * step.free
            dual = self._shift(s * step.dual - free[-1] * self._metric, self._point.values)
            if self._is_definite(dual if self.miss is None else dual - (1 - s) * self.miss):
                return self._space.expand(free[:-1])
        return None

    def find_block(self, step: _Step, length: float) -> Array | None:
        """A C ≻ 0, from the end of the primal step of this length.

        A short step leaves part of the point's infeasibility, which the least change removes.
        """
        stretch, values, traces = self._point.stretch, self._point.values, self._space.traces
        forms = self._space.reduce(self._stretched**2 @ values)
        free = self._solve(
            self._device.append(forms, self._metric.diagonal() @ values - len(values))
        )
        own = (traces @ free) / (traces @ self._along_traces)
        offset = length * step.offset + (1 - length) * own
        if offset >= 0:
            return None
        change = length * step.primal
        change -= (1 - length) * self._combine(free - own * self._along_traces)
        block = stretch @ self._shift(change, values) @ stretch.T
        block = self._shift((block + block.T) / 2, -offset)
        return block if self._is_definite(self._device.copy(block)) else None

    def move(self, step: _Step, primal: float, dual: float) -> Point | None:
        """The point after steps of these lengths. None if there is no way on."""
        space, device, values = self._space, self._device, self._point.values
        root = device.cholesky(self._shift(primal * step.primal, values).T)
        if root is None or primal == dual == 0:
            return None
        product = root.T @ self._shift(dual * step.dual, values) @ root
        squares, vectors = device.xp.linalg.eigh(product)
        if not (squares[0] > 0 and squares.mean() > _SMALLEST_GAP):
            return None
        free, multipliers = self._free + dual * step.free, device.zeros(space.samples)
        multipliers[space.rows] = space.expand(free[:-1])
        stretch = self._point.stretch @ root @ (vectors * squares**-0.25)
        return Point(stretch, squares**0.5, multipliers, float(free[-1]))


def follow(space: Subspace, start: Point) -> Iterator[Round]:
    """Newton steps from `start`, until rounding stops them."""
    device = space.device
    missing = device.zeros(max(space.samples - len(start.multipliers), 0))
    point = start._replace(multipliers=device.xp.concat([start.multipliers, missing]))
    feasible = False
    for _ in range(_MAX_ROUNDS):
        newton = _Newton(space, point, feasible)
        if not newton.factor():
            return
        step = newton.corrected_step()
        if not device.xp.isfinite(step.free).all():
            return
        primal, dual = newton.step_length(step.primal), newton.step_length(step.dual)
        multipliers = newton.find_multipliers(step, dual)
        block = newton.find_block(step, primal) if multipliers is None else None
        yield Round(point, multipliers, block)
        if (moved := newton.move(step, primal, dual)) is None:
            return
        point, feasible = moved, newton.miss is None or dual == 1
