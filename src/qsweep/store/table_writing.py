"""Writing a study's small tables as Parquet and CSV files, and converting tables to dicts."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from qsweep.store import atomic_files, output_freshness


def write_table(path: Path, table: pa.Table, stamp: str, with_csv: bool = False) -> None:
    """Write a table atomically as a Parquet file.

    Args:
        path: The Parquet file to write.
        table: The table, whose schema must already have metadata.
        stamp: The hash of the settings and code that made the table. It is added to the metadata.
        with_csv: Whether to write a CSV copy beside the Parquet file too.
    """
    csv = to_csv(table.to_pandas()).encode() if with_csv else b""
    if with_csv:
        atomic_files.write(path.with_suffix(".csv"), csv)
    metadata = table.schema.metadata | output_freshness.metadata(stamp, path, csv)
    with atomic_files.replacing(path) as temporary:
        pq.write_table(table.replace_schema_metadata(metadata), temporary)


def to_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the table's rows as dicts, with None for each missing value."""
    return list(table.astype(object).where(table.notna(), None).to_dict("records"))


def to_csv(table: pd.DataFrame) -> str:
    """Return the table as CSV text that a spreadsheet can open safely.

    A text cell or column name that starts with =, +, - or @ gets a leading apostrophe, so that a
    spreadsheet does not evaluate it as a formula.
    """

    def as_text(cell: object) -> object:
        formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if formula else cell

    safe = table.astype(object).map(as_text).rename(columns=as_text)
    return str(safe.to_csv(index=False, lineterminator="\n"))
