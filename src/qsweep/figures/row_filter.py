"""Choosing rows of a study's tables by their values."""

from collections.abc import Mapping
from numbers import Real

import numpy as np
import pandas as pd

from qsweep._util.coercion import NOISE, before_float32
from qsweep._util.errors import QsweepError
from qsweep._util.validation import to_choice, to_values
from qsweep.analysis.varied_settings import SETTINGS, coordinates, settings_of, show, shown
from qsweep.store.results import Results

_OF_GROUPS = ["d", "m_star", *SETTINGS, "delta", "group"]
_POWERS = {"alpha": 1, "n_over_d2": 2}  # of d, in a ratio of samples
_MOST_CHOICES = 20


def of_groups(groups: pd.DataFrame) -> list[str]:
    """The columns that say which group a row is of."""
    return [*dict.fromkeys([*_OF_GROUPS, *settings_of(groups)])]


def _text(value: object) -> str:
    return str(to_choice(show(value))).replace("centered", "centred")


def _matches(table: pd.DataFrame, name: str, value: object) -> pd.Series:
    """By value, by the text that a figure shows for it, or by the n that a config makes of it."""
    column = table[name]
    if isinstance(value, Real) and pd.api.types.is_numeric_dtype(column):
        number = before_float32(float(value))
        if column.dtype.kind == "i":
            return column == value
        found = pd.Series(np.isclose(column.astype(float), number, rtol=1e-9, atol=0), table.index)
        if name in _POWERS:
            sizes = np.floor(number * (1 + NOISE) * table["d"] ** _POWERS[name])
            return found | (table["n"] == sizes)
        return found if found.any() else shown(table, name) == f"{number:.12g}"
    found = shown(table, name).map(_text) == _text(value)
    if name in _OF_GROUPS:  # such as m = 0.5d
        found |= coordinates(table).get(name, "") == _text(value)
    return found


def narrow(table: pd.DataFrame, name: str, wanted: object, noun: str = "group") -> pd.DataFrame:
    """The rows that have this value, or any of these values, each of which some row must have."""
    try:
        values = to_values(wanted)
    except ValueError:
        values = [None if wanted is None else repr(wanted)]
    chosen = pd.Series(False, table.index)
    for value in values:
        found = _matches(table, name, value if np.ndim(value) == 0 else repr(value))
        if not found.any():
            choices = shown(table.drop_duplicates(name).sort_values(name), name).tolist()
            listed = ", ".join(choices[:_MOST_CHOICES] + ["…"] * (len(choices) > _MOST_CHOICES))
            raise QsweepError(f"no {noun} has {name} = {value}; the choices are {listed}")
        chosen |= found
    return table[chosen]


def with_delta(groups: pd.DataFrame) -> pd.DataFrame:
    deltas = (groups["label_noise"] ** 2 / groups["d"]).map("{:.14g}".format)
    return groups.assign(delta=deltas.astype(float))


def select(results: Results, settings: Mapping[str, object]) -> Results:
    """The groups with these settings."""
    groups, cells = with_delta(results.thresholds), results.cells
    for name, wanted in settings.items():
        if name not in of_groups(groups):
            varying = ", ".join(coordinates(results.thresholds))
            raise QsweepError(f"{name!r} is not a setting; this study's groups differ in {varying}")
        groups = narrow(groups, name, wanted)
    return results.view(
        results.thresholds.loc[groups.index], cells[cells["group"].isin(groups["group"])]
    )
