"""Formulas for the time and the peak memory of one training run, for each engine.

CPU times are for one core of about 45 GFLOP/s. They serve to pack jobs, to ask for resources and to
print `qsweep plan`, and no result depends on them. The coefficients are heuristics: `python -m
benchmarks study` compares the estimates with measured times.

Throughout, `n` is an array of sample sizes in a formula for time, and one sample size in a formula
for memory. A "product" is one pass over all samples, as for a gradient. A "leap" is a long step
along the gradient flow that stands in for many descent steps. A student has "few units" if it is so
narrow that products go through its weights, and form no d × d matrix.
"""

from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.flop_counts import (
    FLOPS,
    GPU_LAUNCH_SECONDS,
    StepCosts,
    has_few_units,
    typical_horizon,
    typical_rate,
)
from qsweep.engines.settings import Training
from qsweep.model.model_settings import Ensemble
from qsweep.model.sensing import OPERATORS
from qsweep.theory.thresholds import grid_centre

# 40 evenly spaced quantiles of the standard normal law, which stand for 40 typical seeds.
_QUANTILES = np.array([NormalDist().inv_cdf((k + 0.5) / 40) for k in range(40)])
# The assumed number of implicit steps in a run of the flow, which usually takes a few dozen.
_IMPLICIT_STEPS = 45
# How many products a run takes on a GPU: those in float16, and those in float64.
Products = tuple[Array | float, Array | float]


def final_times(ensemble: Ensemble, training: Training, n: Array) -> Array:
    """Estimate the training time t at which runs stop, for typical seeds at each sample size.

    The result has a row for each n, and a column for each of 40 seeds, or one column where all
    seeds behave alike. Each seed has its own threshold size n₀, normally distributed about the
    expected one. Its run stops at a time proportional to (n/n₀ − 1)⁻² on either side of n₀, or at
    the end of its budget if that comes first.
    """
    horizon = typical_horizon(ensemble, training)
    if (size := StepCosts.of(ensemble)).few_units and ensemble.width <= ensemble.rank:
        # With no spare hidden units, the loss has no slow power-law tail.
        return np.full((len(n), 1), min(horizon, 2000 * ensemble.width / size.sharpness))
    if training.decays:
        decays = training.weight_decay + training.weight_decay_times_n / n[:, None]
        return np.minimum(horizon, 2000 / decays)
    if training.threshold == 0:
        return np.full((len(n), 1), horizon)
    centre, rank_share = grid_centre(ensemble), ensemble.rank / ensemble.d
    spread = 0.65 * np.sqrt(centre * (1 - rank_share)) + 0.5
    excess = n[:, None] / np.maximum(centre + spread * _QUANTILES, 1) - 1
    tail = 3000 * min(1e-5 / training.threshold, 1e30) ** 0.5
    time_scale = np.where(rank_share < 1, tail * ((1 - rank_share) ** 1.5 + 0.03), 100.0)
    return np.minimum(np.where(excess > 0, time_scale, 150.0) / (excess**2 + 1e-6), horizon)


def _step_seconds(ensemble: Ensemble, n: Array) -> Array:
    """Estimate the CPU seconds of one exact gradient-descent step, at each sample size."""
    size, m = StepCosts.of(ensemble), ensemble.width
    flops = np.where(size.steps_by_entry(n, m), size.entry_step_flops, size.sample_step_flops(n, m))
    return 3e-8 + flops / 40e9


def stepping_seconds(ensemble: Ensemble, training: Training, n: Array) -> Array:
    """Estimate the CPU seconds of a `gd-exact` run, which takes every step, at each sample size."""
    steps = final_times(ensemble, training, n).mean(axis=1) / typical_rate(ensemble, training)
    return 6e-4 + _step_seconds(ensemble, n) * steps


def _few_units_flow_seconds(
    ensemble: Ensemble, training: Training, n: Array, factored_seconds: Array
) -> Array:
    """Estimate the CPU seconds of a gradient flow with few hidden units, at each sample size.

    Its steps are solved by conjugate gradients, which take longest around the threshold. There a
    run may turn to steps that factor a matrix, so the estimate is capped by `factored_seconds`, the
    time of a whole run of such steps.
    """
    size, times = StepCosts.of(ensemble), final_times(ensemble, training, n)
    passes = size.stages(times).mean(axis=1)
    if ensemble.width > ensemble.rank and times.max() > 100:
        nearness = np.exp(-(((n / grid_centre(ensemble) - 0.8) / 0.3) ** 2))
        passes = passes + 200 * size.solving_passes(n, 0.3 * ensemble.width * size.d * nearness)
    return 0.03 + np.minimum(passes * size.pass_flops(n) / FLOPS, factored_seconds)


