"""Writing the small tables, and turning them into records and CSV."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from qsweep.store import atomic_files, output_stamps


def write_table(path: Path, table: pa.Table, stamp: str, with_csv: bool = False) -> None:
    csv = to_csv(table.to_pandas()).encode() if with_csv else b""
    if with_csv:
        atomic_files.write(path.with_suffix(".csv"), csv)
    metadata = table.schema.metadata | output_stamps.metadata(stamp, path, csv)
    with atomic_files.replacing(path) as temporary:
        pq.write_table(table.replace_schema_metadata(metadata), temporary)


def to_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """The rows as dictionaries, with None for what is missing."""
    return list(table.astype(object).where(table.notna(), None).to_dict("records"))


def to_csv(table: pd.DataFrame) -> str:
    """CSV in which no text can pass for a spreadsheet formula."""

    def as_text(cell: object) -> object:
        formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if formula else cell

    safe = table.astype(object).map(as_text).rename(columns=as_text)
    return str(safe.to_csv(index=False, lineterminator="\n"))
