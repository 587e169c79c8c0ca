"""The lowest eigenvalues of the Hessian in W, from its products alone."""

import math

import numpy as np

from qsweep.engines.constraints import Sphere
from qsweep.engines.objective import Objective, Point
from qsweep.engines.recording import LOWEST
from qsweep.engines.stability import top_eigenpair
from qsweep.model.losses import Array
from qsweep.model.sampling import teacher_range


def _lowest(point: Point) -> tuple[Array, Array]:
    """The eigenvalues, and the first's unit vector.

    Each one found is lifted out of the way, and the next sought from a new start, so that none
    that is repeated is missed.
    """
    product, shape = point.objective.hessian(point), point.weights.shape
    held = isinstance(point.objective.constraint, Sphere)
    found = [point.weights / np.linalg.norm(point.weights)] if held else []
    ends = top_eigenpair(product, shape)[0], top_eigenpair(lambda v: -product(v), shape)[0]
    lift, values = 2 * np.abs(ends).sum(), np.full(LOWEST, np.nan)

    def lowered(direction: Array) -> Array:
        return -product(direction) - lift * sum(np.vdot(one, direction) * one for one in found)

    for k in range(min(LOWEST, math.prod(shape) - held)):
        value, vector = top_eigenpair(lowered, shape, tolerance=1e-9, seed=k)
        values[k] = -2 * value  # time follows half of the objective
        found.append(vector)
    return values, found[held] if len(found) > held else np.full(shape, np.nan)


def along_a_run(objective: Objective, weights: Array) -> dict[str, Array]:
    """`hessian` and `hessian_overlap` at each of a stack of weights. NaN where they overflow."""
    basis = teacher_range(objective.instance.teacher)[0]
    values, overlaps = np.full((len(weights), LOWEST), np.nan), np.full(len(weights), np.nan)
    for k, point in enumerate(map(objective.at, weights)):
        if np.isfinite(np.vdot(point.velocity, point.velocity)):
            values[k], vector = _lowest(point)
            overlaps[k] = np.sum((vector @ basis) ** 2) if basis.size else np.nan
    return {"hessian": values, "hessian_overlap": overlaps}
