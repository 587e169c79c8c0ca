"""The files that each rule writes, and which of them are out of date."""

from pathlib import Path

from qsweep.analysis.fit_settings import Fit
from qsweep.figures.figure_registry import FIGURES
from qsweep.store import output_stamps
from qsweep.store.study import Study

TABLES = ("runs", "curves", "certificates", "trajectories")
CLOSING = ".work/closing.txt"  # what is printed at the end of a sweep

# By rule. `fit` reads what `aggregate` writes, and all others read what `fit` writes.
FILES: dict[str, list[str]] = {
    "aggregate": [f"{name}.parquet" for name in TABLES],
    "fit": ["thresholds.parquet", "cells.parquet", "limits.parquet", "thresholds.csv"],
    "summary": ["summary.md", CLOSING],
    "phase_diagram": ["phase_diagram.pdf"],
    # Only figures with something to show are drawn, so these rules' sure output is their list.
    **{rule: [f".work/{rule}.txt"] for rule in FIGURES},
}
OPTIONAL = ("paper_figures", "extensive_figures")  # as the config says by that name


def figure_path(folder: Path, name: str) -> Path:
    return folder / "figures" / f"{name}.pdf"


def drawn(folder: Path, rule: str) -> list[Path]:
    """The figures on the list of a rule that has run."""
    if rule not in FIGURES:
        return []
    names = (folder / FILES[rule][0]).read_text(encoding="utf-8").split("\n")
    return [figure_path(folder, name) for name in FIGURES[rule] if name in names]


def tables_stamp(study: Study, partial: bool = False, errors: bool = False) -> str:
    return output_stamps.stamp(study.to_dict(), partial, errors)


def fit_stamp(tables: str, settings: Fit) -> str:
    return output_stamps.stamp(tables, settings.model_dump())


def stale_rules(folder: Path, study: Study, settings: Fit, errors: bool = False) -> set[str]:
    """The rules whose files are not those of the finished study, and all rules after them."""

    def fresh(rule: str, stamp: str) -> bool:
        sure = all(output_stamps.carries(folder / name, stamp) for name in FILES[rule])
        return sure and all(output_stamps.carries(path, stamp) for path in drawn(folder, rule))

    tables = tables_stamp(study, errors=errors)
    fitted = fit_stamp(tables, settings)
    if not fresh("aggregate", tables):
        return set(FILES)
    later = FILES.keys() - {"aggregate"}
    return {rule for rule in later if not fresh(rule, fitted)} if fresh("fit", fitted) else later
