"""The history of a run: its loss curve, and the observables that the user asked to record.

Recording never changes a run. Compiled kernels fill the same arrays, through `compiled_history`.
"""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._jit.compiler import shared
from qsweep._jit.workspace import Workspace
from qsweep._util.array_types import Array
from qsweep.engines.objectives.objective import Point
from qsweep.engines.objectives.whitening import Basis, in_user_coordinates
from qsweep.engines.recording_settings import (
    OBSERVABLES,
    SAMPLE_STEPS,
    SCALARS,
    Recording,
    check_size,
    sample_bytes,
)
from qsweep.engines.settings import CURVE_VALUES
from qsweep.model.low_rank import most_rows
from qsweep.model.sensing import Sensing

# The steps at which the loss curve is sampled, and then a sentinel that no run reaches.
_STEPS: list[int] = [*map(int, SAMPLE_STEPS), 2**63 - 1]


def sample_after(steps: float) -> int:
    """Return the first step after `steps` at which the loss curve is due to be sampled."""
    return _STEPS[min(bisect.bisect(_STEPS, steps), len(_STEPS) - 1)]


def spectrum_of(student: Array, weights: Array | None = None) -> Array:
    """Return the eigenvalues of the student matrix, largest first, or NaNs if it is not finite.

    If `weights` W with student = WᵀW are given and have few rows, the eigenvalues come from their
    singular values, which avoids the d³ cost.
    """
    if not np.isfinite(student).all():
        return np.full(len(student), np.nan)
    if weights is not None and len(weights) <= most_rows(len(student)):
        return np.pad(np.linalg.svdvals(weights) ** 2, (0, len(student) - len(weights)))
    return np.linalg.eigvalsh(student)[::-1].astype(float)


def closeness(student: Array, teacher: Array, sensing: Sensing) -> tuple[float, float]:
    """Return the mean squared error and the overlap of the student A with the teacher A*.

    They are ‖A − A*‖²/d and tr(AA*)/(‖A‖·‖A*‖). The overlap is 0 if either matrix is zero. Both are
    taken on the part of the matrices that the `sensing` can see, and are NaN if that is not known.
    """
    seen, wanted = sensing.visible(student), sensing.visible(teacher)
    if seen is None or wanted is None:
        return math.nan, math.nan
    difference = seen - wanted
    norms = math.sqrt(np.vdot(seen, seen)) * math.sqrt(np.vdot(wanted, wanted))
    overlap = float(np.vdot(seen, wanted) / norms) if norms else 0.0
    return float(np.vdot(difference, difference)) / len(teacher), overlap


class Curve(NamedTuple):
    """A run's loss curve, in preallocated arrays that both Python and compiled kernels fill."""

    rows: Array  # each row is (time, training loss, population loss)
    filled: NDArray[np.int64]  # one number: how many rows hold samples
    steps: Array  # the step at which each sample is due


@shared
def add_sample(curve: Curve, time: float, train: float, population: float) -> None:
    """Append a time, a training loss and a population loss to the loss curve.

    The sample overwrites the last one if that is at the same or a later time, or if the curve is
    full.
    """
    k = min(max(curve.filled[0], 0), len(curve.rows))
    if k == len(curve.rows) or (k > 0 and curve.rows[k - 1, 0] >= time):
        k -= 1
    curve.rows[k, 0], curve.rows[k, 1], curve.rows[k, 2] = time, train, population
    curve.filled[0] = k + 1


class Observations(NamedTuple):
    """The observables recorded along a run, in preallocated arrays.

    Each observable has one row for each of the `times`, or no rows if it is not recorded.
    """

    times: Array  # increasing; the last is ∞, and its row is reserved for the run's end
    filled: NDArray[np.int64]  # one number: how many rows hold samples
    overlap: Array
    mse: Array
    eigenvalues: Array
    student: Array
    weights: Array
    teacher: Array  # the matrix A* with which `overlap` and `mse` compare the student
    # Scratch space for kernels: the student matrix, and LAPACK's workspace
    square: Array
    work: Array


# The observations of a run that records nothing.
_NO_OBSERVATIONS = Observations(
    np.array([np.inf]),
    np.zeros(1, np.int64),
    *(np.zeros((0,) * dimensions) for dimensions in (1, 1, 2, 3, 3, 2, 2, 1)),
)


def _allocate_observations(
    times: Array, kept: tuple[str, ...], teacher: Array, m: int
) -> Observations:
    """Allocate the arrays for the observables named in `kept`, at `times` and at the run's end.

    `m` is the number of rows of the weights. A recording over the size limit is refused.
    """
    d, times = len(teacher), np.append(times, np.inf)
    check_size(len(times) * sample_bytes(kept, d, m), d)
    shapes = {"overlap": (), "mse": (), "eigenvalues": (d,), "student": (d, d), "weights": (m, d)}
    rows = {name: (len(times) * (name in kept), *shapes[name]) for name in shapes}
    arrays = allocate(**rows, square=(padded(d), padded(d)), work=(8 * d,))
    return Observations(times, np.zeros(1, np.int64), teacher=teacher.copy(), **arrays)


