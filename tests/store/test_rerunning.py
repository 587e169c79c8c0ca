"""Training a stored run again."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from studies import sweep

import qsweep
from qsweep.analysis.fit_settings import Fit
from qsweep.model import array_files
from qsweep.plugins.plugin_registry import PLUGINS
from qsweep.sweep import report_stages

NUMBERS = ["outcome", "final_time", "train_loss", "population_loss", "mse", "learning_rate"]
PLUGIN = """
from qsweep import define

@define.loss
def scaled(predictions, labels, *, factor=1.0):
    return factor * (predictions - labels) ** 2 / 2, factor * (predictions - labels)

@define.observable
def size(student, instance, *, power=1):
    return student.trace() ** power
"""
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def assert_repeats(results, row):
    run = results.rerun(row)
    assert [getattr(run, name) for name in NUMBERS] == [getattr(row, name) for name in NUMBERS]
    np.testing.assert_array_equal(run.spectrum, row.final_spectrum)
    return run


def test_runs_of_every_kind_repeat_bit_for_bit(tmp_path):
    np.save(teacher := tmp_path / "teacher.npy", np.diag([2.0, 1, 0, 0]))
    entries = [
        {"m": 1, "init": "gaussian", "max_steps": "paper"},
        {"engine": "flow", "delta": 0.01, "weight_decay": 0.1, "max_time": 5},
        {"engine": "adam", "batch_size": 3, "max_steps": 200, "learning_rate": 0.01},
        {"engine": "erm", "sensing": "goe", "starts": 2, "m_star": 2, "spectrum": [2, 1]},
        {"teacher_file": str(teacher), "record": ["mse"], "record_times": [1, 2]},
        {"teacher_scale": 1e-3, "learning_rate": 0.003, "threshold": 1e-5},
    ]
    sweep(tmp_path, [{"d": 4, "n": 9, "seeds": [3, 2**62 + 1]} | entry for entry in entries])
    teacher.unlink()
    array_files.FETCHED.clear()
    results = qsweep.load(tmp_path)
    for row in results.runs.query("teacher_scale == 1").itertuples():
        run = assert_repeats(results, row)
        assert run.trajectory["time"].tolist() == [1, 2] * isinstance(row.teacher_file, str)
        assert results.instance(row).population_loss(run.student) == pytest.approx(
            row.population_loss
        )
    with pytest.warns(UserWarning, match="A = 0 already meets"):
        assert_repeats(results, results.runs.query("teacher_scale < 1").iloc[0])


def test_changes_are_arguments_of_train(tmp_path):
    sweep(tmp_path, {"d": 4, "n": 12, "seeds": 2, "max_steps": 50, "weight_decay": 0.1})
    results = qsweep.load(tmp_path)
    row, instance = results.runs.iloc[1], qsweep.Instance.draw(4, 1, 12, seed=1)
    run = results.rerun(results.runs[1:], engine="flow", max_time=3, record="eigenvalues")
    direct = qsweep.train(instance, "flow", max_time=3, weight_decay=0.1)
    assert (run.mse, list(run.trajectory)[-1]) == (direct.mse, "eigenvalues")
    for wrong, changes, words in [
        (results.runs, {}, "this table has 2"),
        (3, {}, "give a row of runs"),
        (row.drop("seed"), {}, "group, n and seed"),
        (dict(row) | {"group": "x"}, {}, "no group x"),
        (dict(row) | {"n": 11}, {}, r"it has n = \[12\]"),
        (dict(row) | {"seed": 2}, {}, "the seed 2"),
        (row, {"learningrate": 1}, "did you mean 'learning_rate'"),
    ]:
        with pytest.raises(qsweep.QsweepError, match=words):
            results.rerun(wrong, **changes)


def test_plugins_must_be_imported_and_an_edit_is_noticed(command):
    Path("mine.py").write_text(PLUGIN)
    entry = {"name": "a b", "d": 3, "n": 8, "seeds": 1, "loss": "scaled", "factor": 2, "power": 2}
    sweep(Path("results"), entry | {"max_steps": 30}, plugins=["mine.py"], record=["size"])
    report_stages.fit(Path("results"), Fit())
    results = qsweep.load()
    row = results.runs.iloc[0]
    PLUGINS.clear()
    with pytest.raises(qsweep.QsweepError, match=r"the loss scaled; first import mine\.py"):
        results.rerun(row)
    runpy.run_path("mine.py", run_name="mine")
    assert assert_repeats(results, row).trajectory["size"].iloc[-1] == row["size"]

    PLUGINS.clear()
    typed = ["rerun", "a b", "--n", 8, "--seed", 0]
    printed = json.loads(command(*typed, "--record", "mse,size", "--format", "json"))
    assert (printed["mse"], printed["trajectory"]["size"][-1]) == (row["mse"], row["size"])
    command("rerun", row["group"][:7], *typed[2:], "--record", "eigenvalues", "--plot", "run.png")
    assert Path("run.png").read_bytes().startswith(b"\x89PNG")
    assert "give one of d3-m1-" in command("rerun", "other", *typed[2:], ok=False)
    assert "must end in .pdf" in command(*typed, "--plot", "mine.py", ok=False)

    Path("mine.py").write_text(PLUGIN.replace("factor *", "0.5 *"))
    runpy.run_path("mine.py", run_name="mine")
    with pytest.warns(UserWarning, match="An edited plugin"):
        results.rerun(row)


def test_the_losses_of_one_run(tmp_path):
    sweep(tmp_path, {"d": 4, "n": range(5, 13), "seeds": 3, "learning_rate": [0.01, 9]})
    report_stages.fit(tmp_path, Fit(bootstrap=0))
    results = qsweep.load(tmp_path)
    (axes,) = qsweep.plot.losses(results, learning_rate=0.01, n=6, seed=2).axes
    curve = results.curves.query("learning_rate == 0.01 and n == 6 and seed == 2")
    train, population = (line.get_xydata() for line in axes.lines[:2])
    np.testing.assert_allclose(train[-1], curve[["time", "train_loss"]].iloc[-1], 1e-6)
    np.testing.assert_allclose(population[-1, 1], curve["population_loss"].iloc[-1], 1e-6)
    assert "seed\xa0=\xa02" in axes.get_title()
    assert qsweep.plot.losses(results, learning_rate=9, n=6, seed=0).axes  # which diverged
    (axes,) = qsweep.plot.losses(results, learning_rate=0.01, n=range(5, 12)).axes
    assert len(axes.get_legend().get_texts()) == 7
    with pytest.raises(qsweep.QsweepError, match="no run has seed = 7; the choices are 0, 1, 2"):
        qsweep.plot.losses(results, seed=7)
