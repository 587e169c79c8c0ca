"""Newton's method safeguarded by bisection. SciPy's solvers use a slope or a bracket, not both."""

import math
from collections.abc import Callable

# A safeguard only: bisection alone reaches the tolerance in about 50 steps.
_MOST_STEPS = 200


def falling_root(
    function: Callable[[float], tuple[float, float]], low: float, high: float, guess: float
) -> float:
    """Return the point between `low` and `high` where `function` turns from positive to negative.

    `function` returns its value and its slope. Newton's method starts from `guess`, or from the
    middle if `guess` is NaN or outside the bracket. A step that would leave the bracket is replaced
    by bisection. If the function is positive throughout, the result is `high`; if it is negative
    throughout, `low`.
    """
    x = guess if low < guess < high else (low + high) / 2
    tolerance = 1e-15 * (high - low)
    for _ in range(_MOST_STEPS):
        value, slope = function(x)
        low, high = (x, high) if value > 0 else (low, x)
        newton = x - value / slope if slope < 0 else math.nan
        if abs(newton - x) <= 1e-8 * abs(x):  # the next step would be at rounding level
            return min(max(newton, low), high)
        x = newton if low < newton < high else (low + high) / 2
        if high - low <= tolerance:
            break
    return x