class History:
    """The recorder of one run's loss curve and observables.

    Args:
        recording: Which observables to record, and when.
        teacher: The teacher matrix, in the user's coordinates.
        m: The number of rows of the weights that the solver trains.
        rate: The learning rate, which is the time of one step.
        end: The time at which the run's budget ends.
        curve_weights: Whether to also keep the weights at each sample of the loss curve, from
            which test losses are computed afterwards.
        basis: The whitened coordinates in which the solver works, if it uses any.
        workspace: Where the loss curve is kept.
    """

    def __init__(
        self,
        recording: Recording,
        teacher: Array,
        m: int,
        rate: float,
        end: float,
        curve_weights: bool,
        basis: Basis | None,
        workspace: Workspace,
    ) -> None:
        self._recording, self._rate, self._basis = recording, rate, basis
        rows = workspace.zeros("curve", (len(SAMPLE_STEPS) + 1, len(CURVE_VALUES)))
        self.curve = Curve(rows, workspace.zeros("curve's length", (1,), np.int64), SAMPLE_STEPS)
        self.observations = _NO_OBSERVATIONS
        if recording.record or curve_weights:
            curve_times, requested = SAMPLE_STEPS * rate, recording.record_times
            times = curve_times if requested is None else np.array(requested)
            times = np.union1d(times, curve_times) if curve_weights else times
            kept = (*(*SCALARS, "weights") * curve_weights, *recording.saved_during_run)
            self.observations = _allocate_observations(
                times[times <= end + rate], tuple(dict.fromkeys(kept)), teacher, m
            )

    def state(self) -> dict[str, np.ndarray]:
        """Return the live arrays of the loss curve and the observables, for a checkpoint."""
        names = ["filled", *OBSERVABLES] if self.observations is not _NO_OBSERVATIONS else []
        names += ["weights"] * self._recording.needs_weights
        observed = {f"track_{name}": getattr(self.observations, name) for name in names}
        return {"curve": self.curve.rows, "samples": self.curve.filled} | observed

    @property
    def samples(self) -> Array:
        """The loss curve so far, as rows of (time, training loss, population loss)."""
        return self.curve.rows[: self.curve.filled[0]]

    @property
    def next_sample(self) -> int:
        """The step at which the loss curve's next sample is due."""
        count = self.curve.filled[0]
        last = float(self.curve.rows[count - 1, 0]) / self._rate if count else -1.0
        return sample_after(last * (1 + 1e-12) + 0.5)

    @property
    def next_observation(self) -> float:
        """The time at which the observables are next due to be recorded, or ∞ if never."""
        return float(self.observations.times[self.observations.filled[0]])

    def observe_until(self, time: float, point_at: Callable[[float], Point]) -> None:
        """Record the observables at every due time up to `time`.

        `point_at` returns the student at a given time.
        """
        while (due := self.next_observation) <= time:
            self._observe(point_at(due))

    def _observe(self, point: Point) -> None:
        """Write the observables at `point` into the next free row, in the user's coordinates."""
        recorded, (student, weights) = self.observations, in_user_coordinates(point, self._basis)
        k, sensing = recorded.filled[0], point.objective.sensing
        recorded.mse[k], recorded.overlap[k] = closeness(student, recorded.teacher, sensing)
        if len(recorded.eigenvalues):
            factor = None if weights is None else point.objective.student_factor(weights)
            recorded.eigenvalues[k] = spectrum_of(student, factor)
        if len(recorded.student):
            recorded.student[k] = student
        if len(recorded.weights):
            recorded.weights[k] = weights
        recorded.filled[0] += 1

    def curve_weights(self) -> Array:
        """Return the recorded weights at each sample of the loss curve, except the last sample."""
        recorded, times = self.observations, self.samples[:-1, 0] * (1 + 1e-12)
        return recorded.weights[recorded.times.searchsorted(times, "right") - 1]

    def close(self, point: Point, end: float, slack: float) -> dict[str, Array]:
        """Finish the recording, and return the array of each observable and their times, by name.

        Rows that a solver recorded beyond the run's end are dropped. If the user gave no
        `record_times`, the last row is at the end itself, as in the loss curve.

        Args:
            point: The final student.
            end: The time at which the run ended.
            slack: A requested time within this distance of `end` gets the final student.
        """
        recording, recorded = self._recording, self.observations
        if not recording.record:
            return {}
        times, requested = recorded.times.copy(), recording.record_times
        rows_before_end = int(times.searchsorted(end if requested is None else end - slack))
        recorded.filled[0] = min(recorded.filled[0], rows_before_end)
        self.observe_until(
            np.nextafter(end, -1) if requested is None else end + slack, lambda _: point
        )
        if requested is None:
            times[recorded.filled[0]] = end
            self._observe(point)
        rows = np.arange(recorded.filled[0])
        rows = rows if requested is None else rows[np.isin(times[rows], requested)]
        return {"time": times[rows]} | {
            name: getattr(recorded, name)[rows] for name in recording.saved_during_run
        }
