"""Where each of a launch's jobs runs, and with what."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

from qsweep._util import late_files
from qsweep._util.errors import QsweepError
from qsweep._util.machine import require_memory, total_memory
from qsweep.store.study import Study
from qsweep.sweep import gpu_jobs, output_files
from qsweep.sweep.config import Jobs
from qsweep.sweep.costs import estimates
from qsweep.sweep.jobs import Job
from qsweep.workflow.slurm.resource_needs import Needs
from qsweep.workflow.snakemake_internals import Invocation

# How `qsweep.run` hands these over. Snakemake would evaluate them as Python on its command line.
SITE_VARIABLES = {"slurm_account": "QSWEEP_ACCOUNT", "slurm_partition": "QSWEEP_PARTITION"}
_REPORTS = [*output_files.FILES, "figure"]
_TRAINING = ["train", "train_on_gpu"]
_RULES = ["compile", *_TRAINING, *_REPORTS]
_PER_CORE = "mem_mb_per_cpu"  # which the Slurm plugin prefers to mem_mb
_COMPILING = 60.0, 300.0  # seconds and megabytes; it takes more where there is more
# Beyond any of these, the tables and figures are too much for a login node.
_LIGHT_RESULTS, _LIGHT_GROUPS, _LIGHT_BYTES = 50_000, 60, 3e8


def _size(study: Study) -> tuple[int, float]:
    disk = sum(estimates.disk_bytes(spec, grid) for spec, grid in study.work)
    return sum(grid.total for _, grid in study.work), disk


def _of_report(study: Study) -> tuple[float, float]:
    """Seconds and megabytes, for any stage from aggregation on."""
    results, disk = _size(study)
    return 20 + 0.3 * len(study.groups) + disk / 5e7, 400 + 5e-4 * results


def _is_heavy(study: Study) -> bool:
    results, disk = _size(study)
    return results > _LIGHT_RESULTS or len(study.groups) > _LIGHT_GROUPS or disk > _LIGHT_BYTES


class Placement:
    def __init__(self, settings: Jobs, study: Study | None, job: Callable[[Any], Job]) -> None:
        """A Snakemake that another has started for one job has no study."""
        self._settings, self._study, self._job = settings, study, job
        self._needs: dict[tuple[str, ...], Needs] = {}
        self._local, self._supervised = True, False
        given = settings.max_memory_gb
        self._most_mb = math.inf if given == "auto" else 1e3 * given

    def arrange(self, snakemake: Invocation, pending: Sequence[Job]) -> None:
        """Once the executor is known. Other uses of Slurm than ours are left to its plugin."""
        self._local, self._supervised = snakemake.is_local(), snakemake.submits_singly_to_slurm()
        if snakemake.runs_jobs():
            late_files.announce(snakemake.latency_wait())
        if self._study is None:
            return
        light = ["compile", *_REPORTS]
        if self._supervised:
            small = [rule for rule in _REPORTS if rule not in output_files.OPTIONAL]
            light = [] if _is_heavy(self._study) else small
        snakemake.keep_local(light)
        for resource, variable in SITE_VARIABLES.items():
            for rule in _RULES if variable in os.environ else []:
                if rule != "train_on_gpu" or resource not in snakemake.overridden_resources(rule):
                    snakemake.set_resource(rule, resource, os.environ[variable])
        for rule in _RULES:  # where a site wants memory asked for by the core, ours is too
            given = snakemake.overridden_resources(rule)
            if snakemake.has_resource(rule, _PER_CORE) and _PER_CORE not in given:
                snakemake.set_resource(rule, _PER_CORE, None if "mem" in given else self._per_core)
        if self._local:
            snakemake.share("mem_mb", int(min(self._most_mb, total_memory() / 1e6)))
        if self._local and snakemake.runs_jobs() and pending and self._settings.device == "cuda":
            with contextlib.suppress(QsweepError):  # `require_room` says what is missing
                snakemake.share("gpu", len(gpu_jobs.visible()))

    def require_room(self, pending: Sequence[Job]) -> None:
        """Refuse what cannot fit where it is to run."""
        if self._local and self._settings.max_memory_gb == "auto":
            largest = max((job.memory_bytes for job in pending), default=0.0)
            require_memory(estimates.WORKER_BYTES + largest, "the largest run")
        if pending and self._settings.device == "cuda":
            self._require_gpus(max(job.gpu_bytes for job in pending))

    def begin(self, snakemake: Invocation) -> None:
        """Once there is a scheduler."""
        if self._supervised:
            from qsweep.workflow.slurm.executor import supervise

            supervise(snakemake.workflow, _RULES, self.needs)

    def _require_gpus(self, largest: float) -> None:
        gpu_jobs.require_pytorch()
        for gpu in gpu_jobs.visible() if self._local else []:
            if self._settings.max_gpu_memory_gb == "auto":
                gpu.require_memory(largest, "the largest run")

    @functools.cached_property
    def _report(self) -> tuple[float, float]:
        return _of_report(self._study) if self._study else (0.0, 0.0)

    def needs(self, rule: str, wildcards: Any) -> Needs:
        key = (rule, *wildcards)
        if key not in self._needs:
            if rule in _TRAINING:
                job, name = self._job(wildcards), f"job {wildcards.job}"
                amounts = job.seconds, (estimates.WORKER_BYTES + job.memory_bytes) / 1e6
            else:
                name, amounts = f"rule {rule}", _COMPILING if rule == "compile" else self._report
            caps: dict[str, Any] = {
                "most_minutes": self._settings.max_minutes,
                "most_mb": self._most_mb,
            }
            self._needs[key] = Needs(name, *amounts, **caps)
        return self._needs[key]

    def megabytes(self, wildcards: Any, rulename: str) -> int:
        """Local jobs share one total, so they claim only what they are expected to use."""
        own = self.needs(rulename, wildcards)
        return int(min(own.least_mb, self._most_mb)) if self._local else own.megabytes

    def _per_core(self, wildcards: Any, rulename: str, threads: int) -> int:
        return math.ceil(self.megabytes(wildcards, rulename) / threads)

    def minutes(self, wildcards: Any, rulename: str, attempt: int) -> int:
        own = self.needs(rulename, wildcards)
        if not self._supervised:  # then nothing tells why an attempt failed
            own.doublings = min(attempt - 1, 20)
        return own.minutes
