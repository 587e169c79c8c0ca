"""One learning problem: data, a teacher if there is one, and the student's starting point."""

import copy
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from qsweep._util.array_types import Array
from qsweep._util.errors import InputLawWarning, QsweepError
from qsweep._util.machine import require_memory
from qsweep._util.validation import lists_keys
from qsweep.model import sampling
from qsweep.model.array_checks import checked, checked_psd, checked_samples
from qsweep.model.low_rank import thin_factor
from qsweep.model.model_settings import Draw, Ensemble, Model, Own
from qsweep.model.plugin_sensing import PluginSensing, seeded
from qsweep.model.sensing import RANK_ONE, Covariance, HeldOut, RankOne, Sensing, unfold
from qsweep.model.teacher_rank import Rank
from qsweep.plugins import return_checks
from qsweep.plugins.plugin_registry import PluginUse


def _refuse_mixtures(**given: object) -> None:
    names = {name for name, value in given.items() if value is not None}
    if not names & {"teacher", "labels"}:
        raise QsweepError("give a teacher, or labels")
    for one, others in {
        "teacher": {"labels", "test_inputs", "test_labels"},
        "labels": {"noise"},
        "weights": {"m", "init"},
    }.items():
        if one in names and names & others:
            raise QsweepError(f"give {one} or {min(names & others)}, not both")
    if len(names & {"test_inputs", "test_labels"}) == 1:
        raise QsweepError("a test set needs both test_inputs and test_labels")


def _covariance_of(ensemble: Ensemble) -> Covariance | None:
    if not ensemble.covariance_exponent:
        return None
    matrix = np.diag(sampling.variances(ensemble))
    return Covariance(matrix, np.sqrt(matrix))


def _operator_of(ensemble: Ensemble, samples: Array, covariance: Covariance | None) -> Sensing:
    kind = ensemble.operator
    if kind is PluginSensing and isinstance(ensemble.sensing, PluginUse):
        return PluginSensing(samples, ensemble.sensing, ensemble.d)
    return kind(samples, str(ensemble.inputs), covariance)


_last_held_out: dict[Ensemble, HeldOut] = {}  # a seed's runs come in a row, and often share it


def _held_out(ensemble: Ensemble, samples: Array) -> HeldOut:
    last = _last_held_out.get(ensemble)
    if last is None or not np.array_equal(last.operator.inputs, samples):
        last = HeldOut(_operator_of(ensemble, samples, _covariance_of(ensemble)), ensemble.d)
        _last_held_out.clear()
    return _last_held_out.setdefault(ensemble, last)


