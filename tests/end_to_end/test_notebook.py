"""`qsweep.run`, `load` and `plot`, and the example notebook."""

import asyncio
import pickle

import matplotlib
import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
from dry_runs import dry_run
from matplotlib.figure import Figure
from studies import ROOT, assert_same_tables, checkout, sweep

import qsweep
from qsweep import QsweepError
from qsweep.analysis.fit_settings import Fit
from qsweep.store import schemas
from qsweep.sweep import report_stages
from qsweep.sweep.config import config_of
from qsweep.sweep.grid import resolve

SWEEPS = [{"d": [3, 4], "m_star": [1, 2], "seeds": 10}]


def fitted(folder, sweeps, **sections):
    sweep(folder, sweeps, **sections)
    report_stages.fit(folder, Fit())
    return qsweep.load(folder)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return fitted(tmp_path_factory.mktemp("results"), SWEEPS, record="overlap")


def test_the_example_runs_in_a_real_kernel(tmp_path):
    notebook = nbformat.read(ROOT / "docs/example.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, kernel_name="python3", timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert "100%" in "".join(output.get("text", "") for output in outputs)
    kinds = [kind for output in outputs for kind in output.get("data", {})]
    assert (kinds.count("image/png"), kinds.count("text/html")) == (5, 2)


def test_run_takes_what_python_users_write(tmp_path, tmp_path_factory, monkeypatch, capsys):
    plain = {"sweeps": {"d": [3, 4], "m_star": 2, "seeds": [*range(10)]}, "record": "overlap"}
    results = fitted(tmp_path_factory.mktemp("plain"), **plain)
    monkeypatch.chdir(tmp_path)
    (profile := tmp_path_factory.mktemp("profile") / "config.yaml").write_text("executor: absent")
    monkeypatch.setenv("SNAKEMAKE_PROFILE", str(profile.parent))
    monkeypatch.setenv("PYTHONWARNINGS", "error")
    output = tmp_path / "my: résultats #1/$(touch x)"
    grid = {"d": np.array([3, 4]), "m_star": (np.int64(2),), "seeds": range(10)}
    config = {"sweeps": grid, "output": output, "record": {"overlap"}}
    config["training.threshold"] = np.float32(1e-5)

    async def in_a_loop():
        return qsweep.run(config, cores=2)

    found = asyncio.run(in_a_loop())
    assert_same_tables(output, results.folder, ["runs", "trajectories", "thresholds"])
    assert "Done: 100%" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["my: résultats #1"]
    assert len(found.runs) == len(results.runs)
    assert (output / "figures/trajectories.pdf").read_bytes().startswith(b"%PDF")
    monkeypatch.delenv("SNAKEMAKE_PROFILE")
    folder = checkout(tmp_path_factory.mktemp("checkout"), plain | {"output": str(output)})
    assert "Nothing to be done" in dry_run(folder)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"config": {"sweps": 1}}, "did you mean 'sweeps'"),
        ({"config": {}}, "is empty"),
        ({"config": [1]}, "must be a dict"),
        ({"config": "absent.yaml"}, "absent.yaml"),
        ({"config": {"sweeps": SWEEPS}, "cores": 0}, "cores"),
        ({"config": {"sweeps": SWEEPS}, "account": "a"}, 'are for profile="slurm"'),
    ],
)
def test_a_mistake_writes_nothing(tmp_path, monkeypatch, arguments, reason):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(QsweepError, match=reason):
        qsweep.run(**arguments)
    assert not list(tmp_path.iterdir())


