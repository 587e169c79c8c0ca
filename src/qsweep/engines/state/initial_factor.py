"""The weights that a method starts from, which may be fewer than the instance's hidden units."""

import math
from typing import NamedTuple, Self

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.settings import Engine


class Factor(NamedTuple):
    """Rows F with FᵀF = A(0). Descent multiplies F from the right, so one map always gives W."""

    rows: Array
    moving: np.ndarray  # which of the m units are not zero
    mixing: Array | None  # from the rows to those units, if they are not the rows themselves

    @classmethod
    def of(cls, units: Array, engine: Engine) -> Self:
        """Independent rows, unless the engine's A(t) depends on more than A(0)."""
        moving = np.asarray(units.any(axis=1) | engine.wakes_units)
        rows = units[moving] / math.sqrt(len(units))
        as_given = engine.adaptive or engine.wakes_units
        if as_given or np.count_nonzero(rows) == np.count_nonzero(rows.diagonal()):
            return cls(rows, moving, None)
        rank = np.linalg.matrix_rank(rows)
        if rank == len(rows):
            return cls(rows, moving, None)
        mixing, values, directions = np.linalg.svd(rows, full_matrices=False)
        return cls(values[:rank, None] * directions[:rank], moving, mixing[:, :rank])

    def weights(self, rows: Array) -> Array:
        """W, m × d, for a later value of the rows, or for a stack of them."""
        weights = np.zeros((*rows.shape[:-2], len(self.moving), rows.shape[-1]))
        weights[..., self.moving, :] = rows if self.mixing is None else self.mixing @ rows
        return weights
