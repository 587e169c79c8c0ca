"""A teacher's rank, judged at the precision with which its entries were given."""

from typing import NamedTuple

import numpy as np

from qsweep._util.array_types import Array

# Numbers with fewer significant digits than the first were typed, and are exact.
_ROUNDED_DIGITS = range(4, 15)
# Eigenvalues within rounding count as zero if all others are this many times larger.
_GAP = 100


class Rank(NamedTuple):
    least: int  # eigenvalues that are surely positive
    exact: bool  # whether the others are zero, and not the tail of a spectrum that fades


def _whole(values: Array) -> bool:
    return bool((np.abs(values - np.rint(values)) <= 1e-15 * np.abs(values)).all())


def _decimal_errors(matrix: Array) -> Array | float:
    """Half a unit in the last place, if the entries were rounded to some digits or decimals."""
    sizes = np.abs(matrix)
    visible = sizes > 1e-100 * sizes.max() + 1e-290
    if not visible.any():
        return 0.0
    leading = 10 ** np.floor(np.log10(np.where(visible, sizes, sizes[visible].min())))
    mantissas = sizes[visible] / leading[visible]
    if _whole(mantissas * 10.0 ** (_ROUNDED_DIGITS[0] - 2)):
        return 0.0
    digits = next((k for k in _ROUNDED_DIGITS if _whole(mantissas * 10.0 ** (k - 1))), None)
    if digits is None:
        return 0.0
    units = leading * 10.0 ** (1 - digits)
    common = next((unit for unit in np.unique(units)[::-1] if _whole(sizes / unit)), 0.0)
    return np.maximum(units, common) / 2


def entry_errors(matrix: Array, given: np.dtype) -> Array:
    """Bounds on the rounding in each entry of a matrix that was `given` in that type."""
    epsilon = np.finfo(given).eps if given.kind == "f" else 0.0
    if np.array_equal(matrix, matrix.astype(np.float32)):
        epsilon = max(epsilon, np.finfo(np.float32).eps)
    roots = np.sqrt(np.abs(matrix.diagonal()))
    errors = 2 * float(epsilon) * np.outer(roots, roots) + _decimal_errors(matrix)
    return np.maximum(errors, errors.T)


def eigenvalue_errors(vectors: Array, errors: Array) -> Array:
    """How far errors in the entries can move each eigenvalue, to first order."""
    sizes = np.abs(vectors)
    return np.einsum("ik,ik->k", sizes, errors @ sizes)


def judge_rank(values: Array, errors: Array | float = 0.0, drawn: int | None = None) -> Rank:
    """From rising eigenvalues and their `errors`. A teacher that was `drawn` has a known rank."""
    floor = max(len(values), 16) * np.finfo(float).eps * values[-1]
    # A negative eigenvalue shows what rounding has done, whatever its source.
    within = np.flatnonzero(values <= np.maximum(errors, max(floor, -4 * values[0])))
    nullity = int(within[-1]) + 1 if len(within) else 0
    least = len(values) - nullity
    if drawn is not None:
        return Rank(min(least, drawn), exact=least >= drawn)
    if not (least and nullity):
        return Rank(least, exact=bool(least) or not values.any())
    noise = max(floor, np.abs(values[:nullity]).max())
    return Rank(least, exact=bool(values[nullity] > _GAP * noise))
