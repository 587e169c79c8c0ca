"""Following the flow with no matrix to factor: second-order Runge–Kutta–Chebyshev steps.

The scheme is that of Sommeijer, Shampine and Verwer (J. Comput. Appl. Math. 88, 1998). With s
stages it is stable for steps up to about s²/(2Λ), so a step's cost grows as the root of its length.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from qsweep.devices.host import to_host
from qsweep.engines import stopping
from qsweep.engines.method import Reached, State
from qsweep.engines.methods.leaps import (
    COSTLY,
    MAX_ATTEMPTS,
    MOST_GROWTH,
    SHARP,
    STUCK,
    TOO_FAST,
    step_factor,
)
from qsweep.engines.objective import Point
from qsweep.engines.stopping import RUNNING
from qsweep.engines.task import Task
from qsweep.model.losses import Array

# A step's error in A relative to √E and in W relative to W; and relative to the step's own move.
TOLERANCE, MOVE_TOLERANCE = 3e-4, 0.03
# Stiff parts shrink to 0.4 in a step. The usual 0.95 would save a sixth of the stages, but
# leave the training loss far too high, and never let a run come to rest.
DAMPING = 3.0
MOST_STAGES = 2000
# A step magnifies rounding by up to the square of its stages. It takes rough products while that
# leaves their error below 1, and for no more stages than this.
ROUGH_STAGES = 200
SHORTEST_LEAP = 10  # descent steps
_STIFF_STAGES = 30
_MARGIN = 1.15  # on the estimate of Λ, which is from below
_FASTEST_GROWTH = 0.2  # in a step, of a direction too faint for the error estimate to see


class _Scheme(NamedTuple):
    reach: float  # the largest stable hΛ
    stages: list[tuple[float, float, float, float]]  # weights of V₋₁, V₋₂, hF₋₁ and hF₀


@functools.lru_cache(maxsize=256)
def _scheme(count: int) -> _Scheme:
    """From the Chebyshev polynomials T_j at w₀ = cosh(DAMPING/count), and their derivatives."""
    angle, j = DAMPING / count, np.arange(count + 1)
    w0, values = math.cosh(angle), np.cosh(j * angle)
    slopes = j * np.sinh(j * angle) / math.sinh(angle)
    bends = (j * j * values - w0 * slopes) / math.sinh(angle) ** 2
    w1, b = slopes[-1] / bends[-1], bends[np.maximum(j, 2)] / slopes[np.maximum(j, 2)] ** 2
    stages = [(0.0, 0.0, b[1] * w1, 0.0)]
    for k in range(2, count + 1):
        push, lag = 2 * b[k] * w1 / b[k - 1], 1 - b[k - 1] * values[k - 1]
        stages.append((push * w0 / w1, -b[k] / b[k - 2], push, -lag * push))
    return _Scheme((1 + w0) / w1, stages)


def _stage_count(reach: float) -> int:
    count = max(2, int(math.sqrt(reach / 0.45)))
    while _scheme(count).reach < reach:
        count += 1
    return count


class Chebyshev:
    """`price` is the cost of an implicit step, in stages."""

    def __init__(self, task: Task, progress: np.ndarray, for_descent: bool, price: float) -> None:
        self._task, self._progress = task, progress[0]
        self._for_descent, self._price = for_descent, price
        self._objective, self._device = task.objective.for_many_products(), task.device
        self._sharpest, self._sharpness = task.device.zeros(*task.weights.shape), np.zeros(1)
        start = self._objective.at(task.start)
        self._last = start, start, 0.0  # the last step's two ends, and its length
        self._proposed = task.weights

    def state(self) -> State:
        return {"sharpest": self._sharpest, "sharpness": self._sharpness}

    def proposed_weights(self) -> Array:
        return self._proposed

    def point(self) -> Point:
        end = self._last[1]  # which saves taking the losses twice, and changes no result
        if not (end.weights == self._task.weights).all():
            end = self._objective.at(self._device.copy(self._task.weights))
            self._last = end, end, 0.0
        return end

    def point_at(self, time: float) -> Point:
        """By cubic Hermite interpolation of the weights."""
        base, end, h = self._last
        s = min(max(1 - (self._task.time - time) / h, 0.0), 1.0) if h else 1.0
        bend = s * (1 - s) * h * ((1 - s) * base.velocity - s * end.velocity)
        weights = base.weights + s * s * (3 - 2 * s) * (end.weights - base.weights) + bend
        return self._objective.at(self._objective.constraint.retract(weights))

    def _probe(self, base: Point, rounds: int) -> None:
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

    def _step(self, base: Point, h: float) -> Point:
        count = _stage_count(h * self._sharpness[0])
        move = earlier = self._device.zeros(*base.weights.shape)
        velocity, roughness = base.velocity, self._objective.products.roughness
        rough = count <= ROUGH_STAGES and count**2 * roughness < 1
        for stage, (last, before, push, first) in enumerate(_scheme(count).stages):
            if stage:
                velocity = self._objective.velocity_near(base, move, rough)
            drive = (h * push) * velocity + (h * first) * base.velocity
            move, earlier = last * move + before * earlier + drive, move
        return self._objective.at(self._objective.constraint.retract(base.weights + move))

    def _error(self, base: Point, end: Point, h: float) -> float:
        """1 at the tolerance, and NaN if the step broke down."""
        move, dot = end.weights - base.weights, self._device.dot
        slip = 0.4 * h * (base.velocity + end.velocity) - 0.8 * move
        half, size = end.weights.T @ slip, dot(end.weights, end.weights) + 1e-300
        limits = self._task.limits
        floor = stopping.loss_floor(limits, size)
        scale = stopping.error_scale(limits, end.fit.misfit, end.population, floor)
        in_student = self._objective.population_loss(half + half.T) / scale
        slipped = dot(slip, slip)
        # Rounding in the velocities, times a long step, is no error of the step.
        noise = 1e-30 * size * (1 + h * self._sharpness[0]) ** 2
        in_move = slipped / (MOVE_TOLERANCE**2 * dot(move, move) + noise + 1e-300)
        return float(np.sqrt((in_student + slipped / size) / TOLERANCE**2 + in_move))

    def _longest(self, base: Point) -> float:
        growth = max(stopping.fastest_growth(base), 1e-300)
        return min(0.44 * MOST_STAGES**2 / self._sharpness[0], _FASTEST_GROWTH / growth)

    def _may_dip(self, base: Point, end: Point, h: float) -> bool:
        limits, time = self._task.limits, self._task.time
        if end.population < limits.threshold or h < 1e-4 * time:
            return False
        return stopping.passes_close(limits, base, end, share=h / (h + 0.33 * time))

    def _cross(self, base: Point, end: Point, h: float) -> tuple[Point, float]:
        """Shorten a step that ends below the threshold, until it ends just below."""
        threshold, low = self._task.limits.threshold, 0.0
        above = math.log(base.population / threshold)
        for _ in range(8):
            below = math.log(end.population / threshold + 1e-300)
            if below > -1e-3:
                break
            trial = low + (h - low) * (above + 3e-4) / (above - below)
            point = self._step(base, trial)
            if point.population < threshold:
                end, h = point, trial
            else:
                low, above = trial, math.log(point.population / threshold)
        return end, h

    def _is_costly(self, h: float) -> bool:
        """Whether an implicit step, which takes t up by about a half, would be cheaper."""
        time, stages = self._task.time, _stage_count(h * self._sharpness[0])
        if self._objective.few_units and stages < _STIFF_STAGES:  # accuracy limits either kind
            return False
        per_time = (4 + stages) / h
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
        if progress["attempts"] >= MAX_ATTEMPTS and not self._for_descent:
            return STUCK
        if until <= task.time:
            return Reached(base)
        if self._is_costly(wanted):
            return COSTLY
        progress["attempts"] += 1
        parts = math.ceil((until - task.time) / wanted)
        h = (until - task.time) / parts
        end = self._step(base, h)
        error = self._error(base, end, h)
        factor = step_factor(error, order=3, hopeless=100.0)
        if not error <= 1 or self._may_dip(base, end, h):
            progress["step_size"] = h * min(factor, 0.7)
            if not error < 10:  # it may have been unstable
                self._probe(base, rounds=8)
            return RUNNING
        if self._for_descent and not progress["cleared"] and task.rate * self._sharpness[0] > 1.9:
            progress["step_size"], self._proposed = wanted, end.weights
            return SHARP
        progress["cleared"] = progress["at_edge"] = 0
        progress["step_size"] = min(MOST_GROWTH * wanted, h * factor)
        return self._accept(base, end, h, time=until if parts == 1 else task.time + h)

    def _accept(self, base: Point, end: Point, h: float, time: float) -> Reached:
        task = self._task
        if end.population < task.limits.threshold:
            end, h = self._cross(base, end, h)
            time = task.time + h
        task.weights[:], task.time, self._last = end.weights, time, (base, end, h)
        if h * self._sharpness[0] > 0.5 or self._for_descent:
            self._probe(end, rounds=3)
        return Reached(end)
