"""What a run or a certificate is expected to cost, on one core of about 45 GFLOP/s."""

from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from qsweep.model.losses import Array
from qsweep.store.identity import Subject
from qsweep.sweep.study import Grid
from qsweep.theory.thresholds import expected_samples

WORKER_BYTES = 300e6  # Python with numba and pyarrow loaded
_QUANTILES = np.array([NormalDist().inv_cdf((k + 0.5) / 40) for k in range(40)])


def _descent_steps(subject: Subject, n: Array) -> Array:
    """The mean number of steps until exact descent stops.

    Each seed has its own threshold n₀, spread about the expected one, and stops at a time
    that goes as (n/n₀ − 1)⁻² on either side of it.
    """
    assert subject.training is not None
    ensemble, training = subject.ensemble, subject.training
    budget = float(training.budget(ensemble.d))
    if training.threshold == 0:
        return np.full(len(n), budget)
    centre, fill = expected_samples(ensemble.d, ensemble.m_star), ensemble.rank / ensemble.d
    spread = 0.65 * np.sqrt(centre * (1 - fill)) + 0.5
    excess = n[:, None] / np.maximum(centre + spread * _QUANTILES, 1) - 1
    tail = 3000 * min(1e-5 / training.threshold, 1e30) ** 0.5
    above = np.where(fill < 1, tail * ((1 - fill) ** 1.5 + 0.03), 100.0)
    times = np.where(excess > 0, above, 150.0) / (excess**2 + 1e-6)
    rate = training.learning_rate
    if isinstance(rate, str):  # about what `auto` chooses
        rate = 1 / (ensemble.d * (4 + 6 / ensemble.rank**0.5))
    return np.minimum(times / rate, budget).mean(axis=1)


def _unknowns(subject: Subject, n: Array) -> Array:
    """The size of the system that a leap solves."""
    d = subject.ensemble.d
    return n if subject.ensemble.inputs == "rademacher" else np.minimum(n, d * (d + 1) / 2)


def seconds(subject: Subject, sizes: ArrayLike) -> Array:
    """CPU time for one seed at each sample size."""
    n, d = np.asarray(sizes, dtype=float), subject.ensemble.d
    if subject.training is None:
        size = expected_samples(d, subject.ensemble.m_star)
        return np.full(len(n), 2e-3 + 2e-4 * d + 8e-10 * size**3 + 2.5e-8 * size * d * d)
    training = subject.training
    step = 3e-8 + 4 * n * d * max(min(subject.ensemble.width, d), 4) / 40e9
    if training.engine == "gd-exact":
        return 6e-4 + step * _descent_steps(subject, n)
    k = _unknowns(subject, n)
    flops = k**3 / 3 + 24 * k * k + 72 * d**3 + np.where(k == n, 2 * k * k * d + 24 * n * d * d, 0)
    leaps = 45 * (6e-6 + flops / np.where(k < 200, 32e9, 30e9))
    setup = 7e-4 + np.where(k < n, (2 * n + k) * k * k / 20e9, 0)
    transient = min(1500, training.budget(d)) if training.engine == "gd" else 0
    return setup + leaps + transient * step


def total_seconds(subject: Subject, grid: Grid) -> float:
    return float(grid.mask.sum(axis=0) @ seconds(subject, grid.sizes))


def memory_bytes(subject: Subject, n: int) -> float:
    """Peak memory of one run or certificate, beyond the worker's own."""
    ensemble = subject.ensemble
    d = ensemble.d
    if subject.training is None:
        return 8.0 * 8 * (1.2 * expected_samples(d, ensemble.m_star)) ** 2
    arrays = 9.0 * n * d + 40 * d * d + 3 * (ensemble.m_star + ensemble.width) * d
    if subject.training.engine == "gd-exact":
        return 8 * arrays
    k = float(_unknowns(subject, np.array([n / 1.15]))[0])
    return 8 * (arrays + (n * n if k >= n / 1.15 else 5 * k * k + 3072 * k))


def disk_bytes(subject: Subject) -> float:
    """One result's share of the store and the tables."""
    return 100.0 if subject.training is None else 2300.0 + 16 * subject.ensemble.d
