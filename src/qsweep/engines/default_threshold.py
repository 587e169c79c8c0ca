"""The default threshold on the population loss, which follows the size of the teacher.

A teacher's size is measured by the population loss of the student A = 0. Teachers of an ordinary
size all get the paper's threshold. Any other teacher gets the threshold that asks for the same
relative error as the paper's threshold asks of the Gaussian teacher.
"""

import contextlib
import functools
import statistics

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.errors import PluginError
from qsweep.engines.settings import PAPER_THRESHOLD, Training
from qsweep.model import sampling
from qsweep.model.instance import Instance
from qsweep.model.model_settings import Ensemble

# The ordinary sizes. They include the orthonormal teacher, whose size can be as low as 1, and
# the Gaussian one, whose size is up to 1.5·d². Up to the largest, the paper's threshold
# is stricter than it need be, but far above rounding.
_SMALLEST, _LARGEST_OVER_D2 = 0.1, 1e5
# A user's teacher is measured on this many seeds, or on one at a larger d, where draws are costly.
_SEEDS, _SEVERAL_SEEDS_TO = 5, 512


def _gaussian_moments(ensemble: Ensemble) -> tuple[float, float]:
    """The means of tr A*² and of (tr A*)² for the Gaussian teacher."""
    d, m_star = ensemble.d, ensemble.m_star
    return d + d * (d + 1) / m_star, d * d + 2 * d / m_star


def _size(ensemble: Ensemble, squares: float, squared_trace: float) -> float:
    """The size of a teacher with this tr A*² and this (tr A*)², under Gaussian inputs."""
    return squares if ensemble.operator.zero_mean else squares + squared_trace / 2


def size_of_spectrum(ensemble: Ensemble, eigenvalues: Array) -> float:
    """The size of a teacher with these eigenvalues, under Gaussian inputs.

    Args:
        ensemble: The model, for its sensing.
        eigenvalues: Those of A*.
    """
    return _size(ensemble, float(np.sum(eigenvalues**2)), float(eigenvalues.sum()) ** 2)


def expected_size(ensemble: Ensemble) -> float:
    """The mean size of a built-in teacher, which needs no draw.

    Args:
        ensemble: A model with no teacher of the user's.
    """
    squares, squared_trace = _gaussian_moments(ensemble)
    if (eigenvalues := sampling.teacher_eigenvalues(ensemble)) is not None:
        squares, squared_trace = float(np.sum(eigenvalues**2)), float(eigenvalues.sum()) ** 2
    normalising = ensemble.d / squares if ensemble.teacher_norm == "frobenius" else 1.0
    return ensemble.teacher_scale**2 * normalising * _size(ensemble, squares, squared_trace)


@functools.lru_cache(maxsize=256)
def _measured_size(ensemble: Ensemble) -> float:
    """The median size over the first seeds, or 0 if a user's piece fails on all of them."""
    sizes = []
    for seed in range(_SEEDS if ensemble.d <= _SEVERAL_SEEDS_TO else 1):
        with contextlib.suppress(PluginError):  # the runs of that seed will report it
            sizes.append(Instance._from(ensemble, 1, seed)._zero_student_loss)
    return statistics.median(sizes or [0.0])


def _threshold(ensemble: Ensemble, size: float) -> float:
    if not size or _SMALLEST <= size <= _LARGEST_OVER_D2 * ensemble.d**2:
        return PAPER_THRESHOLD
    ratio = size / _size(ensemble, *_gaussian_moments(ensemble))
    return float(f"{PAPER_THRESHOLD * ratio:.1e}")  # the store knows runs by these two digits


def default_threshold(ensemble: Ensemble) -> float:
    """The threshold that all seeds of a model share. A user's pieces must be loaded.

    Args:
        ensemble: The model.
    """
    if not (ensemble.has_custom_teacher or ensemble.has_custom_samples):
        return _threshold(ensemble, expected_size(ensemble))
    without_student = ensemble.model_copy(update={"init": "identity", "m": 1, "starts": 1})
    return _threshold(ensemble, _measured_size(without_student))


def with_threshold(training: Training, problem: Ensemble | Instance) -> Training:
    """The training settings with the default threshold worked out, if they give no threshold.

    Args:
        training: The settings.
        problem: The model, or one instance. A drawn instance gets the threshold of its model.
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
