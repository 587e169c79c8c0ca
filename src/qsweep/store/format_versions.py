"""Versions of what is stored, and bringing older shards and checkpoints up to today's.

Stored files are never rewritten: each states its versions, and is upgraded as it is read.
"""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from qsweep._util.errors import QsweepError
from qsweep.store.arrow_conversion import to_arrow
from qsweep.store.identity import IMPLIED

Arrays = dict[str, Any]


class Migration(NamedTuple):
    """From one format to the next. A new column that may be null needs no code here."""

    runs: Callable[[pa.Table, Mapping[str, Any]], pa.Table] = lambda table, settings: table
    checkpoint: Callable[[Arrays], Arrays] = lambda arrays: arrays


def _add_learning_rate(table: pa.Table, settings: Mapping[str, Any]) -> pa.Table:
    rates = to_arrow([settings["learning_rate"]] * len(table), pa.float64())
    return table.append_column("learning_rate", rates)


def _name_the_progress(arrays: Arrays) -> Arrays:
    """Format 1 kept the counters of all methods in one record."""
    progress = arrays.pop("progress", None)
    if progress is None:
        return arrays
    implicit = {"switched": 1, "sharpest": 0.0, "sharpness": 0.0}  # as all its leaps were
    return arrays | implicit | {name: progress[name] for name in progress.dtype.names}


def _distrust_the_carried_loss(arrays: Arrays) -> Arrays:
    """The minimiser of format 2 did not keep the E_n that it had last taken in float64."""
    return arrays | {"retaken_train": math.inf, "near_rest": 0} if "retake_at" in arrays else arrays


def _for_few_units(arrays: Arrays) -> Arrays:
    """Such a run now steps in NumPy, and has a choice of leaps. It goes on with implicit ones."""
    implicit = {"switched": 1, "sharpest": 0.0, "sharpness": 0.0} if "dual" in arrays else {}
    return implicit | {"stretch": -1} | arrays


# The first entry leads from format 1 to 2.
MIGRATIONS = [
    Migration(runs=_add_learning_rate, checkpoint=_name_the_progress),
    Migration(checkpoint=lambda arrays: _for_few_units(_distrust_the_carried_loss(arrays))),
]


def current() -> int:
    return len(MIGRATIONS) + 1


def refuse_newer(version: int, path: Path) -> None:
    if version > current():
        raise QsweepError(
            f"{path} is in format {version}, but this qsweep reads up to format {current()}. "
            "Upgrade qsweep, or choose another output."
        )


def upgrade_shard(table: pa.Table, kind: str, about: Mapping[str, Any]) -> pa.Table:
    for migration in MIGRATIONS[about["format_version"] - 1 :] if kind == "runs" else []:
        table = migration.runs(table, about["settings"])
    return table


def upgrade_checkpoint(arrays: Arrays, version: int) -> Arrays:
    for migration in MIGRATIONS[version - 1 :]:
        arrays = migration.checkpoint(arrays)
    return arrays


def upgrade_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """An output table with today's columns: new settings as implied, and new results null."""
    for field in schema:
        if field.name in IMPLIED and field.name not in table.column_names:
            value = pa.scalar(IMPLIED[field.name], field.type)
            table = table.append_column(field, pa.repeat(value, len(table)))
    return conform(table, schema)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The schema's columns, in its order, with nulls for those that the table lacks."""
    present = set(table.column_names)
    columns = [table[f.name] if f.name in present else pa.nulls(len(table), f.type) for f in schema]
    return pa.Table.from_arrays(columns, schema=schema)
