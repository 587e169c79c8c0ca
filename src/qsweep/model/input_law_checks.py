"""Statistical tests of whether a user's inputs follow the distribution that the user declared.

The population loss is an expectation over that distribution (the inputs' "law"). Each test has such
wide margins that true draws from the law almost never fail it.
"""

import math

import numpy as np
from scipy.special import chdtr, chdtrc

from qsweep._util.array_types import Array
from qsweep.model.sensing import Covariance, lower_triangle

# The probability of a false alarm in one test. It is squared where χ² is only an approximation. It
# is a heuristic: a larger value notices smaller departures, and warns wrongly more often.
_FALSE_ALARM = 1e-7
# The relative error allowed in an entry that should be ±1, or in a length that should be √d.
_ROUNDING = 1e-2
_TEST_SET = "give labels=, test_inputs= and test_labels= in place of the teacher"


def _unlikely(squares: Array, count: int) -> bool:
    """Return whether any of `squares` is far in a tail of χ² with `count` degrees of freedom."""
    p_value = np.minimum(chdtr(count, squares), chdtrc(count, squares)).min()
    return bool(p_value < _FALSE_ALARM / len(squares))


def _whitened(inputs: Array, covariance: Covariance | None) -> tuple[Array, bool]:
    """Return the inputs with their declared covariance undone, and whether it has full rank.

    If the covariance is singular, the result has only the coordinates along its range. Those are
    rotated, so tests of single entries or of lengths do not apply to them.
    """
    if covariance is None:
        return inputs, True
    values, vectors = np.linalg.eigh(covariance.matrix)
    kept = values > 1e-12 * values[-1]
    white = inputs @ (vectors[:, kept] / np.sqrt(values[kept]))
    return (white @ vectors.T, True) if kept.all() else (white, False)


def _is_anisotropic(z: Array) -> bool:
    """Return whether the rows of `z` clearly have a covariance other than the identity.

    The tests are on the variances, on the top eigenvalue of the correlation matrix, and on the sum
    of the squared correlations ρ².
    """
    n, d = z.shape
    squares = (z * z).sum(axis=0)
    if _unlikely(squares.sum(keepdims=True), n * d) or _unlikely(squares, n):
        return True
    unit = z / np.sqrt(squares)
    spectrum = np.linalg.eigvalsh(unit.T @ unit if d <= n else unit @ unit.T)
    # n·Σ ρ² over the pairs of features is nearly χ², and has lighter tails at small n.
    pairs, total = d * (d - 1) // 2, n * (spectrum @ spectrum - d) / 2
    # For isotropic inputs, the root of the top eigenvalue is about 1 + √(d/n); 4/√n is a margin.
    spiked = spectrum[-1] ** 0.5 > 1 + (d**0.5 + 4) / n**0.5
    return bool(spiked or (pairs and chdtrc(pairs, total) < _FALSE_ALARM**2))


def _fixed_law(z: Array) -> str | None:
    """Return "rademacher" if all entries are ±1, "sphere" if all rows have length √d, or None."""
    if np.abs(np.abs(z) - 1).max() < _ROUNDING:
        return "rademacher" if z.shape[1] > 1 else None
    lengths = np.linalg.norm(z, axis=1) / z.shape[1] ** 0.5
    return "sphere" if np.abs(lengths - 1).max() < _ROUNDING else None


def misfit(inputs: Array, distribution: str, covariance: Covariance | None) -> str | None:
    """Return a message if input vectors clearly do not have this distribution and covariance.

    The message says what is wrong and which argument would mend it. Return None if every test
    passes. A `covariance` of None stands for the identity.
    """
    z, full_rank = _whitened(inputs, covariance)
    n, d = z.shape
    law = _fixed_law(z) if full_rank else None
    # Gaussian lengths vary by only 1/√(2d), so a few of them can be alike by chance.
    by_chance = min(2 * _ROUNDING * d**0.5, 1) ** n if law == "sphere" else _ROUNDING**z.size
    if law and law != distribution and by_chance < _FALSE_ALARM:
        return f'they look like {law} ones; pass distribution="{law}"'
    if chdtrc(d, n * (z.mean(axis=0) ** 2).sum() / (np.mean(z**2) or 1)) < _FALSE_ALARM**2:
        return f"their mean is not 0; centre them, or {_TEST_SET}"
    if _is_anisotropic(z):
        given = "I" if covariance is None else "the one given"
        return f"their covariance is not {given}; pass theirs as covariance="
    if full_rank and d > 1 and law is None and distribution != "gaussian":
        return "their lengths vary; pass their law as distribution="
    kurtosis = np.mean(z**4) / np.mean(z**2) ** 2
    # The kurtosis of N normal numbers has the standard error √(24/N).
    if distribution == "gaussian" and abs(kurtosis - 3) > 0.05 + 12 * (24 / z.size) ** 0.5:
        return f"their kurtosis is {kurtosis:.2g}, not 3; pass distribution=, or {_TEST_SET}"
    return None


def goe_misfit(triangles: Array) -> str | None:
    """Return a message if matrices clearly lack the variances of goe sensing, and otherwise None.

    The variances should be 1 off the diagonal and 2 on it. Each row of `triangles` is the lower
    triangle of one matrix.
    """
    d = math.isqrt(2 * triangles.shape[1])
    squares = (triangles**2).sum(axis=0) / np.where(np.equal(*lower_triangle(d)), 2, 1)
    n = len(triangles)
    if _unlikely(squares.sum(keepdims=True), triangles.size) or _unlikely(squares, n):
        return f"their variances are not 1 off the diagonal and 2 on it; scale them, or {_TEST_SET}"
    return None
