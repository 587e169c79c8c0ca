"""gd against taking every step."""

import numpy as np

import qsweep
from benchmarks.timing import report, timed
from qsweep.engines.settings import paper_budget

# Exact descent is run in full, so only seeds that recover within the paper's budget are used.
# The slower ones would raise the ratio.
drawn = [qsweep.Instance.draw(16, 1, 38, seed) for seed in range(10)]
runs = qsweep.train_many(drawn, learning_rate=0.003, max_steps=paper_budget(16))
instances = [instance for instance, run in zip(drawn, runs, strict=True) if run.time]
fast, leapt = timed(qsweep.train_many, instances, "gd", learning_rate=0.003)
slow, exact = timed(qsweep.train_many, instances, "gd-exact", learning_rate=0.003)
error = max(abs(a.time / b.time - 1) for a, b in zip(leapt, exact, strict=True))
assert error < 0.01
median = np.median([run.time for run in exact])
report(
    "Leaping, at d = 16, n = 38",
    ["seeds", "median T", "gd", "gd-exact", "ratio", "worst difference in T"],
    [
        [
            len(instances),
            f"{median:,.0f}",
            f"{fast * 1e3:.0f} ms",
            f"{slow:.0f} s",
            f"{slow / fast:,.0f}×",
            f"{error:.3%}",
        ]
    ],
)
