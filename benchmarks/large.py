"""Large runs with flow, against an estimate for gd-exact at the largest stable rate."""

import json

import qsweep
from benchmarks.timing import python, report, timed
from qsweep.engines.objectives.objective import SquareObjective
from qsweep.engines.objectives.sharpness_and_rates import sharpness, target


def measure(d, m_star, n):
    flags = ["--d", d, "--m-star", m_star, "--n", n, "--engine", "flow", "--no-certify"]
    usage = python("-m", "qsweep", "train", *flags, "--format", "json")
    run = json.loads(usage.output)
    assert run["outcome"] == "recovered"
    instance = qsweep.Instance.draw(d, m_star, n)
    start = instance.weights / d**0.5
    objective = SquareObjective(instance, 0)
    rate = 2 / max(sharpness(target(objective)), sharpness(objective.at(start)))
    seconds, _ = timed(qsweep.train, instance, "gd-exact", learning_rate=rate / 2, max_steps=1000)
    estimate = run["time"] / rate * seconds / 1000
    return [
        *(d, m_star, n, f"{run['time']:,.0f}", f"{usage.wall:.1f} s", f"{usage.gigabytes:.2f} GB"),
        *(f"{estimate / 3600:,.1f} h at η = {rate:.2g}", f"{estimate / usage.wall:,.0f}×"),
    ]


qsweep.train(qsweep.Instance.draw(2, 1, 4))  # loads the kernels
report(
    "Large runs",
    ["d", "m*", "n", "T", "flow", "memory", "gd-exact (estimate)", "ratio"],
    [measure(256, 1, 896), measure(100, 10, 2200)],
)
