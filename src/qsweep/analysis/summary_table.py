"""A study's result in few words: a threshold where runs recover, and else their final error."""

import pandas as pd

from qsweep.analysis.diagnostics import TRAPPED, doubted
from qsweep.analysis.varied_settings import coordinates, engines_of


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


def error_text(cell: pd.Series, column: str) -> str:
    if cell["diverged"] == 1:
        return "diverged"
    return "" if pd.isna(cell[column]) else f"{cell[column]:.3g}" + "‡" * bool(cell["diverged"] > 0)


def remarks(thresholds: pd.DataFrame) -> pd.Series:
    """What casts doubt on the numbers of each group, for the groups that have any such thing."""
    estimated = thresholds["estimated_on"].map(
        "the population loss is estimated on {}".format, na_action="ignore"
    )
    parts = pd.concat([thresholds["warning"], estimated], axis=1).astype(object)
    texts = pd.Series([". ".join(row.dropna()) for _, row in parts.iterrows()], parts.index, str)
    return texts[texts != ""]


def brief(thresholds: pd.DataFrame, cells: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """A row of text for each group, without the columns that would be empty, and its footnotes."""
    blind, table = never_recover(thresholds, cells), coordinates(thresholds)
    law, half = (
        ["alpha_c", "ci_low", "ci_high"],
        ["alpha_half", "alpha_half_low", "alpha_half_high"],
    )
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
    numbers_of = {text: f"[{k}]" for k, text in enumerate(remarks(thresholds).unique(), 1)}
    table["see"] = remarks(thresholds).map(numbers_of).reindex(table.index, fill_value="")
    notes = [f"{number} {text}." for text, number in numbers_of.items()]
    return table.loc[:, (table != "").any()], notes
