"""The columns `best_loss` and `best_time`: what ideal early stopping would give for each run.

`best_loss` is the lowest population loss on a run's loss curve, and `best_time` is the first time
at which the curve reaches that loss.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qsweep.store.arrow_conversion import nan_to_null, to_integers, to_reals

NAMES = ["best_loss", "best_time"]
_KEYS = ["group", "n", "seed"]
# The columns of the table `curves` that `from_curves` needs.
READS = [*_KEYS, "time", "population_loss"]


def lowest(times: pa.ChunkedArray, losses: pa.ChunkedArray) -> dict[str, pa.Array]:
    """Return each run's lowest population loss, and the first time at which it is reached.

    Args:
        times: For each run, the list of times at which its loss curve was sampled.
        losses: For each run, the list of population losses at those times.

    Returns:
        The columns `best_loss` and `best_time`, by name. Both are null for a run that has no finite
        loss.
    """
    flat_losses, flat_times = (to_reals(pc.list_flatten(lists)) for lists in (losses, times))
    run_indices = to_integers(pc.list_parent_indices(losses))
    order = np.lexsort((flat_times, flat_losses, run_indices))
    order = order[np.isfinite(flat_losses[order])]
    runs, first = np.unique(run_indices[order], return_index=True)
    best = np.full((2, len(losses)), np.nan)
    best[:, runs] = flat_losses[order[first]], flat_times[order[first]]
    return {name: nan_to_null(row) for name, row in zip(NAMES, best, strict=True)}


def from_curves(runs: pa.Table, curves: pa.Table) -> pa.Table:
    """Return the table of runs with the columns `best_loss` and `best_time` added.

    Args:
        runs: A table of runs, written by a release of qsweep that lacked those columns.
        curves: The table of the same runs' loss curves, from which the columns are computed.
    """
    lists = curves.group_by(_KEYS).aggregate([("time", "list"), ("population_loss", "list")])
    minima = lowest(lists["time_list"], lists["population_loss_list"])
    rows = runs.select(_KEYS).append_column("row", pa.array(np.arange(len(runs))))
    best = rows.join(pa.table({key: lists[key] for key in _KEYS} | minima), _KEYS).sort_by("row")
    for name in NAMES:
        runs = runs.append_column(name, best[name])
    return runs
