"""The solver of the engine `gd`: descent that follows the gradient flow wherever the two agree.

A leap is a long step along the flow that stands in for many descent steps. The solver takes exact
steps until the velocity changes by less than SMOOTHNESS in a step, and then leaps. It goes back to
exact steps if a leap would span too few of them, or would end where ηΛ ≥ 2, for the learning rate η
and the Hessian's top eigenvalue Λ. There descent is unstable while the flow converges, so a leap
would give a wrong answer.

docs/science/methods.md gives the measured agreement with exact descent.
"""

import functools

from qsweep._util.array_types import Array
from qsweep.engines.objectives import sharpness_and_rates
from qsweep.engines.objectives.constraints import Sphere
from qsweep.engines.objectives.objective import Point
from qsweep.engines.solver_choice import Algorithm
from qsweep.engines.solvers.base_solver import Reached, Solver, State
from qsweep.engines.solvers.flow.compiled_flow import SHORTEST_LEAP
from qsweep.engines.solvers.flow.gradient_flow import Flow
from qsweep.engines.solvers.flow.step_control import (
    MAX_ATTEMPTS,
    PRODUCTS_PER_ATTEMPT,
    SHARP,
    STUCK,
    TOO_FAST,
)
from qsweep.engines.solvers.gd.compiled_descent import CompiledDescent
from qsweep.engines.solvers.gd.exact_descent import SMOOTH, Descent, Handover
from qsweep.engines.state import stopping
from qsweep.engines.state.training_task import Task

# Leaps begin once the velocity changes by less than this fraction in a step. The times of descent
# and of the flow drift apart by half that fraction, so this value keeps them within about 0.1%.
SMOOTHNESS = 2e-3
# Leaps locate the time at which descent turns unstable to this fraction of the time so far. The
# value is a heuristic: a smaller one takes more trial leaps, and a larger one more exact steps.
EDGE_PRECISION = 0.005
# The largest budget, in steps, that a run finishes by exact steps once it may not leap any more. It
# is more than the paper's budget at any d.
_MOST_EXACT_STEPS = 10**9


class LeapingDescent(Solver):
    """The solver that alternates between exact descent steps and leaps along the gradient flow."""

    interpolates = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        if isinstance(task.objective.constraint, Sphere):
            task.objective.constraint.rate = task.rate
        compiled = task.choice.exact_steps is Algorithm.COMPILED_DESCENT
        kernels = CompiledDescent(task) if compiled else None
        self._descent = kernels or Descent(task)
        self._flow = Flow(task, for_descent=True, compiled=kernels.compiled if kernels else None)

    def state(self) -> State:
        return self._descent.state() | self._flow.state()

    def point_at(self, time: float) -> Point:
        return (self._flow if self._flow.progress["leaping"] else self._descent).point_at(time)

    def advance(self, until: float) -> Reached | str | None:
        progress = self._flow.progress
        result: Reached | int = SMOOTH
        if not progress["leaping"]:
            result = self._descend(until)
        # Leap towards the task's next stop, because compiled descent records the curve's samples
        # itself, and may already be past `until`.
        if result == SMOOTH:
            result = self._flow.leap(self.task.next_stop)
        if result == SHARP:
            self._examine_leap()
        elif result in (TOO_FAST, STUCK):
            self._descent.catch_up()
        return result if isinstance(result, Reached) else stopping.outcome(result)

    def _descend(self, until: float) -> Reached | int:
        """Take exact steps towards the time `until`, and return the point reached or an event.

        The steps count against the flow's limit on attempts, so that a run that cannot leap still
        ends. Once the attempts are used up, the run goes on by exact steps alone if its budget is
        at most _MOST_EXACT_STEPS, and otherwise ends as UNFINISHED.
        """
        task, progress, descent = self.task, self._flow.progress, self._descent
        may_leap, before = progress["attempts"] < MAX_ATTEMPTS, int(descent.progress["steps"])
        if not may_leap and task.limits.max_steps > _MOST_EXACT_STEPS:
            return stopping.UNFINISHED
        result = descent.descend(until, Handover(SMOOTHNESS * may_leap, bool(progress["at_edge"])))
        after = int(descent.progress["steps"])
        progress["attempts"] += after // PRODUCTS_PER_ATTEMPT - before // PRODUCTS_PER_ATTEMPT
        return result

    @functools.cached_property
    def _curvature(self) -> float:
        """The top eigenvalue of the square loss's Hessian in the student A, computed once."""
        return sharpness_and_rates.top_curvature(self.objective)

    def _is_stable(self, weights: Array) -> bool:
        """Return whether descent is stable at `weights`: the Hessian's top eigenvalue is below 2/η.

        η is the learning rate. A cheap upper bound on the eigenvalue is tried first, where it
        applies.
        """
        point, edge = self.objective.at(weights), 2 / self.task.rate
        has_bound = self.task.training.is_ordinary and not self.objective.few_units
        surely_stable = (
            has_bound and sharpness_and_rates.sharpness_bound(point, self._curvature) < edge
        )
        return surely_stable or sharpness_and_rates.sharpness(point) < edge

    def _examine_leap(self) -> None:
        """Allow the proposed leap if descent is stable at its end, and else shorten or forbid it.

        An unstable leap is cut to a quarter of its length. Once the edge of stability has been
        located closely enough, the step size is set to 0, which sends the run back to exact steps.
        """
        task, progress = self.task, self._flow.progress
        if self._is_stable(self._flow.proposed_weights()):
            progress["cleared"] = 1
            return
        near_edge = progress["at_edge"] or progress["step_size"] < EDGE_PRECISION * task.time
        progress["step_size"] = 0.0 if near_edge else progress["step_size"] / 4
        if progress["step_size"] < SHORTEST_LEAP * task.rate:
            progress["at_edge"] = 1
