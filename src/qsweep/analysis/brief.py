"""A study's result in few words: a threshold where runs recover, and else their final error."""

from typing import Any

import pandas as pd

from qsweep.analysis.axes import coordinates


def never_recover(thresholds: pd.DataFrame, cells: pd.DataFrame) -> pd.Series:
    """Which groups were trained, and have no run that recovered."""
    return thresholds["group"].map(cells.groupby("group")["recovered"].max()) == 0


def error_text(cell: Any, column: str) -> str:
    if cell["diverged"] == 1:
        return "diverged"
    return "" if pd.isna(cell[column]) else f"{cell[column]:.3g}" + "‡" * bool(cell["diverged"] > 0)


def brief(thresholds: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    """A row of text for each group, without the columns that would be empty."""
    blind, table = never_recover(thresholds, cells), coordinates(thresholds)
    numbers = thresholds[["alpha_c", "ci_low", "ci_high", "alpha_half", "alpha_unique"]]
    text = numbers.map(lambda value: "" if pd.isna(value) else f"{value:.2f}")
    table = table.join(text).assign(status=thresholds["status"].mask(blind, "none recover"))
    last = cells.drop_duplicates("group", keep="last").set_index("group")
    table["final loss, at the largest n"] = [
        error_text(last.loc[key], "loss_median") if erring else ""
        for key, erring in zip(thresholds["group"], blind, strict=True)
    ]
    return table.loc[:, (table != "").any()]
