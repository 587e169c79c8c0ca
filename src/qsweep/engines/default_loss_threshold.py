"""The default threshold on the population loss, below which a run has recovered the teacher.

The threshold follows the "size" of the teacher A*, which is the population loss of the student A =
0. Teachers of an ordinary size all get the paper's threshold, 10⁻⁵. Any other teacher gets the
threshold that asks for the same relative error as the paper's threshold asks of the Gaussian
teacher. See "The default threshold" in docs/science/model.md.
"""

import contextlib
import functools
import statistics

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.errors import PluginError
from qsweep.engines.settings import PAPER_THRESHOLD, Training
from qsweep.model import sampling
from qsweep.model.complex_field import COMPLEX
from qsweep.model.instance import Instance
from qsweep.model.model_settings import Ensemble

# A teacher's size is ordinary from _SMALLEST to _LARGEST_OVER_D2·d². That range includes the
# orthonormal teacher, whose size can be as low as 1, and the Gaussian teacher, whose size is up to
# 1.5·d². At the top of the range, the paper's threshold is stricter than it need be, but still far
# above rounding error.
_SMALLEST, _LARGEST_OVER_D2 = 0.1, 1e5
# Where no formula gives the teacher's size, it is measured on _SEEDS seeds, or on one seed if d is
# above _SEVERAL_SEEDS_TO. Both are heuristics: more seeds give a steadier median, and cost draws.
_SEEDS, _SEVERAL_SEEDS_TO = 5, 512


def _gaussian_moments(ensemble: Ensemble) -> tuple[float, float]:
    """Return the expected values of tr(A*²) and of (tr A*)² for the Gaussian teacher A*."""
    d, m_star = ensemble.d, ensemble.m_star
    if ensemble.field == COMPLEX:
        return d + d * d / m_star, d * d + d / m_star
    return d + d * (d + 1) / m_star, d * d + 2 * d / m_star


def _size(ensemble: Ensemble, squares: float, squared_trace: float) -> float:
    """Return the population loss of the student A = 0 under Gaussian inputs.

    The teacher A* enters through `squares`, which is tr(A*²), and `squared_trace`, which is (tr
    A*)².
    """
    if ensemble.field == COMPLEX:
        return (squares + squared_trace) / 2
    return squares if ensemble.operator.zero_mean else squares + squared_trace / 2


def size_of_spectrum(ensemble: Ensemble, eigenvalues: Array) -> float:
    """Return the population loss of the student A = 0, for a teacher with these eigenvalues.

    Args:
        ensemble: The model, for its sensing. The inputs are taken to be Gaussian.
        eigenvalues: The eigenvalues of the teacher A*.
    """
    return _size(ensemble, float(np.sum(eigenvalues**2)), float(eigenvalues.sum()) ** 2)


def expected_size(ensemble: Ensemble) -> float:
    """Return the mean population loss of the student A = 0, for a built-in teacher.

    The result comes from a formula for Gaussian inputs, so no teacher is drawn.

    Args:
        ensemble: A model whose teacher is not the user's own.
    """
    squares, squared_trace = _gaussian_moments(ensemble)
    if (eigenvalues := sampling.teacher_eigenvalues(ensemble)) is not None:
        squares, squared_trace = float(np.sum(eigenvalues**2)), float(eigenvalues.sum()) ** 2
    normalising = ensemble.d / squares if ensemble.teacher_norm == "frobenius" else 1.0
    return ensemble.teacher_scale**2 * normalising * _size(ensemble, squares, squared_trace)


def _measured_size(ensemble: Ensemble) -> float:
    """Return the median population loss of the student A = 0, over the model's first few seeds.

    Seeds on which a plugin fails are left out. The result is 0 if a plugin fails on all of them.
    """
    sizes = []
    for seed in range(_SEEDS if ensemble.d <= _SEVERAL_SEEDS_TO else 1):
        with contextlib.suppress(PluginError):  # the runs of that seed will report the error
            sizes.append(Instance._from(ensemble, 1, seed)._zero_student_loss)
    return statistics.median(sizes or [0.0])


def _threshold(ensemble: Ensemble, size: float) -> float:
    """Return the default threshold for a teacher against which A = 0 has the loss `size`.

    That is the paper's threshold if the size is ordinary or 0. Otherwise the paper's threshold is
    multiplied by the ratio of `size` to the Gaussian teacher's mean size.
    """
    if not size or _SMALLEST <= size <= _LARGEST_OVER_D2 * ensemble.d**2:
        return PAPER_THRESHOLD
    ratio = size / _size(ensemble, *_gaussian_moments(ensemble))
    # Round to two digits, since the threshold is part of a run's identity in the store.
    return float(f"{PAPER_THRESHOLD * ratio:.1e}")


@functools.lru_cache(maxsize=256)
def default_threshold(ensemble: Ensemble) -> float:
    """Return the default threshold on the population loss, which all seeds of a model share.

    Args:
        ensemble: The model. Any plugins that it names must be loaded.
    """
    if not (ensemble.has_custom_teacher or ensemble.has_custom_samples):
        return _threshold(ensemble, expected_size(ensemble))
    without_student = ensemble.model_copy(update={"init": "identity", "m": 1, "starts": 1})
    return _threshold(ensemble, _measured_size(without_student))


def with_threshold(training: Training, problem: Ensemble | Instance) -> Training:
    """Return the training settings, with the default threshold filled in if the user gave none.

    Args:
        training: The training settings.
        problem: The model, or one instance. A drawn instance gets the threshold of its model, and
            an instance of the user's own arrays gets the threshold for its own teacher.
    """
    if "threshold" in training.model_fields_set:
        return training
    if isinstance(problem, Ensemble):
        threshold = default_threshold(problem)
    elif problem._is_drawn:
        threshold = default_threshold(problem._ensemble)
    else:
        threshold = _threshold(problem._ensemble, problem._zero_student_loss)
    if threshold == training.threshold:
        return training
    values = dict(training) | {"threshold": threshold}
    return training.model_construct(training.model_fields_set, **values)
