"""`qsweep.run`: running a study from Python, with the same Snakemake workflow as in a shell."""

import contextlib
import json
import os
import re
import signal
import sys
import time
import uuid
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import psutil
from pydantic import Field
from tqdm import tqdm

from qsweep._util.cores_and_memory import available_cores
from qsweep._util.errors import QsweepError
from qsweep._util.python_values import plain
from qsweep._util.settings_validation import Section, Whole
from qsweep.plugins.slow_call_watchdog import WAITING, naming_slow_calls
from qsweep.store import atomic_files
from qsweep.store.shards import Store
from qsweep.store.study_definition import Study
from qsweep.sweep import file_locks, search_replay
from qsweep.sweep.config import Config, config_of, load_config
from qsweep.sweep.former_defaults import warn_of_former_defaults
from qsweep.sweep.jobs import checked_study
from qsweep.sweep.output_files import CALLERS_FOLDER
from qsweep.sweep.pending_work import survey
from qsweep.sweep.scaffold import shipped
from qsweep.workflow import snakemake_process
from qsweep.workflow.job_resources import SITE_VARIABLES

if TYPE_CHECKING:
    from qsweep.store.result_tables import Results

_LOG = "logs/snakemake.log"


class _Options(Section):
    """The arguments of `run` that are not part of the config, declared here to be validated."""

    cores: Annotated[Whole, Field(ge=1)] | None
    account: str | None
    partition: str | None


def _to_json(values: Mapping[str, Any]) -> str:
    """Return a config's values as JSON text, converting sections, ranges, paths and decimals."""

    def written(value: object) -> object:
        if isinstance(value, Section):
            return value.model_dump()
        return list(value) if isinstance(value, range) else str(value)  # a path or a decimal

    return json.dumps(values, default=written, ensure_ascii=False)


def _profile(name: str | os.PathLike[str]) -> str:
    """Return the value for Snakemake's --profile, given a profile's name or folder.

    An existing folder becomes an absolute path. Otherwise, "slurm" means the profile that comes
    with qsweep, and any other name is passed on unchanged.
    """
    if Path(name).is_dir():
        return str(Path(name).absolute())
    return str(shipped("slurm") if name == "slurm" else name)


def _new_notices(log: Path) -> Iterator[list[str]]:
    """Follow Snakemake's log, yielding on each `next` a list of the notices added since the last.

    Notices are qsweep's lines about Slurm, and about plugins that are slow to return.
    """
    with log.open(encoding="utf-8", errors="replace") as lines:
        while True:
            yield [line.rstrip() for line in lines if line.startswith(("Slurm: ", WAITING))]


def _search_status(study: Study) -> str:
    """Return the progress bar's text on adaptive searches, or "" if none is unfinished.

    The text is the latest report of the first unfinished search, and the number of other ones.
    """
    reports = zip(search_replay.reports(study), study.searches, strict=True)
    unfinished = [line for line, (_, search) in reports if not search.progress.ended]
    return "".join(unfinished[:1]) + f", and {len(unfinished) - 1:,} more searches" * (
        len(unfinished) > 1
    )


def _wait_with_progress(process: psutil.Popen, study: Study, output: Path, progress: bool) -> None:
    """Wait for the Snakemake process to end, printing its notices and, if `progress`, a bar.

    The bar counts the study's results in the store. Its total grows as searches ask for more runs.
    """
    total, next_survey, computed = sum(grid.total for _, grid in study.work), 0.0, False
    layout = "{desc}: {percentage:3.0f}%|{bar}| {n:,}/{total:,} [{elapsed}{postfix}]"
    notices = _new_notices(output / _LOG)
    with tqdm(total=total, file=sys.stdout, disable=not progress, bar_format=layout) as bar:
        while True:
            ended = process.poll() is not None
            if progress and (ended or time.monotonic() >= next_survey) and not computed:
                began, store = time.monotonic(), Store(output, quiet=True)
                status = survey(study := search_replay.so_far(study, store), store)
                bar.n, bar.total = status.done.total(), status.wanted.total()
                bar.set_postfix_str(_search_status(study), refresh=False)
                computed = study.is_settled and not status.pending
                # Spend at most a twentieth of the time on reading the store.
                next_survey = began + 20 * (time.monotonic() - began)
            for line in next(notices):
                bar.write(line, sys.stdout)
            stage = "Done" if process.returncode == 0 else "Tables and figures"
            bar.set_description_str(stage if computed else "Runs and certificates")
            if ended:
                return
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(1)


def _failure_message(log: Path, status: int) -> str:
    """Return a message that says why Snakemake failed, from its log and its exit status.

    It has up to five distinct errors or, if none is found, the last lines of the log.
    """
    text = log.read_text(encoding="utf-8", errors="replace")
    reasons = re.findall(r"^Error: (.*)", text, re.MULTILINE)
    for number in re.findall(r"died with <Signals.\w+: (\d+)>", text):
        reasons.append(_killed_message("a job", int(number)))
    if status < 0:
        reasons.append(_killed_message("Snakemake", -status))
    lines = list(dict.fromkeys(reasons))[:5] or text.splitlines()[-15:]
    return "\n".join([*lines, f"The whole log is in {log}"])


