"""Arrow arrays to and from NumPy, by buffer.

pyarrow's own converters import pandas, which takes twice as long as NumPy and pyarrow together.
Every job and every start of Snakemake would pay that.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def _offsets(parts: Sequence[Any]) -> Any:
    return pa.py_buffer(np.cumsum([0, *map(len, parts)], dtype=np.int32))


def to_arrow(values: Any, kind: Any) -> Any:
    """A column of int64, float64, text or lists of float64. Numbers may be None."""
    if pa.types.is_list(kind):
        items = to_arrow(np.concatenate(values), kind.value_type)
        return pa.Array.from_buffers(kind, len(values), [None, _offsets(values)], children=[items])
    if pa.types.is_string(kind):
        texts = [value.encode() for value in values]
        buffers = [None, _offsets(texts), pa.py_buffer(b"".join(texts))]
        return pa.Array.from_buffers(kind, len(values), buffers)
    validity = None
    if not isinstance(values, np.ndarray):
        present = [value is not None for value in values]
        validity = pa.py_buffer(np.packbits(present, bitorder="little"))
        values = [0 if value is None else value for value in values]
    data = np.ascontiguousarray(values, np.int64 if pa.types.is_integer(kind) else np.float64)
    return pa.Array.from_buffers(kind, len(data), [validity, pa.py_buffer(data)])


def to_integers(column: Any) -> NDArray[np.int64]:
    """An int64 column without nulls."""
    chunks = [
        np.frombuffer(c.buffers()[1], np.int64, len(c), 8 * c.offset)
        for c in column.chunks
        if len(c)
    ]
    return np.concatenate([np.zeros(0, np.int64), *chunks])
