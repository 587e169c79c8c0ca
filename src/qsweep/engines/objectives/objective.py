"""What training minimises: E_n + λ·tr A as a function of the weights W, with A = WᵀW.

Time follows half of that, as in the paper. So the velocity is W(G − λ), where G = −∂E_n/∂A, and a
Hessian product is how the velocity falls along a direction.
"""

import copy
from collections.abc import Callable
from functools import cache, cached_property
from typing import NamedTuple, Self

import numpy as np

from qsweep._util.array_types import Array
from qsweep.devices.numpy_device import HOST
from qsweep.engines.objectives.constraints import Free, Sphere
from qsweep.engines.objectives.dense_products import Products, fastest_products
from qsweep.engines.objectives.plugin_loss import PluginLoss
from qsweep.model.instance import Instance
from qsweep.model.sensing import Sensing

# From predictions and labels to each sample's loss ℓ, and to ∂ℓ/∂prediction.
Loss = Callable[[Array, Array], tuple[Array, Array]]


class Batch(NamedTuple):
    sensing: Sensing
    labels: Array


class Fit(NamedTuple):
    """How a student meets the training set."""

    train: float  # E_n
    misfit: float  # half the mean squared residual, which is E_n under the square loss
    slope: float  # the root mean square of ∂ℓ/∂prediction
    neg_grad: Callable[[], Array]  # G, which may never be needed
    times_neg_grad: Callable[[Array], Array]  # from rows V to VG


def student_change(weights: Array, move: Array) -> Array:
    """(W + V)ᵀ(W + V) − WᵀW, without cancellation."""
    half = (weights + move / 2).T @ move
    return half + half.T


class Point:
    """A student, and what is known there. Each quantity is computed when it is first asked for.

    An estimator's point has a student and no weights.
    """

    def __init__(
        self, objective: "Objective", weights: Array | None, student: Array | None = None
    ) -> None:
        self.objective, self._weights = objective, weights
        if student is not None:
            self.student = student

    @cached_property
    def student(self) -> Array:
        """A."""
        return self.weights.T @ self.weights

    @property
    def has_weights(self) -> bool:
        return self._weights is not None

    @property
    def weights(self) -> Array:
        assert self._weights is not None
        return self._weights

    @cached_property
    def difference(self) -> Array:
        """A* − A."""
        return self.objective.teacher - self.student

    @cached_property
    def population(self) -> float:
        """E."""
        return self.objective.population_loss(self.difference)

    @cached_property
    def predictions(self) -> Array:
        """Through the weights if there are any, which keeps the digits of a small prediction."""
        sensing = self.objective.sensing
        return sensing.predict(self.weights) if self.has_weights else sensing.measure(self.student)

    @cached_property
    def fit(self) -> Fit:
        return self.objective.fit(self)

    @cached_property
    def train(self) -> float:
        """E_n."""
        return self.fit.train

    @cached_property
    def neg_grad(self) -> Array:
        """G."""
        return self.fit.neg_grad()

    @cached_property
    def neg_weight_grad(self) -> Array:
        """WG."""
        return self.fit.times_neg_grad(self.weights)

    @cached_property
    def velocity(self) -> Array:
        return self.objective.constraint.velocity(self.weights, self.neg_weight_grad)

    @property
    def multiplier(self) -> float | Array:
        """What holds the weights back: the decay, or the sphere's own multiplier."""
        constraint = self.objective.constraint
        if not isinstance(constraint, Sphere):
            return constraint.decay
        if self.has_weights:
            return constraint.multiplier(self.weights, self.neg_weight_grad)
        return float(np.vdot(self.neg_grad, self.student) / self.student.trace())

    @cached_property
    def size(self) -> float:
        """tr A."""
        if self.has_weights:
            return float(self.objective.device.dot(self.weights, self.weights))
        return float(self.student.trace())

    @property
    def penalty(self) -> float:
        """λ·tr A."""
        return float((self.objective.constraint.decay * self._diagonal).sum())

    @property
    def _diagonal(self) -> Array:
        return (self.weights**2).sum(0) if self.has_weights else self.student.diagonal()

    def second_order(
        self, slopes: Array, second_derivatives: Array | float
    ) -> Callable[[Array], Array]:
        return self.objective.sensing.second_order(self.weights, slopes, second_derivatives)


