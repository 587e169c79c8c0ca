"""An operator and a method that live outside the package."""

from typing import NamedTuple

import numpy as np

from qsweep._jit.compiler import helper
from qsweep.engines.course import Method
from qsweep.engines.landscape import Landscape
from qsweep.model.sensing import Sensing


class Bilinear(Sensing):
    """M = (xzᵀ + zxᵀ)/2, where z is the input of the sample before."""

    compiled = "toys:CompiledBilinear"

    def measure(self, matrix):
        earlier = np.roll(self.inputs, 1, axis=0)
        return np.einsum("ki,ij,kj->k", self.inputs, (matrix + matrix.T) / 2, earlier)

    def adjoint(self, values):
        half = (self.inputs.T * values) @ np.roll(self.inputs, 1, axis=0) / (2 * len(values))
        return half + half.T

    def population_loss(self, difference):
        return float(np.vdot(difference, difference) / 2)


class CompiledBilinear(NamedTuple):
    matrices: np.ndarray

    @classmethod
    def build(cls, instance, width):
        outer = instance.inputs[:, :, None] * np.roll(instance.inputs, 1, axis=0)[:, None, :]
        return cls(np.ascontiguousarray((outer + outer.mT) / 2))

    @helper
    def measure(self, matrix, out):
        for k, i, j in np.ndindex(self.matrices.shape):
            out[k] += self.matrices[k, i, j] * matrix[i, j]

    @helper
    def adjoint(self, values, out):
        for i, j in np.ndindex(out.shape):
            out[i, j] = 0.0
        for k, i, j in np.ndindex(self.matrices.shape):
            out[i, j] += values[k] * self.matrices[k, i, j] / len(self.matrices)

    @helper
    def population_loss(self, difference):
        total = 0.0
        for i, j in np.ndindex(difference.shape):
            total += difference[i, j] ** 2 / 2
        return total


class HeavyBall(Method):
    """Descent with a momentum of ½, in plain NumPy."""

    def __init__(self, setting):
        super().__init__(setting)
        self.push, self.steps = np.zeros_like(setting.weights), np.zeros(1, int)

    def state(self):
        return {"push": self.push, "steps": self.steps}

    def advance(self):
        setting = self.setting
        weights, sensing, labels = (
            setting.weights,
            setting.instance.operator,
            setting.instance.labels,
        )
        stop = min(setting.next_sample, setting.max_steps)
        for _ in range(stop - self.steps[0]):
            descent = sensing.adjoint(labels - sensing.measure(weights.T @ weights))
            self.push[:] = self.push / 2 + weights @ descent
            weights += setting.rate * self.push
        self.steps[0], setting.time = stop, stop * setting.rate
        return setting.review() or ("unfinished" if stop == setting.max_steps else None)


class OneStep(Method):
    """One step of descent in each call, with no budget of its own."""

    def advance(self):
        setting, instance = self.setting, self.setting.instance
        residuals = instance.labels - instance.operator.measure(setting.weights.T @ setting.weights)
        setting.weights += setting.rate * setting.weights @ instance.operator.adjoint(residuals)
        setting.time += setting.rate
        return setting.review()


class OnLandscape(Method):
    def __init__(self, setting):
        super().__init__(setting)
        self.landscape = Landscape(setting)

    def advance(self):
        self.setting.weights += self.setting.rate * self.landscape.here().velocity
        self.setting.time += self.setting.rate
        self.landscape.record(self.landscape.here())
