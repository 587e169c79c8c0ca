"""The objectives of the built-in losses other than the square loss.

For a sample with the label y and the prediction ŷ:

- The amplitude loss is (√ŷ − √y)²/2, with a negative label taken as 0.
- The normalised loss is (ŷ − y)²/(2·(c + |y|/ȳ)), which puts less weight on large labels. Here c is
  the setting `loss_offset`, and ȳ is the mean of |y| over the training set.
"""

from collections.abc import Callable

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.objectives.objective import Objective, Point, SquareObjective
from qsweep.engines.settings import AMPLITUDE, NORMALISED, Training
from qsweep.model.instance import Instance


def _roots(predictions: Array, labels: Array) -> tuple[Array, Array]:
    """Return the square roots of the predictions and of the labels, for the amplitude loss.

    Negative labels count as 0. Predictions are kept slightly above 0: rounding may take one to 0,
    where the loss's derivative is infinite although its gradient in the weights is finite.
    """
    label_roots = np.sqrt(np.maximum(labels, 0))
    return np.sqrt(np.maximum(predictions, 1e-30 * label_roots**2 + 1e-300)), label_roots


def _amplitude_loss(predictions: Array, labels: Array) -> tuple[Array, Array]:
    """Return each sample's loss (√ŷ − √y)²/2, and its derivative in the prediction ŷ."""
    roots, label_roots = _roots(predictions, labels)
    return (roots - label_roots) ** 2 / 2, (roots - label_roots) / (2 * roots)


class _Amplitude(Objective):
    """The objective of the amplitude loss (√ŷ − √y)²/2, for predictions ŷ and labels y."""

    def misfit(self, predictions: Array) -> float:
        """A prediction of 0 fits a negative label perfectly, since such a label counts as 0."""
        return float(np.mean((np.maximum(self.data.labels, 0) - predictions) ** 2)) / 2

    def second_derivatives(self, predictions: Array) -> Array:
        roots, label_roots = _roots(predictions, self.data.labels)
        return label_roots / roots / roots / roots / 4

    def is_above_tangent(self, point: Point) -> bool:
        """Return True: the amplitude loss is convex in predictions, which are never negative."""
        return True

    def sharpness_everywhere(self, batch: int) -> float:
        """Return a bound on the Hessian's top eigenvalue at any weights, for batches of this size.

        A sample's loss is (‖Wx‖ − √y)²/2, whose curvature in Wx is at most 1. So the bound follows
        from the top eigenvalue of the inputs' second moment. A batch that is smaller than the
        training set adds the largest ‖x‖², divided by the batch's size.
        """
        inputs = self.sensing.inputs
        one_sample = np.vecdot(inputs, inputs).max() / batch if batch < len(inputs) else 0.0
        return float(np.linalg.eigvalsh(self.sensing.spread())[-1] + one_sample) / 2 + self.decay


def amplitude_objective(instance: Instance, training: Training) -> Objective:
    """Build the objective of the amplitude loss, with the weight decay of `training`."""
    return _Amplitude(instance, training.weight_decay, _amplitude_loss)


def _label_weights(instance: Instance, training: Training) -> Callable[[Array], Array]:
    """Return the function that gives each label y its weight 1/(c + |y|/ȳ) in the normalised loss.

    c is the setting `loss_offset`, and ȳ is the mean of |y| over the instance's labels.
    """
    mean_size = float(np.abs(instance.labels).mean()) or 1.0
    return lambda labels: 1 / (training.loss_offset + np.abs(labels) / mean_size)


def normalised_objective(instance: Instance, training: Training) -> Objective:
    """Build the objective of the normalised loss, for any sensing and for fresh samples.

    Args:
        instance: The data.
        training: The settings, for the offset c and the weight decay.
    """
    weights = _label_weights(instance, training)

    def loss(predictions: Array, labels: Array) -> tuple[Array, Array]:
        slopes = weights(labels) * (predictions - labels)
        return slopes * (predictions - labels) / 2, slopes

    return Objective(instance, training.weight_decay, loss)


def reweighted_objective(instance: Instance, training: Training) -> Objective:
    """Build the normalised loss as a square loss on rescaled samples, which the kernels cover.

    Args:
        instance: The data.
        training: The settings, for the offset c and the weight decay.
    """
    weights = _label_weights(instance, training)(instance.labels)
    return SquareObjective(instance._weighted(weights), training.weight_decay)


# The function that builds the objective for each value of the setting `loss`, except `square`.
OBJECTIVES = {NORMALISED: normalised_objective, AMPLITUDE: amplitude_objective}
