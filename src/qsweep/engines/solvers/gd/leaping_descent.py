"""Descent that follows the flow wherever the two give the same answer."""

import functools

from qsweep._util.array_types import Array
from qsweep.engines.choice import Algorithm
from qsweep.engines.objectives import sharpness_and_rates
from qsweep.engines.objectives.constraints import Sphere
from qsweep.engines.objectives.objective import Point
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
from qsweep.engines.state.task import Task

# Descent and flow drift apart in time by half the relative change of the velocity in a step.
SMOOTHNESS = 2e-3
# The edge of stability is located to this share of the time so far.
EDGE_PRECISION = 0.005
_REACHABLE = 10**9  # exact steps, which is more than the paper's budget at any d


class LeapingDescent(Solver):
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
        found: Reached | int = SMOOTH
        if not progress["leaping"]:
            found = self._descend(until)
        if found == SMOOTH:  # kernels may have gone past `until`, taking the samples on their way
            found = self._flow.leap(self.task.next_stop)
        if found == SHARP:
            self._examine_leap()
        elif found in (TOO_FAST, STUCK):
            self._descent.catch_up()
        return found if isinstance(found, Reached) else stopping.outcome(found)

    def _descend(self, until: float) -> Reached | int:
        """Take exact steps. They count against the flow's attempts, so a run that cannot leap ends.

        Once those are used up, it goes on only if its budget is one that exact steps can reach.
        """
        task, progress, descent = self.task, self._flow.progress, self._descent
        may_leap, before = progress["attempts"] < MAX_ATTEMPTS, int(descent.progress["steps"])
        if not may_leap and task.limits.max_steps > _REACHABLE:
            return stopping.UNFINISHED
        found = descent.descend(until, Handover(SMOOTHNESS * may_leap, bool(progress["at_edge"])))
        after = int(descent.progress["steps"])
        progress["attempts"] += after // PRODUCTS_PER_ATTEMPT - before // PRODUCTS_PER_ATTEMPT
        return found

    @functools.cached_property
    def _curvature(self) -> float:
        return sharpness_and_rates.top_curvature(self.objective)

    def _is_stable(self, weights: Array) -> bool:
        point, edge = self.objective.at(weights), 2 / self.task.rate
        plain = self.task.training.is_ordinary and not self.objective.few_units
        surely = plain and sharpness_and_rates.sharpness_bound(point, self._curvature) < edge
        return surely or sharpness_and_rates.sharpness(point) < edge

    def _examine_leap(self) -> None:
        """Allow the proposed leap if descent is stable at its end; else shorten or forbid it."""
        task, progress = self.task, self._flow.progress
        if self._is_stable(self._flow.proposed_weights()):
            progress["cleared"] = 1
            return
        near = progress["at_edge"] or progress["step_size"] < EDGE_PRECISION * task.time
        progress["step_size"] = 0.0 if near else progress["step_size"] / 4
        if progress["step_size"] < SHORTEST_LEAP * task.rate:
            progress["at_edge"] = 1
