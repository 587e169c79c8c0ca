"""Waiting for files that another host wrote to appear on a shared file system.

The wait lasts as long as Snakemake's latency-wait, which an environment variable passes to jobs.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path

_VARIABLE = "QSWEEP_LATENCY_WAIT"


def announce(seconds: float) -> None:
    """Set how long this process, and the jobs that it starts, wait for files. The default is 0."""
    os.environ[_VARIABLE] = str(seconds)


def looks() -> Iterator[int]:
    """Yield 0, 1, 2, … for a polling loop: 0 at once, then one a second until the wait is over."""
    deadline, count = time.monotonic() + float(os.getenv(_VARIABLE, "0")), 0
    yield count
    while time.monotonic() < deadline:
        time.sleep(1)
        yield (count := count + 1)


def wait_for(*paths: Path) -> None:
    """Wait until all the paths exist, or the wait is over. A missing file raises no error here."""
    for _ in looks():
        if all(path.exists() for path in paths):
            return
