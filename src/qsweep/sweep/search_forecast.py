"""What a study's searches may yet ask for: each is gone through on a transition that is made up."""

import math
from statistics import NormalDist

import numpy as np

from qsweep.analysis.half_recovery import Shares, Tally
from qsweep.analysis.precision_search import Counts, Goal
from qsweep.model.model_settings import Ensemble
from qsweep.store.shards import Store
from qsweep.store.study import Group, Search, Study
from qsweep.sweep.search_replay import Answer, Stored, answered
from qsweep.theory.thresholds import grid_centre

# The seeds' thresholds have a spread of about √(n·(1 − n/N)) samples, if n of the matrix's N
# entries are needed. These factors enclose it. Where runs can be trapped, it is several times more.
_SPREADS, _NARROW_SPREAD, _NARROW_SHIFT = (0.5, 1.4), 4.0, 1.3
_MEASURED = (0.7, 1.4)  # likewise, for a spread that the search has seen
_TRUSTED_SEEDS = 64


def _expected(ensemble: Ensemble, trains: bool, most: bool) -> tuple[float, float]:
    """The n at which half recover, and the spread."""
    half, entries = grid_centre(ensemble), ensemble.d * (ensemble.d + 1) / 2
    if most and trains and ensemble.width < ensemble.d:
        return _NARROW_SHIFT * half, _NARROW_SPREAD * math.sqrt(half)
    return half - 0.5, _SPREADS[most] * math.sqrt(half * max(1 - half / entries, 0.0))


def _made_up(goal: Goal, counts: Counts, half: float, spread: float) -> Shares:
    law = NormalDist(half, max(spread, 0.1))
    if not goal.start:
        sizes = range(math.floor(half - 2 * spread), math.ceil(half + 2 * spread) + 2)
        counts = dict.fromkeys(sizes, counts[0])
    tallies = [Tally(n / goal.d, k, round(k * law.cdf(n))) for n, k in sorted(counts.items())]
    return Shares(tallies, goal.confidence, 1 / goal.d)


def _measured(shares: Shares, d: int, most: bool) -> tuple[float, float] | None:
    half, width = shares.half_point(), shares.width()
    if half is None or width is None or np.max(shares.runs) < _TRUSTED_SEEDS:
        return None
    return half * d, _MEASURED[most] * width * d / (2 * NormalDist().inv_cdf(0.75))


def forecast(study: Study, store: Store, most: bool) -> Study:
    """The study as it may be in the end: with about the `most` runs, or about the fewest."""

    def answer_for(group: Group, search: Search) -> Answer:
        goal, stored = search.goal, Stored(store, group, search)
        last: Shares | None = None
        law: tuple[float, float] | None = None

        def answer(counts: Counts) -> Shares:
            nonlocal last, law
            if law is None:
                if (shares := stored(counts)) is not None:
                    return (last := shares)
                law = _measured(last, goal.d, most) if last else None
                law = law or _expected(group.ensemble, bool(goal.start), most)
            return _made_up(goal, counts, *law)

        return answer

    return answered(study, answer_for)
