"""What a run is expected to cost, on one core of about 45 GFLOP/s."""

from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.flop_counts import (
    FLOPS,
    GPU_LAUNCH_SECONDS,
    Size,
    has_few_units,
    typical_horizon,
    typical_rate,
)
from qsweep.engines.settings import Training
from qsweep.model.model_settings import Ensemble
from qsweep.model.sensing import OPERATORS
from qsweep.theory.thresholds import grid_centre

_QUANTILES = np.array([NormalDist().inv_cdf((k + 0.5) / 40) for k in range(40)])
_LEAPS = 45  # implicit steps in a run
Products = tuple[Array | float, Array | float]  # how many a run takes: rough ones, and exact ones


def final_times(ensemble: Ensemble, training: Training, n: Array) -> Array:
    """When runs stop, for a row of typical seeds at each n.

    Each seed has its own threshold n₀, spread about the expected one, and stops at a time
    that goes as (n/n₀ − 1)⁻² on either side of it.
    """
    end = typical_horizon(ensemble, training)
    if (size := Size.of(ensemble)).few_units and ensemble.width <= ensemble.rank:
        return np.full((len(n), 1), min(end, 2000 * ensemble.width / size.sharpness))  # no tail
    if training.weight_decay:
        return np.full((len(n), 1), min(end, 2000 / training.weight_decay))
    if training.threshold == 0:
        return np.full((len(n), 1), end)
    centre, fill = grid_centre(ensemble), ensemble.rank / ensemble.d
    spread = 0.65 * np.sqrt(centre * (1 - fill)) + 0.5
    excess = n[:, None] / np.maximum(centre + spread * _QUANTILES, 1) - 1
    tail = 3000 * min(1e-5 / training.threshold, 1e30) ** 0.5
    above = np.where(fill < 1, tail * ((1 - fill) ** 1.5 + 0.03), 100.0)
    return np.minimum(np.where(excess > 0, above, 150.0) / (excess**2 + 1e-6), end)


def _step_seconds(ensemble: Ensemble, n: Array) -> Array:
    size, m = Size.of(ensemble), ensemble.width
    flops = np.where(size.steps_by_entry(n, m), size.entry_step_flops, size.sample_step_flops(n, m))
    return 3e-8 + flops / 40e9


def stepping_seconds(ensemble: Ensemble, training: Training, n: Array) -> Array:
    steps = final_times(ensemble, training, n).mean(axis=1) / typical_rate(ensemble, training)
    return 6e-4 + _step_seconds(ensemble, n) * steps


def _thin_flow_seconds(ensemble: Ensemble, training: Training, n: Array, factored: Array) -> Array:
    """The solves are longest around the threshold. There a run may turn to `factored` steps."""
    size, times = Size.of(ensemble), final_times(ensemble, training, n)
    passes = size.stages(times).mean(axis=1)
    if ensemble.width > ensemble.rank and times.max() > 100:
        nearness = np.exp(-(((n / grid_centre(ensemble) - 0.8) / 0.3) ** 2))
        passes = passes + 200 * size.solving_passes(n, 0.3 * ensemble.width * size.d * nearness)
    return 0.03 + np.minimum(passes * size.pass_flops(n) / FLOPS, factored)


def flow_seconds(ensemble: Ensemble, training: Training, n: Array) -> Array:
    size = Size.of(ensemble)
    k, price = size.unknowns(n), size.leap_price(n, typical_horizon(ensemble, training))
    leaps = _LEAPS * (6e-6 + size.leap_flops(n) / np.where(k < 200, 32e9, 30e9))
    implicit = 7e-4 + np.where(k < n, (2 * n + k) * k * k / 20e9, 0) + leaps
    if size.few_units:
        return _thin_flow_seconds(ensemble, training, n, np.where(price < np.inf, implicit, np.inf))
    if not price.any():
        return implicit
    stages = size.stages(final_times(ensemble, training, n)).mean(axis=1)
    explicit = stages * size.stage_flops(n) / FLOPS
    return np.select(
        [price == 0, np.isinf(price)], [implicit, explicit], np.minimum(implicit, explicit)
    )


