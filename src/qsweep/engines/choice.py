"""The one place that chooses the objective, the solver, the kernels and the device of a run.

Training builds what `choose` returns, and the planner of a sweep asks the same function which
kernels to compile. So that planning stays quick, this module imports neither numba nor PyTorch.
"""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qsweep._util.array_types import Array
from qsweep.engines import flop_counts
from qsweep.engines.flop_counts import Size
from qsweep.engines.settings import NORMALISED, SPHERE, SQUARE, Training
from qsweep.model.instance import Instance
from qsweep.model.model_settings import Ensemble
from qsweep.model.sensing import GOE, OPERATORS, RANK_ONE

FEW_UNITS = "few-units"  # takes the place of the sensing in the names of the kernels for few units
WHAT_A_GPU_TAKES = "erm, amp and the matrix-free flow, with built-in inputs, sensing and loss"


class Algorithm(Enum):
    """The solvers. `training/solver_classes.py` gives the class of each."""

    SCORE_START = auto()
    DESCENT = auto()
    COMPILED_DESCENT = auto()
    LEAPING = auto()
    FLOW = auto()
    LBFGS = auto()
    AMP = auto()
    SGD = auto()
    LANGEVIN = auto()
    ADAM = auto()
    COMPILED_BATCHES = auto()
    FEW_UNITS_BATCHES = auto()
    OPTIMISER = auto()
    ESTIMATOR = auto()


class Integrator(Enum):
    """The schemes that integrate the gradient flow."""

    CHEBYSHEV = auto()  # explicit steps
    KRYLOV = auto()  # implicit steps, solved by conjugate gradients
    RODAS3 = auto()  # implicit steps that factor a matrix, in NumPy
    RODAS4 = auto()  # implicit steps that factor a matrix, in kernels


class Choice(NamedTuple):
    """How one run is computed.

    Attributes:
        least_squares: Whether the objective is a square loss, perhaps on reweighted samples.
        few_units: Whether products go through the weights, so that no d × d matrix is formed.
        solver: The algorithm that moves the student.
        exact_steps: The algorithm that takes the exact steps of `gd` between its leaps.
        matrix_free: The integrator with which a flow starts, unless factoring is cheap.
        factoring: The integrator to which a flow turns once it is stiff, or None on a GPU.
        kernels: The sets of kernels that the run uses, each named ENGINE.SENSING.
    """

    least_squares: bool
    few_units: bool
    solver: Algorithm
    exact_steps: Algorithm
    matrix_free: Integrator
    factoring: Integrator | None
    kernels: tuple[str, ...]


# Each engine's solver: where no kernels apply, where they do, and where they do for few units.
_SOLVERS = {
    "gd": (Algorithm.LEAPING,) * 3,
    "gd-exact": (Algorithm.DESCENT, Algorithm.COMPILED_DESCENT, Algorithm.DESCENT),
    "flow": (Algorithm.FLOW,) * 3,
    "erm": (Algorithm.LBFGS,) * 3,
    "amp": (Algorithm.AMP,) * 3,
    "sgd": (Algorithm.SGD, Algorithm.COMPILED_BATCHES, Algorithm.FEW_UNITS_BATCHES),
    "adam": (Algorithm.ADAM, Algorithm.COMPILED_BATCHES, Algorithm.FEW_UNITS_BATCHES),
    "optimiser": (Algorithm.OPTIMISER,) * 3,
    "estimator": (Algorithm.ESTIMATOR,) * 3,
}
# The sets of kernels that each solver uses. A set is named after an engine that runs all of it.
_KERNELS = {
    Algorithm.LEAPING: ("gd-exact", "flow"),
    Algorithm.COMPILED_DESCENT: ("gd-exact",),
    Algorithm.FLOW: ("flow",),
    Algorithm.LBFGS: ("erm",),
    Algorithm.AMP: ("erm",),
    Algorithm.COMPILED_BATCHES: ("sgd",),
}


