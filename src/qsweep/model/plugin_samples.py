"""Checked draws of teachers and of whole data sets from plugins."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep.model import array_checks, plugin_draws
from qsweep.plugins import return_checks
from qsweep.plugins.plugin_registry import PluginUse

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
