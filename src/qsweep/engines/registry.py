"""What is known of each engine without loading it. Nothing here imports numba."""

import math
from collections.abc import Callable
from typing import NamedTuple

from qsweep._util.array_types import Array
from qsweep.engines import costs
from qsweep.model.model_settings import Ensemble
from qsweep.plugins.plugin_registry import REGISTERED, Use


def paper_budget(d: int) -> int:
    """2·log₂(d)·10⁷ steps (B.2), with d = 1 given the budget of d = 2."""
    return round(2e7 * math.log2(max(d, 2)))


class Engine(NamedTuple):
    """The defaults suit a method that takes every step."""

    method: str  # its `Method` class, as module:name
    summary: str
    budget: Callable[[int], int] = paper_budget  # `max_steps` at a given d, if that is left out
    seconds: Callable[[Ensemble, costs.Effort, Array], Array] = costs.stepping_seconds  # at each n
    memory: Callable[[Ensemble, costs.Effort, int], float] = costs.stepping_bytes  # at a given n
    kernels: tuple[str, ...] = ()  # other engines whose compiled code it runs, in place of its own
    timed: bool = True  # if not, it has no learning rate, and its clock counts iterations
    flows: bool = False  # it can stop at any time, and not only after whole steps
    takes: tuple[str, ...] = ()  # of the `training` keys that only some engines have
    adaptive: bool = False  # it treats each weight apart, so no rotation or merger of units is free
    compiled: str | None = None  # a twin of `method` in kernels, for the runs that those cover
    operations: tuple[str, ...] = ()  # the optional ones of a compiled operator that the twin needs
    # If its method runs on a GPU's arrays: its products with the samples, at each n
    on_cards: Callable[[Ensemble, costs.Effort, Array], costs.Products] | None = None
    bayesian: bool = False  # it estimates A* under the Gaussian prior, and minimises nothing
    has_weights: bool = True  # if not, it gives A alone
    wakes_units: bool = False  # it may move a hidden unit that is zero
    whitens: bool = False  # its answer does not depend on the inputs' coordinates, so it picks them


ENGINES = {
    "gd": Engine(
        method="qsweep.engines.solvers.gd.leaping_descent:LeapingDescent",
        summary="descent, leaping where that gives the same answer",
        budget=lambda d: 10**15,
        seconds=costs.leaping_seconds,
        memory=costs.leaping_bytes,
        kernels=("gd-exact", "flow"),
    ),
    "gd-exact": Engine(
        method="qsweep.engines.solvers.gd.exact_descent:Descent",
        summary="every step",
        compiled="qsweep.engines.solvers.gd.compiled_descent:CompiledDescent",
    ),
    "flow": Engine(
        method="qsweep.engines.solvers.flow.gradient_flow:Flow",
        summary="the limit η → 0",
        budget=lambda d: 10**15,
        seconds=costs.flow_seconds,
        memory=costs.flow_bytes,
        flows=True,
        on_cards=costs.flow_products,
    ),
    "erm": Engine(
        method="qsweep.engines.solvers.lbfgs:Minimiser",
        summary="the minimiser of E_n + λ·tr A at the student's width",
        budget=lambda d: 100_000,
        seconds=costs.minimiser_seconds,
        memory=costs.minimiser_bytes,
        timed=False,
        on_cards=costs.minimiser_products,
        whitens=True,
    ),
    "amp": Engine(
        method="qsweep.engines.solvers.amp:Amp",
        summary="message passing, the Bayes-optimal estimate of a Gaussian teacher",
        budget=lambda d: 2000,
        seconds=costs.amp_seconds,
        memory=costs.landscape_bytes,
        timed=False,
        on_cards=costs.amp_products,
        bayesian=True,
        has_weights=False,
    ),
    "sgd": Engine(
        method="qsweep.engines.solvers.sgd.optimisers:Sgd",
        summary="steps on batches, with momentum",
        budget=lambda d: 10**7,
        seconds=costs.sgd_seconds,
        memory=costs.batch_bytes,
        takes=("batch_size", "online", "momentum", "temperature"),
        compiled="qsweep.engines.solvers.sgd.compiled_optimisers:CompiledOptimiser",
        operations=("pull",),
    ),
    "adam": Engine(
        method="qsweep.engines.solvers.sgd.optimisers:Adam",
        summary="Adam, with β = (0.9, 0.999) and ε = 1e-8",
        budget=lambda d: 10**7,
        seconds=costs.adam_seconds,
        memory=costs.batch_bytes,
        kernels=("sgd",),
        takes=("batch_size", "online"),
        adaptive=True,
        compiled="qsweep.engines.solvers.sgd.compiled_optimisers:CompiledOptimiser",
        operations=("pull",),
    ),
}
BUILT_IN = tuple(ENGINES)

_OPTIMISER = Engine(
    method="qsweep.engines.solvers.plugin_solvers:Optimiser",
    summary="a user's optimiser",
    budget=lambda d: 10**7,
    seconds=costs.adam_seconds,
    memory=costs.batch_bytes,
    takes=("batch_size", "online"),
    adaptive=True,
    wakes_units=True,
)
LANGEVIN = ENGINES["sgd"]._replace(
    method="qsweep.engines.solvers.sgd.optimisers:Langevin", compiled=None, wakes_units=True
)
_ESTIMATOR = Engine(
    method="qsweep.engines.solvers.plugin_solvers:Estimator",
    summary="a user's estimator",
    budget=lambda d: 1,
    memory=costs.landscape_bytes,
    timed=False,
    has_weights=False,
)
_FLAGS = ("timed", "flows", "adaptive")


def traits_to_store(engine: Engine) -> tuple[str, ...]:
    return (*(flag for flag in _FLAGS if getattr(engine, flag)), *engine.takes)


def traits_of(engine: str | Use) -> Engine:
    """Of one that a user has registered and that is not loaded here, as much as was stored."""
    if not isinstance(engine, Use):
        return ENGINES[engine]
    stored = engine.traits
    if engine.kind == REGISTERED:
        timed, flows, adaptive = (flag in stored for flag in _FLAGS)
        stand_in = Engine("", "", timed=timed, flows=flows, adaptive=adaptive, takes=stored)
        return ENGINES.get(engine.name, stand_in)
    if engine.kind == "estimator":
        return _ESTIMATOR
    return _OPTIMISER._replace(takes=_OPTIMISER.takes + stored)
