"""The planner and the trainer agree on how a run is computed."""

import itertools

import pytest

from qsweep import Instance, train
from qsweep._jit.compiler import Kernel
from qsweep.engines.settings import ENGINES, Training
from qsweep.engines.solver_choice import Algorithm, choose
from qsweep.engines.training.solver_classes import SOLVER_CLASSES
from qsweep.sweep.costs.engine_costs import ENGINE_COSTS

MODELS = [{"d": 4}, {"d": 4, "sensing": "goe"}, {"d": 64, "m": 2, "init": "gaussian"}]
OPTIONS = [{}, {"loss": "normalised"}, {"constraint": "sphere"}]
# The module of the kernel that each named set stands for.
MODULES = {"gd-exact": "compiled_descent", "flow": "compiled_flow", "sgd": "compiled_optimisers"}


def test_every_solver_has_a_class_and_every_engine_a_cost():
    assert SOLVER_CLASSES.keys() == set(Algorithm)
    assert ENGINE_COSTS.keys() == {*ENGINES, "optimiser", "estimator"}


@pytest.mark.parametrize("engine", ["gd", "gd-exact", "flow", "sgd", "adam"])
def test_a_run_calls_the_kernels_that_the_planner_names(engine, monkeypatch):
    called, call = set(), Kernel.__call__

    def noted(kernel, *arguments):
        called.add(kernel._function.__module__.rpartition(".")[2])
        return call(kernel, *arguments)

    monkeypatch.setattr(Kernel, "__call__", noted)
    for model, options in itertools.product(MODELS, OPTIONS):
        called.clear()
        instance = Instance.draw(m_star=1, n=5 * model["d"], **model)
        settings = {"learning_rate": 1e-4, "max_steps": 600, **options}
        train(instance, engine, **settings)
        planned = choose(instance._ensemble, Training(engine=engine, **settings))
        names = {name.partition(".")[0] for name in planned.kernels}
        if planned.few_units:
            assert "few_units_kernels" in called
            assert ("compiled_optimisers" in called) == ("sgd" in names)
        else:
            assert called & set(MODULES.values()) == {MODULES[name] for name in names}
