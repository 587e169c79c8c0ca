"""Products with the data that give a d × d matrix's residuals and their adjoint in one call.

They serve the solvers that form no n × n matrix. `Products` works for any sensing operator, and its
subclasses are faster for the built-in ones.

The operator is linear. So a solver needs double precision at only a few students, and can take the
changes from there in single precision. That is twice as fast, and its errors are relative to the
change.
"""

import functools

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.cores_and_memory import allowed_threads
from qsweep.devices.numpy_device import HOST
from qsweep.engines.objectives.rank_one_kernels import Inputs
from qsweep.model.sensing import Centred, Goe, RankOne, Sensing, fold, unfold

# `goe` samples are read in blocks of this many bytes, so that a block stays in the CPU's cache
# between its two products. The size is a heuristic: smaller blocks cost more calls to NumPy.
_STRIP_BYTES = 2**19


class Products:
    """Residuals and gradients of the square loss, through any sensing operator's own methods."""

    device = HOST  # the device whose arrays the methods take
    roughness = 1e-7  # the error of a `response`, relative to its size

    def __init__(self, operator: Sensing) -> None:
        self._operator = operator

    def residuals(self, matrix: Array, labels: Array | float) -> tuple[Array, Array]:
        """Return the residuals of a symmetric matrix, and the negative gradient of their loss.

        The residuals are r_k = labels_k − tr(M_k·matrix), where M_k is the matrix of sample k. The
        negative gradient is (1/n) Σ r_k·M_k. Both are in double precision.
        """
        residuals = labels - self._operator.measure(matrix)
        return residuals, self._operator.adjoint(residuals)

    def response(self, matrix: Array) -> Array:
        """Return the change in the square loss's negative gradient if `matrix` is added to A.

        The change is −adjoint(measure(matrix)), whatever the student A is. It may be computed in
        low precision, with a relative error of about `roughness`.
        """
        return self.residuals(matrix, 0.0)[1]


class GoeProducts(Products):
    """Products for `goe` sensing, whose `response` reads the samples once, in single precision."""

    @functools.cached_property
    def _single(self) -> tuple[Array, float]:
        """A float32 copy of the samples divided by their largest magnitude, and that divisor."""
        triangles = self._operator.inputs
        unit = max(triangles.max(), -triangles.min()) or 1.0
        single = np.empty(triangles.shape, np.float32)
        return np.divide(triangles, unit, out=single, casting="same_kind"), unit

    def response(self, matrix: Array) -> Array:
        (triangles, unit), folded = self._single, fold(matrix)
        size = np.abs(folded).max() or 1.0
        vector, total = (folded / size).astype(np.float32), np.zeros(len(folded))
        rows = max(_STRIP_BYTES // vector.nbytes, 16)
        for top in range(0, len(triangles), rows):
            strip = triangles[top : top + rows]
            total += strip @ vector @ strip
        return unfold(total * (-size * unit**2 / len(triangles)))


class RankOneProducts(Products):
    """Products for `rank-one` and `centred` sensing, by one compiled pass over the inputs."""

    @functools.cached_property
    def _double(self) -> Inputs:
        """The inputs in double precision, laid out for the compiled pass."""
        return Inputs(self._operator.inputs, np.float64)

    @functools.cached_property
    def _single(self) -> Inputs:
        """The inputs in single precision, laid out for the compiled pass."""
        return Inputs(self._operator.inputs, np.float32)

    def _sweep(self, inputs: Inputs, matrix: Array, labels: Array | float) -> tuple[Array, Array]:
        """Return the residuals of `matrix` and their adjoint, in the precision of `inputs`.

        The compiled pass is for the samples xxᵀ, so the terms of centred sensing are added here.
        """
        operator = self._operator
        shifted = labels + operator.offset(matrix) if isinstance(operator, Centred) else labels
        residuals, total = inputs.sweep(matrix, shifted, threads=allowed_threads())
        if isinstance(operator, Centred):
            total -= residuals.sum() * operator.mean
        return residuals, total / len(residuals)

    def residuals(self, matrix: Array, labels: Array | float) -> tuple[Array, Array]:
        return self._sweep(self._double, matrix, labels)

    def response(self, matrix: Array) -> Array:
        return self._sweep(self._single, matrix, 0.0)[1]


def fastest_products(operator: Sensing) -> Products:
    """Return the fastest kind of `Products` for a sensing operator on the CPU.

    Args:
        operator: The sensing operator of the training set.
    """
    if isinstance(operator, RankOne):
        return RankOneProducts(operator)
    return GoeProducts(operator) if isinstance(operator, Goe) else Products(operator)
