"""Why a job ended, from its state in Slurm and from its logs."""

import re
from enum import Enum, auto
from typing import NamedTuple

from qsweep._util.errors import FAILED, FINISHED, GPU_FAILED, SAVED, STOPPED

_NO_MEMORY = re.compile("oom.kill|out of memory|exceeded .*memory|MemoryError", re.IGNORECASE)


class Kind(Enum):
    DONE = auto()
    TIME = auto()
    MEMORY = auto()
    PREEMPTED = auto()
    UNLAUNCHED = auto()
    LOST = auto()
    ERROR = auto()


class Ending(NamedTuple):
    kind: Kind
    words: str = ""
    sure: bool = True  # or else logs that have yet to arrive may tell another story
    saved: bool = False


def ending(state: str, reason: str, own: str | None, output: str | None) -> Ending:
    """`own` is the stage's log of this attempt, and `output` is all that the job printed.

    `own` is None for a rule that is not qsweep's, and `output` is None if there is no such file.
    """
    said, printed = own or "", output or ""
    stopped = STOPPED in said
    if state == "COMPLETED" or said.rstrip().endswith(f" {FINISHED}"):
        return Ending(Kind.DONE)
    if state == "OUT_OF_MEMORY" or (
        _NO_MEMORY.search(printed) and GPU_FAILED not in said + printed
    ):
        return Ending(Kind.MEMORY, "ran out of memory")
    if state == "TIMEOUT" or "DUE TO TIME LIMIT" in printed:
        return Ending(Kind.TIME, "ran out of time", sure=SAVED in said, saved=SAVED in said)
    if state == "PREEMPTED" or "DUE TO PREEMPTION" in printed:
        return Ending(Kind.PREEMPTED, "was preempted")
    if errors := [line for line in re.findall(f"{FAILED}(.*)", said) if STOPPED not in line]:
        return Ending(Kind.ERROR, f"failed: {errors[-1]}")
    if state != "FAILED":
        words = {"CANCELLED": "was cancelled", "NODE_FAIL": "lost its node"}
        return Ending(Kind.LOST, words.get(state, f"is {state} in Slurm"), sure=stopped)
    # Slurm's reason cannot tell these apart: a killed script is a JobLaunchFailure too.
    if output is None and not said:
        return Ending(Kind.UNLAUNCHED, f"{reason}, and no output", sure=False)
    if own is None:
        return Ending(Kind.LOST, "failed", sure=bool(printed))
    if not said and printed.strip():
        last = printed.strip().splitlines()[-1]
        return Ending(Kind.ERROR, f"could not start: {last}", sure=False)
    return Ending(Kind.LOST, "was killed", sure=stopped)
