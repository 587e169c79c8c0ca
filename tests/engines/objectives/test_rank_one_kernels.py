"""The pass over many inputs, against NumPy. test_kernel_cache.py repeats it at the other width."""

import numpy as np
import pytest

from qsweep.engines.objectives.rank_one_kernels import BLOCK, Inputs

# Around the edges of a vector, a tile, a padded stride and a block, at either width and precision
EDGES = [1, 2, 3, 7, 8, 9, 15, 16, 17, 23, 24, 25, 32, 47, 48, 49, 64, 97, 128]
COUNTS = [1, 5, 6, 8, 9, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK + 7]


@pytest.mark.parametrize("precision", [np.float64, np.float32])
@pytest.mark.parametrize("d", EDGES)
def test_residuals_and_their_adjoint_in_any_units(d, precision):
    rng = np.random.default_rng(d)
    for n in COUNTS:
        length, size = 10 ** rng.uniform(-30, 30, 2)  # their products are past float32's range
        x, half = length * rng.normal(size=(n, d)), size * rng.normal(size=(d, d))
        matrix, inputs = half + half.T, Inputs(x, precision)
        for labels, threads in [(size * length**2 * rng.normal(size=n), 1), (0.0, 3)]:
            residuals, total = inputs.sweep(matrix, labels, threads)
            expected = labels - np.sum(x @ matrix * x, axis=1)
            # A sum of k terms is off by at most k roundings of the sum of their sizes.
            terms = np.abs(labels) + np.sum(abs(x) @ abs(matrix) * abs(x), axis=1)
            rounding = np.finfo(precision).eps
            assert np.all(abs(residuals - expected) <= (2 * d + 4) * rounding * terms)
            terms = (abs(x).T * abs(residuals)) @ abs(x)
            assert np.all(abs(total - (x.T * residuals) @ x) <= (n + 4) * rounding * terms)
            assert np.array_equal(total, total.T)
