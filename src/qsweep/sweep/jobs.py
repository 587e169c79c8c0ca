"""Packing the work that is left into jobs of about equal cost, and the file that lists them."""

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

from qsweep._util import late_files
from qsweep._util.errors import QsweepError
from qsweep._util.machine import is_big, total_memory
from qsweep.engines.choice import choose
from qsweep.engines.recording import Recording, check_size
from qsweep.store.identity import RunSpec
from qsweep.store.run_grid import Grid
from qsweep.store.study import Study
from qsweep.sweep import gpu_jobs, staging
from qsweep.sweep.config import Config, Jobs
from qsweep.sweep.costs import estimates
from qsweep.sweep.grid import resolve

log = logging.getLogger("qsweep")

MAX_JOBS = 4000
# Starting a worker takes about a second, so a shorter job than this is mostly overhead.
SHORTEST_SECONDS = 2.0
_LARGEST_GPU_GB = 300.0  # where it is not known which will run a job
_WINDOW = 2**17  # results that are packed at once


Work = Sequence[tuple[RunSpec, Grid]]


@dataclass
class Job:
    parts: list[tuple[RunSpec, Grid]] = field(default_factory=list)
    seconds: float = 0.0
    memory_bytes: float = 0.0
    threads: int = 1
    checkpoint_seconds: float = 30.0
    gpu_bytes: float = 0.0  # 0 for a job that uses no GPU
    code: str | None = None  # the store's copy of the plugins

    @classmethod
    def under(cls, config: Config) -> "Job":
        seconds, code = config.jobs.checkpoint_seconds, staging.code_name(config.code)
        return cls(checkpoint_seconds=seconds, code=code)


def kernels_of(spec: RunSpec) -> tuple[str, ...]:
    """Return the names of the sets of kernels that these runs use. Certificates use none.

    Args:
        subject: The settings of the runs.
    """
    return choose(spec.ensemble, spec.training).kernels if spec.training else ()


def _host_bytes(spec: RunSpec, n: int, recording: Recording, settings: Jobs, gpu: bool) -> float:
    if not gpu:
        return estimates.memory_bytes(spec, n, recording)
    return estimates.gpu_host_bytes(spec, n, settings.threads) + estimates.saving_bytes(
        spec, recording
    )


def _refuse_over(limit_gb: float, needed: float, spec: RunSpec, n: int, gpu: bool) -> None:
    if needed / 1e9 > limit_gb:
        ensemble = spec.ensemble
        what = f"a run with n = {n}" if spec.training else "a certificate"
        remedy = "" if spec.training else "set certify: false, or "
        kind, key = ("a GPU's memory", "max_gpu_memory_gb") if gpu else ("memory", "max_memory_gb")
        raise QsweepError(
            f"{what} at d = {ensemble.d}, m_star = {ensemble.m_star} needs about "
            f"{needed / 1e9:,.1f} GB of {kind}, over the limit of {limit_gb:,.1f} GB; "
            f"{remedy}raise jobs.{key} if the machine that runs it has more"
        )


def _gpu_limit(settings: Jobs) -> float:
    if settings.max_gpu_memory_gb != "auto":
        return settings.max_gpu_memory_gb
    if not shutil.which("sbatch"):
        with contextlib.suppress(QsweepError):  # a study can be planned where it cannot run
            return min(device.total_memory() for device in gpu_jobs.visible()) / 1e9
    return _LARGEST_GPU_GB


def check_study_memory(study: Study, settings: Jobs) -> None:
    limit = settings.max_memory_gb
    if limit == "auto":
        limit = 1000.0 if shutil.which("sbatch") else total_memory() / 1e9
    for gpu, work in _by_device(study.work, settings).items():
        gpu_limit = _gpu_limit(settings) if gpu else math.inf
        for spec, grid in work:
            n = int(grid.sizes[-1])
            check_size(estimates.recorded_bytes(spec, grid.recording), spec.ensemble.d)
            if gpu:
                _refuse_over(gpu_limit, estimates.gpu_bytes(spec, n), spec, n, gpu=True)
            needed = _host_bytes(spec, n, grid.recording, settings, gpu) + estimates.WORKER_BYTES
            _refuse_over(limit, needed, spec, n, gpu=False)


def checked_study(config: Config) -> Study:
    study, notes = resolve(config)
    check_study_memory(study, config.jobs)
    for note in notes:
        log.warning("Note: %s", note)
    return study


