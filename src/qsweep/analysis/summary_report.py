"""The text of a study's `summary.md`, built as Markdown from the study's tables."""

import math
from collections.abc import Callable, Collection, Mapping

import numpy as np
import pandas as pd

from qsweep.analysis.certificate_agreement import agreement
from qsweep.analysis.fit_settings import Fit
from qsweep.analysis.fit_warnings import (
    LOOSE_THRESHOLD,
    STOPPED_RUNS,
    TRAPPED,
    UNFINISHED_RUNS,
    UNSTABLE_RUNS,
    has_warning,
    remedies,
)
from qsweep.analysis.large_d_fit import TOO_FEW_D
from qsweep.analysis.markdown_tables import filled, markdown
from qsweep.analysis.paper_claims import tested_claims
from qsweep.analysis.power_law import OK, OWN_SUCCESS
from qsweep.analysis.summary_table import (
    can_recover,
    error_text,
    half_leads,
    has_least_trace,
    never_recover,
    takes_no_step,
)
from qsweep.analysis.varied_settings import (
    coordinates,
    settings_of,
    show,
    shown,
    some,
)
from qsweep.engines.settings import ENGINES, OUTCOMES, UNSTABLE
from qsweep.model.sampling import HELD_OUT

# A function from a row of the table `thresholds` to the text of one entry in a Markdown table.
_Cell = Callable[[pd.Series], str]

MOST_SIZES = 8  # for legibility, the most sample sizes that get a column in a table
# For each kind of warning, the sign that marks the affected numbers, and the footnote's text.
_FOOTNOTES = {
    UNSTABLE_RUNS: (
        "†",
        "Unstable runs, which oscillated or diverged, count as not recovered and may have raised "
        "this threshold.",
    ),
    UNFINISHED_RUNS: (
        "§",
        "Unfinished runs count as not recovered, and would lower this if they went on to recover.",
    ),
    LOOSE_THRESHOLD: (
        "‖",
        "The threshold on the loss is so loose that runs far from the teacher count as recovered.",
    ),
    STOPPED_RUNS: (
        "◊",
        "Some runs stopped at the loss threshold before they met your measure of success.",
    ),
    TRAPPED: (
        "¶",
        "Runs that fail are trapped and not slow, so the power law does not apply. The threshold "
        "is where half recover.",
    ),
}
# What each column of the table of thresholds means, by its heading.
_MEANINGS = {
    "α_c": "the α at which a power law through the convergence times becomes infinite. It "
    "estimates where half of the seeds recover",
    "t interval": "the confidence interval of α_c",
    "θ": "the exponent of that power law",
    "paper's recipe": "α_c as the paper fits it",
    "half recover": "the α at which half of the seeds recover or, with no runs, are certified",
    "transition width": "the range of α over which that share rises from 1/4 to 3/4",
    "certified": "the median, over the row's seeds, of the least α at which no other network "
    "fits the data. Since n is whole, it lies about 1/(2d) higher",
    "least trace": "the same median for the fit of least trace, which PhaseLift and a faint weight "
    "decay find",
    "(A.16)": "the prediction of the paper: Sarao Mannelli, Vanden-Eijnden and Zdeborová (2020)",
    "conjecture": "qsweep's own prediction, which is unproven",
}
# The statuses of groups that have no convergence times, so that α_c means nothing for them.
_TIMELESS = ("not trained", "no dynamics", OWN_SUCCESS)


def _number(value: float | None, places: int = 2) -> str:
    """Format a number to `places` decimal places, or return "" if it is missing."""
    return "" if pd.isna(value) else f"{value:.{places}f}"


def _interval(row: pd.Series, name: str, places: int = 2) -> str:
    """Format the interval in the columns `{name}_low` and `{name}_high` of `row`.

    The result is "a to b", or "above a" or "below b" if one end is missing, or "" if both are.
    """
    low, high = (_number(row.get(f"{name}_{end}"), places) for end in ("low", "high"))
    if low and high:
        return f"{low} to {high}"
    return f"above {low}" if low else high and f"below {high}"


