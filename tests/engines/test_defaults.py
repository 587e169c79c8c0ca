"""Settings that are left out give right answers, and settings that are given are obeyed."""

import numpy as np
import pytest
from studies import PLUGIN, study_of, sweep, table

from qsweep import Instance, QsweepError, load, train
from qsweep.analysis.fit_settings import Fit
from qsweep.plugins.source_bundle import Bundle
from qsweep.sweep import report_stages


def fitted(folder, sweeps, **sections):
    sweep(folder, sweeps, **sections)
    report_stages.fit(folder, Fit(bootstrap=0))
    return table(folder, "thresholds")


@pytest.mark.slow
def test_the_threshold_at_d_64_is_the_certified_one(tmp_path):
    grid = {"d": 64, "seeds": 12, "alpha": [1.75, 2.25, 2.5, 2.75, 3, 3.5, 4, 5, 6.5]}
    found = fitted(tmp_path, grid).iloc[0]
    assert set(table(tmp_path)["outcome"]) == {"recovered", "overfit"}
    assert found["alpha_half"] == pytest.approx(found["alpha_unique"], abs=0.1)
    assert found["alpha_half_low"] < 2.45 < found["alpha_half_high"]


@pytest.mark.parametrize("engine", ["gd", "gd-exact", "sgd"])
def test_descent_chooses_its_rate_unless_it_is_given_one(engine):
    instance = Instance.draw(6, 6, 40)
    chosen, automatic = train(instance, engine), train(instance, engine, learning_rate="auto")
    assert np.array_equal(chosen.curve, automatic.curve)
    assert chosen.learning_rate != 0.003
    assert train(instance, engine, learning_rate=0.003, max_steps=5).learning_rate == 0.003


@pytest.mark.parametrize("engine", ["flow", "adam", "heavy_ball"])
def test_an_engine_with_no_limit_of_stability_keeps_the_papers_rate(engine):
    Bundle.read([PLUGIN])
    assert train(Instance.draw(3, 1, 9), engine, max_steps=5).learning_rate == 0.003


def test_online_steps_get_a_stable_rate_that_does_not_depend_on_n():
    online = {"engine": "sgd", "online": True, "batch_size": 1}
    runs = [train(Instance.draw(16, 16, n), **online, threshold=0.01) for n in (1, 50)]
    assert [run.outcome for run in runs] == ["recovered"] * 2
    assert (runs[0].learning_rate, runs[0].time) == (runs[1].learning_rate, runs[1].time)


def test_online_steps_with_a_batch_size_need_one_sample_size():
    online = {"d": 8, "engine": "sgd", "online": True, "seeds": 4}
    assert study_of(online | {"batch_size": 1}).groups[0].grid().total == 4
    assert study_of(online | {"batch_size": 1, "n": [3, 9]}).groups[0].grid().total == 8
    assert study_of(online).groups[0].grid().total > 40  # n is then the batch's size
    with pytest.raises(QsweepError, match="leave out batch_size"):
        study_of(online | {"batch_size": 1, "precision": 0.1})


def test_a_teacher_of_any_size_has_the_same_threshold_in_alpha(tmp_path):
    found = fitted(tmp_path, {"d": 8, "seeds": 20, "teacher_scale": [1e-4, 1, 1e4]})
    assert found["threshold"].tolist() == [1e-13, 1e-5, 1e3]
    assert found["status"].tolist() == ["ok"] * 3
    assert found["alpha_c"].tolist() == pytest.approx([1.84] * 3, abs=0.02)
    assert table(tmp_path).query("outcome == 'recovered'")["overlap"].min() > 0.9999
    assert study_of(load(tmp_path).config["sweeps"]).by_key.keys() == set(found["group"])


