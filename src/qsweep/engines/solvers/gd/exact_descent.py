"""Gradient descent that takes every step: its base class, and its solver in NumPy.

A step is W ← W + η·W(G − λ), as in Sarao Mannelli, Vanden-Eijnden and Zdeborová, NeurIPS 2020. W is
the weights, η the learning rate, λ the weight decay, and G = −∂E_n/∂A the negative gradient of the
training loss in the student A = WᵀW. The velocity is W(G − λ).

The losses are checked only after each stretch, which is a block of consecutive steps. If the
population loss crossed the threshold within a stretch, bisection finds the first step below it.

The roughness is the relative change of the velocity over one step. Above 1, descent counts as
oscillating. When it is small, descent follows the gradient flow, and the engine `gd` can take a
leap: a long step along the flow that stands in for many descent steps.
"""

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
from qsweep.engines.state.training_task import Task

# The event that the velocity has become steady enough for leaps to take over from exact steps.
SMOOTH = -2
# The most steps, and the most flops, between two checks of the losses. Both are heuristics, which
# trade the cost of the checks against the steps that are repeated or wasted at a run's end.
CHECK_STEPS, CHECK_FLOPS = 2000, 2e10
# The number of oscillating steps after which a run ends as `oscillating`. The short limit holds if
# the learning rate is unstable at the teacher. The long one holds if it is stable, since descent
# may then still settle there. Both are heuristics, which trade time against ending a run too soon.
SHORT_PATIENCE, LONG_PATIENCE = 10_000, 1_000_000

_PROGRESS = np.dtype(
    [
        ("steps", "i8"),  # the steps so far, counting those that leaps stood in for
        ("rough_steps", "i8"),  # steps spent oscillating, or held at the edge of stability
        ("patience", "i8"),  # the number of rough steps after which the run ends as `oscillating`
    ]
)


class Handover(NamedTuple):
    """The conditions that a solver that leaps sets for a call of exact descent.

    They say when descent should hand control back, and whether its steps count as oscillation. With
    the defaults, descent never hands back.
    """

    smoothness: float = 0.0  # descent returns SMOOTH once the roughness is below this
    at_edge: bool = False  # if so, every step counts as rough, since it replaces an unstable leap


@shared
def longest_stretch(flops: float) -> int:
    """Return the most steps to take between two checks of the losses, if one step costs `flops`."""
    return int(max(4.0, min(CHECK_STEPS, CHECK_FLOPS / flops)))


@shared
def is_rounding_noise(limits: Limits, squared_speed: float, squared_norm: float) -> bool:
    """Return whether the velocity of the weights is so small that it is only rounding error.

    `squared_speed` and `squared_norm` are the squared norms of the velocity and of the weights.
    """
    return (
        squared_speed
        <= (1e-13 * stopping.label_size(limits) * limits.units.sample) ** 2 * squared_norm
    )


class ExactSteps(Solver):
    """The base class of the solvers that take every descent step, in NumPy or in compiled kernels.

    It counts the steps, and decides whether a run that oscillates should end.
    """

    interpolates = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.record = task.workspace.zeros("descent's progress", (1,), _PROGRESS)
        self.progress = self.record[0]
        self.progress["patience"] = SHORT_PATIENCE

    @abstractmethod
    def _descend(self, until: float, handover: Handover) -> Reached | int:
        """Take some descent steps, and return the point reached or an event code.

        The NumPy solver stops at the time `until`. The compiled solver ignores `until`, because it
        records the history itself. `handover` says when to return SMOOTH.
        """

    def state(self) -> State:
        return fields(self.record)

    def catch_up(self) -> None:
        """Set the step count from the task's time, after leaps along the flow have advanced it."""
        self.progress["steps"] = round(self.task.time / self.task.rate)

    def advance(self, until: float) -> Reached | str | None:
        result = self.descend(until, Handover())
        return result if isinstance(result, Reached) else stopping.outcome(result)

    def descend(self, until: float, handover: Handover) -> Reached | int:
        """Take some descent steps towards the time `until`. Return the point reached or an event.

        `handover` says when to return SMOOTH. The event OSCILLATING becomes RUNNING if the run
        deserves more steps: under a loss with a kink while the losses still improve, and otherwise
        once, if descent is stable at the teacher.
        """
        result = self._descend(until, handover)
        if result != OSCILLATING:
            return result
        if self.objective.has_kink:  # descent then oscillates even while it makes progress
            self.progress["rough_steps"] = 0
            return RUNNING if stopping.still_improves(self.task.history.samples) else result
        if self._may_yet_settle():
            self.progress["patience"] = LONG_PATIENCE
            return RUNNING
        return result

    def _may_yet_settle(self) -> bool:
        """Return whether an oscillating run should be given the long patience.

        It should if it has not had it yet, and the learning rate is stable at the teacher.
        """
        if self.progress["patience"] >= LONG_PATIENCE:
            return False
        return (
            self.task.rate
            * sharpness_and_rates.sharpness(sharpness_and_rates.target(self.objective))
            < 2
        )


