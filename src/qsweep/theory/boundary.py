"""A seed's smallest unique n. On nested data uniqueness is monotone in n, so it can be bisected."""

import bisect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from qsweep.model.instance import Instance
from qsweep.model.settings import Ensemble
from qsweep.theory.certificate import certify
from qsweep.theory.thresholds import expected_samples


class Boundary(NamedTuple):
    """Certified bounds. They are neighbours unless some n in between was undecided."""

    largest_ambiguous: int
    smallest_unique: int | None


class BoundarySearch:
    """Gallop out from a guess, then bisect, with one certificate for each `advance`."""

    def __init__(self, ensemble: Ensemble, seed: int) -> None:
        self._ensemble, self._seed = ensemble, seed
        self._guess = round(expected_samples(ensemble.d, ensemble.m_star))
        self._verdicts: dict[int, bool | None] = {}

    def snapshot(self) -> dict[str, Any]:
        rows = [(n, -1 if unique is None else unique) for n, unique in self._verdicts.items()]
        return {"verdicts": np.array(rows, dtype=np.int64).reshape(-1, 2)}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        rows = snapshot["verdicts"].tolist()
        self._verdicts = {n: None if unique < 0 else bool(unique) for n, unique in rows}

    def position(self) -> str:
        return f"certificate {len(self._verdicts) + 1}"

    def abandon(self) -> Boundary:
        """The bounds found so far."""
        verdicts = self._verdicts.items()
        low = max((n for n, unique in verdicts if unique is False), default=0)
        return Boundary(low, min((n for n, unique in verdicts if unique), default=None))

    def advance(self) -> Boundary | None:
        """Try one more n. The Boundary at the end."""
        d, verdicts = self._ensemble.d, self._verdicts
        low, high = self.abandon()
        # Generic data are unique at d(d+1)/2; a few more allow for rounding at that n.
        untried = [n for n in range(low + 1, high or d * (d + 1) // 2 + 3) if n not in verdicts]
        if not untried or list(verdicts.values()).count(None) > 8:
            return Boundary(low, high)
        spread = 1 if self._ensemble.rank == d else math.sqrt(self._guess) / 2
        stride = spread * 2 ** (len(verdicts) - 1)
        if not verdicts:
            aim: float = self._guess
        elif high is None:
            aim = low + stride
        else:
            aim = max((low + high) / 2, high - stride) if low == 0 else (low + high) / 2
        n = untried[min(bisect.bisect_left(untried, aim), len(untried) - 1)]
        verdicts[n] = certify(Instance._from(self._ensemble, n, self._seed)).unique
        return None
