"""Gradient descent that takes every step, with its loop and its stopping tests in one kernel.

This is the compiled counterpart of `exact_descent`, for the square loss. A step is
W ← W + η·W(G − λ), for the weights W, the learning rate η, the negative gradient G in the student,
and the weight decay λ. The losses are checked after each stretch, or block of consecutive steps.
The steps themselves come from `rank_one_steps`, `gram_matrix_steps` or `PlainSteps`.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from qsweep._jit import linalg
from qsweep._jit.compiler import Kernel, helper, operation
from qsweep._jit.linalg import norm_squared
from qsweep._jit.struct_references import Reference
from qsweep._util.array_types import Array
from qsweep.engines.objectives.compiled_rank_one_sensing import CompiledRankOne
from qsweep.engines.solvers.gd import gram_matrix_steps
from qsweep.engines.solvers.gd.exact_descent import (
    SMOOTH,
    ExactSteps,
    Handover,
    is_rounding_noise,
    longest_stretch,
)
from qsweep.engines.solvers.gd.gram_matrix_steps import GramSteps
from qsweep.engines.solvers.gd.rank_one_steps import FusedSteps
from qsweep.engines.state import compiled_history, compiled_stopping, stopping
from qsweep.engines.state.compiled_history import next_sample
from qsweep.engines.state.history import add_sample
from qsweep.engines.state.kernel_arguments import CompiledTask, KernelState
from qsweep.engines.state.kernel_data_and_losses import Problem, observe, population_loss, velocity
from qsweep.engines.state.stopping import OSCILLATING, RUNNING, UNFINISHED
from qsweep.engines.state.training_task import Task

# The kernel returns to the trainer, which may save a checkpoint, after about this many flops. The
# value is a heuristic, which trades the cost of returning against the delay of a checkpoint.
PAUSE_FLOPS = 2e9


class PlainSteps(NamedTuple):
    """The workspace for descent steps with any sensing operator that has no specialised steps.

    The default `take_steps` uses it, and computes the full negative gradient at each step.
    """

    problem: Problem
    velocity: Array


@operation
def take_steps(stepper: Any, weights: Array, count: int) -> None:
    """Take `count` descent steps, updating `weights` in place.

    If the class of `stepper` has a compiled method `take_steps`, a kernel calls that method. This
    body is the default, for a `PlainSteps`.
    """
    problem = stepper.problem
    for _ in range(count):
        velocity(
            weights, observe(problem, weights).neg_grad, problem.weight_decay, out=stepper.velocity
        )
        linalg.add(weights, problem.learning_rate, stepper.velocity)


class _Descent(NamedTuple):
    """Compiled descent's own state and workspace, as the kernel `descend` receives them."""

    progress: np.ndarray  # the one record of `ExactSteps`, with the step counts
    stepper: Any  # a FusedSteps or a PlainSteps
    by_entry: GramSteps  # takes the steps in place of `stepper`, unless its arrays are empty
    # Scratch
    before: Array  # the weights at the last check
    ahead: Array  # a copy of the weights, on which trial steps are taken
    velocity: Array
    next_velocity: Array


@helper
def _step(problem: Problem, descent: _Descent, weights: Array, count: int) -> None:
    """Take `count` descent steps on `weights` in place, through the Gram matrix if there is one."""
    if descent.by_entry.gram.size:
        gram_matrix_steps.take_steps(descent.by_entry, problem, weights, count)
    else:
        take_steps(descent.stepper, weights, count)


