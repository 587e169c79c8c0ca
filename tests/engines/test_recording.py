"""Observables along a run, in Python and in sweeps."""

import numpy as np
import pandas as pd
import pytest
import references
from studies import assert_same_tables, checkout, sweep, table

from qsweep import Instance, QsweepError, train
from qsweep.analysis.fit_settings import Fit
from qsweep.analysis.time_curves import population_flow, spread
from qsweep.engines.settings import ENGINES, Training
from qsweep.model.model_settings import Ensemble
from qsweep.sweep import report_stages
from qsweep.sweep.config import Config
from qsweep.sweep.jobs import checked_study

ALL = ["overlap", "mse", "eigenvalues", "student"]
ENTRY = {"d": 5, "n": [8, 16], "seeds": 3}


def stacked(frame, column):
    return np.stack([np.stack(cell) if np.ndim(cell) else cell for cell in frame[column]])


@pytest.mark.parametrize("engine", ["gd-exact", "sgd"])
def test_observables_equal_those_of_a_numpy_loop(engine):
    instance, steps = Instance.draw(5, 2, 20, m=7, init="gaussian"), [1, 10, 333, 1000]
    times = 0.001 * np.array(steps)
    options = {"learning_rate": 0.001, "max_steps": 1000, "record": ALL}
    found = train(instance, engine, record_times=[*times[::-1], 2.0], **options).trajectory
    students = np.array([*references.descend_weights(instance, 0.001, 1000)])[np.subtract(steps, 1)]
    sizes = np.linalg.norm(students, axis=(1, 2)) * np.linalg.norm(instance.teacher)
    assert list(found) == ["time", *ALL]
    assert found["time"].tolist() == times.tolist()
    assert stacked(found, "student") == pytest.approx(students)
    assert stacked(found, "eigenvalues") == pytest.approx(np.linalg.eigvalsh(students)[:, ::-1])
    assert stacked(found, "mse") == pytest.approx(
        ((students - instance.teacher) ** 2).sum((1, 2)) / 5
    )
    assert stacked(found, "overlap") == pytest.approx(
        np.tensordot(students, instance.teacher) / sizes
    )


@pytest.mark.slow
@pytest.mark.parametrize("times", [None, [0.3, 1, 2.5, 7, 30, 111]])
@pytest.mark.parametrize(
    ("d", "m_star", "n", "model", "decay"),
    [
        (8, 1, 24, {}, 0),
        (8, 3, 20, {"init": "gaussian", "init_scale": 1e-2}, 0),
        (6, 2, 40, {"sensing": "centred", "label_noise": 0.3}, 0.05),
        (6, 2, 25, {"sensing": "goe", "m": 3}, 0),
        (6, 3, 150, {"covariance_exponent": 1}, 0),
    ],
)
def test_leaping_engines_match_exact_descent(times, d, m_star, n, model, decay):
    instance = Instance.draw(d, m_star, n, **model)
    options = {"learning_rate": 1e-4, "max_time": 111, "weight_decay": decay}
    exact, *others = (
        train(instance, engine, record=ALL, record_times=times, **options).trajectory
        for engine in ("gd-exact", "gd", "flow")
    )
    for found in others:
        rows = min(len(found), len(exact)) - (times is None)  # the last is at each run's own end
        assert rows >= max(len(exact) - 2, 3)
        for column in ["time", *ALL]:
            one, other = (stacked(f[:rows], column).reshape(rows, -1) for f in (found, exact))
            errors = np.linalg.norm(one - other, axis=1)
            assert (errors <= 0.01 * np.linalg.norm(other, axis=1)).all(), column


@pytest.mark.parametrize(("d", "n", "scale"), [(8, 20, 1e-8), (24, 2000, 0.01)])
def test_the_flow_matches_scipy_from_a_small_start(d, n, scale):
    """There descent itself lags the flow, by several percent at η = 1e-4."""
    instance = Instance.draw(d, 3, n, m=8, init="gaussian", init_scale=scale)
    times = np.geomspace(0.01, 3, 40)
    expected = references.solve_flow(instance, 3.001, times=times)[1]
    run = train(instance, "flow", max_time=4, threshold=0, record="student", record_times=times)
    errors = np.linalg.norm(stacked(run.trajectory, "student") - expected, axis=(1, 2))
    assert (errors < 0.005 * np.linalg.norm(expected, axis=(1, 2))).all()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("times", [None, [0, 0.01, 3, 17.5, 40]])
