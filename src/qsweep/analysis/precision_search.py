"""An adaptive search that adds runs until the interval on `alpha_half` is as narrow as requested.

`alpha_half` is the α = n/d at which half of the seeds recover, and a "size" is a sample size n. A
search is a generator. In each round it yields the total number of seeds that it wants at each n,
and is sent the shares of those runs that recovered. At the end it returns a sentence on how it
ended.

A search has no other input, so the same results always lead to the same runs. The precision decides
only when to stop, so a search with a tighter one repeats the same rounds and then goes on. See
"Asking for a precision" in docs/science/thresholds.md.
"""

import itertools
import math
from collections.abc import Callable, Collection, Generator, Iterator
from typing import NamedTuple

import numpy as np

from qsweep.analysis.half_recovery_point import Crossing, Shares

# The constants below are heuristics: more seeds or sizes in a round mean fewer rounds and more
# wasted runs. `python -m benchmarks.searches` measures the resulting cost and coverage. This one is
# the number of seeds at each size while the transition is being located.
_FIRST_SEEDS = 16
# The most seeds at the sizes that only show the transition's shape or serve the power law.
_SHAPE_SEEDS = 64
# The edges of ranges of n that each get one size, as multiples of the n at which half of the seeds
# recover. The far ranges are used only if a power law is to be fitted to the times.
_NEAR = (0.75, 0.9, 0.97, 1.03, 1.08, 1.15, 1.25, 1.4)
_FAR = (1.6, 1.9, 2.3, 2.8)
# The most parts into which one round splits the gap between two sizes.
_MOST_PARTS = 4

# The number of seeds at each n. A seed's certificates cover every n, and are counted under n = 0.
Counts = dict[int, int]
_Rounds = Generator[Counts, Shares, str]


class Goal(NamedTuple):
    """The target of a search for `alpha_half`, with its starting sizes and its limits.

    Attributes:
        precision: The half-width, in α = n/d, that the confidence interval should reach.
        confidence: The level of that interval.
        d: The input dimension.
        start: The sample sizes of the first round. Empty for a search by certificates alone.
        most_seeds: The most seeds at any one sample size.
        most_samples: The largest sample size that may be tried.
        most_runs: The most runs in all.
        timed: Whether the engine has convergence times, whose power law needs larger sizes too.
    """

    precision: float
    confidence: float
    d: int
    start: list[int]
    most_seeds: int
    most_samples: int
    most_runs: int
    timed: bool


class Progress(NamedTuple):
    """The state of a search for a precision: the runs that it has asked for, and its result so far.

    Attributes:
        counts: The total number of seeds requested at each sample size.
        words: The estimate so far, or how the search ended, as text for the user.
        ended: Whether the search has ended.
    """

    counts: Counts
    words: str
    ended: bool


def _seed_schedule(most: int) -> Iterator[int]:
    """Yield the number of seeds for each successive round, without end, capped at `most`.

    The numbers double from 32 to 512, and then rise by a half and by a third in turn: 768, 1,024,
    1,536 and so on.
    """
    seeds = 2 * _FIRST_SEEDS
    while True:
        yield min(seeds, most)
        power = 1 << seeds.bit_length() - 1
        seeds += power if seeds < 512 else power // 2


def _format_crossing(crossing: Crossing) -> str:
    """Format `alpha_half` and its interval, as in "3.808 (3.790 to 3.828, ±0.019)".

    Both ends are shown because the interval need not be symmetric.
    """
    if crossing.alpha is None:
        return "no transition found"
    if math.isinf(crossing.half_width):
        return f"{crossing.alpha:.2f} (with an open interval)"
    places = max(2, 1 - math.floor(math.log10(max(crossing.half_width, 1e-9))))
    figures = (f"{value:.{places}f}" for value in (*crossing, crossing.half_width))
    return "{} ({} to {}, ±{})".format(*figures)


