"""Training on PyTorch's tensors against NumPy, with changes taken in float16 as on a card."""

import gc
import math
import weakref

import numpy as np
import pytest

from qsweep import Instance, QsweepError, train
from qsweep.devices.device_selection import choose_device
from qsweep.devices.numpy_device import HOST, to_host
from qsweep.engines import solver_choice
from qsweep.engines.flop_counts import StepCosts
from qsweep.engines.settings import Training
from qsweep.engines.training.multiple_starts import trainer_for
from qsweep.model.model_settings import Ensemble

MODELS = [
    {},
    {"sensing": "centred", "inputs": "sphere", "covariance_exponent": 0.5},
    {"sensing": "goe", "label_noise": 0.5},
    {"inputs": "rademacher", "m": 3, "init": "spectral"},
]


@pytest.fixture
def matrix_free(monkeypatch):
    monkeypatch.setattr(StepCosts, "price", lambda *_: math.inf)


def finish(trainer):
    while (run := trainer.advance()) is None:
        pass
    return run


def assert_same_end(run, expected):
    assert (run.outcome, run.optimal) == (expected.outcome, expected.optimal)
    assert type(run.student) is np.ndarray and run.student.dtype == float
    if expected.mse is not None:
        assert run.mse == pytest.approx(expected.mse, rel=1e-4)
    assert run.train_loss == pytest.approx(expected.train_loss, rel=1e-4)


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
@pytest.mark.parametrize("model", MODELS)
def test_products_in_both_precisions(model, scale, tensors, monkeypatch):
    from qsweep.engines.objectives.gpu_sensing import GpuOperator, GpuProducts

    monkeypatch.setattr("qsweep.devices.gpu_samples._MOST_ROWS", 32)
    device, operator = choose_device(tensors), Instance.draw(11, 2, 90, **model).operator
    rng, twin = np.random.default_rng(0), GpuOperator(operator, device)
    matrix, values = scale * rng.normal(size=(11, 11)), scale * rng.normal(size=90)
    close = {"rtol": 1e-10, "atol": 1e-12 * scale}
    np.testing.assert_allclose(twin.measure(matrix), operator.measure(matrix), **close)
    np.testing.assert_allclose(twin.adjoint(values), operator.adjoint(values), **close)
    matrix += matrix.T
    assert twin.population_loss(matrix) == pytest.approx(
        operator.population_loss(matrix), abs=0, rel=1e-12
    )
    exact, products = operator.adjoint(-operator.measure(matrix)), GpuProducts(twin)
    error = to_host(products.response(device.put(matrix))) - exact
    assert 0.1 < np.linalg.norm(error) / np.linalg.norm(exact) / products.roughness < 3


@pytest.mark.parametrize("model", MODELS)
def test_the_minimiser_equals_numpys(model, tensors):
    instance = Instance.draw(9, 4, 36, **model)
    run = train(instance, "erm", device=tensors, weight_decay=0.3)
    assert_same_end(run, train(instance, "erm", weight_decay=0.3))
    assert run.train_loss == pytest.approx(instance.train_loss(run.student), rel=1e-10)
    assert run.population_loss == pytest.approx(instance.population_loss(run.student), rel=1e-10)


def test_the_minimiser_recovers_and_overfits(tensors):
    runs = [train(Instance.draw(8, 4, n), "erm", device=tensors) for n in (60, 12)]
    assert [(run.outcome, run.optimal) for run in runs] == [("recovered", True), ("overfit", True)]


@pytest.mark.parametrize("sensing", ["rank-one", "centred", "goe"])
def test_message_passing_equals_numpys(sensing, tensors):
    instance = Instance.draw(16, 8, 80, sensing=sensing, label_noise=1, teacher_scale=2)
    run, expected = (train(instance, "amp", device=d, max_steps=25) for d in (tensors, "cpu"))
    assert (run.outcome, run.final_time) == (expected.outcome, expected.final_time)
    np.testing.assert_allclose(run.student, expected.student, atol=1e-7)
    np.testing.assert_allclose(run.curve, expected.curve, rtol=1e-7)


