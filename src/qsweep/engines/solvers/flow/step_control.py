"""What the ways of following the flow have in common.

Following the flow in NumPy: the control of steps, for any scheme.
"""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from qsweep._jit.compiler import shared
from qsweep._util.array_types import Array
from qsweep.devices.numpy_device import to_host
from qsweep.engines.objectives.objective import Point
from qsweep.engines.solvers.base_solver import Reached, State
from qsweep.engines.state import stopping
from qsweep.engines.state.stopping import RUNNING
from qsweep.engines.state.task import Task

# When standing in for descent, a leap stops where the flow moves TOO_FAST to equal it, and before
# a step whose end may be too SHARP for the learning rate. Steps that factor no matrix give
# way once they are too COSTLY. A run is STUCK once it has used up its attempts.
SHARP, TOO_FAST, STUCK, COSTLY = -3, -4, -5, -6
# The work after which the flow is given up. Each step that is tried counts as one attempt, and so
# do this many products with the data. A usual run takes a few hundred attempts.
MAX_ATTEMPTS, PRODUCTS_PER_ATTEMPT = 20_000, 100
MOST_GROWTH = 4.0  # of a step's length, from one to the next

PROGRESS = np.dtype(
    [
        ("leaping", "i8"),
        ("at_edge", "i8"),  # the last leap stopped because descent would turn unstable
        ("cleared", "i8"),  # the end of the proposed leap was found stable
        ("attempts", "i8"),  # the work so far
        ("step_size", "f8"),
        ("clock_rate", "f8"),
    ]
)


@shared
def step_factor(error: float, order: int, hopeless: float) -> float:
    """By how much to change a step whose error, which goes as its length to this order, is 1 at
    the tolerance. An error that is `hopeless`, or NaN, follows no such law."""
    return 0.85 * (error + 1e-10) ** (-1 / order) if error < hopeless else 0.2


MOVE_TOLERANCE = 0.03  # a step's error, relative to its own move
# That does not hold for a step shorter than this, in units of 1/Λ. Where the loss has a kink, the
# velocity jumps, and no step across the jump would meet it.
_SHORT_STEP = 0.05
# A flow that passes through kinks meets each sample's a few times at most. One that is caught in a
# kink crosses it for ever, and uses up its attempts after this many crossings.
_KINKS, _KINKS_PER_SAMPLE = 200, 4
_STIFF_PRODUCTS = 20  # a step with fewer is held back by its accuracy, as any other would be
SHORTEST_LEAP = 10  # descent steps
_MARGIN = 1.15  # on the estimate of Λ, which is from below
_FASTEST_GROWTH = 0.2  # in a step, of a direction too faint for the error estimate to see


class Step(NamedTuple):
    base: Point
    end: Point
    length: float
    local_error: Array  # the estimate of its error, which goes as the cube of its length
    slopes: tuple[Array, Array]  # of the weights at both ends, times its length
    products: int  # what it cost


