"""What runs with a user's pieces cost, from timing those pieces here."""

import contextlib
import functools
import math
import time
from collections.abc import Callable

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep._util.machine import blas_threads
from qsweep.engines.choice import FEW_UNITS
from qsweep.engines.flop_counts import Size, typical_rate
from qsweep.engines.recording import SAMPLE_STEPS, Recording
from qsweep.engines.settings import Training
from qsweep.model.instance import Instance
from qsweep.model.model_settings import TINY_D, Ensemble, at_dimension
from qsweep.model.sensing import OPERATORS
from qsweep.plugins.plugin_registry import PluginUse
from qsweep.store.identity import RunSpec
from qsweep.sweep.costs import engine_costs

_ENOUGH, _LONGEST = 2e-3, 0.3  # seconds: of repeated calls, and of one before a larger is spared


def _timed(call: Callable[[], object]) -> float:
    """The best of some calls, on the clock: a piece may wait for files or other programs."""
    times: list[float] = []
    while sum(times) < (_LONGEST if len(times) < 3 else _ENOUGH):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return min(times)


def _in_numpy(ensemble: Ensemble, training: Training) -> bool:
    return not training.is_ordinary or ensemble.sensing not in OPERATORS


def _step_seconds(instance: Instance, training: Training) -> float:
    """Of a step, a stage or an iteration; or of an estimator's one call."""
    from qsweep.engines.solvers.plugin_estimator import PluginEstimator
    from qsweep.engines.solvers.sgd.batches import Batches
    from qsweep.engines.solvers.sgd.plugin_optimiser import PluginOptimiser
    from qsweep.engines.state.task import Task
    from qsweep.engines.training.trainer import load_kernels

    plain = training.model_copy(
        update={"learning_rate": typical_rate(instance._ensemble, training)}
    )
    task = Task(instance, plain, Recording())
    if task.objective.few_units:
        load_kernels("flow", FEW_UNITS)  # or the first call would be all compiling
    kind = training.engine.kind if isinstance(training.engine, PluginUse) else None
    if kind == "estimator":
        return _timed(lambda: PluginEstimator(task).advance(1.0))
    if "batch_size" not in training.traits.takes:
        return _timed(lambda: task.objective.at(task.start).velocity)
    batches, rule = (
        Batches(task),
        PluginOptimiser(task).step if kind == "optimiser" else np.subtract,
    )
    return _timed(
        lambda: rule(task.start.copy(), task.objective.gradient(task.start, batches.take(0)))
    )


def _measured(ensemble: Ensemble, training: Training, recording: Recording, n: int) -> Array:
    """Seconds to draw an instance, to take a step, and to take the observables once."""
    from qsweep.engines.training.plugin_observables import observe

    drawing = functools.partial(Instance._from, ensemble, n, seed=0)
    draw, instance = _timed(drawing), drawing()
    students = instance.teacher[None]
    step = _step_seconds(instance, training) if _in_numpy(ensemble, training) else 0.0
    looks = (functools.partial(observe, use, students, instance, training) for use in recording.own)
    return np.array([draw, step, sum(map(_timed, looks))])


@functools.lru_cache(maxsize=4096)
def _unit_seconds(ensemble: Ensemble, training: Training, recording: Recording, n: int) -> Array:
    """`_measured`, up a ladder of sizes. From a rung that is slow, the rest is extrapolated."""
    rungs = [ensemble.d]
    while rungs[0] >= 4 * TINY_D:
        rungs.insert(0, rungs[0] // 2)
    found: list[tuple[int, Array]] = []
    for d in rungs:
        with contextlib.suppress(QsweepError), blas_threads(1), np.errstate(all="ignore"):
            size = math.ceil(n * (d / ensemble.d) ** (1 if n < 20 * ensemble.d else 2))
            found.append((d, _measured(at_dimension(ensemble, d), training, recording, size)))
        if len(found) > 1 and found[-1][1].max() > _LONGEST:
            break
    if len(found) < 2:
        return found[0][1] if found else np.zeros(3)
    (below, before), (d, last) = found[-2:]
    powers = np.log(np.maximum(last / (before + 1e-12), 1)) / math.log(d / below)
    return last * (ensemble.d / d) ** np.minimum(powers, 6)


def is_timed(spec: RunSpec, recording: Recording) -> bool:
    """Whether it has pieces, and this process has their code."""
    uses = [*spec.uses, *recording.own]
    return bool(uses) and all(use.loaded() for use in uses)


def _steps(ensemble: Ensemble, training: Training, n: Array) -> Array | float:
    traits = training.traits
    if not traits.timed:
        return engine_costs.iterations(ensemble, training)
    if traits.adaptive:
        return engine_costs.adaptive_steps(ensemble, training, n)
    times = engine_costs.final_times(ensemble, training, n)
    if training.engine in ("flow", "gd"):
        return 3 * Size.of(ensemble).stages(times).mean(axis=1)
    return times.mean(axis=1) / typical_rate(ensemble, training)


def seconds(spec: RunSpec, recording: Recording, n: Array) -> Array:
    """For one seed at each of these rising sample sizes. The number of steps is still a model's."""
    ensemble, training = spec.ensemble, spec.training
    assert training is not None
    ends = np.unique(n[[0, -1]])
    units = np.array([_unit_seconds(ensemble, training, recording, int(size)) for size in ends])
    draw, step, look = (np.interp(n, ends, column) for column in units.T)
    own = step * _steps(ensemble, training, n)
    moving = (
        own
        if step.any()
        else engine_costs.ENGINE_COSTS[training.engine_kind].seconds(ensemble, training, n)
    )
    samples = len(recording.record_times or SAMPLE_STEPS[: len(SAMPLE_STEPS) // 2])
    return draw + ensemble.starts * moving + samples * look
