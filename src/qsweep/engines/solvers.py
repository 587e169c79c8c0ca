"""The counted cost of each kind of step, by which methods choose among them. It reads no clock."""

import functools
from typing import NamedTuple, Self

import numpy as np

from qsweep.model.losses import Array
from qsweep.model.sensing import RANK_ONE
from qsweep.model.settings import Ensemble

# Explicit steps are tried where an implicit one costs this many of their stages, and flops.
_LEAST_PRICE, _LEAST_FLOPS = 60, 2e9
_GRAM_STEPS_TO = 48  # the d up to which the Gram matrix of the entries stays in a cache
_FEW_FROM = 64  # below this d, kernels that form G beat the calls of NumPy
MANY_INPUTS = 2e5  # n·d, up to which they do so in exact steps
_MOST_BYTES = 2e9  # of an implicit step's matrix, unless the inputs take more


def has_few_units(ensemble: Ensemble) -> bool:
    """Whether a product through the weights, at 4ndm flops, costs far less than one through A."""
    return ensemble.sensing == RANK_ONE and ensemble.d >= max(_FEW_FROM, 16 * ensemble.width)


class Size(NamedTuple):
    """What the cost of a step depends on, besides n."""

    d: int
    dense: bool  # each sample is a whole matrix
    zero_mean: bool
    blind: bool  # no amount of data sees every entry of A
    few_units: int = 0  # their number, if products go through the weights and form no G

    @classmethod
    def of(cls, ensemble: Ensemble) -> Self:
        kind, few = ensemble.operator, ensemble.width * has_few_units(ensemble)
        return cls(ensemble.d, kind.dense, kind.zero_mean, bool(ensemble.blind_spot()), few)

    @property
    def sharpness(self) -> float:
        """About that of a teacher of the usual scale."""
        return 60.0 if self.zero_mean else 4.0 * self.d

    def unknowns(self, n: Array) -> Array:
        """The size of the system that an implicit step solves."""
        return n if self.blind else np.minimum(n, self.d * (self.d + 1) / 2)

    def sample_step_flops(self, n: Array | int, m: int) -> Array | float:
        """Of an exact step that goes through the samples."""
        return 4.0 * n * self.d * (3 * self.d if self.dense else max(min(m, self.d), 4))

    @property
    def entry_step_flops(self) -> float:
        """As many as take the time of one that reads their Gram matrix instead."""
        return 2 * (self.d * (self.d + 1)) ** 2 + 12e3

    def steps_by_entry(self, n: Array | int, m: int) -> np.ndarray | bool:
        possible = (self.d <= _GRAM_STEPS_TO) & (2 * n >= self.d * (self.d + 1))
        return possible & (self.entry_step_flops < self.sample_step_flops(n, m))

    def leap_flops(self, n: Array) -> Array:
        d, k = self.d, self.unknowns(n)
        forming = 2 * k * k * d + 24 * n * d * d
        if self.dense:
            forming = k * k * d * d / 2 + 6 * n * d**3
        return k**3 / 3 + 24 * k * k + 72 * d**3 + np.where(k == n, forming, 0)

    def stage_flops(self, n: Array) -> Array:
        """Single precision counts half. With dense samples, the time goes into reading them."""
        return (10 if self.dense else 1) * n * self.d**2 + 8 * self.d**3 + 5e6

    def explicit_flops(self, n: Array) -> Array:
        """Of a stage of the flow. With few units, the time goes into reading the inputs twice."""
        if not self.few_units:
            return self.stage_flops(n)
        return n * self.d * (30 + 4 * self.few_units) + 10 * self.d**2 + 2e6

    def stages(self, time: Array | float) -> Array:
        """Of explicit steps up to this time."""
        return 400 + 9 * np.sqrt(time * self.sharpness)

    def copies_bytes(self, n: Array | int, copies: float) -> Array:
        """Of the inputs, with room for the matrices of a method."""
        columns = self.d * (self.d + 1) / 2 if self.dense else self.d
        return np.asarray(8 * (copies * n * columns + 60 * self.d**2))

    def kernel_bytes(self, n: Array | int) -> Array:
        return self.copies_bytes(n, 2 if self.dense else 9)

    def matrix_bytes(self, n: Array) -> Array:
        k = self.unknowns(n / 1.15)
        return 8 * np.where(k >= n / 1.15, n * n, 5 * k * k + 3072 * k)

    def leap_price(self, n: Array, horizon: float) -> Array:
        """An implicit step's cost in explicit stages. 0 and ∞ stand for always and never."""
        flops = self.leap_flops(n)
        price = flops / self.explicit_flops(n)
        too_large = self.matrix_bytes(n) > np.maximum(_MOST_BYTES, self.kernel_bytes(n))
        never = too_large | (self.stages(horizon) < 5 * price)
        cheap = (price < _LEAST_PRICE) | ((flops < _LEAST_FLOPS) & (not self.few_units))
        return np.where(cheap & ~too_large, 0.0, np.where(never, np.inf, price))

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def always_leaps(self, n: int) -> bool:
        """Whatever the horizon."""
        return not self.leap_price(np.array(n, float), 1.0)

    def price(self, n: int, horizon: float) -> float:
        """`leap_price` for one run."""
        return 0.0 if self.always_leaps(n) else float(self.leap_price(np.array(n, float), horizon))
