"""Where the share of seeds that recover crosses one half, and how well that is known.

This needs NumPy alone, since a search for a precision uses it while the DAG is built.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from qsweep._util.array_types import Array

_NORMAL = NormalDist()
_ALONG = np.linspace(0, 1, 257)  # from one cell to the next


class Tally(NamedTuple):
    """The runs at one α."""

    alpha: float
    runs: int
    recovered: int
    # Which seeds ran, and which recovered. If that is not known, a seed that recovers at one α is
    # taken to recover at the next too, which gives the widest interval.
    seeds: NDArray[np.int64] | None = None
    won: NDArray[np.bool_] | None = None

    @classmethod
    def of(cls, alpha: float, won: NDArray[np.bool_], seeds: NDArray[np.int64] | None) -> Self:
        return cls(float(alpha), len(won), int(won.sum()), seeds, won)

    @property
    def share(self) -> float:
        return self.recovered / self.runs


class Crossing(NamedTuple):
    """An end is infinite if no cell on that side differs significantly from one half."""

    alpha: float | None
    low: float
    high: float

    @property
    def half_width(self) -> float:
        return math.inf if self.alpha is None else (self.high - self.low) / 2


def wilson(shares: Array, runs: Array, confidence: float) -> tuple[Array, Array]:
    """Wilson's score interval for each share."""
    pull = _NORMAL.inv_cdf((1 - confidence) / 2) ** 2 / runs
    centre = (shares + pull / 2) / (1 + pull)
    half = np.sqrt(pull * shares * (1 - shares) + pull**2 / 4) / (1 + pull)
    return np.where(shares > 0, centre - half, 0.0), np.where(shares < 1, centre + half, 1.0)


def _correlation(one: Tally, other: Tally) -> float:
    """Of two cells' shares, through the seeds that they have in common."""
    if one.seeds is None or other.seeds is None or one.won is None or other.won is None:
        less, more = sorted([one.share, other.share])
        return math.sqrt(less * (1 - more) / (more * (1 - less))) if 0 < less <= more < 1 else 0.0
    _, mine, theirs = np.intersect1d(one.seeds, other.seeds, True, return_indices=True)
    x, y = one.won[mine], other.won[theirs]
    if not (len(x) and x.std() and y.std()):
        return 0.0
    return max(float(np.corrcoef(x, y)[0, 1]), 0.0) * len(x) / math.sqrt(one.runs * other.runs)


def _reach(shares: Array, bars: Array, correlation: float, unseen: float) -> float:
    """How far from one cell to the next the top of the share's error bar reaches one half.

    The two bars add as in Zou and Donner's interval for a weighted sum. Between the cells, the
    share may follow a normal law and not a line; that counts for the `unseen` part of the way.
    """
    left, right = np.array([1 - _ALONG, _ALONG]) * (bars - shares)[:, None]
    tops = shares[0] + _ALONG * (shares[1] - shares[0])
    tops += np.sqrt(left**2 + right**2 + 2 * correlation * left * right)
    first = int(tops.argmin())  # the curve is convex
    reach = float(np.interp(0.5, tops[first:], _ALONG[first:]))
    straight, curved = (0.5 - bars[0]) / (bars[1] - bars[0]), 0.0
    if bars[1] < 1:
        below, above = map(_NORMAL.inv_cdf, bars)
        curved = below / (below - above)
    return max(reach - unseen * max(straight - curved, 0.0), 0.0)


class Shares:
    """The share that recovers at each of some rising α, with its error bar.

    `step` is the α of one sample, 1/d, or 0 if that is not known. From one whole n to the next the
    share is a line by definition.
    """

    def __init__(self, tallies: Sequence[Tally], confidence: float, step: float = 0.0) -> None:
        alpha, runs, recovered = np.array([t[:3] for t in tallies], float).reshape(-1, 3).T
        self.tallies, self._step = tallies, step
        self.alpha, self.runs, self.share = alpha, runs, recovered / runs
        self.low, self.high = wilson(self.share, runs, confidence)
        # A cell that cannot tell which side it is on gives way to one with more runs that can.
        above, below = self.low > 0.5, self.high < 0.5
        surest = np.maximum(
            np.maximum.accumulate(runs * above), np.maximum.accumulate((runs * below)[::-1])[::-1]
        )
        self._heard = np.flatnonzero(above | below | (runs >= surest))

    @classmethod
    def of_thresholds(cls, n_unique: Array, d: int, confidence: float) -> Self:
        """The share of seeds that are certified, from each one's smallest unique n."""
        sizes = np.union1d(n_unique - 1, n_unique)
        counts = np.sort(n_unique).searchsorted(sizes, "right")
        pairs = zip(sizes.tolist(), counts.tolist(), strict=True)
        return cls([Tally(n / d, len(n_unique), count) for n, count in pairs], confidence, 1 / d)

    def half_point(self) -> float | None:
        """Where the share last rises through one half, interpolated."""
        alpha, share = self.alpha[self._heard], self.share[self._heard]
        below = np.flatnonzero(share < 0.5)
        if not len(below) or below[-1] == len(alpha) - 1:
            return None
        pair = slice(below[-1], below[-1] + 2)
        return float(np.interp(0.5, share[pair], alpha[pair]))

    def _end(self, cells: NDArray[np.intp], shares: Array, bars: Array) -> float | None:
        """Going through the cells, where the bars first reach one half. None if they start so."""
        reached = np.flatnonzero(bars[cells] >= 0.5)
        if not len(cells) or bars[cells[0]] >= 0.5:
            return None
        if not len(reached):
            return float(self.alpha[cells[-1]])
        pair = cells[reached[0] - 1 : reached[0] + 1]
        start, stop = self.alpha[pair]
        unseen = max(1 - self._step / abs(stop - start), 0.0)
        correlation = _correlation(*(self.tallies[k] for k in pair))
        return float(start + (stop - start) * _reach(shares[pair], bars[pair], correlation, unseen))

    def crossing(self) -> Crossing:
        """The half point, and the range of α over which the share could be one half."""
        low = self._end(self._heard, self.share, self.high)
        high = self._end(self._heard[::-1], 1 - self.share, 1 - self.low)
        return Crossing(
            self.half_point(), -math.inf if low is None else low, math.inf if high is None else high
        )

    def width(self) -> float | None:
        """From where a quarter of the seeds recover to where three quarters do.

        Neighbours whose shares fall are pooled first, at their mean α.
        """
        from scipy.optimize import isotonic_regression

        if not len(self.share):
            return None
        rising = isotonic_regression(self.share, weights=self.runs)
        starts = rising.blocks[:-1]
        centres = np.add.reduceat(self.alpha * self.runs, starts) / rising.weights
        alpha = np.repeat(centres, np.diff(rising.blocks))
        alpha = np.where(rising.x == self.share, self.alpha, alpha)  # a tie is no fall
        if rising.x[0] > 0.25 or rising.x[-1] < 0.75:
            return None
        return float(np.ptp(np.interp([0.25, 0.75], rising.x, alpha)))

    def record(self) -> dict[str, float | None]:
        """As columns of `thresholds`."""
        half, low, high = self.crossing()
        ends = [None if half is None or math.isinf(end) else end for end in (low, high)]
        names = ["alpha_half", "alpha_half_low", "alpha_half_high", "transition_width"]
        return dict(zip(names, [half, *ends, self.width()], strict=True))
