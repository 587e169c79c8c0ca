"""The equations behind our conjecture for the threshold as d → ∞ at a fixed rank r.

The teacher is the only fit when some Y = Σ y·xxᵀ has YU = 0 and VᵀYV ≻ 0. Let s = |Uᵀx|, which
follows the χ law with r degrees of freedom, and let h be standard normal. Gordon's inequality
turns YU = 0 into moment conditions on y(s, h). If VᵀYV has a free compound Poisson spectrum, it
is definite when α·E[y/(1+y)] ≥ 1 at some scale of y. So let y > −1 maximise the concave

    h·s·y − t·s²y²/2 + μ·s²y + ν·y/(1+y),

and solve for t, μ, ν and α:

    E[s²y] = 0,    E[hsy] = t·E[s²y²],    α·E[y/(1+y)] = 1,    α·t²·E[s²y²] = r.

This is a heuristic, not a proof.
"""

import functools
import math

import numpy as np

from qsweep._util.array_types import Array


def _nodes(r: float) -> tuple[Array, Array, Array]:
    """s, h and weights. The trapezoid rule in log s puts nodes near s = 0, where y is large."""
    lowest = -4.5 / math.sqrt(r) - 9 / r
    logs = np.linspace(lowest, math.log1p(5.5 / math.sqrt(r)), 64)[:, None]
    s, h = math.sqrt(r) * np.exp(logs), np.linspace(-6.5, 6.5, 80)
    weights = np.exp(r * (logs - np.expm1(2 * logs) / 2) - h * h / 2)
    return s, h, weights / weights.sum()


def _maximiser(linear: Array, quadratic: Array, nu: float) -> Array:
    """The y > −1 with linear − quadratic·y + ν/(1+y)² = 0.

    In w = 1/(1+y) this is a cubic that is convex for w > 0, so Newton's method descends to its
    one positive root from any upper bound.
    """
    p, q = (linear + quadratic) / nu, quadratic / nu
    w = np.minimum(np.sqrt(np.maximum(-p, 0)) + np.cbrt(q), q / np.maximum(p, 1e-100))
    for _ in range(7):
        w = (2 * w * w * w + q) / (3 * w * w + p)
    return 1 / w - 1


@functools.cache
def solve_limit(r: float) -> float:
    """α, for r ≥ 1, by Newton's method on (t, μ, ν) from their values at large r."""
    s, h, weights = _nodes(r)

    def mean(*terms: Array) -> Array:
        return np.array([np.vdot(weights, term) for term in terms])

    unknowns, s2 = np.array([1 - 0.2 / r, -1 - 0.3 / r, r + 0.8]), s * s
    for _ in range(30):
        t, mu, nu = unknowns
        y = _maximiser(h * s + mu * s2, t * s2, nu)
        w = 1 / (1 + y)
        centre, pull, size, room = mean(s2 * y, h * s * y, s2 * y * y, y * w)
        # The same four means, differentiated through y: a column for each unknown.
        slopes = np.array([-s2 * y, s2 + 0 * y, w * w]) / (t * s2 + 2 * nu * w * w * w)
        d_centre, d_pull, d_size, d_room = np.transpose(
            [mean(s2 * dy, h * s * dy, 2 * s2 * y * dy, w * w * dy) for dy in slopes]
        )
        along_t = np.array([size, 0, 0])
        misses = [centre, pull - t * size, t * t * size - r * room]
        jacobian = [
            d_centre,
            d_pull - t * d_size - along_t,
            t * t * d_size + 2 * t * along_t - r * d_room,
        ]
        step = np.linalg.solve(jacobian, misses)
        if np.abs(step / unknowns).max() < 1e-9:
            break
        unknowns -= step
    return float(1 / room)
