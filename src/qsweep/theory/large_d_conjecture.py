"""The equations behind qsweep's conjecture for the threshold α = n/d as d → ∞, at teacher rank r.

Let U span the teacher's range and V its complement. The teacher is the only positive semidefinite
fit when there are multipliers y, one for each input x, whose Y = Σ y·xxᵀ has YU = 0 and VᵀYV ≻ 0.
Let s = |Uᵀx|, which follows the χ law with r degrees of freedom, let h be standard normal, and let
E be the mean over both. Gordon's inequality turns YU = 0 into moment conditions on y(s, h). If VᵀYV
has a free compound Poisson spectrum, it is positive definite when α·E[y/(1+y)] ≥ 1 at some scale of
y. So let y > −1 maximise the concave function

    h·s·y − t·s²y²/2 + μ·s²y + ν·y/(1+y),

and solve for the Lagrange multipliers t, μ and ν, and for α:

    E[s²y] = 0,    E[hsy] = t·E[s²y²],    α·E[y/(1+y)] = 1,    α·t²·E[s²y²] = r.

This is a heuristic, not a proof. docs/science/limit.md compares it with certified thresholds.
"""

import functools
import math

import numpy as np

from qsweep._util.array_types import Array


def _nodes(r: float) -> tuple[Array, Array, Array]:
    """Return quadrature nodes s and h, and weights, for a mean over s ~ χ_r and h ~ N(0, 1).

    s is a column and h a row, and the weights sum to 1. The rule is trapezoidal in h and in log s,
    which puts nodes near s = 0, where the multiplier y is large.
    """
    lowest = -4.5 / math.sqrt(r) - 9 / r
    logs = np.linspace(lowest, math.log1p(5.5 / math.sqrt(r)), 64)[:, None]
    s, h = math.sqrt(r) * np.exp(logs), np.linspace(-6.5, 6.5, 80)
    weights = np.exp(r * (logs - np.expm1(2 * logs) / 2) - h * h / 2)
    return s, h, weights / weights.sum()


def _maximiser(linear: Array, quadratic: Array, nu: float) -> Array:
    """Return, elementwise, the y > −1 that solves linear − quadratic·y + ν/(1+y)² = 0.

    In w = 1/(1+y) this is a cubic that is convex for w > 0, so Newton's method descends to its one
    positive root from any upper bound.
    """
    p, q = (linear + quadratic) / nu, quadratic / nu
    w = np.minimum(np.sqrt(np.maximum(-p, 0)) + np.cbrt(q), q / np.maximum(p, 1e-100))
    for _ in range(7):
        w = (2 * w * w * w + q) / (3 * w * w + p)
    return 1 / w - 1


@functools.cache
def solve_limit(r: float) -> float:
    """Return the conjectured threshold α = n/d as d → ∞, for a teacher of rank r ≥ 1.

    The equations in the module's docstring are solved by Newton's method on (t, μ, ν), starting
    from their values at large r.
    """
    s, h, weights = _nodes(r)

    def mean(*terms: Array) -> Array:
        return np.array([np.vdot(weights, term) for term in terms])

    unknowns, s2 = np.array([1 - 0.2 / r, -1 - 0.3 / r, r + 0.8]), s * s
    for _ in range(30):
        t, mu, nu = unknowns
        y = _maximiser(h * s + mu * s2, t * s2, nu)
        w = 1 / (1 + y)
        s2y, hsy, s2y2, yw = mean(s2 * y, h * s * y, s2 * y * y, y * w)
        # The derivatives of y, and through y of the four means, with respect to t, μ and ν.
        slopes = np.array([-s2 * y, s2 + 0 * y, w * w]) / (t * s2 + 2 * nu * w * w * w)
        d_s2y, d_hsy, d_s2y2, d_yw = np.transpose(
            [mean(s2 * dy, h * s * dy, 2 * s2 * y * dy, w * w * dy) for dy in slopes]
        )
        along_t = np.array([s2y2, 0, 0])
        residuals = [s2y, hsy - t * s2y2, t * t * s2y2 - r * yw]
        jacobian = [
            d_s2y,
            d_hsy - t * d_s2y2 - along_t,
            t * t * d_s2y2 + 2 * t * along_t - r * d_yw,
        ]
        step = np.linalg.solve(jacobian, residuals)
        if np.abs(step / unknowns).max() < 1e-9:
            break
        unknowns -= step
    return float(1 / yw)
