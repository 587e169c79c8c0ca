"""Dense linear algebra for compiled kernels: register tiles when small, BLAS and LAPACK when large.

No function allocates memory. The functions that work on tiles need every dimension of their arrays
to be a multiple of 4, padded with zeros where need be. `dot`, `total`, `trace`, `inner`,
`norm_squared`, `scaled_copy`, `add_rows` and `shifted` take any size.
"""

from collections.abc import Callable

from qsweep._jit.compiler import helper, inline
from qsweep._jit.simd import (
    LANES,
    NARROW,
    WIDE,
    as_matrix,
    fortran,
    load,
    muladd,
    numbers,
    row_sums,
    store,
    strided,
    zeros,
)
from qsweep._util.array_types import Array

# `matmul` calls BLAS if the right factor has more entries than this. BLAS packs its operands before
# it multiplies, which pays only for large matrices. The value is a heuristic for that crossover.
BLAS_ENTRIES = 128 * 128
# `factor` calls LAPACK for a positive definite matrix of at least this size. The value is a
# heuristic for where LAPACK overtakes the tiled code.
LAPACK_SIZE = 192
_PLAIN, _TRANSPOSED, _LOWER = ord("N"), ord("T"), ord("L")
Four = tuple[float, float, float, float]


@inline
def tile_width(remaining: int) -> int:
    """Return the number of columns for the next register tile, when `remaining` columns are left.

    The widest tile is preferred, but 40 is split as 24 + 16 with AVX-512, and 16 as 8 + 8 without
    it. A narrow last tile would have too few independent sums to hide the latency of a
    multiply-add.
    """
    if WIDE:
        whole = remaining // 8 * 8
        return 24 if whole == 40 else min(whole, 32) if whole else 4
    return 8 if remaining == 16 else min(remaining, 12)


def _panel(width: int, height: int = 4) -> Callable[..., None]:
    """Return a compiled function that computes `width` columns of c ← alpha·ab + beta·c.

    The function starts at column j, and works down the rows in register tiles of height × width.
    """

    @inline
    def panel(
        c: Array, a: Array, b: Array, j: int, rows: int, depth: int, alpha: float, beta: float
    ) -> None:
        for i in range(0, rows, height):
            tile = zeros(height, width)
            for k in range(depth):
                tile = muladd(load(a, i, k, height, 1), load(b, k, j, 1, width), tile)
            if alpha != 1.0:
                tile = muladd(tile, alpha, -0.0)
            if beta != 0.0:
                tile = muladd(load(c, i, j, height, width), beta, tile)
            store(c, i, j, tile)

    return panel


_panel4, _panel8, _panel12, _panel16, _panel24, _panel32 = map(_panel, (4, 8, 12, 16, 24, 32))
_tall_panel8 = _panel(8, height=8)


@inline
def tiled_matmul(
    c: Array, a: Array, b: Array, sizes: tuple[int, int, int], alpha: float, beta: float
) -> None:
    """Set c ← alpha·ab + beta·c for matrices a, b and c, by register tiles and without BLAS.

    `sizes` holds the rows of c, the columns of c and the inner dimension. They are passed
    explicitly so that a caller can make them compile-time constants.
    """
    rows, columns, depth = sizes
    j = 0
    while j < columns:
        width = tile_width(columns - j)
        if WIDE and width == 32:
            _panel32(c, a, b, j=j, rows=rows, depth=depth, alpha=alpha, beta=beta)
        elif WIDE and width == 24:
            _panel24(c, a, b, j=j, rows=rows, depth=depth, alpha=alpha, beta=beta)
        elif WIDE and width == 16:
            _panel16(c, a, b, j=j, rows=rows, depth=depth, alpha=alpha, beta=beta)
        elif NARROW and width == 12:
            _panel12(c, a, b, j=j, rows=rows, depth=depth, alpha=alpha, beta=beta)
        elif WIDE and width == 8 and rows % 8 == 0:
            _tall_panel8(c, a, b, j=j, rows=rows, depth=depth, alpha=alpha, beta=beta)
        elif width == 8:
            _panel8(c, a, b, j=j, rows=rows, depth=depth, alpha=alpha, beta=beta)
        else:
            _panel4(c, a, b, j=j, rows=rows, depth=depth, alpha=alpha, beta=beta)
        j += width


