"""A run that has nothing left to gain stops, and the automatic rate is stable."""

import numpy as np
import pytest

from qsweep import Instance, train
from qsweep.engines.settings import Training
from qsweep.engines.training.trainer import Trainer

SENSINGS = ["rank-one", "centred", "goe"]


def within(slices, instance, **training):
    """The run, which must end after so many of the trainer's pauses."""
    trainer = Trainer(instance, Training(**training))
    for _ in range(slices):
        if run := trainer.advance():
            return run
    raise AssertionError(f"still going at {trainer.position()}")


@pytest.mark.parametrize("sensing", SENSINGS)
@pytest.mark.parametrize("model", [{}, {"label_noise": 1e-11}])
@pytest.mark.parametrize("m_star", [1, 12])
def test_the_minimiser_stops_at_rounding(sensing, model, m_star):
    run = within(
        3000, Instance.draw(8, m_star, 80, sensing=sensing, **model), engine="erm", threshold=0
    )
    assert (run.outcome, run.optimal) == ("stalled", True)
    assert run.train_loss < 1e-21


@pytest.mark.parametrize("sensing", SENSINGS)
def test_descent_does_not_crawl_through_the_end_of_its_budget(sensing):
    for seed in range(12):
        instance = Instance.draw(4, 1, 16, seed, sensing=sensing)
        run = within(300, instance, threshold=0, learning_rate="auto")
        assert (run.outcome, run.final_time / run.learning_rate) == (
            "unfinished",
            pytest.approx(1e15),
        )
        assert run.population_loss < 1e-16


@pytest.mark.parametrize("engine", ["gd-exact", "sgd"])
def test_steps_that_only_move_rounding_are_not_taken(engine):
    options = {"engine": engine, "threshold": 0, "max_steps": 1e15, "learning_rate": 0.003}
    run = within(5, Instance.draw(4, 8, 40), **options)
    flow = train(Instance.draw(4, 8, 40), "flow", threshold=0)
    assert (run.outcome, run.final_time) == ("unfinished", pytest.approx(3e12))
    assert run.curve[:, 0] == pytest.approx(flow.curve[:, 0])
    assert run.curve[-40:, 1:].max() < 1e-22
    assert within(5, Instance.draw(4, 8, 40, label_noise=1e-8), **options).outcome == "stalled"


@pytest.mark.parametrize("engine", ["gd-exact", "flow", "sgd"])
def test_a_flat_curve_is_no_end_at_a_saddle_or_under_a_slow_clock(engine):
    faint = Instance.draw(4, 2, 20, init_scale=1e-100)
    saddle = train(faint, engine, learning_rate=0.003, max_steps=3000)
    slow = train(Instance.draw(4, 2, 20), engine, learning_rate=1e-22, max_steps=3000)
    assert (saddle.outcome, slow.outcome) == ("unfinished", "unfinished")


@pytest.mark.parametrize("sensing", SENSINGS)
def test_the_automatic_rate_is_stable_for_every_sensing(sensing):
    lowered = 0
    for seed in range(70, 110):
        model = {"sensing": sensing, "m": 7, "init_scale": 1e-3, "delta": 1}
        instance = Instance.draw(3, 1, 1 + (seed > 100), seed, **model)
        run = train(instance, learning_rate="auto")
        assert run.outcome in ("recovered", "overfit", "stalled")
        assert np.array_equal(train(instance, learning_rate=run.learning_rate).curve, run.curve)
        lowered += run.learning_rate < Trainer(instance, Training(learning_rate="auto")).task.rate
    assert lowered or sensing != "goe"


def test_a_run_resumes_at_its_lowered_rate():
    instance = Instance.draw(3, 1, 1, 82, sensing="goe", m=7, init_scale=1e-3, delta=1)
    training = Training(learning_rate="auto")
    trainer = Trainer(instance, training)
    while (run := trainer.advance()) is None:
        saved, trainer = trainer.snapshot(), Trainer(instance, training)
        trainer.restore(saved)
    assert np.array_equal(run.curve, train(instance, learning_rate="auto").curve)


def test_decay_need_not_make_the_minimiser_unique():
    model = {"spectrum_exponent": 1, "sensing": "centred", "delta": 0.5, "init": "gaussian"}
    instance = Instance.draw(30, "d", 27, 1, **model)
    runs = [train(instance, engine, weight_decay=0.01) for engine in ("erm", "flow")]
    one, other = (run.train_loss + 0.01 * run.student.trace() for run in runs)
    assert one == pytest.approx(other, rel=1e-6)
    assert [run.optimal for run in runs] == [True, True]
    assert [run.mse for run in runs] == pytest.approx([2.47, 2.30], abs=0.05)
