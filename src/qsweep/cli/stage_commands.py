"""The hidden `qsweep stage` commands, which the Snakemake rules run. They are not public."""

import contextlib
import faulthandler
import json
import logging
import socket
import time
from pathlib import Path
from typing import Any

import click

from qsweep._util import file_latency
from qsweep._util.errors import FAILED, FINISHED, QsweepError
from qsweep.workflow.job_environment import reduce_garbage_collection

log = logging.getLogger("qsweep")
_PATH = click.Path(path_type=Path)


class _LoggedGroup(click.Group):
    """A command group that ends a stage's log with "finished", or with the reason for a failure.

    Users read that line, and so does `workflow/slurm/job_endings.py`, to tell why a job ended.
    """

    def invoke(self, ctx: click.Context) -> Any:
        try:
            super().invoke(ctx)
        except Exception as error:
            expected = isinstance(error, QsweepError)
            reason = error if expected else f"{type(error).__name__}: {error}"
            log.info("%s%s", FAILED, reason, exc_info=not expected)
            raise
        log.info(FINISHED)


@click.group(cls=_LoggedGroup, hidden=True)
@click.option("--log", "logs", type=_PATH, required=True, multiple=True)
def stage(logs: tuple[Path, ...]) -> None:
    """Run one stage of a sweep. Snakemake calls this command; you do not need to.

    Progress is written to each --log file. Warnings and errors also go to the terminal.
    """
    reduce_garbage_collection()
    faulthandler.enable()  # on a crash, print the signal and the Python traceback
    logging.raiseExceptions = False  # ignore log failures; the store reports a full disk
    for terminal in logging.getLogger().handlers:
        terminal.setLevel(logging.WARNING)
    for path in logs:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            handler = logging.FileHandler(path, encoding="utf-8")
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
            log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.info("running on %s", socket.gethostname())


def _files_of(output: Path, *rules: str) -> list[Path]:
    """Return the paths of the files that these Snakemake rules write in the output folder."""
    from qsweep.sweep.output_files import FILES

    return [output / name for rule in rules for name in FILES[rule]]


@stage.command("compile")
@click.argument("kernels")
def compile_kernels(kernels: str) -> None:
    """Compile the set of numba kernels named KERNELS, such as flow.rank-one, into the cache."""
    from qsweep._jit import kernel_cache
    from qsweep.engines.training.trainer import load_kernels

    load_kernels(*kernels.split("."))
    kernel_cache.mark_compiled(kernels)


@stage.command()
@click.argument("output", type=_PATH)
@click.argument("plan", type=_PATH)
@click.argument("number", type=int)
@click.argument("threads", type=int)
def train(output: Path, plan: Path, number: int, threads: int) -> None:
    """Compute job NUMBER of the plan file PLAN on THREADS cores, into the store in OUTPUT."""
    from qsweep.sweep.jobs import read_job
    from qsweep.sweep.worker import Worker

    began = time.monotonic()
    job, count = read_job(plan, number)
    worker = Worker(output, job)
    worker.run(threads)
    counts = ", ".join(f"{count:,} {name}" for name, count in worker.counts.most_common())
    line = f"Job {number} of {count} finished in {time.monotonic() - began:.0f} s: {counts}"
    log.info(line)
    click.echo(line)


@stage.command()
@click.argument("output", type=_PATH)
@click.argument("study", type=_PATH)
def aggregate(output: Path, study: Path) -> None:
    """Write the tables of the study in the JSON file STUDY, from the store in OUTPUT."""
    from qsweep.store.shards import Store
    from qsweep.store.study_definition import Study
    from qsweep.sweep.aggregate import aggregate

    file_latency.wait_for(study)
    click.echo("Making the tables and figures.")
    store = Store(output, repair=True)
    aggregate(Study.from_dict(json.loads(study.read_bytes())), store, output)


@stage.command()
@click.argument("output", type=_PATH)
@click.argument("settings", type=_PATH)
@click.argument("cores", type=int)
def fit(output: Path, settings: Path, cores: int) -> None:
    """Fit thresholds to the tables in OUTPUT on CORES cores, as the JSON file SETTINGS says."""
    from qsweep.analysis.fit_settings import Fit
    from qsweep.sweep import report_stages

    file_latency.wait_for(settings, *_files_of(output, "aggregate"))
    report_stages.fit(output, Fit.parse(json.loads(settings.read_bytes())), cores)


@stage.command()
@click.argument("output", type=_PATH)
@click.argument("rule")
@click.argument("cores", type=int)
def report(output: Path, rule: str, cores: int) -> None:
    """Draw figures from the tables in OUTPUT, on CORES cores.

    RULE is the name of a rule that draws figures, or the name of one figure.
    """
    from qsweep.sweep import report_stages

    file_latency.wait_for(*_files_of(output, "aggregate", "fit"))
    report_stages.report(output, rule, cores)