def _final_message(goal: Goal, crossing: Crossing, seeds: int, obstacle: str = "") -> str:
    """Return the sentence that says how a search ended, with its final estimate.

    `seeds` is the largest number of seeds at any size. If the precision was not reached, the
    sentence names the limit that stopped the search, which is `obstacle` or else the cap on seeds,
    and estimates how many seeds would be needed.
    """
    if crossing.half_width <= goal.precision:
        return f"reached with {seeds:,} seeds: {_format_crossing(crossing)}"
    words = f"stopped at {obstacle or f'the cap of {seeds:,} seeds'}: {_format_crossing(crossing)}"
    if math.isfinite(crossing.half_width):
        needed = seeds * min(crossing.half_width / goal.precision, 1e9) ** 2
        words += f"; it may take {float(f'{needed:.2g}'):,.0f} seeds"
    return words


def _search_by_certificates(goal: Goal) -> _Rounds:
    """Search by certificates alone, adding seeds in each round until the precision is reached.

    The generator yields the number of seeds to certify, is sent the share that is unique at each α,
    and returns how the search ended.
    """
    most = min(goal.most_seeds, goal.most_runs)
    schedule = _seed_schedule(most)
    while True:
        shares = yield {0: (seeds := next(schedule))}
        if not len(shares.alpha):
            return "stopped, since no seed could be certified"
        if shares.crossing().half_width <= goal.precision or seeds == most:
            return f"certificates {_final_message(goal, shares.crossing(), seeds)}"


def _outer_sizes(goal: Goal, asked: Collection[int], shares: Shares) -> list[int]:
    """Return new sample sizes that extend the range `asked`, where it does not span the transition.

    Two smaller sizes are added if more than 1/4 of the seeds recover at the smallest size, and two
    larger ones if fewer than 3/4 recover at the largest.
    """
    low, high = min(asked), max(asked)
    ratio, sizes = min(max(high / low, 1.2), 2.0), []
    if shares.share[0] > 0.25:
        sizes += [max(math.floor(low / ratio**k), 1) for k in (0.5, 1)]
    if shares.share[-1] < 0.75 and high < goal.most_samples:
        sizes += [min(math.ceil(high * ratio**k), goal.most_samples) for k in (0.5, 1)]
    return sizes


def _bracketing_sizes(goal: Goal, shares: Shares, low: float, high: float, seeds: int) -> list[int]:
    """Return the existing sample sizes that bracket α from `low` to `high`, and new ones between.

    The existing sizes run from the last at or below `low` to the first at or above `high`. The gap
    between two of them is split if the recovered share jumps by more than seeds^(−1/4) across it.
    The error of linear interpolation goes as the square of the jump, so it could then exceed the
    sampling error of that many `seeds`.
    """
    first = max(shares.alpha.searchsorted(low, "right") - 1, 0)
    window = slice(first, shares.alpha.searchsorted(high) + 1)
    sizes, max_jump = np.rint(shares.alpha[window] * goal.d), min(seeds**-0.25, 0.5)
    chosen = [sizes]
    for k, jump in enumerate(np.abs(np.diff(shares.share[window]))):
        if jump > max_jump:
            parts = min(math.ceil(2 * jump / max_jump), _MOST_PARTS)
            chosen.append(np.linspace(sizes[k], sizes[k + 1], parts + 1).round())
    return list(np.concatenate(chosen).astype(int).tolist())


def _transition_sizes(goal: Goal, shares: Shares, seeds: int) -> list[int]:
    """Return the sample sizes over which the recovered share rises from 1/4 to 3/4.

    These measure the transition's width. New sizes are included where the share jumps too far for
    this many `seeds`. The list is empty if the share is below 1/4 everywhere, or above 3/4
    everywhere.
    """
    risen, short = shares.alpha[shares.share >= 0.25], shares.alpha[shares.share <= 0.75]
    if not (len(risen) and len(short)):
        return []
    return _bracketing_sizes(goal, shares, risen[0] - 0.5 / goal.d, short[-1] + 0.5 / goal.d, seeds)


def _shape_sizes(goal: Goal, asked: Collection[int], half: float | None) -> list[int]:
    """Return sample sizes spread from 0.75 to 1.4 times the threshold `half`, which is in n/d.

    They show the transition's shape. If a power law is to be fitted to the times, they go on to 2.8
    times the threshold. Sizes in `asked` are reused where possible. The list is empty if `half` is
    None.
    """
    if half is None:
        return []
    edges = [half * goal.d * ratio for ratio in _NEAR + _FAR * goal.timed]
    sizes = [
        min((n for n in asked if low <= n < high), default=round((low + high) / 2))
        for low, high in itertools.pairwise(edges)
    ]
    return [n for n in sizes if 1 <= n <= goal.most_samples]


