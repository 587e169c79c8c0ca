"""Stored runs that a study passes over, because they were made under a former default."""

import logging
from collections import Counter

import numpy as np

from qsweep.store.arrow_conversion import to_integers
from qsweep.store.identity import IMPLIED, RunSpec
from qsweep.store.run_grid import Grid
from qsweep.store.shards import Store
from qsweep.store.study import Study
from qsweep.sweep.pending_work import Survey

log = logging.getLogger("qsweep")

# The settings whose default was once the value in `IMPLIED`.
_CHANGED = ("learning_rate", "threshold")


def _stored_or_begun(store: Store, spec: RunSpec, grid: Grid) -> int:
    shard_set = store.shard_set(spec)
    places = [grid.locate(*np.array(list(shard_set.checkpoints()), np.int64).reshape(-1, 2).T)]
    for table in shard_set.scan(grid.seeds[0], grid.seeds[-1], ["seed", "n"]):
        places.append(grid.locate(to_integers(table["seed"]), to_integers(table["n"])))
    return int((np.unique(np.concatenate(places)) >= 0).sum())


def tell_of_passed_over(study: Study, store: Store, found: Survey) -> None:
    """Log a note if runs are about to be computed that are stored under a former default.

    Args:
        study: The study.
        store: Its store.
        found: What is left to compute of it.
    """
    counts: Counter[str] = Counter()
    for spec, grid in found.pending:
        if (training := spec.training) is None:
            continue
        left_out = [name for name in _CHANGED if name not in training.model_fields_set]
        former = {k: IMPLIED[k] for k in left_out if getattr(training, k) != IMPLIED[k]}
        other = RunSpec(spec.ensemble, training.model_copy(update=former))
        if other.key not in study.by_key:
            lines = " and ".join(f"`{name}: {value}`" for name, value in former.items())
            counts[lines] += _stored_or_begun(store, other, grid)
    for lines, count in (+counts).items():
        log.warning(
            f"Note: the store has {count:,} of these runs with {lines}, which is no longer the "
            f"default, so they are computed again. To use the stored ones, add {lines} under "
            "`training`"
        )
