"""The columns of the table `runs` that are computed from a shard, and are not stored in it."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qsweep._util.array_types import Array
from qsweep.store import lowest_loss_over_time
from qsweep.store.arrow_conversion import nan_to_null, to_arrow, to_integers, to_reals
from qsweep.store.run_identity import RunSpec


def with_nans(column: pa.ChunkedArray) -> Array:
    """Return a column of numbers as a NumPy array, with NaN for each null."""
    return np.array(column.to_pylist(), float)


def _last(lists: pa.ChunkedArray) -> Array:
    """Return the last number of each list, or NaN for a list that is empty or null."""
    lengths = np.nan_to_num(with_nans(pc.list_value_length(lists))).astype(int)
    values = np.append(np.nan, to_reals(pc.list_flatten(lists)))
    return np.where(lengths > 0, values[lengths.cumsum()], np.nan)


def final_observable(runs: pa.Table, name: str, spec: RunSpec) -> pa.Array:
    """Return the value of a recorded number at the end of each run, or null where it is unknown.

    A shard holds that value for a plugin, unless an earlier release wrote it. Otherwise the value
    is known if the run's last recorded sample is of its final student.
    """
    at_end = np.isclose(_last(runs["track_time"]), with_nans(runs["final_time"]), 1e-12, 0)
    values = np.where(at_end & (spec.ensemble.starts == 1), _last(runs[f"track_{name}"]), np.nan)
    if f"last_{name}" in runs.column_names:
        stored = with_nans(runs[f"last_{name}"])
        values = np.where(np.isnan(stored), values, stored)
    return nan_to_null(values)


def derived(runs: pa.Table, spec: RunSpec, scalars: Iterable[str]) -> dict[str, pa.Array]:
    """Return the columns that a shard's rows lack, by name, except for the runs' settings.

    Args:
        runs: Rows of a shard, with all its columns.
        spec: The settings of those runs.
        scalars: The names of the recorded numbers whose final values are wanted.
    """
    n, d = to_integers(runs["n"]), spec.ensemble.d
    sizes = {"alpha": n / d, "n_over_d2": n / d**2}
    return (
        {name: to_arrow(values, pa.float64()) for name, values in sizes.items()}
        | lowest_loss_over_time.lowest(runs["curve_time"], runs["curve_population_loss"])
        | {name: final_observable(runs, name, spec) for name in scalars}
    )
