"""How often an exponent's interval and its verdict are right, on synthetic curves."""

import numpy as np
import pandas as pd

import qsweep
from benchmarks.timing import report

TRIALS, EXPONENT = 500, -0.6
SIZES = np.geomspace(100, 10_000, 9)
# Errors of log y, with a row for each seed.
NOISES = {
    "independent": lambda z: 0.1 * z,
    "an offset for each seed": lambda z: 0.03 * z + 0.3 * z[:, :1],
    "a slope for each seed": lambda z: 0.03 * z + 0.1 * z[:, :1] * np.log(SIZES / 1000),
    "nested data": lambda z: 0.1 * z.cumsum(axis=1) / np.arange(1, 10) ** 0.5,
    "heavy tails, at small n": lambda z: 0.1 * np.sinh(z) * (SIZES / 100) ** -0.3,
}
BENT = {
    "a floor": SIZES**EXPONENT + 10_000**EXPONENT,
    "a break, from −0.6 to −1": SIZES**EXPONENT * np.minimum(1, SIZES / 1000) ** 0.4 / SIZES**0.4,
    "a peak": SIZES**EXPONENT * (1 + np.exp(-2 * np.log(SIZES / 1000) ** 2)),
}


def fits(curve, noise, seeds, missing=0.0):
    rng = np.random.default_rng(2000 + seeds)
    for _ in range(TRIALS):
        values = curve * np.exp(noise(rng.standard_normal((seeds, len(SIZES)))))
        table = pd.DataFrame({"n": np.tile(SIZES, seeds), "mse": values.ravel()})
        table["seed"] = table.index // len(SIZES)
        yield qsweep.fit_exponent(table[rng.random(len(table)) >= missing])


def on_a_law(noise, seeds, missing=0.0):
    found = list(fits(SIZES**EXPONENT, noise, seeds, missing))
    covered = np.mean([fit.ci_low <= EXPONENT <= fit.ci_high for fit in found])
    return f"{covered:.0%}, {np.mean([fit.status != 'ok' for fit in found]):.0%}"


def refused(curve, seeds):
    return (
        f"{np.mean([fit.status != 'ok' for fit in fits(curve, NOISES['nested data'], seeds)]):.0%}"
    )


report(
    "On a power law: how often the interval covers, and how often the law is denied",
    ["noise", "3 seeds", "10 seeds", "10 seeds, a third of the rows missing"],
    [[name, on_a_law(f, 3), on_a_law(f, 10), on_a_law(f, 10, 1 / 3)] for name, f in NOISES.items()],
)
report(
    "On other curves, with nested data: how often the law is denied",
    ["curve", "3 seeds", "10 seeds"],
    [[name, refused(curve, 3), refused(curve, 10)] for name, curve in BENT.items()],
)
