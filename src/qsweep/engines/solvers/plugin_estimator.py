"""The solver that calls a user's estimator."""

import numpy as np

from qsweep.engines.objectives.objective import Point
from qsweep.engines.solvers.base_solver import Solver, plugin_of
from qsweep.engines.state import stopping
from qsweep.plugins import return_checks


class PluginEstimator(Solver):
    """Its one call counts as one iteration."""

    def advance(self, until: float) -> str:
        task, (use, shared), d = self.task, plugin_of(self.task), self.task.instance.d
        found = use.call(task.instance._view_for_plugins(), **shared)
        student = return_checks.finite(use, found, "a d × d student", (d, d))
        if np.abs(student - student.T).max() > 1e-6 * np.abs(student).max():
            raise use.fault("must return a symmetric matrix, such as (A + A.T) / 2")
        self._point, task.time = Point(self.objective, None, (student + student.T) / 2), 1.0
        fits = stopping.is_rounding(task.limits, self._point.fit.misfit)
        wrong = self._point.population > stopping.LOSS_FLOOR * task.limits.units.loss * 1e6
        return "overfit" if fits and wrong else "stalled"

    def point(self) -> Point:
        return self._point

    def point_at(self, time: float) -> Point:
        return self._point if time >= 1 else self.objective.at(self.task.start)
