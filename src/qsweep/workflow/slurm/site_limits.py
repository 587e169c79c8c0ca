"""Fitting job requests to a cluster's limits, published or learnt from Slurm's refusals.

`sbatch --test-only` cannot replace a real submission for this: it passes jobs that exceed a
partition's limits, and while nodes are drained it refuses jobs that sbatch would accept.
"""

import math

from qsweep.workflow.slurm import slurm_commands, state_codes
from qsweep.workflow.slurm.job_interface import Job, Notices
from qsweep.workflow.slurm.resource_needs import Amounts


class Requests:
    """Submits jobs with requests that fit the partitions, and lowers those that Slurm rejects."""

    def __init__(self, notices: Notices) -> None:
        self.partitions, self._notices = slurm_commands.Partitions.read(), notices
        # The time limit that was learnt for each list of partitions that rejected a longer request.
        self._max_minutes: dict[str, float] = {}

    def _apply_limits(self, job: Job) -> None:
        """Give the job's `needs` the limits of its partitions, including any learnt time limit."""
        if job.needs:
            longest = self._max_minutes.get(job.partitions, math.inf)
            job.needs.partitions = [
                limits._replace(minutes=min(limits.minutes, longest))
                for limits in self.partitions.limits_of(job.partitions)
            ]

    def objection(self, job: Job) -> str:
        """Return a sentence on why the job seems to fit none of its partitions, or else "".

        An objection alone stops no job: only Slurm's own answer does.
        """
        self._apply_limits(job)
        objection = self.partitions.objection(job.partitions, job.request())
        return objection and f"{job.name} {objection}"

    def _lower(self, job: Job, message: str) -> bool:
        """Lower the job's time or memory request, if Slurm's `message` says that it is too large.

        Returns:
            Whether the request changed.
        """
        before = job.request()
        if job.needs and state_codes.TOO_LONG.search(message):
            job.needs.less_time()
        elif job.needs and state_codes.TOO_LARGE.search(message):
            job.needs.less_memory()
        return job.request() != before

    def _keep_lowered_request(self, job: Job, message: str) -> None:
        """Tell the user that a request was lowered because of Slurm's `message`.

        If the message was about time, later jobs for the same partitions ask for no more time than
        this job.
        """
        self._notices.say(f"Slurm: jobs ask for less time or memory, since Slurm says: {message}")
        if state_codes.TOO_LONG.search(message):
            self._max_minutes[job.partitions] = job.request().minutes

    def shrink_pending_request(self, job: Job, asked: Amounts | None, reason: str) -> bool:
        """Lower the request of a job that pends over a limit. Return whether that was possible.

        Args:
            job: The pending job.
            asked: The request with which the job was submitted. A limit that was learnt from
                another job since then may already have lowered the current request.
            reason: Slurm's reason for not starting the job.
        """
        self._apply_limits(job)
        if job.request() == asked and not self._lower(job, reason):
            return False
        self._keep_lowered_request(job, reason)
        return True

    def submit(self, job: Job, earlier: str) -> str:
        """Submit a job and return its id, lowering the request while sbatch finds it too large.

        Args:
            job: The job to submit.
            earlier: The error with which sbatch last refused this job, or "". If that error comes
                again, the request is not lowered, because doing so has already failed.

        Raises:
            SlurmError: If sbatch still refuses the job. The job's request is then restored.
        """
        self._apply_limits(job)
        caps = job.needs and (job.needs.most_minutes, job.needs.max_mb)
        refusal = ""
        while True:
            try:
                number = slurm_commands.submit(*job.command())
            except slurm_commands.SlurmError as error:
                refusal = str(error)
                if refusal == earlier or not self._lower(job, refusal):
                    if job.needs and caps:
                        job.needs.most_minutes, job.needs.max_mb = caps
                    raise
            else:
                if refusal:
                    self._keep_lowered_request(job, refusal)
                return number
