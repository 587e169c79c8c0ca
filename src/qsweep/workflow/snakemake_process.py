"""Snakemake as a child of the Python that calls `qsweep.run`, which it does not outlive."""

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

from qsweep.workflow.environment import collect_seldom, import_path
from qsweep.workflow.job_resources import SITE_VARIABLES

_SECONDS_TO_SAVE = 60
ENDED = "Snakemake has ended."  # in its log, unless something has cut its process short
_NOT_INHERITED = {"SNAKEMAKE_PROFILE", "PYTHONWARNINGS", *SITE_VARIABLES.values()}


def start(
    arguments: Sequence[str], folder: Path, log: Path, variables: Mapping[str, str]
) -> psutil.Popen:
    """Run Snakemake in `folder`. It imports from where we do, whatever PYTHONPATH says."""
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
    """Let the workers save. An interrupt from a terminal or from Jupyter has reached them too."""
    family = [snakemake]

    def alive() -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            family.extend(new for new in snakemake.children(recursive=True) if new not in family)
        return [member for member in family if member.is_running()]

    try:
        alive()  # before they can become orphans
        psutil.wait_procs([snakemake], timeout=1)
        for member in alive():
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGINT)
        psutil.wait_procs([snakemake], timeout=_SECONDS_TO_SAVE)
    finally:
        for member in reversed(alive()):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


def _stop_after(caller: int) -> None:
    while os.getppid() == caller:
        time.sleep(0.2)
    stop(psutil.Process())


def main(caller: int) -> None:
    """The child's side. No signal handler in the caller could cover a SIGKILL, or its threads."""
    collect_seldom()
    from snakemake.cli import main as snakemake

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without
    threading.Thread(target=_stop_after, args=[caller], daemon=True).start()
    try:
        snakemake(sys.argv[1:])
    finally:
        print(ENDED, flush=True)
