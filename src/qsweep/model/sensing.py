"""Sensing operators: the linear maps from a symmetric matrix to its n measurements.

Sample k has a symmetric sensing matrix M_k, and measures a matrix A as tr(M_k·A). A student is A =
WᵀW, for its m × d weights W.

A user's sensing may give each sample an array of such measurements, called its scores, and may pass
them through a nonlinear link to get the sample's outputs.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.settings_validation import to_choice
from qsweep.model import population_losses
from qsweep.plugins.plugin_registry import PluginUse, to_name

RANK_ONE, CENTRED, GOE = "rank-one", "centred", "goe"
SPELLINGS = {"centered": CENTRED}
# The number of random sums in `Sensing.spread`. It is a heuristic: more are slower and less noisy.
_PROBES = 16
# The largest d at which `HeldOut` uses its samples' moment matrix. That has about d⁴/4 entries, so
# at larger d a product with the samples themselves is preferred. The value is a heuristic.
_MAX_MOMENTS_D = 40


class Covariance(NamedTuple):
    """The inputs' covariance matrix and its root: an input is z·root, for an isotropic row z."""

    matrix: Array
    root: Array  # symmetric, unless the inputs have been whitened for `erm`

    @classmethod
    def of(cls, matrix: Array) -> Self:
        """Return the `Covariance` of a positive semidefinite matrix, with its symmetric root."""
        values, vectors = np.linalg.eigh(matrix)
        return cls(matrix, (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.conj().T)


class HeldOut:
    """An estimator of the population loss from samples that training never sees.

    It is used where the loss has no closed form. `operator` is the held-out samples' sensing
    operator. At small d, their second moments are computed once, so that an estimate is cheap.
    """

    def __init__(self, operator: "Sensing", d: int) -> None:
        self.operator, self.moments = operator, None
        if d <= _MAX_MOMENTS_D and (entries := operator.entries(slice(None))) is not None:
            self.moments = entries.T @ entries / (2 * len(entries))

    def loss(self, difference: Array) -> float:
        """Return half the mean square of the held-out measurements of `difference` = A − A*."""
        if self.moments is None:
            return population_losses.half_square(self.operator.measure(difference))
        folded = fold(difference)
        return abs(float(folded @ self.moments @ folded))  # rounding may take it below 0


class Sensing(ABC):
    """The base class of sensing operators, which measure a matrix A as tr(M_k·A) for n samples.

    M_k is the symmetric sensing matrix of sample k, and is determined by row k of `inputs`.
    `distribution` and `covariance` describe fresh samples, over which the population loss is taken.
    """

    takes_vectors: ClassVar[bool] = True  # whether a sample is an input vector x
    dense: ClassVar[bool] = False  # whether a sample is a matrix, kept as its lower triangle
    zero_mean: ClassVar[bool] = False  # whether M has mean 0, so that labels do not fix tr A
    # Scaling a sample by c scales its M by c^degree. None if M is not homogeneous in the sample.
    degree: ClassVar[int | None] = None
    shape: tuple[int, ...] = ()  # of one sample's measurements
    has_link = False  # whether `link` is other than the identity
    on_weights = False  # whether every product with the samples should avoid d × d matrices
    held_out: HeldOut | None = None  # if set, the population loss is estimated on these samples
    _matrices: Array | None = None  # every sample's M, computed when `jacobian` first needs them

    def __init__(
        self, inputs: Array, distribution: str, covariance: Covariance | None = None
    ) -> None:
        self.inputs, self.distribution, self.covariance = inputs, distribution, covariance

    @abstractmethod
    def measure(self, matrix: Array) -> Array:
        """Return tr(M_k·matrix) for each sensing matrix M_k. `matrix` need not be symmetric."""

    @abstractmethod
    def adjoint(self, values: Array) -> Array:
        """Return the d × d matrix (1/n) Σ values_k·M_k, over the samples' sensing matrices M_k."""

    @abstractmethod
    def population_loss(self, difference: Array) -> float:
        """Return the mean of ½·tr(M·difference)² over the sensing matrices M of fresh samples.

        `difference` is the student minus the teacher, A − A*.
        """

    def link(self, scores: Array) -> Array:
        """Return the samples' outputs, given the `scores` that `measure` returns."""
        return scores

    def link_adjoint(self, scores: Array, values: Array) -> Array:
        """Return the product of `values`, shaped as the outputs, with the link's Jacobian."""
        return values

    def visible(self, matrix: Array) -> Array | None:
        """Return the part of a matrix that samples can see, or None if that part is not known."""
        return matrix

    def score(self, student: Array, teacher: Array) -> float:
        """Return the population loss of a student: half its mean squared error on fresh samples."""
        if not (self.has_link and self.held_out):
            return self.population_loss(student - teacher)
        outputs, labels = (self.link(self.held_out.operator.measure(a)) for a in (student, teacher))
        return population_losses.half_square(outputs - labels)

    def product_loss(self, left: Array, right: Array) -> float:
        """Return the population loss if A − A* is the symmetric part of leftᵀ·right."""
        if self.held_out:
            measured = self.held_out.operator.measure_product(left, right)
            return population_losses.half_square(measured)
        half = left.T @ right / 2
        return self.population_loss(half + half.T)

    def measure_product(self, left: Array, right: Array) -> Array:
        """Return `measure(left.T @ right)`, for two matrices of the same shape."""
        if not self.on_weights:
            return self.measure(left.T @ right)
        # Predictions are quadratic, so this difference is exact. Factors of like size keep it from
        # cancelling.
        ratio = float(np.linalg.norm(left) or 1.0) / float(np.linalg.norm(right) or 1.0)
        right = ratio * right
        return (self.predict(left + right) - self.predict(left - right)) / (4 * ratio)

    def times_adjoint(self, values: Array) -> Callable[[Array], Array]:
        """Return the function that multiplies rows by `adjoint(values)`, for repeated use."""
        if self.on_weights:
            return lambda rows: self.adjoint_product(rows, values)
        matrix = functools.cache(lambda: self.adjoint(values))
        return lambda rows: rows @ matrix()

    def select(self, rows: np.ndarray | slice) -> Self:
        """Return the sensing operator of only the samples that `rows` indexes."""
        return type(self)(self.inputs[rows], self.distribution, self.covariance)

    def predict(self, weights: Array) -> Array:
        """Return the student's output tr(M_k·WᵀW) on each sample k, for the m × d weights W."""
        return self.measure(weights.T @ weights)

    def adjoint_product(self, rows: Array, values: Array) -> Array:
        """Return rows·(1/n) Σ values_k·M_k, over the samples' sensing matrices M_k.

        That is `rows @ adjoint(values)`, which subclasses compute without a d × d matrix.
        """
        return rows @ self.adjoint(values)

    def backpropagate(self, weights: Array, slopes: Callable[[Array], Array]) -> Array:
        """Return W·(1/n) Σ s_k·M_k for the weights W, where s = slopes(the predictions of W).

        M_k is sample k's sensing matrix. If `slopes` gives each sample's ∂loss/∂prediction, the
        result is half the gradient of the mean loss in W.
        """
        return self.adjoint_product(weights, slopes(self.predict(weights)))

    def second_order(
        self, weights: Array, slopes: Array, second_derivatives: Array | float
    ) -> Callable[[Array], Array]:
        """Return a function that multiplies a direction by half the mean loss's Hessian in W.

        The Hessian is taken at W = `weights`, and the direction has the same shape. `slopes` and
        `second_derivatives` are those of each sample's loss in its prediction. The product is the
        directional derivative of `backpropagate`.
        """
        times_gradient = self.times_adjoint(slopes)
        return lambda direction: (
            times_gradient(direction)
            + self.adjoint_product(
                weights, 2 * second_derivatives * self.measure_product(weights, direction)
            )
        )

    def jacobian(self, weights: Array) -> Array:
        """Return W·M_k for the weights W and each sample's sensing matrix M_k, as n × m × d.

        W·M_k is half the gradient in W of the prediction for sample k.
        """
        if self._matrices is None:
            units = np.eye(weights.shape[1])
            rows = [[self.measure(np.outer(one, other)) for other in units] for one in units]
            self._matrices = np.ascontiguousarray(np.moveaxis(np.array(rows), (0, 1), (-2, -1)))
        return weights @ self._matrices

    def spread(self) -> Array:
        """Return a d × d matrix of how strongly the samples measure each direction.

        For input vectors, it is their second moment. In general it is the mean S of the squared
        sensing matrices, divided by √(tr S), where S is estimated from sums with random signs.
        """
        signs = np.random.default_rng(0).choice(
            [-1.0, 1.0], (_PROBES, len(self.inputs), *self.shape)
        )
        sums = np.array([self.adjoint(row) for row in signs])
        squares = len(self.inputs) * (sums @ sums).mean(axis=0)
        return squares / (math.sqrt(squares.trace()) or 1.0)

    def sample_sharpness(self, student: Array, noise: Array, spread: Array) -> float:
        """Estimate the largest curvature, in the weights, of any single sample's square loss.

        The estimate holds at or near the d × d matrix `student`, and limits the learning rate of
        small batches. `noise` is the labels' noise, and `spread` is a matrix as `spread()` gives.
        """
        return 3 * float(spread.trace() * np.vdot(spread, student))

    def curvature(self, measured: Array) -> Array | None:
        """Return a d × d matrix C that bounds the loss's Gauss–Newton term, or None if unknown.

        The bound is (2/n) Σ tr(M_k·WᵀΔ)² ≤ tr(ΔCΔᵀ), over the sensing matrices M_k. It holds for
        every direction Δ and all weights W whose predictions are `measured`.
        """
        return None

    def entries(self, samples: slice) -> Array | None:
        """Return the lower triangle of each chosen sample's sensing matrix as a row, or None.

        None means that the operator cannot give them. Steps that go through the Gram matrix of
        these rows have a cost that does not grow with n.
        """
        return None


class RankOne(Sensing):
    """Rank-one sensing: an input vector x measures A as xᵀAx, so its sensing matrix is M = xxᵀ."""

    degree: ClassVar[int | None] = 2

    def measure(self, matrix: Array) -> Array:
        return population_losses.quadratic_forms(self.inputs, matrix)

    def adjoint(self, values: Array) -> Array:
        return population_losses.outer_sum(self.inputs, values / len(values))

    def population_loss(self, difference: Array) -> float:
        if self.held_out:
            return self.held_out.loss(difference)
        return population_losses.population_loss(
            self._whitened(difference), self.distribution, self.zero_mean
        )

    def product_loss(self, left: Array, right: Array) -> float:
        """Return the population loss if A − A* is the symmetric part of leftᵀ·right.

        `left` and `right` have few rows, and their d × d product is not formed.
        """
        if self.held_out:
            fresh = self.held_out.operator.inputs
            measured = np.vecdot(fresh @ left.T, fresh @ right.T)
            if self.zero_mean:
                measured -= np.vdot(self._times_covariance(left), right)
            return float(np.mean(measured**2)) / 2
        if self.covariance is not None:
            left, right = left @ self.covariance.root.T, right @ self.covariance.root.T
        return population_losses.product_loss(left, right, self.distribution, self.zero_mean)

    def _times_covariance(self, rows: Array) -> Array:
        """Return `rows` times the inputs' covariance matrix."""
        return rows if self.covariance is None else rows @ self.covariance.matrix

    def predict(self, weights: Array) -> Array:
        activations = self.inputs @ weights.T
        return np.vecdot(activations, activations)

    def adjoint_product(self, rows: Array, values: Array) -> Array:
        return (rows @ self.inputs.T * (values / len(values))) @ self.inputs

    def second_order(
        self, weights: Array, slopes: Array, second_derivatives: Array | float
    ) -> Callable[[Array], Array]:
        activations = self.inputs @ weights.T

        def product(direction: Array) -> Array:
            activation_changes = self.inputs @ direction.T
            changes = 2 * second_derivatives * np.vecdot(activations, activation_changes)
            return (
                (activation_changes.T * slopes + activations.T * changes)
                @ self.inputs
                / len(slopes)
            )

        return product

    def backpropagate(self, weights: Array, slopes: Callable[[Array], Array]) -> Array:
        activations = self.inputs @ weights.T
        shares = slopes(np.vecdot(activations, activations)) / len(activations)
        activations *= shares[:, None]
        return activations.T @ self.inputs

    def jacobian(self, weights: Array) -> Array:
        return (self.inputs @ weights.T)[:, :, None] * self.inputs[:, None, :]

    def spread(self) -> Array:
        return self.inputs.T @ self.inputs / len(self.inputs)

    def sample_sharpness(self, student: Array, noise: Array, spread: Array) -> float:
        sizes = population_losses.quadratic_forms(self.inputs, student) + np.abs(noise)
        return 3 * float((sizes * (self.inputs**2).sum(axis=1)).max())

    def _whitened(self, matrix: Array) -> Array:
        """Return Σ^½·matrix·Σ^½, for the inputs' covariance Σ.

        The result gives isotropic inputs the same labels as `matrix` gives the real inputs.
        """
        if self.covariance is None:
            return matrix
        return self.covariance.root @ matrix @ self.covariance.root.T

    def curvature(self, measured: Array) -> Array | None:
        """Return C = (2/n) Σ measured_k·x_k·x_kᵀ, which bounds the loss's Gauss–Newton term.

        The bound follows from Cauchy–Schwarz, and is tight for a student of rank one.
        """
        return self.adjoint(2 * measured)

    def entries(self, samples: slice) -> Array:
        rows, columns = lower_triangle(self.inputs.shape[1])
        features = self.inputs[samples].T.copy()  # whole rows are quicker to gather
        return (features[rows] * features[columns]).T


class Centred(RankOne):
    """Centred sensing: an input x measures A as xᵀAx − tr(ΣA), for the inputs' covariance Σ.

    So the sensing matrix is M = xxᵀ − Σ. The covariance is I unless another is given.
    """

    zero_mean, degree = True, None
    backpropagate, second_order = Sensing.backpropagate, Sensing.second_order

    @functools.cached_property
    def mean(self) -> Array:
        """The mean of xxᵀ over fresh inputs x, which is their covariance Σ."""
        return np.eye(self.inputs.shape[1]) if self.covariance is None else self.covariance.matrix

    def offset(self, matrix: Array) -> float:
        """Return tr(Σ·matrix), the mean of xᵀ·matrix·x, which centring subtracts from outputs."""
        return float(matrix.trace() if self.covariance is None else np.vdot(self.mean, matrix))

    def measure(self, matrix: Array) -> Array:
        return super().measure(matrix) - self.offset(matrix)

    def adjoint(self, values: Array) -> Array:
        return super().adjoint(values) - values.mean() * self.mean

    def predict(self, weights: Array) -> Array:
        return super().predict(weights) - np.vdot(self._times_covariance(weights), weights)

    def adjoint_product(self, rows: Array, values: Array) -> Array:
        return super().adjoint_product(rows, values) - values.mean() * self._times_covariance(rows)

    def jacobian(self, weights: Array) -> Array:
        return super().jacobian(weights) - self._times_covariance(weights)

    def spread(self) -> Array:
        return (super().spread() + self.mean) / 2

    def curvature(self, measured: Array) -> None:
        return None

    def entries(self, samples: slice) -> Array:
        return super().entries(samples) - self.mean[lower_triangle(len(self.mean))]


class Goe(Sensing):
    """Sensing by whole symmetric matrices M, each stored as a row that holds its lower triangle.

    Fresh matrices come from the Gaussian orthogonal ensemble (GOE), with variance 1 off the
    diagonal and 2 on it.
    """

    takes_vectors, dense, zero_mean, degree = False, True, True, 1

    def measure(self, matrix: Array) -> Array:
        return self.inputs @ fold(matrix)

    def adjoint(self, values: Array) -> Array:
        return unfold(values @ self.inputs / len(values))

    def population_loss(self, difference: Array) -> float:
        return float(population_losses.square_sum(difference))

    def entries(self, samples: slice) -> Array:
        return self.inputs[samples]


OPERATORS: dict[str, type[Sensing]] = {RANK_ONE: RankOne, CENTRED: Centred, GOE: Goe}


@functools.lru_cache(maxsize=2)
def lower_triangle(d: int) -> tuple[np.ndarray, ...]:
    """Return the row and column indices of a d × d lower triangle. Callers must not change them."""
    return np.tril_indices(d)


def fold(matrix: Array) -> Array:
    """Pack a matrix into a vector whose dot product with M's lower triangle is tr(M·matrix).

    That holds for every symmetric M.
    """
    return (matrix + matrix.T - np.diag(matrix.diagonal()))[np.tri(len(matrix), dtype=bool)]


def unfold(triangles: Array) -> Array:
    """Return the symmetric matrices whose lower triangles lie along the array's last axis."""
    d = math.isqrt(2 * triangles.shape[-1])
    rows, columns = lower_triangle(d)
    places = np.zeros((d, d), int)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))
    return triangles[..., places]


def to_sensing(value: object) -> str | PluginUse:
    """Validate the setting `sensing`, and return a built-in's standard name or a `PluginUse`."""
    spelt = SPELLINGS.get(str(to_choice(value)), value) if isinstance(value, str) else value
    return to_name("sensing", OPERATORS, spelt)
