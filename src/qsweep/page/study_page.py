"""Writing a study's page, from the files page.html, page.css and page.js beside this module."""

import html
import json
import shlex
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
import pandas as pd
from plotly.offline import get_plotlyjs

from qsweep.analysis.headline_answer import answer, leading_estimates
from qsweep.analysis.summary_table import success_of
from qsweep.analysis.varied_settings import coordinates, settings_of, shown, wants_logarithms
from qsweep.figures.panel_grouping import split_into_panels
from qsweep.page.listed_runs import ENDINGS, ListedRuns
from qsweep.page.packed_arrays import PackedArrays, compressed
from qsweep.store import exported_tables
from qsweep.store.result_tables import Results
from qsweep.store.table_writing import to_records


def _groups(results: Results) -> dict[str, Any]:
    """Return the settings that vary, each group's values and thresholds, and the first view."""
    thresholds, cells = results.thresholds, results.cells
    labels, sizes = coordinates(thresholds), cells.groupby("group")["n"].agg(list)
    estimates = leading_estimates(thresholds).reindex(thresholds.index)
    theory = thresholds["alpha_paper"].fillna(thresholds["alpha_predicted"])
    marks = estimates.assign(
        certified=thresholds["alpha_unique"],
        least=thresholds["alpha_least_trace"],
        predicted=theory,
    )
    names = ["d", "m_star", *settings_of(thresholds)]
    settings = pd.DataFrame({name: shown(thresholds, name) for name in names})
    groups = [
        {
            "key": group.key,
            "d": group.ensemble.d,
            "timed": group.training.traits.timed,
            "labels": labels.iloc[k].tolist(),
            "settings": ", ".join(f"{a} = {b}" for a, b in settings.iloc[k].items() if b != "none"),
            **marked,
        }
        for k, (group, marked) in enumerate(
            zip(results.study.groups, to_records(marks), strict=True)
        )
    ]
    first = max(split_into_panels(thresholds, first="m_star"), key=lambda panel: len(panel.groups))
    return {
        "settings": list(labels),
        "groups": groups,
        "firstView": {
            "across": first.variable or labels.columns[0],
            "group": first.groups["group"].iloc[0],
        },
        "inD2": results.study.in_d2(),
        "logarithmic": wants_logarithms(max(sizes, key=len, default=[]), thresholds),
    }


def _pack_cells(results: Results, listed: ListedRuns, arrays: PackedArrays) -> None:
    """Add the statistics of each cell to the page's `arrays`, in order of group and sample size."""
    places = pd.Index(results.thresholds["group"]).get_indexer(results.cells["group"])
    cells = (
        results.cells.assign(place=places).set_index(["place", "n"]).reindex(listed.counts.index)
    )
    groups = np.arange(len(results.thresholds) + 1)
    arrays.add("cells from", cells.index.get_level_values("place").searchsorted(groups), "u4")
    arrays.add("n", cells.index.get_level_values("n"))
    for name in ("recovered", "loss_median", "mse_mean"):
        arrays.add(name, cells[name])
    for k, ending in enumerate(ENDINGS):
        arrays.add(f"count {ending}", listed.counts[k], "u4")
    lengths = listed.runs.groupby(["place", "n"]).size().reindex(cells.index, fill_value=0)
    arrays.add("runs from", np.append(0, lengths.cumsum()), "u4")


def _threshold_table(results: Results) -> dict[str, Any]:
    """Return the table of thresholds: as text to show, as values to sort, and as files to save."""
    table = exported_tables.for_people(results, "thresholds")
    texts, notes = exported_tables.rounded(table)
    values = table.replace([np.inf, -np.inf], np.nan)
    return {
        "columns": list(table),
        "texts": texts.to_numpy().tolist(),
        "values": [list(row.values()) for row in to_records(values)],
        "notes": notes,
        "files": {
            name: exported_tables.FORMATS[name](table)._asdict() for name in ("csv", "latex")
        },
    }


def _caveats(results: Results, listed: ListedRuns) -> list[str]:
    """Return the sentences that say what the page leaves out."""
    total, endings = listed.counts.to_numpy().sum(), listed.counts.sum()
    sentences = ["PARTIAL: the sweep has not finished."] * results.partial
    if failed := endings[ENDINGS.index("error")]:
        sentences.append(f"Errors stopped {failed:,} runs, which the diagram leaves out.")
    if len(listed.runs) < total:
        most = listed.runs.groupby(["place", "n", "ending"]).size().max()
        sentences.append(
            f"This page leaves out the curves and numbers of {total - len(listed.runs):,} of the "
            f"{total:,} runs. In each cell it has up to {most:,} seeds of each outcome, from the "
            "lowest on. The diagram, the counts and the thresholds cover all runs."
        )
    return sentences


def page_of(results: Results, folder: str) -> str:
    """Return the HTML of a study's page.

    Args:
        results: The study's results.
        folder: The path of its output folder, relative to the folder in which the study is run.
    """
    arrays, listed = PackedArrays(), ListedRuns(results)
    _pack_cells(results, listed, arrays)
    study = _groups(results) | listed.pack(arrays)
    study |= {
        "endings": ENDINGS,
        "success": success_of(results.thresholds),
        "folder": shlex.quote(folder),
        "thresholds": _threshold_table(results),
        "arrays": arrays.index,
    }
    confidence = results.fit_settings["confidence"]
    headline = answer(results.thresholds, results.cells, results.study.in_d2(), confidence)
    template, style, script = (
        Path(__file__).with_name(f"page.{kind}").read_text(encoding="utf-8")
        for kind in ("html", "css", "js")
    )
    return Template(template).substitute(
        title=html.escape(results.folder.name),
        answer=html.escape(headline),
        caveats=html.escape(" ".join(_caveats(results, listed))),
        confidence=f"{100 * confidence:g}",
        style=style,
        script=script,
        plotly=compressed(get_plotlyjs().encode()),
        study=compressed(json.dumps(study, allow_nan=False).encode()),
        arrays=arrays.encoded(),
    )
