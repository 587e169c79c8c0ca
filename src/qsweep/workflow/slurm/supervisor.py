"""Seeing jobs through Slurm, which alone decides what can run.

Nothing is given up at first sight, and nothing but an ordinary wait goes unsaid. One thread
submits, looks at the queue and clears it at the end, so no job can slip between these.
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
    """In seconds."""

    pause: float  # between two looks at the queue
    latency: float  # for a job's files to arrive
    patience: float = 120.0  # with what may be passing
    reminder: float = 1800.0  # until a job that does not run is first mentioned; it then doubles
    clearing: float = 45.0  # for the queue to empty at the end


@dataclass(eq=False)
class _Tracked:
    job: Job
    refusal: str = ""  # sbatch's last
    asked: Amounts | None = None  # when Slurm took it
    ran_at: float = 0.0  # when it was last seen running, or else submitted
    _sight: str = ""
    _since: float = 0.0

    def lasted(self, sight: str) -> float:
        """Seconds for which we have seen this and nothing else: 0 at first sight."""
        now = time.monotonic()
        if sight != self._sight:
            self._sight, self._since = sight, now
        return now - self._since


def _text(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None


class Supervisor(threading.Thread):
    """Takes jobs from `add`, at any time until `close`. All of them bear `name` in Slurm."""

    def __init__(self, name: str, timing: Timing, crashed: Callable[[Exception], None]) -> None:
        super().__init__(name=name)
        self._timing, self._crashed, self._notices = timing, crashed, Notices()
        self._requests, self._retries = Requests(self._notices), Retries(self._notices)
        self.default_partition = self._requests.partitions.default
        self._closing, self._closed, self._halted = threading.Event(), threading.Event(), False
        self._waiting: deque[_Tracked] = deque()  # for sbatch
        self._queued: dict[str, _Tracked] = {}
        self._numbers: set[str] = set()  # of all that Slurm has taken
        self._unsure: _Tracked | None = None  # one more that it may have taken since the last look
        self._ever_unsure = False
        self._began = self._last_served = time.monotonic()

    def add(self, job: Job) -> None:
        self._waiting.append(_Tracked(job))

    def close(self) -> None:
        """Cancel whatever is left. If this call is interrupted, Python waits for it at exit."""
        self._closing.set()
        self._closed.wait()  # Python would take the thread for ended after an interrupted join

    def forewarn(self, job: Job) -> None:
        """Say if a job seems not to fit, long before its turn."""
        if objection := self._requests.objection(job):
            self._notices.say(f"Slurm: {objection}; Slurm will decide", topic="objection")

    def run(self) -> None:
        next_look = next_try = 0.0
        try:
            while threading.main_thread().is_alive() and not self._closing.wait(0.1):
                if self._queued or not self._waiting:
                    self._last_served = time.monotonic()
                if (self._queued or self._unsure) and time.monotonic() >= next_look:
                    self._look()
                    next_look = time.monotonic() + self._timing.pause
                if time.monotonic() >= next_try and not self._submit_waiting():
                    next_try = time.monotonic() + min(self._timing.pause, 10)
        except Exception as error:
            self._crashed(error)
        finally:
            self._clear_queue()
            self._closed.set()

    def _halt(self, job: Job, reason: str) -> None:
        """Submit no more, since other jobs would fare the same. Those in the queue go on."""
        self._halted = True
        request = self._requests.objection(job) or f"{job.name} asks for {job.request()}"
        self._notices.say(f"Error: {reason}; {request}. {GO_ON}", topic="halt")
        job.fail(halt=True)

    def _submit_waiting(self) -> bool:
        """Until one is refused, which goes to the back of the line. Returns whether none was."""
        while self._waiting and not self._closing.is_set():
            if self._halted:
                self._waiting.popleft().job.fail()
            elif self._unsure:  # first the queue must tell
                self._refused(self._unsure, self._unsure.refusal)
                return False
            else:
                tracked = self._waiting[0]
                try:
                    self._follow(self._requests.submit(tracked.job, tracked.refusal), tracked)
                except slurm_commands.SlurmError as error:
                    self._refused(tracked, str(error))
                    return False
        return True

    def _follow(self, number: str, tracked: _Tracked) -> None:
        self._waiting.remove(tracked)
        self._numbers.add(number)
        self._queued[number], tracked.asked = tracked, tracked.job.request()
        tracked.ran_at = time.monotonic()
        tracked.job.accepted(number)

    def _refused(self, tracked: _Tracked, words: str) -> None:
        self._waiting.remove(tracked)
        job, again, tracked.refusal = tracked.job, tracked.refusal == words, words
        certain = False
        if state_codes.QUEUE_FULL.search(words):
            self._last_served = time.monotonic()
        elif state_codes.BAD_REQUEST.search(words):
            # Once Slurm has taken a job, even "Invalid account" may be an outage.
            certain = not self._numbers or bool(self._requests.objection(job))
        else:
            self._unsure, self._ever_unsure = tracked, True
        # The longer a sweep has run, the less likely is anybody there to start it again.
        patience = max(self._timing.patience, min(self._last_served - self._began, 3600))
        if (certain and again) or time.monotonic() - self._last_served > patience:
            self._halt(job, f"sbatch refused a job: {words}")
            return
        if not certain:
            self._notices.say(f"Slurm: a job waits its turn, since sbatch says: {words}")
        self._waiting.append(tracked)

    def _look(self) -> None:
        try:
            rows = slurm_commands.queue(self.name)
        except slurm_commands.SlurmError as error:
            self._notices.say(f"Slurm: cannot reach Slurm, and still trying: {error}")
            return
        self._claim(rows)
        for number, tracked in list(self._queued.items()):
            row = rows.get(number, slurm_commands.Row(state_codes.FORGOTTEN))
            self._remind(number, tracked, row)
            still = self._still_pends if row.state in state_codes.WAITING else self._still_runs
            if not still(tracked, row):
                del self._queued[number]
        over = {*state_codes.ENDED, state_codes.COMPLETING}
        if orphans := [n for n in rows.keys() - self._queued.keys() if rows[n].state not in over]:
            with contextlib.suppress(slurm_commands.SlurmError):  # the next look finds them again
                slurm_commands.cancel(orphans)

    def _remind(self, number: str, tracked: _Tracked, row: slurm_commands.Row) -> None:
        """Whatever keeps a job from running is said again each time its wait has doubled."""
        if row.state == state_codes.RUNNING:
            tracked.ran_at = time.monotonic()
        waited = time.monotonic() - tracked.ran_at
        if doublings := int(waited / self._timing.reminder).bit_length():
            self._notices.say(
                f"Slurm: {tracked.job.name} has not run for {waited / 60:,.0f} min, and is "
                f"{row.state} ({row.reason}); see `scontrol show job {number}`",
                topic=f"reminder {doublings}",
            )

    def _claim(self, rows: dict[str, slurm_commands.Row]) -> None:
        """Follow the jobs that Slurm took although sbatch failed. Refused ones show as FAILED."""
        self._unsure = None
        refused = {own.job.comment: own for own in list(self._waiting) if own.refusal}
        for number, row in rows.items():
            if number not in self._numbers and row.state != "FAILED":
                self._numbers.add(number)
                if row.comment in refused:
                    self._follow(number, refused.pop(row.comment))

    def _still_pends(self, tracked: _Tracked, row: slurm_commands.Row) -> bool:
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
        if not self._requests.objection(job):  # then Slurm's word stands alone
            # It may be passing, or speak of one partition while another is busy.
            if not lasting or "," in row.partitions:
                return True
            if self._requests.come_down(job, tracked.asked, reason):
                job.retry(counted=False)
                return False
        self._halt(job, f"Slurm will never start our jobs ({reason})")
        return False

    def _still_runs(self, tracked: _Tracked, row: slurm_commands.Row) -> bool:
        job, lasted = tracked.job, tracked.lasted(row.state)
        if row.state == state_codes.RUNNING:
            return True
        if row.state not in state_codes.ORDINARY_STATES:
            self._notices.say(f"Slurm: jobs are in this state, and are waited for: {row.state}")
        own = (_text(job.log) or "") if job.log else None
        end = ending(row.state, row.reason, own, _text(job.output))
        over = row.state in state_codes.ENDED and lasted > (0 if end.sure else self._timing.latency)
        if end.kind is Kind.DONE or (over and row.state == state_codes.FORGOTTEN and not job.needs):
            job.succeed()  # and Snakemake looks for the outputs
        elif over:
            self._retries.decide(job, end)
        else:
            return True
        return False

    def _clear_queue(self) -> None:
        """Cancel by name, to catch what we never heard of, and wait while jobs save their work."""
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
