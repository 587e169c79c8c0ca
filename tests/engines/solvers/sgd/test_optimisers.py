"""`sgd` and `adam`, against a NumPy loop and against the population flow."""

import itertools

import numpy as np
import pytest
import references
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from studies import sweep, table

from qsweep import Instance, LearningRateWarning, QsweepError, train
from qsweep.analysis.fit_settings import Fit
from qsweep.engines.recording_settings import Recording
from qsweep.engines.settings import Training
from qsweep.engines.solvers.sgd.batches import Batches
from qsweep.engines.training.trainer import Trainer
from qsweep.model.sensing import unfold
from qsweep.sweep import report_stages
from qsweep.theory import population

FOREVER = {"threshold": 0}


def batches_of(instance, steps, **options):
    """The samples and labels that each step sees."""
    batches = Batches(Trainer(instance, Training(engine="sgd", **options)).task)
    for step in range(steps):
        sensing, labels = batches.take(step)
        yield sensing.inputs, labels


def written_out(instance, batches):
    centre = instance.covariance * (instance.sensing == "centred")
    for samples, labels in batches:
        outer = samples[:, :, None] * samples[:, None, :]
        yield unfold(samples) if instance.sensing == "goe" else outer - centre, labels


@pytest.mark.parametrize("engine", [{"engine": "sgd", "momentum": 0.9}, {"engine": "adam"}])
@pytest.mark.parametrize(
    ("d", "m", "n"), [(1, 1, 3), (4, 4, 12), (5, 11, 23), (9, 3, 30), (16, 40, 49), (35, 35, 70)]
)
def test_full_batches_equal_a_numpy_loop(engine, d, m, n):
    instance = Instance.draw(d, 2, n, seed=1, m=m, init="gaussian", label_noise=0.2)
    options = engine | {"learning_rate": 2e-4, "weight_decay": 0.05}
    run = train(instance, max_steps=1000, **FOREVER, **options)
    everything = itertools.repeat((references.matrices(instance), instance.labels), 1000)
    expected = references.optimise(instance, batches=everything, **options)
    assert (run.outcome, run.final_time) == ("unfinished", pytest.approx(0.2))
    assert np.abs(run.student - expected).max() < 1e-9
    assert run.population_loss == pytest.approx(references.population_loss(instance, expected))
    assert run.train_loss == pytest.approx(instance.train_loss(expected))


@pytest.mark.slow
@settings(max_examples=60)
@given(
    engine=st.sampled_from(
        [{"engine": "sgd"}, {"engine": "sgd", "momentum": 0.5}, {"engine": "adam"}]
    ),
    sizes=st.tuples(st.integers(2, 36), st.integers(1, 40), st.integers(2, 50)),
    model=st.sampled_from(
        [
            {},
            {"init": "gaussian", "inputs": "sphere", "label_noise": 0.5},
            {"init": "gaussian", "sensing": "centred"},
            {"init": "gaussian", "sensing": "centred", "covariance_exponent": 1},
            {"init": "gaussian", "sensing": "goe"},
        ]
    ),
    batch=st.fixed_dictionaries({"batch_size": st.integers(1, 30), "online": st.booleans()}),
    decay=st.sampled_from([0, 0.2]),
)
def test_minibatches_equal_a_loop_on_the_same_batches(engine, sizes, model, batch, decay):
    d, m, n = sizes
    instance = Instance.draw(d, 2, n, m=m, **model)
    options = engine | {"learning_rate": 1e-5, "weight_decay": decay}
    run = train(instance, max_steps=150, **FOREVER, **options, **batch)
    seen = written_out(instance, batches_of(instance, 150, **batch))
    assert np.abs(run.student - references.optimise(instance, batches=seen, **options)).max() < 1e-9


def test_plain_sgd_is_exact_descent():
    instance = Instance.draw(6, 2, 40)
    sgd, exact = train(instance, "sgd"), train(instance, "gd-exact")
    assert sgd.outcome == "recovered"
    assert exact.time <= sgd.time <= 1.01 * exact.time


def test_batches_are_fair_draws_from_the_training_set():
    instance = Instance.draw(3, 1, 10)
    seen = list(batches_of(instance, 3000, batch_size=3))
    rows = np.array([np.nonzero(x[:, :1] == instance.inputs[:, 0])[1] for x, _ in seen])
    assert np.array_equal(instance.labels[rows], [y for _, y in seen])
    assert {len(set(batch)) for batch in rows} == {3}
    for counted in (10 * rows[:, 0] + rows[:, 2], 10 * rows[:-1, 0] + rows[1:, 0]):
        counts = np.bincount(counted)
        assert chisquare(counts[counts > 0]).pvalue > 1e-3
    other = next(batches_of(Instance(instance.inputs, instance.teacher, seed=1), 1, batch_size=9))
    assert not np.array_equal(other[1], next(batches_of(instance, 1, batch_size=9))[1])


def test_online_batches_are_fresh_and_of_the_model():
    instance = Instance.draw(4, 2, 5, label_noise=0.5, covariance_exponent=1)
    seen = list(batches_of(instance, 40, batch_size=4000, online=True))
    x, y = (np.concatenate(part) for part in zip(*seen, strict=True))
    assert len(np.unique([*x[:, 0], *instance.inputs[:, 0]])) == len(x) + 5
    assert x.T @ x / len(x) == pytest.approx(instance.covariance, abs=0.03)
    assert np.std(y - ((x @ instance.teacher) * x).sum(axis=1)) == pytest.approx(0.5, rel=0.01)


