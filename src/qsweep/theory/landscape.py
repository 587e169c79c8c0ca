"""Predictions for phase retrieval, where student and teacher each have one hidden unit.

They hold as d → ∞ at a fixed α = n/d, and say how much the Hessian at a random start, and the best
spectral start, reveal of the teacher. See docs/science/landscape.md.
"""

import functools

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep._util.python_values import plain_arguments

__all__ = ["hessian_threshold", "spectral_overlap"]
# The α from which some estimator has a positive overlap with the teacher, from which some estimator
# recovers it, and from which message passing recovers it (Maillard, Loureiro, Krzakala and
# Zdeborová).
WEAK_RECOVERY, ANY_ESTIMATOR, MESSAGE_PASSING = 0.5, 1.0, 1.13


@functools.cache
def _normal_quadrature() -> tuple[Array, Array]:
    """Return quadrature nodes u², and weights that sum to 1, for a mean over a standard normal u.

    The nodes are evenly spaced in log u, so that they resolve integrands that change quickly near
    0.
    """
    u = np.exp(np.linspace(-22, 2.4, 400))
    weights = u * np.exp(-(u**2) / 2)
    return u**2, weights / weights.sum()


def _within(name: str, values: ArrayLike, low: float, high: float) -> Array:
    """Return `values` as a float array, or raise a QsweepError unless all lie in [low, high].

    `name` is the argument's name, for the message.
    """
    try:
        numbers = np.asarray(values, dtype=float)
    except (TypeError, ValueError):
        numbers = np.array(np.nan)
    if not ((low <= numbers) & (numbers <= high)).all():
        raise QsweepError(f"{name} must be numbers from {low:g} to {high:g} (got {values!r})")
    return numbers


def _threshold(offset: float) -> float:
    """Return the α of `hessian_threshold` for a single offset of the normalised loss."""
    squares, weights = _normal_quadrature()
    u2 = squares[:, None]
    # A sample's weight f in the Hessian, with a row for each label u² and a column for each
    # prediction v².
    curvature = (3 * squares - u2) / (offset + u2)

    def responses(g: float) -> Array:
        """Return ρ = fg/(1 − fg) at each quadrature node, where f is the `curvature` there."""
        return curvature * g / (1 - curvature * g)

    def imbalance(g: float) -> float:
        """Return E[ρ·(u² − 1)] − E[ρ²], which vanishes at the g of the Hessian's transition."""
        rho = responses(g)
        return float(weights @ (rho * (u2 - 1) - rho**2) @ weights)

    g = brentq(imbalance, -1.0, -1e-6 * min(offset, 1))
    return float(1 / (weights @ responses(g) ** 2 @ weights))


@plain_arguments
def hessian_threshold(loss_offset: ArrayLike) -> Array | float:
    """Return the α = n/d above which the Hessian at a random start reveals the teacher, as d → ∞.

    Above it, the Hessian's lowest eigenvector has a positive overlap with the teacher. This is for
    one neuron on the sphere, with `loss: normalised`. For independent standard normals u and v, let
    f = (3v² − u²)/(c + u²) and ρ = fg/(1 − fg). Solve E[ρ·(u² − 1)] = E[ρ²] for g in (−1, 0); then
    α = 1/E[ρ²]. The result is that of Bonnaire, Biroli and Cammarota (arXiv:2403.02418).

    Args:
        loss_offset: The offset c of the normalised loss, from 1e-6 to 1: a number, or an array of
            them.
    """
    offsets = _within("loss_offset", loss_offset, 1e-6, 1)
    return np.vectorize(_threshold, otypes=[float])(offsets)[()]


def _overlap(alpha: float) -> float:
    """Return the squared cosine of `spectral_overlap` for a single α = n/d."""
    squares, weights = _normal_quadrature()

    def excess(log_odds: float) -> float:
        return float(weights @ ((squares - 1) ** 2 / (1 + np.exp(log_odds) * squares))) - 1 / alpha

    if alpha <= WEAK_RECOVERY or excess(-30) <= 0:
        return 0.0
    return float(1 / (1 + np.exp(-brentq(excess, -30, 35))))


@plain_arguments
def spectral_overlap(alpha: ArrayLike) -> Array | float:
    """Return the squared cosine between the optimal spectral start and a teacher of one unit.

    This is for `init: optimal-spectral`, as d → ∞. It is b/(1 + b), where b solves
    E[(u² − 1)²/(1 + b·u²)] = 1/α for a standard normal u, and it is 0 up to α = 1/2. The result is
    that of Luo, Alghamdi and Lu.

    Args:
        alpha: n/d, from 0 to 1e6: a number, or an array of them.
    """
    return np.vectorize(_overlap, otypes=[float])(_within("alpha", alpha, 0, 1e6))[()]
