"""The compiled integrator of the gradient flow: an adaptive loop around RODAS4 steps.

RODAS4 is a stiff Rosenbrock scheme of order 4 (Hairer and Wanner, Solving ODEs II, section VI.4).
Here it solves dW/dt = W(G − λ) for the square loss, where W is the weights, G is the negative
gradient in the student A = WᵀW, and λ is the weight decay. `rodas4` gives the formula of a step,
and `residual_variables` defines the dual vector that carries the residuals.

This module chooses the step sizes, records the loss curve and the observables, and finds the time
at which the population loss E falls below the threshold. A step's length h is measured on a
logarithmic clock s, with dt/ds = exp(ρs) for a clock rate ρ. θ is a fraction of the step.

The engine `gd` uses the same steps as leaps: long steps that stand in for many descent steps.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from qsweep._jit import linalg
from qsweep._jit.aligned_arrays import padded
from qsweep._jit.compiler import Kernel, helper, inline
from qsweep._jit.linalg import matmul, norm_squared
from qsweep._jit.struct_references import Reference
from qsweep._util.array_types import Array
from qsweep.engines.objectives import compiled_sensing_interface as sensing
from qsweep.engines.solvers.base_solver import State
from qsweep.engines.solvers.flow import residual_variables, rodas4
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
from qsweep.engines.state.history import add_sample
from qsweep.engines.state.kernel_arguments import CompiledTask, KernelState
from qsweep.engines.state.kernel_data_and_losses import Problem, observe, population_loss
from qsweep.engines.state.stopping import RECOVERED, RUNNING, UNFINISHED

# The constants below are heuristics, with no record of how they were chosen.

# The tolerance on a step's error in A relative to √E, and in W relative to the norm of W. With it,
# the convergence time is right within 0.03% in the benchmark `stiff` (docs/science/performance.md).
TOLERANCE = 5e-4
# The tolerance on a step's relative error in the dual vector. It is looser, because the dual vector
# shapes the curve of the training loss but not the student.
DUAL_TOLERANCE = 0.03
# Long steps damp the last of a decay too slowly, which delays the tests for a run that has stalled.
# That matters near the end of the budget. So once the fraction NEAR_THE_END of the budget has
# passed, a step's error in W is also held to MOVE_TOLERANCE times the step's own move.
NEAR_THE_END, MOVE_TOLERANCE = 0.01, 0.01
# The search for a dip of E below the threshold bisects the interval between two checks down to this
# fraction of its length.
FINEST_SHARE = 1 / 1024
# The fewest descent steps that a leap may span. A shorter leap costs more than the steps that it
# replaces, and follows them less well.
SHORTEST_LEAP = 30
# The kernel returns to the trainer, which may save a checkpoint, after about this many flops.
PAUSE_FLOPS = 1e9


class _Flow(NamedTuple):
    """The compiled integrator's own state and workspace, as the kernel `leap` receives them."""

    # Whether the steps stand in for descent; if not, no learning rate limits them.
    for_descent: bool
    progress: np.ndarray  # one `step_control.PROGRESS` record
    dual: Array  # the dual vector at the current weights
    rodas: Rodas4
    # Scratch
    square: Array
    move: Array


@inline
def _elapsed(h: float, clock_rate: float) -> float:
    """Return the time that passes in a length h of the step's logarithmic clock.

    The clock s runs as dt/ds = exp(clock_rate·s).
    """
    return math.expm1(clock_rate * h) / clock_rate if clock_rate > 0 else h


@inline
def _on_clock(duration: float, clock_rate: float) -> float:
    """Return the length on the step's logarithmic clock in which the time `duration` passes."""
    return math.log1p(clock_rate * duration) / clock_rate if clock_rate > 0 else duration


