"""A sensing plugin for matrix completion, in which each sample measures one entry of the matrix."""

import numpy as np

from qsweep import define


@define.sensing
class entries:
    """A sample is a row (i, j, d), and measures d times the entry (i, j).

    The factor d makes the labels about as large as those of `goe` sensing.
    """

    def draw(self, rng, n, d):
        return np.column_stack([rng.integers(d, size=(n, 2)), np.full(n, d)])

    def measure(self, samples, matrix):
        i, j, d = samples.T
        return d * matrix[i, j]

    def adjoint(self, samples, values):
        i, j, d = samples.T
        total = np.bincount(i * d + j, d * values, d[0] ** 2).reshape(d[0], d[0])
        return (total + total.T) / 2

    def population_loss(self, difference):
        return np.sum(difference**2) / 2
