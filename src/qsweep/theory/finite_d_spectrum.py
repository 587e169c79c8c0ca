"""The eigenvalues of any teacher plus Wigner noise at a finite d, by Monte Carlo.

`extensive.spectrum_mse` uses them to predict the error of the regularised minimiser. That student
is modelled as the teacher A* plus Wigner noise of variance ξ, with its eigenvalues lowered by a
shift q and clipped at 0.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from qsweep._util.array_types import Array

# The spectrum is computed at ξ = 10^(k/_PER_DECADE) for whole k. The density is a heuristic: a
# finer grid interpolates better, and needs more eigendecompositions.
_PER_DECADE = 16
# The lowest k, for ξ = 1e-10. Below it rounding dominates, for a teacher with tr A*² = d.
_LOWEST = -10 * _PER_DECADE
# The noise is drawn in pairs ±W. Sums over eigenvalues fluctuate as 1/d, so (_ENOUGH_D/d)² pairs
# give the same accuracy at any d; at least 1 and at most _MOST_PAIRS are drawn. Both values are
# heuristics that trade accuracy against time.
_ENOUGH_D, _MOST_PAIRS = 200, 16


class Integrals(NamedTuple):
    """Statistics of the student that lowers the noisy teacher's eigenvalues by q, clipping at 0.

    Attributes:
        freedom: I, the student's effective number of degrees of freedom, divided by d².
        mse: The student's error ‖A − A*‖²/d.
        slope: The derivative dI/dq.
    """

    freedom: float
    mse: float
    slope: float


class Sample:
    """The eigenvalues of several draws of A* + √ξ·W: a teacher plus Wigner noise of variance ξ.

    Args:
        teacher: The d eigenvalues of A*.
        noise: A stack of Wigner matrices W, each of which is used with both signs.
        xi: The noise variance ξ.

    Attributes:
        top: The largest eigenvalue in any draw.
    """

    def __init__(self, teacher: Array, noise: Array, xi: float) -> None:
        self.d, self._square = len(teacher), float(teacher @ teacher)
        rows = []
        for z in (sign * draw for draw in noise for sign in (1, -1)):
            x, u = np.linalg.eigh(np.diag(teacher) + np.sqrt(xi) * z)
            gaps = x[:, None] - x
            np.fill_diagonal(gaps, np.inf)
            rows.append([x, (1 / gaps).sum(axis=1), teacher @ u**2])
        # Each has a row for each draw, in order of decreasing eigenvalue x_i: x_i itself, Σ_{j≠i}
        # 1/(x_i − x_j), and uᵀA*u for the eigenvector u.
        self._x, self._repulsion, self._signal = np.swapaxes(rows, 0, 1)[..., ::-1]
        self.top = float(self._x.max())

    def integrals(self, q: float, m: int) -> Integrals:
        """Return a student's degrees of freedom I, its mse and dI/dq, as means over the draws.

        The student replaces the top `m` eigenvalues x by v = max(x − q, 0), and the others by 0.
        The sum Σ_{i<j} (v_i − v_j)/(x_i − x_j) in I equals Σ_i v_i·Σ_{j≠i} 1/(x_i − x_j). The inner
        sums are stored, so each q costs O(m) for each draw.
        """
        v, draws = np.maximum(self._x[:, :m] - q, 0), len(self._x)
        freedom = np.count_nonzero(v) + np.vdot(v, self._repulsion[:, :m])
        error = self._square + np.vdot(v, v - 2 * self._signal[:, :m]) / draws
        slope, count = -self._repulsion[:, :m][v > 0].sum(), draws * self.d**2
        return Integrals(
            float(freedom / count), max(float(error) / self.d, 0), float(slope / count)
        )


class FiniteSpectrum:
    """A cache of one teacher's noisy spectra, on a logarithmic grid of the noise variance ξ.

    Each `Sample` is computed when it is first needed, from fixed draws of the noise. All sample
    sizes, weight decays and student widths share them. `teacher` holds the teacher's eigenvalues.
    """

    def __init__(self, teacher: Array) -> None:
        d = len(teacher)
        pairs = int(np.clip((_ENOUGH_D / d) ** 2, 1, _MOST_PAIRS))
        noise = np.random.default_rng(0).standard_normal((pairs, d, d))
        noise = (noise + noise.mT) / np.sqrt(2 * d)
        self._sample = functools.cache(lambda k: Sample(teacher, noise, 10 ** (k / _PER_DECADE)))

    def error(self, mse_of: Callable[[Sample], float], a: float, delta: float) -> float:
        """Return the self-consistent mse, at the noise variance ξ that solves 2aξ = mse + Δ/2.

        The root is bracketed by bisection on the grid of ξ, and the mse is interpolated
        geometrically within the bracket. Return 0 if ξ falls to rounding level.

        Args:
            mse_of: The function that gives the student's mse from the `Sample` at one ξ.
            a: n/d².
            delta: Δ: the labels' noise has the variance d·Δ.
        """

        @functools.cache
        def mse(k: int) -> float:
            return max(mse_of(self._sample(k)), 1e-300)

        def excess(k: float, error: float) -> float:
            """Return log10 of the ξ that the mse `error` implies, over the ξ at grid index k."""
            return float(np.log10((error + delta / 2) / (2 * a))) - k / _PER_DECADE

        def below_root(k: int) -> bool:
            return excess(k, mse(k)) > 0

        low = _PER_DECADE * round(-np.log10(2 * a))
        while below_root(low + _PER_DECADE):
            low += _PER_DECADE
        while not below_root(low):
            if (low := low - _PER_DECADE) < _LOWEST:
                return 0.0
        high = low + _PER_DECADE
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if below_root(middle) else (low, middle)

        def interpolated_mse(k: float) -> float:
            return float(mse(low) ** (high - k) * mse(high) ** (k - low))

        return interpolated_mse(brentq(lambda k: excess(k, interpolated_mse(k)), low, high))


@functools.lru_cache(maxsize=16)
def cached_spectrum(teacher: tuple[float, ...]) -> FiniteSpectrum:
    """Return the `FiniteSpectrum` of the teacher with these eigenvalues, reusing a recent one."""
    return FiniteSpectrum(np.array(teacher))
