"""`gd` gives the outcome of `gd-exact`, and that gives the outcome of a loop."""

import os

import agreement
import numpy as np
import pytest
import references

from qsweep import Instance, train
from qsweep.engines.objectives import sharpness_and_rates
from qsweep.engines.objectives.objective import SquareObjective

pytestmark = pytest.mark.filterwarnings("ignore::qsweep.LearningRateWarning")
CASES = int(os.environ.get("QSWEEP_CASES", 300))


@pytest.mark.slow
def test_outcomes_agree_over_random_settings_and_budgets():
    odd = []
    for seed in range(10_000, 10_000 + CASES):
        leapt, exact = (agreement.run(seed, engine) for engine in ("gd", "gd-exact"))
        if leapt.outcome != exact.outcome:
            odd.append((seed, leapt.outcome, exact.outcome))
        elif exact.time is not None:
            assert leapt.time == pytest.approx(exact.time, rel=0.02), seed
    print(f"{len(odd)} of {CASES} disagree: {odd}")
    assert len(odd) <= 0.005 * CASES


@pytest.mark.parametrize("engine", ["gd", "gd-exact", "flow"])
def test_a_dip_inside_a_long_step_is_a_recovery(engine):
    run = train(Instance.draw(2, 2, 4, 23), engine, weight_decay=0.001)
    assert (run.outcome, run.time) == ("recovered", pytest.approx(1848, rel=0.002))
    noisy = Instance.draw(3, 6, 6, 532, label_noise=1e-3)
    run = train(noisy, engine, learning_rate=0.007359, max_steps=750_000)
    assert (run.outcome, run.time) == ("recovered", pytest.approx(621_257 * 0.007359, rel=0.002))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [35, 251, 725, 811, 1633, 1903, 2194, 2800])
def test_a_dip_between_two_checks_is_found_at_its_first_step(seed):
    model, training = agreement.case(seed)
    instance, rate = Instance.draw(**model), training["learning_rate"]
    students = references.descend_weights(instance, rate, 4000, training.get("weight_decay", 0))
    below = np.array([instance.population_loss(a) < training["threshold"] for a in students])
    assert not below[-1]
    assert agreement.run(seed, "gd-exact").time == pytest.approx(rate * (below.argmax() + 1))


def test_a_standstill_is_seen_within_the_budget():
    for seed in range(20):
        instance = Instance.draw(8, 1, 32, seed, label_noise=0.5)
        leapt, exact = (train(instance, engine, max_steps=10**6) for engine in ("gd", "gd-exact"))
        assert leapt.outcome == exact.outcome
    instance = Instance.draw(8, 8, 16, 56, inputs="sphere", teacher="orthonormal", init_scale=0.01)
    assert train(instance, max_steps=10**6).outcome == "overfit"


@pytest.mark.parametrize("engine", ["gd", "gd-exact"])
@pytest.mark.parametrize("seed", range(12))
def test_a_diverged_run_has_the_loss_to_show_for_it(engine, seed):
    run = train(Instance.draw(16, 1, 32, seed, init="gaussian"), engine, learning_rate=0.03)
    assert (run.outcome == "diverged") == (not run.population_loss < 1e16 * run.curve[0, 2])


@pytest.mark.slow
def test_the_advised_rate_settles():
    instance = Instance.draw(4, 4, 24, 76, m=1)
    advice = train(instance, learning_rate=0.3).stable_learning_rate
    assert train(instance, learning_rate=advice).outcome == "stalled"

    def fails(seed):
        advice = agreement.run(seed, "gd", learning_rate=5, max_steps=None).stable_learning_rate
        again = advice and agreement.run(seed, "gd", learning_rate=advice, max_steps=None)
        return again and again.stable_learning_rate

    assert list(filter(fails, [192, 1623, 3528])) == []
    unsettled = list(filter(fails, range(10_000, 10_000 + CASES)))
    print(f"the advice fails in {len(unsettled)} of {CASES}: {unsettled}")
    assert len(unsettled) <= 0.002 * CASES


@pytest.mark.parametrize("seed", range(5))
def test_the_sharpness_at_a_point_with_no_curvature(seed):
    instance = Instance.draw(12, 1, 5, seed)  # at A = 0 the Hessian is −G, whose top is 0
    assert sharpness_and_rates.sharpness(
        SquareObjective(instance, 0).at(np.zeros((12, 12)))
    ) == pytest.approx(0, abs=1e-4)
