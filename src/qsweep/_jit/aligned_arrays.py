"""Arrays for kernels. Sizes are padded with zeros to multiples of 4, which changes no result and
spares the kernels their remainders."""

import ctypes
import functools
import itertools
import math
from typing import Any

import numpy as np

from qsweep._util.machine import require_memory


def padded(size: int, unit: int = 4) -> int:
    return -(-size // unit) * unit


@functools.lru_cache(maxsize=4096)
def _offsets(shapes: tuple[tuple[int, ...], ...], kind: type) -> list[int]:
    size = np.dtype(kind).itemsize
    offsets = [0, *itertools.accumulate(padded(size * math.prod(shape), 64) for shape in shapes)]
    require_memory(offsets[-1], "this run")
    return offsets


def allocate(kind: type = float, /, **shapes: tuple[int, ...]) -> dict[str, Any]:
    """Zeroed arrays by name, each starting on a cache line. `Any` lets a call unpack them."""
    offsets = _offsets(tuple(shapes.values()), kind)
    block = np.zeros(offsets[-1] + 64, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(block.data)) % 64
    return {
        name: np.ndarray(shape, kind, block, start + offset)
        for (name, shape), offset in zip(shapes.items(), offsets, strict=False)
    }
