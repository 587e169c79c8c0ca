"""Estimating `alpha_half`, the α = n/d at which half of the seeds recover, and its interval.

Importing this module needs NumPy alone, because a search for a precision uses it while Snakemake
builds its graph of jobs.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from qsweep._util.array_types import Array

_NORMAL = NormalDist()
# A grid of positions between two neighbouring cells, as fractions of the distance between them.
_FRACTIONS = np.linspace(0, 1, 257)


class Tally(NamedTuple):
    """The number of runs at one α = n/d, and how many of them recovered the teacher.

    Attributes:
        seeds: Each run's seed, if known. Without seeds, a seed that recovers at one α is assumed to
            recover at the next too, which gives the widest interval on `alpha_half`.
        successes: For each run, whether it recovered, if known.
    """

    alpha: float
    runs: int
    recovered: int
    seeds: NDArray[np.int64] | None = None
    successes: NDArray[np.bool_] | None = None

    @classmethod
    def of(
        cls, alpha: float, successes: NDArray[np.bool_], seeds: NDArray[np.int64] | None
    ) -> Self:
        """Return the tally of the runs at `alpha`, given whether each recovered, and its seed."""
        return cls(float(alpha), len(successes), int(successes.sum()), seeds, successes)

    @property
    def share(self) -> float:
        """The share of these runs that recovered."""
        return self.recovered / self.runs


class Crossing(NamedTuple):
    """The α at which half of the seeds recover, with its confidence interval `low` to `high`.

    `alpha` is None if the share that recovers does not rise through one half. An end of the
    interval is infinite if no share on that side differs significantly from one half.
    """

    alpha: float | None
    low: float
    high: float

    @property
    def half_width(self) -> float:
        """Half the length of the confidence interval, or infinity if there is no crossing."""
        return math.inf if self.alpha is None else (self.high - self.low) / 2


def wilson(shares: Array, runs: Array, confidence: float) -> tuple[Array, Array]:
    """Return the lower and the upper ends of Wilson's score interval for binomial proportions.

    `shares` are the observed proportions of successes, and `runs` the numbers of trials. See
    Wilson, Journal of the American Statistical Association, 1927.
    """
    z2_per_run = _NORMAL.inv_cdf((1 - confidence) / 2) ** 2 / runs
    centre = (shares + z2_per_run / 2) / (1 + z2_per_run)
    half_width = np.sqrt(z2_per_run * shares * (1 - shares) + z2_per_run**2 / 4) / (1 + z2_per_run)
    return np.where(shares > 0, centre - half_width, 0.0), np.where(
        shares < 1, centre + half_width, 1.0
    )


def _correlation(one: Tally, other: Tally) -> float:
    """Return the correlation between the recovered shares of two cells, due to common seeds.

    It is never negative. If the seeds are unknown, it is the largest that the two shares allow.
    """
    if one.seeds is None or other.seeds is None or one.successes is None or other.successes is None:
        smaller, larger = sorted([one.share, other.share])
        return (
            math.sqrt(smaller * (1 - larger) / (larger * (1 - smaller)))
            if 0 < smaller <= larger < 1
            else 0.0
        )
    _, in_one, in_other = np.intersect1d(one.seeds, other.seeds, True, return_indices=True)
    x, y = one.successes[in_one], other.successes[in_other]
    if not (len(x) and x.std() and y.std()):
        return 0.0
    return max(float(np.corrcoef(x, y)[0, 1]), 0.0) * len(x) / math.sqrt(one.runs * other.runs)


def _bound_crossing(shares: Array, bounds: Array, correlation: float, unsampled: float) -> float:
    """Return where between two cells the share's upper confidence bound reaches one half.

    The result is a fraction of the way from the first cell to the second. The share is interpolated
    linearly, and the two cells' error bars are combined as in the interval for a weighted sum of
    Zou and Donner (Statistics in Medicine, 2008). The true share may follow a normal distribution
    function instead of a line, so the result is moved towards the first cell where that curve would
    cross earlier.

    Args:
        shares: The two cells' recovered shares.
        bounds: Their upper confidence bounds. Only the first is below one half.
        correlation: The correlation between the two shares.
        unsampled: The weight of the correction for curvature, from 0 if the cells are one sample
            apart to 1 if they are many samples apart.
    """
    left, right = np.array([1 - _FRACTIONS, _FRACTIONS]) * (bounds - shares)[:, None]
    upper = shares[0] + _FRACTIONS * (shares[1] - shares[0])
    upper += np.sqrt(left**2 + right**2 + 2 * correlation * left * right)
    first = int(upper.argmin())  # the bound is convex, so it rises from here on
    fraction = float(np.interp(0.5, upper[first:], _FRACTIONS[first:]))
    straight, curved = (0.5 - bounds[0]) / (bounds[1] - bounds[0]), 0.0
    if bounds[1] < 1:
        below, above = map(_NORMAL.inv_cdf, bounds)
        curved = below / (below - above)
    return max(fraction - unsampled * max(straight - curved, 0.0), 0.0)


class Shares:
    """The share of seeds that recover as a function of α = n/d, with confidence intervals.

    Args:
        tallies: The runs at each α, in order of increasing α.
        confidence: The level of the intervals.
        step: The change in α from one more sample, 1/d, or 0 if d is unknown. Between consecutive n
            the share is linear by definition, so no allowance for curvature is made there.

    Attributes:
        alpha, runs, share: Each cell's α, number of runs, and share of runs that recovered.
        low, high: The ends of Wilson's interval for each share.
    """

    def __init__(self, tallies: Sequence[Tally], confidence: float, step: float = 0.0) -> None:
        alpha, runs, recovered = np.array([t[:3] for t in tallies], float).reshape(-1, 3).T
        self.tallies, self._step = tallies, step
        self.alpha, self.runs, self.share = alpha, runs, recovered / runs
        self.low, self.high = wilson(self.share, runs, confidence)
        # A cell whose interval contains one half is ignored if a cell with more runs settles its
        # side: one at a lower α that is above one half, or one at a higher α that is below.
        above, below = self.low > 0.5, self.high < 0.5
        settling_runs = np.maximum(
            np.maximum.accumulate(runs * above), np.maximum.accumulate((runs * below)[::-1])[::-1]
        )
        self._informative = np.flatnonzero(above | below | (runs >= settling_runs))

    @classmethod
    def of_thresholds(cls, n_unique: Array, d: int, confidence: float) -> Self:
        """Return, as a function of α, the share of seeds for which the teacher is the only fit.

        `n_unique` holds each seed's smallest sample size at which that is certified.
        """
        sizes = np.union1d(n_unique - 1, n_unique)
        counts = np.sort(n_unique).searchsorted(sizes, "right")
        pairs = zip(sizes.tolist(), counts.tolist(), strict=True)
        return cls([Tally(n / d, len(n_unique), count) for n, count in pairs], confidence, 1 / d)

    def half_point(self) -> float | None:
        """Return the α at which the share last rises through one half, by linear interpolation.

        Return None if the share is never below one half, or is still below it at the largest α.
        """
        alpha, share = self.alpha[self._informative], self.share[self._informative]
        below = np.flatnonzero(share < 0.5)
        if not len(below) or below[-1] == len(alpha) - 1:
            return None
        pair = slice(below[-1], below[-1] + 2)
        return float(np.interp(0.5, share[pair], alpha[pair]))

    def _interval_end(self, cells: NDArray[np.intp], shares: Array, bounds: Array) -> float | None:
        """Return one end of the interval on `alpha_half`: the α where `bounds` first reach 1/2.

        `cells` are the indices of the cells, in the order in which to scan them, and `bounds` are
        the upper confidence bounds of `shares`. For the upper end, the caller reverses the order
        and passes the shares that fail. Return None if the first cell's bound already reaches one
        half, and the last cell's α if no bound does.
        """
        reached = np.flatnonzero(bounds[cells] >= 0.5)
        if not len(cells) or bounds[cells[0]] >= 0.5:
            return None
        if not len(reached):
            return float(self.alpha[cells[-1]])
        pair = cells[reached[0] - 1 : reached[0] + 1]
        start, stop = self.alpha[pair]
        unsampled = max(1 - self._step / abs(stop - start), 0.0)
        correlation = _correlation(*(self.tallies[k] for k in pair))
        return float(
            start
            + (stop - start) * _bound_crossing(shares[pair], bounds[pair], correlation, unsampled)
        )

    def crossing(self) -> Crossing:
        """Return `alpha_half`, with the range of α over which the share could be one half."""
        low = self._interval_end(self._informative, self.share, self.high)
        high = self._interval_end(self._informative[::-1], 1 - self.share, 1 - self.low)
        return Crossing(
            self.half_point(), -math.inf if low is None else low, math.inf if high is None else high
        )

    def width(self) -> float | None:
        """Return the length of the range of α over which the share rises from 1/4 to 3/4.

        The shares are first made monotone by isotonic regression, which pools neighbouring cells at
        their mean α. Return None if the shares do not span both levels.
        """
        from scipy.optimize import isotonic_regression

        if not len(self.share):
            return None
        rising = isotonic_regression(self.share, weights=self.runs)
        starts = rising.blocks[:-1]
        centres = np.add.reduceat(self.alpha * self.runs, starts) / rising.weights
        alpha = np.repeat(centres, np.diff(rising.blocks))
        alpha = np.where(rising.x == self.share, self.alpha, alpha)  # tied cells keep their own α
        if rising.x[0] > 0.25 or rising.x[-1] < 0.75:
            return None
        return float(np.ptp(np.interp([0.25, 0.75], rising.x, alpha)))

    def record(self) -> dict[str, float | None]:
        """Return `alpha_half`, its interval and `transition_width`, keyed by column name.

        These are columns of the table `thresholds`. A value that is unknown or infinite is None.
        """
        half, low, high = self.crossing()
        ends = [None if half is None or math.isinf(end) else end for end in (low, high)]
        names = ["alpha_half", "alpha_half_low", "alpha_half_high", "transition_width"]
        return dict(zip(names, [half, *ends, self.width()], strict=True))