def test_a_failed_job_is_an_error_with_its_cause(tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store/certificates").touch()
    with pytest.raises(QsweepError, match=r"^cannot write .*store/certificates.*Not a directory"):
        qsweep.run({"sweeps": {"d": 2, "train": False}, "output": tmp_path}, progress=False)
    assert "Not a directory" in next(tmp_path.glob("logs/*/job-1.log")).read_text()


def test_results_load_late_and_stay_those_of_their_study(tmp_path):
    first = fitted(tmp_path / "results", {"d": 3, "n": [4, 9], "seeds": 3})
    assert "6 runs" in repr(first)
    assert "<table" in first._repr_html_()
    assert not {"runs", "curves"} & vars(first).keys()
    sweep(tmp_path / "results", {"d": 2, "n": 9, "seeds": 1})
    assert (len(first.runs), set(first.curves["d"])) == (6, {3})
    second = qsweep.load(tmp_path)
    assert len(pickle.loads(pickle.dumps(second)).runs) == 1
    with pytest.raises(QsweepError, match="of different studies"):
        len(second.thresholds)
    with pytest.raises(QsweepError, match=r"there is no runs\.parquet"):
        qsweep.load(tmp_path / "elsewhere")


def test_the_config_of_results_gives_their_study(tmp_path):
    sweeps = [
        {"d": 7, "m_star": "0.5d", "n_over_d2": [0.3, 1], "delta": 0.1, "engine": "erm"},
        {"d": 3, "m_star": 2, "n": 9, "spectrum": [2, 1], "seeds": [4, 9], "certify": False},
        {"d": 3, "alpha": 3, "starts": 2, "learning_rate": "auto", "max_time": 5},
        {"d": [3, 5], "train": False},
    ]
    found = fitted(tmp_path, [{"seeds": 2} | entry for entry in sweeps], record="mse")
    assert resolve(config_of(found.config))[0].to_dict() == found.study.to_dict()


def test_tables_of_the_first_release_load_whole_and_plot():
    folder = ROOT / "tests/data/tables-1"
    old = qsweep.load(folder)
    for name in ("runs", "curves", "cells", "thresholds", "certificates"):
        stored = pd.read_parquet(folder / f"{name}.parquet")
        pd.testing.assert_frame_equal(getattr(old, name)[list(stored)], stored)
    assert list(old.runs) == schemas.RUNS.names
    assert (set(old.runs["sensing"]), old.runs["mse"].count()) == ({"rank-one"}, 0)
    assert (len(old.limits), len(old.trajectories), len(old.config["sweeps"])) == (0, 0, 3)
    assert "runs" in repr(old)
    for name in "phase_diagram extrapolation recovery final_loss losses final_spectrum".split():  # noqa: SIM905
        assert getattr(qsweep.plot, name)(old).axes[0].has_data()


@pytest.mark.parametrize(
    "name", ["phase_diagram", "extrapolation", "recovery", "final_loss", "losses", "trajectories"]
)
def test_a_plot_goes_on_the_users_axes(results, name):
    figure = Figure()
    ours, other = figure.subplots(1, 2)
    selection = {"m_star": 1} if name in ("losses", "trajectories") else {}
    assert getattr(qsweep.plot, name)(results, ax=ours, d=4, **selection) is figure
    assert (figure.axes, figure.legends) == ([ours, other], [])
    assert (ours.has_data(), other.has_data()) == (True, False)
    figure.draw_without_rendering()


def test_a_users_style_is_respected_and_left_alone(results):
    before = dict(matplotlib.rcParams)
    style = {"font.size": 20, "axes.facecolor": "black", "text.color": "white"}
    with matplotlib.rc_context(style):
        axes = qsweep.plot.final_spectrum(results, d=3, m_star=1).axes[0]
    assert (axes.xaxis.label.get_size(), axes.get_facecolor()) == (20, (0, 0, 0, 1))
    assert axes.lines[-1].get_color() == "white"
    assert dict(matplotlib.rcParams) == before


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"d": 5}, "no group has d = 5; the choices are 3, 4"),
        ({"d": []}, "no group has d"),
        ({"size": 3}, "not a setting; this study's groups differ in d, m_star"),
        ({"ax": Figure().subplots()}, "has 2 panels; pass as many axes"),
        ({"ax": 3}, "must be Matplotlib axes"),
    ],
)
def test_a_plot_names_what_is_wrong(results, arguments, reason):
    with pytest.raises(QsweepError, match=reason):
        qsweep.plot.recovery(results, **arguments)
    with pytest.raises(QsweepError, match="nothing to show: limit needs"):
        qsweep.plot.limit(results)


def test_without_figures_it_makes_the_tables_alone(tmp_path):
    config = {"sweeps": {"d": 3, "train": False, "seeds": 4}, "output": tmp_path}
    found = qsweep.run(config, cores=1, progress=False, figures=False)
    assert (len(found.thresholds), len(found.certificates)) == (1, 4)
    assert [*tmp_path.rglob("*.pdf"), *tmp_path.glob("*.md")] == []