@helper
def _start_integration(run: KernelState, flow: _Flow) -> int:
    """Begin to follow the flow: set the residual variables and a first step size from the weights.

    Also record the curve's first sample if it is missing. Return RECOVERED if the population loss
    is already below the threshold, and otherwise RUNNING.
    """
    problem, progress = run.problem, flow.progress[0]
    losses = observe(problem, run.weights)
    if run.curve.filled[0] == 0:
        add_sample(run.curve, 0.0, train=losses.train, population=losses.population)
    residual_variables.from_residuals(
        flow.rodas.space, losses.residuals, losses.neg_grad, out=flow.dual
    )
    least_size = stopping.force(run.limits, 1e-10 * stopping.label_size(run.limits))
    gradient_size = norm_squared(losses.neg_grad) ** 0.5 + least_size
    progress.step_size = max(0.2 * run.time[0], 0.1 / gradient_size)
    if flow.for_descent:
        progress.step_size = max(progress.step_size, 2 * SHORTEST_LEAP * problem.learning_rate)
    progress.clock_rate = 0.0
    progress.leaping = 1
    return RECOVERED if losses.population < run.limits.threshold else RUNNING


@helper
def _error(run: KernelState, flow: _Flow, population: float) -> float:
    """Return the last step's estimated error: 1 at the tolerance, and NaN if the step broke down.

    It combines the relative errors in the student, the weights and the dual vector. The error in
    the student is relative to the root of `population`, the population loss at the step's end.
    """
    problem, rodas, units = run.problem, flow.rodas, run.limits.units
    weights, _, dual = unpack(rodas.point, rodas.force)
    local_error, _, dual_error = unpack(rodas.stages[-1], weights)
    before = unpack(rodas.start, weights)[2]
    matmul(flow.square, weights.T, local_error, alpha=1.0, beta=0.0)
    matmul(flow.square, local_error.T, weights, alpha=1.0, beta=1.0)
    train = 0.0 if run.limits.has_teacher else residual_variables.train_loss(rodas.space, dual)
    floor = stopping.loss_floor(run.limits, norm_squared(weights))
    scale = stopping.error_scale(run.limits, train, population, floor)
    in_student = sensing.population_loss(problem.sensing, flow.square) / scale
    in_weights = norm_squared(local_error) / (norm_squared(weights) + 1e-300)
    least = 1e-4 * floor * units.gain * (units.sample**2 if rodas.space.by_entry else 1.0)
    size = max(linalg.dot(dual, dual), linalg.dot(before, before)) + least
    in_dual = linalg.dot(dual_error, dual_error) / size
    return ((in_student + in_weights) / TOLERANCE**2 + in_dual / DUAL_TOLERANCE**2) ** 0.5


@helper
def _move_error(flow: _Flow) -> float:
    """Return the last step's error in the weights, relative to the distance that they moved.

    The result is scaled so that 1 is MOVE_TOLERANCE. An error at rounding level always passes.
    """
    rodas = flow.rodas
    weights, local_error = (
        unpack(rodas.point, rodas.force)[0],
        unpack(rodas.stages[-1], rodas.force)[0],
    )
    linalg.copy(flow.move, weights)
    linalg.add(flow.move, -1.0, rodas.start)
    allowed = MOVE_TOLERANCE**2 * norm_squared(flow.move) + 1e-30 * norm_squared(weights)
    return (norm_squared(local_error) / (allowed + 1e-300)) ** 0.5


@helper
def _loss_at(problem: Problem, rodas: Rodas4, theta: float, rho_h: float) -> float:
    """Interpolate to the fraction `theta` of the last step, and return the population loss there.

    The interpolated point is left in `rodas.point`. `rho_h` is the step's clock rate times its
    length.
    """
    rodas4.interpolate(rodas, theta, math.exp(rho_h * theta))
    return population_loss(problem, unpack(rodas.point, rodas.force)[0])


