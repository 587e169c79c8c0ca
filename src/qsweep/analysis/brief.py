"""A study's result in few words: a threshold where runs recover, and else their final error."""

import pandas as pd

from qsweep.analysis.axes import coordinates, engines_of
from qsweep.analysis.doubts import TRAPPED, doubted


def never_recover(thresholds: pd.DataFrame, cells: pd.DataFrame) -> pd.Series:
    """Which groups were trained, and have no run that recovered."""
    return thresholds["group"].map(cells.groupby("group")["recovered"].max()) == 0


def takes_no_step(thresholds: pd.DataFrame) -> pd.Series:
    """Which groups only score their start. An engine without weights has none."""
    starts = [engine.has_weights for engine in engines_of(thresholds)]
    return (thresholds["max_steps"] == 0) & pd.Series(starts, thresholds.index, bool)


def half_leads(thresholds: pd.DataFrame) -> bool:
    """Whether `alpha_half` is these groups' headline: α_c misleads or is missing, or a
    precision was asked for."""
    lawless = thresholds["alpha_c"].isna().all() and thresholds["alpha_half"].notna().any()
    asked = "precision" in thresholds and thresholds["precision"].notna().any()
    return bool(asked or lawless or doubted(thresholds, TRAPPED).any())


def without_trapped_laws(thresholds: pd.DataFrame) -> pd.DataFrame:
    """The table as it is shown: where runs are trapped, that stands in place of α_c."""
    trapped, law = doubted(thresholds, TRAPPED), thresholds[["alpha_c", "ci_low", "ci_high"]]
    status = thresholds["status"].mask(trapped, "trapped")
    return thresholds.assign(**law.astype(float).mask(trapped, axis=0), status=status)


def error_text(cell: pd.Series, column: str) -> str:
    if cell["diverged"] == 1:
        return "diverged"
    return "" if pd.isna(cell[column]) else f"{cell[column]:.3g}" + "‡" * bool(cell["diverged"] > 0)


def brief(thresholds: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    """A row of text for each group, without the columns that would be empty."""
    blind, table = never_recover(thresholds, cells), coordinates(thresholds)
    law, half = (
        ["alpha_c", "ci_low", "ci_high"],
        ["alpha_half", "alpha_half_low", "alpha_half_high"],
    )
    thresholds = without_trapped_laws(thresholds)
    numbers = thresholds[[*(half + law if half_leads(thresholds) else law + half), "alpha_unique"]]
    text = numbers.map(lambda value: "" if pd.isna(value) else f"{value:.2f}")
    table = table.join(text).assign(status=thresholds["status"].mask(blind, "none recover"))
    last = cells.drop_duplicates("group", keep="last").set_index("group")
    table["final loss, at the largest n"] = [
        error_text(last.loc[key], "loss_median") if erring else ""
        for key, erring in zip(thresholds["group"], blind, strict=True)
    ]
    missed = thresholds["precision_reached"].eq(False)
    table["search"] = thresholds["search"].astype(object).where(missed, "")
    return table.loc[:, (table != "").any()]
