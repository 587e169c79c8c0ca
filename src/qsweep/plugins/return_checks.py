"""Checking the arrays that a plugin returns, and protecting those that it is given."""

import reprlib

import numpy as np
from numpy.typing import NDArray

from qsweep.plugins.plugin_registry import PluginUse


def _described(value: object) -> str:
    return f"the shape {value.shape}" if isinstance(value, np.ndarray) else reprlib.repr(value)


def numbers(use: PluginUse, value: object, what: str, method: str = "") -> NDArray[np.generic]:
    """Return a plugin's result as an array in its own dtype, or raise an error if it is not real.

    `what` describes the expected result in the error message, which names the line of a sensing's
    `method` if one is given.
    """
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or np.ma.is_masked(value):
        problem = f"must return {what} in real numbers, and returned {reprlib.repr(value)}"
        raise use.fault(problem, use.place_of(method))
    return array


def shaped(
    use: PluginUse, value: object, what: str, shape: tuple[int, ...], method: str = ""
) -> NDArray[np.float64]:
    """Return a plugin's result as a C-ordered float64 array, or raise an error for a wrong shape.

    `what` describes the expected shape in the error message, as in "d × d". The message names the
    line of a sensing's `method` if one is given.
    """
    array = numbers(use, value, what, method)
    if array.shape != shape:
        raise use.fault(
            f"must return {what}, here of shape {shape}, and returned {_described(value)}",
            use.place_of(method),
        )
    return array.astype(np.float64, order="C", copy=False)


def finite(use: PluginUse, value: object, what: str, shape: tuple[int, ...]) -> NDArray[np.float64]:
    """Return a float64 copy of a plugin's result, after checking its shape and that it is finite.

    It is a copy because the plugin may keep the array and change it. `what` describes the expected
    result in error messages.
    """
    array = shaped(use, value, what, shape).copy()
    if not np.isfinite(array).all():
        raise use.fault(f"returned NaN or infinite values in {what}")
    return array


def read_only(array: NDArray[np.generic]) -> NDArray[np.float64]:
    """Return a read-only view of an array, so that a plugin that writes to it gets an error."""
    view: NDArray[np.float64] = array.view()  # type: ignore[assignment]
    view.flags.writeable = False
    return view
