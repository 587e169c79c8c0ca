"""Whether inputs are plainly not of the law under which they will be scored.

Each test is so wide that honest draws almost never fail it.
"""

import math

import numpy as np
from scipy.special import chdtr, chdtrc

from qsweep._util.array_types import Array
from qsweep.model.sensing import Covariance, lower_triangle

_CHANCE = 1e-7  # of a false alarm in one test
_ROUNDING = 1e-2  # allowed in an entry that should be ±1, or a length that should be √d
_TEST_SET = "give labels=, test_inputs= and test_labels= in place of the teacher"


def _unlikely(squares: Array, count: int) -> bool:
    """For sums of `count` squared standard normals."""
    least = np.minimum(chdtr(count, squares), chdtrc(count, squares)).min()
    return bool(least < _CHANCE / len(squares))


def _whitened(inputs: Array, covariance: Covariance | None) -> tuple[Array, bool]:
    """The isotropic coordinates, and whether they are those of the law itself."""
    if covariance is None:
        return inputs, True
    values, vectors = np.linalg.eigh(covariance.matrix)
    kept = values > 1e-12 * values[-1]
    white = inputs @ (vectors[:, kept] / np.sqrt(values[kept]))
    return (white @ vectors.T, True) if kept.all() else (white, False)


def _has_covariance(z: Array) -> bool:
    """By the variances, and by the extreme and the mean square of the correlations' spectrum."""
    n, d = z.shape
    squares = (z * z).sum(axis=0)
    if _unlikely(squares.sum(keepdims=True), n * d) or _unlikely(squares, n):
        return True
    unit = z / np.sqrt(squares)
    spectrum = np.linalg.eigvalsh(unit.T @ unit if d <= n else unit @ unit.T)
    # n·Σ ρ² over the pairs of features is nearly χ², and has lighter tails at small n.
    pairs, total = d * (d - 1) // 2, n * (spectrum @ spectrum - d) / 2
    spiked = spectrum[-1] ** 0.5 > 1 + (d**0.5 + 4) / n**0.5
    return bool(spiked or (pairs and chdtrc(pairs, total) < _CHANCE**2))


def _fixed_law(z: Array) -> str | None:
    """The law of these inputs, if their entries or their lengths are all alike."""
    if np.abs(np.abs(z) - 1).max() < _ROUNDING:
        return "rademacher" if z.shape[1] > 1 else None
    lengths = np.linalg.norm(z, axis=1) / z.shape[1] ** 0.5
    return "sphere" if np.abs(lengths - 1).max() < _ROUNDING else None


def misfit(inputs: Array, distribution: str, covariance: Covariance | None) -> str | None:
    """What is wrong, and which argument would mend it."""
    z, whole = _whitened(inputs, covariance)
    n, d = z.shape
    law = _fixed_law(z) if whole else None
    # Gaussian lengths vary by only 1/√(2d), so a few of them can be alike by chance.
    by_chance = min(2 * _ROUNDING * d**0.5, 1) ** n if law == "sphere" else _ROUNDING**z.size
    if law and law != distribution and by_chance < _CHANCE:
        return f'they look like {law} ones; pass distribution="{law}"'
    if chdtrc(d, n * (z.mean(axis=0) ** 2).sum() / (np.mean(z**2) or 1)) < _CHANCE**2:
        return f"their mean is not 0; centre them, or {_TEST_SET}"
    if _has_covariance(z):
        given = "I" if covariance is None else "the one given"
        return f"their covariance is not {given}; pass theirs as covariance="
    if whole and d > 1 and law is None and distribution != "gaussian":
        return "their lengths vary; pass their law as distribution="
    kurtosis = np.mean(z**4) / np.mean(z**2) ** 2
    if distribution == "gaussian" and abs(kurtosis - 3) > 0.05 + 12 * (24 / z.size) ** 0.5:
        return f"their kurtosis is {kurtosis:.2g}, not 3; pass distribution=, or {_TEST_SET}"
    return None


def goe_misfit(triangles: Array) -> str | None:
    """Likewise, for the lower triangles of matrices."""
    d = math.isqrt(2 * triangles.shape[1])
    squares = (triangles**2).sum(axis=0) / np.where(np.equal(*lower_triangle(d)), 2, 1)
    n = len(triangles)
    if _unlikely(squares.sum(keepdims=True), triangles.size) or _unlikely(squares, n):
        return f"their variances are not 1 off the diagonal and 2 on it; scale them, or {_TEST_SET}"
    return None
