"""Drawing samples from a user's input law or sensing.

A piece may draw something once for a whole data set, such as the subspace in which its inputs lie.
So one call gives all of a seed's samples. Online steps need more than one call can hold, and each
of their calls repeats the draws that the piece makes once.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator

from qsweep._util.array_types import Array
from qsweep._util.errors import PluginError
from qsweep.plugins import return_checks
from qsweep.plugins.plugin_registry import PluginUse

_BLOCK = 256  # online samples are drawn in multiples of this, which suits rows that come in blocks


def _call(use: PluginUse, rng: Generator, n: int, d: int) -> Any:
    if use.kind == "inputs":
        return use.call(rng, n, d)
    with use.blamed():
        return use.call().draw(rng, n, d)


def draw(use: PluginUse, rng: Generator, n: int, d: int) -> Array:
    """n samples from one call of a piece.

    Args:
        use: An input law or a sensing.
        rng: The generator that it is given.
        n: The number of samples.
        d: The dimension.
    """
    if use.kind == "inputs":
        return return_checks.finite(use, _call(use, rng, n, d), "n × d inputs", (n, d))
    drawn: Any = return_checks.numbers(use, _call(use, rng, n, d), "samples").copy()
    if drawn.shape[:1] != (n,) or not np.isfinite(drawn).all():
        raise use.fault(f"must draw n finite rows, and for n = {n} drew the shape {drawn.shape}")
    return drawn


class _Tapped(Generator):
    """A generator that hands each call of a method to `handle`, with the call's number."""

    def __init__(self, rng: Generator, handle: Callable[[int, str, Callable[..., Any]], Any]):
        super().__init__(rng.bit_generator)
        self._handle, self._calls = handle, 0

    def __getattribute__(self, name: str) -> Any:
        found = super().__getattribute__(name)
        if name.startswith("_") or not callable(found):
            return found

        def method(*values: Any, **options: Any) -> Any:
            self._calls += 1
            return self._handle(self._calls, name, lambda g: getattr(g, name)(*values, **options))

        return method


def _states_before_draws(
    use: PluginUse, rng: Generator, n: int, d: int
) -> dict[tuple[int, str], Any]:
    """The generator's state before each call of it that draws anything, by number and method."""
    states = {}

    def note(number: int, name: str, call: Callable[[Generator], Any]) -> Any:
        before, drawn = rng.bit_generator.state, call(rng)
        if rng.bit_generator.state != before:
            states[number, name] = before
        return drawn

    with contextlib.suppress(PluginError), np.errstate(all="ignore"):  # it may not work for n = 0
        _call(use, _Tapped(rng, note), n, d)
    return states


def draws_made_once(use: PluginUse, d: int) -> set[tuple[int, str]]:
    """The calls of its generator that a piece makes for a data set, and not for each sample.

    They are those that draw something even if no sample is asked for.

    Args:
        use: An input law or a sensing.
        d: The dimension.
    """
    return set(_states_before_draws(use, np.random.default_rng(0), 0, d))


def _repeating(states: dict[tuple[int, str], Any], rng: Generator) -> Generator:
    """`rng`, except that these calls start from these states."""

    def repeat(number: int, name: str, call: Callable[[Generator], Any]) -> Any:
        if (number, name) not in states:
            return call(rng)
        earlier = np.random.default_rng(0)
        earlier.bit_generator.state = states[number, name]
        return call(earlier)

    return _Tapped(rng, repeat) if states else rng


def more_samples(
    use: PluginUse, rng: Generator, n: int, d: int
) -> Callable[[Generator, int], Array]:
    """A function that draws further samples of a data set, from a generator and their number.

    Args:
        use: An input law or a sensing.
        rng: A generator in the state in which the data set was drawn from it.
        n: The number of samples that were drawn then.
        d: The dimension.
    """

    def further(states: dict[tuple[int, str], Any], stream: Generator, count: int) -> Array:
        return draw(use, _repeating(states, stream), -(-count // _BLOCK) * _BLOCK, d)[:count]

    if not (once := draws_made_once(use, d)):
        return functools.partial(further, {})
    states = {
        key: state for key, state in _states_before_draws(use, rng, n, d).items() if key in once
    }
    if len(states) < len(once):
        raise use.fault(
            "cannot feed online steps, since the draws that it makes once for a data set come "
            "after a number of draws that depends on n; make them first"
        )
    one, other = (further(states, np.random.default_rng(seed), _BLOCK) for seed in (0, 1))
    only_a_seed = np.array_equal(one, other)  # for a generator of its own, which draws every sample
    return functools.partial(further, {} if only_a_seed else states)
