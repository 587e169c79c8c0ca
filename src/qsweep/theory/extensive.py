"""Errors and thresholds as d → ∞ with m* = κ*·d, m = κ·d and n = a·d², for the Gaussian teacher.

The error is mse = ‖A − A*‖²/d, and the labels' noise has the variance d·Δ. Everything follows
from the density ρ of A* + √ξ·W, where W has the semicircle law on [−2, 2]. The Bayes-optimal
error is due to Maillard, Troiani, Martin, Krzakala and Zdeborová (NeurIPS 2024), and the
minimiser's to Erba, Troiani, Zdeborová and Krzakala (2025) and Martin, Biroli and Bach (2026).
`spectrum_mse` solves the minimiser's equations for any teacher, with sums at its own d.
"""

import functools
import math
import numbers
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq

from qsweep._util.array_types import Array
from qsweep._util.coercion import plain_arguments
from qsweep._util.errors import QsweepError
from qsweep.model.model_settings import MAX_D
from qsweep.theory import finite_spectrum
from qsweep.theory.finite_spectrum import Integrals
from qsweep.theory.noisy_spectrum import NoisySpectrum
from qsweep.theory.root_finding import falling_root
from qsweep.theory.thresholds import semicircle_moments, unregularised_ratio

__all__ = [
    "bayes_mse",
    "erm_mse",
    "erm_spectrum",
    "interpolation_threshold",
    "recovery_threshold",
    "spectrum_mse",
]

_LEAST_XI = 1e-9  # below which rounding takes over, and the error is reported as 0
_MAY_BE_ZERO = ("delta", "weight_decay")


def _check(**values: object) -> None:
    for name, value in values.items():
        least = 0 if name in _MAY_BE_ZERO else 1e-6
        if not (isinstance(value, numbers.Real) and least <= float(value) <= 1e6):
            raise QsweepError(f"{name} must be a number from {least:g} to 1e6 (got {value!r})")


def _over_a(function: Callable[..., float]) -> Callable[..., Any]:
    """Let the first argument be an array too."""

    @functools.wraps(function)
    def mapped(a: Any, *others: Any, **options: Any) -> Any:
        if np.ndim(a) == 0:
            return function(a, *others, **options)
        values = [function(x, *others, **options) for x in np.ravel(a)]
        return np.reshape(values, np.shape(a))

    return mapped


def _solve(excess: Callable[[float], float], start: float) -> float:
    """The ξ at which `excess` turns from positive to negative, or 0 if it is never positive."""
    low = high = start
    excess = functools.cache(excess)  # brentq takes the ends again
    while excess(high) > 0:
        low, high = high, 4 * high
    while low == high or not excess(low) > 0:
        if low < _LEAST_XI:
            return 0.0
        low, high = low / 4, low
    return float(brentq(excess, low, high, xtol=1e-14, rtol=1e-9))


@plain_arguments
@_over_a
def bayes_mse(a: float, kappa_star: float, delta: float = 0) -> float:
    """The least error of any estimate: 2aξ − Δ/2, where 1 − 2a + Δ/(2ξ) = (4π²ξ/3)·∫ρ³.

    Args:
        a: n/d². A number, or an array for an array of errors.
        kappa_star: The teacher's width over d, κ*.
        delta: Δ: the labels' noise has the variance d·Δ. Default 0.
    """
    _check(a=a, kappa_star=kappa_star, delta=delta)
    share = min(kappa_star, 1)
    if not delta and a >= share - share**2 / 2:
        return 0.0

    def excess(xi: float) -> float:
        return (NoisySpectrum(kappa_star, xi).posterior_mse() + delta / 2) / xi - 2 * a

    return max(2 * a * _solve(excess, (1 / kappa_star + delta) / (2 * a)) - delta / 2, 0.0)


def _shift(
    integrals: Callable[[float], Integrals], top: float, a: float, decay: float, guess: float
) -> float:
    """The q with I/a + λ/q = 1, for λ half the weight decay. As λ → 0 it is 0, or has I = a.

    I is 0 from `top` on.
    """
    half = decay / 2
    if half >= top or (not half and integrals(0).freedom <= a):
        return half

    def excess(q: float) -> tuple[float, float]:
        found = integrals(q)
        spare, slope = found.freedom / a - 1, found.slope / a
        return (q * spare + half, spare + q * slope) if half else (spare, slope)

    return falling_root(excess, half, top, guess)


