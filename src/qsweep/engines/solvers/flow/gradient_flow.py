"""The gradient-flow solver, which chooses an integrator and switches to another when that pays.

The flow is dW/dt = W(G − λ). W is the weights, G = −∂E_n/∂A is the negative gradient of the
training loss in the student A = WᵀW, and λ is the weight decay. There are two kinds of integrator:

- Matrix-free integrators need only products with the data. They are `Chebyshev`, and `Krylov` for a
  student of few hidden units.
- Factoring integrators factor a matrix at each step. They are `CompiledFlow` (RODAS4), and
  `FactoredRodas3` for the problems that have no compiled kernels.

If factoring is cheap, a run uses it from the start. Otherwise the run starts matrix-free, and
switches for good once factoring is the cheaper way to go on. Costs are counted in flops, so the
choice does not depend on the machine's load.
"""

import functools
import math

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.objectives.objective import Point
from qsweep.engines.solver_choice import Integrator
from qsweep.engines.solvers.base_solver import Reached, Solver, State, fields
from qsweep.engines.solvers.flow.chebyshev import Chebyshev
from qsweep.engines.solvers.flow.compiled_flow import CompiledFlow
from qsweep.engines.solvers.flow.krylov import Krylov
from qsweep.engines.solvers.flow.rodas3 import FactoredRodas3
from qsweep.engines.solvers.flow.step_control import COSTLY, PROGRESS, STUCK, StepControl
from qsweep.engines.state import stopping
from qsweep.engines.state.kernel_arguments import CompiledTask
from qsweep.engines.state.training_task import Task


class Flow(Solver):
    """The solver that integrates the gradient flow, as the engine `flow` or on behalf of `gd`.

    Args:
        task: The run, whose weights and time this solver advances.
        for_descent: Whether the steps are leaps, which stand in for many steps of gradient
            descent. They then stop wherever descent might behave differently from the flow.
        compiled: The task's arrays for compiled kernels, if the caller has already made them.
    """

    interpolates = True

    def __init__(
        self, task: Task, for_descent: bool = False, compiled: CompiledTask | None = None
    ) -> None:
        super().__init__(task)
        self._record = task.workspace.zeros("flow's progress", (1,), PROGRESS)
        self._switched = np.zeros(1, np.int64)
        self.progress, self._for_descent = self._record[0], for_descent
        size, n = task.costs, task.instance.n
        # The price is the cost of one factoring step, in products with the data. A price of 0 means
        # that the run always factors, and ∞ that it never does.
        self._factoring, price = task.choice.factoring, math.inf
        if self._factoring is Integrator.RODAS4:
            price = size.price(n, task.limits.horizon)
        elif self._factoring is Integrator.RODAS3:
            price = size.numpy_implicit_step_cost(task.instance.noise.size, len(task.start))
        self._rodas4 = CompiledFlow(compiled or CompiledTask(task), self._record, for_descent)
        integrator_class = Krylov if task.choice.matrix_free is Integrator.KRYLOV else Chebyshev
        self._matrix_free = (
            integrator_class(task, self._record, for_descent, price) if price else None
        )

    @functools.cached_property
    def _rodas3(self) -> FactoredRodas3:
        """The NumPy RODAS3 integrator, which is built when the run switches to it."""
        assert self._matrix_free is not None
        factored = FactoredRodas3(self.task, self._record, self._for_descent, price=math.inf)
        factored.take_over(self._matrix_free)
        return factored

    @property
    def _numpy_integrator(self) -> StepControl | None:
        """The NumPy integrator that takes the next step, or None if compiled RODAS4 takes it."""
        if not self._switched[0]:
            return self._matrix_free
        return None if self._factoring is Integrator.RODAS4 else self._rodas3

    def state(self) -> State:
        matrix_free = (
            self._matrix_free.state() | {"switched": self._switched} if self._matrix_free else {}
        )
        return fields(self._record) | self._rodas4.state() | matrix_free

    def leap(self, until: float) -> Reached | int:
        """Advance along the flow with the current integrator, or switch to factoring if that pays.

        A NumPy integrator tries one step, which does not pass the time `until`. The compiled
        integrator ignores `until`, because it takes many steps and records the history itself.
        Return the point reached, or an event code from `stopping` or `step_control`.
        """
        integrator = self._numpy_integrator
        result = integrator.leap(until) if integrator else self._rodas4.leap()
        if result == COSTLY:
            self._switched[0], self.progress["leaping"] = 1, 0
            return self.leap(until)
        return result

    def advance(self, until: float) -> Reached | str | None:
        result = self.leap(until)
        if isinstance(result, Reached):
            return result
        return "unfinished" if result == STUCK else stopping.outcome(result)

    def proposed_weights(self) -> Array:
        """Return the weights at the end of the step that was put on hold with the event SHARP.

        The caller checks whether gradient descent is stable at these weights.
        """
        return (self._numpy_integrator or self._rodas4).proposed_weights()

    def point(self) -> Point:
        integrator = self._numpy_integrator
        return integrator.point() if integrator else super().point()

    def point_at(self, time: float) -> Point:
        integrator = self._numpy_integrator
        return integrator.point_at(time) if integrator else super().point_at(time)
