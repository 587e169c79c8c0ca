"""A seed's smallest unique n. On nested data uniqueness is monotone in n, so it can be bisected."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from qsweep._util.array_types import Array
from qsweep._util.machine import CERTIFICATES_FROM
from qsweep.devices.device_selection import DeviceName, choose_device
from qsweep.devices.numpy_device import HOST, Device
from qsweep.model import sampling
from qsweep.model.instance import Instance
from qsweep.model.model_settings import Ensemble
from qsweep.theory.certificate import Certificate, Certifier, Window, require_certifiable
from qsweep.theory.thresholds import predicted_samples

_MOST_UNDECIDED = 8
_MOST_PAUSES = 100  # for a verdict. Only a path that stalls and is resumed over and over has more
_REACH = 4  # of a window on each side, in units of the Cauchy law's scale


class Boundary(NamedTuple):
    """Certified bounds. They are neighbours unless some n in between was undecided."""

    largest_ambiguous: int
    smallest_unique: int | None


class BoundarySearch:
    """Narrow the bounds, by `advance`. `rows(n)` gives the first n inputs.

    Within a window of sizes, the certificate's own path picks each n. Bisection places the windows,
    and picks each n itself where the data are degenerate or a verdict has stayed undecided. What
    it halves is the probability under a Cauchy law about the predicted threshold. Near the
    prediction that wastes no steps, and far from it the strides double.
    """

    def __init__(self, certifier: Certifier, rows: Callable[[int], Array], most: int) -> None:
        self._certifier, self._rows, self._most = certifier, rows, most
        d, rank = len(certifier.teacher), certifier.rank
        self._guess = predicted_samples(d, rank) if rank else d
        self._spread = 0.5 + 0.6 * math.sqrt(self._guess * (1 - rank / d))
        self._verdicts: dict[int, bool | None] = {}
        self._inputs = np.zeros((0, d))
        self._window: Window | None = None
        self._pauses = 0  # since the last verdict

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
        return {"verdicts": verdicts, "pauses": self._pauses, **self._certifier.snapshot()}

    def restore(self, snapshot: Mapping[str, Array]) -> None:
        rows = snapshot["verdicts"].tolist()
        self._verdicts = {n: None if unique < 0 else bool(unique) for n, unique in rows}
        self._pauses = int(snapshot.get("pauses", 0))
        self._certifier.restore(snapshot)

    def position(self) -> str:
        return f"certificate {len(self._verdicts) + 1}, step {self._pauses + 1}"

    def _bounds(self) -> Boundary:
        """The bounds found so far."""
        verdicts = self._verdicts.items()
        low = max((n for n, unique in verdicts if unique is False), default=0)
        return Boundary(low, min((n for n, unique in verdicts if unique), default=None))

    def _middle(self, low: int, last: int) -> int | None:
        """The untried n that best halves the sizes above `low`, up to `last`."""
        # The threshold is one of low + 1 to last + 1.
        ends = [math.atan((n - self._guess) / self._spread) for n in (low + 0.5, last + 1.5)]
        aim = min(max(self._guess + self._spread * math.tan(sum(ends) / 2) - 0.5, low + 1), last)
        near = range(round(aim) - _MOST_UNDECIDED - 1, round(aim) + _MOST_UNDECIDED + 2)
        untried = [n for n in near if low < n <= last and n not in self._verdicts]
        return min(untried, key=lambda n: abs(n - aim), default=None)

    def _first(self, n: int) -> Array:
        if n > len(self._inputs):
            self._inputs = self._rows(n)
        return self._inputs[:n]

    def advance(self) -> Boundary | None:
        """Go on to the next verdict, or a long path's next pause. The Boundary at the end."""
        low, high = self._bounds()
        last = high - 1 if high else self._most
        n, undecided = self._middle(low, last), list(self._verdicts.values()).count(None)
        if n is None or undecided > _MOST_UNDECIDED:
            return Boundary(low, high)
        if undecided:
            self._window = None
        elif not (self._window and self._window.among(low, last)):
            reach = math.ceil(_REACH * self._spread)
            inputs = self._first(min(n + reach, last))
            self._window = self._certifier.window(inputs, max(n - reach, low + 1))
        if self._window:
            sizes = self._window.among(low, last)
            found = self._window.certify(sizes, min(max(n, sizes[0]), sizes[-1]))
        else:
            found = n, self._certifier.certify(self._first(n))
        if found is None and self._pauses < _MOST_PAUSES:
            self._pauses += 1
        else:
            n, certificate = found or (n, Certificate(None))
            self._verdicts[n], self._pauses = certificate.unique, 0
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