@helper
def _matmul(c: Array, a: Array, b: Array, alpha: float, beta: float) -> None:
    """Set c ← alpha·ab + beta·c, by register tiles if b is small and otherwise by BLAS's dgemm."""
    rows, columns, depth = c.shape[0], c.shape[1], b.shape[0]
    if depth * columns <= BLAS_ENTRIES:
        tiled_matmul(c, a, b, sizes=(rows, columns, depth), alpha=alpha, beta=beta)
        return
    # BLAS stores matrices by columns, so it is asked for the transpose, cᵀ = bᵀaᵀ.
    form = _PLAIN if a.strides[1] == 8 else _TRANSPOSED
    lda, ldb, ldc = max(a.strides[0], a.strides[1]) // 8, b.strides[0] // 8, c.strides[0] // 8
    fortran("dgemm", (_PLAIN, form, columns, rows, depth, alpha, b, ldb, a, lda, beta, c, ldc))


@inline
def matmul(c: Array, a: Array, b: Array, alpha: float, beta: float) -> None:
    """Set c ← alpha·ab + beta·c for matrices a, b and c. Only `a` may be a transposed view."""
    # Hiding the layouts from numba lets it compile `_matmul` once for all of them.
    _matmul(strided(c), strided(a), strided(b), alpha=alpha, beta=beta)


@inline
def dot(x: Array, y: Array) -> float:
    """Return the dot product of two vectors."""
    total = 0.0
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@inline
def total(values: Array) -> float:
    """Return the sum of a vector's entries."""
    result = 0.0
    for i in range(len(values)):
        result += values[i]
    return result


@inline
def trace(matrix: Array) -> float:
    """Return the sum of a square matrix's diagonal entries."""
    result = 0.0
    for i in range(len(matrix)):
        result += matrix[i, i]
    return result


@helper
def inner(a: Array, b: Array) -> float:
    """Return the sum of the elementwise products of two contiguous arrays of the same size."""
    return dot(as_matrix(a, 1, a.size)[0], as_matrix(b, 1, a.size)[0])


@helper
def norm_squared(matrix: Array) -> float:
    """Return the sum of the squares of a contiguous array's entries."""
    entries = as_matrix(matrix, 1, matrix.size)[0]
    return dot(entries, entries)


@inline
def copy(target: Array, source: Array) -> None:
    """Fill `target` from the first entries of `source`.

    Both arrays are contiguous, and may have any shape. The size of `target` is a multiple of 4.
    """
    into, values = as_matrix(target, 1, target.size), as_matrix(source, 1, target.size)
    for j in range(0, target.size, 4):
        store(into, 0, j, load(values, 0, j, 1, 4))


@inline
def add(target: Array, factor: float, source: Array) -> None:
    """Add `factor` times the first entries of `source` to `target`, in place.

    Both arrays are contiguous, and may have any shape. The size of `target` is a multiple of 4.
    """
    into, values = as_matrix(target, 1, target.size), as_matrix(source, 1, target.size)
    for j in range(0, target.size, 4):
        store(into, 0, j, muladd(load(values, 0, j, 1, 4), factor, load(into, 0, j, 1, 4)))


@helper
def scaled_copy(target: Array, factor: float, source: Array) -> None:
    """Set target ← factor·source, for contiguous arrays of the same size. They need no padding."""
    into, values = as_matrix(target, 1, target.size), as_matrix(source, 1, target.size)
    for j in range(target.size):
        into[0, j] = factor * values[0, j]


@helper
def add_rows(target: Array, factor: float, source: Array) -> None:
    """Add factor·source to `target`, for contiguous arrays of equal size, padded or not."""
    into, values = as_matrix(target, 1, target.size), as_matrix(source, 1, target.size)
    for j in range(target.size):
        into[0, j] += factor * values[0, j]


