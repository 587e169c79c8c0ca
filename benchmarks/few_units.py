"""Few units at m* = 1: exact steps beside NumPy and JAX, the flow beside SciPy, and leaping."""

import contextlib
import functools
import itertools
import json
import math
import time

import jax
import numpy as np
from scipy.integrate import solve_ivp

import qsweep
from benchmarks.timing import python, race, report, timed

LEVEL = 1e-5
TOLERANCES = [3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6]
EXPLICIT, IMPLICIT = ["RK45", "RK23", "DOP853"], ["BDF", "LSODA", "Radau"]
PATIENCE = 1.5  # a peer is stopped once it has taken this many times the best one's time


def draw(d, m, alpha=6, seed=0):
    return qsweep.Instance.draw(d, 1, alpha * d, seed, m=m, init="gaussian")


def start_of(instance):
    return instance.weights / math.sqrt(len(instance.weights))


def step(w, x, y, rate):
    """For either library."""
    products = w @ x.T
    return w + (products * ((y - (products * products).sum(axis=0)) * (rate / len(y)))) @ x


def step_by_rows(b, x, y, rate):
    products = x @ b
    return b + x.T @ (
        products * ((y - (products * products).sum(axis=1)) * (rate / len(y)))[:, None]
    )


def exact_steps(d, m):
    """Each peer gets the better of two layouts. Our time is that of a whole run."""
    instance, count, rate = (
        draw(d, m),
        {128: 20_000, 192: 10_000, 256: 6000, 512: 2000, 2048: 300}[d],
        1e-3 / d**2,
    )
    x, y, start, few = instance.inputs, instance.labels, start_of(instance), count // 10
    on_device = jax.numpy.asarray(x), jax.numpy.asarray(y)

    def in_numpy(rule, w, count=few):
        for _ in range(count):
            w = rule(w, x, y, rate)
        return w

    def in_jax(rule, w):
        loop = jax.jit(
            lambda w, *data: jax.lax.fori_loop(0, few, lambda _, w: rule(w, *data, rate), w)
        )
        assert np.allclose(loop(w, *on_device), in_numpy(rule, w), rtol=0, atol=1e-9)
        return lambda: loop(w, *on_device).block_until_ready()

    def ours(steps=count):
        return qsweep.train(instance, "gd-exact", learning_rate=rate, max_steps=steps)

    assert np.allclose(ours(few).weights, in_numpy(step, start), rtol=0, atol=1e-9)
    contenders = {"ours": ours}
    for k, (rule, w) in enumerate([(step, start), (step_by_rows, start.T.copy())]):
        contenders["NumPy", k] = lambda rule=rule, w=w: in_numpy(rule, w)
        contenders["JAX", k] = in_jax(rule, w)
    best = race(contenders, 3)
    own, peers = (
        best["ours"] / count,
        [min(best[name, 0], best[name, 1]) / few for name in ("NumPy", "JAX")],
    )
    return [d, m, *(f"{1e6 * each:,.0f}" for each in (own, *peers)), f"{min(peers) / own:.1f}×"]


class Flow:
    """As SciPy takes it, with an analytic Jacobian and an E that forms no matrix."""

    def __init__(self, instance):
        self.x, self.y, self.start = instance.inputs, instance.labels, start_of(instance)
        values, vectors = np.linalg.eigh(instance.teacher)
        self.size, self.unit = values[-1], vectors[:, -1].copy()

    def velocity(self, _, flat):
        products = flat.reshape(self.start.shape) @ self.x.T
        residuals = (self.y - (products * products).sum(axis=0)) / len(self.y)
        return ((products * residuals) @ self.x).ravel()

    def jacobian(self, _, flat):
        x, (m, d) = self.x, self.start.shape
        products, blocks = flat.reshape(m, d) @ x.T, np.empty((m, d, m, d))
        residuals = self.y - (products * products).sum(axis=0)
        for a, b in zip(*np.tril_indices(m), strict=True):
            shares = ((a == b) * residuals - 2 * products[a] * products[b]) / len(x)
            blocks[a, :, b] = blocks[b, :, a] = (x.T * shares) @ x
        return blocks.reshape(m * d, m * d)

    def excess(self, flat):
        weights = flat.reshape(self.start.shape)
        along = weights @ self.unit
        rest = weights - along[:, None] * self.unit
        gram, short = rest @ rest.T, along @ along - self.size
        loss = short**2 + 2 * along @ gram @ along + np.vdot(gram, gram)
        return math.log((loss + (short + gram.trace()) ** 2 / 2) / LEVEL)

    def time(self, method, tolerance, end, deadline=math.inf):
        """T, which is infinite if it is beyond `end`, and NaN if the deadline comes first."""

        def crossing(_, flat):
            if time.perf_counter() > deadline:
                raise TimeoutError
            return self.excess(flat)

        crossing.terminal = True
        options = {"events": crossing, "rtol": tolerance, "atol": tolerance / 100}
        options |= {"jac": self.jacobian} if method in IMPLICIT else {}
        found = solve_ivp(self.velocity, (0, end), self.start.ravel(), method, **options).t_events
        return found[0][0] if len(found[0]) else math.inf


