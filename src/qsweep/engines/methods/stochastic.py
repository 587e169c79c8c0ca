"""Optimisers that step on batches: SGD with momentum, and Adam.

They work on B = Wᵀ, with the gradient g = −(G − λ)B of the step's batch. Such runs need not come to
rest, and their E is noisy. So E is checked at set steps, and T is the first check that finds it
below the threshold.
"""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np

from qsweep.engines import stopping, track
from qsweep.engines.batches import ALL, FRESH, Batches, Pool, load_batch
from qsweep.engines.course import Course, Method, Setting, fields
from qsweep.engines.native.intrinsics import as_matrix, load, muladd, over_root, store
from qsweep.engines.native.jit import Kernel, helper
from qsweep.engines.native.memory import allocate, padded
from qsweep.engines.native.references import Reference
from qsweep.engines.problem import observe, population_loss
from qsweep.engines.record import next_sample, record
from qsweep.engines.sensing import interface as sensing
from qsweep.engines.stopping import OVERFIT, RUNNING, UNFINISHED, Moment
from qsweep.model.losses import Array

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
# Checks of E are this share of the steps so far apart, up to the steps that see so many samples
# for each dimension. The whole training set is checked after this many passes over it.
CHECK_SHARE, CHECK_SAMPLES, CHECK_PASSES = 0.01, 64, 200
PAUSE_FLOPS = 2e9

_PROGRESS = np.dtype(
    [
        ("steps", "i8"),
        ("check_at", "i8"),  # the step at which E is next checked
        ("review_at", "i8"),  # and E_n
        ("first_bias", "f8"),  # 1 − β₁ᵗ
        ("second_bias", "f8"),
    ]
)


class _Optimiser(NamedTuple):
    progress: Any  # one _PROGRESS record
    adaptive: bool
    momentum: float
    pool: Pool
    factor: Array  # B
    first: Array  # the moments of −g
    second: Array
    pull: Array  # scratch: G·B


@helper
def _take_steps(c: Course, own: _Optimiser, count: int) -> None:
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
def _publish(c: Course, own: _Optimiser) -> None:
    for i in range(c.weights.shape[0]):
        for j in range(c.weights.shape[1]):
            c.weights[i, j] = own.factor[j, i]
    c.time[0] = own.progress[0].steps * c.problem.learning_rate


@helper
def _check(c: Course, own: _Optimiser) -> int:
    p, progress, pool = c.problem, own.progress[0], own.pool
    verdict = stopping.crossed(c.stop, population_loss(p, c.weights))
    if verdict != RUNNING:
        return verdict
    steps, sampled = progress.steps, progress.steps >= next_sample(c.curve)
    # Adam's steps do not shrink with the gradient, and fresh data never stop pushing.
    settles = not own.adaptive and pool.mode != FRESH
    if sampled or (settles and steps >= progress.review_at):
        train, population, _, descent = observe(p, c.weights)
        if sampled:
            record(c.curve, c.time[0], train=train, population=population)
        if settles:
            now = Moment(c.weights, descent, train=train, population=population)
            verdict = stopping.hopeless(c.stop, now)
            if verdict == OVERFIT or (verdict != RUNNING and pool.mode == ALL):
                return verdict
        progress.review_at = steps + CHECK_PASSES * p.n // pool.batch.size
    gap = max(min(int(CHECK_SHARE * steps), CHECK_SAMPLES * p.d // pool.batch.size), 1)
    progress.check_at = min(steps + gap, int(next_sample(c.curve)), c.stop.max_steps)
    return UNFINISHED if steps >= c.stop.max_steps else RUNNING


@Kernel
def optimise(c: Course, own: _Optimiser, limit: int) -> int:
    """Take steps until the run ends, it is time to pause, or `limit` have been taken in all."""
    progress, rate = own.progress[0], c.problem.learning_rate
    flops = 4.0 * own.pool.batch.samples.size * len(c.weights) + 1000
    limit = min(limit, progress.steps + 1 + int(PAUSE_FLOPS / flops))
    while True:
        _publish(c, own)
        while track.due_step(c.track, rate) <= progress.steps:
            track.note(c.track, c.weights)
        verdict = _check(c, own) if progress.steps >= progress.check_at else RUNNING
        if verdict != RUNNING or progress.steps >= limit:
            return verdict
        goal = min(progress.check_at, track.due_step(c.track, rate), limit)
        _take_steps(c, own, goal - progress.steps)


class Sgd(Method):
    adaptive: ClassVar[bool] = False

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        start, training = setting.course.weights.T, setting.training
        d, m = start.shape
        shape = d, padded(m, 8 if m > 16 else 4)  # long rows start on a cache line
        self._batches = Batches(setting.instance, training, width=shape[1])
        self._own = _Optimiser(
            progress=np.zeros(1, _PROGRESS),
            adaptive=self.adaptive,
            momentum=training.momentum,
            pool=self._batches.pool,
            **allocate(**dict.fromkeys(["factor", "first", "second", "pull"], shape)),
        )
        self._own.factor[:, :m] = start
        self._reference = Reference(self._own)

    def state(self) -> dict[str, Any]:
        own = {name: getattr(self._own, name) for name in ("factor", "first", "second")}
        return fields(self._own.progress) | own | self._batches.state()

    def advance(self) -> str | None:
        limit = self._batches.prepare(int(self._own.progress["steps"][0]))
        return stopping.outcome(optimise(self.setting.reference, self._reference, limit))


class Adam(Sgd):
    adaptive = True
