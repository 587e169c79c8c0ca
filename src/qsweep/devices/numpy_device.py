"""A device is a kind of array, with the operations that NumPy and PyTorch do not spell alike.

Code that runs on either takes everything else from `xp`, or from the arrays' own methods. Tensors
are annotated as `Array` too. Indices are always NumPy's.
"""

import contextlib
from types import ModuleType

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas, lapack

from qsweep._util import machine

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
_BLOCK = 64  # columns of LAPACK's workspace


class Device:
    """NumPy on the host. It calls LAPACK directly, since SciPy's checks dominate small work."""

    xp: ModuleType = np

    def put(self, array: Array) -> Array:
        """An array of the host or of this device, on this device. It need not be a copy."""
        return array

    def total_memory(self) -> int:
        return machine.total_memory()

    def require_memory(self, size: float, what: str) -> None:
        machine.require_memory(size, what)

    def reporting_failures(self) -> contextlib.AbstractContextManager[None]:
        """Within it, trouble with the device itself is a QsweepError."""
        return contextlib.nullcontext()

    def zeros(self, *shape: int) -> Array:
        return np.zeros(shape)

    def eye(self, size: int) -> Array:
        return np.eye(size)

    def copy(self, array: Array) -> Array:
        return array.copy("K")

    def prepend(self, value: Array | float, vector: Array) -> Array:
        return np.concatenate((np.array([value]), vector))

    def dot(self, one: Array, other: Array) -> float:
        """The sum of the products of their entries, as NumPy's float, which may overflow."""
        return np.float64(np.vdot(one, other))

    def norm(self, array: Array) -> float:
        return np.sqrt(self.dot(array, array))

    def add_multiple(self, vector: Array, factor: Array, other: Array) -> Array:
        """vector + factor·other. Overwrites `vector`."""
        return blas.daxpy(other, vector, a=factor)

    def shift(self, matrix: Array, diagonal: Array | float) -> Array:
        """Add to the diagonal, in place."""
        matrix.flat[:: len(matrix) + 1] += diagonal
        return matrix

    def times_lower(self, rows: Array, lower: Array) -> Array:
        """rows·lower. Reads the lower triangle alone."""
        return blas.dtrmm(1.0, lower, rows.T, lower=1, trans_a=1).T

    def gram(self, rows: Array) -> Array:
        """Their inner products. Only the lower triangle holds."""
        return blas.dsyrk(1.0, rows.T, trans=1, lower=1)

    def add_both_products(self, lower: Array, one: Array, other: Array) -> Array:
        """lower + oneᵀ·other + otherᵀ·one. Overwrites `lower`; only the lower triangle holds."""
        return blas.dsyr2k(1.0, one, other, 1.0, lower, trans=1, lower=1, overwrite_c=1)

    def cholesky(self, lower: Array) -> Array | None:
        """The lower factor, if there is one. Reads the lower triangle, and may overwrite it."""
        factor, failed = lapack.dpotrf(lower, lower=1, overwrite_a=1)
        return None if failed else factor

    def substitute(self, lower: Array, vector: Array, transposed: bool = False) -> Array:
        """Solve with a factor from `cholesky`, or with its transpose."""
        return blas.dtrsv(lower, vector, lower=1, trans=transposed)

    def independent(self, gram: Array, tolerance: float) -> Indices:
        """A largest set of vectors, each with a squared distance over `tolerance` from the rest.

        Reads the lower triangle of their Gram matrix, and may overwrite it.
        """
        _, order, count, _ = lapack.dpstrf(gram, tol=tolerance, lower=1, overwrite_a=1)
        return np.sort(order[:count] - 1).astype(np.intp)

    def pivoted_qr(self, matrix: Array) -> tuple[Array, Indices, Array]:
        """As LAPACK packs it: R over the reflectors, the columns' order, and the scales."""
        if not matrix.size:
            return matrix, np.arange(matrix.shape[1]), np.zeros(0)
        packed, order, scales, *_ = lapack.dgeqp3(matrix, lwork=_BLOCK * (matrix.shape[1] + 1))
        return packed, order - 1, scales

    def reflect(self, reflectors: Array, scales: Array, vector: Array) -> Array:
        """Q·vector, from leading columns of `pivoted_qr`."""
        return lapack.dormqr("L", "N", reflectors, scales, vector, lwork=1)[0]

    def divide(self, upper: Array, right_side: Array, transposed: bool = False) -> Array:
        """Solve a triangular system. Reads the upper triangle alone."""
        if not right_side.size:
            return right_side
        return lapack.dtrtrs(upper, right_side, trans=transposed)[0]


HOST = Device()


def to_host(array: np.ndarray) -> np.ndarray:
    """An array of any device, in NumPy. It need not be a copy."""
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def fill(array: np.ndarray, values: np.ndarray) -> None:
    """Overwrite an array of any device with values from the host."""
    array[...] = values if isinstance(array, np.ndarray) else array.new_tensor(values)
