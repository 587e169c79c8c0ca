"""The sizes against which a run's quantities are judged, so that no verdict depends on units."""

import math
from typing import NamedTuple

import numpy as np

from qsweep.engines.objectives.objective import Objective


class Units(NamedTuple):
    """For inputs x and labels y. The last two are 1 for the built-in laws."""

    loss: float  # the E of A = 0
    gain: float  # the squared residuals that one unit of E stands for
    sample: float  # the size of a sample's matrix, in x². G is in x²·y, and A in y/x²


def units_of(objective: Objective, start: np.ndarray) -> Units:
    """`start` is A(0), which sets the scale if the labels are all zero."""
    instance, gain, sample = objective.instance, 1.0, 1.0
    if not instance._follows_law:
        probes = np.random.default_rng(0).standard_normal((4, instance.d, instance.d))
        probes += probes.mT.copy()
        seen = sum(float(np.mean(objective.sensing.measure(probe) ** 2)) for probe in probes) / 2
        scored = sum(map(objective.population_loss, probes))
        if seen and scored:
            gain, sample = seen / scored, math.sqrt(seen / float(np.vdot(probes, probes)))
    loss = (
        objective.population_loss(instance.teacher)
        or float(np.mean(instance.noise**2)) / gain
        or objective.population_loss(start)
    )
    return Units(loss or 1.0, gain, sample)
