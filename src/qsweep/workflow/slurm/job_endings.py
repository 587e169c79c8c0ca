"""Working out why a Slurm job ended, from its final state and from its logs."""

import re
from enum import Enum, auto
from typing import NamedTuple

from qsweep._util.errors import FAILED, FINISHED, GPU_FAILED, SAVED, STOPPED

_NO_MEMORY = re.compile("oom.kill|out of memory|exceeded .*memory|MemoryError", re.IGNORECASE)


class Kind(Enum):
    """The cause of a job's end, which decides whether and how the job is retried."""

    DONE = auto()  # it finished its work
    TIME = auto()  # it reached its time limit
    MEMORY = auto()  # it ran out of the node's memory
    PREEMPTED = auto()  # Slurm stopped it in favour of another job
    UNLAUNCHED = auto()  # its script never started
    LOST = auto()  # it was cancelled or killed, lost its node, or failed for an unknown reason
    ERROR = auto()  # it failed with an error that a retry would meet again


class Ending(NamedTuple):
    """The diagnosis of how one attempt at a Slurm job ended.

    Attributes:
        kind: The cause of the end.
        words: The cause as a phrase for messages, such as "ran out of time".
        sure: Whether the diagnosis is final. If not, logs that are still on their way through the
            shared file system may change it.
        saved: Whether a job that ran out of time had saved some work.
    """

    kind: Kind
    words: str = ""
    sure: bool = True
    saved: bool = False


def ending(state: str, reason: str, stage_log: str | None, output: str | None) -> Ending:
    """Return the diagnosis of how a Slurm job ended: done, out of time, out of memory, and so on.

    Args:
        state: The job's state in squeue.
        reason: The job's reason in squeue.
        stage_log: The text of the log that qsweep wrote in this attempt, or None for a rule that is
            not qsweep's.
        output: All that the job printed, or None if Slurm's output file does not exist.
    """
    logged, printed = stage_log or "", output or ""
    stopped = STOPPED in logged
    if state == "COMPLETED" or logged.rstrip().endswith(f" {FINISHED}"):
        return Ending(Kind.DONE)
    if state == "OUT_OF_MEMORY" or (
        _NO_MEMORY.search(printed) and GPU_FAILED not in logged + printed
    ):
        return Ending(Kind.MEMORY, "ran out of memory")
    if state == "TIMEOUT" or "DUE TO TIME LIMIT" in printed:
        return Ending(Kind.TIME, "ran out of time", sure=SAVED in logged, saved=SAVED in logged)
    if state == "PREEMPTED" or "DUE TO PREEMPTION" in printed:
        return Ending(Kind.PREEMPTED, "was preempted")
    if errors := [line for line in re.findall(f"{FAILED}(.*)", logged) if STOPPED not in line]:
        return Ending(Kind.ERROR, f"failed: {errors[-1]}")
    if state != "FAILED":
        words = {"CANCELLED": "was cancelled", "NODE_FAIL": "lost its node"}
        return Ending(Kind.LOST, words.get(state, f"is {state} in Slurm"), sure=stopped)
    # The logs must tell the remaining cases apart. Slurm's reason cannot, because it is
    # JobLaunchFailure for a killed script too.
    if output is None and not logged:
        return Ending(Kind.UNLAUNCHED, f"{reason}, and no output", sure=False)
    if stage_log is None:
        return Ending(Kind.LOST, "failed", sure=bool(printed))
    if not logged and printed.strip():
        last = printed.strip().splitlines()[-1]
        return Ending(Kind.ERROR, f"could not start: {last}", sure=False)
    return Ending(Kind.LOST, "was killed", sure=stopped)
