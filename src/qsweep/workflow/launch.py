"""One invocation of Snakemake: the jobs that are left, and the rules that must run.

Snakemake would decide by file dates and by its records in .snakemake/, which a copy or a clock
can falsify. Here the outputs' own stamps decide: a stale rule is forced, and a fresh one sees only
ancient inputs. Nothing in the output is touched until jobs run.
"""

import contextlib
import itertools
import json
import logging
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from qsweep._util.errors import QsweepError
from qsweep._util.machine import available_cores
from qsweep._util.text import escape_unprintable
from qsweep.model.array_files import ArrayFile
from qsweep.plugins.watchdog import naming_slow_calls
from qsweep.store import atomic_files, output_stamps
from qsweep.store.shards import Store
from qsweep.store.study import Study
from qsweep.sweep import jobs, output_files, search_replay, staging
from qsweep.sweep.config import DEFAULT_FILES, Config, load_config, parse_overrides
from qsweep.sweep.former_defaults import tell_of_passed_over
from qsweep.sweep.jobs import Job, checked_study
from qsweep.sweep.pending_work import survey
from qsweep.sweep.search_forecast import forecast
from qsweep.workflow.job_resources import Placement
from qsweep.workflow.search_rounds import Round, next_round
from qsweep.workflow.snakemake_internals import Invocation

log = logging.getLogger("qsweep")

# `qsweep.run` starts Snakemake elsewhere, and names the folder that the config's files are in.
CALLERS_FOLDER = "QSWEEP_CALLERS_FOLDER"
KEPT_LOGS = 10  # launches
_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}")


def _launch_folders(parent: Path) -> list[Path]:
    return sorted(path for path in parent.glob("*") if _NAME.fullmatch(path.name))


