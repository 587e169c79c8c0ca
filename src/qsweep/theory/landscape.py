"""The landscape of a single neuron, m = m* = 1, as d grows at a fixed α = n/d."""

import functools

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq

from qsweep._util.array_types import Array
from qsweep._util.coercion import plain_arguments
from qsweep._util.errors import QsweepError

__all__ = ["hessian_threshold", "spectral_overlap"]
# The α from which an estimate can have any overlap, from which one can recover the teacher, and
# from which message passing does (Maillard, Loureiro, Krzakala and Zdeborová).
WEAK_RECOVERY, ANY_ESTIMATOR, MESSAGE_PASSING = 0.5, 1.0, 1.13


@functools.cache
def _normal() -> tuple[Array, Array]:
    """Values of u² for a standard normal u, and their weights. They crowd towards 0."""
    u = np.exp(np.linspace(-22, 2.4, 400))
    weights = u * np.exp(-(u**2) / 2)
    return u**2, weights / weights.sum()


def _within(name: str, values: ArrayLike, low: float, high: float) -> Array:
    try:
        numbers = np.asarray(values, dtype=float)
    except (TypeError, ValueError):
        numbers = np.array(np.nan)
    if not ((low <= numbers) & (numbers <= high)).all():
        raise QsweepError(f"{name} must be numbers from {low:g} to {high:g} (got {values!r})")
    return numbers


def _threshold(offset: float) -> float:
    squares, weights = _normal()
    u2 = squares[:, None]
    curvature = (3 * squares - u2) / (offset + u2)  # of a sample, over the label and the prediction

    def responses(g: float) -> Array:
        return curvature * g / (1 - curvature * g)

    def imbalance(g: float) -> float:
        rho = responses(g)
        return float(weights @ (rho * (u2 - 1) - rho**2) @ weights)

    g = brentq(imbalance, -1.0, -1e-6 * min(offset, 1))
    return float(1 / (weights @ responses(g) ** 2 @ weights))


@plain_arguments
def hessian_threshold(loss_offset: ArrayLike) -> Array | float:
    """The α from which the Hessian's lowest eigenvector at a random start points to the teacher.

    This is for `loss: normalised` on the sphere.

    Args:
        loss_offset: c, from 1e-6 to 1: a number, or an array of them.
    """
    offsets = _within("loss_offset", loss_offset, 1e-6, 1)
    return np.vectorize(_threshold, otypes=[float])(offsets)[()]


def _overlap(alpha: float) -> float:
    squares, weights = _normal()

    def excess(log_odds: float) -> float:
        return float(weights @ ((squares - 1) ** 2 / (1 + np.exp(log_odds) * squares))) - 1 / alpha

    if alpha <= WEAK_RECOVERY or excess(-30) <= 0:
        return 0.0
    return float(1 / (1 + np.exp(-brentq(excess, -30, 35))))


@plain_arguments
def spectral_overlap(alpha: ArrayLike) -> Array | float:
    """The squared cosine between the best spectral start and the teacher's unit.

    Args:
        alpha: n/d, from 0 to 1e6: a number, or an array of them.
    """
    return np.vectorize(_overlap, otypes=[float])(_within("alpha", alpha, 0, 1e6))[()]
