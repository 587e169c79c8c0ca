"""The certificate against CVXPY, at the median threshold, where it is hardest."""

import warnings

import cvxpy
import numpy as np

import qsweep
from benchmarks.timing import race, report


def by_cvxpy(instance):
    """Whether no fit has trace outside the teacher's range; None if the solver is unsure."""
    x, outside = instance.inputs, np.linalg.eigh(instance.teacher)[1][:, :-1]
    fit = cvxpy.Variable((instance.d, instance.d), PSD=True)
    lifted = (x[:, :, None] * x[:, None, :]).reshape(instance.n, -1)
    problem = cvxpy.Problem(
        cvxpy.Maximize(cvxpy.trace(outside @ outside.T @ fit)),
        [lifted @ cvxpy.vec(fit, "C") == instance.labels],
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            problem.solve("CLARABEL")
    except cvxpy.SolverError:
        return None
    return None if 3e-4 < problem.value < 3e-2 else bool(problem.value < 1e-3)


def compare(d, n):
    instances = [qsweep.Instance.draw(d, 1, n, seed) for seed in range(20)]
    contenders = {
        "ours": lambda: [qsweep.certify(instance).unique for instance in instances],
        "peer": lambda: list(map(by_cvxpy, instances)),
    }
    pairs = zip(contenders["ours"](), contenders["peer"](), strict=True)
    same = [ours == theirs for ours, theirs in pairs if theirs is not None]
    assert all(same)
    ours, peer = (seconds / len(instances) * 1e3 for seconds in race(contenders, 2).values())
    return [
        d,
        n,
        f"{ours:.2g}",
        f"{peer:.0f}",
        f"{peer / ours:.0f}×",
        f"{len(same)} of {len(instances)}",
    ]


report(
    "Certificates, in ms",
    ["d", "n", "certify", "CVXPY with Clarabel", "ratio", "CVXPY is clear, and agrees"],
    [compare(16, 33), compare(32, 71)],
)
