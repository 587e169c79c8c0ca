"""Sensing operators: how each sample measures a symmetric matrix.

Sample k measures A as tr(M_k·A). The methods ask for nothing else of the data.
"""

import reprlib
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from qsweep.errors import QsweepError
from qsweep.model import losses
from qsweep.model.losses import Array
from qsweep.plugins import load

RANK_ONE = "rank-one"
# Each operator's class, as module:name.
OPERATORS = {
    RANK_ONE: "qsweep.model.sensing:RankOne",
}


class Sensing(ABC):
    """The operator of some inputs, with population losses taken under their `distribution`."""

    # Its compiled twin, as module:name; see `engines.sensing.interface`.
    compiled: ClassVar[str]

    def __init__(self, inputs: Array, distribution: str) -> None:
        self.inputs, self.distribution = inputs, distribution

    @abstractmethod
    def measure(self, matrix: Array) -> Array:
        """tr(M_k·matrix) for each sample. The matrix need not be symmetric."""

    @abstractmethod
    def adjoint(self, values: Array) -> Array:
        """(1/n) Σ values_k·M_k."""

    @abstractmethod
    def population_loss(self, difference: Array) -> float:
        """½·E tr(M·difference)², over fresh samples."""

    def curvature(self, measured: Array) -> Array | None:
        """A C with (2/n) Σ tr(M_k·WᵀΔ)² ≤ tr(ΔCΔᵀ) wherever WᵀW measures so, if one is known."""
        return None

    def entries(self, samples: slice) -> Array | None:
        """The lower triangles of these M_k, as rows. They let the flow's cost not grow with n."""
        return None


class RankOne(Sensing):
    """M = xxᵀ."""

    compiled = "qsweep.engines.sensing.rank_one:RankOne"

    def measure(self, matrix: Array) -> Array:
        return losses.quadratic_forms(self.inputs, matrix)

    def adjoint(self, values: Array) -> Array:
        return (self.inputs.T * (values / len(values))) @ self.inputs

    def population_loss(self, difference: Array) -> float:
        return losses.population_loss(difference, self.distribution)

    def curvature(self, measured: Array) -> Array:
        """By Cauchy–Schwarz, which is tight for a student of rank one."""
        return self.adjoint(2 * measured)

    def entries(self, samples: slice) -> Array:
        rows, columns = np.tril_indices(self.inputs.shape[1])
        return self.inputs[samples][:, rows] * self.inputs[samples][:, columns]


def operator(name: object) -> type[Sensing]:
    if not isinstance(name, str) or name not in OPERATORS:
        choices = ", ".join(OPERATORS)
        raise QsweepError(f"sensing must be one of {choices} (got {reprlib.repr(name)})")
    return load(OPERATORS[name])
