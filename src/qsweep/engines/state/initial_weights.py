"""The initial weights that a solver trains, which may have fewer rows than hidden units."""

import math
from typing import NamedTuple, Self

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.settings import Engine


class Factor(NamedTuple):
    """A factor F of the initial student, with FᵀF = A(0), and the map from F back to the weights W.

    Gradient descent multiplies the weights by a matrix from the right. So a solver can train
    linearly independent rows F in place of all m hidden units, and one fixed linear map gives W at
    any later time.
    """

    rows: Array  # F
    moving: np.ndarray  # a mask of the hidden units that are trained; the others stay zero
    mixing: Array | None  # the trained units are mixing @ rows, or the rows themselves if None

    @classmethod
    def of(cls, units: Array, engine: Engine) -> Self:
        """Return the factor for the m × d initial hidden `units`, where A(0) = unitsᵀ·units/m.

        Zero units are dropped, unless the `engine` can move them. Linearly dependent units are
        reduced to independent rows by an SVD, unless the engine's path depends on the individual
        weights and not only on A(0), as Adam's does.
        """
        moving = np.asarray(units.any(axis=1) | engine.wakes_units)
        rows = units[moving] / math.sqrt(len(units))
        in_user_coordinates = engine.adaptive or engine.wakes_units
        if in_user_coordinates or np.count_nonzero(rows) == np.count_nonzero(rows.diagonal()):
            return cls(rows, moving, None)
        rank = np.linalg.matrix_rank(rows)
        if rank == len(rows):
            return cls(rows, moving, None)
        mixing, values, directions = np.linalg.svd(rows, full_matrices=False)
        return cls(values[:rank, None] * directions[:rank], moving, mixing[:, :rank])

    @classmethod
    def whole(cls, weights: Array) -> Self:
        """Return the factor whose rows are the full `weights` themselves."""
        return cls(weights, np.ones(len(weights), bool), None)

    def weights(self, rows: Array) -> Array:
        """Return the full m × d weights W for the trained `rows`, or for a stack of such rows."""
        weights = np.zeros((*rows.shape[:-2], len(self.moving), rows.shape[-1]), rows.dtype)
        weights[..., self.moving, :] = rows if self.mixing is None else self.mixing @ rows
        return weights
