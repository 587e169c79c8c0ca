"""A user's optimiser through `train`, against the same rule in a bare NumPy loop."""

from functools import partial

import numpy as np

import qsweep
from benchmarks.timing import race, report
from qsweep import define

RATE, STEPS = 1e-5, 20_000


@define.optimiser
def heavy_ball(weights, gradient, state, rng, *, learning_rate, beta=0.9):
    state["push"] = beta * state.get("push", 0) + gradient
    return weights - learning_rate * state["push"]


def bare(instance):
    """It checks nothing, and records nothing."""
    x, y, weights, state = instance.inputs, instance.labels, np.eye(instance.d), {}
    for _ in range(STEPS):
        products = x @ weights.T
        residuals = (np.einsum("ij,ij->i", products, products) - y) / len(y)
        gradient = (products * residuals[:, None]).T @ x
        weights = heavy_ball(weights, gradient, state, None, learning_rate=RATE)
    return weights.T @ weights


def compare(d, alpha):
    instance = qsweep.Instance.draw(d, 1, alpha * d)
    options = {"learning_rate": RATE, "max_steps": STEPS}
    ours = partial(qsweep.train, instance, "heavy_ball", **options)
    assert np.abs(ours().student - bare(instance)).max() < 1e-9
    mine, theirs = race({"qsweep": ours, "bare": partial(bare, instance)}, 7).values()
    micro = (f"{seconds / STEPS * 1e6:.3g}" for seconds in (mine, theirs))
    return [d, alpha * d, *micro, f"{mine / theirs:.2f}"]


report(
    "A step of a user's optimiser, in µs",
    ["d", "n", "qsweep", "bare loop", "ratio"],
    [compare(d, alpha) for d, alpha in [(8, 3), (32, 3), (32, 12)]],
)
