"""The gradient flow, by explicit steps for as long as they cost less than implicit ones."""

from typing import Any

import numpy as np

from qsweep.engines import costs, stopping
from qsweep.engines.course import Method, Setting, fields
from qsweep.engines.methods.chebyshev import Chebyshev
from qsweep.engines.methods.implicit import Implicit
from qsweep.engines.methods.leaps import COSTLY, PROGRESS, STUCK
from qsweep.machine import is_big
from qsweep.model.losses import Array


class Flow(Method):
    def __init__(self, setting: Setting, for_descent: bool = False) -> None:
        super().__init__(setting)
        self._record, self._switched = np.zeros(1, PROGRESS), np.zeros(1, np.int64)
        self.progress = self._record[0]
        self._implicit = Implicit(setting, self._record, for_descent)
        instance = setting.instance
        size = costs.Size(instance.d, instance.sensing, instance.distribution)
        price = 0.0
        if not size.always_leaps(instance.n):
            price = float(size.leap_price(np.array(instance.n, float), setting.stop.horizon))
        elif not is_big(instance.n, instance.d):
            self._implicit.prepare()
        self._explicit = Chebyshev(setting, self._record, for_descent, price) if price else None

    @property
    def _solver(self) -> Chebyshev | Implicit:
        return self._explicit if self._explicit and not self._switched[0] else self._implicit

    def state(self) -> dict[str, Any]:
        explicit = self._explicit.state() | {"switched": self._switched} if self._explicit else {}
        return fields(self._record) | self._implicit.state() | explicit

    def leap(self) -> int:
        event = self._solver.leap()
        if event == STUCK:
            raise ArithmeticError(f"the flow's solver is stuck at t = {self.setting.time:g}")
        if event == COSTLY:
            self._switched[0], self.progress["leaping"] = 1, 0
            return self.leap()
        return event

    def proposed_weights(self) -> Array:
        """Where the step that was SHARP would end."""
        return self._solver.proposed_weights()

    def advance(self) -> str | None:
        return stopping.outcome(self.leap())

    def conclude(self) -> Array:
        solver = self._solver
        return solver.landscape.conclude() if isinstance(solver, Chebyshev) else super().conclude()
