"""The join of the tables of one study or several into one table, for `qsweep.plot.compare`.

A group is the set of runs that share every setting but the sample size n and the seed. A cell is
one group at one n.
"""

import difflib
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from qsweep._util.errors import QsweepError
from qsweep._util.settings_validation import to_real, to_values
from qsweep.analysis.time_curves import interpolate_runs
from qsweep.analysis.varied_settings import CERTIFIED_BY, certified_by, coordinates
from qsweep.engines.recording_settings import SCALARS
from qsweep.engines.settings import CURVE_VALUES
from qsweep.figures.row_filter import group_columns, narrow, with_delta
from qsweep.store.result_tables import Results
from qsweep.store.study_definition import Group

STUDY, TIME = "study", "time"
# The end of the error message for a column that cannot be plotted.
LISTS = "holds lists, and only numbers and names can be compared"
SIZES = ["n", "alpha", "n_over_d2"]  # the sample size in its three units: n, n/d and n/d²
# The levels of detail that a row can have, from coarse to fine. A sample is one run at one time.
GROUPS, CELLS, CERTIFICATES, RUNS, SAMPLES = range(5)
# The key columns that identify a group, a cell and a run.
_GROUP, _CELL, _RUN = ([STUDY, "group", *more] for more in ([], ["n"], ["n", "seed"]))
_ROWS = {
    GROUPS: "groups",
    CELLS: "cells",
    CERTIFICATES: "certificates",
    RUNS: "runs",
    SAMPLES: "curves",
}


