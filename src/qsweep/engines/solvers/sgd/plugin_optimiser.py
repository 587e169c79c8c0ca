"""The solver for an optimiser plugin: a user's function that takes one step on a batch."""

import json
from collections.abc import Mapping

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.solvers.base_solver import State, plugin_of
from qsweep.engines.solvers.sgd.optimisers import Stepper
from qsweep.engines.state.training_task import Task
from qsweep.model import sampling
from qsweep.plugins import return_checks
from qsweep.plugins.plugin_registry import FAILURES

# The types of Python number that a plugin may keep in its state, by name.
_NUMBER_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex)}


class PluginOptimiser(Stepper):
    """The solver that calls a user's optimiser for each step, and checkpoints its state."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._use, settings = plugin_of(task)
        self._update_rule, self._keywords = self._use.plugin.target, self._use.keywords | settings
        self._rng = sampling.solver_stream(task.instance._ensemble, task.instance._seed)
        self._plugin_state: dict[str, object] = {}

    def step(self, weights: Array, gradient: Array) -> Array:
        try:
            new_weights = self._update_rule(
                weights, gradient, self._plugin_state, self._rng, **self._keywords
            )
        except FAILURES as error:
            raise self._use.blame(error) from error
        if type(new_weights) is np.ndarray and (new_weights.shape, new_weights.dtype) == (
            weights.shape,
            float,
        ):
            return new_weights
        return return_checks.shaped(
            self._use, new_weights, "the next weights, m × d", weights.shape
        )

    def state(self) -> State:
        """Return the arrays for a checkpoint, including the entries of the plugin's `state` dict.

        Entry k is saved as the array `own_k`. The array `own` holds JSON text with each entry's
        name and type, and the state of the plugin's random generator. Writing into these arrays
        would not restore the plugin, so this class has its own `restore`.
        """
        entries, arrays = [], {}
        for k, (name, value) in enumerate(self._plugin_state.items()):
            kind = type(value).__name__
            supported = kind in _NUMBER_TYPES or isinstance(value, np.ndarray | np.generic)
            if not (supported and isinstance(name, str | int)) or np.asarray(value).dtype.hasobject:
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
        self._plugin_state.clear()
        for k, (name, kind) in enumerate(entries):
            array = saved[f"own_{k}"].copy(order="K")
            number = array[()] if kind == "scalar" else array
            self._plugin_state[name] = array.item() if kind in _NUMBER_TYPES else number
