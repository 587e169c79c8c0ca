"""An error is never a result."""

import pytest
from studies import assert_same_tables, checkout, pending_jobs, snakemake, sweep, table

from qsweep.analysis.fit_settings import Fit
from qsweep.engines.training.trainer import Trainer
from qsweep.sweep import report_stages
from qsweep.theory.smallest_unique_n import BoundarySearch

GRID = {"d": 4, "n": [6, 12], "seeds": 3}


def break_at(patch, owner, name, where, error):
    sound = getattr(owner, name)

    def fragile(self, *arguments):
        result = sound(self, *arguments)
        if where in self.position():
            raise error
        return result

    patch.setattr(owner, name, fragile)


@pytest.mark.parametrize("name", ["__init__", "advance"])
@pytest.mark.parametrize("kind", [RuntimeError, ValueError, ZeroDivisionError])
def test_a_run_that_fails_is_reported_left_out_and_tried_again(tmp_path, monkeypatch, name, kind):
    with monkeypatch.context() as patch:
        break_at(patch, Trainer, name, "n = 12,", kind("no | luck"))
        sweep(tmp_path, GRID)
        assert sweep(tmp_path, GRID) == 3
    runs = table(tmp_path)
    failed = runs[runs["n"] == 12]
    assert failed["error"].tolist() == [f"{kind.__name__}: no | luck"] * 3
    assert failed[["outcome", "time", "population_loss", "final_spectrum"]].isna().all(axis=None)
    assert runs.loc[runs["n"] == 6, "error"].isna().all()
    report_stages.fit(tmp_path, Fit())
    assert table(tmp_path, "cells")[["n", "runs"]].to_numpy().tolist() == [[6, 3]]
    assert "Errors stopped 3 runs" in report_stages.summary(tmp_path)
    assert r"no \| luck" in (tmp_path / "summary.md").read_text()

    assert sweep(tmp_path, GRID) == 3
    assert pending_jobs(tmp_path, GRID) == []
    sweep(tmp_path / "clean", GRID)
    assert_same_tables(tmp_path, tmp_path / "clean")


def test_a_certificate_that_fails_is_tried_again(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        break_at(patch, BoundarySearch, "advance", "certificate", RuntimeError("no luck"))
        sweep(tmp_path, GRID)
    assert table(tmp_path, "certificates")["error"].tolist() == ["RuntimeError: no luck"] * 3
    assert table(tmp_path)["unique"].isna().all()
    sweep(tmp_path, GRID)
    assert table(tmp_path)["unique"].notna().all()


def test_a_study_in_which_everything_fails_says_so_and_is_mended_by_a_rerun(tmp_path):
    checkout(tmp_path, {"sweeps": GRID | {"certify": False}})
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import sys\nif 'train' in sys.orig_argv:\n"
        "    from qsweep.sweep.worker import _Part\n    _Part._start = lambda *_: 1 / 0\n"
    )
    log = snakemake(tmp_path, "--cores", "2", env={"PYTHONPATH": str(tmp_path / "site")})
    assert "Errors stopped 6 runs" in log
    assert "ZeroDivisionError" in log
    snakemake(tmp_path, "results/summary.md", "--cores", "2")
    assert "Errors" not in (tmp_path / "results/summary.md").read_text()
    assert table(tmp_path / "results")["outcome"].notna().all()
