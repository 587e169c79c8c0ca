"""Users' sensings through `train`, against a bare NumPy loop and against SciPy's L-BFGS."""

from functools import partial
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

import qsweep
from benchmarks.timing import race, report
from qsweep import define
from qsweep.plugins.plugin_registry import find
from qsweep.plugins.source_bundle import Bundle

RATE, STEPS = 1e-5, 2500


@define.sensing
class rank_two:
    def draw(self, rng, n, d):
        return rng.standard_normal((n, 2, d))

    def measure(self, samples, matrix):
        return np.vecdot(samples @ matrix, samples).sum(axis=1)

    def adjoint(self, samples, values):
        return self.adjoint_weights(samples, values, np.eye(samples.shape[-1]))

    def measure_weights(self, samples, weights):
        products = samples.reshape(-1, samples.shape[-1]) @ weights.T
        return (products**2).reshape(len(samples), -1).sum(axis=1)

    def adjoint_weights(self, samples, values, weights):
        rows = samples.reshape(-1, samples.shape[-1])
        return (weights @ rows.T * values.repeat(2)) @ rows


def bare(instance, labels):
    """It reuses the products, which a sensing's two methods cannot, and checks nothing."""
    rows, w = instance.inputs.reshape(-1, instance.d), instance.weights[0]
    for _ in range(STEPS):
        products = (rows @ w).reshape(-1, 2)
        residuals = (labels - (products**2).sum(axis=1)) * (RATE / instance.n)
        w = w + (products * residuals[:, None]).ravel() @ rows
    return w


def on_the_weights():
    instance = qsweep.Instance.draw(256, 1, 576, sensing="rank_two", m=1, init="gaussian")
    ours = partial(qsweep.train, instance, "gd-exact", learning_rate=RATE, max_steps=STEPS)
    theirs = partial(bare, instance, instance.labels)
    assert np.abs(ours().weights[0] - theirs()).max() < 1e-9
    return ["2,500 steps of a rank-two sensing", *race({"qsweep": ours, "bare": theirs}).values()]


def attention():
    Bundle.read([str(Path(__file__).parents[1] / "config/examples/attention.py")])
    model = {"sensing": "attention", "init": "gaussian", "teacher_scale": 0.5**0.5}
    instance, head = (
        qsweep.Instance.draw(100, 50, 1778, **model),
        find("sensing", "attention").target(),
    )
    x, labels, n, decay = instance.inputs, instance.labels, instance.n, 0.5 / instance.n

    def both(flat):
        w = flat.reshape(100, 100)
        scores = head.measure(x, w.T @ w)
        residuals = head.link(scores) - labels
        total = head.adjoint(x, head.link_adjoint(scores, residuals))
        value = (residuals**2).sum() / (2 * n) + decay * flat @ flat
        return value, (w @ (total + total.T) / n + 2 * decay * w).ravel()

    ours = partial(qsweep.train, instance, "erm", weight_decay=decay)
    target = both(ours().weights.ravel())[0] * (1 + 1e-9)

    def stop(intermediate_result):
        if intermediate_result.fun <= target:
            raise StopIteration

    start, options = instance.weights.ravel() / 10, {"ftol": 0, "gtol": 0}
    theirs = partial(
        minimize, both, start, jac=True, method="L-BFGS-B", callback=stop, options=options
    )
    assert theirs().fun <= target
    return ["`erm` on attention", *race({"qsweep": ours, "SciPy": theirs}, 3).values()]


report(
    "Structured models, in seconds",
    ["work", "qsweep", "bare loop, or SciPy", "ratio"],
    [
        [what, f"{a:.3g}", f"{b:.3g}", f"{a / b:.2f}"]
        for what, a, b in (on_the_weights(), attention())
    ],
)
