"""The gradient flow, by products alone for as long as that costs less than factoring a matrix."""

import math

import numpy as np

from qsweep.engines import solvers, stopping
from qsweep.engines.kernels.implicit import Implicit
from qsweep.engines.kernels.task import CompiledTask
from qsweep.engines.method import Method, Reached, State, fields
from qsweep.engines.methods.chebyshev import Chebyshev
from qsweep.engines.methods.krylov import Krylov
from qsweep.engines.methods.leaps import COSTLY, PROGRESS, STUCK
from qsweep.engines.methods.matrix_free import MatrixFree
from qsweep.engines.objective import Point
from qsweep.engines.task import Task
from qsweep.model.losses import Array


class Flow(Method):
    """Factoring exists only in kernels. Descent that leaps passes its own `compiled` task."""

    interpolates = True

    def __init__(
        self, task: Task, for_descent: bool = False, compiled: CompiledTask | None = None
    ) -> None:
        super().__init__(task)
        self._record, self._switched = np.zeros(1, PROGRESS), np.zeros(1, np.int64)
        self.progress, price = self._record[0], math.inf
        few = len(task.start) * task.objective.few_units
        if task.has_kernels():  # never on a GPU
            size = solvers.Size.of(task.instance._ensemble)._replace(few_units=few)
            price = size.price(task.instance.n, task.limits.horizon)
        self._implicit = Implicit(compiled or CompiledTask(task), self._record, for_descent)
        scheme = Krylov if few else Chebyshev
        self._free = scheme(task, self._record, for_descent, price) if price else None

    @property
    def _free_now(self) -> MatrixFree | None:
        return None if self._switched[0] else self._free

    def state(self) -> State:
        free = self._free.state() | {"switched": self._switched} if self._free else {}
        return fields(self._record) | self._implicit.state() | free

    def leap(self, until: float) -> Reached | int:
        free = self._free_now
        found = free.leap(until) if free else self._implicit.leap()
        if found == STUCK:
            raise ArithmeticError(f"the flow's solver is stuck at t = {self.task.time:g}")
        if found == COSTLY:
            self._switched[0], self.progress["leaping"] = 1, 0
            return self.leap(until)
        return found

    def advance(self, until: float) -> Reached | str | None:
        found = self.leap(until)
        return found if isinstance(found, Reached) else stopping.outcome(found)

    def proposed_weights(self) -> Array:
        """Where the step that was SHARP would end."""
        return (self._free_now or self._implicit).proposed_weights()

    def point(self) -> Point:
        free = self._free_now
        return free.point() if free else super().point()

    def point_at(self, time: float) -> Point:
        free = self._free_now
        return free.point_at(time) if free else super().point_at(time)
