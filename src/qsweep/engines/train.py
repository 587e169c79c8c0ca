"""Training from Python."""

import warnings
from collections.abc import Iterable
from typing import Any

from qsweep.engines.recording import Recording
from qsweep.engines.run import Run
from qsweep.engines.settings import Training
from qsweep.engines.starts import trainer_for
from qsweep.engines.teacherless import Teacherless
from qsweep.errors import LearningRateWarning, QsweepError
from qsweep.machine import blas_threads, is_big
from qsweep.model.instance import Instance

__all__ = ["Run", "train", "train_many"]


def _train_all(instances: Iterable[Instance], settings: dict[str, Any]) -> list[Run]:
    Training.check_keys(settings, extra=Recording.model_fields)
    recording = Recording.from_dict(settings)
    training = Training.parse({k: v for k, v in settings.items() if k in Training.model_fields})
    runs = []
    for instance in instances:
        if not isinstance(instance, Instance):
            raise QsweepError(f"expected a qsweep.Instance, got {type(instance).__name__}")
        with blas_threads(None if is_big(instance.n, instance.d) else 1):
            start = Teacherless if instance.teacher is None else trainer_for
            trainer = start(instance, training, recording)
            while (run := trainer.advance()) is None:
                pass
        for name in run._samples.keys() - {"time", *recording.record}:
            del run._samples[name]
        runs.append(run)
    rates = [run.stable_learning_rate for run in runs if run.stable_learning_rate]
    if rates:
        warnings.warn(
            f"{len(rates)} of {len(runs)} runs oscillated or diverged at learning_rate = "
            f"{training.learning_rate}; {min(rates):g} should be stable",
            LearningRateWarning,
            stacklevel=3,
        )
    return runs


def train(instance: Instance, engine: str = "gd", **training: Any) -> Run:
    """Train a student on one instance.

    Takes the config's `training` keys, with the same defaults, and `record` and `record_times`.
    """
    return _train_all([instance], {"engine": engine, **training})[0]


def train_many(instances: Iterable[Instance], engine: str = "gd", **training: Any) -> list[Run]:
    """`train` for each instance in turn; they may differ in size."""
    return _train_all(instances, {"engine": engine, **training})
