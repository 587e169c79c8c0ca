"""What a run or a certificate is expected to cost, on one core of about 45 GFLOP/s."""

import numpy as np
from numpy.typing import ArrayLike

from qsweep.engines.registry import ENGINES
from qsweep.model.losses import Array
from qsweep.store.identity import Subject
from qsweep.sweep.pairs import Grid
from qsweep.theory.thresholds import expected_samples

WORKER_BYTES = 300e6  # Python with numba and pyarrow loaded
_MOST_SIZES = 200  # beyond which costs are interpolated


def seconds(subject: Subject, sizes: ArrayLike) -> Array:
    """CPU time for one seed at each of these rising sample sizes."""
    n, ensemble, training = np.asarray(sizes, dtype=float), subject.ensemble, subject.training
    if len(n) > _MOST_SIZES:
        some = n[np.linspace(0, len(n) - 1, _MOST_SIZES).astype(int)]
        return np.interp(n, some, seconds(subject, some))
    if training is not None:
        return ensemble.starts * ENGINES[training.engine].seconds(ensemble, training, n)
    d, size = ensemble.d, expected_samples(ensemble.d, ensemble.m_star)
    return np.full(len(n), 2e-3 + 2e-4 * d + 8e-10 * size**3 + 2.5e-8 * size * d * d)


def total_seconds(subject: Subject, grid: Grid) -> float:
    return float(grid.counts() @ seconds(subject, grid.sizes))


def memory_bytes(subject: Subject, n: int) -> float:
    """Peak memory of one run or certificate, beyond the worker's own."""
    ensemble = subject.ensemble
    if subject.training is not None:
        return ENGINES[subject.training.engine].memory(ensemble, subject.training, n)
    return 8.0 * 8 * (1.2 * expected_samples(ensemble.d, ensemble.m_star)) ** 2


def disk_bytes(subject: Subject) -> float:
    """One result's share of the store and the tables."""
    return 100.0 if subject.training is None else 2300.0 + 16 * subject.ensemble.d
