"""Searches for a precision: on made-up results, and in studies. See also kills and Slurm."""

import itertools
import re

import numpy as np
import pytest
from dry_runs import dry_run
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtr
from studies import assert_same_tables, checkout, stored_keys, study_of, sweep, table

import qsweep
from qsweep.analysis.fit_settings import Fit
from qsweep.analysis.half_recovery_point import Shares, Tally
from qsweep.analysis.precision_search import Goal, follow
from qsweep.store.shards import Store
from qsweep.sweep import report_stages, search_replay, worker
from qsweep.sweep.config import Config
from qsweep.sweep.costs import estimates
from qsweep.workflow.search_rounds import Round, next_round

D = 12
GOAL = Goal(0.05, 0.95, D, [37, 42, 46, 50, 59], 10_000, 730, 10**6, timed=True)
ENTRY = {"d": 4, "precision": 0.12, "engine": "flow"}
TABLES = ["runs", "curves", "certificates", "thresholds", "cells"]


def searched(chance, seed=0, nested=True, **goal):
    """A seed recovers at n if its own uniform number is below chance(n). Also the last interval."""
    seen = []

    def luck(n, count):
        return np.random.default_rng(seed if nested else [seed, n]).random(count)

    def answer(counts):
        tallies = [Tally.of(n / D, luck(n, k) < chance(n), np.arange(k)) for n, k in counts.items()]
        seen.append(Shares(sorted(tallies, key=lambda tally: tally.alpha), 0.95, 1 / D))
        assert len(seen) < 100
        return seen[-1]

    return follow(GOAL._replace(**goal), answer), seen[-1].crossing()


def normal(half, spread=3):
    return lambda n: ndtr((n - half) / spread)


@pytest.mark.parametrize(("half", "spread"), [(45.5, 3), (300.5, 4), (9.5, 1), (45.5, 1e-9)])
def test_it_finds_a_transition_wherever_that_is_and_its_interval_covers(half, spread):
    found = [searched(normal(half, spread), seed) for seed in range(30)]
    assert all(crossing.half_width <= 0.05 for _, crossing in found)
    assert np.mean([crossing.low <= half / D <= crossing.high for _, crossing in found]) >= 0.85
    needed = (2.46 * spread / D / 0.05) ** 2  # seeds, at each of a few sizes
    assert np.median([sum(progress.counts.values()) for progress, _ in found]) < 1100 + 6 * needed


def test_its_interval_covers_on_data_that_are_not_nested():
    found = [searched(normal(45.5), seed, nested=False)[1] for seed in range(30)]
    assert np.mean([crossing.low <= 45.5 / D <= crossing.high for crossing in found]) >= 0.85


def test_a_tighter_precision_goes_on_along_the_same_path():
    paths = [searched(normal(45.7), precision=p)[0].counts for p in (0.2, 0.05, 0.03, 0.01)]
    for loose, tight in itertools.pairwise(paths):
        assert loose != tight
        assert all(tight[n] >= count for n, count in loose.items())


def test_only_times_that_follow_a_law_get_larger_sizes():
    largest = [max(searched(normal(45.7), timed=timed)[0].counts) for timed in (False, True)]
    assert largest[0] < 1.4 * 46 < 2.2 * 46 < largest[1]


@pytest.mark.parametrize(
    ("chance", "goal", "words"),
    [
        (lambda n: 0, {}, "no transition: 0% of the seeds recover at α = 60.8, the cap on sizes"),
        (lambda n: 0.3 * (n > 45), {}, r"no transition: \d+% of the seeds recover at α = 60.8"),
        (lambda n: 1, {}, "no transition: most seeds recover even at n = 1"),
        (lambda n: 44 < n < 55, {}, "no transition: 100% .* but only 0% at 60.8"),
        (lambda n: 0.5, {"most_seeds": 40}, "stopped at the cap of 40 seeds"),
        (normal(45), {"most_seeds": 2}, "stopped at the cap of 2 seeds: .* open interval"),
        (
            normal(45),
            {"precision": 1e-300},
            "cap of 10,000 seeds: 3.7.*; it may take [0-9,]+ seeds",
        ),
        (normal(45), {"most_runs": 500}, "stopped at the limit of 500 runs: 3"),
    ],
)
def test_it_says_why_it_stopped_short(chance, goal, words):
    progress, _ = searched(chance, **goal)
    assert progress.ended
    assert re.search(words, progress.words)


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from([0, 0.2, 0.5, 0.8, 1]), min_size=1, max_size=9),
    st.sets(st.integers(1, 100), min_size=1, max_size=3),
    st.integers(1, 200),
)
def test_it_ends_within_its_caps_whatever_the_shares(levels, start, seeds):
    progress, _ = searched(
        lambda n: levels[n // 7 % len(levels)], start=sorted(start), most_seeds=seeds
    )
    assert progress.ended
    assert 1 <= min(progress.counts) <= max(progress.counts) <= GOAL.most_samples
    assert max(progress.counts.values()) <= seeds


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


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"precision": 0}, "precision: must be greater than 0"),
        ({"precision": [0.1, 0.2]}, "precision: must be a number"),
        ({"precision": "1%"}, "precision: must be a number"),
        ({"threshold": 0}, "precision needs runs that can recover"),
        ({"d": list(range(4, 20)), "n": {"start": 1, "stop": 100_000}}, "exceed 20,000,000 runs"),
    ],
)
def test_a_bad_entry_is_refused(entry, words):
    with pytest.raises(qsweep.QsweepError, match=words):
        study_of(ENTRY | entry)
