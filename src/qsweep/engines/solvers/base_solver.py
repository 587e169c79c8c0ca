"""The contract between the trainer and a method, which only moves the student."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qsweep.devices.numpy_device import HOST, fill
from qsweep.engines.objectives.objective import Point
from qsweep.engines.state.stopping import StallTests
from qsweep.engines.state.task import Task
from qsweep.plugins.plugin_registry import SHARED, PluginUse

State = dict[str, np.ndarray]


class Reached(NamedTuple):
    """A point for the trainer to look at."""

    point: Point
    thorough: bool = True  # if not, only E is judged: G there is not worth its cost


class Solver(ABC):
    """A way to move the task's weights and its time."""

    stall_tests = StallTests()
    # Whether `point_at` looks back over the last move. If not, moves end at each observation.
    interpolates = False

    def __init__(self, task: Task) -> None:
        self.task, self.objective = task, task.objective

    @abstractmethod
    def advance(self, until: float) -> Reached | str | None:
        """Move towards this time and not past it, for a fraction of a second or one step.

        Returns where the run is, if it should be looked at there; or an outcome that only the
        method can see, such as "oscillating"; or None.
        """

    def point(self) -> Point:
        """Where the run is now."""
        return self.objective.at(self.task.device.copy(self.task.weights))

    def point_at(self, time: float) -> Point:
        """Where the run was at a time within the last move."""
        return self.point()

    def escape(self, point: Point) -> bool:
        """A last chance to leave a point at which the run has stalled. Whether it did."""
        return False

    def state(self) -> State:
        """The method's own arrays on which the run's future depends: not copies, but the arrays."""
        return {}

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        for name, array in self.state().items():
            fill(array, saved[name])


class ScoreStart(Solver):
    """A budget of no steps, which scores the start."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        if task.device is not HOST:
            self.objective = task.objective.for_many_products()

    def advance(self, until: float) -> Reached:
        return Reached(self.point(), thorough=False)


def plugin_of(task: Task) -> tuple[PluginUse, dict[str, object]]:
    """The piece, and those of our settings that it asks for."""
    use = task.training.engine
    assert isinstance(use, PluginUse)
    ours = dict(task.training) | {"learning_rate": task.rate}
    return use, {name: ours[name] for name in SHARED if name in use.traits}


def fields(record: np.ndarray) -> State:
    """A view of each field of a record array."""
    return {name: record[name] for name in record.dtype.names or ()}
