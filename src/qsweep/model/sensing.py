"""Sensing operators: how each sample measures a symmetric matrix.

Sample k measures A as tr(M_k·A). The methods ask for nothing else of the data.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.validation import to_choice
from qsweep.model import population_losses
from qsweep.plugins.plugin_registry import PluginUse, to_name

RANK_ONE, CENTRED, GOE = "rank-one", "centred", "goe"
SPELLINGS = {"centered": CENTRED}
_PROBES = 16
_MOMENTS_TO = 40  # the d up to which their product is cheaper than held-out samples


class Covariance(NamedTuple):
    """Each row of the inputs is z·root, for a row z of an isotropic law."""

    matrix: Array
    root: Array  # symmetric, unless the inputs have been whitened for `erm`

    @classmethod
    def of(cls, matrix: Array) -> Self:
        values, vectors = np.linalg.eigh(matrix)
        return cls(matrix, (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T)


class HeldOut:
    """Samples that no step sees. E is taken over them where it has no closed form."""

    def __init__(self, operator: "Sensing", d: int) -> None:
        self.operator, self.moments = operator, None
        if d <= _MOMENTS_TO and (entries := operator.entries(slice(None))) is not None:
            self.moments = entries.T @ entries / (2 * len(entries))

    def loss(self, difference: Array) -> float:
        if self.moments is None:
            return float(np.mean(self.operator.measure(difference) ** 2)) / 2
        folded = fold(difference)
        return abs(float(folded @ self.moments @ folded))  # rounding may take it below 0


class Sensing(ABC):
    """The operator of some inputs, with population losses taken under their law."""

    takes_vectors: ClassVar[bool] = True  # a sample is an input x, of a law and a covariance
    dense: ClassVar[bool] = False  # a sample is a whole matrix, kept as its lower triangle
    zero_mean: ClassVar[bool] = False  # of M, so that the labels do not pin tr A
    degree: ClassVar[int | None] = None  # of M in a sample's numbers, if it is homogeneous in them
    held_out: HeldOut | None = None  # in place of the law
    _matrices: Array | None = None  # each sample's M, once they are needed

    def __init__(
        self, inputs: Array, distribution: str, covariance: Covariance | None = None
    ) -> None:
        self.inputs, self.distribution, self.covariance = inputs, distribution, covariance

    @abstractmethod
    def measure(self, matrix: Array) -> Array:
        """tr(M_k·matrix) for each sample. The matrix need not be symmetric."""

    @abstractmethod
    def adjoint(self, values: Array) -> Array:
        """(1/n) Σ values_k·M_k."""

    @abstractmethod
    def population_loss(self, difference: Array) -> float:
        """½·E tr(M·difference)², over fresh samples."""

    def select(self, rows: np.ndarray | slice) -> Self:
        """The operator of some of its samples."""
        return type(self)(self.inputs[rows], self.distribution, self.covariance)

    def predict(self, weights: Array) -> Array:
        """measure(WᵀW)."""
        return self.measure(weights.T @ weights)

    def adjoint_product(self, rows: Array, values: Array) -> Array:
        """rows·adjoint(values)."""
        return rows @ self.adjoint(values)

    def backpropagate(self, weights: Array, slopes: Callable[[Array], Array]) -> Array:
        """pull(W, slopes(predict(W)))."""
        return self.adjoint_product(weights, slopes(self.predict(weights)))

    def second_order(
        self, weights: Array, slopes: Array, second_derivatives: Array | float
    ) -> Callable[[Array], Array]:
        """How that changes along a direction, if the slopes change by `bends` per prediction."""
        first = self.adjoint(slopes)
        return lambda move: (
            move @ first
            + self.adjoint_product(weights, 2 * second_derivatives * self.measure(weights.T @ move))
        )

    def jacobian(self, weights: Array) -> Array:
        """W·M_k for each sample, which is half the gradient of its prediction: n × m × d."""
        if self._matrices is None:
            units = np.eye(weights.shape[1])
            rows = [[self.measure(np.outer(one, other)) for other in units] for one in units]
            self._matrices = np.ascontiguousarray(np.transpose(rows, (2, 0, 1)))
        return weights @ self._matrices

    def spread(self) -> Array:
        """How strongly the samples see each direction: the inputs' covariance, or its like.

        It is the mean of M², scaled to the size of M. Sums with random signs estimate that.
        """
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, len(self.inputs)))
        sums = np.array([self.adjoint(row) for row in signs])
        squares = len(self.inputs) * (sums @ sums).mean(axis=0)
        return squares / (math.sqrt(squares.trace()) or 1.0)

    def sample_sharpness(self, student: Array, noise: Array, spread: Array) -> float:
        """About the most that one sample's square loss has in W, at this student or near it."""
        return 3 * float(spread.trace() * np.vdot(spread, student))

    def curvature(self, measured: Array) -> Array | None:
        """A C with (2/n) Σ tr(M_k·WᵀΔ)² ≤ tr(ΔCΔᵀ) wherever WᵀW measures so, if one is known."""
        return None

    def entries(self, samples: slice) -> Array | None:
        """Lower triangles of these M_k, as rows. They keep a step's cost from growing with n."""
        return None


