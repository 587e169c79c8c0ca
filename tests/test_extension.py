"""A method and an operator are each one file and one line in a registry."""

import numpy as np
import pytest
from studies import sweep, table

from qsweep import Instance, QsweepError, certify, train
from qsweep.engines.registry import ENGINES, Engine
from qsweep.engines.settings import Training
from qsweep.engines.training.trainer import Trainer
from qsweep.model.sensing import OPERATORS


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(ENGINES, "heavy-ball", Engine("toys:HeavyBall", "descent with momentum"))
    monkeypatch.setitem(OPERATORS, "bilinear", "toys:Bilinear")


def bilinear():
    drawn = Instance.draw(5, 2, 23)
    return Instance(drawn.inputs, drawn.teacher, sensing="bilinear")


def loop(instance, steps, momentum):
    x, z = instance.inputs, np.roll(instance.inputs, 1, axis=0)
    matrices = [(np.outer(a, b) + np.outer(b, a)) / 2 for a, b in zip(x, z, strict=True)]
    weights, push = np.eye(instance.d), 0
    for _ in range(steps):
        gap = instance.teacher - weights.T @ weights
        push = momentum * push + weights @ np.mean([np.vdot(m, gap) * m for m in matrices], axis=0)
        weights = weights + 0.01 * push
    return weights.T @ weights


@pytest.mark.parametrize(("engine", "momentum"), [("gd-exact", 0), ("heavy-ball", 0.5)])
def test_any_method_takes_the_steps_of_a_plain_loop_on_the_new_operator(engine, momentum):
    run = train(bilinear(), engine, learning_rate=0.01, max_steps=200)
    expected = loop(bilinear(), 200, momentum)
    assert (run.outcome, run.final_time) == ("unfinished", pytest.approx(2))
    assert np.abs(run.student - expected).max() < 1e-12
    assert run.population_loss == pytest.approx(np.sum((expected - bilinear().teacher) ** 2) / 2)


def test_the_leaping_engines_work_on_the_new_operator():
    exact = train(bilinear(), "gd-exact", learning_rate="auto")
    assert exact.outcome == "recovered"
    for engine in ("gd", "flow"):
        run = train(bilinear(), engine, learning_rate="auto")
        assert run.time == pytest.approx(exact.time, rel=0.01)
    with pytest.raises(QsweepError, match="certificates are for rank-one"):
        certify(bilinear())


def test_the_new_method_gets_the_store_and_checkpoints(tmp_path):
    assert sweep(tmp_path, {"d": 3, "m_star": 3, "n": 40, "seeds": 1, "engine": "heavy-ball"}) == 1
    instance, training = Instance.draw(3, 3, 40), Training(engine="heavy-ball")
    trainer = Trainer(instance, training)
    while (run := trainer.advance()) is None:
        saved, trainer = trainer.snapshot(), Trainer(instance, training)
        trainer.restore(saved)
    assert table(tmp_path)["population_loss"].tolist() == [run.population_loss]
    assert run.outcome == "recovered"
    assert run.time == pytest.approx(train(instance).time / 2, rel=0.35)  # samples are 33% apart


@pytest.mark.parametrize("method", ["OneStep", "OnLandscape"])
@pytest.mark.parametrize(("n", "budget"), [(30, None), (4, 700)])
def test_one_step_in_each_call_needs_no_budget_of_its_own(monkeypatch, method, n, budget):
    monkeypatch.setitem(ENGINES, "mine", Engine(f"toys:{method}", "descent"))
    instance, options = Instance.draw(3, 3, n), {"max_steps": budget, "record": "overlap"}
    run, exact = (train(instance, engine, **options) for engine in ("mine", "gd-exact"))
    assert run.outcome == exact.outcome == ("unfinished" if budget else "recovered")
    assert run.curve == pytest.approx(exact.curve, rel=1e-9)
    assert run.trajectory.to_numpy() == pytest.approx(exact.trajectory.to_numpy(), rel=1e-9)


def test_an_unknown_name_is_refused():
    with pytest.raises(QsweepError, match="'adam' or 'heavy-ball'"):
        train(bilinear(), "heavy-bal")
    with pytest.raises(QsweepError, match="'goe' or 'bilinear'"):
        Instance([[1.0]], [[1.0]], sensing="linear")
