"""Arrow arrays to and from NumPy, by buffer.

pyarrow's own converters import pandas, which takes twice as long as NumPy and pyarrow together.
Every job and every start of Snakemake would pay that.
"""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def _offsets(parts: Sequence[Sized]) -> pa.Buffer:
    return pa.py_buffer(np.cumsum([0, *map(len, parts)], dtype=np.int32))


def to_arrow(values: Any, kind: pa.DataType) -> pa.Array:
    """A column of int64, float64, bool, text or lists of float64. Values may be None."""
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


def _to_numpy(column: pa.ChunkedArray, kind: type) -> NDArray[Any]:
    chunks: list[np.ndarray] = [
        np.frombuffer(c.buffers()[1], kind, len(c), 8 * c.offset) for c in column.chunks if len(c)
    ]
    return np.concatenate([np.zeros(0, kind), *chunks])


def to_integers(column: pa.ChunkedArray) -> NDArray[np.int64]:
    """An int64 column without nulls."""
    return _to_numpy(column, np.int64)


def to_reals(column: pa.ChunkedArray) -> NDArray[np.float64]:
    """A float64 column. What stands in place of a null is arbitrary."""
    return _to_numpy(column, np.float64)
