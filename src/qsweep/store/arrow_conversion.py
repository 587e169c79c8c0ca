"""Conversion between Arrow arrays and NumPy arrays through their raw memory buffers.

pyarrow's own converters import pandas, which takes twice as long to import as NumPy and pyarrow
together. These functions spare every job and every start of Snakemake that delay.
"""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def _offsets(parts: Sequence[Sized]) -> pa.Buffer:
    """Return Arrow's offsets buffer for lists or strings: 0, then their cumulative lengths."""
    return pa.py_buffer(np.cumsum([0, *map(len, parts)], dtype=np.int32))


def to_arrow(values: Any, kind: pa.DataType) -> pa.Array:
    """Convert a NumPy array or a sequence to an Arrow array, with a null for each None.

    Args:
        values: The values of one column.
        kind: The Arrow type of the column: int64, float64, bool, string or list of float64.
    """
    validity = None
    if not isinstance(values, np.ndarray):
        present = [value is not None for value in values]
        validity = pa.py_buffer(np.packbits(present, bitorder="little"))
        blank: Any = [] if pa.types.is_list(kind) else "" if pa.types.is_string(kind) else 0
        values = [blank if value is None else value for value in values]
    if pa.types.is_list(kind):
        items = [to_arrow(np.concatenate(values), kind.value_type)]
        buffers = [validity, _offsets(values)]
        return pa.Array.from_buffers(kind, len(values), buffers, children=items)
    if pa.types.is_string(kind):
        texts = [value.encode(errors="replace") for value in values]
        buffers = [validity, _offsets(texts), pa.py_buffer(b"".join(texts))]
        return pa.Array.from_buffers(kind, len(values), buffers)
    if pa.types.is_boolean(kind):
        bits = pa.py_buffer(np.packbits(values, bitorder="little"))
        return pa.Array.from_buffers(kind, len(values), [validity, bits])
    data = np.ascontiguousarray(values, np.int64 if pa.types.is_integer(kind) else np.float64)
    return pa.Array.from_buffers(kind, len(data), [validity, pa.py_buffer(data)])


def nan_to_null(values: NDArray[np.float64]) -> pa.Array:
    """Convert a NumPy array of float64 to an Arrow array, with a null for each NaN."""
    validity = pa.py_buffer(np.packbits(~np.isnan(values), bitorder="little"))
    return pa.Array.from_buffers(pa.float64(), len(values), [validity, pa.py_buffer(values.copy())])


def _to_numpy(column: pa.ChunkedArray, kind: type) -> NDArray[Any]:
    """Copy an Arrow column of 8-byte numbers into one NumPy array of the dtype `kind`."""
    chunks: list[np.ndarray] = [
        np.frombuffer(chunk.buffers()[1], kind, len(chunk), 8 * chunk.offset)
        for chunk in column.chunks
        if len(chunk)
    ]
    return np.concatenate([np.zeros(0, kind), *chunks])


def to_integers(column: pa.ChunkedArray) -> NDArray[np.int64]:
    """Convert an Arrow column of int64, which must have no nulls, to a NumPy array."""
    return _to_numpy(column, np.int64)


def to_reals(column: pa.ChunkedArray) -> NDArray[np.float64]:
    """Convert an Arrow column of float64 to a NumPy array. A null becomes an arbitrary number."""
    return _to_numpy(column, np.float64)