def test_online_sgd_approaches_the_population_flow():
    """Its distance falls as √η."""

    def distance(rate, seed):
        instance = Instance.draw(6, 2, 8, seed)
        run = train(instance, "sgd", online=True, learning_rate=rate, max_time=1, **FOREVER)
        flow = population.matrix_flow(instance.teacher, [1.0])[-1]
        return np.linalg.norm(run.student - flow) / np.linalg.norm(flow)

    means = [np.mean([distance(rate, seed) for seed in range(8)]) for rate in (1e-3, 1e-4, 1e-5)]
    assert means[-1] < 0.005
    assert np.divide(means[:-1], means[1:]) == pytest.approx(10**0.5, rel=0.4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"engine": "sgd", "momentum": 0.5, "batch_size": 5},
        {"engine": "adam", "batch_size": 5},
        {"engine": "adam", "batch_size": 200, "online": True},
    ],
)
def test_a_run_that_is_restored_at_every_pause_is_bit_identical(options):
    instance, recording = Instance.draw(24, 1, 60, m=30), Recording(record=["eigenvalues"])
    steps = 500 if "online" in options else 400_000
    training = Training(learning_rate=1e-4, max_steps=steps, **FOREVER, **options)
    trainer, pauses = Trainer(instance, training, recording), 0
    while (run := trainer.advance()) is None:
        saved, trainer = trainer.snapshot(), Trainer(instance, training, recording)
        trainer.restore(saved)
        pauses += 1
    whole = train(instance, record="eigenvalues", **training.model_dump())
    assert pauses >= 3
    assert np.array_equal(run.student, whole.student)
    assert np.array_equal(run.curve, whole.curve)
    assert np.array_equal(run._samples["eigenvalues"], whole._samples["eigenvalues"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "model", "options", "outcome"),
    [
        (60, {}, {"engine": "sgd", "batch_size": 4, "learning_rate": "auto"}, "recovered"),
        (60, {}, {"engine": "adam", "batch_size": 8, "learning_rate": 0.001}, "recovered"),
        (6, {}, {"engine": "sgd", "batch_size": 4, "learning_rate": "auto"}, "overfit"),
        (60, {"label_noise": 1}, {"engine": "sgd", "momentum": 0.5}, "stalled"),
        (60, {"label_noise": 1}, {"engine": "sgd", "batch_size": 20}, "unfinished"),
        (6, {}, {"engine": "adam"}, "unfinished"),
    ],
)
def test_when_a_run_stops(n, model, options, outcome):
    run = train(Instance.draw(4, 4, n, **model), **options)
    assert run.outcome == outcome
    assert (run.population_loss < 1e-5) == (outcome == "recovered")
    assert (round(run.final_time / run.learning_rate) == 10**7) == (outcome == "unfinished")


@pytest.mark.parametrize("options", [{"batch_size": 1}, {"momentum": 0.9}])
def test_the_rate_advised_after_divergence_is_stable(options):
    instance = Instance.draw(8, 1, 40)
    with pytest.warns(LearningRateWarning):
        run = train(instance, "sgd", learning_rate=0.2, **options)
    assert run.outcome == "diverged"
    again = train(instance, "sgd", learning_rate=run.stable_learning_rate, max_steps=1e5, **options)
    assert again.train_loss < 0.01 * again.curve[0, 1]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"engine": "gd", "batch_size": 4}, "batch_size is for sgd and adam"),
        ({"engine": "flow", "online": True}, "online is for sgd and adam"),
        ({"engine": "adam", "momentum": 0.9}, "momentum is for sgd"),
        ({"engine": "adam", "learning_rate": "auto"}, "no limit of stability"),
        ({"engine": "sgd", "momentum": 1}, "momentum"),
        ({"engine": "sgd", "batch_size": 0}, "batch_size"),
    ],
)
def test_what_is_not_supported_is_refused_with_the_config(tmp_path, options, reason):
    with pytest.raises(QsweepError, match=reason):
        sweep(tmp_path, {"d": 4, "n": 12} | options)
    assert not list(tmp_path.iterdir())


def test_a_sweep_gives_the_runs_of_python_and_fits_them(tmp_path):
    options = {"batch_size": 4, "learning_rate": 0.003, "threshold": 0.01, "max_steps": 1e5}
    entry = {"d": 4, "n": [10, 12, 14, 16, 20], "seeds": 12, "engine": ["sgd", "adam"]}
    sweep(tmp_path, entry | options)
    for row in table(tmp_path).query("seed == 3").itertuples():
        run = train(Instance.draw(4, 1, row.n, 3), row.engine, **options)
        assert (run.outcome, run.population_loss) == (row.outcome, row.population_loss)
    report_stages.fit(tmp_path, Fit())
    thresholds = table(tmp_path, "thresholds")
    assert sorted(thresholds["engine"]) == ["adam", "sgd"]
    assert thresholds["points"].tolist() == [5, 5]
    assert "ok" in thresholds["status"].tolist()
