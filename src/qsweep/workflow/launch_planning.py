"""Planning one invocation of Snakemake (a launch): the jobs left to do, and the rules to run.

Snakemake would decide what to run from file dates and from its records in .snakemake/, which
copying a folder or a wrong clock can falsify. qsweep decides from the stamps in the output files,
which are hashes of the settings and the code. A rule with stale outputs is forced to run, and the
inputs of every other rule are marked `ancient`. Planning changes nothing in the output folder.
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
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from qsweep._util.cores_and_memory import available_cores
from qsweep._util.errors import QsweepError
from qsweep._util.text_encoding import escape_unprintable
from qsweep.model.array_files import ArrayFile
from qsweep.plugins.slow_call_watchdog import naming_slow_calls
from qsweep.store import atomic_files, output_freshness
from qsweep.store.shards import Store
from qsweep.store.study_definition import Study
from qsweep.sweep import jobs, output_files, plugin_staging, search_replay
from qsweep.sweep.config import DEFAULT_FILES, Config, load_config, parse_overrides
from qsweep.sweep.former_defaults import warn_of_former_defaults
from qsweep.sweep.jobs import Job, checked_study
from qsweep.sweep.pending_work import survey
from qsweep.sweep.search_forecast import forecast
from qsweep.workflow.job_resources import Placement
from qsweep.workflow.search_rounds import Round, next_round
from qsweep.workflow.snakemake_internals import Invocation

log = logging.getLogger("qsweep")

KEPT_LOGS = 10  # the number of most recent launches whose logs are kept
_LAUNCH_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}")


def _launch_folders(parent: Path) -> list[Path]:
    """Return the subfolders of `parent` that are named after a launch, oldest first."""
    return sorted(path for path in parent.glob("*") if _LAUNCH_NAME.fullmatch(path.name))


class Launch:
    """The plan for one invocation of Snakemake, which the Snakefile's rules consult.

    In the main process, creating a Launch compares the config with the store, and packs the missing
    runs into jobs. A Snakemake process that runs a single job on a cluster node skips that, and
    reads its job from the plan file.

    Attributes:
        name: The launch's unique name, made from its starting time.
        folder: The folder in the output's `.work` that holds the launch's plan and marker files.
        rules: The rules for tables and figures whose outputs the config asks for.
        stale: The rules for tables and figures whose outputs are missing or out of date.
        kernels: The names of the sets of kernels to compile before training.
        users_files: The user's input files. They are listed only for commands that run no jobs,
            such as --archive.
        placement: Decides where the jobs run, and with what resources.
    """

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
        """The jobs of the first round, which are known before anything runs."""
        return self._rounds[0].jobs

    @property
    def _study(self) -> Study:
        """The study, with all the runs that its searches have asked for up to the latest round."""
        return self._rounds[-1].study

    @property
    def study_file(self) -> Path:
        """The path of the JSON file that describes the study as of the latest round."""
        return self.work / self._rounds[-1].name / "study.json"

    def _prepare(self) -> None:
        """Find what the store lacks, pack that work into jobs, and find the stale rules."""
        study, self._store = checked_study(self._config), Store(self.output)
        study = search_replay.so_far(study, self._store)
        if study.searches:
            jobs.check_study_memory(study, self._config.jobs)
        status = survey(study, self._store)
        warn_of_former_defaults(study, self._store, status)
        if pending := status.pending:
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
        """Return the rules for tables and figures whose output files are missing or out of date.

        With `errors`, the files are compared with the stamp of a study in which some runs failed.
        """
        return output_files.stale_rules(self.output, self._study, self._config.fit, errors=errors)

    def files(self, *rules: str) -> list[Path]:
        """Return the paths of the output files of the named rules for tables and figures.

        Which figures a rule draws depends on the results. So the figures of such a rule are
        included only if the rule is up to date.
        """
        paths = [self.output / name for rule in rules for name in output_files.FILES[rule]]
        fresh = [rule for rule in rules if self._main_process and rule not in self.stale]
        return paths + [path for rule in fresh for path in output_files.drawn(self.output, rule)]

    def _round(self, name: str) -> Round:
        return next(planned for planned in self._rounds if planned.name == name)

    def done_files(self, name: str) -> list[Path]:
        """Return the marker files that exist once the round `name` has run.

        They are one file for each of the round's jobs, and the marker of the previous round, if
        any.
        """
        this_round = self._round(name)
        before = self._rounds[: self._rounds.index(this_round)]
        previous_marker = [self.work / earlier.name / "searched" for earlier in before[-1:]]
        return previous_marker + jobs.done_files(self.work / name, this_round.jobs)

    def _plan_round(self) -> None:
        """Plan the searches' next round of jobs, add it to the rounds, and write its plan files."""
        try:
            self._rounds.append(new_round := next_round(self._rounds, self._config, self._cores))
            self.placement.require_room(new_round.jobs)
            new_round.write_plan_files(self.work)
        except QsweepError as error:  # no sys.exit here: Snakemake would take it for Ctrl-C
            log.error("Error: %s", error)
            raise

    def searching_rounds(self) -> Iterator[str]:
        """Yield the name of each round of jobs whose results an adaptive search needs.

        Each round is planned when it is first asked for, from the results so far. So advance the
        iterator only after the previous round has run. A study without searches yields nothing.
        """
        for k in itertools.count() if self._study.searches else ():
            if k == len(self._rounds):
                self._plan_round()
            if not self._rounds[k].jobs:
                return
            yield self._rounds[k].name

    def last_files(self) -> list[Path]:
        """Return the marker files that exist once the latest planned round of jobs has run."""
        return self.done_files(self._rounds[-1].name)

    def job(self, wildcards: Any) -> Job:
        """Return the planned training job that a rule's wildcards `launch` and `job` identify."""
        if self._main_process:
            return self._round(wildcards.launch).jobs[int(wildcards.job) - 1]
        return jobs.read_job(self.work / wildcards.launch / "plan.zip", int(wildcards.job))[0]

    def take_charge(self) -> bool:
        """Configure Snakemake to run exactly the stale rules, with qsweep's resources.

        This needs Snakemake's graph of jobs, which does not exist while the Snakefile is read. So
        an input function calls this method. Only the first call has an effect.

        Returns:
            Whether this was the first call.
        """
        if self._in_charge:  # Snakemake calls the input function again after each round
            return False
        snakemake, self._in_charge = self._snakemake, True
        self.placement.arrange(snakemake, self.jobs)
        forced = [*self.stale, "figure"]
        snakemake.rerun_only(forced if self._main_process else [])
        if snakemake.only_describes():  # a drawn graph shows training even if no run is left
            self._rounds[0] = self._rounds[0]._replace(jobs=self.jobs or [Job()])
            self.kernels = self.kernels or ["any"]
            self.users_files = self._users_files()  # --archive packs all input files
        elif self._main_process and not snakemake.runs_jobs():  # a dry run, which starts no handler
            print(self._work_ahead(), flush=True)
        if snakemake.runs_jobs() and snakemake.skips_hooks():
            self._write_plan_files()
        if self.kernels and snakemake.runs_jobs() and snakemake.is_local():
            from qsweep._jit import kernel_cache

            self.kernels = [name for name in self.kernels if not kernel_cache.seem_compiled(name)]
        return True

    def _users_files(self) -> list[str]:
        """Return the existing files of the user's on which the study depends, as relative paths.

        They are the default config files, the plugin files, the files that plugins read, and the
        files of teachers and inputs.
        """
        custom_values = (
            value for group in self._study.groups for value in group.spec.custom_settings.values()
        )
        arrays = {value.name for value in custom_values if isinstance(value, ArrayFile)}
        code, data = self._config.code.files(), self._config.versions.files
        paths = {*map(str, DEFAULT_FILES), *code, *data, *arrays}
        return sorted(os.path.relpath(path) for path in paths if Path(path).is_file())

    def _write_plan_files(self) -> None:
        """Write all that the jobs read: copies of plugins and arrays, fit settings and the plan."""
        plugin_staging.keep(self._store, self._config.code, [g.spec for g in self._study.groups])
        atomic_files.write(self.folder / "fit.json", json.dumps(self._config.fit.model_dump()))
        self._rounds[0].write_plan_files(self.work)

    def start(self) -> None:
        """Prepare the output folder for running jobs. This is Snakemake's `onstart` handler.

        It locks the output, checks that the jobs fit, starts the Slurm supervisor if one is needed,
        and writes the plan. It also sets damaged files aside, and deletes the working folders of
        earlier launches, old logs and outdated figures. A dry run never calls this method.
        """
        # Imported here, so that planning works on systems without file locks.
        from qsweep.sweep import file_locks

        with _short_errors():
            self._lock = file_locks.acquire(self.output)
            self.placement.require_room(self.jobs)
            self.placement.begin(self._snakemake)
            self._remove_launches()
            self._write_plan_files()
            if self._store.damaged:
                store = Store(self.output, repair=True)
                for path, why in self._store.damaged.items():
                    store.set_aside(path, why)
        print(self._work_ahead(), flush=True)
        for path in self.files("aggregate", "fit"):
            if path.exists() and path.stat().st_mtime > time.time():
                os.utime(path)  # Snakemake fails a job whose output is older than an input
        # Delete outdated figures that this config does not redraw: they show another study.
        for rule in self.stale.difference(self.rules):
            for name in output_files.FIGURES[rule]:
                if output_freshness.is_ours(path := output_files.figure_path(self.output, name)):
                    path.unlink()
        for folder in _launch_folders(self.logs)[: 1 - KEPT_LOGS]:
            shutil.rmtree(folder, ignore_errors=True)

    def _work_ahead(self) -> str:
        """Say in one sentence what this launch has to do."""
        counts: Counter[str] = Counter()
        for spec, grid in (part for job in self.jobs for part in job.parts):
            counts[spec.kind] += grid.total
        if not counts:
            return "All runs are stored."
        work = " and ".join(f"{count:,} {kind}" for kind, count in counts.most_common())
        first = ", after compiling the kernels for this CPU" * bool(self.kernels)
        return f"To compute: {work}, in {len(self.jobs):,} job{'s' * (len(self.jobs) > 1)}{first}."

    def _remove_launches(self) -> None:
        """Delete the working folders of all launches from the output's `.work`."""
        for folder in _launch_folders(self.work):
            shutil.rmtree(folder, ignore_errors=True)

    def finish(self) -> None:
        """Delete the working folders and, if the outputs are up to date, print the thresholds.

        This is Snakemake's `onsuccess` handler.
        """
        self._remove_launches()
        if "figures" not in self._stale_now() & self._stale_now(errors=True):
            diagram = self.output / "phase_diagram.pdf"
            escape_unprintable()
            where = [f"Phase diagram: {diagram}", f"Summary: {self.output / 'summary.md'}"]
            where.append(f"Every cell and run, for a browser: {self.output / 'index.html'}")
            print("", output_files.closing_text(self.output), "", *where, sep="\n", flush=True)


