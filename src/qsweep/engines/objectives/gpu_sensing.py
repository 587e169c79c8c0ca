"""The built-in sensing operators and their products, with the samples in PyTorch's tensors."""

import functools
from collections.abc import Callable

import numpy as np

from qsweep._util.array_types import Array
from qsweep.devices.gpu_samples import Samples, Triangles, Vectors
from qsweep.devices.numpy_device import Device, to_host
from qsweep.engines.objectives.dense_products import Products
from qsweep.model.sensing import Centred, Covariance, Sensing


class GpuOperator(Sensing):
    """A copy of a built-in sensing `operator` whose samples are on a PyTorch `device`.

    `measure` and `adjoint` take either the device's tensors or NumPy's arrays, and return the kind
    that they were given.
    """

    def __init__(self, operator: Sensing, device: Device) -> None:
        super().__init__(operator.inputs, operator.distribution, operator.covariance)
        self.device, self._operator, put = device, operator, device.put
        rows = put(self.inputs)
        centre = put(operator.mean) if isinstance(operator, Centred) else None
        self.samples: Samples = Triangles(rows) if operator.dense else Vectors(rows, centre)
        covariance = self.covariance and Covariance(*map(put, self.covariance))
        # An operator with no samples, for the population loss, which needs only the inputs' law.
        self._law = type(operator)(self.inputs[:0], self.distribution, covariance)

    def _apply(self, product: Callable[[Array], Array], operand: Array) -> Array:
        """Return product(operand), computed on the device, as a NumPy array if `operand` is one."""
        result = product(self.device.put(operand))
        return to_host(result) if isinstance(operand, np.ndarray) else result

    def measure(self, matrix: Array) -> Array:
        return self._apply(self.samples.measure, matrix)

    def adjoint(self, values: Array) -> Array:
        return self._apply(self.samples.adjoint, values)

    def population_loss(self, difference: Array) -> float:
        return self._law.population_loss(self.device.put(difference))

    def curvature(self, measured: Array) -> Array | None:
        return None if self._operator.zero_mean else self.adjoint(2 * measured)


class GpuProducts(Products):
    """The sensing operator followed by its adjoint, on a GPU.

    The change of the gradient that a change of the student causes is computed in half precision.

    Single precision would not help, since on a data-centre GPU it is no faster than double.
    """

    roughness = 5e-4  # the unit roundoff of float16, 2⁻¹¹

    def __init__(self, operator: GpuOperator) -> None:
        super().__init__(operator)
        self.device, self._samples = operator.device, operator.samples

    @functools.cached_property
    def _half(self) -> Samples:
        return self._samples.in_half_precision()

    def response(self, matrix: Array) -> Array:
        return self._half.adjoint(-self._half.measure(matrix))
