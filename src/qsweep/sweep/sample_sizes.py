"""Turning a sweep entry's α = n/d, n or n/d² into whole sample sizes n, or choosing them."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep._util.python_values import NOISE
from qsweep.model.model_settings import MAX_SAMPLES, Ensemble
from qsweep.theory.thresholds import grid_centre

MAX_NOTES = 10  # the most notes about values that round to the same n
# The grid of `alpha: auto`, as multiples of the expected threshold. It is densest just above the
# threshold, where convergence times diverge. A student narrower than d needs more data, and gets
# AUTO_NARROW too. Changing these values would make existing studies compute new runs.
AUTO = (0.7, 0.8, 0.9, 0.95, 1.0, 1.02, 1.05, 1.1, 1.15, 1.2, 1.3, 1.4, 1.6, 1.8, 2.1, 2.5)
AUTO_NARROW = (3.0, 3.5, 4.0, 5.0, 6.0, 8.0)
# The sizes from which a search for a precision starts, in the same units.
START, START_NARROW = (0.8, 0.93, 1.0, 1.1, 1.3), (1.7, 2.5)


def _automatic_sizes(ensemble: Ensemble, searching: bool) -> list[int]:
    """Return the default sample sizes, which are multiples of the expected threshold.

    If `searching`, return the shorter list from which a search for a precision starts.
    """
    centre = grid_centre(ensemble)
    standard, narrow = (START, START_NARROW) if searching else (AUTO, AUTO_NARROW)
    ratios = standard + narrow if ensemble.width < ensemble.d else standard
    return sorted({max(1, round(ratio * centre)) for ratio in ratios})


class SampleSizes:
    """The sample sizes n that one sweep entry asks for, worked out for each dimension d."""

    def __init__(self, given: Mapping[str, Any], notes: set[str]) -> None:
        """Keep whichever of `n`, `alpha` and `n_over_d2` the entry gives as a list.

        Args:
            given: The entry's values for those three keys.
            notes: A set of notes for the user. A note is added when several values give one n.
        """
        self._key = next((key for key in given if isinstance(given[key], list)), None)
        self._notes, self._values = notes, sorted(set(given[self._key])) if self._key else []
        self._sizes_by_d: dict[int, list[int]] = {}

    def of(self, ensemble: Ensemble, searching: bool, single: bool) -> list[int]:
        """Return the sorted sample sizes that the entry gives, or else the automatic ones.

        Args:
            ensemble: The model, which fixes d and the expected threshold.
            searching: Whether the sizes are the starting points of a search for a precision.
            single: Whether one automatic size is enough, because n does not affect the runs.
        """
        d = ensemble.d
        if self._key is None and single:
            return [max(1, round(grid_centre(ensemble)))]
        if self._key is None:
            return _automatic_sizes(ensemble, searching)
        if d not in self._sizes_by_d:
            self._sizes_by_d[d] = self._sizes_at(d, unit={"n": 1, "alpha": d}.get(self._key, d * d))
        return self._sizes_by_d[d]

    @functools.cached_property
    def _nudged_values(self) -> Array:
        """The entry's values, raised by a tiny fraction so that flooring forgives rounding errors.

        For example, 2.3 × 100 then gives n = 230, although the float 2.3 is slightly too small.
        """
        return np.array(self._values, float) * (1 + NOISE)

    def _sizes_at(self, d: int, unit: int) -> list[int]:
        """Return the distinct sizes n = ⌊value × unit⌋ for the entry's values at dimension d.

        `unit` is 1 for the key `n`, d for `alpha` and d² for `n_over_d2`. A size that is out of
        range is an error, and values that give the same n add a note for the user.
        """
        key, given = self._key, self._values
        for k in (0, -1):
            value, n = given[k], np.floor(float(self._nudged_values[k]) * unit)
            if not 1 <= n <= MAX_SAMPLES:
                gives = "" if key == "n" else f" gives n = {n:g} at d = {d}"
                raise QsweepError(
                    f"{key} = {float(value):g}{gives}; n must be from 1 to {MAX_SAMPLES:,}"
                )
        sizes = (self._nudged_values * unit).astype(np.int64)
        repeated = np.diff(sizes, prepend=0) == 0
        if repeated.any() and len(self._notes) < MAX_NOTES:
            n = sizes[repeated.argmax()]
            colliding = [f"{float(given[k]):g}" for k in np.flatnonzero(sizes == n)]
            values = (
                ", ".join(colliding) if len(colliding) < 5 else f"{colliding[0]} to {colliding[-1]}"
            )
            others = ", and likewise for other n" * int(repeated.sum() >= len(colliding))
            self._notes.add(
                f"{key} = {values} all give n = {n} at d = {d}: one run for each seed{others}"
            )
        return list(sizes[~repeated].tolist())
