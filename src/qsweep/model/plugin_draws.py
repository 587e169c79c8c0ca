"""Drawing samples from a plugin that defines an input distribution or a sensing.

A plugin may draw something once for a whole data set, such as the subspace in which its inputs lie.
So one call gives all of a seed's samples. Online training needs more samples than one call can
hold, so each of its calls replays the random draws that the plugin makes once for a data set.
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

# Online samples are drawn in multiples of this, so that a plugin's blocks of rows stay whole if
# their size is a power of two up to this. A larger value would waste more draws on small batches.
_BLOCK = 256


def _call(use: PluginUse, rng: Generator, n: int, d: int) -> Any:
    """Call an inputs plugin, or a sensing plugin's `draw`, and return its unchecked n samples."""
    if use.kind == "inputs":
        return use.call(rng, n, d)
    with use.blamed():
        return use.call().draw(rng, n, d)


def draw(use: PluginUse, rng: Generator, n: int, d: int) -> Array:
    """Return n samples from one call of a plugin, checked for their shape and for finite values.

    Args:
        use: An input law or a sensing.
        rng: The generator that the plugin is given.
        n: The number of samples.
        d: The dimension.
    """
    if use.kind == "inputs":
        return return_checks.finite(use, _call(use, rng, n, d), "n × d inputs", (n, d))
    drawn: Any = return_checks.numbers(use, _call(use, rng, n, d), "samples").copy()
    if drawn.shape[:1] != (n,) or not np.isfinite(drawn).all():
        raise use.fault(f"must draw n finite rows, and for n = {n} drew the shape {drawn.shape}")
    return drawn


class _InterceptedGenerator(Generator):
    """A random generator that passes every call of its public methods to a callback.

    The callback `handle` gets the call's number, counted from 1, the method's name, and a function
    that makes the same call on any generator. What `handle` returns is the call's result.
    """

    def __init__(self, rng: Generator, handle: Callable[[int, str, Callable[..., Any]], Any]):
        super().__init__(rng.bit_generator)
        self._handle, self._calls = handle, 0

    def __getattribute__(self, name: str) -> Any:
        attribute = super().__getattribute__(name)
        if name.startswith("_") or not callable(attribute):
            return attribute

        def method(*values: Any, **options: Any) -> Any:
            self._calls += 1
            return self._handle(self._calls, name, lambda g: getattr(g, name)(*values, **options))

        return method


def _states_before_draws(
    use: PluginUse, rng: Generator, n: int, d: int
) -> dict[tuple[int, str], Any]:
    """Ask a plugin for n samples, and return the state of `rng` before each of its random draws.

    The keys are (call number, method name). Calls that leave the state unchanged are left out.
    """
    states = {}

    def note(number: int, name: str, call: Callable[[Generator], Any]) -> Any:
        before, drawn = rng.bit_generator.state, call(rng)
        if rng.bit_generator.state != before:
            states[number, name] = before
        return drawn

    with contextlib.suppress(PluginError), np.errstate(all="ignore"):  # a plugin may fail at n = 0
        _call(use, _InterceptedGenerator(rng, note), n, d)
    return states


def draws_made_once(use: PluginUse, d: int) -> set[tuple[int, str]]:
    """Return the random draws that a plugin makes once for a data set, and not for each sample.

    They are the calls of its generator that consume random numbers even when no sample is asked
    for. Each is given as (call number, method name).

    Args:
        use: An input law or a sensing.
        d: The dimension.
    """
    return set(_states_before_draws(use, np.random.default_rng(0), 0, d))


def _repeating(states: dict[tuple[int, str], Any], rng: Generator) -> Generator:
    """Return a generator that draws from `rng`, but replays the calls that are keys of `states`.

    Each of those calls starts from its saved state, and so gives the same numbers as before.
    """

    def repeat(number: int, name: str, call: Callable[[Generator], Any]) -> Any:
        if (number, name) not in states:
            return call(rng)
        earlier = np.random.default_rng(0)
        earlier.bit_generator.state = states[number, name]
        return call(earlier)

    return _InterceptedGenerator(rng, repeat) if states else rng


def more_samples(
    use: PluginUse, rng: Generator, n: int, d: int
) -> Callable[[Generator, int], Array]:
    """Return a function that draws further samples of a data set that a plugin drew.

    The function takes a generator and a count. It replays the draws that the plugin made once for
    the data set, so that the new samples have the same distribution.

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
    # Equal results mean that the plugin draws only a seed for a generator of its own. Replaying
    # that draw would repeat every sample.
    only_a_seed = np.array_equal(one, other)
    return functools.partial(further, {} if only_a_seed else states)
