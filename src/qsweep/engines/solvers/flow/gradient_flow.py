"""The gradient flow, by products alone for as long as that costs less than factoring a matrix."""

import functools
import math

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines import flop_counts
from qsweep.engines.choice import Integrator
from qsweep.engines.objectives.objective import Point
from qsweep.engines.solvers.base_solver import Reached, Solver, State, fields
from qsweep.engines.solvers.flow.chebyshev import Chebyshev
from qsweep.engines.solvers.flow.compiled_flow import CompiledFlow
from qsweep.engines.solvers.flow.krylov import Krylov
from qsweep.engines.solvers.flow.rodas3 import FactoredRodas3
from qsweep.engines.solvers.flow.step_control import COSTLY, PROGRESS, STUCK, StepControl
from qsweep.engines.state import stopping
from qsweep.engines.state.compiled_task import CompiledTask
from qsweep.engines.state.task import Task


class Flow(Solver):
    """Descent that leaps passes its own `compiled` task."""

    interpolates = True

    def __init__(
        self, task: Task, for_descent: bool = False, compiled: CompiledTask | None = None
    ) -> None:
        super().__init__(task)
        self._record, self._switched = np.zeros(1, PROGRESS), np.zeros(1, np.int64)
        self.progress, self._for_descent = self._record[0], for_descent
        few, n = len(task.start) * task.objective.few_units, task.instance.n
        size = flop_counts.Size.of(task.instance._ensemble)._replace(few_units=few)
        self._factoring, price = task.choice.factoring, math.inf
        if self._factoring is Integrator.RODAS4:
            price = size.price(n, task.limits.horizon)
        elif self._factoring is Integrator.RODAS3:
            price = size.numpy_leap_price(n, len(task.start))
        self._implicit = CompiledFlow(compiled or CompiledTask(task), self._record, for_descent)
        scheme = Krylov if task.choice.matrix_free is Integrator.KRYLOV else Chebyshev
        self._free = scheme(task, self._record, for_descent, price) if price else None

    @functools.cached_property
    def _factored(self) -> FactoredRodas3:
        assert self._free is not None
        factored = FactoredRodas3(self.task, self._record, self._for_descent, price=math.inf)
        factored.take_over(self._free)
        return factored

    @property
    def _in_numpy(self) -> StepControl | None:
        """The scheme that takes the next step, unless the kernels do."""
        if not self._switched[0]:
            return self._free
        return None if self._factoring is Integrator.RODAS4 else self._factored

    def state(self) -> State:
        free = self._free.state() | {"switched": self._switched} if self._free else {}
        return fields(self._record) | self._implicit.state() | free

    def leap(self, until: float) -> Reached | int:
        scheme = self._in_numpy
        found = scheme.leap(until) if scheme else self._implicit.leap()
        if found == COSTLY:
            self._switched[0], self.progress["leaping"] = 1, 0
            return self.leap(until)
        return found

    def advance(self, until: float) -> Reached | str | None:
        found = self.leap(until)
        if isinstance(found, Reached):
            return found
        return "unfinished" if found == STUCK else stopping.outcome(found)

    def proposed_weights(self) -> Array:
        """Where the step that was SHARP would end."""
        return (self._in_numpy or self._implicit).proposed_weights()

    def point(self) -> Point:
        scheme = self._in_numpy
        return scheme.point() if scheme else super().point()

    def point_at(self, time: float) -> Point:
        scheme = self._in_numpy
        return scheme.point_at(time) if scheme else super().point_at(time)
