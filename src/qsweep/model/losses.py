"""Quadratic forms, and their exact population loss."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


def quadratic_forms(inputs: Array, matrix: Array) -> Array:
    """xᵀ·matrix·x for each row x."""
    return np.einsum("ki,ki->k", inputs @ matrix, inputs)


def population_weights(distribution: str, d: int) -> tuple[float, float]:
    """(c, w) such that ½·E(xᵀDx)² = c·(Σ_{i≠j} D_ij² + w·Σ D_ii² + ½(tr D)²).

    Rademacher inputs have x_i² = 1, so they see the diagonal of D only through its trace.
    """
    if distribution == "sphere":
        return d / (d + 2), 1.0
    return 1.0, 0.0 if distribution == "rademacher" else 1.0


def population_loss(difference: Array, distribution: str = "gaussian") -> float:
    """E = ½·E(xᵀDx)² for D = A − A*. Label noise is not part of it."""
    overall, diagonal = population_weights(distribution, len(difference))
    entries = difference.diagonal()
    squares = np.vdot(difference, difference) - (1 - diagonal) * (entries @ entries)
    return float(overall * (max(squares, 0.0) + entries.sum() ** 2 / 2))
