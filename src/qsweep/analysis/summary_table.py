"""The short table that `print(results)` shows, and the choice of each group's headline result.

The headline is a threshold for a group whose runs recover, and the final error for any other.
"""

import pandas as pd

from qsweep.analysis.fit_warnings import TRAPPED, has_warning
from qsweep.analysis.power_law import OWN_SUCCESS
from qsweep.analysis.varied_settings import coordinates, engines_of


def never_recover(thresholds: pd.DataFrame, cells: pd.DataFrame) -> pd.Series:
    """Return a mask of the rows of `thresholds` whose groups have runs, of which none recovered."""
    return thresholds["group"].map(cells.groupby("group")["recovered"].max()) == 0


def has_least_trace(thresholds: pd.DataFrame) -> pd.Series:
    """Return a mask of the groups that have a certified threshold of least trace."""
    return thresholds.reindex(columns=["alpha_least_trace"])["alpha_least_trace"].notna()


def success_of(thresholds: pd.DataFrame) -> str | None:
    """Return the user's own measure of success for these groups, such as "mse below 0.001"."""
    own = thresholds[thresholds["status"] == OWN_SUCCESS]
    return str(own["success"].iloc[0]) if len(own) else None


def can_recover(thresholds: pd.DataFrame) -> pd.Series:
    """Return a mask of the groups that have a test of recovery: a threshold or the user's own."""
    return (thresholds["threshold"] > 0) | (thresholds["status"] == OWN_SUCCESS)


def takes_no_step(thresholds: pd.DataFrame) -> pd.Series:
    """Return a mask of the groups that only evaluate their initial weights, with `max_steps: 0`.

    An engine without weights has no initial weights, so its groups are never included.
    """
    has_weights = [engine.has_weights for engine in engines_of(thresholds)]
    return (thresholds["max_steps"] == 0) & pd.Series(has_weights, thresholds.index, bool)


def half_leads(thresholds: pd.DataFrame) -> bool:
    """Return whether `alpha_half`, and not α_c, should be the headline threshold of these groups.

    `alpha_half` is where half of the seeds recover, and α_c comes from a power law through the
    convergence times. `alpha_half` leads if a precision was requested, if only `alpha_half` could
    be estimated, or if any group's runs are trapped.
    """
    only_half = thresholds["alpha_c"].isna().all() and thresholds["alpha_half"].notna().any()
    asked = "precision" in thresholds and thresholds["precision"].notna().any()
    return bool(asked or only_half or has_warning(thresholds, TRAPPED).any())


def error_text(cell: pd.Series, column: str) -> str:
    """Format the error in `column` of one row of the table `cells`, to three significant digits.

    The text ends with ‡ if some of the cell's runs diverged, and is "diverged" if all did.
    """
    if cell["diverged"] == 1:
        return "diverged"
    return "" if pd.isna(cell[column]) else f"{cell[column]:.3g}" + "‡" * bool(cell["diverged"] > 0)


def remarks(thresholds: pd.DataFrame) -> pd.Series:
    """Return the caveats on each group's numbers as one text, for the groups that have any.

    The caveats are the group's warning, and a note if its population loss is only estimated.
    """
    estimated = thresholds["estimated_on"].map(
        "the population loss is estimated on {}".format, na_action="ignore"
    )
    parts = pd.concat([thresholds["warning"], estimated], axis=1).astype(object)
    texts = pd.Series([". ".join(row.dropna()) for _, row in parts.iterrows()], parts.index, str)
    return texts[texts != ""]


def brief(thresholds: pd.DataFrame, cells: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Return a short table of a study's results, with a row of text for each group, and footnotes.

    A row has the group's settings, thresholds and status, and its final loss if no run recovered.
    Columns that are empty in every row are dropped. The column `see` refers to the footnotes by
    number.
    """
    unrecovered, table = never_recover(thresholds, cells), coordinates(thresholds)
    law, half = (
        ["alpha_c", "ci_low", "ci_high"],
        ["alpha_half", "alpha_half_low", "alpha_half_high"],
    )
    certified = ["alpha_unique"] + ["alpha_least_trace"] * int(has_least_trace(thresholds).any())
    numbers = thresholds[[*(half + law if half_leads(thresholds) else law + half), *certified]]
    text = numbers.map(lambda value: "" if pd.isna(value) else f"{value:.2f}")
    table = table.join(text).assign(status=thresholds["status"].mask(unrecovered, "none recover"))
    last = cells.drop_duplicates("group", keep="last").set_index("group")
    table["final loss, at the largest n"] = [
        error_text(last.loc[key], "loss_median") if shows_loss else ""
        for key, shows_loss in zip(thresholds["group"], unrecovered, strict=True)
    ]
    missed = thresholds["precision_reached"].eq(False)
    table["search"] = thresholds["search"].astype(object).where(missed, "")
    footnote_marks = {text: f"[{k}]" for k, text in enumerate(remarks(thresholds).unique(), 1)}
    table["see"] = remarks(thresholds).map(footnote_marks).reindex(table.index, fill_value="")
    notes = [f"{number} {text}." for text, number in footnote_marks.items()]
    return table.loc[:, (table != "").any()], notes
