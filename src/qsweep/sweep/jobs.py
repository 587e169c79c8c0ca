"""Packing pending runs and certificates into jobs of about equal estimated time.

The module also refuses studies that would exceed the memory limits, and writes and reads the plan
file, from which each worker takes its job.
"""

import contextlib
import itertools
import json
import logging
import math
import shutil
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from qsweep._util import file_latency
from qsweep._util.cores_and_memory import is_big, total_memory
from qsweep._util.errors import QsweepError
from qsweep.engines.recording_settings import Recording, check_size
from qsweep.engines.solver_choice import choose
from qsweep.store.run_identity import RunSpec
from qsweep.store.seed_and_size_sets import Grid
from qsweep.store.study_definition import Study
from qsweep.sweep import gpu_jobs, plugin_staging
from qsweep.sweep.config import Config, Jobs
from qsweep.sweep.costs import estimates
from qsweep.sweep.grid import resolve

log = logging.getLogger("qsweep")

# The most jobs that one device's work is cut into. This is a heuristic: more jobs would be shorter,
# but Snakemake and Slurm spend time on each.
MAX_JOBS = 4000
# Starting a worker takes about a second, so a shorter job than this is mostly overhead.
SHORTEST_SECONDS = 2.0
# The GPU memory that is assumed where the GPU that will run a job is unknown.
_LARGEST_GPU_GB = 300.0
# How many runs are assigned to jobs at a time, which bounds the size of the temporary arrays.
_PACKING_WINDOW = 2**17


# Runs and certificates to compute: each run spec, with its grid of (seed, n) pairs.
Work = Sequence[tuple[RunSpec, Grid]]


@dataclass
class Job:
    """The runs and certificates that one worker process computes, and the resources they need.

    Attributes:
        parts: Each run spec, with the grid of (seed, n) pairs to compute for it.
        seconds: The estimated running time.
        memory_bytes: The estimated peak host memory, beyond that of an idle worker.
        threads: The number of cores to ask for.
        checkpoint_seconds: How often the worker saves its work.
        gpu_bytes: The estimated peak GPU memory, or 0 for a job that uses no GPU.
        code: The path within the store of the zipped plugin files, or None if there are none.
    """

    parts: list[tuple[RunSpec, Grid]] = field(default_factory=list)
    seconds: float = 0.0
    memory_bytes: float = 0.0
    threads: int = 1
    checkpoint_seconds: float = 30.0
    gpu_bytes: float = 0.0
    code: str | None = None

    @classmethod
    def empty_for(cls, config: Config) -> "Job":
        """Return a job with no work yet, and the config's checkpoint interval and plugin files."""
        seconds, code = config.jobs.checkpoint_seconds, plugin_staging.code_name(config.code)
        return cls(checkpoint_seconds=seconds, code=code)


def kernels_of(spec: RunSpec) -> tuple[str, ...]:
    """Return the names of the sets of compiled kernels that the runs of a run spec use.

    Certificates use no kernels.
    """
    return choose(spec.ensemble, spec.training).kernels if spec.training else ()


def _host_bytes(spec: RunSpec, n: int, recording: Recording, settings: Jobs, gpu: bool) -> float:
    """Return the estimated peak host memory of one run or certificate, on a GPU or the CPU."""
    if not gpu:
        return estimates.memory_bytes(spec, n, recording)
    return estimates.gpu_host_bytes(spec, n, settings.threads) + estimates.saving_bytes(
        spec, recording
    )


def _refuse_over(limit_gb: float, needed_bytes: float, spec: RunSpec, n: int, gpu: bool) -> None:
    """Raise QsweepError if a run or a certificate needs more memory than `limit_gb` gigabytes.

    `spec` and `n` name the work in the message, and `gpu` says whether GPU memory is meant.
    """
    if needed_bytes / 1e9 > limit_gb:
        ensemble = spec.ensemble
        what = f"a run with n = {n}" if spec.training else "a certificate"
        remedy = "" if spec.training else "set certify: false, or "
        kind, key = ("a GPU's memory", "max_gpu_memory_gb") if gpu else ("memory", "max_memory_gb")
        raise QsweepError(
            f"{what} at d = {ensemble.d}, m_star = {ensemble.m_star} needs about "
            f"{needed_bytes / 1e9:,.1f} GB of {kind}, over the limit of {limit_gb:,.1f} GB; "
            f"{remedy}raise jobs.{key} if the machine that runs it has more"
        )


