"""Dense linear algebra for kernels: register tiles when small, BLAS and LAPACK when large.

Every dimension of every matrix is a multiple of 4, padded with zeros where need be.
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

# Past this many entries in a product's right factor, BLAS's packing repays its overhead.
BLAS_ENTRIES = 128 * 128
LAPACK_SIZE = 192
_PLAIN, _TRANSPOSED, _LOWER = ord("N"), ord("T"), ord("L")
Four = tuple[float, float, float, float]


@inline
def tile_width(remaining: int) -> int:
    """The next tile's columns. A narrow last tile has too few sums to hide their latency."""
    if WIDE:
        whole = remaining // 8 * 8
        return 24 if whole == 40 else min(whole, 32) if whole else 4
    return 8 if remaining == 16 else min(remaining, 12)


def _panel(width: int, height: int = 4) -> Callable[..., None]:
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
    """`matmul` in registers. `sizes` is (rows, columns, depth), spelt out so that callers can
    make them constants."""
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
    rows, columns, depth = c.shape[0], c.shape[1], b.shape[0]
    if depth * columns <= BLAS_ENTRIES:
        tiled_matmul(c, a, b, sizes=(rows, columns, depth), alpha=alpha, beta=beta)
        return
    # BLAS reads by columns, so it computes cᵀ = bᵀaᵀ.
    form = _PLAIN if a.strides[1] == 8 else _TRANSPOSED
    lda, ldb, ldc = max(a.strides[0], a.strides[1]) // 8, b.strides[0] // 8, c.strides[0] // 8
    fortran("dgemm", (_PLAIN, form, columns, rows, depth, alpha, b, ldb, a, lda, beta, c, ldc))


@inline
def matmul(c: Array, a: Array, b: Array, alpha: float, beta: float) -> None:
    """c ← alpha·ab + beta·c. Only `a` may be a transposed view."""
    _matmul(strided(c), strided(a), strided(b), alpha=alpha, beta=beta)  # so it is compiled once


@inline
def dot(x: Array, y: Array) -> float:
    total = 0.0
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@inline
def total(values: Array) -> float:
    result = 0.0
    for i in range(len(values)):
        result += values[i]
    return result


@inline
def trace(matrix: Array) -> float:
    result = 0.0
    for i in range(len(matrix)):
        result += matrix[i, i]
    return result


@helper
def inner(a: Array, b: Array) -> float:
    """Σ a∘b, for contiguous arrays."""
    return dot(as_matrix(a, 1, a.size)[0], as_matrix(b, 1, a.size)[0])


@helper
def norm_squared(matrix: Array) -> float:
    entries = as_matrix(matrix, 1, matrix.size)[0]
    return dot(entries, entries)


@inline
def copy(target: Array, source: Array) -> None:
    """Fill `target` from the first entries of `source`. Both are contiguous, of any shape."""
    into, values = as_matrix(target, 1, target.size), as_matrix(source, 1, target.size)
    for j in range(0, target.size, 4):
        store(into, 0, j, load(values, 0, j, 1, 4))


@inline
def add(target: Array, factor: float, source: Array) -> None:
    """target += factor·source, for arrays as in `copy`."""
    into, values = as_matrix(target, 1, target.size), as_matrix(source, 1, target.size)
    for j in range(0, target.size, 4):
        store(into, 0, j, muladd(load(values, 0, j, 1, 4), factor, load(into, 0, j, 1, 4)))


@helper
def put_rows(target: Array, factor: float, source: Array) -> None:
    """target ← factor·source, for contiguous arrays of one size, which need no padding."""
    into, values = as_matrix(target, 1, target.size), as_matrix(source, 1, target.size)
    for j in range(target.size):
        into[0, j] = factor * values[0, j]


@helper
def add_rows(target: Array, factor: float, source: Array) -> None:
    """target += factor·source, for arrays as in `put_rows`."""
    into, values = as_matrix(target, 1, target.size), as_matrix(source, 1, target.size)
    for j in range(target.size):
        into[0, j] += factor * values[0, j]


@helper
def shifted(target: Array, source: Array, scale: float, shift: float) -> None:
    """target ← shift·I + scale·source."""
    for i in range(target.shape[0]):
        for j in range(target.shape[1]):
            target[i, j] = scale * source[i, j]
        target[i, i] += shift


@helper
def invert(a: Array) -> int:
    """Invert a symmetric matrix in place (Gauss–Jordan); count its negative eigenvalues."""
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
                a[i, k] = -factor * reciprocal  # last, or loading the row would wait for it
        a[k, k] = reciprocal
    return negative


@helper
def factor(a: Array, pivots: Array, definite: bool) -> int:
    """Factor a symmetric matrix as Uᵀ·diag(w)·U; count its negative eigenvalues.

    Reads and overwrites the upper triangle. `pivots` has 6 rows: it receives w and 1/diag(U),
    and the rest is scratch. If the caller expects a `definite` matrix, the count is only
    reliable as zero or not.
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
def _add_four_rows(target: Array, shares: Four, a: Array, top: int, start: int) -> None:
    """target[start:] += shares @ a[top : top + 4, start:]."""
    row, (s0, s1, s2, s3) = as_matrix(target, 1, len(a)), shares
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
    """a[top : top + 4, start:] @ x[start:], from the far end, where x has been known longest."""
    row, whole, part = as_matrix(x, 1, len(a)), zeros(4, LANES), zeros(4, 4)
    for j in range(len(a) - LANES, start - 1, -LANES):
        whole = muladd(load(a, top, j, 4, LANES), load(row, 0, j, 1, LANES), whole)
    if start < len(a) and (len(a) - start) % LANES:
        part = muladd(load(a, top, start, 4, 4), load(row, 0, start, 1, 4), part)
    return numbers(muladd(row_sums(whole), 1.0, row_sums(part)))


@helper
def add_product(target: Array, factor: float, a: Array, x: Array) -> None:
    """target += factor·ax for a symmetric matrix, of which it reads half."""
    for k in range(0, len(a), 4):
        shares = factor * x[k], factor * x[k + 1], factor * x[k + 2], factor * x[k + 3]
        _add_four_rows(target, shares, a, top=k, start=k)
        dots = _four_dots(a, k, x, start=k + 4)
        for i in range(4):
            target[k + i] += factor * dots[i]


@helper
def solve(u: Array, pivots: Array, x: Array) -> None:
    """Overwrite x with the solution of the system that `factor` has factored."""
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
    """Gram–Schmidt, applied twice, on the first `count` rows. A zero row stays zero."""
    for i in range(count):
        for _ in range(2):
            for k in range(i):
                add(rows[i], -dot(rows[i], rows[k]), rows[k])
            length = dot(rows[i], rows[i]) ** 0.5
            for j in range(rows.shape[1]):
                rows[i, j] = rows[i, j] / length if length > 0 else 0.0
