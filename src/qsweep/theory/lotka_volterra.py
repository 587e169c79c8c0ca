"""The population flow for an orthonormal teacher, from A(0) = I: section B.4 of the paper."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit

from qsweep._util.array_types import Array
from qsweep._util.coercion import plain, plain_arguments
from qsweep._util.errors import QsweepError
from qsweep.theory.population import integrate


@dataclass(frozen=True)
class LotkaVolterra:
    """Competition between the m* informative eigenvalues λ and the d − m* others, ε.

    Args:
        d: The input dimension.
        m_star: The teacher's width m*, from 1 to d − 1.
    """

    d: int
    m_star: int

    def __post_init__(self) -> None:
        vars(self).update(plain(vars(self)))
        if not 0 < self.m_star < self.d:
            raise QsweepError(f"need 0 < m_star < d (got d = {self.d}, m_star = {self.m_star})")

    @plain_arguments
    def growth(self, signal: ArrayLike, rest: ArrayLike) -> Array:
        """(d log λ/dt, d log ε/dt) at λ = `signal`, ε = `rest`: (B.1) and (B.2).

        Args:
            signal: λ, a number or an array.
            rest: ε, of the same shape.
        """
        m, p = self.m_star, self.d - self.m_star
        lack, eps = 1 - np.asarray(signal, dtype=float), np.asarray(rest, dtype=float)
        return np.array([(2 * m + 4) * lack - 2 * p * eps, 2 * m * lack - 2 * (2 + p) * eps])

    @plain_arguments
    def solve(self, times: ArrayLike) -> Array:
        """Rows (λ, ε) at each time, from (1, 1).

        Args:
            times: Non-negative, increasing times.
        """
        return np.exp(integrate(lambda logs: self.growth(*np.exp(logs)), np.zeros(2), times))

    @plain_arguments
    def loss(self, signal: ArrayLike, rest: ArrayLike) -> Array:
        """The population loss at (λ, ε).

        Args:
            signal: λ, a number or an array.
            rest: ε, of the same shape.
        """
        m, p = self.m_star, self.d - self.m_star
        excess, eps = np.asarray(signal, dtype=float) - 1, np.asarray(rest, dtype=float)
        return m * excess**2 + p * eps**2 + (m * excess + p * eps) ** 2 / 2

    def fixed_points(self) -> Array:
        """Rows (λ, ε): two unstable points, then the teacher."""
        return np.array([[0, 0], [0, self.m_star / (2 + self.d - self.m_star)], [1, 0]], float)

    @plain_arguments
    def nullclines(self, signal: ArrayLike) -> Array:
        """The ε at which λ is stationary, and the ε at which ε is, for each λ.

        Args:
            signal: λ, a number or an array.
        """
        m, p = self.m_star, self.d - self.m_star
        lack = 1 - np.asarray(signal, dtype=float)
        return np.array([(m + 2) / p * lack, m / (2 + p) * lack])

    @plain_arguments
    def early_rest(self, times: ArrayLike) -> Array:
        """ε by (B.3), which holds until λ turns round.

        Args:
            times: A time, or an array of them.
        """
        return 1 / (1 + 2 * (2 + self.d - self.m_star) * np.asarray(times, dtype=float))

    @plain_arguments
    def late_rest(self, times: ArrayLike) -> Array:
        """ε → (m* + 2)/(4(d + 2)t), from (B.2) with λ on its nullcline.

        Args:
            times: A time, or an array of them.
        """
        return (self.m_star + 2) / (4 * (self.d + 2) * np.asarray(times, dtype=float))

    def dip_time(self) -> float:
        """t₀ of (B.4): roughly when λ is lowest."""
        m, p = self.m_star, self.d - self.m_star
        return p / (2 * (2 + m) * (2 + p))

    @plain_arguments
    def logistic_signal(self, times: ArrayLike) -> Array:
        """λ by (B.5), for times after t₀.

        Args:
            times: A time, or an array of them.
        """
        since = np.asarray(times, dtype=float) - self.dip_time()
        return expit(logit((self.m_star + 2) / (self.d + 2)) + 2 * (self.m_star + 2) * since)

    def jump_time(self) -> float:
        """t_J of (B.6): roughly how long λ takes to climb back, for d ≫ m*."""
        return math.log((self.d + 2) / (2 * (self.m_star + 2))) / (self.m_star + 2)
