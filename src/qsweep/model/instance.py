"""One learning problem: data, a teacher if there is one, and the student's starting point."""

import copy
import functools
import math
import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from qsweep.errors import InputLawWarning, QsweepError
from qsweep.machine import require_memory
from qsweep.model import sampling
from qsweep.model.arrays import checked, checked_psd, checked_samples
from qsweep.model.losses import Array
from qsweep.model.precision import Rank
from qsweep.model.sensing import GOE, OPERATORS, RANK_ONE, Covariance, Sensing, unfold
from qsweep.model.settings import Draw, Ensemble, Own
from qsweep.plugins import load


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


class Instance:
    """Inputs (n × d), labelled by a positive semidefinite `teacher` (d × d) or by `labels` (n).

    `sensing` is how a sample measures a matrix; with "goe", the inputs are symmetric matrices
    (n × d × d). `noise` (n) is added to a teacher's labels.

    The population loss is taken over inputs Σ^½·z, where Σ is the `covariance` and z follows the
    `distribution`. With no teacher, it is taken over `test_inputs` and `test_labels`.

    `weights` (m × d) holds the student's initial hidden units, with A(0) = (1/m) Σ wwᵀ. Or give
    `m` and `init`, as in a config. `seed` decides a Gaussian start, and an optimiser's batches.
    """

    teacher: Any  # an Array, or None
    noise: Array  # with no teacher, the whole label
    weights: Array
    distribution: str
    sensing: str
    _rank: Rank | int  # the teacher's: as judged, or as drawn
    _triangles: Array  # with goe sensing, the inputs as its operator takes them
    _covariance: Covariance | None = None
    _test: tuple[Array, Array] | None = None
    _ensemble: Ensemble  # what it was drawn from or, for a user's arrays, what is known of that
    _seed: int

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
        self._keep(samples)
        self._ensemble, n = own.ensemble(d), len(samples)
        if covariance is not None:
            if self.sensing == GOE:
                raise QsweepError("goe sensing has no input vectors to give a covariance")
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
        from qsweep.model import laws  # it imports SciPy, which planning a sweep must not

        if self.sensing == GOE:
            problem = laws.goe_misfit(samples)
        else:
            problem = laws.misfit(samples, self.distribution, self._covariance)
        if problem:
            law = GOE if self.sensing == GOE else self.distribution
            message = f"the population loss will be taken over {law} inputs, but {problem}"
            warnings.warn(message, InputLawWarning, stacklevel=3)

    @classmethod
    def draw(cls, d: int, m_star: int | str, n: int, seed: int = 0, **model: Any) -> Self:
        """The instance that a sweep trains on. `model` takes the config's `model` keys."""
        draw = Draw.parse({"n": n, "seed": seed})
        return cls._from(Ensemble.parse({"d": d, "m_star": m_star, **model}), draw.n, draw.seed)

    @classmethod
    def _from(cls, ensemble: Ensemble, n: int, seed: int) -> Self:
        units = ensemble.m_star + ensemble.width
        require_memory(8 * (n * ensemble.columns + units * ensemble.d), "the instance")
        self = cls.__new__(cls)  # drawn arrays need no checks
        self._ensemble, self._seed, self._rank = ensemble, seed, ensemble.rank
        self.sensing, self.distribution = ensemble.sensing, ensemble.inputs
        if ensemble.covariance_exponent:
            matrix = np.diag(sampling.variances(ensemble))
            self._covariance = Covariance(matrix, np.sqrt(matrix))
        self._keep(sampling.draw_inputs(ensemble, seed, n))
        self.teacher = sampling.draw_teacher(ensemble, seed)
        self.noise = sampling.draw_noise(ensemble, seed, n)
        self.weights = self._start()
        return self

    def _keep(self, samples: Array) -> None:
        setattr(self, "_triangles" if self.sensing == GOE else "inputs", samples)

    def _start(self) -> Array:
        if self._ensemble.init == "spectral":
            return sampling.spectral_weights(self._ensemble, self.operator, self.labels)
        return sampling.draw_weights(self._ensemble, self._seed)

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
    def starts(self) -> int:
        return self._ensemble.starts

    def start(self, number: int) -> "Instance":
        """The same data and teacher, with only that one of its starts. `weights` is start 0."""
        if not 0 <= number < self.starts:
            raise QsweepError(f"the starts are numbered from 0 to {self.starts - 1} (got {number})")
        single = copy.copy(self)
        single._ensemble = self._ensemble.model_copy(update={"starts": 1})
        if number:
            single.weights = sampling.draw_weights(self._ensemble, self._seed, start=number)
        return single

    def _operator(self, samples: Array) -> Sensing:
        return load(OPERATORS[self.sensing])(samples, self.distribution, self._covariance)

    @property
    def operator(self) -> Sensing:
        return self._operator(self._triangles if self.sensing == GOE else self.inputs)

    @property
    def labels(self) -> Array:
        if self.teacher is None:
            return self.noise
        return self.operator.measure(self.teacher) + self.noise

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

    def _student(self, student: ArrayLike) -> Array:
        return checked("student", student, self.d, self.d)

    def __repr__(self) -> str:
        return f"Instance(n={self.n}, d={self.d}, m={len(self.weights)})"


def _half_square(residuals: Array) -> float:
    return float(np.mean(residuals**2) / 2)
