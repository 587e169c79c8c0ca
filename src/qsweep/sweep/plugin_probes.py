"""What a piece returns for a few fixed arguments, by which a change in it is noticed.

Stores keep these numbers, so the arguments can never change.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from qsweep._util.errors import QsweepError
from qsweep._util.machine import blas_threads
from qsweep.model import plugin_draws
from qsweep.model.instance import Instance
from qsweep.model.model_settings import Ensemble
from qsweep.model.plugin_sensing import PluginSensing
from qsweep.plugins.plugin_registry import PluginUse

Summary = list[list[float]]  # for each array that was returned: its norm, and two projections

_ROWS, _SMALL_D = 256, 6
_SHARED = {"learning_rate": 0.01, "momentum": 0.5, "weight_decay": 0.1}
# Rounding may move a summary by this share of its norm: that of float32, or a solver's tolerance.
_ROUNDING, _ESTIMATORS_ROUNDING = 1e-6, 1e-3


def context(use: PluginUse, ensemble: Ensemble) -> list[object]:
    """All that the probes of a piece depend on, besides the piece's behaviour.

    Args:
        use: The piece, with its arguments.
        ensemble: The model in which it is used.
    """
    sensing = (
        ensemble.sensing.identity() if isinstance(ensemble.sensing, PluginUse) else ensemble.sensing
    )
    sizes: dict[str, list[object]] = {
        "teacher": [ensemble.d, ensemble.m_star],
        **{kind: [ensemble.d] for kind in ("inputs", "sensing")},
        **{kind: [] for kind in ("loss", "optimiser")},
    }
    of_an_instance = [ensemble.d, ensemble.m_star, ensemble.width, sensing]
    return [use.kind, use.name, dict(use.arguments), sizes.get(use.kind, of_an_instance)]


def _wave(*shape: int, pace: float = math.sqrt(2)) -> np.ndarray:
    """Numbers with no pattern that a piece could share."""
    return np.cos(pace * np.arange(1, math.prod(shape) + 1) ** 1.5).reshape(shape)


def _instance(ensemble: Ensemble, d: int) -> Instance:
    m_star, m = (-(-width * d // ensemble.d) for width in (ensemble.m_star, ensemble.width))
    model = {"d": d, "m_star": m_star, "m": m, "sensing": ensemble.sensing, "init": "gaussian"}
    return Instance._from(Ensemble.parse(model), 4 * d + 8, seed=0)._view_for_plugins()


def _returned(use: PluginUse, ensemble: Ensemble, d: int) -> Iterator[Any]:
    rng, shared = np.random.default_rng(0), {k: v for k, v in _SHARED.items() if k in use.traits}
    if use.kind == "teacher":
        yield use.call(rng, d, ensemble.m_star)
    elif use.kind == "inputs":
        yield plugin_draws.draw(use, rng, _ROWS, d)
    elif use.kind == "sensing":
        sensing, matrix = PluginSensing(plugin_draws.draw(use, rng, _ROWS, d), use, d), _wave(d, d)
        yield from (sensing.inputs, sensing.measure(matrix), sensing.adjoint(_wave(_ROWS)))
        if "population_loss" in use.traits:
            yield sensing.population_loss(matrix + matrix.T)
    elif use.kind == "loss":
        for size in (1e-3, 0.1, 1, 10, 1e3):
            yield from use.call(size * (1.1 + _wave(32)), size * (1.1 + _wave(32, pace=1)))
    elif use.kind == "optimiser":
        weights, state = _wave(3, 5), dict[str, object]()
        for step in range(1, 9):
            weights = np.array(use.call(weights, _wave(3, 5, pace=step), state, rng, **shared))
            yield weights
    else:
        instance = _instance(ensemble, d)
        if use.kind == "init":
            yield use.call(rng, instance, len(instance.weights))
        elif use.kind == "estimator":
            yield use.call(instance, **shared)
        else:
            yield use.call(instance.weights.T @ instance.weights, instance)


def _summary(returned: Any) -> list[float]:
    values = np.nan_to_num(np.asarray(returned, float).ravel(), nan=1.5, posinf=2.5, neginf=3.5)
    waves = (np.cos(pace * np.arange(1, len(values) + 1)) for pace in (1, math.sqrt(2)))
    numbers = [np.linalg.norm(values), *(values @ wave / np.linalg.norm(wave) for wave in waves)]
    return np.nan_to_num(numbers).tolist()


def probe(use: PluginUse, ensemble: Ensemble) -> Summary:
    """A summary of what a piece returns. It is empty if the piece fails, which its trial reports.

    A piece that takes an instance may be slow, so it gets a small one if it works with that.

    Args:
        use: The piece, with its arguments.
        ensemble: The model in which it is used.
    """
    small = [min(ensemble.d, _SMALL_D)] * (use.kind in ("init", "estimator", "observable"))
    for d in dict.fromkeys([*small, ensemble.d]):
        failures = contextlib.suppress(QsweepError, TypeError, ValueError)
        with failures, blas_threads(1), np.errstate(all="ignore"):
            return [_summary(returned) for returned in _returned(use, ensemble, d)]
    return []


def agree(use: PluginUse, one: Sequence[Sequence[float]], other: Sequence[Sequence[float]]) -> bool:
    """Whether two summaries of a piece are the same but for rounding.

    Args:
        use: The piece.
        one: A summary.
        other: Another.
    """
    share = _ESTIMATORS_ROUNDING if use.kind == "estimator" else _ROUNDING
    return len(one) == len(other) and all(
        np.allclose(first, second, rtol=0, atol=share * first[0])
        for first, second in zip(one, other, strict=True)
    )