def flow_seconds(ensemble: Ensemble, training: Training, n: Array) -> Array:
    """Estimate the CPU seconds of a run of the gradient flow, at each sample size.

    The estimate follows the solver's choice between implicit steps, which factor a matrix, and
    explicit Chebyshev steps. Where the solver may take either, the cheaper kind is counted.
    """
    size = StepCosts.of(ensemble)
    unknowns, price = (
        size.unknowns(n),
        size.implicit_step_cost(n, typical_horizon(ensemble, training)),
    )
    leaps = _IMPLICIT_STEPS * (6e-6 + size.leap_flops(n) / np.where(unknowns < 200, 32e9, 30e9))
    implicit = (
        7e-4 + np.where(unknowns < n, (2 * n + unknowns) * unknowns * unknowns / 20e9, 0) + leaps
    )
    if size.few_units:
        return _few_units_flow_seconds(
            ensemble, training, n, np.where(price < np.inf, implicit, np.inf)
        )
    if not price.any():
        return implicit
    stages = size.stages(final_times(ensemble, training, n)).mean(axis=1)
    explicit = stages * size.stage_flops(n) / FLOPS
    return np.select(
        [price == 0, np.isinf(price)], [implicit, explicit], np.minimum(implicit, explicit)
    )


def leaping_seconds(ensemble: Ensemble, training: Training, n: Array) -> Array:
    """Estimate the CPU seconds of a `gd` run at each n: up to 1,500 exact steps, then the flow."""
    steps = min(1500, training.steps(ensemble.d, typical_rate(ensemble, training)))
    return steps * _step_seconds(ensemble, n) + flow_seconds(ensemble, training, n)


def flow_products(ensemble: Ensemble, training: Training, n: Array) -> Products:
    """Estimate how many float16 and float64 products with the data `flow` takes on a GPU.

    All are counted as float64.
    """
    return 0.0, StepCosts.of(ensemble).stages(final_times(ensemble, training, n)).mean(axis=1)


def iterations(ensemble: Ensemble, training: Training) -> float:
    """Estimate how many L-BFGS iterations `erm` takes, within its budget of steps.

    The estimate falls as 1/√λ with the weight decay λ, and is 500 with no weight decay.
    """
    with_decay = 130 / min(max(training.weight_decay, 1e-3), 0.5) ** 0.5
    return min(with_decay if training.decays else 500, training.steps(ensemble.d, 1))


def minimiser_products(ensemble: Ensemble, training: Training, n: Array) -> Products:
    """Estimate how many float16 and float64 products with the data `erm` takes on a GPU."""
    count = iterations(ensemble, training)
    return count, 5 + count / 20


def minimiser_seconds(ensemble: Ensemble, training: Training, n: Array) -> Array:
    """Estimate the CPU seconds of a run of `erm`, the L-BFGS minimiser, at each sample size."""
    size = StepCosts.of(ensemble)
    flops = 4 * size.pass_flops(n) if size.few_units else size.stage_flops(n) + 8 * size.d**3
    return iterations(ensemble, training) * (flops + 1e7) / FLOPS


def amp_products(ensemble: Ensemble, training: Training, n: Array) -> Products:
    """Estimate how many float16 and float64 products with the data `amp` takes on a GPU.

    Message passing takes one product in each round, always in float64.
    """
    return 0.0, min(150, training.steps(ensemble.d, 1))


def amp_seconds(ensemble: Ensemble, training: Training, n: Array) -> Array:
    """Estimate the CPU seconds of a run of `amp` (message passing), at each sample size."""
    _, rounds = amp_products(ensemble, training, n)
    return rounds * (2 * StepCosts.of(ensemble).stage_flops(n) + 30 * ensemble.d**3 + 5e7) / FLOPS


def _batch_sizes(training: Training, n: Array) -> Array:
    """Return the number of samples in one step's batch, at each sample size."""
    return np.array([training.batch(int(size)) for size in n], float)


