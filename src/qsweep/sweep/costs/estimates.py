"""Estimates of the time, memory and disk space that a run or a certificate needs.

CPU times are for one core of about 45 GFLOP/s, and GPU times are for an H100. A run spec with no
training settings stands for certificates, whose cost does not depend on the n that is passed. The
coefficients are heuristics. They affect how jobs are packed and what they ask for, but no result.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qsweep._util.array_types import Array
from qsweep._util.cores_and_memory import GPU_CERTIFICATE_MIN_N
from qsweep.engines import flop_counts, solver_choice
from qsweep.engines.flop_counts import typical_rate
from qsweep.engines.recording_settings import NOTHING, Recording, sample_bytes
from qsweep.engines.settings import Training
from qsweep.engines.solver_choice import real_model
from qsweep.model.complex_field import COMPLEX
from qsweep.model.model_settings import LEAST_TRACE, Ensemble
from qsweep.store.run_identity import RunSpec
from qsweep.store.seed_and_size_sets import Grid
from qsweep.sweep.costs import engine_costs, plugin_timing
from qsweep.theory.thresholds import expected_samples

WORKER_BYTES = 300e6  # the memory of an idle worker: Python with numba and pyarrow loaded
_PYTORCH_BYTES = 3e9  # the host memory that PyTorch takes with CUDA's libraries loaded
_DRAW_SECONDS = 1e-8  # the time to draw one random number on one core
_RECORDING_COPIES = 5  # how many copies of a run's recording are held while it is saved
_MAX_HESSIAN_PRODUCTS = 5000  # the most Hessian products counted for one recorded time
_MAX_SIZES = 200  # with more sample sizes than this, costs are interpolated


def _hessian_seconds(
    ensemble: Ensemble, training: Training, recording: Recording, n: Array
) -> Array:
    """Estimate the CPU seconds that a run spends recording the Hessian's eigenvalues, at each n.

    Each recorded time takes Hessian-vector products in proportion to the number of weights, up to a
    cap at which the lowest eigenvalues are taken to have converged. The result is 0 if `hessian` is
    not recorded.
    """
    if "hessian" not in recording.record:
        return np.zeros(len(n))
    final_times, rate = (
        engine_costs.final_times(ensemble, training, n),
        typical_rate(ensemble, training),
    )
    samples = recording.samples(final_times, rate).mean(axis=1) if training.max_steps != 0 else 1.0
    products = min(100 + 2 * ensemble.width * ensemble.d, _MAX_HESSIAN_PRODUCTS)
    return samples * products * (3e-5 + n * ensemble.columns * (1e-9 + 1e-10 * ensemble.width))


def _real_work(spec: RunSpec, n: Any) -> tuple[Ensemble, Any]:
    """Return the real model, and its number of samples, that stand in for a run's in the formulas.

    For a complex run, those are its pairs of rows, which is an upper bound if it has single rows.
    """
    return real_model(spec.ensemble, None), n * (1 + (spec.ensemble.field == COMPLEX))


def seconds(spec: RunSpec, sizes: ArrayLike, recording: Recording = NOTHING) -> Array:
    """Estimate the CPU seconds of one run or certificate at each of the rising sample `sizes`.

    `recording` says what the run records, which may add to its time.
    """
    n, ensemble, training = np.asarray(sizes, dtype=float), spec.ensemble, spec.training
    if len(n) > _MAX_SIZES:
        knots = n[np.linspace(0, len(n) - 1, _MAX_SIZES).astype(int)]
        return np.interp(n, knots, seconds(spec, knots, recording))
    if training is not None:
        hessian_seconds = _hessian_seconds(ensemble, training, recording, n)
        if plugin_timing.is_timed(spec, recording):
            return plugin_timing.seconds(spec, recording, n) + hessian_seconds
        real, rows = _real_work(spec, n)
        one_start = engine_costs.ENGINE_COSTS[training.engine_kind].seconds(real, training, rows)
        return ensemble.starts * one_start + hessian_seconds
    d, size = real_model(ensemble, None).d, _certificate_samples(spec)
    return np.full(len(n), 2e-3 + 2e-4 * d + 4e-10 * size**3 + 1e-8 * size * d * d)


def total_seconds(spec: RunSpec, grid: Grid) -> float:
    """Estimate the CPU seconds of all the (seed, n) pairs of a grid together."""
    return float(grid.counts() @ seconds(spec, grid.sizes, grid.recording))


def recorded_bytes(spec: RunSpec, recording: Recording) -> float:
    """Return an upper bound on the bytes that one run records along its way."""
    training, real = spec.training, real_model(spec.ensemble, spec.training)
    d = real.d
    if training is None or not recording.record:
        return 0.0
    return recording.most_bytes(
        d, real.width, training.steps(d, typical_rate(spec.ensemble, training))
    )


def saving_bytes(spec: RunSpec, recording: Recording) -> float:
    """Estimate the bytes of memory that one run's recording takes while it is being saved."""
    return _RECORDING_COPIES * recorded_bytes(spec, recording)


