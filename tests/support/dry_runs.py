"""Snakemake commands that run no job. Most of their time would go to importing Snakemake."""

import contextlib
import gc
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["snakemake.cli", "snakemake.report.html_reporter", "smart_open"])


def _main(folder, arguments, environment, log):
    from snakemake.cli import main

    gc.freeze()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.argv = ["snakemake", *arguments]
    main()


def described(folder, *arguments, ok=True):
    """As `studies.snakemake`, in a fork of a process that has imported nothing of qsweep's."""
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        orders = Path(folder).resolve(), list(map(str, arguments)), dict(os.environ), log
        process = _FORKS.Process(target=_main, args=orders)
        with contextlib.chdir(Path(__file__).parent):  # where no file hides a module
            process.start()
        process.join(600)
        process.kill()
        said = log.read_text()
    assert (process.exitcode == 0) == ok, said[-6000:]
    return said


def dry_run(folder, *arguments, **options):
    return described(folder, "-n", *arguments, **options)
