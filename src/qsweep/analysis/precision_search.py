"""Choosing runs, round by round, until the interval on `alpha_half` is as narrow as was asked.

A search is a generator. It yields how many seeds it wants in all at each n, is sent the shares that
those runs gave, and returns how it ended. It has no other input, so the same results always lead
to the same runs. The precision says only where to stop: a tighter one goes on along the same path.
"""

import itertools
import math
from collections.abc import Callable, Collection, Generator, Iterator
from typing import NamedTuple

import numpy as np

from qsweep.analysis.half_recovery import Crossing, Shares

_FIRST_SEEDS = 16  # at each size, while the transition is sought
_FRAME_SEEDS = 64  # the most at sizes that only show its shape, or serve the power law
# Each of these ranges gets a size, in units of the n at which half recover.
_NEAR = (0.75, 0.9, 0.97, 1.03, 1.08, 1.15, 1.25, 1.4)
_FAR = (1.6, 1.9, 2.3, 2.8)
_MOST_PARTS = 4  # into which a round splits a gap between two sizes

Counts = dict[int, int]  # seeds at each n. Certificates cover every n, and are filed under 0
_Rounds = Generator[Counts, Shares, str]


class Goal(NamedTuple):
    precision: float
    confidence: float
    d: int
    start: list[int]  # the first sizes; none for certificates
    most_seeds: int
    most_samples: int
    most_runs: int
    timed: bool  # whether times follow a power law, which takes larger sizes


class Progress(NamedTuple):
    """All that a search has asked for, and in words what that has shown."""

    counts: Counts
    words: str
    ended: bool


def _ladder(most: int) -> Iterator[int]:
    """Counts of seeds, without end. They double while that is cheap, and then rise more gently."""
    seeds = 2 * _FIRST_SEEDS
    while True:
        yield min(seeds, most)
        power = 1 << seeds.bit_length() - 1
        seeds += power if seeds < 512 else power // 2


def _text(crossing: Crossing) -> str:
    """As in "3.808 (3.790 to 3.828, ±0.019)". The interval need not be symmetric."""
    if crossing.alpha is None:
        return "no transition found"
    if math.isinf(crossing.half_width):
        return f"{crossing.alpha:.2f} (with an open interval)"
    places = max(2, 1 - math.floor(math.log10(max(crossing.half_width, 1e-9))))
    figures = (f"{value:.{places}f}" for value in (*crossing, crossing.half_width))
    return "{} ({} to {}, ±{})".format(*figures)


def _ending(goal: Goal, crossing: Crossing, seeds: int, obstacle: str = "") -> str:
    if crossing.half_width <= goal.precision:
        return f"reached with {seeds:,} seeds: {_text(crossing)}"
    words = f"stopped at {obstacle or f'the cap of {seeds:,} seeds'}: {_text(crossing)}"
    if math.isfinite(crossing.half_width):
        needed = seeds * min(crossing.half_width / goal.precision, 1e9) ** 2
        words += f"; it may take {float(f'{needed:.2g}'):,.0f} seeds"
    return words


def _certificates(goal: Goal) -> _Rounds:
    most = min(goal.most_seeds, goal.most_runs)
    ladder = _ladder(most)
    while True:
        shares = yield {0: (seeds := next(ladder))}
        if not len(shares.alpha):
            return "stopped, since no seed could be certified"
        if shares.crossing().half_width <= goal.precision or seeds == most:
            return f"certificates {_ending(goal, shares.crossing(), seeds)}"


def _outward(goal: Goal, asked: Collection[int], shares: Shares) -> list[int]:
    """Sizes beyond either end, unless the share there has passed its quartile."""
    low, high = min(asked), max(asked)
    ratio, sizes = min(max(high / low, 1.2), 2.0), []
    if shares.share[0] > 0.25:
        sizes += [max(math.floor(low / ratio**k), 1) for k in (0.5, 1)]
    if shares.share[-1] < 0.75 and high < goal.most_samples:
        sizes += [min(math.ceil(high * ratio**k), goal.most_samples) for k in (0.5, 1)]
    return sizes


