"""Deciding where each Snakemake job runs, and how much memory and time it requests."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

from qsweep._util import file_latency
from qsweep._util.cores_and_memory import require_memory, total_memory
from qsweep._util.errors import QsweepError
from qsweep.store.study_definition import Study
from qsweep.sweep import gpu_jobs, output_files
from qsweep.sweep.config import Jobs
from qsweep.sweep.costs import estimates
from qsweep.sweep.jobs import Job
from qsweep.workflow.slurm.resource_needs import Needs
from qsweep.workflow.snakemake_internals import Invocation

# The environment variables by which `qsweep.run` passes the Slurm account and partition. On its
# command line, Snakemake would evaluate the values as Python.
SITE_VARIABLES = {"slurm_account": "QSWEEP_ACCOUNT", "slurm_partition": "QSWEEP_PARTITION"}
_REPORT_RULES = [*output_files.FILES, "figure"]
_TRAINING_RULES = ["train", "train_on_gpu"]
_RULES = ["compile", *_TRAINING_RULES, *_REPORT_RULES]
_PER_CORE = "mem_mb_per_cpu"  # if a job has both, Snakemake's Slurm executor ignores mem_mb
# A rough estimate of the seconds and megabytes that compiling the kernels takes. `Needs` adds its
# margins to both.
_COMPILE_COST = 60.0, 300.0
_MOST_REPORT_CORES = 12  # no rule draws more figures than this
# Beyond this many results, groups or stored bytes, the tables and figures are made on a compute
# node. The limits are heuristics: higher ones save waiting in the queue, and load the login node
# more.
_LIGHT_RESULTS, _LIGHT_GROUPS, _LIGHT_BYTES = 50_000, 60, 3e8


def _study_size(study: Study) -> tuple[int, float]:
    """Return the study's number of runs and certificates, and their estimated bytes on disk."""
    disk = sum(estimates.disk_bytes(spec, grid) for spec, grid in study.work)
    return sum(grid.total for _, grid in study.work), disk


def _report_cost(study: Study) -> tuple[float, float]:
    """Estimate the seconds and megabytes of one job that makes the study's tables or figures.

    The coefficients are heuristics, to which `Needs` adds its margins.
    """
    results, disk = _study_size(study)
    return 20 + 0.3 * len(study.groups) + disk / 5e7, 400 + 5e-4 * results


def _is_heavy(study: Study) -> bool:
    """Return whether the study is too large to make its tables and figures on a login node."""
    results, disk = _study_size(study)
    return results > _LIGHT_RESULTS or len(study.groups) > _LIGHT_GROUPS or disk > _LIGHT_BYTES


