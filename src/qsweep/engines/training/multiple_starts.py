"""Training from several initial weights on the same data, and averaging the final students.

The module also holds `trainer_for`, which picks the trainer for any instance.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep.devices.numpy_device import HOST, Device
from qsweep.engines.objectives.objective import Point
from qsweep.engines.recording_settings import NOTHING, Recording
from qsweep.engines.settings import OUTCOMES, UNSTABLE, Training
from qsweep.engines.solvers.base_solver import State
from qsweep.engines.state.cells import Cells
from qsweep.engines.training.complex_runs import ComplexTrainer
from qsweep.engines.training.labels_without_teacher import Teacherless
from qsweep.engines.training.run_result import Run
from qsweep.engines.training.trainer import Trainer, result_at
from qsweep.model.complex_field import COMPLEX
from qsweep.model.instance import Instance

_PREFIX = "starts_"  # begins the names of this module's arrays in a checkpoint


class MultipleStarts:
    """A trainer that trains from each of an instance's starts in turn, and averages the students.

    It has the same methods as `Trainer`. The result has the mean student, the worst outcome and the
    longest time. Its loss curve and observables are those of the first start.
    """

    def __init__(
        self,
        instance: Instance,
        training: Training,
        recording: Recording,
        device: Device,
        cells: Cells | None,
    ) -> None:
        self._device, self._cells = device, cells
        self._instance, self._training, self._recording = instance, training, recording
        self._samples: dict[str, Array] = {}
        self._student_sum, self._curve = np.zeros(instance.teacher.shape), np.zeros((0, 3))
        # A row for each finished start: outcome code, final time, learning rate and advised rate.
        self._finished: Array = np.zeros((0, 4))
        self._trainer = self._next_trainer()

    def _next_trainer(self) -> Trainer:
        """Return a trainer for the next unfinished start. Only the first records observables."""
        recording = NOTHING if len(self._finished) else self._recording
        start = self._instance.start(len(self._finished))
        return Trainer(start, self._training, recording, self._device, self._cells)

    def snapshot(self) -> State:
        """Return a checkpoint with the current start's state and the finished starts' results."""
        arrays = {
            "total": self._student_sum,
            "curve": self._curve,
            "ends": self._finished,
        } | self._samples
        return self._trainer.snapshot() | {_PREFIX + name: arrays[name].copy() for name in arrays}

    def restore(self, snapshot: Mapping[str, np.ndarray]) -> None:
        """Resume training from a checkpoint that the method `snapshot` returned."""
        arrays = (snapshot[_PREFIX + name].copy() for name in ("total", "curve", "ends"))
        self._student_sum, self._curve, self._finished = arrays
        if len(self._finished) and self._recording.record:
            self._samples = {
                k: snapshot[_PREFIX + k].copy() for k in ("time", *self._recording.kept)
            }
        del self._trainer  # a GPU may have no room for two trainers' copies of the samples
        self._trainer = self._next_trainer()
        self._trainer.restore(snapshot)

    def position(self) -> str:
        """Return a text for logs, with the current start's number, the sample size and the time."""
        return f"start {len(self._finished) + 1}, {self._trainer.position()}"

    def advance(self) -> Run | None:
        """Train the current start briefly. Return the result once all starts end, or else None."""
        run = self._trainer.advance()
        if run is None:
            return None
        advice = run.stable_learning_rate or np.inf
        end = OUTCOMES.index(run.outcome), run.final_time, run.learning_rate, advice
        if not len(self._finished):
            self._curve, self._samples = run.curve, run._samples
        self._finished, self._student_sum = (
            np.vstack([self._finished, end]),
            self._student_sum + run.student,
        )
        if len(self._finished) == self._instance.starts:
            return self._mean_result()
        del self._trainer
        self._trainer = self._next_trainer()
        return None

    def _mean_result(self) -> Run:
        """Return the result of the whole run: the mean of the starts' students, with its losses."""
        outcomes, times, rates, advice = self._finished.T
        # An unstable start spoils the mean more than an unfinished one.
        unstable = outcomes[np.isin(outcomes, [OUTCOMES.index(name) for name in UNSTABLE])]
        outcome = OUTCOMES[int((unstable if len(unstable) else outcomes).max())]
        task, mean = self._trainer.task, self._student_sum / len(self._finished)
        with np.errstate(all="ignore"):  # a diverged student may overflow
            return result_at(
                Point(
                    task.objective, None, task.basis.whitened_matrix(mean) if task.basis else mean
                ),
                task,
                outcome,
                final_time=float(times.max()),
                learning_rate=float(rates[0]),
                advice=float(advice.min()) if np.isfinite(advice).any() else None,
                curve=self._curve,
                samples=self._samples,
            )


def trainer_for(
    instance: Instance,
    training: Training,
    recording: Recording = NOTHING,
    device: Device = HOST,
    cells: Cells | None = None,
) -> Any:
    """Return the trainer that suits an instance: its field, its number of starts and its teacher.

    `cells` holds the set-up of earlier runs. Raise a QsweepError if the training settings do not
    suit the instance's model.
    """
    if obstacle := training.obstacle(instance._ensemble):
        raise QsweepError(obstacle)
    kind: Any = Trainer if instance.starts == 1 else MultipleStarts
    kind = Teacherless if instance.teacher is None else kind
    if instance.field == COMPLEX:
        return ComplexTrainer(kind, instance, training, recording, cells)
    return kind(instance, training, recording, device, cells)
