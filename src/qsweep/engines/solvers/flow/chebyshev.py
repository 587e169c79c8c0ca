"""An explicit integrator of the gradient flow: the second-order Runge–Kutta–Chebyshev scheme.

The scheme needs only the velocity F = dW/dt of the weights W, and factors no matrix. A step of
length h with s stages starts from V₀ = 0, and computes the moves

    V_j = μ_j·V_{j−1} + ν_j·V_{j−2} + μ̃_j·h·F(W + V_{j−1}) + γ̃_j·h·F(W),    j = 1, …, s.

It ends at W + V_s. The coefficients come from Chebyshev polynomials, and make the step stable up to
about h = 0.45·s²/Λ, where Λ is the Hessian's top eigenvalue. So a step's cost grows only as the
square root of its length.

Reference: Sommeijer, Shampine and Verwer, J. Comput. Appl. Math. 88, 1998.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from qsweep.engines.objectives.objective import Point
from qsweep.engines.solvers.flow.step_control import Step, StepControl

# Controls how strongly a step damps the stiff components. With 3, each step shrinks them by a
# factor of 0.4 or less. The usual factor of 0.95 would save a sixth of the stages, but would leave
# the training loss far too high, and never let a run come to rest.
DAMPING = 3.0
# The most stages in one step. It is a heuristic: more stages allow longer steps, but magnify the
# rounding more, and waste more work when a step is rejected.
MOST_STAGES = 2000
# The most stages in a step that takes its products in single precision. A step of s stages
# magnifies rounding by up to s², so s² times the products' relative error must also be below 1. The
# value is a heuristic, which trades speed against that error.
ROUGH_STAGES = 200
# Λ is estimated again after every this many attempts, even if the steps look far from unstable. The
# value is a heuristic, which trades the products of an estimate against steps on a stale one.
_PROBE_EVERY = 16


class _Scheme(NamedTuple):
    """The stability limit and the coefficients of the scheme with a given number of stages."""

    reach: float  # the largest hΛ at which a step is stable
    stages: list[tuple[float, float, float, float]]  # (μ, ν, μ̃, γ̃) for each stage


@functools.lru_cache(maxsize=256)
def _scheme(count: int) -> _Scheme:
    """Return the Runge–Kutta–Chebyshev coefficients and stability limit for `count` stages.

    They follow from the Chebyshev polynomials T_j and their first two derivatives, at the point
    w₀ = cosh(DAMPING/count).
    """
    angle, j = DAMPING / count, np.arange(count + 1)
    w0, values = math.cosh(angle), np.cosh(j * angle)
    derivatives = j * np.sinh(j * angle) / math.sinh(angle)
    second_derivatives = (j * j * values - w0 * derivatives) / math.sinh(angle) ** 2
    w1, b = (
        derivatives[-1] / second_derivatives[-1],
        second_derivatives[np.maximum(j, 2)] / derivatives[np.maximum(j, 2)] ** 2,
    )
    stages = [(0.0, 0.0, b[1] * w1, 0.0)]
    for k in range(2, count + 1):
        mu_tilde, a_previous = 2 * b[k] * w1 / b[k - 1], 1 - b[k - 1] * values[k - 1]
        stages.append((mu_tilde * w0 / w1, -b[k] / b[k - 2], mu_tilde, -a_previous * mu_tilde))
    return _Scheme((1 + w0) / w1, stages)


def _stage_count(reach: float) -> int:
    """Return a number of stages, at least 2, that is just enough to be stable at hΛ = `reach`.

    h is the step's length, and Λ is the Hessian's top eigenvalue.
    """
    count = max(2, int(math.sqrt(reach / 0.45)))
    while _scheme(count).reach < reach:
        count += 1
    return count


class Chebyshev(StepControl):
    """The integrator that takes explicit Runge–Kutta–Chebyshev steps, and factors no matrix.

    Each step has as many stages as its length needs to be stable.
    """

    # Heuristics. With them, the convergence time agrees with that of RODAS4 within 0.5%.
    tolerances = 3e-4, 3e-4

    def _longest_step(self, base: Point) -> float:
        """Return the longest step allowed from `base`, which MOST_STAGES stages can keep stable."""
        return min(0.44 * MOST_STAGES**2 / self._sharpness[0], super()._longest_step(base))

    def _needs_sharpness(self, step: Step) -> bool:
        """Return whether to estimate the sharpness Λ again: after a stiff step, and periodically.

        The periodic estimate is needed because steps that look short beside 1/Λ may be held back by
        a true Λ that has outgrown its estimate.
        """
        due = self._progress["attempts"] % _PROBE_EVERY == 0
        return bool(due or step.length * self._sharpness[0] > 0.5)

    def _step(self, base: Point, h: float) -> Step:
        count = _stage_count(h * self._sharpness[0])
        move = previous_move = self._device.zeros(*base.weights.shape)
        velocity, roughness = base.velocity, self._objective.products.roughness
        rough = count <= ROUGH_STAGES and count**2 * roughness < 1
        for stage, (mu, nu, mu_tilde, gamma_tilde) in enumerate(_scheme(count).stages):
            if stage:
                velocity = self._objective.velocity_near(base, move, rough)
            forcing = (h * mu_tilde) * velocity + (h * gamma_tilde) * base.velocity
            move, previous_move = mu * move + nu * previous_move + forcing, move
        end = self._objective.at(self._objective.constraint.retract(base.weights + move))
        slopes = h * base.velocity, h * end.velocity
        local_error = 0.4 * (slopes[0] + slopes[1]) - 0.8 * (end.weights - base.weights)
        return Step(base, end, h, local_error, slopes, 4 + count)
