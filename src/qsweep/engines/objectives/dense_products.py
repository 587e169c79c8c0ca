"""An operator and its adjoint in one call, for methods that form no n × n matrix.

The operator is linear. So a method needs double precision only at a few points, and can take the
changes from there in single precision, at twice the speed and with errors relative to the change.

The products of the operators xxᵀ and xxᵀ − Σ, through a compiled pass over the inputs.
"""

import functools

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.machine import allowed_threads
from qsweep.devices.numpy_device import HOST
from qsweep.engines.objectives.rank_one_kernels import Inputs
from qsweep.model.sensing import Centred, Goe, RankOne, Sensing, fold, unfold

_STRIP_BYTES = 2**19  # of goe samples, which then stay in the cache between their two products


class Products:
    """For any operator, through its NumPy methods."""

    device = HOST  # whose arrays it takes
    roughness = 1e-7  # the error of a `response`, relative to its size

    def __init__(self, operator: Sensing) -> None:
        self._operator = operator

    def residuals(self, matrix: Array, labels: Array | float) -> tuple[Array, Array]:
        """r = labels − measure(matrix) for a symmetric matrix, and adjoint(r)."""
        residuals = labels - self._operator.measure(matrix)
        return residuals, self._operator.adjoint(residuals)

    def response(self, matrix: Array) -> Array:
        """How G changes when A changes by `matrix`, to within the `roughness`."""
        return self.residuals(matrix, 0.0)[1]


class GoeProducts(Products):
    @functools.cached_property
    def _single(self) -> tuple[Array, float]:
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
    @functools.cached_property
    def _double(self) -> Inputs:
        return Inputs(self._operator.inputs, np.float64)

    @functools.cached_property
    def _single(self) -> Inputs:
        return Inputs(self._operator.inputs, np.float32)

    def _sweep(self, inputs: Inputs, matrix: Array, labels: Array | float) -> tuple[Array, Array]:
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
    """Return the fastest products that there are for an operator with NumPy's arrays.

    Args:
        operator: The sensing operator of the training set.
    """
    if isinstance(operator, RankOne):
        return RankOneProducts(operator)
    return GoeProducts(operator) if isinstance(operator, Goe) else Products(operator)