def _killed_message(who: str, number: int) -> str:
    """Return a message that the process described by `who` was killed by the signal `number`."""
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    hint = ", as happens when memory runs out" * (name == "SIGKILL")
    return f"{who} was killed by {name}{hint}; saved work is kept, so repeat the call to resume"


def _config(given: object) -> tuple[Config, dict[str, Any] | None]:
    """Parse the argument `config` of `run`, which is a dict or the path of a file.

    Returns:
        The parsed config, and the dict's plain values, which must be written to a file for
        Snakemake. The values are None if a path was given.
    """
    if isinstance(given, Mapping):
        # Convert once, so that the workflow reads exactly the values that were checked.
        values = plain(given)
        return config_of(values), values
    if isinstance(given, str | os.PathLike):
        return load_config([Path(given).expanduser()]), None
    raise QsweepError(f"config must be a dict, or the path of a file; got {type(given).__name__}")


def run(
    config: Mapping[str, Any] | str | os.PathLike[str],
    cores: int | None = None,
    profile: str | os.PathLike[str] | None = None,
    *,
    account: str | None = None,
    partition: str | None = None,
    progress: bool = True,
    figures: bool = True,
) -> "Results":
    """Run a study: compute the runs that are not yet stored, and make the tables and figures.

    After an interrupt or a kill, the same call resumes from the saved work.

    Args:
        config: The study: a dict with the keys of a config file, or the path of such a file.
            Its `output` is relative to the working folder, and is "results" if left out.
        cores: How many cores of this machine to use. Default None: all.
        profile: Where to run. Default None: on this machine, whatever SNAKEMAKE_PROFILE says.
            "slurm" submits to a Slurm cluster, with the settings in ./slurm/config.yaml if that
            file exists. Any other Snakemake profile is given by its name or folder.
        account: The Slurm account. Default None: the profile's.
        partition: The Slurm partition. Default None: the profile's.
        progress: Whether to show a progress bar. Default True.
        figures: Whether to draw the figures and write the summary. Default True. With False, only
            the tables are made, and any figures in the folder stay as they were.

    Returns:
        The study's tables, as `qsweep.load` gives them.

    Raises:
        QsweepError: With the cause, if the config is wrong or a job fails.
    """
    options = _Options.parse({"cores": cores, "account": account, "partition": partition})
    if (account or partition) and not profile:
        raise QsweepError('account and partition are for profile="slurm"; pass that profile too')
    parsed, values = _config(config)
    with naming_slow_calls():
        study, output = checked_study(parsed), Path(parsed.output).absolute()
    atomic_files.check_writable(output)
    store = Store(output, quiet=True)  # raises if the store's format is too new
    file_locks.acquire(output).close()  # fail before overwriting a running sweep's log
    so_far = search_replay.so_far(study, store)
    warn_of_former_defaults(so_far, store, survey(so_far, store))
    command = [] if figures else ["fit"]  # the last rule that writes tables
    command += ["--snakefile", str(shipped("Snakefile")), "--nocolor"]
    command += ["--nolock"]  # the workflow takes its own lock, which even a kill releases
    command += ["--profile", _profile(profile) if profile else "none", "--workflow-profile", "none"]
    if options.cores or not profile:
        command += [
            "--local-cores" if profile else "--cores",
            str(options.cores or available_cores()),
        ]
    site = zip(SITE_VARIABLES.values(), (options.account, options.partition), strict=True)
    variables = {name: value for name, value in site if value} | {CALLERS_FOLDER: str(Path.cwd())}
    written = output / ".work" / f"config-{uuid.uuid4().hex}.json"
    source = written if values else Path(str(config)).expanduser().absolute()
    command += ["--configfile", str(source), "--config", f"output={output}"]
    atomic_files.write(output / _LOG, "")
    try:
        atomic_files.write(written, _to_json(values or {}))
        process = snakemake_process.start(command, written.parent, output / _LOG, variables)
        try:
            from qsweep.store.result_tables import Results  # pandas loads while Snakemake starts

            _wait_with_progress(process, study, output, progress)
        except BaseException:
            snakemake_process.stop(process)
            raise
    finally:
        written.unlink(missing_ok=True)
    if process.returncode:
        raise QsweepError(_failure_message(output / _LOG, process.returncode))
    if snakemake_process.ENDED.encode() not in (output / _LOG).read_bytes():
        plugins = {f"the {use.kind} {use}" for group in study.groups for use in group.spec.uses}
        cause = " or ".join(sorted(plugins)) or "something"
        raise QsweepError(f"{cause} ended Snakemake's process; its log is {output / _LOG}")
    results = Results(output)
    if len(errors := results.errors()):
        first = errors["error"].iloc[0]
        warnings.warn(f"errors stopped {len(errors):,} runs or certificates: {first}", stacklevel=2)
    return results
