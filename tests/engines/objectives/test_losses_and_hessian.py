"""Phase retrieval: its losses, the sphere, noise, starts, the Hessian, and few hidden units."""

import numpy as np
import pytest
from references import matrices
from studies import sweep, table

from qsweep import Instance, QsweepError, train
from qsweep.engines.objectives import hessian_spectrum
from qsweep.engines.settings import Training
from qsweep.engines.training.trainer import Trainer
from qsweep.theory import landscape

pytestmark = pytest.mark.filterwarnings("ignore::qsweep.LearningRateWarning")
NEURON = {"m": 1, "init": "gaussian"}


def terms(loss, predictions, labels):
    """ℓ, and its first two derivatives."""
    if loss == "amplitude":
        found, wanted = np.sqrt(predictions), np.sqrt(labels.clip(0))
        return (found - wanted) ** 2 / 2, (1 - wanted / found) / 2, wanted / found**3 / 4
    weights = 1 / (0.1 + np.abs(labels) / np.abs(labels).mean()) if loss == "normalised" else 1
    residuals = predictions - labels
    return weights * residuals**2 / 2, weights * residuals, weights + 0 * labels


def loop(instance, loss, sphere, rate, steps, decay=0.0):
    samples, weights = matrices(instance), instance.weights / np.sqrt(len(instance.weights))
    for step in range(steps + 1):
        weights = weights * np.sqrt(instance.teacher.trace() / np.sum(weights**2) if sphere else 1)
        values, slopes, _ = terms(loss, np.tensordot(samples, weights.T @ weights), instance.labels)
        if step < steps:
            pull = weights @ np.tensordot(slopes, samples, 1) / instance.n
            weights = weights - rate * (pull + decay * weights)
    return weights, values.mean()


CASES = [
    (loss, sphere, sensing)
    for loss, sensings in [
        ("square", ["rank-one"]),
        ("normalised", ["rank-one", "centred", "goe"]),
        ("amplitude", ["rank-one"]),
    ]
    for sensing in sensings
    for sphere in (False, True)
]


def options_of(loss, sphere):
    return {"loss": loss, "constraint": "sphere" if sphere else "none"}


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "sphere", "sensing"), CASES)
@pytest.mark.parametrize("m", [2, 7])
def test_each_loss_and_the_sphere_match_a_loop(loss, sphere, sensing, m):
    instance = Instance.draw(5, 2, 30, sensing=sensing, label_noise=0.5, m=m, init="gaussian")
    options = {"learning_rate": 1e-3, "max_steps": 1500, "weight_decay": 0.05}
    weights, train_loss = loop(instance, loss, sphere, 1e-3, 1500, decay=0.05)
    for engine, within in [("gd-exact", 1e-9), ("sgd", 1e-9), ("gd", 5e-3), ("flow", 1e-2)]:
        run = train(instance, engine, **options, **options_of(loss, sphere))
        assert run.weights == pytest.approx(weights, abs=within), engine
        assert run.train_loss == pytest.approx(train_loss, rel=5 * within), engine
        assert run.population_loss == pytest.approx(instance.population_loss(run.student))


@pytest.mark.parametrize(("loss", "sphere"), [case[:2] for case in CASES if "rank-one" in case])
def test_the_automatic_rate_is_stable_and_a_trap_is_not_optimal(loss, sphere):
    ends = set()
    for seed in range(6):
        instance = Instance.draw(8, 1, [11, 80][seed % 2], seed, **NEURON)
        run = train(instance, learning_rate="auto", **options_of(loss, sphere))
        ends.add((run.outcome, run.optimal))
    assert ends == {("recovered", True), ("stalled", False)}


