"""Formulas for the number of samples at which the teacher becomes the only fit to the data.

The fit is among positive semidefinite d × d matrices, and the teacher A* has the rank r = min(m*,
d), where m* is its number of hidden units.
"""

import bisect
import functools
import math
import numbers

from qsweep._util.errors import QsweepError
from qsweep._util.python_values import plain_arguments
from qsweep.model.complex_field import COMPLEX, REAL
from qsweep.model.model_settings import Ensemble
from qsweep.model.sensing import RANK_ONE
from qsweep.theory.large_d_conjecture import solve_limit


def _rank(d: int, m_star: float) -> float:
    """Return the teacher's rank, min(m*, d), after checking that both are positive."""
    if not (d >= 1 and m_star > 0):
        raise QsweepError(f"d and m_star must be positive (got d = {d}, m_star = {m_star})")
    return min(m_star, d)


def _parts(field: str) -> int:
    """Return how many real numbers make one number of the `field`, after checking its name."""
    if field not in (REAL, COMPLEX):
        raise QsweepError(f"field must be '{REAL}' or '{COMPLEX}' (got {field!r})")
    return 1 if field == REAL else 2


@plain_arguments
def paper_samples(d: int, m_star: float) -> float:
    """Return the paper's heuristic (A.16) for the sample size at which the teacher is the only fit.

    It is d(r + 1) − r(r + 1)/2, with the teacher's rank r = min(m*, d).

    Args:
        d: The input dimension.
        m_star: The teacher's width m*.
    """
    r = _rank(d, m_star)
    return d * (r + 1) - r * (r + 1) / 2


@plain_arguments
def degrees_of_freedom(d: int, m_star: float) -> float:
    """Return dr − r(r − 1)/2, the number of free parameters in a teacher of rank r = min(m*, d).

    Fewer samples than this never determine the teacher.

    Args:
        d: The input dimension.
        m_star: The teacher's width m*.
    """
    r = _rank(d, m_star)
    return d * r - r * (r - 1) / 2


def semicircle_moments(x: float) -> tuple[float, float, float]:
    """Return the integrals of 1, t and t² from x to 2, against the semicircle law on [−2, 2].

    Args:
        x: The lower limit, from −2 to 2.
    """
    x /= 2
    root, angle = math.sqrt(1 - x * x), math.acos(x)
    mass, square = angle - x * root, angle - x * (2 * x * x - 1) * root
    return mass / math.pi, 4 * root**3 / (3 * math.pi), square / math.pi


def _semicircle_tail(x: float) -> tuple[float, float]:
    """Return the means of max(λ − x, 0) and of its square, for λ semicircular on [−1, 1]."""
    mass, first, second = semicircle_moments(2 * x)
    return first / 2 - x * mass, second / 4 - x * first + x * x * mass


@plain_arguments
@functools.cache
def statistical_dimension(d: int, m_star: float, field: str = REAL) -> float:
    """Return the sample size at which trace minimisation recovers A* from Gaussian measurements.

    This is the statistical dimension of the problem's descent cone (Amelunxen, Lotz, McCoy and
    Tropp, "Living on the edge", 2014), and approximates the threshold for rank-one sensing. With
    r = min(m*, d) and p = d − r, it is

        dr − r(r − 1)/2 + min over τ ≥ 0 of [rτ² + p·E(λ − τ)₊²],

    where E is the mean over λ, which follows the semicircle law of radius 2·√((p + 1)/2). For
    Hermitian matrices, the first two terms are 2dr − r², and the radius is 2√p.

    Args:
        d: The input dimension.
        m_star: The teacher's width m*.
        field: "real" (the default) or "complex". For complex signals, all sizes count complex
            numbers.
    """
    r = _rank(d, m_star)
    p = d - r
    freedom, squared_radius = degrees_of_freedom(d, r), 2 * (p + 1)
    if _parts(field) == 2:
        freedom, squared_radius = 2 * d * r - r * r, 4 * p
    if p == 0:
        return freedom
    # The best τ, in units of the radius, is the root of an increasing function. Bisecting a range
    # finds it to 1e-9, and spares workers and Snakemake the slow import of scipy.optimize.
    x = 1e-9 * bisect.bisect(
        range(10**9), 0.0, key=lambda k: r * 1e-9 * k - p * _semicircle_tail(1e-9 * k)[0]
    )
    return freedom + squared_radius * (r * x * x + p * _semicircle_tail(x)[1])