class Descent(ExactSteps):
    """The solver that takes every gradient-descent step from Python, for any objective."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        # The number of steps in the last stretch, or −1 once `_assess_stretch` has counted them.
        self._stretch = np.full(1, -1)
        # Weights within the last stretch, and their step number, from which `point_at` replays.
        self._replay_from = task.start, 0
        self._reached = self.objective.at(task.start)

    def state(self) -> State:
        return super().state() | {"stretch": self._stretch}

    def point(self) -> Point:
        """Return the point at the task's weights, with the losses that were computed there."""
        is_current = (self._reached.weights == self.task.weights).all()
        return self._reached if is_current else super().point()

    def _steps(self, weights: Array, count: int) -> Array:
        """Return the weights that `count` descent steps lead to from `weights`."""
        return self.objective.descend(weights, self.task.rate, count) if count else weights

    def point_at(self, time: float) -> Point:
        """Return the point at the step nearest to `time`, by replaying part of the last stretch.

        Successive calls must ask for times in increasing order.
        """
        weights, step = self._replay_from
        count = max(int(time / self.task.rate + 0.5) - step, 0)
        self._replay_from = self._steps(weights, count), step + count
        return self.objective.at(self._replay_from[0])

    def _roughness(self, weights: Array) -> float:
        """Return the relative change of the velocity over one descent step from `weights`.

        A value above 1 counts as oscillation. The result is 0 if the velocity is only rounding
        error, and ∞ if the step would flip the weights on the sphere.
        """
        objective = self.objective

        def gradient(at: Array) -> Array:
            return objective.constraint.tangent(at, objective.gradient(at, objective.data))

        # The velocity along the sphere does not reveal a step that flips the sign of the weights.
        if isinstance(objective.constraint, Sphere):
            step = self.task.rate * objective.gradient(weights, objective.data)
            if np.vdot(weights, weights - step) <= 0:
                return np.inf
        current = gradient(weights)
        squared_speed = float(np.vdot(current, current))
        if is_rounding_noise(self.task.limits, squared_speed, float(np.vdot(weights, weights))):
            return 0.0
        following = gradient(objective.constraint.retract(weights - self.task.rate * current))
        return float(np.linalg.norm(following - current)) / squared_speed**0.5

    def _assess_stretch(self, handover: Handover) -> int:
        """Return OSCILLATING, SMOOTH or RUNNING, from the roughness at the end of the last stretch.

        A rough stretch is added to the count of oscillating steps. This is called only after the
        trainer has checked the stretch's end, and has found no reason to stop.
        """
        count, self._stretch[0] = int(self._stretch[0]), -1
        roughness, progress = self._roughness(self.task.weights), self.progress
        if roughness > 1 or handover.at_edge:
            progress["rough_steps"] += count
            if progress["rough_steps"] >= progress["patience"]:
                return OSCILLATING
        return SMOOTH if roughness < handover.smoothness else RUNNING

    def _descend(self, until: float, handover: Handover) -> Reached | int:
        if self._stretch[0] >= 0 and (event := self._assess_stretch(handover)) != RUNNING:
            return event
        task, point, first = self.task, self.point(), int(self.progress["steps"])
        longest = longest_stretch(4.0 * task.instance.n * task.weights.size + 1000)
        count = max(min(round(until / task.rate) - first, longest), 0)
        self._replay_from, done, stride = (point.weights, first), 0, count
        # Take the stretch in one stride. Halve the stride if the population loss crosses the
        # threshold, diverges, or may have dipped below the threshold on the way.
        while done < count:
            end = self.objective.at(self._steps(point.weights, stride))
            crossed = stopping.crossed(task.limits, end.population) != RUNNING
            if stride > 1 and (
                crossed or stopping.passes_close(task.limits, point, end, stride / count)
            ):
                stride //= 2
                continue
            point, done = end, done + stride
            if crossed:
                break
            stride = min(2 * stride, count - done)
        self.progress["steps"], self._stretch[0] = first + done, done
        task.weights[:], task.time = point.weights, (first + done) * task.rate
        self._reached = point
        return Reached(point)