@pytest.mark.parametrize(("loss", "sphere"), [("normalised", False), ("square", True)])
def test_a_wide_student_reaches_the_convex_minimum(loss, sphere):
    import cvxpy

    instance = Instance.draw(3, 2, 25, label_noise=1)
    student = cvxpy.Variable((3, 3), PSD=True)
    residuals = matrices(instance).reshape(25, -1) @ cvxpy.vec(student, "C") - instance.labels
    weights = terms(loss, instance.labels, instance.labels)[2]
    held = [cvxpy.trace(student) == instance.teacher.trace()] * sphere
    least = cvxpy.Problem(cvxpy.Minimize(weights @ cvxpy.square(residuals) / 50), held).solve()
    run = train(instance, "flow" if sphere else "erm", **options_of(loss, sphere))
    assert (run.outcome, run.optimal) == ("stalled", True)
    assert run.train_loss == pytest.approx(least, rel=1e-4)


def test_langevin_noise_has_its_stationary_variance():
    silent = Instance(np.zeros((1, 30)), labels=[0.0], m=40)
    options = {"engine": "sgd", "temperature": 0.6, "weight_decay": 2, "learning_rate": 0.01}
    run = train(silent, max_steps=1500, record="weights", record_times=[5, 10, 15], **options)
    assert np.var(run.trajectory["weights"].tolist()) == pytest.approx(0.3 / 0.99, rel=0.07)
    instance, training = Instance.draw(3, 1, 9), Training(max_steps=300, **options)
    trainer = Trainer(instance, training)
    while (run := trainer.advance()) is None:
        saved, trainer = trainer.snapshot(), Trainer(instance, training)
        trainer.restore(saved)
    assert np.array_equal(run.weights, train(instance, max_steps=300, **options).weights)


@pytest.fixture(params=[False, True])
def iterating(request, monkeypatch):
    """As for a Hessian that is too large to form, and as usual."""
    if request.param:
        monkeypatch.setattr(hessian_spectrum, "_FORMED_TO", 0)


def dense_hessian(instance, weights, loss, sphere, decay):
    samples, (m, d) = matrices(instance), weights.shape
    _, slopes, second_derivatives = terms(
        loss, np.tensordot(samples, weights.T @ weights), instance.labels
    )
    jacobian = 2 * (weights @ samples).reshape(instance.n, -1)
    first = 2 * np.tensordot(slopes, samples, 1) / instance.n + 2 * decay * np.eye(d)
    hessian = (jacobian.T * second_derivatives) @ jacobian / instance.n + np.kron(np.eye(m), first)
    basis = np.linalg.svd(weights.reshape(1, -1))[2][1:].T if sphere else np.eye(m * d)
    radial = sphere * np.vdot(weights, weights @ first) / np.sum(weights**2)
    values, vectors = np.linalg.eigh(basis.T @ hessian @ basis)
    return values[:3] - radial, (basis @ vectors[:, 0]).reshape(m, d)


@pytest.mark.parametrize(("loss", "sphere", "sensing"), CASES)
@pytest.mark.parametrize("m", [1, 5])
def test_the_hessian_matches_a_dense_one(loss, sphere, sensing, m):
    instance = Instance.draw(9, 1, 40, sensing=sensing, m=m, init="gaussian")
    options = {"learning_rate": 2e-3, "max_steps": 300, "record_times": [0, 0.6]}
    options |= {"weight_decay": 0.1, "record": ["weights", "hessian"]}
    found = train(instance, "gd-exact", **options, **options_of(loss, sphere)).trajectory
    unit = np.linalg.eigh(instance.teacher)[1][:, -1]
    for row in found.itertuples():
        values, vector = dense_hessian(instance, row.weights, loss, sphere, 0.1)
        assert row.hessian == pytest.approx(values, rel=1e-6, abs=1e-6)
        assert row.hessian_overlap == pytest.approx(np.sum((vector @ unit) ** 2), abs=1e-4)
    assert len(found) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("d", "m", "loss", "sphere"),
    [
        (32, 2, "square", False),
        (70, 4, "square", False),
        (90, 3, "normalised", True),
        (17, 17, "square", False),
    ],
)
def test_the_hessian_along_a_slow_tail_whose_eigenvalues_crowd_at_zero(
    d, m, loss, sphere, iterating
):
    instance = Instance.draw(d, 1, 5 * d, m=m, init="gaussian")
    options = {"record": ["weights", "hessian"], "record_times": [0, 0.1, 3, 300]}
    found = train(
        instance, "flow", threshold=0, max_time=300, **options, **options_of(loss, sphere)
    )
    for row in found.trajectory.itertuples():
        values = dense_hessian(instance, row.weights, loss, sphere, 0)[0]
        assert row.hessian == pytest.approx(values, rel=1e-4, abs=1e-8)
    assert len(found.trajectory) == 4


