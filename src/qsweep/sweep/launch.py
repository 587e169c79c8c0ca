"""What the Snakefile needs to know: the paths, and the jobs that are left.

Snakemake decides by file times, and forgets settings when .snakemake/ is deleted. So the tables
depend on files that hold their settings. When one of those is out of date, or the store lacks
runs, a fresh draft of it is written outside the output, and a rule copies it in. Nothing in the
output is touched until jobs run.
"""

import functools
import json
import logging
import os
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from qsweep.errors import QsweepError
from qsweep.machine import available_cores
from qsweep.store import files
from qsweep.store.shelves import Store
from qsweep.sweep import jobs
from qsweep.sweep.config import Config, load_config
from qsweep.sweep.grid import resolve
from qsweep.sweep.study import Study
from qsweep.sweep.survey import survey

log = logging.getLogger("qsweep")

TABLES = ("runs", "curves", "certificates", "thresholds", "cells", "limits")
FIGURES = ("extrapolation", "recovery", "final_loss", "limit")
PAPER_FIGURES = ("figure_1", *(f"figure_b{k}" for k in range(1, 8)), "threshold_against_d")


def checked_study(config: Config) -> Study:
    study, notes = resolve(config)
    jobs.check_study_memory(study, config.jobs)
    for note in notes:
        log.warning("Note: %s", note)
    return study


class Launch:
    """One invocation of Snakemake. On a cluster node, it only needs to find its job."""

    def __init__(self, config: Config, main_process: bool, cores: int) -> None:
        self.output = Path(config.output)
        self.work = self.output / ".work"
        self.paper_figures = PAPER_FIGURES if config.paper_figures else ()
        # Jobs of an earlier invocation may still be running; they must not share our files.
        self.name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        self.jobs: list[jobs.Job] = []
        self.drafts: dict[str, Path] = {}
        self.trains = False
        self._main_process = main_process
        if main_process:
            self._prepare(config, cores)

    def _prepare(self, config: Config, cores: int) -> None:
        study = checked_study(config)
        self._store = Store(self.output)
        pending = survey(study, self._store).pending
        if pending:
            self.jobs = jobs.pack(pending, config.jobs, min(cores, available_cores()))
            self.trains = any(subject.training for subject, _ in pending)
            jobs.write_plan(self._draft("plan"), self.jobs)
        self._check_tables()
        for name, settings, forced in [
            ("study", study.to_dict(), bool(pending or self._store.damaged)),
            ("fit", config.fit.model_dump(), False),
        ]:
            text = json.dumps(settings).encode()
            if forced or Store.read(self.work / f"{name}.json") != text:
                files.write(self._draft(name), text)
        if self.drafts:
            files.check_writable(self.output)

    def _check_tables(self) -> None:
        for name in TABLES:
            path = self.output / f"{name}.parquet"
            try:
                if path.exists():
                    pq.read_metadata(path)
            except (OSError, pa.ArrowException):
                self._store.set_aside(path)

    @functools.cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        Path(".snakemake").mkdir(exist_ok=True)
        return tempfile.TemporaryDirectory(prefix="qsweep-", dir=".snakemake")

    def _draft(self, name: str) -> Path:
        self.drafts[name] = Path(os.path.relpath(self._scratch.name), name)
        return self.drafts[name]

    def job(self, wildcards: Any) -> jobs.Job:
        if self._main_process:
            return self.jobs[int(wildcards.job) - 1]
        return jobs.read_job(self.work / wildcards.launch / "plan.zip", int(wildcards.job))[0]

    def start(self) -> None:
        """Set aside the damaged files that the survey met, now that this is no dry run."""
        if self._store.damaged:
            store = Store(self.output, repair=True)
            for path in self._store.damaged:
                store.set_aside(path)

    def finish(self) -> None:
        """Tidy up and, if the whole study is up to date, show its thresholds."""
        shutil.rmtree(self.work / self.name, ignore_errors=True)
        closing, diagram = self.work / "closing.txt", self.output / "phase_diagram.pdf"
        paths = [closing, diagram, self.work / "study.json", self.work / "fit.json"]
        times = [path.stat().st_mtime for path in paths if path.exists()]
        if len(times) == len(paths) and min(times[:2]) >= max(times[2:]):
            print(f"\n{closing.read_text(encoding='utf-8')}\nPhase diagram: {diagram}", flush=True)


def launch(
    configfiles: Iterable[Path], overrides: Mapping[str, Any], main_process: bool, cores: int
) -> Launch:
    """Check the config and survey the store; exit with a short message if either is bad."""
    if not log.handlers:
        log.addHandler(logging.StreamHandler(sys.stderr))
        log.propagate = False
    try:
        return Launch(load_config(configfiles, overrides), main_process, cores)
    except QsweepError as error:
        sys.exit(f"Error: {error}")