def flow(d, m, seeds):
    """Over the first seeds that recover."""
    drawn = (draw(d, m, seed=seed) for seed in itertools.count())
    recovering = (instance for instance in drawn if qsweep.train(instance, "flow").time)
    instances = list(itertools.islice(recovering, seeds))
    flows = list(map(Flow, instances))

    def ours():
        return np.array([run.time for run in qsweep.train_many(instances, "flow")])

    def theirs(method, tolerance, seconds=math.inf):
        deadline, pairs = time.perf_counter() + seconds, zip(flows, 1.5 * found, strict=True)
        return np.array([one.time(method, tolerance, end, deadline) for one, end in pairs])

    found = ours()
    truth = theirs(*(("DOP853", 1e-9) if m == 1 else ("BDF", 1e-6)))
    error, fastest, peers = np.abs(found / truth - 1).max(), math.inf, {}
    for method in EXPLICIT + IMPLICIT if m == 1 else IMPLICIT + EXPLICIT:
        # A peer gets the loosest tolerance that brings it within twice our worst error.
        with contextlib.suppress(TimeoutError):
            for tolerance in TOLERANCES:
                seconds, times = timed(theirs, method, tolerance, PATIENCE * fastest)
                if np.abs(times / truth - 1).max() <= 2 * error:
                    peers[method], fastest = tolerance, min(fastest, seconds)
                    break
    contenders = {name: functools.partial(theirs, name, peers[name]) for name in peers}
    best = race(contenders | {"ours": ours}, 5 if fastest < 2 else 1)
    own, peer = best.pop("ours"), min(best, key=best.get)
    each = [f"{1e3 * seconds / seeds:,.0f}" for seconds in (own, best[peer])]
    return [d, m, seeds, f"{error:.2%}", *each, peer, f"{best[peer] / own:.1f}×"]


def leaping(seed):
    """The time of gd-exact is estimated from 20,000 of its millions of steps."""
    instance = draw(256, 2, alpha=4, seed=seed)
    rate = qsweep.train(instance, learning_rate="auto", max_steps=0).learning_rate
    run = qsweep.train(instance, learning_rate=rate)
    own = race({0: lambda: qsweep.train(instance, learning_rate=rate)})[0]
    seconds, exact = timed(qsweep.train, instance, "gd-exact", learning_rate=rate, max_steps=20_000)
    seconds *= run.final_time / exact.final_time
    times = f"{own:.2f}", f"{seconds:.0f}", f"{seconds / own:,.0f}×"
    return [seed, run.outcome, f"{run.final_time:,.0f}", *times]


def largest(seed):
    given = f"--d 4096 --m-star 1 --n {6 * 4096} --m 1 --init gaussian --learning-rate auto"
    given += f" --seed {seed}"
    usage = python("-m", "qsweep", "train", *given.split(), "--no-certify", "--format", "json")
    outcome = json.loads(usage.output)["outcome"]
    return [seed, outcome, f"{usage.cpu:.0f} s", f"{usage.gigabytes:.2f} GB"]


if __name__ == "__main__":
    report(
        "Few units: µs for an exact step, at α = 6",
        ["d", "m", "gd-exact", "NumPy", "JAX", "over the better"],
        [exact_steps(d, 1) for d in (128, 192, 256, 512, 2048)]
        + [exact_steps(d, 4) for d in (128, 512, 2048)],
    )
    report(
        "Few units: ms for the flow, at α = 6",
        ["d", "m", "seeds", "worst error in T", "flow", "SciPy", "its best", "ratio"],
        [flow(*sizes) for sizes in [(128, 1, 5), (128, 4, 3), (512, 1, 3)]],
    )
    report(
        "Few units: seconds for descent at d = 256, m = 2, α = 4",
        ["seed", "outcome", "time", "gd", "gd-exact", "ratio"],
        map(leaping, range(4)),
    )
    report(
        "One neuron at d = 4,096, α = 6",
        ["seed", "outcome", "CPU time", "memory"],
        [largest(0)],
    )
