"""Descent that follows the flow wherever the two give the same answer."""

import functools
from typing import Any

from qsweep.engines import stability, stopping
from qsweep.engines.course import Method, Setting
from qsweep.engines.methods.exact import SMOOTH, ExactDescent, Handover
from qsweep.engines.methods.flow import Flow
from qsweep.engines.methods.implicit import SHORTEST_LEAP
from qsweep.engines.methods.leaps import SHARP, TOO_FAST
from qsweep.model.losses import Array

# Descent and flow drift apart in time by half the relative change of the velocity in a step.
SMOOTHNESS = 2e-3
# The edge of stability is located to this share of the time so far.
EDGE_PRECISION = 0.005


class LeapingDescent(Method):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._descent, self._flow = ExactDescent(setting), Flow(setting, for_descent=True)

    def state(self) -> dict[str, Any]:
        return self._descent.state() | self._flow.state()

    def advance(self) -> str | None:
        progress = self._flow.progress
        if not progress["leaping"]:
            event = self._descent.descend(Handover(SMOOTHNESS, bool(progress["at_edge"])))
            if event != SMOOTH:
                return stopping.outcome(event)
        event = self._flow.leap()
        if event == SHARP:
            self._examine_leap()
        elif event == TOO_FAST:
            self._descent.catch_up()
        return stopping.outcome(event)

    @functools.cached_property
    def _gain(self) -> float:
        return stability.gain(self.setting.instance)

    def _is_stable(self, weights: Array) -> bool:
        setting = self.setting
        bound = stability.sharpness_bound(setting.instance, weights, self._gain) + setting.decay
        return setting.rate * bound < 2 or setting.rate * setting.sharpness(weights) < 2

    def _examine_leap(self) -> None:
        """Allow the proposed leap if descent is stable at its end; else shorten or forbid it."""
        setting, progress = self.setting, self._flow.progress
        if self._is_stable(self._flow.proposed_weights()):
            progress["cleared"] = 1
            return
        near = progress["at_edge"] or progress["step_size"] < EDGE_PRECISION * setting.time
        progress["step_size"] = 0.0 if near else progress["step_size"] / 4
        if progress["step_size"] < SHORTEST_LEAP * setting.rate:
            progress["at_edge"] = 1
