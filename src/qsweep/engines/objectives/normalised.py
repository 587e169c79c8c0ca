"""ℓ = r²/(2·(c + |y|/ȳ)): the square loss, with less weight on large labels."""

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.objectives.objective import Objective, SquareObjective
from qsweep.engines.settings import Training
from qsweep.model.instance import Instance


def objective(instance: Instance, training: Training) -> Objective:
    """Where a sample can carry its own weight, this is a square objective, with all its kernels."""
    labels = instance.labels
    usual = float(np.abs(labels).mean()) or 1.0  # ȳ

    def weights(labels: Array) -> Array:
        return 1 / (training.loss_offset + np.abs(labels) / usual)

    def loss(predictions: Array, labels: Array) -> tuple[Array, Array]:
        slopes = weights(labels) * (predictions - labels)
        return slopes * (predictions - labels) / 2, slopes

    if instance._ensemble.operator.degree and not training.online:
        return SquareObjective(instance._weighted(weights(labels)), training.weight_decay)
    return Objective(instance, training.weight_decay, loss)
