"""What is kept of a run's past: the curve of its losses, and the observables that were asked for.

Nothing here moves a run. Kernels fill the same arrays, through `kernels.history`.
"""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._jit.compiler import shared
from qsweep._util.array_types import Array
from qsweep.engines.objectives.objective import Point
from qsweep.engines.objectives.whitening import Basis, as_given
from qsweep.engines.recording import (
    OBSERVABLES,
    SAMPLE_STEPS,
    SCALARS,
    Recording,
    check_size,
    sample_bytes,
)
from qsweep.engines.settings import CURVE_VALUES
from qsweep.model.low_rank import most_rows

_STEPS: list[int] = [*map(int, SAMPLE_STEPS), 2**63 - 1]


def sample_after(steps: float) -> int:
    """The first step beyond this one at which the curve has a sample."""
    return _STEPS[min(bisect.bisect(_STEPS, steps), len(_STEPS) - 1)]


def spectrum_of(student: Array, weights: Array | None = None) -> Array:
    """Largest first. Its `weights`, if they are few, spare the d³ work."""
    if not np.isfinite(student).all():
        return np.full(len(student), np.nan)
    if weights is not None and len(weights) <= most_rows(len(student)):
        return np.pad(np.linalg.svdvals(weights) ** 2, (0, len(student) - len(weights)))
    return np.linalg.eigvalsh(student)[::-1].astype(float)


def closeness(student: Array, teacher: Array) -> tuple[float, float]:
    """`mse` and `overlap`, which is 0 if either matrix is."""
    difference = student - teacher
    sizes = math.sqrt(np.vdot(student, student)) * math.sqrt(np.vdot(teacher, teacher))
    overlap = float(np.vdot(student, teacher) / sizes) if sizes else 0.0
    return float(np.vdot(difference, difference)) / len(teacher), overlap


class Curve(NamedTuple):
    rows: Array  # of CURVE_VALUES
    filled: NDArray[np.int64]  # one number: how many of them hold samples
    steps: Array  # the step at which each sample is due


@shared
def add_sample(curve: Curve, time: float, train: float, population: float) -> None:
    """In place of the last one if that is no earlier, or if no row is left."""
    k = min(max(curve.filled[0], 0), len(curve.rows))
    if k == len(curve.rows) or (k > 0 and curve.rows[k - 1, 0] >= time):
        k -= 1
    curve.rows[k, 0], curve.rows[k, 1], curve.rows[k, 2] = time, train, population
    curve.filled[0] = k + 1


class Observations(NamedTuple):
    """Each observable has a row for each time, or no row if it is not kept."""

    times: Array  # rising, and then ∞, whose row is for the run's end
    filled: NDArray[np.int64]  # one number: how many rows hold samples
    overlap: Array
    mse: Array
    eigenvalues: Array
    student: Array
    weights: Array
    teacher: Array
    # Scratch for kernels
    square: Array
    work: Array


_NONE = Observations(
    np.array([np.inf]),
    np.zeros(1, np.int64),
    *(np.zeros((0,) * dimensions) for dimensions in (1, 1, 2, 3, 3, 2, 2, 1)),
)


def _observations(times: Array, kept: tuple[str, ...], teacher: Array, m: int) -> Observations:
    d, times = len(teacher), np.append(times, np.inf)
    check_size(len(times) * sample_bytes(kept, d, m), d)
    shapes = {"overlap": (), "mse": (), "eigenvalues": (d,), "student": (d, d), "weights": (m, d)}
    rows = {name: (len(times) * (name in kept), *shapes[name]) for name in shapes}
    arrays = allocate(**rows, square=(padded(d), padded(d)), work=(8 * d,))
    return Observations(times, np.zeros(1, np.int64), teacher=teacher.copy(), **arrays)


class History:
    """With `curve_weights`, it also keeps the weights at each of the curve's samples."""

    def __init__(
        self,
        recording: Recording,
        teacher: Array,
        m: int,
        rate: float,
        end: float,
        curve_weights: bool,
        basis: Basis | None,
    ) -> None:
        self._recording, self._rate, self._basis = recording, rate, basis
        rows = np.zeros((len(SAMPLE_STEPS) + 1, len(CURVE_VALUES)))
        self.curve, self.observations = Curve(rows, np.zeros(1, np.int64), SAMPLE_STEPS), _NONE
        if recording.record or curve_weights:
            shared, chosen = SAMPLE_STEPS * rate, recording.record_times
            times = shared if chosen is None else np.array(chosen)
            times = np.union1d(times, shared) if curve_weights else times
            kept = (*(*SCALARS, "weights") * curve_weights, *recording.watched)
            self.observations = _observations(
                times[times <= end + rate], tuple(dict.fromkeys(kept)), teacher, m
            )

    def state(self) -> dict[str, np.ndarray]:
        names = ["filled", *OBSERVABLES] if self.observations is not _NONE else []
        names += ["weights"] * self._recording.needs_weights
        taken = {f"track_{name}": getattr(self.observations, name) for name in names}
        return {"curve": self.curve.rows, "samples": self.curve.filled} | taken

    @property
    def samples(self) -> Array:
        """The curve so far."""
        return self.curve.rows[: self.curve.filled[0]]

    @property
    def next_sample(self) -> int:
        """The step at which the curve's next sample is due."""
        count = self.curve.filled[0]
        last = float(self.curve.rows[count - 1, 0]) / self._rate if count else -1.0
        return sample_after(last * (1 + 1e-12) + 0.5)

    @property
    def next_observation(self) -> float:
        return float(self.observations.times[self.observations.filled[0]])

    def observe_until(self, time: float, point_at: Callable[[float], Point]) -> None:
        while (due := self.next_observation) <= time:
            self._observe(point_at(due))

    def _observe(self, point: Point) -> None:
        taken, (student, weights) = self.observations, as_given(point, self._basis)
        k = taken.filled[0]
        taken.mse[k], taken.overlap[k] = closeness(student, taken.teacher)
        if len(taken.eigenvalues):
            taken.eigenvalues[k] = spectrum_of(student, weights)
        if len(taken.student):
            taken.student[k] = student
        if len(taken.weights):
            taken.weights[k] = weights
        taken.filled[0] += 1

    def curve_weights(self) -> Array:
        """The weights at all the curve's samples but the last."""
        taken, times = self.observations, self.samples[:-1, 0] * (1 + 1e-12)
        return taken.weights[taken.times.searchsorted(times, "right") - 1]

    def close(self, point: Point, end: float, slack: float) -> dict[str, Array]:
        """The observables up to the run's `end`, give or take `slack`; methods may have looked on.

        The shared times end with the run, as the curve's do.
        """
        recording, taken = self._recording, self.observations
        if not recording.record:
            return {}
        times, chosen = taken.times.copy(), recording.record_times
        early = int(times.searchsorted(end if chosen is None else end - slack))
        taken.filled[0] = min(taken.filled[0], early)
        self.observe_until(
            np.nextafter(end, -1) if chosen is None else end + slack, lambda _: point
        )
        if chosen is None:
            times[taken.filled[0]] = end
            self._observe(point)
        rows = np.arange(taken.filled[0])
        rows = rows if chosen is None else rows[np.isin(times[rows], chosen)]
        return {"time": times[rows]} | {
            name: getattr(taken, name)[rows] for name in recording.watched
        }
