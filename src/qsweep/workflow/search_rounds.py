"""Planning the jobs of one Snakemake invocation in successive rounds.

Fixed grids need only one round. An adaptive search for a threshold (a sweep entry with `precision`)
needs more, because it chooses each round's runs from the results of the last.
"""

import itertools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from qsweep._util import file_latency
from qsweep._util.errors import QsweepError
from qsweep.store import atomic_files
from qsweep.store.run_identity import RunSpec
from qsweep.store.seed_and_size_sets import Grid
from qsweep.store.shards import Store
from qsweep.store.study_definition import Study
from qsweep.sweep import jobs, search_replay
from qsweep.sweep.config import Config
from qsweep.sweep.pending_work import survey

log = logging.getLogger("qsweep")


class Round(NamedTuple):
    """A batch of jobs that are planned together, and end before the next batch is planned.

    Attributes:
        name: The value of the rules' wildcard `launch`, and the round's folder in .work and in
            logs.
        study: The study, with the runs that its searches had asked for when the round was planned.
        jobs: The round's jobs.
    """

    name: str
    study: Study
    jobs: list[jobs.Job]

    def write_plan_files(self, work: Path) -> None:
        """Write the round's study.json and its list of jobs, plan.zip, in its folder under `work`.

        The rules read these files instead of the config, which the user may edit during the sweep.
        """
        atomic_files.write(work / self.name / "study.json", json.dumps(self.study.to_dict()))
        with atomic_files.replacing(work / self.name / "plan.zip") as temporary:
            jobs.write_plan(temporary, self.jobs)


def _untried(study: Study, before: Study, store: Store) -> Iterator[tuple[RunSpec, Grid]]:
    """Yield the work of `study` that is not in the store, and that `before` did not ask for.

    `before` is the study as of the previous round. A run that it asked for and that is still
    missing has failed, and would fail again.
    """
    tried = {(spec.key, grid.recording): grid for spec, grid in before.work}
    for spec, grid in survey(study, store).pending:
        if (spec.key, grid.recording) in tried:
            grid = grid.without(tried[spec.key, grid.recording])
        if grid.total:
            yield spec, grid


def next_round(earlier: list[Round], config: Config, cores: int) -> Round:
    """Plan the next round of jobs, from the stored results of the rounds that have run.

    Args:
        earlier: The rounds so far, all of which have finished.
        config: The study's config.
        cores: The number of cores over which to balance the jobs.

    Returns:
        The new round. If it has no jobs, all searches have ended and its study is final.
    """
    before, output = earlier[-1].study, Path(config.output)
    for _ in file_latency.looks():
        store = Store(output, repair=True)
        study = search_replay.so_far(before, store)
        pending = list(_untried(study, before, store))
        if pending or study.is_settled:
            break
    else:
        raise QsweepError(
            "runs that a search has just asked for are missing from the store; run snakemake "
            "again, with a longer --latency-wait if the shared file system is slow"
        )
    jobs.check_study_memory(study, config.jobs)
    already_logged = set(search_replay.reports(before))
    for line in itertools.islice(
        (report for report in search_replay.reports(study) if report not in already_logged), 20
    ):
        log.warning("Search, round %d: %s", len(earlier), line)
    return Round(f"{earlier[0].name}/{len(earlier) + 1}", study, jobs.pack(pending, config, cores))