@pytest.mark.parametrize("scale", [1e-6, 1e-2, 1e6])
@pytest.mark.parametrize("way", ["teacher_scale", "spectrum", "piece", "file", "array", "inputs"])
def test_recovery_means_a_small_relative_error(way, scale, tmp_path):
    Bundle.read([PLUGIN])
    plain, start = Instance.draw(5, 1, 40), {"init_scale": scale}
    np.save(tmp_path / "teacher.npy", scale * plain.teacher)
    instance = {
        "teacher_scale": lambda: Instance.draw(5, 1, 40, teacher_scale=scale, **start),
        "spectrum": lambda: Instance.draw(5, 1, 40, spectrum=[scale], **start),
        "piece": lambda: Instance.draw(5, 1, 40, teacher="spiked", teacher_scale=scale, **start),
        "file": lambda: Instance.draw(5, 1, 40, teacher_file=tmp_path / "teacher.npy", **start),
        "array": lambda: Instance(
            plain.inputs, scale * plain.teacher, weights=scale**0.5 * plain.weights
        ),
        "inputs": lambda: Instance(
            scale**0.5 * plain.inputs, plain.teacher, covariance=scale * np.eye(5)
        ),
    }[way]()
    run = train(instance)
    assert run.outcome == "recovered"
    assert (
        1e-5 < np.linalg.norm(run.student - instance.teacher) / np.linalg.norm(run.student) < 0.01
    )


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"teacher": "orthonormal", "sensing": "centred"},
        {"teacher_scale": 0.5},
        {"teacher_norm": "frobenius", "spectrum_exponent": 1.25},
    ],
)
@pytest.mark.parametrize(("d", "m_star"), [(1, 1), (4, 1), (8, 12), (4096, 1), (4096, 4096)])
def test_an_ordinary_teacher_keeps_the_papers_threshold(d, m_star, model):
    entry = {"d": d, "m_star": m_star, "n": 5, "certify": False} | model
    keys = [study_of(entry | given).groups[0].key for given in ({}, {"threshold": 1e-5})]
    assert keys == [study_of(entry | {"threshold": "Auto"}).groups[0].key] * 2


def test_a_threshold_that_is_given_is_obeyed_and_doubted_if_it_is_loose(tmp_path):
    found = fitted(tmp_path, {"d": 8, "seeds": 10, "teacher_scale": 1e-4, "threshold": 1e-5})
    assert found[["threshold", "status"]].to_numpy().tolist() == [[1e-5, "loose threshold"]]
    assert "lower threshold" in repr(load(tmp_path))
    assert "‖ The threshold on the loss is so loose" in report_stages.summary(tmp_path)


def start_of(instance):
    return instance.weights.T @ instance.weights / len(instance.weights)


@pytest.mark.parametrize("seed", range(2))
def test_the_spectral_start_has_the_teachers_norm_at_large_d(seed):
    instance = Instance.draw(1024, 1, 4096, seed, m=1, init="spectral")
    assert np.trace(start_of(instance)) == pytest.approx(np.trace(instance.teacher), rel=0.08)


@pytest.mark.parametrize(
    "model",
    [
        {"init": "optimal-spectral"},
        {"m": 5},
        {"covariance_exponent": 1},
        {"sensing": "centred"},
        {"sensing": "goe"},
        {"inputs": "student_t"},
    ],
)
def test_every_spectral_start_has_labels_as_large_as_the_teachers(model):
    Bundle.read([PLUGIN])
    instance = Instance.draw(60, 1, 480, **{"m": 1, "init": "spectral"} | model)
    start, teacher, covariance = start_of(instance), instance.teacher, instance.covariance
    assert np.vdot(start, covariance) == pytest.approx(np.vdot(teacher, covariance), rel=0.25)


@pytest.mark.parametrize("mixing", [np.eye(60), np.diag(np.geomspace(1e-3, 1e3, 60)), np.tri(60)])
def test_so_has_that_of_labels_with_no_teacher(mixing):
    rng = np.random.default_rng(0)
    x, unit = rng.normal(size=(300, 60)) @ mixing, np.linalg.solve(mixing, rng.normal(size=60))
    start = start_of(Instance(x, labels=(x @ unit) ** 2, m=1, init="spectral"))
    assert np.vdot(start, mixing.T @ mixing) == pytest.approx(np.sum((mixing @ unit) ** 2), rel=0.3)