@pytest.mark.parametrize(("d", "n", "model"), [(7, 25, {}), (20, 900, {"starts": 2})])
def test_recording_changes_no_bit_of_a_run(engine, times, d, n, model):
    model = {} if ENGINES[engine].bayesian else model
    instance, budget = Instance.draw(d, 2, n, **model), 10**5 if d == 7 else 7000
    plain = train(instance, engine, max_steps=budget)
    noted = train(instance, engine, max_steps=budget, record=ALL, record_times=times)
    assert np.array_equal(plain.student, noted.student)
    assert np.array_equal(plain.curve, noted.curve)
    assert plain.trajectory.empty
    assert noted.trajectory["time"][0] == 0
    if times is None and engine != "erm":
        assert stacked(noted.trajectory, "time") == pytest.approx(plain.curve[:, 0])
    if times is None and not model:
        assert noted.trajectory["mse"].iloc[-1] == pytest.approx(plain.mse)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"record": "loss"}, "must be 'overlap', 'mse'"),
        ({"record_times": [1]}, "record names nothing"),
        ({"record": "mse", "record_times": [-1]}, "must not be negative"),
        ({"record": "mse", "record_times": range(10_001)}, "at most 10,000"),
        ({"record": "student", "record_times": range(10_000)}, "over the limit of 2 GB"),
    ],
)
def test_refusals(options, reason):
    with pytest.raises(QsweepError, match=reason):
        train(Instance.draw(200, 1, 5), **options)
    with pytest.raises(QsweepError, match=reason):
        checked_study(Config.parse({"sweeps": {"d": 200, "n": 5}} | options))


def test_only_the_runs_that_lack_a_recording_are_recomputed(tmp_path):
    bare, output = tmp_path / "bare", tmp_path / "results"
    wider = ENTRY | {"seeds": 4}
    sweep(bare, wider)
    assert sweep(output, ENTRY, record=["overlap"]) == 6
    assert sweep(output, wider) == 2
    assert table(output, "trajectories").empty
    assert sweep(output, wider, record=["mse"]) == 2
    assert sweep(output, ENTRY, record=["eigenvalues"], record_times=[1, 2, 3]) == 6
    assert sweep(output, ENTRY, record=["overlap"], record_times=[1, 3]) == 0
    assert table(output, "trajectories")["time"].tolist() == [1, 3] * 6
    assert sweep(output, wider, record=["overlap"]) == 0
    assert_same_tables(output, bare)


def test_a_sweep_records_what_python_does(tmp_path):
    sweep(tmp_path, ENTRY | {"d": [3, 5]}, record=ALL)
    trajectories = table(tmp_path, "trajectories")
    assert len(trajectories) == len(table(tmp_path, "curves"))
    for (d, n, seed), found in trajectories.groupby(["d", "n", "seed"]):
        expected = train(Instance.draw(d, 1, n, seed), record=ALL).trajectory
        for column in expected:
            assert np.array_equal(stacked(found, column).ravel(), stacked(expected, column).ravel())


def test_a_recording_is_planned_and_drawn(tmp_path, command):
    """test_notebook.py has the workflow draw one."""
    config = {"sweeps": ENTRY | {"seeds": 5}}
    sweep(tmp_path / "results", config["sweeps"])
    checkout(tmp_path, config := config | {"record": ["overlap", "eigenvalues"]})
    assert "10 (0 stored)" in command("plan")
    assert sweep(tmp_path / "results", **config) == 10
    report_stages.fit(tmp_path / "results", Fit())
    report_stages.report(tmp_path / "results", "trajectories")
    assert (tmp_path / "results/figures/trajectories.pdf").read_bytes().startswith(b"%PDF")


def test_the_spread_keeps_ended_runs_and_follows_power_laws():
    times = np.array([1.0, 10, 100])
    samples = pd.concat(
        pd.DataFrame({"seed": seed, "time": times[:end], "mse": (seed + 1) / times[:end]})
        for seed, end in enumerate([3, 3, 3, 2, 2])
    )
    found = spread(samples.reset_index(), "mse", [2, 100, 200])
    assert found.times.tolist() == [2, 100]
    assert found.median == pytest.approx([1.5, 0.03])
    assert found.high == pytest.approx([2, 0.4])


@pytest.mark.parametrize("sensing", ["rank-one", "centred"])
def test_the_population_flow_is_what_ample_data_record(sensing):
    model, times = {"sensing": sensing, "init_scale": 0.1}, np.array([0.1, 0.5, 2.0])
    instance = Instance.draw(4, 2, 200_000, **model)
    found = train(instance, "flow", weight_decay=0.3, record=ALL, record_times=times).trajectory
    teacher = np.linalg.eigvalsh(instance.teacher)[::-1]
    ensemble = Ensemble(d=4, m_star=2, **model)
    expected = population_flow(ensemble, Training(weight_decay=0.3), teacher, times)
    for column in ALL[:3]:
        assert stacked(found, column) == pytest.approx(expected[column], rel=0.06, abs=0.003)
    assert population_flow(ensemble, Training(engine="adam"), teacher, times) is None
