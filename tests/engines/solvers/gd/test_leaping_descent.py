"""The leaping engine, and the ways in which a run can end."""

import cvxpy
import numpy as np
import pytest
import references
from hypothesis import given, settings
from hypothesis import strategies as st

from qsweep import Instance, LearningRateWarning, QsweepError, certify, train, train_many
from qsweep.engines.default_loss_threshold import with_threshold
from qsweep.engines.settings import Training
from qsweep.engines.training.trainer import Trainer

ENGINES = ["gd", "gd-exact", "flow"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("d", "m_star", "n", "model"),
    [
        (4, 1, 12, {}),
        (7, 2, 29, {}),
        (8, 1, 24, {}),
        (6, 12, 100, {}),
        (6, 3, 40, {"init_scale": 1e-10}),
        (6, 1, 80, {"m": 1, "init": "gaussian"}),
        (6, 1, 30, {"inputs": "rademacher"}),
    ],
)
@pytest.mark.parametrize("share", [0.02, 0.3, 0.95])
def test_time_equals_exact_descent_wherever_that_is_stable(d, m_star, n, model, share):
    instance = Instance.draw(d, m_star, n, **model)
    sharpest = max(references.sharpness(instance, a) for a in (instance.teacher, np.eye(d)))
    leapt, exact = (
        train(instance, engine, learning_rate=share * 2 / sharpest, max_steps=10**8)
        for engine in ("gd", "gd-exact")
    )
    assert leapt.outcome == exact.outcome == "recovered"
    assert leapt.time == pytest.approx(exact.time, rel=0.01)


@pytest.mark.parametrize("excess", [1.001, 1.02, 1.2, 2, 50])
@pytest.mark.parametrize("seed", range(3))
def test_an_unstable_rate_never_recovers_and_the_advice_works(excess, seed):
    instance = Instance.draw(8, 1, 32, seed)
    rate = excess * 2 / references.sharpness(instance, instance.teacher)
    assert train(instance, "flow", learning_rate=rate).outcome == "recovered"
    for engine in ("gd", "gd-exact"):
        with pytest.warns(LearningRateWarning, match="should be stable"):
            run = train(instance, engine, learning_rate=rate)
        assert run.outcome in ("oscillating", "diverged")
        assert run.time is None
        assert run.final_time / rate < 2e6
        assert train(instance, learning_rate=run.stable_learning_rate).outcome == "recovered"


@settings(max_examples=150)
@given(
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 60), st.integers(0, 99)),
    model=st.fixed_dictionaries(
        {},
        optional={
            "m": st.integers(1, 12),
            "init": st.just("gaussian"),
            "init_scale": st.sampled_from([1e-6, 30]),
            "teacher_scale": st.sampled_from([0.01, 100]),
            "label_noise": st.sampled_from([0.1, 100]),
            "inputs": st.sampled_from(["rademacher", "sphere"]),
        },
    ),
    decay=st.sampled_from([0, 0, 0.1, 50]),
)
def test_the_automatic_rate_is_stable_and_is_the_one_recorded(sizes, model, decay):
    instance = Instance.draw(*sizes, **model)
    run = train(instance, learning_rate="auto", weight_decay=decay)
    assert run.outcome in ("recovered", "overfit", "stalled")
    assert run.learning_rate * references.sharpness(instance, instance.teacher) < 2
    again = train(instance, learning_rate=run.learning_rate, weight_decay=decay)
    assert np.array_equal(again.curve, run.curve)


def test_the_automatic_rate_removes_the_bias_of_the_papers():
    instances = [Instance.draw(48, 1, 150, seed) for seed in range(8)]
    with pytest.warns(LearningRateWarning):
        train_many(instances, learning_rate=0.003)
    for instance, run in zip(instances, train_many(instances, learning_rate="auto"), strict=True):
        assert run.time == pytest.approx(train(instance, "flow").time, rel=0.01)
        assert 0.9 < run.learning_rate * references.sharpness(instance, instance.teacher) <= 1


