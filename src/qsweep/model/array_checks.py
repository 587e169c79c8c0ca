"""Validating the arrays that users pass, and converting them to float64."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep._util.python_values import MASKED, is_masked
from qsweep.model import teacher_rank
from qsweep.model.sensing import GOE
from qsweep.model.teacher_rank import Rank

MAX_SAMPLES = 10**7
_LARGEST_ENTRY = 1e30  # the losses are of eighth order in the entries and must not overflow


def _as_given(name: str, values: ArrayLike) -> NDArray[Any]:
    """Return `values` as an array of floats, in their own precision if they are floats already.

    Unlike a setting, a float32 value is not rounded to the decimal that it shows. `name` is the
    argument's name in errors.
    """
    if isinstance(values, Iterator):
        values = list(itertools.islice(values, MAX_SAMPLES + 1))
    if isinstance(values, list | range) and values[MAX_SAMPLES:]:
        raise QsweepError(f"{name} may have at most {MAX_SAMPLES:,} rows, unless it is an array")
    if is_masked(values):
        raise QsweepError(f"{name} {MASKED}")
    with contextlib.suppress(TypeError, ValueError):
        array = np.asarray(values)
        if array.dtype.kind not in "cmM":
            return array if array.dtype.kind == "f" else array.astype(np.float64)
    raise QsweepError(f"{name} must be a rectangular array of real numbers")


def checked(name: str, values: ArrayLike, *shape: int | str) -> Array:
    """Return a float64 copy of `values`, after checking its shape and the size of its entries.

    A string in `shape` stands for any size from 1 up. NaN, infinite and huge entries are refused,
    with an error that names the argument as `name`.
    """
    array = np.array(_as_given(name, values), dtype=np.float64, order="C")
    if array.ndim != len(shape) or any(
        size == 0 if isinstance(wanted, str) else size != wanted
        for size, wanted in zip(array.shape, shape, strict=True)
    ):
        wanted = " × ".join(map(str, shape))
        raise QsweepError(f"{name} must have shape {wanted} and not be empty, got {array.shape}")
    bad = np.argwhere(~(np.abs(array) <= _LARGEST_ENTRY))
    if len(bad):
        raise QsweepError(
            f"{name}{bad[0].tolist()} is {array[tuple(bad[0])]}: "
            f"entries must not be NaN, infinite or larger than {_LARGEST_ENTRY:g}"
        )
    return array


def checked_psd(name: str, values: ArrayLike, d: int) -> tuple[Array, Rank]:
    """Check that `values` is a symmetric positive semidefinite d × d matrix, up to rounding.

    Return the symmetrised float64 matrix and its numerical rank. `name` is its name in errors.
    """
    given = _as_given(name, values)
    matrix = checked(name, given, d, d)
    errors = teacher_rank.entry_errors(matrix, given.dtype)
    tolerance = 1e-10 * np.abs(matrix).max()
    if (np.abs(matrix - matrix.T) > tolerance + 2 * errors).any():
        raise QsweepError(f"{name} must be a symmetric matrix")
    matrix = (matrix + matrix.T) / 2
    spectrum, vectors = np.linalg.eigh(matrix)
    spectrum_errors = teacher_rank.eigenvalue_errors(vectors, errors)
    if (spectrum < -d * tolerance - spectrum_errors).any():
        raise QsweepError(
            f"{name} must be positive semidefinite (PSD), but has the eigenvalue "
            f"{spectrum[0]:.3g}, which is more than the rounding of its entries explains"
        )
    return matrix, teacher_rank.judge_rank(spectrum, spectrum_errors)


def checked_samples(name: str, values: ArrayLike, sensing: str, d: int | str) -> tuple[Array, int]:
    """Check a user's inputs, and return them with one row for each sample, and the dimension.

    With goe sensing, each input is a symmetric matrix, and its row is its lower triangle. `d` is
    the required dimension, or a string if any will do. `name` is the argument's name in errors.
    """
    if sensing != GOE:
        inputs = checked(name, values, "n", d)
        return inputs, inputs.shape[1]
    matrices = checked(f"with goe sensing, {name}", values, "n", d, d)
    _, rows, columns = matrices.shape
    if rows != columns or np.abs(matrices - matrices.mT).max() > 1e-6 * np.abs(matrices).max():
        raise QsweepError("with goe sensing, each input must be a symmetric matrix")
    return np.ascontiguousarray(matrices[:, np.tri(rows, dtype=bool)]), rows
