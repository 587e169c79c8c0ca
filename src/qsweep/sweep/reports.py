"""The stages after aggregation: the fit, the figures and the summary."""

from pathlib import Path

import pandas as pd

from qsweep.analysis.settings import Fit
from qsweep.store import files, schemas
from qsweep.store.results import Results, to_csv, to_records
from qsweep.sweep.study import Grid, Study

# Each stage runs in a process of its own, and imports only the heavy libraries that it uses.


def fit(folder: Path, settings: Fit) -> None:
    """Write thresholds.parquet, thresholds.csv and cells.parquet."""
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
    from qsweep.figures import against_alpha, panels, style

    results = Results(folder)
    cells = results.cells
    trained = results.thresholds[results.thresholds["group"].isin(cells["group"])]
    stopping = panels.deal(_stopping(trained))
    for name, pages in {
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
    from qsweep.analysis.summary import rate_advice, summarise, threshold_table

    results = Results(folder)
    thresholds, runs = results.thresholds, results.read("runs", claims.RUN_COLUMNS)
    settings = results.about("thresholds")["settings"]["fit"]
    certificates = results.read("certificates")
    text = summarise(thresholds, results.cells, runs, certificates, settings, results.partial)
    files.write(folder / "summary.md", text)
    table = threshold_table(thresholds, axes.coordinates(thresholds))
    return "\n\n".join([table, *rate_advice(runs)])
