"""Several starts on the same data, and their mean student."""

from collections.abc import Mapping

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep.devices.numpy_device import HOST, Device
from qsweep.engines.objectives.objective import Point
from qsweep.engines.recording import NOTHING, Recording
from qsweep.engines.settings import OUTCOMES, UNSTABLE, Training
from qsweep.engines.solvers.base_solver import State
from qsweep.engines.training.run_result import Run
from qsweep.engines.training.trainer import Trainer, result_at
from qsweep.model.instance import Instance

_PREFIX = "starts_"


class MultipleStarts:
    """As a Trainer. The curve and observables are the first start's; the outcome is the worst."""

    def __init__(
        self, instance: Instance, training: Training, recording: Recording, device: Device
    ) -> None:
        self._device = device
        self._instance, self._training, self._recording = instance, training, recording
        self._samples: dict[str, Array] = {}
        self._total, self._curve = np.zeros(instance.teacher.shape), np.zeros((0, 3))
        self._ends: Array = np.zeros((0, 4))  # each start's outcome, time, rate and advice
        self._trainer = self._next()

    def _next(self) -> Trainer:
        recording = NOTHING if len(self._ends) else self._recording
        start = self._instance.start(len(self._ends))
        return Trainer(start, self._training, recording, self._device)

    def snapshot(self) -> State:
        own = {"total": self._total, "curve": self._curve, "ends": self._ends} | self._samples
        return self._trainer.snapshot() | {_PREFIX + name: own[name].copy() for name in own}

    def restore(self, snapshot: Mapping[str, np.ndarray]) -> None:
        own = (snapshot[_PREFIX + name].copy() for name in ("total", "curve", "ends"))
        self._total, self._curve, self._ends = own
        if len(self._ends) and self._recording.record:
            self._samples = {
                k: snapshot[_PREFIX + k].copy() for k in ("time", *self._recording.kept)
            }
        del self._trainer  # a card may have no room for the samples of two
        self._trainer = self._next()
        self._trainer.restore(snapshot)

    def position(self) -> str:
        return f"start {len(self._ends) + 1}, {self._trainer.position()}"

    def advance(self) -> Run | None:
        run = self._trainer.advance()
        if run is None:
            return None
        advice = run.stable_learning_rate or np.inf
        end = OUTCOMES.index(run.outcome), run.final_time, run.learning_rate, advice
        if not len(self._ends):
            self._curve, self._samples = run.curve, run._samples
        self._ends, self._total = np.vstack([self._ends, end]), self._total + run.student
        if len(self._ends) == self._instance.starts:
            return self._mean()
        del self._trainer
        self._trainer = self._next()
        return None

    def _mean(self) -> Run:
        outcomes, times, rates, advice = self._ends.T
        # An unstable start spoils the mean more than an unfinished one.
        unstable = outcomes[np.isin(outcomes, [OUTCOMES.index(name) for name in UNSTABLE])]
        outcome = OUTCOMES[int((unstable if len(unstable) else outcomes).max())]
        task, mean = self._trainer.task, self._total / len(self._ends)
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
    instance: Instance, training: Training, recording: Recording = NOTHING, device: Device = HOST
) -> Trainer | MultipleStarts:
    if obstacle := training.obstacle(instance._ensemble):
        raise QsweepError(obstacle)
    return (Trainer if instance.starts == 1 else MultipleStarts)(
        instance, training, recording, device
    )
