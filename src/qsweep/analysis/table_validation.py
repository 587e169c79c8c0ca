"""Validation of the tables that users pass to the fitting functions, and of their columns."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep._util.python_values import MASKED, before_float32, is_masked

Table: TypeAlias = pd.DataFrame | Mapping[str, ArrayLike] | Iterable[Mapping[str, object]]
# Values within this relative distance are the same setting. It is a few roundings in float32.
_SAME_WITHIN = 3e-7


def as_table(source: Table) -> pd.DataFrame:
    """Return `source` as a DataFrame. Masked entries or ragged columns raise a QsweepError."""
    for name, column in source.items() if isinstance(source, Mapping) else [("the table", source)]:
        # pandas would turn masked entries into NaN, and a time of NaN means "never recovered".
        if is_masked(column):
            raise QsweepError(f"{name} {MASKED}")
    try:
        return pd.DataFrame(source)
    except (TypeError, ValueError) as error:
        raise QsweepError(f"expected a table with columns of equal length: {error}") from None


def numbers(table: pd.DataFrame, name: str) -> Array:
    """Return the column `name` as floats, with NaN for missing values and durations in seconds.

    Raise a QsweepError if the column is absent, is duplicated or is not numeric.
    """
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
    """Return the positive `values`, with those that differ only by rounding made exactly equal.

    For example, 0.3, 0.1 + 0.2 and 0.3 rounded to float32 all become one number, so that their rows
    are grouped together.
    """
    distinct, inverse = np.unique(values, return_inverse=True)
    starts = np.flatnonzero(np.diff(distinct, prepend=0) > _SAME_WITHIN * distinct)
    for cluster in np.split(distinct, starts[1:])[: len(starts)]:
        with np.errstate(over="ignore"):
            representative = cluster[(cluster != cluster.astype(np.float32)).argmax()]
        cluster[:] = before_float32(float(representative))
    return distinct[inverse]


def require(table: pd.DataFrame, name: str, good: NDArray[np.bool_], rule: str) -> None:
    """Raise a QsweepError that names the first row of `table` in which the mask `good` is false.

    The message says that the column `name` must be `rule`, such as "positive and finite".
    """
    if not good.all():
        k = good.argmin()
        raise QsweepError(
            f"{name} must be {rule} (got {table[name].iloc[k]} in row {table.index[k]})"
        )