def test_repeated_eigenvalues_are_all_found(iterating):
    instance = Instance.draw(4, 1, 20, m=12)  # eight of its units are zero, and alike
    row = train(instance, max_steps=0, record=["weights", "hessian"]).trajectory.iloc[0]
    expected = dense_hessian(instance, row["weights"], "square", False, 0)[0]
    assert (row["hessian"], np.ptp(expected)) == (pytest.approx(expected), pytest.approx(0))


@pytest.mark.parametrize("engine", ["gd", "gd-exact", "flow", "erm", "sgd", "adam"])
def test_every_engine_records_its_weights(engine):
    instance = Instance.draw(3, 1, 12, m=5, init="gaussian")
    run = train(instance, engine, max_steps=3000, record=["weights", "student"])
    weights = np.array(run.trajectory["weights"].tolist())
    assert weights[0] == pytest.approx(instance.weights / np.sqrt(5))
    assert weights[-1] == pytest.approx(run.weights)
    assert weights.mT @ weights == pytest.approx(np.array(run.trajectory["student"].tolist()))


def test_a_study_tabulates_them(tmp_path):
    entry = {"d": 4, "n": 12, "seeds": 2, "max_steps": [0, 5], "constraint": "sphere", "m": 2}
    assert sweep(tmp_path, entry, record=["weights", "hessian"]) == 4
    first = table(tmp_path, "trajectories").iloc[0]
    run = train(Instance.draw(4, 1, 12, m=2), max_steps=0, constraint="sphere", record="hessian")
    assert np.array(first["weights"].tolist()) == pytest.approx(run.weights)
    assert first["hessian"] == pytest.approx(run.trajectory["hessian"][0])
    assert (run.outcome, len(run.curve)) == ("unfinished", 1)


def test_a_warm_start_has_its_cosine():
    instance = Instance.draw(9, 2, 5, m=4, init="warm", init_overlap=0.3)
    inside = np.linalg.eigh(instance.teacher)[1][:, -2:]
    assert np.linalg.norm(instance.weights, axis=1) == pytest.approx(np.full(4, 3))
    assert np.linalg.norm(instance.weights @ inside, axis=1) == pytest.approx(np.full(4, 0.9))


def test_the_theory_matches_its_tables_and_the_spectral_start():
    assert landscape.hessian_threshold([1, 0.1, 0.01]) == pytest.approx(
        [1.135, 2.167, 2.851], abs=2e-3
    )
    assert landscape.spectral_overlap([0.4, 1, 2, 3]) == pytest.approx(
        [0, 0.231, 0.639, 0.845], abs=2e-3
    )
    starts = (Instance.draw(200, 1, 600, seed, m=1, init="optimal-spectral") for seed in range(6))
    overlaps = [train(instance, max_steps=0).overlap for instance in starts]
    assert np.mean(overlaps) == pytest.approx(landscape.spectral_overlap(3), abs=0.04)


@pytest.mark.parametrize(
    ("model", "training", "message"),
    [
        ({"init": "warm"}, {}, "init_overlap go together"),
        ({"init": "optimal-spectral", "sensing": "goe"}, {}, "is for rank-one"),
        ({"sensing": "centred"}, {"loss": "amplitude"}, "is for rank-one"),
        ({}, {"temperature": 1}, "temperature is for sgd"),
        ({}, {"loss_offset": 1}, "is for loss: normalised"),
        ({}, {"engine": "erm", "constraint": "sphere"}, "held to the sphere"),
        ({}, {"engine": "amp", "record": "hessian"}, "has no weights"),
    ],
)
def test_what_has_no_meaning_is_refused(model, training, message):
    with pytest.raises(QsweepError, match=message):
        train(Instance.draw(3, 1, 9, **model), **training)
