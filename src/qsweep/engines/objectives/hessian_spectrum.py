"""The lowest eigenvalues of the objective's Hessian in the weights, for `record: hessian`.

They are found from Hessian-vector products alone. See "The Hessian" in docs/science/landscape.md.
"""

import warnings
from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh

from qsweep._util.array_types import Array
from qsweep.engines.objectives.constraints import Sphere
from qsweep.engines.objectives.objective import Objective, Point
from qsweep.engines.recording_settings import LOWEST
from qsweep.model.sampling import teacher_range

# The constants below are heuristics, which trade time against the eigenvalues' accuracy.
# Up to this many weights, forming the Hessian by one product for each is cheaper than iterating.
_FORMED_TO = 1024
_ITERATIONS = 2000  # the most iterations of LOBPCG
# LOBPCG's tolerance on its residuals is the sum of two terms. One is _OF_SLACK times the size of G
# − λ, the objective's negative gradient in A = WᵀW, which sets the scale of the small eigenvalues.
# The other is _OF_STIFFNESS times the scale of the largest eigenvalues.
_OF_SLACK, _OF_STIFFNESS = 1e-6, 1e-10
# Eigenvalues are reported if their residual is below this. On the same scale, LOBPCG's tolerance is
# _OF_SLACK.
_SETTLED = 1e-2

Product = Callable[[Array], Array]


def _by_column(product: Product, shape: tuple[int, ...]) -> Product:
    """Return a function that applies `product` to each column of a matrix.

    Each column is reshaped to `shape` for the product, and the result is flattened again.
    """
    return lambda columns: (
        np.array([product(column.reshape(shape)).ravel() for column in columns.T]).T
    )


def _lowest_by_forming(product: Product, normal: Array) -> tuple[Array, Array]:
    """Return the Hessian's lowest eigenvalues and its lowest eigenvector, by forming the matrix.

    `product` multiplies columns by the Hessian. `normal` has one column, the sphere's unit normal,
    or no column if the weights are free. That direction is given a large eigenvalue, so that it is
    never among the lowest.
    """
    matrix, count = product(np.eye(len(normal))), min(LOWEST, len(normal) - normal.shape[1])
    matrix += (2 * np.linalg.norm(matrix) or 1.0) * normal @ normal.T
    values, vectors = eigh(matrix, subset_by_index=(0, max(count - 1, 0)))
    return values[:count], vectors[:, : min(count, 1)]


def _lowest_by_lobpcg(product: Product, normal: Array, point: Point) -> tuple[Array, Array]:
    """Return the Hessian's lowest eigenvalues and its lowest eigenvector, by LOBPCG.

    Both arrays are empty if the iteration does not converge. `product` multiplies columns by the
    Hessian at `point`, and the search stays orthogonal to the columns of `normal`.

    LOBPCG (Knyazev, SIAM J. Sci. Comput., 2001) iterates on a block of vectors, so it finds
    repeated eigenvalues too. A student with more units than it needs has a cluster of eigenvalues
    next to 0, far below the others. As in the L-BFGS solver, a preconditioner built from WWᵀ, for
    the weights W, closes that gap. With several units, the block has twice as many vectors as are
    wanted, so that the rest of the cluster does not slow the wanted ones.
    """
    from scipy.sparse.linalg import lobpcg  # slow to import, and rarely needed

    weights, norm = point.weights, np.linalg.norm
    block, gram = LOWEST * min(len(weights), 2), weights @ weights.T
    start = np.random.default_rng(0).standard_normal((weights.size, block))
    row, stiff = start[None, : weights.shape[1], 0], gram @ start[:, 1].reshape(weights.shape)
    stiffness = norm(product(stiff.reshape(-1, 1))) / norm(stiff)
    slack = norm(point.fit.times_neg_grad(row) - point.multiplier * row) / norm(row)
    unit = slack + _OF_STIFFNESS / _OF_SLACK * stiffness or 1.0
    preconditioner = np.linalg.inv(gram * (stiffness / unit / norm(gram, 2)) + np.eye(len(gram)))
    # LOBPCG warns if it misses its tolerance. The residual is checked below instead.
    with warnings.catch_warnings(action="ignore"):
        values, vectors = lobpcg(
            lambda columns: product(columns) / unit,
            start,
            M=_by_column(preconditioner.__matmul__, weights.shape),
            Y=normal if normal.size else None,
            tol=_OF_SLACK,
            maxiter=_ITERATIONS,
            largest=False,
        )
    values, vectors = values[:LOWEST], vectors[:, :LOWEST]
    converged = norm(product(vectors) / unit - vectors * values) < _SETTLED
    return (unit * values, vectors[:, :1]) if converged else (values[:0], vectors[:, :0])


def _lowest(point: Point) -> tuple[Array, Array]:
    """Return the lowest eigenvalues of the objective's Hessian at a point, and an eigenvector.

    There are up to `LOWEST` eigenvalues, in rising order. The unit eigenvector belongs to the first
    of them, and is a matrix of one column. Both are empty if they could not be found.
    """
    weights, objective = point.weights, point.objective
    product = _by_column(objective.hessian(point), weights.shape)
    on_sphere = isinstance(objective.constraint, Sphere)
    normal = weights.reshape(-1, 1)[:, :on_sphere] / np.linalg.norm(weights)
    small = weights.size <= _FORMED_TO
    values, vector = (
        _lowest_by_forming(product, normal) if small else _lowest_by_lobpcg(product, normal, point)
    )
    return 2 * values, vector  # `Objective.hessian` is that of half the objective


def along_a_run(objective: Objective, weights: Array) -> dict[str, Array]:
    """Return the observables `hessian` and `hessian_overlap` at each recorded time of a run.

    `hessian` is the lowest eigenvalues of the objective's Hessian in the weights. `hessian_overlap`
    is the squared norm of the lowest eigenvector's projection on the teacher's range. Values are
    NaN where the run has overflowed or the eigenvalues did not converge.

    Args:
        objective: The objective of the run.
        weights: The m × d weights at each time, stacked along the first axis.
    """
    basis = teacher_range(objective.instance.teacher)[0]
    values, overlaps = np.full((len(weights), LOWEST), np.nan), np.full(len(weights), np.nan)
    for k, point in enumerate(map(objective.at, weights)):
        if np.isfinite(np.vdot(point.velocity, point.velocity)):
            eigenvalues, vector = _lowest(point)
            values[k, : len(eigenvalues)] = eigenvalues
            if vector.size and basis.size:
                overlaps[k] = np.sum((vector.reshape(point.weights.shape) @ basis) ** 2)
    return {"hessian": values, "hessian_overlap": overlaps}
