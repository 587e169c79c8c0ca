"""The evaluation of a user's observable plugin on the students that a run has recorded."""

import copy

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.settings import Training
from qsweep.model.instance import Instance
from qsweep.plugins import return_checks
from qsweep.plugins.plugin_registry import PluginUse


def observe(use: PluginUse, students: Array, instance: Instance, training: Training) -> Array:
    """Evaluate the observable plugin `use` on each of the recorded `students`.

    Return an array with one number, or one row, for each student. A student that is not finite gets
    NaN. The plugin sees a read-only `instance`, and takes its keyword arguments from `training`.
    """
    use, view = (
        PluginUse.of(use.plugin, training.observable_arguments),
        instance._view_for_plugins(),
    )
    finite = np.isfinite(students).all(axis=(1, 2))
    returned = [
        copy.deepcopy(use.call(student, view))
        for student in return_checks.read_only(students[finite])
    ]
    shape = return_checks.numbers(use, returned[0], "its value").shape if returned else ()
    if len(shape) > 1:
        raise use.fault(f"must return a number or a 1-D array, and returned the shape {shape}")
    values = np.full((len(students), *shape), np.nan)
    for k, value in zip(np.flatnonzero(finite), returned, strict=True):
        values[k] = return_checks.shaped(use, value, "as many values at each time", shape)
    return values
