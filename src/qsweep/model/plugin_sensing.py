"""The sensing operator that calls a user's sensing plugin."""

import contextlib
import functools
import math
from typing import Self

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.errors import PluginError
from qsweep.model import plugin_draws, sensing_checks
from qsweep.model.sensing import Sensing
from qsweep.plugins import return_checks
from qsweep.plugins.plugin_registry import FAILURES, PluginUse

# The shape of one sample's measurements, for each plugin and dimension that has been used.
_SHAPES: dict[tuple[PluginUse, int], tuple[int, ...]] = {}
# `is_blind` examines all entries of a matrix up to this d. Beyond it, it examines three blocks of
# _BLOCK rows and columns, and the trace. Both are heuristics, which keep the test to about 0.1 s.
_WHOLE_TO, _BLOCK = 32, 6
# It draws samples that hold at most this many numbers.
_MOST_NUMBERS = 5e7


class PluginSensing(Sensing):
    """The sensing operator that calls a user's sensing plugin, and checks what it returns.

    The plugin is given only symmetric matrices, and the result of its adjoint is symmetrised.
    """

    takes_vectors = False

    def __init__(self, samples: Array, use: PluginUse, d: int) -> None:
        super().__init__(return_checks.read_only(samples), "gaussian")
        self.use, self.d, self._plugin = use, d, use.call()
        self.has_link, self.on_weights = "link" in use.traits, "measure_weights" in use.traits
        if (use, d) not in _SHAPES:
            _SHAPES[use, d] = self._ask_rows("measure", self.inputs, np.eye(d)).shape[1:]
        self.shape = _SHAPES[use, d]
        use.check_once(lambda: sensing_checks.check(use, self, d))

    def select(self, rows: np.ndarray | slice) -> Self:
        other = object.__new__(type(self))
        vars(other).update(
            vars(self), inputs=return_checks.read_only(self.inputs[rows]), _matrices=None
        )
        return other

    def _call(self, method: str, *given: Array) -> object:
        """Call the plugin's `method` with read-only views of the arrays `given`."""
        views = [x if x is self.inputs else return_checks.read_only(x) for x in given]
        try:
            return getattr(self._plugin, method)(*views)
        except FAILURES as error:
            raise self.use.blame(error) from error

    def _ask(self, method: str, what: str, shape: tuple[int, ...], *given: Array) -> Array:
        """Call the plugin's `method` with the arrays `given`, and return its result of this shape.

        `what` describes the expected result in the error for any other shape.
        """
        result = self._call(method, *given)
        if type(result) is np.ndarray and (result.shape, result.dtype) == (shape, float):
            return result
        return return_checks.shaped(self.use, result, f"{what} from {method}", shape, method)

    def _ask_rows(self, method: str, samples: Array, *given: Array) -> Array:
        """Call the plugin's `method`, which must return a number or an array for each sample."""
        what, result = f"n values, or n arrays, from {method}", self._call(method, samples, *given)
        array = return_checks.numbers(self.use, result, what, method)
        shape = len(samples), *(size or 1 for size in array.shape[1:])
        return return_checks.shaped(self.use, array, what, shape, method).copy()

    def _scores(self, method: str, given: Array) -> Array:
        """Return the measurements that the plugin's `method` takes of a matrix or of weights."""
        what, shape = "n arrays" if self.shape else "n values", (len(self.inputs), *self.shape)
        return self._ask(method, what, shape, self.inputs, given).copy()

    def measure(self, matrix: Array) -> Array:
        return self._scores("measure", (matrix + matrix.T) / 2)

    def adjoint(self, values: Array) -> Array:
        total = self._ask("adjoint", "a d × d matrix", (self.d, self.d), self.inputs, values)
        return (total + total.T) / (2 * len(values))

    def predict(self, weights: Array) -> Array:
        if not self.on_weights:
            return super().predict(weights)
        return self._scores("measure_weights", weights)

    def adjoint_product(self, rows: Array, values: Array) -> Array:
        if not self.on_weights:
            return super().adjoint_product(rows, values)
        given = self.inputs, values, rows
        return self._ask("adjoint_weights", "m × d numbers", rows.shape, *given) / len(values)

    def link(self, scores: Array) -> Array:
        return self._ask_rows("link", scores) if self.has_link else scores

    def link_adjoint(self, scores: Array, values: Array) -> Array:
        if not self.has_link:
            return values
        what = "an array shaped as the scores"
        return self._ask("link_adjoint", what, scores.shape, scores, values).copy()

    def visible(self, matrix: Array) -> Array | None:
        if "visible" not in self.use.traits:
            return None if is_blind(self.use, self.d) else matrix
        part = self._call("visible", matrix)
        return return_checks.numbers(self.use, part, "an array from visible", "visible").astype(
            float
        )

    def population_loss(self, difference: Array) -> float:
        if self.held_out:
            return self.held_out.loss(difference)
        return float(self._ask("population_loss", "a number", (), difference))


def _gradients(sensing: PluginSensing, indices: np.ndarray, count: int) -> Array:
    """Return the gradients in A of `count` random sums of outputs, each over its share of samples.

    A gradient is a row that holds its entries in the rows and columns `indices`, and its trace.
    """
    rng, identity = np.random.default_rng(0), np.eye(sensing.d)
    scores = sensing.predict(rng.standard_normal((2, sensing.d)))
    scores /= 2 * np.abs(scores).mean() or 1.0  # small, so that no link is saturated
    values = sensing.link_adjoint(scores, rng.standard_normal(sensing.link(scores).shape))
    traces, lower = values * sensing.measure(identity), np.tri(len(indices), dtype=bool)
    rows = []
    for share in np.split(np.arange(len(values)), count):
        part = sensing.select(share).adjoint_product(identity[indices], values[share])
        rows.append([*part[:, indices][lower], traces[share].sum() / len(share)])
    return np.array(rows)


@functools.lru_cache(maxsize=256)
def is_blind(use: PluginUse, d: int) -> bool:
    """Return whether a sensing plugin is found to miss part of a matrix, with any amount of data.

    It does if the samples' gradients span fewer dimensions than a symmetric matrix has. The number
    of samples grows until they span all, or until more samples add nothing. The answer is False if
    the plugin cannot draw as many samples as would tell.

    Args:
        use: The sensing plugin.
        d: The dimension.
    """
    blocks = np.add.outer([0, d // 2, d - _BLOCK], np.arange(_BLOCK)).ravel()
    indices = np.arange(d) if d <= _WHOLE_TO else blocks
    dimensions = math.comb(len(indices) + 1, 2) + (d > _WHOLE_TO)
    n = count = dimensions + 20
    enough, last_rank = max(15 * d * d, 40_000), 0  # to draw each entry of a matrix many times
    with contextlib.suppress(PluginError, np.linalg.LinAlgError), np.errstate(all="ignore"):
        while True:
            samples = plugin_draws.draw(use, np.random.default_rng(0), n, d)
            gradients = _gradients(PluginSensing(samples, use, d), indices, count)
            rank = int(np.linalg.matrix_rank(gradients, rtol=1e-10))
            # A rank of only a few may have failed to grow by chance.
            if rank < dimensions and (rank == last_rank >= 8 or n >= enough):
                return True
            if rank >= dimensions or 8 * samples.size > _MOST_NUMBERS:
                break
            n, last_rank = 8 * n, rank
    return False