def _stacked(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Concatenate tables that are given by study name, with each name in a new column `study`."""
    parts = [table.assign(**{STUDY: name}) for name, table in tables.items()]
    return pd.concat([part for part in parts if len(part)] or parts[:1], ignore_index=True)


def _times(value: object) -> list[float]:
    """Return the user's `time=` selection as a sorted list of distinct numbers."""
    try:
        return sorted(set(map(to_real, to_values(value))))
    except ValueError as error:
        raise QsweepError(f"time: {error}") from None


def _attach(
    rows: pd.DataFrame, table: pd.DataFrame, keys: list[str], names: set[str]
) -> pd.DataFrame:
    """Return `rows` joined with `table` on `keys`, to add the columns in `names` that it lacks."""
    return rows.merge(table[keys + [name for name in table if name in names - set(rows)]], on=keys)


def _recording(runs: pd.DataFrame, groups: Mapping[str, Group], name: str) -> pd.DataFrame:
    """Return the rows of `runs` for the runs that record the quantity `name` during training."""
    chosen = pd.Series(False, runs.index)
    for key, group_runs in runs.groupby("group"):
        if name in groups[key].recording.names:
            chosen[group_runs.index] = groups[key].records(group_runs["seed"], group_runs["n"])
    return runs[chosen]


class JoinedTable:
    """The rows that a comparison plots, joined from the tables of one study or several.

    The rows come from the table that holds both x and y, narrowed by the user's selection. Columns
    of coarser tables, such as a group's settings, are added to each row.

    Attributes:
        level: What one row is: `GROUPS`, `CELLS`, `CERTIFICATES`, `RUNS` or `SAMPLES`.
        settings: The names of the columns that identify a row's group.
        groups: The rows of the `thresholds` tables that the selection keeps.
        labels: For each of those groups, its study, its key, and the varying settings as text.
    """

    def __init__(
        self,
        studies: Mapping[str, Results],
        x: str,
        y: str,
        splits: Sequence[str],
        selection: Mapping[str, object],
    ) -> None:
        """Find the table that holds `x` and `y`, and select its groups and sample sizes.

        Args:
            studies: The results of each study, by name.
            x: The column on the horizontal axis.
            y: The column on the vertical axis.
            splits: The columns that the user chose for colours and panels.
            selection: For any columns, the value or values to keep.
        """
        self._studies = studies
        self._groups = with_delta(_stacked({k: r.thresholds for k, r in studies.items()}))
        self._cells = _stacked({name: results.cells for name, results in studies.items()})
        self.settings = group_columns(self._groups)
        labels = coordinates(self._groups).assign(**self._groups[_GROUP])
        named = [x, y, *splits, *selection]
        timed = y != TIME and TIME in named and (x == TIME or self._is_timed(y))
        levels = {name: self._level(name) for name in named if not (timed and name in (TIME, y))}
        self.level = SAMPLES if timed else max(levels[x], levels[y])
        if not timed and CERTIFICATES in (levels[x], levels[y]):
            self.level = CERTIFICATES
        for name, level in levels.items():
            if not self._reaches(name, level):
                raise QsweepError(
                    f"{name} is not a column of the {_ROWS[self.level]}, which {y} comes from; "
                    "leave it out, or plot columns of another table"
                )
        remaining = dict(selection)
        for name in [name for name in selection if name in [*self.settings, STUDY]]:
            self._groups = narrow(self._groups, name, remaining.pop(name))
        self._cells = self._cells.merge(self._groups[_GROUP])
        for name in [name for name in selection if name in SIZES]:
            self._cells = narrow(self._cells, name, remaining.pop(name), "cell")
        self.labels, self.groups = labels.loc[self._groups.index], self._groups
        self._times = _times(remaining.pop(TIME)) if timed and TIME in remaining else None
        self._named, self._y = named, y
        self._row_selection, self._needs_every_study = remaining, STUDY not in selection

    def _is_timed(self, name: str) -> bool:
        """Return whether the quantity `name` is one that runs can record against training time."""
        recorded = (results.recording.names for results in self._studies.values())
        return name in CURVE_VALUES or name in SCALARS or any(name in names for names in recorded)

    def _columns(self, table: str) -> list[str]:
        """Return the names of the columns that the table called `table` has in any study."""
        return [name for results in self._studies.values() for name in results.columns(table)]

    def _level(self, name: str) -> int:
        """Return the level of the table that holds the column `name`, such as `CELLS` or `RUNS`.

        A column that both the runs and the cells have, such as `unique`, is taken from the runs. An
        unknown name raises `QsweepError`.
        """
        if name in self._groups:
            return GROUPS
        if name in SIZES:
            return CELLS
        tables = {RUNS: self._columns("runs"), CELLS: list(self._cells)}
        tables[CERTIFICATES] = self._columns("certificates")
        for level, columns in tables.items():
            if name in columns:
                return level
        if self._is_timed(name):
            raise QsweepError(
                f'{name} is recorded along runs; give x="time", or a time, as in time=0'
            )
        known = {*self._groups, *(column for columns in tables.values() for column in columns)}
        close = difflib.get_close_matches(str(name), known, n=1)
        advice = f"; did you mean {close[0]!r}?" if close else ""
        raise QsweepError(f"no table has a column {name!r}{advice}")

    def _reaches(self, name: str, level: int) -> bool:
        """Return whether the column `name`, at `level`, has one value for each plotted row."""
        if CERTIFICATES in (self.level, level):
            return self.level == CERTIFICATES and (
                level == GROUPS or name in self._columns("certificates")
            )
        return level <= self.level

    def _read(self, study: str, table: str, columns: list[str]) -> pd.DataFrame:
        """Read the `columns` that exist in one study's table, for the selected groups and sizes."""
        results, cells = self._studies[study], self._cells[self._cells[STUDY] == study]
        groups, sizes = (pc.field(key).isin(cells[key].unique().tolist()) for key in ("group", "n"))
        present = [name for name in results.columns(table) if name in columns]
        return results.read(table, present, groups & sizes)

    def _runs(self, names: set[str]) -> pd.DataFrame:
        """Return a row for each computed run of the selected cells, with its columns in `names`."""
        shared = set(self.settings) - {"learning_rate"}  # under `auto`, the rate differs by run
        wanted = [*_RUN, "outcome", "final_time", *(names - shared)]
        studies = self._cells[STUDY].unique()
        runs = _stacked({name: self._read(name, "runs", wanted) for name in studies})
        return runs[runs["outcome"].notna()].merge(self._cells[_CELL])

    def _samples(self, runs: pd.DataFrame) -> pd.DataFrame:
        """Return the value of y along the given runs, with one row for each run and time.

        The runs of each cell are interpolated onto common times. A run that has ended keeps its
        last value at later times.
        """
        y, asked_times, parts = self._y, self._times, []
        for study, study_runs in runs.groupby(STUDY, sort=False):
            results, table = self._studies[study], "curves" if y in CURVE_VALUES else "trajectories"
            if y not in results.columns(table):
                advice = f"; add it to `record` in {study}" if self._is_timed(y) else ""
                raise QsweepError(f"{y} was not recorded against time{advice}")
            groups = results.study.by_key
            study_runs = study_runs if table == "curves" else _recording(study_runs, groups, y)
            history = self._read(study, table, [*_RUN, TIME, y]).merge(study_runs[_RUN[1:]])
            if y in study_runs:  # add each run's final value, which may lie between recorded times
                finals = study_runs.assign(time=study_runs["final_time"]).dropna(subset=y)
                history = pd.concat([history, finals[list(history)]])
            history = history.drop_duplicates([*_RUN[1:], TIME]).sort_values(["seed", TIME])
            for (group, n), cell in history.groupby(_CELL[1:]):
                times = None if table == "curves" else groups[group].recording.record_times
                clock, seeds, values = interpolate_runs(
                    cell, y, asked_times or times, beyond=bool(asked_times)
                )
                values = values[..., 0] if y == "hessian" else values
                if values.ndim > 2:
                    raise QsweepError(f"{y} {LISTS}")
                keys = {STUDY: study, "group": group, "n": n, "seed": np.repeat(seeds, len(clock))}
                parts.append(
                    pd.DataFrame(keys | {TIME: np.tile(clock, len(seeds)), y: values.ravel()})
                )
        return pd.concat(parts, ignore_index=True) if parts else runs[:0]

    def rows(self, companions: Sequence[str]) -> pd.DataFrame:
        """Return the table of selected rows, with every column that the user named.

        `companions` names further columns to include if they exist, such as the ends of intervals.
        Runs that diverged are left out unless the user named `outcome`. Raises `QsweepError` if no
        row is left, or if a study loses all its rows though the user did not select by study.
        """
        names = {*self._named, *companions, *SIZES}
        if self.level == CERTIFICATES:
            tables = {
                name: results.computed("certificates") for name, results in self._studies.items()
            }
            first = self._groups.drop_duplicates([STUDY, *CERTIFIED_BY])
            rows = _stacked(tables).merge(first[_GROUP].join(certified_by(first)))
        elif self.level >= RUNS and len(self._cells):
            rows = self._runs(names)
        else:
            rows = self._groups[_GROUP] if self.level == GROUPS else self._cells[_CELL]
        if "n" in rows:
            rows = _attach(rows, self._cells, _CELL, names)
        rows = _attach(rows, self._groups, _GROUP, names)
        for name, wanted in self._row_selection.items() if len(rows) else []:
            rows = narrow(rows, name, wanted, "row")
        if "outcome" in rows and "outcome" not in self._named:
            rows = rows[rows["outcome"] != "diverged"]
        if self.level == SAMPLES and len(rows):
            rows = _attach(self._samples(rows), rows, _RUN, names)
        missing = [name for name in self._studies if name not in set(rows[STUDY])]
        if rows.empty or (missing and self._needs_every_study):
            raise QsweepError(
                f"there is nothing to show: the selection leaves no run of {missing[0]}"
            )
        return rows