def _signs(row: pd.Series, *phrases: str) -> str:
    """Return the footnote signs, such as †, of those `phrases` that occur in the row's warning."""
    return "".join(_FOOTNOTES[phrase][0] for phrase in phrases if phrase in str(row["warning"]))


def _footnote(thresholds: pd.DataFrame, phrase: str) -> str:
    """Return the footnote for the warning `phrase`: its sign, its text and the rows' remedies."""
    remedy = ", or ".join(remedies(thresholds, phrase))
    return " ".join(_FOOTNOTES[phrase]) + f" To check, {remedy}." * bool(remedy)


def _half_places(row: pd.Series) -> int:
    """Return enough decimal places to tell the row's `alpha_half` from the ends of its interval."""
    span = np.ptp(row[["alpha_half_low", "alpha_half_high"]].to_numpy(float))
    return 2 if np.isnan(span) else max(2, 1 - math.floor(math.log10(max(span, 1e-9))))


# The columns of the table of thresholds, by heading: those from the power law, those from the share
# that recovers, and those from certificates and theory.
_LAW_CELLS: dict[str, _Cell] = {
    "α_c": lambda row: (
        (_number(row["alpha_c"]) or row["status"])
        + _signs(row, TRAPPED, UNSTABLE_RUNS, LOOSE_THRESHOLD)
    ),
    "t interval": lambda row: _interval(row, "ci"),
    "θ": lambda row: _number(row["theta"]),
    "paper's recipe": lambda row: _number(row["alpha_c_plain"]),
}
_HALF_CELLS: dict[str, _Cell] = {
    "half recover": lambda row: (
        _number(row["alpha_half"], _half_places(row))
        + _signs(row, UNSTABLE_RUNS, UNFINISHED_RUNS, LOOSE_THRESHOLD, STOPPED_RUNS)
    ),
    "its interval": lambda row: _interval(row, "alpha_half", _half_places(row)),
    "transition width": lambda row: _number(row["transition_width"]),
}
_THEORY_CELLS: dict[str, _Cell] = {
    "certified": lambda row: _number(row.get("alpha_unique")),
    "least trace": lambda row: _number(row.get("alpha_least_trace")),
    "(A.16)": lambda row: _number(row.get("alpha_paper")),
    "conjecture": lambda row: _number(row.get("alpha_predicted")),
}
THRESHOLD_HEADINGS = [*_LAW_CELLS, *_HALF_CELLS, *_THEORY_CELLS]


def threshold_table(thresholds: pd.DataFrame, labels: pd.DataFrame) -> str:
    """Return the Markdown table of each group's threshold estimates, with footnotes for warnings.

    `labels` has the same index as `thresholds`, and holds the leading columns that name each group.
    """
    estimates = _HALF_CELLS | _LAW_CELLS if half_leads(thresholds) else _LAW_CELLS | _HALF_CELLS
    columns = estimates | _THEORY_CELLS
    if thresholds["status"].isin(_TIMELESS).all():
        del columns["α_c"]
    rows = [
        {**labels.loc[index], **{name: cell(row) for name, cell in columns.items()}}
        for index, row in thresholds.iterrows()
    ]
    notes = [_footnote(thresholds, key) for key in _FOOTNOTES if has_warning(thresholds, key).any()]
    return "\n\n".join([filled(rows), *notes])


def _with_meanings(table: str) -> str:
    """Return the Markdown table of thresholds, followed by the meaning of each of its columns."""
    headings = [heading.strip() for heading in table.partition("\n")[0].split("|")]
    meanings = [f"- **{name}** is {_MEANINGS[name]}." for name in headings if name in _MEANINGS]
    return "\n\n".join([table, "\n".join(meanings)]).rstrip()


