"""Named sweep entries, and the user's own measure of success."""

from pathlib import Path

import numpy as np
import pytest
from studies import study_of, sweep

import qsweep
from qsweep.analysis.fit_settings import Fit
from qsweep.figures.panel_grouping import split_into_panels
from qsweep.sweep import report_stages

GRID = {"d": 4, "n": [5, 7, 9, 14], "seeds": 4, "max_steps": 3000, "threshold": 0.01}
NOISY = {"d": 4, "n": [6, 9, 14, 20, 30, 50, 90], "seeds": 30, "label_noise": 0.3}
PLUGIN = """
from qsweep import define

@define.observable
def name(student, instance):
    return 0.0

@define.observable
def trace_error(student, instance):
    return abs(student.trace() - instance.teacher.trace())
"""


def fitted(folder, **fit):
    report_stages.fit(folder, Fit.parse({"bootstrap": 0} | fit))
    return qsweep.load(folder)


def test_named_entries_share_a_panel_under_their_names(tmp_path):
    entries = [
        GRID | {"name": "plain", "learning_rate": 0.02},
        GRID | {"name": "_Adam $1$", "engine": "adam", "learning_rate": 0.01, "batch_size": [2, 4]},
        GRID | {"name": "none", "engine": "flow", "d": 5, "m": 2, "init": "gaussian"},
    ]
    sweep(tmp_path, entries, record="mse")
    results = fitted(tmp_path)
    for table in ("runs", "curves", "trajectories", "cells", "thresholds", "limits"):
        assert set(results.read(table)["name"]) == {"plain", "_Adam $1$", "none"}
    assert set(results.certificates.dropna(subset="name")["d"]) == {5}  # two entries share d = 4
    labels = ["plain", *(rf"_Adam \$1\$, batch_size = {size}" for size in (2, 4)), "none"]
    (panel,) = split_into_panels(results.thresholds)
    assert panel.groups["label"].tolist() == labels
    (axes,) = qsweep.plot.final_loss(results).axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == labels
    (axes,) = qsweep.plot.losses(results, name="plain").axes
    assert axes.get_title().startswith("plain, $d$")
    (axes,) = qsweep.plot.compare(results, "n", "mse", d=4).axes
    assert {text.get_text() for text in axes.get_legend().get_texts()} == set(labels[:3])
    assert r"| \_Adam \$1\$, batch_size = 2 " in report_stages.summary(tmp_path)

    assert study_of(results.config["sweeps"], record="mse").to_dict() == results.study.to_dict()
    assert sweep(tmp_path, [entry | {"name": "renamed"} for entry in entries], record="mse") == 0
    assert set(qsweep.load(tmp_path).runs["name"]) == {"renamed"}


def test_a_setting_that_all_named_entries_sweep_gets_panels(tmp_path):
    shared = GRID | {"seeds": 1, "label_noise": [0, 0.1]}
    sweep(tmp_path, [shared | {"name": "b", "engine": "flow"}, shared | {"name": "a"}])
    panels = split_into_panels(fitted(tmp_path).thresholds)
    assert [panel.groups["label"].tolist() for panel in panels] == [["b", "a"]] * 2


def test_names_change_no_limit(tmp_path):
    entries = [{"name": f"size {d}", "d": d, "train": False, "seeds": 8} for d in (4, 5, 6, 8)]
    sweep(tmp_path, entries)
    assert fitted(tmp_path).limits.query("source == 'certificates'")["points"].tolist() == [4]


@pytest.mark.parametrize(
    ("sweeps", "fit", "words"),
    [
        ([{"d": 4, "name": "a"}, {"d": 4, "name": "b"}], {}, "sweep 2: .* named 'a'"),
        ({"d": 4, "name": ["a", "b"]}, {}, "name: must be one text"),
        ({"d": 4, "name": " "}, {}, "from 1 to 60 characters"),
        ({"d": 4}, {"success": {"column": "mse"}}, "fit.success: give a bound"),
        ({"d": 4}, {"success": {"below": 1}}, "fit.success.column: is required"),
        ({"d": 4}, {"success": {"column": "mse", "under": 1}}, "unknown key 'under'"),
        ({"d": 4}, {"success": {"column": "mse", "below": 1, "above": 2}}, "no value is both"),
        ({"d": 4}, {"success": {"column": "outcome", "below": 1}}, "Choose one of .* mse"),
        (
            [{"d": 4}, {"d": 5, "record": "hessian"}],
            {"success": {"column": "hessian_overlap", "above": 0.5}},
            "which some runs do not record",
        ),
    ],
)
def test_mistakes_are_refused_before_any_run(sweeps, fit, words):
    with pytest.raises(qsweep.QsweepError, match=words):
        study_of(sweeps, fit=fit)


