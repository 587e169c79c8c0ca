"""Quadratic forms xᵀAx, and closed forms of the population loss for the built-in input laws.

The population loss is E = ½·mean of (xᵀDx)² over fresh inputs x, where D = A − A* is the student
minus the teacher.
"""

import numpy as np

from qsweep._util.array_types import Array

_ROWS = 4096  # rows handled at a time, so that no temporary array is as large as the inputs


def quadratic_forms(inputs: Array, matrix: Array) -> Array:
    """Return xᵀ·matrix·x for each row x of `inputs`."""
    if len(inputs) > _ROWS:
        starts = range(0, len(inputs), _ROWS)
        return np.concatenate([quadratic_forms(inputs[k : k + _ROWS], matrix) for k in starts])
    return np.vecdot(inputs @ matrix, inputs)


def outer_sum(inputs: Array, values: Array) -> Array:
    """Return the d × d matrix Σ_k values_k·x_k·x_kᵀ, over the rows x_k of `inputs`."""
    total = (inputs[:_ROWS].T * values[:_ROWS]) @ inputs[:_ROWS]
    for k in range(_ROWS, len(inputs), _ROWS):
        total += outer_sum(inputs[k : k + _ROWS], values[k : k + _ROWS])
    return total


def square_sum(matrix: Array) -> Array:
    """Return the sum of the squares of an array's entries: its squared Frobenius norm."""
    entries = matrix.ravel()
    return entries @ entries


def half_square(values: Array) -> float:
    """Return the mean, over the samples along the first axis, of half their squared norms."""
    return float(np.mean(values**2)) * (values.size / len(values)) / 2


def population_weights(distribution: str, d: int, centred: bool = False) -> tuple[float, ...]:
    """Return the coefficients (c, w, t) of the population loss under an input distribution.

    For a symmetric D, the mean of ½·(xᵀDx)² over x is c·(Σ_{i≠j} D_ij² + w·Σ D_ii² + t·(tr D)²).
    Rademacher inputs have x_i² = 1, so they see the diagonal of D only through its trace. If
    `centred`, the mean of xᵀDx, which is tr D, is subtracted before squaring.
    """
    if distribution == "sphere":
        return d / (d + 2), 1.0, -1 / d if centred else 0.5
    return 1.0, 0.0 if distribution == "rademacher" else 1.0, 0.0 if centred else 0.5


def population_loss(
    difference: Array, distribution: str = "gaussian", centred: bool = False
) -> float:
    """Return the population loss, the mean of ½·(xᵀDx)² over isotropic inputs x, in closed form.

    `difference` is D = A − A*, the student minus the teacher, as an array or a PyTorch tensor. If
    `centred`, tr D is subtracted from xᵀDx. Label noise is not part of the loss.
    """
    overall, diagonal, trace = population_weights(distribution, len(difference), centred)
    if diagonal == 1 and trace >= 0:
        return float(overall * (square_sum(difference) + trace * difference.trace() ** 2))
    entries = difference.diagonal()
    if trace < 0:  # the loss ignores the diagonal's mean, which could swamp the rest
        entries, trace = entries - entries.mean(), 0.0
    off_diagonal, indices = 1 * difference, np.arange(len(difference))
    off_diagonal[indices, indices] = 0
    squares = square_sum(off_diagonal) + diagonal * (entries @ entries)
    return float(overall * (squares + trace * entries.sum() ** 2))


def product_loss(
    left: Array, right: Array, distribution: str = "gaussian", centred: bool = False
) -> float:
    """Return the population loss of D = the symmetric part of leftᵀ·right, without forming D.

    `left` and `right` have few rows and d columns. The loss is the mean of ½·(xᵀDx)² over isotropic
    inputs x, with tr D subtracted from xᵀDx if `centred`.
    """
    overall, diagonal, trace = population_weights(distribution, left.shape[1], centred)
    mixed = left @ right.T
    squares = (np.vdot(left @ left.T, right @ right.T) + np.vdot(mixed, mixed.T)) / 2
    if diagonal != 1:
        squares += (diagonal - 1) * square_sum((left * right).sum(axis=0))
    # Rounding may make the sum slightly negative.
    return abs(float(overall * (squares + trace * mixed.trace() ** 2)))
