"""A seed's smallest unique n. On nested data uniqueness is monotone in n, so it can be bisected."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from qsweep.devices.choice import DeviceName, choose_device
from qsweep.devices.costs import CERTIFICATES_FROM
from qsweep.devices.host import HOST, Device
from qsweep.model import sampling
from qsweep.model.instance import Instance
from qsweep.model.losses import Array
from qsweep.model.settings import Ensemble
from qsweep.theory.certificate import Certifier, require_certifiable
from qsweep.theory.thresholds import predicted_samples

_MOST_UNDECIDED = 8


class Boundary(NamedTuple):
    """Certified bounds. They are neighbours unless some n in between was undecided."""

    largest_ambiguous: int
    smallest_unique: int | None


class BoundarySearch:
    """Bisect, with one certificate for each `advance`. `rows(n)` gives the first n inputs.

    What is halved is the probability under a Cauchy law about the predicted threshold. Near the
    prediction that wastes no steps, and far from it the strides double.
    """

    def __init__(self, certifier: Certifier, rows: Callable[[int], Array], most: int) -> None:
        self._certifier, self._rows, self._most = certifier, rows, most
        d, rank = len(certifier.teacher), certifier.rank
        self._guess = predicted_samples(d, rank) if rank else d
        self._spread = 0.5 + 0.6 * math.sqrt(self._guess * (1 - rank / d))
        self._verdicts: dict[int, bool | None] = {}
        self._inputs = np.zeros((0, d))

    @classmethod
    def of_seed(cls, ensemble: Ensemble, seed: int, device: Device = HOST) -> Self:
        # Generic data are unique at d(d+1)/2; a few more allow for rounding at that n.
        return cls(
            Certifier(sampling.draw_teacher(ensemble, seed), ensemble.rank, device),
            lambda n: sampling.draw_inputs(ensemble, seed, n),
            most=ensemble.d * (ensemble.d + 1) // 2 + 2,
        )

    def snapshot(self) -> dict[str, NDArray[np.generic] | float]:
        rows = [(n, -1 if unique is None else unique) for n, unique in self._verdicts.items()]
        verdicts = np.array(rows, dtype=np.int64).reshape(-1, 2)
        return {"verdicts": verdicts, **self._certifier.snapshot()}

    def restore(self, snapshot: Mapping[str, Array]) -> None:
        rows = snapshot["verdicts"].tolist()
        self._verdicts = {n: None if unique < 0 else bool(unique) for n, unique in rows}
        self._certifier.restore(snapshot)

    def position(self) -> str:
        return f"certificate {len(self._verdicts) + 1}"

    def _bounds(self) -> Boundary:
        """The bounds found so far."""
        verdicts = self._verdicts.items()
        low = max((n for n, unique in verdicts if unique is False), default=0)
        return Boundary(low, min((n for n, unique in verdicts if unique), default=None))

    def advance(self) -> Boundary | None:
        """Try one more n. The Boundary at the end."""
        verdicts, (low, high) = self._verdicts, self._bounds()
        last = high - 1 if high else self._most
        # The threshold is one of low + 1 to last + 1.
        ends = [math.atan((n - self._guess) / self._spread) for n in (low + 0.5, last + 1.5)]
        aim = min(max(self._guess + self._spread * math.tan(sum(ends) / 2) - 0.5, low + 1), last)
        near = range(round(aim) - _MOST_UNDECIDED - 1, round(aim) + _MOST_UNDECIDED + 2)
        untried = [n for n in near if low < n <= last and n not in verdicts]
        if not untried or list(verdicts.values()).count(None) > _MOST_UNDECIDED:
            return Boundary(low, high)
        n = min(untried, key=lambda n: abs(n - aim))
        if n > len(self._inputs):  # with rows to spare, so that one draw serves most searches
            self._inputs = self._rows(n + math.ceil(4 * self._spread))
        verdicts[n] = self._certifier.certify(self._inputs[:n]).unique
        return None


def unique_threshold(instance: Instance, *, device: DeviceName = "cpu") -> int | None:
    """The fewest leading rows of the inputs that are certified to make the teacher the only fit.

    None if all the rows together are not.

    Args:
        instance: Inputs under rank-one sensing, labelled by a teacher with no noise.
        device: "cpu" (the default), or "cuda" or "cuda:1" for a GPU, which takes over from 500
            samples on. A `torch.device` is used at any size.
    """
    require_certifiable(instance)
    chosen = choose_device(device, worthwhile=instance.n >= CERTIFICATES_FROM)
    certifier = Certifier(instance.teacher, instance._rank, chosen)
    search = BoundarySearch(certifier, lambda n: instance.inputs[:n], instance.n)
    while (boundary := search.advance()) is None:
        pass
    return boundary.smallest_unique
