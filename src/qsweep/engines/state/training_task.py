"""The class `Task`, which holds all that a solver needs for one run."""

import functools

import numpy as np

from qsweep._jit.aligned_arrays import padded
from qsweep._util.array_types import Array
from qsweep.devices.numpy_device import HOST, Device
from qsweep.engines.objectives import sharpness_and_rates
from qsweep.engines.objectives.constraints import Free
from qsweep.engines.objectives.objective import Objective
from qsweep.engines.objectives.objective_factory import objective_of
from qsweep.engines.objectives.whitening import whitened
from qsweep.engines.recording_settings import Recording
from qsweep.engines.settings import Training
from qsweep.engines.state.cells import Cells
from qsweep.engines.state.history import History
from qsweep.engines.state.initial_weights import Factor
from qsweep.engines.state.stopping import Limits, scales_of
from qsweep.model import sampling
from qsweep.model.instance import Instance

# The learning rate of online steps is chosen on at least this many fresh samples. A heuristic: more
# samples give a steadier estimate of the curvature, and cost more.
_RATE_SAMPLES = 256


def _limits(objective: Objective, training: Training, start: Array, rate: float) -> Limits:
    """Return the thresholds and the budget that end a run.

    `start` holds the initial weights, and `rate` is the learning rate.
    """
    units, noise = scales_of(objective, start), objective.instance.noise
    noise_size, decay = objective.noise_size, objective.constraint.decay
    loss_scale = units.loss + objective.output_size(start) + noise_size / units.gain
    steps = training.steps(start.shape[1], rate)
    max_time = training.max_time if training.traits.flows else None
    # An engine that counts iterations, such as `erm`, is judged by where it ends. So it may stop at
    # the threshold only if the teacher is a minimiser, which needs no weight decay and no noise.
    stops_at_threshold = training.traits.timed or not (training.weight_decay or noise.any())
    return Limits(
        threshold=training.threshold if stops_at_threshold else 0.0,
        blow_up=1e16 * loss_scale,
        max_steps=steps,
        horizon=max_time or steps * rate,
        weight_decay=float(decay.max() if isinstance(decay, np.ndarray) else decay),
        units=units,
        has_teacher=objective.instance._has_teacher,
    )


class Task:
    """One run as a solver sees it: the objective, the learning rate, the weights and the time.

    The solver updates `weights` and `time`. The trainer applies `limits` and fills `history`, but
    compiled kernels do both inside their loops. A solver that takes long steps may also read
    `limits`, so as not to step over the threshold.

    Args:
        instance: The data, the teacher and the initial weights.
        training: The training settings.
        recording: Which observables to record, and when.
        device: The device that holds the weights.
        rate: A learning rate that replaces the one in `training`.
        cells: The set-up that earlier runs have left, which this run takes over.

    Attributes:
        basis: The whitened coordinates, or None. If there are any, the attributes `instance`,
            `start` and `weights` are in them.
        choice: Which objective, solver and kernels the run uses.
        costs: The formulas for the cost of each kind of step.
        workspace: The run's arrays and kernel arguments, which the next run of its cell reuses.
        factor: The map from the rows that the solver trains to the full weights.
        start: The initial value of `weights`, on the host.
        arrays: The padded weights and the time, in the arrays that kernels and checkpoints use.
    """

    def __init__(
        self,
        instance: Instance,
        training: Training,
        recording: Recording,
        device: Device = HOST,
        rate: float | None = None,
        cells: Cells | None = None,
    ) -> None:
        traits, decay = training.traits, training.weight_decay
        working_instance, self.basis = (
            whitened(instance, decay) if traits.whitens else (instance, None)
        )
        self.factor = Factor.of(instance.weights, traits)
        self.choice, self.costs, self.workspace = (cells or Cells()).enter(
            working_instance, training, len(self.factor.rows), on_tensors=device is not HOST
        )
        self.objective = objective_of(working_instance, training, device, self.choice)
        self.device, self.instance, self.training = device, self.objective.instance, training
        self.start = self.objective.constraint.retract(self.factor.rows)
        if self.basis:
            self.start = self.start @ self.basis.inverse.T
            self.objective.constraint = Free(decay * self.basis.decay_weights)
        chosen_rate = rate or (training.learning_rate if traits.timed else 1.0)
        if isinstance(chosen_rate, str):
            chosen_rate = sharpness_and_rates.automatic_rate(
                self.objective_for_rates, training, instance.n
            )
        self.rate = float(chosen_rate)
        self.limits = _limits(self.objective, training, self.start, self.rate)
        self.history = History(
            recording,
            instance.teacher,
            len(self.start),
            self.rate,
            end=self.limits.horizon,
            curve_weights=instance._test is not None,
            basis=self.basis,
            workspace=self.workspace,
        )
        m, d = self.start.shape
        # Kernels update these arrays in place. `weights` is a view without the zero padding.
        weights = self.workspace.zeros("weights", (padded(m), padded(d)))
        weights[:m, :d] = self.start
        self.arrays = {"weights": device.put(weights), "time": self.workspace.zeros("time", (1,))}
        self.weights: Array = self.arrays["weights"][:m, :d]

    @functools.cached_property
    def objective_for_rates(self) -> Objective:
        """The objective on which learning rates are chosen and advised.

        This is the training objective, except for online steps. Those never see the training set,
        so the objective is built from fresh samples.
        """
        instance, training = self.instance, self.training
        if not training.online:
            return self.objective
        stream = sampling.rate_stream(instance._ensemble, instance._seed)
        count = max(training.batch(instance.n), _RATE_SAMPLES)
        return objective_of(instance._resampled(stream, count), training)

    @property
    def time(self) -> float:
        """The run's time: the learning rate times the steps, or iterations if it has no rate."""
        return float(self.arrays["time"][0])

    @time.setter
    def time(self, value: float) -> None:
        self.arrays["time"][0] = value

    @property
    def next_stop(self) -> float:
        """The time of the loss curve's next sample, or the end of the budget if that is earlier."""
        return min(self.history.next_sample * self.rate, self.limits.horizon)

    @property
    def slack(self) -> float:
        """The tolerance within which the run counts as having reached a given time.

        It is half a step for an engine that takes whole steps, and rounding error for the flow.
        """
        return 1e-12 * self.time if self.training.traits.flows else self.rate / 2
