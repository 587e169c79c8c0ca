"""Errors and recovery thresholds at extensive width: d → ∞ with m* = κ*·d, m = κ·d and n = a·d².

The teacher A* is Gaussian with m* hidden units, and the student A has m. The error is
mse = ‖A − A*‖²/d, and the labels' noise has the variance d·Δ. Learning from the data is equivalent
to denoising A* + √ξ·W, where W is a Wigner matrix with the semicircle law on [−2, 2]. The effective
noise variance ξ solves 2aξ = mse + Δ/2, and everything else follows from ρ, the density of that
matrix's eigenvalues.

The Bayes-optimal error is due to Maillard, Troiani, Martin, Krzakala and Zdeborová (NeurIPS 2024).
The error of the regularised minimiser is due to Erba, Troiani, Zdeborová and Krzakala (2025) and to
Martin, Biroli and Bach (2026). `spectrum_mse` solves the minimiser's equations for any teacher at a
finite d, with sums in place of integrals.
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
from qsweep._util.errors import QsweepError
from qsweep._util.python_values import plain_arguments
from qsweep.model.model_settings import MAX_D
from qsweep.theory import finite_d_spectrum
from qsweep.theory.finite_d_spectrum import Integrals
from qsweep.theory.noisy_teacher_spectrum import NoisySpectrum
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

# Below this effective noise variance ξ, rounding dominates, and the error is reported as 0.
_LEAST_XI = 1e-9
_MAY_BE_ZERO = ("delta", "weight_decay")


def _check(**values: object) -> None:
    """Raise a QsweepError unless each keyword's value is a real number from 1e-6 to 1e6.

    `delta` and `weight_decay` may also be smaller, down to 0.
    """
    for name, value in values.items():
        least = 0 if name in _MAY_BE_ZERO else 1e-6
        if not (isinstance(value, numbers.Real) and least <= float(value) <= 1e6):
            raise QsweepError(f"{name} must be a number from {least:g} to 1e6 (got {value!r})")


def _elementwise(function: Callable[..., float]) -> Callable[..., Any]:
    """Decorate a scalar function so that it maps over an array given as its first argument."""

    @functools.wraps(function)
    def mapped(a: Any, *others: Any, **options: Any) -> Any:
        if np.ndim(a) == 0:
            return function(a, *others, **options)
        values = [function(x, *others, **options) for x in np.ravel(a)]
        return np.reshape(values, np.shape(a))

    return mapped


def _solve_xi(excess: Callable[[float], float], start: float) -> float:
    """Return the noise variance ξ at which `excess(ξ)` turns from positive to negative.

    The root is bracketed by factors of 4 from `start`, and then found by Brent's method. Return 0
    if `excess` is not positive at any ξ tried, down to rounding level.
    """
    low = high = start
    excess = functools.cache(excess)  # brentq evaluates the bracket's ends again
    while excess(high) > 0:
        low, high = high, 4 * high
    while low == high or not excess(low) > 0:
        if low < _LEAST_XI:
            return 0.0
        low, high = low / 4, low
    return float(brentq(excess, low, high, xtol=1e-14, rtol=1e-9))


@plain_arguments
@_elementwise
def bayes_mse(a: float, kappa_star: float, delta: float = 0) -> float:
    """Return the Bayes-optimal error ‖A − A*‖²/d, the least of any estimate A, as d → ∞.

    It is 2aξ − Δ/2, where ξ solves 1 − 2a + Δ/(2ξ) = (4π²ξ/3)·∫ρ³. Here ρ is the eigenvalue density
    of the Gaussian teacher A* plus Wigner noise of variance ξ. See Maillard, Troiani, Martin,
    Krzakala and Zdeborová (NeurIPS 2024).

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
        """Return the residual of (mse + Δ/2)/ξ = 2a, for the Bayes-optimal denoiser's mse."""
        return (NoisySpectrum(kappa_star, xi).posterior_mse() + delta / 2) / xi - 2 * a

    return max(2 * a * _solve_xi(excess, (1 / kappa_star + delta) / (2 * a)) - delta / 2, 0.0)


