"""The base class `Solver`, which is the interface between the training loop and an algorithm.

A solver updates the student's weights and the run's time. The trainer records the losses, applies
the stopping tests and saves checkpoints.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qsweep.devices.numpy_device import HOST, fill
from qsweep.engines.objectives.objective import Point
from qsweep.engines.state.stopping import StallTests
from qsweep.engines.state.training_task import Task
from qsweep.plugins.plugin_registry import SHARED, PluginUse

# The arrays that a checkpoint saves, by name.
State = dict[str, np.ndarray]


class Reached(NamedTuple):
    """A point that a solver has reached, for the trainer to record and test for stopping."""

    point: Point
    # Whether to run the tests for overfitting and stalling too, which need the costly gradient. If
    # False, the trainer tests only the population loss and the budget.
    thorough: bool = True


class Solver(ABC):
    """The base class of the training algorithms, which advance a task's weights and its time."""

    stall_tests = StallTests()  # which tests for overfitting and stalling suit this solver
    # Whether the solver can record observables at times inside a move, by `point_at` or in its
    # kernel. If False, the trainer makes it stop at every observation time.
    interpolates = False

    def __init__(self, task: Task) -> None:
        self.task, self.objective = task, task.objective

    @abstractmethod
    def advance(self, until: float) -> Reached | str | None:
        """Train towards the time `until` and not past it, for a fraction of a second or one step.

        Returns:
            A `Reached` point, if the trainer should test the run there. Or the name of an
            outcome, such as "oscillating", if the solver itself finds that the run has ended.
            Or None, if there is nothing to test yet.
        """

    def point(self) -> Point:
        """Return the run's current student, as a `Point` that later steps do not change."""
        return self.objective.at(self.task.device.copy(self.task.weights))

    def point_at(self, time: float) -> Point:
        """Return the student at a `time` within the last move; by default, the current student."""
        return self.point()

    def escape(self, point: Point) -> bool:
        """Try to move the weights off a `point` where the run has stalled, such as a saddle.

        Return True if the weights moved, so that the run goes on. The default does nothing.
        """
        return False

    def state(self) -> State:
        """Return the solver's own arrays that a checkpoint must hold to resume the run.

        These are the live arrays and not copies, because `restore` writes into them.
        """
        return {}

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        """Overwrite the solver's state with the arrays `saved` in a checkpoint."""
        for name, array in self.state().items():
            fill(array, saved[name])


class ScoreStart(Solver):
    """The solver for a budget of zero steps: it reports the initial student without training."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        if task.device is not HOST:
            self.objective = task.objective.for_many_products()

    def advance(self, until: float) -> Reached:
        return Reached(self.point(), thorough=False)


def plugin_of(task: Task) -> tuple[PluginUse, dict[str, object]]:
    """Return the task's optimiser or estimator plugin, and the training settings to pass to it.

    The settings are those of `learning_rate`, `momentum` and `weight_decay` that the plugin asks
    for as keyword arguments.
    """
    use = task.training.engine
    assert isinstance(use, PluginUse)
    settings = dict(task.training) | {"learning_rate": task.rate}
    return use, {name: settings[name] for name in SHARED if name in use.traits}


def fields(record: np.ndarray) -> State:
    """Return a dict from each field name of a structured array to a writable view of that field."""
    return {name: record[name] for name in record.dtype.names or ()}
