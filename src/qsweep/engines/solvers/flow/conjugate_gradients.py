"""Conjugate gradients for (shift + Hessian)·V = B, on the weights of few units.

The stages of one step share their matrix, and have much of their right sides in common. So every
direction is kept: a later stage starts from its best combination of them, and adds conjugate ones.
"""

from typing import NamedTuple

import numpy as np

from qsweep._jit.aligned_arrays import allocate
from qsweep._jit.compiler import Kernel, helper
from qsweep._jit.linalg import add_rows, inner, norm_squared, put_rows
from qsweep._util.array_types import Array
from qsweep.engines.objectives.few_units_kernels import Curvature, Pass, bend

SOLVED, FAILED = range(2)
# Rounding leaves some of the residual along the kept directions, where no new one can reach it.
_REVISIT = 16  # iterations
_PROGRESS = [
    ("shift", "f8"),
    ("target", "f8"),  # for the residual's squared size, as the preconditioner measures it
    ("kept", "i8"),  # directions
    ("products", "i8"),
]


class System(NamedTuple):
    """The preconditioner is diagonal once the units are turned."""

    progress: np.ndarray  # one _PROGRESS record
    turn: Array  # m × m
    diagonal: Array  # the rest is m × d, like W
    normal: Array  # a unit vector to which all is held orthogonal, or zeros
    residual: Array  # B, to begin with
    solution: Array
    turned: Array  # scratch
    directions: Array  # a stack, each with a product of 1 with its image
    images: Array

    @classmethod
    def build(cls, m: int, d: int, room: int) -> "System":
        """Once there is no `room` for more directions, each new one replaces the last."""
        rows = dict.fromkeys(["diagonal", "normal", "residual", "solution", "turned"], (m, d))
        kept = dict.fromkeys(["directions", "images"], (room, m, d))
        return cls(np.zeros(1, _PROGRESS), **allocate(turn=(m, m), **rows, **kept))


@helper
def _hold(s: System, rows: Array) -> None:
    add_rows(rows, -inner(rows, s.normal), s.normal)


@helper
def _mix(out: Array, mixing: Array, rows: Array) -> None:
    for a in range(len(out)):
        put_rows(out[a], mixing[a, 0], rows[0])
        for b in range(1, len(out)):
            add_rows(out[a], mixing[a, b], rows[b])


@helper
def _precondition(s: System, out: Array) -> None:
    _mix(s.turned, s.turn.T, s.residual)
    for a in range(len(out)):
        for j in range(out.shape[1]):
            s.turned[a, j] /= s.diagonal[a, j]
    _mix(out, s.turn, s.turned)
    _hold(s, out)


@helper
def _follow(s: System, k: int) -> None:
    share = inner(s.directions[k], s.residual)
    add_rows(s.solution, share, s.directions[k])
    add_rows(s.residual, -share, s.images[k])


@Kernel
def solve(s: System, p: Pass, c: Curvature, tolerance: float) -> int:
    """FAILED if the matrix is not positive definite, or rounding keeps the target out of reach.

    A `tolerance`, relative to this right side, raises the target for it and those that follow.
    """
    progress, direction, image = s.progress[0], p.given, p.result
    put_rows(s.solution, 0.0, s.normal)
    _hold(s, s.residual)
    for attempt in range(3 * direction.size):
        for k in range(0 if attempt % _REVISIT else progress.kept):
            _follow(s, k)
        _precondition(s, direction)
        left = inner(s.residual, direction)
        if attempt == 0:
            progress.target += tolerance**2 * left
        if left <= progress.target:
            add_rows(s.solution, 1.0, direction)  # which needs no product
            return SOLVED
        for k in range(progress.kept):
            add_rows(direction, -inner(s.images[k], direction), s.directions[k])
        _hold(s, direction)  # again, or rounding would grow from one direction to the next
        put_rows(direction, norm_squared(direction) ** -0.5, direction)
        bend(p, c, 0.0)
        progress.products += 1
        add_rows(image, progress.shift, direction)
        _hold(s, image)
        curvature, slot = inner(direction, image), min(progress.kept, len(s.images) - 1)
        if not curvature > 0:
            break
        put_rows(s.directions[slot], curvature**-0.5, direction)
        put_rows(s.images[slot], curvature**-0.5, image)
        progress.kept = slot + 1
        _follow(s, slot)
    return FAILED