def leaping_seconds(ensemble: Ensemble, training: Training, n: Array) -> Array:
    steps = min(1500, training.steps(ensemble.d, typical_rate(ensemble, training)))
    return steps * _step_seconds(ensemble, n) + flow_seconds(ensemble, training, n)


def flow_products(ensemble: Ensemble, training: Training, n: Array) -> Products:
    return 0.0, Size.of(ensemble).stages(final_times(ensemble, training, n)).mean(axis=1)


def iterations(ensemble: Ensemble, training: Training) -> float:
    decayed = 130 / min(max(training.weight_decay, 1e-3), 0.5) ** 0.5
    return min(decayed if training.weight_decay else 500, training.steps(ensemble.d, 1))


def minimiser_products(ensemble: Ensemble, training: Training, n: Array) -> Products:
    count = iterations(ensemble, training)
    return count, 5 + count / 20


def minimiser_seconds(ensemble: Ensemble, training: Training, n: Array) -> Array:
    size = Size.of(ensemble)
    flops = 4 * size.pass_flops(n) if size.few_units else size.stage_flops(n) + 8 * size.d**3
    return iterations(ensemble, training) * (flops + 1e7) / FLOPS


def amp_products(ensemble: Ensemble, training: Training, n: Array) -> Products:
    return 0.0, min(150, training.steps(ensemble.d, 1))


def amp_seconds(ensemble: Ensemble, training: Training, n: Array) -> Array:
    _, rounds = amp_products(ensemble, training, n)
    return rounds * (2 * Size.of(ensemble).stage_flops(n) + 30 * ensemble.d**3 + 5e7) / FLOPS


def _batch(training: Training, n: Array) -> Array:
    return np.array([training.batch(int(size)) for size in n], float)


def _batch_seconds(ensemble: Ensemble, training: Training, n: Array, width: int) -> Array:
    """Of one step."""
    per_sample = 4 * ensemble.columns * (8 if ensemble.operator.dense else max(width, 8)) / 40e9
    drawing = 8e-9 * ensemble.columns if training.online else 5e-9
    return 5e-8 + _batch(training, n) * (per_sample + drawing)


def sgd_seconds(ensemble: Ensemble, training: Training, n: Array) -> Array:
    rate, size = typical_rate(ensemble, training), _batch(training, n)
    if training.learning_rate == "auto":
        rate /= 1 + 3 * ensemble.d / (training.batch_size or np.inf)
    budget = float(training.steps(ensemble.d, rate))
    ample = np.full(len(n), 2.0 * ensemble.d**2) if training.online else n
    times = final_times(ensemble, training, ample) * (1 - training.momentum)
    steps = np.minimum(times / rate, budget).mean(axis=1)
    restless = bool(ensemble.label_noise or training.weight_decay) & (training.online | (size < n))
    step = _batch_seconds(ensemble, training, n, width=min(ensemble.width, ensemble.d))
    return 1e-3 + np.where(restless, budget, steps) * step


def adaptive_steps(ensemble: Ensemble, training: Training, n: Array) -> Array:
    """A run that does not recover uses its whole budget."""
    budget = float(training.steps(ensemble.d, typical_rate(ensemble, training)))
    able = training.threshold and not (ensemble.label_noise or training.weight_decay)
    recovers = bool(able) & (training.online | (n > 1.2 * grid_centre(ensemble)))
    return np.where(recovers, min(budget, 1e6), budget)


def adam_seconds(ensemble: Ensemble, training: Training, n: Array) -> Array:
    width = ensemble.width
    step = _batch_seconds(ensemble, training, n, width) + 6e-10 * ensemble.d * width
    return 1e-3 + adaptive_steps(ensemble, training, n) * step


def _unit_bytes(ensemble: Ensemble) -> float:
    return 24.0 * (ensemble.m_star + ensemble.width) * ensemble.d


def stepping_bytes(ensemble: Ensemble, training: Training, n: int) -> float:
    size = Size.of(ensemble)
    return size.thin_bytes(n, 1) if size.few_units else _kernel_bytes(ensemble, n)


