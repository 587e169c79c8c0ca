"""How often the status of a limit is right, on synthetic thresholds whose law is known."""

from collections import Counter

import numpy as np

import qsweep
from benchmarks.timing import report

TRIALS, SEED = 200, 7_000_000  # the tests, on which the status was designed, use seed 0
WIDE, NARROW = [16, 32, 64, 128, 256], [8, 12, 16, 24]


def settling(exponent):
    """From about 2 at d = 16 towards a limit."""

    def law(rng, d):
        return 2 + rng.uniform(0.8, 1.6) * (1 - (d / 16) ** -exponent)

    return law


def level(rng, d):
    return np.full(len(d), rng.uniform(2, 4))


def logarithmic(rng, d):
    return 2 + rng.uniform(0.4, 1.0) * np.log(d / 16)


def root(rng, d):
    return 2 * (d / 16) ** rng.uniform(0.2, 0.5)


# The right status, the law, the values of d, and the seeds at each. A seed's noise is 0.25.
CASES = [
    ("ok", "d^−0.4", settling(0.4), WIDE, 600),
    ("ok", "d^−0.5", settling(0.5), WIDE, 600),
    ("ok", "1/d", settling(1), WIDE, 100),
    ("ok", "constant", level, WIDE, 100),
    ("grows", "log d", logarithmic, WIDE, 100),
    ("grows", "log d", logarithmic, WIDE[:4], 600),
    ("grows", "d^0.2 to d^0.5", root, WIDE, 20),
    ("not constrained", "d^−0.4", settling(0.4), WIDE, 3),
    ("not constrained", "d^−0.4", settling(0.4), NARROW, 20),
    ("not constrained", "log d", logarithmic, NARROW, 5),
    # Between enough and too little, only one status is wrong.
    ("any but grows", "d^−0.4", settling(0.4), WIDE, 30),
    ("any but ok", "log d", logarithmic, WIDE, 10),
]


def main(seed=SEED):
    rows, statuses = [], ["ok", "grows", "not constrained"]
    for number, (right, name, law, sizes, seeds) in enumerate(CASES):
        rng, d = np.random.default_rng([seed, number]), np.repeat(sizes, seeds)
        tables = (
            {"d": d, "alpha": law(rng, d) + rng.normal(0, 0.25, len(d))} for _ in range(TRIALS)
        )
        found = Counter(qsweep.fit_limit(table).status for table in tables)
        shares = [f"{found[status] / TRIALS:.1%}" for status in statuses]
        rows.append([right, name, f"{sizes[0]} to {sizes[-1]}", seeds, *shares])
    report(
        f"The limit's status, in {TRIALS} trials", ["right", "law", "d", "seeds", *statuses], rows
    )


if __name__ == "__main__":
    main()
