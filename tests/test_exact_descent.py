import numpy as np
import pytest
import references
from hypothesis import given, settings
from hypothesis import strategies as st

from qsweep import Instance, train, train_many


def exact(instance, steps, learning_rate=0.001, **options):
    options = {"threshold": 0, "max_steps": steps, "learning_rate": learning_rate} | options
    return train(instance, "gd-exact", **options)


@pytest.mark.parametrize(
    ("d", "n"),
    [(1, 1), (2, 5), (3, 7), (4, 12), (4, 13), (5, 3), (7, 23), (8, 25), (13, 41), (16, 48),
     (19, 55), (33, 97), (70, 251)],
)  # fmt: skip
def test_equals_a_numpy_loop(d, n):
    instance = Instance.draw(d, 2, n, seed=1)
    run = exact(instance, 1000)
    expected = references.final_student(instance, 0.001, 1000)
    assert (run.outcome, run.final_time) == ("unfinished", pytest.approx(1.0))
    assert np.abs(run.student - expected).max() < 1e-10
    assert run.population_loss == pytest.approx(references.population_loss(instance, expected))
    assert run.train_loss == pytest.approx(instance.train_loss(expected))


@settings(max_examples=60)
@given(
    d=st.integers(1, 21),
    n=st.integers(1, 70),
    m=st.integers(1, 30),
    model=st.fixed_dictionaries(
        {
            "init": st.sampled_from(["identity", "gaussian"]),
            "init_scale": st.sampled_from([1e-3, 1]),
            "teacher_scale": st.sampled_from([0.3, 1]),
            "label_noise": st.sampled_from([0, 0.5]),
            "inputs": st.sampled_from(["gaussian", "rademacher", "sphere"]),
        }
    ),
    decay=st.sampled_from([0, 0.2]),
)
def test_every_option_equals_a_loop_on_the_actual_weights(d, n, m, model, decay):
    instance = Instance.draw(d, 3, n, m=m, **model)
    run = exact(instance, 60, 1e-4, weight_decay=decay)
    expected = references.final_student(instance, 1e-4, 60, decay)
    assert (run.outcome, run.final_time) == ("unfinished", pytest.approx(60e-4))
    assert np.abs(run.student - expected).max() < 1e-10
    assert run.population_loss == pytest.approx(instance.population_loss(expected), rel=1e-10)


def test_a_step_follows_the_finite_difference_gradient():
    instance = Instance.draw(4, 2, 9, m=3, init="gaussian", label_noise=0.3)
    factor, decay, rate = instance.weights.T / np.sqrt(3), 0.2, 0.01

    def objective(b):
        return instance.train_loss(b @ b.T) + decay * np.trace(b @ b.T)

    nudges = 1e-6 * np.eye(12).reshape(12, 4, 3)
    gradient = [(objective(factor + e) - objective(factor - e)) / 2e-6 for e in nudges]
    moved = factor - rate / 2 * np.reshape(gradient, (4, 3))  # (A.1) is the flow of half the loss
    run = exact(instance, 1, rate, weight_decay=decay)
    assert run.student == pytest.approx(moved @ moved.T, abs=1e-8)


def test_time_is_the_first_step_below_the_threshold():
    instance = Instance.draw(3, 5, 30)
    losses = (
        references.population_loss(instance, student)
        for student in references.descend_weights(instance, 0.01, 10**5)
    )
    first = next(step for step, loss in enumerate(losses, 1) if loss < 1e-5)
    assert train(instance, "gd-exact", learning_rate=0.01).time == pytest.approx(0.01 * first)


def test_train_many_equals_train_at_mixed_sizes():
    instances = [Instance.draw(d, 1, 3 * d, seed) for d in (4, 7) for seed in range(3)]
    runs = train_many(iter(instances), engine="gd-exact", max_steps=5000)
    for instance, run in zip(instances, runs, strict=True):
        assert np.array_equal(run.student, train(instance, "gd-exact", max_steps=5000).student)