def _solve_shift(
    integrals: Callable[[float], Integrals], top: float, a: float, decay: float, guess: float
) -> float:
    """Return the shift q by which the regularised minimiser lowers the noisy teacher's eigenvalues.

    q solves I(q)/a + weight_decay/(2q) = 1, where I is the student's number of degrees of freedom
    over d². Without weight decay, q solves I(q) = a, or is 0 if I(0) ≤ a.

    Args:
        integrals: The function that gives I and its derivative at a given q.
        top: The largest eigenvalue, from which on I is 0.
        a: n/d².
        decay: The weight decay.
        guess: A starting value for Newton's method, or NaN for none.
    """
    half = decay / 2
    if half >= top or (not half and integrals(0).freedom <= a):
        return half

    def excess(q: float) -> tuple[float, float]:
        """Return the residual of the equation for the shift q, and its derivative in q."""
        at_q = integrals(q)
        surplus, slope = at_q.freedom / a - 1, at_q.slope / a
        return (q * surplus + half, surplus + q * slope) if half else (surplus, slope)

    return falling_root(excess, half, top, guess)


class _Minimiser:
    """The regularised minimiser as d → ∞, at one value of the effective noise variance ξ.

    The student has the eigenvectors of the teacher plus Wigner noise. It keeps each eigenvalue x
    that lies above both a shift q and `cut`, lowered to x − q, and sets the others to 0.

    Attributes:
        spectrum: The eigenvalue distribution of the teacher plus noise.
        cut: The eigenvalue above which lies a share κ = m/d of that distribution, so that the
            student's rank is at most m. It is −∞ for κ ≥ 1. `guess` is a starting value for it.
    """

    def __init__(self, kappa_star: float, kappa: float, xi: float, guess: float = math.nan) -> None:
        self.spectrum = NoisySpectrum(kappa_star, xi)
        self.cut = self.spectrum.quantile(kappa, guess) if kappa < 1 else -np.inf
        self._above = functools.cache(self.spectrum.above)  # all q below the cut share one result

    def integrals(self, q: float) -> Integrals:
        """Return the student's degrees of freedom I, its mse and dI/dq, at the shift `q`.

        I = ∫(x − q)·h·ρ and mse = 1 + 1/κ* + ∫(q² − x²)·ρ + 4ξI, both over the eigenvalues x that
        the student keeps. ρ is their density, and h the real part of its Stieltjes transform.
        """
        spectrum = self.spectrum
        x, weights, g = self._above(max(q, self.cut))
        freedom = float(weights @ ((x - q) * g.real))
        kept = float(weights @ (q * q - x * x))
        mse = 1 + 1 / spectrum.kappa_star + kept + 4 * spectrum.xi * freedom
        return Integrals(freedom, mse, slope=-float(weights @ g.real))


def _solve_minimiser(
    a: float, kappa_star: float, weight_decay: float, delta: float, kappa: float
) -> tuple[float, _Minimiser, float]:
    """Solve the regularised minimiser's equations; return its mse, its `_Minimiser` and shift q.

    The effective noise variance ξ is the root of 2aξ = mse + Δ/2, and q is solved for at each trial
    ξ. The arguments are those of `erm_mse`.
    """
    _check(a=a, kappa_star=kappa_star, weight_decay=weight_decay, delta=delta, kappa=kappa)
    cut = q = math.nan  # their values at one trial ξ are the starting guesses at the next

    @functools.cache
    def solution(xi: float) -> tuple[_Minimiser, float]:
        """Return the minimiser at the noise variance `xi`, and its eigenvalue shift q."""
        nonlocal cut, q
        trial = _Minimiser(kappa_star, kappa, xi, guess=cut)
        top = float(trial.spectrum.edges[-1])
        cut, q = trial.cut, _solve_shift(trial.integrals, top, a, weight_decay, guess=q)
        return trial, q

    def excess(xi: float) -> float:
        """Return the relative residual of 2aξ = mse + Δ/2 at the noise variance `xi`."""
        trial, shift = solution(xi)
        return (trial.integrals(shift).mse + delta / 2) / (2 * a * xi) - 1

    xi = _solve_xi(excess, (1 + 1 / kappa_star + delta) / (2 * a))
    return max(2 * a * xi - delta / 2, 0.0), *solution(max(xi, _LEAST_XI))


