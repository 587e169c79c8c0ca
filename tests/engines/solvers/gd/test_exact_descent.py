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
     (19, 55), (33, 97), (70, 251), (3, 2500), (8, 100), (16, 200), (21, 400)],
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


@pytest.mark.parametrize("sensing", ["rank-one", "centred", "goe"])
@pytest.mark.parametrize(
    "model",
    [{}, {"m": 9, "init": "gaussian"}, {"inputs": "rademacher"}, {"covariance_exponent": 4}],
)
@pytest.mark.parametrize("n", [14, 45, 400])
def test_steps_in_a_basis_of_samples_or_by_entry_equal_a_loop(sensing, model, n):
    model = {} if sensing == "goe" and "m" not in model else model
    instance = Instance.draw(14, 3, n, sensing=sensing, label_noise=0.3, **model)
    run = exact(instance, 200, 2e-4, weight_decay=0.2)
    samples = references.matrices(instance)
    batch = samples, np.tensordot(samples, instance.teacher) + instance.noise
    expected = references.optimise(instance, "sgd", [batch] * 200, 2e-4, weight_decay=0.2)
    assert np.abs(run.student - expected).max() < 1e-12


@pytest.mark.filterwarnings("ignore::qsweep.InputLawWarning")
@pytest.mark.parametrize("faint", [0, 1e-14, 1e-7, 1e-2])
@pytest.mark.parametrize("n", [48, 300])
def test_inputs_that_hardly_span_the_space_lose_no_accuracy(faint, n):
    drawn = Instance.draw(16, 2, n)
    inputs = drawn.inputs.copy()
    inputs[:, 5] = inputs[:, 2] + faint * inputs[:, 5]
    instance = Instance(inputs, drawn.teacher)
    expected = references.final_student(instance, 0.001, 500)
    assert np.abs(exact(instance, 500).student - expected).max() < 1e-12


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
