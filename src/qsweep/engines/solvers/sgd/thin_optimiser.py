"""Compiled steps of SGD and Adam, checked from Python, where few units need no d × d matrix."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qsweep._jit.compiler import Kernel, inline
from qsweep._jit.struct_references import Reference
from qsweep._util.array_types import Array
from qsweep.engines.objectives.compiled_rank_one import RankOne
from qsweep.engines.solvers.base_solver import State
from qsweep.engines.solvers.sgd.batch_steps import BatchSteps, Rule, standstill_of, take_steps
from qsweep.engines.solvers.sgd.compiled_batches import Batch
from qsweep.engines.solvers.sgd.stepper import Schedule
from qsweep.engines.state.task import Task

_pull: Callable[..., None] = RankOne.pull


class _Operator(NamedTuple):
    """As much of `RankOne` as a step needs."""

    centred: bool
    covariance: Array  # empty

    @inline
    def pull(self, batch: Batch, factor: Array, out: Array) -> None:
        _pull(self, batch, factor, out)


@Kernel
def _go(operator: _Operator, rule: Rule, count: int) -> None:
    take_steps(operator, rule, count)


class ThinOptimiser(Schedule):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._own = BatchSteps(task, self._batches)
        self.standstill = standstill_of(task, self._batches)
        self._schedule = self._own.rule.progress
        self._operator = Reference(_Operator(task.objective.sensing.zero_mean, np.zeros((0, 0))))

    def state(self) -> State:
        return self._own.state()

    def _steps(self, weights: Array, first: int, last: int) -> Array:
        own, (m, d) = self._own, weights.shape
        while own.taken < last:
            _go(self._operator, own.reference, min(own.prepare(), last) - own.taken)
        return own.rule.factor[:d, :m].T.copy()
