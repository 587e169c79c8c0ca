"""Snakemake's Slurm executor, with its jobs handed to our supervisor.

The plugin words the sbatch command, and Snakemake schedules and resubmits. Neither has a setting
for what is changed here, so the plugin's executor takes on our class once the workflow starts.
This file alone in `cluster` knows either library, and `_REACHES` lists what it uses beyond their
documented interfaces.
"""

import os
import re
import shlex
import signal
import uuid
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import snakemake_executor_plugin_slurm as plugin
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from qsweep._util.private_names import require
from qsweep.workflow.slurm import slurm_commands
from qsweep.workflow.slurm.resource_needs import Amounts, Needs
from qsweep.workflow.slurm.supervisor import Supervisor, Timing

_LONGEST_PAUSE = 40  # seconds between two looks at the queue
_REACHES = {
    # To word a submission as the plugin would, with all of the user's settings.
    "plugin": [
        "get_submit_command",
        "get_job_wildcards",
        "set_gres_string",
        "validate_slurm_extra",
    ],
    "executor": [
        *["run_uuid", "slurm_logdir", "get_partition_arg", "_failed_nodes"],
        "_fallback_partition",  # its own guess fails where partitions are private
        *["wait", "wait_thread"],  # to retire its watcher, and have it wait for ours
        *["run_jobs", "shutdown", "cancel"],  # replaced
    ],
    "workflow": ["async_run", "get_rule", "is_local", "workdir_init"],
    # To stop handing out jobs after a refusal, in spite of keep-going.
    "scheduler": ["_executor", "keepgoing"],
    # To decide which failures are retried and counted, and to clear stale outputs and logs.
    "job": ["attempt", "restart_times", "remove_existing_output", "shellcmd", "wildcards"],
    "rule": ["restart_times"],
}

NeedsOf = Callable[[str, Iterable[str]], Needs]  # from a rule's name and a job's wildcards


def _require(kind: str, owner: object) -> None:
    """Check that an object has all that `_REACHES` lists for its kind."""
    package = "snakemake-executor-plugin-slurm" if kind in ("plugin", "executor") else "snakemake"
    for name in _REACHES[kind]:
        require(package, owner, name)


def gres_option(resources: Any) -> str:
    """sbatch's option for a job's generic resources, which every site takes, unlike --gpus.

    Args:
        resources: The job's. A GPU that `gres` or `slurm_extra` asks for replaces that of `gpu`.
    """
    asked = [part for part in str(resources.get("gres") or "").split(",") if part]
    own = re.search(r"(^|\s)(--gpus|-G)", str(resources.get("slurm_extra") or ""))
    if resources.get("gpu") and not (own or any(re.match(r"gpu|shard|mps", one) for one in asked)):
        asked.append(
            ":".join(
                map(str, filter(None, ["gpu", resources.get("gpu_model"), resources.get("gpu")]))
            )
        )
    return f" --gres={shlex.quote(','.join(asked))}" if asked else ""


