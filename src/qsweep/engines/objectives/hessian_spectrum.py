"""The lowest eigenvalues of the Hessian in W, from its products alone."""

import warnings
from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh

from qsweep._util.array_types import Array
from qsweep.engines.objectives.constraints import Sphere
from qsweep.engines.objectives.objective import Objective, Point
from qsweep.engines.recording import LOWEST
from qsweep.model.sampling import teacher_range

_FORMED_TO = 1024  # weights, up to which a product for each is cheaper than iterating
_ITERATIONS = 2000
# The residuals asked for, beside the size of G − λ and beside the stiffest curvature.
_OF_SLACK, _OF_STIFFNESS = 1e-6, 1e-10
_SETTLED = 1e-2  # the largest residual that is reported, in the same unit

Product = Callable[[Array], Array]


def _by_column(product: Product, shape: tuple[int, ...]) -> Product:
    return lambda columns: np.array([product(one.reshape(shape)).ravel() for one in columns.T]).T


def _formed(product: Product, normal: Array) -> tuple[Array, Array]:
    """The sphere's normal is lifted out of the way."""
    matrix, count = product(np.eye(len(normal))), min(LOWEST, len(normal) - normal.shape[1])
    matrix += (2 * np.linalg.norm(matrix) or 1.0) * normal @ normal.T
    values, vectors = eigh(matrix, subset_by_index=(0, max(count - 1, 0)))
    return values[:count], vectors[:, : min(count, 1)]


def _iterated(product: Product, normal: Array, point: Point) -> tuple[Array, Array]:
    """By LOBPCG, whose block finds repeated eigenvalues too. NaN if they do not settle.

    Spare units put a cluster of them next to 0, far below the stiff ones. As in the minimiser,
    scaling by WWᵀ from the left closes that gap. A block of twice as many vectors as are wanted
    keeps the rest of the cluster from slowing those.
    """
    from scipy.sparse.linalg import lobpcg  # slow to import, and rarely needed

    weights, norm = point.weights, np.linalg.norm
    block, gram = LOWEST * min(len(weights), 2), weights @ weights.T
    start = np.random.default_rng(0).standard_normal((weights.size, block))
    row, stiff = start[None, : weights.shape[1], 0], gram @ start[:, 1].reshape(weights.shape)
    stiffness = norm(product(stiff.reshape(-1, 1))) / norm(stiff)
    slack = norm(point.fit.times_neg_grad(row) - point.multiplier * row) / norm(row)
    unit = slack + _OF_STIFFNESS / _OF_SLACK * stiffness or 1.0
    scaling = np.linalg.inv(gram * (stiffness / unit / norm(gram, 2)) + np.eye(len(gram)))
    with warnings.catch_warnings(action="ignore"):  # of the last digits, which are checked below
        values, vectors = lobpcg(
            lambda columns: product(columns) / unit,
            start,
            M=_by_column(scaling.__matmul__, weights.shape),
            Y=normal if normal.size else None,
            tol=_OF_SLACK,
            maxiter=_ITERATIONS,
            largest=False,
        )
    values, vectors = values[:LOWEST], vectors[:, :LOWEST]
    settled = norm(product(vectors) / unit - vectors * values) < _SETTLED
    return (unit * values, vectors[:, :1]) if settled else (values[:0], vectors[:, :0])


def _lowest(point: Point) -> tuple[Array, Array]:
    """Up to `LOWEST` eigenvalues, rising, and a column for the first's unit vector."""
    weights, objective = point.weights, point.objective
    product = _by_column(objective.hessian(point), weights.shape)
    held = isinstance(objective.constraint, Sphere)
    normal = weights.reshape(-1, 1)[:, :held] / np.linalg.norm(weights)
    small = weights.size <= _FORMED_TO
    values, vector = _formed(product, normal) if small else _iterated(product, normal, point)
    return 2 * values, vector  # time follows half of the objective


def along_a_run(objective: Objective, weights: Array) -> dict[str, Array]:
    """`hessian` and `hessian_overlap` at each of a stack of weights. NaN where they overflow."""
    basis = teacher_range(objective.instance.teacher)[0]
    values, overlaps = np.full((len(weights), LOWEST), np.nan), np.full(len(weights), np.nan)
    for k, point in enumerate(map(objective.at, weights)):
        if np.isfinite(np.vdot(point.velocity, point.velocity)):
            found, vector = _lowest(point)
            values[k, : len(found)] = found
            if vector.size and basis.size:
                overlaps[k] = np.sum((vector.reshape(point.weights.shape) @ basis) ** 2)
    return {"hessian": values, "hessian_overlap": overlaps}
