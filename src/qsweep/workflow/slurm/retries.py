"""The retry policy: whether a Slurm job that did not finish is resubmitted, and with what."""

from collections import Counter

from qsweep.workflow.slurm.job_endings import Ending, Kind
from qsweep.workflow.slurm.job_interface import GO_ON, Job, Notices, log

# A job is given up after this many failed launches. The number is a heuristic: one failure may be
# the fault of a single node, while repeated ones point to the set-up.
_MAX_LAUNCH_FAILURES = 3
_ELSEWHERE = "or choose another slurm_partition"


class Retries:
    """Decides whether each unsuccessful job is resubmitted or fails, and tells the user why."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._failed_launches: Counter[str] = Counter()

    def decide(self, job: Job, end: Ending) -> None:
        """Resubmit or fail a job that did not finish, according to its diagnosis `end`.

        A job that ran out of time or memory asks for more. A job fails if it raised an error, if it
        needs more than its limits allow, or if it has no retries left.
        """
        if end.kind is Kind.UNLAUNCHED:
            self._relaunch(job, end.words)
            return
        # An attempt that was preempted, or that saved work before its time ran out, uses up no
        # retry.
        uncounted = end.kind is Kind.PREEMPTED or end.saved
        error = end.words if end.kind is Kind.ERROR else _raise_request(job, end)
        if not error and not uncounted and job.retries_left <= 0:
            error = f"{end.words}, and has no retries left. {GO_ON}"
        if error:
            self._notices.say(f"Error: {job.name} {error}\n  Its output is in {job.output}", error)
            job.fail()
        else:
            log.warning("Slurm: %s %s, and is resubmitted", job.name, end.words)
            job.retry(counted=not uncounted)

    def _relaunch(self, job: Job, reason: str) -> None:
        """Resubmit a job whose script never started, or fail it if that has happened too often."""
        self._notices.say(
            f"Slurm: {job.name} could not be launched ({reason}). Check that the nodes can write "
            f"to {job.output.parent}",
            topic="launch",
        )
        self._failed_launches[job.comment] += 1
        if self._failed_launches[job.comment] < _MAX_LAUNCH_FAILURES and job.retries_left > 0:
            job.retry(counted=True)
        else:
            self._notices.say(f"Error: {job.name} never started ({reason}). {GO_ON}", "never")
            job.fail()


def _raise_request(job: Job, end: Ending) -> str:
    """Raise the job's request for time or for memory, if the job ran out of either.

    Returns:
        An error message if the request is at its limit and a retry would be useless, or else "".
    """
    needs = job.needs
    if needs and end.kind is Kind.TIME and not needs.more_time() and not end.saved:
        limit = f"{needs.minutes} min, with nothing saved"
        return f"{end.words} at the limit of {limit}; raise jobs.max_minutes, {_ELSEWHERE}"
    if needs and end.kind is Kind.MEMORY and not needs.more_memory():
        limit = f"{needs.megabytes / 1e3:,.1f} GB"
        return f"{end.words} at the limit of {limit}; raise jobs.max_memory_gb, {_ELSEWHERE}"
    return ""
