"""Training on labels that come from no teacher.

The methods see a zero teacher whose noise is the whole label. Their E is then the size of the
student, which still serves to judge errors and divergence, but is never reported.
"""

import copy
import dataclasses

import numpy as np

from qsweep.engines.recording import SAMPLE_STEPS, SCALARS, Recording
from qsweep.engines.run import Run
from qsweep.engines.settings import Training
from qsweep.engines.trainer import Trainer
from qsweep.errors import QsweepError
from qsweep.model.instance import Instance
from qsweep.model.sensing import RANK_ONE, Covariance

FITTED = "fitted"  # the training loss has fallen to rounding


def _stand_in(instance: Instance) -> Instance:
    stand_in = copy.copy(instance)
    stand_in.teacher = np.zeros((instance.d, instance.d))
    if instance.sensing == RANK_ONE and instance.inputs.any():  # so that E is in the labels' units
        stand_in._covariance = Covariance.of(instance.inputs.T @ instance.inputs / instance.n)
        stand_in.distribution = "gaussian"
    return stand_in


class Teacherless:
    """As a Trainer. The curve's test losses are taken afterwards, from recorded students."""

    def __init__(self, instance: Instance, training: Training, recording: Recording) -> None:
        if needy := [name for name in recording.record if name in SCALARS]:
            raise QsweepError(f"{needy[0]} compares the student with a teacher, and there is none")
        if training.threshold and "threshold" in training.model_fields_set:
            raise QsweepError("threshold is for recovering a teacher, and there is none")
        if training.online:
            raise QsweepError("online training needs a teacher to label its fresh inputs")
        self._instance, self._recording = instance, recording
        arguments = _stand_in(instance), training.model_copy(update={"threshold": 0.0})
        self._trainer = Trainer(*arguments, recording)
        if instance._test is not None:
            setting = self._trainer.setting
            times = recording.record_times
            if times is not None:
                times = tuple(np.union1d(times, SAMPLE_STEPS * setting.rate))
            names = (*recording.record, "student")
            setting.follow(Recording.model_construct(record=names, record_times=times))

    def advance(self) -> Run | None:
        run = self._trainer.advance()
        if run is None:
            return None
        instance, curve, samples = self._instance, run.curve.copy(), run._samples
        with np.errstate(all="ignore"):  # a diverged student may overflow
            curve[:, 2] = np.nan
            if instance._test is not None:
                places = samples["time"].searchsorted(curve[:-1, 0] * (1 - 1e-12))
                students = [*samples["student"][places], run.student]
                curve[:, 2] = [instance._score(student) for student in students]
        wanted = self._recording
        names = ["time", *wanted.record] if wanted.record else []
        chosen = wanted.record_times
        rows = np.isin(samples["time"], chosen) if chosen else slice(None)
        return dataclasses.replace(
            run,
            outcome=FITTED if run.outcome == "overfit" else run.outcome,
            population_loss=float(curve[-1, 2]),
            curve=curve,
            mse=None,
            overlap=None,
            _samples={name: samples[name][rows] for name in names},
        )
