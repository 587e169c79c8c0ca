"""erm against SciPy's L-BFGS-B and Optax's L-BFGS, at equal distance from the minimiser."""

import jax
import numpy as np
import optax
from scipy.optimize import minimize

import qsweep
from benchmarks.timing import race, report

D, DECAY = 200, 0.2
instance = qsweep.Instance.draw(D, 100, 12_000, sensing="centred")
X, Y = instance.inputs, instance.labels


def objective(flat):
    factor = flat.reshape(D, D)
    products, trace = X @ factor, flat @ flat
    residuals = Y - np.einsum("kj,kj->k", products, products) + trace
    products *= residuals[:, None]
    gradient = (DECAY + residuals.mean()) * factor - X.T @ products / len(X)
    return residuals @ residuals / (2 * len(X)) + DECAY * trace, 2 * gradient.ravel()


def scipy(steps, visit=None):
    options = {"maxiter": steps, "maxfun": 10**6, "ftol": 0, "gtol": 0}
    start = np.eye(D).ravel()
    return minimize(
        objective, start, jac=True, method="L-BFGS-B", options=options, callback=visit
    ).x


SOLVER = optax.lbfgs()


@jax.jit
def optax_step(factor, state, x, y):
    def loss(b):
        trace = (b * b).sum()
        return ((y - ((x @ b) ** 2).sum(axis=1) + trace) ** 2).mean() / 2 + DECAY * trace

    value, gradient = optax.value_and_grad_from_state(loss)(factor, state=state)
    move, state = SOLVER.update(gradient, state, factor, value=value, grad=gradient, value_fn=loss)
    return optax.apply_updates(factor, move), state


def with_optax(steps, visit=None):
    factor, data = jax.numpy.eye(D), (jax.numpy.asarray(X), jax.numpy.asarray(Y))
    state = SOLVER.init(factor)
    for _ in range(steps):
        factor, state = optax_step(factor, state, *data)
        if visit:
            visit(np.asarray(factor))
    return factor.block_until_ready()


def erm(steps):
    return qsweep.train(instance, "erm", weight_decay=DECAY, max_steps=steps)


truth = qsweep.train(instance, "flow", weight_decay=DECAY, max_time=1e4).student


def distance(student):
    return np.linalg.norm(student - truth) / np.linalg.norm(truth - instance.teacher)


def history(solver):
    found = []
    solver(1000, lambda b: found.append(distance(b.reshape(D, D) @ b.reshape(D, D).T)))
    return np.array(found)


histories = {solver: history(solver) for solver in (scipy, with_optax)}
whole, rows = erm(None), []
own = {k: distance(erm(k).student) for k in range(10, 101, 5)}
targets = {goal: min(k for k in own if own[k] <= goal) for goal in (1e-2, 1e-3)}
for goal, steps in (targets | {distance(whole.student): int(whole.final_time)}).items():
    counts = {solver: int(np.argmax(h <= goal)) + 1 for solver, h in histories.items()}
    assert all(h.min() <= goal for h in histories.values())
    counts = {erm: steps, **counts}
    best = race({s: lambda s=s, k=k: s(k) for s, k in counts.items()}, 2)
    cells = [f"{best[solver]:.2f} s, {counts[solver]}" for solver in counts]
    rows.append([f"{goal:.0e}", *cells, f"{min(best[scipy], best[with_optax]) / best[erm]:.1f}×"])
report(
    "The minimiser: time and iterations",
    ["distance", "erm", "SciPy", "Optax", "over the faster peer"],
    rows,
)
