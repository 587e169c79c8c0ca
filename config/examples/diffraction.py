"""A sensing plugin for coded diffraction patterns, which takes its products by FFT."""

import numpy as np

from qsweep import define


def numbers(rows):
    """Return real rows as complex ones, which have their real and imaginary parts in turn."""
    return np.ascontiguousarray(rows).view(complex)


@define.sensing
class diffraction:
    """A hidden unit is a complex signal z of length d/2, and a sample is a mask of that length.

    The sample's d/2 labels are the squared moduli of the Fourier transform of mask·z.
    """

    def draw(self, rng, n, d):
        phases, sizes = rng.random((n, 2, d // 2)).transpose(1, 0, 2)
        masks = 1j ** np.floor(4 * phases) * np.where(sizes < 0.8, 0.5, 3) ** 0.5  # octanary
        return masks.view(float)

    def transforms(self, samples, weights):
        return np.fft.fft(numbers(weights)[:, None] * numbers(samples))  # unit × mask × frequency

    def measure_weights(self, samples, weights):
        return (np.abs(self.transforms(samples, weights)) ** 2).sum(axis=0)

    def adjoint_weights(self, samples, values, weights):
        back = np.fft.ifft(values * self.transforms(samples, weights), norm="forward")
        return (back * numbers(samples).conj()).sum(axis=1).view(float)

    def measure(self, samples, matrix):
        values, vectors = np.linalg.eigh(matrix)
        return np.tensordot(values, np.abs(self.transforms(samples, vectors.T)) ** 2, 1)

    def adjoint(self, samples, values):
        return self.adjoint_weights(samples, values, np.eye(samples.shape[1]))

    def visible(self, matrix):
        """Return the Hermitian matrix Σ z̄zᵀ, which does not change with the signals' phases."""
        return (numbers(matrix)[::2] - 1j * numbers(matrix)[1::2]).view(float)

    def population_loss(self, difference):
        """Octanary entries have the second and fourth moments of complex Gaussians."""
        squares = np.sum(self.visible(difference) ** 2) + np.trace(difference) ** 2
        return len(difference) / 2 * squares / 2
