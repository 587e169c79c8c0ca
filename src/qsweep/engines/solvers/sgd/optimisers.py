"""SGD with momentum, Adam and Langevin dynamics in NumPy, and the schedule of their checks.

Each optimiser is a rule for one step, given the gradient on that step's batch. Such a run need not
come to rest, and its population loss E may be noisy. So E is checked at scheduled steps, and the
convergence time is that of the first check that finds E below the threshold.
"""

import math
from abc import abstractmethod

import numpy as np

from qsweep._jit.compiler import shared
from qsweep._util.array_types import Array
from qsweep.engines.solvers.base_solver import Reached, Solver, State, fields
from qsweep.engines.solvers.sgd.batches import FULL_BATCH, ONLINE, Batches
from qsweep.engines.state.history import sample_after
from qsweep.engines.state.stopping import RUNNING, StallTests, crossed
from qsweep.engines.state.training_task import Task
from qsweep.model import sampling

# The gap between checks of the population loss E is the fraction CHECK_SHARE of the steps so far,
# which resolves the convergence time to 1%. The gap is capped at the steps that see CHECK_SAMPLES·d
# samples. The costlier tests on the whole training set are due again after CHECK_PASSES passes over
# it. Heuristics: more frequent checks cost time, and rarer ones notice the end of a run later.
CHECK_SHARE, CHECK_SAMPLES, CHECK_PASSES = 0.01, 64, 200
# `advance` returns after about this many multiply-adds, so that the run can be saved or
# interrupted. A heuristic for a fraction of a second, which does not affect results.
_PAUSE_FLOPS = 2e8
SCHEDULE = [
    ("steps", "i8"),  # the number of steps taken so far
    ("check_at", "i8"),  # the step at which the population loss is next checked
    ("review_at", "i8"),  # the step from which the tests on the training set are due
]
_COUNTS = [name for name, _ in SCHEDULE]


