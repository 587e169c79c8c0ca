"""A study's tables in a form for people: the settings that vary and the results, as text.

A table is written as a head, one line for each row, and a tail, so that the study's page can put
the rows in any order.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import pandas as pd
from pylatexenc.latexencode import unicode_to_latex

from qsweep.analysis.markdown_tables import as_plain_text, markdown
from qsweep.analysis.summary_table import half_leads, never_recover, remarks
from qsweep.analysis.varied_settings import coordinates, settings_of, shown
from qsweep.store.result_tables import Results
from qsweep.store.table_writing import to_csv

_LAW = ["alpha_c", "ci_low", "ci_high"]
_HALF = ["alpha_half", "alpha_half_low", "alpha_half_high"]
# The columns of results that each table shows, unless they are empty.
_RESULTS = {
    "thresholds": [
        *_LAW,
        *_HALF,
        "alpha_unique",
        "alpha_least_trace",
        "alpha_paper",
        "alpha_predicted",
        "status",
    ],
    "cells": [
        *["n", "alpha", "runs", "recovered", "recovered_low", "recovered_high", "unique"],
        *["median_time", "loss_median", "mse_mean", "mse_error", "mse_theory"],
    ],
    "limits": ["source", "alpha_limit", "ci_low", "ci_high", "form_low", "form_high", "status"],
    "runs": [
        *["n", "alpha", "seed", "outcome", "time", "final_time", "train_loss", "population_loss"],
        *["mse", "overlap", "unique", "error"],
    ],
    "certificates": [
        "seed",
        "n_not_unique",
        "n_unique",
        "n_not_least_trace",
        "n_least_trace",
        "error",
    ],
}
_NOTE = "note"  # the heading of the last column, which holds each row's caveats
# The columns that LaTeX heads with a symbol.
_SYMBOLS = {
    **{"d": "$d$", "m_star": "$m^*$", "m": "$m$", "n": "$n$", "alpha": r"$\alpha$"},
    **{"alpha_c": r"$\alpha_c$", "alpha_half": r"$\alpha_{1/2}$"},
    **{
        f"alpha_{kind}": rf"$\alpha_\mathrm{{{kind}}}$" for kind in ("unique", "paper", "predicted")
    },
    **{
        f"{name}_{end}": end
        for name in ("ci", "alpha_half", "recovered")
        for end in ("low", "high")
    },
}


class Lines(NamedTuple):
    """A table as text: what comes before its rows, a text for each row, and what comes after."""

    head: str
    rows: list[str]
    tail: str = ""

    def __str__(self) -> str:
        return "\n".join([self.head, *self.rows, *filter(None, [self.tail])]) + "\n"


def for_people(results: Results, name: str) -> pd.DataFrame:
    """Return the columns of a study's table that a reader needs, with its caveats in the last.

    Args:
        results: The study's results.
        name: The table's name, such as "thresholds".
    """
    table, thresholds = results.read(name), results.thresholds
    columns = _RESULTS[name] + [key for key in results.recording.scalars if key in table]
    table = table.astype(
        dict.fromkeys(
            {"n_unique", "n_not_unique", "n_least_trace", "n_not_least_trace"}.intersection(table),
            "Int64",
        )
    )
    if "group" in table:
        labels = table[["group"]].join(
            coordinates(thresholds).set_index(thresholds["group"]), "group"
        )
        labels = labels.drop(columns="group")
    else:
        settings = (
            ["covariance_exponent", "field"] if name == "certificates" else settings_of(table)
        )
        varied = [
            key for key in dict.fromkeys(["name", *settings]) if table[key].nunique(False) > 1
        ]
        keys = [key for key in ("d", "m_star") if key in table] + varied
        labels = pd.DataFrame({key: shown(table, key) for key in keys})
    notes = table.get(_NOTE) if name == "limits" else None
    if name == "thresholds":
        notes = remarks(table)
        table = table.assign(
            status=table["status"].mask(never_recover(table, results.cells), "none recover")
        )
        columns = list(dict.fromkeys(_HALF * half_leads(table) + columns))
    return labels.join(table[columns].assign(**{_NOTE: notes}).dropna(axis=1, how="all"))


def rounded(table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Return a table as text with four significant digits, and the notes to which it refers."""

    def text(value: object) -> str:
        if pd.isna(value):
            return ""
        return f"{value:#.4g}".removesuffix(".") if isinstance(value, float) else str(value)

    texts = table.astype(object).map(text)
    if _NOTE not in table:
        return texts, []
    marks = {note: f"({k})" for k, note in enumerate(table[_NOTE].dropna().unique(), 1)}
    texts[_NOTE] = [marks.get(note, "") for note in table[_NOTE]]
    return texts, [f"{mark} {note}." for note, mark in marks.items()]


def _csv(table: pd.DataFrame) -> Lines:
    one_line = table.astype(object).map(lambda x: " ".join(x.split()) if isinstance(x, str) else x)
    head, *rows = to_csv(one_line).splitlines()
    return Lines(head, rows)


def _markdown(table: pd.DataFrame) -> Lines:
    texts, notes = rounded(table)
    head, rule, *rows = markdown(list(texts), texts.map(as_plain_text).to_numpy()).split("\n")
    return Lines(f"{head}\n{rule}", rows, "".join(f"\n{as_plain_text(note)}\n" for note in notes))


def _escaped(text: str) -> str:
    """Return LaTeX that prints `text` as it is. A character that pdfLaTeX lacks becomes a ?."""
    latex = str(unicode_to_latex(text, unknown_char_policy="replace", unknown_char_warning=False))
    # Part the pairs of characters that TeX would join, and hide what a line's end would swallow.
    latex = re.sub(r"(?<=-)(?=-)|(?<=[!?`])(?=`)|^(?=[\[*])", "{}", latex)
    return latex.replace("|", r"\textbar{}")


def _latex_cell(text: str) -> str:
    """Return LaTeX for one cell: a formula for a number, and otherwise the escaped text."""
    if text == "inf":
        return r"$\infty$"
    if not (number := re.fullmatch(r"(-?[\d.]+)(?:e([+-]\d+))?", text)):
        return _escaped(text)
    return rf"${number[1]} \times 10^{{{int(number[2])}}}$" if number[2] else f"${text}$"


def _latex(table: pd.DataFrame) -> Lines:
    texts, notes = rounded(table)
    is_text = [name in ("name", "status", "source", "outcome", "error") for name in texts]
    formats = [_escaped if words else _latex_cell for words in is_text]
    header = " & ".join(_SYMBOLS.get(name) or _escaped(name) for name in texts)
    alignment = "".join("l" if words else "r" for words in is_text)
    head = [r"% This table needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{alignment}}}"]
    rows = [
        " & ".join(write(cell) for write, cell in zip(formats, row, strict=True)) + r" \\"
        for row in texts.to_numpy()
    ]
    tail = [r"\bottomrule", r"\end{tabular}", *(f"\n{_escaped(note)}" for note in notes)]
    return Lines(
        "\n".join([*head, r"\toprule", header + r" \\", r"\midrule"]), rows, "\n".join(tail)
    )


FORMATS: dict[str, Callable[[pd.DataFrame], Lines]] = {
    "csv": _csv,
    "markdown": _markdown,
    "latex": _latex,
}
