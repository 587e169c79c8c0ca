"""The interface by which the Slurm supervisor handles a job, and its warnings to the user."""

import logging
from pathlib import Path
from typing import Protocol

from qsweep.workflow.slurm.resource_needs import Amounts, Needs

log = logging.getLogger("qsweep")

GO_ON = "All finished work is stored; run the same command again to resume."


class Job(Protocol):
    """One attempt at running a job on Slurm, as the supervisor sees it.

    The supervisor ends each attempt with one call of `succeed`, `retry` or `fail`.

    Attributes:
        name: The job's name in messages, such as "job 7".
        comment: The job's Slurm comment, which tells it from the sweep's other jobs in the queue.
        partitions: The Slurm partitions, separated by commas. "" leaves the choice to Slurm.
        output: The file to which Slurm writes all that the job prints.
        needs: The job's adjustable time and memory request. None for a rule that is not qsweep's.
        log: The log that qsweep writes for this attempt. None for a rule that is not qsweep's.
        retries_left: How many more counted retries the job may have.
    """

    name: str
    comment: str
    partitions: str
    output: Path
    needs: Needs | None
    log: Path | None
    retries_left: int

    def request(self) -> Amounts:
        """Return the memory, time and cores that the job would ask Slurm for at present.

        The amounts follow `needs`, except for those that the user has set explicitly.
        """

    def command(self) -> tuple[str, str]:
        """Return the sbatch command line for the current request, and the batch script."""

    def accepted(self, number: str) -> None:
        """Report that Slurm has accepted the job under the job id `number`."""

    def succeed(self) -> None:
        """Report that the job has finished successfully."""

    def retry(self, counted: bool) -> None:
        """Have the job submitted again. If `counted`, this uses up one of its retries."""

    def fail(self, halt: bool = False) -> None:
        """Report that the job has failed for good. With `halt`, start no further jobs either."""


class Notices:
    """A logger of warnings that shows each only once, since many jobs meet the same problem."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def say(self, text: str, topic: str = "") -> None:
        """Log `text` as a warning, unless one on this topic (by default, this text) was logged."""
        if (topic or text) not in self._topics:
            self._topics.add(topic or text)
            log.warning("%s", text)