class RankOne(Sensing):
    """M = xxᵀ."""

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
        """`population_loss` of the symmetric part of leftᵀ·right."""
        if self.held_out:
            fresh = self.held_out.operator.inputs
            measured = np.vecdot(fresh @ left.T, fresh @ right.T)
            if self.zero_mean:
                measured -= np.vdot(self._shaped(left), right)
            return float(np.mean(measured**2)) / 2
        if self.covariance is not None:
            left, right = left @ self.covariance.root.T, right @ self.covariance.root.T
        return population_losses.product_loss(left, right, self.distribution, self.zero_mean)

    def _shaped(self, rows: Array) -> Array:
        """rows·Σ."""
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

        def product(move: Array) -> Array:
            moved = self.inputs @ move.T
            changes = 2 * second_derivatives * np.vecdot(activations, moved)
            return (moved.T * slopes + activations.T * changes) @ self.inputs / len(slopes)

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
        """The matrix that gives isotropic inputs the same labels."""
        if self.covariance is None:
            return matrix
        return self.covariance.root @ matrix @ self.covariance.root.T

    def curvature(self, measured: Array) -> Array | None:
        """By Cauchy–Schwarz, which is tight for a student of rank one."""
        return self.adjoint(2 * measured)

    def entries(self, samples: slice) -> Array:
        rows, columns = lower_triangle(self.inputs.shape[1])
        features = self.inputs[samples].T.copy()  # whole rows are quicker to gather
        return (features[rows] * features[columns]).T


class Centred(RankOne):
    """M = xxᵀ − Σ, where the covariance Σ is I unless it is given."""

    zero_mean, degree = True, None
    backpropagate, second_order = Sensing.backpropagate, Sensing.second_order

    @functools.cached_property
    def mean(self) -> Array:
        return np.eye(self.inputs.shape[1]) if self.covariance is None else self.covariance.matrix

    def offset(self, matrix: Array) -> float:
        """tr(Σ·matrix)."""
        return float(matrix.trace() if self.covariance is None else np.vdot(self.mean, matrix))

    def measure(self, matrix: Array) -> Array:
        return super().measure(matrix) - self.offset(matrix)

    def adjoint(self, values: Array) -> Array:
        return super().adjoint(values) - values.mean() * self.mean

    def predict(self, weights: Array) -> Array:
        return super().predict(weights) - np.vdot(self._shaped(weights), weights)

    def adjoint_product(self, rows: Array, values: Array) -> Array:
        return super().adjoint_product(rows, values) - values.mean() * self._shaped(rows)

    def jacobian(self, weights: Array) -> Array:
        return super().jacobian(weights) - self._shaped(weights)

    def spread(self) -> Array:
        return (super().spread() + self.mean) / 2

    def curvature(self, measured: Array) -> None:
        return None

    def entries(self, samples: slice) -> Array:
        return super().entries(samples) - self.mean[lower_triangle(len(self.mean))]


class Goe(Sensing):
    """M is any symmetric matrix. Each row of the inputs is its lower triangle.

    Fresh ones are Gaussian, with variance 1 off the diagonal and 2 on it.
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
    """Its rows and its columns, which callers must not change."""
    return np.tril_indices(d)


def fold(matrix: Array) -> Array:
    """The vector whose product with the lower triangle of a symmetric M is tr(M·matrix)."""
    return (matrix + matrix.T - np.diag(matrix.diagonal()))[np.tri(len(matrix), dtype=bool)]


def unfold(triangles: Array) -> Array:
    """The symmetric matrices whose lower triangles run along the last axis."""
    d = math.isqrt(2 * triangles.shape[-1])
    rows, columns = lower_triangle(d)
    places = np.zeros((d, d), int)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))
    return triangles[..., places]


def to_sensing(value: object) -> str | PluginUse:
    """An operator's name, however it is spelt, or a piece."""
    spelt = SPELLINGS.get(str(to_choice(value)), value) if isinstance(value, str) else value
    return to_name("sensing", OPERATORS, spelt)
