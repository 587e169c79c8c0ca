"""Two classic solvers for complex phase retrieval, as plugins.

The student is one complex row w, and an input x has the label |w·x|².
"""

import numpy as np

from qsweep import define


@define.optimiser
def wirtinger_flow(weights, gradient, state, rng, *, ramp=330, largest_step=0.2):
    """Gradient descent with the rising step of Candès, Li and Soltanolkotabi (2015)."""
    state["steps"] = state.get("steps", 0) + 1
    start_size = state.setdefault("start_size", np.vdot(weights, weights).real)
    step = min(1 - np.exp(-state["steps"] / ramp), largest_step)
    return weights - step / start_size * gradient


@define.estimator
def gerchberg_saxton(instance, *, rounds=500):
    """Alternate between guessing the phases and solving a least-squares problem."""
    inputs, moduli, w = instance.inputs, np.sqrt(instance.labels.clip(0)), instance.weights[0]
    inverse = np.linalg.pinv(inputs)
    for _ in range(rounds):
        w = inverse @ (moduli * np.exp(1j * np.angle(inputs @ w)))
    return np.outer(w.conj(), w)
