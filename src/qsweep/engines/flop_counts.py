"""The counted cost of each kind of step, by which methods choose among them. It reads no clock."""

import functools
from typing import NamedTuple, Self

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.settings import Training
from qsweep.model.low_rank import most_rows
from qsweep.model.model_settings import Ensemble
from qsweep.model.sensing import CENTRED, RANK_ONE

FLOPS = 45e9  # a second, on the one core for which all costs are given
GPU_LAUNCH_SECONDS = 3e-3  # the least time that an iteration takes on a GPU, however small it is
_GPU_CONTEXT_BYTES = 1e9  # CUDA's own memory, with the workspace of its libraries

# Explicit steps are tried where an implicit one costs this many of their stages, and flops.
_LEAST_PRICE, _LEAST_FLOPS = 60, 2e9
_GRAM_STEPS_TO = 48  # the d up to which the Gram matrix of the entries stays in a cache
_CACHED_INPUTS = 4e6  # n·d, beyond which a pass over them reads the main memory
_DIRECTIONS_BYTES = 128e6  # or half the inputs' bytes, if that is more
_MOST_BYTES = 2e9  # of an implicit step's matrix, unless the inputs take more
_MOST_NUMPY_BYTES = 5e8  # of the arrays of an implicit step in NumPy


def has_few_units(ensemble: Ensemble, m: int | None = None, shaped: bool = False) -> bool:
    """Whether a product through the weights, at 4ndm flops, costs far less than one through A.

    `m` stands in for the ensemble's width, and `shaped` inputs have a covariance of their own.
    """
    isotropic = not (shaped or ensemble.covariance_exponent)
    able = ensemble.sensing == RANK_ONE or (ensemble.sensing == CENTRED and isotropic)
    return able and (m or ensemble.width) <= most_rows(ensemble.d)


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
        if self.few_units:
            return 2 * self.pass_flops(n)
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

    def pass_flops(self, n: Array | int) -> Array:
        """As many as take the time of a pass for few units, in single precision."""
        reading = np.where(n * self.d > _CACHED_INPUTS, 12, 0)
        return n * self.d * np.maximum(3.5 + 2.5 * self.few_units, reading) + 5e4

    def directions(self, n: int) -> int:
        """How many of them conjugate gradients keep, each with its image."""
        unknowns = self.few_units * self.d
        return min(unknowns, int(max(4 * n * self.d, _DIRECTIONS_BYTES)) // (16 * unknowns))

    def solving_passes(self, n: Array | int, products: Array | int) -> Array:
        """As many as take the time of a step's products, with their directions kept conjugate."""
        return products * (1 + 15 * products * self.few_units * self.d / self.pass_flops(n))

    def product_flops(self, n: Array) -> Array:
        """Of one of the flow's products."""
        return self.pass_flops(n) if self.few_units else self.stage_flops(n)

    def thin_bytes(self, n: int, copies: float) -> float:
        """As `copies_bytes` for few units: a run's start and end hold some matrices and a strip."""
        return 8.0 * self.d * (copies * n + 5 * self.d + min(n, 4096))

    def stages(self, time: Array | float) -> Array:
        """Products with the data, in steps that factor no matrix, up to this time."""
        if self.few_units:
            return 500 + 4 * self.d + 8 * np.power(time, 0.35) * self.d**0.5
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
        """A factored step's cost in products. 0 and ∞ stand for always and never."""
        flops = self.leap_flops(n)
        price = flops / self.product_flops(n)
        too_large = self.matrix_bytes(n) > np.maximum(_MOST_BYTES, self.kernel_bytes(n))
        if self.few_units:  # which have no other need of the kernels' arrays
            too_large = self.matrix_bytes(n) + self.kernel_bytes(n) > _MOST_BYTES
            return np.where(too_large, np.inf, price)
        never = too_large | (self.stages(horizon) < 5 * price)
        cheap = (price < _LEAST_PRICE) | (flops < _LEAST_FLOPS)
        return np.where(cheap & ~too_large, 0.0, np.where(never, np.inf, price))

    def numpy_leap_bytes(self, n: int, m: int) -> float:
        """The memory of an implicit step in NumPy for m units, or 0 if it is too large to take."""
        size = 8.0 * (4 * n * m * self.d + 6 * min(n, m * self.d) ** 2)
        size += 0 if self.few_units else 8.0 * n * self.d**2  # each sample's matrix
        return size if size <= _MOST_NUMPY_BYTES else 0.0

    def numpy_leap_price(self, n: int, m: int) -> float:
        """As `price`, for the losses, sensings and constraints that have no kernels."""
        if not self.numpy_leap_bytes(n, m):
            return np.inf
        rows, weights = min(n, m * self.d), m * self.d
        flops = 2 * n * weights * (self.d + 2 * rows) + 30 * (rows**3 + self.d**3) + 5e7
        return float(flops / self.product_flops(np.array(n, float)))

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def always_leaps(self, n: int) -> bool:
        """Whatever the horizon."""
        return not self.leap_price(np.array(n, float), 1.0)

    def price(self, n: int, horizon: float) -> float:
        """`leap_price` for one run."""
        return 0.0 if self.always_leaps(n) else float(self.leap_price(np.array(n, float), horizon))


def typical_rate(ensemble: Ensemble, training: Training) -> float:
    rate = training.learning_rate
    if not isinstance(rate, str):
        return rate
    if ensemble.operator.zero_mean:  # about what `auto` chooses
        return 1 / (40 + 8 * ensemble.d / ensemble.rank)
    return 1 / (ensemble.d * (4 + 6 / ensemble.rank**0.5))


def typical_horizon(ensemble: Ensemble, training: Training) -> float:
    rate = typical_rate(ensemble, training)
    return training.steps(ensemble.d, rate) * rate


def gpu_bytes(ensemble: Ensemble, n: int) -> float:
    """The samples in both precisions, two strips of products, and the method's matrices."""
    entries, side = n * ensemble.columns, max(ensemble.d, ensemble.width)
    return (
        _GPU_CONTEXT_BYTES + 10.0 * entries + 16 * min(entries, 2**27) + 8 * 60 * side * ensemble.d
    )