def _by_device(work: Work, settings: Jobs) -> Mapping[bool, Work]:
    """The work, by whether it runs on a GPU."""
    if settings.device == "cpu":
        return {False: work}
    shares: dict[bool, list[tuple[RunSpec, Grid]]] = {}
    for spec, grid in work:
        taken = estimates.goes_to_gpu(spec, grid.sizes)[grid.columns()]
        for gpu in np.unique(taken).tolist():
            part = grid.part(taken == gpu)
            share = grid if part is grid else Grid.of_pairs(*part.pairs(), grid.recording)
            shares.setdefault(gpu, []).append((spec, share))
    return shares


def _job_count(total: float, settings: Jobs, cores: int) -> int:
    if settings.minutes != "auto":
        return math.ceil(min(total / (60 * settings.minutes), MAX_JOBS))
    count = math.ceil(min(total / min(max(total / 300, 60.0), 3600.0), MAX_JOBS))
    whole_rounds = math.ceil(count / cores) * cores  # so that no core idles at the end
    return max(count, min(whole_rounds, int(total / SHORTEST_SECONDS), MAX_JOBS))


def pack(pending: Work, config: Config, cores: int) -> list[Job]:
    """Jobs for the CPU, and jobs for a GPU. A card takes seconds to start, so none is cut short."""
    shares = _by_device(pending, config.jobs)
    return [job for gpu in shares for job in _cut(shares[gpu], config, 1 if gpu else cores, gpu)]


def _cut(pending: Work, config: Config, cores: int, gpu: bool) -> list[Job]:
    """Cut the work, seed by seed, into consecutive jobs. A run longer than a job gets its own."""
    settings = config.jobs
    costs = [
        estimates.gpu_seconds(spec, grid.sizes, drawers=settings.threads)
        if gpu
        else estimates.seconds(spec, grid.sizes, grid.recording)
        for spec, grid in pending
    ]
    total = sum(float(g.counts() @ c) for (_, g), c in zip(pending, costs, strict=True))
    count = max(1, _job_count(total, settings, cores))
    jobs: dict[int, Job] = {}
    before, blank = 0.0, Job.under(config)
    for (spec, grid), by_size in zip(pending, costs, strict=True):
        for window in grid.windows(_WINDOW):
            columns = window.columns()
            each = by_size[columns]
            middles = before + np.cumsum(each) - each / 2
            before += each.sum()
            first, last = (min(int(middles[k] / total * count), count - 1) for k in (0, -1))
            cuts = middles.searchsorted(np.arange(first + 1, last + 1) * (total / count))
            for number, ends in enumerate(itertools.pairwise([0, *cuts, len(each)]), first):
                if ends[0] < ends[1]:
                    job, own = jobs.setdefault(number, replace(blank, parts=[])), slice(*ends)
                    largest = int(grid.sizes[columns[own].max()])
                    job.parts.append((spec, window.part(own)))
                    job.seconds += float(each[own].sum())
                    memory = _host_bytes(spec, largest, grid.recording, settings, gpu)
                    job.memory_bytes = max(job.memory_bytes, memory)
                    if gpu:  # one core drives the card, and the others draw
                        job.gpu_bytes = max(job.gpu_bytes, estimates.gpu_bytes(spec, largest))
                        job.threads = max(job.threads, 1 + settings.threads * bool(spec.training))
                    elif is_big(largest, spec.ensemble.d):
                        job.threads = settings.threads
    return list(jobs.values())


def done_files(folder: Path, jobs: Sequence[Job]) -> list[Path]:
    """What the rules `train` and `train_on_gpu` leave, for the plan in this folder."""
    return [
        folder / f"{number}{'.gpu' * bool(job.gpu_bytes)}.done"
        for number, job in enumerate(jobs, 1)
    ]


def write_plan(path: Path, jobs: Sequence[Job]) -> None:
    """A zip, so that a worker reads only its own job. Jobs are numbered from 1."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as plan:
        for number, job in enumerate(jobs, 1):
            parts = [
                (s.settings(), grid.pairs(), grid.recording.to_dict()) for s, grid in job.parts
            ]
            plan.writestr(f"{number}.json", json.dumps(vars(job) | {"parts": parts}))


def read_job(path: Path, number: int) -> tuple[Job, int]:
    """One job, and how many the plan has."""
    late_files.wait_for(path)
    with zipfile.ZipFile(path) as plan:
        saved, count = json.loads(plan.read(f"{number}.json")), len(plan.infolist())
    parts = [
        (RunSpec.from_settings(named), Grid.of_pairs(seeds, sizes, Recording.from_dict(recording)))
        for named, (seeds, sizes), recording in saved["parts"]
    ]
    return Job(**saved | {"parts": parts}), count
