"""Estimates of the flops and memory that each kind of training step needs.

Solvers use these estimates to choose between kinds of step, and the planner of a sweep uses them to
predict costs. Nothing here reads a clock, so results do not depend on the machine's load. Work that
is bound by memory is given in "equivalent flops": the number of flops that take the same time.
Coefficients that are not plain operation counts are heuristics.

A "leap" is a long step along the gradient flow that stands in for many descent steps. In the names
here it means an implicit step that factors a matrix. A "product" applies the sensing operator and
its adjoint once, and so reads all n samples.
"""

import functools
from typing import NamedTuple, Self

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.settings import Training
from qsweep.model.low_rank import most_rows
from qsweep.model.model_settings import Ensemble
from qsweep.model.sensing import CENTRED, RANK_ONE

FLOPS = 45e9  # the nominal flops per second of one CPU core, which turns counts into times
# These two are estimates, which have not been measured on a GPU (see docs/guides/gpu.md).
GPU_LAUNCH_SECONDS = 3e-3  # the least time that an iteration takes on a GPU, however small it is
_GPU_CONTEXT_BYTES = 1e9  # CUDA's own memory, with the workspace of its libraries

# The gradient flow starts with explicit steps only if one implicit step costs at least _LEAST_PRICE
# products and at least _LEAST_FLOPS flops. Both are heuristics: lower values send more runs to
# explicit steps, which are cheap at first and costly once the flow is stiff.
_LEAST_PRICE, _LEAST_FLOPS = 60, 2e9
# Descent may step through the Gram matrix of the samples' entries up to this d. That matrix has
# (d(d+1)/2)² numbers, or 11 MB at d = 48, and is fast only while it stays in the CPU's cache.
_GRAM_STEPS_TO = 48
# Inputs of more than this many numbers (n·d) are assumed not to fit in the CPU's cache.
_CACHED_INPUTS = 4e6
# The three limits below are heuristics, which trade memory against the speed of a stiff flow.
# Conjugate gradients keep their search directions in this much memory, or in half as much as the
# inputs take if that is more.
_DIRECTIONS_BYTES = 128e6
# The matrix of a compiled implicit step may take this much memory, or as much as the compiled
# solvers' other arrays take if that is more.
_MOST_BYTES = 2e9
# The arrays of an implicit step in NumPy may take this much memory.
_MOST_NUMPY_BYTES = 5e8


# An implicit step has an unknown for each entry of A once n is this multiple of d(d+1)/2.
# With fewer samples, the Gram matrix is ill-conditioned and the saving is small. It is a heuristic.
BY_ENTRY_FROM = 1.15


def has_few_units(ensemble: Ensemble, m: int | None = None, has_covariance: bool = False) -> bool:
    """Return whether the student is narrow enough to be trained without any d × d matrix.

    A product with the data through the m × d weights costs 4ndm flops. That is far less than a
    product through A = WᵀW if d ≥ 64 and m ≤ d/16. The sensing must also be `rank-one`, or
    `centred` with isotropic inputs.

    Args:
        ensemble: The model.
        m: The student's width, if it is not the model's.
        has_covariance: Whether the instance's inputs have a covariance of their own.
    """
    isotropic = not (has_covariance or ensemble.covariance_exponent)
    supported = ensemble.sensing == RANK_ONE or (ensemble.sensing == CENTRED and isotropic)
    return supported and (m or ensemble.width) <= most_rows(ensemble.d)


