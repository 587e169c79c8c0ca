"""Running Snakemake as a child process of `qsweep.run`, and stopping it if the caller ends."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from qsweep.workflow.job_environment import import_path, reduce_garbage_collection
from qsweep.workflow.job_resources import SITE_VARIABLES

# How long workers get to save their work after an interrupt, before they are killed. This is a
# heuristic: a longer wait loses less work, and delays the exit if a worker hangs.
_SECONDS_TO_SAVE = 60
# The child prints this line to its log as it exits. A log without it means that something, such as
# a plugin, ended the process abruptly.
ENDED = "Snakemake has ended."
_NOT_INHERITED = {"SNAKEMAKE_PROFILE", "PYTHONWARNINGS", *SITE_VARIABLES.values()}


def start(
    arguments: Sequence[str], folder: Path, log: Path, variables: Mapping[str, str]
) -> psutil.Popen:
    """Start Snakemake in a child process with this process's import path, and return the child.

    Args:
        arguments: Snakemake's command-line arguments.
        folder: The child's working folder.
        log: The file to which the child's output and errors are appended.
        variables: Environment variables to add to those that the child inherits.
    """
    script = getattr(sys.modules["__main__"], "__file__", None)
    path = import_path(Path(script or ".").parent)
    code = f"import sys; sys.path[:] = {path!a}; from {__name__} import main; main({os.getpid()})"
    inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    with log.open("ab") as file:
        return psutil.Popen(
            [sys.executable, "-P", "-c", code, *arguments],
            cwd=folder,
            env=inherited | dict(variables),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )


def stop(snakemake: psutil.Process) -> None:
    """Stop Snakemake and all its descendants, after giving the workers time to save their work.

    An interrupt from a terminal or from Jupyter has already reached these processes, so they first
    get a second to exit. Then they are sent SIGINT. Any that remain are killed when Snakemake
    exits, or after `_SECONDS_TO_SAVE`.
    """
    processes = [snakemake]

    def alive() -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.extend(
                child for child in snakemake.children(recursive=True) if child not in processes
            )
        return [process for process in processes if process.is_running()]

    try:
        alive()  # list the descendants while Snakemake is still their ancestor
        psutil.wait_procs([snakemake], timeout=1)
        for process in alive():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGINT)
        psutil.wait_procs([snakemake], timeout=_SECONDS_TO_SAVE)
    finally:
        for process in reversed(alive()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _stop_when_orphaned(caller: int) -> None:
    """Wait until the parent process (with the id `caller`) ends, then stop this process tree."""
    while os.getppid() == caller:
        time.sleep(0.2)
    stop(psutil.Process())


def main(caller: int) -> None:
    """Run Snakemake in this process. This is the entry point of the child that `start` creates.

    A thread stops the sweep when the parent, whose process id is `caller`, ends. A signal handler
    in the parent could not do that: it cannot catch SIGKILL, and cannot be installed if
    `qsweep.run` is called from a thread.
    """
    reduce_garbage_collection()
    from snakemake.cli import main as snakemake

    # A process that a shell starts in the background ignores SIGINT, so restore the handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_stop_when_orphaned, args=[caller], daemon=True).start()
    try:
        snakemake(sys.argv[1:])
    finally:
        print(ENDED, flush=True)
