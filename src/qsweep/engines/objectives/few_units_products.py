"""The products of the operators xxᵀ and xxᵀ − I with a few rows, through compiled passes."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._jit.struct_references import Reference
from qsweep._util.array_types import Array
from qsweep.engines.objectives import few_units_kernels
from qsweep.engines.objectives.few_units_kernels import Curvature, Pass, Steps
from qsweep.engines.objectives.objective import Batch

_ALIGNED_BYTES = 2e6  # inputs that stay in a near cache are read a fifth faster from whole lines


class Passing(NamedTuple):
    """A pass, for Python and for kernels."""

    arrays: Pass
    reference: Reference

    @classmethod
    def over(cls, inputs: Any, unit: float, centred: bool, m: int) -> "Passing":
        arrays = Pass.build(inputs, unit, centred, m)
        return cls(arrays, Reference(arrays))


class Hessian:
    """Room for the `Curvature` at some weights."""

    def __init__(self, shape: tuple[int, ...], n: int) -> None:
        rows = dict.fromkeys(["slopes", "second_derivatives", "carried"], (1, padded(n)))
        shapes = {"weights": shape, "activations": (shape[0], padded(n)), "size": (1,)}
        self._own = Curvature(**allocate(**shapes, **rows))
        self.reference = Reference(self._own)

    def fill(
        self, weights: Array, activations: Array, slopes: Array, second_derivatives: Array | float
    ) -> Array:
        """Returns the mean of 2·bends·(Wx)(Wx)ᵀ, with each bend taken as positive."""
        own, n = self._own, len(slopes)
        own.weights[:], own.activations[:, :n] = weights, activations
        own.slopes[0, :n], own.second_derivatives[0, :n], own.carried[:] = (
            slopes,
            second_derivatives,
            0.0,
        )
        stiffness = (activations * (np.abs(second_derivatives) * (2 / n))) @ activations.T
        own.size[0] = stiffness.max() + math.sqrt(slopes @ slopes / n) + 1e-300
        return stiffness

    def response(self, passing: Passing, move: Array, finite: bool = False) -> Array:
        """See `passes.bend`."""
        passing.arrays.given[:] = move
        few_units_kernels.respond(passing.reference, self.reference, finite)
        return passing.arrays.result.copy()


class FewUnitsProducts:
    """For m rows. `sphere` is the ‖W‖² at which descent holds the weights, or 0."""

    def __init__(self, data: Batch, m: int, decay: float, sphere: float) -> None:
        inputs = np.ascontiguousarray(data.sensing.inputs)
        if inputs.nbytes < _ALIGNED_BYTES:
            inputs = allocate(copy=inputs.shape)["copy"]
            inputs[:] = data.sensing.inputs
        self._n, self._centred = len(inputs), data.sensing.zero_mean
        self.double = Passing.over(inputs, 1.0, self._centred, m)
        self._pass, self._reference = self.double
        self._activations = self._pass.activations[:, : self._n]
        labels = np.zeros((1, padded(self._n)))
        labels[0, : self._n] = data.labels
        self._steps = Reference(Steps(labels, decay, sphere))

    @functools.cached_property
    def single(self) -> Passing:
        """Over a copy of the inputs in single precision, scaled to suit it."""
        inputs = self._pass.inputs
        unit = math.sqrt(np.vdot(inputs, inputs) / inputs.size) or 1.0
        copy = allocate(np.float32, copy=inputs.shape)["copy"]
        np.multiply(inputs, 1 / unit, out=copy, casting="same_kind")
        return Passing.over(copy, unit, self._centred, len(self._pass.given))

    def activations(self, rows: Array) -> Array:
        """rows·Xᵀ."""
        self._pass.given[:] = rows
        few_units_kernels.activate(self._reference)
        return self._activations.copy()

    def measure(self, rows: Array, activations: Array) -> Array:
        """rowsᵀ·rows, as each sample sees it."""
        squares = (activations * activations).sum(axis=0)
        return squares - np.vdot(rows, rows) if self._centred else squares

    def adjoint_product(self, rows: Array, activations: Array, values: Array) -> Array:
        """rows·adjoint(values)."""
        np.multiply(activations, values, out=self._pass.shares[:, : self._n])
        few_units_kernels.gather(self._reference)
        return self._pass.result - (values.mean() * rows if self._centred else 0.0)

    def descend(self, weights: Array, rate: float, count: int) -> Array:
        """The weights after so many steps on the square loss."""
        self._pass.given[:] = weights
        few_units_kernels.descend(self._reference, self._steps, rate, count)
        return self._pass.given.copy()

    def square_pull(self, weights: Array) -> tuple[Array, Array]:
        """The activations, and the square loss's WG, from one pass."""
        self.descend(weights, 0.0, 1)
        return self._activations.copy(), self._pass.result.copy()

    def second_order(
        self, weights: Array, activations: Array, slopes: Array, second_derivatives: Array | float
    ) -> Callable[[Array], Array]:
        """As `Sensing.second_order`."""
        hessian = Hessian(weights.shape, self._n)
        hessian.fill(weights, activations, slopes, second_derivatives)
        return functools.partial(hessian.response, self.double)