@helper
def _find_crossing(
    problem: Problem, rodas: Rodas4, level: float, end: float, rho_h: float
) -> float:
    """Return the fraction of the last step just after the population loss falls below `level`.

    The loss must be below `level` at the fraction `end`. The root is found by the Illinois variant
    of regula falsi, on the logarithm of the loss. `rho_h` is the step's clock rate times its
    length.
    """
    low, high = 0.0, end
    above = math.log(_loss_at(problem, rodas, low, rho_h=rho_h) / level)
    below = math.log(_loss_at(problem, rodas, high, rho_h=rho_h) / level + 1e-300)
    side = 0
    for _ in range(40):
        if not above > 0 > below:
            break
        theta = (low * below - high * above - 1e-7 * (high - low)) / (below - above)
        theta = min(max(theta, low), high)
        value = math.log(_loss_at(problem, rodas, theta, rho_h=rho_h) / level + 1e-300)
        if value >= 0:
            low, above, below = theta, value, below / 2 if side > 0 else below
        else:
            high, below, above = theta, value, above / 2 if side < 0 else above
            if value > -1e-6:
                break
        side = 1 if value >= 0 else -1
    return high


@helper
def _end_integration(flow: _Flow, weights: Array, h: float) -> None:
    """Stop following the flow, and copy the weights of the integrator's point into `weights`.

    The weights are first corrected so that their residuals match the dual vector, with the matrix
    of a step of length h. Exact descent, or a user, can then work from the weights alone.
    """
    rodas = flow.rodas
    if rodas4.linearise(rodas, rodas.point, h):
        rodas4.reconcile(rodas)
    linalg.copy(weights, rodas.point)
    flow.progress[0].leaping = 0


@helper
def _stop_at_threshold(run: KernelState, flow: _Flow, end: float, h: float) -> float:
    """End a run that has recovered, with weights whose population loss is just below the threshold.

    The last step, of length h, crossed the threshold before its fraction `end`. Set the run's
    weights to those at the crossing, and return the fraction of the step at which it lies.
    """
    problem, rodas, threshold = run.problem, flow.rodas, run.limits.threshold
    rho_h, level = flow.progress[0].clock_rate * h, threshold
    for _ in range(4):
        theta = _find_crossing(problem, rodas, level=level, end=end, rho_h=rho_h)
        _loss_at(problem, rodas, theta, rho_h=rho_h)
        _end_integration(flow, run.weights, h)
        population = population_loss(problem, run.weights)
        if population < threshold:
            return theta
        # Correcting the weights raised E above the threshold again, so aim slightly lower.
        level *= (1 - 1e-5) * threshold / population
    _loss_at(problem, rodas, theta, rho_h=rho_h)
    linalg.copy(run.weights, rodas.point)
    return theta


@helper
def _find_dip(run: KernelState, rodas: Rodas4, span: tuple[float, float], rho_h: float) -> float:
    """Search part of the last step for a dip of the population loss below the threshold.

    `span` is the range of fractions of the step to search, and the anchor of `run.watch` must be at
    its start. `rho_h` is the step's clock rate times its length. Return a fraction at which the
    loss is below the threshold, or −1 if none is found.
    """
    problem, (low, high) = run.problem, span
    done, share = 0.0, 0.5
    while done < 1:
        theta = low + (done + share) * (high - low)
        if _loss_at(problem, rodas, theta, rho_h=rho_h) < run.limits.threshold:
            return theta
        if share > FINEST_SHARE and compiled_stopping.may_dip(run.watch, problem, share=share):
            share /= 2
            continue
        compiled_stopping.anchor(run.watch, problem)
        done += share
        share = min(2 * share, 1 - done)
    return -1.0


@helper
def _record_curve(run: KernelState, flow: _Flow, h: float) -> float:
    """Record the loss curve's samples within the last step, of length h, and watch the threshold.

    Return a fraction of the step at which the population loss is below the threshold. If there is
    none, return −1, and leave the integrator's point at the step's end.
    """
    problem, rodas = run.problem, flow.rodas
    clock_rate, dual = flow.progress[0].clock_rate, unpack(rodas.point, run.weights)[2]
    population_loss(problem, run.weights)
    low = 0.0
    while True:
        compiled_stopping.anchor(run.watch, problem)
        time = next_sample(run.curve) * problem.learning_rate
        theta = _on_clock(max(time - run.time[0], 0.0), clock_rate) / h
        high = min(theta, 1.0)
        population = _loss_at(problem, rodas, high, rho_h=clock_rate * h)
        if population < run.limits.threshold:
            return high
        if compiled_stopping.may_dip(run.watch, problem, share=1.0):
            dip = _find_dip(run, rodas, (low, high), rho_h=clock_rate * h)
            if dip >= 0:
                return dip
            _loss_at(problem, rodas, high, rho_h=clock_rate * h)
        if theta > 1:
            return -1.0
        add_sample(
            run.curve,
            time,
            train=residual_variables.train_loss(rodas.space, dual),
            population=population,
        )
        low = high


