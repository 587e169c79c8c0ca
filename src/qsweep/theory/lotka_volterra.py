"""Gradient flow on the population loss for an orthonormal teacher: section B.4 of the paper.

From the student A(0) = I, the flow reduces to a Lotka–Volterra system in two eigenvalues.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep._util.python_values import plain, plain_arguments
from qsweep.theory.population import integrate


@dataclass(frozen=True)
class LotkaVolterra:
    """The two equations that gradient flow with infinite data obeys for an orthonormal teacher.

    The student starts at A = I. Its m* eigenvalues within the teacher's range share one value λ,
    called `signal`, which tends to 1. Its other d − m* eigenvalues share one value ε, called
    `rest`, which tends to 0. The two compete as species do in a Lotka–Volterra system.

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
        """Return the growth rates (d log λ/dt, d log ε/dt), by the paper's (B.1) and (B.2).

        Args:
            signal: λ, the student's eigenvalue within the teacher's range: a number or an array.
            rest: ε, its eigenvalue outside that range, in the same shape.
        """
        m, p = self.m_star, self.d - self.m_star
        deficit, eps = 1 - np.asarray(signal, dtype=float), np.asarray(rest, dtype=float)
        return np.array([(2 * m + 4) * deficit - 2 * p * eps, 2 * m * deficit - 2 * (2 + p) * eps])

    @plain_arguments
    def solve(self, times: ArrayLike) -> Array:
        """Integrate the system from λ = ε = 1, and return a row (λ, ε) for each of `times`.

        λ and ε are the student's eigenvalues within and outside the teacher's range.

        Args:
            times: Non-negative, increasing times.
        """
        return np.exp(integrate(lambda logs: self.growth(*np.exp(logs)), np.zeros(2), times))

    @plain_arguments
    def loss(self, signal: ArrayLike, rest: ArrayLike) -> Array:
        """Return the population loss of the student with the eigenvalues λ and ε.

        Args:
            signal: λ, the student's eigenvalue within the teacher's range: a number or an array.
            rest: ε, its eigenvalue outside that range, in the same shape.
        """
        m, p = self.m_star, self.d - self.m_star
        excess, eps = np.asarray(signal, dtype=float) - 1, np.asarray(rest, dtype=float)
        return m * excess**2 + p * eps**2 + (m * excess + p * eps) ** 2 / 2

    def fixed_points(self) -> Array:
        """Return the system's three fixed points: two unstable ones, and then the teacher.

        Each is a row (λ, ε) of the student's eigenvalues within and outside the teacher's range.
        """
        return np.array([[0, 0], [0, self.m_star / (2 + self.d - self.m_star)], [1, 0]], float)

    @plain_arguments
    def nullclines(self, signal: ArrayLike) -> Array:
        """Return two rows: for each λ, the ε at which dλ/dt = 0, and the ε at which dε/dt = 0.

        λ and ε are the student's eigenvalues within and outside the teacher's range.

        Args:
            signal: λ, a number or an array.
        """
        m, p = self.m_star, self.d - self.m_star
        deficit = 1 - np.asarray(signal, dtype=float)
        return np.array([(m + 2) / p * deficit, m / (2 + p) * deficit])

    @plain_arguments
    def early_rest(self, times: ArrayLike) -> Array:
        """Return the early-time approximation of ε, the eigenvalue outside the teacher's range.

        It is 1/(1 + 2(2 + d − m*)t), the paper's (B.3). It holds until the other eigenvalue, λ,
        starts to rise.

        Args:
            times: A time, or an array of them.
        """
        return 1 / (1 + 2 * (2 + self.d - self.m_star) * np.asarray(times, dtype=float))

    @plain_arguments
    def late_rest(self, times: ArrayLike) -> Array:
        """Return the late-time asymptote of ε, the eigenvalue outside the teacher's range.

        It is (m* + 2)/(4(d + 2)t), from the paper's (B.2) with the other eigenvalue, λ, on its
        nullcline.

        Args:
            times: A time, or an array of them.
        """
        return (self.m_star + 2) / (4 * (self.d + 2) * np.asarray(times, dtype=float))

    def dip_time(self) -> float:
        """Return roughly when λ, the eigenvalue within the teacher's range, is at its lowest.

        This is t₀ of the paper's (B.4).
        """
        m, p = self.m_star, self.d - self.m_star
        return p / (2 * (2 + m) * (2 + p))

    @plain_arguments
    def logistic_signal(self, times: ArrayLike) -> Array:
        """Return the logistic approximation of λ, the eigenvalue within the teacher's range.

        This is the paper's (B.5). It holds after `dip_time`, while λ climbs back towards 1.

        Args:
            times: A time, or an array of them.
        """
        since = np.asarray(times, dtype=float) - self.dip_time()
        return expit(logit((self.m_star + 2) / (self.d + 2)) + 2 * (self.m_star + 2) * since)

    def jump_time(self) -> float:
        """Return roughly how long λ, the eigenvalue within the teacher's range, takes to rebound.

        The time counts from λ's lowest point. This is t_J of the paper's (B.6), for d ≫ m*.
        """
        return math.log((self.d + 2) / (2 * (self.m_star + 2))) / (self.m_star + 2)