class Placement:
    """Decides which rules run on the submitting machine, and each job's memory and time request.

    Args:
        settings: The config's section `jobs`.
        study: The study, at the largest size that its searches are expected to reach. It is None in
            a Snakemake process that was started to run a single job.
        job: A function that returns the planned training job for a rule's wildcards.
    """

    def __init__(self, settings: Jobs, study: Study | None, job: Callable[[Any], Job]) -> None:
        self._settings, self._study, self._job = settings, study, job
        self._needs: dict[tuple[str, ...], Needs] = {}
        self._local, self._supervised = True, False
        given = settings.max_memory_gb
        self._max_mb = math.inf if given == "auto" else 1e3 * given

    def arrange(self, snakemake: Invocation, pending: Sequence[Job]) -> None:
        """Tell Snakemake which rules are local, and set the rules' resources and their totals.

        Call this once Snakemake knows its executor. `pending` is the training jobs that are to run.
        Ways of using Slurm that qsweep's supervisor does not support are left to Snakemake's Slurm
        executor.
        """
        self._local, self._supervised = snakemake.is_local(), snakemake.submits_singly_to_slurm()
        if snakemake.runs_jobs():
            file_latency.announce(snakemake.latency_wait())
        if self._study is None:
            return
        local_rules = ["compile", *_REPORT_RULES]
        if self._supervised:
            default_reports = [rule for rule in _REPORT_RULES if rule not in output_files.OPTIONAL]
            local_rules = [] if _is_heavy(self._study) else default_reports
        snakemake.keep_local(local_rules)
        for resource, variable in SITE_VARIABLES.items():
            for rule in _RULES if variable in os.environ else []:
                if rule != "train_on_gpu" or resource not in snakemake.overridden_resources(rule):
                    snakemake.set_resource(rule, resource, os.environ[variable])
        # If the profile requests memory per core, express qsweep's estimate per core too.
        for rule in _RULES:
            overridden = snakemake.overridden_resources(rule)
            if snakemake.has_resource(rule, _PER_CORE) and _PER_CORE not in overridden:
                snakemake.set_resource(
                    rule, _PER_CORE, None if "mem" in overridden else self._per_core
                )
        if self._local:
            snakemake.share("mem_mb", int(min(self._max_mb, total_memory() / 1e6)))
        if self._local and snakemake.runs_jobs() and pending and self._settings.device == "cuda":
            with contextlib.suppress(QsweepError):  # `require_room` says what is missing
                snakemake.share("gpu", len(gpu_jobs.visible()))

    def require_room(self, pending: Sequence[Job]) -> None:
        """Raise a QsweepError if a pending job lacks the memory or the GPU that it needs.

        Memory is checked only for jobs that run on this machine.
        """
        if self._local and self._settings.max_memory_gb == "auto":
            largest = max((job.memory_bytes for job in pending), default=0.0)
            require_memory(estimates.WORKER_BYTES + largest, "the largest run")
        if pending and self._settings.device == "cuda":
            self._require_gpus(max(job.gpu_bytes for job in pending))

    def begin(self, snakemake: Invocation) -> None:
        """Hand the jobs to qsweep's Slurm supervisor, if it is to manage them.

        Call this once Snakemake has created its scheduler.
        """
        if self._supervised:
            from qsweep.workflow.slurm.executor import supervise

            supervise(snakemake.workflow, _RULES, self.needs)

    def _require_gpus(self, largest: float) -> None:
        """Raise unless PyTorch is installed and, for local jobs, each GPU has `largest` bytes."""
        gpu_jobs.require_pytorch()
        for gpu in gpu_jobs.visible() if self._local else []:
            if self._settings.max_gpu_memory_gb == "auto":
                gpu.require_memory(largest, "the largest run")

    @functools.cached_property
    def _report_estimate(self) -> tuple[float, float]:
        """The estimated seconds and megabytes of a job that makes tables or figures."""
        return _report_cost(self._study) if self._study else (0.0, 0.0)

    def needs(self, rule: str, wildcards: Any) -> Needs:
        """Return the time and memory needs of the job with this rule name and these wildcards.

        Every call for one job returns the same object, so a request that a retry has raised stays
        raised.
        """
        key = (rule, *wildcards)
        if key not in self._needs:
            if rule in _TRAINING_RULES:
                job, name = self._job(wildcards), f"job {wildcards.job}"
                amounts = job.seconds, (estimates.WORKER_BYTES + job.memory_bytes) / 1e6
            else:
                name, amounts = (
                    f"rule {rule}",
                    _COMPILE_COST if rule == "compile" else self._report_estimate,
                )
            caps: dict[str, Any] = {
                "most_minutes": self._settings.max_minutes,
                "max_mb": self._max_mb,
            }
            self._needs[key] = Needs(name, *amounts, **caps)
        return self._needs[key]

    def report_cores(self, _wildcards: Any) -> int:
        """Return the cores for a job that fits thresholds or draws figures, as a rule's `threads`.

        Each core gets a process, with its own copy of the tables that it reads. So a local job asks
        for as many as memory allows, and Snakemake lowers that to --cores. Other jobs get one.
        """
        room = min(self._max_mb, total_memory() / 1e6) / max(self._report_estimate[1], 1.0)
        return int(max(min(room, _MOST_REPORT_CORES), 1)) if self._local and self._study else 1

    def megabytes(self, wildcards: Any, rulename: str, threads: int) -> int:
        """Return a job's memory request in MB. The rules use this as their resource `mem_mb`.

        A cluster job asks for a margin beyond its estimate. Local jobs share one total, so each
        claims only its estimate.
        """
        needs = self.needs(rulename, wildcards)
        processes = 1 if rulename in _TRAINING_RULES else threads
        local = int(min(processes * needs.estimated_mb, self._max_mb))
        return local if self._local else needs.megabytes

    def _per_core(self, wildcards: Any, rulename: str, threads: int) -> int:
        """Return a job's memory request in MB per thread, for the resource `mem_mb_per_cpu`."""
        return math.ceil(self.megabytes(wildcards, rulename, threads) / threads)

    def minutes(self, wildcards: Any, rulename: str, attempt: int) -> int:
        """Return a job's time limit in minutes. The rules use this as their resource `runtime`.

        Without qsweep's supervisor, the cause of a failure is unknown, so the limit doubles with
        every `attempt`.
        """
        needs = self.needs(rulename, wildcards)
        if not self._supervised:
            needs.doublings = min(attempt - 1, 20)
        return needs.minutes