def _error_tables(labels: pd.DataFrame, cells: pd.DataFrame, in_d2: bool) -> str:
    """Return Markdown tables of the final error of each group against the sample size.

    There is one table for each grid of sample sizes. `labels` is indexed by the keys of the groups
    to show, and holds the columns that name them. If `in_d2`, the tables give the mean mse against
    n/d²; otherwise they give the median population loss against α = n/d.
    """
    in_d2 = in_d2 and cells["mse_mean"].notna().any()
    size, error = ("n_over_d2", "mse_mean") if in_d2 else ("alpha", "loss_median")
    grids: dict[tuple[str, ...], list[list[str]]] = {}
    for key, group_cells in cells[cells["group"].isin(labels.index)].groupby("group", sort=False):
        listed = group_cells[group_cells["n"].isin(some(group_cells["n"], MOST_SIZES))]
        header = tuple(f"{'n/d²' if in_d2 else 'α'} = {value:.3g}" for value in listed[size])
        values = [error_text(cell, error) for _, cell in listed.iterrows()]
        grids.setdefault(header, []).append([*labels.loc[key], *values])
    tables = "\n\n".join(markdown([*labels, *header], rows) for header, rows in grids.items())
    quantity = "mean mse" if in_d2 else "median final population loss"
    remark = "\n\n‡ Without the runs that diverged." * ("‡" in tables)
    return f"Where no run recovers, the {quantity}:\n\n{tables}{remark}"


def _search_table(thresholds: pd.DataFrame, labels: pd.DataFrame) -> str:
    """Return the Markdown table of each group's requested precision, and how its search ended."""
    reached = thresholds["precision_reached"].map({True: "yes", False: "**no**"})
    rows = [
        [*labels.loc[index], show(row["precision"]), reached[index], row["search"]]
        for index, row in thresholds.iterrows()
    ]
    return markdown([*labels, "precision", "reached", "search"], rows)


def findings(thresholds: pd.DataFrame, cells: pd.DataFrame, in_d2: bool) -> dict[str, str]:
    """Return the summary's main sections, as Markdown by heading.

    "Thresholds" lists the groups that recover or are certified, "Final errors" the groups in which
    no run recovers, and "Searches" how each search for a precision ended. A section with no groups
    is left out. `in_d2` says that the sample sizes were given as n/d², and are to be shown so.
    """
    certified = thresholds["alpha_unique"].notna() | has_least_trace(thresholds)
    start_only = takes_no_step(thresholds) & ~certified
    if (thresholds := thresholds[~start_only]).empty:
        return {}
    labels, unrecovered, sections = coordinates(thresholds), never_recover(thresholds, cells), {}
    if (listed := ~unrecovered | certified[~start_only]).any():
        statuses = thresholds["status"].mask(unrecovered & can_recover(thresholds), "none recover")
        sections["Thresholds"] = threshold_table(thresholds.assign(status=statuses)[listed], labels)
    if (with_errors := unrecovered & ~takes_no_step(thresholds)).any():
        error_labels = labels.set_index(thresholds["group"])[with_errors.to_numpy()]
        sections["Final errors"] = _error_tables(error_labels, cells, in_d2)
    if len(searched := thresholds.dropna(subset="precision")):
        sections["Searches"] = _search_table(searched, labels)
    return sections


def _limit_cells(row: pd.Series) -> dict[str, str]:
    """Format one row of the table `limits` for the summary, as text by column heading."""
    has_limit = row["status"] == OK
    slope = f"{_number(row['log_slope'])} ({_interval(row, 'log_slope')})"
    limit = _number(row["alpha_limit"]) if has_limit else row["status"]
    return {
        "from": row["source"],
        "α as d → ∞": limit + "°" * pd.notna(row["note"]),
        "sampling interval": _interval(row, "ci"),
        "over forms": _interval(row, "form") * has_limit,
        "slope in log d": "" if has_limit else slope,
        "conjecture": _number(row["alpha_conjectured"]),
    }


