"""One learning problem: data, a teacher and the student's starting point."""

import copy
import functools
import reprlib
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import ArrayLike

from qsweep.errors import QsweepError
from qsweep.machine import require_memory
from qsweep.model import precision, sampling
from qsweep.model.losses import Array
from qsweep.model.precision import Rank
from qsweep.model.sensing import GOE, OPERATORS, RANK_ONE, Sensing, to_sensing, unfold
from qsweep.model.settings import Distribution, Draw, Ensemble
from qsweep.plugins import load

_LARGEST_ENTRY = 1e30  # the losses are of eighth order in the entries and must not overflow


def _checked(name: str, values: ArrayLike, *shape: int | str) -> Array:
    """A float64 copy of `values`; a letter in `shape` stands for any size from 1 up."""
    try:
        if np.iscomplexobj(values):
            raise TypeError
        array = np.array(values, dtype=np.float64, order="C")
    except (TypeError, ValueError):
        raise QsweepError(f"{name} must be a rectangular array of real numbers") from None
    if array.ndim != len(shape) or any(
        size == 0 if isinstance(wanted, str) else size != wanted
        for size, wanted in zip(array.shape, shape, strict=True)
    ):
        wanted = " × ".join(map(str, shape))
        raise QsweepError(f"{name} must have shape {wanted} and not be empty, got {array.shape}")
    bad = np.argwhere(~(np.abs(array) <= _LARGEST_ENTRY))
    if len(bad):
        raise QsweepError(
            f"{name}{bad[0].tolist()} is {array[tuple(bad[0])]}: "
            f"entries must not be NaN, infinite or larger than {_LARGEST_ENTRY:g}"
        )
    return array


def _checked_teacher(values: ArrayLike, d: int) -> tuple[Array, Rank]:
    teacher = _checked("teacher", values, d, d)
    errors = precision.entry_errors(teacher, np.asarray(values).dtype)
    tolerance = 1e-10 * np.abs(teacher).max()
    if (np.abs(teacher - teacher.T) > tolerance + 2 * errors).any():
        raise QsweepError("teacher must be a symmetric matrix")
    teacher = (teacher + teacher.T) / 2
    spectrum, vectors = np.linalg.eigh(teacher)
    doubts = precision.eigenvalue_errors(vectors, errors)
    if (spectrum < -d * tolerance - doubts).any():
        raise QsweepError(
            "teacher must be positive semidefinite (PSD), but has the eigenvalue "
            f"{spectrum[0]:.3g}, which is more than the rounding of its entries explains"
        )
    return teacher, precision.judge_rank(spectrum, doubts)


def _checked_matrices(values: ArrayLike) -> Array:
    matrices = _checked("with goe sensing, inputs", values, "n", "d", "d")
    lopsided = matrices.shape[1] != matrices.shape[2]
    if lopsided or np.abs(matrices - matrices.mT).max() > 1e-6 * np.abs(matrices).max():
        raise QsweepError("with goe sensing, each input must be a symmetric matrix")
    return matrices


class Instance:
    """Inputs (n × d) labelled by a positive semidefinite teacher (d × d).

    `noise` (n) is added to the labels. `weights` (m × d) holds the student's initial hidden
    units, with A(0) = (1/m) Σ wwᵀ; left out, A(0) = I. `distribution` names the law of the
    inputs under which the population loss is taken. `sensing` is how a sample measures a matrix;
    with "goe", the inputs are symmetric matrices (n × d × d).
    """

    teacher: Array
    noise: Array
    weights: Array
    distribution: str
    sensing: str
    _rank: Rank | int  # the teacher's: as judged, or as drawn
    _triangles: Array  # with goe sensing, the inputs as its operator takes them
    _origin: tuple[Ensemble, int] | None = None  # with the seed, if it was drawn

    def __init__(
        self,
        inputs: ArrayLike,
        teacher: ArrayLike,
        *,
        noise: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        distribution: str = "gaussian",
        sensing: str = RANK_ONE,
    ) -> None:
        try:
            self.sensing = to_sensing(sensing)
        except ValueError as error:
            raise QsweepError(f"sensing {error} (got {reprlib.repr(sensing)})") from None
        if self.sensing == GOE:
            matrices = _checked_matrices(inputs)
            n, d, _ = matrices.shape
            self._triangles = np.ascontiguousarray(matrices[:, np.tri(d, dtype=bool)])
        else:
            self.inputs = _checked("inputs", inputs, "n", "d")
            n, d = self.inputs.shape
        self.teacher, self._rank = _checked_teacher(teacher, d)
        self.noise = np.zeros(n) if noise is None else _checked("noise", noise, n)
        self.weights = (
            np.sqrt(d) * np.eye(d) if weights is None else _checked("weights", weights, "m", d)
        )
        if not self.weights.any():
            raise QsweepError("weights are all zero, where the gradient vanishes")
        if not isinstance(distribution, str) or distribution not in get_args(Distribution):
            choices = ", ".join(get_args(Distribution))
            got = reprlib.repr(distribution)
            raise QsweepError(f"distribution must be one of {choices} (got {got})")
        if self.sensing == GOE and distribution != "gaussian":
            raise QsweepError("with goe sensing, the distribution must be gaussian")
        self.distribution = distribution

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
        self.sensing, self._origin = ensemble.sensing, (ensemble, seed)
        inputs = sampling.draw_inputs(ensemble, seed, n)
        setattr(self, "_triangles" if self.sensing == GOE else "inputs", inputs)
        self.teacher = sampling.draw_teacher(ensemble, seed)
        self.noise = sampling.draw_noise(ensemble, seed, n)
        self.weights = sampling.draw_weights(ensemble, seed)
        self.distribution, self._rank = ensemble.inputs, ensemble.rank
        return self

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
        return len(self.teacher)

    @property
    def starts(self) -> int:
        return self._origin[0].starts if self._origin else 1

    def start(self, number: int) -> "Instance":
        """The same data and teacher, with only that one of its starts. `weights` is start 0."""
        if not 0 <= number < self.starts:
            raise QsweepError(f"the starts are numbered from 0 to {self.starts - 1} (got {number})")
        single = copy.copy(self)
        single._origin = None
        if number and self._origin:
            single.weights = sampling.draw_weights(*self._origin, start=number)
        return single

    @property
    def operator(self) -> Sensing:
        samples = self._triangles if self.sensing == GOE else self.inputs
        return load(OPERATORS[self.sensing])(samples, self.distribution)

    @property
    def labels(self) -> Array:
        return self.operator.measure(self.teacher) + self.noise

    def train_loss(self, student: ArrayLike) -> float:
        """E_n of the d × d matrix `student`."""
        return float(
            np.mean((self.labels - self.operator.measure(self._student(student))) ** 2) / 2
        )

    def population_loss(self, student: ArrayLike) -> float:
        """E of the d × d matrix `student`."""
        return self.operator.population_loss(self._student(student) - self.teacher)

    def _student(self, student: ArrayLike) -> Array:
        return _checked("student", student, self.d, self.d)

    def __repr__(self) -> str:
        return f"Instance(n={self.n}, d={self.d}, m={len(self.weights)})"