def memory_bytes(spec: RunSpec, n: int, recording: Recording = NOTHING) -> float:
    """Estimate the peak bytes of one run or certificate on the CPU, beyond an idle worker's."""
    ensemble, n = _real_work(spec, n)
    if spec.training is not None:
        engine_bytes = engine_costs.ENGINE_COSTS[spec.training.engine_kind].memory(
            ensemble, spec.training, n
        )
        return engine_bytes + saving_bytes(spec, recording)
    return 8.0 * 6 * _certificate_samples(spec) ** 2


def disk_bytes(spec: RunSpec, grid: Grid) -> float:
    """Estimate the bytes of disk that a grid's results take, in the store and the tables."""
    ensemble, training, recording = spec.ensemble, spec.training, grid.recording
    if training is None:
        return 100.0 * grid.total
    size = (2300.0 + 16 * ensemble.d) * grid.total
    if recording.record:
        sampled_sizes = grid.sizes[:: 1 + len(grid.sizes) // _MAX_SIZES].astype(float)
        final_times = engine_costs.final_times(ensemble, training, sampled_sizes)
        samples = (
            recording.samples(final_times, typical_rate(ensemble, training)).mean() * grid.total
        )
        in_store, in_table = (
            sample_bytes(names, ensemble.d, ensemble.width)
            for names in (recording.kept, recording.names)
        )
        size += samples * (in_store + in_table)
    return size


def _certificate_samples(spec: RunSpec) -> float:
    """Return the number of samples that a certificate works on: the expected threshold size."""
    real = real_model(spec.ensemble, None)
    return expected_samples(real.d, real.m_star) + real.d * (spec.criterion == LEAST_TRACE)


def goes_to_gpu(spec: RunSpec, sizes: ArrayLike) -> NDArray[np.bool_]:
    """Return, for each sample size, whether the work runs on a GPU under `jobs.device: cuda`."""
    n, ensemble, training = np.asarray(sizes, float), spec.ensemble, spec.training
    if training is None:
        return np.full(n.shape, _certificate_samples(spec) >= GPU_CERTIFICATE_MIN_N)
    return solver_choice.goes_to_gpu(ensemble, training, n)


def gpu_seconds(spec: RunSpec, sizes: ArrayLike, drawers: int) -> Array:
    """Estimate the seconds of one run or certificate in a GPU job, at each sample size.

    Each seed's samples are drawn once, at the largest size, by one of `drawers` CPU threads. The
    run at that size takes at least as long as the GPU has to wait for those threads.
    """
    n, ensemble, training = np.asarray(sizes, float), spec.ensemble, spec.training
    if training is None:
        size, d = _certificate_samples(spec), ensemble.d
        return np.full(len(n), 0.5 + 2e-3 * d + 3e-12 * size**3 + 1e-10 * size * d * d)
    drawing = _DRAW_SECONDS * n * ensemble.columns / drawers
    return np.maximum(engine_costs.gpu_seconds(ensemble, training, n), drawing * (n == n.max()))


def gpu_bytes(spec: RunSpec, n: int) -> float:
    """Estimate the peak GPU memory, in bytes, of one run on n samples or of one certificate."""
    if spec.training is None:
        return 1e9 + 8.0 * 8 * _certificate_samples(spec) ** 2
    return flop_counts.gpu_bytes(spec.ensemble, n)


def gpu_host_bytes(spec: RunSpec, n: int, drawers: int) -> float:
    """Estimate the peak host memory, in bytes, of one run or certificate in a GPU job.

    It covers PyTorch, the samples in use, those that `drawers` threads are drawing ahead, and some
    d × d matrices.
    """
    ensemble = spec.ensemble
    if spec.training is None:
        return (
            _PYTORCH_BYTES + 8.0 * (3 * _certificate_samples(spec) + 10 * ensemble.d) * ensemble.d
        )
    copies = 1 + drawers * (1 if ensemble.inputs == "gaussian" else 2)
    return _PYTORCH_BYTES + 8.0 * (copies * n * ensemble.columns + 80 * ensemble.d**2)
