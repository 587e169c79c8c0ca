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
from qsweep._util.cores_and_memory import require_memory
from qsweep._util.errors import InputLawWarning, QsweepError
from qsweep._util.settings_validation import lists_keys
from qsweep.model import array_checks, complex_field, sampling
from qsweep.model.array_checks import checked, checked_psd
from qsweep.model.complex_field import COMPLEX, REAL
from qsweep.model.low_rank import thin_factor
from qsweep.model.model_settings import ArraySettings, Draw, Ensemble, Model
from qsweep.model.plugin_samples import seeded
from qsweep.model.plugin_sensing import PluginSensing
from qsweep.model.population_losses import half_square
from qsweep.model.sensing import RANK_ONE, Covariance, HeldOut, RankOne, Sensing, unfold
from qsweep.model.teacher_rank import Rank
from qsweep.plugins import return_checks
from qsweep.plugins.plugin_registry import PluginUse


def _refuse_mixtures(**given: object) -> None:
    """Raise an error if the arguments given to `Instance` conflict, or a needed one is missing."""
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
    """Return the diagonal input covariance set by `covariance_exponent`, or None if that is 0."""
    if not ensemble.covariance_exponent:
        return None
    matrix = np.diag(sampling.variances(ensemble))
    return Covariance(matrix, np.sqrt(matrix))


def _operator_of(ensemble: Ensemble, samples: Array, covariance: Covariance | None) -> Sensing:
    """Return the sensing operator of the ensemble's kind, built-in or plugin, for these samples."""
    kind = ensemble.operator
    if kind is PluginSensing and isinstance(ensemble.sensing, PluginUse):
        return PluginSensing(samples, ensemble.sensing, ensemble.d)
    return kind(samples, str(ensemble.inputs), covariance)


# A cache of one entry. A seed's runs are consecutive, and often have the same held-out samples.
_last_held_out: dict[Ensemble, HeldOut] = {}


def _held_out(ensemble: Ensemble, samples: Array) -> HeldOut:
    """Return the `HeldOut` loss estimator for these samples, reusing the last one if they match."""
    last = _last_held_out.get(ensemble)
    if last is None or not np.array_equal(last.operator.inputs, samples):
        last = HeldOut(_operator_of(ensemble, samples, _covariance_of(ensemble)), ensemble.d)
        _last_held_out.clear()
    return _last_held_out.setdefault(ensemble, last)