@plain_arguments
def limit(m_star: float) -> float:
    """Return qsweep's conjecture for the threshold α = n/d as d → ∞, at a fixed teacher width m*.

    Above the threshold, the teacher is the only positive semidefinite fit. The value is 3.3077 at
    m* = 1, and tends to 3·m* from above. The derivation, in `qsweep.theory.large_d_conjecture`, is
    a heuristic and not a proof.

    Args:
        m_star: The teacher's width m*, from 1 to 1e6. It need not be whole.
    """
    if not (isinstance(m_star, numbers.Real) and 1 <= float(m_star) <= 1e6):
        raise QsweepError(f"m_star must be a number from 1 to 1e6 (got {m_star!r})")
    return solve_limit(float(m_star))


@plain_arguments
def predicted_samples(d: int, m_star: float, field: str = REAL) -> float:
    """Return the conjectured sample size at which the teacher becomes the only fit, at a finite d.

    It is `statistical_dimension` times limit(r)/(3r), with r = min(m*, d), and at most d(d+1)/2.
    That factor makes it agree with the conjectured `limit` as d → ∞. Nothing in it is fitted to
    data. For complex signals, the factor is limit(2r)/(6r), and the cap is d².

    Args:
        d: The input dimension.
        m_star: The teacher's width m*.
        field: "real" (the default) or "complex". For complex signals, all sizes count complex
            numbers.
    """
    r, parts = _rank(d, m_star), _parts(field)
    samples = statistical_dimension(d, r, field) * limit(parts * r) / (3 * parts * r)
    return min(samples, statistical_dimension(d, d, field))


@plain_arguments
def expected_samples(d: int, m_star: int) -> float:
    """Return the estimated threshold in n, on which the `auto` grid of sample sizes is centred.

    It is `statistical_dimension` with an empirical correction, and at most d(d+1)/2. The
    statistical dimension is about 10% too low at rank 1, and less so as the rank grows. Stored
    studies depend on this formula for their grids, so it must never change.

    Args:
        d: The input dimension.
        m_star: The teacher's width m*.
    """
    corrected = statistical_dimension(d, m_star) * (1 + 0.09 * _rank(d, m_star) ** -1.4)
    return min(corrected, d * (d + 1) / 2)


def unregularised_ratio(kappa_star: float, kappa: float) -> float:
    """Return the n/d² from which training without weight decay recovers the teacher, as d → ∞.

    This is the conjecture of Martin, Biroli and Bach for centred or goe sensing. It needs
    κ* ≤ κ ≤ 1.

    Args:
        kappa_star: The teacher's width over d, κ*.
        kappa: The student's width over d, κ.
    """
    if kappa_star == 1:
        return 0.5
    spare_width = (kappa - kappa_star) / (1 - kappa_star)
    cut = 2e-9 * bisect.bisect(
        range(10**9), -spare_width, key=lambda k: -semicircle_moments(2e-9 * k)[0]
    )
    freedom = (
        kappa_star - kappa_star**2 / 2 + (1 - kappa_star) ** 2 * semicircle_moments(cut)[2] / 2
    )
    return min(kappa - kappa**2 / 2, freedom)


@plain_arguments
def unpinned_samples(d: int, m_star: float) -> float:
    """Return the recovery threshold in n under centred or goe sensing.

    Those labels do not fix the student's trace. The threshold is the statistical dimension of the
    positive semidefinite cone's tangent cone at the teacher: dr − r(r − 1)/2 + p(p + 1)/4, with
    r = min(m*, d) and p = d − r.

    Args:
        d: The input dimension.
        m_star: The teacher's width m*.
    """
    r = _rank(d, m_star)
    return degrees_of_freedom(d, r) + (d - r) * (d - r + 1) / 4


def grid_centre(ensemble: Ensemble) -> float:
    """Return the expected threshold in n for this model, on which its `auto` grid is centred.

    It is `expected_samples` under real rank-one sensing, and has the same form for complex signals.
    Under any other sensing it is `unpinned_samples`,
    scaled down for a narrow student. Stored studies depend on this formula for their grids, so it
    must never change.

    Args:
        ensemble: The settings from which instances are drawn.
    """
    d, rank, width = ensemble.d, ensemble.rank, min(ensemble.width, ensemble.d)
    if ensemble.field == COMPLEX:
        return statistical_dimension(d, rank, COMPLEX) * (1 + 0.03 * (rank < d) * rank**-1.4)
    if ensemble.sensing == RANK_ONE:
        return expected_samples(d, ensemble.m_star)
    narrowing = unregularised_ratio(rank / d, max(width, rank) / d) / unregularised_ratio(
        rank / d, 1
    )
    return unpinned_samples(d, rank) * narrowing
