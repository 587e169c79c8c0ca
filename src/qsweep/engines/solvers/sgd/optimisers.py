"""Methods that are a rule for one step, on the gradient of that step's batch.

Such runs need not come to rest, and their E may be noisy. So E is checked at set steps, and T is
the first check that finds it below the threshold.

SGD with momentum, and Adam.

SGD at a temperature T: each step adds √(2ηT) times standard normals to the weights.
"""

import math
from abc import abstractmethod

import numpy as np

from qsweep._jit.compiler import shared
from qsweep._util.array_types import Array
from qsweep.engines.solvers.base_solver import Reached, Solver, State, fields
from qsweep.engines.solvers.sgd.batches import ALL, FRESH, Batches
from qsweep.engines.state.history import sample_after
from qsweep.engines.state.stopping import RUNNING, StallTests, crossed
from qsweep.engines.state.task import Task
from qsweep.model import sampling

# Checks of E are this share of the steps so far apart, up to the steps that see so many samples
# for each dimension. The whole training set is checked after this many passes over it.
CHECK_SHARE, CHECK_SAMPLES, CHECK_PASSES = 0.01, 64, 200
_PAUSE_FLOPS = 2e8
SCHEDULE = [
    ("steps", "i8"),
    ("check_at", "i8"),  # the step at which E is next checked
    ("review_at", "i8"),  # and E_n
]
_COUNTS = [name for name, _ in SCHEDULE]


@shared
def check_gap(steps: int, d: int, batch: int) -> int:
    return max(min(int(CHECK_SHARE * steps), CHECK_SAMPLES * d // batch), 1)


def stall_tests_under(batches: Batches) -> StallTests:
    """Fresh data never stop pushing, and minibatches only at a perfect fit."""
    return StallTests(overfits=batches.mode != FRESH, stalls=batches.mode == ALL)


class Schedule(Solver):
    """Steps, and when they are checked."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._batches, self._schedule = Batches(task), np.zeros(1, SCHEDULE)
        self.stall_tests = stall_tests_under(self._batches)

    @abstractmethod
    def _steps(self, weights: Array, first: int, last: int) -> Array:
        """The weights after these steps."""

    def state(self) -> State:
        return fields(self._schedule) | self._batches.state()

    def advance(self, until: float) -> Reached | None:
        """A check that finds E in its range, and is due for nothing else, needs no trainer."""
        task, (steps, check_at, review_at, *_) = self.task, self._schedule.item()
        size, d, limits = self._batches.size, task.instance.d, task.limits
        weights, width = task.weights.copy(), len(task.weights) if self.objective.few_units else d
        last = min(int(until / task.rate + 0.5), steps + 1 + int(_PAUSE_FLOPS / (size * d * width)))
        due, found = min(review_at, task.history.next_sample), None
        while found is None:
            weights = self._steps(weights, steps, min(check_at, last))
            steps = max(min(check_at, last), steps)
            if steps < check_at:
                break
            point = self.objective.at(weights.copy())  # which a rule may change in place
            if steps >= min(due, last) or crossed(limits, point.population) != RUNNING:
                found = Reached(point, thorough=steps >= due)
            check_at = min(steps + check_gap(steps, d, size), sample_after(steps), limits.max_steps)
        if found and found.thorough:
            review_at = steps + CHECK_PASSES * task.instance.n // size
        task.weights[:], task.time = weights, steps * task.rate
        self._schedule[_COUNTS] = steps, check_at, review_at
        return found


class Stepper(Schedule):
    @abstractmethod
    def step(self, weights: Array, gradient: Array) -> Array:
        """The next weights. `weights - self.task.rate * gradient` is a step of descent."""

    def _steps(self, weights: Array, first: int, last: int) -> Array:
        gradient, take = self.objective.gradient, self._batches.take
        retract = self.objective.constraint.retract
        for number in range(first, last):
            weights = retract(self.step(weights, gradient(weights, take(number))))
        return weights


BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
RESTLESS = StallTests(overfits=False, stalls=False)  # Adam's steps do not shrink with the gradient


class Sgd(Stepper):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._push = np.zeros(task.weights.shape)

    def state(self) -> State:
        return super().state() | {"push": self._push}

    def step(self, weights: Array, gradient: Array) -> Array:
        self._push *= self.task.training.momentum
        self._push += gradient
        return weights - self.task.rate * self._push


class Adam(Stepper):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._mean, self._square = np.zeros((2, *task.weights.shape))
        self._count, self.stall_tests = np.zeros(1), RESTLESS

    def state(self) -> State:
        return super().state() | {"mean": self._mean, "square": self._square, "count": self._count}

    def step(self, weights: Array, gradient: Array) -> Array:
        self._count += 1
        self._mean += (1 - BETA_1) * (gradient - self._mean)
        self._square += (1 - BETA_2) * (gradient * gradient - self._square)
        size = np.sqrt(self._square / (1 - BETA_2 ** self._count[0])) + EPSILON
        return weights - self.task.rate / (1 - BETA_1 ** self._count[0]) * self._mean / size


_AT_ONCE = 2**14  # numbers. It decides the noise, so it can never change


class Langevin(Sgd):
    """The noise of any step can be drawn without that of the ones before."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._count, self.stall_tests = np.zeros(1, np.int64), RESTLESS
        self._at_once, self._part = max(_AT_ONCE // task.weights.size, 1), -1

    def state(self) -> State:
        return super().state() | {"count": self._count}

    def step(self, weights: Array, gradient: Array) -> Array:
        task, (part, k) = self.task, divmod(int(self._count[0]), self._at_once)
        if part != self._part:
            stream = sampling.method_stream(task.instance._ensemble, task.instance._seed, part)
            size = math.sqrt(2 * task.rate * task.training.temperature)
            self._part, self._kicks = part, stream.normal(0, size, (self._at_once, *weights.shape))
        self._count += 1
        return super().step(weights, gradient) + self._kicks[k]
