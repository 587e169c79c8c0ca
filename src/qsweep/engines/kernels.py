"""The compiled entry points. Importing this module compiles them, or loads them from the cache."""

import numba
import numpy as np

from qsweep.engines import descent, flow, monitor
from qsweep.engines.jit import entry_point
from qsweep.engines.problem import Problem, Scratch, State, prepare
from qsweep.engines.rosenbrock import make_solver
from qsweep.engines.sensing import choose_sensing
from qsweep.engines.settings import Training
from qsweep.model.instance import Instance


def _finish(p: Problem, state: State, w: Scratch) -> None:
    """End the curve with the losses of the final weights."""
    train, population = monitor.observe(p, state.weights, w)
    monitor.record(state, state.progress[0].time, train, population)


_p, _state, _w = prepare(Instance(np.ones((1, 1)), np.ones((1, 1))), Training(), 1.0)
_s = choose_sensing(_p)
_PROBLEM, _SENSING, _STATE, _SOLVER, _SCRATCH = map(
    numba.typeof, (_p, _s, _state, make_solver(_s, _state), _w)
)

descend = entry_point(descent.descend, _PROBLEM, _STATE, _SCRATCH)
leap = entry_point(flow.leap, _PROBLEM, _SENSING, _STATE, _SOLVER, _SCRATCH)
finish = entry_point(_finish, _PROBLEM, _STATE, _SCRATCH)
