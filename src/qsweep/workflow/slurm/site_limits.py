"""Fitting requests to a site: by the limits that we can read, and by Slurm's answers.

`sbatch --test-only` cannot stand in for a submission: it passes jobs that are over a partition's
limits, and refuses jobs that sbatch takes while nodes are drained.
"""

import math

from qsweep.workflow.slurm import slurm_commands, state_codes
from qsweep.workflow.slurm.job_interface import Job, Notices
from qsweep.workflow.slurm.resource_needs import Amounts


class Requests:
    def __init__(self, notices: Notices) -> None:
        self.partitions, self._notices = slurm_commands.Partitions.read(), notices
        self._longest: dict[str, float] = {}  # minutes, for partitions that have turned more away

    def _fit(self, job: Job) -> None:
        if job.needs:
            longest = self._longest.get(job.partitions, math.inf)
            job.needs.partitions = [
                own._replace(minutes=min(own.minutes, longest))
                for own in self.partitions.limits_of(job.partitions)
            ]

    def objection(self, job: Job) -> str:
        """Why the job seems not to fit, or "". This alone stops nothing."""
        self._fit(job)
        objection = self.partitions.objection(job.partitions, job.request())
        return objection and f"{job.name} {objection}"

    def _lower(self, job: Job, words: str) -> bool:
        """Ask for less of what Slurm's words find too much. Returns whether that was possible."""
        before = job.request()
        if job.needs and state_codes.TOO_LONG.search(words):
            job.needs.less_time()
        elif job.needs and state_codes.TOO_LARGE.search(words):
            job.needs.less_memory()
        return job.request() != before

    def _settle(self, job: Job, words: str) -> None:
        """Go on with a lowered request. Later jobs ask for no more time than this one."""
        self._notices.say(f"Slurm: jobs ask for less, since it says: {words}")
        if state_codes.TOO_LONG.search(words):
            self._longest[job.partitions] = job.request().minutes

    def come_down(self, job: Job, asked: Amounts | None, reason: str) -> bool:
        """Whether a pending job can ask for less than it `asked`. Another may have shown how."""
        self._fit(job)
        if job.request() == asked and not self._lower(job, reason):
            return False
        self._settle(job, reason)
        return True

    def submit(self, job: Job, earlier: str) -> str:
        """Come down until sbatch takes the job, unless the `earlier` refusal shows that in vain."""
        self._fit(job)
        caps = job.needs and (job.needs.most_minutes, job.needs.most_mb)
        too_much = ""
        while True:
            try:
                number = slurm_commands.submit(*job.command())
            except slurm_commands.SlurmError as error:
                too_much = str(error)
                if too_much == earlier or not self._lower(job, too_much):
                    if job.needs and caps:
                        job.needs.most_minutes, job.needs.most_mb = caps
                    raise
            else:
                if too_much:
                    self._settle(job, too_much)
                return number
