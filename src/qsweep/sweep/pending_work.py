"""Comparing a study with its store, to find which results are stored and which are pending."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from qsweep.store.arrow_conversion import to_integers
from qsweep.store.run_identity import RunSpec
from qsweep.store.seed_and_size_sets import Grid
from qsweep.store.shards import Store
from qsweep.store.study_definition import Study
from qsweep.sweep.costs import estimates


@dataclass
class Survey:
    """An account of how much of a study is stored, and of what is left to compute.

    The last four attributes are filled in only by `survey(..., details=True)`.

    Attributes:
        pending: Each run spec that has work left, with the grid of its missing (seed, n) pairs.
        wanted: How many "runs" and "certificates" the study has in all.
        done: How many "runs" and "certificates" of the study are stored.
        outcomes: How many of the stored runs had each outcome.
        checkpoints: How many pending results have a checkpoint.
        spent_seconds: The CPU time that the stored results took.
        estimated_seconds: The CPU time that the cost model predicts for the stored results.
    """

    pending: list[tuple[RunSpec, Grid]] = field(default_factory=list)
    wanted: Counter[str] = field(default_factory=Counter)
    done: Counter[str] = field(default_factory=Counter)
    outcomes: Counter[str] = field(default_factory=Counter)
    checkpoints: int = 0
    spent_seconds: float = 0.0
    estimated_seconds: float = 0.0


def survey(study: Study, store: Store, details: bool = False) -> Survey:
    """Scan the store, and return which of the study's results are stored and which are pending.

    A result that ended in an error counts as pending. With `details`, the survey also counts
    outcomes, checkpoints and CPU time.
    """
    result = Survey()
    for spec, grid in study.work:
        shard_set, missing = store.shard_set(spec, grid.recording), np.ones(grid.total, bool)
        extra_columns = ["cpu_seconds", *(["outcome"] if spec.training else [])] if details else []
        for table in shard_set.scan(grid.seeds[0], grid.seeds[-1], ["seed", "n", *extra_columns]):
            indices = grid.locate(to_integers(table["seed"]), to_integers(table["n"]))
            new = (indices >= 0) & missing[indices]
            missing[indices[new]] = False
            if details:
                result.spent_seconds += np.array(table["cpu_seconds"].to_pylist())[new].sum()
            if details and spec.training:
                result.outcomes.update(np.array(table["outcome"].to_pylist())[new].tolist())
        pending = grid.part(missing)
        result.wanted[spec.kind] += grid.total
        result.done[spec.kind] += grid.total - pending.total
        if pending.total:
            result.pending.append((spec, pending))
        if details:
            finished = grid.part(~missing)
            result.estimated_seconds += estimates.total_seconds(spec, finished)
            checkpointed = np.array(list(shard_set.checkpoints()), np.int64).reshape(-1, 2)
            result.checkpoints += int((pending.locate(*checkpointed.T) >= 0).sum())
    return result
