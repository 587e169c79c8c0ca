"""Extremal rays of random cones, behind the paper's Theorem 3.1."""

import math
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import nnls

from qsweep._util.coercion import plain_arguments
from qsweep._util.errors import QsweepError


@plain_arguments
def cover_count(n: int, d: int) -> int:
    """C(n, d) = 2 Σ_{k<d} binom(n − 1, k): the regions that n generic hyperplanes cut.

    Args:
        n: The number of hyperplanes through the origin, at least 1.
        d: The dimension.
    """
    if n < 1 or d < 0:
        raise QsweepError(f"need n ≥ 1 and d ≥ 0 (got n = {n}, d = {d})")
    return 2 * sum(math.comb(n - 1, k) for k in range(d))


@plain_arguments
def expected_rays(n: int, d: int) -> Fraction:
    """2n·C(n − 1, d − 1)/C(n, d) of (A.11), exactly, for n, d ≥ 2.

    It is the mean for Gaussian points conditioned to lie in a half-space. Points flipped
    into a given half-space span a cone with more rays.

    Args:
        n: The number of points.
        d: The dimension.
    """
    if n < 2 or d < 2:
        raise QsweepError(f"need n ≥ 2 and d ≥ 2 (got n = {n}, d = {d})")
    return Fraction(2 * n * cover_count(n - 1, d - 1), cover_count(n, d))


@plain_arguments
def ray_limit(alpha: float) -> float:
    """The limit (A.12) of expected_rays(αd, d)/d as d grows.

    Args:
        alpha: n/d.
    """
    return min(alpha, 2.0)


@plain_arguments
def count_rays(points: ArrayLike) -> int:
    """How many rows are not a non-negative combination of the others.

    Args:
        points: The points that span the cone, as rows. None may be zero.
    """
    rows = np.asarray(points, dtype=float)
    rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    if len(rows) == 1:
        return 1
    return sum(int(nnls(np.delete(rows, k, 0).T, row)[1] > 1e-9) for k, row in enumerate(rows))
