"""What a run is expected to cost, on one core of about 45 GFLOP/s."""

from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np

from qsweep.model.losses import Array
from qsweep.model.settings import Ensemble
from qsweep.theory.thresholds import expected_samples

if TYPE_CHECKING:
    from qsweep.engines.settings import Training

_QUANTILES = np.array([NormalDist().inv_cdf((k + 0.5) / 40) for k in range(40)])


def _descent_steps(ensemble: Ensemble, training: "Training", n: Array) -> Array:
    """The mean number of steps until exact descent stops.

    Each seed has its own threshold n₀, spread about the expected one, and stops at a time
    that goes as (n/n₀ − 1)⁻² on either side of it.
    """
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


def _step_seconds(ensemble: Ensemble, n: Array) -> Array:
    return 3e-8 + 4 * n * ensemble.d * max(min(ensemble.width, ensemble.d), 4) / 40e9


def _unknowns(ensemble: Ensemble, n: Array) -> Array:
    """The size of the system that a leap solves."""
    d = ensemble.d
    return n if ensemble.inputs == "rademacher" else np.minimum(n, d * (d + 1) / 2)


def stepping_seconds(ensemble: Ensemble, training: "Training", n: Array) -> Array:
    return 6e-4 + _step_seconds(ensemble, n) * _descent_steps(ensemble, training, n)


def flow_seconds(ensemble: Ensemble, training: "Training", n: Array) -> Array:
    d, k = ensemble.d, _unknowns(ensemble, n)
    flops = k**3 / 3 + 24 * k * k + 72 * d**3 + np.where(k == n, 2 * k * k * d + 24 * n * d * d, 0)
    leaps = 45 * (6e-6 + flops / np.where(k < 200, 32e9, 30e9))
    return 7e-4 + np.where(k < n, (2 * n + k) * k * k / 20e9, 0) + leaps


def leaping_seconds(ensemble: Ensemble, training: "Training", n: Array) -> Array:
    transient = min(1500, training.budget(ensemble.d)) * _step_seconds(ensemble, n)
    return transient + flow_seconds(ensemble, training, n)


def stepping_bytes(ensemble: Ensemble, n: int) -> float:
    d = ensemble.d
    return 8 * (9.0 * n * d + 40 * d * d + 3 * (ensemble.m_star + ensemble.width) * d)


def flow_bytes(ensemble: Ensemble, n: int) -> float:
    k = float(_unknowns(ensemble, np.array([n / 1.15]))[0])
    return stepping_bytes(ensemble, n) + 8 * (n * n if k >= n / 1.15 else 5 * k * k + 3072 * k)
