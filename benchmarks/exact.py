"""gd-exact against JAX, NumPy and a numba loop that calls BLAS, and against the core's limit."""

from functools import partial

import numpy as np

import qsweep
from benchmarks import peers
from benchmarks.timing import race, report

RATE = 0.001  # stable for every instance here, so that no run stops early


def compare(d, n):
    # Peers get the better of two batch sizes. Their cost per step does not depend on the number
    # of steps, so they take fewer; qsweep's includes setting up and its checks.
    instances = [qsweep.Instance.draw(d, 1, n, seed) for seed in range(64)]
    x, y = np.array([i.inputs for i in instances]), np.array([i.labels for i in instances])
    steps = max(300, 2**17 // d**2)
    long = max(10_000, 2**24 // d**2)
    ours = partial(qsweep.train_many, engine="gd-exact", learning_rate=RATE, threshold=0)
    expected = np.array([run.student for run in ours(instances, max_steps=steps)])

    def agree(factors):
        factors = np.asarray(factors)
        assert np.abs(factors @ factors.transpose(0, 2, 1) - expected[: len(factors)]).max() < 1e-9

    contenders = {}
    for size in (8, 64):
        data = x[:size], y[:size]
        contenders["NumPy", size, steps] = partial(peers.numpy_batch, *data, RATE, steps)
        for k, form in enumerate(peers.jax_batches(RATE, steps)):
            contenders["JAX", size, steps, k] = lambda f=form, a=data: f(*a).block_until_ready()
    contenders["BLAS", 8, steps] = lambda: [
        peers.blas_loop(x[s], y[s], RATE, steps) for s in range(8)
    ]
    for function in contenders.values():
        agree(function())
    assert {run.outcome for run in ours(instances[:4], max_steps=long)} == {"unfinished"}
    contenders["qsweep", 4, long] = partial(ours, instances[:4], max_steps=long)
    square = np.ones((1500, 1500))
    contenders["dgemm", 1, 1] = lambda: square @ square

    best = {}
    for (name, size, count, *_), seconds in race(contenders).items():
        best[name] = min(best.get(name, np.inf), seconds / size / count)
    own, peak = best["qsweep"], 2 * 1500**3 / best["dgemm"]
    return [
        d,
        n,
        *(f"{best[name] * 1e6:.3g}" for name in ("qsweep", "JAX", "NumPy", "BLAS")),
        f"{min(best['JAX'], best['NumPy']) / own:.1f}×",
        f"{best['BLAS'] / own:.1f}×",
        f"{4 * n * d * d / own / peak:.0%} of {peak / 1e9:.0f} GFLOP/s",
    ]


report(
    "Exact steps, in µs",
    [
        "d",
        "n",
        "gd-exact",
        "JAX",
        "NumPy",
        "BLAS loop",
        "over JAX or NumPy",
        "over BLAS loop",
        "of dgemm",
    ],
    [compare(d, n) for d in (4, 8, 16, 32) for n in (3 * d, 3 * d + 1)],
)
