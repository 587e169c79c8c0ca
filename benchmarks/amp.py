"""Message passing against the published figures of Maillard et al., at κ* = 0.5."""

import time

import numpy as np

import qsweep
from benchmarks.timing import report
from qsweep.theory.extensive import bayes_mse

SEEDS = {100: 100, 200: 4}
PUBLISHED = {
    (0.2, 0): {100: 0.836, 200: 0.806},
    (0.3, 0): {100: 0.274, 200: 0.266},
    (0.3, 0.5): {100: 0.698, 200: 0.698},
}


def timed_run(d, a, delta, seed):
    began = time.process_time()
    instance = qsweep.Instance.draw(d, d // 2, round(a * d * d), seed, delta=delta)
    return qsweep.train(instance, "amp"), time.process_time() - began


def row(d, a, delta):
    runs, seconds = zip(*(timed_run(d, a, delta, seed) for seed in range(SEEDS[d])), strict=True)
    errors, theirs = np.array([run.mse for run in runs]), PUBLISHED[a, delta][d]
    spread = errors.std(ddof=1) / len(errors) ** 0.5
    ours = f"{errors.mean():.3f} ± {spread:.3f} ({errors.mean() / theirs - 1:+.1%})"
    converged = f"{sum(run.outcome == 'stalled' for run in runs)} of {len(runs)}"
    costs = f"{np.median([run.final_time for run in runs]):.0f}", f"{max(seconds):.1f} s"
    return [d, a, delta, theirs, ours, f"{bayes_mse(a, 0.5, delta):.3f}", converged, *costs]


timed_run(4, 1, 0, 0)  # loads the kernels
report(
    "Maillard et al., with rank-one sensing",
    ["d", "n/d²", "Δ", "theirs", "ours", "Bayes", "converged", "median rounds", "most CPU time"],
    [row(d, *case) for d in SEEDS for case in PUBLISHED],
)