class StepControl(ABC):
    """`price` is the cost of a step that factors a matrix, in products."""

    tolerances: ClassVar[tuple[float, float]]  # a step's error in A over √E, and in W over W

    def __init__(self, task: Task, progress: np.ndarray, for_descent: bool, price: float) -> None:
        self._task, self._progress = task, progress[0]
        self._for_descent, self._price = for_descent, price
        self._objective, self._device = task.objective.for_many_products(), task.device
        self._sharpest, self._sharpness = task.device.zeros(*task.weights.shape), np.zeros(1)
        self._here, self._proposed = self._objective.at(task.start), task.weights
        self._last: Step | None = None  # the one that led here

    @abstractmethod
    def _step(self, base: Point, h: float) -> Step | None:
        """None if it is too long to be taken."""

    def _needs_sharpness(self, step: Step) -> bool:
        """Whether the step after this one may be unstable if Λ has risen unseen."""
        return False

    def state(self) -> State:
        return {"sharpest": self._sharpest, "sharpness": self._sharpness}

    def take_over(self, other: "StepControl") -> None:
        """Share another scheme's estimate of the sharpness, so that one state serves both."""
        self._sharpest, self._sharpness = other._sharpest, other._sharpness

    def proposed_weights(self) -> Array:
        return self._proposed

    def point(self) -> Point:
        """Kept, which saves taking the losses twice, and changes no result."""
        if not (self._here.weights == self._task.weights).all():
            self._here, self._last = self._objective.at(self._device.copy(self._task.weights)), None
        return self._here

    def point_at(self, time: float) -> Point:
        """By cubic Hermite interpolation of the weights."""
        if self._last is None:
            return self.point()
        base, end, h, _, (first, last), _ = self._last
        s = min(max(1 - (self._task.time - time) / h, 0.0), 1.0)
        bend = s * (1 - s) * ((1 - s) * first - s * last)
        weights = base.weights + s * s * (3 - 2 * s) * (end.weights - base.weights) + bend
        return self._objective.at(self._objective.constraint.retract(weights))

    def _probe(self, base: Point, rounds: int) -> None:
        """Keep Λ as well known as the scheme needs it."""
        self._measure_sharpness(base, rounds)

    def _measure_sharpness(self, base: Point, rounds: int) -> None:
        """Improve the sharpest direction and its curvature, by Lanczos steps from the last."""
        device, norm, shape = self._device, self._device.norm, self._sharpest.shape
        if not self._sharpest.any():
            self._sharpest[:] = device.put(np.random.default_rng(0).standard_normal(shape))
        nudge, near = 1e-6 * norm(base.weights) + 1e-150, self._objective.velocity_near
        basis, images = [self._sharpest / norm(self._sharpest)], []
        for _ in range(rounds):
            images.append((base.velocity - near(base, nudge * basis[-1], rough=True)) / nudge)
            rest = images[-1]
            for vector in basis:
                rest = rest - device.dot(vector, rest) * vector
            if norm(rest) <= 1e-5 * norm(images[-1]):
                break
            basis.append(rest / norm(rest))
        span, mapped = (
            device.xp.stack([part.ravel() for part in parts])
            for parts in (basis[: len(images)], images)
        )
        values, vectors = np.linalg.eigh(to_host(span @ mapped.T))
        self._sharpest[:] = (device.put(vectors[:, -1]) @ span).reshape(shape)
        self._sharpness[0] = _MARGIN * np.abs(values).max() + 1e-300

    def _error(self, step: Step) -> tuple[float, bool]:
        """1 at the tolerance, and NaN if the step broke down. And whether it crosses a kink."""
        (base, end, h, local_error, *_), limits, dot = step, self._task.limits, self._device.dot
        move, size = end.weights - base.weights, dot(end.weights, end.weights) + 1e-300
        floor = stopping.loss_floor(limits, size)
        scale = stopping.error_scale(limits, end.fit.misfit, end.population, floor)
        in_student = self._objective.change_loss(end.weights, local_error) / scale
        squared_error = dot(local_error, local_error)
        # Rounding in the velocities, times a long step, is no error of the step.
        noise = 1e-30 * size * (1 + h * self._sharpness[0]) ** 2
        in_move = squared_error / (MOVE_TOLERANCE**2 * dot(move, move) + noise + 1e-300)
        kinked = bool(in_move > 1 and h * self._sharpness[0] < _SHORT_STEP)
        of_student, of_weights = self.tolerances
        squared = in_student / of_student**2 + squared_error / size / of_weights**2
        return math.sqrt(squared if kinked else squared + in_move), kinked

    def _longest(self, base: Point) -> float:
        return _FASTEST_GROWTH / max(stopping.fastest_growth(base), 1e-300)

    def _may_dip(self, step: Step) -> bool:
        (base, end, h, *_), limits, time = step, self._task.limits, self._task.time
        if end.population < limits.threshold or h < 1e-4 * time:
            return False
        return stopping.passes_close(limits, base, end, share=h / (h + 0.33 * time))

    def _cross(self, step: Step) -> Step:
        """Shorten a step that ends below the threshold, until it ends just below."""
        threshold, low = self._task.limits.threshold, 0.0
        above = math.log(step.base.population / threshold)
        for _ in range(8):
            below = math.log(step.end.population / threshold + 1e-300)
            length = low + (step.length - low) * (above + 3e-4) / (above - below)
            if below > -1e-3 or (trial := self._step(step.base, length)) is None:
                break
            if trial.end.population < threshold:
                step = trial
            else:
                low, above = length, math.log(trial.end.population / threshold)
        return step

    def _is_costly(self, step: Step) -> bool:
        """Whether a step with a matrix, which takes t up by about a half, would be cheaper."""
        time, per_time = self._task.time, step.products / step.length
        return per_time * min(time / 2, (self._task.limits.horizon - time) / 3) > self._price

    def _take_off(self, base: Point) -> None:
        task, progress = self._task, self._progress
        self._probe(base, rounds=10)
        progress["step_size"] = max(0.05 * task.time, 0.1 / self._sharpness[0])
        if self._for_descent:
            progress["step_size"] = max(progress["step_size"], 2 * SHORTEST_LEAP * task.rate)
        progress["leaping"] = 1

    def leap(self, until: float) -> Reached | int:
        """Try one step."""
        task, progress, base = self._task, self._progress, self.point()
        if not progress["leaping"] or not self._sharpness[0]:
            self._take_off(base)
        wanted = min(progress["step_size"], self._longest(base))
        if self._for_descent and wanted < SHORTEST_LEAP * task.rate:
            progress["leaping"] = 0
            return TOO_FAST
        if progress["attempts"] >= MAX_ATTEMPTS:
            progress["leaping"] = 0
            return STUCK
        if until <= task.time:
            return Reached(base)
        parts = np.ceil((until - task.time) / wanted)
        if not (h := float((until - task.time) / parts)) > 0:  # it has underflowed
            progress["attempts"] = MAX_ATTEMPTS
            return RUNNING
        step = self._step(base, h)
        progress["attempts"] += 1 + (step.products // PRODUCTS_PER_ATTEMPT if step else 0)
        error, kinked = self._error(step) if step else (math.nan, False)
        if step and kinked and error <= 1:  # or else Λ has outgrown its estimate
            self._measure_sharpness(base, rounds=4)
            error, kinked = self._error(step)
        factor = step_factor(error, order=3, hopeless=100.0)
        if not (step and error <= 1) or self._may_dip(step):
            progress["step_size"] = h * min(factor, 0.7)
            if not error < 10:  # it may have been unstable
                self._probe(base, rounds=8)
            return RUNNING
        if step.products > _STIFF_PRODUCTS and self._is_costly(step):
            return COSTLY
        if self._for_descent and not progress["cleared"] and task.rate * self._sharpness[0] > 1.9:
            progress["step_size"], self._proposed = wanted, step.end.weights
            return SHARP
        if kinked:
            progress["attempts"] += MAX_ATTEMPTS // (_KINKS + _KINKS_PER_SAMPLE * task.instance.n)
        progress["cleared"] = progress["at_edge"] = 0
        progress["step_size"] = min(MOST_GROWTH * wanted, h * factor)
        return self._accept(step, time=until if parts == 1 else task.time + h)

    def _accept(self, step: Step, time: float) -> Reached:
        task = self._task
        if step.end.population < task.limits.threshold:
            step = self._cross(step)
            time = task.time + step.length
        task.weights[:], task.time, self._here, self._last = step.end.weights, time, step.end, step
        if self._for_descent or self._needs_sharpness(step):
            self._probe(step.end, rounds=3)
        return Reached(step.end)
