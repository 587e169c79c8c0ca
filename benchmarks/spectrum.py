"""The theory for any spectrum, and `erm`, against the public data of WidthQuadraticNetworks."""

import numpy as np

import qsweep
from benchmarks.timing import report
from qsweep.theory.extensive import spectrum_mse

D, DELTA, WIDTHS, SEEDS = 400, 0.1, (1, 9, 23, 400), 2
MODEL = {"spectrum_exponent": 1.25, "teacher_norm": "frobenius", "delta": DELTA}
THEORY = {
    (26_515, 0.12282): (0.25915, 0.02844, 0.04766, 0.05339),
    (87_884, 0.06746): (0.25590, 0.01986, 0.01205, 0.02838),
    (160_000, 0.05): (0.25527, 0.01848, 0.00805, 0.01442),
}
SIMULATED = (0.25965, 0.02891, 0.04801, 0.05519)  # at the first n
EIGENVALUES = np.linalg.eigvalsh(qsweep.Instance.draw(D, D, 1, **MODEL).teacher)


def beside(theirs, ours):
    return f"{theirs:.5f}, {ours:.5f} ({ours / theirs - 1:+.1%})"


def theory(n, decay):
    ours = [spectrum_mse(EIGENVALUES, n, decay, DELTA, m) for m in WIDTHS]
    return ["theory", f"{n:,}", decay, *map(beside, THEORY[n, decay], ours)]


def simulated(n, decay):
    def mean(m):
        model = MODEL | {"m": m, "sensing": "centred", "init": "gaussian"}
        instances = (qsweep.Instance.draw(D, D, n, seed, **model) for seed in range(SEEDS))
        return np.mean([run.mse for run in qsweep.train_many(instances, "erm", weight_decay=decay)])

    return ["erm", f"{n:,}", decay, *map(beside, SIMULATED, map(mean, WIDTHS))]


report(
    "Their mse, then ours",
    ["", "n", "decay", *(f"m = {m}" for m in WIDTHS)],
    [*(theory(*case) for case in THEORY), simulated(*next(iter(THEORY)))],
)