def _gpu_limit_gb(settings: Jobs) -> float:
    """Return the most GPU memory, in GB, that a run may need.

    Unless `jobs.max_gpu_memory_gb` is set, this is the memory of this machine's smallest GPU, or a
    generous default on a Slurm cluster or a machine with no GPU.
    """
    if settings.max_gpu_memory_gb != "auto":
        return settings.max_gpu_memory_gb
    if not shutil.which("sbatch"):
        with contextlib.suppress(QsweepError):  # a study can be planned where it cannot run
            return min(device.total_memory() for device in gpu_jobs.visible()) / 1e9
    return _LARGEST_GPU_GB


def check_study_memory(study: Study, settings: Jobs) -> None:
    """Raise QsweepError if any run or certificate is estimated to exceed a memory limit.

    The limits are those on host memory and GPU memory in `settings`, and that on the size of one
    run's recording. Under `auto`, the host's limit is this machine's memory, or 1,000 GB where
    Slurm is installed, since the size of the compute nodes is unknown here.
    """
    limit = settings.max_memory_gb
    if limit == "auto":
        limit = 1000.0 if shutil.which("sbatch") else total_memory() / 1e9
    for gpu, work in _split_by_device(study.work, settings).items():
        gpu_limit = _gpu_limit_gb(settings) if gpu else math.inf
        for spec, grid in work:
            n = int(grid.sizes[-1])
            check_size(estimates.recorded_bytes(spec, grid.recording), spec.ensemble.d)
            if gpu:
                _refuse_over(gpu_limit, estimates.gpu_bytes(spec, n), spec, n, gpu=True)
            needed = _host_bytes(spec, n, grid.recording, settings, gpu) + estimates.WORKER_BYTES
            _refuse_over(limit, needed, spec, n, gpu=False)


def checked_study(config: Config) -> Study:
    """Return the study that a config describes, after checking its memory and logging its notes."""
    study, notes = resolve(config)
    check_study_memory(study, config.jobs)
    for note in notes:
        log.warning("Note: %s", note)
    return study


def _split_by_device(work: Work, settings: Jobs) -> Mapping[bool, Work]:
    """Split the work into a mapping with the GPU's share under True and the CPU's under False."""
    if settings.device == "cpu":
        return {False: work}
    by_device: dict[bool, list[tuple[RunSpec, Grid]]] = {}
    for spec, grid in work:
        on_gpu = estimates.goes_to_gpu(spec, grid.sizes)[grid.columns()]
        for gpu in np.unique(on_gpu).tolist():
            part = grid.part(on_gpu == gpu)
            device_grid = grid if part is grid else Grid.of_pairs(*part.pairs(), grid.recording)
            by_device.setdefault(gpu, []).append((spec, device_grid))
    return by_device


def _job_count(total_seconds: float, settings: Jobs, cores: int) -> int:
    """Return how many jobs to cut `total_seconds` of estimated work into.

    Under `jobs.minutes: auto`, a job takes 1/300 of the work, but between a minute and an hour. The
    count is then rounded up to a multiple of `cores`, as far as no job becomes too short.
    """
    if settings.minutes != "auto":
        return math.ceil(min(total_seconds / (60 * settings.minutes), MAX_JOBS))
    count = math.ceil(min(total_seconds / min(max(total_seconds / 300, 60.0), 3600.0), MAX_JOBS))
    whole_rounds = math.ceil(count / cores) * cores  # so that no core idles at the end
    return max(count, min(whole_rounds, int(total_seconds / SHORTEST_SECONDS), MAX_JOBS))


def pack(pending: Work, config: Config, cores: int) -> list[Job]:
    """Pack the pending work into jobs of about equal estimated time, each for the CPU or a GPU.

    The CPU's work may be cut into shorter jobs to keep all `cores` busy. The GPU's work is not,
    because a job takes seconds to start using a GPU.
    """
    by_device = _split_by_device(pending, config.jobs)
    return [
        job
        for gpu in by_device
        for job in _cut_into_jobs(by_device[gpu], config, 1 if gpu else cores, gpu)
    ]


