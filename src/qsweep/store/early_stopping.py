"""Where a run's curve is lowest: what the best early stop would have given."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

NAMES = ["best_loss", "best_time"]
_KEYS = ["group", "n", "seed"]
READS = [*_KEYS, "time", "population_loss"]  # of `curves`


def lowest(times: pa.ChunkedArray, losses: pa.ChunkedArray) -> dict[str, pa.Array]:
    """The two columns, from a list for each run. They are null if no loss is finite."""
    values, when = (pc.list_flatten(lists).to_numpy() for lists in (losses, times))
    owners = pc.list_parent_indices(losses).to_numpy()
    order = np.lexsort((when, values, owners))
    order = order[np.isfinite(values[order])]
    runs, first = np.unique(owners[order], return_index=True)
    found = np.full((2, len(losses)), np.nan)
    found[:, runs] = values[order[first]], when[order[first]]
    return {name: pa.array(row, mask=np.isnan(row)) for name, row in zip(NAMES, found, strict=True)}


def from_curves(runs: pa.Table, curves: pa.Table) -> pa.Table:
    """A table of runs that an earlier release wrote, with the two columns added."""
    lists = curves.group_by(_KEYS).aggregate([("time", "list"), ("population_loss", "list")])
    found = lowest(lists["time_list"], lists["population_loss_list"])
    rows = runs.select(_KEYS).append_column("row", pa.array(np.arange(len(runs))))
    best = rows.join(pa.table({key: lists[key] for key in _KEYS} | found), _KEYS).sort_by("row")
    for name in NAMES:
        runs = runs.append_column(name, best[name])
    return runs
