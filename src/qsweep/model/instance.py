"""One learning problem: data, a teacher and the student's starting point."""

import reprlib
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import ArrayLike

from qsweep.errors import QsweepError
from qsweep.machine import require_memory
from qsweep.model import precision, sampling
from qsweep.model.losses import Array
from qsweep.model.precision import Rank
from qsweep.model.sensing import RANK_ONE, Sensing, operator
from qsweep.model.settings import Distribution, Draw, Ensemble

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


class Instance:
    """Inputs (n × d) labelled by a positive semidefinite teacher (d × d).

    `noise` (n) is added to the labels. `weights` (m × d) holds the student's initial hidden
    units, with A(0) = (1/m) Σ wwᵀ; left out, A(0) = I. `distribution` names the law of the
    inputs under which the population loss is taken. `sensing` is how a sample measures a matrix.
    """

    inputs: Array
    teacher: Array
    noise: Array
    weights: Array
    distribution: str
    sensing: str = RANK_ONE
    _rank: Rank | int  # the teacher's: as judged, or as drawn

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
        self.distribution = distribution
        operator(sensing)
        self.sensing = sensing

    @classmethod
    def draw(cls, d: int, m_star: int | str, n: int, seed: int = 0, **model: Any) -> Self:
        """The instance that a sweep trains on. `model` takes the config's `model` keys."""
        draw = Draw.parse({"n": n, "seed": seed})
        return cls._from(Ensemble.parse({"d": d, "m_star": m_star, **model}), draw.n, draw.seed)

    @classmethod
    def _from(cls, ensemble: Ensemble, n: int, seed: int) -> Self:
        require_memory(8 * (n + ensemble.m_star + ensemble.width) * ensemble.d, "the instance")
        self = cls.__new__(cls)  # drawn arrays need no checks
        self.inputs = sampling.draw_inputs(ensemble, seed, n)
        self.teacher = sampling.draw_teacher(ensemble, seed)
        self.noise = sampling.draw_noise(ensemble, seed, n)
        self.weights = sampling.draw_weights(ensemble, seed)
        self.distribution, self._rank = ensemble.inputs, ensemble.rank
        return self

    @property
    def n(self) -> int:
        return self.inputs.shape[0]

    @property
    def d(self) -> int:
        return self.inputs.shape[1]

    @property
    def operator(self) -> Sensing:
        return operator(self.sensing)(self.inputs, self.distribution)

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
