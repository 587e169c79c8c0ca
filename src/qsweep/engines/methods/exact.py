"""Exact descent, with checks between stretches of steps."""

from typing import Any, NamedTuple

import numpy as np

from qsweep.engines import costs, dips, stopping, track
from qsweep.engines.course import Course, Method, Setting, fields
from qsweep.engines.methods import entry_steps
from qsweep.engines.methods.entry_steps import EntrySteps
from qsweep.engines.native import linalg
from qsweep.engines.native.jit import Kernel, helper, operation
from qsweep.engines.native.linalg import norm_squared
from qsweep.engines.native.memory import allocate
from qsweep.engines.native.references import Reference
from qsweep.engines.problem import Problem, observe, population_loss, velocity
from qsweep.engines.record import next_sample, record
from qsweep.engines.stopping import OSCILLATING, RUNNING, UNFINISHED, Moment
from qsweep.model.losses import Array

SMOOTH = -2  # the velocity has become steady enough to hand over
# Checks come at least this often, in steps and in flops.
CHECK_STEPS, CHECK_FLOPS = 2000, 2e10
# The kernel returns to the driver, which may save the state, after about this many flops.
PAUSE_FLOPS = 2e9
# Steps of oscillation that are borne if the teacher itself is too sharp for the learning rate,
# and if it is not, so that descent may yet settle there.
SHORT_PATIENCE, LONG_PATIENCE = 10_000, 1_000_000

_PROGRESS = np.dtype(
    [
        ("steps", "i8"),
        ("rough_steps", "i8"),  # steps spent oscillating, or held at the edge of stability
        ("patience", "i8"),  # rough steps after which the run is `oscillating`
    ]
)


class PlainSteps(NamedTuple):
    """The stepper of an operator that has none of its own."""

    problem: Problem
    velocity: Array


@operation
def take_steps(stepper: Any, weights: Array, count: int) -> None:
    p = stepper.problem
    for _ in range(count):
        velocity(weights, observe(p, weights).descent, p.weight_decay, out=stepper.velocity)
        linalg.add(weights, p.learning_rate, stepper.velocity)


class _Descent(NamedTuple):
    progress: Any  # one _PROGRESS record
    stepper: Any
    by_entry: EntrySteps  # in its place, unless it is empty
    # Scratch
    before: Array  # the weights at the last check
    ahead: Array  # and one step on
    velocity: Array
    next_velocity: Array


class Handover(NamedTuple):
    """What a method that leaps asks of descent."""

    smoothness: float = 0.0  # return SMOOTH once the roughness is below this
    at_edge: bool = False  # the steps count as rough: they stand in for an unstable leap


@helper
def _step(p: Problem, own: _Descent, weights: Array, count: int) -> None:
    if own.by_entry.gram.size:
        entry_steps.take_steps(own.by_entry, p, weights, count)
    else:
        take_steps(own.stepper, weights, count)