def _why_no_transition(goal: Goal, asked: Collection[int], shares: Shares) -> str | None:
    """Return why no transition lies within the allowed sample sizes, or None if one still may.

    There is none if significantly more than half of the seeds recover at n = 1, or if significantly
    fewer than half recover at the largest size allowed.
    """
    if min(asked) == 1 and shares.low[0] > 0.5:
        return f"most seeds recover even at n = {round(shares.alpha[0] * goal.d):,}"
    if max(asked) < goal.most_samples or shares.high[-1] >= 0.5:
        return None
    last, best = f"{shares.share[-1]:.0%}", shares.low.argmax()
    if shares.low[best] > 0.5:
        return (
            f"{shares.share[best]:.0%} of the seeds recover at α = {shares.alpha[best]:.3g}, "
            f"but only {last} at {shares.alpha[-1]:.3g}"
        )
    return (
        f"{last} of the seeds recover at α = {shares.alpha[-1]:.3g}, the cap on sizes; "
        "to look further, give larger sizes to start from"
    )


def _search_by_runs(goal: Goal) -> _Rounds:
    """Search by training: locate the transition with few seeds, then add seeds around it.

    The generator yields the total number of seeds wanted at each sample size, is sent the shares
    that recovered, and returns how the search ended.
    """
    schedule, seeds = _seed_schedule(goal.most_seeds), min(_FIRST_SEEDS, goal.most_seeds)
    asked, shape_sizes, located = dict.fromkeys(goal.start, seeds), list[int](), False
    while True:
        shares = yield asked
        if not len(shares.alpha):
            return "stopped, since no run could be computed"
        crossing, seeds_used = shares.crossing(), max(asked.values())
        if located and crossing.half_width <= goal.precision:
            return _final_message(goal, crossing, seeds_used)
        if why := _why_no_transition(goal, asked, shares):
            return f"no transition: {why}"
        exploratory = _outer_sizes(goal, asked, shares)
        if not located:
            exploratory += _transition_sizes(goal, shares, seeds)
            if asked.keys() >= set(exploratory):
                shape_sizes, located = _shape_sizes(goal, asked, crossing.alpha), True
        wanted = [(exploratory, min(_FIRST_SEEDS, seeds))]
        if located:
            previous_seeds, seeds = seeds, next(schedule)
            half, low, high = crossing
            if half is not None and seeds > previous_seeds:
                # The next interval will be narrower. So only the inner half of this one gets the
                # new number of seeds, and the sizes out to its ends get the previous number.
                wanted.append((_bracketing_sizes(goal, shares, low, high, 1), previous_seeds))
                low, high = (half + low) / 2, (half + high) / 2
            wanted.append((_bracketing_sizes(goal, shares, low, high, seeds), seeds))
            if previous_seeds < _SHAPE_SEEDS:
                wanted.append((shape_sizes + _transition_sizes(goal, shares, seeds), seeds))
        next_asked = dict(asked)
        for sizes, count in wanted:
            next_asked |= {n: max(next_asked.get(n, 0), count) for n in sizes}
        if next_asked == asked:
            return _final_message(goal, crossing, seeds_used)
        if sum(next_asked.values()) > goal.most_runs:
            return _final_message(
                goal, crossing, seeds_used, f"the limit of {goal.most_runs:,} runs"
            )
        asked = next_asked


def follow(goal: Goal, answer: Callable[[Counts], Shares | None]) -> Progress:
    """Run a search from its first round for as long as results are available; return its state.

    Args:
        goal: The precision to reach, the starting sizes and the limits.
        answer: A function from a round's number of seeds at each n to the shares that recovered. It
            returns None if those runs have not been computed yet, which pauses the search.
    """
    rounds = _search_by_runs(goal) if goal.start else _search_by_certificates(goal)
    counts, words = next(rounds), "no results yet"
    while (shares := answer(counts)) is not None:
        try:
            counts, words = rounds.send(shares), f"{_format_crossing(shares.crossing())} so far"
        except StopIteration as ending:
            return Progress(counts, ending.value, ended=True)
    return Progress(counts, words, ended=False)
