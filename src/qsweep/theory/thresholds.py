"""How many samples make the teacher the only positive semidefinite fit."""

import bisect
import functools
import math
import numbers

from qsweep._util.coercion import plain_arguments
from qsweep._util.errors import QsweepError
from qsweep.model.model_settings import Ensemble
from qsweep.model.sensing import RANK_ONE
from qsweep.theory.conjecture import solve_limit


def _rank(d: int, m_star: float) -> float:
    if not (d >= 1 and m_star > 0):
        raise QsweepError(f"d and m_star must be positive (got d = {d}, m_star = {m_star})")
    return min(m_star, d)


@plain_arguments
def paper_samples(d: int, m_star: float) -> float:
    """n_c = d(r + 1) − r(r + 1)/2 of (A.16), with r = min(m*, d).

    Args:
        d: The input dimension.
        m_star: The teacher's width m*.
    """
    r = _rank(d, m_star)
    return d * (r + 1) - r * (r + 1) / 2


@plain_arguments
def degrees_of_freedom(d: int, m_star: float) -> float:
    """The dimension of the PSD matrices of rank r = min(m*, d). Fewer samples never suffice.

    Args:
        d: The input dimension.
        m_star: The teacher's width m*.
    """
    r = _rank(d, m_star)
    return d * r - r * (r - 1) / 2


def semicircle_moments(x: float) -> tuple[float, float, float]:
    """The integrals of 1, t and t² from x to 2, against the semicircle law on [−2, 2].

    Args:
        x: The lower limit, from −2 to 2.
    """
    x /= 2
    root, angle = math.sqrt(1 - x * x), math.acos(x)
    mass, square = angle - x * root, angle - x * (2 * x * x - 1) * root
    return mass / math.pi, 4 * root**3 / (3 * math.pi), square / math.pi


def _semicircle_tail(x: float) -> tuple[float, float]:
    """E(λ − x)₊ and E(λ − x)₊² under the semicircle law on [−1, 1]."""
    mass, first, second = semicircle_moments(2 * x)
    return first / 2 - x * mass, second / 4 - x * first + x * x * mass


@plain_arguments
@functools.cache
def statistical_dimension(d: int, m_star: float) -> float:
    """dr − r(r − 1)/2 + min over τ ≥ 0 of [rτ² + p·E(λ − τ)₊²], with r = min(m*, d), p = d − r.

    λ follows the semicircle law of radius 2·√((p + 1)/2). This is the threshold of trace
    minimisation from Gaussian measurements, and an approximation for ours.

    Args:
        d: The input dimension.
        m_star: The teacher's width m*.
    """
    r = _rank(d, m_star)
    p = d - r
    if p == 0:
        return degrees_of_freedom(d, r)
    # The best τ, in radii, is the root of a rising function. Bisecting a range finds it to
    # 1e-9 and spares every worker and every DAG the import of scipy.optimize.
    x = 1e-9 * bisect.bisect(
        range(10**9), 0.0, key=lambda k: r * 1e-9 * k - p * _semicircle_tail(1e-9 * k)[0]
    )
    return degrees_of_freedom(d, r) + 2 * (p + 1) * (r * x * x + p * _semicircle_tail(x)[1])


@plain_arguments
def limit(m_star: float) -> float:
    """Our **conjecture** for the threshold in α as d → ∞ at a fixed teacher width.

    It is 3.3077 at m* = 1 and tends to 3·m* from above. The derivation, in `conjecture`, is a
    heuristic and not a proof.

    Args:
        m_star: The teacher's width m*, from 1 to 1e6. It need not be whole.
    """
    if not (isinstance(m_star, numbers.Real) and 1 <= float(m_star) <= 1e6):
        raise QsweepError(f"m_star must be a number from 1 to 1e6 (got {m_star!r})")
    return solve_limit(float(m_star))


@plain_arguments
def predicted_samples(d: int, m_star: float) -> float:
    """The threshold in n that follows from the conjecture, with nothing fitted.

    It is the statistical dimension times limit(r)/(3r), with r = min(m*, d), up to d(d+1)/2.

    Args:
        d: The input dimension.
        m_star: The teacher's width m*.
    """
    r = _rank(d, m_star)
    return min(statistical_dimension(d, r) * limit(r) / (3 * r), d * (d + 1) / 2)


@plain_arguments
def expected_samples(d: int, m_star: int) -> float:
    """The centre of the `auto` grid. Stored studies depend on it, so it can never change.

    The statistical dimension runs about 10% low at rank 1, and less so as the rank grows.

    Args:
        d: The input dimension.
        m_star: The teacher's width m*.
    """
    corrected = statistical_dimension(d, m_star) * (1 + 0.09 * _rank(d, m_star) ** -1.4)
    return min(corrected, d * (d + 1) / 2)


def unregularised_ratio(kappa_star: float, kappa: float) -> float:
    """n/d² at recovery under centred or goe sensing, for κ* ≤ κ ≤ 1 (Martin, Biroli and Bach).

    Args:
        kappa_star: The teacher's width over d, κ*.
        kappa: The student's width over d, κ.
    """
    if kappa_star == 1:
        return 0.5
    spare = (kappa - kappa_star) / (1 - kappa_star)
    cut = 2e-9 * bisect.bisect(range(10**9), -spare, key=lambda k: -semicircle_moments(2e-9 * k)[0])
    freedom = (
        kappa_star - kappa_star**2 / 2 + (1 - kappa_star) ** 2 * semicircle_moments(cut)[2] / 2
    )
    return min(kappa - kappa**2 / 2, freedom)


@plain_arguments
def unpinned_samples(d: int, m_star: float) -> float:
    """The threshold in n under centred or goe sensing, whose labels do not pin tr A.

    It is the statistical dimension of the PSD cone's tangent cone at rank r = min(m*, d):
    dr − r(r − 1)/2 + p(p + 1)/4, with p = d − r.

    Args:
        d: The input dimension.
        m_star: The teacher's width m*.
    """
    r = _rank(d, m_star)
    return degrees_of_freedom(d, r) + (d - r) * (d - r + 1) / 4


def grid_centre(ensemble: Ensemble) -> float:
    """`expected_samples`, or its like for the ensemble's sensing. It can never change either.

    Args:
        ensemble: The settings from which instances are drawn.
    """
    d, rank, width = ensemble.d, ensemble.rank, min(ensemble.width, ensemble.d)
    if ensemble.sensing == RANK_ONE:
        return expected_samples(d, ensemble.m_star)
    narrowing = unregularised_ratio(rank / d, max(width, rank) / d) / unregularised_ratio(
        rank / d, 1
    )
    return unpinned_samples(d, rank) * narrowing
