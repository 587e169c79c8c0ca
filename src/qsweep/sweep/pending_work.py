"""What the store already holds of a study, and what is left."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from qsweep.store.arrow_conversion import to_integers
from qsweep.store.identity import RunSpec
from qsweep.store.run_grid import Grid
from qsweep.store.shards import Store
from qsweep.store.study import Study
from qsweep.sweep.costs import estimates


@dataclass
class Survey:
    pending: list[tuple[RunSpec, Grid]] = field(default_factory=list)
    wanted: Counter[str] = field(default_factory=Counter)  # by kind
    done: Counter[str] = field(default_factory=Counter)
    outcomes: Counter[str] = field(default_factory=Counter)
    checkpoints: int = 0
    spent_seconds: float = 0.0
    estimated_seconds: float = 0.0  # what the cost model says of the work that is done


def survey(study: Study, store: Store, details: bool = False) -> Survey:
    """Check every shard that the study needs. With `details`, also count outcomes and time."""
    result = Survey()
    for spec, grid in study.work:
        shard_set, left = store.shard_set(spec, grid.recording), np.ones(grid.total, bool)
        extra = ["cpu_seconds", *(["outcome"] if spec.training else [])] if details else []
        for table in shard_set.scan(grid.seeds[0], grid.seeds[-1], ["seed", "n", *extra]):
            places = grid.locate(to_integers(table["seed"]), to_integers(table["n"]))
            new = (places >= 0) & left[places]
            left[places[new]] = False
            if details:
                result.spent_seconds += np.array(table["cpu_seconds"].to_pylist())[new].sum()
            if details and spec.training:
                result.outcomes.update(np.array(table["outcome"].to_pylist())[new].tolist())
        pending = grid.part(left)
        result.wanted[spec.kind] += grid.total
        result.done[spec.kind] += grid.total - pending.total
        if pending.total:
            result.pending.append((spec, pending))
        if details:
            finished = grid.part(~left)
            result.estimated_seconds += estimates.total_seconds(spec, finished)
            midway = np.array(list(shard_set.checkpoints()), np.int64).reshape(-1, 2)
            result.checkpoints += int((pending.locate(*midway.T) >= 0).sum())
    return result
