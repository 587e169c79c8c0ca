"""Compiled kernels for SGD with momentum and for Adam, and the two solvers that call them.

The update rules and the schedule of checks are those of the NumPy solvers in `optimisers`. The
kernels work on the factor B = Wᵀ, the transposed weights, so the student is A = BBᵀ.
`CompiledOptimiser` runs both the steps and the stopping tests in a kernel. `FewUnitsOptimiser`
compiles only the steps, and tests the run from Python without forming a d × d matrix.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._jit.compiler import Kernel, helper, inline
from qsweep._jit.simd import as_matrix, divide_by_sqrt, load, muladd, store
from qsweep._jit.struct_references import Reference
from qsweep._util.array_types import Array
from qsweep.engines.objectives import compiled_sensing_interface
from qsweep.engines.objectives.compiled_rank_one_sensing import CompiledRankOne
from qsweep.engines.objectives.compiled_sensing_interface import CompiledBatch
from qsweep.engines.objectives.objective import Batch
from qsweep.engines.solvers.base_solver import Solver, State, fields
from qsweep.engines.solvers.sgd.batches import Batches
from qsweep.engines.solvers.sgd.compiled_batches import Pool, load_batch
from qsweep.engines.solvers.sgd.optimisers import (
    BETA_1,
    BETA_2,
    CHECK_PASSES,
    EPSILON,
    NO_STALL_TESTS,
    SCHEDULE,
    ScheduledSolver,
    check_gap,
    stall_tests_under,
)
from qsweep.engines.state import compiled_history, compiled_stopping, stopping
from qsweep.engines.state.compiled_history import next_sample
from qsweep.engines.state.history import add_sample
from qsweep.engines.state.kernel_arguments import CompiledTask, KernelState
from qsweep.engines.state.kernel_data_and_losses import observe, population_loss
from qsweep.engines.state.stopping import OVERFIT, RUNNING, UNFINISHED, StallTests, outcome
from qsweep.engines.state.training_task import Task

# The schedule's counters, and Adam's bias corrections 1 − β₁ᵗ and 1 − β₂ᵗ after t steps.
_PROGRESS = [*SCHEDULE, ("first_bias", "f8"), ("second_bias", "f8")]


class OptimiserState(NamedTuple):
    """The settings and the arrays of an SGD or Adam run, in the form that kernels take."""

    progress: np.ndarray  # one _PROGRESS record
    adaptive: bool  # True for Adam, False for SGD
    rate: float  # the learning rate
    decay: float  # the weight decay
    momentum: float
    pool: Pool
    factor: Array  # the transposed weights B = Wᵀ
    first: Array  # Adam's running mean of the negative gradient, or SGD's momentum buffer
    second: Array  # Adam's running mean of the squared gradient
    neg_factor_grad: Array  # scratch space for G·B, where G = −∂E_n/∂A on the batch


@helper
def take_steps(sensing: Any, optimiser: OptimiserState, count: int) -> None:
    """Take `count` steps of SGD or Adam, which update the arrays of `optimiser` in place.

    `sensing` is the compiled operator that computes the negative gradient on each batch.
    """
    progress, rate, decay, momentum = (
        optimiser.progress[0],
        optimiser.rate,
        optimiser.decay,
        optimiser.momentum,
    )
    size = optimiser.factor.size
    flat_factor, flat_grad = (
        as_matrix(optimiser.factor, 1, size),
        as_matrix(optimiser.neg_factor_grad, 1, size),
    )
    first, second = as_matrix(optimiser.first, 1, size), as_matrix(optimiser.second, 1, size)
    for step in range(progress.steps, progress.steps + count):
        load_batch(optimiser.pool, step)
        compiled_sensing_interface.batch_neg_grad(
            sensing, optimiser.pool.batch, optimiser.factor, optimiser.neg_factor_grad
        )
        if optimiser.adaptive:
            progress.first_bias = BETA_1 * progress.first_bias + (1 - BETA_1)
            progress.second_bias = BETA_2 * progress.second_bias + (1 - BETA_2)
            root_bias = math.sqrt(progress.second_bias)
            step_size, epsilon = rate * root_bias / progress.first_bias, EPSILON * root_bias
            for k in range(0, size, 16):
                factor = load(flat_factor, 0, k, 1, 16)
                direction = muladd(factor, -decay, load(flat_grad, 0, k, 1, 16))
                mean = muladd(load(first, 0, k, 1, 16), BETA_1, muladd(direction, 1 - BETA_1, -0.0))
                square = muladd(load(second, 0, k, 1, 16), BETA_2, -0.0)
                square = muladd(muladd(direction, 1 - BETA_2, -0.0), direction, square)
                store(first, 0, k, mean)
                store(second, 0, k, square)
                store(
                    flat_factor,
                    0,
                    k,
                    muladd(divide_by_sqrt(mean, square, epsilon), step_size, factor),
                )
            continue
        for k in range(0, size, 16):
            factor = load(flat_factor, 0, k, 1, 16)
            direction = muladd(factor, -decay, load(flat_grad, 0, k, 1, 16))
            if momentum:
                direction = muladd(load(first, 0, k, 1, 16), momentum, direction)
                store(first, 0, k, direction)
            store(flat_factor, 0, k, muladd(direction, rate, factor))
    progress.steps += count


def stall_tests_of(task: Task, batches: Batches) -> StallTests:
    """Return which tests for overfitting and stalling suit this run. None of them suits Adam."""
    return NO_STALL_TESTS if task.training.traits.adaptive else stall_tests_under(batches)


class BatchSteps:
    """The Python side of a compiled optimiser: its kernel arrays, and the batches that feed it."""

    def __init__(self, task: Task, batches: Batches) -> None:
        start, self._batches = task.arrays["weights"].T, batches
        d, m = start.shape
        shape = d, padded(m, 8 if m > 16 else 4)  # so long rows start on a cache line
        self.optimiser = OptimiserState(
            progress=np.zeros(1, _PROGRESS),
            adaptive=task.training.traits.adaptive,
            rate=task.rate,
            decay=task.objective.decay,
            momentum=task.training.momentum,
            pool=Pool.build(batches, width=shape[1]),
            **allocate(**dict.fromkeys(["factor", "first", "second", "neg_factor_grad"], shape)),
        )
        self.optimiser.factor[:, :m] = start
        self.reference = Reference(self.optimiser)
        self._filled: Batch | None = None

    def state(self) -> State:
        """Return the live arrays for a checkpoint: counters, weights, moments and batch order."""
        arrays = {name: getattr(self.optimiser, name) for name in ("factor", "first", "second")}
        return fields(self.optimiser.progress) | arrays | self._batches.state()

    @property
    def taken(self) -> int:
        """The number of optimiser steps taken so far."""
        return int(self.optimiser.progress["steps"][0])

    def prepare(self) -> int:
        """Load the next step's samples into the kernel's pool, if they are not there yet.

        Return the number of the first step that this pool cannot serve.
        """
        limit = self._batches.prepare(self.taken)
        if self._filled is not self._batches.pool:
            self._filled = self._batches.pool
            self.optimiser.pool.fill(self._filled)
        return limit


# The kernel returns to Python after about this many flops, so that the run can be saved or
# interrupted. A heuristic for a fraction of a second, which does not affect results.
PAUSE_FLOPS = 2e9


@helper
def _copy_to_task(state: KernelState, optimiser: OptimiserState) -> None:
    """Copy the optimiser's current weights and time into the task's shared arrays."""
    for i in range(state.weights.shape[0]):
        for j in range(state.weights.shape[1]):
            state.weights[i, j] = optimiser.factor[j, i]
    state.time[0] = optimiser.progress[0].steps * state.problem.learning_rate


@helper
def _check(state: KernelState, optimiser: OptimiserState, tests: StallTests) -> int:
    """Apply the stopping tests at the current step, and schedule the next check.

    Also add a sample to the loss curve if one is due. Return the outcome's code, or RUNNING.
    """
    problem, progress, pool = state.problem, optimiser.progress[0], optimiser.pool
    verdict = stopping.crossed(state.limits, population_loss(problem, state.weights))
    if verdict != RUNNING:
        return verdict
    steps, sample_due = progress.steps, progress.steps >= next_sample(state.curve)
    may_settle = tests.overfits
    if sample_due or (may_settle and steps >= progress.review_at):
        train, population, _, neg_grad = observe(problem, state.weights)
        if sample_due:
            add_sample(state.curve, state.time[0], train=train, population=population)
        if may_settle:
            verdict = compiled_stopping.settled(
                state.tests, state.weights, neg_grad, train, population
            )
            if verdict == OVERFIT or (verdict != RUNNING and tests.stalls):
                return verdict
        progress.review_at = steps + CHECK_PASSES * problem.n // pool.batch.size
    gap = check_gap(steps, problem.d, pool.batch.size)
    progress.check_at = min(steps + gap, int(next_sample(state.curve)), state.limits.max_steps)
    return UNFINISHED if steps >= state.limits.max_steps else RUNNING


@Kernel
def optimise(state: KernelState, optimiser: OptimiserState, tests: StallTests, limit: int) -> int:
    """Take optimiser steps, record observables and apply the stopping tests, all in one kernel.

    Args:
        state: The task's data, weights and history.
        optimiser: The optimiser's settings and arrays.
        tests: Which tests for overfitting and stalling to apply.
        limit: The total number of steps at which to return at the latest.

    Returns:
        The outcome's code if the run has ended. RUNNING if the kernel has reached `limit`, or has
        paused after `PAUSE_FLOPS` of work.
    """
    progress, rate = optimiser.progress[0], state.problem.learning_rate
    flops = 4.0 * optimiser.pool.batch.samples.size * len(state.weights) + 1000
    limit = min(limit, progress.steps + 1 + int(PAUSE_FLOPS / flops))
    while True:
        _copy_to_task(state, optimiser)
        while compiled_history.due_step(state.observations, rate) <= progress.steps:
            compiled_history.observe_at(state.observations, state.weights)
        verdict = (
            _check(state, optimiser, tests) if progress.steps >= progress.check_at else RUNNING
        )
        if verdict != RUNNING or progress.steps >= limit:
            return verdict
        goal = min(progress.check_at, compiled_history.due_step(state.observations, rate), limit)
        take_steps(state.problem.sensing, optimiser, goal - progress.steps)


class CompiledOptimiser(Solver):
    """The solver for SGD and Adam whose steps and stopping tests all run in one compiled kernel."""

    interpolates = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._compiled, batches = CompiledTask(task), Batches(task)
        self.stall_tests = stall_tests_of(task, batches)
        self._steps, self._tests = BatchSteps(task, batches), Reference(self.stall_tests)

    def state(self) -> State:
        return self._steps.state()

    def advance(self, until: float) -> str | None:
        limit, compiled = self._steps.prepare(), self._compiled.reference
        return outcome(optimise(compiled, self._steps.reference, self._tests, limit))


_rank_one_neg_grad: Callable[..., None] = CompiledRankOne.batch_neg_grad


class _Operator(NamedTuple):
    """A minimal compiled rank-one sensing operator, which only computes a batch's gradient.

    It has just those fields of `CompiledRankOne` that a step reads, and so no d × d arrays.
    """

    centred: bool
    covariance: Array  # always empty, which stands for the identity

    @inline
    def batch_neg_grad(self, batch: CompiledBatch, factor: Array, out: Array) -> None:
        """Write G·B to `out`, where B is `factor` and G = −∂E_n/∂A on the batch at A = BBᵀ."""
        _rank_one_neg_grad(self, batch, factor, out)


@Kernel
def _take_steps_kernel(operator: _Operator, optimiser: OptimiserState, count: int) -> None:
    """Take `count` steps of SGD or Adam with no checks. This is `take_steps` for Python to call."""
    take_steps(operator, optimiser, count)


class FewUnitsOptimiser(ScheduledSolver):
    """The solver for SGD and Adam with few hidden units, which forms no d × d matrix.

    The steps run in a compiled kernel, and the stopping tests run in Python.
    """

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._stepper = BatchSteps(task, self._batches)
        self.stall_tests = stall_tests_of(task, self._batches)
        self._schedule = self._stepper.optimiser.progress
        self._operator = Reference(_Operator(task.objective.sensing.zero_mean, np.zeros((0, 0))))

    def state(self) -> State:
        return self._stepper.state()

    def _steps(self, weights: Array, first: int, last: int) -> Array:
        stepper, (m, d) = self._stepper, weights.shape
        while stepper.taken < last:
            _take_steps_kernel(
                self._operator, stepper.reference, min(stepper.prepare(), last) - stepper.taken
            )
        return stepper.optimiser.factor[:d, :m].T.copy()
