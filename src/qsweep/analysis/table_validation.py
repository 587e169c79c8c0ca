"""Checked columns of a table that comes from Python."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from qsweep._util.array_types import Array
from qsweep._util.coercion import MASKED, before_float32, is_masked
from qsweep._util.errors import QsweepError

Table: TypeAlias = pd.DataFrame | Mapping[str, ArrayLike] | Iterable[Mapping[str, object]]
_SAME_WITHIN = 3e-7  # a few roundings in float32


def as_table(source: Table) -> pd.DataFrame:
    for name, column in source.items() if isinstance(source, Mapping) else [("the table", source)]:
        if is_masked(column):  # pandas would make NaN of them, which for a time means "never"
            raise QsweepError(f"{name} {MASKED}")
    try:
        return pd.DataFrame(source)
    except (TypeError, ValueError) as error:
        raise QsweepError(f"expected a table with columns of equal length: {error}") from None


def numbers(table: pd.DataFrame, name: str) -> Array:
    """A column as floats, with NaN for what is missing. Durations count in seconds."""
    count = list(table.columns).count(name)
    if count != 1:
        wanted = "one" if count else "a"
        raise QsweepError(f"the table needs {wanted} column '{name}'; it has {list(table.columns)}")
    column = table[name].infer_objects()
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    try:
        if column.dtype.kind in "Mcb":
            raise TypeError(f"its type is {column.dtype}")
        values: Array = pd.to_numeric(column).to_numpy(dtype=float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise QsweepError(f"column '{name}' must hold numbers: {error}") from None
    return values


def levels(values: Array) -> Array:
    """A positive setting's values, with those that differ only by rounding made one.

    0.1 + 0.2 is 0.3, and so is what float32 makes of it.
    """
    distinct, places = np.unique(values, return_inverse=True)
    starts = np.flatnonzero(np.diff(distinct, prepend=0) > _SAME_WITHIN * distinct)
    for alike in np.split(distinct, starts[1:])[: len(starts)]:
        with np.errstate(over="ignore"):
            meant = alike[(alike != alike.astype(np.float32)).argmax()]
        alike[:] = before_float32(float(meant))
    return distinct[places]


def require(table: pd.DataFrame, name: str, good: NDArray[np.bool_], rule: str) -> None:
    if not good.all():
        k = good.argmin()
        raise QsweepError(
            f"{name} must be {rule} (got {table[name].iloc[k]} in row {table.index[k]})"
        )