class Objective:
    """For any sensing and any loss that is a sum over the samples.

    Its arrays are those of its `device`. `sensing` stands in for the instance's own operator.
    """

    is_square = False
    few_units = False  # if so, G is not formed on the way

    def __init__(
        self, instance: Instance, decay: float, loss: Loss, sensing: Sensing | None = None
    ) -> None:
        self.instance, self.decay, self.loss = instance, decay, loss
        self._loss_anywhere = loss.anywhere if isinstance(loss, PluginLoss) else loss
        self.sensing = sensing or instance.operator
        self.device, self.teacher, self.noise = HOST, instance.teacher, instance.noise
        self.products, self.constraint = Products(self.sensing), Free(decay)
        self.population_loss = self.sensing.population_loss
        self.fastest_products: Callable[..., Products] = fastest_products

    def for_many_products(self) -> Self:
        """The same, through the operator's fastest products, which take a while to set up.

        If the operator is on a GPU, so are this one's arrays.
        """
        other = copy.copy(self)
        other.products = self.fastest_products(self.sensing)
        other.device = device = other.products.device
        other.teacher, other.noise = device.put(self.teacher), device.put(self.noise)
        if isinstance(decay := self.constraint.decay, np.ndarray):
            other.constraint = Free(device.put(decay))
        vars(other).pop("data", None)
        return other

    @cached_property
    def data(self) -> Batch:
        """The whole training set."""
        return Batch(self.sensing, self.sensing.measure(self.teacher) + self.noise)

    def at(self, weights: Array) -> Point:
        """It keeps `weights`, which must not change afterwards."""
        return Point(self, self.device.put(weights))

    def factor_of(self, student: Array) -> Array:
        """Weights that give this student."""
        values, vectors = np.linalg.eigh(student)
        return (vectors * np.sqrt(np.abs(values))).T[values >= 1e-12 * values[-1]]

    def top_of_curvature(self, measured: Array, slopes: Array) -> float | None:
        """The top eigenvalue of the operator's `curvature`, if it has one, less the slopes' G."""
        if (curvature := self.sensing.curvature(measured)) is None:
            return None
        pull = self.sensing.adjoint(slopes) if slopes.any() else 0.0
        return float(np.linalg.eigvalsh(curvature + pull)[-1])

    def change_loss(self, weights: Array, move: Array) -> float:
        """The E of WᵀV + VᵀW, by which A changes along V."""
        half = weights.T @ move
        return self.population_loss(half + half.T)

    def fit(self, point: Point) -> Fit:
        sensing, predictions, labels = self.sensing, point.predictions, self.data.labels
        values, slopes = self.loss(predictions, labels)
        neg_grad = cache(lambda: sensing.adjoint(-slopes))
        return Fit(
            train=float(np.mean(values)),
            misfit=float(np.mean((labels - predictions) ** 2)) / 2,
            slope=self.slope_size(predictions, slopes),
            neg_grad=neg_grad,
            times_neg_grad=lambda rows: sensing.adjoint_product(rows, -slopes),
        )

    def slopes(self, predictions: Array, labels: Array) -> Array:
        return self.loss(predictions, labels)[1]

    def slope_size(self, predictions: Array, slopes: Array) -> float:
        """The root mean square of the slopes, as they act on the weights.

        A positive prediction pulls on the weights in proportion to its root. A slope that grows
        as a prediction nears 0, as that of the amplitude loss does, is then no great force.
        """
        if predictions.min() < 0 or not predictions.any():
            return float(np.mean(slopes**2)) ** 0.5
        sizes = np.minimum(predictions / predictions.mean(), 1.0)
        return float(np.mean(sizes * slopes**2)) ** 0.5

    def gradient(self, weights: Array, batch: Batch) -> Array:
        """W(λ − G), for the G of these samples."""
        sensing, labels = batch
        gradient = sensing.backpropagate(weights, lambda seen: self.slopes(seen, labels))
        return gradient + self.decay * weights if self.decay else gradient

    def descend(self, weights: Array, rate: float, count: int) -> Array:
        """The weights after so many steps on the whole training set."""
        for _ in range(count):
            weights = self.constraint.retract(weights - rate * self.gradient(weights, self.data))
        return weights

    def velocity(self, weights: Array, neg_grad: Array) -> Array:
        return self.constraint.velocity(weights, weights @ neg_grad)

    def velocity_near(self, point: Point, move: Array, rough: bool) -> Array:
        """At its weights plus `move`. If `rough`, single precision will do for the change."""
        weights, labels = point.weights + move, self.data.labels
        pull = self.sensing.backpropagate(weights, lambda seen: -self.slopes(seen, labels))
        return self.constraint.velocity(weights, pull)

    def changes(self, weights: Array, neg_grad: Array, change: Array) -> tuple[Array, float]:
        """How G and E_n change with A, from where G = `descent`. Single precision will do."""
        here = self.at(weights)
        there = Point(self, None, here.student + change)
        return there.neg_grad - neg_grad, there.train - here.train

    def _secants(self, predictions: Array, nudge: Array | float) -> Array:
        labels, nudge = self.data.labels, nudge + 1e-150
        above, below = (self._loss_anywhere(predictions + h, labels)[1] for h in (nudge, -nudge))
        return np.nan_to_num((above - below) / (2 * nudge))

    def second_derivatives(self, predictions: Array) -> Array | float:
        """∂²ℓ/∂prediction² for each sample, by central differences."""
        sizes = np.abs(predictions) + np.abs(self.data.labels)
        return self._secants(predictions, 1e-6 * (sizes + 1e-3 * sizes.mean()))

    def largest_second_derivatives(self, start: Array) -> Array | float:
        """The larger of the `bends` at the start's predictions and at a perfect fit.

        A kink counts as if it were rounded over a thousandth of the labels' size.
        """
        if self.is_square:
            return 1.0
        labels = self.data.labels
        at_fit = self.second_derivatives(labels)
        if self.has_kink:
            at_fit = self._secants(labels, 1e-3 * float(np.abs(labels).mean()))
        return np.maximum(self.second_derivatives(start), at_fit).clip(0)

    @cached_property
    def has_kink(self) -> bool:
        """Whether the slope jumps where a sample is fitted, as that of |r| does.

        Descent then never comes to rest, at any learning rate.
        """
        if self.is_square:
            return False
        labels = self.data.labels
        size = float(np.abs(labels).mean())
        narrow, wide = (np.median(self._secants(labels, share * size)) for share in (1e-12, 1e-9))
        return bool(narrow > 30 * wide > 0)

    def hessian(
        self, point: Point, second_derivatives: Array | float | None = None
    ) -> Callable[[Array], Array]:
        """Its product with a direction that is shaped like W. `bends` replace the point's own."""
        weights, predictions, held = point.weights, point.predictions, point.multiplier
        slopes, tangent = self.slopes(predictions, self.data.labels), self.constraint.tangent
        bent = point.second_order(
            slopes,
            self.second_derivatives(predictions)
            if second_derivatives is None
            else second_derivatives,
        )

        def product(direction: Array) -> Array:
            allowed = tangent(weights, direction)
            return tangent(weights, bent(allowed) + held * allowed)

        return product

    def sharpness_everywhere(self, batch: int) -> float | None:
        """A bound on the Hessian of batches of this size that holds at all weights, if one does."""
        return None

    def is_above_tangent(self, point: Point) -> bool:
        """Whether each sample's loss stays above its tangent here, as a convex one does.

        It is tried on either side, at distances from 10⁻⁴ to 10⁴ times the labels' size.
        """
        predictions, labels = point.predictions, self.data.labels
        values, slopes = self.loss(predictions, labels)
        size = np.abs(labels).mean() + np.abs(predictions).mean()
        for step in np.outer([-size, size], np.logspace(-4, 4, 33)).ravel():
            rounding = 1e-9 * (np.abs(values) + np.abs(step * slopes))
            moved = self._loss_anywhere(predictions + step, labels)[0]
            if (moved < values + step * slopes - rounding).any():
                return False
        return True


