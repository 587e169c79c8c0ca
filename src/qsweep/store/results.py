"""A study's tables, as its figures and its summary read them."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from qsweep.engines.recording import Recording
from qsweep.errors import QsweepError
from qsweep.store import files, schemas, stamps
from qsweep.store.identity import Subject


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _open(self, reader: Any, name: str, **options: Any) -> Any:
        path = self.folder / f"{name}.parquet"
        try:
            return reader(path, **options)
        except (OSError, pa.ArrowException) as error:
            raise QsweepError(
                f"cannot read {path} ({error}); delete it and run snakemake to remake it"
            ) from None

    def about(self, name: str) -> dict[str, Any]:
        """A table's metadata."""
        return schemas.description(self._open(pq.read_schema, name))

    @property
    def partial(self) -> bool:
        return bool(self.about("runs")["settings"]["partial"])

    @property
    def fit_settings(self) -> dict[str, Any]:
        return dict(self.about("thresholds")["settings"]["fit"])

    @functools.cached_property
    def recording(self) -> Recording:
        return Recording.from_dict(self.about("runs")["settings"])

    @functools.cached_property
    def subjects(self) -> dict[str, Subject]:
        """Each group's settings."""
        groups = self.about("runs")["settings"]["groups"]
        return {group["group"]: Subject.from_settings(group["settings"]) for group in groups}

    def read(self, name: str, columns: Sequence[str] | None = None, where: Any = None) -> Any:
        """A table as a DataFrame. `where` is a pyarrow filter."""
        return self._open(pq.read_table, name, columns=columns, filters=where).to_pandas()

    def computed(self, name: str, columns: Sequence[str] | None = None) -> Any:
        """The rows of `runs` or `certificates` that hold a result."""
        return self.read(name, columns, pc.field("error").is_null())

    def errors(self) -> pd.DataFrame:
        """Their other rows, with the table's name as `kind`."""
        columns, failed = ["d", "m_star", "seed", "error"], pc.field("error").is_valid()
        names = ("runs", "certificates")
        return pd.concat(self.read(name, columns, failed).assign(kind=name) for name in names)

    @functools.cached_property
    def thresholds(self) -> pd.DataFrame:
        return self.read("thresholds")

    @functools.cached_property
    def cells(self) -> pd.DataFrame:
        return self.read("cells")

    def stamp(self, name: str) -> str:
        return str(self._open(stamps.of_table, name))

    def write(self, name: str, table: Any, stamp: str, with_csv: bool = False) -> None:
        path = self.folder / f"{name}.parquet"
        csv = to_csv(table.to_pandas()).encode() if with_csv else b""
        if with_csv:
            files.write(path.with_suffix(".csv"), csv)
        metadata = table.schema.metadata | stamps.metadata(stamp, path, csv)
        with files.replacing(path) as temporary:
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
