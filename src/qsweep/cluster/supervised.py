"""Snakemake's Slurm executor, made to fit the site and to retry only where that can help.

The plugin submits, and Snakemake schedules and resubmits. The plugin has no setting for what is
changed here, so its executor takes on this class once the workflow starts.
"""

import asyncio
import contextlib
import functools
import logging
import os
import shlex
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

from snakemake_executor_plugin_slurm import Executor
from snakemake_interface_common.exceptions import WorkflowError

from qsweep.cluster import endings, site
from qsweep.cluster.needs import Needs
from qsweep.errors import QsweepError

log = logging.getLogger("qsweep")

LONGEST_PAUSE = 40  # seconds between two looks at the queue
_BUSY_TRIES = 10
_GO_ON = "All finished work is stored; run the same command again to go on."


def _text(path: Any) -> str:
    try:
        return Path(path).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _fit(job: Any, needs: Needs, limits: site.Limits) -> None:
    """Hold a job's requests to its partition, or refuse it."""
    where = f"partition {limits.partition}"
    if needs.least_mb > limits.megabytes > 0:
        raise QsweepError(
            f"{needs.name} needs about {needs.least_mb / 1e3:,.1f} GB of memory, and {where} gives "
            f"a job at most {limits.megabytes / 1e3:,.1f} GB; choose another slurm_partition"
        )
    needs.most_minutes = min(needs.most_minutes, limits.minutes)
    needs.most_mb = min(needs.most_mb, limits.megabytes)
    job.reset_params_and_resources()
    for name, asked, most in [
        ("jobs.threads", job.threads, limits.cores),
        ("runtime", job.resources.get("runtime", 0), limits.minutes),
        ("mem_mb", job.resources.get("mem_mb", 0), limits.megabytes),
    ]:
        if asked > most:
            raise QsweepError(
                f"{needs.name} asks for {name} = {asked}, and {where} allows {most}; "
                "lower it, or choose another slurm_partition"
            )


