"""All that the training loss keeps of the data, in a size that does not depend on n."""

from typing import NamedTuple

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.machine import require_memory
from qsweep.model.sensing import Sensing

_SAMPLES = 1024  # at a time


class Gram(NamedTuple):
    """For the matrix F whose rows are the lower triangles of the samples' M."""

    matrix: Array  # FᵀF
    noise: Array  # Fᵀ times the labels' noise


def gram_of(operator: Sensing, labels: Array, d: int) -> Gram | None:
    """`labels` is their noise. None if the operator does not give its entries."""
    size = d * (d + 1) // 2
    matrix, noise = np.zeros((0, 0)), np.zeros(size)
    for start in range(0, len(labels), _SAMPLES):
        entries = operator.entries(slice(start, start + _SAMPLES))
        if entries is None:
            return None
        if start:
            matrix += entries.T @ entries
        else:
            require_memory(8 * 4 * size**2, "this run")
            matrix = entries.T @ entries
        noise += labels[start : start + _SAMPLES] @ entries
    return Gram(matrix, noise)
