"""Complex runs: exact steps against a complex NumPy loop, and the flow against LSODA."""

from functools import partial

import numpy as np
from scipy.integrate import solve_ivp

import qsweep
from benchmarks.timing import race, report

TOLERANCES = [1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6]


def loop(x, labels, w, rate, steps):
    """Both products read the same array, and neither copies it."""
    for _ in range(steps):
        products = x @ w
        residuals = (labels - products.real**2 - products.imag**2) * (rate / len(x))
        w = w + ((residuals * products).conj() @ x).conj()
    return w


def steps(d):
    instance = qsweep.Instance.draw(d, 1, round(4.5 * d), field="complex", m=1, init="gaussian")
    rate, count = 1e-3 / d, 2500
    ours = partial(qsweep.train, instance, "gd-exact", learning_rate=rate, max_steps=count)
    theirs = partial(loop, instance.inputs, instance.labels, instance.weights[0], rate, count)
    assert np.abs(ours().weights[0] - theirs()).max() < 1e-10
    mine, numpy = race({"qsweep": ours, "NumPy": theirs}, 3).values()
    return [d, *(f"{1e6 * time / count:.3g}" for time in (mine, numpy)), f"{numpy / mine:.2f}×"]


def lsoda(instance, tolerance):
    """On the 2d² real numbers of the weights, with the analytic Jacobian."""
    x, y, d, n = instance.inputs, instance.labels, instance.d, instance.n
    conjugates, diagonal = x.conj(), np.arange(d)

    def parts(flat):
        products = flat.view(complex).reshape(d, d) @ x.T
        return products, (y - (products.real**2 + products.imag**2).sum(axis=0)) / n

    def velocity(_, flat):
        products, residuals = parts(flat)
        return ((products * residuals) @ conjugates).view(float).ravel()

    def jacobian(_, flat):
        products, residuals = parts(flat)
        rows = (
            np.ascontiguousarray(products.T[:, :, None] * conjugates[:, None])
            .view(float)
            .reshape(n, -1)
        )
        matrix, g = rows.T @ (-2 / n * rows), (x.T * residuals) @ conjugates
        block = np.stack([g, 1j * g], axis=1).reshape(2 * d, d).view(float)
        matrix.reshape(d, 2 * d, d, 2 * d)[diagonal, :, diagonal] += block
        return matrix

    def crossing(_, flat):
        w = np.ascontiguousarray(flat).view(complex).reshape(d, d)
        error = w.conj().T @ w - instance.teacher
        return (np.vdot(error, error) + error.trace() ** 2).real / 2 - 1e-5

    crossing.terminal, start = True, np.eye(d, dtype=complex).view(float).ravel()
    options = {"jac": jacobian, "events": crossing, "rtol": tolerance, "atol": tolerance / 100}
    found = solve_ivp(velocity, (0, 1e9), start, "LSODA", **options).t_events[0]
    return found[0] if len(found) else np.inf


def flow(d):
    instances = [qsweep.Instance.draw(d, 1, 5 * d, seed, field="complex") for seed in range(4)]
    truth = np.array([lsoda(instance, 1e-8) for instance in instances])

    def ours():
        return [run.time for run in qsweep.train_many(instances, "flow")]

    def theirs(tolerance):
        return [lsoda(instance, tolerance) for instance in instances]

    error = np.abs(ours() / truth - 1).max()
    loosest = next(t for t in TOLERANCES if np.abs(theirs(t) / truth - 1).max() <= 2 * error)
    mine, scipy = race({"flow": ours, "LSODA": partial(theirs, loosest)}, 3).values()
    return [d, f"{error:.3%}", f"{250 * mine:.3g}", f"{250 * scipy:.3g}", f"{scipy / mine:.0f}×"]


report(
    "An exact step of one complex neuron at α = 4.5, in µs",
    ["d", "`gd-exact`", "NumPy", "speed-up"],
    [steps(d) for d in (128, 256, 512)],
)
report(
    "The complex flow at α = 5, in ms a run",
    ["d", "worst error in T", "`flow`", "LSODA", "speed-up"],
    [flow(16)],
)