@helper
def _record_observables(run: KernelState, rodas: Rodas4, h: float, clock_rate: float) -> None:
    """Record the observables whose times fall within the last step, from interpolated weights."""
    while True:
        theta = (
            _on_clock(max(compiled_history.due(run.observations) - run.time[0], 0.0), clock_rate)
            / h
        )
        if not theta <= 1:
            return
        rodas4.interpolate(rodas, theta, 1.0)
        compiled_history.observe_at(run.observations, unpack(rodas.point, rodas.force)[0])


@helper
def _set_clock(flow: _Flow, time: float, h: float, duration: float) -> None:
    """Set the next step's clock rate ρ and its size, after a step of `duration` ended at `time`.

    If the residuals decayed as t^(−p) over that step, ρ becomes p/t, with p clipped to [0, 1]. The
    step size becomes the proposed h, or 2/ρ if that is less.
    """
    progress, rodas = flow.progress[0], flow.rodas
    before, after = unpack(rodas.start, rodas.force)[2], flow.dual
    decay = math.log((linalg.dot(before, before) + 1e-300) / (linalg.dot(after, after) + 1e-300))
    if time > duration:
        power = decay / 2 / -math.log1p(-duration / time)
        progress.clock_rate = min(max(power, 0.0), 1.0) / time
    progress.step_size = h if progress.clock_rate == 0 else min(h, 2 / progress.clock_rate)


@Kernel
def leap(run: KernelState, flow: _Flow) -> int:
    """Take RODAS4 steps along the flow until the run ends or a pause is due. Return an event code.

    The weights, time and history in `run` are updated in place, and `flow` is the integrator's own
    state. The event is an outcome from `stopping`, RUNNING for a pause, or STUCK once the attempts
    are used up. Steps that stand in for descent have two more events:

    - TOO_FAST: the next step would span fewer than SHORTEST_LEAP descent steps.
    - SHARP: descent may be unstable at the end of the next step. That step is not taken, and its
      end is left in the integrator's point for the caller to check.
    """
    problem, rodas, progress = run.problem, flow.rodas, flow.progress[0]
    if not progress.leaping and _start_integration(run, flow) == RECOVERED:
        return RECOVERED
    horizon = run.limits.horizon
    start_weights, start_neg_grad, start_dual = unpack(rodas.start, run.weights)
    weights, neg_grad, dual = unpack(rodas.point, run.weights)
    flops = len(dual) ** 3 / 3 + 50.0 * len(dual) * len(neg_grad) ** 2 + 1e5
    for _ in range(1 + int(PAUSE_FLOPS / flops)):
        linalg.copy(start_weights, run.weights)
        linalg.copy(start_dual, flow.dual)
        residual_variables.spread(rodas.space, start_dual, start_neg_grad)
        clock_rate = progress.clock_rate
        too_fast = flow.for_descent and progress.step_size < SHORTEST_LEAP * problem.learning_rate
        if too_fast or progress.attempts >= MAX_ATTEMPTS:
            linalg.copy(rodas.point, rodas.start)
            _end_integration(flow, run.weights, progress.step_size)
            return TOO_FAST if too_fast else STUCK
        progress.attempts += 1

        remaining = _on_clock(horizon - run.time[0], clock_rate)
        h = min(progress.step_size, remaining)
        # The error estimate cannot see the growth of a direction that is still tiny. So every
        # direction of the student must grow at a rate below 1/h.
        resolved = compiled_stopping.grows_slower(
            run.tests, start_weights, start_neg_grad, rate=1 / h
        )
        if not (resolved and rodas4.linearise(rodas, rodas.start, h)):
            progress.step_size = 0.6 * h
            continue
        rodas4.step(rodas, h, clock_rate)
        error = _error(run, flow, population_loss(problem, weights))
        if error <= 1 and run.time[0] + _elapsed(h, clock_rate) > NEAR_THE_END * horizon:
            error = max(error, _move_error(flow))
        factor = step_factor(error, 4, 300.0)
        if not error <= 1:
            progress.step_size = h * factor
            continue

        clock_speed = math.exp(clock_rate * h)
        if flow.for_descent and not progress.cleared:
            linalg.shifted(flow.square, neg_grad, scale=1 / clock_speed, shift=0.0)
            limit = 2 / problem.learning_rate - problem.weight_decay
            if not sensing.is_sharpness_below(problem.sensing, flow.square, limit):
                progress.step_size = h
                return SHARP
        progress.cleared = progress.at_edge = 0
        _record_observables(run, rodas, h, clock_rate)
        theta = _record_curve(run, flow, h)
        if theta >= 0:
            run.time[0] += _elapsed(h * _stop_at_threshold(run, flow, end=theta, h=h), clock_rate)
            return RECOVERED

        duration = _elapsed(h, clock_rate)
        run.time[0] = horizon if h == remaining else min(horizon, run.time[0] + duration)
        linalg.copy(run.weights, rodas.point)
        linalg.copy(flow.dual, dual)
        train, population = (
            residual_variables.train_loss(rodas.space, dual),
            population_loss(problem, weights),
        )
        verdict = compiled_stopping.settled(run.tests, weights, neg_grad, train, population)
        if verdict != RUNNING or run.time[0] >= horizon:
            _end_integration(flow, run.weights, h)
            return UNFINISHED if verdict == RUNNING else verdict
        next_h = h * clock_speed * min(MOST_GROWTH, factor)
        _set_clock(flow, run.time[0], h=next_h, duration=duration)
    return RUNNING


