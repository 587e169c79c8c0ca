"""A user's observables, taken from the students that a run has recorded."""

import copy

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.settings import Training
from qsweep.model.instance import Instance
from qsweep.plugins import return_checks
from qsweep.plugins.plugin_registry import PluginUse


def observe(use: PluginUse, students: Array, instance: Instance, training: Training) -> Array:
    """A number for each student, or a row. That of a student that has diverged is NaN."""
    use, shown = (
        PluginUse.of(use.plugin, training.observable_arguments),
        instance._view_for_plugins(),
    )
    sound = np.isfinite(students).all(axis=(1, 2))
    found = [
        copy.deepcopy(use.call(student, shown))
        for student in return_checks.read_only(students[sound])
    ]
    shape = return_checks.numbers(use, found[0], "its value").shape if found else ()
    if len(shape) > 1:
        raise use.fault(f"must return a number or a 1-D array, and returned the shape {shape}")
    values = np.full((len(students), *shape), np.nan)
    for k, value in zip(np.flatnonzero(sound), found, strict=True):
        values[k] = return_checks.shaped(use, value, "as many values at each time", shape)
    return values
