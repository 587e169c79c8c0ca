"""A small study with each kind of piece in plugin.py, and the plain loops that it must match."""

import numpy as np
import pytest
from studies import PLUGIN, table

from qsweep import Instance
from qsweep.plugins.source_bundle import Bundle

_SHORT = {"d": 4, "n": 12, "seeds": 2, "learning_rate": 2e-3, "max_steps": 300, "threshold": 0}
SWEEPS = [
    _SHORT | {"teacher": "spiked", "gap": [0.5, 2], "inputs": "student_t", "init": "near"},
    _SHORT | {"sensing": "masked", "loss": "huber", "knee": 0.5, "engine": "heavy_ball"},
    {"d": 4, "n": 12, "seeds": 2, "engine": "ridge", "penalty": 0.5},
]
SWEEPS[0] |= {"engine": "gd-exact"}
RECORD = ["moment", "diagonal"]


def matrices(instance):
    x = instance.inputs
    return (x + x.mT) / 2 if x.ndim == 3 else x[:, :, None] * x[:, None, :]


def loop(instance, slope, rule, steps=300, decay=0.0):
    samples, state = matrices(instance), {}
    weights = instance.weights / np.sqrt(len(instance.weights))
    labels = np.tensordot(samples, instance.teacher) + instance.noise
    for _ in range(steps):
        slopes = slope(np.tensordot(samples, weights.T @ weights) - labels)
        gradient = weights @ np.tensordot(slopes, samples, 1) / instance.n + decay * weights
        weights = rule(weights, gradient, state)
    return weights.T @ weights


def descent(weights, gradient, state):
    return weights - 2e-3 * gradient


def _momentum(weights, gradient, state):
    state["v"] = 0.9 * state.get("v", 0) + gradient
    return weights - 2e-3 * state["v"]


def _expected(row):
    if row.engine == "gd-exact":
        model = {"teacher": "spiked", "gap": row.gap, "inputs": "student_t", "init": "near"}
        instance = Instance.draw(4, 1, 12, row.seed, **model)
        return instance, loop(instance, np.positive, descent)
    instance = Instance.draw(4, 1, 12, row.seed, sensing=row.sensing)
    if row.engine == "heavy_ball":
        return instance, loop(instance, lambda residuals: residuals.clip(-0.5, 0.5), _momentum)
    features = matrices(instance).reshape(12, -1)
    flat = np.linalg.solve(features.T @ features + 0.5 * np.eye(16), instance.labels @ features)
    return instance, flat.reshape(4, 4)


def assert_as_plain_loops(output):
    Bundle.read([PLUGIN])
    runs, along = table(output).query("d == 4"), table(output, "trajectories")
    assert len(runs) == 8
    for row in runs.itertuples():
        instance, student = _expected(row)
        assert row.final_spectrum == pytest.approx(np.linalg.eigvalsh(student)[::-1], abs=1e-10)
        assert row.population_loss == pytest.approx(instance.population_loss(student))
        assert (row.estimated_on == "fresh samples") == (row.engine != "ridge")
        last = along[(along["group"] == row.group) & (along["seed"] == row.seed)].iloc[-1]
        assert last["moment"] == pytest.approx(student.trace())
        assert last["diagonal"] == pytest.approx(np.diag(student - instance.teacher))
