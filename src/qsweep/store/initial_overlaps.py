"""Reading from a study's tables how far each run overlaps with the teacher before training."""

import pandas as pd
import pyarrow.compute as pc

from qsweep.analysis.summary_table import takes_no_step
from qsweep.analysis.varied_settings import engines_of
from qsweep.store.result_tables import Results


def at_start(results: Results, groups: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return a table of the runs' overlaps with the teacher before the first training step.

    The values come from runs with `max_steps: 0`, and from trajectories that were recorded at time
    0. An initialisation that does not use the data has an uninformative overlap. So `overlap` is
    returned only for spectral initialisations, and for groups that take no step and record no
    Hessian, whose only result is that overlap.

    Args:
        results: The study's tables.
        groups: Rows of the table `thresholds`, one for each group of runs to include.
        column: `overlap` for the overlap of the initial student with the teacher, or
            `hessian_overlap` for the overlap of the initial Hessian's lowest eigenvector with the
            teacher's range.

    Returns:
        The columns `group`, `n`, `alpha`, `seed` and `column`, for each run that has a value.
    """
    names = ["group", "n", "alpha", "seed", column]
    groups = groups.loc[[engine.has_weights for engine in engines_of(groups)]]
    if column == "overlap":
        with_hessian = [
            group.key for group in results.study.groups if "hessian" in group.recording.record
        ]
        overlap_only = takes_no_step(groups) & ~groups["group"].isin(with_hessian)
        groups = groups[overlap_only | groups["init"].isin(["spectral", "optimal-spectral"])]
    sources = {
        "runs": (groups[takes_no_step(groups)], pc.scalar(True)),
        "trajectories": (groups, pc.field("time") == 0),
    }
    parts = [
        results.read(
            table, names, pc.field("group").isin(table_groups["group"].tolist()) & row_filter
        ).dropna()
        for table, (table_groups, row_filter) in sources.items()
        if len(table_groups) and column in results.columns(table)
    ]
    return pd.concat(parts).drop_duplicates(names[:-1]) if parts else pd.DataFrame(columns=names)