def limit_table(limits: pd.DataFrame) -> str:
    """Return the Markdown table of the thresholds' limits as d → ∞, with its footnotes.

    If no set of groups has enough values of d, the text is empty.
    """
    limits = limits[limits["status"] != TOO_FEW_D]
    if limits.empty:
        return ""
    named = [
        "m_star",
        *(
            name
            for name in dict.fromkeys(["name", *settings_of(limits)])
            if limits[name].nunique(dropna=False) > 1
        ),
    ]
    labels = pd.DataFrame({name: shown(limits, name) for name in named})
    rows = [{**labels.loc[index], **_limit_cells(row)} for index, row in limits.iterrows()]
    notes = [f"° {note.capitalize()}." for note in limits["note"].dropna().unique()]
    return "\n\n".join([filled(rows), *notes])


def _rate_to_try(unstable: pd.DataFrame) -> str:
    """Return a sentence that advises the lowest `stable_learning_rate` of these unstable runs.

    The sentence is empty if no run has such a rate. It promises stability only if every run used a
    built-in engine that is not adaptive, since only those have a known limit of stability.
    """
    advised = unstable.dropna(subset="stable_learning_rate")
    rate = f"learning_rate: {advised['stable_learning_rate'].min():g}"
    has_stability_limit = unstable["engine"].isin(
        [name for name in ENGINES if not ENGINES[name].adaptive]
    )
    if advised.empty:
        return ""
    return (
        f" {rate} should be stable for all of them."
        if has_stability_limit.all()
        else f" Try {rate}."
    )


def rate_advice(runs: pd.DataFrame) -> list[str]:
    """Return a paragraph for each d at which runs oscillated or diverged.

    It gives the number of such runs and, if one is known, a learning rate to try.
    """
    unstable = runs[runs["outcome"].isin(UNSTABLE)]
    return [
        f"At d = {d}, {len(rows):,} runs oscillated or diverged, and count as not recovered."
        + _rate_to_try(rows)
        for d, rows in unstable.groupby("d")
    ]


def error_report(errors: pd.DataFrame) -> list[str]:
    """Return the summary's paragraphs on runs and certificates that failed with an exception.

    They give the number of failures, and a table of the ten most frequent messages. `errors` has a
    row for each failure, with its `kind` and its `error`. The list is empty if there are none.
    """
    if errors.empty:
        return []
    counts = errors.groupby(["kind", "error"]).size().nlargest(10)
    return [
        f"Errors stopped {len(errors):,} runs or certificates. They are left out of the fits and "
        "figures, and the next `snakemake` tries them again. The jobs' logs have the tracebacks.",
        markdown(["", "Error", "Count"], counts.reset_index().to_numpy()),
    ]


def _settings(
    thresholds: pd.DataFrame,
    cells: pd.DataFrame,
    fit: Mapping[str, float],
    changed: Collection[str],
) -> str:
    """Return the Markdown table of the study's sizes, and of the settings that are not defaults.

    `changed` names those settings of the runs, and `fit` holds all the settings of the fit. A
    setting with more than 12 values is shown as a range.
    """

    def listed(table: pd.DataFrame, name: str) -> str:
        values = shown(table[[name]].drop_duplicates().sort_values(name), name).tolist()
        return ", ".join(values) if len(values) <= 12 else f"{values[0]} to {values[-1]}"

    names = ["d", "m_star", *(name for name in settings_of(thresholds) if name in changed)]
    rows = [(name, listed(thresholds, name)) for name in names]
    if len(cells):
        rows += [("alpha", listed(cells, "alpha")), ("seeds", listed(cells, "runs"))]
    defaults = Fit().model_dump()
    given = dict(Fit.parse(fit))
    rows += [(f"fit.{key}", show(value)) for key, value in given.items() if value != defaults[key]]
    return markdown(["Setting", "Values"], rows)


