"""A study's tables, as users, figures and the summary read them."""

import functools
import html
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from qsweep._util.errors import QsweepError
from qsweep.engines.recording import NOTHING, Recording
from qsweep.store import early_stopping, format_versions, output_stamps, provenance, schemas
from qsweep.store.identity import RunSpec
from qsweep.store.study import Study

# Today's columns, for tables that an earlier release wrote with fewer, or not at all.
_LAYOUTS = {
    "runs": schemas.RUNS,
    "certificates": schemas.CERTIFICATES,
    "cells": schemas.CELLS,
    "thresholds": schemas.THRESHOLDS,
    "limits": schemas.LIMITS,
    "trajectories": schemas.trajectories(set(), NOTHING),
    "curves": None,
}
_MOST_ROWS = 20  # that are printed


def _table(name: str) -> Any:
    def read(self: "Results") -> pd.DataFrame:
        return self.read(name)

    read.__doc__ = f"{name}.parquet as a DataFrame, read when it is first asked for."
    return functools.cached_property(read)


class Results:
    """The tables in a folder. They are held open, so a later study there does not change them.

    `runs`, `curves`, `trajectories`, `cells`, `thresholds`, `limits` and `certificates` are
    DataFrames, each read when it is first asked for. `qsweep.run` and `qsweep.load` return one.

    Args:
        folder: A study's output folder.
    """

    runs, curves, cells = _table("runs"), _table("curves"), _table("cells")
    thresholds, limits = _table("thresholds"), _table("limits")
    certificates, trajectories = _table("certificates"), _table("trajectories")

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        paths = {name: folder / f"{name}.parquet" for name in _LAYOUTS}
        self._files = {name: self._open(path) for name, path in paths.items() if path.exists()}
        self._about = self.about("runs")

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Results, (self.folder,)

    def _open(self, path: Path) -> pa.OSFile:
        try:
            return pa.OSFile(os.fsencode(path))
        except OSError as error:
            raise QsweepError(f"cannot read {path}: {error}") from None

    def _use(self, reader: Any, name: str, **options: Any) -> Any:
        path = self.folder / f"{name}.parquet"
        if name not in self._files:
            raise QsweepError(f"there is no {path}; run the study to make it")
        try:
            return reader(self._files[name], **options)
        except (OSError, KeyError, TypeError, pa.ArrowException) as error:
            raise QsweepError(
                f"cannot read {path} ({error}); run the study again to remake it"
            ) from None

    def about(self, name: str) -> dict[str, Any]:
        """A table's metadata."""
        about = self._use(lambda file: schemas.description(pq.read_schema(file)), name)
        format_versions.refuse_newer(about["format_version"], self.folder / f"{name}.parquet")
        if name != "runs" and about["settings"]["groups"] != self._about["settings"]["groups"]:
            raise QsweepError(
                f"{self.folder / name}.parquet and runs.parquet are of different studies; "
                "run the study again to remake them"
            )
        return dict(about)

    @property
    def partial(self) -> bool:
        return bool(self._about["settings"]["partial"])

    @property
    def fit_settings(self) -> dict[str, Any]:
        return dict(self.about("thresholds")["settings"]["fit"])

    @functools.cached_property
    def study(self) -> Study:
        return Study.from_dict(self._about["settings"])

    @property
    def recording(self) -> Recording:
        return self.study.recording

    @functools.cached_property
    def specs(self) -> dict[str, RunSpec]:
        return {group.key: group.spec for group in self.study.groups}

    @property
    def config(self) -> dict[str, Any]:
        """A config that gives this study, with an entry for each group."""
        return {"output": str(self.folder), **self.study.to_config(), "fit": self.fit_settings}

    def read(
        self, name: str, columns: Sequence[str] | None = None, where: pc.Expression | None = None
    ) -> pd.DataFrame:
        """A table as a DataFrame. `where` is a pyarrow filter."""
        old, layout = self._about["format_version"] < format_versions.current(), _LAYOUTS[name]
        if old and name not in self._files and name in ("limits", "trajectories"):
            return layout.empty_table().to_pandas()
        self.about(name)
        if layout is not None and name != "trajectories":  # whose columns depend on the study
            old |= not set(layout.names).issubset(self._use(pq.read_schema, name).names)
        if not old or layout is None:
            return self._use(pq.read_table, name, columns=columns, filters=where).to_pandas()
        table = self._use(pq.read_table, name)
        lacking = set(early_stopping.NAMES).intersection(columns or layout.names) - set(
            table.column_names
        )
        if lacking and "curves" in self._files:
            table = early_stopping.from_curves(
                table, self._use(pq.read_table, "curves", columns=early_stopping.READS)
            )
        table = format_versions.upgrade_table(table, layout)
        if where is not None:
            table = table.filter(pq.filters_to_expression(where))
        return table.select(columns or layout.names).to_pandas()

    def columns(self, name: str) -> list[str]:
        """The names of a table's columns."""
        if name in ("curves", "trajectories") and name in self._files:
            return list(self._use(pq.read_schema, name).names)
        return list(getattr(_LAYOUTS[name], "names", []))

    def computed(self, name: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """The rows of `runs` or `certificates` that hold a result."""
        return self.read(name, columns, pc.field("error").is_null())

    def errors(self) -> pd.DataFrame:
        """Their other rows, with the table's name as `kind`."""
        columns, failed = ["d", "m_star", "seed", "error"], pc.field("error").is_valid()
        names = ("runs", "certificates")
        return pd.concat(self.read(name, columns, failed).assign(kind=name) for name in names)

    def view(self, thresholds: pd.DataFrame, cells: pd.DataFrame) -> "Results":
        """The same, with these two tables in place of its own."""
        other = object.__new__(Results)
        vars(other).update(vars(self), thresholds=thresholds, cells=cells)
        return other

    def _brief(self) -> tuple[str, pd.DataFrame, list[str]]:
        """A heading, a row for each group, and whatever casts doubt on those rows."""
        from qsweep.analysis.summary_table import brief

        runs = self._use(pq.read_metadata, "runs").num_rows
        heading = f"{runs:,} runs{' so far' * self.partial}, in {self.folder}"
        table, notes = brief(self.thresholds, self.cells)
        if len(notes) > _MOST_ROWS:
            notes[_MOST_ROWS:] = ["The rest are in the column `warning` of `thresholds`."]
        if errors := len(self.errors()):
            notes.append(f"Errors stopped {errors:,} runs or certificates, which are left out.")
        return heading, table, notes

    def __repr__(self) -> str:
        if "thresholds" not in self._files:
            return f"Results({str(self.folder)!r})"
        heading, table, notes = self._brief()
        return "\n".join([heading, table.to_string(index=False, max_rows=_MOST_ROWS), *notes])

    def _repr_html_(self) -> str | None:
        if "thresholds" not in self._files:
            return None
        heading, table, notes = self._brief()
        first, *last = (f"<p>{html.escape(text)}</p>" for text in [heading, *notes])
        return "".join([first, table.to_html(index=False, max_rows=_MOST_ROWS), *last])

    def computed_by(self) -> list[provenance.Origin]:
        """What computed the stored runs and certificates that these tables hold."""
        return provenance.listed(self._use(pq.read_metadata, "runs").metadata)

    def stamp(self, name: str) -> str:
        return str(self._use(output_stamps.of_table, name))


def load(folder: str | os.PathLike[str] = "results") -> Results:
    """The results in a study's output folder, which needs none of its plugins.

    Args:
        folder: That folder, or a study's folder that has it as `results`. Default "results".
    """
    path = Path(folder).expanduser().absolute()
    for output in (path, path / "results"):
        if (output / "runs.parquet").is_file():
            return Results(output)
    advice = "finish the study" if (path / "store").is_dir() else "name a study's output folder"
    raise QsweepError(f"there is no runs.parquet in {path}; {advice}")
