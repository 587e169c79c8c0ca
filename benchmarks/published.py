"""The simulations of later papers, run again, and the cost of the largest."""

import json

import numpy as np

import qsweep
from benchmarks.timing import python, report
from qsweep.theory import extensive

WIDE = {"d": 100, "m_star": 50, "m": 70, "init": "gaussian"}
NOISY = {"d": 100, "m_star": 30, "m": 40, "delta": 0.5, "init": "gaussian"}
MARTIN = [
    (WIDE, 0.2, 2745, 0.573),
    (WIDE, 0.2, 4372, 0.120),
    (NOISY, 0.02, 2274, 1.32),
    (NOISY, 0.02, 3205, 1.80),
    (NOISY, 0.02, 6000, 0.285),
]
MAILLARD = [(1, 1075, 3.29), (1, 3025, 0.618), (64, 1075, 1.59), (64, 3025, 0.309)]
POWER_LAW = {"d": 400, "m_star": 400, "n": 26_515, "spectrum_exponent": 0.6, "delta": 0.5}
WIDTHS = {1: 0.772, 8: 0.552, 23: 0.584, 400: 0.423}


def measured(published, seeds, model, **training):
    instances = (qsweep.Instance.draw(seed=seed, **model) for seed in range(seeds))
    errors = [run.mse for run in qsweep.train_many(instances, **training)]
    spread = f" ± {np.std(errors, ddof=1) / seeds**0.5:.3f}" if seeds > 1 else ""
    return f"{np.mean(errors):.3f}{spread} ({np.mean(errors) / published - 1:+.1%})"


def martin(model, decay, n, published):
    kappa_star, kappa, delta = model["m_star"] / 100, model["m"] / 100, model.get("delta", 0)
    ours = [
        measured(
            published, 8, model | {"n": n, "sensing": sensing}, engine="erm", weight_decay=decay
        )
        for sensing in ("goe", "centred")
    ]
    theory = extensive.erm_mse(n / 1e4, kappa_star, decay, delta, kappa)
    return [kappa_star, kappa, delta, decay, n / 1e4, published, *ours, f"{theory:.3f}"]


def maillard(starts, n, published):
    model = {"d": 100, "m_star": 50, "m": 50, "n": n, "init": "gaussian", "starts": starts}
    ours = measured(published, 8 if starts == 1 else 1, model, engine="flow", max_time=1000)
    return [starts, n / 1e4, published, ours, f"{extensive.bayes_mse(n / 1e4, 0.5):.3f}"]


def width(m, published):
    model = POWER_LAW | {"m": m, "sensing": "centred", "teacher_scale": 0.6316, "init": "gaussian"}
    return [m, published, measured(published, 4, model, engine="erm", weight_decay=1.228)]


def largest(*flags):
    size = ["--d", 400, "--m-star", 200, "--n", 48_000, "--sensing", "centred"]
    usage = python("-m", "qsweep", "train", *size, *flags, "--format", "json")
    run = json.loads(usage.output)
    costs = f"{usage.cpu:.0f} s", f"{usage.gigabytes:.2f} GB"
    return [run["engine"], run["weight_decay"], run["outcome"], f"{run['mse']:.4f}", *costs]


report(
    "Martin et al., at d = 100",
    ["κ*", "κ", "Δ", "decay", "n/d²", "theirs", "goe", "centred", "theory"],
    [martin(*row) for row in MARTIN],
)
report("Widths at d = 400", ["m", "theirs", "ours"], [width(*row) for row in WIDTHS.items()])
report(
    "Maillard et al., at d = 100",
    ["starts", "n/d²", "theirs", "ours", "Bayes"],
    [maillard(*row) for row in MAILLARD],
)
report(
    "d = 400, m* = 200, n = 48,000; the flow to t = 1,000",
    ["engine", "decay", "outcome", "mse", "CPU time", "memory"],
    [
        largest("--engine", "erm", "--weight-decay", 0.2),
        largest("--engine", "flow", "--weight-decay", 0.2, "--max-time", 1000),
        largest("--engine", "flow", "--max-time", 1000),
    ],
)
