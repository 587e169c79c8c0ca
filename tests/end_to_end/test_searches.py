"""Searches for a precision, in whole studies. See also the tests of kills and of Slurm."""

import re

import numpy as np
import pytest
from dry_runs import dry_run
from studies import assert_same_tables, checkout, stored_keys, study_of, sweep, table

import qsweep
from qsweep.analysis.fit_settings import Fit
from qsweep.store.shards import Store
from qsweep.sweep import report_stages, search_replay, worker
from qsweep.sweep.config import Config
from qsweep.sweep.costs import estimates
from qsweep.workflow.search_rounds import Round, next_round

ENTRY = {"d": 4, "precision": 0.12, "engine": "flow"}
TABLES = ["runs", "curves", "certificates", "thresholds", "cells"]


def finish(output, sweeps):
    """Returns how many runs were trained."""
    trained = sweep(output, sweeps)
    report_stages.fit(output, Fit())
    return trained


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    output = tmp_path_factory.mktemp("alone")
    finish(output, ENTRY)
    return output


def assert_says_its_interval(row):
    said = re.search(r"(\S+) \((\S+) to (\S+), ±(\S+)\)", row.search).groups()
    half = (row.alpha_half_high - row.alpha_half_low) / 2
    figures = [row.alpha_half, row.alpha_half_low, row.alpha_half_high, half]
    assert list(map(float, said)) == pytest.approx(figures, abs=0.05 * half)


def test_the_tables_tell_what_was_reached(alone):
    results = qsweep.load(alone)
    (row,), runs = results.thresholds.itertuples(), results.runs
    assert (row.precision, row.precision_reached, row.status) == (0.12, True, "ok")
    assert row.search.startswith(f"reached with {runs['seed'].max() + 1} seeds")
    assert_says_its_interval(row)
    certified = (results.certificates["n_unique"].to_numpy()[:, None] <= [5, 6, 7, 8]).mean(axis=0)
    assert row.alpha_half == pytest.approx(np.interp(0.5, certified, [5, 6, 7, 8]) / 4, abs=0.03)
    assert runs["unique"].notna().all()
    assert f"| yes       | {row.search} |" in report_stages.summary(alone)
    again = study_of(results.config["sweeps"])
    assert search_replay.so_far(again, Store(alone)).to_dict() == results.study.to_dict()


def test_what_else_is_stored_changes_nothing_and_a_tighter_search_reuses_all(alone, tmp_path):
    sweep(tmp_path, {"d": 4, "engine": "flow", "n": [2, 5, 6, 30], "seeds": [0, 40, 9000]})
    finish(tmp_path, ENTRY | {"precision": 0.06})
    assert len(table(tmp_path)) > len(table(alone))
    assert finish(tmp_path, [ENTRY | {"precision": 0.3}, ENTRY]) == 0
    assert_same_tables(tmp_path, alone, TABLES)
    assert set(stored_keys(tmp_path).values()) == {1}


def test_one_call_runs_every_round_and_shows_the_interval_so_far(alone, tmp_path, capsys):
    results = qsweep.run({"sweeps": ENTRY, "output": tmp_path / "results"}, cores=1)
    assert re.search(r"d = 4, m_star = 1: 1\.\d+ \(.*±0\.\d+\) so far", capsys.readouterr().out)
    assert "Search, round 2: d = 4" in (results.folder / "logs/snakemake.log").read_text()
    assert_same_tables(results.folder, alone, TABLES)
    assert "Nothing to be done" in dry_run(checkout(tmp_path, {"sweeps": ENTRY}))


def test_certificates_alone_a_list_of_seeds_and_a_fixed_grid_beside_a_search(tmp_path):
    seeds = list(range(1000, 2000, 2))
    sweeps = [
        {"d": 5, "train": False, "precision": 0.1, "seeds": seeds},
        {"d": 2, "m_star": 2, "precision": 0.05, "n": 9, "engine": "flow", "certify": False},
        {"d": 2, "m_star": 2, "seeds": 70, "n": 3, "engine": "flow", "certify": False},
        {"d": 2, "label_noise": 1, "precision": 0.05, "engine": "flow"},
    ]
    finish(tmp_path, sweeps)
    noisy, full, certified = table(tmp_path, "thresholds").itertuples()
    assert [row.precision_reached for row in (noisy, full, certified)] == [False, True, True]
    assert noisy.search.startswith("no transition")
    assert noisy.search in repr(qsweep.load(tmp_path))
    assert_says_its_interval(full)
    used = table(tmp_path, "certificates")["seed"].tolist()
    assert used == seeds[: len(used)] != seeds
    assert f"certificates reached with {len(used)} seeds" in certified.search


def test_runs_that_fail_are_left_out_and_tried_once_in_each_launch(alone, tmp_path, monkeypatch):
    compute, tries = worker._Part._compute, []

    def failing(self, seed, n):
        if n and seed % every == 0:
            tries.append((seed, n))
            raise ValueError("no luck")
        return compute(self, seed, n)

    with monkeypatch.context() as patch:
        patch.setattr(worker._Part, "_compute", failing)
        for every, words in [(1, "no run could be computed"), (5, "reached")]:  # noqa: B007
            tries.clear()
            finish(tmp_path, ENTRY)
            assert words in table(tmp_path, "thresholds")["search"][0]
            assert len(tries) == len(set(tries)) >= table(tmp_path)["error"].count() > 0
    finish(tmp_path, ENTRY)
    assert_same_tables(tmp_path, alone, TABLES)


def test_a_round_that_left_nothing_is_not_repeated(tmp_path):
    config = Config.parse({"sweeps": ENTRY, "output": tmp_path})
    with pytest.raises(qsweep.QsweepError, match="missing from the store"):
        next_round([Round("first", study_of(ENTRY), [])], config, 1)


def test_a_later_round_that_is_too_large_stops_the_sweep_with_the_reason(tmp_path):
    entry = ENTRY | {"label_noise": 1, "n": 5, "seeds": 1}
    first = estimates.WORKER_BYTES + estimates.memory_bytes(study_of(entry).groups[0].spec, 5)
    config = {"sweeps": entry, "output": tmp_path, "jobs": {"max_memory_gb": (first + 1) / 1e9}}
    with pytest.raises(qsweep.QsweepError, match=r"^a run with n = 6 .* raise jobs.max_memory_gb"):
        qsweep.run(config, cores=1, progress=False)
    assert len(stored_keys(tmp_path)) == 1


def test_plan_gives_a_range_and_status_the_interval_so_far(alone, tmp_path, command):
    def says(name, output, **entry):
        checkout(tmp_path, {"sweeps": ENTRY | entry, "output": str(output)})
        return command(name)

    text = says("plan", tmp_path / "results")
    low, high = re.search(r"Runs: +([\d,]+) to ([\d,]+) \(0 stored", text).groups()
    assert int(low.replace(",", "")) <= len(table(alone)) <= int(high.replace(",", ""))
    assert re.search(r"CPU time: +about \S+ s to \S+ s", text)
    text = says("status", alone, precision=0.01)
    assert re.search(r"done, \S+ to \S+ left(.|\n)*d = 4, m_star = 1: \S+ \(.*±.*\) so far", text)
    assert "1 of 1 ended" in says("status", alone)
    assert "so far" not in says("plan", alone)
