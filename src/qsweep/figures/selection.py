"""Choosing some of a study's groups by their settings."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from qsweep.analysis.axes import SETTINGS, coordinates, show, shown
from qsweep.errors import QsweepError
from qsweep.fields import to_choice, to_list
from qsweep.store.results import Results


def _matches(groups: pd.DataFrame, name: str, value: object) -> pd.Series:
    """By value, or by the text that a figure shows for it."""
    column = groups[name]
    if isinstance(value, Real) and pd.api.types.is_numeric_dtype(column):
        return pd.Series(
            np.isclose(column.astype(float), float(value), rtol=1e-9, atol=0), groups.index
        )
    text = str(to_choice(show(value))).replace("centered", "centred")
    return (shown(groups, name) == text) | (coordinates(groups).get(name, "") == text)


def select(results: Results, settings: Mapping[str, Any]) -> Results:
    groups = results.thresholds
    groups = groups.assign(delta=groups["label_noise"] ** 2 / groups["d"])
    names, kept = ["d", "m_star", *SETTINGS, "delta", "group"], pd.Series(True, groups.index)
    for name, wanted in settings.items():
        if name not in names:
            varying = ", ".join(coordinates(groups))
            raise QsweepError(f"{name!r} is not a setting; this study's groups differ in {varying}")
        chosen = pd.Series(False, groups.index)
        for value in to_list(wanted) if np.size(wanted) else [wanted]:
            found = _matches(groups, name, value) & kept if not np.ndim(value) else chosen
            if not found.any():
                values = ", ".join(shown(groups[kept], name).unique())
                raise QsweepError(f"no group has {name} = {value}; the choices are {values}")
            chosen |= found
        kept = chosen
    cells = results.cells
    return results.view(results.thresholds[kept], cells[cells["group"].isin(groups["group"][kept])])
