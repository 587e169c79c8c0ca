"""Arrays in the compact form in which the page carries them. `unpack` in page.js reverses it."""

import base64
import gzip

import numpy as np
from numpy.typing import ArrayLike

# The JavaScript class of each type of array.
_CLASSES = {"u1": "Uint8Array", "u2": "Uint16Array", "u4": "Uint32Array"}
_CLASSES |= {"i8": "BigInt64Array", "f8": "Float64Array"}


def compressed(data: bytes) -> str:
    """Return bytes as gzip in base64, which needs no escaping in HTML."""
    return base64.b64encode(gzip.compress(data, compresslevel=4, mtime=0)).decode()


class PackedArrays:
    """A collection of named arrays, laid end to end.

    Each array is stored as all its numbers' first bytes, then all their second bytes, and so on.
    Like bytes are then neighbours, and compress far better.

    Attributes:
        index: For each array's name: its JavaScript class, its length, where its bytes begin, and
            whether it holds a curve.
    """

    def __init__(self) -> None:
        self.index: dict[str, tuple[str, int, int, bool]] = {}
        self._bytes = bytearray()

    def add(self, name: str, values: ArrayLike, kind: str = "f8", is_curve: bool = False) -> None:
        """Add an array exactly, as the little-endian NumPy type `kind`."""
        array = np.ascontiguousarray(values, f"<{kind}")
        self.index[name] = _CLASSES[kind], len(array), len(self._bytes), is_curve
        self._bytes += array.view(np.uint8).reshape(-1, array.itemsize).T.tobytes()

    def add_curve(self, name: str, values: ArrayLike) -> None:
        """Add the points of curves, to within 0.4%, which is finer than a plot can show.

        Each number is rounded to the upper half of a float32, and is stored as its difference from
        the number before. The sign of a difference goes into its lowest bit.
        """
        with np.errstate(over="ignore"):
            bits = np.asarray(values, np.float32).view(np.uint32)
        halves = ((bits + 0x8000) >> 16).astype(np.int16)
        steps = np.diff(halves, prepend=0).astype(np.int16)
        self.add(name, ((steps << 1) ^ (steps >> 15)).view(np.uint16), "u2", is_curve=True)

    def encoded(self) -> str:
        """Return all the arrays as one compressed text."""
        return compressed(bytes(self._bytes))
