"""The stages after aggregation: the fit, the figures and the summary."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from qsweep.analysis.settings import Fit
from qsweep.store import files, schemas, stamps
from qsweep.store.results import Results, to_records
from qsweep.sweep import outputs
from qsweep.sweep.pairs import Grid
from qsweep.sweep.study import Study

# Each stage runs in a process of its own, and imports only the heavy libraries that it uses.


def fit(folder: Path, settings: Fit) -> None:
    """Write the tables of cells, thresholds and limits."""
    from qsweep.analysis.families import families
    from qsweep.analysis.groups import RUN_COLUMNS, analyse_group

    results = Results(folder)
    about = results.about("runs")["settings"]
    runs, certificates = results.computed("runs", RUN_COLUMNS), results.computed("certificates")
    rows_of = runs.groupby("group").indices
    thresholds, cells = [], []
    for group in Study.from_dict(about).groups:
        ensemble = group.ensemble
        own = certificates[
            (certificates["d"] == ensemble.d)
            & (certificates["m_star"] == ensemble.m_star)
            & (certificates["covariance_exponent"] == ensemble.covariance_exponent)
            & certificates["seed"].isin(Grid.union(group.certified()).seeds)
        ]
        record, by_size = analyse_group(
            ensemble,
            group.training,
            runs.iloc[rows_of.get(group.key, [])],
            own["n_unique"].dropna().to_numpy(float),
            settings,
        )
        constants = group.subject.columns() | {"group": group.key}
        thresholds.append(constants | record)
        cells += [constants | row for row in to_records(by_size)]
    about = {**about, "fit": settings.model_dump()}
    stamp = outputs.fit_stamp(results.stamp("runs"), settings)

    def table(rows: list[dict[str, Any]], schema: Any) -> Any:
        return pa.Table.from_pylist(rows, schemas.described(schema, about))

    results.write("cells", table(cells, schemas.CELLS), stamp)
    results.write("thresholds", table(thresholds, schemas.THRESHOLDS), stamp, with_csv=True)
    found = families(results.thresholds, results.cells, certificates, settings.confidence)
    limits = [record for family in found for record in family.records(settings.confidence)]
    results.write("limits", table(limits, schemas.LIMITS), stamp)


def _draw(results: Results, name: str, pages: Iterable[Any]) -> None:
    from qsweep.figures import style

    path = results.folder / f"{name}.pdf"
    style.save(path, pages, results.partial, stamps.label(results.stamp("thresholds"), path))


def _write(results: Results, name: str, text: str) -> None:
    path = results.folder / name
    files.write(path, text + stamps.last_line(results.stamp("thresholds"), path))


def _stopping(groups: pd.DataFrame) -> pd.DataFrame:
    """The groups that can recover, or all if none can."""
    able = groups["threshold"] > 0
    return groups[able] if able.any() else groups


def phase_diagram(folder: Path) -> None:
    from qsweep.figures import phase

    results = Results(folder)
    pages = phase.phase_diagram(_stopping(results.thresholds), results.cells)
    _draw(results, "phase_diagram", pages)


def figures(folder: Path) -> None:
    from qsweep.analysis.families import families
    from qsweep.figures import against_alpha, limit, panels

    results = Results(folder)
    cells = results.cells
    trained = results.thresholds[results.thresholds["group"].isin(cells["group"])]
    stopping = panels.deal(_stopping(trained))
    confidence = results.fit_settings["confidence"]
    found = families(results.thresholds, cells, results.computed("certificates"), confidence)
    for name, pages in {
        "limit": limit.limit(found, confidence),
        "extrapolation": against_alpha.extrapolation(stopping, cells),
        "recovery": against_alpha.recovery(stopping, cells),
        "final_loss": against_alpha.final_loss(panels.deal(trained), cells),
    }.items():
        _draw(results, f"figures/{name}", pages)


def trajectories(folder: Path) -> None:
    from qsweep.figures import against_time

    results = Results(folder)
    _draw(results, "figures/trajectories", against_time.trajectories(results))


def paper_figures(folder: Path) -> None:
    from qsweep.figures import paper

    results = Results(folder)
    for name, pages in paper.paper_figures(results).items():
        _draw(results, f"figures/{name}", pages)


def extensive_figures(folder: Path) -> None:
    from qsweep.figures import extensive

    results = Results(folder)
    for name, pages in extensive.extensive_figures(results).items():
        _draw(results, f"figures/{name}", pages)


def summary(folder: Path) -> str:
    """Write summary.md. Returns the part that is worth showing at the end of a sweep."""
    from qsweep.analysis import axes, claims
    from qsweep.analysis.summary import (
        error_report,
        limit_table,
        rate_advice,
        summarise,
        threshold_table,
    )

    results = Results(folder)
    thresholds, limits = results.thresholds, results.read("limits")
    runs = results.computed("runs", claims.RUN_COLUMNS)
    errors = error_report(results.errors())
    text = summarise(
        thresholds=thresholds,
        limits=limits,
        cells=results.cells,
        runs=runs,
        certificates=results.computed("certificates"),
        errors=errors,
        fit=results.fit_settings,
        partial=results.partial,
    )
    _write(results, "summary.md", text)
    parts = [threshold_table(thresholds, axes.coordinates(thresholds)), *rate_advice(runs)]
    parts += [limit_table(limits)] * int(limits["alpha_limit"].notna().any())
    closing = "\n\n".join(parts + errors)
    _write(results, outputs.CLOSING, closing)
    return closing
