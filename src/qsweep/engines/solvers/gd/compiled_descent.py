"""Exact descent, with checks between stretches of steps."""

from typing import Any, NamedTuple

import numpy as np

from qsweep._jit import linalg
from qsweep._jit.aligned_arrays import allocate
from qsweep._jit.compiler import Kernel, helper, operation
from qsweep._jit.linalg import norm_squared
from qsweep._jit.struct_references import Reference
from qsweep._util.array_types import Array
from qsweep.engines import flop_counts
from qsweep.engines.objectives.compiled_rank_one import CompiledRankOne
from qsweep.engines.solvers.gd import gram_steps
from qsweep.engines.solvers.gd.exact_descent import (
    SMOOTH,
    ExactSteps,
    Handover,
    is_noise,
    longest_stretch,
)
from qsweep.engines.solvers.gd.gram_steps import GramSteps
from qsweep.engines.solvers.gd.rank_one_steps import FusedSteps
from qsweep.engines.state import compiled_history, compiled_stopping, stopping
from qsweep.engines.state.compiled_history import next_sample
from qsweep.engines.state.compiled_problem import Problem, observe, population_loss, velocity
from qsweep.engines.state.compiled_task import CompiledTask, KernelState
from qsweep.engines.state.history import add_sample
from qsweep.engines.state.stopping import OSCILLATING, RUNNING, UNFINISHED
from qsweep.engines.state.task import Task

# The kernel returns to the trainer, which may save the state, after about this many flops.
PAUSE_FLOPS = 2e9


class PlainSteps(NamedTuple):
    """The stepper of an operator that has none of its own."""

    problem: Problem
    velocity: Array


@operation
def take_steps(stepper: Any, weights: Array, count: int) -> None:
    p = stepper.problem
    for _ in range(count):
        velocity(weights, observe(p, weights).neg_grad, p.weight_decay, out=stepper.velocity)
        linalg.add(weights, p.learning_rate, stepper.velocity)


class _Descent(NamedTuple):
    progress: np.ndarray  # one record of `descent`
    stepper: Any
    by_entry: GramSteps  # in its place, unless it is empty
    # Scratch
    before: Array  # the weights at the last check
    ahead: Array  # and one step on
    velocity: Array
    next_velocity: Array


@helper
def _step(p: Problem, own: _Descent, weights: Array, count: int) -> None:
    if own.by_entry.gram.size:
        gram_steps.take_steps(own.by_entry, p, weights, count)
    else:
        take_steps(own.stepper, weights, count)


@helper
def _retrace(c: KernelState, own: _Descent, count: int) -> int:
    """Take the last `count` steps again, up to the first that takes E out of range, if any.

    Returns how many were taken. Rounding can lead chaotic steps elsewhere the second time.
    """
    p, done, stride = c.problem, 0, max(count // 2, 1)
    while done < count:
        linalg.copy(c.weights, own.before)
        _step(c.problem, own, c.weights, stride)
        left = stopping.crossed(c.limits, population_loss(p, c.weights)) != RUNNING
        if stride > 1 and (left or compiled_stopping.may_dip(c.watch, p, share=stride / count)):
            stride //= 2
            continue
        done += stride
        if left:
            break
        linalg.copy(own.before, c.weights)
        compiled_stopping.anchor(c.watch, p)
        stride = min(2 * stride, count - done)
    return done


@helper
def _look_ahead(c: KernelState, own: _Descent, steps: int, end: int) -> None:
    """Take the observables that are due before step `end`. A copy goes there, since a stretch
    that was cut in two would round differently."""
    linalg.copy(own.ahead, c.weights)
    while compiled_history.due_step(c.observations, c.problem.learning_rate) < end:
        due = compiled_history.due_step(c.observations, c.problem.learning_rate)
        _step(c.problem, own, own.ahead, max(due - steps, 0))
        steps = max(due, steps)
        compiled_history.observe_at(c.observations, own.ahead)


@helper
def _roughness(c: KernelState, own: _Descent, neg_grad: Array) -> float:
    """The relative change of the velocity over the next step. Above 1, it turns back."""
    p = c.problem
    velocity(c.weights, neg_grad, p.weight_decay, out=own.velocity)
    speed = norm_squared(own.velocity)
    if is_noise(c.limits, speed, norm_squared(c.weights)):
        return 0.0
    linalg.copy(own.ahead, c.weights)
    linalg.add(own.ahead, p.learning_rate, own.velocity)
    velocity(own.ahead, observe(p, own.ahead).neg_grad, p.weight_decay, out=own.next_velocity)
    linalg.add(own.next_velocity, -1.0, own.velocity)
    return (norm_squared(own.next_velocity) / speed) ** 0.5


@Kernel
def descend(c: KernelState, own: _Descent, handover: Handover) -> int:
    """Take steps until the run ends, it is SMOOTH, or it is time to pause."""
    p, progress = c.problem, own.progress[0]
    flops = 4.0 * len(p.noise) * c.weights.size + 1000
    longest = longest_stretch(flops)
    spent = 0.0
    population_loss(p, c.weights)
    compiled_stopping.anchor(c.watch, p)
    while spent < PAUSE_FLOPS:
        sample = int(next_sample(c.curve))
        count = max(0, min(sample, c.limits.max_steps, progress.steps + longest) - progress.steps)
        _look_ahead(c, own, progress.steps, end=progress.steps + count)
        linalg.copy(own.before, c.weights)
        _step(c.problem, own, c.weights, count)
        spent += count * flops
        train, population, _, neg_grad = observe(p, c.weights)
        if stopping.crossed(c.limits, population) != RUNNING or compiled_stopping.may_dip(
            c.watch, p, share=1.0
        ):
            count = _retrace(c, own, count)
            train, population, _, neg_grad = observe(p, c.weights)
        compiled_stopping.anchor(c.watch, p)

        progress.steps += count
        c.time[0] = progress.steps * p.learning_rate
        verdict = stopping.crossed(c.limits, population)
        if verdict != RUNNING:
            return verdict
        if progress.steps >= sample:
            add_sample(c.curve, c.time[0], train=train, population=population)
        verdict = compiled_stopping.settled(c.tests, c.weights, neg_grad, train, population)
        if verdict != RUNNING:
            return verdict
        roughness = _roughness(c, own, neg_grad)
        if roughness > 1 or handover.at_edge:
            progress.rough_steps += count
            if progress.rough_steps >= progress.patience:
                return OSCILLATING
        if progress.steps >= c.limits.max_steps:
            return UNFINISHED
        if roughness < handover.smoothness:
            return SMOOTH
    return RUNNING


class CompiledDescent(ExactSteps):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.compiled = CompiledTask(task)
        problem, shape = self.compiled.shared.problem, self.compiled.shared.weights.shape
        stepper: FusedSteps | PlainSteps
        if isinstance(problem.sensing, CompiledRankOne):
            stepper = FusedSteps.build(problem.sensing, problem)
        else:
            stepper = PlainSteps(problem, **allocate(velocity=shape))
        size = flop_counts.Size.of(task.instance._ensemble)
        gram = self.compiled.gram if size.steps_by_entry(problem.n, problem.m) else None
        by_entry = GramSteps.build(problem, gram) if gram else gram_steps.UNUSED
        scratch = allocate(before=shape, ahead=shape, velocity=shape, next_velocity=shape)
        self._own = Reference(_Descent(self.record, stepper, by_entry, **scratch))

    def _descend(self, until: float, handover: Handover) -> int:
        return descend(self.compiled.reference, self._own, Reference(handover))
