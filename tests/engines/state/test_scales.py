"""No verdict depends on the units of the inputs or of the labels."""

import numpy as np
import pytest

from qsweep import Instance, train
from qsweep.sweep.config import Config
from qsweep.sweep.grid import resolve

pytestmark = pytest.mark.filterwarnings(
    "ignore::qsweep.InputLawWarning", "ignore::qsweep.LearningRateWarning"
)
Z = np.random.default_rng(0).normal(size=(200, 4))
Y = Z**2 @ [1, 0.5, 1, 2]


def problem(seed):
    """A drawn instance, whether it keeps its teacher, and how it is trained."""
    rng = np.random.default_rng([19, seed])
    d = int(rng.integers(2, 7))
    drawn = Instance.draw(
        d,
        int(rng.integers(1, d + 2)),
        int(rng.choice([d, d * (d + 1) // 2 + 2, 60])),
        seed,
        sensing=str(rng.choice(["rank-one", "rank-one", "centred", "goe"])),
        label_noise=rng.choice([0, 0, 0.3]),
        m=int(rng.choice([1, d, d])),
        init="gaussian",
    )
    return drawn, rng.random() < 0.6, {"weight_decay": rng.choice([0, 0, 0.05])}


def in_units(seed, engine, x, y):
    """The run with its inputs times x and its labels times y, and its student in the old units."""
    drawn, taught, training = problem(seed)
    dense = drawn.sensing == "goe"
    inputs, size = drawn.inputs * x ** (1 + dense), y / x**2
    given = {"sensing": drawn.sensing, "weights": drawn.weights * size**0.5}
    given |= {} if dense else {"covariance": x**2 * np.eye(drawn.d)}
    training = {"weight_decay": training["weight_decay"] * y * x**2}
    if taught:  # under goe, E is taken over matrices of the usual size
        instance = Instance(inputs, drawn.teacher * size, noise=y * drawn.noise, **given)
        training["threshold"] = 1e-5 * (size if dense else y) ** 2
    else:
        instance = Instance(inputs, labels=y * drawn.labels, **given)
    budget = {"gd-exact": 10**5, "sgd": 10**5, "erm": 1000}.get(engine)
    run = train(instance, engine, learning_rate=0.004 / (y * x**2), max_steps=budget, **training)
    return run, run.student / size


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["gd", "gd-exact", "flow", "erm", "sgd"])
def test_rescaling_changes_no_verdict(engine):
    """Adam's steps have a length of their own, so no rescaling maps its runs on to each other."""
    rng, seen = np.random.default_rng(0), set()
    for seed in range(50):
        plain, student = in_units(seed, engine, 1.0, 1.0)
        seen.add((plain.outcome, plain.optimal))
        for x, y in [10 ** rng.uniform(-6, 6, 2), rng.choice([1e-6, 1e6], 2)]:
            run, found = in_units(seed, engine, x, y)
            assert (run.outcome, run.optimal) == (plain.outcome, plain.optimal), (seed, x, y)
            if engine != "erm":  # whose minimiser need not be unique
                assert found == pytest.approx(student, abs=1e-3), (seed, x, y)
    wanted = {"recovered", "overfit", "fitted", "stalled"}
    assert seen >= {("stalled", False), *((outcome, True) for outcome in wanted)}


@pytest.mark.parametrize("engine", ["erm", "flow"])
@pytest.mark.parametrize("unit", [1, 1e-4])
def test_labels_that_can_be_fitted_are(engine, unit):
    run = train(Instance(unit * Z, labels=Y), engine)
    assert (run.outcome, run.optimal) == ("fitted", True)
    assert run.train_loss < 1e-16


@pytest.mark.parametrize("engine", ["erm", "flow", "gd"])
@pytest.mark.parametrize("faint", [1e-3, 1e-5, 1e-9, 1e5])
def test_a_badly_scaled_direction_is_never_falsely_optimal(engine, faint):
    rotation = np.linalg.qr(np.random.default_rng(1).normal(size=(4, 4)))[0]
    for turn in [np.eye(4), rotation][: 1 + (faint > 1e-9)]:
        instance = Instance(Z * [1, 1, 1, faint] @ turn, labels=Y)
        run = train(
            instance, engine, learning_rate="auto", max_steps=2000 if engine == "erm" else None
        )
        assert run.train_loss < 1e-9 or not run.optimal


def test_a_minimum_is_optimal_however_its_columns_are_scaled():
    noisy = Y + np.random.default_rng(1).normal(size=len(Y))
    for inputs in (Z * [3, 1, 0.5, 0.1], np.column_stack([Z, Z[:, 0], 0 * Y])):
        for engine in ("flow", "erm"):
            run = train(Instance(inputs, labels=noisy), engine)
            assert (run.outcome, run.optimal) == ("stalled", True)


def test_a_drawn_covariance_hides_no_better_student():
    instance = Instance.draw(6, 6, 100, covariance_exponent=10, label_noise=1e-3, m=2)
    wide = Instance.draw(6, 6, 100, covariance_exponent=10, label_noise=1e-3)
    narrow, best = (train(one, "flow", threshold=0) for one in (instance, wide))
    assert narrow.train_loss > 1.01 * best.train_loss
    assert not narrow.optimal


def test_a_threshold_that_needs_no_training_is_warned_of():
    entry = {"d": 6, "n": 3, "teacher_scale": 1e-4, "init_scale": 1e-4}
    assert resolve(Config.parse({"sweeps": entry | {"threshold": 1e-12}}))[1] == []
    assert resolve(Config.parse({"sweeps": entry}))[1] == []
    loose = entry | {"threshold": 1e-5}
    assert "A = 0 already meets" in resolve(Config.parse({"sweeps": loose}))[1][0]
    with pytest.warns(UserWarning, match="A = 0 already meets the threshold of 1e-05"):
        run = train(Instance.draw(6, 1, 3, teacher_scale=1e-4, init_scale=1e-4), threshold=1e-5)
    assert (run.outcome, run.time) == ("recovered", 0)
