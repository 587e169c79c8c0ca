"""The one place that chooses the objective, the solver, the kernels and the device of a run.

Training builds what `choose` returns, and the planner of a sweep asks the same function which
kernels (functions compiled by numba) to compile. So that planning stays quick, this module imports
neither numba nor PyTorch.

A "leap" is a long step along the gradient flow that stands in for many descent steps. A student has
"few units" if its width m is so far below d that products with the data are best taken through its
m × d weights.
"""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qsweep._util.array_types import Array
from qsweep.engines import flop_counts
from qsweep.engines.flop_counts import StepCosts
from qsweep.engines.settings import NORMALISED, SPHERE, SQUARE, Training
from qsweep.model.complex_field import RANK_TWO, REAL
from qsweep.model.instance import Instance
from qsweep.model.low_rank import most_rows
from qsweep.model.model_settings import Ensemble
from qsweep.model.sensing import GOE, OPERATORS, RANK_ONE

# In the name of a kernel set for few units, this word takes the place of the sensing's name.
FEW_UNITS = "few-units"
# For messages that tell the user why a run stays on the CPU.
WHAT_A_GPU_TAKES = "erm, amp and the matrix-free flow, with built-in real inputs, sensing and loss"


class Algorithm(Enum):
    """The solvers that can train a student. `training/solver_classes.py` gives each one's class."""

    SCORE_START = auto()  # takes no step, and reports the initial student
    DESCENT = auto()  # every step of gradient descent, driven from Python
    COMPILED_DESCENT = auto()  # every step of gradient descent, in kernels
    LEAPING = auto()  # gradient descent that leaps wherever that gives the same answer
    FLOW = auto()  # the gradient flow
    LBFGS = auto()  # direct minimisation, for the engine `erm`
    AMP = auto()  # approximate message passing
    SGD = auto()  # stochastic gradient descent, in NumPy
    LANGEVIN = auto()  # SGD with noise added to the weights
    ADAM = auto()  # Adam, in NumPy
    COMPILED_BATCHES = auto()  # SGD or Adam, in kernels
    FEW_UNITS_BATCHES = auto()  # SGD or Adam, in kernels that form no d × d matrix
    OPTIMISER = auto()  # an optimiser plugin
    ESTIMATOR = auto()  # an estimator plugin


class Integrator(Enum):
    """The schemes that integrate the gradient flow."""

    CHEBYSHEV = auto()  # explicit steps
    KRYLOV = auto()  # implicit steps, solved by conjugate gradients
    RODAS3 = auto()  # implicit steps that factor a matrix, in NumPy
    RODAS4 = auto()  # implicit steps that factor a matrix, in kernels


class Choice(NamedTuple):
    """The objective, solver, integrators and kernels with which one run is computed.

    Attributes:
        least_squares: Whether the objective is a square loss, perhaps on reweighted samples.
        few_units: Whether products with the data go through the student's m × d weights, so that no
            d × d matrix is formed, in the kernels for few units.
        on_weights: Whether they do so through the sensing's own methods, in NumPy.
        solver: The algorithm that trains the student.
        exact_steps: The algorithm that takes the single descent steps of `gd` between its leaps.
        matrix_free: The integrator with which the gradient flow starts, unless factoring a matrix
            is cheap. It needs only products with the data.
        factoring: The integrator that factors a matrix at each step, to which the flow turns once
            it is stiff. It is None on a GPU, and for a run that is `on_weights`.
        kernels: The names of the kernel sets that the run uses, each of the form ENGINE.SENSING.
    """

    least_squares: bool
    few_units: bool
    on_weights: bool
    solver: Algorithm
    exact_steps: Algorithm
    matrix_free: Integrator
    factoring: Integrator | None
    kernels: tuple[str, ...]


# Each engine's solver in three cases, which are the columns: 0 if no compiled solver covers the
# run, 1 if one does, and 2 if one does and the student has few units.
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
# The kernel sets that each solver uses. A set is named after an engine that calls all its kernels.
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
    built_in, unconstrained = ensemble.sensing in OPERATORS, training.constraint != SPHERE
    return built_in and unconstrained and _is_least_squares(ensemble, training)


def _is_least_squares(ensemble: Ensemble, training: Training) -> bool:
    """Return whether the training loss can be written as a square loss.

    The normalised loss can, by rescaling each sample. That needs a fixed training set, and a
    sensing that is homogeneous in a sample's numbers.
    """
    rescalable = bool(ensemble.operator.degree) and not training.online
    return training.loss == SQUARE or (training.loss == NORMALISED and rescalable)


