"""One run, as its method is given it."""

import functools

import numpy as np

from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._util.array_types import Array
from qsweep.devices.numpy_device import HOST, Device
from qsweep.engines.choice import choose
from qsweep.engines.objectives import sharpness_and_rates
from qsweep.engines.objectives.constraints import Free
from qsweep.engines.objectives.objective import Objective
from qsweep.engines.objectives.objective_factory import objective_of
from qsweep.engines.objectives.whitening import whitened
from qsweep.engines.recording import Recording
from qsweep.engines.settings import Training
from qsweep.engines.state.history import History
from qsweep.engines.state.initial_factor import Factor
from qsweep.engines.state.stopping import Limits, scales_of
from qsweep.model import sampling
from qsweep.model.instance import Instance

_RATE_SAMPLES = 256  # the fewest fresh samples on which the rate of online steps is chosen


def _limits(objective: Objective, training: Training, start: Array, rate: float) -> Limits:
    units, noise = scales_of(objective, start), objective.instance.noise
    sizes = units.loss + objective.population_loss(start) + float(noise @ noise) / units.gain
    steps = training.steps(len(start), rate)
    in_time = training.max_time if training.traits.flows else None
    # With no clock, passing the teacher on the way means nothing unless it is itself a minimiser.
    on_the_way = training.traits.timed or not (training.weight_decay or noise.any())
    return Limits(
        threshold=training.threshold if on_the_way else 0.0,
        blow_up=1e16 * sizes,
        max_steps=steps,
        horizon=in_time or steps * rate,
        weight_decay=float(np.max(objective.constraint.decay)),
        units=units,
        has_teacher=objective.instance._is_taught,
    )


class Task:
    """What to minimise and at what rate, and the `weights` and the `time`, which the method moves.

    `rate` stands in for the training's own. `limits` and `history` are the trainer's: a method
    that takes long strides may read the first, so as not to pass the threshold unseen, and
    kernels use both inside their loops. The `weights` are on the `device`. If there is a `basis`,
    they and the `instance` are in its whitened coordinates.
    """

    def __init__(
        self,
        instance: Instance,
        training: Training,
        recording: Recording,
        device: Device = HOST,
        rate: float | None = None,
    ) -> None:
        traits, decay = training.traits, training.weight_decay
        seen, self.basis = whitened(instance, decay) if traits.whitens else (instance, None)
        self.choice = choose(seen._ensemble, training, seen, on_tensors=device is not HOST)
        self.device, self.objective = device, objective_of(seen, training, device)
        self.instance, self.training = self.objective.instance, training
        self.factor = Factor.of(instance.weights, traits)
        self.start = self.objective.constraint.retract(self.factor.rows)
        if self.basis:
            self.start = self.start @ self.basis.inverse.T
            self.objective.constraint = Free(decay * self.basis.decay_weights)
        given = rate or (training.learning_rate if traits.timed else 1.0)
        if isinstance(given, str):
            given = sharpness_and_rates.automatic_rate(
                self.objective_for_rates, training, instance.n
            )
        self.rate = float(given)
        self.limits = _limits(self.objective, training, self.start.T @ self.start, self.rate)
        self.history = History(
            recording,
            instance.teacher,
            len(self.start),
            self.rate,
            end=self.limits.horizon,
            curve_weights=instance._test is not None,
            basis=self.basis,
        )
        m, d = self.start.shape
        # Kernels work on these very arrays, in which the weights are padded with zeros.
        self.arrays = allocate(weights=(padded(m), padded(d)), time=(1,))
        self.arrays["weights"][:m, :d] = self.start
        self.arrays["weights"] = device.put(self.arrays["weights"])
        self.weights: Array = self.arrays["weights"][:m, :d]

    @functools.cached_property
    def objective_for_rates(self) -> Objective:
        """The objective by which learning rates are judged. For online steps, it is that of
        fresh samples, since those steps never see the training set."""
        instance, training = self.instance, self.training
        if not training.online:
            return self.objective
        stream = sampling.rate_stream(instance._ensemble, instance._seed)
        count = max(training.batch(instance.n), _RATE_SAMPLES)
        return objective_of(instance._resampled(stream, count), training)

    @property
    def time(self) -> float:
        return float(self.arrays["time"][0])

    @time.setter
    def time(self, value: float) -> None:
        self.arrays["time"][0] = value

    @property
    def next_stop(self) -> float:
        """The time of the curve's next sample, or the end of the budget."""
        return min(self.history.next_sample * self.rate, self.limits.horizon)

    @property
    def slack(self) -> float:
        """How far the clock may be from a time, and count as there."""
        return 1e-12 * self.time if self.training.traits.flows else self.rate / 2