class _Minimiser:
    """The student keeps the eigenvalues x − q, for the x above both q and the width's `cut`."""

    def __init__(self, kappa_star: float, kappa: float, xi: float, guess: float = math.nan) -> None:
        self.spectrum = NoisySpectrum(kappa_star, xi)
        self.cut = self.spectrum.quantile(kappa, guess) if kappa < 1 else -np.inf
        self._above = functools.cache(self.spectrum.above)  # every q below the cut has the same

    def integrals(self, q: float) -> Integrals:
        """I = ∫(x − q)·h·ρ, and mse = 1 + 1/κ* + ∫(q² − x²)·ρ + 4ξI."""
        spectrum = self.spectrum
        x, weights, g = self._above(max(q, self.cut))
        freedom = float(weights @ ((x - q) * g.real))
        kept = float(weights @ (q * q - x * x))
        mse = 1 + 1 / spectrum.kappa_star + kept + 4 * spectrum.xi * freedom
        return Integrals(freedom, mse, slope=-float(weights @ g.real))


def _minimiser(
    a: float, kappa_star: float, weight_decay: float, delta: float, kappa: float
) -> tuple[float, _Minimiser, float]:
    """The error, the solution and its q, from 2aξ = mse + Δ/2."""
    _check(a=a, kappa_star=kappa_star, weight_decay=weight_decay, delta=delta, kappa=kappa)
    cut = q = math.nan  # those of one trial are the guesses of the next

    @functools.cache
    def solution(xi: float) -> tuple[_Minimiser, float]:
        nonlocal cut, q
        trial = _Minimiser(kappa_star, kappa, xi, guess=cut)
        top = float(trial.spectrum.edges[-1])
        cut, q = trial.cut, _shift(trial.integrals, top, a, weight_decay, guess=q)
        return trial, q

    def excess(xi: float) -> float:
        trial, shift = solution(xi)
        return (trial.integrals(shift).mse + delta / 2) / (2 * a * xi) - 1

    xi = _solve(excess, (1 + 1 / kappa_star + delta) / (2 * a))
    return max(2 * a * xi - delta / 2, 0.0), *solution(max(xi, _LEAST_XI))


@plain_arguments
@_over_a
def erm_mse(
    a: float, kappa_star: float, weight_decay: float, delta: float = 0, kappa: float = 1
) -> float:
    """The error of the minimiser of E_n + weight_decay·tr A, under centred or goe sensing.

    It is also where the flow ends. A `weight_decay` of 0 stands for the limit from above.

    Args:
        a: n/d². A number, or an array for an array of errors.
        kappa_star: The teacher's width over d, κ*.
        weight_decay: The weight of tr A in the objective.
        delta: Δ: the labels' noise has the variance d·Δ. Default 0.
        kappa: The student's width over d, κ. Default 1.
    """
    return _minimiser(a, kappa_star, weight_decay, delta, kappa)[0]


def _numbers(name: str, values: ArrayLike, least: float = 0) -> Array:
    try:
        array = np.asarray(values, float)
    except (TypeError, ValueError):
        raise QsweepError(f"{name} must hold real numbers (got {reprlib.repr(values)})") from None
    if (bad := array[~((array >= least) & (array < 1e100))]).size:
        raise QsweepError(f"{name} must be finite and at least {least:.2g} (got {bad[0]:g})")
    return array


def _teacher(eigenvalues: ArrayLike) -> Array:
    """In falling order. Those that rounding left just below 0 are 0."""
    values = _numbers("eigenvalues", eigenvalues, least=-1e100)
    if values.ndim != 1 or not 1 <= len(values) <= MAX_D:
        raise QsweepError(
            f"eigenvalues must list all d of the teacher's, zeros included, for a d of up to "
            f"{MAX_D} (got the shape {values.shape})"
        )
    if values.min() < -1e-6 * values.max():
        raise QsweepError(f"the teacher must have no negative eigenvalue (got {values.min():g})")
    return np.sort(np.maximum(values, 0))[::-1]