def estimation_notes(thresholds: pd.DataFrame) -> list[str]:
    """Return notes on how many groups have a population loss that is estimated and not exact.

    There is one note for each kind of sample on which the loss is estimated.
    """
    estimated = thresholds["estimated_on"].dropna()
    return [
        f"In {count:,} of {len(thresholds):,} groups the population loss has no closed form, and "
        f"is estimated on {'up to ' * (samples != 'fresh samples')}{HELD_OUT:,} {samples} for each "
        "seed. So is whether a run has recovered."
        for samples, count in estimated.value_counts().items()
    ]


def _outcomes(runs: pd.DataFrame) -> str:
    """Return the Markdown table that counts runs by outcome and by their certificate's verdict."""
    verdicts = runs["unique"].map({True: "unique", False: "not unique"}).fillna("no verdict")
    counts = pd.crosstab(runs["outcome"], verdicts).reindex(
        index=OUTCOMES, columns=["unique", "not unique", "no verdict"], fill_value=0
    )
    counts.insert(0, "runs", counts.sum(axis=1))
    shown_columns = counts.any() if runs["unique"].notna().any() else ["runs"]
    counts = counts.loc[counts["runs"] > 0, shown_columns]
    rows = [[name, *(f"{count:,}" for count in row)] for name, row in counts.iterrows()]
    return markdown(["Outcome", *counts.columns], rows) if rows else ""


def summarise(
    *,
    answer: str,
    changed: Collection[str],
    found: Mapping[str, str],
    thresholds: pd.DataFrame,
    limits: pd.DataFrame,
    cells: pd.DataFrame,
    runs: pd.DataFrame,
    certificates: pd.DataFrame,
    errors: list[str],
    fit: Mapping[str, float],
    partial: bool,
) -> str:
    """Return the Markdown text of `summary.md`, except for its closing section on provenance.

    It opens with the answer, and leaves out each section that has nothing to say.

    Args:
        answer: The main result, in a sentence or two.
        changed: The names of the settings that differ from their defaults in some group.
        found: The sections of results, as Markdown by heading, such as those from `findings`.
        thresholds, limits, cells, runs, certificates: The study's tables of those names.
        errors: The paragraphs from `error_report`.
        fit: The settings of the fit, by name.
        partial: Whether the sweep is unfinished, which the title then says.
    """
    claims = [
        (*claim[:3], "yes" if claim.agrees else "**no**")
        for claim in tested_claims(thresholds, runs)
    ]
    seconds = runs["cpu_seconds"].sum() + certificates["cpu_seconds"].sum()
    counts = {"runs": len(runs), "certified seeds": len(certificates)}
    work = " and ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    no_theory = [
        f"Some groups are not compared with theory or with certificates: {note}."
        for note in thresholds["note"].dropna().unique()
    ]
    sections = {heading: [text] for heading, text in found.items()}
    if "Thresholds" in found:
        sections["Thresholds"] = [_with_meanings(found["Thresholds"]), *no_theory]
        sections["The limit of large d"] = [limit_table(limits)]
    sections |= {
        "Outcomes": [_outcomes(runs), *rate_advice(runs)],
        "Agreement with the certificates": agreement(thresholds, runs, certificates),
        "The paper's claims": [markdown(["Claim", "Paper", "Ours", "Agrees"], claims)]
        * bool(claims),
        "Settings": [
            f"The study has {work or 'no results'}, which took {seconds:,.0f} CPU seconds. "
            "Settings that are not listed have their defaults.",
            _settings(thresholds, cells, fit, changed),
        ],
    }
    title = "# Summary (PARTIAL: the sweep has not finished)" if partial else "# Summary"
    parts = [title, answer, *errors, *estimation_notes(thresholds)]
    for heading, paragraphs in sections.items():
        parts += [f"## {heading}", *filter(None, paragraphs)] * any(paragraphs)
    return "\n\n".join(parts) + "\n"
