"""The curve of the losses, which every run keeps."""

from typing import Any, NamedTuple

import numpy as np

from qsweep.engines.native.jit import inline, shared
from qsweep.engines.recording import SAMPLE_STEPS
from qsweep.engines.settings import CURVE_VALUES
from qsweep.model.losses import Array


class Curve(NamedTuple):
    rows: Array  # of CURVE_VALUES
    filled: Any  # one integer: how many of them hold samples

    @classmethod
    def empty(cls) -> "Curve":
        return cls(np.zeros((len(SAMPLE_STEPS) + 1, len(CURVE_VALUES))), np.zeros(1, np.int64))


@inline
def next_sample(curve: Curve) -> float:
    """The step at which the next sample is due."""
    return SAMPLE_STEPS[curve.filled[0]]


@shared
def record(curve: Curve, time: float, train: float, population: float) -> None:
    """Add a sample, in place of the last one if that is no earlier."""
    if curve.filled[0] and curve.rows[curve.filled[0] - 1, 0] >= time:
        curve.filled[0] -= 1
    row = curve.rows[curve.filled[0]]
    row[0], row[1], row[2] = time, train, population
    curve.filled[0] += 1
