"""The selection of rows of a study's tables by keyword arguments such as `d=8, m_star=[1, 2]`."""

from collections.abc import Mapping
from numbers import Real

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from qsweep._util.errors import QsweepError
from qsweep._util.python_values import NOISE, before_float32
from qsweep._util.settings_validation import to_choice, to_values
from qsweep.analysis.varied_settings import SETTINGS, coordinates, settings_of, show, shown
from qsweep.store.result_tables import Results

_GROUP_COLUMNS = ["d", "m_star", *SETTINGS, "delta", "group", "name"]
_POWERS = {"alpha": 1, "n_over_d2": 2}  # the power of d by which each of these ratios divides n
_MOST_CHOICES = 20  # the most values that an error message lists


def group_columns(groups: pd.DataFrame) -> list[str]:
    """Return the names of the columns that identify a group of runs: its settings and its key.

    `groups` holds rows of the `thresholds` table. The settings of their plugins are included.
    """
    return [*dict.fromkeys([*_GROUP_COLUMNS, *settings_of(groups)])]


def _text(value: object) -> str:
    """Return a value as text in one standard spelling, so that equal settings compare equal."""
    return str(to_choice(show(value))).replace("centered", "centred")


def _matches(table: pd.DataFrame, name: str, value: object) -> pd.Series:
    """Return a mask of the rows of `table` whose column `name` matches `value`.

    A row matches by its numerical value, up to rounding, or by the text that a figure shows for it.
    A value of `alpha` or `n_over_d2` also matches the n to which a config would round it.
    """
    column = table[name]
    if isinstance(value, Real) and pd.api.types.is_numeric_dtype(column):
        number = before_float32(float(value))
        if column.dtype.kind == "i":
            return column == value
        matched = pd.Series(
            np.isclose(column.astype(float), number, rtol=1e-9, atol=0), table.index
        )
        if name in _POWERS:
            sizes = np.floor(number * (1 + NOISE) * table["d"] ** _POWERS[name])
            return matched | (table["n"] == sizes)
        return matched if matched.any() else shown(table, name) == f"{number:.12g}"
    matched = shown(table, name).map(_text) == _text(value)
    if name in _GROUP_COLUMNS:  # also match a value that is written in terms of d, such as m = 0.5d
        matched |= coordinates(table).get(name, "") == _text(value)
    return matched


def narrow(table: pd.DataFrame, name: str, wanted: object, noun: str = "group") -> pd.DataFrame:
    """Return the rows of `table` whose column `name` has the value, or any of the values, `wanted`.

    If some wanted value matches no row, a `QsweepError` lists the values that exist. `noun` is that
    message's word for a row.
    """
    try:
        values = to_values(wanted)
    except ValueError:
        values = [None if wanted is None else repr(wanted)]
    chosen = pd.Series(False, table.index)
    for value in values:
        matched = _matches(table, name, value if np.ndim(value) == 0 else repr(value))
        if not matched.any():
            choices = shown(table.drop_duplicates(name).sort_values(name), name).tolist()
            listed = ", ".join(choices[:_MOST_CHOICES] + ["…"] * (len(choices) > _MOST_CHOICES))
            raise QsweepError(f"no {noun} has {name} = {value}; the choices are {listed}")
        chosen |= matched
    return table[chosen]


def with_delta(groups: pd.DataFrame) -> pd.DataFrame:
    """Return `groups` with a column `delta`: the variance of the label noise divided by d.

    The values are rounded to 14 digits, so that one `delta` in a config is equal at every d.
    """
    deltas = (groups["label_noise"] ** 2 / groups["d"]).map("{:.14g}".format)
    return groups.assign(delta=deltas.astype(float))


def select(results: Results, settings: Mapping[str, object]) -> Results:
    """Return a view of `results` with only the groups of runs that have the given settings.

    `settings` maps a setting's name to a value or a list of values. An unknown name, or a value
    that no group has, raises `QsweepError`.
    """
    groups, cells = with_delta(results.thresholds), results.cells
    for name, wanted in settings.items():
        if name not in group_columns(groups):
            varying = ", ".join(coordinates(results.thresholds))
            raise QsweepError(f"{name!r} is not a setting; this study's groups differ in {varying}")
        groups = narrow(groups, name, wanted)
    return results.view(
        results.thresholds.loc[groups.index], cells[cells["group"].isin(groups["group"])]
    )


def select_runs(results: Results, wanted: Mapping[str, object]) -> Results:
    """Return a view of `results` with only the runs that have the `wanted` values of n and seed.

    A value that no run of the view's groups has raises `QsweepError`.
    """
    if not wanted:
        return results
    in_view = pc.field("group").isin(results.thresholds["group"].tolist())
    runs = results.read("runs", ["group", "n", "seed"], in_view & pc.field("error").is_null())
    for name, values in wanted.items():
        runs = narrow(runs, name, values, "run")
    cells = results.cells.merge(runs[["group", "n"]].drop_duplicates())
    view = results.view(results.thresholds, cells)
    view._sizes, view._seeds = (
        sorted(set(runs[name])) if name in wanted else [] for name in ("n", "seed")
    )
    return view
