"""Training on labels that come from no teacher.

The methods see a zero teacher whose noise is the whole label. Their E is then the size of the
student, which still serves to judge errors and divergence, but is never reported.
"""

import dataclasses

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep.devices.numpy_device import Device
from qsweep.engines.recording import SCALARS, Recording
from qsweep.engines.settings import Training
from qsweep.engines.state import stopping
from qsweep.engines.training.run_result import Run
from qsweep.engines.training.trainer import Trainer
from qsweep.model.instance import Instance

FITTED = "fitted"  # the training loss has fallen to rounding


class Teacherless:
    """As a Trainer. The curve's test losses are taken afterwards, from recorded weights."""

    def __init__(
        self, instance: Instance, training: Training, recording: Recording, device: Device
    ) -> None:
        if needy := [name for name in recording.record if name in SCALARS]:
            raise QsweepError(f"{needy[0]} compares the student with a teacher, and there is none")
        if training.threshold and "threshold" in training.model_fields_set:
            raise QsweepError("threshold is for recovering a teacher, and there is none")
        if training.online:
            raise QsweepError("online training needs a teacher to label its fresh inputs")
        self._instance, unending = instance, training.model_copy(update={"threshold": 0.0})
        self._trainer = Trainer(instance._with_zero_teacher(), unending, recording, device)

    def _test_loss(self, weights: Array) -> float:
        assert self._instance._test is not None
        inputs, labels = self._instance._test
        return float(np.mean((labels - self._instance._operator(inputs).predict(weights)) ** 2)) / 2

    def advance(self) -> Run | None:
        run, task = self._trainer.advance(), self._trainer.task
        if run is None:
            return None
        curve = run.curve.copy()
        curve[:, 2] = np.nan
        if self._instance._test is not None:
            with np.errstate(all="ignore"):  # a diverged student may overflow
                curve[:-1, 2] = [self._test_loss(rows) for rows in task.history.curve_weights()]
                curve[-1, 2] = (
                    self._instance._score(run.student)
                    if run.weights is None
                    else self._test_loss(run.weights)
                )
        settled = run.outcome in ("stalled", "unfinished")
        misfit = self._trainer.solver.point().fit.misfit if settled else np.inf
        fitted = run.outcome == "overfit" or stopping.is_rounding(task.limits, misfit)
        return dataclasses.replace(
            run,
            outcome=FITTED if fitted else run.outcome,
            population_loss=float(curve[-1, 2]),
            curve=curve,
            mse=None,
            overlap=None,
        )
