"""From a sweep entry's α, n or n/d² to whole sample sizes."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.coercion import NOISE
from qsweep._util.errors import QsweepError
from qsweep.model.model_settings import MAX_SAMPLES, Ensemble
from qsweep.theory.thresholds import grid_centre

MAX_NOTES = 10
# `alpha: auto`, as multiples of the expected threshold. A narrow student needs more data.
AUTO = (0.7, 0.8, 0.9, 0.95, 1.0, 1.02, 1.05, 1.1, 1.15, 1.2, 1.3, 1.4, 1.6, 1.8, 2.1, 2.5)
AUTO_NARROW = (3.0, 3.5, 4.0, 5.0, 6.0, 8.0)
# Likewise, where a search for a precision starts.
START, START_NARROW = (0.8, 0.93, 1.0, 1.1, 1.3), (1.7, 2.5)


def _automatic_sizes(ensemble: Ensemble, searching: bool) -> list[int]:
    centre = grid_centre(ensemble)
    usual, narrow = (START, START_NARROW) if searching else (AUTO, AUTO_NARROW)
    ratios = usual + narrow if ensemble.width < ensemble.d else usual
    return sorted({max(1, round(ratio * centre)) for ratio in ratios})


class Sizes:
    """The sample sizes of one sweep entry, at each d."""

    def __init__(self, given: Mapping[str, Any], notes: set[str]) -> None:
        """`given` holds the entry's `n`, `alpha` and `n_over_d2`."""
        self._key = next((key for key in given if isinstance(given[key], list)), None)
        self._notes, self._written = notes, sorted(set(given[self._key])) if self._key else []
        self._found: dict[int, list[int]] = {}

    def of(self, ensemble: Ensemble, searching: bool, single: bool) -> list[int]:
        """The sizes that the entry gives, or else the automatic ones.

        Args:
            ensemble: The model.
            searching: Whether they are where a search for a precision starts.
            single: Whether one automatic size is enough, since n does not change the runs.
        """
        d = ensemble.d
        if self._key is None and single:
            return [max(1, round(grid_centre(ensemble)))]
        if self._key is None:
            return _automatic_sizes(ensemble, searching)
        if d not in self._found:
            self._found[d] = self._at(d, unit={"n": 1, "alpha": d}.get(self._key, d * d))
        return self._found[d]

    @functools.cached_property
    def _raised(self) -> Array:
        """The written values, and a little more: 2.3 × 100 is 230, however 2.3 was rounded."""
        return np.array(self._written, float) * (1 + NOISE)

    def _at(self, d: int, unit: int) -> list[int]:
        key, written = self._key, self._written
        for k in (0, -1):
            value, n = written[k], np.floor(float(self._raised[k]) * unit)
            if not 1 <= n <= MAX_SAMPLES:
                gives = "" if key == "n" else f" gives n = {n:g} at d = {d}"
                raise QsweepError(
                    f"{key} = {float(value):g}{gives}; n must be from 1 to {MAX_SAMPLES:,}"
                )
        sizes = (self._raised * unit).astype(np.int64)
        repeated = np.diff(sizes, prepend=0) == 0
        if repeated.any() and len(self._notes) < MAX_NOTES:
            n = sizes[repeated.argmax()]
            same = [f"{float(written[k]):g}" for k in np.flatnonzero(sizes == n)]
            values = ", ".join(same) if len(same) < 5 else f"{same[0]} to {same[-1]}"
            others = ", and likewise for other n" * int(repeated.sum() >= len(same))
            self._notes.add(
                f"{key} = {values} all give n = {n} at d = {d}: one run for each seed{others}"
            )
        return list(sizes[~repeated].tolist())
