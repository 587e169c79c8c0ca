"""Any columns of one study or several, side by side in one long table."""

import difflib
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from qsweep._util.errors import QsweepError
from qsweep._util.validation import to_real, to_values
from qsweep.analysis.time_curves import on_one_clock
from qsweep.analysis.varied_settings import CERTIFIED_BY, coordinates
from qsweep.engines.recording import SCALARS
from qsweep.engines.settings import CURVE_VALUES
from qsweep.figures.row_filter import narrow, of_groups, with_delta
from qsweep.store.results import Results
from qsweep.store.study import Group

STUDY, TIME = "study", "time"
LISTS = "holds lists, and only numbers and names can be compared"
SIZES = ["n", "alpha", "n_over_d2"]
# From coarse to fine.
GROUPS, CELLS, CERTIFICATES, RUNS, SAMPLES = range(5)
_GROUP, _CELL, _RUN = ([STUDY, "group", *more] for more in ([], ["n"], ["n", "seed"]))
_ROWS = {GROUPS: "groups", CELLS: "cells", CERTIFICATES: "certificates", RUNS: "runs"}


def _stacked(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    parts = [table.assign(**{STUDY: name}) for name, table in tables.items()]
    return pd.concat([part for part in parts if len(part)] or parts[:1], ignore_index=True)


def _times(value: object) -> list[float]:
    try:
        return sorted(set(map(to_real, to_values(value))))
    except ValueError as error:
        raise QsweepError(f"time: {error}") from None


def _attach(
    rows: pd.DataFrame, table: pd.DataFrame, keys: list[str], names: set[str]
) -> pd.DataFrame:
    return rows.merge(table[keys + [name for name in table if name in names - set(rows)]], on=keys)


def _recording(runs: pd.DataFrame, groups: Mapping[str, Group], name: str) -> pd.DataFrame:
    """Those that record this."""
    chosen = pd.Series(False, runs.index)
    for key, own in runs.groupby("group"):
        if name in groups[key].recording.names:
            chosen[own.index] = groups[key].records(own["seed"], own["n"])
    return runs[chosen]


class Joined:
    """The rows that a selection leaves of the table that has x and y, with coarser tables' columns.

    Attributes:
        level: The table that a row comes from.
        settings: The columns that say which group a row is of.
        labels: For each chosen group, by study and key: the settings that vary, as text.
    """

    def __init__(
        self,
        studies: Mapping[str, Results],
        x: str,
        y: str,
        splits: Sequence[str],
        selection: Mapping[str, object],
    ) -> None:
        self._studies = studies
        self._groups = with_delta(_stacked({k: r.thresholds for k, r in studies.items()}))
        self._cells = _stacked({name: results.cells for name, results in studies.items()})
        self.settings = of_groups(self._groups)
        labels = coordinates(self._groups).assign(**self._groups[_GROUP])
        named = [x, y, *splits, *selection]
        timed = y != TIME and TIME in named and (x == TIME or self._moves(y))
        levels = {name: self._level(name) for name in named if not (timed and name in (TIME, y))}
        self.level = SAMPLES if timed else max(levels[x], levels[y])
        if not timed and CERTIFICATES in (levels[x], levels[y]):
            self.level = CERTIFICATES
        for name, level in levels.items():
            if not self._reaches(name, level):
                raise QsweepError(
                    f"{name} is not a column of the {_ROWS[self.level]}, which {y} comes from"
                )
        later = dict(selection)
        for name in [name for name in selection if name in [*self.settings, STUDY]]:
            self._groups = narrow(self._groups, name, later.pop(name))
        self._cells = self._cells.merge(self._groups[_GROUP])
        for name in [name for name in selection if name in SIZES]:
            self._cells = narrow(self._cells, name, later.pop(name), "cell")
        self.labels, self.groups = labels.loc[self._groups.index], self._groups
        self._times = _times(later.pop(TIME)) if timed and TIME in later else None
        self._named, self._y = named, y
        self._later, self._whole = later, STUDY not in selection

    def _moves(self, name: str) -> bool:
        recorded = (results.recording.names for results in self._studies.values())
        return name in CURVE_VALUES or name in SCALARS or any(name in own for own in recorded)

    def _columns(self, table: str) -> list[str]:
        return [name for results in self._studies.values() for name in results.columns(table)]

    def _level(self, name: str) -> int:
        """What both runs and cells have, such as `unique`, is the runs' own."""
        if name in self._groups:
            return GROUPS
        if name in SIZES:
            return CELLS
        tables = {RUNS: self._columns("runs"), CELLS: list(self._cells)}
        tables[CERTIFICATES] = self._columns("certificates")
        for level, columns in tables.items():
            if name in columns:
                return level
        if self._moves(name):
            raise QsweepError(
                f'{name} is recorded along runs; give x="time", or a time, as in time=0'
            )
        known = {*self._groups, *(column for columns in tables.values() for column in columns)}
        close = difflib.get_close_matches(str(name), known, n=1)
        advice = f"; did you mean {close[0]!r}?" if close else ""
        raise QsweepError(f"no table has a column {name!r}{advice}")

    def _reaches(self, name: str, level: int) -> bool:
        """Whether each row has one value of this column."""
        if CERTIFICATES in (self.level, level):
            return self.level == CERTIFICATES and (
                level == GROUPS or name in self._columns("certificates")
            )
        return level <= self.level

    def _read(self, study: str, table: str, columns: list[str]) -> pd.DataFrame:
        results, cells = self._studies[study], self._cells[self._cells[STUDY] == study]
        groups, sizes = (pc.field(key).isin(cells[key].unique().tolist()) for key in ("group", "n"))
        present = [name for name in results.columns(table) if name in columns]
        return results.read(table, present, groups & sizes)

    def _runs(self, names: set[str]) -> pd.DataFrame:
        shared = set(self.settings) - {"learning_rate"}  # under `auto`, each run has its own
        wanted = [*_RUN, "outcome", "final_time", *(names - shared)]
        studies = self._cells[STUDY].unique()
        runs = _stacked({name: self._read(name, "runs", wanted) for name in studies})
        return runs[runs["outcome"].notna()].merge(self._cells[_CELL])

    def _samples(self, runs: pd.DataFrame) -> pd.DataFrame:
        """The runs of each cell on one clock, on which a run that has ended keeps its value."""
        y, asked, parts = self._y, self._times, []
        for study, own in runs.groupby(STUDY, sort=False):
            results, table = self._studies[study], "curves" if y in CURVE_VALUES else "trajectories"
            if y not in results.columns(table):
                advice = f"; add it to `record` in {study}" if self._moves(y) else ""
                raise QsweepError(f"{y} was not recorded against time{advice}")
            groups = results.study.by_key
            own = own if table == "curves" else _recording(own, groups, y)
            along = self._read(study, table, [*_RUN, TIME, y]).merge(own[_RUN[1:]])
            if y in own:  # a run's end may lie between the times of a record
                along = pd.concat([along, own.assign(time=own["final_time"])[list(along)]])
            along = along.drop_duplicates([*_RUN[1:], TIME]).sort_values(["seed", TIME])
            for (group, n), cell in along.groupby(_CELL[1:]):
                times = None if table == "curves" else groups[group].recording.record_times
                clock, seeds, values = on_one_clock(cell, y, asked or times, beyond=bool(asked))
                values = values[..., 0] if y == "hessian" else values
                if values.ndim > 2:
                    raise QsweepError(f"{y} {LISTS}")
                keys = {STUDY: study, "group": group, "n": n, "seed": np.repeat(seeds, len(clock))}
                parts.append(
                    pd.DataFrame(keys | {TIME: np.tile(clock, len(seeds)), y: values.ravel()})
                )
        return pd.concat(parts, ignore_index=True) if parts else runs[:0]

    def rows(self, companions: Sequence[str]) -> pd.DataFrame:
        """With the columns that were named, and those of the `companions` that there are."""
        names = {*self._named, *companions, *SIZES}
        if self.level == CERTIFICATES:
            tables = {
                name: results.computed("certificates") for name, results in self._studies.items()
            }
            first = self._groups.drop_duplicates([STUDY, *CERTIFIED_BY])
            rows = _stacked(tables).merge(first[[*_GROUP, *CERTIFIED_BY]])
        elif self.level >= RUNS and len(self._cells):
            rows = self._runs(names)
        else:
            rows = self._groups[_GROUP] if self.level == GROUPS else self._cells[_CELL]
        if "n" in rows:
            rows = _attach(rows, self._cells, _CELL, names)
        rows = _attach(rows, self._groups, _GROUP, names)
        for name, wanted in self._later.items() if len(rows) else []:
            rows = narrow(rows, name, wanted, "row")
        if "outcome" in rows and "outcome" not in self._named:
            rows = rows[rows["outcome"] != "diverged"]
        if self.level == SAMPLES and len(rows):
            rows = _attach(self._samples(rows), rows, _RUN, names)
        missing = [name for name in self._studies if name not in set(rows[STUDY])]
        if rows.empty or (missing and self._whole):
            raise QsweepError(f"there is nothing to show: this leaves no run of {missing[0]}")
        return rows
