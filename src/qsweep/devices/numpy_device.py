"""The class `Device`, which holds the array operations that differ between NumPy and PyTorch.

`Device` itself implements them in NumPy on the CPU, which is called the host, and `TorchDevice`
overrides them. Code that runs on either takes all other operations from the module `device.xp` or
from the arrays' own methods. PyTorch's tensors are annotated as `Array` too. Arrays of indices are
always NumPy's.
"""

import contextlib
from types import ModuleType

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas, lapack

from qsweep._util import cores_and_memory

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
# The workspace of LAPACK's pivoted QR, in numbers for each column. A heuristic that leaves room for
# LAPACK's blocked algorithm.
_BLOCK = 64


class Device:
    """Array operations in NumPy on the CPU, and the base class of the PyTorch device.

    It calls BLAS and LAPACK directly, because SciPy's argument checks dominate small problems.
    """

    xp: ModuleType = np  # the array module: numpy or torch

    def put(self, array: Array) -> Array:
        """Return `array` on this device, moved from the host if needed. It need not be a copy."""
        return array

    def total_memory(self) -> int:
        """Return the device's total memory, in bytes."""
        return cores_and_memory.total_memory()

    def require_memory(self, size: float, what: str) -> None:
        """Raise a QsweepError if `size` bytes exceed the device's memory; `what` names the work."""
        cores_and_memory.require_memory(size, what)

    def reporting_failures(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that turns failures of the GPU into a QsweepError.

        On the host it does nothing.
        """
        return contextlib.nullcontext()

    def zeros(self, *shape: int) -> Array:
        """Return a float64 array of zeros on this device."""
        return np.zeros(shape)

    def eye(self, size: int) -> Array:
        """Return a float64 identity matrix on this device."""
        return np.eye(size)

    def copy(self, array: Array) -> Array:
        """Return a copy of `array` with the same memory layout."""
        return array.copy("K")

    def prepend(self, value: Array | float, vector: Array) -> Array:
        """Return a new vector that has the scalar `value` followed by the entries of `vector`."""
        return np.concatenate((np.array([value]), vector))

    def dot(self, one: Array, other: Array) -> float:
        """Return the inner product of two arrays, taken over all their entries.

        The result is a NumPy float, so arithmetic on it overflows to infinity and does not raise.
        """
        return np.float64(np.vdot(one, other))

    def norm(self, array: Array) -> float:
        """Return the Euclidean norm of all the entries, which is a matrix's Frobenius norm."""
        return np.sqrt(self.dot(array, array))

    def add_multiple(self, vector: Array, factor: Array, other: Array) -> Array:
        """Return vector + factor·other, overwriting `vector`."""
        return blas.daxpy(other, vector, a=factor)

    def shift(self, matrix: Array, diagonal: Array | float) -> Array:
        """Add a number or a vector to the matrix's diagonal in place, and return the matrix."""
        matrix.flat[:: len(matrix) + 1] += diagonal
        return matrix

    def times_lower(self, rows: Array, lower: Array) -> Array:
        """Return the matrix product rows·L, where L is the lower triangle of `lower`."""
        return blas.dtrmm(1.0, lower, rows.T, lower=1, trans_a=1).T

    def gram(self, rows: Array) -> Array:
        """Return the Gram matrix rows·rowsᵀ. Only its lower triangle is valid."""
        return blas.dsyrk(1.0, rows.T, trans=1, lower=1)

    def rank_2k_update(self, lower: Array, one: Array, other: Array) -> Array:
        """Return the symmetric update lower + oneᵀ·other + otherᵀ·one, overwriting `lower`.

        Only the lower triangle of the result is valid.
        """
        return blas.dsyr2k(1.0, one, other, 1.0, lower, trans=1, lower=1, overwrite_c=1)

    def cholesky(self, lower: Array) -> Array | None:
        """Return a matrix's lower Cholesky factor, or None if the matrix is not positive definite.

        Only the lower triangle of `lower` is read, and it may be overwritten.
        """
        factor, failed = lapack.dpotrf(lower, lower=1, overwrite_a=1)
        return None if failed else factor

    def substitute(self, lower: Array, vector: Array, transposed: bool = False) -> Array:
        """Return the solution x of Lx = vector, or of Lᵀx = vector if `transposed`.

        L is the lower triangular matrix `lower`, such as a factor from `cholesky`.
        """
        return blas.dtrsv(lower, vector, lower=1, trans=transposed)

    def independent(self, gram: Array, tolerance: float) -> Indices:
        """Return the sorted indices of a maximal linearly independent subset of some vectors.

        A pivoted Cholesky factorisation of their Gram matrix `gram` picks vectors until no other
        has a squared distance above `tolerance` from the span of those picked. Only the lower
        triangle of `gram` is read, and it may be overwritten.
        """
        _, order, count, _ = lapack.dpstrf(gram, tol=tolerance, lower=1, overwrite_a=1)
        return np.sort(order[:count] - 1).astype(np.intp)

    def pivoted_qr(self, matrix: Array) -> tuple[Array, Indices, Array]:
        """Return the QR factorisation of `matrix` with column pivoting, in LAPACK's packed form.

        The results are a matrix with R in its upper triangle and the Householder vectors below, the
        order of the columns, and the Householder reflectors' scalar factors.
        """
        if not matrix.size:
            return matrix, np.arange(matrix.shape[1]), np.zeros(0)
        packed, order, scales, *_ = lapack.dgeqp3(matrix, lwork=_BLOCK * (matrix.shape[1] + 1))
        return packed, order - 1, scales

    def reflect(self, reflectors: Array, scales: Array, vector: Array) -> Array:
        """Return Q·vector, for the orthogonal factor Q of a QR factorisation.

        `reflectors` and `scales` are leading columns of the packed matrix from `pivoted_qr`, and
        their scalar factors.
        """
        return lapack.dormqr("L", "N", reflectors, scales, vector, lwork=1)[0]

    def divide(self, upper: Array, right_side: Array, transposed: bool = False) -> Array:
        """Return the solution X of UX = right_side, or of UᵀX = right_side if `transposed`.

        U is the upper triangle of `upper`.
        """
        if not right_side.size:
            return right_side
        return lapack.dtrtrs(upper, right_side, trans=transposed)[0]


HOST = Device()  # NumPy on the CPU


def to_host(array: np.ndarray) -> np.ndarray:
    """Return a NumPy array or a PyTorch tensor as a NumPy array, which may share its memory."""
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def fill(array: np.ndarray, values: np.ndarray) -> None:
    """Overwrite `array`, a NumPy array or a PyTorch tensor, in place with the NumPy `values`."""
    array[...] = values if isinstance(array, np.ndarray) else array.new_tensor(values)
