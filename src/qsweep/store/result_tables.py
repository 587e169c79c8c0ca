"""`Results` and `load`: access to the Parquet tables in a study's output folder."""

import functools
import html
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from qsweep._util.errors import QsweepError
from qsweep.engines.recording_settings import NOTHING, Recording
from qsweep.store import (
    format_versions,
    lowest_loss_over_time,
    output_freshness,
    provenance,
    schemas,
)
from qsweep.store.run_identity import RunSpec
from qsweep.store.study_definition import Study

if TYPE_CHECKING:
    from qsweep.engines.training.run_result import Run
    from qsweep.model.instance import Instance
    from qsweep.store.rerunning import StoredRun

# The current schema of each table. It supplies the columns that are missing from a table that an
# earlier release wrote. The columns of `curves` depend on the study.
_LAYOUTS = {
    "runs": schemas.RUNS,
    "certificates": schemas.CERTIFICATES,
    "cells": schemas.CELLS,
    "thresholds": schemas.THRESHOLDS,
    "limits": schemas.LIMITS,
    "trajectories": schemas.trajectories(set(), NOTHING),
    "curves": None,
}
_MOST_ROWS = 20  # the most groups, and the most warnings, that a printed `Results` shows


def _with_complex_rows(table: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Return a table in which the students and weights of complex runs hold complex numbers.

    Parquet has no complex numbers, so its files hold their real and imaginary parts in turn.
    """
    keys = {group.key for group in study.groups if group.ensemble.field == "complex"}
    for name in {"student", "weights"}.intersection(table) if keys else ():
        table[name] = [
            np.stack(list(rows)).view(complex) if key in keys and rows is not None else rows
            for key, rows in zip(table["group"], table[name], strict=True)
        ]
    return table


def _lazy_table(name: str) -> Any:
    """Return a cached property that reads the table `name` as a DataFrame on first use."""

    def read(self: "Results") -> pd.DataFrame:
        return _with_complex_rows(self.read(name), self.study)

    read.__doc__ = f"The table {name}.parquet as a DataFrame, which is read on first use."
    return functools.cached_property(read)


class Results:
    """The output tables of a study, as `qsweep.run` and `qsweep.load` return them.

    The attributes `runs`, `curves`, `trajectories`, `cells`, `thresholds`, `limits` and
    `certificates` are DataFrames, each read on first use. The files are held open, so running
    another study in the same folder does not change this object's tables.

    Args:
        folder: A study's output folder.
    """

    runs, curves, cells = _lazy_table("runs"), _lazy_table("curves"), _lazy_table("cells")
    thresholds, limits = _lazy_table("thresholds"), _lazy_table("limits")
    certificates, trajectories = _lazy_table("certificates"), _lazy_table("trajectories")
    # In a view for a figure, the sample sizes and the seeds that the user has asked for, if any.
    _sizes: Sequence[int] = ()
    _seeds: Sequence[int] = ()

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

    def _read_with(self, reader: Any, name: str, **options: Any) -> Any:
        """Return `reader(file, **options)` for the open Parquet file of the table `name`.

        A missing or unreadable file raises a QsweepError.
        """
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
        """Return a table's metadata: its format version, the study's settings and what made it.

        Args:
            name: The table's name, such as "runs".

        Raises:
            QsweepError: If the table's format is too new, or it belongs to another study than
                runs.parquet does.
        """
        about = self._read_with(lambda file: schemas.description(pq.read_schema(file)), name)
        format_versions.refuse_newer(about["format_version"], self.folder / f"{name}.parquet")
        if name != "runs" and about["settings"]["groups"] != self._about["settings"]["groups"]:
            raise QsweepError(
                f"{self.folder / name}.parquet and runs.parquet are of different studies; "
                "run the study again to remake them"
            )
        return dict(about)

    @property
    def partial(self) -> bool:
        """Whether the tables are a preview of an unfinished study, made by `qsweep preview`."""
        return bool(self._about["settings"]["partial"])

    @property
    def fit_settings(self) -> dict[str, Any]:
        """The settings of the config's section `fit` with which the thresholds were fitted."""
        return dict(self.about("thresholds")["settings"]["fit"])

    @functools.cached_property
    def study(self) -> Study:
        """The study that the tables belong to, rebuilt from the metadata of runs.parquet."""
        return Study.from_dict(self._about["settings"])

    @property
    def recording(self) -> Recording:
        """The quantities that the study recorded along its runs, and the times of recording."""
        return self.study.recording

    @functools.cached_property
    def specs(self) -> dict[str, RunSpec]:
        """The run spec (all the settings) of each group of runs, by the group's key."""
        return {group.key: group.spec for group in self.study.groups}

    @property
    def config(self) -> dict[str, Any]:
        """A config, as a dict, that reproduces this study when it is passed to `qsweep.run`."""
        return {"output": str(self.folder), **self.study.to_config(), "fit": self.fit_settings}

    def read(
        self, name: str, columns: Sequence[str] | None = None, where: pc.Expression | None = None
    ) -> pd.DataFrame:
        """Read one of the study's tables as a DataFrame.

        A table that an earlier release wrote is given the current columns.

        Args:
            name: The table's name, such as "runs".
            columns: The columns to read. Default None: all.
            where: A pyarrow expression that selects rows. Default None: all rows.
        """
        old, layout = self._about["format_version"] < format_versions.current(), _LAYOUTS[name]
        if old and name not in self._files and name in ("limits", "trajectories"):
            return layout.empty_table().to_pandas()
        self.about(name)
        if layout is not None and name != "trajectories":  # its columns vary with the study
            old |= not set(layout.names).issubset(self._read_with(pq.read_schema, name).names)
        if not old or layout is None:
            return self._read_with(pq.read_table, name, columns=columns, filters=where).to_pandas()
        table = self._read_with(pq.read_table, name)
        lacking = set(lowest_loss_over_time.NAMES).intersection(columns or layout.names) - set(
            table.column_names
        )
        if lacking and "curves" in self._files:
            table = lowest_loss_over_time.from_curves(
                table, self._read_with(pq.read_table, "curves", columns=lowest_loss_over_time.READS)
            )
        table = format_versions.upgrade_table(table, self._layout(name))
        if where is not None:
            table = table.filter(pq.filters_to_expression(where))
        return (table.select(columns) if columns else table).to_pandas()

    def _layout(self, name: str) -> pa.Schema:
        """Return the current schema of the table `name`, with the columns that plugins gave it."""
        layout, stored = _LAYOUTS[name], self._read_with(pq.read_schema, name)
        if layout is None or name == "trajectories":
            return stored
        own = set(layout.names).difference(schemas.YIELDING)
        return schemas.extended(layout, [field for field in stored if field.name not in own])

    def columns(self, name: str) -> list[str]:
        """Return the column names of the table `name`, without reading its rows."""
        layout = self._layout(name) if name in self._files else _LAYOUTS[name]
        return list(getattr(layout, "names", []))

    def length(self, name: str) -> int:
        """Return the number of rows in the table `name`, without reading them."""
        return int(self._read_with(pq.read_metadata, name).num_rows)

    def computed(self, name: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Return the rows of a table that hold a result, leaving out those with an error.

        Args:
            name: "runs" or "certificates".
            columns: The columns to read. Default None: all.
        """
        return self.read(name, columns, pc.field("error").is_null())

    def errors(self) -> pd.DataFrame:
        """Return a row for each run or certificate that an error stopped.

        The columns are `d`, `m_star`, `seed`, `error`, and `kind`, which is "runs" or
        "certificates".
        """
        columns, failed = ["d", "m_star", "seed", "error"], pc.field("error").is_valid()
        names = ("runs", "certificates")
        return pd.concat(self.read(name, columns, failed).assign(kind=name) for name in names)

    def _stored_run(self, row: object) -> "StoredRun":
        from qsweep.store.rerunning import StoredRun  # imported late, since it loads numba

        output = self.folder.parent if self.partial else self.folder
        return StoredRun.find(self.study, row, output / "store")

    def instance(self, row: object) -> "Instance":
        """Draw the `Instance` of one run again: its data, its teacher and its initial weights.

        Args:
            row: The run's row of `runs`, or a dict with its `group`, `n` and `seed`.
        """
        return self._stored_run(row).instance()

    def rerun(self, row: object, **changes: object) -> "Run":
        """Train one run again from its stored settings, and return its `Run`.

        It records what the study recorded. Any plugins that it uses must have been imported. If no
        setting is changed and the result differs from the stored one, there is a warning.

        Args:
            row: The run's row of `runs`, or a dict with its `group`, `n` and `seed`.
            **changes: Arguments of `qsweep.train` that replace the stored ones, such as
                `record="eigenvalues"` or `learning_rate=0.001`.
        """
        from qsweep.store.rerunning import COMPARED, warn_if_different

        found = self._stored_run(row)
        run = found.train(changes)
        if changes.keys() <= Recording.model_fields.keys():
            is_run = (pc.field("n") == found.n) & (pc.field("seed") == found.seed)
            stored = self.read("runs", COMPARED, is_run & (pc.field("group") == found.group.key))
            for _, values in stored.iterrows():
                warn_if_different(run, values)
        return run

    def batches(self, name: str, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield the rows of a table in order, a few at a time, for a table too large for memory.

        Args:
            name: The table's name, such as "curves".
            columns: The columns to read.
        """
        file = self._read_with(pq.ParquetFile, name, read_dictionary=["group"])
        for number in range(file.num_row_groups):
            yield from filter(
                len, file.read_row_group(number, columns).combine_chunks().to_batches()
            )

    def view(self, thresholds: pd.DataFrame, cells: pd.DataFrame) -> "Results":
        """Return a shallow copy in which the tables `thresholds` and `cells` are replaced."""
        other = object.__new__(Results)
        vars(other).update(vars(self), thresholds=thresholds, cells=cells)
        return other

    def _overview(self) -> tuple[str, pd.DataFrame, list[str]]:
        """Return what is printed for the results: a heading, a row for each group, and warnings."""
        from qsweep.analysis.summary_table import brief

        runs = self.length("runs")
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
        heading, table, notes = self._overview()
        return "\n".join([heading, table.to_string(index=False, max_rows=_MOST_ROWS), *notes])

    def _repr_html_(self) -> str | None:
        if "thresholds" not in self._files:
            return None
        heading, table, notes = self._overview()
        first, *last = (f"<p>{html.escape(text)}</p>" for text in [heading, *notes])
        return "".join([first, table.to_html(index=False, max_rows=_MOST_ROWS), *last])

    def computed_by(self) -> list[provenance.Origin]:
        """Return each combination of software and CPU that computed some of the study's results."""
        return provenance.listed(self._read_with(pq.read_metadata, "runs").metadata)

    def stamp(self, name: str) -> str:
        """Return the stamp of the table `name`: the hash of the settings and code that made it."""
        return str(self._read_with(output_freshness.of_table, name))


def load(folder: str | os.PathLike[str] = "results") -> Results:
    """Open the tables of a finished study. The study's plugins are not needed.

    Args:
        folder: The study's output folder, or a folder that contains it under the name `results`.
            Default "results".
    """
    path = Path(folder).expanduser().absolute()
    for output in (path, path / "results"):
        if (output / "runs.parquet").is_file():
            return Results(output)
    advice = "finish the study" if (path / "store").is_dir() else "name a study's output folder"
    raise QsweepError(f"there is no runs.parquet in {path}; {advice}")
