"""The steps of SGD and Adam, as `methods.optimisers` defines them. They work on B = Wᵀ."""

import math
from typing import Any, NamedTuple

import numpy as np

from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._jit.compiler import helper
from qsweep._jit.simd import as_matrix, load, muladd, over_root, store
from qsweep._jit.struct_references import Reference
from qsweep._util.array_types import Array
from qsweep.engines.objectives import compiled_operator
from qsweep.engines.objectives.objective import Batch
from qsweep.engines.solvers.base_solver import State, fields
from qsweep.engines.solvers.sgd.batches import Batches
from qsweep.engines.solvers.sgd.compiled_batches import Pool, load_batch
from qsweep.engines.solvers.sgd.optimisers import BETA_1, BETA_2, EPSILON, RESTLESS
from qsweep.engines.solvers.sgd.stepper import SCHEDULE, standstill_under
from qsweep.engines.state.stopping import Standstill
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
        compiled_operator.pull(sensing, own.pool.batch, own.factor, own.pull)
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


def standstill_of(task: Task, batches: Batches) -> Standstill:
    return RESTLESS if task.training.traits.adaptive else standstill_under(batches)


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
