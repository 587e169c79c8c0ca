"""Products with the data for students of few units: the Python side of `few_units_kernels`.

The matrix M_k of a sample with the input x is xxᵀ or, under centred sensing, xxᵀ − I. X is the n ×
d matrix of all the inputs, and W is the student's m × d weights.
"""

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

# Inputs of fewer bytes than this are copied to memory that starts on a cache line. Inputs that stay
# in a near cache are read a fifth faster from there. The limit is a heuristic for that cache's
# size.
_ALIGNED_BYTES = 2e6


class PassHandle(NamedTuple):
    """The arrays of a compiled pass over the inputs, and the reference that kernels take."""

    arrays: Pass
    reference: Reference

    @classmethod
    def over(cls, inputs: Any, unit: float, centred: bool, m: int) -> "PassHandle":
        """Allocate a pass for m rows, over `inputs` that have already been divided by `unit`."""
        arrays = Pass.build(inputs, unit, centred, m)
        return cls(arrays, Reference(arrays))


class Hessian:
    """The training loss's Hessian for few units, held as the arrays that its products need.

    It is allocated once, for weights of the given `shape` and n samples. `fill` then sets the
    weights at which it is taken.
    """

    def __init__(self, shape: tuple[int, ...], n: int) -> None:
        rows = dict.fromkeys(["slopes", "second_derivatives", "carried"], (1, padded(n)))
        shapes = {"weights": shape, "activations": (shape[0], padded(n)), "size": (1,)}
        self._curvature = Curvature(**allocate(**shapes, **rows))
        self.reference = Reference(self._curvature)

    def fill(
        self, weights: Array, activations: Array, slopes: Array, second_derivatives: Array | float
    ) -> Array:
        """Set the weights W at which the Hessian is taken, and return an m × m summary of it.

        Args:
            weights: W.
            activations: WXᵀ, for the inputs X.
            slopes: The derivative ℓ′ of each sample's loss in its prediction.
            second_derivatives: The second derivative ℓ″ of each sample's loss.

        Returns:
            The mean of 2|ℓ″|·(Wx)(Wx)ᵀ over the inputs x, from which a preconditioner is built.
        """
        curvature, n = self._curvature, len(slopes)
        curvature.weights[:], curvature.activations[:, :n] = weights, activations
        curvature.slopes[0, :n], curvature.second_derivatives[0, :n], curvature.carried[:] = (
            slopes,
            second_derivatives,
            0.0,
        )
        stiffness = (activations * (np.abs(second_derivatives) * (2 / n))) @ activations.T
        curvature.size[0] = stiffness.max() + math.sqrt(slopes @ slopes / n) + 1e-300
        return stiffness

    def response(self, handle: PassHandle, move: Array, finite: bool = False) -> Array:
        """Return the Hessian's product with `move`, which is shaped like the weights.

        Args:
            handle: The pass over the inputs to use, in single or double precision.
            move: The direction in which the weights move.
            finite: Whether to return instead the change of the square loss's gradient over the
                whole move, as `few_units_kernels.bend` defines it.
        """
        handle.arrays.given[:] = move
        few_units_kernels.respond(handle.reference, self.reference, finite)
        return handle.arrays.result.copy()


class FewUnitsProducts:
    """Products of a training set with matrices of m rows, which form no d × d matrix.

    Args:
        data: The training set.
        m: The number of rows.
        decay: The weight decay, for `descend`.
        sphere: The value at which `descend` holds ‖W‖², or 0 if the weights W are free.
        in_pairs: Whether `descend` holds the rows in pairs that stand for complex hidden units.

    Attributes:
        double: The pass over the inputs in double precision.
    """

    def __init__(
        self, data: Batch, m: int, decay: float, sphere: float, in_pairs: bool = False
    ) -> None:
        inputs = np.ascontiguousarray(data.sensing.inputs)
        if inputs.nbytes < _ALIGNED_BYTES:
            inputs = allocate(copy=inputs.shape)["copy"]
            inputs[:] = data.sensing.inputs
        self._n, self._centred = len(inputs), data.sensing.zero_mean
        self.double = PassHandle.over(inputs, 1.0, self._centred, m)
        self._pass, self._reference = self.double
        self._activations = self._pass.activations[:, : self._n]
        labels = np.zeros((1, padded(self._n)))
        labels[0, : self._n] = data.labels
        self._steps = Reference(Steps(labels, decay, sphere, in_pairs))

    @functools.cached_property
    def single(self) -> PassHandle:
        """The pass over a float32 copy of the inputs, scaled to a root mean square of 1."""
        inputs = self._pass.inputs
        unit = math.sqrt(np.vdot(inputs, inputs) / inputs.size) or 1.0
        copy = allocate(np.float32, copy=inputs.shape)["copy"]
        np.multiply(inputs, 1 / unit, out=copy, casting="same_kind")
        return PassHandle.over(copy, unit, self._centred, len(self._pass.given))

    def activations(self, rows: Array) -> Array:
        """Return rows·Xᵀ, the m × n matrix of each row's dot product with each input."""
        self._pass.given[:] = rows
        few_units_kernels.activate(self._reference)
        return self._activations.copy()

    def measure(self, rows: Array, activations: Array) -> Array:
        """Return each sample's prediction for the student rowsᵀ·rows, from the activations."""
        squares = (activations * activations).sum(axis=0)
        return squares - np.vdot(rows, rows) if self._centred else squares

    def adjoint_product(self, rows: Array, activations: Array, values: Array) -> Array:
        """Return rows·(1/n) Σ values[k]·M_k, where M_k is the matrix of sample k.

        `activations` must be rows·Xᵀ, for the inputs X.
        """
        np.multiply(activations, values, out=self._pass.shares[:, : self._n])
        few_units_kernels.gather(self._reference)
        return self._pass.result - (values.mean() * rows if self._centred else 0.0)

    def descend(self, weights: Array, rate: float, count: int) -> Array:
        """Return the weights after `count` steps of gradient descent on the square loss."""
        self._pass.given[:] = weights
        few_units_kernels.descend(self._reference, self._steps, rate, count)
        return self._pass.given.copy()

    def square_loss_pass(self, weights: Array) -> tuple[Array, Array]:
        """Return the activations WXᵀ and the product WG, from one pass over the inputs X.

        G is the negative gradient of the square loss in the student A = WᵀW.
        """
        self.descend(weights, 0.0, 1)
        return self._activations.copy(), self._pass.result.copy()

    def second_order(
        self, weights: Array, activations: Array, slopes: Array, second_derivatives: Array | float
    ) -> Callable[[Array], Array]:
        """Return the function that multiplies a direction by the loss's Hessian at `weights`.

        This is the compiled form of `Sensing.second_order`, and the arguments are those of
        `Hessian.fill`. Weight decay and constraints are left out.
        """
        hessian = Hessian(weights.shape, self._n)
        hessian.fill(weights, activations, slopes, second_derivatives)
        return functools.partial(hessian.response, self.double)
