"""Forecasts of the runs that a study's unfinished searches for a precision will ask for.

Each search is replayed on stored results as far as they go, and then continued on simulated
results, in which the seeds' threshold sizes follow a normal law.
"""

import math
from statistics import NormalDist

import numpy as np

from qsweep.analysis.half_recovery_point import Shares, Tally
from qsweep.analysis.precision_search import Counts, Goal
from qsweep.model.model_settings import Ensemble
from qsweep.store.shards import Store
from qsweep.store.study_definition import Group, Search, Study
from qsweep.sweep.search_replay import Answer, StoredShares, replay_searches
from qsweep.theory.thresholds import grid_centre

# The seeds' threshold sizes have a standard deviation of about √(n·(1 − n/N)), where n is the
# expected threshold size and N = d(d+1)/2. `_SPREADS` multiplies that for the low and the high
# forecast. A student narrower than d can be trapped, so its high forecast has a deviation of
# `_NARROW_SPREAD`·√n about `_NARROW_SHIFT`·n. These factors are heuristics, and `python -m
# benchmarks.searches` counts how often a search ends within the forecast range.
_SPREADS, _NARROW_SPREAD, _NARROW_SHIFT = (0.5, 1.4), 4.0, 1.3
# The low and the high factor for a standard deviation that the search has measured.
_MEASURED_SPREADS = (0.7, 1.4)
_TRUSTED_SEEDS = 64  # a measurement is used once some sample size has this many seeds


def _expected_transition(ensemble: Ensemble, trains: bool, most: bool) -> tuple[float, float]:
    """Return the n at which half the seeds should recover, and the spread of their thresholds.

    Both come from theory and heuristics, and are in samples. `trains` is false for a search by
    certificates alone, and `most` selects the high forecast over the low one.
    """
    half, entries = grid_centre(ensemble), ensemble.entries
    if most and trains and ensemble.width < ensemble.d:
        return _NARROW_SHIFT * half, _NARROW_SPREAD * math.sqrt(half)
    return half - 0.5, _SPREADS[most] * math.sqrt(half * max(1 - half / entries, 0.0))


def _simulated_shares(goal: Goal, counts: Counts, half: float, spread: float) -> Shares:
    """Return simulated shares of seeds that recover, for the runs that a search asks for.

    `counts` gives the number of seeds at each n. The seeds' threshold sizes are taken to be normal,
    with mean `half` and standard deviation `spread`.
    """
    law = NormalDist(half, max(spread, 0.1))
    if not goal.start:
        sizes = range(math.floor(half - 2 * spread), math.ceil(half + 2 * spread) + 2)
        counts = dict.fromkeys(sizes, counts[0])
    tallies = [
        Tally(n / goal.d, seeds, round(seeds * law.cdf(n))) for n, seeds in sorted(counts.items())
    ]
    return Shares(tallies, goal.confidence, 1 / goal.d)


def _measured_transition(shares: Shares, d: int, most: bool) -> tuple[float, float] | None:
    """Return the n at which half the seeds recover, and their thresholds' spread, from `shares`.

    The spread is a standard deviation, scaled up if `most` and down otherwise. The result is None
    if the shares have too few seeds, or do not yet show the whole transition.
    """
    half, width = shares.half_point(), shares.width()
    if half is None or width is None or np.max(shares.runs) < _TRUSTED_SEEDS:
        return None
    return half * d, _MEASURED_SPREADS[most] * width * d / (2 * NormalDist().inv_cdf(0.75))


def forecast(study: Study, store: Store, most: bool) -> Study:
    """Return the study as it is forecast to be once all its searches for a precision have ended.

    The forecast is a high one, with about the most runs that are likely, if `most` is true, and a
    low one otherwise. Results that are in `store` are used before any are simulated.
    """

    def answer_for(group: Group, search: Search) -> Answer:
        """Return a function that gives a search stored shares at first, and then simulated ones."""
        goal, stored = search.goal, StoredShares(store, group, search)
        last: Shares | None = None
        law: tuple[float, float] | None = None

        def answer(counts: Counts) -> Shares:
            nonlocal last, law
            if law is None:
                if (shares := stored(counts)) is not None:
                    return (last := shares)
                law = _measured_transition(last, goal.d, most) if last else None
                law = law or _expected_transition(group.ensemble, bool(goal.start), most)
            return _simulated_shares(goal, counts, *law)

        return answer

    return replay_searches(study, answer_for)
