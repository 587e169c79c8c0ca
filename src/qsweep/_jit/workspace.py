"""`Workspace`, in which computations of one shape share their arrays and kernel arguments."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from qsweep._jit.aligned_arrays import allocate

T = TypeVar("T")


class Workspace:
    """Arrays, and structures of arrays, that are built once and used by one computation at a time.

    `clear` sets all arrays to zero, as they were when they were allocated. So a computation cannot
    tell whether others have used the workspace before it.
    """

    def __init__(self) -> None:
        self._kept: dict[object, Any] = {}
        self._blocks: list[Any] = []

    def allocate(self, dtype: Any = float, /, **shapes: tuple[int, ...]) -> dict[str, Any]:
        """Return new zeroed arrays, as `aligned_arrays.allocate` does, which `clear` will reset.

        Call this only in a function that is given to `keep`, or the workspace would keep growing.
        """
        arrays = allocate(dtype, **shapes)
        self._blocks.append(next(iter(arrays.values())).base)
        return arrays

    def keep(self, key: object, build: Callable[[], T]) -> T:
        """Return what `build` returned when this hashable `key` was first asked for."""
        if key not in self._kept:
            self._kept[key] = build()
        kept: T = self._kept[key]
        return kept

    def zeros(self, name: str, shape: tuple[int, ...], dtype: Any = float) -> np.ndarray:
        """Return the array called `name`, which has this `shape` and `dtype`."""
        array: np.ndarray = self.keep(name, lambda: self.allocate(dtype, only=shape)["only"])
        return array

    def clear(self) -> None:
        """Set all arrays to zero, for the next computation."""
        for block in self._blocks:
            block.fill(0)
