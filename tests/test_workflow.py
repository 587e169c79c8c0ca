"""Real Snakemake runs."""

import json
import os
import shutil
import sys

import pandas as pd
import pytest
from studies import ROOT, assert_same_tables, checkout, run, snakemake, stored_keys, table

from qsweep.sweep import launch

OUTPUT = "my résultats/$(touch x); 'a'"
CONFIG = {
    "output": OUTPUT,
    "sweeps": [{"d": 4, "m_star": [1, 4], "seeds": 20}],
    "jobs": {"minutes": 0.003},
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = checkout(tmp_path_factory.mktemp("study"), CONFIG)
    return folder, snakemake(folder, "--cores", "64")


@pytest.fixture
def folder(finished, tmp_path):
    """A copy of the finished study, without Snakemake's own records."""
    ignored = shutil.ignore_patterns(".snakemake")
    return shutil.copytree(finished[0], tmp_path / "copy", symlinks=True, ignore=ignored)


def test_the_main_job(finished):
    folder, log = finished
    assert (folder / OUTPUT / "phase_diagram.pdf").read_bytes().startswith(b"%PDF")
    assert not (folder / "x").exists()
    assert "Job 2 of " in log
    assert f"Phase diagram: {OUTPUT}/phase_diagram.pdf" in log
    assert "| α_c " in log
    thresholds = table(folder / OUTPUT, "thresholds")
    assert thresholds["status"].tolist() == ["ok", "ok"]
    assert thresholds["alpha_c"].tolist() == pytest.approx([1.6, 2.5], abs=0.3)
    assert thresholds["alpha_unique"][1] == thresholds["alpha_paper"][1] == 2.5
    assert list(pd.read_csv(folder / OUTPUT / "thresholds.csv")) == list(thresholds)
    assert (
        "α_c at d = 4, m* = 1 (B.3), by the paper's recipe"
        in (folder / OUTPUT / "summary.md").read_text()
    )
    assert "Nothing to be done" in snakemake(folder, "--cores", "1")


def test_one_core_gives_the_same_numbers(finished, tmp_path):
    checkout(tmp_path, {"sweeps": CONFIG["sweeps"]})
    snakemake(tmp_path, "--cores", "1", "results/thresholds.csv")
    names = ["runs", "curves", "certificates", "thresholds", "cells"]
    assert_same_tables(tmp_path / "results", finished[0] / OUTPUT, names)


def test_a_changed_fit_setting_only_refits(folder):
    target, before = f"{OUTPUT}/thresholds.csv", table(folder / OUTPUT, "thresholds")
    log = snakemake(folder, target, "--cores", "2", "--config", "fit={confidence: 0.5}")
    assert "Fitting" in log
    assert "Gathering" not in log
    assert (table(folder / OUTPUT, "thresholds")["ci_low"] > before["ci_low"]).all()


def test_settings_are_tracked_without_snakemakes_records(folder):
    target, before = f"{OUTPUT}/runs.parquet", table(folder / OUTPUT)
    snakemake(folder, target, "--cores", "2", "--config", "training={threshold: 1e-3}")
    assert set(table(folder / OUTPUT)["threshold"]) == {1e-3}
    shutil.rmtree(folder / ".snakemake")
    assert "Starting job" not in snakemake(folder, target, "--cores", "2")
    pd.testing.assert_frame_equal(table(folder / OUTPUT), before)


def test_a_damaged_file_is_repaired_but_not_by_a_dry_run(folder, finished):
    shard = next((folder / OUTPUT).glob("store/runs/*/*.parquet"))
    shard.write_bytes(b"PAR1")
    before = sorted((folder / OUTPUT).rglob("*"))
    assert shard.name in snakemake(folder, "-n")
    assert sorted((folder / OUTPUT).rglob("*")) == before
    assert "moved to" in snakemake(folder, f"{OUTPUT}/runs.parquet", "--cores", "2")
    assert_same_tables(folder / OUTPUT, finished[0] / OUTPUT)
    assert set(stored_keys(folder / OUTPUT).values()) == {1}


def test_a_damaged_table_is_remade(folder, finished):
    (folder / OUTPUT / "curves.parquet").write_bytes(b"PAR1")
    assert "curves.parquet is damaged" in snakemake(
        folder, f"{OUTPUT}/runs.parquet", "--cores", "2"
    )
    assert_same_tables(folder / OUTPUT, finished[0] / OUTPUT)


def test_a_configfile_inherits_nothing_and_mistakes_write_nothing(tmp_path):
    checkout(tmp_path, {"sweps": 1})
    log = snakemake(tmp_path, "--cores", "1", ok=False)
    assert "did you mean 'sweeps'" in log
    assert "Traceback" not in log
    (tmp_path / "other.yaml").write_bytes("sweeps:\r\n- d: 4\r\n".encode("utf-8-sig"))
    assert "aggregate" in snakemake(tmp_path, "-n", "--configfile", "other.yaml")
    assert not (tmp_path / "results").exists()


def test_a_read_only_output_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(SystemExit, match=r"cannot write to results: .* is read-only"):
        launch.launch([], {"sweeps": {"d": 2}}, True, 1)


def test_lint_is_clean(tmp_path):
    log = snakemake(checkout(tmp_path, {"paper_figures": True}), "--lint")
    assert "good condition" in log


def test_every_figure_has_a_caption():
    for name in ["phase_diagram", *launch.FIGURES, *launch.PAPER_FIGURES]:
        assert len((ROOT / "workflow/report" / f"{name}.rst").read_text()) > 40


def test_building_the_dag_imports_nothing_heavy(folder):
    code = (
        "import json, sys; from qsweep.sweep.launch import launch; launch([], {}, True, 1); "
        "print(json.dumps(list(sys.modules)))"
    )
    loaded = set(json.loads(run([sys.executable, "-c", code], folder)))
    assert not loaded & {"numba", "seaborn", "statsmodels", "pandas", "matplotlib"}