class Launch:
    """On a cluster node, it only needs to find its job."""

    def __init__(self, config: Config, snakemake: Invocation) -> None:
        self._snakemake, main_process = snakemake, snakemake.is_main()
        self.output = Path(config.output)
        self.work, self.logs = self.output / ".work", self.output / "logs"
        # Jobs of an earlier invocation may still be running; they must not share our files.
        self.name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        self.folder = self.work / self.name
        self.rules = [
            r for r in output_files.FILES if r not in output_files.OPTIONAL or getattr(config, r)
        ]
        self._rounds = [Round(self.name, Study([]), [])]
        self.kernels: list[str] = []
        self.users_files: list[str] = []
        self.stale: set[str] = set()
        self._config, self._main_process, self._in_charge = config, main_process, False
        largest = None
        if main_process:
            self._cores = min(snakemake.cores(), available_cores())
            self._prepare()
            largest = forecast(self._study, self._store, most=True)
        self.placement = Placement(config.jobs, largest, self.job)

    @property
    def jobs(self) -> list[Job]:
        """Those of the first round, which are known before anything runs."""
        return self._rounds[0].jobs

    @property
    def _study(self) -> Study:
        return self._rounds[-1].study

    @property
    def study_file(self) -> Path:
        return self.work / self._rounds[-1].name / "study.json"

    def _prepare(self) -> None:
        study, self._store = checked_study(self._config), Store(self.output)
        study = search_replay.so_far(study, self._store)
        if study.searches:
            jobs.check_study_memory(study, self._config.jobs)
        found = survey(study, self._store)
        tell_of_passed_over(study, self._store, found)
        if pending := found.pending:
            self._store.check_streams()
        self._rounds = [Round(self.name, study, jobs.pack(pending, self._config, self._cores))]
        on_cpu = {spec for job in self.jobs if not job.gpu_bytes for spec, _ in job.parts}
        self.kernels = sorted({name for spec in on_cpu for name in jobs.kernels_of(spec)})
        self.stale = (
            set(output_files.FILES) if pending or self._store.damaged else self._stale_now()
        )
        if self.stale.intersection(self.rules):
            atomic_files.check_writable(self.output)

    def _stale_now(self, errors: bool = False) -> set[str]:
        return output_files.stale_rules(self.output, self._study, self._config.fit, errors=errors)

    def files(self, *rules: str) -> list[Path]:
        """Which figures a rule draws is known only while it is up to date."""
        paths = [self.output / name for rule in rules for name in output_files.FILES[rule]]
        fresh = [rule for rule in rules if self._main_process and rule not in self.stale]
        return paths + [path for rule in fresh for path in output_files.drawn(self.output, rule)]

    def _round(self, name: str) -> Round:
        return next(own for own in self._rounds if own.name == name)

    def done_files(self, name: str) -> list[Path]:
        """The files that mark a round's jobs as done, and the rounds before it."""
        own = self._round(name)
        before = self._rounds[: self._rounds.index(own)]
        ends = [self.work / earlier.name / "searched" for earlier in before[-1:]]
        return ends + jobs.done_files(self.work / name, own.jobs)

    def _plan_round(self) -> None:
        try:
            self._rounds.append(own := next_round(self._rounds, self._config, self._cores))
            self.placement.require_room(own.jobs)
            own.write_orders(self.work)
        except QsweepError as error:  # by now, Snakemake would take an exit for Ctrl-C
            log.error("Error: %s", error)
            raise

    def searching_rounds(self) -> Iterator[str]:
        """The rounds whose results a search awaits. Ask for each only once the last has run."""
        for k in itertools.count() if self._study.searches else ():
            if k == len(self._rounds):
                self._plan_round()
            if not self._rounds[k].jobs:
                return
            yield self._rounds[k].name

    def last_files(self) -> list[Path]:
        """Those of the last round so far."""
        return self.done_files(self._rounds[-1].name)

    def job(self, wildcards: Any) -> Job:
        if self._main_process:
            return self._round(wildcards.launch).jobs[int(wildcards.job) - 1]
        return jobs.read_job(self.work / wildcards.launch / "plan.zip", int(wildcards.job))[0]

    def take_charge(self) -> bool:
        """Make Snakemake run the stale rules. Returns whether this is the first call.

        Snakemake has no DAG yet while it reads a Snakefile, so an input function calls this.
        """
        if self._in_charge:  # it does so again after each round
            return False
        snakemake, self._in_charge = self._snakemake, True
        self.placement.arrange(snakemake, self.jobs)
        forced = [*self.stale, "figure"]
        snakemake.rerun_only(forced if self._main_process else [])
        if snakemake.only_describes():  # a graph shows training even if none is left
            self._rounds[0] = self._rounds[0]._replace(jobs=self.jobs or [Job()])
            self.kernels = self.kernels or ["any"]
            self.users_files = self._users_files()  # as inputs, they are packed by --archive
        if snakemake.runs_jobs() and snakemake.skips_hooks():
            self._write_orders()
        if self.kernels and snakemake.runs_jobs() and snakemake.is_local():
            from qsweep._jit import kernel_cache

            self.kernels = [name for name in self.kernels if not kernel_cache.seem_compiled(name)]
        return True

    def _users_files(self) -> list[str]:
        """The folder's config, the plugins, the files that they read, and the study's arrays."""
        own = (value for group in self._study.groups for value in group.spec.own.values())
        arrays = {value.name for value in own if isinstance(value, ArrayFile)}
        code, data = self._config.code.files(), self._config.versions.files
        paths = {*map(str, DEFAULT_FILES), *code, *data, *arrays}
        return sorted(os.path.relpath(path) for path in paths if Path(path).is_file())

    def _write_orders(self) -> None:
        staging.keep(self._store, self._config.code, [g.spec for g in self._study.groups])
        atomic_files.write(self.folder / "fit.json", json.dumps(self._config.fit.model_dump()))
        self._rounds[0].write_orders(self.work)

    def start(self) -> None:
        """This is no dry run: put the output in order, and take on the cluster."""
        from qsweep.sweep import file_locks  # planning works on systems that have no locks

        with _short_errors():
            self._lock = file_locks.acquire(self.output)
            self.placement.require_room(self.jobs)
            self.placement.begin(self._snakemake)
            self._remove_launches()
            self._write_orders()
            if self._store.damaged:
                store = Store(self.output, repair=True)
                for path, why in self._store.damaged.items():
                    store.set_aside(path, why)
        for path in self.files("aggregate", "fit"):
            if path.exists() and path.stat().st_mtime > time.time():
                os.utime(path)  # Snakemake fails a job whose output is older than an input
        for rule in self.stale.difference(self.rules):  # their figures show another study
            for name in output_files.FIGURES[rule]:
                if output_stamps.is_ours(path := output_files.figure_path(self.output, name)):
                    path.unlink()
        for folder in _launch_folders(self.logs)[: 1 - KEPT_LOGS]:
            shutil.rmtree(folder, ignore_errors=True)

    def _remove_launches(self) -> None:
        for folder in _launch_folders(self.work):
            shutil.rmtree(folder, ignore_errors=True)

    def finish(self) -> None:
        """Tidy up and, if the whole study is up to date, show its thresholds."""
        self._remove_launches()
        if not self._stale_now() & self._stale_now(errors=True) & {"summary", "phase_diagram"}:
            *lines, _ = (
                (self.output / output_files.CLOSING).read_text(encoding="utf-8").splitlines()
            )
            diagram = self.output / "phase_diagram.pdf"
            escape_unprintable()
            print("", *lines, "", f"Phase diagram: {diagram}", sep="\n", flush=True)


@contextlib.contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except QsweepError as error:
        sys.exit(f"Error: {error}")


def _declared(names: Mapping[str, Any], overrides: Mapping[str, object]) -> dict[str, Any]:
    """What a `configfile:` line of the Snakefile holds, unless that is all for other rules."""
    if names.get("__name__"):
        raise QsweepError(
            "qsweep's workflow cannot be a `module`, which may rename its rules and move its "
            "files; use `include:`, after a `configfile:` line or after filling `config`"
        )
    values = dict(names.get("config", {}))
    ours = (key for key in values if key in Config.model_fields)
    return values if any(values[key] != overrides.get(key) for key in ours) else {}


def launch(workflow: object, names: Mapping[str, Any] | None = None) -> Launch:
    """Check the config and survey the store; exit with a short message if either is bad.

    Args:
        workflow: Snakemake's.
        names: The Snakefile's global names.
    """
    if not log.handlers:
        log.addHandler(logging.StreamHandler(sys.stderr))
        log.propagate = False
    with _short_errors():
        snakemake = Invocation(workflow)
        overrides, texts = snakemake.config_overrides()
        declared = _declared(names or {}, overrides)
        # Snakemake reads output=2024_01 as a number, so a path is taken as it was typed.
        typed = parse_overrides(texts)
        overrides = {**overrides, **{key: typed[key] for key in typed.keys() & {"output"}}}
        config = load_config(snakemake.config_files(), overrides, declared)
        with contextlib.chdir(os.environ.get(CALLERS_FOLDER, ".")), naming_slow_calls():
            return Launch(config, snakemake)