def real_model(ensemble: Ensemble, training: Training | None, rank: int | None = None) -> Ensemble:
    """Return the real model that solvers are given for a complex one. A real one is unchanged.

    Where the kernels of gradient descent apply, each sample and hidden unit becomes a pair of real
    ones, under rank-one sensing. That needs a student of full rank: at a saddle of a narrower one,
    rounding errors would grow and split the pairs. Any other run has single rows, under `RankTwo`.

    Args:
        ensemble: The model.
        training: The training settings, or None for certificates, which always take pairs.
        rank: The rank of the initial student, if it is not the model's width.
    """
    if ensemble.field == REAL:
        return ensemble
    in_pairs = training is None or (
        training.engine in ("gd", "gd-exact", "flow")
        and has_kernels(ensemble.model_copy(update={"field": REAL}), training)
        and (ensemble.width if rank is None else rank) >= ensemble.d
    )
    sizes = {
        "d": 2 * ensemble.d,
        "m_star": 2 * ensemble.m_star,
        "m": ensemble.width * (1 + in_pairs),
    }
    sensing = RANK_ONE if in_pairs else RANK_TWO
    return ensemble.model_copy(update=sizes | {"field": REAL, "sensing": sensing})


def choose(
    ensemble: Ensemble,
    training: Training,
    instance: Instance | None = None,
    on_tensors: bool = False,
) -> Choice:
    """Return the objective, solver, integrators and kernels with which to compute a run.

    Args:
        ensemble: The model.
        training: The training settings.
        instance: The run's data, if at hand. Its width and covariance then override the model's.
        on_tensors: Whether the run's arrays are PyTorch's tensors, as they are on a GPU.
    """
    ensemble = real_model(ensemble, training)
    width = len(instance.weights) if instance else ensemble.width
    narrow = flop_counts.has_few_units(ensemble, width, bool(instance and instance._covariance))
    few_units = narrow and training.traits.has_weights and not on_tensors
    thin = width <= most_rows(ensemble.d) and training.traits.has_weights
    on_weights = thin and ensemble.has_weights_methods
    compiled = has_kernels(ensemble, training) and not on_tensors

    column = 0 if not compiled else 2 if few_units else 1  # of the table _SOLVERS
    solver = _SOLVERS[training.engine_kind][column]
    if training.temperature:
        solver = Algorithm.LANGEVIN
    if training.max_steps == 0:
        solver = Algorithm.SCORE_START

    if few_units or (on_weights and ensemble.sensing == RANK_TWO):
        sets = ("flow", "sgd") if solver is Algorithm.FEW_UNITS_BATCHES else ("flow",)
        kernels = tuple(f"{name}.{FEW_UNITS}" for name in sets)
    else:
        family = GOE if ensemble.sensing == GOE else RANK_ONE
        kernels = tuple(f"{name}.{family}" for name in _KERNELS.get(solver, ()) if compiled)

    factoring = Integrator.RODAS4 if compiled else Integrator.RODAS3
    return Choice(
        least_squares=_is_least_squares(ensemble, training),
        few_units=few_units,
        on_weights=on_weights,
        solver=solver,
        exact_steps=_SOLVERS["gd-exact"][column],
        matrix_free=Integrator.KRYLOV if few_units else Integrator.CHEBYSHEV,
        factoring=None if on_tensors or on_weights else factoring,
        kernels=kernels,
    )


def can_run_on_gpu(ensemble: Ensemble, training: Training) -> bool:
    """Return whether the run's solver and objective work on PyTorch's tensors.

    Args:
        ensemble: The model.
        training: The training settings.
    """
    built_in = ensemble.field == REAL and not ensemble.has_custom_samples
    return training.traits.runs_on_gpu and training.is_ordinary and built_in


def is_large(ensemble: Ensemble, n: Array) -> NDArray[np.bool_]:
    """Return, for each sample size, whether a run is large enough to gain from a GPU.

    A run is large if one product with its data takes longer on a CPU core than a GPU takes to
    launch one iteration.

    Args:
        ensemble: The model.
        n: The sample sizes.
    """
    launch_flops = flop_counts.GPU_LAUNCH_SECONDS * flop_counts.FLOPS
    return StepCosts.of(ensemble).stage_flops(n) > launch_flops


def goes_to_gpu(ensemble: Ensemble, training: Training, n: Array) -> NDArray[np.bool_]:
    """Return, for each sample size, whether the run is sent to a GPU when the user offers one.

    The run must be large, and its solver must work on tensors. A gradient flow stays on the CPU if
    the student has few units, or if the flow may turn to steps that factor a matrix.

    Args:
        ensemble: The model.
        training: The training settings.
        n: The sample sizes.
    """
    on_gpu = is_large(ensemble, n) & can_run_on_gpu(ensemble, training)
    if training.traits.flows:
        horizon = flop_counts.typical_horizon(ensemble, training)
        on_gpu &= not flop_counts.has_few_units(ensemble)
        on_gpu &= np.isinf(StepCosts.of(ensemble).implicit_step_cost(n, horizon))
    return on_gpu
