"""The flow with no matrix, against the flow with one; and resuming large runs."""

import tracemalloc

import numpy as np
import pytest
import references

from qsweep import Instance, LearningRateWarning, train
from qsweep.engines import flop_counts
from qsweep.engines.objectives.dense_products import RankOneProducts
from qsweep.engines.settings import Training
from qsweep.engines.solvers.flow import chebyshev
from qsweep.engines.training.multiple_starts import trainer_for

ALWAYS_IMPLICIT, NEVER_IMPLICIT = 0, np.inf


def set_price(monkeypatch, price):
    monkeypatch.setattr(flop_counts.StepCosts, "implicit_step_cost", lambda *_: price)
    monkeypatch.setattr(flop_counts.StepCosts, "always_leaps", lambda *_: not price)


@pytest.fixture
def priced(monkeypatch):
    """Train with this price on an implicit step."""

    def run(price, instance, engine="flow", **training):
        set_price(monkeypatch, price)
        return train(instance, engine, **training)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("price", [NEVER_IMPLICIT, 100])
@pytest.mark.parametrize(
    ("sizes", "model", "training"),
    [
        ((12, 3, 70), {}, {}),
        ((12, 3, 70), {}, {"engine": "gd"}),
        ((12, 4, 90), {"sensing": "centred"}, {"engine": "gd", "learning_rate": "auto"}),
        ((10, 20, 100), {"sensing": "goe"}, {}),
        ((6, 2, 40), {"init_scale": 1e-20}, {}),
        ((16, 1, 100), {"m": 1, "init": "gaussian"}, {}),
        ((2, 2, 4, 23), {}, {"weight_decay": 0.001}),
    ],
)
def test_the_time_of_recovery(priced, price, sizes, model, training):
    instance = Instance.draw(*sizes, **model)
    dense, free = (priced(p, instance, **training) for p in (ALWAYS_IMPLICIT, price))
    assert dense.outcome == free.outcome == "recovered"
    assert free.time == pytest.approx(dense.time, rel=0.005)
    assert free.time != dense.time or price < NEVER_IMPLICIT
    shared = min(len(dense.curve), len(free.curve)) - 1
    assert free.curve[:shared] == pytest.approx(dense.curve[:shared], rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "training", "outcome"),
    [
        ({"sensing": "centred"}, {"max_time": 7.7}, "unfinished"),
        ({"sensing": "centred"}, {"weight_decay": 0.2, "max_time": 100}, "unfinished"),
        ({"sensing": "centred", "delta": 0.5}, {"weight_decay": 0.2}, "stalled"),
        ({"sensing": "centred"}, {}, "overfit"),
        ({"m": 5, "init": "gaussian"}, {}, "stalled"),
    ],
)
def test_the_error_at_the_end(priced, model, training, outcome):
    instance = Instance.draw(24, 12, 170, **model)
    dense, free = (priced(p, instance, **training) for p in (ALWAYS_IMPLICIT, NEVER_IMPLICIT))
    assert dense.outcome == free.outcome == outcome
    assert free.mse == pytest.approx(dense.mse, rel=0.005)
    assert free.optimal == dense.optimal


def test_a_step_of_many_stages_takes_no_product_in_single_precision(priced, monkeypatch):
    counts, rough_at, count = [], [], chebyshev._stage_count
    monkeypatch.setattr(chebyshev, "_stage_count", lambda r: counts.append(count(r)) or counts[-1])
    step, response = chebyshev.Chebyshev._step, RankOneProducts.response

    def saved_during_run(self, base, h):
        with monkeypatch.context() as patch:
            spy = lambda *given: rough_at.append(counts[-1]) or response(*given)  # noqa: E731
            patch.setattr(RankOneProducts, "response", spy)
            return step(self, base, h)

    monkeypatch.setattr(chebyshev.Chebyshev, "_step", saved_during_run)
    run, exact = (priced(price, Instance.draw(5, 1, 14)) for price in (NEVER_IMPLICIT, 0))
    assert max(rough_at) <= 200 < max(counts)
    assert run.time == pytest.approx(exact.time, rel=0.005)


def test_steps_lengthen_after_a_small_start_has_grown_far_sharper(monkeypatch):
    set_price(monkeypatch, NEVER_IMPLICIT)
    instance = Instance.draw(48, 1, 170, m=4, init="gaussian", init_scale=1e-6, sensing="centred")
    trainer = trainer_for(instance, Training(engine="flow", max_time=20, loss="normalised"))
    while trainer.advance() is None:
        pass
    assert trainer.snapshot()["attempts"] < 1000


def test_a_run_with_no_threshold_reaches_its_budget(priced):
    run = priced(NEVER_IMPLICIT, Instance.draw(4, 8, 20), threshold=0)
    assert (run.outcome, run.final_time) == ("unfinished", pytest.approx(3e12))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_leaps_stop_at_the_edge_of_stability(priced, seed):
    instance = Instance.draw(8, 1, 32, seed)
    rate = 2 / references.sharpness(instance, instance.teacher)
    with pytest.warns(LearningRateWarning):
        assert priced(NEVER_IMPLICIT, instance, "gd", learning_rate=1.02 * rate).time is None
    assert priced(NEVER_IMPLICIT, instance, "gd", learning_rate=0.97 * rate).outcome == "recovered"


@pytest.mark.parametrize("engine", ["flow", "erm"])
def test_a_large_run_forms_no_matrix(engine):
    instance, training = Instance.draw(90, 45, 4000, sensing="centred"), {"max_steps": 1000}
    train(instance, engine, max_steps=1)  # compiles
    tracemalloc.start()
    train(instance, engine, weight_decay=0.2, **training)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000**2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "training", "price"),
    [
        ({}, {"engine": "flow", "max_time": 50}, NEVER_IMPLICIT),
        ({}, {"engine": "flow", "weight_decay": 0.1}, 60),
        ({}, {"engine": "gd", "max_time": 50}, NEVER_IMPLICIT),
        ({"sensing": "centred"}, {"engine": "erm", "weight_decay": 0.01}, 0),
        ({"starts": 3}, {"engine": "flow", "max_time": 1}, NEVER_IMPLICIT),
    ],
)
def test_resuming_after_every_slice_changes_no_bit(monkeypatch, model, training, price):
    set_price(monkeypatch, price)
    instance, settings = Instance.draw(12, 5, 50, **model), Training(**training)
    expected, trainer, slices = train(instance, **training), trainer_for(instance, settings), 0
    while (run := trainer.advance()) is None:
        saved, trainer = trainer.snapshot(), trainer_for(instance, settings)
        trainer.restore(saved)
        slices += 1
    assert slices > 1
    assert np.array_equal(run.student, expected.student)
    assert np.array_equal(run.curve, expected.curve)
