"""Complex signals, and their exact translation into real problems of twice the dimension.

A complex student has m × d weights W and the Hermitian matrix A = WᴴW. It labels an input x with
xᴴAx = ‖Wx‖². All training and all certificates work on real arrays, which this module makes:

- A row of weights becomes its 2d real and imaginary parts, interleaved.
- An input x becomes those of √2·conj(x), which have variance 1 if x ~ CN(0, I).
- A Hermitian matrix becomes the symmetric matrix PᵀP, where P is `paired` from any factor of it.

Traces, labels, losses and learning rates are then the same in both forms. A complex sample either
stays one row, which `RankTwo` measures, or is `paired` into two rank-one rows with one label.
"""

import contextlib
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep.model import array_checks
from qsweep.model.sensing import Covariance, RankOne, Sensing
from qsweep.model.teacher_rank import Rank
from qsweep.plugins import return_checks
from qsweep.plugins.plugin_registry import PluginUse

REAL, COMPLEX = "real", "complex"
RANK_TWO = "rank-two"  # the sensing of a complex problem's real form; no user can ask for it
_ROOT_2 = math.sqrt(2)


def real_rows(rows: Any) -> Array:
    """Return complex rows as real ones of twice the length, sharing their memory if possible."""
    return np.ascontiguousarray(rows, complex).view(float)


def complex_rows(rows: Array) -> Any:
    """Return the complex rows that real rows stand for: the inverse of `real_rows`."""
    return np.ascontiguousarray(rows, float).view(complex)


def paired(rows: Array) -> Array:
    """Return each of the real `rows` followed by the real form of i times that row."""
    numbers = complex_rows(rows)
    return real_rows(np.stack([numbers, 1j * numbers], axis=1).reshape(2 * len(rows), -1))


def paired_weights(weights: Array) -> Array:
    """Return the real factor P, with twice the rows, of the student that real `weights` give."""
    return paired(weights) / _ROOT_2


def unpaired_weights(pairs: Array) -> Array:
    """Return the weights whose `paired_weights` are nearest to `pairs`, or to each of a stack."""
    numbers = complex_rows(pairs)
    return real_rows((numbers[..., ::2, :] - 1j * numbers[..., 1::2, :]) / _ROOT_2)


def real_inputs(inputs: Any) -> Array:
    """Return one real row for each complex input."""
    return real_rows(_ROOT_2 * np.conj(inputs))


def real_matrix(matrix: Any) -> Array:
    """Return the symmetric 2d × 2d matrix that stands for a Hermitian d × d one."""
    return paired(real_rows(matrix)) / 2


def complex_matrix(matrix: Array) -> Any:
    """Return the Hermitian matrix that a real one, or each of a stack of them, stands for."""
    numbers = complex_rows(matrix)
    return numbers[..., ::2, :] - 1j * numbers[..., 1::2, :]


def real_covariance(covariance: Covariance | None) -> Covariance | None:
    """Return the covariance of `real_inputs`, given that of the complex inputs."""
    return covariance and Covariance(*(2 * real_matrix(matrix) for matrix in covariance))


def is_complex(values: ArrayLike) -> bool:
    """Return whether a user's array, or nested list, holds complex numbers."""
    with contextlib.suppress(TypeError, ValueError):
        return np.iscomplexobj(values)
    return False


def checked(name: str, values: ArrayLike, *shape: int | str) -> Any:
    """Return a complex copy of `values`, after the checks of `array_checks.checked`."""
    if not is_complex(values):
        return array_checks.checked(name, values, *shape).astype(complex)
    array = np.asanyarray(values)
    real, imaginary = (array_checks.checked(name, x, *shape) for x in (array.real, array.imag))
    return real + 1j * imaginary


def checked_samples(name: str, values: ArrayLike, sensing: str, d: int | str) -> tuple[Any, int]:
    """Check a user's complex inputs, as `array_checks.checked_samples` does real ones."""
    inputs = checked(name, values, "n", d)
    return inputs, inputs.shape[1]