class Instance:
    """One learning problem: the data, a teacher if there is one, and the student's initial weights.

    The constructor takes your own arrays. `Instance.draw` draws a random problem, as a sweep does.

    Args:
        inputs: n × d. With "goe" sensing, n symmetric matrices: n × d × d. If they are complex, a
            label is xᴴAx, the matrices are Hermitian, and the weights are complex.
        teacher: The positive semidefinite A*, d × d, which labels the inputs. Or give `labels`.
        noise: n values that are added to a teacher's labels. None adds nothing.
        weights: The student's initial hidden units, m × d, with A(0) = (1/m) Σ wwᵀ. If None,
            `m` and `init` decide them.
        distribution: "gaussian", "rademacher" or "sphere": the law of z, where the population
            loss is taken over inputs Σ^½·z.
        sensing: How a sample measures a matrix: "rank-one", "centred" or "goe".
        covariance: The inputs' covariance Σ, d × d. None stands for I.
        labels: n values, in place of a teacher.
        test_inputs: With no teacher, the inputs over which the population loss is taken.
        test_labels: The labels of `test_inputs`.
        m: The student's width. None stands for d.
        init: How the initial weights are chosen, as in a config. None stands for "identity".
        seed: Decides a Gaussian start, and an optimiser's batches.
    """

    teacher: Any  # the d × d matrix A*, or None if there are only labels
    noise: Array  # the noise on each measurement; with no teacher, the whole label
    weights: Array
    distribution: str
    sensing: str
    _rank: Rank | int  # the teacher's numerical rank, or an int if its rank is known
    _triangles: Array  # with goe sensing, the lower triangle of each input matrix, as a row
    _covariance: Covariance | None = None
    _held_out: HeldOut | None = None
    _test: tuple[Array, Array] | None = None
    _ensemble: Ensemble  # the model's settings; for a user's arrays, only those that are known
    _seed: int
    _has_teacher = True  # False if a zero teacher stands in for a missing one
    _is_drawn = False
    _follows_law = False  # whether the samples were drawn from a built-in distribution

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
        settings = ArraySettings.parse(
            {"distribution": distribution, "sensing": sensing, "seed": seed, "m": m}
            | {"init": init or "identity"}
            | {"field": COMPLEX if complex_field.is_complex(inputs) else REAL}
        )
        self.sensing, self.distribution, self._seed = (
            settings.sensing,
            settings.distribution,
            settings.seed,
        )
        checks: Any = complex_field if settings.field == COMPLEX else array_checks
        samples, d = checks.checked_samples("inputs", inputs, self.sensing, "d")
        self._ensemble, n = settings.ensemble(d), len(samples)
        self._keep(samples)
        if covariance is not None:
            if not self._ensemble.operator.takes_vectors:
                raise QsweepError(
                    f"{self.sensing} sensing has no input vectors to give a covariance"
                )
            self._covariance = Covariance.of(checks.checked_psd("covariance", covariance, d)[0])
            if not self._covariance.root.any():
                raise QsweepError("covariance must not be zero")
        if labels is not None:
            self.teacher, self.noise = None, checked("labels", labels, n)
        elif teacher is not None:
            self.teacher, self._rank = checks.checked_psd("teacher", teacher, d)
            self.noise = np.zeros(n) if noise is None else checked("noise", noise, n)
        if test_inputs is not None and test_labels is not None:
            held_out = checks.checked_samples("test_inputs", test_inputs, self.sensing, d)[0]
            self._test = held_out, checked("test_labels", test_labels, len(held_out))
        self.weights = (
            self._start() if weights is None else checks.checked("weights", weights, "m", d)
        )
        if not self.weights.any():
            raise QsweepError("weights are all zero, where the gradient vanishes")
        if teacher is not None:
            self._check_law(samples)

    def _check_law(self, samples: Array) -> None:
        """Warn if a user's samples clearly do not follow their declared distribution."""
        from qsweep.model import (
            input_law_checks,  # imported late: planning a sweep must not load SciPy
        )

        if self._ensemble.operator.dense:
            law, problem = self.sensing, input_law_checks.goe_misfit(samples)
        elif self.field == COMPLEX:
            law, rows = f"complex {self.distribution}", complex_field.real_inputs(samples)
            covariance = complex_field.real_covariance(self._covariance)
            problem = input_law_checks.misfit(rows, self.distribution, covariance)
        else:
            law = self.distribution
            problem = input_law_checks.misfit(samples, self.distribution, self._covariance)
        if problem:
            message = f"the population loss will be taken over {law} inputs, but {problem}"
            warnings.warn(message, InputLawWarning, stacklevel=3)

    @classmethod
    @lists_keys(Model)
    def draw(cls, d: int, m_star: int | str, n: int, seed: int = 0, **model: object) -> Self:
        """Draw a random teacher, data and initial weights, exactly as a sweep does for this seed.

        Args:
            d: The inputs' dimension.
            m_star: The teacher's width, or a share of d like "0.5d".
            n: The number of samples. They are the first n of the seed's stream.
            seed: Decides the teacher, the data, the start and the batches.
            **model: The config's `model` keys, as below. They may name your own plugins, whose
                keys then go here too.
        """
        draw = Draw.parse({"n": n, "seed": seed})
        return cls._from(Ensemble.parse({"d": d, "m_star": m_star, **model}), draw.n, draw.seed)

    @classmethod
    def _from(cls, ensemble: Ensemble, n: int, seed: int) -> Self:
        """Draw the instance with n samples for this seed, from already validated settings."""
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
        shape = self.operator.shape if isinstance(ensemble.sensing, PluginUse) else ()
        self.noise = sampling.draw_noise(ensemble, seed, n, *shape)
        self.weights = self._start()
        return self

    def _leading(self, n: int) -> Self:
        """Return this drawn instance cut to its first n samples, sharing their memory.

        The initial weights are computed again, since they may depend on the data.
        """
        other = copy.copy(self)
        vars(other).pop("inputs", None)
        other._keep(self.operator.inputs[:n])
        other.noise = self.noise[:n]
        other.weights = self.weights if n == self.n else other._start()
        return other

    def _weighted(self, weights: Array) -> Self:
        """Return a copy in which sample k's square loss counts `weights[k]` times.

        Each sample's sensing matrix M and its label are multiplied by the root of its weight.
        """
        other, samples, degree = copy.copy(self), self.operator.inputs, self.operator.degree
        assert degree is not None
        vars(other).pop("inputs", None)
        other._keep(samples * (weights ** (0.5 / degree))[:, None])
        other.noise = self.noise * np.sqrt(weights)
        return other

    def _keep(self, samples: Array) -> None:
        """Store the samples in `inputs` or, with goe sensing, in `_triangles`."""
        setattr(self, "_triangles" if self._ensemble.operator.dense else "inputs", samples)

    def _start(self, number: int = 0) -> Array:
        """Return the m × d initial hidden units that `init` gives for this numbered start."""
        ensemble, init = self._ensemble, self._ensemble.init
        if isinstance(init, PluginUse):

            def draw(rng: np.random.Generator) -> Array:
                returned = init.call(rng, self._view_for_plugins(), ensemble.width)
                check = complex_field.returned if self.field == COMPLEX else return_checks.finite
                return check(init, returned, "m × d hidden units", (ensemble.width, self.d))

            stream = functools.partial(sampling.start_stream, ensemble, self._seed, number)
            if not (units := seeded(init, draw, stream)).any():
                raise init.fault("returned only zeros, where the gradient vanishes")
            return math.sqrt(ensemble.init_scale) * units
        if init in ("spectral", "optimal-spectral"):
            law_is_known = self.teacher is not None and not ensemble.has_custom_samples
            covariance = self.covariance if law_is_known else None
            return sampling.spectral_weights(ensemble, self.operator, self.labels, covariance)
        if init == "warm":
            return sampling.warm_weights(ensemble, self._seed, number, self.teacher)
        return sampling.draw_weights(ensemble, self._seed, number)

    def _view_for_plugins(self) -> Self:
        """Return a shallow copy whose arrays are read-only, to be passed to a plugin."""
        other, attributes = copy.copy(self), vars(self).items()
        vars(other).update(
            {k: return_checks.read_only(v) for k, v in attributes if isinstance(v, np.ndarray)}
        )
        return other

    @functools.cached_property
    def inputs(self) -> Array:
        """The inputs: n × d or, with goe sensing, n × d × d.

        Only goe sensing runs this code, which unfolds the matrices from the lower triangles that
        are stored to save memory. Any other sensing sets `inputs` as a plain attribute.
        """
        matrices = unfold(self._triangles)
        matrices.flags.writeable = False
        return matrices

    @property
    def n(self) -> int:
        """The number of training samples."""
        return len(self.noise)

    @property
    def d(self) -> int:
        """The dimension of the inputs."""
        return self._ensemble.d

    @property
    def field(self) -> str:
        """Whether the inputs and the weights are "real" or "complex"."""
        return self._ensemble.field

    @property
    def covariance(self) -> Array:
        """The d × d covariance Σ of the inputs' distribution, which is I unless another was set."""
        return np.eye(self.d) if self._covariance is None else self._covariance.matrix

    @property
    def _is_isotropic(self) -> bool:
        """Whether the samples were drawn from a built-in distribution with the covariance I."""
        return self._follows_law and self._covariance is None

    @property
    def _spread(self) -> Array:
        """A d × d matrix of how strongly the samples measure each direction.

        It is the covariance of a built-in distribution, and otherwise an estimate from the samples.
        """
        return self.covariance if self._follows_law else self.operator.spread()

    @property
    def starts(self) -> int:
        """The number of random initialisations that are trained on these data."""
        return self._ensemble.starts

    def start(self, number: int) -> "Instance":
        """Return an instance with the same data and teacher, and only the start with this number.

        A start is one set of initial weights. They are numbered from 0, and `weights` is start 0.
        """
        if not 0 <= number < self.starts:
            raise QsweepError(f"the starts are numbered from 0 to {self.starts - 1} (got {number})")
        single = copy.copy(self)
        single._ensemble = self._ensemble.model_copy(update={"starts": 1})
        if number:
            single.weights = self._start(number)
        return single

    def _operator(self, samples: Array) -> Sensing:
        """Return the sensing operator for any samples, with this instance's population loss."""
        operator = _operator_of(self._ensemble, samples, self._covariance)
        operator.held_out = self._held_out
        return operator

    @property
    def operator(self) -> Sensing:
        """The training samples' sensing operator, which maps a matrix to its n predictions."""
        return self._operator(self._triangles if self._ensemble.operator.dense else self.inputs)

    def _fresh(self) -> Callable[[np.random.Generator, int], tuple[Sensing, Array]]:
        """Return a function that draws new samples from this instance's distribution.

        The function takes a generator and a count, and returns the new samples' sensing operator
        and the teacher's measurements, with any noise. The sensing's link turns those into labels.
        """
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
            scores = operator.measure(self.teacher)
            if ensemble.label_noise:
                scores += ensemble.label_noise * stream.standard_normal(scores.shape)
            return operator, scores

        return draw

    def _resampled(self, stream: np.random.Generator, count: int) -> Self:
        """Return a copy with the same teacher and start, and `count` new samples from `stream`."""
        other, (operator, scores) = copy.copy(self), self._fresh()(stream, count)
        vars(other).pop("inputs", None)
        other._keep(operator.inputs)
        other.noise = scores - operator.measure(self.teacher)
        return other

    def _with_zero_teacher(self) -> "Instance":
        """Return a copy of an instance that has only labels, with A* = 0 and the labels as noise.

        Solvers that need a teacher can then train on it. With rank-one sensing, the copy's
        population loss is taken over Gaussian inputs with the same second moment as the data.
        """
        other = copy.copy(self)
        other._has_teacher = False
        other.teacher, kind = np.zeros((self.d, self.d)), self._ensemble.operator
        if kind.takes_vectors and not kind.zero_mean and self.inputs.any():
            other._covariance = Covariance.of(self.operator.spread())
            other.distribution = "gaussian"
            other._ensemble = self._ensemble.model_copy(update={"inputs": "gaussian"})
        return other

    @property
    def labels(self) -> Array:
        """The n training labels: the teacher's outputs plus noise, or those that were given."""
        return self.operator.link(self._scores)

    @property
    def _scores(self) -> Array:
        """The teacher's measurements plus noise, which are the labels unless there is a link."""
        if self.teacher is None:
            return self.noise
        operator = self.operator
        takes_weights = isinstance(operator, RankOne) or operator.on_weights
        factor = thin_factor(self.teacher) if takes_weights else None
        if factor is None or not len(factor):
            return operator.measure(self.teacher) + self.noise
        return operator.predict(factor) + self.noise

    def train_loss(self, student: ArrayLike) -> float:
        """Return the training loss E_n of a d × d matrix `student`: half its mean squared error."""
        operator = self.operator
        return half_square(self.labels - operator.link(operator.measure(self._student(student))))

    def population_loss(self, student: ArrayLike) -> float:
        """Return the population loss E of a d × d matrix `student`.

        E is half the mean squared error on fresh samples, without label noise. With no teacher it
        is taken on the test set, and with no test set either it is NaN.
        """
        return self._score(self._student(student))

    def _score(self, student: Array) -> float:
        """Return the population loss of a student matrix, without validating the matrix."""
        if self.teacher is not None:
            return self.operator.score(student, self.teacher)
        if self._test is None:
            return math.nan
        return half_square(self._test[1] - self._operator(self._test[0]).measure(student))

    @property
    def _zero_student_loss(self) -> float:
        """The population loss of the student A = 0, or 0 if there is no teacher."""
        if self.teacher is None:
            return 0.0
        operator = self.operator
        if operator.on_weights and not operator.has_link:
            factor = thin_factor(self.teacher)
            if factor is not None and len(factor):
                return operator.product_loss(factor, factor)
        return operator.score(self.teacher, np.zeros(self.teacher.shape))

    def _needs_no_training(self, threshold: float) -> bool:
        """Return whether the student A = 0 already has a population loss below `threshold`."""
        return self.teacher is not None and self._zero_student_loss < threshold

    def _student(self, student: ArrayLike) -> Array:
        """Return a user's student as a checked d × d float64 array."""
        check = complex_field.checked if self.field == COMPLEX else checked
        return check("student", student, self.d, self.d)

    def __repr__(self) -> str:
        return f"Instance(n={self.n}, d={self.d}, m={len(self.weights)})"
