"""The stages after aggregation: the fit, the figures and the summary."""

from pathlib import Path

import pandas as pd

from qsweep.analysis.settings import Fit
from qsweep.store import files, schemas
from qsweep.store.results import Results, to_csv, to_records
from qsweep.sweep.study import Grid, Study

# Each stage runs in a process of its own, and imports only the heavy libraries that it uses.


def fit(folder: Path, settings: Fit) -> None:
    """Write the tables of cells, thresholds and limits."""
    from qsweep.analysis.families import families
    from qsweep.analysis.groups import RUN_COLUMNS, analyse_group

    results = Results(folder)
    about = results.about("runs")["settings"]
    runs, certificates = results.read("runs", RUN_COLUMNS), results.read("certificates")
    rows_of = runs.groupby("group").indices
    thresholds, cells = [], []
    for group in Study.from_dict(about).groups:
        ensemble = group.ensemble
        own = certificates[
            (certificates["d"] == ensemble.d)
            & (certificates["m_star"] == ensemble.m_star)
            & certificates["seed"].isin(Grid.union(group.certified()).seeds)
        ]
        record, table = analyse_group(
            ensemble,
            group.training,
            runs.iloc[rows_of.get(group.key, [])],
            own["n_unique"].dropna().to_numpy(float),
            settings,
        )
        constants = group.subject.columns() | {"group": group.key}
        thresholds.append(constants | record)
        cells += [constants | row for row in to_records(table)]
    about = {**about, "fit": settings.model_dump()}
    results.write("cells", schemas.CELLS, cells, about)
    written = results.write("thresholds", schemas.THRESHOLDS, thresholds, about)
    files.write(folder / "thresholds.csv", to_csv(written.to_pandas()))
    found = families(results.thresholds, results.cells, certificates, settings.confidence)
    limits = [record for family in found for record in family.records(settings.confidence)]
    results.write("limits", schemas.LIMITS, limits, about)


def _stopping(groups: pd.DataFrame) -> pd.DataFrame:
    """The groups that can recover, or all if none can."""
    able = groups["threshold"] > 0
    return groups[able] if able.any() else groups


def phase_diagram(folder: Path) -> None:
    from qsweep.figures import phase, style

    results = Results(folder)
    pages = phase.phase_diagram(_stopping(results.thresholds), results.cells)
    style.save(folder / "phase_diagram.pdf", pages, results.partial)


def figures(folder: Path) -> None:
    from qsweep.analysis.families import families
    from qsweep.figures import against_alpha, limit, panels, style

    results = Results(folder)
    cells = results.cells
    trained = results.thresholds[results.thresholds["group"].isin(cells["group"])]
    stopping = panels.deal(_stopping(trained))
    confidence = results.fit_settings["confidence"]
    found = families(results.thresholds, cells, results.read("certificates"), confidence)
    for name, pages in {
        "limit": limit.limit(found, confidence),
        "extrapolation": against_alpha.extrapolation(stopping, cells),
        "recovery": against_alpha.recovery(stopping, cells),
        "final_loss": against_alpha.final_loss(panels.deal(trained), cells),
    }.items():
        style.save(folder / "figures" / f"{name}.pdf", pages, results.partial)


def paper_figures(folder: Path) -> None:
    from qsweep.figures import paper, style

    results = Results(folder)
    for name, pages in paper.paper_figures(results).items():
        style.save(folder / "figures" / f"{name}.pdf", pages, results.partial)


def summary(folder: Path) -> str:
    """Write summary.md. Returns the part that is worth showing at the end of a sweep."""
    from qsweep.analysis import axes, claims
    from qsweep.analysis.summary import limit_table, rate_advice, summarise, threshold_table

    results = Results(folder)
    thresholds, limits = results.thresholds, results.read("limits")
    runs = results.read("runs", claims.RUN_COLUMNS)
    text = summarise(
        thresholds=thresholds,
        limits=limits,
        cells=results.cells,
        runs=runs,
        certificates=results.read("certificates"),
        fit=results.fit_settings,
        partial=results.partial,
    )
    files.write(folder / "summary.md", text)
    parts = [threshold_table(thresholds, axes.coordinates(thresholds)), *rate_advice(runs)]
    return "\n\n".join(parts + [limit_table(limits)] * int(limits["alpha_limit"].notna().any()))
