"""Quadratic forms, and their exact population loss."""

import numpy as np

from qsweep._util.array_types import Array

_ROWS = 4096  # at a time, so that no copy of all the inputs is made


def quadratic_forms(inputs: Array, matrix: Array) -> Array:
    """xᵀ·matrix·x for each row x."""
    if len(inputs) > _ROWS:
        tops = range(0, len(inputs), _ROWS)
        return np.concatenate([quadratic_forms(inputs[k : k + _ROWS], matrix) for k in tops])
    return np.vecdot(inputs @ matrix, inputs)


def outer_sum(inputs: Array, values: Array) -> Array:
    """Σ value·xxᵀ over the rows x."""
    total = (inputs[:_ROWS].T * values[:_ROWS]) @ inputs[:_ROWS]
    for k in range(_ROWS, len(inputs), _ROWS):
        total += outer_sum(inputs[k : k + _ROWS], values[k : k + _ROWS])
    return total


def square_sum(matrix: Array) -> Array:
    entries = matrix.ravel()
    return entries @ entries


def population_weights(distribution: str, d: int, centred: bool = False) -> tuple[float, ...]:
    """(c, w, t) such that ½·E(xᵀDx)² = c·(Σ_{i≠j} D_ij² + w·Σ D_ii² + t·(tr D)²).

    Rademacher inputs have x_i² = 1, so they see the diagonal of D only through its trace.
    If `centred`, the mean of xᵀDx, which is tr D, is taken off.
    """
    if distribution == "sphere":
        return d / (d + 2), 1.0, -1 / d if centred else 0.5
    return 1.0, 0.0 if distribution == "rademacher" else 1.0, 0.0 if centred else 0.5


def population_loss(
    difference: Array, distribution: str = "gaussian", centred: bool = False
) -> float:
    """E = ½·E(xᵀDx)² for D = A − A*, which may be a tensor. Label noise is not part of it."""
    overall, diagonal, trace = population_weights(distribution, len(difference), centred)
    if diagonal == 1 and trace >= 0:
        return float(overall * (square_sum(difference) + trace * difference.trace() ** 2))
    entries = difference.diagonal()
    if trace < 0:  # the mean of the diagonal is unseen, and may be far larger than the rest
        entries, trace = entries - entries.mean(), 0.0
    rest, places = 1 * difference, np.arange(len(difference))
    rest[places, places] = 0
    squares = square_sum(rest) + diagonal * (entries @ entries)
    return float(overall * (squares + trace * entries.sum() ** 2))


def product_loss(
    left: Array, right: Array, distribution: str = "gaussian", centred: bool = False
) -> float:
    """`population_loss` of the symmetric part of leftᵀ·right, from these few rows alone."""
    overall, diagonal, trace = population_weights(distribution, left.shape[1], centred)
    mixed = left @ right.T
    squares = (np.vdot(left @ left.T, right @ right.T) + np.vdot(mixed, mixed.T)) / 2
    if diagonal != 1:
        squares += (diagonal - 1) * square_sum((left * right).sum(axis=0))
    return abs(float(overall * (squares + trace * mixed.trace() ** 2)))  # rounding may pass 0
