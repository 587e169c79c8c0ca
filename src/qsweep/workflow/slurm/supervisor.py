"""The supervisor: a thread that submits a sweep's jobs to Slurm, follows and retries them.

Slurm alone decides what can run. The supervisor checks twice before it fails a job, and logs every
unusual wait. One thread submits the jobs, polls the queue and cancels what is left at the end, so
no job can be lost in a race between those steps.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from qsweep.workflow.slurm import slurm_commands, state_codes
from qsweep.workflow.slurm.job_endings import Ending, Kind, ending
from qsweep.workflow.slurm.job_interface import GO_ON, Job, Notices
from qsweep.workflow.slurm.resource_needs import Amounts
from qsweep.workflow.slurm.retries import Retries
from qsweep.workflow.slurm.site_limits import Requests


@dataclass(frozen=True)
class Timing:
    """The supervisor's polling interval and waiting times, in seconds.

    The defaults are heuristics. Longer waits ride out longer outages, and report real faults later.

    Attributes:
        pause: The time between two polls of the queue.
        latency: How long to wait for an ended job's logs to arrive on a shared file system.
        patience: How long a refusal or a pending reason must last before it counts as permanent.
        reminder: How long a job may wait before the user is first told. The wait until each further
            reminder doubles.
        clearing: How long to wait at the end for cancelled jobs to leave the queue.
    """

    pause: float
    latency: float
    patience: float = 120.0
    reminder: float = 1800.0
    clearing: float = 45.0


@dataclass(eq=False)
class _Tracked:
    """A job, with what the supervisor has observed of its submission and of its state in Slurm."""

    job: Job
    refusal: str = ""  # the error with which sbatch last refused the job
    asked: Amounts | None = None  # the request with which Slurm accepted the job
    ran_at: float = 0.0  # when the job was last seen running, or else was submitted
    _status: str = ""
    _since: float = 0.0

    def lasted(self, status: str) -> float:
        """Record the job's current state or pending reason, and return for how long it has held.

        The result is in seconds, and is 0 if `status` differs from that of the previous call.
        """
        now = time.monotonic()
        if status != self._status:
            self._status, self._since = status, now
        return now - self._since


def _read_text(path: Path) -> str | None:
    """Return the text of a file, or None if the file cannot be read."""
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None


class Supervisor(threading.Thread):
    """A thread that submits jobs to Slurm, polls their states, and retries or fails them.

    Jobs can be handed over with `add` at any time until `close`.

    Args:
        name: The Slurm job name that all of the sweep's jobs have.
        timing: The polling interval and the waiting times.
        crashed: A function that is called with any exception that ends the thread.
    """

    def __init__(self, name: str, timing: Timing, crashed: Callable[[Exception], None]) -> None:
        super().__init__(name=name)
        self._timing, self._crashed, self._notices = timing, crashed, Notices()
        self._requests, self._retries = Requests(self._notices), Retries(self._notices)
        self.default_partition = self._requests.partitions.default
        self._closing, self._closed, self._halted = threading.Event(), threading.Event(), False
        self._waiting: deque[_Tracked] = deque()  # jobs that are yet to be submitted
        self._queued: dict[str, _Tracked] = {}  # jobs in Slurm's queue, by job id
        self._numbers: set[str] = set()  # the ids of all jobs that Slurm has accepted
        # A job that Slurm may have accepted although sbatch failed. The next poll will tell.
        self._unsure: _Tracked | None = None
        self._ever_unsure = False
        # `_last_served` is the last time at which failing submissions were not holding up the
        # sweep.
        self._began = self._last_served = time.monotonic()

    def add(self, job: Job) -> None:
        """Add a job to those that the supervisor's thread will submit to Slurm."""
        self._waiting.append(_Tracked(job))

    def close(self) -> None:
        """Stop the supervisor, and wait until it has cancelled the jobs that are still in Slurm.

        If this call is interrupted, Python still waits for the cancellation before it exits.
        """
        self._closing.set()
        # Not `join`: after an interrupted join, Python would treat the thread as ended.
        self._closed.wait()

    def forewarn(self, job: Job) -> None:
        """Warn, before the job is submitted, if its request seems to fit none of its partitions."""
        if objection := self._requests.objection(job):
            self._notices.say(f"Slurm: {objection}; Slurm will decide", topic="objection")

    def run(self) -> None:
        """Submit waiting jobs and poll the queue until closed, then cancel the remaining jobs."""
        next_poll = next_try = 0.0
        try:
            while threading.main_thread().is_alive() and not self._closing.wait(0.1):
                if self._queued or not self._waiting:
                    self._last_served = time.monotonic()
                if (self._queued or self._unsure) and time.monotonic() >= next_poll:
                    self._poll_queue()
                    next_poll = time.monotonic() + self._timing.pause
                if time.monotonic() >= next_try and not self._submit_waiting():
                    next_try = time.monotonic() + min(self._timing.pause, 10)
        except Exception as error:
            self._crashed(error)
        finally:
            self._clear_queue()
            self._closed.set()

    def _halt(self, job: Job, reason: str) -> None:
        """Fail the job, log `reason` as an error, and stop submitting jobs.

        This is for faults that other jobs would meet too. Jobs that are already in the queue go on.
        """
        self._halted = True
        request = self._requests.objection(job) or f"{job.name} asks for {job.request()}"
        self._notices.say(f"Error: {reason}; {request}. {GO_ON}", topic="halt")
        job.fail(halt=True)

    def _submit_waiting(self) -> bool:
        """Submit the waiting jobs in order until one is refused, and return whether none was.

        A refused job goes to the back of the line. After a halt, waiting jobs are failed instead.
        """
        while self._waiting and not self._closing.is_set():
            if self._halted:
                self._waiting.popleft().job.fail()
            elif self._unsure:  # submit nothing until a poll shows whether Slurm has that job
                self._handle_refusal(self._unsure, self._unsure.refusal)
                return False
            else:
                tracked = self._waiting[0]
                try:
                    self._mark_submitted(
                        self._requests.submit(tracked.job, tracked.refusal), tracked
                    )
                except slurm_commands.SlurmError as error:
                    self._handle_refusal(tracked, str(error))
                    return False
        return True

    def _mark_submitted(self, number: str, tracked: _Tracked) -> None:
        """Move a job from the waiting line to the jobs in Slurm's queue, under the id `number`."""
        self._waiting.remove(tracked)
        self._numbers.add(number)
        self._queued[number], tracked.asked = tracked, tracked.job.request()
        tracked.ran_at = time.monotonic()
        tracked.job.accepted(number)

    def _handle_refusal(self, tracked: _Tracked, message: str) -> None:
        """Handle sbatch's error `message` for a job: try the job again later, or halt the sweep.

        The sweep halts if a plainly invalid request is refused twice in the same words, or if
        submissions have failed for too long while no job was in the queue.
        """
        self._waiting.remove(tracked)
        job, repeated, tracked.refusal = tracked.job, tracked.refusal == message, message
        certain = False
        if state_codes.QUEUE_FULL.search(message):
            self._last_served = time.monotonic()
        elif state_codes.BAD_REQUEST.search(message):
            # Once Slurm has accepted a job, even "Invalid account" may be a temporary outage.
            certain = not self._numbers or bool(self._requests.objection(job))
        else:
            self._unsure, self._ever_unsure = tracked, True
        # Wait for as long as the sweep has run, up to an hour. The older a sweep is, the less
        # likely it is that anybody is there to start it again.
        patience = max(self._timing.patience, min(self._last_served - self._began, 3600))
        if (certain and repeated) or time.monotonic() - self._last_served > patience:
            self._halt(job, f"sbatch refused a job: {message}")
            return
        if not certain:
            self._notices.say(f"Slurm: a job waits its turn, since sbatch says: {message}")
        self._waiting.append(tracked)

    def _poll_queue(self) -> None:
        """Read Slurm's queue once, and act on the state of every submitted job.

        Any active job with the sweep's name that is not being followed, such as a duplicate, is
        cancelled.
        """
        try:
            rows = slurm_commands.queue(self.name)
        except slurm_commands.SlurmError as error:
            self._notices.say(f"Slurm: cannot reach Slurm, and still trying: {error}")
            return
        self._adopt_unconfirmed(rows)
        for number, tracked in list(self._queued.items()):
            row = rows.get(number, slurm_commands.Row(state_codes.FORGOTTEN))
            self._remind(number, tracked, row)
            keep_following = (
                self._still_pends if row.state in state_codes.WAITING else self._still_runs
            )
            if not keep_following(tracked, row):
                del self._queued[number]
        ended_states = {*state_codes.ENDED, state_codes.COMPLETING}
        if orphans := [
            n for n in rows.keys() - self._queued.keys() if rows[n].state not in ended_states
        ]:
            with contextlib.suppress(slurm_commands.SlurmError):  # the next poll tries again
                slurm_commands.cancel(orphans)

    def _remind(self, number: str, tracked: _Tracked, row: slurm_commands.Row) -> None:
        """Warn of a job that has not run for a long time, and again each time its wait doubles."""
        if row.state == state_codes.RUNNING:
            tracked.ran_at = time.monotonic()
        waited = time.monotonic() - tracked.ran_at
        if doublings := int(waited / self._timing.reminder).bit_length():
            self._notices.say(
                f"Slurm: {tracked.job.name} has not run for {waited / 60:,.0f} min, and is "
                f"{row.state} ({row.reason}); see `scontrol show job {number}`",
                topic=f"reminder {doublings}",
            )

    def _adopt_unconfirmed(self, rows: dict[str, slurm_commands.Row]) -> None:
        """Start following the jobs that are in the queue although sbatch reported an error.

        They are recognised by their Slurm comment. Jobs in the state FAILED are skipped, because
        Slurm lists the submissions that it really refused in that state.
        """
        self._unsure = None
        refused = {
            tracked.job.comment: tracked for tracked in list(self._waiting) if tracked.refusal
        }
        for number, row in rows.items():
            if number not in self._numbers and row.state != "FAILED":
                self._numbers.add(number)
                if row.comment in refused:
                    self._mark_submitted(number, refused.pop(row.comment))

    def _still_pends(self, tracked: _Tracked, row: slurm_commands.Row) -> bool:
        """Act on a pending job's reason for waiting, and return whether to keep following the job.

        A job that stays held after a failed launch is retried. A job that stays over a limit on
        single jobs is resubmitted with a smaller request if possible, and otherwise halts the
        sweep.
        """
        job, reason = tracked.job, row.reason
        lasted = 0 if reason in state_codes.UNCONSIDERED else tracked.lasted(reason)
        if reason not in state_codes.ORDINARY_REASONS:
            self._notices.say(f"Slurm: jobs are waiting for this reason: {reason}")
        lasting = lasted > self._timing.patience
        if lasting and state_codes.HELD_AFTER_LAUNCH.search(reason):
            self._retries.decide(job, Ending(Kind.UNLAUNCHED, reason))
            return False
        if not (lasted and state_codes.OVER_A_LIMIT.search(reason)):
            return True
        if not self._requests.objection(job):  # the known limits do not confirm Slurm's reason
            # The reason may be temporary, or apply to one partition while another is only busy.
            if not lasting or "," in row.partitions:
                return True
            if self._requests.shrink_pending_request(job, tracked.asked, reason):
                job.retry(counted=False)
                return False
        self._halt(job, f"Slurm will never start our jobs ({reason})")
        return False

    def _still_runs(self, tracked: _Tracked, row: slurm_commands.Row) -> bool:
        """Act on a job that is not pending, and return whether to keep following the job.

        A job that has ended is reported as a success, or is passed to the retry policy. If the
        cause of its end is uncertain, the job is followed until its logs have had time to arrive.
        """
        job, lasted = tracked.job, tracked.lasted(row.state)
        if row.state == state_codes.RUNNING:
            return True
        if row.state not in state_codes.ORDINARY_STATES:
            self._notices.say(
                f"Slurm: waiting for jobs that are in this unusual state: {row.state}"
            )
        stage_log = (_read_text(job.log) or "") if job.log else None
        end = ending(row.state, row.reason, stage_log, _read_text(job.output))
        over = row.state in state_codes.ENDED and lasted > (0 if end.sure else self._timing.latency)
        if end.kind is Kind.DONE or (over and row.state == state_codes.FORGOTTEN and not job.needs):
            job.succeed()  # Snakemake then checks that the outputs exist
        elif over:
            self._retries.decide(job, end)
        else:
            return True
        return False

    def _clear_queue(self) -> None:
        """Cancel all of the sweep's jobs, and wait while they save their work and leave the queue.

        Jobs are cancelled by name, which also catches those whose ids sbatch never reported.
        """
        deadline, problem = time.monotonic() + self._timing.clearing, ""
        busy = {state_codes.PENDING, state_codes.RUNNING, state_codes.COMPLETING}
        while self._numbers or self._ever_unsure:
            try:
                slurm_commands.cancel_all(self.name)
                if not any(row.state in busy for row in slurm_commands.queue(self.name).values()):
                    return
            except slurm_commands.SlurmError as error:
                problem = f" ({error})"
            if time.monotonic() > deadline:
                cure = f"`scancel --name={self.name}` ends them"
                self._notices.say(f"Slurm: jobs may still be in the queue{problem}; {cure}")
                return
            time.sleep(min(self._timing.pause, 2))
