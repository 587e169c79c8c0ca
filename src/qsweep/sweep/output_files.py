"""The files that each Snakemake rule writes, and which rules have files that are out of date.

Each file carries a stamp, which is a hash of the settings and the code that made the file.
"""

from pathlib import Path

from qsweep.analysis.fit_settings import Fit
from qsweep.figures.figure_registry import FIGURES
from qsweep.store import output_freshness
from qsweep.store.study_definition import Study

TABLES = ("runs", "curves", "certificates", "trajectories")
# `qsweep.run` starts Snakemake in another folder. This environment variable names the caller's
# working folder, to which the paths in the config are relative.
CALLERS_FOLDER = "QSWEEP_CALLERS_FOLDER"
CLOSING = ".work/closing.txt"  # holds the text that is printed at the end of a sweep

# Each rule's files, relative to the output folder. The rule `fit` reads what `aggregate` writes,
# and all later rules read what `fit` writes.
FILES: dict[str, list[str]] = {
    "aggregate": [f"{name}.parquet" for name in TABLES],
    "fit": ["thresholds.parquet", "cells.parquet", "limits.parquet", "thresholds.csv"],
    # A figure is drawn only if it has something to show. So the one file that a drawing rule is
    # certain to write is the list of the figures that it drew, which comes first.
    **{rule: [f".work/{rule}.txt"] for rule in FIGURES},
}
FILES["figures"] += ["phase_diagram.pdf", "summary.md", "index.html", CLOSING]
# The rules that run only if the config key of the same name is true.
OPTIONAL = ("paper_figures", "extensive_figures")


def figure_path(folder: Path, name: str) -> Path:
    """Return the path of the named figure's PDF, under the output folder `folder`."""
    return folder / ("" if name == "phase_diagram" else "figures") / f"{name}.pdf"


def drawn(folder: Path, rule: str) -> list[Path]:
    """Return the paths of the figures that a finished rule lists as drawn in an output folder.

    The list is empty for a rule that keeps no list of figures.
    """
    if rule not in FIGURES:
        return []
    names = (folder / FILES[rule][0]).read_text(encoding="utf-8").split("\n")
    return [figure_path(folder, name) for name in FIGURES[rule] if name in names]


def closing_text(folder: Path) -> str:
    """Return the findings that are printed at the end of a sweep, from its output folder."""
    return "\n".join((folder / CLOSING).read_text(encoding="utf-8").splitlines()[:-1])  # no stamp


def tables_stamp(study: Study, partial: bool = False, errors: bool = False) -> str:
    """Return the stamp (a hash) that the aggregated tables of a study carry.

    `partial` says that the tables may lack runs, and `errors` that some of their results failed.
    """
    return output_freshness.stamp(study.to_dict(), partial, errors)


def fit_stamp(tables: str, settings: Fit) -> str:
    """Return the stamp (a hash) that the fit's tables, the figures and the summary carry.

    It covers `tables`, which is the stamp of the aggregated tables, and the fit's settings.
    """
    return output_freshness.stamp(tables, settings.model_dump())


def stale_rules(folder: Path, study: Study, settings: Fit, errors: bool = False) -> set[str]:
    """Return the rules that must run again to bring the output folder up to date with a study.

    A rule is stale if one of its files is missing, is damaged or has another stamp, or if a rule
    whose files it reads is stale. With `errors`, the stamps that are expected are those of a study
    in which some results failed.
    """

    def fresh(rule: str, stamp: str) -> bool:
        """Return whether all the rule's files, and the figures that it lists, carry the stamp."""
        declared_fresh = all(
            output_freshness.has_stamp(folder / name, stamp) for name in FILES[rule]
        )
        return declared_fresh and all(
            output_freshness.has_stamp(path, stamp) for path in drawn(folder, rule)
        )

    tables = tables_stamp(study, errors=errors)
    fitted = fit_stamp(tables, settings)
    if not fresh("aggregate", tables):
        return set(FILES)
    later = FILES.keys() - {"aggregate"}
    return {rule for rule in later if not fresh(rule, fitted)} if fresh("fit", fitted) else later
