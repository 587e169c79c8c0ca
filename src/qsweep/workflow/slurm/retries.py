"""What becomes of a job that ended unfinished."""

from collections import Counter

from qsweep.workflow.slurm.job_endings import Ending, Kind
from qsweep.workflow.slurm.job_interface import GO_ON, Job, Notices, log

_LAUNCHES = 3  # that may fail for one job, since the fault may be one node's
_ELSEWHERE = "or choose another slurm_partition"


class Retries:
    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._failed_launches: Counter[str] = Counter()

    def decide(self, job: Job, end: Ending) -> None:
        if end.kind is Kind.UNLAUNCHED:
            self._relaunch(job, end.words)
            return
        # An attempt that did its share, or that gave way to another job, is not counted.
        free = end.kind is Kind.PREEMPTED or end.saved
        error = end.words if end.kind is Kind.ERROR else _grow(job, end)
        if not error and not free and job.retries_left <= 0:
            error = f"{end.words}, and has no retries left. {GO_ON}"
        if error:
            self._notices.say(f"Error: {job.name} {error}\n  Its output is in {job.output}", error)
            job.fail()
        else:
            log.warning("Slurm: %s %s, and is resubmitted", job.name, end.words)
            job.retry(counted=not free)

    def _relaunch(self, job: Job, reason: str) -> None:
        self._notices.say(
            f"Slurm: {job.name} could not be launched ({reason}). Check that the nodes can write "
            f"to {job.output.parent}",
            topic="launch",
        )
        self._failed_launches[job.comment] += 1
        if self._failed_launches[job.comment] < _LAUNCHES and job.retries_left > 0:
            job.retry(counted=True)
        else:
            self._notices.say(f"Error: {job.name} never started ({reason}). {GO_ON}", "never")
            job.fail()


def _grow(job: Job, end: Ending) -> str:
    """Ask for more of what ran out. Returns the error, if there is no more and it is needed."""
    needs = job.needs
    if needs and end.kind is Kind.TIME and not needs.more_time() and not end.saved:
        limit = f"{needs.minutes} min, with nothing saved"
        return f"{end.words} at the limit of {limit}; raise jobs.max_minutes, {_ELSEWHERE}"
    if needs and end.kind is Kind.MEMORY and not needs.more_memory():
        limit = f"{needs.megabytes / 1e3:,.1f} GB"
        return f"{end.words} at the limit of {limit}; raise jobs.max_memory_gb, {_ELSEWHERE}"
    return ""
