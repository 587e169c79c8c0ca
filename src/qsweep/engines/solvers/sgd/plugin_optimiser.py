"""The solver that takes the steps of a user's optimiser."""

import json
from collections.abc import Mapping

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.solvers.base_solver import State, plugin_of
from qsweep.engines.solvers.sgd.optimisers import Stepper
from qsweep.engines.state.task import Task
from qsweep.model import sampling
from qsweep.plugins import return_checks
from qsweep.plugins.plugin_registry import FAILURES

_NUMBERS = {kind.__name__: kind for kind in (bool, int, float, complex)}


class PluginOptimiser(Stepper):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._use, shared = plugin_of(task)
        self._rule, self._keys = self._use.plugin.target, self._use.keywords | shared
        self._rng = sampling.method_stream(task.instance._ensemble, task.instance._seed)
        self._own: dict[str, object] = {}

    def step(self, weights: Array, gradient: Array) -> Array:
        try:
            moved = self._rule(weights, gradient, self._own, self._rng, **self._keys)
        except FAILURES as error:
            raise self._use.blame(error) from error
        if type(moved) is np.ndarray and (moved.shape, moved.dtype) == (weights.shape, float):
            return moved
        return return_checks.shaped(self._use, moved, "the next weights, m × d", weights.shape)

    def state(self) -> State:
        """Copies, with a list of each entry's name and type, and the generator's state."""
        entries, arrays = [], {}
        for k, (name, value) in enumerate(self._own.items()):
            kind = type(value).__name__
            known = kind in _NUMBERS or isinstance(value, np.ndarray | np.generic)
            if not (known and isinstance(name, str | int)) or np.asarray(value).dtype.hasobject:
                raise self._use.fault(
                    f"may keep only arrays and numbers; state[{name!r}] is {kind}"
                )
            entries.append([name, "scalar" if isinstance(value, np.generic) else kind])
            arrays[f"own_{k}"] = np.asarray(value)
        listing = json.dumps([entries, self._rng.bit_generator.state])
        return super().state() | arrays | {"own": np.array(listing)}

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        for name, array in super().state().items():
            array[...] = saved[name]
        entries, self._rng.bit_generator.state = json.loads(str(saved["own"]))
        self._own.clear()
        for k, (name, kind) in enumerate(entries):
            array = saved[f"own_{k}"].copy(order="K")
            number = array[()] if kind == "scalar" else array
            self._own[name] = array.item() if kind in _NUMBERS else number
