"""The objective that training minimises, and `Point`, which holds its values at one student.

The objective is E_n + λ·tr A, as a function of the m × d weights W. Here A = WᵀW is the student,
E_n is the mean loss over the training set, and λ is the weight decay.

As in the paper, the gradient flow descends half of the objective. So its velocity is dW/dt = W(G −
λ), where G = −∂E_n/∂A is the negative gradient in A. The gradients and Hessians in W that this
module gives are also those of half the objective.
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
from qsweep.model.population_losses import half_square
from qsweep.model.sensing import Sensing

# A loss takes the predictions and the labels. It returns each sample's loss ℓ, and each sample's
# "slope", which is the derivative ∂ℓ/∂prediction.
Loss = Callable[[Array, Array], tuple[Array, Array]]


class Batch(NamedTuple):
    """Some samples, held as their sensing operator, with their labels."""

    sensing: Sensing
    labels: Array


class Fit(NamedTuple):
    """The training loss of one student, and the loss's gradient there."""

    train: float  # the training loss E_n
    misfit: float  # half the mean squared residual, which is E_n under the square loss
    slope: float  # the root mean square of ∂ℓ/∂prediction: see `Objective.slope_size`
    neg_grad: Callable[[], Array]  # returns G = −∂E_n/∂A, which need not be formed until then
    times_neg_grad: Callable[[Array], Array]  # returns VG for a matrix V of rows


def student_change(weights: Array, move: Array) -> Array:
    """Return the change in the student A = WᵀW when the weights W move by V = `move`.

    That is (W + V)ᵀ(W + V) − WᵀW, computed in a form that has no cancellation.
    """
    half = (weights + move / 2).T @ move
    return half + half.T


class Point:
    """One student, with its losses and gradients under an objective.

    Each quantity is computed when it is first asked for, and then kept. A point is usually given by
    its weights. An engine that has no weights, such as `amp`, gives the matrix `student` instead.
    """

    def __init__(
        self, objective: "Objective", weights: Array | None, student: Array | None = None
    ) -> None:
        self.objective, self._weights = objective, weights
        if student is not None:
            self.student = student

    @cached_property
    def student(self) -> Array:
        """The student's d × d matrix A = WᵀW, for the weights W."""
        factor = self.objective.student_factor(self.weights)
        return factor.T @ factor

    @property
    def has_weights(self) -> bool:
        return self._weights is not None

    @property
    def weights(self) -> Array:
        """The student's m × d weights W. Ask only if `has_weights` is true."""
        assert self._weights is not None
        return self._weights

    @cached_property
    def difference(self) -> Array:
        """The teacher's matrix minus the student's, A* − A."""
        return self.objective.teacher - self.student

    @cached_property
    def population(self) -> float:
        """The student's population loss E, which is its expected square loss on fresh samples."""
        return self.objective.population_of(self)

    @cached_property
    def held_out_outputs(self) -> Array:
        """The student's outputs on the held-out samples. Ask only if the sensing has some."""
        assert self.objective.sensing.held_out is not None
        fresh = self.objective.sensing.held_out.operator
        scores = fresh.predict(self.weights) if self.has_weights else fresh.measure(self.student)
        return fresh.link(scores)

    @cached_property
    def predictions(self) -> Array:
        """The student's prediction for each training sample.

        They are computed from the weights if there are any, which keeps a small prediction
        accurate.
        """
        sensing = self.objective.sensing
        return sensing.predict(self.weights) if self.has_weights else sensing.measure(self.student)

    @cached_property
    def fit(self) -> Fit:
        """The student's training loss, with the means to compute that loss's gradient."""
        return self.objective.fit(self)

    @cached_property
    def train(self) -> float:
        """The student's training loss E_n, without the weight decay's penalty."""
        return self.fit.train

    @cached_property
    def neg_grad(self) -> Array:
        """The d × d negative gradient G = −∂E_n/∂A of the training loss in the student A."""
        return self.fit.neg_grad()

    @cached_property
    def neg_weight_grad(self) -> Array:
        """The negative gradient of half the training loss in the weights W, which is WG."""
        return self.fit.times_neg_grad(self.weights)

    @cached_property
    def velocity(self) -> Array:
        """The gradient flow's dW/dt at these weights, with the weight decay and the constraint."""
        return self.objective.constraint.velocity(self.weights, self.neg_weight_grad)

    @property
    def multiplier(self) -> float | Array:
        """The coefficient μ in the flow's velocity W(G − μ), where G is the negative gradient.

        It is the weight decay for free weights, and the Lagrange multiplier on the sphere.
        """
        constraint = self.objective.constraint
        if not isinstance(constraint, Sphere):
            return constraint.decay
        if self.has_weights:
            return constraint.multiplier(self.weights, self.neg_weight_grad)
        return float(np.vdot(self.neg_grad, self.student) / self.student.trace())

    @cached_property
    def size(self) -> float:
        """The student's trace tr A, which is the squared norm of its weights."""
        if self.has_weights:
            return float(self.objective.device.dot(self.weights, self.weights))
        return float(self.student.trace())

    @property
    def penalty(self) -> float:
        """The weight decay's term λ·tr A in the objective."""
        if not self.objective.decay:
            return 0.0
        return float((self.objective.constraint.decay * self._diagonal).sum())

    @property
    def _diagonal(self) -> Array:
        """The diagonal of the student A, computed without forming A if there are weights."""
        return (self.weights**2).sum(0) if self.has_weights else self.student.diagonal()

    def second_order(
        self, slopes: Array, second_derivatives: Array | float
    ) -> Callable[[Array], Array]:
        """Return the function that multiplies a direction by the training loss's Hessian here.

        The arguments are the first and second derivatives of each sample's loss in its prediction.
        Weight decay and constraints are left out: `Objective.hessian` adds them.
        """
        return self.objective.sensing.second_order(self.weights, slopes, second_derivatives)


