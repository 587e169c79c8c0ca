"""A subclass of Snakemake's Slurm executor that hands its jobs to qsweep's supervisor.

Snakemake's Slurm plugin still builds the sbatch command, and Snakemake still schedules and
resubmits the jobs. Neither has a setting for what qsweep changes, so the class of the existing
executor is replaced when the workflow starts. This is the only module in `workflow/slurm` that uses
either library. `_PRIVATE_NAMES` lists what it uses beyond their documented interfaces.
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

from qsweep._util.private_api_checks import require
from qsweep.workflow.slurm import slurm_commands
from qsweep.workflow.slurm.resource_needs import Amounts, Needs
from qsweep.workflow.slurm.supervisor import Supervisor, Timing

# The most seconds between two polls of the queue. This is a heuristic: a shorter pause notices
# ended jobs sooner, and puts more load on Slurm's controller.
_LONGEST_PAUSE = 40
# The undocumented attributes that this module uses, by the kind of object that has them.
_PRIVATE_NAMES = {
    # To build the sbatch command as the plugin would, with all of the user's settings.
    "plugin": [
        "get_submit_command",
        "get_job_wildcards",
        "set_gres_string",
        "validate_slurm_extra",
    ],
    "executor": [
        *["run_uuid", "slurm_logdir", "get_partition_arg", "_failed_nodes"],
        "_fallback_partition",  # the plugin's guess at it fails where partitions are private
        *["wait", "wait_thread"],  # to stop its polling thread, and have it wait for ours
        *["run_jobs", "shutdown", "cancel"],  # overridden in `SupervisedExecutor`
    ],
    "workflow": ["async_run", "get_rule", "is_local", "workdir_init"],
    # To stop handing out jobs after a refusal, in spite of keep-going.
    "scheduler": ["_executor", "keepgoing"],
    # To decide which failures are retried and counted, and to clear stale outputs and logs.
    "job": ["attempt", "restart_times", "remove_existing_output", "shellcmd", "wildcards"],
    "rule": ["restart_times"],
}

# A function from a rule's name and a job's wildcards to the job's time and memory needs.
NeedsOf = Callable[[str, Iterable[str]], Needs]


def _require(kind: str, owner: object) -> None:
    """Raise a QsweepError unless `owner` has every attribute in `_PRIVATE_NAMES[kind]`."""
    package = "snakemake-executor-plugin-slurm" if kind in ("plugin", "executor") else "snakemake"
    for name in _PRIVATE_NAMES[kind]:
        require(package, owner, name)


def gres_option(resources: Any) -> str:
    """Return sbatch's option --gres for a job's GPUs and other generic resources, or "" if none.

    Every site accepts --gres, which is not true of --gpus.

    Args:
        resources: The Snakemake job's resources. If `gres` or `slurm_extra` already asks for a GPU,
            the resource `gpu` is ignored.
    """
    entries = [part for part in str(resources.get("gres") or "").split(",") if part]
    gpus_in_extra = re.search(r"(^|\s)(--gpus|-G)", str(resources.get("slurm_extra") or ""))
    if resources.get("gpu") and not (
        gpus_in_extra or any(re.match(r"gpu|shard|mps", entry) for entry in entries)
    ):
        entries.append(
            ":".join(
                map(str, filter(None, ["gpu", resources.get("gpu_model"), resources.get("gpu")]))
            )
        )
    return f" --gres={shlex.quote(','.join(entries))}" if entries else ""


class _Attempt:
    """One attempt at a Snakemake job, adapted to the supervisor's protocol `job_interface.Job`."""

    def __init__(self, executor: "SupervisedExecutor", job: Any) -> None:
        self._executor, self._job, self._scheduler = executor, job, executor.workflow.scheduler
        self._info = SubmittedJobInfo(job)
        is_qsweep_rule = not job.is_group() and job.name in executor.rules
        self.needs = executor.needs_of(job.name, job.wildcards) if is_qsweep_rule else None
        self.log = Path(job.log[0]) if is_qsweep_rule else None
        self.name = self.needs.name if self.needs else f"rule {job.name}"
        identifier = job.jobid if job.is_group() else plugin.get_job_wildcards(job)
        self.comment = f"rule_{job.name}" + f"_wildcards_{identifier}" * bool(identifier)
        self.partitions = "".join(shlex.split(executor.get_partition_arg(job))[1:])
        self.output = executor.slurm_logdir / f"rule_{job.name}" / f"{uuid.uuid4().hex[:12]}.log"
        self.retries_left = job.restart_times + 1 - job.attempt

    def prepare(self) -> None:
        """Create the folder for Slurm's output, and delete a qsweep job's old outputs and logs.

        qsweep's rules run without a Snakemake on the node, which would otherwise delete those
        files. Left in place, they would be mistaken for the results of this attempt.
        """
        self.output.parent.mkdir(parents=True, exist_ok=True)
        if self.needs:
            self._executor.workflow.async_run(self._job.remove_existing_output())

    def request(self) -> Amounts:
        # Assigning `attempt` makes Snakemake evaluate the job's resources again.
        self._job.attempt = self._job.attempt
        given = self._job.resources
        cores = max(given.get("cpus_per_task") or self._job.threads, 1)
        megabytes = cores * given.get("mem_mb_per_cpu", 0) or given.get("mem_mb", 0)
        return Amounts(megabytes, given.get("runtime", 0), cores)

    def command(self) -> tuple[str, str]:
        executor, job = self._executor, self._job
        self.request()
        plugin.validate_slurm_extra(job)
        # Pass the account on as given. The plugin would guess one, or refuse one that it cannot
        # look up.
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
        """Return the shell command that runs the job on the compute node.

        qsweep's rules run their shell command directly. A second Snakemake on the node is not
        needed for them, and would parse text arguments as numbers or as Python. Other rules run
        through Snakemake as usual.
        """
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
    """Snakemake's Slurm executor, changed so that a `Supervisor` submits and follows the jobs."""

    def take_over(self, rules: Collection[str], needs_of: NeedsOf) -> None:
        """Start the supervisor in place of the executor's own polling thread.

        This method stands in for `__init__`, because `supervise` changes the class of an executor
        that already exists.

        Args:
            rules: The names of qsweep's rules, as opposed to the user's own.
            needs_of: A function that returns a job's needs, given its rule's name and its
                wildcards.
        """
        self.rules, self.needs_of, workflow = rules, needs_of, self.workflow
        settings = workflow.executor_settings
        settings.pass_command_as_script = True  # or else a shell would parse the command twice
        pause = min(settings.init_seconds_before_status_checks, _LONGEST_PAUSE)
        timing = Timing(pause, latency=workflow.execution_settings.latency_wait)
        crashed = workflow.scheduler.executor_error_callback
        self._supervisor = Supervisor(self.run_uuid, timing, crashed)
        self._fallback_partition = os.getenv("SBATCH_PARTITION", self._supervisor.default_partition)
        for rule in filter(workflow.is_local, map(workflow.get_rule, rules)):
            _require("rule", rule)
            rule.restart_times = 0  # a local job that has failed would only fail again
        planned = workflow.dag.needrun_jobs()  # later rounds of a search may add more jobs
        if remote_jobs := [job for job in planned if job.name in rules and not job.is_local]:
            _require("job", remote_jobs[0])
            largest = max(
                remote_jobs, key=lambda job: needs_of(job.name, job.wildcards).estimated_mb
            )
            self._supervisor.forewarn(_Attempt(self, largest))
        self.wait, self.wait_thread = False, self._supervisor
        self._supervisor.start()

    def run_jobs(self, jobs: list[Any]) -> None:
        """Hand the jobs that Snakemake has scheduled to the supervisor, which submits them."""
        for job in jobs:
            self.run_job_pre(job)
            attempt = _Attempt(self, job)
            attempt.prepare()
            self._supervisor.add(attempt)

    def shutdown(self) -> None:
        """Stop the supervisor, which cancels the jobs that are left, and shut the executor down."""
        self._supervisor.close()
        super().shutdown()

    def cancel(self) -> None:
        """Cancel all of the sweep's Slurm jobs, by shutting down."""
        self.shutdown()


def supervise(workflow: Any, rules: Collection[str], needs_of: NeedsOf) -> None:
    """Put qsweep's supervisor in charge of the Slurm jobs of a workflow that is about to run.

    Args:
        workflow: Snakemake's object `workflow`, which must already have its scheduler.
        rules: The names of qsweep's rules, as opposed to the user's own.
        needs_of: A function that returns a job's needs, given its rule's name and its wildcards.
    """
    _require("plugin", plugin)
    _require("workflow", workflow)
    _require("scheduler", workflow.scheduler)
    executor = workflow.scheduler._executor
    _require("executor", executor)
    executor.__class__ = SupervisedExecutor
    executor.take_over(rules, needs_of)
    # Treat both signals as Ctrl-C, which cancels the jobs. Snakemake would wait for queued jobs
    # after SIGTERM, and leave them in the queue after SIGHUP.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