def _kernel_bytes(ensemble: Ensemble, n: int) -> float:
    size = Size.of(ensemble)
    gram = 8 * ensemble.d**4 * size.steps_by_entry(n, ensemble.width)
    return _unit_bytes(ensemble) + float(size.kernel_bytes(n) + gram)


def batch_bytes(ensemble: Ensemble, training: Training, n: int) -> float:
    size = training.batch(n)
    batches = (n + 4 * size) * ensemble.columns + (size + n + 8 * ensemble.d) * ensemble.width
    return stepping_bytes(ensemble, training, n) + 8.0 * batches


def minimiser_bytes(ensemble: Ensemble, training: Training, n: int) -> float:
    size = Size.of(ensemble)
    return size.thin_bytes(n, 1) if size.few_units else landscape_bytes(ensemble, training, n)


def landscape_bytes(ensemble: Ensemble, training: Training, n: int) -> float:
    copies = 1.5 if ensemble.operator.dense else 2.7
    return _unit_bytes(ensemble) + float(Size.of(ensemble).copies_bytes(n, copies))


def flow_bytes(ensemble: Ensemble, training: Training, n: int) -> float:
    size, samples = Size.of(ensemble), np.array(n, float)
    price = size.leap_price(samples, typical_horizon(ensemble, training))
    explicit = landscape_bytes(ensemble, training, n) if price else 0.0
    if size.few_units:  # the inputs in both precisions
        explicit = size.thin_bytes(n, 1.5) + 16.0 * size.directions(n) * size.few_units * size.d
    if not training.is_ordinary or ensemble.sensing not in OPERATORS:
        explicit += size.numpy_leap_bytes(n, min(ensemble.width, ensemble.d))
    implicit = _kernel_bytes(ensemble, n) + float(size.matrix_bytes(samples))
    return explicit + (implicit if price < np.inf else 0.0)


def leaping_bytes(ensemble: Ensemble, training: Training, n: int) -> float:
    steps_too = stepping_bytes(ensemble, training, n) + landscape_bytes(ensemble, training, n)
    price = Size.of(ensemble).leap_price(np.array(n, float), typical_horizon(ensemble, training))
    apart = price == np.inf and not has_few_units(ensemble)
    return steps_too if apart else flow_bytes(ensemble, training, n)


class EngineCost(NamedTuple):
    """The formulas for one run of an engine on a CPU.

    Attributes:
        seconds: Gives the time at each of several sample sizes.
        memory: Gives the peak memory in bytes at one sample size.
    """

    seconds: Callable[[Ensemble, Training, Array], Array]
    memory: Callable[[Ensemble, Training, int], float]


# By `Training.engine_kind`. The time of a user's engine is measured, if its code is loaded.
ENGINE_COSTS = {
    "gd": EngineCost(leaping_seconds, leaping_bytes),
    "gd-exact": EngineCost(stepping_seconds, stepping_bytes),
    "flow": EngineCost(flow_seconds, flow_bytes),
    "erm": EngineCost(minimiser_seconds, minimiser_bytes),
    "amp": EngineCost(amp_seconds, landscape_bytes),
    "sgd": EngineCost(sgd_seconds, batch_bytes),
    "adam": EngineCost(adam_seconds, batch_bytes),
    "optimiser": EngineCost(adam_seconds, batch_bytes),
    "estimator": EngineCost(stepping_seconds, landscape_bytes),
}
_GPU_PRODUCTS = {"flow": flow_products, "erm": minimiser_products, "amp": amp_products}


def gpu_seconds(ensemble: Ensemble, training: Training, n: Array) -> Array:
    rough, exact = _GPU_PRODUCTS[training.engine_kind](ensemble, training, n)
    entries = n * ensemble.columns
    flops = 0 if ensemble.operator.dense else 4 * entries * ensemble.d
    half, double = flops / 500e12 + entries * 7e-12, flops / 50e12 + entries * 2e-11
    each = GPU_LAUNCH_SECONDS + 1e-12 * ensemble.d**3
    return ensemble.starts * (8 * entries / 8e9 + rough * (each + half) + exact * (each + double))