class Objective:
    """The training loss plus weight decay, with its derivatives, for any sensing and any loss.

    The loss must be a mean over the samples. The methods take and return arrays of the objective's
    `device`.

    Args:
        instance: The data.
        decay: The weight decay λ.
        loss: Gives each sample's loss and its derivative, from the predictions and the labels.
        sensing: The sensing operator to use, if it is not the instance's own.
    """

    is_square = False  # whether the loss is the square loss
    few_units = False  # whether products go through the weights, and form no d × d matrix
    link_gain = 1.0  # the typical factor by which the sensing's link magnifies a small change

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
        """Return a copy of this objective that uses the fastest products with the data.

        Those products take a while to set up, so they suit a solver that takes many of them. If the
        sensing operator is on a GPU, the copy's arrays are moved there too.
        """
        other = copy.copy(self)
        other.products = self.fastest_products(self.sensing)
        other.device = device = other.products.device
        other.teacher, other.noise = device.put(self.teacher), device.put(self.noise)
        if isinstance(decay := self.constraint.decay, np.ndarray):
            other.constraint = Free(device.put(decay))
        vars(other).pop("data", None)  # so that the cached labels are made anew, on the device
        return other

    @cached_property
    def data(self) -> Batch:
        """The whole training set, as a batch."""
        return Batch(self.sensing, self.sensing.measure(self.teacher) + self.noise)

    @cached_property
    def teacher_size(self) -> float:
        """The population loss of the student A = 0."""
        return self.population_loss(self.teacher)

    @property
    def perfect_predictions(self) -> Array:
        """The predictions that fit the training set exactly."""
        return self.data.labels

    @property
    def noise_size(self) -> float:
        """The sum of the squares of the noise on the labels."""
        return float(np.vdot(self.instance.noise, self.instance.noise)) * self.link_gain**2

    def student_factor(self, weights: Array) -> Array:
        """Return F such that FᵀF is the student of these weights. For real signals, F = W."""
        return weights

    def population_of(self, point: Point) -> float:
        """Return the population loss of the student at a point."""
        return self.population_loss(point.difference)

    def output_size(self, weights: Array) -> float:
        """Return half the mean squared output, on fresh samples, of the student with `weights`."""
        return self.population_loss(weights.T @ weights)

    def probe(self) -> tuple[float, float, float]:
        """Measure four random symmetric matrices, and return three sums over them.

        They are the sums of half the mean squared output on the training set, of the population
        loss, and of the squared norm.
        """
        probes = np.random.default_rng(0).standard_normal((4, self.instance.d, self.instance.d))
        probes += probes.mT.copy()
        misfit = sum(half_square(self.sensing.measure(probe)) for probe in probes)
        population = sum(map(self.population_loss, probes))
        return misfit * self.link_gain**2, population, float(np.vdot(probes, probes))

    def at(self, weights: Array) -> Point:
        """Return the `Point` with these weights, which are not copied and so must not change."""
        return Point(self, self.device.put(weights))

    def factor_of(self, student: Array) -> Array:
        """Return weights W with WᵀW = `student`, with as many rows as its numerical rank."""
        values, vectors = np.linalg.eigh(student)
        return (vectors * np.sqrt(np.abs(values))).T[values >= 1e-12 * values[-1]]

    def top_of_curvature(self, measured: Array, slopes: Array) -> float | None:
        """Return an upper bound on the Hessian's top eigenvalue, or None if the sensing has none.

        The bound is the top eigenvalue of C − G, where C is the matrix
        `sensing.curvature(measured)` and G is the negative gradient in A. It leaves out weight
        decay.

        Args:
            measured: Each sample's prediction, times the second derivative of its loss.
            slopes: The first derivative of each sample's loss, which gives G.
        """
        if (curvature := self.sensing.curvature(measured)) is None:
            return None
        gradient = self.sensing.adjoint(slopes) if slopes.any() else 0.0
        return float(np.linalg.eigvalsh(curvature + gradient)[-1])

    def change_loss(self, weights: Array, move: Array) -> float:
        """Return the squared size of the student's change when the weights W move by V = `move`.

        The change is taken to first order, as WᵀV + VᵀW. Its squared size is the population loss of
        a student that differs from the teacher by that matrix.
        """
        half = weights.T @ move
        return self.population_loss(half + half.T)

    def distance(self, start: Point, end: Point) -> float:
        """Return the population loss that one student would have if the other were the teacher."""
        move = end.weights - start.weights
        return self.change_loss(start.weights + move / 2, move)

    def fit(self, point: Point) -> Fit:
        """Compute the training loss at a point, with the means to compute its gradient."""
        sensing, predictions, labels = self.sensing, point.predictions, self.data.labels
        values, slopes = self.loss(predictions, labels)
        neg_grad = cache(lambda: sensing.adjoint(-slopes))
        return Fit(
            train=float(values.sum()) / len(values),
            misfit=self.misfit(predictions),
            slope=self.slope_size(predictions, slopes),
            neg_grad=neg_grad,
            times_neg_grad=lambda rows: sensing.adjoint_product(rows, -slopes),
        )

    def misfit(self, predictions: Array) -> float:
        """Return half the mean squared distance of the predictions from those of a perfect fit."""
        return half_square(self.data.labels - predictions)

    def slopes(self, predictions: Array, labels: Array) -> Array:
        """Return the derivative of each sample's loss with respect to its prediction."""
        return self.loss(predictions, labels)[1]

    def slope_size(self, predictions: Array, slopes: Array) -> float:
        """Return the root mean square of the loss's `slopes`, weighted by their effect on W.

        A slope is the derivative of a sample's loss in its prediction. Its effect on the weights W
        is proportional to the square root of the prediction. So if no prediction is negative,
        samples with predictions below the mean count for less. A slope that grows as its prediction
        nears 0, as that of the amplitude loss does, then cannot dominate.
        """
        if predictions.min() < 0 or not predictions.any():
            return float(np.mean(slopes**2)) ** 0.5
        sizes = np.minimum(predictions / predictions.mean(), 1.0)
        return float(np.mean(sizes * slopes**2)) ** 0.5

    def gradient(self, weights: Array, batch: Batch) -> Array:
        """Return the gradient of half the objective in the weights W, on the samples of `batch`.

        That is W(λ − G), for the weight decay λ and the batch's negative gradient G in A.
        """
        sensing, labels = batch
        gradient = sensing.backpropagate(
            weights, lambda predictions: self.slopes(predictions, labels)
        )
        return gradient + self.decay * weights if self.decay else gradient

    def descend(self, weights: Array, rate: float, count: int) -> Array:
        """Return the weights after `count` steps of gradient descent on the whole training set."""
        for _ in range(count):
            weights = self.constraint.retract(weights - rate * self.gradient(weights, self.data))
        return weights

    def velocity(self, weights: Array, neg_grad: Array) -> Array:
        """Return the flow's dW/dt at `weights`, given the negative gradient G = −∂E_n/∂A there."""
        return self.constraint.velocity(weights, weights @ neg_grad)

    def velocity_near(self, point: Point, move: Array, rough: bool) -> Array:
        """Return the gradient flow's velocity dW/dt at the point's weights plus `move`.

        If `rough`, the gradient's change from the point may be computed in low precision.
        """
        weights, labels = point.weights + move, self.data.labels
        neg_weight_grad = self.sensing.backpropagate(
            weights, lambda predictions: -self.slopes(predictions, labels)
        )
        return self.constraint.velocity(weights, neg_weight_grad)

    def changes(self, weights: Array, neg_grad: Array, change: Array) -> tuple[Array, float]:
        """Return the changes in the negative gradient and in the training loss when A changes.

        The results may be computed in low precision.

        Args:
            weights: The weights W of the student A = WᵀW before the change.
            neg_grad: The negative gradient G = −∂E_n/∂A before the change.
            change: The matrix that is added to A.
        """
        here = self.at(weights)
        there = Point(self, None, here.student + change)
        return there.neg_grad - neg_grad, there.train - here.train

    def _secants(self, predictions: Array, nudge: Array | float) -> Array:
        """Return each sample's second derivative of the loss, by a central difference of slopes.

        The slopes are taken at predictions ± `nudge`. A NaN, from outside the loss's domain,
        becomes 0.
        """
        labels, nudge = self.data.labels, nudge + 1e-150
        above, below = (self._loss_anywhere(predictions + h, labels)[1] for h in (nudge, -nudge))
        return np.nan_to_num((above - below) / (2 * nudge))

    def second_derivatives(self, predictions: Array) -> Array | float:
        """Return the second derivative of each sample's loss with respect to its prediction.

        This class uses central differences. A subclass may return one number for all samples.
        """
        sizes = np.abs(predictions) + np.abs(self.perfect_predictions)
        return self._secants(predictions, 1e-6 * (sizes + 1e-3 * sizes.mean()))

    def largest_second_derivatives(self, start: Array) -> Array | float:
        """Return each sample's larger second derivative of the loss: at the start, or when fitted.

        `start` holds the initial student's predictions. Negative values are raised to 0. A kink in
        the loss counts as if it were rounded over a thousandth of the labels' size.
        """
        if self.is_square:
            return 1.0
        labels = self.perfect_predictions
        at_fit = self.second_derivatives(labels)
        if self.has_kink:
            at_fit = self._secants(labels, 1e-3 * float(np.abs(labels).mean()))
        return np.maximum(self.second_derivatives(start), at_fit).clip(0)

    @cached_property
    def has_kink(self) -> bool:
        """Whether the loss's derivative jumps where a prediction equals its label, as for |r|.

        Descent then never comes to rest, at any learning rate.
        """
        if self.is_square:
            return False
        labels = self.perfect_predictions
        size = float(np.abs(labels).mean())
        # Across a jump, the narrow difference quotient is 1,000 times the wide one. For a smooth
        # loss, the two are equal.
        narrow, wide = (np.median(self._secants(labels, share * size)) for share in (1e-12, 1e-9))
        return bool(narrow > 30 * wide > 0)

    def hessian(
        self, point: Point, second_derivatives: Array | float | None = None
    ) -> Callable[[Array], Array]:
        """Return the function that multiplies a direction, shaped like W, by the Hessian in W.

        The Hessian is that of half the objective. On the sphere it is the Riemannian Hessian.

        Args:
            point: The student at which the Hessian is taken.
            second_derivatives: Values to use for the second derivatives of the samples' losses, in
                place of those at the point.
        """
        weights, multiplier, tangent = point.weights, point.multiplier, self.constraint.tangent
        slopes = self.slopes(point.predictions, self.data.labels)
        loss_product = (
            self._loss_hessian(point, slopes)
            if second_derivatives is None
            else point.second_order(slopes, second_derivatives)
        )

        def product(direction: Array) -> Array:
            projected = tangent(weights, direction)
            return tangent(weights, loss_product(projected) + multiplier * projected)

        return product

    def _loss_hessian(self, point: Point, slopes: Array) -> Callable[[Array], Array]:
        """Return the function that multiplies by the Hessian of the training loss alone."""
        return point.second_order(slopes, self.second_derivatives(point.predictions))

    def gauss_newton(self, point: Point) -> tuple[Array, Array]:
        """Return rows J and numbers s for which Jᵀ·diag(s)·J is the Hessian's Gauss–Newton part.

        There is a row for each measurement, with a column for each weight.
        """
        rows = self.sensing.jacobian(point.weights).reshape(-1, point.weights.size)
        shares = np.full(point.predictions.shape, 2 / len(point.predictions))
        return rows, (shares * self.second_derivatives(point.predictions)).ravel()

    def sharpness_everywhere(self, batch: int) -> float | None:
        """Return a bound on the Hessian's top eigenvalue at any weights, or None if none is known.

        The bound must hold for batches of `batch` samples.
        """
        return None

    def is_above_tangent(self, point: Point) -> bool:
        """Return whether each sample's loss lies above its tangent at the point's prediction.

        That holds for a convex loss. It is tested on both sides of the prediction, at distances
        from 10⁻⁴ to 10⁴ times the labels' size.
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
    """Return each sample's square loss r²/2, and its derivative r = prediction − label."""
    return (predictions - labels) ** 2 / 2, predictions - labels


class SquareObjective(Objective):
    """The objective of the square loss, which is half the squared residual of each sample.

    The negative gradient G is then linear in the difference A* − A of teacher and student. Working
    from that difference saves products and avoids cancellation.
    """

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
