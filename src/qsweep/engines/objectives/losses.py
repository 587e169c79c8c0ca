"""ℓ = (√ŷ − √y)²/2, with a negative label taken as 0.

ℓ = r²/(2·(c + |y|/ȳ)): the square loss, with less weight on large labels.
"""

from collections.abc import Callable

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.objectives.objective import Objective, Point, SquareObjective
from qsweep.engines.settings import AMPLITUDE, NORMALISED, Training
from qsweep.model.instance import Instance


def _roots(predictions: Array, labels: Array) -> tuple[Array, Array]:
    """Rounding may take a prediction to 0, where the slope is infinite and the gradient is not."""
    wanted = np.sqrt(np.maximum(labels, 0))
    return np.sqrt(np.maximum(predictions, 1e-30 * wanted**2 + 1e-300)), wanted


def _amplitude_loss(predictions: Array, labels: Array) -> tuple[Array, Array]:
    found, wanted = _roots(predictions, labels)
    return (found - wanted) ** 2 / 2, (found - wanted) / (2 * found)


class _Amplitude(Objective):
    def second_derivatives(self, predictions: Array) -> Array:
        found, wanted = _roots(predictions, self.data.labels)
        return wanted / found / found / found / 4

    def is_above_tangent(self, point: Point) -> bool:
        """It is convex wherever a network's predictions can be."""
        return True

    def sharpness_everywhere(self, batch: int) -> float:
        """A sample's loss is (‖Wx‖ − √y)²/2, whose curvature in Wx is at most 1."""
        inputs = self.sensing.inputs
        alone = np.vecdot(inputs, inputs).max() / batch if batch < len(inputs) else 0.0
        return float(np.linalg.eigvalsh(self.sensing.spread())[-1] + alone) / 2 + self.decay


def amplitude_objective(instance: Instance, training: Training) -> Objective:
    return _Amplitude(instance, training.weight_decay, _amplitude_loss)


def _label_weights(instance: Instance, training: Training) -> Callable[[Array], Array]:
    """Return the function that gives each label y its weight 1/(c + |y|/ȳ)."""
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


# The objective of each built-in loss but the square loss, by the value of the setting `loss`.
OBJECTIVES = {NORMALISED: normalised_objective, AMPLITUDE: amplitude_objective}
