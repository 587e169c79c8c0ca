"""Adaptive step-size control for the integrators of the gradient flow.

`StepControl` is the base class of the NumPy integrators. The compiled integrator shares this
module's event codes, its progress record and `step_factor`.

A step's error is estimated by the integrator, and scaled so that 1 is the tolerance. The step is
accepted if the error is at most 1. The next step has the length 0.85·h·error^(−1/order), which is
the usual rule (Hairer, Nørsett and Wanner, Solving ODEs I, section II.4).

W is the weights, A = WᵀW the student, E the population loss and h a step's length. The sharpness Λ
is the top eigenvalue of the Hessian in W. A leap is a long step along the flow that stands in for
many steps of gradient descent.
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
from qsweep.engines.state.training_task import Task

# The events that an integrator may return, besides those of `stopping`:
# - SHARP: a leap is on hold, because descent may be unstable at its end. The caller must check.
# - TOO_FAST: the flow changes so fast that a leap would span too few descent steps.
# - STUCK: the run has used up its MAX_ATTEMPTS.
# - COSTLY: matrix-free steps have become more expensive than steps that factor a matrix.
SHARP, TOO_FAST, STUCK, COSTLY = -3, -4, -5, -6
# The limit on a run's work, in attempts. Each step that is tried counts as one attempt, and so does
# every PRODUCTS_PER_ATTEMPT products with the data. A usual run takes a few hundred attempts, so
# the limit is a generous heuristic that only ends runs that make no headway.
MAX_ATTEMPTS, PRODUCTS_PER_ATTEMPT = 20_000, 100
# The largest factor by which a step may be longer than the one before. It is a heuristic: a larger
# factor lengthens the steps sooner, and gets more of them rejected.
MOST_GROWTH = 4.0

# The state of the integration, which all integrators of a run share and checkpoints save.
PROGRESS = np.dtype(
    [
        ("leaping", "i8"),  # 1 while the flow is being followed, and 0 if it must be started anew
        ("at_edge", "i8"),  # 1 if the last leap stopped because descent would turn unstable
        ("cleared", "i8"),  # 1 if descent was found to be stable at the end of the proposed leap
        ("attempts", "i8"),  # the work so far, which MAX_ATTEMPTS limits
        ("step_size", "f8"),  # the length of the next step to try
        ("clock_rate", "f8"),  # the rate ρ of the logarithmic clock of `rodas4`
    ]
)


@shared
def step_factor(error: float, order: int, hopeless: float) -> float:
    """Return the factor by which to multiply a step's length to bring its error within tolerance.

    `error` is scaled so that 1 is the tolerance, and is taken to grow as the length to the power
    `order`. An error of `hopeless` or more, or NaN, follows no such law, and gives the factor 0.2.
    """
    return 0.85 * (error + 1e-10) ** (-1 / order) if error < hopeless else 0.2


# The constants from here to `Step` are heuristics, with no recorded measurement behind them.

# The tolerance on a step's error in W, relative to the distance that the step moves W. A smaller
# value follows a slow decay more closely, and takes more steps.
MOVE_TOLERANCE = 0.03
# MOVE_TOLERANCE is waived for a step with hΛ below this. Where the loss has a kink the velocity
# jumps, and no step across the jump could meet that tolerance, however short it was.
_SHORT_STEP = 0.05
# A run on n samples is STUCK after about _KINKS + _KINKS_PER_SAMPLE·n steps across kinks. A flow
# that passes through the kinks meets each sample's kink a few times at most, whereas a flow that is
# caught in a kink crosses it for ever.
_KINKS, _KINKS_PER_SAMPLE = 200, 4
# A step of at most this many products is never COSTLY. Accuracy limits its length, not stiffness,
# and would limit a step that factors a matrix as well.
_STIFF_PRODUCTS = 20
# The fewest descent steps that a leap of a NumPy integrator may span. Exact steps take over below.
SHORTEST_LEAP = 10
# The safety factor on the estimate of Λ, since the Lanczos method approaches Λ from below.
_SHARPNESS_MARGIN = 1.15
# The limit on h times the fastest growth rate of any direction in the student's span. The error
# estimate cannot see the growth of a direction that is still tiny, so this limit resolves it.
_FASTEST_GROWTH = 0.2


class Step(NamedTuple):
    """One trial step of an integrator, which has yet to be accepted or rejected."""

    base: Point  # the point at which the step starts
    end: Point
    length: float  # h, in time
    local_error: Array  # the estimate of the error in the end's weights, which grows as h³
    slopes: tuple[Array, Array]  # h·dW/dt at the start and at the end, for interpolation
    products: int  # the step's cost, in products with the data


class StepControl(ABC):
    """The base class of the NumPy integrators, which chooses step lengths and accepts steps.

    A subclass supplies the scheme in `_step`, and its `tolerances`. This class also estimates the
    sharpness Λ, and finds the time at which the population loss falls below the threshold.

    Args:
        task: The run, whose weights and time the steps advance.
        progress: An array of one PROGRESS record, which is updated in place.
        for_descent: Whether the steps are leaps that stand in for gradient descent.
        price: The cost of a step that factors a matrix, in products with the data. The
            integrator returns COSTLY once such steps would be cheaper than its own.
    """

    # The tolerances on a step's error in A, relative to √E, and in W, relative to the norm of W.
    tolerances: ClassVar[tuple[float, float]]

    def __init__(self, task: Task, progress: np.ndarray, for_descent: bool, price: float) -> None:
        self._task, self._progress = task, progress[0]
        self._for_descent, self._price = for_descent, price
        self._objective, self._device = task.objective.for_many_products(), task.device
        # The estimates of the Hessian's top eigenvector, and of its eigenvalue Λ.
        self._top_direction, self._sharpness = task.device.zeros(*task.weights.shape), np.zeros(1)
        self._current_point, self._proposed = self._objective.at(task.start), task.weights
        self._last_step: Step | None = None  # the step that led to the current point

    @abstractmethod
    def _step(self, base: Point, h: float) -> Step | None:
        """Compute a trial step of length h from the point `base`. Return None if h is too long."""

    def _needs_sharpness(self, step: Step) -> bool:
        """Return whether the sharpness Λ must be estimated again after this accepted step.

        A scheme that is stable only for steps short enough for Λ overrides this method.
        """
        return False

    def state(self) -> State:
        """Return the arrays that a checkpoint saves: the Hessian's top eigenvector and value."""
        return {"sharpest": self._top_direction, "sharpness": self._sharpness}

    def take_over(self, other: "StepControl") -> None:
        """Use the `other` integrator's arrays for the sharpness estimate, in place of our own.

        A checkpoint of either integrator then restores both.
        """
        self._top_direction, self._sharpness = other._top_direction, other._sharpness

    def proposed_weights(self) -> Array:
        """Return the weights at the end of the step that was put on hold with the event SHARP."""
        return self._proposed

    def point(self) -> Point:
        """Return the point at the task's current weights.

        The point is cached for as long as the weights stay the same, so its losses are computed
        only once. The cache changes no result.
        """
        if not (self._current_point.weights == self._task.weights).all():
            self._current_point, self._last_step = (
                self._objective.at(self._device.copy(self._task.weights)),
                None,
            )
        return self._current_point

    def point_at(self, time: float) -> Point:
        """Return the point at a `time` within the last step, by cubic Hermite interpolation."""
        if self._last_step is None:
            return self.point()
        base, end, h, _, (start_slope, end_slope), _ = self._last_step
        theta = min(max(1 - (self._task.time - time) / h, 0.0), 1.0)
        slope_term = theta * (1 - theta) * ((1 - theta) * start_slope - theta * end_slope)
        weights = (
            base.weights
            + theta * theta * (3 - 2 * theta) * (end.weights - base.weights)
            + slope_term
        )
        return self._objective.at(self._objective.constraint.retract(weights))

    def _update_sharpness(self, base: Point, rounds: int) -> None:
        """Update the estimate of the sharpness Λ at `base`, by up to `rounds` Lanczos steps.

        A scheme that needs only a rough estimate overrides this method to take fewer.
        """
        self._measure_sharpness(base, rounds)

    def _measure_sharpness(self, base: Point, rounds: int) -> None:
        """Estimate the Hessian's top eigenvalue Λ and its eigenvector at `base`, and store both.

        Take up to `rounds` Lanczos steps, starting from the previous eigenvector. Each product with
        the Hessian is a finite difference of the velocity.
        """
        device, norm, shape = self._device, self._device.norm, self._top_direction.shape
        if not self._top_direction.any():
            self._top_direction[:] = device.put(np.random.default_rng(0).standard_normal(shape))
        increment, velocity_near = 1e-6 * norm(base.weights) + 1e-150, self._objective.velocity_near
        basis, images = [self._top_direction / norm(self._top_direction)], []
        for _ in range(rounds):
            images.append(
                (base.velocity - velocity_near(base, increment * basis[-1], rough=True)) / increment
            )
            remainder = images[-1]
            for vector in basis:
                remainder = remainder - device.dot(vector, remainder) * vector
            if norm(remainder) <= 1e-5 * norm(images[-1]):
                break
            basis.append(remainder / norm(remainder))
        span, mapped = (
            device.xp.stack([part.ravel() for part in parts])
            for parts in (basis[: len(images)], images)
        )
        values, vectors = np.linalg.eigh(to_host(span @ mapped.T))
        self._top_direction[:] = (device.put(vectors[:, -1]) @ span).reshape(shape)
        self._sharpness[0] = _SHARPNESS_MARGIN * np.abs(values).max() + 1e-300

    def _error(self, step: Step) -> tuple[float, bool]:
        """Return a step's scaled error, and whether the step seems to cross a kink of the loss.

        The error is 1 at the tolerance, and NaN if the step broke down. It combines the error in
        the student relative to the root of the population loss, and the error in the weights
        relative to both their norm and their move. The last part is left out across a kink.
        """
        (base, end, h, local_error, *_), limits, dot = step, self._task.limits, self._device.dot
        move, squared_norm = end.weights - base.weights, dot(end.weights, end.weights) + 1e-300
        floor = stopping.loss_floor(limits, squared_norm)
        scale = stopping.error_scale(limits, end.fit.misfit, end.population, floor)
        in_student = self._objective.change_loss(end.weights, local_error) / scale
        squared_error = dot(local_error, local_error)
        # A long step magnifies the rounding in the velocities, which must not count as its error.
        noise = 1e-30 * squared_norm * (1 + h * self._sharpness[0]) ** 2
        in_move = squared_error / (MOVE_TOLERANCE**2 * dot(move, move) + noise + 1e-300)
        kinked = bool(in_move > 1 and h * self._sharpness[0] < _SHORT_STEP)
        student_tolerance, weight_tolerance = self.tolerances
        squared = (
            in_student / student_tolerance**2 + squared_error / squared_norm / weight_tolerance**2
        )
        return math.sqrt(squared if kinked else squared + in_move), kinked

    def _longest_step(self, base: Point) -> float:
        """Return the longest step that is allowed from `base`, whatever its estimated error."""
        return _FASTEST_GROWTH / max(stopping.fastest_growth(base), 1e-300)

    def _may_dip(self, step: Step) -> bool:
        """Return whether the population loss may have dipped below the threshold within a step.

        The answer is False if the step ends below the threshold, since that crossing is not missed.
        """
        (base, end, h, *_), limits, time = step, self._task.limits, self._task.time
        if end.population < limits.threshold or h < 1e-4 * time:
            return False
        return stopping.passes_close(limits, base, end, share=h / (h + 0.33 * time))

    def _shorten_to_threshold(self, step: Step) -> Step:
        """Return a step that ends just below the loss threshold, given one that ends below it.

        The length is found by regula falsi on the logarithm of the population loss. The search
        stops within 0.1% of the threshold, or after eight trial steps.
        """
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
        """Return whether steps that factor a matrix would be cheaper than more steps like this.

        One factoring step is taken to advance the time t by t/2, or by a third of the time that is
        left in the budget if that is less.
        """
        time, products_per_time = self._task.time, step.products / step.length
        return (
            products_per_time * min(time / 2, (self._task.limits.horizon - time) / 3) > self._price
        )

    def _start_integration(self, base: Point) -> None:
        """Begin to follow the flow at `base`: estimate the sharpness and set a first step size."""
        task, progress = self._task, self._progress
        self._update_sharpness(base, rounds=10)
        progress["step_size"] = max(0.05 * task.time, 0.1 / self._sharpness[0])
        if self._for_descent:
            progress["step_size"] = max(progress["step_size"], 2 * SHORTEST_LEAP * task.rate)
        progress["leaping"] = 1

    def leap(self, until: float) -> Reached | int:
        """Try one step along the flow, not past the time `until`, and adapt the step size.

        Return the point reached if the step is accepted, and RUNNING if it is rejected and should
        be tried again. Otherwise return the event SHARP, TOO_FAST, STUCK or COSTLY.
        """
        task, progress, base = self._task, self._progress, self.point()
        if not progress["leaping"] or not self._sharpness[0]:
            self._start_integration(base)
        wanted = min(progress["step_size"], self._longest_step(base))
        if self._for_descent and wanted < SHORTEST_LEAP * task.rate:
            progress["leaping"] = 0
            return TOO_FAST
        if progress["attempts"] >= MAX_ATTEMPTS:
            progress["leaping"] = 0
            return STUCK
        if until <= task.time:
            return Reached(base)
        steps_left = np.ceil((until - task.time) / wanted)
        if not (h := float((until - task.time) / steps_left)) > 0:  # the length has underflowed
            progress["attempts"] = MAX_ATTEMPTS
            return RUNNING
        step = self._step(base, h)
        progress["attempts"] += 1 + (step.products // PRODUCTS_PER_ATTEMPT if step else 0)
        error, kinked = self._error(step) if step else (math.nan, False)
        # A stale estimate of Λ can make a step look like one across a kink, so measure Λ again.
        if step and kinked and error <= 1:
            self._measure_sharpness(base, rounds=4)
            error, kinked = self._error(step)
        factor = step_factor(error, order=3, hopeless=100.0)
        if not (step and error <= 1) or self._may_dip(step):
            progress["step_size"] = h * min(factor, 0.7)
            if not error < 10:  # the step may have been unstable, because Λ has risen
                self._update_sharpness(base, rounds=8)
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
        return self._accept(step, time=until if steps_left == 1 else task.time + h)

    def _accept(self, step: Step, time: float) -> Reached:
        """Move the task to the end of an accepted step, at `time`, and return the point reached.

        A step that ends below the loss threshold is first shortened to end at the crossing.
        """
        task = self._task
        if step.end.population < task.limits.threshold:
            step = self._shorten_to_threshold(step)
            time = task.time + step.length
        task.weights[:], task.time, self._current_point, self._last_step = (
            step.end.weights,
            time,
            step.end,
            step,
        )
        if self._for_descent or self._needs_sharpness(step):
            self._update_sharpness(step.end, rounds=3)
        return Reached(step.end)