@helper
def shifted(target: Array, source: Array, scale: float, shift: float) -> None:
    """Set target ← scale·source + shift·I, for square matrices and the identity I."""
    for i in range(target.shape[0]):
        for j in range(target.shape[1]):
            target[i, j] = scale * source[i, j]
        target[i, i] += shift


@helper
def invert(a: Array) -> int:
    """Invert the symmetric matrix `a` in place, and return its number of negative eigenvalues.

    The algorithm is Gauss–Jordan elimination without pivoting. By Sylvester's law of inertia, the
    count is that of the negative pivots. A pivot that is zero or NaN counts as negative.
    """
    negative = 0
    for k in range(len(a)):
        negative += not a[k, k] > 0
        reciprocal = 1 / a[k, k]
        for j in range(0, len(a), 4):
            store(a, k, j, muladd(load(a, k, j, 1, 4), reciprocal, -0.0))
        for i in range(len(a)):
            if i != k:
                factor = a[i, k]
                add(a[i], -factor, a[k])
                # Write this entry last, or the vector load of the row would wait for the write.
                a[i, k] = -factor * reciprocal
        a[k, k] = reciprocal
    return negative


@helper
def factor(a: Array, pivots: Array, definite: bool) -> int:
    """Factor the symmetric matrix `a` in place, and return its number of negative eigenvalues.

    The factorisation is Uᵀ·diag(w)·U with U upper triangular, by blocked elimination without
    pivoting. `solve` uses it. A pivot that is zero or NaN counts as negative.

    Args:
        a: The matrix. Its upper triangle is read, and overwritten with U.
        pivots: An array of 6 rows as long as those of `a`. The first two receive w and
            1/diag(U), and the rest are scratch.
        definite: Whether the caller expects a positive definite matrix. If so, a large one goes
            to LAPACK's Cholesky routine, and the count only tells zero from nonzero.
    """
    n = len(a)
    if definite and n >= LAPACK_SIZE:
        info = fortran("dpotrf", (_LOWER, n, a, a.strides[0] // 8, 0))
        for k in range(n):
            pivots[0, k], pivots[1, k] = 1.0, 1 / a[k, k]
        return int(info != 0)
    negative, scaled = 0, as_matrix(pivots[2:], n, 4)
    for top in range(0, n, 4):
        for k in range(top):
            store(scaled, k, 0, muladd(load(a, k, top, 1, 4), pivots[0, k], -0.0))
        if top:
            matmul(a[top : top + 4, top:], scaled[:top].T, a[:top, top:n], alpha=-1.0, beta=1.0)
        for k in range(top, top + 4):
            negative += not a[k, k] > 0
            pivots[0, k] = pivots[1, k] = 1 / a[k, k]
            for i in range(k + 1, top + 4):
                add(a[i, top:], -a[k, i] * pivots[0, k], a[k, top:])
    return negative


@inline
def _add_four_rows(target: Array, coefficients: Four, a: Array, top: int, start: int) -> None:
    """Add a linear combination of four rows of the square matrix `a` to the vector `target`.

    That is, target[start:] += coefficients @ a[top : top + 4, start:].
    """
    row, (s0, s1, s2, s3) = as_matrix(target, 1, len(a)), coefficients
    if (len(a) - start) % LANES:
        part = muladd(load(a, top, start, 1, 4), s0, load(row, 0, start, 1, 4))
        part = muladd(load(a, top + 1, start, 1, 4), s1, part)
        part = muladd(load(a, top + 2, start, 1, 4), s2, part)
        store(row, 0, start, muladd(load(a, top + 3, start, 1, 4), s3, part))
        start += 4
    for j in range(start, len(a), LANES):
        tile = muladd(load(a, top, j, 1, LANES), s0, load(row, 0, j, 1, LANES))
        tile = muladd(load(a, top + 1, j, 1, LANES), s1, tile)
        tile = muladd(load(a, top + 2, j, 1, LANES), s2, tile)
        store(row, 0, j, muladd(load(a, top + 3, j, 1, LANES), s3, tile))


@inline
def _four_dots(a: Array, top: int, x: Array, start: int) -> Four:
    """Return the four dot products a[top : top + 4, start:] @ x[start:], for a square matrix `a`.

    The sums run from the last column backwards. Back substitution computes the last entries of x
    first, so the CPU can begin the sums before the newest entries are ready.
    """
    row, whole, part = as_matrix(x, 1, len(a)), zeros(4, LANES), zeros(4, 4)
    for j in range(len(a) - LANES, start - 1, -LANES):
        whole = muladd(load(a, top, j, 4, LANES), load(row, 0, j, 1, LANES), whole)
    if start < len(a) and (len(a) - start) % LANES:
        part = muladd(load(a, top, start, 4, 4), load(row, 0, start, 1, 4), part)
    return numbers(muladd(row_sums(whole), 1.0, row_sums(part)))


@helper
def add_product(target: Array, factor: float, a: Array, x: Array) -> None:
    """Add factor·ax to the vector `target`, for a symmetric matrix `a` and a vector `x`.

    Only the 4 × 4 blocks of `a` on and above the diagonal are read.
    """
    for k in range(0, len(a), 4):
        coefficients = factor * x[k], factor * x[k + 1], factor * x[k + 2], factor * x[k + 3]
        _add_four_rows(target, coefficients, a, top=k, start=k)
        dots = _four_dots(a, k, x, start=k + 4)
        for i in range(4):
            target[k + i] += factor * dots[i]


@helper
def solve(u: Array, pivots: Array, x: Array) -> None:
    """Solve a linear system in place: `x` holds the right side, and is overwritten by the solution.

    `u` and `pivots` are the matrix and the pivots as `factor` left them.
    """
    n, scales = len(u), pivots[1]
    for k in range(0, n, 4):
        x0 = x[k] * scales[k]
        x1 = (x[k + 1] - x0 * u[k, k + 1]) * scales[k + 1]
        x2 = (x[k + 2] - x0 * u[k, k + 2] - x1 * u[k + 1, k + 2]) * scales[k + 2]
        x3 = x[k + 3] - x0 * u[k, k + 3] - x1 * u[k + 1, k + 3] - x2 * u[k + 2, k + 3]
        x3 *= scales[k + 3]
        x[k], x[k + 1], x[k + 2], x[k + 3] = x0, x1, x2, x3
        _add_four_rows(x, (-x0, -x1, -x2, -x3), u, top=k, start=k + 4)
    for k in range(n):
        x[k] /= pivots[0, k]
    for k in range(n - 4, -1, -4):
        d0, d1, d2, d3 = _four_dots(u, k, x, start=k + 4)
        x3 = (x[k + 3] - d3) * scales[k + 3]
        x2 = (x[k + 2] - d2 - x3 * u[k + 2, k + 3]) * scales[k + 2]
        x1 = (x[k + 1] - d1 - x3 * u[k + 1, k + 3] - x2 * u[k + 1, k + 2]) * scales[k + 1]
        x0 = (x[k] - d0 - x3 * u[k, k + 3] - x2 * u[k, k + 2] - x1 * u[k, k + 1]) * scales[k]
        x[k], x[k + 1], x[k + 2], x[k + 3] = x0, x1, x2, x3


@helper
def orthonormalise(rows: Array, count: int) -> None:
    """Make the first `count` rows of the matrix `rows` orthonormal, in place.

    The algorithm is Gram–Schmidt, applied twice to each row for accuracy. A zero row stays zero.
    """
    for i in range(count):
        for _ in range(2):
            for k in range(i):
                add(rows[i], -dot(rows[i], rows[k]), rows[k])
            length = dot(rows[i], rows[i]) ** 0.5
            for j in range(rows.shape[1]):
                rows[i, j] = rows[i, j] / length if length > 0 else 0.0
