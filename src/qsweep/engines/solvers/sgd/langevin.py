"""SGD at a temperature T: each step adds √(2ηT) times standard normals to the weights."""

import math

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.solvers.base_solver import State
from qsweep.engines.solvers.sgd.optimisers import RESTLESS, Sgd
from qsweep.engines.state.task import Task
from qsweep.model import sampling

_AT_ONCE = 2**14  # numbers. It decides the noise, so it can never change


class Langevin(Sgd):
    """The noise of any step can be drawn without that of the ones before."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._count, self.standstill = np.zeros(1, np.int64), RESTLESS
        self._at_once, self._part = max(_AT_ONCE // task.weights.size, 1), -1

    def state(self) -> State:
        return super().state() | {"count": self._count}

    def step(self, weights: Array, gradient: Array) -> Array:
        task, (part, k) = self.task, divmod(int(self._count[0]), self._at_once)
        if part != self._part:
            stream = sampling.method_stream(task.instance._ensemble, task.instance._seed, part)
            size = math.sqrt(2 * task.rate * task.training.temperature)
            self._part, self._kicks = part, stream.normal(0, size, (self._at_once, *weights.shape))
        self._count += 1
        return super().step(weights, gradient) + self._kicks[k]
