"""The spectrum of any teacher plus Wigner noise, at the teacher's own d."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from qsweep._util.array_types import Array

_PER_DECADE = 16  # values of ξ at which the spectrum is taken
_LOWEST = -10 * _PER_DECADE  # below which rounding takes over, for a teacher of size 1
# The sums fluctuate as 1/d, so a draw at this d is as good as four at half of it.
_ENOUGH_D, _MOST_PAIRS = 200, 16


class Integrals(NamedTuple):
    """Of a student that lowers its eigenvalues by q."""

    freedom: float  # I
    mse: float
    slope: float  # dI/dq


class Sample:
    """Draws of A* + √ξ·Z, each as a row of falling eigenvalues x."""

    def __init__(self, teacher: Array, noise: Array, xi: float) -> None:
        self.d, self._square = len(teacher), float(teacher @ teacher)
        rows = []
        for z in (sign * draw for draw in noise for sign in (1, -1)):
            x, u = np.linalg.eigh(np.diag(teacher) + np.sqrt(xi) * z)
            gaps = x[:, None] - x
            np.fill_diagonal(gaps, np.inf)
            rows.append([x, (1 / gaps).sum(axis=1), teacher @ u**2])
        self._x, self._repulsion, self._signal = np.swapaxes(rows, 0, 1)[..., ::-1]
        self.top = float(self._x.max())

    def integrals(self, q: float, m: int) -> Integrals:
        """For a student that keeps v = max(x − q, 0) of the top m.

        Σ_{i<j} (v_i − v_j)/(x_i − x_j) is Σ_i v_i·Σ_{j≠i} 1/(x_i − x_j), so any q costs only m.
        """
        v, draws = np.maximum(self._x[:, :m] - q, 0), len(self._x)
        freedom = np.count_nonzero(v) + np.vdot(v, self._repulsion[:, :m])
        error = self._square + np.vdot(v, v - 2 * self._signal[:, :m]) / draws
        slope, count = -self._repulsion[:, :m][v > 0].sum(), draws * self.d**2
        return Integrals(
            float(freedom / count), max(float(error) / self.d, 0), float(slope / count)
        )


class FiniteSpectrum:
    """Samples on a logarithmic grid of ξ, which every n, decay and width share."""

    def __init__(self, teacher: Array) -> None:
        d = len(teacher)
        pairs = int(np.clip((_ENOUGH_D / d) ** 2, 1, _MOST_PAIRS))
        noise = np.random.default_rng(0).standard_normal((pairs, d, d))
        noise = (noise + noise.mT) / np.sqrt(2 * d)
        self._sample = functools.cache(lambda k: Sample(teacher, noise, 10 ** (k / _PER_DECADE)))

    def error(self, mse_of: Callable[[Sample], float], a: float, delta: float) -> float:
        """The mse at the ξ with 2aξ = mse + Δ/2, or 0 if ξ falls to rounding level."""

        @functools.cache
        def mse(k: int) -> float:
            return max(mse_of(self._sample(k)), 1e-300)

        def excess(k: float, error: float) -> float:
            return float(np.log10((error + delta / 2) / (2 * a))) - k / _PER_DECADE

        def below(k: int) -> bool:
            return excess(k, mse(k)) > 0

        low = _PER_DECADE * round(-np.log10(2 * a))
        while below(low + _PER_DECADE):
            low += _PER_DECADE
        while not below(low):
            if (low := low - _PER_DECADE) < _LOWEST:
                return 0.0
        high = low + _PER_DECADE
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if below(middle) else (low, middle)

        def between(k: float) -> float:
            return float(mse(low) ** (high - k) * mse(high) ** (k - low))

        return between(brentq(lambda k: excess(k, between(k)), low, high))


@functools.lru_cache(maxsize=16)
def shared(teacher: tuple[float, ...]) -> FiniteSpectrum:
    return FiniteSpectrum(np.array(teacher))