def test_blowing_up_is_called_diverged():
    with pytest.warns(LearningRateWarning):
        run = train(Instance.draw(4, 1, 12), learning_rate=10)
    assert run.outcome == "diverged"
    assert run.final_time <= 30


@pytest.mark.parametrize("engine", ["gd", "flow"])
def test_outcomes_agree_with_certificates(engine):
    instances = [Instance.draw(6, 1, n, seed) for n in (8, 10, 12) for seed in range(25)]
    outcomes = [train(instance, engine, learning_rate=0.001).outcome for instance in instances]
    assert set(outcomes) == {"recovered", "overfit"}
    assert [o == "recovered" for o in outcomes] == [certify(i).unique for i in instances]


@pytest.mark.parametrize("engine", ENGINES)
def test_named_endings(engine):
    overfit = train(Instance.draw(6, 2, 8), engine)
    assert (overfit.outcome, overfit.time) == ("overfit", None)
    assert overfit.final_time < 1e5
    short = train(Instance.draw(4, 1, 12), engine, max_steps=12345)
    assert (short.outcome, short.final_time) == (
        "unfinished",
        pytest.approx(12345 * short.learning_rate),
    )
    at_once = train(Instance.draw(4, 5, 3, teacher="orthonormal"), engine)
    assert (at_once.outcome, at_once.time, len(at_once.curve)) == ("recovered", 0, 1)


@pytest.mark.parametrize("engine", ["gd", "flow"])
@pytest.mark.parametrize("m_star", [1, 8])
def test_threshold_zero_runs_to_the_budget(engine, m_star):
    run = train(Instance.draw(4, m_star, 20), engine, threshold=0)
    assert (run.outcome, run.final_time) == ("unfinished", pytest.approx(1e15 * run.learning_rate))
    assert run.population_loss < 1e-18


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("n", "noise", "decay"), [(12, 0, 0.1), (30, 0.5, 0.03), (60, 0.5, 0), (60, 0, 100)]
)
def test_noise_and_decay_stall_at_the_convex_solution(engine, n, noise, decay):
    instance = Instance.draw(5, 2, n, label_noise=noise, m=7, init="gaussian")
    student, x = cvxpy.Variable((5, 5), PSD=True), instance.inputs
    residuals = references.labels(instance) - cvxpy.sum(cvxpy.multiply(x @ student, x), axis=1)
    objective = cvxpy.sum_squares(residuals) / (2 * n) + decay * cvxpy.trace(student)
    cvxpy.Problem(cvxpy.Minimize(objective)).solve("CLARABEL", tol_gap_abs=1e-10, tol_gap_rel=1e-10)
    run = train(instance, engine, weight_decay=decay)
    assert run.outcome == "stalled"
    assert run.final_time < 1e5
    assert run.student == pytest.approx(student.value, abs=1e-3)
    assert run.spectrum == pytest.approx(np.linalg.eigvalsh(student.value)[::-1], abs=1e-3)


@pytest.mark.parametrize("engine", ENGINES)
def test_phase_retrieval_gets_trapped(engine):
    instances = [Instance.draw(10, 1, 30, seed, m=1, init="gaussian") for seed in range(12)]
    runs = [train(instance, engine, learning_rate=3e-4) for instance in instances]
    assert {run.outcome for run in runs} == {"recovered", "stalled"}
    for instance, run in zip(instances, runs, strict=True):
        time, student = references.solve_flow(instance, 1e5, threshold=1e-5)
        assert (time is None) == (run.outcome == "stalled")
        assert run.student == pytest.approx(student, abs=1e-3)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_saddle_is_not_a_stall(engine):
    assert train(Instance.draw(4, 2, 20, init_scale=1e-60), engine).outcome == "recovered"