class _Attempt:
    """A job of Snakemake's, as the supervisor's `Job`."""

    def __init__(self, executor: "SupervisedExecutor", job: Any) -> None:
        self._executor, self._job, self._scheduler = executor, job, executor.workflow.scheduler
        self._info = SubmittedJobInfo(job)
        ours = not job.is_group() and job.name in executor.rules
        self.needs = executor.needs_of(job.name, job.wildcards) if ours else None
        self.log = Path(job.log[0]) if ours else None
        self.name = self.needs.name if self.needs else f"rule {job.name}"
        which = job.jobid if job.is_group() else plugin.get_job_wildcards(job)
        self.comment = f"rule_{job.name}" + f"_wildcards_{which}" * bool(which)
        self.partitions = "".join(shlex.split(executor.get_partition_arg(job))[1:])
        self.output = executor.slurm_logdir / f"rule_{job.name}" / f"{uuid.uuid4().hex[:12]}.log"
        self.retries_left = job.restart_times + 1 - job.attempt

    def prepare(self) -> None:
        """No Snakemake does this on the node for our rules, and old files would pass for new."""
        self.output.parent.mkdir(parents=True, exist_ok=True)
        if self.needs:
            self._executor.workflow.async_run(self._job.remove_existing_output())

    def request(self) -> Amounts:
        self._job.attempt = self._job.attempt  # which has its resources worked out afresh
        given = self._job.resources
        cores = max(given.get("cpus_per_task") or self._job.threads, 1)
        megabytes = cores * given.get("mem_mb_per_cpu", 0) or given.get("mem_mb", 0)
        return Amounts(megabytes, given.get("runtime", 0), cores)

    def command(self) -> tuple[str, str]:
        executor, job = self._executor, self._job
        self.request()
        plugin.validate_slurm_extra(job)
        # The plugin would guess an account, or refuse one that it cannot look up.
        accounts = re.findall(r"[^,\s]+", str(job.resources.get("slurm_account", "")))
        options = {
            "run_uuid": executor.run_uuid,
            "slurm_logfile": slurm_commands.as_pattern(self.output),
            "comment_str": self.comment,
            "account": shlex.join(["-A", accounts[0]]) if accounts else "",
            "partition": shlex.join(["-p", self.partitions]) if self.partitions else "",
            "workdir": executor.workflow.workdir_init,
        }
        settings = executor.workflow.executor_settings
        call = plugin.get_submit_command(job, options, settings, executor._failed_nodes)
        gres = gres_option(job.resources) if self.needs else plugin.set_gres_string(job)
        return call + gres, f"#!/bin/sh\n{self._script()}\n"

    def _script(self) -> str:
        """Our commands need no Snakemake on the node, whose arguments would not stay text."""
        job = self._job
        if not self.needs:
            return str(self._executor.format_job_exec(job))
        threads = f"export OMP_NUM_THREADS={job.threads} OPENBLAS_NUM_THREADS={job.threads}"
        first = self._executor.workflow.remote_execution_settings.precommand or ":"
        return " && ".join([f"cd {shlex.quote(str(Path.cwd()))}", first, threads, job.shellcmd])

    def accepted(self, number: str) -> None:
        self._info.external_jobid = number
        self._executor.logger.info(
            f"Job {self._job.jobid} has been submitted with SLURM jobid {number} "
            f"(log: {self.output})."
        )
        self._executor.report_job_submission(self._info)

    def succeed(self) -> None:
        if not self._executor.workflow.executor_settings.keep_successful_logs:
            self.output.unlink(missing_ok=True)
        self._executor.report_job_success(self._info)

    def retry(self, counted: bool) -> None:
        self._job.attempt -= not counted
        self._scheduler.error_callback(self._job)

    def fail(self, halt: bool = False) -> None:
        self._scheduler.keepgoing &= not halt
        self._job.attempt = self._job.restart_times + 1
        self._scheduler.error_callback(self._job)


class SupervisedExecutor(plugin.Executor):
    def take_over(self, rules: Collection[str], needs_of: NeedsOf) -> None:
        self.rules, self.needs_of, workflow = rules, needs_of, self.workflow
        settings = workflow.executor_settings
        settings.pass_command_as_script = True  # or a shell reads a user's command once more
        pause = min(settings.init_seconds_before_status_checks, _LONGEST_PAUSE)
        timing = Timing(pause, latency=workflow.execution_settings.latency_wait)
        crashed = workflow.scheduler.executor_error_callback
        self._supervisor = Supervisor(self.run_uuid, timing, crashed)
        self._fallback_partition = os.getenv("SBATCH_PARTITION", self._supervisor.default_partition)
        for rule in filter(workflow.is_local, map(workflow.get_rule, rules)):
            _require("rule", rule)
            rule.restart_times = 0  # here, a failure would only come again
        planned = workflow.dag.needrun_jobs()  # a checkpoint may bring more
        if ours := [job for job in planned if job.name in rules and not job.is_local]:
            _require("job", ours[0])
            largest = max(ours, key=lambda job: needs_of(job.name, job.wildcards).least_mb)
            self._supervisor.forewarn(_Attempt(self, largest))
        self.wait, self.wait_thread = False, self._supervisor
        self._supervisor.start()

    def run_jobs(self, jobs: list[Any]) -> None:
        for job in jobs:
            self.run_job_pre(job)
            attempt = _Attempt(self, job)
            attempt.prepare()
            self._supervisor.add(attempt)

    def shutdown(self) -> None:
        self._supervisor.close()
        super().shutdown()

    def cancel(self) -> None:
        self.shutdown()


def supervise(workflow: Any, rules: Collection[str], needs_of: NeedsOf) -> None:
    """Take on the jobs of a workflow that is about to run. `rules` are those that are qsweep's."""
    _require("plugin", plugin)
    _require("workflow", workflow)
    _require("scheduler", workflow.scheduler)
    executor = workflow.scheduler._executor
    _require("executor", executor)
    executor.__class__ = SupervisedExecutor
    executor.take_over(rules, needs_of)
    # Snakemake would wait for queued jobs after the one, and leave them after the other.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)  # as Ctrl-C