@plain_arguments
@_elementwise
def erm_mse(
    a: float, kappa_star: float, weight_decay: float, delta: float = 0, kappa: float = 1
) -> float:
    """Return the error ‖A − A*‖²/d of the student that minimises the regularised loss, as d → ∞.

    The student A minimises E_n + weight_decay·tr A, where E_n is the training loss, for a Gaussian
    teacher A* under centred or goe sensing. Gradient flow ends there too. The equations are those
    of `spectrum_mse`, with integrals in place of sums. A `weight_decay` of 0 stands for the limit
    from above.

    Args:
        a: n/d². A number, or an array for an array of errors.
        kappa_star: The teacher's width over d, κ*.
        weight_decay: The weight of tr A in the objective.
        delta: Δ: the labels' noise has the variance d·Δ. Default 0.
        kappa: The student's width over d, κ. Default 1.
    """
    return _solve_minimiser(a, kappa_star, weight_decay, delta, kappa)[0]


def _checked_array(name: str, values: ArrayLike, least: float = 0) -> Array:
    """Return `values` as a float array, or raise a QsweepError that names the argument `name`.

    Every value must be at least `least`, and below 1e100.
    """
    try:
        array = np.asarray(values, float)
    except (TypeError, ValueError):
        raise QsweepError(f"{name} must hold real numbers (got {reprlib.repr(values)})") from None
    if (bad := array[~((array >= least) & (array < 1e100))]).size:
        raise QsweepError(f"{name} must be finite and at least {least:.2g} (got {bad[0]:g})")
    return array


def _checked_spectrum(eigenvalues: ArrayLike) -> Array:
    """Validate a teacher's eigenvalues, and return them in decreasing order.

    Values that are negative only by rounding are set to 0.
    """
    values = _checked_array("eigenvalues", eigenvalues, least=-1e100)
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
    """Return the error ‖A − A*‖²/d of the regularised minimiser, for any teacher at a finite d.

    The student A minimises the training loss plus weight_decay·tr A, under centred or goe sensing.
    Let a = n/d², let W be a Wigner matrix, and let x and u be the eigenpairs of A* + √ξ·W. The
    student is Σ v·uuᵀ, where v = max(x − q, 0) for the top m and 0 for the rest. Its degrees of
    freedom over d² are

        I = [Σ_{i<j} (v_i − v_j)/(x_i − x_j) + #{v > 0}]/d².

    The shift q and the noise variance ξ solve I/a + weight_decay/(2q) = 1 and 2aξ = mse + Δ/2. I
    and the mse are means over a few fixed draws of W. Under centred sensing, the result is too low
    unless n is many times d.

    Args:
        eigenvalues: All d eigenvalues of A*, zeros included, in any order.
        n: The sample size. A number, or an array for an array of errors.
        weight_decay: The weight of tr A in the objective; 0 stands for the limit from above.
        delta: Δ: the labels' noise has the variance d·Δ. Default 0.
        m: The student's width. Default d.
    """
    teacher, sizes = _checked_spectrum(eigenvalues), _checked_array("n", n, least=1)
    d = len(teacher)
    for name, value in [("weight_decay", weight_decay), ("delta", delta)]:
        if _checked_array(name, value).ndim:
            raise QsweepError(f"{name} must be one number (got {reprlib.repr(value)})")
    if not (m is None or (isinstance(m, numbers.Real) and m >= 1 and m % 1 == 0)):
        raise QsweepError(f"m must be a whole number of at least 1 (got {m!r})")
    width, noise = int(m or d), float(delta)
    scale = math.sqrt(teacher @ teacher / d or noise or 1)
    spectrum = finite_d_spectrum.cached_spectrum(tuple(teacher / scale))

    def error_at(a: float) -> float:
        def mse(sample: finite_d_spectrum.Sample) -> float:
            integrals = functools.partial(sample.integrals, m=width)
            q = _solve_shift(integrals, sample.top, a, float(weight_decay) / scale, guess=math.nan)
            return integrals(q).mse

        return scale**2 * spectrum.error(mse, a, noise / scale**2)

    return _elementwise(error_at)(sizes / d**2)


