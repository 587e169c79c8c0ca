"""Fitting a table from another simulator, group by group."""

from typing import Any

import pandas as pd

from qsweep.analysis.fit import fit_threshold
from qsweep.analysis.groups import theory_lines

_UNFITTED = ["alpha_paper", "alpha_statistical", "alpha_predicted", "alpha_unique"]


def grouping(table: pd.DataFrame) -> list[str]:
    return [name for name in table if name not in ("alpha", "time", "seed")]


def fit_groups(table: pd.DataFrame, **settings: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
    """(thresholds, cells), with a fit for each value of the columns beside alpha, time and seed.

    In the cells, `group` is the row of the thresholds.
    """
    keys = grouping(table)
    records, cells = [], []
    for number, (values, rows) in enumerate(table.groupby(keys) if keys else [((), table)]):
        fit = fit_threshold(rows, **settings)
        record = {"d": None, "m_star": None, **dict(zip(keys, values, strict=True))}
        record |= fit.record() | dict.fromkeys(_UNFITTED)
        if record["d"] and record["m_star"]:
            record |= theory_lines(int(record["d"]), int(record["m_star"]))
        records.append(record)
        cells.append(fit.cells.assign(group=number))
    return pd.DataFrame(records), pd.concat(cells)
