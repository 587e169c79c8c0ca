"""A warning for runs that are stored under a setting's former default, and so are not reused."""

import logging
from collections import Counter

import numpy as np

from qsweep.store.arrow_conversion import to_integers
from qsweep.store.run_identity import IMPLIED, RunSpec
from qsweep.store.seed_and_size_sets import Grid
from qsweep.store.shards import Store
from qsweep.store.study_definition import Study
from qsweep.sweep.pending_work import Survey

log = logging.getLogger("qsweep")

# The settings whose default has changed. Their former default is their value in `IMPLIED`.
_CHANGED_DEFAULTS = ("learning_rate", "threshold")


def _count_stored_or_begun(store: Store, spec: RunSpec, grid: Grid) -> int:
    """Count the grid's (seed, n) pairs that have a stored result or a checkpoint under `spec`."""
    shard_set = store.shard_set(spec)
    indices = [grid.locate(*np.array(list(shard_set.checkpoints()), np.int64).reshape(-1, 2).T)]
    for table in shard_set.scan(grid.seeds[0], grid.seeds[-1], ["seed", "n"]):
        indices.append(grid.locate(to_integers(table["seed"]), to_integers(table["n"])))
    return int((np.unique(np.concatenate(indices)) >= 0).sum())


def warn_of_former_defaults(study: Study, store: Store, survey: Survey) -> None:
    """Log a warning if pending runs are already stored under a former default of a setting.

    The warning gives the config lines that would make the study reuse the stored runs.

    Args:
        study: The study that is about to be computed.
        store: The study's store.
        survey: The survey that lists the study's pending runs.
    """
    counts: Counter[str] = Counter()
    for spec, grid in survey.pending:
        if (training := spec.training) is None:
            continue
        left_out = [name for name in _CHANGED_DEFAULTS if name not in training.model_fields_set]
        former = {k: IMPLIED[k] for k in left_out if getattr(training, k) != IMPLIED[k]}
        former_spec = RunSpec(spec.ensemble, training.model_copy(update=former))
        if former_spec.key not in study.by_key:
            lines = " and ".join(f"`{name}: {value}`" for name, value in former.items())
            counts[lines] += _count_stored_or_begun(store, former_spec, grid)
    for lines, count in (+counts).items():
        log.warning(
            f"Note: the store has {count:,} of these runs with {lines}, which is no longer the "
            f"default, so they are computed again. To use the stored ones, add {lines} under "
            "`training`"
        )
