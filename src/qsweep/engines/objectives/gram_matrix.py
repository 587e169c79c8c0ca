"""The Gram matrix of the samples' entries, which stands in for the data under the square loss.

Its size depends on d alone, so a step that uses it has a cost that does not grow with n.
"""

from typing import NamedTuple

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.cores_and_memory import require_memory
from qsweep.model.sensing import Sensing

_SAMPLES = 1024  # how many samples are added at a time, which bounds the temporary memory


class Gram(NamedTuple):
    """The sums over the samples from which the square loss's gradient can be computed.

    They are products with the n × d(d+1)/2 matrix F, whose row k is the lower triangle of the
    matrix M_k of sample k.
    """

    matrix: Array  # FᵀF
    noise: Array  # Fᵀ times the labels' noise


def gram_of(operator: Sensing, label_noise: Array, d: int) -> Gram | None:
    """Return the `Gram` of a training set, or None if its operator cannot list its entries.

    Args:
        operator: The sensing operator of the training set.
        label_noise: The noise in each sample's label.
        d: The dimension of the inputs.
    """
    size = d * (d + 1) // 2
    matrix, noise = np.zeros((0, 0)), np.zeros(size)
    for start in range(0, len(label_noise), _SAMPLES):
        entries = operator.entries(slice(start, start + _SAMPLES))
        if entries is None:
            return None
        if start:
            matrix += entries.T @ entries
        else:
            require_memory(8 * 4 * size**2, "this run")
            matrix = entries.T @ entries
        noise += label_noise[start : start + _SAMPLES] @ entries
    return Gram(matrix, noise)