class Instance:
    """One learning problem, from your own arrays. `Instance.draw` gives those of a sweep.

    Args:
        inputs: n × d. With "goe" sensing, n symmetric matrices: n × d × d.
        teacher: The positive semidefinite A*, d × d, which labels the inputs. Or give `labels`.
        noise: n values that are added to a teacher's labels. None adds nothing.
        weights: The student's initial hidden units, m × d, with A(0) = (1/m) Σ wwᵀ. If None,
            `m` and `init` decide them.
        distribution: "gaussian", "rademacher" or "sphere": the law of z, where the population
            loss is taken over inputs Σ^½·z.
        sensing: How a sample measures a matrix: "rank-one", "centred" or "goe".
        covariance: That Σ, d × d. None stands for I.
        labels: n values, in place of a teacher.
        test_inputs: With no teacher, the inputs over which the population loss is taken.
        test_labels: Their labels.
        m: The student's width. None stands for d.
        init: The start, as in a config. None stands for "identity".
        seed: Decides a Gaussian start, and an optimiser's batches.
    """

    teacher: Any  # an Array, or None
    noise: Array  # with no teacher, the whole label
    weights: Array
    distribution: str
    sensing: str
    _rank: Rank | int  # the teacher's: as judged, or as drawn
    _triangles: Array  # with goe sensing, the inputs as its operator takes them
    _covariance: Covariance | None = None
    _held_out: HeldOut | None = None
    _test: tuple[Array, Array] | None = None
    _ensemble: Ensemble  # what it was drawn from or, for a user's arrays, what is known of that
    _seed: int
    _is_taught = True  # not so where a zero teacher stands in for none
    _is_drawn = False
    _follows_law = False  # whether it was drawn from a built-in law, whose scales are known

    def __init__(
        self,
        inputs: ArrayLike,
        teacher: ArrayLike | None = None,
        *,
        noise: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        distribution: str = "gaussian",
        sensing: str = RANK_ONE,
        covariance: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        test_inputs: ArrayLike | None = None,
        test_labels: ArrayLike | None = None,
        m: int | None = None,
        init: str | None = None,
        seed: int = 0,
    ) -> None:
        test = {"test_inputs": test_inputs, "test_labels": test_labels}
        start = {"weights": weights, "m": m, "init": init}
        _refuse_mixtures(teacher=teacher, labels=labels, noise=noise, **test, **start)
        own = Own.parse(
            {"distribution": distribution, "sensing": sensing, "seed": seed, "m": m}
            | {"init": init or "identity"}
        )
        self.sensing, self.distribution, self._seed = own.sensing, own.distribution, own.seed
        samples, d = checked_samples("inputs", inputs, self.sensing, "d")
        self._ensemble, n = own.ensemble(d), len(samples)
        self._keep(samples)
        if covariance is not None:
            if not self._ensemble.operator.takes_vectors:
                raise QsweepError(
                    f"{self.sensing} sensing has no input vectors to give a covariance"
                )
            self._covariance = Covariance.of(checked_psd("covariance", covariance, d)[0])
            if not self._covariance.root.any():
                raise QsweepError("covariance must not be zero")
        if labels is not None:
            self.teacher, self.noise = None, checked("labels", labels, n)
        elif teacher is not None:
            self.teacher, self._rank = checked_psd("teacher", teacher, d)
            self.noise = np.zeros(n) if noise is None else checked("noise", noise, n)
        if test_inputs is not None and test_labels is not None:
            held_out = checked_samples("test_inputs", test_inputs, self.sensing, d)[0]
            self._test = held_out, checked("test_labels", test_labels, len(held_out))
        self.weights = self._start() if weights is None else checked("weights", weights, "m", d)
        if not self.weights.any():
            raise QsweepError("weights are all zero, where the gradient vanishes")
        if teacher is not None:
            self._check_law(samples)

    def _check_law(self, samples: Array) -> None:
        from qsweep.model import (
            input_law_checks,  # it imports SciPy, which planning a sweep must not
        )

        if self._ensemble.operator.dense:
            law, problem = self.sensing, input_law_checks.goe_misfit(samples)
        else:
            law = self.distribution
            problem = input_law_checks.misfit(samples, self.distribution, self._covariance)
        if problem:
            message = f"the population loss will be taken over {law} inputs, but {problem}"
            warnings.warn(message, InputLawWarning, stacklevel=3)

    @classmethod
    @lists_keys(Model)
    def draw(cls, d: int, m_star: int | str, n: int, seed: int = 0, **model: object) -> Self:
        """The instance that a sweep trains on.

        Args:
            d: The inputs' dimension.
            m_star: The teacher's width, or a share of d like "0.5d".
            n: The number of samples. They are the first n of the seed's stream.
            seed: Decides the teacher, the data, the start and the batches.
            **model: The config's `model` keys, as below. They may name your own pieces, whose
                keys then go here too.
        """
        draw = Draw.parse({"n": n, "seed": seed})
        return cls._from(Ensemble.parse({"d": d, "m_star": m_star, **model}), draw.n, draw.seed)

    @classmethod
    def _from(cls, ensemble: Ensemble, n: int, seed: int) -> Self:
        units = ensemble.m_star + ensemble.width
        require_memory(8 * (n * ensemble.columns + units * ensemble.d), "the instance")
        ensemble.check_size(n)
        self = cls.__new__(cls)  # drawn arrays need no checks
        self._ensemble, self._seed, self._rank = ensemble, seed, ensemble.rank
        self._is_drawn = True
        self.sensing, self.distribution = str(ensemble.sensing), str(ensemble.inputs)
        self._follows_law, self._covariance = (
            not ensemble.has_custom_samples,
            _covariance_of(ensemble),
        )
        if sampling.sampler(ensemble):
            samples, held_out = sampling.draw_plugin_samples(ensemble, seed, n)
        else:
            samples = sampling.draw_inputs(ensemble, seed, n)
            held_out = (
                sampling.held_out_rows(ensemble, seed, n) if ensemble.inputs_file else samples[:0]
            )
        self._keep(samples)
        self.teacher = sampling.draw_teacher(ensemble, seed)
        if ensemble.has_custom_teacher:
            self._rank = checked_psd("teacher", self.teacher, ensemble.d)[1]
        if len(held_out):
            self._held_out = _held_out(ensemble, held_out)
        self.noise = sampling.draw_noise(ensemble, seed, n)
        self.weights = self._start()
        return self

    def _leading(self, n: int) -> Self:
        """The drawn instance of the same seed with no more samples. It shares their memory."""
        other = copy.copy(self)
        vars(other).pop("inputs", None)
        other._keep(self.operator.inputs[:n])
        other.noise = self.noise[:n]
        other.weights = self.weights if n == self.n else other._start()
        return other

    def _weighted(self, weights: Array) -> Self:
        """With each sample's M and label scaled, so that its square loss counts that many times."""
        other, samples, degree = copy.copy(self), self.operator.inputs, self.operator.degree
        assert degree is not None
        vars(other).pop("inputs", None)
        other._keep(samples * (weights ** (0.5 / degree))[:, None])
        other.noise = self.noise * np.sqrt(weights)
        return other

    def _keep(self, samples: Array) -> None:
        setattr(self, "_triangles" if self._ensemble.operator.dense else "inputs", samples)

    def _start(self, number: int = 0) -> Array:
        ensemble, init = self._ensemble, self._ensemble.init
        if isinstance(init, PluginUse):

            def draw(rng: np.random.Generator) -> Array:
                found = init.call(rng, self._view_for_plugins(), ensemble.width)
                return return_checks.finite(
                    init, found, "m × d hidden units", (ensemble.width, self.d)
                )

            stream = functools.partial(sampling.start_stream, ensemble, self._seed, number)
            if not (units := seeded(init, draw, stream)).any():
                raise init.fault("returned only zeros, where the gradient vanishes")
            return math.sqrt(ensemble.init_scale) * units
        if init in ("spectral", "optimal-spectral"):
            known = self.teacher is not None and not ensemble.has_custom_samples
            covariance = self.covariance if known else None
            return sampling.spectral_weights(ensemble, self.operator, self.labels, covariance)
        if init == "warm":
            return sampling.warm_weights(ensemble, self._seed, number, self.teacher)
        return sampling.draw_weights(ensemble, self._seed, number)

    def _view_for_plugins(self) -> Self:
        """With arrays that cannot be written to."""
        other, own = copy.copy(self), vars(self).items()
        vars(other).update(
            {k: return_checks.read_only(v) for k, v in own if isinstance(v, np.ndarray)}
        )
        return other

    @functools.cached_property
    def inputs(self) -> Array:
        """Only goe matrices get here: they are kept as triangles, in half the memory."""
        matrices = unfold(self._triangles)
        matrices.flags.writeable = False
        return matrices

    @property
    def n(self) -> int:
        return len(self.noise)

    @property
    def d(self) -> int:
        return self._ensemble.d

    @property
    def covariance(self) -> Array:
        return np.eye(self.d) if self._covariance is None else self._covariance.matrix

    @property
    def _is_isotropic(self) -> bool:
        return self._follows_law and self._covariance is None

    @property
    def _spread(self) -> Array:
        """How strongly its samples see each direction: by their law, or else as they are."""
        return self.covariance if self._follows_law else self.operator.spread()

    @property
    def starts(self) -> int:
        return self._ensemble.starts

    def start(self, number: int) -> "Instance":
        """The same data and teacher, with only that one of its starts. `weights` is start 0."""
        if not 0 <= number < self.starts:
            raise QsweepError(f"the starts are numbered from 0 to {self.starts - 1} (got {number})")
        single = copy.copy(self)
        single._ensemble = self._ensemble.model_copy(update={"starts": 1})
        if number:
            single.weights = self._start(number)
        return single

    def _operator(self, samples: Array) -> Sensing:
        operator = _operator_of(self._ensemble, samples, self._covariance)
        operator.held_out = self._held_out
        return operator

    @property
    def operator(self) -> Sensing:
        return self._operator(self._triangles if self._ensemble.operator.dense else self.inputs)

    def _fresh(self) -> Callable[[np.random.Generator, int], tuple[Sensing, Array]]:
        """A function that draws so many new samples of its law, with their labels."""
        ensemble = self._ensemble
        if self.noise.any() and not ensemble.label_noise:
            raise QsweepError(
                "online training draws fresh labels, so it needs a teacher, and either no "
                "noise or the label_noise of Instance.draw"
            )
        if ensemble.inputs_file:
            raise QsweepError("online training draws fresh inputs, and an inputs_file has none")
        sampler = sampling.fresh_sampler(ensemble, self._seed, self.n)

        def draw(stream: np.random.Generator, count: int) -> tuple[Sensing, Array]:
            samples = sampler(stream, count)
            if self._covariance is not None:
                samples = samples @ self._covariance.root
            operator = self._operator(samples)
            labels = operator.measure(self.teacher)
            if ensemble.label_noise:
                labels += ensemble.label_noise * stream.standard_normal(count)
            return operator, labels

        return draw

    def _resampled(self, stream: np.random.Generator, count: int) -> Self:
        """The same teacher and start, with new samples of its law."""
        other, (operator, labels) = copy.copy(self), self._fresh()(stream, count)
        vars(other).pop("inputs", None)
        other._keep(operator.inputs)
        other.noise = labels - operator.measure(self.teacher)
        return other

    def _with_zero_teacher(self) -> "Instance":
        """For labels alone, which are then all noise. Its E weighs A as the inputs do."""
        other = copy.copy(self)
        other._is_taught = False
        other.teacher, kind = np.zeros((self.d, self.d)), self._ensemble.operator
        if kind.takes_vectors and not kind.zero_mean and self.inputs.any():
            other._covariance = Covariance.of(self.inputs.T @ self.inputs / self.n)
            other.distribution = "gaussian"
            other._ensemble = self._ensemble.model_copy(update={"inputs": "gaussian"})
        return other

    @property
    def labels(self) -> Array:
        if self.teacher is None:
            return self.noise
        operator, factor = self.operator, thin_factor(self.teacher)
        if factor is None or not isinstance(operator, RankOne):
            return operator.measure(self.teacher) + self.noise
        return operator.predict(factor) + self.noise

    def train_loss(self, student: ArrayLike) -> float:
        """E_n of the d × d matrix `student`."""
        return _half_square(self.labels - self.operator.measure(self._student(student)))

    def population_loss(self, student: ArrayLike) -> float:
        """E of the d × d matrix `student`. With neither a teacher nor a test set, NaN."""
        return self._score(self._student(student))

    def _score(self, student: Array) -> float:
        if self.teacher is not None:
            return self.operator.population_loss(student - self.teacher)
        if self._test is None:
            return math.nan
        return _half_square(self._test[1] - self._operator(self._test[0]).measure(student))

    @property
    def _zero_student_loss(self) -> float:
        """The population loss of A = 0, or 0 with no teacher."""
        return 0.0 if self.teacher is None else self.operator.population_loss(self.teacher)

    def _needs_no_training(self, threshold: float) -> bool:
        """Whether A = 0 would count as recovered."""
        return self.teacher is not None and self._zero_student_loss < threshold

    def _student(self, student: ArrayLike) -> Array:
        return checked("student", student, self.d, self.d)

    def __repr__(self) -> str:
        return f"Instance(n={self.n}, d={self.d}, m={len(self.weights)})"


def _half_square(residuals: Array) -> float:
    return float(np.mean(residuals**2) / 2)