@shared
def check_gap(steps: int, d: int, batch: int) -> int:
    """Return the number of steps until the next check of the population loss, at least 1.

    `steps` is the number taken so far, `d` the dimension and `batch` the batch size.
    """
    return max(min(int(CHECK_SHARE * steps), CHECK_SAMPLES * d // batch), 1)


def stall_tests_under(batches: Batches) -> StallTests:
    """Return which tests for overfitting and stalling suit a run with these batches.

    Online steps see fresh data, so they can neither overfit nor stall. Minibatch steps come to rest
    only at a perfect fit, so they can overfit but not stall. Full batches can do both.
    """
    return StallTests(overfits=batches.mode != ONLINE, stalls=batches.mode == FULL_BATCH)


class ScheduledSolver(Solver):
    """The base class of solvers that step on batches and check the losses at scheduled steps."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._batches, self._schedule = Batches(task), np.zeros(1, SCHEDULE)
        self.stall_tests = stall_tests_under(self._batches)

    @abstractmethod
    def _steps(self, weights: Array, first: int, last: int) -> Array:
        """Take steps number `first` to `last` − 1 from `weights`, and return the new weights."""

    def state(self) -> State:
        return fields(self._schedule) | self._batches.state()

    def advance(self, until: float) -> Reached | None:
        """Take steps towards the time `until`, checking the population loss on schedule.

        Return the point at a check if the loss has crossed a limit, if the full tests or a sample
        of the curve are due, or if the check ends this call's steps. Other checks do not involve
        the trainer. Return None if the call ends between two checks.
        """
        task, (steps, check_at, review_at, *_) = self.task, self._schedule.item()
        batch_size, d, limits = self._batches.size, task.instance.d, task.limits
        weights, width = task.weights.copy(), len(task.weights) if self.objective.few_units else d
        last = min(
            int(until / task.rate + 0.5), steps + 1 + int(_PAUSE_FLOPS / (batch_size * d * width))
        )
        full_check_at, reached = min(review_at, task.history.next_sample), None
        while reached is None:
            weights = self._steps(weights, steps, min(check_at, last))
            steps = max(min(check_at, last), steps)
            if steps < check_at:
                break
            point = self.objective.at(weights.copy())  # a copy, as a step may work in place
            if steps >= min(full_check_at, last) or crossed(limits, point.population) != RUNNING:
                reached = Reached(point, thorough=steps >= full_check_at)
            check_at = min(
                steps + check_gap(steps, d, batch_size), sample_after(steps), limits.max_steps
            )
        if reached and reached.thorough:
            review_at = steps + CHECK_PASSES * task.instance.n // batch_size
        task.weights[:], task.time = weights, steps * task.rate
        self._schedule[_COUNTS] = steps, check_at, review_at
        return reached


class Stepper(ScheduledSolver):
    """The base class of optimisers in NumPy. A subclass defines the update rule in `step`."""

    @abstractmethod
    def step(self, weights: Array, gradient: Array) -> Array:
        """Return the weights after one step, given the `gradient` on that step's batch.

        The gradient includes the weight decay. It is scaled so that plain gradient descent would
        return `weights - self.task.rate * gradient`.
        """

    def _steps(self, weights: Array, first: int, last: int) -> Array:
        gradient, take = self.objective.gradient, self._batches.take
        retract = self.objective.constraint.retract
        for number in range(first, last):
            weights = retract(self.step(weights, gradient(weights, take(number))))
        return weights


# Adam's decay rates for its two moments, and its ε: the defaults of Kingma and Ba (2015).
BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
# For Adam and Langevin dynamics, whose steps do not shrink with the gradient, and so never settle.
NO_STALL_TESTS = StallTests(overfits=False, stalls=False)


class Sgd(Stepper):
    """Stochastic gradient descent with heavy-ball momentum, in NumPy.

    With g the batch's gradient and η the learning rate, a step is v ← momentum·v + g and then
    W ← W − ηv. See Polyak, "Some methods of speeding up the convergence of iteration methods"
    (1964).
    """

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._momentum_buffer = np.zeros(task.weights.shape)

    def state(self) -> State:
        return super().state() | {"push": self._momentum_buffer}

    def step(self, weights: Array, gradient: Array) -> Array:
        self._momentum_buffer *= self.task.training.momentum
        self._momentum_buffer += gradient
        return weights - self.task.rate * self._momentum_buffer


class Adam(Stepper):
    """The Adam optimiser with bias correction, in NumPy.

    A step is W ← W − η·m/(√v + ε), where η is the learning rate, and m and v are the bias-corrected
    running means of the gradient and of its square. The weight decay is part of the gradient. See
    Kingma and Ba, "Adam: A Method for Stochastic Optimization" (ICLR 2015).
    """

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._mean, self._square = np.zeros((2, *task.weights.shape))
        self._count, self.stall_tests = np.zeros(1), NO_STALL_TESTS

    def state(self) -> State:
        return super().state() | {"mean": self._mean, "square": self._square, "count": self._count}

    def step(self, weights: Array, gradient: Array) -> Array:
        self._count += 1
        self._mean += (1 - BETA_1) * (gradient - self._mean)
        self._square += (1 - BETA_2) * (gradient * gradient - self._square)
        denominator = np.sqrt(self._square / (1 - BETA_2 ** self._count[0])) + EPSILON
        return weights - self.task.rate / (1 - BETA_1 ** self._count[0]) * self._mean / denominator


# About this many random numbers of Langevin noise are drawn at once. The value decides which noise
# a seed gives, so it must never change.
_NOISE_BLOCK_SIZE = 2**14


class Langevin(Sgd):
    """Langevin dynamics: SGD that adds Gaussian noise to the weights at each step.

    The noise has the variance 2ηT, with η the learning rate and T the temperature. Each block of
    steps has its own random stream, so a resumed run need not redraw the earlier noise.
    """

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._count, self.stall_tests = np.zeros(1, np.int64), NO_STALL_TESTS
        self._block_steps, self._block_number = max(_NOISE_BLOCK_SIZE // task.weights.size, 1), -1

    def state(self) -> State:
        return super().state() | {"count": self._count}

    def step(self, weights: Array, gradient: Array) -> Array:
        task, (block, k) = self.task, divmod(int(self._count[0]), self._block_steps)
        if block != self._block_number:
            stream = sampling.solver_stream(task.instance._ensemble, task.instance._seed, block)
            deviation = math.sqrt(2 * task.rate * task.training.temperature)
            self._block_number, self._noise = (
                block,
                stream.normal(0, deviation, (self._block_steps, *weights.shape)),
            )
        self._count += 1
        return super().step(weights, gradient) + self._noise[k]
