"""Waiting for files that another host wrote, for as long as Snakemake's latency-wait."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

_VARIABLE = "QSWEEP_LATENCY_WAIT"


def announce(seconds: float) -> None:
    """Set the wait for this process and for the jobs that it starts. Otherwise there is none."""
    os.environ[_VARIABLE] = str(seconds)


def looks() -> Iterator[int]:
    """Count from 0: at once, and then every second until the wait is over."""
    deadline, count = time.monotonic() + float(os.getenv(_VARIABLE, "0")), 0
    yield count
    while time.monotonic() < deadline:
        time.sleep(1)
        yield (count := count + 1)


def wait_for(*paths: Path) -> None:
    """Whoever reads a file that never came will say so."""
    for _ in looks():
        if all(path.exists() for path in paths):
            return