def _square(predictions: Array, labels: Array) -> tuple[Array, Array]:
    return (predictions - labels) ** 2 / 2, predictions - labels


class SquareObjective(Objective):
    """ℓ = r²/2. G is then linear in A* − A, which spares products and cancellation."""

    is_square = True

    def __init__(self, instance: Instance, decay: float, sensing: Sensing | None = None) -> None:
        super().__init__(instance, decay, _square, sensing)

    def fit(self, point: Point) -> Fit:
        residuals, neg_grad = self.products.residuals(-point.difference, self.noise)
        train = float(residuals @ residuals) / (2 * len(residuals))
        return Fit(train, train, (2 * train) ** 0.5, lambda: neg_grad, lambda rows: rows @ neg_grad)

    def slopes(self, predictions: Array, labels: Array) -> Array:
        return predictions - labels

    def velocity_near(self, point: Point, move: Array, rough: bool) -> Array:
        change, products = student_change(point.weights, move), self.products
        response = products.response(change) if rough else products.residuals(change, 0.0)[1]
        return self.velocity(point.weights + move, point.neg_grad + response)

    def changes(self, weights: Array, neg_grad: Array, change: Array) -> tuple[Array, float]:
        response, dot = self.products.response(change), self.device.dot
        return response, float(-dot(neg_grad, change) - dot(response, change) / 2)

    def second_derivatives(self, predictions: Array) -> float:
        return 1.0

    def is_above_tangent(self, point: Point) -> bool:
        return True
