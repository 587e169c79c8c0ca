"""The numerical rank of a teacher matrix, judged at the precision of its given entries."""

from typing import NamedTuple

import numpy as np

from qsweep._util.array_types import Array

# Entries with this many significant digits are taken to be rounded. Shorter ones are taken to have
# been typed, and to be exact.
_ROUNDED_DIGITS = range(4, 15)
# Eigenvalues within rounding error count as zero if all others are this many times larger. It is a
# heuristic: a smaller gap would take more tails of decaying spectra for exact zeros.
_GAP = 100


class Rank(NamedTuple):
    """The numerical rank of a matrix: a lower bound, and whether that bound is the exact rank."""

    least: int  # the number of eigenvalues that are surely positive
    exact: bool  # whether the others are zero, and not the tail of a spectrum that fades


def _whole(values: Array) -> bool:
    """Return whether all the values are whole numbers, up to float64 rounding."""
    return bool((np.abs(values - np.rint(values)) <= 1e-15 * np.abs(values)).all())


def _decimal_errors(matrix: Array) -> Array | float:
    """Return a bound on each entry's error from decimal rounding, or 0 if none seems rounded.

    The bound is half a unit in the last place, for entries that were rounded to a fixed number of
    significant digits or of decimals.
    """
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
    """Return a bound on the rounding error of each entry of a positive semidefinite matrix.

    It covers rounding to decimals, and rounding to `given`, the dtype in which the user gave the
    matrix, or to float32 if every entry is a float32 number.
    """
    epsilon = np.finfo(given).eps if given.kind == "f" else 0.0
    if np.array_equal(matrix, matrix.astype(np.float32)):
        epsilon = max(epsilon, np.finfo(np.float32).eps)
    roots = np.sqrt(np.abs(matrix.diagonal()))
    errors = 2 * float(epsilon) * np.outer(roots, roots) + _decimal_errors(matrix)
    return np.maximum(errors, errors.T)


def eigenvalue_errors(vectors: Array, errors: Array) -> Array:
    """Return a first-order bound on how far errors in a matrix's entries move each eigenvalue.

    The bound is |v|ᵀ·errors·|v| for each eigenvector v, which is a column of `vectors`.
    """
    sizes = np.abs(vectors)
    return np.einsum("ik,ik->k", sizes, errors @ sizes)


def judge_rank(values: Array, errors: Array | float = 0.0, drawn: int | None = None) -> Rank:
    """Return the numerical rank of a matrix, from its ascending eigenvalues `values`.

    An eigenvalue does not count if it is within rounding, or within its bound in `errors`, of zero.
    `drawn` is the known rank of a teacher that qsweep drew, and None for any other matrix.
    """
    floor = max(len(values), 16) * np.finfo(float).eps * values[-1]
    # A negative eigenvalue can come only from rounding, so its size is a measure of the errors.
    within = np.flatnonzero(values <= np.maximum(errors, max(floor, -4 * values[0])))
    nullity = int(within[-1]) + 1 if len(within) else 0
    least = len(values) - nullity
    if drawn is not None:
        return Rank(min(least, drawn), exact=least >= drawn)
    if not (least and nullity):
        return Rank(least, exact=bool(least) or not values.any())
    noise = max(floor, np.abs(values[:nullity]).max())
    return Rank(least, exact=bool(values[nullity] > _GAP * noise))
