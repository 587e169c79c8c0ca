"""Why a job ended or was refused, from Slurm's words and the job's logs."""

import re
from typing import NamedTuple

DONE, TIME, MEMORY, PREEMPTED, LOST, ERROR = "done", "time", "memory", "preempted", "lost", "error"
FORGOTTEN = "no longer known"
# What a stage writes to its log.
FINISHED, FAILED, STOPPED, SAVED = "finished", "failed: ", "stopped by a signal", "saved, with"
ENDED = {
    *["COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY", "PREEMPTED"],
    *["NODE_FAIL", "BOOT_FAIL", "SPECIAL_EXIT", "REVOKED", FORGOTTEN],
}
# Reasons for pending that no wait will cure, and those that users should know of.
HOPELESS = re.compile(
    "Partition(Time|Node)Limit|PartitionConfig|BadConstraints|Invalid(Account|QOS)|NotAllowed"
    "|MaxMemPerLimit|(QOS|Assoc)(Max.*Per(Job|Node)|Min)"
)
# Until its scheduler has looked at a job, Slurm says PartitionConfig for a time limit too.
TOO_LONG = re.compile("Time|Wall|PartitionConfig")
NOTEWORTHY = re.compile("Partition(Down|Inactive)|ReqNodeNotAvail|DOWN|Held|Grp|Reserv")
_NO_MEMORY = re.compile("oom.kill|out of memory|exceeded .*memory|MemoryError", re.IGNORECASE)
_FULL = re.compile("(Max|Grp)Submit")
_BUSY = re.compile("timed out|temporarily|Unable to contact|Zero Bytes", re.IGNORECASE)


class Ending(NamedTuple):
    kind: str
    words: str


def ending(state: str, own: str, output: str) -> Ending:
    """`own` is the stage's log of this attempt, and `output` is all that the job printed."""
    if state == "COMPLETED" or own.rstrip().endswith(f" {FINISHED}"):
        return Ending(DONE, "")
    if state == "OUT_OF_MEMORY" or _NO_MEMORY.search(output):
        return Ending(MEMORY, "ran out of memory")
    if state == "TIMEOUT" or "DUE TO TIME LIMIT" in output:
        return Ending(TIME, "ran out of time")
    if state == "PREEMPTED" or "DUE TO PREEMPTION" in output:
        return Ending(PREEMPTED, "was preempted")
    reasons = [line for line in re.findall(f"{FAILED}(.*)", own) if STOPPED not in line]
    if reasons:
        return Ending(ERROR, f"failed: {reasons[-1]}")
    if state == "FAILED" and not own and re.search("Error|not found|denied|can't cd", output):
        return Ending(ERROR, f"could not start: {output.strip().splitlines()[-1]}")
    words = {"CANCELLED": "was cancelled", "NODE_FAIL": "lost its node", "FAILED": "was killed"}
    return Ending(LOST, words.get(state, f"is {state} in Slurm"))


def refusal(message: str) -> str:
    """sbatch's own words, from the plugin's report."""
    said = re.search(r"message was '(.*?)'\.\n", message, re.DOTALL)
    return " ".join((said[1] if said else message).replace("sbatch: error:", "").split())


def is_full(words: str, others: bool) -> bool:
    """Whether a refusal is for having too many jobs. Some sites name only the kind of limit."""
    vague = "job submit limit" in words and not re.search(r"(QOS|Assoc)[A-Z]", words)
    return bool(_FULL.search(words)) or (vague and others)


def is_busy(words: str) -> bool:
    return bool(_BUSY.search(words))
