"""Real Snakemake runs."""

import json
import os
import re
import shutil
import sys
import time
from types import SimpleNamespace as Namespace

import pandas as pd
import pytest
import yaml
from dry_runs import described, dry_run
from studies import (
    ROOT,
    assert_same_tables,
    checkout,
    hide_modules,
    run,
    snakemake,
    stored_keys,
    sweep,
    table,
)

import qsweep
from qsweep.figures.figure_registry import RULE_OF
from qsweep.sweep import output_files
from qsweep.workflow import launch_planning
from qsweep.workflow.snakemake_internals import Invocation

OUTPUT = "my résultats/$(touch x); 'a'"
CONFIG = {
    "output": OUTPUT,
    "sweeps": [{"d": 4, "m_star": [1, 4], "seeds": 20}],
    "jobs": {"minutes": 0.003},
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = checkout(tmp_path_factory.mktemp("study"), CONFIG)
    hide_modules(folder, "random", "numbers", "pyarrow", "matplotlib")
    return folder, snakemake(folder, "--cores", "64", env={"MPLBACKEND": "absent"})


@pytest.fixture
def folder(finished, tmp_path):
    """A copy of the finished study, without Snakemake's own records."""
    ignored = shutil.ignore_patterns(".snakemake")
    return shutil.copytree(finished[0], tmp_path / "copy", symlinks=True, ignore=ignored)


def being_read(**overrides):
    """Snakemake's `workflow`, as a Snakefile finds it."""
    return Namespace(
        config_settings=Namespace(configfiles=[], config=overrides, config_args=[]),
        resource_settings=Namespace(cores=1),
        is_main_process=True,
    )


def launched(**overrides):
    return launch_planning.launch(being_read(**overrides))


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
    assert "Compiling" not in snakemake(tmp_path, "--cores", "1", "results/thresholds.csv")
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


def rules_to_run(folder, *arguments):
    log = dry_run(folder, *arguments)
    return set(re.findall(r"^(\w+) +\d+$", log, re.MULTILINE)) - {"all", "total"}


def set_dates(paths, days):
    for path in paths:
        os.utime(path, (time.time() + days * 86400,) * 2)


DRAWN = {"figures"}


def test_dates_and_snakemakes_records_make_nothing_stale(folder):
    set_dates((folder / OUTPUT).rglob("*.pdf"), -900)
    set_dates([folder / OUTPUT / "runs.parquet", folder / OUTPUT / "cells.parquet"], 900)
    assert rules_to_run(folder) == set()
    (folder / OUTPUT / "phase_diagram.pdf").write_bytes(b"")
    log = snakemake(folder, "--cores", "2")
    assert "Drawing the phase" in log
    assert "Fitting" not in log
    assert (folder / OUTPUT / "phase_diagram.pdf").read_bytes().startswith(b"%PDF")
    assert "| α_c " in log


@pytest.mark.parametrize(
    ("name", "stale"),
    [
        ("curves.parquet", {"aggregate", "fit", *DRAWN}),
        ("limits.parquet", {"fit", *DRAWN}),
        ("thresholds.csv", {"fit", *DRAWN}),
        ("summary.md", {"figures"}),
        ("figures/recovery.pdf", {"figures"}),
    ],
)
def test_an_output_is_judged_by_its_content(folder, monkeypatch, name, stale):
    monkeypatch.chdir(folder)
    path = folder / OUTPUT / name
    whole, other = path.read_bytes(), folder / OUTPUT / f"cells{path.suffix}"
    other = other if other.exists() else folder / OUTPUT / "phase_diagram.pdf"
    for content, rules in [(whole[:-9], stale), (other.read_bytes(), stale), (whole, set())]:
        path.write_bytes(content)
        assert launched().stale - set(output_files.OPTIONAL) == rules


def test_another_studys_tables_are_replaced_whatever_their_dates(folder, finished, tmp_path):
    sweep(tmp_path / "other", {"d": 3, "n": 9, "seeds": 2})
    copies = [shutil.copy(path, folder / OUTPUT) for path in tmp_path.glob("other/*.parquet")]
    set_dates([*copies, *(folder / OUTPUT).rglob("*.pdf")], 900)
    assert rules_to_run(folder) == {"aggregate", "fit", *DRAWN}
    snakemake(folder, "--cores", "1")
    assert_same_tables(folder / OUTPUT, finished[0] / OUTPUT, ["runs", "cells", "thresholds"])
    for name in ("phase_diagram.pdf", "figures/recovery.pdf"):
        assert (folder / OUTPUT / name).read_bytes() == (finished[0] / OUTPUT / name).read_bytes()


def test_the_rule_graph_and_the_report_of_a_finished_study(folder):
    graph = described(folder, "--rulegraph")
    rules = {"all", "compile", "train", "aggregate", "fit", *DRAWN}
    assert set(re.findall(r'label = "(\w+)"', graph)) == rules
    assert "paper_figures" in described(folder, "--list-rules")
    described(folder, "--report", "report.html")
    report = (folder / "report.html").read_text()
    assert all(f"{name}.pdf" in report for name in ("phase_diagram", "recovery", "losses"))


def test_a_figure_can_be_asked_for_by_name(folder):
    recovery, limit = (f"{OUTPUT}/figures/{name}.pdf" for name in ("recovery", "limit"))
    whole = (folder / recovery).read_bytes()
    assert not (folder / limit).exists()
    assert rules_to_run(folder, recovery) == set()
    (folder / recovery).unlink()
    snakemake(folder, recovery, limit, "--cores", "2")
    assert (folder / recovery).read_bytes() == whole
    assert (folder / limit).exists()


def test_old_launches_are_cleaned_up(folder):
    output = folder / OUTPUT
    for name in [*(f"202001{day:02}-120000-abcd" for day in range(1, 15)), "mine"]:
        for parent in (".work", "logs"):
            (output / parent / name).mkdir()
    shutil.copy(output / "phase_diagram.pdf", output / "figures/figure_b1.pdf")
    (output / "figures/figure_b2.pdf").write_text("mine")
    log = snakemake(folder, "--cores", "2", "--forcerun", "figures")
    assert re.findall("^Job .*: (Drawing|Fitting)", log, re.MULTILINE) == ["Drawing"]
    assert [path.name for path in output.glob(".work/*/")] == ["mine"]
    assert len(list(output.glob("logs/2*"))) <= launch_planning.KEPT_LOGS
    assert (output / "logs/20200114-120000-abcd").exists()
    assert [path.name for path in output.glob("figures/figure_*")] == ["figure_b2.pdf"]


def test_a_folder_and_a_store_of_the_first_release_go_on(tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/init-1", tmp_path / "study")
    assert rules_to_run(folder, "--profile", "slurm") == {
        "compile",
        "train",
        "aggregate",
        "fit",
        *DRAWN,
    }
    shutil.copytree(ROOT / "tests/data/format-1/store", folder / "results/store")
    shutil.copy(ROOT / "tests/data/format-1/config.yaml", folder / "config")
    assert "add `learning_rate: 0.003` under `training`" in snakemake(folder, "-n")
    log = snakemake(folder, "--cores", "2", "--config", "training={learning_rate: 0.003}")
    assert re.findall(r"finished in \d+ s: (.*)", log) == ["1 recovered"]
    assert "resuming seed 0" in next(folder.glob("results/logs/*/job-1.log")).read_text()
    assert (folder / "results/phase_diagram.pdf").exists()


def test_the_output_is_taken_as_typed_and_hooks_are_not_needed(tmp_path):
    checkout(tmp_path, {"sweeps": {"d": 2, "train": False, "seeds": 2}})
    target = "2024_01/certificates.parquet"
    snakemake(tmp_path, target, "--cores", "1", "--no-hooks", "--config", "output=2024_01")
    assert len(table(tmp_path / "2024_01", "certificates")) == 2


def test_another_directory_does_not_get_the_default_study(tmp_path):
    log = dry_run(checkout(tmp_path / "a", CONFIG), "--directory", "../b", ok=False)
    assert f"there is no config/config.yaml in {tmp_path / 'b'}" in log


def test_a_configfile_inherits_nothing_and_mistakes_write_nothing(tmp_path):
    checkout(tmp_path, {"sweps": 1})
    log = snakemake(tmp_path, "--cores", "1", ok=False)
    assert "did you mean 'sweeps'" in log
    assert "Traceback" not in log
    (tmp_path / "other.yaml").write_bytes("sweeps:\r\n- d: 4\r\n".encode("utf-8-sig"))
    assert "aggregate" in dry_run(tmp_path, "--configfile", "other.yaml")
    assert not (tmp_path / "results").exists()


def test_a_read_only_output_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(SystemExit, match=r"cannot write to results: .* is read-only"):
        launched(sweeps={"d": 2})


def test_a_snakemake_that_has_changed_is_refused():
    workflow = being_read(sweeps={"d": 2})
    workflow.get_rule = str
    workflow.dag = Namespace(forcerules=set(), ignore_incomplete=False)
    workflow.dag_settings = Namespace(renamed_triggers=None)
    with pytest.raises(qsweep.QsweepError, match=r"snakemake 9.* no .*settings.rerun_triggers"):
        Invocation(workflow).rerun_only(["fit"])
    assert vars(workflow.dag_settings) == {"renamed_triggers": None}
    del workflow.is_main_process
    with pytest.raises(SystemExit, match=r"has no .*is_main_process"):
        launch_planning.launch(workflow)


def test_lint_asks_only_for_environments(tmp_path):
    log = described(checkout(tmp_path, {"paper_figures": True}), "--lint", ok=False)
    assert set(re.findall(r"^ +\* (.*):$", log, re.MULTILINE)) == {
        "Specify a conda environment or container for each rule."
    }


def test_every_figure_has_a_caption_and_a_function():
    for name in ["phase_diagram", *RULE_OF]:
        assert callable(getattr(qsweep.plot, name))
        assert len((ROOT / "workflow/report" / f"{name}.rst").read_text()) > 40


def test_planning_imports_nothing_heavy(folder):
    """With runs both stored and left, of every engine, and a store of the first format too."""
    shutil.copytree(
        ROOT / "tests/data/corrected-1/store", folder / OUTPUT / "store", dirs_exist_ok=True
    )
    more = {"d": 4, "m_star": [1, 2], "seeds": 21, "engine": ["gd", "gd-exact", "flow"]}
    old = yaml.safe_load((ROOT / "tests/data/corrected-1/config.yaml").read_text())["sweeps"]
    checkout(folder, CONFIG | {"sweeps": [more, *old]})
    code = (
        "import json, sys; from types import SimpleNamespace as namespace; "
        "from qsweep.workflow.launch_planning import launch; "
        f"print(json.dumps([len(launch({being_read()}).jobs), *sys.modules]))"
    )
    jobs, *loaded = json.loads(run([sys.executable, "-P", "-c", code], folder).splitlines()[-1])
    assert jobs > 1
    assert not set(loaded) & {"numba", "seaborn", "statsmodels", "pandas", "matplotlib"}
