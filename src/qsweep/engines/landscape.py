"""The objective, as methods on the contract of `course` know it."""

from qsweep._util.array_types import Array
from qsweep.engines.course import Setting
from qsweep.engines.objectives.objective import Point
from qsweep.engines.state import stopping
from qsweep.engines.state.history import add_sample
from qsweep.engines.state.stopping import RUNNING, Limits, Standstill


class Landscape:
    def __init__(self, setting: Setting) -> None:
        self._task, objective = setting.task, setting.task.objective.for_many_products()
        self._objective, self.products = objective, objective.products
        self.loss, self.velocity = objective.population_loss, objective.velocity

    def at(self, weights: Array) -> Point:
        return self._objective.at(weights.copy())

    def here(self) -> Point:
        return self.at(self._task.weights)

    def record(self, point: Point) -> None:
        """Add the losses to the curve, if a sample is due."""
        task = self._task
        if task.time + task.slack >= task.history.next_sample * task.rate:
            add_sample(task.history.curve, task.time, point.train, point.population)

    def verdict(self, point: Point, limits: Limits) -> int:
        event = stopping.crossed(limits, point.population)
        return stopping.settled(limits, point, Standstill()) if event == RUNNING else event

    def conclude(self) -> Array:
        """G at the final weights."""
        return self.here().descent
