"""The spectrum of a Wishart teacher plus Wigner noise, as d → ∞."""

import math

import numpy as np
from numpy.polynomial import legendre, polynomial
from numpy.typing import NDArray

from qsweep._util.array_types import Array
from qsweep.theory.root_finding import falling_root

Complex = NDArray[np.complex128]

# Gauss's rule in θ for x = cos θ, which smooths the square roots at the edges.
_ANGLES, _WEIGHTS = legendre.leggauss(96)
_NODES = np.sin(np.pi / 2 * _ANGLES)
_SPANS = np.pi / 2 * np.cos(np.pi / 2 * _ANGLES) * _WEIGHTS


def _upper_root(total: Array, pairs: Array, product: float) -> Complex:
    """The root of g³ − total·g² + pairs·g − product above the real axis; real if there is none.

    At small ξ one root dwarfs the others, which Cardano's formula would lose. So it gives only the
    root farthest from the mean, which is real and simple, and the rest is a quadratic.
    """
    mean = total / 3
    p, q = pairs / 3 - mean * mean, (product - mean * (pairs - 2 * mean * mean)) / 2
    u = (np.abs(q) + np.sqrt(q * q + p * p * p + 0j)) ** (1 / 3)
    real = mean + np.copysign((u - p / u).real, q)
    # A step of Newton's method restores the digits of a root that is far smaller than the mean.
    real -= (((real - total) * real + pairs) * real - product) / (
        (3 * real - 2 * total) * real + pairs
    )
    square = product / real  # of the other two: their product, and half their sum
    middle = np.where(real * real > np.abs(square), (pairs - square) / real, total - real) / 2
    return middle + 1j * np.sqrt(np.maximum(square - middle * middle, 0))


class NoisySpectrum:
    """The law ρ of A* + √ξ·W. Its Stieltjes transform g solves x = ξg + κ*/(κ* − g) + 1/g."""

    def __init__(self, kappa_star: float, xi: float) -> None:
        self.kappa_star, self.xi = kappa_star, xi
        # The support is one interval or two, and ends where dx/dg = 0.
        slope = np.convolve([-1, 0, xi], [kappa_star**2, -2 * kappa_star, 1])
        slope[2] += kappa_star  # (ξg² − 1)(κ* − g)² + κ*g², from the constant up
        turns = np.array([root.real for root in polynomial.polyroots(slope) if root.imag == 0])
        self.edges = np.sort(xi * turns + kappa_star / (kappa_star - turns) + 1 / turns)

    def transform(self, x: Array) -> Complex:
        """h + iπρ, inside the support."""
        kappa, xi = self.kappa_star, self.xi
        return _upper_root(kappa + x / xi, (1 - kappa + kappa * x) / xi, kappa / xi)

    def denoise(self, x: Array) -> Array:
        """x − 2ξ·h(x): the eigenvalues of the best estimate of A*, from those of A* + √ξ·W.

        At finite d a few lie outside the support, where h has an infinite slope at each edge, and
        an iteration with it circles for ever. So gaps are bridged by straight lines, and beyond
        the ends it goes on with the slope of the best linear estimate.
        """
        edges, inside = self.edges, np.searchsorted(self.edges, x) % 2 == 1
        values = np.interp(x, edges, edges - 2 * self.xi * self.transform(edges).real)
        values += (x - np.clip(x, edges[0], edges[-1])) / (1 + self.kappa_star * self.xi)
        values[inside] = x[inside] - 2 * self.xi * self.transform(x[inside]).real
        return values

    def posterior_mse(self) -> float:
        """The least error of any estimate of A* from A* + √ξ·W: ξ − (4π²/3)·ξ²·∫ρ³."""
        _, weights, g = self.above(-np.inf)
        return self.xi - 4 / 3 * self.xi**2 * float(weights @ g.imag**2)

    def above(self, level: float) -> tuple[Array, Array, Complex]:
        """Nodes and weights for integrals against ρ from `level` up, and g at the nodes."""
        edges = self.edges
        if len(edges) == 2 and edges[0] < (neck := 3 * self.xi**0.5) < edges[1]:
            edges = np.array([edges[0], neck, neck, edges[1]])  # a narrow peak may lie below
        lows, highs = np.maximum(edges, level).reshape(-1, 2).T
        middles, halves = ((highs + sign * lows)[highs > lows, None] / 2 for sign in (1, -1))
        x = (middles + halves * _NODES).ravel()
        g = self.transform(x)
        return x, (halves * _SPANS).ravel() * g.imag / np.pi, g

    def quantile(self, mass: float, guess: float = math.nan) -> float:
        """The point above which ρ has this mass."""

        def excess(x: float) -> tuple[float, float]:
            density = self.transform(np.array([x]))[0].imag / np.pi
            return float(self.above(x)[1].sum()) - mass, -float(density)

        return falling_root(excess, float(self.edges[0]), float(self.edges[-1]), guess)
