"""An older contract for methods, on which users' code is written. For new ones, see `method`."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from qsweep._util.array_types import Array
from qsweep.engines.solvers import base_solver
from qsweep.engines.solvers.base_solver import Reached, State, fields
from qsweep.engines.state.task import Task
from qsweep.engines.training.checks import check

__all__ = ["Adapter", "Method", "Setting", "fields"]


class Setting:
    """The task, under that contract's names."""

    def __init__(self, adapter: "Adapter") -> None:
        self._adapter, task = adapter, adapter.task
        self.task, self.instance, self.training = task, task.instance, task.training
        self.start, self.rate, self.decay = task.start, task.rate, task.objective.decay
        self.stop, self.max_steps = task.limits, task.limits.max_steps

    @property
    def weights(self) -> Array:
        return self.task.weights

    @weights.setter
    def weights(self, values: Array) -> None:
        self.task.weights[:] = values

    @property
    def time(self) -> float:
        return self.task.time

    @time.setter
    def time(self, value: float) -> None:
        self.task.time = value

    @property
    def next_sample(self) -> int:
        """The step at which the curve's next sample is due."""
        return self.task.history.next_sample

    def note(self) -> None:
        """Take the observables that are due."""
        self.task.history.observe_until(self.time + self.task.slack, self._adapter.point_at)

    def review(self) -> str | None:
        """Take the samples that are due. The outcome, if the run has ended."""
        return self._adapter.review()


class Method(ABC):
    """A way to move the setting's weights and its time."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting

    @abstractmethod
    def advance(self) -> str | None:
        """Work for a fraction of a second, or one step if that is longer. At last, the outcome."""

    def state(self) -> State:
        """The method's own arrays on which the run's future depends: not copies, but the arrays."""
        return {}


class Adapter(base_solver.Method):
    """Such a method, for the trainer. Every move is checked, whether or not the method asks."""

    def __init__(self, task: Task, kind: Callable[[Setting], Method]) -> None:
        super().__init__(task)
        self._reviewed: float | None = None
        self._method = kind(Setting(self))

    def review(self) -> str | None:
        self._reviewed = self.task.time
        return check(self, Reached(self.point()))

    def advance(self, until: float) -> Reached | str | None:
        if not len(self.task.history.samples):
            return Reached(self.point())
        outcome = self._method.advance()
        return outcome if outcome or self._reviewed == self.task.time else Reached(self.point())

    def state(self) -> State:
        return self._method.state()