class CompiledFlow:
    """The Python handle on the compiled RODAS4 integrator, which factors a matrix at each step.

    The matrix is at most n × n, for n samples.

    Args:
        compiled: The task's arrays for compiled kernels.
        progress: An array of one `step_control.PROGRESS` record, which is updated in place.
        for_descent: Whether the steps are leaps that stand in for gradient descent.
    """

    def __init__(self, compiled: CompiledTask, progress: np.ndarray, for_descent: bool) -> None:
        self._compiled, self._for_descent, self._progress = compiled, for_descent, progress
        task = compiled.task
        self._dual = task.workspace.zeros("dual", (padded(task.instance.n),))

    def state(self) -> State:
        """Return the array that a checkpoint saves for this integrator: the dual vector."""
        return {"dual": self._dual}

    @functools.cached_property
    def _arguments(self) -> tuple[Rodas4, Reference]:
        """The workspace of a step, and the pointer to the kernel's whole state.

        They are loaded on first use, because they are large and descent may end before it leaps.
        """
        problem, task = self._compiled.problem, self._compiled.task
        space, least_loss = residual_variables.choose(self._compiled)

        def build() -> tuple[Rodas4, Reference]:
            shapes = {"square": problem.teacher.shape, "move": task.arrays["weights"].shape}
            flow = _Flow(
                for_descent=self._for_descent,
                progress=self._progress,
                dual=self._dual[: len(space.offset)],
                rodas=Rodas4.build(problem, space, task.workspace),
                **task.workspace.allocate(**shapes),
            )
            return flow.rodas, Reference(flow)

        rodas, reference = task.workspace.keep((_Flow, space.by_entry), build)
        reference.assign(least_loss=least_loss)
        return rodas, reference

    def leap(self) -> int:
        """Follow the flow until the run ends or a pause is due, and return an event code."""
        return leap(self._compiled.reference, self._arguments[1])

    def proposed_weights(self) -> Array:
        """Return the weights at the end of the step that was put on hold with the event SHARP."""
        rodas, (m, d) = self._arguments[0], self._compiled.task.weights.shape
        return rodas.point[: rodas.force.size].reshape(rodas.force.shape)[:m, :d]
