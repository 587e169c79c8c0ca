"""The objective of a loss that couples the measurements of each sample.

That happens under a sensing with a link, and under a user's loss on samples with many outputs. The
link is treated as a part of the loss, so "predictions" are the scores that go into the link, and
"slopes" are derivatives in those scores. The second derivative of a sample's loss is then a matrix,
whose products are taken as differences of the slopes.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.objectives.objective import Loss, Objective, Point
from qsweep.engines.objectives.structured_objective import StructuredObjective
from qsweep.model.population_losses import half_square
from qsweep.model.sensing import Sensing

# The number of power iterations for each sample's largest second derivative. It is a heuristic: the
# result only sets scales and first guesses.
_ITERATIONS = 12


def _through_link(loss: Loss, sensing: Sensing) -> Loss:
    """Return a loss on the sensing's outputs as a loss on its scores."""

    def linked(scores: Array, labels: Array) -> tuple[Array, Array]:
        values, slopes = loss(sensing.link(scores), labels)
        return values, sensing.link_adjoint(scores, slopes)

    return linked


def _norms(arrays: Array) -> Array:
    """Return the norm of each sample's array, with axes of length 1 in place of the array's."""
    return np.sqrt((arrays**2).sum(axis=tuple(range(1, arrays.ndim)), keepdims=True))


class CoupledObjective(StructuredObjective):
    """The objective in which a sample's loss is any function of all of its scores.

    Its arguments are those of `StructuredObjective`.
    """

    def __init__(self, plain: Objective, few_units: bool) -> None:
        super().__init__(plain, few_units)
        self.is_square, self._fitted = False, self.instance._scores
        self.loss = _through_link(self.loss, self.sensing)
        self._loss_anywhere = _through_link(self._loss_anywhere, self.sensing)
        self._signs = np.random.default_rng(0).choice([-1.0, 1.0], self._fitted.shape)

    @property
    def perfect_predictions(self) -> Array:
        return self._fitted

    @cached_property
    def link_gain(self) -> float:  # type: ignore[override]
        """The typical factor by which the link magnifies a small change in the teacher's scores."""
        nudge = 1e-6 * self._signs * (self._fitted if self._fitted.any() else 1.0)
        change = self.sensing.link(self._fitted + nudge) - self.data.labels
        return (half_square(change) / half_square(nudge)) ** 0.5 or 1.0

    def misfit(self, predictions: Array) -> float:
        return half_square(self.data.labels - self.sensing.link(predictions))

    def slopes(self, predictions: Array, labels: Array) -> Array:
        return self.loss(predictions, labels)[1]

    def slope_size(self, predictions: Array, slopes: Array) -> float:
        return float(np.mean(slopes**2)) ** 0.5 / self.link_gain

    def _response(self, predictions: Array, changes: Array, nudge: Array | float) -> Array:
        """Return the product of each sample's second derivative with its `changes` of the scores.

        It is a central difference of the slopes, over a step whose norm is `nudge`.
        """
        step = (nudge + 1e-150) / np.where(norms := _norms(changes), norms, 1.0)
        above, below = (
            self._loss_anywhere(predictions + h * changes, self.data.labels)[1]
            for h in (step, -step)
        )
        return np.nan_to_num((above - below) / (2 * step))

    def _nudges(self, predictions: Array) -> Array:
        """Return, for each sample, the norm of a step that suits differences at `predictions`."""
        sizes = _norms(predictions) + _norms(self._fitted)
        return 1e-6 * (sizes + 1e-3 * sizes.mean())

    def _secants(self, predictions: Array, nudge: Array | float) -> Array:
        """Return the norm of each sample's second derivative, by power iteration."""
        direction = self._signs * np.random.default_rng(0).uniform(1, 2, self._signs.shape)
        for _ in range(_ITERATIONS if self.sensing.shape else 1):
            direction = direction / np.where(norms := _norms(direction), norms, 1.0)
            direction = self._response(predictions, direction, nudge)
        return _norms(direction)

    def second_derivatives(self, predictions: Array) -> Array:
        """Return the norm of each sample's second derivative, which bounds it in any direction."""
        return self._secants(predictions, self._nudges(predictions))

    def _loss_hessian(self, point: Point, slopes: Array) -> Callable[[Array], Array]:
        sensing, weights, predictions = self.sensing, point.weights, point.predictions
        times_gradient, nudges = sensing.times_adjoint(slopes), self._nudges(predictions)

        def product(direction: Array) -> Array:
            changes = 2 * sensing.measure_product(weights, direction)
            responses = self._response(predictions, changes, nudges)
            return times_gradient(direction) + sensing.adjoint_product(weights, responses)

        return product

    def gauss_newton(self, point: Point) -> tuple[Array, Array]:
        """Return the rows of `Objective.gauss_newton`, in each sample's own eigenbasis."""
        predictions, n, size = point.predictions, self.instance.n, point.weights.size
        count, nudges = predictions.size // n, self._nudges(predictions)
        units = np.eye(count).reshape(count, 1, *self.sensing.shape)
        columns = [self._response(predictions, unit, nudges).reshape(n, count) for unit in units]
        blocks = np.stack(columns, axis=2)
        values, vectors = np.linalg.eigh((blocks + blocks.mT) / 2)
        rows = vectors.mT @ self.sensing.jacobian(point.weights).reshape(n, count, size)
        return rows.reshape(-1, size), (2 / n) * values.ravel()

    def is_above_tangent(self, point: Point) -> bool:
        """Return False: a link makes the loss non-convex, and a coupled loss cannot be tested."""
        return False
