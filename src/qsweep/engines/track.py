"""Taking the observables that were asked for, at their times. Nothing here moves a run."""

import math
from typing import Any, NamedTuple

import numpy as np

from qsweep.engines.native.intrinsics import fortran
from qsweep.engines.native.jit import helper, inline
from qsweep.engines.native.linalg import matmul
from qsweep.engines.native.memory import allocate, padded
from qsweep.engines.recording import SAMPLE_STEPS, Recording
from qsweep.engines.run import closeness, spectrum_of
from qsweep.model.losses import Array

_VALUES_ONLY, _LOWER = ord("N"), ord("L")


class Track(NamedTuple):
    """Each observable has a row for each time, or no row if it is not kept."""

    times: Array  # rising, and then ∞
    filled: Any  # one integer: how many rows hold samples
    overlap: Array
    mse: Array
    eigenvalues: Array
    student: Array
    teacher: Array
    # Scratch
    square: Array
    work: Array

    @classmethod
    def build(cls, recording: Recording, teacher: Array, rate: float, horizon: float) -> "Track":
        if not recording.record:
            return _NO_TRACK
        chosen, d = recording.record_times, len(teacher)
        times = SAMPLE_STEPS * rate if chosen is None else np.array(chosen)
        count = int(times.searchsorted(horizon + rate, "right"))
        times = np.concatenate([times[:count], _NO_TRACK.times])  # its row is for the run's end
        shapes = {"overlap": (), "mse": (), "eigenvalues": (d,), "student": (d, d)}
        rows = {name: (len(times) * (name in recording.kept), *shapes[name]) for name in shapes}
        arrays = allocate(**rows, square=(padded(d), padded(d)), work=(8 * d,))
        return cls(times, np.zeros(1, np.int64), teacher=np.array(teacher, order="C"), **arrays)

    @property
    def due(self) -> float:
        """The time of the next sample."""
        return float(self.times[self.filled[0]])

    def state(self) -> dict[str, Any]:
        names = ["filled", "overlap", "mse", "eigenvalues", "student"] if len(self.mse) else []
        return {f"track_{name}": getattr(self, name) for name in names}

    def note(self, weights: Array) -> None:
        """As the compiled `note`, for methods in Python."""
        k = self.filled[0]
        with np.errstate(all="ignore"):  # diverged weights may overflow
            student = weights.T @ weights
        self.mse[k], self.overlap[k] = closeness(student, self.teacher).values()
        if len(self.eigenvalues):
            self.eigenvalues[k] = spectrum_of(student)
        if len(self.student):
            self.student[k] = student
        self.filled[0] += 1

    def note_until(self, time: float, weights: Array) -> None:
        while self.due <= time:
            self.note(weights)

    def close(
        self, recording: Recording, weights: Array, end: float, slack: float
    ) -> dict[str, Array]:
        """The samples up to the run's `end`, give or take `slack`. Methods may have looked past it.

        The shared times end with the run, as the curve's do.
        """
        if not recording.record:
            return {}
        times, shared = self.times.copy(), recording.record_times is None
        early = int(times.searchsorted(end if shared else end - slack))
        self.filled[0] = min(self.filled[0], early)
        self.note_until(np.nextafter(end, -1) if shared else end + slack, weights)
        if shared:
            times[self.filled[0]] = end
            self.note(weights)
        columns = {"time": times} | {name: getattr(self, name) for name in recording.kept}
        return {name: values[: self.filled[0]].copy() for name, values in columns.items()}


_NO_TRACK = Track(
    np.array([np.inf]),
    np.zeros(1, np.int64),
    *(np.zeros((0,) * dimensions) for dimensions in (1, 1, 2, 3, 2, 2, 1)),
)


@inline
def due(track: Track) -> float:
    return track.times[track.filled[0]]


@inline
def due_step(track: Track, rate: float) -> int:
    """The step that is nearest to the next sample's time."""
    return int(min(due(track) / rate + 0.5, 4e18))


@helper
def note(track: Track, weights: Array) -> None:
    """Take the next sample at these weights."""
    k, teacher, student = track.filled[0], track.teacher, track.square
    d = len(teacher)
    matmul(student, weights.T, weights, alpha=1.0, beta=0.0)
    apart = along = size = target = 0.0
    for i in range(d):
        for j in range(d):
            apart += (student[i, j] - teacher[i, j]) ** 2
            along += student[i, j] * teacher[i, j]
            size += student[i, j] ** 2
            target += teacher[i, j] ** 2
    sizes = math.sqrt(size) * math.sqrt(target)
    track.mse[k], track.overlap[k] = apart / d, along / sizes if sizes else 0.0
    for i in range(d if len(track.student) else 0):
        for j in range(d):
            track.student[k, i, j] = student[i, j]
    if len(track.eigenvalues):
        work = track.work
        problem = (_VALUES_ONLY, _LOWER, d, student, len(student), work, work[d:], 7 * d, 0)
        sound = size < np.inf and fortran("dsyev", problem) == 0
        for i in range(d):
            track.eigenvalues[k, i] = work[d - 1 - i] if sound else np.nan
    track.filled[0] += 1