@contextlib.contextmanager
def _short_errors() -> Iterator[None]:
    """Turn a QsweepError in the `with` block into an exit with its message and no traceback."""
    try:
        yield
    except QsweepError as error:
        sys.exit(f"Error: {error}")


def _snakefile_config(names: Mapping[str, Any], overrides: Mapping[str, object]) -> dict[str, Any]:
    """Return the config values that the user's Snakefile set, as by a `configfile:` line.

    The result is empty if the Snakefile sets none of qsweep's keys, so that its config is only for
    the user's own rules. A QsweepError is raised if the workflow is loaded as a `module`.

    Args:
        names: The Snakefile's global variables.
        overrides: The values from --config, which do not count as set by the Snakefile.
    """
    if names.get("__name__"):
        raise QsweepError(
            "qsweep's workflow cannot be a `module`, which may rename its rules and move its "
            "files; use `include:`, after a `configfile:` line or after filling `config`"
        )
    values = dict(names.get("config", {}))
    ours = (key for key in values if key in Config.model_fields)
    return values if any(values[key] != overrides.get(key) for key in ours) else {}


def launch(workflow: object, names: Mapping[str, Any] | None = None) -> Launch:
    """Read the config and the store, and return the plan for this invocation of Snakemake.

    The Snakefile calls this function. It exits with a short message if the config or the store is
    unusable.

    Args:
        workflow: Snakemake's global object `workflow`.
        names: The Snakefile's global variables.
    """
    if not log.handlers:
        log.addHandler(logging.StreamHandler(sys.stderr))
        log.propagate = False
    with _short_errors():
        snakemake = Invocation(workflow)
        overrides, texts = snakemake.config_overrides()
        declared = _snakefile_config(names or {}, overrides)
        # Snakemake reads output=2024_01 as a number, so a path is taken as it was typed.
        typed = parse_overrides(texts)
        overrides = {**overrides, **{key: typed[key] for key in typed.keys() & {"output"}}}
        config = load_config(snakemake.config_files(), overrides, declared)
        with (
            contextlib.chdir(os.environ.get(output_files.CALLERS_FOLDER, ".")),
            naming_slow_calls(),
        ):
            return Launch(config, snakemake)
