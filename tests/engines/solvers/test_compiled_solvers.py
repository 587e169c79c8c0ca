"""Each kernel against the NumPy path, which is its definition."""

import agreement
import numpy as np
import pytest

from qsweep import Instance, train
from qsweep.engines import solver_choice
from qsweep.engines.objectives import sharpness_and_rates
from qsweep.engines.objectives.objective import Objective, SquareObjective
from qsweep.engines.settings import Training
from qsweep.engines.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::qsweep.LearningRateWarning", "ignore:.*A = 0")
RECORD = {"record": ["overlap", "mse", "eigenvalues", "student"]}


def both(monkeypatch, seed, engine, **changes):
    model, training = agreement.case(seed)
    instance, training = Instance.draw(**model), training | RECORD | changes
    with monkeypatch.context() as patch:
        patch.setattr(solver_choice, "has_kernels", lambda *_: False)
        plain = train(instance, engine, **training)
    return train(instance, engine, **training), plain


def assert_same(compiled, plain, within):
    assert (compiled.outcome, compiled.optimal) == (plain.outcome, plain.optimal)
    if plain.stable_learning_rate is None:  # or else rounding has been magnified
        assert compiled.curve == pytest.approx(plain.curve, rel=within, abs=1e-14)
        for name, values in plain._samples.items():
            assert compiled._samples[name] == pytest.approx(values, rel=within, abs=within), name


def test_exact_steps(monkeypatch):
    seen = set()
    for seed in [35, 251, 725, *range(20_000, 20_024)]:  # the first three dip between two checks
        times = None if seed % 2 else [0, 0.1, 1.234, 5]
        options = [{}, {}, {"weight_decay": 1}, {"learning_rate": 0.3}][seed % 4 * (seed > 999)]
        runs = both(monkeypatch, seed, "gd-exact", max_steps=3000, record_times=times, **options)
        assert_same(*runs, within=1e-8)
        seen.add(runs[0].outcome)
    monkeypatch.setattr(agreement, "case", lambda _: ({"d": 4, "m_star": 4, "n": 2}, {}))
    runs = both(monkeypatch, 0, "gd-exact")
    assert_same(*runs, within=1e-8)
    assert seen | {runs[0].outcome} >= {"recovered", "overfit", "stalled", "diverged", "unfinished"}


def test_an_oscillation_is_seen_at_the_same_step(monkeypatch):
    instance = Instance.draw(8, 1, 32)
    rate = 2.1 / sharpness_and_rates.sharpness(
        sharpness_and_rates.target(SquareObjective(instance, 0))
    )
    compiled = train(instance, "gd-exact", learning_rate=rate)
    monkeypatch.setattr(solver_choice, "has_kernels", lambda *_: False)
    plain = train(instance, "gd-exact", learning_rate=rate)
    assert (plain.outcome, plain.final_time) == ("oscillating", compiled.final_time)


@pytest.mark.parametrize("engine", ["sgd", "adam"])
def test_steps_on_batches(monkeypatch, engine):
    for seed in range(21_000, 21_012):
        options = [{}, {"batch_size": 3}, {"batch_size": 5, "online": True}][seed % 3]
        options |= {"momentum": 0.5 * (seed % 2)} if engine == "sgd" else {}
        options |= {"learning_rate": 2e-3, "max_steps": 1500 if engine == "sgd" else 300}
        times = None if seed % 4 else [0, 0.1, 0.234]
        assert_same(*both(monkeypatch, seed, engine, record_times=times, **options), within=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["flow", "gd"])
def test_leaps(monkeypatch, engine):
    """The two paths use different solvers, so they agree within those solvers' tolerances."""
    for seed in range(22_000, 22_012):
        options = {"learning_rate": 1e-3, "max_steps": 30_000, "record_times": [0.01, 0.3, 2]}
        compiled, plain = both(monkeypatch, seed, engine, **options)
        assert (compiled.time or 0) == pytest.approx(plain.time or 0, rel=0.005)
        assert compiled.student == pytest.approx(plain.student, abs=5e-3)
        assert compiled._samples["student"] == pytest.approx(plain._samples["student"], abs=5e-3)


@pytest.mark.parametrize("engine", ["gd-exact", "sgd", "adam", "gd", "flow"])
def test_the_numpy_path_resumes_to_the_bit(monkeypatch, engine):
    monkeypatch.setattr(solver_choice, "has_kernels", lambda *_: False)
    instance, batch = Instance.draw(5, 2, 30), {"batch_size": 4} if engine == "sgd" else {}
    training = Training(
        engine=engine, max_steps=400 if engine in ("sgd", "adam") else 9000, **batch
    )
    trainer = Trainer(instance, training)
    while (run := trainer.advance()) is None:
        saved, trainer = trainer.snapshot(), Trainer(instance, training)
        trainer.restore(saved)
    assert np.array_equal(run.curve, train(instance, **training.model_dump()).curve)


def log_cosh(predictions, labels):
    return np.log(np.cosh(predictions - labels)), np.tanh(predictions - labels)


@pytest.mark.parametrize("sensing", ["rank-one", "centred", "goe"])
@pytest.mark.parametrize("loss", [None, log_cosh])
def test_gradients_and_hessian_products_are_differences_of_the_objective(sensing, loss):
    instance = Instance.draw(4, 2, 9, sensing=sensing, label_noise=0.3)
    objective = Objective(instance, 0.2, loss) if loss else SquareObjective(instance, 0.2)
    weights, direction = np.random.default_rng(0).normal(size=(2, 3, 4)) / 2
    point, below, above = (objective.at(weights + h * direction) for h in (0, -1e-5, 1e-5))
    values = [p.train + 0.2 * p.student.trace() for p in (below, above)]
    gradient = objective.gradient(weights, objective.data)
    assert gradient == pytest.approx(-point.velocity)
    assert 2 * np.vdot(gradient, direction) == pytest.approx(np.diff(values)[0] / 2e-5, rel=1e-6)
    bend = (below.velocity - above.velocity) / 2e-5
    assert objective.hessian(point)(direction) == pytest.approx(bend, rel=1e-5, abs=1e-7)


@pytest.mark.parametrize("engine", ["gd-exact", "flow", "sgd"])
@pytest.mark.parametrize("count", [-5, 146, 10**9])
def test_no_count_makes_a_kernel_write_outside_the_curve(engine, count):
    trainer = Trainer(Instance.draw(3, 1, 9), Training(engine=engine, max_steps=500))
    curve = trainer.task.history.curve
    curve.filled[0] = count
    trainer.solver.advance(1.0)
    assert curve.filled[0] == count or 0 <= curve.filled[0] <= len(curve.rows)
    assert trainer.task.time == pytest.approx(500 * trainer.task.rate)
