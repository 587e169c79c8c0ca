"""Data beyond the paper's: covariances, inputs of other laws, labels alone, spectral starts.

QSWEEP_DRAWS sets how many honest samples of each size are tried for a false warning.
"""

import itertools
import os
import warnings

import numpy as np
import pytest
import references
from studies import sweep, table

from qsweep import InputLawWarning, Instance, QsweepError, certify, train
from qsweep.engines.settings import ENGINES

LAWS = ["gaussian", "rademacher", "sphere"]


def covariance_of(d, seed=0):
    factor = np.random.default_rng(seed).standard_normal((d, d + 1))
    return factor @ factor.T / d


def coloured(white, covariance):
    values, vectors = np.linalg.eigh(covariance)
    return white @ (vectors * np.sqrt(values)) @ vectors.T


@pytest.mark.parametrize("sensing", ["rank-one", "centred"])
@pytest.mark.parametrize("law", LAWS)
def test_the_loss_under_a_covariance_matches_monte_carlo(sensing, law):
    white, covariance = Instance.draw(4, 2, 200_000, inputs=law), covariance_of(4)
    x, options = coloured(white.inputs, covariance), {"distribution": law, "sensing": sensing}
    student = Instance.draw(4, 3, 1, seed=1).teacher
    for instance in (
        Instance(x, white.teacher, covariance=covariance, **options),
        Instance.draw(4, 2, 200_000, inputs=law, sensing=sensing, covariance_exponent=1.5),
    ):
        halves = np.tensordot(references.matrices(instance), student - instance.teacher) ** 2 / 2
        error = halves.std() / np.sqrt(len(halves))
        assert instance.population_loss(student) == pytest.approx(halves.mean(), abs=4 * error)


def test_the_exponent_gives_variances_of_mean_one():
    instance = Instance.draw(3, 1, 5, covariance_exponent=1)
    assert instance.covariance == pytest.approx(np.diag([18, 9, 6]) / 11)
    assert instance.inputs == pytest.approx(
        Instance.draw(3, 1, 5).inputs @ instance.covariance**0.5
    )


@pytest.mark.parametrize("engine", [name for name in ENGINES if name != "amp"])
@pytest.mark.parametrize("sensing", ["rank-one", "centred"])
@pytest.mark.parametrize(("d", "n"), [(5, 40), (18, 700)])
def test_every_engine_scores_and_stops_by_the_covariance(engine, sensing, d, n):
    white, covariance = Instance.draw(d, 2, n), covariance_of(d) / 2 + np.eye(d) / 4
    x = coloured(white.inputs, covariance)
    instance = Instance(x, white.teacher, covariance=covariance, sensing=sensing)
    run = train(instance, engine, threshold=1e-3)
    error = (run.student - instance.teacher) @ covariance
    expected = np.trace(error @ error) + (sensing == "rank-one") * np.trace(error) ** 2 / 2
    assert run.outcome == "recovered"
    assert run.population_loss == pytest.approx(expected)
    assert (0 if engine == "erm" else 0.8e-3) <= expected <= 1.001e-3


def test_certificates_in_a_sweep_are_those_of_each_covariance(tmp_path):
    sweep(tmp_path, {"d": 6, "n": 11, "seeds": 12, "covariance_exponent": [0, 2]})
    runs = table(tmp_path)
    for row in runs.itertuples():
        instance = Instance.draw(6, 1, 11, row.seed, covariance_exponent=row.covariance_exponent)
        assert certify(instance).unique == row.unique
    assert runs.groupby("seed")["unique"].nunique().max() == 2


def test_honest_inputs_raise_no_warning():
    draws = range(int(os.environ.get("QSWEEP_DRAWS", "5")))
    for d, n, seed in itertools.product([1, 2, 4, 16, 64], [1, 2, 5, 30, 200, 2000], draws):
        covariance = covariance_of(d, seed)
        with warnings.catch_warnings(action="error"):
            for law in LAWS:
                x = Instance.draw(d, 1, n, seed, inputs=law).inputs
                Instance(x.astype(np.float32), np.eye(d), distribution=law)
                Instance(
                    coloured(x, covariance), np.eye(d), distribution=law, covariance=covariance
                )
            if d < 64:
                matrices = Instance.draw(d, 1, n, seed, sensing="goe").inputs
                Instance(matrices, np.eye(d), sensing="goe")


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda x: x / np.arange(1, 17), "covariance="),
        (lambda x: x * 1.3, "covariance="),
        (lambda x: x / 4, "covariance="),
        (lambda x: coloured(x, 0.5 + np.eye(16) / 2), "covariance="),
        (lambda x: x + 1, "their mean is not 0"),
        (np.sign, 'distribution="rademacher"'),
        (lambda x: 4 * x / np.linalg.norm(x, axis=1, keepdims=True), 'distribution="sphere"'),
    ],
)
@pytest.mark.parametrize("n", [48, 1000])
def test_inputs_of_another_law_are_warned_of(change, advice, n):
    for seed in range(10):
        drawn = Instance.draw(16, 1, n, seed)
        with pytest.warns(InputLawWarning, match=advice):
            Instance(change(drawn.inputs), drawn.teacher)


