"""What is known of each engine without loading it. Nothing here imports numba."""

import math
from collections.abc import Callable
from typing import NamedTuple

from qsweep.plugins.plugin_registry import REGISTERED, Use


def paper_budget(d: int) -> int:
    """2·log₂(d)·10⁷ steps (B.2), with d = 1 given the budget of d = 2."""
    return round(2e7 * math.log2(max(d, 2)))


class Engine(NamedTuple):
    """The defaults suit a method that takes every step."""

    summary: str
    budget: Callable[[int], int] = paper_budget  # `max_steps` at a given d, if that is left out
    timed: bool = True  # if not, it has no learning rate, and its clock counts iterations
    flows: bool = False  # it can stop at any time, and not only after whole steps
    takes: tuple[str, ...] = ()  # of the `training` keys that only some engines have
    adaptive: bool = False  # it treats each weight apart, so no rotation or merger of units is free
    runs_on_gpu: bool = False  # its solver works on PyTorch's tensors too
    bayesian: bool = False  # it estimates A* under the Gaussian prior, and minimises nothing
    has_weights: bool = True  # if not, it gives A alone
    wakes_units: bool = False  # it may move a hidden unit that is zero
    whitens: bool = False  # its answer does not depend on the inputs' coordinates, so it picks them


ENGINES = {
    "gd": Engine(
        summary="descent, leaping where that gives the same answer",
        budget=lambda d: 10**15,
    ),
    "gd-exact": Engine(
        summary="every step",
    ),
    "flow": Engine(
        summary="the limit η → 0",
        budget=lambda d: 10**15,
        flows=True,
        runs_on_gpu=True,
    ),
    "erm": Engine(
        summary="the minimiser of E_n + λ·tr A at the student's width",
        budget=lambda d: 100_000,
        timed=False,
        runs_on_gpu=True,
        whitens=True,
    ),
    "amp": Engine(
        summary="message passing, the Bayes-optimal estimate of a Gaussian teacher",
        budget=lambda d: 2000,
        timed=False,
        runs_on_gpu=True,
        bayesian=True,
        has_weights=False,
    ),
    "sgd": Engine(
        summary="steps on batches, with momentum",
        budget=lambda d: 10**7,
        takes=("batch_size", "online", "momentum", "temperature"),
    ),
    "adam": Engine(
        summary="Adam, with β = (0.9, 0.999) and ε = 1e-8",
        budget=lambda d: 10**7,
        takes=("batch_size", "online"),
        adaptive=True,
    ),
}

_OPTIMISER = Engine(
    summary="a user's optimiser",
    budget=lambda d: 10**7,
    takes=("batch_size", "online"),
    adaptive=True,
    wakes_units=True,
)
LANGEVIN = ENGINES["sgd"]._replace(wakes_units=True)
_ESTIMATOR = Engine(
    summary="a user's estimator",
    budget=lambda d: 1,
    timed=False,
    has_weights=False,
)


def traits_of(engine: str | Use) -> Engine:
    """Return what is known of a built-in engine, or of a user's optimiser or estimator.

    Args:
        engine: The value of the setting `engine`.
    """
    if not isinstance(engine, Use):
        return ENGINES[engine]
    stored = engine.traits
    if engine.kind == REGISTERED:
        timed, flows, adaptive = (flag in stored for flag in ("timed", "flows", "adaptive"))
        return Engine("a stored engine", timed=timed, flows=flows, adaptive=adaptive, takes=stored)
    if engine.kind == "estimator":
        return _ESTIMATOR
    return _OPTIMISER._replace(takes=_OPTIMISER.takes + stored)
