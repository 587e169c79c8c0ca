"""flow against SciPy's LSODA and diffrax's Kvaerno5, at equal accuracy in T."""

import diffrax
import jax
import numpy as np
import optimistix
from scipy.integrate import solve_ivp

import qsweep
from benchmarks.timing import race, report

LEVEL = 1e-5
TOLERANCES = [1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6, 1e-7]


def excess(b, teacher):
    error = b @ b.T - teacher
    return (error**2).sum() + error.trace() ** 2 / 2 - LEVEL


def lsoda(instance, tolerance):
    x, y, d, n = instance.inputs, instance.labels, instance.d, instance.n
    scaled, diagonal = x.T / n, np.arange(d)

    def velocity(_, flat):
        products = x @ flat.reshape(d, d)
        products *= (y - np.einsum("kj,kj->k", products, products))[:, None]
        return (scaled @ products).ravel()

    def jacobian(_, flat):
        products = x @ flat.reshape(d, d)
        rows = (x[:, :, None] * products[:, None, :]).reshape(n, -1)
        matrix = rows.T @ (-2 / n * rows)
        residuals = y - np.einsum("kj,kj->k", products, products)
        matrix.reshape(d, d, d, d)[:, diagonal, :, diagonal] += (scaled * residuals) @ x
        return matrix

    def crossing(_, flat):
        return excess(flat.reshape(d, d), instance.teacher)

    crossing.terminal = True
    options = {"jac": jacobian, "events": crossing, "rtol": tolerance, "atol": tolerance / 100}
    found = solve_ivp(velocity, (0, 1e9), np.eye(d).ravel(), "LSODA", **options).t_events[0]
    return found[0] if len(found) else np.inf


@jax.jit
def _kvaerno(x, y, teacher, tolerance):
    def velocity(t, b, args):
        products = x @ b
        return x.T @ (products * (y - (products**2).sum(axis=1))[:, None]) / len(x)

    event = diffrax.Event(
        lambda t, y, args, **_: excess(y, teacher) / LEVEL, optimistix.Newton(1e-6, 1e-6)
    )
    return diffrax.diffeqsolve(
        diffrax.ODETerm(velocity),
        diffrax.Kvaerno5(),
        t0=0.0,
        t1=1e9,
        dt0=1e-3,
        y0=jax.numpy.eye(x.shape[1]),
        stepsize_controller=diffrax.PIDController(tolerance, tolerance / 100),
        event=event,
        throw=False,
    ).ts[-1]


def kvaerno(instance, tolerance):
    return float(_kvaerno(instance.inputs, instance.labels, instance.teacher, tolerance))


def compare(d):
    instances = [qsweep.Instance.draw(d, 1, 3 * d, seed) for seed in range(10)]
    truth = np.array([lsoda(instance, 1e-10) for instance in instances])

    def error(function):
        return np.abs(np.array(function()) / truth - 1).max()

    contenders = {"flow": lambda: [run.time for run in qsweep.train_many(instances, "flow")]}
    target = error(contenders["flow"])
    assert target < 0.005
    for name, solver in [("LSODA", lsoda), ("diffrax", kvaerno)]:
        # A peer gets the loosest tolerance that brings it within twice our worst error.
        for tolerance in TOLERANCES:
            contenders[name] = lambda s=solver, t=tolerance: [s(i, t) for i in instances]
            if error(contenders[name]) <= 2 * target:
                break
    best = race(contenders, 3)
    return [
        [
            d,
            name,
            f"{seconds * 100:.3g}",
            f"{error(contenders[name]):.3%}",
            f"{seconds / best['flow']:.0f}×",
        ]
        for name, seconds in best.items()
    ]


report(
    "The flow, at n = 3d",
    ["d", "solver", "ms a run", "worst error in T", "time over flow's"],
    compare(8) + compare(16),
)
