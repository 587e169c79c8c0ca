"""The products of the operators xxᵀ and xxᵀ − Σ, through a compiled pass over the inputs."""

import functools

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.machine import allowed_threads
from qsweep.engines.objectives.dense_products import Products
from qsweep.engines.objectives.rank_one_kernels import Inputs
from qsweep.model.sensing import Centred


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
