"""The steps of SGD and Adam, as `methods.optimisers` defines them. They work on B = Wᵀ.

SGD and Adam with their checks, as `stepper` defines those.

Compiled steps of SGD and Adam, checked from Python, where few units need no d × d matrix.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._jit.compiler import Kernel, helper, inline
from qsweep._jit.simd import as_matrix, load, muladd, over_root, store
from qsweep._jit.struct_references import Reference
from qsweep._util.array_types import Array
from qsweep.engines.objectives import compiled_operator
from qsweep.engines.objectives.compiled_operator import CompiledBatch
from qsweep.engines.objectives.compiled_rank_one import CompiledRankOne
from qsweep.engines.objectives.objective import Batch
from qsweep.engines.solvers.base_solver import Solver, State, fields
from qsweep.engines.solvers.sgd.batches import Batches
from qsweep.engines.solvers.sgd.compiled_batches import Pool, load_batch
from qsweep.engines.solvers.sgd.optimisers import (
    BETA_1,
    BETA_2,
    CHECK_PASSES,
    EPSILON,
    RESTLESS,
    SCHEDULE,
    Schedule,
    check_gap,
    stall_tests_under,
)
from qsweep.engines.state import compiled_history, compiled_stopping, stopping
from qsweep.engines.state.compiled_history import next_sample
from qsweep.engines.state.compiled_problem import observe, population_loss
from qsweep.engines.state.compiled_task import CompiledTask, KernelState
from qsweep.engines.state.history import add_sample
from qsweep.engines.state.stopping import OVERFIT, RUNNING, UNFINISHED, StallTests, outcome
from qsweep.engines.state.task import Task

_PROGRESS = [*SCHEDULE, ("first_bias", "f8"), ("second_bias", "f8")]  # 1 − β₁ᵗ and 1 − β₂ᵗ


class Rule(NamedTuple):
    progress: np.ndarray  # one _PROGRESS record
    adaptive: bool
    rate: float
    decay: float
    momentum: float
    pool: Pool
    factor: Array  # B
    first: Array  # the moments of −g
    second: Array
    pull: Array  # scratch: G·B


@helper
def take_steps(sensing: Any, own: Rule, count: int) -> None:
    progress, rate, decay, momentum = own.progress[0], own.rate, own.decay, own.momentum
    size = own.factor.size
    b, pull = as_matrix(own.factor, 1, size), as_matrix(own.pull, 1, size)
    first, second = as_matrix(own.first, 1, size), as_matrix(own.second, 1, size)
    for step in range(progress.steps, progress.steps + count):
        load_batch(own.pool, step)
        compiled_operator.batch_neg_grad(sensing, own.pool.batch, own.factor, own.pull)
        if own.adaptive:
            progress.first_bias = BETA_1 * progress.first_bias + (1 - BETA_1)
            progress.second_bias = BETA_2 * progress.second_bias + (1 - BETA_2)
            root = math.sqrt(progress.second_bias)
            length, floor = rate * root / progress.first_bias, EPSILON * root
            for k in range(0, size, 16):
                factor = load(b, 0, k, 1, 16)
                push = muladd(factor, -decay, load(pull, 0, k, 1, 16))
                mean = muladd(load(first, 0, k, 1, 16), BETA_1, muladd(push, 1 - BETA_1, -0.0))
                square = muladd(load(second, 0, k, 1, 16), BETA_2, -0.0)
                square = muladd(muladd(push, 1 - BETA_2, -0.0), push, square)
                store(first, 0, k, mean)
                store(second, 0, k, square)
                store(b, 0, k, muladd(over_root(mean, square, floor), length, factor))
            continue
        for k in range(0, size, 16):
            factor = load(b, 0, k, 1, 16)
            push = muladd(factor, -decay, load(pull, 0, k, 1, 16))
            if momentum:
                push = muladd(load(first, 0, k, 1, 16), momentum, push)
                store(first, 0, k, push)
            store(b, 0, k, muladd(push, rate, factor))
    progress.steps += count


def stall_tests_of(task: Task, batches: Batches) -> StallTests:
    return RESTLESS if task.training.traits.adaptive else stall_tests_under(batches)


class BatchSteps:
    """A `Rule`, and the batches that feed it."""

    def __init__(self, task: Task, batches: Batches) -> None:
        start, self._batches = task.arrays["weights"].T, batches
        d, m = start.shape
        shape = d, padded(m, 8 if m > 16 else 4)  # long rows start on a cache line
        self.rule = Rule(
            progress=np.zeros(1, _PROGRESS),
            adaptive=task.training.traits.adaptive,
            rate=task.rate,
            decay=task.objective.decay,
            momentum=task.training.momentum,
            pool=Pool.build(batches, width=shape[1]),
            **allocate(**dict.fromkeys(["factor", "first", "second", "pull"], shape)),
        )
        self.rule.factor[:, :m] = start
        self.reference = Reference(self.rule)
        self._filled: Batch | None = None

    def state(self) -> State:
        own = {name: getattr(self.rule, name) for name in ("factor", "first", "second")}
        return fields(self.rule.progress) | own | self._batches.state()

    @property
    def taken(self) -> int:
        return int(self.rule.progress["steps"][0])

    def prepare(self) -> int:
        """Fill the pool for the next step. Returns the first step that it does not serve."""
        limit = self._batches.prepare(self.taken)
        if self._filled is not self._batches.pool:
            self._filled = self._batches.pool
            self.rule.pool.fill(self._filled)
        return limit


PAUSE_FLOPS = 2e9


@helper
def _publish(c: KernelState, own: Rule) -> None:
    for i in range(c.weights.shape[0]):
        for j in range(c.weights.shape[1]):
            c.weights[i, j] = own.factor[j, i]
    c.time[0] = own.progress[0].steps * c.problem.learning_rate


@helper
def _check(c: KernelState, own: Rule, tests: StallTests) -> int:
    p, progress, pool = c.problem, own.progress[0], own.pool
    verdict = stopping.crossed(c.limits, population_loss(p, c.weights))
    if verdict != RUNNING:
        return verdict
    steps, sampled = progress.steps, progress.steps >= next_sample(c.curve)
    settles = tests.overfits
    if sampled or (settles and steps >= progress.review_at):
        train, population, _, neg_grad = observe(p, c.weights)
        if sampled:
            add_sample(c.curve, c.time[0], train=train, population=population)
        if settles:
            verdict = compiled_stopping.settled(c.tests, c.weights, neg_grad, train, population)
            if verdict == OVERFIT or (verdict != RUNNING and tests.stalls):
                return verdict
        progress.review_at = steps + CHECK_PASSES * p.n // pool.batch.size
    gap = check_gap(steps, p.d, pool.batch.size)
    progress.check_at = min(steps + gap, int(next_sample(c.curve)), c.limits.max_steps)
    return UNFINISHED if steps >= c.limits.max_steps else RUNNING


@Kernel
def optimise(c: KernelState, own: Rule, tests: StallTests, limit: int) -> int:
    """Take steps until the run ends, it is time to pause, or `limit` have been taken in all."""
    progress, rate = own.progress[0], c.problem.learning_rate
    flops = 4.0 * own.pool.batch.samples.size * len(c.weights) + 1000
    limit = min(limit, progress.steps + 1 + int(PAUSE_FLOPS / flops))
    while True:
        _publish(c, own)
        while compiled_history.due_step(c.observations, rate) <= progress.steps:
            compiled_history.observe_at(c.observations, c.weights)
        verdict = _check(c, own, tests) if progress.steps >= progress.check_at else RUNNING
        if verdict != RUNNING or progress.steps >= limit:
            return verdict
        goal = min(progress.check_at, compiled_history.due_step(c.observations, rate), limit)
        take_steps(c.problem.sensing, own, goal - progress.steps)


class CompiledOptimiser(Solver):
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


_pull: Callable[..., None] = CompiledRankOne.batch_neg_grad


class _Operator(NamedTuple):
    """As much of `CompiledRankOne` as a step needs."""

    centred: bool
    covariance: Array  # empty

    @inline
    def batch_neg_grad(self, batch: CompiledBatch, factor: Array, out: Array) -> None:
        _pull(self, batch, factor, out)


@Kernel
def _go(operator: _Operator, rule: Rule, count: int) -> None:
    take_steps(operator, rule, count)


class FewUnitsOptimiser(Schedule):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._own = BatchSteps(task, self._batches)
        self.stall_tests = stall_tests_of(task, self._batches)
        self._schedule = self._own.rule.progress
        self._operator = Reference(_Operator(task.objective.sensing.zero_mean, np.zeros((0, 0))))

    def state(self) -> State:
        return self._own.state()

    def _steps(self, weights: Array, first: int, last: int) -> Array:
        own, (m, d) = self._own, weights.shape
        while own.taken < last:
            _go(self._operator, own.reference, min(own.prepare(), last) - own.taken)
        return own.rule.factor[:d, :m].T.copy()
