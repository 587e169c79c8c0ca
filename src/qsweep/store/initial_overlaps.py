"""What a study's tables hold of its runs before their first step."""

import pandas as pd
import pyarrow.compute as pc

from qsweep.analysis.summary_table import takes_no_step
from qsweep.analysis.varied_settings import engines_of
from qsweep.store.results import Results


def at_start(results: Results, groups: pd.DataFrame, column: str) -> pd.DataFrame:
    """`overlap` or `hessian_overlap`, for those runs of these groups for which it is known.

    The overlap of a start that has seen no data says nothing, unless that is all that was asked.
    """
    names = ["group", "n", "alpha", "seed", column]
    groups = groups.loc[[engine.has_weights for engine in engines_of(groups)]]
    if column == "overlap":
        curved = [g.key for g in results.study.groups if "hessian" in g.recording.record]
        scored = takes_no_step(groups) & ~groups["group"].isin(curved)
        groups = groups[scored | groups["init"].isin(["spectral", "optimal-spectral"])]
    sources = {
        "runs": (groups[takes_no_step(groups)], pc.scalar(True)),
        "trajectories": (groups, pc.field("time") == 0),
    }
    parts = [
        results.read(table, names, pc.field("group").isin(own["group"].tolist()) & when).dropna()
        for table, (own, when) in sources.items()
        if len(own) and column in results.columns(table)
    ]
    return pd.concat(parts).drop_duplicates(names[:-1]) if parts else pd.DataFrame(columns=names)
