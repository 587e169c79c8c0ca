"""The store's format version, and the migrations that upgrade files of older formats.

Stored files are never rewritten. Each shard (a Parquet file of results) and each checkpoint states
its format version, and is upgraded in memory when it is read.
"""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from qsweep._util.errors import QsweepError
from qsweep.store.arrow_conversion import to_arrow
from qsweep.store.run_identity import IMPLIED

Arrays = dict[str, Any]


class Migration(NamedTuple):
    """The functions that upgrade stored data from one format version to the next.

    A new column that may be null in old files needs no migration.

    Attributes:
        runs: Takes a shard's table of runs and the runs' settings, and returns the upgraded table.
        checkpoint: Takes a checkpoint's arrays by name, and returns the upgraded arrays.
    """

    runs: Callable[[pa.Table, Mapping[str, Any]], pa.Table] = lambda table, settings: table
    checkpoint: Callable[[Arrays], Arrays] = lambda arrays: arrays


def _add_learning_rate(table: pa.Table, settings: Mapping[str, Any]) -> pa.Table:
    """Add the column `learning_rate` to a table of format 1, with the rate in its settings."""
    rates = to_arrow([settings["learning_rate"]] * len(table), pa.float64())
    return table.append_column("learning_rate", rates)


def _unpack_progress_record(arrays: Arrays) -> Arrays:
    """Upgrade a checkpoint of format 1, by splitting its record `progress` into named arrays.

    Format 1 kept the counters of all solvers in that one record.
    """
    progress = arrays.pop("progress", None)
    if progress is None:
        return arrays
    # In format 1, every leap (a long step along the gradient flow) was an implicit step.
    implicit = {"switched": 1, "sharpest": 0.0, "sharpness": 0.0}
    return arrays | implicit | {name: progress[name] for name in progress.dtype.names}


def _add_lbfgs_fields(arrays: Arrays) -> Arrays:
    """Add two fields that an L-BFGS checkpoint of format 2 lacks. Other checkpoints are unchanged.

    Format 2 did not save the last training loss that was computed in float64. Setting that loss to
    infinity makes the solver distrust its running float32 estimate until it recomputes the loss.
    """
    return arrays | {"retaken_train": math.inf, "near_rest": 0} if "retake_at" in arrays else arrays


def _add_step_state(arrays: Arrays) -> Arrays:
    """Add the state that the descent and flow solvers need and a checkpoint of format 2 lacks.

    A run with few hidden units may have been saved by the compiled solver, and is resumed by the
    NumPy solver, which can choose between explicit and implicit steps along the flow. A checkpoint
    with the implicit scheme's array `dual` continues with implicit steps. `stretch` = −1 means that
    no block of exact descent steps is waiting to be checked.
    """
    implicit = {"switched": 1, "sharpest": 0.0, "sharpness": 0.0} if "dual" in arrays else {}
    return implicit | {"stretch": -1} | arrays


# The first entry leads from format 1 to 2.
MIGRATIONS = [
    Migration(runs=_add_learning_rate, checkpoint=_unpack_progress_record),
    Migration(checkpoint=lambda arrays: _add_step_state(_add_lbfgs_fields(arrays))),
]


def current() -> int:
    """Return the format version that this release of qsweep writes."""
    return len(MIGRATIONS) + 1


def refuse_newer(version: int, path: Path) -> None:
    """Raise a QsweepError if `version`, the format of the file at `path`, is too new to read."""
    if version > current():
        raise QsweepError(
            f"{path} is in format {version}, but this qsweep reads up to format {current()}. "
            "Upgrade qsweep, or choose another output."
        )


def upgrade_shard(table: pa.Table, kind: str, about: Mapping[str, Any]) -> pa.Table:
    """Return a shard's table converted to the current format.

    Args:
        table: The table as it is stored.
        kind: "runs" or "certificates". Only tables of runs have migrations.
        about: The shard's metadata, with its format version and its settings.
    """
    for migration in MIGRATIONS[about["format_version"] - 1 :] if kind == "runs" else []:
        table = migration.runs(table, about["settings"])
    return table


def upgrade_checkpoint(arrays: Arrays, version: int) -> Arrays:
    """Return a checkpoint's arrays, converted from the format `version` to the current one."""
    for migration in MIGRATIONS[version - 1 :]:
        arrays = migration.checkpoint(arrays)
    return arrays


def upgrade_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return an output table of an earlier release with the columns of the current `schema`.

    A missing setting gets its value from `identity.IMPLIED`. Any other missing column is null.
    """
    for field in schema:
        if field.name in IMPLIED and field.name not in table.column_names:
            value = pa.scalar(IMPLIED[field.name], field.type)
            table = table.append_column(field, pa.repeat(value, len(table)))
    return conform(table, schema)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the table with exactly the schema's columns, in order. Missing columns are null."""
    present = set(table.column_names)
    columns = [table[f.name] if f.name in present else pa.nulls(len(table), f.type) for f in schema]
    return pa.Table.from_arrays(columns, schema=schema)
