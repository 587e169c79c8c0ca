"""Every row of a curve and of a trajectory is right, with a teacher or without."""

import itertools

import numpy as np
import pytest
import references

from qsweep import Instance, train

RATE, STEPS = 2e-4, 4217


def variants(seed):
    """One problem with its teacher, with a test set in its place, and with neither."""
    rng = np.random.default_rng([20, seed])
    d, sensing = int(rng.integers(2, 7)), ["rank-one", "centred", "goe"][seed % 3]
    model = {"sensing": sensing, "label_noise": rng.choice([0, 0.5]), "init": "gaussian"}
    model["m"], n = int(rng.integers(1, d + 2)), int(rng.choice([8, 25, 70]))
    drawn, more = (Instance.draw(d, 2, size, seed, **model) for size in (n, n + 30))
    given = {"labels": drawn.labels, "weights": drawn.weights, "sensing": sensing}
    test = {"test_inputs": more.inputs[n:], "test_labels": more.labels[n:]}
    held_out, y = references.matrices(more)[n:], more.labels[n:]

    def test_loss(student):
        return np.mean((y - np.tensordot(held_out, student)) ** 2) / 2

    scores = [drawn.population_loss, test_loss, lambda _: np.nan]
    instances = [drawn, Instance(drawn.inputs, **given, **test), Instance(drawn.inputs, **given)]
    return drawn, rng.choice([0, 0.2]), zip(instances, scores, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["gd-exact", "sgd", "adam", "gd", "flow"])
@pytest.mark.parametrize("seed", range(6))
def test_whole_outputs_are_those_of_a_loop(engine, seed):
    drawn, decay, cases = variants(seed)
    batches = itertools.repeat((references.matrices(drawn), drawn.labels), STEPS)
    rule = "adam" if engine == "adam" else "sgd"
    path = np.array([*references.students(drawn, rule, batches, RATE, weight_decay=decay)])
    within = 0.02 if engine in ("gd", "flow") else 1e-7
    options = {"learning_rate": RATE, "max_steps": STEPS, "weight_decay": decay, "threshold": 0}
    for (instance, score), times in itertools.product(cases, [None, [0, 0.01, 0.1234, 0.8]]):
        run = train(
            instance, engine, record=["eigenvalues", "student"], record_times=times, **options
        )
        students = path[np.rint(run.curve[:, 0] / RATE).astype(int)]
        assert len(run.curve) > 25
        assert run.curve[:, 1] == pytest.approx([*map(drawn.train_loss, students)], rel=2 * within)
        assert run.curve[:, 2] == pytest.approx([*map(score, students)], rel=within, nan_ok=True)
        found = run.trajectory
        assert found["time"].tolist() == (times or run.curve[:, 0].tolist())
        for time, eigenvalues, student in found.itertuples(index=False):
            expected = path[round(time / RATE)]
            allowed = within * np.abs(expected).max()
            assert student == pytest.approx(expected, abs=allowed)
            assert eigenvalues == pytest.approx(np.linalg.eigvalsh(expected)[::-1], abs=allowed)
        assert np.array_equal(train(instance, engine, **options).curve, run.curve, equal_nan=True)


@pytest.mark.parametrize("seed", range(9))
def test_the_minimisers_curve_is_that_of_its_students(seed):
    drawn, decay, cases = variants(seed)
    for instance, score in cases:
        run = train(instance, "erm", weight_decay=decay, max_steps=500, record="student")
        students = run.trajectory["student"]
        assert run.curve[:, 0].tolist() == run.trajectory["time"].tolist()
        assert run.curve[:, 1] == pytest.approx([*map(drawn.train_loss, students)], 1e-4, 1e-22)
        assert run.curve[:, 2] == pytest.approx([*map(score, students)], nan_ok=True)


@pytest.mark.parametrize("engine", ["flow", "gd"])
def test_the_manuals_example_shows_its_early_stopping_minimum(engine):
    x = np.random.default_rng(1).normal(size=(300, 5)) * [3, 1, 1, 0.5, 0.1]
    y = np.abs(x[:, 0] * x[:, 1])
    data = Instance(x[:200], labels=y[:200], test_inputs=x[200:], test_labels=y[200:])
    run, exact = (
        train(data, name, learning_rate=2e-5, max_time=40, record="eigenvalues")
        for name in (engine, "gd-exact")
    )
    assert run.curve[0, 2] == pytest.approx(143.06, abs=0.005)
    assert run.trajectory["eigenvalues"][0] == pytest.approx(np.ones(5))
    assert run.curve == pytest.approx(exact.curve, rel=0.01)
    whole = train(data, engine, learning_rate=2e-5, record="student")
    assert whole.curve[:, 2] == pytest.approx(
        [*map(data.population_loss, whole.trajectory["student"])]
    )
    assert whole.curve[:, 2].min() < whole.population_loss


@pytest.mark.parametrize("n", [20, 80])
def test_a_test_loss_that_falls_to_zero_is_followed_all_the_way(n):
    drawn = Instance.draw(4, 6, n + 40)
    x, y = drawn.inputs, drawn.labels
    data = Instance(x[:n], labels=y[:n], test_inputs=x[n:], test_labels=y[n:])
    run, exact = (train(data, name, learning_rate=1e-3) for name in ("flow", "gd-exact"))
    assert (run.outcome, exact.outcome) == ("fitted", "fitted")
    rows = np.flatnonzero(exact.curve[:, 2] > 1e-8)
    assert run.curve[rows] == pytest.approx(exact.curve[rows], rel=0.05)
