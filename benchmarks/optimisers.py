"""Minibatch sgd and adam against JAX with Optax."""

from functools import partial

import jax
import numpy as np
import optax

import qsweep
from benchmarks.timing import race, report

RATE, BATCH = 5e-6, 32
PEERS = {"sgd": optax.sgd(RATE, momentum=0.9), "adam": optax.adam(RATE)}


def jax_run(optimiser):
    """Its batches are drawn beforehand, outside the timing."""

    def run(x, y, batches):
        def step(carry, rows):
            b, state = carry
            products = x[rows] @ b
            residuals = (y[rows] - (products**2).sum(axis=1)) / len(rows)
            move, state = optimiser.update(x[rows].T @ (products * -residuals[:, None]), state)
            return (b + move, state), None

        start = jax.numpy.eye(x.shape[1])
        return jax.lax.scan(step, (start, optimiser.init(start)), batches)[0][0]

    return jax.jit(jax.vmap(run))


def compare(engine, d):
    n, steps, peer = 4 * d, max(2**24 // d**2, 8192), jax_run(PEERS[engine])
    instances = [qsweep.Instance.draw(d, 1, n, seed) for seed in range(32)]
    x, y = np.array([i.inputs for i in instances]), np.array([i.labels for i in instances])
    own = {"momentum": 0.9} if engine == "sgd" else {}
    ours = partial(qsweep.train_many, engine=engine, learning_rate=RATE, threshold=0, **own)
    b = peer(x[:1], y[:1], np.tile(np.arange(n), (1, 100, 1)))[0]
    assert np.abs(b @ b.T - ours(instances[:1], max_steps=100)[0].student).max() < 1e-9

    batches = np.random.default_rng(0).permuted(np.tile(np.arange(n), (steps, 1)), axis=1)
    contenders = {"qsweep": partial(ours, instances[:1], max_steps=steps, batch_size=BATCH)}
    assert contenders["qsweep"]()[0].outcome == "unfinished"
    for size in (1, 8, 32):  # runs that share the same number of steps
        arrays = x[:size], y[:size], batches[:, :BATCH].reshape(size, -1, BATCH)
        data = [jax.numpy.asarray(array) for array in arrays]
        contenders[size] = lambda a=data: peer(*a).block_until_ready()
    mine, *others = (seconds / steps for seconds in race(contenders, 12).values())
    theirs = min(others)
    return [engine, d, f"{mine * 1e6:.3g}", f"{theirs * 1e6:.3g}", f"{theirs / mine:.1f}×"]


report(
    f"Steps on batches of {BATCH}, in µs",
    ["engine", "d", "qsweep", "JAX", "ratio"],
    [compare(engine, d) for engine in PEERS for d in (16, 32, 100)],
)
