"""What the supervisor knows of a job, and how it tells the user."""

import logging
from pathlib import Path
from typing import Protocol

from qsweep.workflow.slurm.resource_needs import Amounts, Needs

log = logging.getLogger("qsweep")

GO_ON = "All finished work is stored; run the same command again to go on."


class Job(Protocol):
    """One attempt at a job. It ends in one call of `succeed`, `retry` or `fail`."""

    name: str
    comment: str  # by which the queue tells it from our other jobs
    partitions: str  # between commas; "" leaves the choice to Slurm
    output: Path
    needs: Needs | None  # these two are None for a rule that is not qsweep's
    log: Path | None
    retries_left: int

    def request(self) -> Amounts:
        """For its needs as they are now, unless the user has set amounts."""

    def command(self) -> tuple[str, str]:
        """The sbatch command line for that request, and the script."""

    def accepted(self, number: str) -> None: ...

    def succeed(self) -> None: ...

    def retry(self, counted: bool) -> None: ...

    def fail(self, halt: bool = False) -> None:
        """With `halt`, no more jobs are wanted."""


class Notices:
    """What many jobs meet is said for the first."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def say(self, text: str, topic: str = "") -> None:
        if (topic or text) not in self._topics:
            self._topics.add(topic or text)
            log.warning("%s", text)
