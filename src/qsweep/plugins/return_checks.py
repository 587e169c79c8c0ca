"""Checking the arrays that a piece returns."""

import reprlib

import numpy as np
from numpy.typing import NDArray

from qsweep.plugins.plugin_registry import PluginUse


def _described(value: object) -> str:
    return f"the shape {value.shape}" if isinstance(value, np.ndarray) else reprlib.repr(value)


def numbers(use: PluginUse, value: object, what: str) -> NDArray[np.generic]:
    """As an array of real numbers, in their own type."""
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or np.ma.is_masked(value):
        raise use.fault(f"must return {what} in real numbers, and returned {reprlib.repr(value)}")
    return array


def shaped(use: PluginUse, value: object, what: str, shape: tuple[int, ...]) -> NDArray[np.float64]:
    """`what` names the shape in letters, as "d × d"."""
    array = numbers(use, value, what)
    if array.shape != shape:
        raise use.fault(
            f"must return {what}, here of shape {shape}, and returned {_described(value)}"
        )
    return array.astype(np.float64, order="C", copy=False)


def finite(use: PluginUse, value: object, what: str, shape: tuple[int, ...]) -> NDArray[np.float64]:
    """As `shaped`, and a copy, since the piece may keep the array."""
    array = shaped(use, value, what, shape).copy()
    if not np.isfinite(array).all():
        raise use.fault(f"returned NaN or infinite values in {what}")
    return array


def read_only(array: NDArray[np.generic]) -> NDArray[np.float64]:
    """A view for a piece, whose writing to it is then an error with a line number."""
    view: NDArray[np.float64] = array.view()  # type: ignore[assignment]
    view.flags.writeable = False
    return view
