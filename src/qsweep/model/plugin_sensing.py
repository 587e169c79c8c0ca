"""Checked draws of teachers and samples from plugins, and the operator for a sensing plugin."""

import math
from collections.abc import Callable
from typing import Self

import numpy as np
from numpy.random import Generator

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep.model import array_checks, plugin_draws
from qsweep.model.sensing import Sensing
from qsweep.plugins import return_checks
from qsweep.plugins.plugin_registry import FAILURES, PluginUse

# From this many samples on, equal data sets from different seeds are taken to be no coincidence.
_ENOUGH_TO_DIFFER = 64


def seeded(
    use: PluginUse, draw: Callable[[Generator], Array], stream: Callable[[], Generator]
) -> Array:
    """Return what a plugin draws from a random stream, checking that the draw is reproducible.

    On the first use with these arguments, the draw is made twice, and differing results are an
    error.

    Args:
        use: The plugin.
        draw: A function that calls the plugin with a generator.
        stream: A function that returns a new generator, always in the same state.
    """
    drawn = draw(stream())

    def draws_the_same() -> None:
        if not np.allclose(draw(stream()), drawn, rtol=0, atol=1e-6 * np.abs(drawn).max()):
            raise use.fault(
                "gives another result each time, so no run could be repeated; take all its "
                "randomness from its argument rng, and none from np.random"
            )

    use.check_once(draws_the_same, "repeats")
    return drawn


def teacher(use: PluginUse, stream: Callable[[], Generator], d: int, m_star: int) -> Array:
    """Return the d × d teacher A* that a plugin draws, checked to be positive semidefinite.

    `stream` returns a new generator, always in the same state.
    """

    def draw(rng: Generator) -> Array:
        return return_checks.finite(use, use.call(rng, d, m_star), "A*, d × d", (d, d))

    matrix = seeded(use, draw, stream)
    try:
        return array_checks.checked_psd("A*", matrix, d)[0]
    except QsweepError as error:
        raise use.fault(f"is no teacher: {error}") from None


def samples(use: PluginUse, stream: Callable[[], Generator], n: int, d: int) -> Array:
    """Return a whole data set of n samples, from one call of an inputs or sensing plugin.

    `stream` returns a new generator, always in the same state. A plugin that ignores its generator,
    or has another source of randomness, raises an error.
    """
    drawn = seeded(use, lambda rng: plugin_draws.draw(use, rng, n, d), stream)

    def follows_its_rng() -> None:
        others = (plugin_draws.draw(use, np.random.default_rng(seed), n, d) for seed in (0, 1))
        if all(np.array_equal(drawn, other) for other in others):
            raise use.fault("gave the same rows twice; it must draw independent ones, from its rng")

    if n >= _ENOUGH_TO_DIFFER:
        use.check_once(follows_its_rng, "varies")
    return drawn


class PluginSensing(Sensing):
    """The sensing operator that calls a user's sensing plugin, and checks what it returns.

    The plugin is given only symmetric matrices, and the result of its adjoint is symmetrised.
    """

    takes_vectors = False

    def __init__(self, samples: Array, use: PluginUse, d: int) -> None:
        super().__init__(return_checks.read_only(samples), "gaussian")
        self._use, self._d, self._plugin = use, d, use.call()
        use.check_once(self._check)

    def select(self, rows: np.ndarray | slice) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), inputs=self.inputs[rows], _matrices=None)
        return other

    def _ask(self, method: str, what: str, shape: tuple[int, ...], *given: Array) -> Array:
        """Call the plugin's `method` with the arrays `given`, and return its result of this shape.

        `what` describes the expected result in the error for any other shape.
        """
        try:
            result = getattr(self._plugin, method)(*given)
        except FAILURES as error:
            raise self._use.blame(error) from error
        return return_checks.shaped(self._use, result, f"{what} from {method}", shape)

    def measure(self, matrix: Array) -> Array:
        shape, symmetric = (len(self.inputs),), (matrix + matrix.T) / 2
        return self._ask("measure", "n values", shape, self.inputs, symmetric).copy()

    def adjoint(self, values: Array) -> Array:
        shape, given = (self._d, self._d), return_checks.read_only(values)
        total = self._ask("adjoint", "a d × d matrix", shape, self.inputs, given)
        return (total + total.T) / (2 * len(values))

    def population_loss(self, difference: Array) -> float:
        if self.held_out:
            return self.held_out.loss(difference)
        return float(
            self._ask("population_loss", "a number", (), return_checks.read_only(difference))
        )

    def _check(self) -> None:
        """Test the plugin on random matrices, and raise a PluginError if it is inconsistent.

        `measure` must be finite and linear, and `adjoint` must be its adjoint. A `population_loss`,
        if there is one, must be positive and quadratic.
        """
        rng, n, fault = np.random.default_rng(0), len(self.inputs), self._use.fault
        one, other = (m + m.T for m in rng.standard_normal((2, self._d, self._d)))
        values, measured = rng.standard_normal(n), self.measure(one)
        if not np.isfinite(measured).all():
            raise fault("returned NaN or infinite values from measure")
        tolerance = 1e-5 * np.linalg.norm(measured)
        if (
            np.linalg.norm(self.measure(one - 2 * other) + 2 * self.measure(other) - measured)
            > tolerance
        ):
            raise fault("must measure linearly, as tr(M·matrix), and does not")
        for weights in (values, np.abs(values) * np.sign(measured)):
            wanted, found = weights @ measured, n * np.vdot(self.adjoint(weights), one)
            if not abs(found - wanted) <= tolerance * np.linalg.norm(weights):
                raise fault(
                    f"has an adjoint that does not match its measure: Σ value·measure(A) is "
                    f"{wanted:.6g}, and tr(adjoint(values)·A) is {found:.6g}. It must be "
                    "Σ value·M, with no 1/n, and repeated samples must add up"
                )
        if "population_loss" in self._use.traits:
            size, twice = self.population_loss(one), self.population_loss(-2 * one)
            if not (0 < size < math.inf and math.isclose(twice, 4 * size, rel_tol=1e-5)):
                raise fault("must have a population_loss that is positive, and quadratic in A − A*")
