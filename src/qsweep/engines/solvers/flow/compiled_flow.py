"""Following the flow by implicit steps, with the loss curve and the threshold crossing."""

import functools
import math
from typing import NamedTuple

import numpy as np

from qsweep._jit import linalg
from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._jit.compiler import Kernel, helper, inline
from qsweep._jit.linalg import matmul, norm_squared
from qsweep._jit.struct_references import Reference
from qsweep._util.array_types import Array
from qsweep.engines.objectives import compiled_operator as sensing
from qsweep.engines.solvers.base_solver import State
from qsweep.engines.solvers.flow import dual_space, rodas4
from qsweep.engines.solvers.flow.rodas4 import Rodas4, unpack
from qsweep.engines.solvers.flow.step_control import (
    MAX_ATTEMPTS,
    MOST_GROWTH,
    SHARP,
    STUCK,
    TOO_FAST,
    step_factor,
)
from qsweep.engines.state import compiled_history, compiled_stopping, stopping
from qsweep.engines.state.compiled_history import next_sample
from qsweep.engines.state.compiled_problem import Problem, observe, population_loss
from qsweep.engines.state.compiled_task import CompiledTask, KernelState
from qsweep.engines.state.history import add_sample
from qsweep.engines.state.stopping import RECOVERED, RUNNING, UNFINISHED

# A step's error in A relative to √E, and in W relative to W.
TOLERANCE = 5e-4
# The same for the residuals, which shape the training-loss curve but not the student.
DUAL_TOLERANCE = 0.03
# Long steps damp what is left of a decay too slowly, which delays the tests for a standstill.
# That matters near the budget's end: from this share of it on, a step's error in W is also held
# to a share of the step's own move.
NEAR_THE_END, MOVE_TOLERANCE = 0.01, 0.01
# Dips are sought down to this share of the way between two samples of the curve.
FINEST_SHARE = 1 / 1024
# A leap shorter than this many descent steps costs more than they do, and follows them less well.
SHORTEST_LEAP = 30
PAUSE_FLOPS = 1e9


class _Flow(NamedTuple):
    for_descent: bool  # if not, no learning rate constrains the flow
    progress: np.ndarray  # one `leaps.PROGRESS` record
    dual: Array  # the residuals as the solver carries them
    solver: Rodas4
    # Scratch
    square: Array
    move: Array


@inline
def _elapsed(h: float, rate: float) -> float:
    """The time that passes in h of the step's clock."""
    return math.expm1(rate * h) / rate if rate > 0 else h


@inline
def _on_clock(duration: float, rate: float) -> float:
    return math.log1p(rate * duration) / rate if rate > 0 else duration


@helper
def _take_off(c: KernelState, own: _Flow) -> int:
    """Set the dual vector and a first step size from the weights alone."""
    p, progress = c.problem, own.progress[0]
    now = observe(p, c.weights)
    if c.curve.filled[0] == 0:
        add_sample(c.curve, 0.0, train=now.train, population=now.population)
    dual_space.adopt(own.solver.space, now.residuals, now.neg_grad, out=own.dual)
    least = stopping.force(c.limits, 1e-10 * stopping.label_size(c.limits))
    pace = norm_squared(now.neg_grad) ** 0.5 + least
    progress.step_size = max(0.2 * c.time[0], 0.1 / pace)
    if own.for_descent:
        progress.step_size = max(progress.step_size, 2 * SHORTEST_LEAP * p.learning_rate)
    progress.clock_rate = 0.0
    progress.leaping = 1
    return RECOVERED if now.population < c.limits.threshold else RUNNING


@helper
def _error(c: KernelState, own: _Flow, population: float) -> float:
    """The step's estimated error, with 1 at the tolerance. NaN if the step broke down."""
    p, z, units = c.problem, own.solver, c.limits.units
    weights, _, dual = unpack(z.point, z.force)
    local_error, _, dual_error = unpack(z.stages[-1], weights)
    before = unpack(z.start, weights)[2]
    matmul(own.square, weights.T, local_error, alpha=1.0, beta=0.0)
    matmul(own.square, local_error.T, weights, alpha=1.0, beta=1.0)
    train = 0.0 if c.limits.has_teacher else dual_space.train_loss(z.space, dual)
    floor = stopping.loss_floor(c.limits, norm_squared(weights))
    scale = stopping.error_scale(c.limits, train, population, floor)
    in_student = sensing.population_loss(p.sensing, own.square) / scale
    in_weights = norm_squared(local_error) / (norm_squared(weights) + 1e-300)
    least = 1e-4 * floor * units.gain * (units.sample**2 if z.space.by_entry else 1.0)
    size = max(linalg.dot(dual, dual), linalg.dot(before, before)) + least
    in_dual = linalg.dot(dual_error, dual_error) / size
    return ((in_student + in_weights) / TOLERANCE**2 + in_dual / DUAL_TOLERANCE**2) ** 0.5