def checked_psd(name: str, values: ArrayLike, d: int) -> tuple[Any, Rank]:
    """Check that `values` is a Hermitian PSD d × d matrix; return it and its numerical rank."""
    try:
        matrix, rank = array_checks.checked_psd(
            name, 2 * real_matrix(checked(name, values, d, d)), 2 * d
        )
    except QsweepError as error:
        raise QsweepError(str(error).replace("a symmetric", "a Hermitian")) from None
    return complex_matrix(matrix) / 2, rank._replace(least=rank.least // 2)


def returned(use: PluginUse, value: Any, what: str, shape: tuple[int, ...]) -> Any:
    """Return a complex copy of a plugin's result, after the checks of `return_checks.finite`."""
    parts = (np.real(value), np.imag(value)) if is_complex(value) else (value, np.zeros(shape))
    real, imaginary = (return_checks.finite(use, part, what, shape) for part in parts)
    return real + 1j * imaginary


class RankTwo(Sensing):
    """The real form of complex rank-one sensing, with one row for each sample.

    A row's sensing matrix is the mean of xxᵀ over its `paired` rows x. The weights have one row
    for each complex hidden unit, so no step can leave the complex students.
    """

    on_weights = True

    def __init__(
        self, inputs: Array, distribution: str, covariance: Covariance | None = None
    ) -> None:
        super().__init__(inputs, distribution, covariance)
        self._numbers = complex_rows(inputs)
        self._single = RankOne(inputs, distribution, covariance)

    def visible(self, matrix: Array) -> Array:
        return real_matrix(complex_matrix(matrix))

    def measure(self, matrix: Array) -> Array:
        return self._single.measure(self.visible(matrix))

    def adjoint(self, values: Array) -> Array:
        return self.visible(self._single.adjoint(values))

    def population_loss(self, difference: Array) -> float:
        return self._single.population_loss(self.visible(difference))

    def product_loss(self, left: Array, right: Array) -> float:
        return self._single.product_loss(paired_weights(left), paired_weights(right))

    def _activations(self, weights: Array) -> Any:
        """Return the m × n complex products of the hidden units with the inputs, times √2."""
        return (self._numbers @ complex_rows(weights).conj().T).conj().T

    def predict(self, weights: Array) -> Array:
        activations = self._activations(weights)
        return np.asarray((activations.real**2 + activations.imag**2).sum(axis=0) / 2)

    def measure_product(self, left: Array, right: Array) -> Array:
        products = self._activations(left) * self._activations(right).conj()
        return np.asarray(products.real.sum(axis=0) / 2)

    def adjoint_product(self, rows: Array, values: Array) -> Array:
        return real_rows((self._activations(rows) * (values / (2 * len(values)))) @ self._numbers)

    def backpropagate(self, weights: Array, slopes: Any) -> Array:
        activations = self._activations(weights)
        values = slopes((activations.real**2 + activations.imag**2).sum(axis=0) / 2)
        return real_rows((activations * (values / (2 * len(values)))) @ self._numbers)

    def jacobian(self, weights: Array) -> Array:
        return real_rows(self._activations(weights).T[:, :, None] / 2 * self._numbers[:, None, :])

    def spread(self) -> Array:
        return self.visible(self._single.spread())

    def sample_sharpness(self, student: Array, noise: Array, spread: Array) -> float:
        return self._single.sample_sharpness(student, noise, spread) / 2

    def curvature(self, measured: Array) -> Array:
        return self.adjoint(2 * measured)


class ComplexRankOne(Sensing):
    """Rank-one sensing of complex inputs, as users see it: x measures a Hermitian A as xᴴAx."""

    def measure(self, matrix: Array) -> Array:
        return np.vecdot(self.inputs, self.inputs @ matrix.T).real.copy()

    def adjoint(self, values: Array) -> Array:
        return (self.inputs.T * (values / len(values))) @ self.inputs.conj()

    def predict(self, weights: Array) -> Array:
        activations = self.inputs @ weights.T
        return np.vecdot(activations, activations).real.copy()

    def population_loss(self, difference: Array) -> float:
        real = RankOne(np.zeros((0, 0)), self.distribution, real_covariance(self.covariance))
        return real.population_loss(real_matrix(difference))
