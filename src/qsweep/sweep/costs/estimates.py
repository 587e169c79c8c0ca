"""What a run or a certificate is expected to cost, on one core of about 45 GFLOP/s."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qsweep._util.array_types import Array
from qsweep._util.machine import CERTIFICATES_FROM
from qsweep.engines import choice, flop_counts
from qsweep.engines.flop_counts import typical_rate
from qsweep.engines.recording import NOTHING, Recording, sample_bytes
from qsweep.engines.settings import Training
from qsweep.model.model_settings import Ensemble
from qsweep.store.identity import RunSpec
from qsweep.store.run_grid import Grid
from qsweep.sweep.costs import engine_costs, plugin_timing
from qsweep.theory.thresholds import expected_samples

WORKER_BYTES = 300e6  # Python with numba and pyarrow loaded
_PYTORCH_BYTES = 3e9  # of the host's memory, with CUDA's libraries loaded
_DRAW_SECONDS = 1e-8  # of a number, on one core
_COPIES = 5  # of what a run recorded, on its way into a file
_MOST_PRODUCTS = 5000  # for one sample of the Hessian
_MOST_SIZES = 200  # beyond which costs are interpolated


def _hessian_seconds(
    ensemble: Ensemble, training: Training, recording: Recording, n: Array
) -> Array:
    """A product for each weight or, for many, as many as the lowest eigenvalues take to settle."""
    if "hessian" not in recording.record:
        return np.zeros(len(n))
    ends, rate = engine_costs.final_times(ensemble, training, n), typical_rate(ensemble, training)
    samples = recording.samples(ends, rate).mean(axis=1) if training.max_steps != 0 else 1.0
    products = min(100 + 2 * ensemble.width * ensemble.d, _MOST_PRODUCTS)
    return samples * products * (3e-5 + n * ensemble.columns * (1e-9 + 1e-10 * ensemble.width))


def seconds(spec: RunSpec, sizes: ArrayLike, recording: Recording = NOTHING) -> Array:
    """CPU time for one seed at each of these rising sample sizes."""
    n, ensemble, training = np.asarray(sizes, dtype=float), spec.ensemble, spec.training
    if len(n) > _MOST_SIZES:
        some = n[np.linspace(0, len(n) - 1, _MOST_SIZES).astype(int)]
        return np.interp(n, some, seconds(spec, some, recording))
    if training is not None:
        more = _hessian_seconds(ensemble, training, recording, n)
        if plugin_timing.is_timed(spec, recording):
            return plugin_timing.seconds(spec, recording, n) + more
        return (
            ensemble.starts
            * engine_costs.ENGINE_COSTS[training.engine_kind].seconds(ensemble, training, n)
            + more
        )
    d, size = ensemble.d, expected_samples(ensemble.d, ensemble.m_star)
    return np.full(len(n), 2e-3 + 2e-4 * d + 4e-10 * size**3 + 1e-8 * size * d * d)


def total_seconds(spec: RunSpec, grid: Grid) -> float:
    return float(grid.counts() @ seconds(spec, grid.sizes, grid.recording))


def recorded_bytes(spec: RunSpec, recording: Recording) -> float:
    """The most that one run records."""
    training, d = spec.training, spec.ensemble.d
    if training is None or not recording.record:
        return 0.0
    return recording.most_bytes(
        d, spec.ensemble.width, training.steps(d, typical_rate(spec.ensemble, training))
    )


def saving_bytes(spec: RunSpec, recording: Recording) -> float:
    return _COPIES * recorded_bytes(spec, recording)


def memory_bytes(spec: RunSpec, n: int, recording: Recording = NOTHING) -> float:
    """Peak memory of one run or certificate, beyond the worker's own."""
    ensemble = spec.ensemble
    if spec.training is not None:
        own = engine_costs.ENGINE_COSTS[spec.training.engine_kind].memory(
            ensemble, spec.training, n
        )
        return own + saving_bytes(spec, recording)
    return 8.0 * 6 * expected_samples(ensemble.d, ensemble.m_star) ** 2


def disk_bytes(spec: RunSpec, grid: Grid) -> float:
    """The grid's share of the store and the tables."""
    ensemble, training, recording = spec.ensemble, spec.training, grid.recording
    if training is None:
        return 100.0 * grid.total
    size = (2300.0 + 16 * ensemble.d) * grid.total
    if recording.record:
        some = grid.sizes[:: 1 + len(grid.sizes) // _MOST_SIZES].astype(float)
        ends = engine_costs.final_times(ensemble, training, some)
        samples = recording.samples(ends, typical_rate(ensemble, training)).mean() * grid.total
        stored, shown = (
            sample_bytes(names, ensemble.d, ensemble.width)
            for names in (recording.kept, recording.names)
        )
        size += samples * (stored + shown)
    return size


def _certificate_samples(spec: RunSpec) -> float:
    """Those of a certificate at the threshold."""
    return expected_samples(spec.ensemble.d, spec.ensemble.m_star)


def goes_to_gpu(spec: RunSpec, sizes: ArrayLike) -> NDArray[np.bool_]:
    """At which of these sample sizes a card does the work."""
    n, ensemble, training = np.asarray(sizes, float), spec.ensemble, spec.training
    if training is None:
        return np.full(n.shape, _certificate_samples(spec) >= CERTIFICATES_FROM)
    return choice.goes_to_gpu(ensemble, training, n)


def gpu_seconds(spec: RunSpec, sizes: ArrayLike, drawers: int) -> Array:
    """For one seed on an H100, which may have to wait for the threads that draw its samples."""
    n, ensemble, training = np.asarray(sizes, float), spec.ensemble, spec.training
    if training is None:
        size, d = _certificate_samples(spec), ensemble.d
        return np.full(len(n), 0.5 + 2e-3 * d + 3e-12 * size**3 + 1e-10 * size * d * d)
    drawing = _DRAW_SECONDS * n * ensemble.columns / drawers
    return np.maximum(engine_costs.gpu_seconds(ensemble, training, n), drawing * (n == n.max()))


def gpu_bytes(spec: RunSpec, n: int) -> float:
    """On the card."""
    if spec.training is None:
        return 1e9 + 8.0 * 8 * _certificate_samples(spec) ** 2
    return flop_counts.gpu_bytes(spec.ensemble, n)


def gpu_host_bytes(spec: RunSpec, n: int, drawers: int) -> float:
    """The samples in use and those that are being drawn, and the student's few copies."""
    ensemble = spec.ensemble
    if spec.training is None:
        return (
            _PYTORCH_BYTES + 8.0 * (3 * _certificate_samples(spec) + 10 * ensemble.d) * ensemble.d
        )
    copies = 1 + drawers * (1 if ensemble.inputs == "gaussian" else 2)
    return _PYTORCH_BYTES + 8.0 * (copies * n * ensemble.columns + 80 * ensemble.d**2)