@helper
def _retrace(run: KernelState, descent: _Descent, count: int) -> int:
    """Repeat the last `count` steps, and stop at the first that recovers or diverges, if any does.

    The step is found by bisection, starting from the weights of the last check. Return the number
    of steps taken, and leave the run's weights there. Rounding can lead chaotic steps elsewhere the
    second time, so a crossing that was seen before may not be found again.
    """
    problem, done, stride = run.problem, 0, max(count // 2, 1)
    while done < count:
        linalg.copy(run.weights, descent.before)
        _step(run.problem, descent, run.weights, stride)
        crossed = stopping.crossed(run.limits, population_loss(problem, run.weights)) != RUNNING
        if stride > 1 and (
            crossed or compiled_stopping.may_dip(run.watch, problem, share=stride / count)
        ):
            stride //= 2
            continue
        done += stride
        if crossed:
            break
        linalg.copy(descent.before, run.weights)
        compiled_stopping.anchor(run.watch, problem)
        stride = min(2 * stride, count - done)
    return done


@helper
def _record_observables(run: KernelState, descent: _Descent, steps: int, end: int) -> None:
    """Record the observables that are due from the current step, `steps`, to before step `end`.

    A copy of the weights is stepped to each observation. Cutting the run's own stretch of steps in
    two would change its rounding, and so make the results depend on what is recorded.
    """
    linalg.copy(descent.ahead, run.weights)
    while compiled_history.due_step(run.observations, run.problem.learning_rate) < end:
        due = compiled_history.due_step(run.observations, run.problem.learning_rate)
        _step(run.problem, descent, descent.ahead, max(due - steps, 0))
        steps = max(due, steps)
        compiled_history.observe_at(run.observations, descent.ahead)


@helper
def _roughness(run: KernelState, descent: _Descent, neg_grad: Array) -> float:
    """Return the relative change of the velocity over the next descent step.

    `neg_grad` is the negative gradient at the run's weights. A value above 1 counts as oscillation.
    The result is 0 if the velocity is only rounding error.
    """
    problem = run.problem
    velocity(run.weights, neg_grad, problem.weight_decay, out=descent.velocity)
    squared_speed = norm_squared(descent.velocity)
    if is_rounding_noise(run.limits, squared_speed, norm_squared(run.weights)):
        return 0.0
    linalg.copy(descent.ahead, run.weights)
    linalg.add(descent.ahead, problem.learning_rate, descent.velocity)
    velocity(
        descent.ahead,
        observe(problem, descent.ahead).neg_grad,
        problem.weight_decay,
        out=descent.next_velocity,
    )
    linalg.add(descent.next_velocity, -1.0, descent.velocity)
    return (norm_squared(descent.next_velocity) / squared_speed) ** 0.5


@Kernel
def descend(run: KernelState, descent: _Descent, handover: Handover) -> int:
    """Take descent steps until the run ends, becomes smooth or is due a pause. Return an event.

    The weights, time and history in `run` are updated in place, and `descent` is the solver's own
    state. The event is an outcome from `stopping`, RUNNING for a pause, or SMOOTH once the velocity
    is as steady as `handover` asks.
    """
    problem, progress = run.problem, descent.progress[0]
    flops = 4.0 * len(problem.noise) * run.weights.size + 1000
    longest = longest_stretch(flops)
    spent = 0.0
    population_loss(problem, run.weights)
    compiled_stopping.anchor(run.watch, problem)
    while spent < PAUSE_FLOPS:
        sample = int(next_sample(run.curve))
        count = max(0, min(sample, run.limits.max_steps, progress.steps + longest) - progress.steps)
        _record_observables(run, descent, progress.steps, end=progress.steps + count)
        linalg.copy(descent.before, run.weights)
        _step(run.problem, descent, run.weights, count)
        spent += count * flops
        train, population, _, neg_grad = observe(problem, run.weights)
        if stopping.crossed(run.limits, population) != RUNNING or compiled_stopping.may_dip(
            run.watch, problem, share=1.0
        ):
            count = _retrace(run, descent, count)
            train, population, _, neg_grad = observe(problem, run.weights)
        compiled_stopping.anchor(run.watch, problem)

        progress.steps += count
        run.time[0] = progress.steps * problem.learning_rate
        verdict = stopping.crossed(run.limits, population)
        if verdict != RUNNING:
            return verdict
        if progress.steps >= sample:
            add_sample(run.curve, run.time[0], train=train, population=population)
        verdict = compiled_stopping.settled(run.tests, run.weights, neg_grad, train, population)
        if verdict != RUNNING:
            return verdict
        roughness = _roughness(run, descent, neg_grad)
        if roughness > 1 or handover.at_edge:
            progress.rough_steps += count
            if progress.rough_steps >= progress.patience:
                return OSCILLATING
        if progress.steps >= run.limits.max_steps:
            return UNFINISHED
        if roughness < handover.smoothness:
            return SMOOTH
    return RUNNING


_reference_to = functools.lru_cache(maxsize=4)(Reference)  # a `Handover` has few values


class CompiledDescent(ExactSteps):
    """The solver that takes every gradient-descent step in a compiled kernel, for the square loss.

    It steps through the samples or through their Gram matrix, whichever is estimated to be faster.
    """

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.compiled = CompiledTask(task)
        problem, workspace = self.compiled.problem, task.workspace
        fused = None
        if isinstance(problem.sensing, CompiledRankOne):
            fused = FusedSteps.load(problem, task.rate, workspace)
        by_entry = gram_matrix_steps.UNUSED
        if task.costs.steps_by_entry(problem.n, problem.m) and (gram := self.compiled.gram):
            by_entry = GramSteps.load(problem, gram, task.rate, workspace)

        def build() -> Reference:
            shape, allocate = task.arrays["weights"].shape, workspace.allocate
            stepper = fused or PlainSteps(problem, **allocate(velocity=shape))
            scratch = allocate(before=shape, ahead=shape, velocity=shape, next_velocity=shape)
            return Reference(_Descent(self.record, stepper, by_entry, **scratch))

        # The seeds of a cell differ in whether their steps have a basis of samples.
        self._reference = workspace.keep((_Descent, id(fused)), build)
        self._reference.assign(learning_rate=task.rate)

    def _descend(self, until: float, handover: Handover) -> int:
        return descend(self.compiled.reference, self._reference, _reference_to(handover))
