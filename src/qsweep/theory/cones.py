"""Counting the extremal rays of random convex cones, on which the paper's Theorem 3.1 rests.

The formulas are those of Cover and Efron, "Geometrical probability and random points on a
hypersphere", The Annals of Mathematical Statistics, 1967.
"""

import math
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import nnls

from qsweep._util.errors import QsweepError
from qsweep._util.python_values import plain_arguments


@plain_arguments
def cover_count(n: int, d: int) -> int:
    """Return the number of regions into which n generic hyperplanes through 0 cut d-space.

    It is C(n, d) = 2 Σ_{k<d} binom(n − 1, k).

    Args:
        n: The number of hyperplanes through the origin, at least 1.
        d: The dimension.
    """
    if n < 1 or d < 0:
        raise QsweepError(f"need n ≥ 1 and d ≥ 0 (got n = {n}, d = {d})")
    return 2 * sum(math.comb(n - 1, k) for k in range(d))


@plain_arguments
def expected_rays(n: int, d: int) -> Fraction:
    """Return the exact mean number of extremal rays of the cone spanned by n random points.

    It is 2n·C(n − 1, d − 1)/C(n, d), the paper's (A.11), where C is `cover_count`. That holds for
    Gaussian points conditioned to lie in some half-space. Points that are flipped into a given
    half-space span a cone with more rays.

    Args:
        n: The number of points, at least 2.
        d: The dimension, at least 2.
    """
    if n < 2 or d < 2:
        raise QsweepError(f"need n ≥ 2 and d ≥ 2 (got n = {n}, d = {d})")
    return Fraction(2 * n * cover_count(n - 1, d - 1), cover_count(n, d))


@plain_arguments
def ray_limit(alpha: float) -> float:
    """Return min(α, 2), the limit of `expected_rays(αd, d)`/d as d → ∞: the paper's (A.12).

    Args:
        alpha: The number of points over the dimension, α = n/d.
    """
    return min(alpha, 2.0)


@plain_arguments
def count_rays(points: ArrayLike) -> int:
    """Return the number of extremal rays of the convex cone that `points` span.

    A point counts if it is not a non-negative combination of the others, which is tested by
    non-negative least squares.

    Args:
        points: The points that span the cone, as rows. None may be zero.
    """
    rows = np.asarray(points, dtype=float)
    rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    if len(rows) == 1:
        return 1
    return sum(int(nnls(np.delete(rows, k, 0).T, row)[1] > 1e-9) for k, row in enumerate(rows))
