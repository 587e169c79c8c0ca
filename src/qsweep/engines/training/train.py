"""The public functions `qsweep.train` and `qsweep.train_many`, which train students from Python."""

import functools
import warnings
from collections.abc import Iterable

import numpy as np

from qsweep._util.cores_and_memory import blas_threads, is_big
from qsweep._util.errors import LearningRateWarning, QsweepError
from qsweep._util.settings_validation import lists_keys
from qsweep.devices.device_selection import DeviceName, choose_device
from qsweep.devices.numpy_device import HOST, Device
from qsweep.engines import solver_choice
from qsweep.engines.default_loss_threshold import with_threshold
from qsweep.engines.recording_settings import Recording, training_keys, training_of
from qsweep.engines.settings import Training
from qsweep.engines.state.cells import Cells
from qsweep.engines.training.multiple_starts import trainer_for
from qsweep.engines.training.run_result import Run
from qsweep.model.instance import Instance
from qsweep.model.model_settings import MAX_D, with_shares_of

__all__ = ["Run", "train", "train_many"]


def _warn_of(runs: list[Run], training: Training, trivial: list[float]) -> None:
    """Warn of thresholds that are too loose, students beyond float64, and unstable learning rates.

    `trivial` holds the threshold of each instance on which the zero student already meets it.
    """
    if trivial:
        warnings.warn(
            f"in {len(trivial)} of {len(runs)} instances A = 0 already meets the threshold of "
            f"{trivial[0]:g}, so recovery says nothing; lower the threshold",
            stacklevel=4,
        )
    if inexact := sum(run._beyond_float64 for run in runs):
        warnings.warn(
            f"in {inexact} of {len(runs)} runs the minimiser A is beyond float64, since the "
            "inputs' columns are nearly dependent. `weights` and the losses hold, but `student` "
            "is too rounded to predict with",
            stacklevel=4,
        )
    if rates := [run.stable_learning_rate for run in runs if run.stable_learning_rate]:
        promise = "is a rate to try" if training.traits.adaptive else "should be stable"
        warnings.warn(
            f"{len(rates)} of {len(runs)} runs oscillated or diverged at learning_rate = "
            f"{training.learning_rate}; {min(rates):g} {promise}",
            LearningRateWarning,
            stacklevel=4,
        )


def _device_for(instance: Instance, training: Training, name: DeviceName) -> Device:
    """Return the device on which this run trains, given the device `name` that the user asked for.

    A GPU that is named by a string takes only the large runs that suit it. A `torch.device` takes
    runs of any size that it supports. Other runs stay on the CPU, with a warning unless they are
    merely small.
    """
    if (device := choose_device(name)) is HOST:
        return HOST
    ensemble, n, by_cost = instance._ensemble, np.array(instance.n, float), isinstance(name, str)
    if by_cost and not solver_choice.is_large(ensemble, n):
        return HOST
    if (
        solver_choice.goes_to_gpu(ensemble, training, n)
        if by_cost
        else solver_choice.can_run_on_gpu(ensemble, training)
    ):
        return device
    warnings.warn(
        f"this run stays on the CPU: a GPU takes {solver_choice.WHAT_A_GPU_TAKES}", stacklevel=4
    )
    return HOST


def _run(
    instance: Instance, training: Training, recording: Recording, device: Device, cells: Cells
) -> Run:
    """Train one instance to the end and return the result. A small run gets one BLAS thread."""
    with blas_threads(None if is_big(instance.n, instance.d) else 1), device.reporting_failures():
        trainer = trainer_for(instance, training, recording, device, cells)
        run: Run | None = None
        while run is None:
            run = trainer.advance()
    return run


def _train_all(
    instances: Iterable[Instance], settings: dict[str, object], device: DeviceName
) -> list[Run]:
    """Validate the settings, train each instance in turn, issue warnings, and return the runs."""
    choose_device(device)
    recording = Recording.from_dict(settings)
    training_at = functools.cache(lambda d: training_of(with_shares_of(d, settings), recording))
    training = training_at(MAX_D)  # bad settings are refused before any instance is drawn
    Recording.check_keys(settings, extra=training_keys(settings, recording))
    runs, trivial, cells = [], [], Cells()
    for instance in instances:
        if not isinstance(instance, Instance):
            raise QsweepError(f"expected a qsweep.Instance, got {type(instance).__name__}")
        resolved = with_threshold(training_at(instance.d), instance)
        run = _run(instance, resolved, recording, _device_for(instance, resolved, device), cells)
        for name in run._samples.keys() - {"time", *recording.names}:
            del run._samples[name]
        runs.append(run)
        trivial += [resolved.threshold] * instance._needs_no_training(resolved.threshold)
    _warn_of(runs, training, trivial)
    return runs


@lists_keys(Training, Recording, but="engine")
def train(
    instance: Instance, engine: str = "gd", *, device: DeviceName = "cpu", **training: object
) -> Run:
    """Train a student on one instance, and return the result as a `Run`.

    Args:
        instance: The data, the teacher and the initial weights.
        engine: The training algorithm. "gd" is gradient descent, which replaces many steps by one
            long step along the gradient flow where that gives the same answer. "gd-exact" takes
            every step. "flow" is the gradient flow, the limit of a zero learning rate. "erm" finds
            the minimiser. "sgd" and "adam" step on batches. "amp" is the Bayes-optimal estimate
            of a drawn Gaussian teacher. It may also name your own optimiser or estimator plugin.
        device: "cpu" (the default), or "cuda" or "cuda:1" for a GPU, which takes the large runs
            of some engines. A `torch.device` is used at any size.
        **training: The config's `training` keys and what to record, as listed below.
    """
    return _train_all([instance], {"engine": engine, **training}, device)[0]


@lists_keys(Training, Recording, but="engine")
def train_many(
    instances: Iterable[Instance],
    engine: str = "gd",
    *,
    device: DeviceName = "cpu",
    **training: object,
) -> list[Run]:
    """Train a student on each instance in turn, and return a list of their `Run` results, in order.

    Args:
        instances: Any number of instances, which may differ in size.
        engine: The training algorithm, as for `train`.
        device: "cpu" (the default) or a GPU, as for `train`.
        **training: The config's `training` keys and what to record, as listed below.
    """
    return _train_all(instances, {"engine": engine, **training}, device)
