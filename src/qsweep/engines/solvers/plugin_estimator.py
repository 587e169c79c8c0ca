"""The solver for an estimator plugin: a user's function from the data to a student matrix."""

import numpy as np

from qsweep.engines.objectives.objective import Point
from qsweep.engines.solvers.base_solver import Solver, plugin_of
from qsweep.engines.state import stopping
from qsweep.plugins import return_checks


class PluginEstimator(Solver):
    """The solver that calls a user's estimator once, which counts as one iteration."""

    def advance(self, until: float) -> str:
        """Call the estimator, check the student that it returns, and end the run.

        Return "overfit" if the student fits the data but is not the teacher, or else "stalled". The
        trainer changes that to "recovered" if the population loss is below the threshold.
        """
        task, (use, settings), d = self.task, plugin_of(self.task), self.task.instance.d
        returned = use.call(task.instance._view_for_plugins(), **settings)
        student = return_checks.finite(use, returned, "a d × d student", (d, d))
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
