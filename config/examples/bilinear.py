"""A sensing plugin for bilinear sequence regression, with its test error as an observable."""

import numpy as np

from qsweep import define


@define.sensing
class bilinear:
    """A sample X has `length` rows and d − `length` columns, and its label is Σ X·S/√(X.size).

    S is the upper right block of A = WᵀW. So S = UᵀV, where the weights are W = [U, V].
    """

    length: int

    def draw(self, rng, n, d):
        return rng.standard_normal((n, self.length, d - self.length))

    def visible(self, matrix):
        return matrix[: self.length, self.length :]

    def measure(self, samples, matrix):
        return np.tensordot(samples, self.visible(matrix)) / np.sqrt(samples[0].size)

    def adjoint(self, samples, values):
        block = np.tensordot(values, samples, 1) / np.sqrt(samples[0].size)
        return np.pad(block, [(0, block.shape[1]), (self.length, 0)])

    def population_loss(self, difference):
        return np.mean(self.visible(difference) ** 2) / 2


@define.observable
def test_error(student, instance):
    """The mean square of S − S*, which is twice the population loss."""
    return 2 * instance.population_loss(student)
