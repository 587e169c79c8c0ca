"""Probes, which call a plugin on fixed arguments so that a change in its behaviour is noticed.

Stores keep a summary of what each probe returned, so the fixed arguments must never change.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from qsweep._util.cores_and_memory import blas_threads
from qsweep._util.errors import QsweepError
from qsweep.model import plugin_draws
from qsweep.model.instance import Instance
from qsweep.model.model_settings import Ensemble
from qsweep.model.plugin_sensing import PluginSensing
from qsweep.plugins.plugin_registry import PluginUse

# For each array that a plugin returned: its norm, and its projections on two fixed vectors.
Summary = list[list[float]]

# The number of samples that a probe draws, and the dimension of a probe's small instance.
_ROWS, _SMALL_D = 256, 6
# The values of the training settings that an optimiser or an estimator may ask for by name.
_SHARED_SETTINGS = {"learning_rate": 0.01, "momentum": 0.5, "weight_decay": 0.1}
# Two summaries that differ by less than this share of the norm count as equal. The first value
# allows for float32 rounding, and the second for the tolerance of a solver inside an estimator.
_TOLERANCE, _ESTIMATOR_TOLERANCE = 1e-6, 1e-3


def context(use: PluginUse, ensemble: Ensemble) -> list[object]:
    """Return the values, besides the plugin's behaviour, on which a probe's result depends.

    They are the plugin's kind, name and arguments, and those of the model's sizes and sensing that
    matter to its kind.

    Args:
        use: The plugin, with its arguments.
        ensemble: The model in which the plugin is used.
    """
    sensing = (
        ensemble.sensing.identity() if isinstance(ensemble.sensing, PluginUse) else ensemble.sensing
    )
    sizes: dict[str, list[object]] = {
        "teacher": [ensemble.d, ensemble.m_star],
        **{kind: [ensemble.d] for kind in ("inputs", "sensing")},
        **{kind: [] for kind in ("loss", "optimiser")},
    }
    instance_sizes = [ensemble.d, ensemble.m_star, ensemble.width, sensing]
    return [use.kind, use.name, dict(use.arguments), sizes.get(use.kind, instance_sizes)]


def _test_array(*shape: int, frequency: float = math.sqrt(2)) -> np.ndarray:
    """Return a fixed array of this shape whose entries, cos(frequency · k^1.5), look random."""
    return np.cos(frequency * np.arange(1, math.prod(shape) + 1) ** 1.5).reshape(shape)


def _probe_instance(ensemble: Ensemble, d: int) -> Instance:
    """Return a fixed, read-only instance at dimension d, with the model's widths scaled to d."""
    m_star, m = (-(-width * d // ensemble.d) for width in (ensemble.m_star, ensemble.width))
    model = {"d": d, "m_star": m_star, "m": m, "sensing": ensemble.sensing, "init": "gaussian"}
    return Instance._from(Ensemble.parse(model), 4 * d + 8, seed=0)._view_for_plugins()


def _probe_outputs(use: PluginUse, ensemble: Ensemble, d: int) -> Iterator[Any]:
    """Call a plugin on the fixed arguments for its kind, at dimension d, and yield each output."""
    rng, shared = (
        np.random.default_rng(0),
        {k: v for k, v in _SHARED_SETTINGS.items() if k in use.traits},
    )
    if use.kind == "teacher":
        yield use.call(rng, d, ensemble.m_star)
    elif use.kind == "inputs":
        yield plugin_draws.draw(use, rng, _ROWS, d)
    elif use.kind == "sensing":
        sensing, matrix = (
            PluginSensing(plugin_draws.draw(use, rng, _ROWS, d), use, d),
            _test_array(d, d),
        )
        scores, values = sensing.measure(matrix), _test_array(_ROWS, *sensing.shape)
        yield from (sensing.inputs, scores, sensing.adjoint(values))
        if "population_loss" in use.traits:
            yield sensing.population_loss(matrix + matrix.T)
        if sensing.has_link:  # the methods not probed are checked against those that are
            yield from (sensing.link(size * values) for size in (0.1, 1, 10))
        if "visible" in use.traits:
            yield sensing.visible(matrix + matrix.T)
    elif use.kind == "loss":
        for size in (1e-3, 0.1, 1, 10, 1e3):
            yield from use.call(
                size * (1.1 + _test_array(32)), size * (1.1 + _test_array(32, frequency=1))
            )
    elif use.kind == "optimiser":
        weights, state = _test_array(3, 5), dict[str, object]()
        for step in range(1, 9):
            weights = np.array(
                use.call(weights, _test_array(3, 5, frequency=step), state, rng, **shared)
            )
            yield weights
    else:
        instance = _probe_instance(ensemble, d)
        if use.kind == "init":
            yield use.call(rng, instance, len(instance.weights))
        elif use.kind == "estimator":
            yield use.call(instance, **shared)
        else:
            yield use.call(instance.weights.T @ instance.weights, instance)


def _summary(returned: Any) -> list[float]:
    """Reduce a plugin's output to three finite numbers: its norm and two fixed projections."""
    returned = np.real(returned) + np.imag(returned) if np.iscomplexobj(returned) else returned
    values = np.nan_to_num(np.asarray(returned, float).ravel(), nan=1.5, posinf=2.5, neginf=3.5)
    waves = (np.cos(frequency * np.arange(1, len(values) + 1)) for frequency in (1, math.sqrt(2)))
    numbers = [np.linalg.norm(values), *(values @ wave / np.linalg.norm(wave) for wave in waves)]
    return np.nan_to_num(numbers).tolist()


def probe(use: PluginUse, ensemble: Ensemble) -> Summary:
    """Call a plugin on fixed arguments, and return three numbers that summarise each output.

    The list is empty if the plugin fails, which is left for `plugin_checks` to report. A plugin
    that takes an instance may be slow, so it is given a small instance first, and one of the
    model's dimension only if it fails on that.

    Args:
        use: The plugin, with its arguments.
        ensemble: The model in which the plugin is used.
    """
    small_d = [min(ensemble.d, _SMALL_D)] * (use.kind in ("init", "estimator", "observable"))
    for d in dict.fromkeys([*small_d, ensemble.d]):
        failures = contextlib.suppress(QsweepError, TypeError, ValueError)
        with failures, blas_threads(1), np.errstate(all="ignore"):
            return [_summary(returned) for returned in _probe_outputs(use, ensemble, d)]
    return []


def agree(use: PluginUse, one: Sequence[Sequence[float]], other: Sequence[Sequence[float]]) -> bool:
    """Return whether two summaries of a plugin's probe are equal up to rounding.

    Args:
        use: The plugin, whose kind sets the tolerance.
        one: A summary from `probe`. The tolerance is relative to its norms.
        other: The summary to compare it with.
    """
    tolerance = _ESTIMATOR_TOLERANCE if use.kind == "estimator" else _TOLERANCE
    return len(one) == len(other) and all(
        np.allclose(first, second, rtol=0, atol=tolerance * first[0])
        for first, second in zip(one, other, strict=True)
    )
