"""A study's summary, in Markdown."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from qsweep.analysis.axes import SETTINGS, coordinates, show
from qsweep.analysis.claims import tested_claims
from qsweep.engines.settings import OUTCOMES, UNSTABLE

_MOST_LISTED = 200


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table that lines up as plain text too."""
    cells = [[str(cell).replace("|", "\\|") for cell in row] for row in [header, *rows]]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _number(value: Any) -> str:
    return "" if pd.isna(value) else f"{value:.2f}"


def _interval(row: Any, name: str) -> str:
    low, high = row.get(f"{name}_low"), row.get(f"{name}_high")
    return "" if pd.isna(low) else f"{low:.2f} to {high:.2f}"


def threshold_table(thresholds: pd.DataFrame, labels: pd.DataFrame) -> str:
    """The fits, each named by its row of `labels`. Columns with nothing in them are left out."""
    rows = [
        {
            **labels.loc[index],
            "α_c": _number(row["alpha_c"]) or row["status"],
            "t interval": _interval(row, "ci"),
            "bootstrap": _interval(row, "bootstrap"),
            "fit window": _interval(row, "window"),
            "θ": _number(row["theta"]),
            "half recover": _number(row["alpha_half"]),
            "certified": _number(row.get("alpha_unique")),
            "(A.16)": _number(row.get("alpha_paper")),
        }
        for index, row in thresholds.iterrows()
    ]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return markdown(header, ([row[name] for name in header] for row in rows))


def rate_advice(runs: pd.DataFrame) -> list[str]:
    unstable = runs[runs["outcome"].isin(UNSTABLE)]
    return [
        f"At d = {d}, {len(rows):,} runs oscillated or diverged, and count as not recovered. "
        f"learning_rate: {rows['stable_learning_rate'].min():g} should be stable for all of them."
        for d, rows in unstable.groupby("d")
    ]


def _settings(thresholds: pd.DataFrame, cells: pd.DataFrame, fit: Mapping[str, Any]) -> str:
    def listed(column: pd.Series) -> str:
        values = [show(value) for value in column.drop_duplicates().sort_values().tolist()]
        return ", ".join(values) if len(values) <= 12 else f"{values[0]} to {values[-1]}"

    rows = [(name, listed(thresholds[name])) for name in ["d", "m_star", *SETTINGS]]
    if len(cells):
        rows += [("alpha", listed(cells["alpha"])), ("seeds", listed(cells["runs"]))]
    return markdown(["Setting", "Values"], rows + [(f"fit.{k}", show(v)) for k, v in fit.items()])


def _outcomes(runs: pd.DataFrame) -> str:
    verdicts = runs["unique"].map({True: "unique", False: "not unique"}).fillna("no verdict")
    counts = pd.crosstab(runs["outcome"], verdicts).reindex(
        index=OUTCOMES, columns=["unique", "not unique", "no verdict"], fill_value=0
    )
    counts.insert(0, "runs", counts.sum(axis=1))
    rows = [[name, *(f"{count:,}" for count in row)] for name, row in counts.iterrows()]
    return markdown(["Outcome", *counts.columns], rows)


def _agreement(
    thresholds: pd.DataFrame, runs: pd.DataFrame, certificates: pd.DataFrame
) -> list[str]:
    notes = [
        f"Theory lines and this comparison leave out some groups: {note}."
        for note in thresholds["note"].dropna().unique()
    ]
    if certificates.empty:
        return ["This study has no certificates.", *notes]
    open_seeds = (certificates["n_unique"] != certificates["n_not_unique"] + 1).sum()
    predicted = runs[runs["group"].isin(thresholds.loc[thresholds["note"].isna(), "group"])]
    ended = predicted[predicted["outcome"].isin(["recovered", "overfit"])].dropna(subset="unique")
    untrained = ended["final_time"] == 0
    ended = ended[~untrained]
    odd = ended[(ended["outcome"] == "recovered") != ended["unique"].astype(bool)]
    if untrained.any():
        notes.append(f"It leaves out {untrained.sum():,} runs that start within the threshold.")
    parts = [
        f"Rounding left the smallest unique n open for {open_seeds} of {len(certificates):,} "
        f"certified seeds. Of {len(ended):,} runs that recovered or overfit and have a verdict, "
        f"{len(odd):,} disagree with it."
    ]
    if len(odd):
        listed = odd.head(_MOST_LISTED).merge(certificates, on=["d", "m_star", "seed"])
        names = ["d", "m_star", "n", "seed", "outcome", "population_loss", "n_unique", "group"]
        parts += [
            "A run is `recovered` without being unique if it tends to a "
            "rival whose population loss is below the threshold; `qsweep train --threshold 0` "
            "shows where it ends. It is `overfit` though unique if a wrong matrix fits almost to "
            "rounding, so that leaving it would take longer than the overfit test waits."
            + (f" The first {_MOST_LISTED} follow." if len(odd) > _MOST_LISTED else ""),
            markdown(names, listed[names].astype(object).map(show).to_numpy()),
        ]
    return parts + notes


def summarise(
    thresholds: pd.DataFrame,
    cells: pd.DataFrame,
    runs: pd.DataFrame,
    certificates: pd.DataFrame,
    fit: Mapping[str, Any],
    partial: bool,
) -> str:
    claims = [(*c[:3], "yes" if c.agrees else "**no**") for c in tested_claims(thresholds, runs)]
    seconds = runs["cpu_seconds"].sum() + certificates["cpu_seconds"].sum()
    parts = [
        "# Summary (PARTIAL: the sweep has not finished)" if partial else "# Summary",
        f"{len(runs):,} runs and {len(certificates):,} certified seeds, "
        f"in {seconds:,.0f} CPU seconds.",
        "## Settings",
        _settings(thresholds, cells, fit),
        "## Outcomes",
        _outcomes(runs),
        *rate_advice(runs),
        "## Thresholds",
        "α_c is extrapolated from the convergence times. `certified` is the median of each "
        "seed's smallest unique n, divided by d.",
        threshold_table(thresholds, coordinates(thresholds)),
        "## Agreement with the certificates",
        *_agreement(thresholds, runs, certificates),
        "## The paper's claims",
        markdown(["Claim", "Paper", "Ours", "Agrees"], claims)
        if claims
        else "This study tests none of them.",
    ]
    return "\n\n".join(parts) + "\n"