def _between(goal: Goal, shares: Shares, low: float, high: float, seeds: int) -> list[int]:
    """The sizes from the last at or below α = low to the first at or above high, and new ones.

    A gap is split if the share jumps so much across it that a straight line could be further off
    than this many seeds can tell. That error goes as the square of the jump.
    """
    first = max(shares.alpha.searchsorted(low, "right") - 1, 0)
    window = slice(first, shares.alpha.searchsorted(high) + 1)
    sizes, most = np.rint(shares.alpha[window] * goal.d), min(seeds**-0.25, 0.5)
    found = [sizes]
    for k, jump in enumerate(np.abs(np.diff(shares.share[window]))):
        if jump > most:
            parts = min(math.ceil(2 * jump / most), _MOST_PARTS)
            found.append(np.linspace(sizes[k], sizes[k + 1], parts + 1).round())
    return list(np.concatenate(found).astype(int).tolist())


def _transition(goal: Goal, shares: Shares, seeds: int) -> list[int]:
    """Sizes across both quartiles, which give the transition's width."""
    risen, short = shares.alpha[shares.share >= 0.25], shares.alpha[shares.share <= 0.75]
    if not (len(risen) and len(short)):
        return []
    return _between(goal, shares, risen[0] - 0.5 / goal.d, short[-1] + 0.5 / goal.d, seeds)


def _frame(goal: Goal, asked: Collection[int], half: float | None) -> list[int]:
    """Sizes around the transition and beyond it, which are old ones where there are any."""
    if half is None:
        return []
    edges = [half * goal.d * ratio for ratio in _NEAR + _FAR * goal.timed]
    sizes = [
        min((n for n in asked if low <= n < high), default=round((low + high) / 2))
        for low, high in itertools.pairwise(edges)
    ]
    return [n for n in sizes if 1 <= n <= goal.most_samples]


def _without_transition(goal: Goal, asked: Collection[int], shares: Shares) -> str | None:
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


def _runs(goal: Goal) -> _Rounds:
    """Find the transition with few seeds, and then add seeds where the interval lies."""
    ladder, seeds = _ladder(goal.most_seeds), min(_FIRST_SEEDS, goal.most_seeds)
    asked, frame, located = dict.fromkeys(goal.start, seeds), list[int](), False
    while True:
        shares = yield asked
        if not len(shares.alpha):
            return "stopped, since no run could be computed"
        crossing, spent = shares.crossing(), max(asked.values())
        if located and crossing.half_width <= goal.precision:
            return _ending(goal, crossing, spent)
        if why := _without_transition(goal, asked, shares):
            return f"no transition: {why}"
        few = _outward(goal, asked, shares)
        if not located:
            few += _transition(goal, shares, seeds)
            if asked.keys() >= set(few):
                frame, located = _frame(goal, asked, crossing.alpha), True
        wanted = [(few, min(_FIRST_SEEDS, seeds))]
        if located:
            before, seeds = seeds, next(ladder)
            half, low, high = crossing
            if half is not None and seeds > before:
                # The next interval will be narrower, so its present ends keep a step behind.
                wanted.append((_between(goal, shares, low, high, 1), before))
                low, high = (half + low) / 2, (half + high) / 2
            wanted.append((_between(goal, shares, low, high, seeds), seeds))
            if before < _FRAME_SEEDS:
                wanted.append((frame + _transition(goal, shares, seeds), seeds))
        more = dict(asked)
        for sizes, count in wanted:
            more |= {n: max(more.get(n, 0), count) for n in sizes}
        if more == asked:
            return _ending(goal, crossing, spent)
        if sum(more.values()) > goal.most_runs:
            return _ending(goal, crossing, spent, f"the limit of {goal.most_runs:,} runs")
        asked = more


def follow(goal: Goal, answer: Callable[[Counts], Shares | None]) -> Progress:
    """Go through the search until it ends, or until `answer` lacks the results of a round."""
    rounds = _runs(goal) if goal.start else _certificates(goal)
    counts, words = next(rounds), "no results yet"
    while (shares := answer(counts)) is not None:
        try:
            counts, words = rounds.send(shares), f"{_text(shares.crossing())} so far"
        except StopIteration as ending:
            return Progress(counts, ending.value, ended=True)
    return Progress(counts, words, ended=False)