@plain_arguments
def spectrum_mse(
    eigenvalues: ArrayLike,
    n: ArrayLike,
    weight_decay: float,
    delta: float = 0,
    m: int | None = None,
) -> float | Array:
    """As `erm_mse`, for a teacher of any spectrum, at its own d.

    With x and u the eigenpairs of A* + √ξ·W, the student is Σ v·uuᵀ, where v = max(x − q, 0) for
    the top m and 0 for the rest. With I = [Σ_{i<j} (v_i − v_j)/(x_i − x_j) + #{v > 0}]/d², q and ξ
    solve I/a + weight_decay/(2q) = 1 and 2aξ = mse + Δ/2. I and the mse are means over a few fixed
    draws of W. Under centred sensing, the result is too low unless n is many times d.

    Args:
        eigenvalues: All d eigenvalues of A*, zeros included, in any order.
        n: The sample size. A number, or an array for an array of errors.
        weight_decay: The weight of tr A in the objective; 0 stands for the limit from above.
        delta: Δ: the labels' noise has the variance d·Δ. Default 0.
        m: The student's width. Default d.
    """
    teacher, sizes = _teacher(eigenvalues), _numbers("n", n, least=1)
    d = len(teacher)
    for name, value in [("weight_decay", weight_decay), ("delta", delta)]:
        if _numbers(name, value).ndim:
            raise QsweepError(f"{name} must be one number (got {reprlib.repr(value)})")
    if not (m is None or (isinstance(m, numbers.Real) and m >= 1 and m % 1 == 0)):
        raise QsweepError(f"m must be a whole number of at least 1 (got {m!r})")
    width, noise = int(m or d), float(delta)
    scale = math.sqrt(teacher @ teacher / d or noise or 1)
    spectrum = finite_spectrum.shared(tuple(teacher / scale))

    def at(a: float) -> float:
        def mse(sample: finite_spectrum.Sample) -> float:
            integrals = functools.partial(sample.integrals, m=width)
            q = _shift(integrals, sample.top, a, float(weight_decay) / scale, guess=math.nan)
            return integrals(q).mse

        return scale**2 * spectrum.error(mse, a, noise / scale**2)

    return _over_a(at)(sizes / d**2)


@plain_arguments
def erm_spectrum(
    x: ArrayLike,
    a: float,
    kappa_star: float,
    weight_decay: float,
    delta: float = 0,
    kappa: float = 1,
) -> Array:
    """The density at x of that minimiser's eigenvalues. What it lacks of a mass of 1 lies at 0.

    Args:
        x: The eigenvalues at which to take the density.
        a: n/d².
        kappa_star: The teacher's width over d, κ*.
        weight_decay: The weight of tr A in the objective.
        delta: Δ: the labels' noise has the variance d·Δ. Default 0.
        kappa: The student's width over d, κ. Default 1.
    """
    _, found, q = _minimiser(a, kappa_star, weight_decay, delta, kappa)
    shifted = np.asarray(x, float) + q
    return np.where(shifted > max(q, found.cut), found.spectrum.transform(shifted).imag / np.pi, 0)


@plain_arguments
def interpolation_threshold(kappa_star: float, delta: float, kappa: float = 1) -> float:
    """The largest a at which noisy labels can be fitted exactly: a = I, with q = 0.

    Args:
        kappa_star: The teacher's width over d, κ*.
        delta: Δ: the labels' noise has the variance d·Δ.
        kappa: The student's width over d, κ. Default 1.
    """
    _check(kappa_star=kappa_star, delta=delta, kappa=kappa)

    def excess(xi: float) -> float:
        freedom, error, _ = _Minimiser(kappa_star, kappa, xi).integrals(0)
        return (error + delta / 2) / (2 * freedom * xi) - 1

    if not delta and min(kappa, 1) >= min(kappa_star, 1):
        return recovery_threshold(kappa_star, kappa)
    return _Minimiser(kappa_star, kappa, max(_solve(excess, 1.0), _LEAST_XI)).integrals(0).freedom


@plain_arguments
def recovery_threshold(kappa_star: float, kappa: float = 1, regularised: bool = False) -> float:
    """The a from which noiseless labels give the teacher. Infinite if the student is narrower.

    Without weight decay, this is the conjecture of Martin et al. for centred or goe sensing.
    If `regularised`, it is for vanishing weight decay, or for rank-one sensing, which pins tr A.

    Args:
        kappa_star: The teacher's width over d, κ*.
        kappa: The student's width over d, κ. Default 1.
        regularised: Whether tr A is least among the fits. Default False.
    """
    _check(kappa_star=kappa_star, kappa=kappa)
    star, width = min(kappa_star, 1), min(kappa, 1)
    if width < star:
        return math.inf
    if not regularised or star == 1:
        return unregularised_ratio(star, width)
    spare = (width - star) / (1 - star)
    cut = brentq(lambda x: semicircle_moments(x)[0] - spare, -2, 2)

    def excess(q: float) -> float:
        mass, mean, _ = semicircle_moments(max(q, cut))
        return (1 - star) * (mean - q * mass) - star * q

    q = brentq(excess, 0, 2)
    _, mean, square = semicircle_moments(max(q, cut))
    return float(star - star**2 / 2 + (1 - star) ** 2 * (square - q * mean) / 2)