def _batch_step_seconds(ensemble: Ensemble, training: Training, n: Array, width: int) -> Array:
    """Estimate the CPU seconds of one minibatch step with `width` hidden units, at each n.

    The time of drawing the batch is included.
    """
    per_sample = 4 * ensemble.columns * (8 if ensemble.operator.dense else max(width, 8)) / 40e9
    drawing = 8e-9 * ensemble.columns if training.online else 5e-9
    return 5e-8 + _batch_sizes(training, n) * (per_sample + drawing)


def sgd_seconds(ensemble: Ensemble, training: Training, n: Array) -> Array:
    """Estimate the CPU seconds of a run of `sgd`, at each sample size.

    With label noise or weight decay, a run on minibatches or on fresh data never settles, and is
    taken to use its whole budget of steps.
    """
    rate, batch_size = typical_rate(ensemble, training), _batch_sizes(training, n)
    if training.learning_rate == "auto":
        rate /= 1 + 3 * ensemble.d / (training.batch_size or np.inf)
    budget = float(training.steps(ensemble.d, rate))
    effective_n = np.full(len(n), 2.0 * ensemble.d**2) if training.online else n
    times = final_times(ensemble, training, effective_n) * (1 - training.momentum)
    steps = np.minimum(times / rate, budget).mean(axis=1)
    never_settles = bool(ensemble.label_noise or training.decays) & (
        training.online | (batch_size < n)
    )
    step_seconds = _batch_step_seconds(ensemble, training, n, width=min(ensemble.width, ensemble.d))
    return 1e-3 + np.where(never_settles, budget, steps) * step_seconds


def adaptive_steps(ensemble: Ensemble, training: Training, n: Array) -> Array:
    """Estimate how many steps Adam or a plugin optimiser takes, at each sample size.

    A run that is expected to recover the teacher is given up to 10⁶ steps, and any other run its
    whole budget.
    """
    budget = float(training.steps(ensemble.d, typical_rate(ensemble, training)))
    can_recover = training.threshold and not (ensemble.label_noise or training.decays)
    recovers = bool(can_recover) & (training.online | (n > 1.2 * grid_centre(ensemble)))
    return np.where(recovers, min(budget, 1e6), budget)


def adam_seconds(ensemble: Ensemble, training: Training, n: Array) -> Array:
    """Estimate the CPU seconds of a run of `adam`, at each sample size."""
    width = ensemble.width
    step_seconds = _batch_step_seconds(ensemble, training, n, width) + 6e-10 * ensemble.d * width
    return 1e-3 + adaptive_steps(ensemble, training, n) * step_seconds


def _weights_bytes(ensemble: Ensemble) -> float:
    """Return the bytes of three float64 copies of the teacher's and the student's weights."""
    return 24.0 * (ensemble.m_star + ensemble.width) * ensemble.d


def stepping_bytes(ensemble: Ensemble, training: Training, n: int) -> float:
    """Estimate the peak memory, in bytes, of a `gd-exact` run on n samples."""
    size = StepCosts.of(ensemble)
    return size.thin_bytes(n, 1) if size.few_units else _kernel_bytes(ensemble, n)


def _kernel_bytes(ensemble: Ensemble, n: int) -> float:
    """Estimate the bytes that the compiled kernels hold for a run on n samples.

    They hold the weights, copies of the inputs and, if steps go through it, the Gram matrix of the
    samples' entries.
    """
    size = StepCosts.of(ensemble)
    gram = 8 * ensemble.d**4 * size.steps_by_entry(n, ensemble.width)
    return _weights_bytes(ensemble) + float(size.kernel_bytes(n) + gram)


def batch_bytes(ensemble: Ensemble, training: Training, n: int) -> float:
    """Estimate the peak memory, in bytes, of a run of `sgd`, `adam` or a plugin optimiser."""
    batch_size = training.batch(n)
    batches = (n + 4 * batch_size) * ensemble.columns + (
        batch_size + n + 8 * ensemble.d
    ) * ensemble.width
    return stepping_bytes(ensemble, training, n) + 8.0 * batches


def minimiser_bytes(ensemble: Ensemble, training: Training, n: int) -> float:
    """Estimate the peak memory, in bytes, of a run of `erm`, the L-BFGS minimiser, on n samples."""
    size = StepCosts.of(ensemble)
    return size.thin_bytes(n, 1) if size.few_units else matrix_free_bytes(ensemble, training, n)