def has_kernels(ensemble: Ensemble, training: Training) -> bool:
    """Return whether the compiled solvers cover this sensing, loss and constraint.

    Args:
        ensemble: The model.
        training: The training settings.
    """
    built_in, free = ensemble.sensing in OPERATORS, training.constraint != SPHERE
    return built_in and free and _is_least_squares(ensemble, training)


def _is_least_squares(ensemble: Ensemble, training: Training) -> bool:
    """The normalised loss is a square loss if each sample of a fixed set can be rescaled."""
    rescalable = bool(ensemble.operator.degree) and not training.online
    return training.loss == SQUARE or (training.loss == NORMALISED and rescalable)


def choose(
    ensemble: Ensemble,
    training: Training,
    instance: Instance | None = None,
    on_tensors: bool = False,
) -> Choice:
    """Choose how to compute a run.

    Args:
        ensemble: The model.
        training: The training settings.
        instance: The run's data, if they are at hand. A user's own weights and covariance then
            count in place of the model's.
        on_tensors: Whether the run's arrays are PyTorch's tensors, as they are on a GPU.
    """
    width = len(instance.weights) if instance else ensemble.width
    narrow = flop_counts.has_few_units(ensemble, width, bool(instance and instance._covariance))
    few_units = narrow and training.traits.has_weights and not on_tensors
    compiled = has_kernels(ensemble, training) and not on_tensors

    column = 0 if not compiled else 2 if few_units else 1
    solver = _SOLVERS[training.engine_kind][column]
    if training.temperature:
        solver = Algorithm.LANGEVIN
    if training.max_steps == 0:
        solver = Algorithm.SCORE_START

    if few_units:
        sets = ("flow", "sgd") if solver is Algorithm.FEW_UNITS_BATCHES else ("flow",)
        kernels = tuple(f"{name}.{FEW_UNITS}" for name in sets)
    else:
        family = GOE if ensemble.sensing == GOE else RANK_ONE
        kernels = tuple(f"{name}.{family}" for name in _KERNELS.get(solver, ()) if compiled)

    return Choice(
        least_squares=_is_least_squares(ensemble, training),
        few_units=few_units,
        solver=solver,
        exact_steps=_SOLVERS["gd-exact"][column],
        matrix_free=Integrator.KRYLOV if few_units else Integrator.CHEBYSHEV,
        factoring=None if on_tensors else Integrator.RODAS4 if compiled else Integrator.RODAS3,
        kernels=kernels,
    )


def can_run_on_gpu(ensemble: Ensemble, training: Training) -> bool:
    """Return whether the run's solver and objective work on PyTorch's tensors.

    Args:
        ensemble: The model.
        training: The training settings.
    """
    return training.traits.runs_on_gpu and training.is_ordinary and not ensemble.has_custom_samples


def is_large(ensemble: Ensemble, n: Array) -> NDArray[np.bool_]:
    """Return whether one product takes a core longer than a GPU takes to launch an iteration.

    Args:
        ensemble: The model.
        n: The sample sizes, each of which gets an answer.
    """
    launch_flops = flop_counts.GPU_LAUNCH_SECONDS * flop_counts.FLOPS
    return Size.of(ensemble).stage_flops(n) > launch_flops


def goes_to_gpu(ensemble: Ensemble, training: Training, n: Array) -> NDArray[np.bool_]:
    """Return whether a GPU takes the run. A flow that may need to factor a matrix stays on the CPU.

    Args:
        ensemble: The model.
        training: The training settings.
        n: The sample sizes, each of which gets an answer.
    """
    taken = is_large(ensemble, n) & can_run_on_gpu(ensemble, training)
    if training.traits.flows:
        horizon = flop_counts.typical_horizon(ensemble, training)
        taken &= not flop_counts.has_few_units(ensemble)
        taken &= np.isinf(Size.of(ensemble).leap_price(n, horizon))
    return taken
