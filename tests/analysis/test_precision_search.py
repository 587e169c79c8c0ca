"""Searches for a precision: on made-up results, and in studies. See also kills and Slurm."""

import itertools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtr
from studies import study_of

import qsweep
from qsweep.analysis.half_recovery_point import Shares, Tally
from qsweep.analysis.precision_search import Goal, follow

D = 12
GOAL = Goal(0.05, 0.95, D, [37, 42, 46, 50, 59], 10_000, 730, 10**6, timed=True)
ENTRY = {"d": 4, "precision": 0.12, "engine": "flow"}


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