def _cut_into_jobs(pending: Work, config: Config, cores: int, gpu: bool) -> list[Job]:
    """Cut one device's work, in order of run spec and seed, into jobs of about equal time.

    The runs' estimated times are laid end to end, and the total is divided into equal intervals.
    Each run joins the job of the interval that holds its midpoint, so a run that is much longer
    than an interval gets a job of its own.
    """
    settings = config.jobs
    costs = [
        estimates.gpu_seconds(spec, grid.sizes, drawers=settings.threads)
        if gpu
        else estimates.seconds(spec, grid.sizes, grid.recording)
        for spec, grid in pending
    ]
    total = sum(float(grid.counts() @ cost) for (_, grid), cost in zip(pending, costs, strict=True))
    count = max(1, _job_count(total, settings, cores))
    jobs: dict[int, Job] = {}
    elapsed, empty_job = 0.0, Job.empty_for(config)
    for (spec, grid), seconds_by_size in zip(pending, costs, strict=True):
        for window in grid.windows(_PACKING_WINDOW):
            columns = window.columns()
            run_seconds = seconds_by_size[columns]
            midpoints = elapsed + np.cumsum(run_seconds) - run_seconds / 2
            elapsed += run_seconds.sum()
            first, last = (min(int(midpoints[k] / total * count), count - 1) for k in (0, -1))
            cuts = midpoints.searchsorted(np.arange(first + 1, last + 1) * (total / count))
            for number, bounds in enumerate(
                itertools.pairwise([0, *cuts, len(run_seconds)]), first
            ):
                if bounds[0] < bounds[1]:
                    job, chunk = (
                        jobs.setdefault(number, replace(empty_job, parts=[])),
                        slice(*bounds),
                    )
                    largest = int(grid.sizes[columns[chunk].max()])
                    job.parts.append((spec, window.part(chunk)))
                    job.seconds += float(run_seconds[chunk].sum())
                    memory = _host_bytes(spec, largest, grid.recording, settings, gpu)
                    job.memory_bytes = max(job.memory_bytes, memory)
                    if gpu:  # one core drives the GPU, and the others draw instances
                        job.gpu_bytes = max(job.gpu_bytes, estimates.gpu_bytes(spec, largest))
                        job.threads = max(job.threads, 1 + settings.threads * bool(spec.training))
                    elif is_big(largest, spec.ensemble.d):
                        job.threads = settings.threads
    return list(jobs.values())


def done_files(folder: Path, jobs: Sequence[Job]) -> list[Path]:
    """Return the path in `folder` of the marker file that each job leaves when it has finished.

    The markers are the outputs of the Snakemake rules `train` and `train_on_gpu`.
    """
    return [
        folder / f"{number}{'.gpu' * bool(job.gpu_bytes)}.done"
        for number, job in enumerate(jobs, 1)
    ]


def write_plan(path: Path, jobs: Sequence[Job]) -> None:
    """Write the jobs to a plan file: a zip with one JSON file for each job, numbered from 1.

    A zip lets each worker read its own job without parsing the others.
    """
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as plan:
        for number, job in enumerate(jobs, 1):
            parts = [
                (spec.settings(), grid.pairs(), grid.recording.to_dict())
                for spec, grid in job.parts
            ]
            plan.writestr(f"{number}.json", json.dumps(vars(job) | {"parts": parts}))


def read_job(path: Path, number: int) -> tuple[Job, int]:
    """Return the job with this number from a plan file, and the number of jobs in the plan."""
    file_latency.wait_for(path)
    with zipfile.ZipFile(path) as plan:
        saved, count = json.loads(plan.read(f"{number}.json")), len(plan.infolist())
    parts = [
        (
            RunSpec.from_settings(settings),
            Grid.of_pairs(seeds, sizes, Recording.from_dict(recording)),
        )
        for settings, (seeds, sizes), recording in saved["parts"]
    ]
    return Job(**saved | {"parts": parts}), count