def test_a_plugins_own_name_and_success_go_on_working(tmp_path):
    (plugin := tmp_path / "mine.py").write_text(
        "import numpy as np\nfrom qsweep import define\n"
        "@define.teacher\ndef flat(rng, d, m_star, *, name=1, success='no'):\n"
        "    return name * np.eye(d)\n"
    )
    entry = GRID | {"teacher": "flat", "name": [2, 3], "success": "yes"}
    sweep(tmp_path, entry, plugins=[plugin])
    results = fitted(tmp_path)
    assert results.thresholds[["name", "success"]].to_numpy().tolist() == [[2, "yes"], [3, "yes"]]
    assert [values[0] for values in results.runs["teacher_spectrum"]] == results.runs[
        "name"
    ].tolist()
    assert "find the teacher" in report_stages.summary(tmp_path)
    assert report_stages.page(tmp_path).exists()
    with pytest.raises(qsweep.QsweepError, match="success is taken"):
        study_of(entry, plugins=[plugin], fit={"success": {"column": "mse", "below": 1}})


def test_success_gives_a_noisy_study_a_threshold_and_trains_nothing(tmp_path):
    sweep(tmp_path, NOISY)
    assert fitted(tmp_path).thresholds["alpha_half"].isna().all()
    halves = []
    for bound in (0.05, 0.01):
        success = {"column": "mse", "below": bound}
        assert sweep(tmp_path, NOISY, fit={"success": success}) == 0
        results = fitted(tmp_path, success=success)
        shares = (results.runs["mse"] < bound).groupby(results.runs["alpha"]).mean()
        assert results.cells["recovered"].tolist() == shares.tolist()
        row = results.thresholds.iloc[0]
        assert np.interp(row["alpha_half"], shares.index, shares) == pytest.approx(0.5)
        assert row["alpha_half_low"] < row["alpha_half"] < row["alpha_half_high"]
        assert np.isnan(row["alpha_c"])
        halves.append(row["alpha_half"])
    assert halves[0] < halves[1]
    assert "half of the runs end with mse below 0.01, is" in report_stages.summary(tmp_path)
    note = " ".join(qsweep.plot.phase_diagram(results).texts[-1].get_text().split())
    assert "counts as recovered if it ends with mse below 0.01" in note
    assert Fit.parse(results.config["fit"]).success.below == 0.01


def test_runs_that_stopped_short_of_success_are_reported(tmp_path):
    sweep(tmp_path, GRID)
    strict = fitted(tmp_path, success={"column": "population_loss", "below": 1e-6}).thresholds
    assert "lower threshold" in strict["warning"][0]
    quick = fitted(tmp_path, success={"column": "time", "below": 90})
    assert quick.thresholds["warning"].isna().all()
    assert quick.cells["recovered"].sum() * 4 == (quick.runs["time"] < 90).sum() > 0


@pytest.mark.parametrize("column", ["mse", "best_loss", "trace_error"])
def test_a_search_follows_success(tmp_path, monkeypatch, column):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(PLUGIN)
    success = {"column": column, "below": 0.1}
    entry = {"d": 4, "label_noise": 0.3, "engine": "flow", "threshold": 0, "precision": 0.8}
    sections = {"plugins": ["mine.py"], "record": ["trace_error"], "record_times": [0.5]}
    sweep(Path("results"), entry, fit={"success": success}, **sections)
    results = fitted(Path("results"), success=success)
    row = results.thresholds.iloc[0]
    assert row["precision_reached"]
    assert row["alpha_half_high"] - row["alpha_half_low"] <= 1.6


def test_a_recorded_number_has_its_final_value_in_the_runs(tmp_path):
    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    entries = [
        GRID | {"record": ["trace_error", "hessian", "name"]},
        GRID | {"record": ["trace_error"], "record_times": [0.01], "starts": 2},
        GRID | {"d": 3},
    ]
    sweep(tmp_path, entries, plugins=[plugin])
    results = fitted(tmp_path)
    runs = results.runs
    assert runs.query("d == 3")["trace_error"].isna().all()
    for row in runs.query("d == 4").itertuples():
        wanted = abs(sum(row.final_spectrum) - results.instance(row).teacher.trace())
        assert row.trace_error == pytest.approx(wanted, abs=1e-10)
    last = results.trajectories.dropna(subset="hessian_overlap").groupby(["seed", "n"]).last()
    assert runs["hessian_overlap"].dropna().tolist() == last["hessian_overlap"].tolist()
    assert runs["name"].dropna().tolist() == [0] * 16
    assert qsweep.plot.compare(results, "n", "trace_error", d=4).axes
