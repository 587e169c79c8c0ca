"""Following the flow with no matrix to factor: second-order Runge–Kutta–Chebyshev steps.

The scheme is that of Sommeijer, Shampine and Verwer (J. Comput. Appl. Math. 88, 1998). With s
stages it is stable for steps up to about s²/(2Λ), so a step's cost grows as the root of its length.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from qsweep.engines.objectives.objective import Point
from qsweep.engines.solvers.flow.step_control import Step, StepControl

# Stiff parts shrink to 0.4 in a step. The usual 0.95 would save a sixth of the stages, but
# leave the training loss far too high, and never let a run come to rest.
DAMPING = 3.0
MOST_STAGES = 2000
# A step magnifies rounding by up to the square of its stages. It takes rough products while that
# leaves their error below 1, and for no more stages than this.
ROUGH_STAGES = 200
_PROBE_EVERY = 16  # steps, at least


class _Scheme(NamedTuple):
    reach: float  # the largest stable hΛ
    stages: list[tuple[float, float, float, float]]  # weights of V₋₁, V₋₂, hF₋₁ and hF₀


@functools.lru_cache(maxsize=256)
def _scheme(count: int) -> _Scheme:
    """From the Chebyshev polynomials T_j at w₀ = cosh(DAMPING/count), and their derivatives."""
    angle, j = DAMPING / count, np.arange(count + 1)
    w0, values = math.cosh(angle), np.cosh(j * angle)
    slopes = j * np.sinh(j * angle) / math.sinh(angle)
    second_derivatives = (j * j * values - w0 * slopes) / math.sinh(angle) ** 2
    w1, b = (
        slopes[-1] / second_derivatives[-1],
        second_derivatives[np.maximum(j, 2)] / slopes[np.maximum(j, 2)] ** 2,
    )
    stages = [(0.0, 0.0, b[1] * w1, 0.0)]
    for k in range(2, count + 1):
        push, lag = 2 * b[k] * w1 / b[k - 1], 1 - b[k - 1] * values[k - 1]
        stages.append((push * w0 / w1, -b[k] / b[k - 2], push, -lag * push))
    return _Scheme((1 + w0) / w1, stages)


def _stage_count(reach: float) -> int:
    count = max(2, int(math.sqrt(reach / 0.45)))
    while _scheme(count).reach < reach:
        count += 1
    return count


class Chebyshev(StepControl):
    tolerances = 3e-4, 3e-4

    def _longest(self, base: Point) -> float:
        return min(0.44 * MOST_STAGES**2 / self._sharpness[0], super()._longest(base))

    def _needs_sharpness(self, step: Step) -> bool:
        """Steps that look short may only be held back by a Λ that has outgrown its estimate."""
        due = self._progress["attempts"] % _PROBE_EVERY == 0
        return bool(due or step.length * self._sharpness[0] > 0.5)

    def _step(self, base: Point, h: float) -> Step:
        count = _stage_count(h * self._sharpness[0])
        move = earlier = self._device.zeros(*base.weights.shape)
        velocity, roughness = base.velocity, self._objective.products.roughness
        rough = count <= ROUGH_STAGES and count**2 * roughness < 1
        for stage, (last, before, push, first) in enumerate(_scheme(count).stages):
            if stage:
                velocity = self._objective.velocity_near(base, move, rough)
            drive = (h * push) * velocity + (h * first) * base.velocity
            move, earlier = last * move + before * earlier + drive, move
        end = self._objective.at(self._objective.constraint.retract(base.weights + move))
        slopes = h * base.velocity, h * end.velocity
        local_error = 0.4 * (slopes[0] + slopes[1]) - 0.8 * (end.weights - base.weights)
        return Step(base, end, h, local_error, slopes, 4 + count)
