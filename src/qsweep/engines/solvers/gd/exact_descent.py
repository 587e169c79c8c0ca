"""Exact descent, in stretches of steps that end at the first step below the threshold."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from qsweep._jit.compiler import shared
from qsweep._util.array_types import Array
from qsweep.engines.objectives import sharpness_and_rates
from qsweep.engines.objectives.constraints import Sphere
from qsweep.engines.objectives.objective import Point
from qsweep.engines.solvers.base_solver import Reached, Solver, State, fields
from qsweep.engines.state import stopping
from qsweep.engines.state.stopping import OSCILLATING, RUNNING, Limits
from qsweep.engines.state.task import Task

SMOOTH = -2  # the velocity has become steady enough to hand over
# Checks come at least this often, in steps and in flops.
CHECK_STEPS, CHECK_FLOPS = 2000, 2e10
# Steps of oscillation that are borne if the teacher itself is too sharp for the learning rate,
# and if it is not, so that descent may yet settle there.
SHORT_PATIENCE, LONG_PATIENCE = 10_000, 1_000_000

_PROGRESS = [
    ("steps", "i8"),
    ("rough_steps", "i8"),  # steps spent oscillating, or held at the edge of stability
    ("patience", "i8"),  # rough steps after which the run is `oscillating`
]


class Handover(NamedTuple):
    """What a method that leaps asks of descent."""

    smoothness: float = 0.0  # return SMOOTH once the roughness is below this
    at_edge: bool = False  # the steps count as rough: they stand in for an unstable leap


@shared
def longest_stretch(flops: float) -> int:
    """For steps of this cost."""
    return int(max(4.0, min(CHECK_STEPS, CHECK_FLOPS / flops)))


@shared
def is_noise(limits: Limits, speed: float, size: float) -> bool:
    """Whether a velocity is all rounding, from its squared norm and that of the weights."""
    return speed <= (1e-13 * stopping.label_size(limits) * limits.units.sample) ** 2 * size


class ExactSteps(Solver):
    """What descent is in NumPy and in kernels alike."""

    interpolates = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.record = np.zeros(1, _PROGRESS)
        self.progress = self.record[0]
        self.progress["patience"] = SHORT_PATIENCE

    @abstractmethod
    def _descend(self, until: float, handover: Handover) -> Reached | int: ...

    def state(self) -> State:
        return fields(self.record)

    def catch_up(self) -> None:
        """Carry on from a time that another method has reached."""
        self.progress["steps"] = round(self.task.time / self.task.rate)

    def advance(self, until: float) -> Reached | str | None:
        found = self.descend(until, Handover())
        return found if isinstance(found, Reached) else stopping.outcome(found)

    def descend(self, until: float, handover: Handover) -> Reached | int:
        found = self._descend(until, handover)
        if found != OSCILLATING:
            return found
        if self.objective.has_kink:  # it chatters all along its way
            self.progress["rough_steps"] = 0
            return RUNNING if stopping.still_improves(self.task.history.samples) else found
        if self._may_yet_settle():
            self.progress["patience"] = LONG_PATIENCE
            return RUNNING
        return found

    def _may_yet_settle(self) -> bool:
        if self.progress["patience"] >= LONG_PATIENCE:
            return False
        return (
            self.task.rate
            * sharpness_and_rates.sharpness(sharpness_and_rates.target(self.objective))
            < 2
        )


class Descent(ExactSteps):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._stretch = np.full(1, -1)  # the last one's steps, until its end has been weighed
        self._behind = task.start, 0  # weights within the last stretch, and their step

    def state(self) -> State:
        return super().state() | {"stretch": self._stretch}

    def _steps(self, weights: Array, count: int) -> Array:
        return self.objective.descend(weights, self.task.rate, count) if count else weights

    def point_at(self, time: float) -> Point:
        weights, step = self._behind
        count = max(int(time / self.task.rate + 0.5) - step, 0)
        self._behind = self._steps(weights, count), step + count
        return self.objective.at(self._behind[0])

    def _roughness(self, weights: Array) -> float:
        """The relative change of the velocity over the next step. Above 1, it turns back."""
        objective = self.objective

        def gradient(at: Array) -> Array:
            return objective.constraint.tangent(at, objective.gradient(at, objective.data))

        if isinstance(objective.constraint, Sphere):  # which hides a step that flips the weights
            step = self.task.rate * objective.gradient(weights, objective.data)
            if np.vdot(weights, weights - step) <= 0:
                return np.inf
        here = gradient(weights)
        speed = float(np.vdot(here, here))
        if is_noise(self.task.limits, speed, float(np.vdot(weights, weights))):
            return 0.0
        there = gradient(objective.constraint.retract(weights - self.task.rate * here))
        return float(np.linalg.norm(there - here)) / speed**0.5

    def _weigh(self, handover: Handover) -> int:
        """Judge the last stretch by its end, which the trainer has let pass."""
        count, self._stretch[0] = int(self._stretch[0]), -1
        roughness, progress = self._roughness(self.task.weights), self.progress
        if roughness > 1 or handover.at_edge:
            progress["rough_steps"] += count
            if progress["rough_steps"] >= progress["patience"]:
                return OSCILLATING
        return SMOOTH if roughness < handover.smoothness else RUNNING

    def _descend(self, until: float, handover: Handover) -> Reached | int:
        if self._stretch[0] >= 0 and (event := self._weigh(handover)) != RUNNING:
            return event
        task, point, first = self.task, self.point(), int(self.progress["steps"])
        longest = longest_stretch(4.0 * task.instance.n * task.weights.size + 1000)
        count = max(min(round(until / task.rate) - first, longest), 0)
        self._behind, done, stride = (point.weights, first), 0, count
        while done < count:  # in one stride, unless E leaves its range or comes near
            end = self.objective.at(self._steps(point.weights, stride))
            left = stopping.crossed(task.limits, end.population) != RUNNING
            if stride > 1 and (
                left or stopping.passes_close(task.limits, point, end, stride / count)
            ):
                stride //= 2
                continue
            point, done = end, done + stride
            if left:
                break
            stride = min(2 * stride, count - done)
        self.progress["steps"], self._stretch[0] = first + done, done
        task.weights[:], task.time = point.weights, (first + done) * task.rate
        return Reached(point)