def test_several_starts_and_labels_alone(tensors):
    instance = Instance.draw(6, 2, 18, init="gaussian", starts=2)
    settings = {"engine": "erm", "weight_decay": 0.3}
    assert_same_end(train(instance, device=tensors, **settings), train(instance, **settings))
    inputs = instance.inputs * [1e-2, 1, 1, 1, 1, 3]
    own = Instance(inputs, labels=instance.labels, test_inputs=inputs, test_labels=instance.labels)
    run = train(own, device=tensors, **settings)
    assert_same_end(run, train(own, **settings))
    assert run.population_loss == pytest.approx(run.train_loss)


@pytest.mark.usefixtures("matrix_free")
@pytest.mark.parametrize("model", MODELS[:3])
def test_the_flow_equals_numpys(model, tensors):
    instance = Instance.draw(8, 4, 30, **model)
    settings = {"max_time": 2, "learning_rate": "auto", "record": "student"}
    settings |= {"weight_decay": 0.1, "record_times": [0.1234, 1]}
    run, expected = (train(instance, "flow", device=d, **settings) for d in (tensors, "cpu"))
    assert (run.outcome, run.learning_rate) == (expected.outcome, expected.learning_rate)
    np.testing.assert_allclose(run.curve, expected.curve, rtol=1e-3)
    students = (np.stack(one.trajectory["student"]) for one in (run, expected))
    np.testing.assert_allclose(*students, atol=1e-3)


@pytest.mark.usefixtures("matrix_free")
@pytest.mark.parametrize(
    "settings",
    [
        {"engine": "erm", "weight_decay": 0.3},
        {"engine": "flow", "max_time": 0.5},
        {"engine": "amp", "max_steps": 15},
    ],
)
def test_a_checkpoint_moves_between_devices(settings, tensors):
    instance, training = Instance.draw(7, 3, 18), Training(**settings)
    card = choose_device(tensors)

    def by_way_of(*devices):
        trainer = trainer_for(instance, training, device=devices[0])
        for device in devices[1:]:
            assert [trainer.advance() for _ in range(5)] == [None] * 5
            saved, trainer = trainer.snapshot(), trainer_for(instance, training, device=device)
            assert {type(array) for array in saved.values()} == {np.ndarray}
            trainer.restore(saved)
        return finish(trainer)

    whole = by_way_of(card)
    assert np.array_equal(by_way_of(card, card).student, whole.student)
    moved = by_way_of(card, HOST, card)
    assert moved.outcome == whole.outcome and moved.mse == pytest.approx(whole.mse, rel=1e-4)


@pytest.mark.parametrize("engine", ["erm", "flow", "amp"])
def test_a_run_takes_no_product_on_the_host_and_frees_the_card(engine, tensors, monkeypatch):
    instance = Instance.draw(5, 2, 20, sensing="centred")
    for name in ("measure", "adjoint"):
        monkeypatch.setattr(f"qsweep.model.sensing.RankOne.{name}", None)
    trainer = trainer_for(
        instance, Training(engine=engine, max_steps=3), device=choose_device(tensors)
    )
    samples = weakref.ref(trainer.task.objective.sensing.samples)
    gc.disable()
    try:
        run = finish(trainer)
        del trainer
        assert run.outcome == "unfinished" and samples() is None
    finally:
        gc.enable()


def test_other_engines_stay_on_the_cpu_and_say_so(tensors):
    instance = Instance.draw(3, 1, 6)
    with pytest.warns(UserWarning, match="stays on the CPU: a GPU takes erm"):
        run = train(instance, "gd-exact", device=tensors, max_steps=100)
    assert np.array_equal(run.student, train(instance, "gd-exact", max_steps=100).student)


def test_a_run_that_cannot_fit_is_refused(tensors, monkeypatch):
    monkeypatch.setattr("qsweep.devices.torch_device.TorchDevice.total_memory", lambda _: 10**8)
    with pytest.raises(QsweepError, match=r"this run needs 1\.0 GB of memory; device .* has 0\.1"):
        train(Instance.draw(3, 1, 6), "erm", device=tensors)


@pytest.mark.parametrize(
    ("engine", "d", "n", "taken"),
    [
        ("erm", 50, 750, False),
        ("erm", 200, 12_000, True),
        ("amp", 200, 12_000, True),
        ("flow", 400, 48_000, True),
        ("flow", 400, 1200, False),  # it ends in implicit steps
        ("gd", 400, 48_000, False),
    ],
)
def test_which_runs_a_card_takes(engine, d, n, taken):
    assert (
        solver_choice.goes_to_gpu(
            Ensemble(d=d, m_star=1), Training(engine=engine), np.array(n, float)
        )
        == taken
    )
