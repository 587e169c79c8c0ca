"""Whitening: a change to coordinates in which the inputs have the same size in every direction.

Columns of unlike sizes, large means and nearly parallel columns all make the inputs' second moment
Σ ill-conditioned, and the Hessian in the weights more so. The minimiser does not depend on the
coordinates. So the engine `erm` works on the inputs x·T, for a matrix T with TᵀΣT = I, and its
results are mapped back to the user's coordinates.
"""

import copy
from typing import NamedTuple

import numpy as np

from qsweep._util.array_types import Array
from qsweep.devices.numpy_device import to_host
from qsweep.engines.objectives.objective import Point
from qsweep.model.instance import Instance
from qsweep.model.sensing import Centred, Covariance, HeldOut, RankOne

# The inputs are left as they are while the condition number of Σ is at most this. It is a
# heuristic: whitening costs a factorisation of the inputs, and saves iterations.
_WELL_CONDITIONED = 100
# With the columns scaled to norm 1, a singular value of the inputs below this counts as rounding
# error. It is a few hundred times the machine epsilon of float64.
_ROUNDING = 1e-13
# The largest error, relative to the labels' norm, that rounding the student's entries may cause in
# its predictions before `is_beyond_float64` reports it. It is a heuristic.
_FAITHFUL = 1e-4


class Basis(NamedTuple):
    """The change of coordinates T that whitens an instance's inputs, with the original instance.

    An input row x becomes x·T, and a student or teacher A becomes T⁻¹·A·T⁻ᵀ.
    """

    forward: Array  # T. Its columns are orthogonal if there is weight decay
    inverse: Array  # T⁻¹
    original: Instance  # the instance in the user's coordinates

    @property
    def decay_weights(self) -> Array:
        """The factor by which the weight decay is multiplied in each whitened coordinate.

        The student's trace in the user's coordinates is the sum of the whitened student's diagonal
        entries, each times its factor.
        """
        return np.square(self.forward).sum(axis=0)

    def whitened_matrix(self, matrix: Array) -> Array:
        """Return a student or teacher matrix A in whitened coordinates, as T⁻¹·A·T⁻ᵀ."""
        product = self.inverse @ matrix @ self.inverse.T
        return (product + product.T) / 2


def in_user_coordinates(point: Point, basis: Basis | None) -> tuple[Array, Array | None]:
    """Return a point's student and weights as NumPy arrays, in the user's coordinates.

    Args:
        point: The point. If it has no weights, None is returned for them.
        basis: The change of coordinates if the point's are whitened, and else None.
    """
    weights = to_host(point.weights) if point.has_weights else None
    if basis is None:
        return to_host(point.student), weights
    if weights is None:
        return basis.forward @ to_host(point.student) @ basis.forward.T, None
    weights = weights @ basis.forward.T
    return weights.T @ weights, weights


def is_beyond_float64(student: Array, weights: Array, instance: Instance) -> bool:
    """Return whether the matrix A = WᵀW, rounded to float64, no longer predicts as W does.

    That can happen when some combination of the inputs' columns is tiny.

    Args:
        student: The matrix A, in the user's coordinates.
        weights: The student's weights W, in the same coordinates.
        instance: The user's data.
    """
    predictions = instance.operator.predict(weights)
    error = np.linalg.norm(instance.operator.measure(student) - predictions)
    return bool(error > _FAITHFUL * np.linalg.norm(instance.labels))


def _decay_variance(instance: Instance, decay: float) -> float:
    """Return the input variance below which the weight decay outweighs the data along a direction.

    That variance is the decay divided by the labels' root mean square.
    """
    return decay and decay / (float(np.mean(instance.labels**2)) ** 0.5 or 1.0)


def _scaled_svd(instance: Instance, floor: float) -> tuple[Array, Array, Array]:
    """Return the inputs' column norms, and the SVD of the inputs with their columns at norm 1.

    The matrix that is decomposed is a square root of Σ + floor·I, where Σ is the inputs' second
    moment. It is built from the inputs themselves, since forming Σ would lose half of their digits.

    Returns:
        The norms of that root's columns, and the singular values and right singular vectors (as
            rows) of the root after each column is divided by its norm.
    """
    operator, d = instance.operator, instance.d
    parts = [operator.inputs / instance.n**0.5, floor**0.5 * np.eye(d)]
    if isinstance(operator, Centred):  # a centred sample's matrix also holds the covariance
        parts.append(np.eye(d) if operator.covariance is None else operator.covariance.root)
    root = np.vstack(parts)
    sizes = np.linalg.norm(root, axis=0)
    sizes[sizes == 0] = 1.0
    _, values, vectors = np.linalg.svd(np.linalg.qr(root / sizes, mode="r"))
    return sizes, values, vectors


def _may_be_anisotropic(instance: Instance) -> bool:
    """Return whether the samples are input vectors that are not known to be isotropic."""
    return isinstance(instance.operator, RankOne) and not instance._is_isotropic


def has_faint_combination(instance: Instance, decay: float, variance: float) -> bool:
    """Return whether some combination of the input columns is tiny, yet above rounding error.

    Args:
        instance: The data.
        decay: The weight decay λ, which makes the smallest combinations irrelevant.
        variance: The variance below which a combination is tiny, as a share of the columns' own
            variance.
    """
    if not _may_be_anisotropic(instance):
        return False
    values = _scaled_svd(instance, _decay_variance(instance, decay))[1]
    return bool(((values > _ROUNDING) & (values**2 < variance)).any())


def whitened(instance: Instance, decay: float) -> tuple[Instance, Basis | None]:
    """Return the instance in whitened coordinates, and the `Basis` that maps results back.

    If the inputs need no whitening, the result is the instance itself and None. The initial
    `weights` of a whitened instance are left in the user's coordinates.

    Args:
        instance: The data. It must have a teacher, which may be zero.
        decay: The weight decay λ. A direction in which the decay outweighs the data is magnified
            only as far as the variance at which the two balance.
    """
    if not _may_be_anisotropic(instance):
        return instance, None
    operator, floor = instance.operator, _decay_variance(instance, decay)
    variances = np.linalg.eigvalsh(operator.spread())[-instance.n :] + floor
    if variances[-1] <= _WELL_CONDITIONED * variances[0]:
        return instance, None
    sizes, values, vectors = _scaled_svd(instance, floor)
    significant = values > _ROUNDING
    values[~significant] = 1.0
    forward, inverse = vectors.T / values / sizes[:, None], values[:, None] * vectors * sizes
    inputs = operator.inputs @ forward * significant
    if decay:  # make T's columns orthogonal, so that the penalty λ·tr A stays diagonal
        rotation = np.linalg.svd(forward)[2].T
        inputs, forward, inverse = inputs @ rotation, forward @ rotation, rotation.T @ inverse
    basis, other = Basis(forward, inverse, instance), copy.copy(instance)
    root = forward if instance._covariance is None else instance._covariance.root @ forward
    other.inputs, other.teacher = inputs, basis.whitened_matrix(instance.teacher)
    other._covariance, other._follows_law = Covariance(root.T @ root, root), False
    if instance._held_out:
        fresh = instance._held_out.operator.inputs @ forward
        other._held_out = HeldOut(other._operator(fresh), instance.d)
    return (other if instance._has_teacher else other._with_zero_teacher()), basis
