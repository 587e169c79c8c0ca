"""Newton's method within a bracket. SciPy's methods take a slope or a bracket, and not both."""

import math
from collections.abc import Callable

_MOST_STEPS = 200


def falling_root(
    function: Callable[[float], tuple[float, float]], low: float, high: float, guess: float
) -> float:
    """Where a function that gives its value and its slope turns from positive to negative.

    If it does not turn between `low` and `high`, the nearer of the two.
    """
    x = guess if low < guess < high else (low + high) / 2
    least = 1e-15 * (high - low)
    for _ in range(_MOST_STEPS):
        value, slope = function(x)
        low, high = (x, high) if value > 0 else (low, x)
        aim = x - value / slope if slope < 0 else math.nan
        if abs(aim - x) <= 1e-8 * abs(x):  # so that the next step would be rounding
            return min(max(aim, low), high)
        x = aim if low < aim < high else (low + high) / 2
        if high - low <= least:
            break
    return x