class StepCosts(NamedTuple):
    """The features of a model that set the cost of a training step, with formulas for that cost.

    The methods take the number of samples n as an argument, and most accept an array of such
    numbers. Where they take m, it is the student's number of hidden units.
    """

    d: int
    dense: bool  # each sample is a whole symmetric matrix, as under `goe` sensing
    zero_mean: bool  # the samples' matrices have mean zero, as under `centred` and `goe` sensing
    blind: bool  # no amount of data determines every entry of the student A
    few_units: int = 0  # the student's width if products go through its weights, and else 0

    @classmethod
    def of(cls, ensemble: Ensemble) -> Self:
        """Return the `StepCosts` of a model."""
        operator, few_units = ensemble.operator, ensemble.width * has_few_units(ensemble)
        return cls(
            ensemble.d, operator.dense, operator.zero_mean, bool(ensemble.blind_spot()), few_units
        )

    @property
    def sharpness(self) -> float:
        """A rough value of the Hessian's top eigenvalue at a teacher of the usual scale."""
        return 60.0 if self.zero_mean else 4.0 * self.d

    def unknowns(self, n: Array) -> Array:
        """Return the number of unknowns in the linear system that an implicit step solves.

        The system has one unknown for each sample or, if that is fewer and the data can determine
        them all, one for each of the d(d+1)/2 distinct entries of the student.
        """
        return n if self.blind else np.minimum(n, self.d * (self.d + 1) / 2)

    def sample_step_flops(self, n: Array | int, m: int) -> Array | float:
        """Return the flops of one gradient-descent step that reads all n samples."""
        if self.few_units:
            return 2 * self.pass_flops(n)
        return 4.0 * n * self.d * (3 * self.d if self.dense else max(min(m, self.d), 4))

    @property
    def entry_step_flops(self) -> float:
        """The cost of one descent step through the Gram matrix, in equivalent flops.

        Such a step reads the Gram matrix of the samples' d(d+1)/2 entries in place of the samples,
        so its cost does not depend on n.
        """
        return 2 * (self.d * (self.d + 1)) ** 2 + 12e3

    def steps_by_entry(self, n: Array | int, m: int) -> np.ndarray | bool:
        """Return whether descent should step through the Gram matrix of the samples' entries.

        It should if that matrix fits in the cache, n is at least d(d+1)/2, and such a step costs
        less than one that reads the samples.
        """
        possible = (self.d <= _GRAM_STEPS_TO) & (2 * n >= self.d * (self.d + 1))
        return possible & (self.entry_step_flops < self.sample_step_flops(n, m))

    def leap_flops(self, n: Array) -> Array:
        """Return the flops of one compiled implicit step: forming, factoring and solving."""
        d, k = self.d, self.unknowns(n)
        forming = 2 * k * k * d + 24 * n * d * d
        if self.dense:
            forming = k * k * d * d / 2 + 6 * n * d**3
        return k**3 / 3 + 24 * k * k + 72 * d**3 + np.where(k == n, forming, 0)

    def stage_flops(self, n: Array) -> Array:
        """Return the equivalent flops of one stage of an explicit step, which is one product.

        The product is in single precision, so its 2nd² flops count half. If each sample is a whole
        matrix, the time goes into reading the samples.
        """
        return (10 if self.dense else 1) * n * self.d**2 + 8 * self.d**3 + 5e6

    def pass_flops(self, n: Array | int) -> Array:
        """Return the equivalent flops of one float32 pass over the inputs for few units."""
        reading = np.where(n * self.d > _CACHED_INPUTS, 12, 0)
        return n * self.d * np.maximum(3.5 + 2.5 * self.few_units, reading) + 5e4

    def directions(self, n: int) -> int:
        """Return how many search directions conjugate gradients have the memory to keep.

        Each direction has m·d numbers, and is stored beside its product with the system's matrix.
        """
        unknowns = self.few_units * self.d
        return min(unknowns, int(max(4 * n * self.d, _DIRECTIONS_BYTES)) // (16 * unknowns))

    def solving_passes(self, n: Array | int, products: Array | int) -> Array:
        """Return the cost of one conjugate-gradient step of the flow, in passes over the inputs.

        The step takes `products` Hessian products of one pass each. Keeping each new search
        direction conjugate to the earlier ones adds a cost that is quadratic in that number.
        """
        return products * (1 + 15 * products * self.few_units * self.d / self.pass_flops(n))

    def product_flops(self, n: Array) -> Array:
        """Return the equivalent flops of one product with the data in a matrix-free flow step."""
        return self.pass_flops(n) if self.few_units else self.stage_flops(n)

    def thin_bytes(self, n: int, copies: float) -> float:
        """Return the memory of a run with few units that holds `copies` copies of its inputs.

        The estimate includes five d × d matrices and a block of up to 4,096 samples, which the run
        needs at its start and its end.
        """
        return 8.0 * self.d * (copies * n + 5 * self.d + min(n, 4096))

    def stages(self, time: Array | float) -> Array:
        """Return about how many products with the data the flow needs to reach `time`.

        The estimate is for steps that factor no matrix: conjugate-gradient steps for few units, and
        explicit Chebyshev steps otherwise.
        """
        if self.few_units:
            return 500 + 4 * self.d + 8 * np.power(time, 0.35) * self.d**0.5
        return 400 + 9 * np.sqrt(time * self.sharpness)

    def copies_bytes(self, n: Array | int, copies: float) -> Array:
        """Return the memory of `copies` copies of the inputs, plus a solver's d × d matrices."""
        columns = self.d * (self.d + 1) / 2 if self.dense else self.d
        return np.asarray(8 * (copies * n * columns + 60 * self.d**2))

    def kernel_bytes(self, n: Array | int) -> Array:
        """Return the memory of the compiled solvers' arrays, without an implicit step's matrix."""
        return self.copies_bytes(n, 2 if self.dense else 9)

    def matrix_bytes(self, n: Array) -> Array:
        """Return the memory of the linear system that a compiled implicit step factors."""
        k = self.unknowns(n / BY_ENTRY_FROM)
        return 8 * np.where(k >= n / BY_ENTRY_FROM, n * n, 5 * k * k + 3072 * k)

    def implicit_step_cost(self, n: Array, horizon: float) -> Array:
        """Return the cost of one compiled implicit step, as a number of products with the data.

        The flow turns to implicit steps once its matrix-free steps cost more than this. A price of
        0 means that it takes implicit steps from the start. A price of ∞ means that it never does:
        their matrix is too large, or they cannot pay off before `horizon`, the time at which the
        run's budget ends.
        """
        flops = self.leap_flops(n)
        price = flops / self.product_flops(n)
        too_large = self.matrix_bytes(n) > np.maximum(_MOST_BYTES, self.kernel_bytes(n))
        if self.few_units:  # the compiled solvers' arrays count too, since nothing else needs them
            too_large = self.matrix_bytes(n) + self.kernel_bytes(n) > _MOST_BYTES
            return np.where(too_large, np.inf, price)
        never = too_large | (self.stages(horizon) < 5 * price)
        cheap = (price < _LEAST_PRICE) | (flops < _LEAST_FLOPS)
        return np.where(cheap & ~too_large, 0.0, np.where(never, np.inf, price))

    def numpy_leap_bytes(self, n: int, m: int) -> float:
        """Return the memory of an implicit step in NumPy, or 0 if that is over the limit."""
        size = 8.0 * (4 * n * m * self.d + 6 * min(n, m * self.d) ** 2)
        size += 0 if self.few_units else 8.0 * n * self.d**2  # each sample's matrix
        return size if size <= _MOST_NUMPY_BYTES else 0.0

    def numpy_implicit_step_cost(self, n: int, m: int) -> float:
        """Return the cost of one implicit step in NumPy, as a number of products with the data.

        Such steps serve the losses, sensings and constraints that have no kernels. The cost is ∞ if
        the step needs too much memory.
        """
        if not self.numpy_leap_bytes(n, m):
            return np.inf
        rows, weights = min(n, m * self.d), m * self.d
        flops = 2 * n * weights * (self.d + 2 * rows) + 30 * (rows**3 + self.d**3) + 5e7
        return float(flops / self.product_flops(np.array(n, float)))

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def always_leaps(self, n: int) -> bool:
        """Return whether implicit steps are so cheap that the flow takes them from the start.

        The answer does not depend on the run's budget, so it can be cached.
        """
        return not self.implicit_step_cost(np.array(n, float), 1.0)

    def price(self, n: int, horizon: float) -> float:
        """Return the cost of one compiled implicit step in products, for a single sample size.

        This is `implicit_step_cost` as a float, which is 0 if the flow always takes implicit
        steps and ∞ if it never does before the time `horizon`.
        """
        return (
            0.0
            if self.always_leaps(n)
            else float(self.implicit_step_cost(np.array(n, float), horizon))
        )


def typical_rate(ensemble: Ensemble, training: Training) -> float:
    """Return the learning rate of the settings or, for `auto`, a guess at it that needs no data."""
    rate = training.learning_rate
    if not isinstance(rate, str):
        return rate
    if ensemble.operator.zero_mean:  # about what `auto` chooses
        return 1 / (40 + 8 * ensemble.d / ensemble.rank)
    return 1 / (ensemble.d * (4 + 6 / ensemble.rank**0.5))


def typical_horizon(ensemble: Ensemble, training: Training) -> float:
    """Return the time, learning rate × steps, at which a typical run's budget ends."""
    rate = typical_rate(ensemble, training)
    return training.steps(ensemble.d, rate) * rate


def gpu_bytes(ensemble: Ensemble, n: int) -> float:
    """Return the estimated GPU memory of one run with n samples.

    It counts CUDA's own memory, the samples in float64 and in float16, two blocks of intermediate
    products, and the solver's matrices.
    """
    entries, side = n * ensemble.columns, max(ensemble.d, ensemble.width)
    return (
        _GPU_CONTEXT_BYTES + 10.0 * entries + 16 * min(entries, 2**27) + 8 * 60 * side * ensemble.d
    )