@plain_arguments
def erm_spectrum(
    x: ArrayLike,
    a: float,
    kappa_star: float,
    weight_decay: float,
    delta: float = 0,
    kappa: float = 1,
) -> Array:
    """Return the density at `x` of the eigenvalues of the regularised minimiser, as d → ∞.

    The minimiser is the student of `erm_mse`. The density covers its positive eigenvalues only, so
    it may integrate to less than 1; the rest of the eigenvalues are 0.

    Args:
        x: The eigenvalues at which to take the density.
        a: n/d².
        kappa_star: The teacher's width over d, κ*.
        weight_decay: The weight of tr A in the objective.
        delta: Δ: the labels' noise has the variance d·Δ. Default 0.
        kappa: The student's width over d, κ. Default 1.
    """
    _, minimiser, q = _solve_minimiser(a, kappa_star, weight_decay, delta, kappa)
    shifted = np.asarray(x, float) + q
    return np.where(
        shifted > max(q, minimiser.cut), minimiser.spectrum.transform(shifted).imag / np.pi, 0
    )


@plain_arguments
def interpolation_threshold(kappa_star: float, delta: float, kappa: float = 1) -> float:
    """Return the largest n/d² at which a student can fit noisy labels exactly, as d → ∞.

    There n/d² equals I, the student's degrees of freedom over d², with no shift of its eigenvalues
    (q = 0 in `spectrum_mse`). Without noise, a student at least as wide as the teacher gets
    `recovery_threshold`.

    Args:
        kappa_star: The teacher's width over d, κ*.
        delta: Δ: the labels' noise has the variance d·Δ.
        kappa: The student's width over d, κ. Default 1.
    """
    _check(kappa_star=kappa_star, delta=delta, kappa=kappa)

    def excess(xi: float) -> float:
        """Return the relative residual of 2aξ = mse + Δ/2, where a is I at the shift q = 0."""
        freedom, error, _ = _Minimiser(kappa_star, kappa, xi).integrals(0)
        return (error + delta / 2) / (2 * freedom * xi) - 1

    if not delta and min(kappa, 1) >= min(kappa_star, 1):
        return recovery_threshold(kappa_star, kappa)
    return (
        _Minimiser(kappa_star, kappa, max(_solve_xi(excess, 1.0), _LEAST_XI)).integrals(0).freedom
    )


@plain_arguments
def recovery_threshold(kappa_star: float, kappa: float = 1, regularised: bool = False) -> float:
    """Return the n/d² from which noiseless labels lead to the Gaussian teacher, as d → ∞.

    It is infinite if the student is too narrow to represent the teacher. By default it is the
    conjecture of Martin, Biroli and Bach for centred or goe sensing without weight decay. If
    `regularised`, it is the threshold for vanishing weight decay, or for rank-one sensing, whose
    labels fix the student's trace.

    Args:
        kappa_star: The teacher's width over d, κ*.
        kappa: The student's width over d, κ. Default 1.
        regularised: Whether training selects the fit of least trace. Default False.
    """
    _check(kappa_star=kappa_star, kappa=kappa)
    star, width = min(kappa_star, 1), min(kappa, 1)
    if width < star:
        return math.inf
    if not regularised or star == 1:
        return unregularised_ratio(star, width)
    spare_width = (width - star) / (1 - star)
    cut = brentq(lambda x: semicircle_moments(x)[0] - spare_width, -2, 2)

    def excess(q: float) -> float:
        mass, mean, _ = semicircle_moments(max(q, cut))
        return (1 - star) * (mean - q * mass) - star * q

    q = brentq(excess, 0, 2)
    _, mean, square = semicircle_moments(max(q, cut))
    return float(star - star**2 / 2 + (1 - star) ** 2 * (square - q * mean) / 2)
