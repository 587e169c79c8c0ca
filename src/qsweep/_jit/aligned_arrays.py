"""Allocation of arrays for compiled kernels, aligned to cache lines.

Callers pad each dimension with zeros to a multiple of 4. The padding changes no result, and lets
vectorised loops run without code for a remainder.
"""

import ctypes
import functools
import itertools
import math
from typing import Any

import numpy as np

from qsweep._util.cores_and_memory import require_memory


def padded(size: int, unit: int = 4) -> int:
    """Return `size` rounded up to a multiple of `unit`."""
    return -(-size // unit) * unit


@functools.lru_cache(maxsize=4096)
def _offsets(shapes: tuple[tuple[int, ...], ...], dtype: Any) -> list[int]:
    """Return the byte offsets of arrays of these shapes within one block, and last its total size.

    Each offset is a multiple of 64. Raise an error if the block would not fit in memory.
    """
    item_size = np.dtype(dtype).itemsize
    offsets = [
        0,
        *itertools.accumulate(padded(item_size * math.prod(shape), 64) for shape in shapes),
    ]
    require_memory(offsets[-1], "this run")
    return offsets


def allocate(dtype: Any = float, /, **shapes: tuple[int, ...]) -> dict[str, Any]:
    """Return a zeroed array of this `dtype` for each keyword, whose value is the array's shape.

    The arrays share one block of memory, and each starts on a 64-byte cache line. They are typed as
    `Any`, so that the dictionary can be unpacked into a call with fields of other types.
    """
    offsets = _offsets(tuple(shapes.values()), dtype)
    block = np.zeros(offsets[-1] + 64, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(block.data)) % 64
    return {
        name: np.ndarray(shape, dtype, block, start + offset)
        for (name, shape), offset in zip(shapes.items(), offsets, strict=False)
    }