class Supervised(Executor):
    slurm_logdir: Path

    def begin(self, needs_of: Callable[[Any], Needs | None]) -> None:
        """`needs_of` knows the jobs of qsweep's rules, and not those of a user's."""
        self._needs_of, self._scheduler = needs_of, self.workflow.scheduler
        self._turn, self._closed = threading.Lock(), threading.Event()
        self._refusal: str | None = None
        self._queued: set[Any] = set()
        self._said: set[str] = set()
        settings = self.workflow.executor_settings
        self._pause = min(max(settings.init_seconds_before_status_checks, 1), LONGEST_PAUSE)
        settings.pass_command_as_script = True  # or a shell reads the command once more
        if "%" in str(self.slurm_logdir):  # which Slurm would take for a pattern
            self.slurm_logdir = Path(os.path.relpath(self.slurm_logdir))
        limits, self._accounts = functools.cache(site.limits), {None: ""}
        for job in self.workflow.dag.needrun_jobs():
            if job.is_local and needs_of(job):
                job.rule.restart_times = 0
            elif needs := needs_of(job):
                named = job.resources.get("slurm_partition")
                _fit(job, needs, limits(named and str(named)))
                next(self.get_account_arg(job))

    def get_account_arg(self, job: Any) -> Iterator[str]:
        """The plugin would guess one, or check it again for every job."""
        account = job.resources.get("slurm_account")
        if account not in self._accounts:
            try:
                self._accounts[account] = next(super().get_account_arg(job))
            except WorkflowError as error:
                raise QsweepError(
                    f"Slurm does not confirm the account {account!r}; correct slurm_account, or "
                    f"leave it out if the site keeps no accounts. {' '.join(str(error).split())}"
                ) from None
        yield self._accounts[account]

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.warning(text)

    def format_job_exec(self, job: Any) -> str:
        """Our commands need no Snakemake on the node, whose arguments would not stay text."""
        if self._needs_of(job) is None:
            return str(super().format_job_exec(job))
        threads = f"export OMP_NUM_THREADS={job.threads} OPENBLAS_NUM_THREADS={job.threads}"
        first = self.workflow.remote_execution_settings.precommand or ":"
        return " && ".join([f"cd {shlex.quote(str(Path.cwd()))}", first, threads, job.shellcmd])

    def report_job_error(self, job_info: Any, msg: str | None = None, **_: Any) -> None:
        """Only a submission reports one: this class watches the queue."""
        self._refusal = endings.refusal(msg or "")

    def run_job(self, job: Any) -> None:
        """Submit. Jobs take turns, and wait while the site takes no more."""
        with self._turn:
            busy = 0
            while not self._closed.is_set():
                self._refusal, others = None, bool(self._queued)
                self._queued.add(job)
                super().run_job(job)
                if self._refusal is None:
                    return
                self._queued.discard(job)
                if endings.is_full(self._refusal, others):
                    self._say(f"Slurm: the queue is full, so jobs wait their turn: {self._refusal}")
                elif not endings.is_busy(self._refusal) or (busy := busy + 1) > _BUSY_TRIES:
                    self._halt(f"sbatch refused a job: {self._refusal}")
                self._closed.wait(min(self._pause, 10))
            self._fail(job)

    def _halt(self, reason: str) -> None:
        """Submit no more, since any other job would fare the same."""
        self._closed.set()
        self._scheduler.keepgoing = False
        self._say(f"Error: {reason}. {_GO_ON}")

    def _fail(self, job: Any) -> None:
        job.attempt = job.restart_times + 1
        self._scheduler.error_callback(job)

    def _ended(self, info: Any, state: str) -> None:
        job, output = info.job, info.aux["slurm_logfile"]
        needs = self._needs_of(job)
        own = _text(job.log[0]) if needs else ""
        kind, words = endings.ending(state, own, _text(output))
        if kind == endings.DONE or (not needs and state == endings.FORGOTTEN):
            if not self.workflow.executor_settings.keep_successful_logs:
                output.unlink(missing_ok=True)
            self.report_job_success(info)  # and Snakemake looks for the outputs
            return
        name, again = (
            needs.name if needs else f"rule {job.name}",
            kind != endings.ERROR or not needs,
        )
        # An attempt that did its share, or that gave way to another job, is not counted.
        free = kind == endings.PREEMPTED or (kind == endings.TIME and endings.SAVED in own)
        if needs and kind == endings.TIME and not needs.more_time() and not free:
            words += f" at the limit of {needs.minutes} min, with nothing saved; raise "
            words, again = words + "jobs.max_minutes, or choose another slurm_partition", False
        if needs and kind == endings.MEMORY and not needs.more_memory():
            words += f" at the limit of {needs.megabytes / 1e3:,.1f} GB; raise "
            words, again = words + "jobs.max_memory_gb, or choose another slurm_partition", False
        if again and (free or job.attempt <= job.restart_times):
            log.warning("Slurm: %s %s, and is resubmitted", name, words)
            job.attempt -= free
            self._scheduler.error_callback(job)
        else:
            tries = f", in attempt {job.attempt}. {_GO_ON}" * again
            log.warning("Error: %s %s%s\n  Its output is in %s", name, words, tries, output)
            self._fail(job)

    def _waits(self, info: Any, reason: str) -> bool:
        """Whether a pending job may yet start."""
        if endings.HOPELESS.search(reason):
            cure = "lower jobs.max_minutes, or" if endings.TOO_LONG.search(reason) else "please"
            self._halt(
                f"Slurm will never start our jobs ({reason}); {cure} choose another "
                "partition, account or QOS"
            )
        elif "launch failed" not in reason.replace("_", " "):
            if endings.NOTEWORTHY.search(reason):
                self._say(f"Slurm: jobs are waiting for this reason: {reason}")
            return True
        with contextlib.suppress(QsweepError):
            site.ask("scancel", info.external_jobid)
        return False

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        """The plugin's own loses track of jobs that are preempted, hidden or forgotten."""
        self.next_seconds_between_status_checks = self._pause
        try:
            queue = await asyncio.to_thread(site.queue, self.run_uuid) if active_jobs else {}
        except QsweepError as error:
            self._say(f"Slurm: {error}; still trying")
            queue = {info.external_jobid: ("UNKNOWN", "") for info in active_jobs}
        for info in active_jobs:
            state, reason = queue.get(info.external_jobid, (endings.FORGOTTEN, ""))
            if state not in endings.ENDED and (state != "PENDING" or self._waits(info, reason)):
                yield info
                continue
            self._queued.discard(info.job)
            if state == "PENDING" and self._closed.is_set():
                self._fail(info.job)
            else:
                self._ended(info, "CANCELLED" if state == "PENDING" else state)

    async def sleep(self) -> None:
        """In pieces, so that the end of a sweep does not wait for it."""
        for _ in range(int(5 * self.next_seconds_between_status_checks)):
            await asyncio.sleep(0.2 * self.wait)

    def cancel(self) -> None:
        self._closed.set()
        with self._turn, contextlib.suppress(QsweepError):
            site.ask("scancel", f"--name={self.run_uuid}")
        self.shutdown()

    def shutdown(self) -> None:
        self._closed.set()
        super().shutdown()


def supervise(workflow: Any, needs_of: Callable[[Any], Needs | None]) -> None:
    executor = workflow.scheduler._executor
    executor.__class__ = Supervised
    executor.begin(needs_of)
