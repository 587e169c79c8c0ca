"""Estimates of the time of runs that use plugins, made by timing the plugins in this process."""

import contextlib
import functools
import math
import time
from collections.abc import Callable

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.cores_and_memory import blas_threads
from qsweep._util.errors import QsweepError
from qsweep.engines.flop_counts import StepCosts, typical_rate
from qsweep.engines.recording_settings import SAMPLE_STEPS, Recording
from qsweep.engines.settings import Training
from qsweep.engines.solver_choice import FEW_UNITS, real_model
from qsweep.model.instance import Instance
from qsweep.model.model_settings import TINY_D, Ensemble, at_dimension
from qsweep.model.sensing import OPERATORS
from qsweep.plugins.plugin_registry import PluginUse
from qsweep.store.run_identity import RunSpec
from qsweep.sweep.costs import engine_costs

# Heuristic limits that trade the accuracy of a timing against the time that planning takes. A quick
# call is repeated until `_MIN_TOTAL_SECONDS` have passed. A call that takes more than
# `_SLOW_CALL_SECONDS` is not repeated, and is not tried at a larger dimension.
_MIN_TOTAL_SECONDS, _SLOW_CALL_SECONDS = 2e-3, 0.3


def _best_time(call: Callable[[], object]) -> float:
    """Return the shortest wall-clock time, in seconds, of repeated calls of a function.

    CPU time would miss the time that a plugin spends waiting for files or other programs.
    """
    times: list[float] = []
    while sum(times) < (_SLOW_CALL_SECONDS if len(times) < 3 else _MIN_TOTAL_SECONDS):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return min(times)


def _steps_in_numpy(ensemble: Ensemble, training: Training) -> bool:
    """Return whether a run's steps are timed directly, because no cost formula covers them.

    This is so for a plugin engine or sensing, any loss but the square one, a constraint,
    Langevin noise, or a complex run that has no kernels.
    """
    return not training.is_ordinary or real_model(ensemble, training).sensing not in OPERATORS


def _step_seconds(instance: Instance, training: Training) -> float:
    """Measure the seconds of one training step on an instance.

    A step is one call of a plugin estimator, one update on a batch for an engine that takes
    batches, and otherwise one evaluation of the gradient.
    """
    from qsweep.engines.solvers.plugin_estimator import PluginEstimator
    from qsweep.engines.solvers.sgd.batches import Batches
    from qsweep.engines.solvers.sgd.plugin_optimiser import PluginOptimiser
    from qsweep.engines.state.training_task import Task
    from qsweep.engines.training.complex_runs import in_real_form
    from qsweep.engines.training.trainer import load_kernels

    fixed_rate = training.model_copy(
        update={"learning_rate": typical_rate(instance._ensemble, training)}
    )
    task = Task(*in_real_form(instance, fixed_rate), Recording())
    if task.choice.few_units:
        load_kernels("flow", FEW_UNITS)  # so that compilation is not timed
    kind = training.engine.kind if isinstance(training.engine, PluginUse) else None
    if kind == "estimator":
        return _best_time(lambda: PluginEstimator(task).advance(1.0))
    if "batch_size" not in training.traits.takes:
        return _best_time(lambda: task.objective.at(task.start).velocity)
    batches, update = (
        Batches(task),
        PluginOptimiser(task).step if kind == "optimiser" else np.subtract,
    )
    return _best_time(
        lambda: update(task.start.copy(), task.objective.gradient(task.start, batches.take(0)))
    )


def _measure(ensemble: Ensemble, training: Training, recording: Recording, n: int) -> Array:
    """Measure the seconds to draw an instance, to take a step, and to take the observables once.

    Returns the three times in an array. The step's time is 0 where a cost formula covers it.
    """
    from qsweep.engines.training.plugin_observables import observe

    draw_instance = functools.partial(Instance._from, ensemble, n, seed=0)
    draw_seconds, instance = _best_time(draw_instance), draw_instance()
    students = instance.teacher[None]
    step_seconds = _step_seconds(instance, training) if _steps_in_numpy(ensemble, training) else 0.0
    observations = (
        functools.partial(observe, use, students, instance, training)
        for use in recording.plugin_observables
    )
    return np.array([draw_seconds, step_seconds, sum(map(_best_time, observations))])


@functools.lru_cache(maxsize=4096)
def _unit_seconds(ensemble: Ensemble, training: Training, recording: Recording, n: int) -> Array:
    """Estimate the seconds of one draw, one step and one observation at the model's full size.

    The three times are measured at dimensions that double up to the model's d. Once a measurement
    is slow, the times at d are extrapolated from the last two dimensions by a power law. All three
    are 0 if the plugins fail at every dimension.
    """
    dimensions = [ensemble.d]
    while dimensions[0] >= 4 * TINY_D:
        dimensions.insert(0, dimensions[0] // 2)
    timings: list[tuple[int, Array]] = []
    for d in dimensions:
        with contextlib.suppress(QsweepError), blas_threads(1), np.errstate(all="ignore"):
            size = math.ceil(n * (d / ensemble.d) ** (1 if n < 20 * ensemble.d else 2))
            timings.append((d, _measure(at_dimension(ensemble, d), training, recording, size)))
        if len(timings) > 1 and timings[-1][1].max() > _SLOW_CALL_SECONDS:
            break
    if len(timings) < 2:
        return timings[0][1] if timings else np.zeros(3)
    (previous_d, previous_times), (d, last_times) = timings[-2:]
    powers = np.log(np.maximum(last_times / (previous_times + 1e-12), 1)) / math.log(d / previous_d)
    return last_times * (ensemble.d / d) ** np.minimum(powers, 6)


def is_timed(spec: RunSpec, recording: Recording) -> bool:
    """Return whether the runs use plugins and all of them are loaded, so that they can be timed."""
    uses = [*spec.uses, *recording.plugin_observables]
    return bool(uses) and all(use.loaded() for use in uses)


def _step_count(ensemble: Ensemble, training: Training, n: Array) -> Array | float:
    """Estimate how many steps, gradient evaluations or iterations a run takes, at each n."""
    traits = training.traits
    if not traits.timed:
        return engine_costs.iterations(ensemble, training)
    if traits.adaptive:
        return engine_costs.adaptive_steps(ensemble, training, n)
    times = engine_costs.final_times(ensemble, training, n)
    if training.engine in ("flow", "gd"):
        return 3 * StepCosts.of(ensemble).stages(times).mean(axis=1)
    return times.mean(axis=1) / typical_rate(ensemble, training)


def seconds(spec: RunSpec, recording: Recording, n: Array) -> Array:
    """Estimate the seconds of one run that uses plugins, at each of the rising sample sizes `n`.

    The times of a draw, a step and an observation are measured at the smallest and the largest n,
    and interpolated between them. The number of steps comes from the formulas in `engine_costs`.
    """
    ensemble, training = spec.ensemble, spec.training
    assert training is not None
    extreme_sizes = np.unique(n[[0, -1]])
    unit_seconds = np.array(
        [_unit_seconds(ensemble, training, recording, int(size)) for size in extreme_sizes]
    )
    draw, step, observation = (np.interp(n, extreme_sizes, column) for column in unit_seconds.T)
    measured = step * _step_count(ensemble, training, n)
    training_seconds = (
        measured
        if step.any()
        else engine_costs.ENGINE_COSTS[training.engine_kind].seconds(ensemble, training, n)
    )
    recorded_times = len(recording.record_times or SAMPLE_STEPS[: len(SAMPLE_STEPS) // 2])
    return draw + ensemble.starts * training_seconds + recorded_times * observation
