"""Training on a user's own labels, for which no teacher is known.

The solvers are given a zero teacher, and the labels as its noise. Their population loss then
measures only the size of the student. It still serves to control step errors and to detect
divergence, but it is never reported.
"""

import dataclasses

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep.devices.numpy_device import Device
from qsweep.engines.recording_settings import SCALARS, Recording
from qsweep.engines.settings import Training
from qsweep.engines.state import stopping
from qsweep.engines.state.cells import Cells
from qsweep.engines.training.run_result import Run
from qsweep.engines.training.trainer import Trainer
from qsweep.model.instance import Instance

FITTED = "fitted"  # the outcome of a run whose training loss has fallen to rounding error


class Teacherless:
    """A trainer for data with no teacher, which wraps a `Trainer` that is given a zero teacher.

    It reports the loss on the test set, if there is one, in place of the population loss. Those
    losses are computed after the run, from the weights recorded along the loss curve.
    """

    def __init__(
        self,
        instance: Instance,
        training: Training,
        recording: Recording,
        device: Device,
        cells: Cells | None,
    ) -> None:
        if need_teacher := [name for name in recording.record if name in SCALARS]:
            raise QsweepError(
                f"{need_teacher[0]} compares the student with a teacher, and there is none; "
                "remove it from record"
            )
        if training.threshold and "threshold" in training.model_fields_set:
            raise QsweepError(
                "threshold is for recovering a teacher, and there is none; leave it out"
            )
        if training.online:
            raise QsweepError(
                "online training needs a teacher to label its fresh inputs; leave out online"
            )
        self._instance, no_threshold = instance, training.model_copy(update={"threshold": 0.0})
        self._trainer = Trainer(
            instance._with_zero_teacher(), no_threshold, recording, device, cells
        )

    def _test_loss(self, weights: Array) -> float:
        """Return half the mean squared error on the test set, for a student with these weights."""
        assert self._instance._test is not None
        inputs, labels = self._instance._test
        return float(np.mean((labels - self._instance._operator(inputs).predict(weights)) ** 2)) / 2

    def advance(self) -> Run | None:
        """Train briefly. Return the result with its test losses if the run has ended, else None."""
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
