"""What every method works on: the problem, the student, the clock, the curve and when to stop."""

import functools
import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from qsweep.engines import stability, stopping
from qsweep.engines.dips import Watch
from qsweep.engines.gram import Gram, gram_of
from qsweep.engines.native.jit import Kernel
from qsweep.engines.native.memory import allocate, padded
from qsweep.engines.native.references import Reference
from qsweep.engines.problem import Problem, observe
from qsweep.engines.record import Curve, record
from qsweep.engines.recording import NOTHING, SAMPLE_STEPS, SCALARS, Recording, check_size
from qsweep.engines.registry import ENGINES
from qsweep.engines.settings import Training
from qsweep.engines.stopping import Moment, Stop
from qsweep.engines.track import Track
from qsweep.model.instance import Instance
from qsweep.model.losses import Array


class Course(NamedTuple):
    """A run's shared part, as kernels see it."""

    problem: Problem
    stop: Stop
    watch: Watch
    curve: Curve
    track: Track
    weights: Array
    time: Array  # one number


@Kernel
def review(c: Course) -> int:
    """Record the losses of the weights as they stand, and say whether they end the run."""
    now = observe(c.problem, c.weights)
    record(c.curve, c.time[0], train=now.train, population=now.population)
    moment = Moment(c.weights, now.descent, train=now.train, population=now.population)
    return stopping.verdict(c.stop, moment)


def _initial_factor(weights: Array, as_given: bool) -> Array:
    """Rows W with WᵀW = A(0): independent ones, unless A(t) depends on more than A(0)."""
    factor = weights[weights.any(axis=1)] / math.sqrt(len(weights))
    if as_given or np.count_nonzero(factor) == np.count_nonzero(factor.diagonal()):
        return factor
    rank = np.linalg.matrix_rank(factor)
    if rank == len(factor):
        return factor
    _, values, directions = np.linalg.svd(factor, full_matrices=False)
    return values[:rank, None] * directions[:rank]


class Setting:
    """A run's shared part, as Python sees it. It starts at time 0."""

    def __init__(self, instance: Instance, training: Training) -> None:
        self.instance, self.training, engine = instance, training, ENGINES[training.engine]
        self.start = _initial_factor(instance.weights, as_given=engine.adaptive)
        self.decay, self._flows = training.weight_decay, engine.flows
        rate = training.learning_rate if engine.timed else 1.0
        self.rate = stability.automatic_rate(instance, training) if isinstance(rate, str) else rate
        loss, (m, d) = instance.operator.population_loss, self.start.shape
        scale, initial = loss(instance.teacher), loss(self.start.T @ self.start)
        steps = training.steps(d, self.rate)
        self.stop = Stop.build(
            m,
            d,
            threshold=training.threshold,
            blow_up=1e16 * (scale + initial + float(instance.noise @ instance.noise) or 1.0),
            max_steps=steps,
            horizon=training.max_time if training.max_time and engine.flows else steps * self.rate,
            scale=scale or float(np.mean(instance.noise**2)) or initial or 1.0,
            weight_decay=self.decay,
        )
        self.curve = Curve.empty()
        self._arrays = allocate(weights=(padded(m), padded(d)), time=(1,))
        self.weights = self._arrays["weights"][:m, :d]  # a view, without the padding
        self.weights[:] = self.start
        self.follow(NOTHING)

    def follow(self, recording: Recording) -> None:
        """Say what to record, before the first step."""
        if len(recording.kept) > len(SCALARS):
            check_size(recording.most_bytes(self.instance.d, self.stop.max_steps), self.instance.d)
        self.recording = recording
        self.track = Track.build(recording, self.instance.teacher, self.rate, self.stop.horizon)
        if "course" in vars(self):
            self.course = self.course._replace(track=self.track)
            vars(self).pop("reference", None)

    @functools.cached_property
    def course(self) -> Course:
        """Built late: it holds copies of the inputs, which methods without kernels can spare."""
        stop, m = self.stop, len(self.start)
        problem = Problem.build(
            self.instance, m=m, scale=stop.scale, rate=self.rate, decay=self.decay
        )
        watch = Watch.build(problem, stop.threshold)
        logs: dict[str, Any] = {"curve": self.curve, "track": self.track}
        return Course(problem=problem, stop=stop, watch=watch, **logs, **self._arrays)

    @functools.cached_property
    def gram(self) -> Gram | None:
        return gram_of(self.instance)

    @functools.cached_property
    def reference(self) -> Reference:
        return Reference(self.course)

    @property
    def time(self) -> float:
        return float(self._arrays["time"][0])

    @time.setter
    def time(self, value: float) -> None:
        self._arrays["time"][0] = value

    @property
    def max_steps(self) -> int:
        return self.stop.max_steps

    @property
    def next_sample(self) -> int:
        """The step at which the curve's next sample is due."""
        return int(SAMPLE_STEPS[self.curve.filled[0]])

    def review(self) -> str | None:
        """Record a sample. The outcome, if the run has ended for any reason but its budget."""
        self.note()
        return stopping.outcome(review(self.reference))

    @property
    def _slack(self) -> float:
        """How far a sample's time may be from that of its weights."""
        return 1e-12 * self.time if self._flows else self.rate / 2

    def note(self) -> None:
        """Take the observables that are due."""
        self.track.note_until(self.time + self._slack, self.weights)

    def samples(self) -> dict[str, Array]:
        """The observables of a run that has ended."""
        return self.track.close(self.recording, self.weights, end=self.time, slack=self._slack)

    def state(self) -> dict[str, Any]:
        return self._arrays | {"curve": self.curve.rows, "samples": self.curve.filled}

    def sharpness(self, weights: Array) -> float:
        return stability.sharpness(self.instance, weights, self.decay)

    @functools.cached_property
    def teacher_sharpness(self) -> float:
        return stability.teacher_sharpness(self.instance, self.decay)


class Method(ABC):
    """A way to move the setting's weights and its time."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting

    @abstractmethod
    def advance(self) -> str | None:
        """Work for a fraction of a second, or one step if that is longer. At last, the outcome."""

    def conclude(self) -> Array:
        """End the curve with the losses of the final weights, and return G there."""
        self.setting.review()
        d = self.setting.instance.d
        return self.setting.course.problem.descent[:d, :d]

    def state(self) -> dict[str, Any]:
        """The method's own arrays on which the run's future depends: not copies, but the arrays."""
        return {}


def fields(progress: Any) -> dict[str, Any]:
    """A view of each field of a record array."""
    return {name: progress[name] for name in progress.dtype.names}
