"""The table from each algorithm that `solver_choice` can select to its solver class."""

from qsweep.engines.solver_choice import Algorithm
from qsweep.engines.solvers.base_solver import ScoreStart, Solver
from qsweep.engines.solvers.flow.gradient_flow import Flow
from qsweep.engines.solvers.gd.compiled_descent import CompiledDescent
from qsweep.engines.solvers.gd.exact_descent import Descent
from qsweep.engines.solvers.gd.leaping_descent import LeapingDescent
from qsweep.engines.solvers.lbfgs import Lbfgs
from qsweep.engines.solvers.message_passing import Amp
from qsweep.engines.solvers.plugin_estimator import PluginEstimator
from qsweep.engines.solvers.sgd.compiled_optimisers import CompiledOptimiser, FewUnitsOptimiser
from qsweep.engines.solvers.sgd.optimisers import Adam, Langevin, Sgd
from qsweep.engines.solvers.sgd.plugin_optimiser import PluginOptimiser

SOLVER_CLASSES: dict[Algorithm, type[Solver]] = {
    Algorithm.SCORE_START: ScoreStart,
    Algorithm.DESCENT: Descent,
    Algorithm.COMPILED_DESCENT: CompiledDescent,
    Algorithm.LEAPING: LeapingDescent,
    Algorithm.FLOW: Flow,
    Algorithm.LBFGS: Lbfgs,
    Algorithm.AMP: Amp,
    Algorithm.SGD: Sgd,
    Algorithm.LANGEVIN: Langevin,
    Algorithm.ADAM: Adam,
    Algorithm.COMPILED_BATCHES: CompiledOptimiser,
    Algorithm.FEW_UNITS_BATCHES: FewUnitsOptimiser,
    Algorithm.OPTIMISER: PluginOptimiser,
    Algorithm.ESTIMATOR: PluginEstimator,
}
