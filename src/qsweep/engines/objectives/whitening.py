"""Coordinates in which the inputs have one size in every direction.

Columns of unlike sizes, large means and nearly parallel columns all make the inputs' second
moment Σ ill-conditioned, and the Hessian in W more so. The minimiser does not depend on the
coordinates, so `erm` works on the inputs x·T, where TᵀΣT = I, and its results are mapped back.
"""

import copy
from typing import NamedTuple

import numpy as np

from qsweep._util.array_types import Array
from qsweep.devices.numpy_device import to_host
from qsweep.engines.objectives.objective import Point
from qsweep.model.instance import Instance
from qsweep.model.sensing import Centred, Covariance, HeldOut, RankOne

_WELL_CONDITIONED = 100  # up to this ratio of Σ's eigenvalues, the inputs are left as they are
# Of columns that are scaled to one size, a combination smaller than this is rounding.
_ROUNDING = 1e-13
_FAITHFUL = 1e-4  # the error in A's predictions that is borne, relative to the labels


class Basis(NamedTuple):
    """The way between a user's coordinates and whitened ones, in which A is T⁻¹·A·T⁻ᵀ."""

    forward: Array  # T. Its columns are orthogonal if there is weight decay
    inverse: Array
    original: Instance

    @property
    def decay_weights(self) -> Array:
        """The user's tr A is the sum of the whitened A's diagonal, with these weights."""
        return np.square(self.forward).sum(axis=0)

    def whitened_matrix(self, matrix: Array) -> Array:
        product = self.inverse @ matrix @ self.inverse.T
        return (product + product.T) / 2


def as_given(point: Point, basis: Basis | None) -> tuple[Array, Array | None]:
    """A point's student, and its weights if it has any, in the user's coordinates on the host.

    Args:
        point: The point.
        basis: That of its coordinates, if they are whitened.
    """
    weights = to_host(point.weights) if point.has_weights else None
    if basis is None:
        return to_host(point.student), weights
    if weights is None:
        return basis.forward @ to_host(point.student) @ basis.forward.T, None
    weights = weights @ basis.forward.T
    return weights.T @ weights, weights


def is_beyond_float64(student: Array, weights: Array, instance: Instance) -> bool:
    """Whether rounding A's entries changes its predictions, which the weights still give.

    Args:
        student: A, in the user's coordinates.
        weights: Its W.
        instance: The user's data.
    """
    predictions = instance.operator.predict(weights)
    error = np.linalg.norm(instance.operator.measure(student) - predictions)
    return bool(error > _FAITHFUL * np.linalg.norm(instance.labels))


def _decay_variance(instance: Instance, decay: float) -> float:
    """The variance of inputs below which the decay outweighs the data."""
    return decay and decay / (float(np.mean(instance.labels**2)) ** 0.5 or 1.0)


def _decomposed(instance: Instance, floor: float) -> tuple[Array, Array, Array]:
    """Column sizes s, and the singular values and right vectors of a root of (Σ + floor)/ssᵀ.

    They come from the inputs themselves, since Σ has lost half of their digits.
    """
    operator, d = instance.operator, instance.d
    parts = [operator.inputs / instance.n**0.5, floor**0.5 * np.eye(d)]
    if isinstance(operator, Centred):  # its samples also hold the covariance
        parts.append(np.eye(d) if operator.covariance is None else operator.covariance.root)
    root = np.vstack(parts)
    sizes = np.linalg.norm(root, axis=0)
    sizes[sizes == 0] = 1.0
    _, values, vectors = np.linalg.svd(np.linalg.qr(root / sizes, mode="r"))
    return sizes, values, vectors


def _is_shaped(instance: Instance) -> bool:
    return isinstance(instance.operator, RankOne) and not instance._is_isotropic


def has_faint_combination(instance: Instance, decay: float, variance: float) -> bool:
    """Whether some combination of the columns is faint, and yet more than rounding.

    Args:
        instance: The data.
        decay: λ, which makes the faintest combinations irrelevant.
        variance: What counts as faint, as a share of the columns' own variance.
    """
    if not _is_shaped(instance):
        return False
    values = _decomposed(instance, _decay_variance(instance, decay))[1]
    return bool(((values > _ROUNDING) & (values**2 < variance)).any())


def whitened(instance: Instance, decay: float) -> tuple[Instance, Basis | None]:
    """The instance in whitened coordinates, with their basis, or as it is if it has no need.

    Its `weights` are left in the user's coordinates.

    Args:
        instance: One with a teacher, which may be zero.
        decay: λ. Directions in which it outweighs the data are not magnified beyond that.
    """
    if not _is_shaped(instance):
        return instance, None
    operator, floor = instance.operator, _decay_variance(instance, decay)
    variances = np.linalg.eigvalsh(operator.spread())[-instance.n :] + floor
    if variances[-1] <= _WELL_CONDITIONED * variances[0]:
        return instance, None
    sizes, values, vectors = _decomposed(instance, floor)
    seen = values > _ROUNDING
    values[~seen] = 1.0
    forward, inverse = vectors.T / values / sizes[:, None], values[:, None] * vectors * sizes
    inputs = operator.inputs @ forward * seen
    if decay:
        turn = np.linalg.svd(forward)[2].T
        inputs, forward, inverse = inputs @ turn, forward @ turn, turn.T @ inverse
    basis, other = Basis(forward, inverse, instance), copy.copy(instance)
    root = forward if instance._covariance is None else instance._covariance.root @ forward
    other.inputs, other.teacher = inputs, basis.whitened_matrix(instance.teacher)
    other._covariance, other._follows_law = Covariance(root.T @ root, root), False
    if instance._held_out:
        fresh = instance._held_out.operator.inputs @ forward
        other._held_out = HeldOut(other._operator(fresh), instance.d)
    return (other if instance._is_taught else other._with_zero_teacher()), basis
