"""A task, as kernels see it."""

import functools
from typing import NamedTuple

from qsweep._jit.struct_references import Reference
from qsweep._util.array_types import Array
from qsweep.engines.objectives.gram_matrix import Gram, gram_of
from qsweep.engines.state.compiled_problem import Problem
from qsweep.engines.state.compiled_stopping import Tests, Watch
from qsweep.engines.state.history import Curve, Observations
from qsweep.engines.state.stopping import Limits
from qsweep.engines.state.task import Task


class KernelState(NamedTuple):
    """What every kernel works on. The history, the weights and the time are the task's own."""

    problem: Problem
    limits: Limits
    tests: Tests
    watch: Watch
    curve: Curve
    observations: Observations
    weights: Array
    time: Array  # one number


class CompiledTask:
    """Its parts are built late: they hold copies of the inputs, which a run may never need."""

    def __init__(self, task: Task) -> None:
        self.task = task

    @functools.cached_property
    def shared(self) -> KernelState:
        task = self.task
        problem = Problem.build(task)
        return KernelState(
            problem=problem,
            limits=task.limits,
            tests=Tests.build(problem.m, problem.d, task.limits),
            watch=Watch.build(problem, task.limits.threshold),
            curve=task.history.curve,
            observations=task.history.observations,
            **task.arrays,
        )

    @functools.cached_property
    def reference(self) -> Reference:
        return Reference(self.shared)

    @functools.cached_property
    def gram(self) -> Gram | None:
        return gram_of(self.task.objective.sensing, self.task.instance.noise, self.task.instance.d)
