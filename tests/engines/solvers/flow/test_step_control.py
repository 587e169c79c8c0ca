"""The flow where no kernel reaches: across kinks of the loss, and along stiff, slow tails."""

import numpy as np
import oracle
import pytest
from studies import PLUGIN

from qsweep import Instance, LearningRateWarning, train
from qsweep.engines.solvers.flow import step_control
from qsweep.engines.solvers.gd import leaping_descent
from qsweep.plugins.source_bundle import Bundle


def problem_of(instance, loss="square", constraint="none"):
    model = {"inputs": "gaussian", "sensing": instance.sensing}
    return oracle.Problem(instance, model, {"loss": loss, "constraint": constraint})


def recovers_in_a_loop(instance):
    """By small steps on (|w·x| − √y)²/2."""
    x, w, wanted = instance.inputs, instance.weights[0], np.sqrt(instance.labels)
    for _ in range(3000):
        w = w - 0.05 * (x @ w - wanted * np.sign(x @ w)) @ x / (2 * len(x))
    return instance.population_loss(np.outer(w, w)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("d", "n", "seeds", "count"), [(64, 1024, 20, 16), (8, 48, 6, 4)])
def test_the_flow_of_the_amplitude_loss_recovers_the_seeds_that_a_loop_does(d, n, seeds, count):
    instances = [Instance.draw(d, 1, n, seed, m=1, init="gaussian") for seed in range(seeds)]
    outcomes = [train(instance, "flow", loss="amplitude").outcome for instance in instances]
    assert outcomes == ["recovered" if recovers_in_a_loop(one) else "stalled" for one in instances]
    assert outcomes.count("recovered") == count


def test_a_prediction_near_zero_is_not_taken_for_a_great_force():
    model = {"m": 1, "init": "spectral", "covariance_exponent": 1, "teacher_scale": 1e4}
    instance = Instance.draw(64, 1, 256, 2610, **model)
    run, problem = train(instance, "flow", loss="amplitude"), problem_of(instance, "amplitude")
    assert run.outcome == "stalled"
    assert np.linalg.norm(problem.gradient(run.weights)) < 1e-6 * np.linalg.norm(run.weights)


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_the_minimiser_of_the_amplitude_loss_ends_at_any_scale(scale):
    model = {"m": 1, "init": "gaussian", "teacher_scale": scale, "init_scale": scale}
    for seed in range(3):
        run = train(
            Instance.draw(64, 1, 256, seed, **model), "erm", loss="amplitude", max_steps=999
        )
        assert run.outcome in ("stalled", "recovered")
        assert np.all(np.diff(run.curve[:, 1]) <= 1e-6 * run.curve[0, 1])


def test_steps_that_flip_the_weights_on_the_sphere_oscillate():
    instance = Instance.draw(4, 1, 13, sensing="centred", init="gaussian")
    with pytest.warns(LearningRateWarning):
        run = train(instance, constraint="sphere", learning_rate=100)
    assert run.outcome == "oscillating"


def test_it_takes_scipys_time_from_a_spectral_start():
    instance = Instance.draw(d=20, m_star=1, n=160, seed=0, m=1, init="optimal-spectral")
    run, problem = train(instance, "flow", loss="amplitude"), problem_of(instance, "amplitude")
    weights = problem.flow(problem.start, run.time)
    assert problem.population_loss(weights.T @ weights) == pytest.approx(1e-5, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["gd", "flow"])
def test_a_slow_tail_on_the_sphere_is_followed_to_its_end(engine):
    instance = Instance.draw(4, 1, 6, 17)
    run, problem = (
        train(instance, engine, constraint="sphere"),
        problem_of(instance, constraint="sphere"),
    )
    assert run.time == pytest.approx(2.56e7, rel=0.01)
    weights = problem.flow(problem.start, run.time)
    assert problem.population_loss(weights.T @ weights) == pytest.approx(1e-5, rel=0.02)


def test_a_flow_that_is_caught_in_a_kink_ends_unfinished():
    Bundle.read([PLUGIN])
    run = train(Instance.draw(4, 1, 30), "flow", loss="absolute")
    assert run.outcome == "unfinished"
    assert 0 < run.final_time < 10


@pytest.mark.slow
def test_descent_chatters_along_a_kink_for_as_long_as_it_gains():
    Bundle.read([PLUGIN])
    instance = Instance.draw(3, 1, 20)
    assert train(instance, loss="absolute", threshold=1e-3).outcome == "recovered"
    run = train(instance, loss="absolute", learning_rate=0.01, threshold=1e-12)
    assert (run.outcome, run.stable_learning_rate, run.optimal) == ("oscillating", None, None)


@pytest.mark.parametrize("engine", ["gd", "flow"])
def test_a_run_that_has_used_up_its_work_ends_unfinished(engine, monkeypatch):
    for module in (leaping_descent, step_control):
        monkeypatch.setattr(module, "MAX_ATTEMPTS", 20)
    instance = Instance.draw(4, 1, 6, 17)
    run = train(instance, engine, constraint="sphere")
    assert run.outcome == "unfinished"
    assert run.population_loss == pytest.approx(instance.population_loss(run.student))
    assert run.final_time < 1000


def test_descent_then_still_takes_the_steps_of_a_budget_that_it_can_reach(monkeypatch):
    for module in (leaping_descent, step_control):
        monkeypatch.setattr(module, "MAX_ATTEMPTS", 10)
    instance, options = Instance.draw(4, 1, 6, 17), {"constraint": "sphere", "max_steps": 10_000}
    run, exact = (train(instance, engine, **options) for engine in ("gd", "gd-exact"))
    assert run.final_time == exact.final_time
    assert run.student == pytest.approx(exact.student, abs=1e-3)


@pytest.mark.parametrize("engine", ["erm", "flow", "amp"])
def test_no_steps_on_a_device_score_the_start(engine, tensors):
    instance = Instance.draw(6, 2, 20)
    run = train(instance, engine, max_steps=0, device=tensors)
    assert run.train_loss == pytest.approx(instance.train_loss(np.eye(6)))
    assert run.population_loss == pytest.approx(instance.population_loss(np.eye(6)))