@pytest.mark.filterwarnings("ignore::qsweep.LearningRateWarning")
@settings(max_examples=150)
@given(
    sizes=st.tuples(st.integers(1, 6), st.integers(1, 8), st.integers(1, 60), st.integers(0, 99)),
    model=st.fixed_dictionaries(
        {},
        optional={
            "m": st.integers(1, 8),
            "init": st.just("gaussian"),
            "init_scale": st.sampled_from([1e-30, 1e-3, 1e6]),
            "teacher_scale": st.sampled_from([1e-6, 100]),
            "label_noise": st.sampled_from([1e-6, 1]),
            "inputs": st.sampled_from(["rademacher", "sphere"]),
        },
    ),
    training=st.fixed_dictionaries(
        {"engine": st.sampled_from(["gd", "flow"])},
        optional={
            "learning_rate": st.sampled_from([1e-9, 0.05, 1e6]),
            "weight_decay": st.sampled_from([1e-8, 0.1]),
            "threshold": st.sampled_from([0, 1e-12, 1]),
            "max_steps": st.just(50),
        },
    ),
)
def test_any_runs_outcome_is_true_of_its_final_student(sizes, model, training):
    instance = Instance.draw(*sizes, **model)
    settings = with_threshold(Training(**training), instance)
    run = train(instance, **training)
    assert (run.time is not None) == (run.outcome == "recovered")
    assert np.all(np.diff(run.curve[:, 0]) > 0)
    rate, decay, x = run.learning_rate, settings.weight_decay, instance.inputs
    if run.outcome == "diverged":
        assert not run.population_loss < 1e15 * run.curve[0, 2]
        return
    residuals = references.labels(instance) - np.einsum("ki,ij,kj->k", x, run.student, x)
    force, loss = np.sqrt(np.mean(residuals**2)), instance.population_loss(run.student)
    descent = x.T @ (residuals[:, None] * x) / len(x) - decay * np.eye(instance.d)
    size = np.abs(instance.teacher).max() + np.abs(run.student).max()
    pull = np.abs(descent @ run.student).max()
    truths = {
        "recovered": loss < settings.threshold * (1 + 1e-6),
        "overfit": decay == 0 and force < 1e-6 * np.sqrt(loss),
        "stalled": pull < 1e-6 * (force + decay + 1e-6 * size) * size,
        "oscillating": settings.engine == "gd"
        and run.stable_learning_rate is not None
        and rate * (references.sharpness(instance, run.student) + np.linalg.norm(descent, 2)) > 1,
        "unfinished": run.final_time == pytest.approx(training.get("max_steps", 1e15) * rate),
    }
    assert truths[run.outcome]
    assert run.outcome == "recovered" or loss >= settings.threshold * (1 - 1e-3)


@pytest.mark.parametrize(
    ("sizes", "training"),
    [
        ((8, 1, 30), {"engine": "gd-exact", "max_steps": 10**6}),
        ((64, 1, 200), {"engine": "gd", "learning_rate": 0.0005}),
        ((30, 30, 600), {"engine": "flow"}),
        ((32, 1, 96, 6), {"engine": "gd", "learning_rate": 0.006}),
    ],
)
def test_resuming_after_every_slice_changes_no_bit(sizes, training):
    instance, training = Instance.draw(*sizes), Training(**training)
    straight = Trainer(instance, training)
    while (expected := straight.advance()) is None:
        pass
    trainer, slices = Trainer(instance, training), 0
    while (run := trainer.advance()) is None:
        saved, trainer = trainer.snapshot(), Trainer(instance, training)
        trainer.restore(saved)
        slices += 1
    assert slices > 0
    assert run.outcome == expected.outcome
    assert np.array_equal(run.student, expected.student)
    assert np.array_equal(run.curve, expected.curve)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"engine": "newton"}, "'gd', 'gd-exact', 'flow', 'erm', 'amp', 'sgd' or 'adam'"),
        ({"learning_rate": -1}, "learning_rate"),
        ({"max_steps": -1}, "max_steps"),
        ({"learning_rat": 1}, "did you mean 'learning_rate'"),
    ],
)
def test_bad_settings_are_refused(options, words):
    with pytest.raises(QsweepError, match=words):
        train(Instance.draw(2, 1, 3), **options)