def matrix_free_bytes(ensemble: Ensemble, training: Training, n: int) -> float:
    """Estimate the peak memory, in bytes, of a solver that needs only products with the data.

    Such a solver holds the weights, copies of the inputs and some d × d matrices, and factors no
    large system. Examples are L-BFGS, message passing and the flow's Chebyshev steps.
    """
    copies = 1.5 if ensemble.operator.dense else 2.7
    return _weights_bytes(ensemble) + float(StepCosts.of(ensemble).copies_bytes(n, copies))


def flow_bytes(ensemble: Ensemble, training: Training, n: int) -> float:
    """Estimate the peak memory, in bytes, of a run of the gradient flow on n samples.

    The arrays of matrix-free steps and of factored steps are both counted if the run may take both
    kinds.
    """
    size, samples = StepCosts.of(ensemble), np.array(n, float)
    price = size.implicit_step_cost(samples, typical_horizon(ensemble, training))
    explicit = matrix_free_bytes(ensemble, training, n) if price else 0.0
    if size.few_units:  # the inputs in float64 and float32, and the conjugate directions
        explicit = size.thin_bytes(n, 1.5) + 16.0 * size.directions(n) * size.few_units * size.d
    if not training.is_ordinary or ensemble.sensing not in OPERATORS:
        explicit += size.numpy_leap_bytes(n, min(ensemble.width, ensemble.d))
    implicit = _kernel_bytes(ensemble, n) + float(size.matrix_bytes(samples))
    return explicit + (implicit if price < np.inf else 0.0)


def leaping_bytes(ensemble: Ensemble, training: Training, n: int) -> float:
    """Estimate the peak memory, in bytes, of a `gd` run, which takes exact steps and leaps."""
    steps_and_explicit = stepping_bytes(ensemble, training, n) + matrix_free_bytes(
        ensemble, training, n
    )
    price = StepCosts.of(ensemble).implicit_step_cost(
        np.array(n, float), typical_horizon(ensemble, training)
    )
    explicit_only = price == np.inf and not has_few_units(ensemble)
    return steps_and_explicit if explicit_only else flow_bytes(ensemble, training, n)


class EngineCost(NamedTuple):
    """The pair of functions that estimate the time and the memory of an engine's run on a CPU.

    Attributes:
        seconds: Returns the CPU seconds of one run at each of several sample sizes.
        memory: Returns the peak memory of one run, in bytes, at one sample size.
    """

    seconds: Callable[[Ensemble, Training, Array], Array]
    memory: Callable[[Ensemble, Training, int], float]


# Keyed by `Training.engine_kind`. The times given here for plugin optimisers and estimators are
# fallbacks: `plugin_timing` measures them wherever the plugin is loaded.
ENGINE_COSTS = {
    "gd": EngineCost(leaping_seconds, leaping_bytes),
    "gd-exact": EngineCost(stepping_seconds, stepping_bytes),
    "flow": EngineCost(flow_seconds, flow_bytes),
    "erm": EngineCost(minimiser_seconds, minimiser_bytes),
    "amp": EngineCost(amp_seconds, matrix_free_bytes),
    "sgd": EngineCost(sgd_seconds, batch_bytes),
    "adam": EngineCost(adam_seconds, batch_bytes),
    "optimiser": EngineCost(adam_seconds, batch_bytes),
    "estimator": EngineCost(stepping_seconds, matrix_free_bytes),
}
_GPU_PRODUCTS = {"flow": flow_products, "erm": minimiser_products, "amp": amp_products}


def gpu_seconds(ensemble: Ensemble, training: Training, n: Array) -> Array:
    """Estimate the seconds that a run of `flow`, `erm` or `amp` takes on a GPU, at each n.

    The time covers uploading the samples, and each product's arithmetic, memory traffic and launch
    overhead. The rates come from an H100's nominal figures, and have not been measured.
    """
    half_products, double_products = _GPU_PRODUCTS[training.engine_kind](ensemble, training, n)
    entries = n * ensemble.columns
    flops = 0 if ensemble.operator.dense else 4 * entries * ensemble.d
    half_seconds, double_seconds = flops / 500e12 + entries * 7e-12, flops / 50e12 + entries * 2e-11
    overhead = GPU_LAUNCH_SECONDS + 1e-12 * ensemble.d**3
    return ensemble.starts * (
        8 * entries / 8e9
        + half_products * (overhead + half_seconds)
        + double_products * (overhead + double_seconds)
    )