@pytest.mark.parametrize("engine", [name for name in ENGINES if name != "amp"])
def test_labels_alone_train_as_their_teacher_would(engine):
    taught, test = Instance.draw(5, 2, 60, label_noise=0.3), Instance.draw(5, 2, 160)
    x, y = test.inputs[60:], test.labels[60:]
    alone = Instance(taught.inputs, labels=taught.labels, test_inputs=x, test_labels=y)
    options = {"max_steps": 1000, "weight_decay": 0.1, "record": "student"}
    run, expected = (train(instance, engine, **options) for instance in (alone, taught))
    assert run.student == pytest.approx(expected.student, abs=2e-3)
    assert run.train_loss == pytest.approx(taught.train_loss(run.student))
    assert (run.time, run.mse, run.overlap, alone.teacher) == (None,) * 4
    assert list(run.trajectory) == ["time", "student"]
    students = run.trajectory.set_index("time")["student"]
    for time, _, loss in run.curve:
        student = students.iloc[np.abs(students.index - time).argmin()]
        assert loss == pytest.approx(np.mean((y - ((x @ student) * x).sum(axis=1)) ** 2) / 2)


@pytest.mark.parametrize(("n", "outcome"), [(6, "fitted"), (80, "stalled")])
def test_with_no_teacher_and_no_test_set_nothing_is_made_up(n, outcome):
    drawn = Instance.draw(5, 5, n, label_noise=0.1)
    run = train(Instance(3 * drawn.inputs, labels=drawn.labels), learning_rate="auto")
    assert (run.outcome, run.optimal) == (outcome, True)
    assert np.isnan([run.population_loss, *run.curve[:, 2]]).all()


X, Y = np.eye(3), np.ones(3)


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        (lambda: Instance(X), "give a teacher, or labels"),
        (lambda: Instance(X, X, labels=Y), "teacher or labels, not both"),
        (lambda: Instance(X, labels=Y[:2]), "labels"),
        (lambda: Instance(X, labels=Y, test_inputs=X), "needs both"),
        (lambda: Instance(X, labels=Y, test_inputs=X[:, :2], test_labels=Y), "test_inputs"),
        (lambda: Instance(X, X, covariance=-X), "covariance"),
        (lambda: Instance.draw(3, 1, 3, sensing="goe", covariance_exponent=1), "no input vectors"),
        (lambda: Instance.draw(3, 1, 3, init="spectral", starts=2), "all starts would be the same"),
        (lambda: train(Instance(X, labels=Y), record="overlap"), "there is none"),
        (lambda: train(Instance(X, labels=Y), threshold=0.1), "there is none"),
        (lambda: train(Instance(X, labels=Y), "sgd", online=True), "needs a teacher"),
        (lambda: certify(Instance(X, labels=Y)), "teacher"),
    ],
)
def test_refusals(action, reason):
    with pytest.raises(QsweepError, match=reason):
        action()


@pytest.mark.parametrize("m", [1, 3, 12, 20])
def test_a_spectral_start_has_the_top_eigenvectors_and_the_size_of_the_labels(m):
    instance = Instance.draw(12, 1, 100, init="spectral", m=m)
    x, y = instance.inputs, instance.labels
    start = instance.weights.T @ instance.weights / m
    vectors = np.linalg.eigh(x.T @ (y[:, None] * x))[1][:, ::-1]
    rotated = vectors.T @ start @ vectors
    assert rotated == pytest.approx(np.diag(np.sort(rotated.diagonal())[::-1]), abs=1e-9)
    assert np.linalg.matrix_rank(start) == min(m, 12)
    assert np.trace(start) == pytest.approx(y.mean() / np.mean(x**2))
    assert np.allclose(
        Instance(x, instance.teacher, init="spectral", m=m).weights, instance.weights
    )
    alone = Instance(x, labels=y, init="spectral", m=m)
    assert np.abs(alone.weights) == pytest.approx(np.abs(instance.weights), rel=0.1, abs=1e-9)


def test_a_spectral_start_helps_phase_retrieval():
    def recovered(init):
        instances = (Instance.draw(32, 1, 128, seed, m=1, init=init) for seed in range(40))
        return sum(train(instance, "flow").outcome == "recovered" for instance in instances)

    assert recovered("spectral") > recovered("gaussian")
