"""SGD and Adam, as `methods.optimisers` and `stepper` define them. They work on B = Wᵀ."""

import math
from typing import ClassVar, NamedTuple

import numpy as np

from qsweep.engines import stepper
from qsweep.engines.batches import Batches
from qsweep.engines.kernels import history, stopping
from qsweep.engines.kernels.batches import Pool, load_batch
from qsweep.engines.kernels.history import add_sample, next_sample
from qsweep.engines.kernels.problem import observe, population_loss
from qsweep.engines.kernels.task import CompiledTask, Shared
from qsweep.engines.method import Method, State, fields
from qsweep.engines.methods.optimisers import BETA_1, BETA_2, EPSILON, RESTLESS
from qsweep.engines.native.intrinsics import as_matrix, load, muladd, over_root, store
from qsweep.engines.native.jit import Kernel, helper, shared
from qsweep.engines.native.memory import allocate, padded
from qsweep.engines.native.references import Reference
from qsweep.engines.objective import Batch
from qsweep.engines.sensing import interface as sensing
from qsweep.engines.stepper import CHECK_PASSES, SCHEDULE
from qsweep.engines.stopping import OVERFIT, RUNNING, UNFINISHED, Standstill, outcome
from qsweep.engines.task import Task
from qsweep.model.losses import Array

PAUSE_FLOPS = 2e9
_PROGRESS = [*SCHEDULE, ("first_bias", "f8"), ("second_bias", "f8")]  # 1 − β₁ᵗ and 1 − β₂ᵗ

check_gap = shared(stepper.check_gap)


class _Optimiser(NamedTuple):
    progress: np.ndarray  # one _PROGRESS record
    adaptive: bool
    momentum: float
    standstill: Standstill
    pool: Pool
    factor: Array  # B
    first: Array  # the moments of −g
    second: Array
    pull: Array  # scratch: G·B


@helper
def _take_steps(c: Shared, own: _Optimiser, count: int) -> None:
    p, progress, momentum = c.problem, own.progress[0], own.momentum
    rate, decay = p.learning_rate, p.weight_decay
    size = own.factor.size
    b, pull = as_matrix(own.factor, 1, size), as_matrix(own.pull, 1, size)
    first, second = as_matrix(own.first, 1, size), as_matrix(own.second, 1, size)
    for step in range(progress.steps, progress.steps + count):
        load_batch(own.pool, step)
        sensing.pull(p.sensing, own.pool.batch, own.factor, own.pull)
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


@helper
def _publish(c: Shared, own: _Optimiser) -> None:
    for i in range(c.weights.shape[0]):
        for j in range(c.weights.shape[1]):
            c.weights[i, j] = own.factor[j, i]
    c.time[0] = own.progress[0].steps * c.problem.learning_rate


@helper
def _check(c: Shared, own: _Optimiser) -> int:
    p, progress, pool = c.problem, own.progress[0], own.pool
    verdict = stopping.crossed(c.limits, population_loss(p, c.weights))
    if verdict != RUNNING:
        return verdict
    steps, sampled = progress.steps, progress.steps >= next_sample(c.curve)
    settles = own.standstill.overfits
    if sampled or (settles and steps >= progress.review_at):
        train, population, _, descent = observe(p, c.weights)
        if sampled:
            add_sample(c.curve, c.time[0], train=train, population=population)
        if settles:
            verdict = stopping.settled(c.tests, c.weights, descent, train, population)
            if verdict == OVERFIT or (verdict != RUNNING and own.standstill.stalls):
                return verdict
        progress.review_at = steps + CHECK_PASSES * p.n // pool.batch.size
    gap = check_gap(steps, p.d, pool.batch.size)
    progress.check_at = min(steps + gap, int(next_sample(c.curve)), c.limits.max_steps)
    return UNFINISHED if steps >= c.limits.max_steps else RUNNING


@Kernel
def optimise(c: Shared, own: _Optimiser, limit: int) -> int:
    """Take steps until the run ends, it is time to pause, or `limit` have been taken in all."""
    progress, rate = own.progress[0], c.problem.learning_rate
    flops = 4.0 * own.pool.batch.samples.size * len(c.weights) + 1000
    limit = min(limit, progress.steps + 1 + int(PAUSE_FLOPS / flops))
    while True:
        _publish(c, own)
        while history.due_step(c.observations, rate) <= progress.steps:
            history.observe_at(c.observations, c.weights)
        verdict = _check(c, own) if progress.steps >= progress.check_at else RUNNING
        if verdict != RUNNING or progress.steps >= limit:
            return verdict
        goal = min(progress.check_at, history.due_step(c.observations, rate), limit)
        _take_steps(c, own, goal - progress.steps)


class CompiledSgd(Method):
    adaptive: ClassVar[bool] = False
    interpolates = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._compiled, self._batches = CompiledTask(task), Batches(task)
        self.standstill = RESTLESS if self.adaptive else stepper.standstill_under(self._batches)
        start = self._compiled.shared.weights.T
        d, m = start.shape
        shape = d, padded(m, 8 if m > 16 else 4)  # long rows start on a cache line
        self._own = _Optimiser(
            progress=np.zeros(1, _PROGRESS),
            adaptive=self.adaptive,
            momentum=task.training.momentum,
            standstill=self.standstill,
            pool=Pool.build(self._batches, width=shape[1]),
            **allocate(**dict.fromkeys(["factor", "first", "second", "pull"], shape)),
        )
        self._own.factor[:, :m] = start
        self._reference = Reference(self._own)
        self._filled: Batch | None = None

    def state(self) -> State:
        own = {name: getattr(self._own, name) for name in ("factor", "first", "second")}
        return fields(self._own.progress) | own | self._batches.state()

    def advance(self, until: float) -> str | None:
        limit = self._batches.prepare(int(self._own.progress["steps"][0]))
        if self._filled is not self._batches.pool:
            self._filled = self._batches.pool
            self._own.pool.fill(self._filled)
        return outcome(optimise(self._compiled.reference, self._reference, limit))


class CompiledAdam(CompiledSgd):
    adaptive = True
