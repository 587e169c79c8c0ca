"""SGD with momentum, and Adam."""

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.solvers.base_solver import State
from qsweep.engines.solvers.sgd.stepper import Stepper
from qsweep.engines.state.stopping import Standstill
from qsweep.engines.state.task import Task

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
RESTLESS = Standstill(overfits=False, stalls=False)  # Adam's steps do not shrink with the gradient


class Sgd(Stepper):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._push = np.zeros(task.weights.shape)

    def state(self) -> State:
        return super().state() | {"push": self._push}

    def step(self, weights: Array, gradient: Array) -> Array:
        self._push *= self.task.training.momentum
        self._push += gradient
        return weights - self.task.rate * self._push


class Adam(Stepper):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._mean, self._square = np.zeros((2, *task.weights.shape))
        self._count, self.standstill = np.zeros(1), RESTLESS

    def state(self) -> State:
        return super().state() | {"mean": self._mean, "square": self._square, "count": self._count}

    def step(self, weights: Array, gradient: Array) -> Array:
        self._count += 1
        self._mean += (1 - BETA_1) * (gradient - self._mean)
        self._square += (1 - BETA_2) * (gradient * gradient - self._square)
        size = np.sqrt(self._square / (1 - BETA_2 ** self._count[0])) + EPSILON
        return weights - self.task.rate / (1 - BETA_1 ** self._count[0]) * self._mean / size
