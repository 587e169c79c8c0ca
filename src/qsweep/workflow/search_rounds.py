"""A launch's jobs, in rounds. Only a search for a precision needs more than one."""

import itertools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from qsweep._util import late_files
from qsweep._util.errors import QsweepError
from qsweep.store import atomic_files
from qsweep.store.identity import RunSpec
from qsweep.store.run_grid import Grid
from qsweep.store.shards import Store
from qsweep.store.study import Study
from qsweep.sweep import jobs, search_replay
from qsweep.sweep.config import Config
from qsweep.sweep.pending_work import survey

log = logging.getLogger("qsweep")


class Round(NamedTuple):
    name: str  # the wildcard `launch`: its folder, under .work and under logs
    study: Study  # as far as it was known when the round was planned
    jobs: list[jobs.Job]

    def write_orders(self, work: Path) -> None:
        """What the rules read in place of the config, which the user may edit meanwhile."""
        atomic_files.write(work / self.name / "study.json", json.dumps(self.study.to_dict()))
        with atomic_files.replacing(work / self.name / "plan.zip") as temporary:
            jobs.write_plan(temporary, self.jobs)


def _untried(study: Study, before: Study, store: Store) -> Iterator[tuple[RunSpec, Grid]]:
    """What is left to do, without the runs of earlier rounds: one that failed would fail again."""
    tried = {(spec.key, grid.recording): grid for spec, grid in before.work}
    for spec, grid in survey(study, store).pending:
        if (spec.key, grid.recording) in tried:
            grid = grid.without(tried[spec.key, grid.recording])
        if grid.total:
            yield spec, grid


def next_round(earlier: list[Round], config: Config, cores: int) -> Round:
    """Once these have run. A round without jobs is the last, and has the whole study."""
    before, output = earlier[-1].study, Path(config.output)
    for _ in late_files.looks():
        store = Store(output, repair=True)
        study = search_replay.so_far(before, store)
        pending = list(_untried(study, before, store))
        if pending or study.is_settled:
            break
    else:
        raise QsweepError(
            "runs that a search has just asked for are missing from the store; run snakemake "
            "again, with a longer --latency-wait if files come late"
        )
    jobs.check_study_memory(study, config.jobs)
    told = set(search_replay.reports(before))
    for line in itertools.islice((r for r in search_replay.reports(study) if r not in told), 20):
        log.warning("Search, round %d: %s", len(earlier), line)
    return Round(f"{earlier[0].name}/{len(earlier) + 1}", study, jobs.pack(pending, config, cores))