@helper
def _move_error(own: _Flow) -> float:
    """As `_error`, but relative to how far the step moves, down to rounding."""
    z = own.solver
    weights, local_error = unpack(z.point, z.force)[0], unpack(z.stages[-1], z.force)[0]
    linalg.copy(own.move, weights)
    linalg.add(own.move, -1.0, z.start)
    allowed = MOVE_TOLERANCE**2 * norm_squared(own.move) + 1e-30 * norm_squared(weights)
    return (norm_squared(local_error) / (allowed + 1e-300)) ** 0.5


@helper
def _visit(p: Problem, z: Rodas4, theta: float, growth: float) -> float:
    """Move z.point to θ of the last step, in which ρh = `growth`, and return E there."""
    rodas4.interpolate(z, theta, math.exp(growth * theta))
    return population_loss(p, unpack(z.point, z.force)[0])


@helper
def _crossing(p: Problem, z: Rodas4, level: float, end: float, growth: float) -> float:
    """The θ ≤ `end` just after E falls below `level`, by the Illinois method on log E."""
    low, high = 0.0, end
    above = math.log(_visit(p, z, low, growth=growth) / level)
    below = math.log(_visit(p, z, high, growth=growth) / level + 1e-300)
    side = 0
    for _ in range(40):
        if not above > 0 > below:
            break
        theta = (low * below - high * above - 1e-7 * (high - low)) / (below - above)
        theta = min(max(theta, low), high)
        value = math.log(_visit(p, z, theta, growth=growth) / level + 1e-300)
        if value >= 0:
            low, above, below = theta, value, below / 2 if side > 0 else below
        else:
            high, below, above = theta, value, above / 2 if side < 0 else above
            if value > -1e-6:
                break
        side = 1 if value >= 0 else -1
    return high


@helper
def _land(own: _Flow, weights: Array, h: float) -> None:
    """Turn the solver's point into `weights` that exact descent or a user can take up."""
    z = own.solver
    if rodas4.linearise(z, z.point, h):
        rodas4.reconcile(z)
    linalg.copy(weights, z.point)
    own.progress[0].leaping = 0


@helper
def _recover(c: KernelState, own: _Flow, end: float, h: float) -> float:
    """Land just below the threshold, which the last step crossed before θ = `end`."""
    p, z, threshold = c.problem, own.solver, c.limits.threshold
    growth, level = own.progress[0].clock_rate * h, threshold
    for _ in range(4):
        theta = _crossing(p, z, level=level, end=end, growth=growth)
        _visit(p, z, theta, growth=growth)
        _land(own, c.weights, h)
        population = population_loss(p, c.weights)
        if population < threshold:
            return theta
        level *= (1 - 1e-5) * threshold / population  # landing raised E by a hair
    _visit(p, z, theta, growth=growth)
    linalg.copy(c.weights, z.point)
    return theta


@helper
def _dip(c: KernelState, z: Rodas4, span: tuple[float, float], growth: float) -> float:
    """A θ in `span` with E below the threshold, or −1. The anchor is at the span's start."""
    p, (low, high) = c.problem, span
    done, share = 0.0, 0.5
    while done < 1:
        theta = low + (done + share) * (high - low)
        if _visit(p, z, theta, growth=growth) < c.limits.threshold:
            return theta
        if share > FINEST_SHARE and compiled_stopping.may_dip(c.watch, p, share=share):
            share /= 2
            continue
        compiled_stopping.anchor(c.watch, p)
        done += share
        share = min(2 * share, 1 - done)
    return -1.0


@helper
def _sample(c: KernelState, own: _Flow, h: float) -> float:
    """Record the curve along the last step. Return a θ with E below the threshold, or −1."""
    p, z = c.problem, own.solver
    rate, dual = own.progress[0].clock_rate, unpack(z.point, c.weights)[2]
    population_loss(p, c.weights)
    low = 0.0
    while True:
        compiled_stopping.anchor(c.watch, p)
        time = next_sample(c.curve) * p.learning_rate
        theta = _on_clock(max(time - c.time[0], 0.0), rate) / h
        high = min(theta, 1.0)
        population = _visit(p, z, high, growth=rate * h)
        if population < c.limits.threshold:
            return high
        if compiled_stopping.may_dip(c.watch, p, share=1.0):
            dip = _dip(c, z, (low, high), growth=rate * h)
            if dip >= 0:
                return dip
            _visit(p, z, high, growth=rate * h)
        if theta > 1:
            return -1.0
        add_sample(c.curve, time, train=dual_space.train_loss(z.space, dual), population=population)
        low = high


@helper
def _observe(c: KernelState, z: Rodas4, h: float, rate: float) -> None:
    """Take the observables that are due along the last step."""
    while True:
        theta = _on_clock(max(compiled_history.due(c.observations) - c.time[0], 0.0), rate) / h
        if not theta <= 1:
            return
        rodas4.interpolate(z, theta, 1.0)
        compiled_history.observe_at(c.observations, unpack(z.point, z.force)[0])


