"""The eigenvalue density of a Wishart teacher plus Wigner noise as d → ∞, and its denoiser."""

import math

import numpy as np
from numpy.polynomial import legendre, polynomial
from numpy.typing import NDArray

from qsweep._util.array_types import Array
from qsweep.theory.root_finding import falling_root

Complex = NDArray[np.complex128]

# A quadrature rule on [−1, 1]: Gauss–Legendre in θ, for x = sin(πθ/2). The substitution removes the
# square-root singularities at the edges of a spectrum. The order is a heuristic that trades
# accuracy against time.
_ANGLES, _WEIGHTS = legendre.leggauss(96)
_NODES = np.sin(np.pi / 2 * _ANGLES)
_NODE_WEIGHTS = np.pi / 2 * np.cos(np.pi / 2 * _ANGLES) * _WEIGHTS


def _upper_root(total: Array, pairs: Array, product: float) -> Complex:
    """Return, elementwise, the root of g³ − total·g² + pairs·g − product above the real axis.

    If all three roots are real, return the mean of the two that are closest together. At small
    noise one root is far larger than the others, and Cardano's formula would lose those to
    cancellation. So the formula is used only for the root farthest from the mean, which is real and
    simple, and the other two come from a quadratic.
    """
    mean = total / 3
    p, q = pairs / 3 - mean * mean, (product - mean * (pairs - 2 * mean * mean)) / 2
    u = (np.abs(q) + np.sqrt(q * q + p * p * p + 0j)) ** (1 / 3)
    real = mean + np.copysign((u - p / u).real, q)
    # A step of Newton's method restores the digits of a root that is far smaller than the mean.
    real -= (((real - total) * real + pairs) * real - product) / (
        (3 * real - 2 * total) * real + pairs
    )
    square = product / real  # the product of the other two roots; `middle` is their mean
    middle = np.where(real * real > np.abs(square), (pairs - square) / real, total - real) / 2
    return middle + 1j * np.sqrt(np.maximum(square - middle * middle, 0))


class NoisySpectrum:
    """The eigenvalue density ρ of A* + √ξ·W as d → ∞: a Gaussian teacher plus Wigner noise.

    The teacher A* is a Wishart matrix with κ*·d hidden units, and W has the semicircle law on [−2,
    2]. The Stieltjes transform g of ρ solves x = ξg + κ*/(κ* − g) + 1/g.

    Attributes:
        kappa_star: The teacher's width over d, κ*.
        xi: The noise variance ξ.
        edges: The ends of the one or two intervals that support ρ, in increasing order.
    """

    def __init__(self, kappa_star: float, xi: float) -> None:
        self.kappa_star, self.xi = kappa_star, xi
        # The support is one interval or two, and ends where dx/dg = 0.
        slope = np.convolve([-1, 0, xi], [kappa_star**2, -2 * kappa_star, 1])
        slope[2] += kappa_star  # (ξg² − 1)(κ* − g)² + κ*g², from the constant up
        turns = np.array([root.real for root in polynomial.polyroots(slope) if root.imag == 0])
        self.edges = np.sort(xi * turns + kappa_star / (kappa_star - turns) + 1 / turns)

    def transform(self, x: Array) -> Complex:
        """Return the Stieltjes transform h + iπρ of the eigenvalue density ρ, at the points `x`.

        h(x) is the principal value of ∫ρ(t)/(x − t) dt. Outside the support of ρ, the imaginary
        part is 0, but the real part is not h.
        """
        kappa, xi = self.kappa_star, self.xi
        return _upper_root(kappa + x / xi, (1 - kappa + kappa * x) / xi, kappa / xi)

    def denoise(self, x: Array) -> Array:
        """Return the eigenvalues of the best estimate of the teacher, given the noisy ones `x`.

        Inside the support of the density they are x − 2ξ·h(x), where ξ is the noise variance and h
        the real part of the Stieltjes transform. At finite d a few eigenvalues lie outside the
        support. There h has an infinite slope at each edge, which would keep message passing from
        converging. So a gap in the support is bridged by a straight line, and beyond the outer
        edges the function continues with the slope of the best linear estimate.
        """
        edges, inside = self.edges, np.searchsorted(self.edges, x) % 2 == 1
        values = np.interp(x, edges, edges - 2 * self.xi * self.transform(edges).real)
        values += (x - np.clip(x, edges[0], edges[-1])) / (1 + self.kappa_star * self.xi)
        values[inside] = x[inside] - 2 * self.xi * self.transform(x[inside]).real
        return values

    def posterior_mse(self) -> float:
        """Return the least error ‖A − A*‖²/d of any estimate A from the noisy matrix A* + √ξ·W.

        It is ξ − (4π²/3)·ξ²·∫ρ³, where ρ is the noisy matrix's eigenvalue density.
        """
        _, weights, g = self.above(-np.inf)
        return self.xi - 4 / 3 * self.xi**2 * float(weights @ g.imag**2)

    def above(self, level: float) -> tuple[Array, Array, Complex]:
        """Return a quadrature rule for integrals against the eigenvalue density from `level` up.

        The result is the nodes, their weights, which include the density, and the Stieltjes
        transform at the nodes.
        """
        edges = self.edges
        if len(edges) == 2 and edges[0] < (split := 3 * self.xi**0.5) < edges[1]:
            # Split the interval, to resolve the narrow peak that the noise may form around 0.
            edges = np.array([edges[0], split, split, edges[1]])
        lows, highs = np.maximum(edges, level).reshape(-1, 2).T
        middles, halves = ((highs + sign * lows)[highs > lows, None] / 2 for sign in (1, -1))
        x = (middles + halves * _NODES).ravel()
        g = self.transform(x)
        return x, (halves * _NODE_WEIGHTS).ravel() * g.imag / np.pi, g

    def quantile(self, mass: float, guess: float = math.nan) -> float:
        """Return the point above which a share `mass` of the eigenvalues lies.

        `guess` is a starting value for Newton's method, or NaN for none.
        """

        def excess(x: float) -> tuple[float, float]:
            density = self.transform(np.array([x]))[0].imag / np.pi
            return float(self.above(x)[1].sum()) - mass, -float(density)

        return falling_root(excess, float(self.edges[0]), float(self.edges[-1]), guess)
