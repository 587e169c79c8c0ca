"""Running a study from Python, by the same workflow as from the shell."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import uuid
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import psutil
from pydantic import Field
from tqdm import tqdm

from qsweep.errors import QsweepError
from qsweep.fields import Section, Whole
from qsweep.machine import available_cores
from qsweep.plain import plain
from qsweep.store import files
from qsweep.store.results import Results
from qsweep.store.shelves import Store
from qsweep.store.study import Study
from qsweep.sweep.config import Config, config_of, load_config
from qsweep.sweep.launch import checked_study
from qsweep.sweep.placement import SITE_VARIABLES
from qsweep.sweep.scaffold import shipped
from qsweep.sweep.survey import survey

_LOG = "logs/snakemake.log"
_SECONDS_TO_SAVE = 60


class _Options(Section):
    cores: Annotated[Whole, Field(ge=1)] | None
    account: str | None
    partition: str | None


def _to_json(values: Mapping[str, Any]) -> str:
    def written(value: object) -> object:
        if isinstance(value, Section):
            return value.model_dump()
        return list(value) if isinstance(value, range) else str(value)  # a path or a decimal

    return json.dumps(values, default=written, ensure_ascii=False)


def _profile(name: str | os.PathLike[str]) -> str:
    if Path(name).is_dir():
        return str(Path(name).absolute())
    return str(shipped("slurm") if name == "slurm" else name)


def _stop(process: psutil.Popen) -> None:
    """Let the workers save. An interrupt from a terminal or from Jupyter has reached them too."""
    family: list[psutil.Process] = [process]
    with contextlib.suppress(psutil.NoSuchProcess):
        family += process.children(recursive=True)
    try:
        for member in psutil.wait_procs(family, timeout=1)[1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGINT)
        process.wait(_SECONDS_TO_SAVE)
    except psutil.TimeoutExpired:
        pass
    finally:
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


def _news(log: Path) -> Iterator[list[str]]:
    """Each time, our notes that have reached the log since."""
    with log.open(encoding="utf-8", errors="replace") as lines:
        while True:
            yield [line.rstrip() for line in lines if line.startswith("Slurm: ")]


def _watch(process: psutil.Popen, study: Study, output: Path, progress: bool) -> None:
    total, due = sum(grid.total for _, grid in study.work), 0.0
    layout = "{desc}: {percentage:3.0f}%|{bar}| {n:,}/{total:,} [{elapsed}]"
    news = _news(output / _LOG)
    with tqdm(total=total, file=sys.stdout, disable=not progress, bar_format=layout) as bar:
        while True:
            ended = process.poll() is not None
            if progress and (ended or time.monotonic() >= due) and bar.n < total:
                began = time.monotonic()
                bar.n = survey(study, Store(output, quiet=True)).done.total()
                due = began + 20 * (time.monotonic() - began)  # looking must cost little
            for line in next(news):
                bar.write(line, sys.stdout)
            stage = "Done" if process.returncode == 0 else "Tables and figures"
            bar.set_description_str("Runs and certificates" if bar.n < total else stage)
            if ended:
                return
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(1)


def _cause(log: Path) -> str:
    text = log.read_text(encoding="utf-8", errors="replace")
    reasons = list(dict.fromkeys(re.findall(r"^Error: (.*)", text, re.MULTILINE)))
    return "\n".join([*(reasons[:5] or text.splitlines()[-15:]), f"The whole log is in {log}"])


def _config(given: object) -> tuple[Config, dict[str, Any] | None]:
    """With the values to write down for Snakemake, if they came from no file."""
    if isinstance(given, Mapping):
        values = plain(given)  # once, so that the workflow reads what we have checked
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
) -> Results:
    """Compute what a study lacks, make its tables and figures, and return them.

    It uses all `cores` unless told otherwise. With `profile="slurm"` it runs on the cluster, by
    ./slurm/config.yaml if there is one. After an interrupt, the same call carries on.
    """
    options = _Options.parse({"cores": cores, "account": account, "partition": partition})
    if (account or partition) and not profile:
        raise QsweepError('account and partition are for profile="slurm"')
    parsed, values = _config(config)
    study, output = checked_study(parsed), Path(parsed.output).absolute()
    files.check_writable(output)
    Store(output, quiet=True)  # refuses a newer format
    command = [sys.executable, "-m", "snakemake", "--snakefile", str(shipped("Snakefile"))]
    command += ["--nolock", "--nocolor"]  # the workflow has a lock that no kill leaves behind
    if profile:
        command += ["--profile", _profile(profile)]
    if options.cores or not profile:
        command += [
            "--local-cores" if profile else "--cores",
            str(options.cores or available_cores()),
        ]
    site = zip(SITE_VARIABLES.values(), (options.account, options.partition), strict=True)
    env = os.environ | {name: value for name, value in site if value}
    written = output / ".work" / f"config-{uuid.uuid4().hex}.json"
    source = written if values else Path(str(config)).expanduser().absolute()
    command += ["--configfile", str(source), "--config", f"output={output}"]
    files.write(output / _LOG, "")
    try:
        files.write(written, _to_json(values or {}))
        with (output / _LOG).open("ab") as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = psutil.Popen(command, cwd=written.parent, env=env, **streams)
        try:
            _watch(process, study, output, progress)
        except BaseException:
            _stop(process)
            raise
    finally:
        written.unlink(missing_ok=True)
    if process.returncode:
        raise QsweepError(_cause(output / _LOG))
    results = Results(output)
    if len(errors := results.errors()):
        first = errors["error"].iloc[0]
        warnings.warn(f"errors stopped {len(errors):,} runs or certificates: {first}", stacklevel=2)
    return results