@helper
def _set_clock(own: _Flow, time: float, h: float, duration: float) -> None:
    """Let the next step's clock follow the decay of the residuals, up to ρ = 1/t."""
    progress, z = own.progress[0], own.solver
    before, after = unpack(z.start, z.force)[2], own.dual
    decay = math.log((linalg.dot(before, before) + 1e-300) / (linalg.dot(after, after) + 1e-300))
    if time > duration:
        power = decay / 2 / -math.log1p(-duration / time)
        progress.clock_rate = min(max(power, 0.0), 1.0) / time
    progress.step_size = h if progress.clock_rate == 0 else min(h, 2 / progress.clock_rate)


@Kernel
def leap(c: KernelState, own: _Flow) -> int:
    """Follow the flow until the run ends or it is time to pause.

    When standing in for descent, also stop where the flow moves TOO_FAST to equal it, and
    before a step whose end, left in the solver's point, may be too SHARP for the learning rate.
    """
    p, z, progress = c.problem, own.solver, own.progress[0]
    if not progress.leaping and _take_off(c, own) == RECOVERED:
        return RECOVERED
    horizon = c.limits.horizon
    start_weights, start_neg_grad, start_dual = unpack(z.start, c.weights)
    weights, neg_grad, dual = unpack(z.point, c.weights)
    flops = len(dual) ** 3 / 3 + 50.0 * len(dual) * len(neg_grad) ** 2 + 1e5
    for _ in range(1 + int(PAUSE_FLOPS / flops)):
        linalg.copy(start_weights, c.weights)
        linalg.copy(start_dual, own.dual)
        dual_space.spread(z.space, start_dual, start_neg_grad)
        rate = progress.clock_rate
        too_fast = own.for_descent and progress.step_size < SHORTEST_LEAP * p.learning_rate
        if too_fast or progress.attempts >= MAX_ATTEMPTS:
            linalg.copy(z.point, z.start)
            _land(own, c.weights, progress.step_size)
            return TOO_FAST if too_fast else STUCK
        progress.attempts += 1

        last = _on_clock(horizon - c.time[0], rate)
        h = min(progress.step_size, last)
        # The error estimate cannot see a faint direction grow, so resolve its rate directly.
        resolved = compiled_stopping.grows_slower(
            c.tests, start_weights, start_neg_grad, rate=1 / h
        )
        if not (resolved and rodas4.linearise(z, z.start, h)):
            progress.step_size = 0.6 * h
            continue
        rodas4.step(z, h, rate)
        error = _error(c, own, population_loss(p, weights))
        if error <= 1 and c.time[0] + _elapsed(h, rate) > NEAR_THE_END * horizon:
            error = max(error, _move_error(own))
        factor = step_factor(error, 4, 300.0)
        if not error <= 1:
            progress.step_size = h * factor
            continue

        stretch = math.exp(rate * h)
        if own.for_descent and not progress.cleared:
            linalg.shifted(own.square, neg_grad, scale=1 / stretch, shift=0.0)
            limit = 2 / p.learning_rate - p.weight_decay
            if not sensing.surely_flatter(p.sensing, own.square, limit):
                progress.step_size = h
                return SHARP
        progress.cleared = progress.at_edge = 0
        _observe(c, z, h, rate)
        theta = _sample(c, own, h)
        if theta >= 0:
            c.time[0] += _elapsed(h * _recover(c, own, end=theta, h=h), rate)
            return RECOVERED

        duration = _elapsed(h, rate)
        c.time[0] = horizon if h == last else min(horizon, c.time[0] + duration)
        linalg.copy(c.weights, z.point)
        linalg.copy(own.dual, dual)
        train, population = dual_space.train_loss(z.space, dual), population_loss(p, weights)
        verdict = compiled_stopping.settled(c.tests, weights, neg_grad, train, population)
        if verdict != RUNNING or c.time[0] >= horizon:
            _land(own, c.weights, h)
            return UNFINISHED if verdict == RUNNING else verdict
        following = h * stretch * min(MOST_GROWTH, factor)
        _set_clock(own, c.time[0], h=following, duration=duration)
    return RUNNING


class CompiledFlow:
    """Rosenbrock steps, each of which factors a matrix of up to n × n."""

    def __init__(self, compiled: CompiledTask, progress: np.ndarray, for_descent: bool) -> None:
        self._compiled, self._for_descent, self._progress = compiled, for_descent, progress
        self._dual = allocate(dual=(padded(compiled.task.instance.n),))["dual"]

    def state(self) -> State:
        return {"dual": self._dual}

    @functools.cached_property
    def _own(self) -> _Flow:
        """Built late: it is large, and descent may end before its first leap."""
        shared, space = self._compiled.shared, dual_space.choose(self._compiled)
        return _Flow(
            for_descent=self._for_descent,
            progress=self._progress,
            dual=self._dual[: len(space.offset)],
            solver=Rodas4.build(shared.problem, space),
            **allocate(square=shared.problem.teacher.shape, move=shared.weights.shape),
        )

    @functools.cached_property
    def _reference(self) -> Reference:
        return Reference(self._own)

    def leap(self) -> int:
        return leap(self._compiled.reference, self._reference)

    def proposed_weights(self) -> Array:
        """Where the step that was SHARP would end."""
        like, (m, d) = self._compiled.shared.weights, self._compiled.task.weights.shape
        return self._own.solver.point[: like.size].reshape(like.shape)[:m, :d]
