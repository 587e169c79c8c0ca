"""Finding the smallest sample size n at which the teacher is the only positive semidefinite fit.

A seed's data sets are nested: the one of size n is the first n rows of one matrix. So uniqueness is
monotone in n, and the smallest unique n can be found by bisection.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from qsweep._util.array_types import Array
from qsweep._util.cores_and_memory import GPU_CERTIFICATE_MIN_N
from qsweep.devices.device_selection import DeviceName, choose_device
from qsweep.devices.numpy_device import HOST, Device
from qsweep.model import sampling
from qsweep.model.instance import Instance
from qsweep.model.model_settings import LEAST_TRACE, UNIQUE, Ensemble
from qsweep.model.teacher_rank import Rank
from qsweep.theory.certificates import (
    ComplexCertifier,
    certified_rows,
    certifier_for,
    checked_criterion,
)
from qsweep.theory.thresholds import predicted_samples, statistical_dimension
from qsweep.theory.uniqueness_certificate import Certificate, Window

# A search gives up after more than this many undecided sizes. It is a heuristic that bounds the
# work spent on degenerate data.
_MOST_UNDECIDED = 8
# After this many pauses without a verdict, the size counts as undecided. A solve pauses once for
# each Newton step, so only one that stalls and is resumed from checkpoints over and over has more.
_MOST_PAUSES = 100
# How far a window of sizes extends on each side, in units of the scale of the search's Cauchy
# prior. It is a heuristic: a wider window contains the threshold more often, and makes each Newton
# step cost more.
_REACH = 4


class Boundary(NamedTuple):
    """Certified bounds on the sample size at which the teacher becomes the only fit.

    The two bounds are consecutive unless some size between them was undecided.

    Attributes:
        largest_ambiguous: The largest n at which another fit was found, or 0 if there is none.
        smallest_unique: The smallest n that was certified unique, or None if there is none.
    """

    largest_ambiguous: int
    smallest_unique: int | None


class BoundarySearch:
    """A resumable search for the smallest sample size at which the teacher is the only fit.

    Call `advance` until it returns a `Boundary`. Bisection places a window of sizes, within which
    the interior-point solver chooses each n to certify. Bisection chooses each n itself if the data
    are degenerate, or after an undecided verdict. It halves the probability under a Cauchy prior
    centred on the predicted threshold, so it wastes no steps near the prediction, and doubles its
    stride far from it. A complex sample is two real rows, and the search is over the number of
    rows.

    Args:
        teacher: The teacher's matrix, real or complex.
        rank: Its rank, as judged from its entries or as it was drawn.
        inputs: The function that returns the first n inputs.
        most: The largest sample size to try.
        criterion: "unique", or "least-trace" for the only fit of least trace.
        device: Where to compute.
    """

    def __init__(
        self,
        teacher: Array,
        rank: Rank | int,
        inputs: Callable[[int], Array],
        most: int,
        criterion: str = UNIQUE,
        device: Device = HOST,
    ) -> None:
        self._certifier, self._first = certifier_for(teacher, rank, criterion, device), inputs
        self._rows_each = 2 if isinstance(self._certifier, ComplexCertifier) else 1
        self._most, d, rank = (
            self._rows_each * most,
            len(self._certifier.teacher),
            self._certifier.rank,
        )
        prediction = statistical_dimension if criterion == LEAST_TRACE else predicted_samples
        self._guess = prediction(d, rank) if rank else d
        # The scale of the Cauchy prior, in samples. It is a heuristic for how far a seed's
        # threshold lies from the prediction; a poor one costs extra solves.
        self._spread = 0.5 + 0.6 * math.sqrt(self._guess * (1 - rank / d))
        self._verdicts: dict[int, bool | None] = {}
        self._inputs = np.zeros((0, d))
        self._window: Window | None = None
        self._pauses = 0  # since the last verdict

    @classmethod
    def of_seed(
        cls, ensemble: Ensemble, seed: int, device: Device = HOST, criterion: str = UNIQUE
    ) -> Self:
        """Return a search on the teacher and the inputs that `seed` draws from `ensemble`."""
        return cls(
            sampling.draw_teacher(ensemble, seed),
            ensemble.rank,
            lambda n: sampling.draw_inputs(ensemble, seed, n),
            ensemble.entries + 2,  # a few more than determine any matrix, to allow for rounding
            criterion,
            device,
        )

    def snapshot(self) -> dict[str, NDArray[np.generic] | float]:
        """Return the search's state for a checkpoint: its verdicts, pauses and warm start.

        `verdicts` has a row for each size tried: n, and 1 for unique, 0 for not, or −1 for
        undecided.
        """
        rows = [(n, -1 if unique is None else unique) for n, unique in self._verdicts.items()]
        verdicts = np.array(rows, dtype=np.int64).reshape(-1, 2)
        return {"verdicts": verdicts, "pauses": self._pauses, **self._certifier.snapshot()}

    def restore(self, snapshot: Mapping[str, Array]) -> None:
        """Resume the search from the result of `snapshot`."""
        rows = snapshot["verdicts"].tolist()
        self._verdicts = {n: None if unique < 0 else bool(unique) for n, unique in rows}
        self._pauses = int(snapshot.get("pauses", 0))
        self._certifier.restore(snapshot)

    def position(self) -> str:
        """Return how far the search has come, as text such as "certificate 2, step 5"."""
        return f"certificate {len(self._verdicts) + 1}, step {self._pauses + 1}"

    def _bounds(self) -> Boundary:
        """Return the largest size found not to be unique so far, and the smallest found unique."""
        verdicts = self._verdicts.items()
        low = max((n for n, unique in verdicts if unique is False), default=0)
        return Boundary(low, min((n for n, unique in verdicts if unique), default=None))

    def _next_size(self, low: int, last: int) -> int | None:
        """Return the next sample size to try in the bisection, with `low` < n ≤ `last`.

        It is the untried n nearest to the median of the Cauchy prior on that range. Return None if
        no size near the median is left to try.
        """
        # The threshold is one of low + 1 to last + 1.
        ends = [math.atan((n - self._guess) / self._spread) for n in (low + 0.5, last + 1.5)]
        median = min(max(self._guess + self._spread * math.tan(sum(ends) / 2) - 0.5, low + 1), last)
        near = range(round(median) - _MOST_UNDECIDED - 1, round(median) + _MOST_UNDECIDED + 2)
        untried = [n for n in near if low < n <= last and n not in self._verdicts]
        return min(untried, key=lambda n: abs(n - median), default=None)

    def _leading_inputs(self, n: int) -> Array:
        """Return the first `n` real rows, fetching them only if fewer are cached."""
        if n > len(self._inputs):
            self._inputs = certified_rows(self._first(-(-n // self._rows_each)))
        return self._inputs[:n]

    def advance(self) -> Boundary | None:
        """Work until the next verdict or the solver's next pause, when a checkpoint can be taken.

        Return the final `Boundary` if the search has ended, and None otherwise.
        """
        low, high = self._bounds()
        last = high - 1 if high else self._most
        n, undecided = self._next_size(low, last), list(self._verdicts.values()).count(None)
        if n is None or undecided > _MOST_UNDECIDED:
            return Boundary(low // self._rows_each, high and -(-high // self._rows_each))
        if undecided:
            self._window = None
        elif not (self._window and self._window.among(low, last)):
            reach = math.ceil(_REACH * self._spread)
            inputs = self._leading_inputs(min(n + reach, last))
            self._window = self._certifier.window(inputs, max(n - reach, low + 1))
        if self._window:
            sizes = self._window.among(low, last)
            result = self._window.certify(sizes, min(max(n, sizes[0]), sizes[-1]))
        else:
            result = n, self._certifier.certify(self._leading_inputs(n))
        if result is None and self._pauses < _MOST_PAUSES:
            self._pauses += 1
        else:
            n, certificate = result or (n, Certificate(None))
            self._verdicts[n], self._pauses = certificate.unique, 0
        return None


def unique_threshold(
    instance: Instance, *, criterion: str = UNIQUE, device: DeviceName = "cpu"
) -> int | None:
    """Return the fewest leading inputs that are certified to make the teacher the only fit.

    The fit is among positive semidefinite matrices. Return None if uniqueness cannot be certified
    even with all of the instance's inputs.

    Args:
        instance: Real or complex inputs under rank-one sensing, labelled by a teacher with no
            noise.
        criterion: "unique" (the default), or "least-trace" for the only fit of least trace.
        device: "cpu" (the default), or "cuda" or "cuda:1" for a GPU, which takes over from 500
            samples on. A `torch.device` is used at any size.
    """
    criterion = checked_criterion(instance, criterion)
    chosen = choose_device(device, worthwhile=instance.n >= GPU_CERTIFICATE_MIN_N)
    search = BoundarySearch(
        instance.teacher,
        instance._rank,
        lambda n: instance.inputs[:n],
        instance.n,
        criterion,
        chosen,
    )
    while (boundary := search.advance()) is None:
        pass
    return boundary.smallest_unique
