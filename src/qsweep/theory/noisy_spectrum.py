"""The spectrum of a Wishart teacher plus Wigner noise, as d → ∞."""

import numpy as np
from numpy.polynomial import Polynomial, legendre
from numpy.typing import NDArray
from scipy.optimize import brentq

from qsweep.model.losses import Array

Complex = NDArray[np.complex128]

# Gauss's rule in θ for x = cos θ, which smooths the square roots at the edges.
_ANGLES, _WEIGHTS = legendre.leggauss(96)
_NODES = np.sin(np.pi / 2 * _ANGLES)
_SPANS = np.pi / 2 * np.cos(np.pi / 2 * _ANGLES) * _WEIGHTS


class NoisySpectrum:
    """The law ρ of A* + √ξ·W. Its Stieltjes transform g solves x = ξg + κ*/(κ* − g) + 1/g."""

    def __init__(self, kappa_star: float, xi: float) -> None:
        self.kappa_star, self.xi = kappa_star, xi
        # The support is one interval or two, and ends where dx/dg = 0.
        g = Polynomial([0, 1])
        slope = (xi * g**2 - 1) * (kappa_star - g) ** 2 + kappa_star * g**2
        turns = np.array([root.real for root in slope.roots() if root.imag == 0])
        self.edges = np.sort(xi * turns + kappa_star / (kappa_star - turns) + 1 / turns)

    def transform(self, x: Array) -> Complex:
        """h + iπρ, inside the support."""
        kappa, xi = self.kappa_star, self.xi
        companions = np.zeros((*np.shape(x), 3, 3))
        companions[..., 1, 0] = companions[..., 2, 1] = 1
        companions[..., 0, 0] = kappa + x / xi
        companions[..., 0, 1] = (kappa - 1 - kappa * x) / xi
        companions[..., 0, 2] = kappa / xi
        roots = np.linalg.eigvals(companions).astype(complex)
        return np.take_along_axis(roots, roots.imag.argmax(axis=-1)[..., None], -1)[..., 0]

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

    def quantile(self, mass: float) -> float:
        """The point above which ρ has this mass."""
        if self.above(self.edges[0])[1].sum() <= mass:
            return float(self.edges[0])
        return float(brentq(lambda x: self.above(x)[1].sum() - mass, *self.edges[[0, -1]]))
