"""How often the certificates agree with CVXPY, and how well theory predicts complex signals."""

import sys
from collections import Counter
from pathlib import Path

import numpy as np

import qsweep
from benchmarks.timing import report
from qsweep.theory.thresholds import predicted_samples

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from witnesses import cvxpy_says


def against_cvxpy(field, criterion, d=6):
    counts = Counter()
    for seed in range(1000, 1100):
        whole = qsweep.Instance.draw(d, 1, d * d + 2, seed, field=field)
        least = qsweep.unique_threshold(whole, criterion=criterion)
        for n in (least - 1, least):
            instance = qsweep.Instance.draw(d, 1, n, seed, field=field)
            assert qsweep.certify(instance, criterion=criterion).unique is (n == least)
            theirs = cvxpy_says(instance, criterion)
            counts["unclear" if theirs is None else theirs == (n == least)] += 1
    return [field, criterion, counts[True], counts[False], counts["unclear"]]


def mean_with_error(values):
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.3f}"


def conjecture(d, m_star, seeds):
    drawn = (qsweep.Instance.draw(d, m_star, d * d + 2, k, field="complex") for k in range(seeds))
    found = [(qsweep.unique_threshold(instance) - 0.5) / d for instance in drawn]
    return [
        d,
        m_star,
        seeds,
        mean_with_error(found),
        f"{predicted_samples(d, m_star, 'complex') / d:.3f}",
    ]


def cosine(alpha, d=768):
    model, found = {"field": "complex", "m": 1, "init": "optimal-spectral"}, []
    for seed in range(16):
        instance = qsweep.Instance.draw(d, 1, alpha * d, seed, **model)
        (w,), teacher = instance.weights, instance.teacher
        found.append(abs(w @ teacher @ w.conj() / (w @ w.conj()) / teacher.trace()) ** 0.5)
    return [alpha, mean_with_error(found)]


report(
    "Verdicts on both sides of 100 seeds' thresholds, at d = 6",
    ["field", "criterion", "CVXPY agrees", "disagrees", "is unclear"],
    [against_cvxpy(f, c) for f in ("real", "complex") for c in ("unique", "least-trace")],
)
report(
    "The complex conjecture, at sizes and ranks that it was not made on",
    ["d", "m*", "seeds", "mean threshold", "conjecture"],
    [
        conjecture(*case)
        for case in [(12, 1, 300), (48, 1, 40), (16, 2, 100), (32, 2, 30), (24, 3, 30), (16, 6, 40)]
    ],
)
report("The optimal spectral start at d = 768", ["α", "cosine"], [cosine(2), cosine(4)])