@helper
def _retrace(c: Course, own: _Descent, count: int) -> int:
    """Take the last `count` steps again, up to the first that takes E out of range, if any.

    Returns how many were taken. Rounding can lead chaotic steps elsewhere the second time.
    """
    p, done, stride = c.problem, 0, max(count // 2, 1)
    while done < count:
        linalg.copy(c.weights, own.before)
        _step(c.problem, own, c.weights, stride)
        left = stopping.crossed(c.stop, population_loss(p, c.weights)) != RUNNING
        if stride > 1 and (left or dips.may_dip(c.watch, p, share=stride / count)):
            stride //= 2
            continue
        done += stride
        if left:
            break
        linalg.copy(own.before, c.weights)
        dips.anchor(c.watch, p)
        stride = min(2 * stride, count - done)
    return done


@helper
def _look_ahead(c: Course, own: _Descent, steps: int, end: int) -> None:
    """Take the observables that are due before step `end`. A copy goes there, since a stretch
    that was cut in two would round differently."""
    linalg.copy(own.ahead, c.weights)
    while track.due_step(c.track, c.problem.learning_rate) < end:
        due = track.due_step(c.track, c.problem.learning_rate)
        _step(c.problem, own, own.ahead, max(due - steps, 0))
        steps = max(due, steps)
        track.note(c.track, own.ahead)


@helper
def _roughness(p: Problem, own: _Descent, now: Moment) -> float:
    """The relative change of the velocity over the next step. Above 1, it turns back."""
    velocity(now.weights, now.descent, p.weight_decay, out=own.velocity)
    speed = norm_squared(own.velocity)
    if speed <= 1e-26 * p.scale * norm_squared(now.weights):
        return 0.0  # what is left is rounding noise
    linalg.copy(own.ahead, now.weights)
    linalg.add(own.ahead, p.learning_rate, own.velocity)
    velocity(own.ahead, observe(p, own.ahead).descent, p.weight_decay, out=own.next_velocity)
    linalg.add(own.next_velocity, -1.0, own.velocity)
    return (norm_squared(own.next_velocity) / speed) ** 0.5


@Kernel
def descend(c: Course, own: _Descent, handover: Handover) -> int:
    """Take steps until the run ends, it is SMOOTH, or it is time to pause."""
    p, progress = c.problem, own.progress[0]
    flops = 4.0 * len(p.noise) * c.weights.size + 1000
    longest = int(max(4.0, min(CHECK_STEPS, CHECK_FLOPS / flops)))
    spent = 0.0
    population_loss(p, c.weights)
    dips.anchor(c.watch, p)
    while spent < PAUSE_FLOPS:
        sample = int(next_sample(c.curve))
        count = max(0, min(sample, c.stop.max_steps, progress.steps + longest) - progress.steps)
        _look_ahead(c, own, progress.steps, end=progress.steps + count)
        linalg.copy(own.before, c.weights)
        _step(c.problem, own, c.weights, count)
        spent += count * flops
        train, population, _, descent = observe(p, c.weights)
        if stopping.crossed(c.stop, population) != RUNNING or dips.may_dip(c.watch, p, share=1.0):
            count = _retrace(c, own, count)
            train, population, _, descent = observe(p, c.weights)
        dips.anchor(c.watch, p)

        progress.steps += count
        c.time[0] = progress.steps * p.learning_rate
        verdict = stopping.crossed(c.stop, population)
        if verdict != RUNNING:
            return verdict
        if progress.steps >= sample:
            record(c.curve, c.time[0], train=train, population=population)
        now = Moment(c.weights, descent, train=train, population=population)
        verdict = stopping.hopeless(c.stop, now)
        if verdict != RUNNING:
            return verdict
        roughness = _roughness(p, own, now)
        if roughness > 1 or handover.at_edge:
            progress.rough_steps += count
            if progress.rough_steps >= progress.patience:
                return OSCILLATING
        if progress.steps >= c.stop.max_steps:
            return UNFINISHED
        if roughness < handover.smoothness:
            return SMOOTH
    return RUNNING


class ExactDescent(Method):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        problem, shape = setting.course.problem, setting.course.weights.shape
        if hasattr(problem.sensing, "stepper"):
            stepper = problem.sensing.stepper(problem)
        else:
            stepper = PlainSteps(problem, **allocate(velocity=shape))
        instance = setting.instance
        size = costs.Size(instance.d, instance.sensing, instance.distribution)
        gram = setting.gram if size.steps_by_entry(instance.n, problem.m) else None
        by_entry = EntrySteps.build(problem, gram) if gram else entry_steps.UNUSED
        scratch = allocate(before=shape, ahead=shape, velocity=shape, next_velocity=shape)
        self._own = _Descent(np.zeros(1, _PROGRESS), stepper, by_entry, **scratch)
        self._reference, self._progress = Reference(self._own), self._own.progress[0]
        self._progress["patience"] = SHORT_PATIENCE

    def state(self) -> dict[str, Any]:
        return fields(self._own.progress)

    def catch_up(self) -> None:
        """Carry on from a time that another method has reached."""
        self._progress["steps"] = round(self.setting.time / self.setting.rate)

    def descend(self, handover: Handover) -> int:
        event = descend(self.setting.reference, self._reference, Reference(handover))
        if event == OSCILLATING and self._may_yet_settle():
            self._progress["patience"] = LONG_PATIENCE
            return RUNNING
        return event

    def _may_yet_settle(self) -> bool:
        patient = self._progress["patience"] < LONG_PATIENCE
        return patient and self.setting.rate * self.setting.teacher_sharpness < 2

    def advance(self) -> str | None:
        return stopping.outcome(self.descend(Handover()))
