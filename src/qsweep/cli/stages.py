"""The commands that the workflow's rules run. They are not part of the public interface."""

import atexit
import gc
import json
import logging
import time
from pathlib import Path

import click

_PATH = click.Path(path_type=Path)


@click.group(hidden=True)
@click.option("--log", type=_PATH, required=True)
def stage(log: Path) -> None:
    """Run one stage. Progress goes to the log, and problems to the terminal too."""
    gc.set_threshold(200_000)  # by default, collecting takes a fifth of the time to import
    atexit.register(gc.freeze)  # and much of the time to exit
    logging.raiseExceptions = False  # on a full disk, the store's own error says enough
    handler = logging.FileHandler(log, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    for terminal in logging.getLogger().handlers:
        terminal.setLevel(logging.WARNING)
    logging.getLogger("qsweep").addHandler(handler)
    logging.getLogger("qsweep").setLevel(logging.INFO)


@stage.command("compile")
@click.argument("kernels")
def compile_kernels(kernels: str) -> None:
    from qsweep.engines.trainer import load_kernels

    load_kernels(*kernels.split("."))


@stage.command()
@click.argument("output", type=_PATH)
@click.argument("plan", type=_PATH)
@click.argument("number", type=int)
@click.argument("threads", type=int)
def train(output: Path, plan: Path, number: int, threads: int) -> None:
    from qsweep.sweep.jobs import read_job
    from qsweep.sweep.worker import Worker

    began = time.monotonic()
    job, count = read_job(plan, number)
    worker = Worker(output, job)
    worker.run(threads)
    counts = ", ".join(f"{count:,} {name}" for name, count in worker.counts.most_common())
    line = f"Job {number} of {count} finished in {time.monotonic() - began:.0f} s: {counts}"
    logging.getLogger("qsweep").info(line)
    click.echo(line)


@stage.command()
@click.argument("output", type=_PATH)
@click.argument("study", type=_PATH)
def aggregate(output: Path, study: Path) -> None:
    from qsweep.store.shelves import Store
    from qsweep.sweep.aggregate import aggregate
    from qsweep.sweep.study import Study

    store = Store(output, repair=True)
    aggregate(Study.from_dict(json.loads(study.read_bytes())), store, output)


@stage.command()
@click.argument("output", type=_PATH)
@click.argument("settings", type=_PATH)
def fit(output: Path, settings: Path) -> None:
    from qsweep.analysis.settings import Fit
    from qsweep.sweep import reports

    reports.fit(output, Fit.parse(json.loads(settings.read_bytes())))


@stage.command()
@click.argument("output", type=_PATH)
@click.argument("rule")
def report(output: Path, rule: str) -> None:
    from qsweep.sweep import reports

    reports.report(output, rule)
