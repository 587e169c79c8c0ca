"""A run's `Task`, converted to the named tuples that compiled kernels take."""

import functools
from typing import NamedTuple

from qsweep._jit.struct_references import Reference
from qsweep._util.array_types import Array
from qsweep.engines.objectives.gram_matrix import Gram, gram_of
from qsweep.engines.state.compiled_stopping import DipDetector, Tests
from qsweep.engines.state.history import Curve, Observations
from qsweep.engines.state.kernel_data_and_losses import Problem
from qsweep.engines.state.stopping import Limits
from qsweep.engines.state.training_task import Task


class KernelState(NamedTuple):
    """The state that every solver's kernel works on: the data, the tests, the history and weights.

    The history, the weights and the time are the task's own arrays, so Python sees every update.
    """

    problem: Problem
    limits: Limits
    tests: Tests
    watch: DipDetector
    curve: Curve
    observations: Observations
    weights: Array  # padded with zeros
    time: Array  # one number


class CompiledTask:
    """A wrapper of a `Task` that loads its data into the kernels' structures on first use.

    They are loaded lazily because they hold copies of the inputs, which a run may never need. The
    first run of a cell builds them, and later runs find them in the task's workspace.
    """

    def __init__(self, task: Task) -> None:
        self.task = task

    @functools.cached_property
    def problem(self) -> Problem:
        """The task's data, in padded arrays."""
        return Problem.load(self.task)

    @functools.cached_property
    def reference(self) -> Reference:
        """A pointer to the task's `KernelState`, which is what Python passes to a kernel."""
        task, problem, workspace = self.task, self.problem, self.task.workspace

        def build() -> Reference:
            state = KernelState(
                problem=problem,
                limits=task.limits,
                tests=Tests.build(problem, task.limits, workspace),
                watch=DipDetector.build(problem, task.limits.threshold, workspace),
                curve=task.history.curve,
                observations=task.history.observations,
                **task.arrays,
            )
            return Reference(state)

        reference = workspace.keep(KernelState, build)
        reference.assign(
            learning_rate=task.rate,
            limits=task.limits,
            threshold=task.limits.threshold,
            observations=task.history.observations,
        )
        return reference

    @functools.cached_property
    def gram(self) -> Gram | None:
        """The Gram matrix of the samples' entries, or None if the operator does not give them.

        Through it, the cost of a gradient does not grow with the number of samples.
        """
        return gram_of(self.task.objective.sensing, self.task.instance.noise, self.task.instance.d)
