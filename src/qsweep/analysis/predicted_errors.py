"""Theory's predictions of a group's error, for the columns `mse_bayes` and `mse_theory`.

The error is mse = ‖A − A*‖²/d, between the student A and the teacher A*. This module decides where
the formulas of `qsweep.theory.extensive` apply, and converts a group's settings to their units.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from qsweep._util.array_types import Array
from qsweep.engines.settings import Training
from qsweep.model import sampling
from qsweep.model.model_settings import Ensemble
from qsweep.model.sensing import CENTRED, GOE
from qsweep.theory import extensive

# A prediction is computed at about this many sample sizes at most, and interpolated between them.
# This and the next constant are heuristics that trade time against accuracy.
_MOST_POINTS = 100
# If the teacher's spectrum changes with the seed, a prediction is averaged over this many seeds.
_MOST_TEACHERS = 8
# Below this n/d, `spectrum_mse` can be off by half. docs/science/scaling.md has the measurements.
_LEAST_ALPHA = 10
# The theory takes the teacher's width m* to infinity with d. With fewer hidden units than this, and
# fewer than d/2, its error is far too low: at m* = 1 and α = 0.8 it gives half of the true Bayes
# error.
_MANY_UNITS = 10


def bayes_arguments(ensemble: Ensemble) -> dict[str, float] | None:
    """Return the keyword arguments of `extensive.bayes_mse` for this model, or None.

    The noise is rescaled to a teacher of scale 1. The result is None unless the teacher is the
    Gaussian one with many hidden units, the inputs are isotropic and Gaussian, and the noise is
    within the formula's range.
    """
    delta = ensemble.noise_per_d / ensemble.teacher_scale**2
    extensive_width = ensemble.m_star >= max(min(_MANY_UNITS, ensemble.d / 2), 2)
    if not (ensemble.wishart and ensemble.isotropic and extensive_width) or delta > 1e6:
        return None
    return {"kappa_star": ensemble.m_star / ensemble.d, "delta": delta}


def _ends_at_the_minimiser(ensemble: Ensemble, training: Training) -> bool:
    """Return whether training ends at the regularised minimiser that the theory describes.

    That needs centred or goe sensing of isotropic Gaussian inputs, the square loss on a fixed
    training set, and weight decay, without which the end depends on the start.
    """
    averaged = ensemble.starts > 1 and ensemble.width < ensemble.d  # a mean of unlike minima
    sensed = ensemble.isotropic and ensemble.sensing in (CENTRED, GOE)
    return (
        sensed
        and training.weight_decay > 0
        and not (averaged or training.online or not training.is_ordinary)
    )


def erm_arguments(ensemble: Ensemble, training: Training) -> dict[str, float] | None:
    """Return the keyword arguments of `extensive.erm_mse` for these settings, or None.

    The noise and the weight decay are rescaled to a teacher of scale 1. The result is None where
    that formula, for the error of the regularised minimiser as d → ∞, does not apply.
    """
    shared, decay = bayes_arguments(ensemble), training.weight_decay / ensemble.teacher_scale
    if not (shared and decay <= 1e6 and _ends_at_the_minimiser(ensemble, training)):
        return None
    return shared | {"weight_decay": decay, "kappa": ensemble.width / ensemble.d}


def _interpolated(function: Callable[[Array], Array | float], sizes: Array) -> Array:
    """Return `function` at the increasing `sizes`, interpolating if there are 100 or more."""
    if not len(sizes):
        return sizes
    nodes = np.union1d(sizes[:: 1 + len(sizes) // _MOST_POINTS], sizes[-1:])
    return np.interp(sizes, nodes, function(nodes))


def _asymptotic_errors(
    function: Callable[..., float], arguments: dict[str, float], ensemble: Ensemble, sizes: Array
) -> Array:
    """Return the errors that a d → ∞ formula predicts at the sample sizes `sizes`.

    `function` is called with n/d² and the keyword `arguments`. Its result, which is for a teacher
    of scale 1, is converted to the scale of the ensemble's teacher.
    """
    ratios = np.clip(sizes / ensemble.d**2, 1e-6, 1e6)
    return ensemble.teacher_scale**2 * _interpolated(
        functools.partial(function, **arguments), ratios
    )


def bayes_errors(ensemble: Ensemble, training: Training, sizes: Array) -> Array:
    """Return the Bayes-optimal mse at each of the increasing sample sizes `sizes`.

    This is the column `mse_bayes`. All entries are NaN if the theory does not apply.
    """
    arguments = bayes_arguments(ensemble)
    if arguments is None or training.online:
        return np.full(len(sizes), np.nan)
    return _asymptotic_errors(extensive.bayes_mse, arguments, ensemble, sizes)


@functools.lru_cache(maxsize=64)
def _spectra(ensemble: Ensemble, seeds: tuple[int, ...]) -> list[Array]:
    """Return the eigenvalues of the teacher that each of `seeds` draws.

    If the first two seeds give the same spectrum, only that one spectrum is returned.
    """
    drawn: list[Array] = []
    for seed in seeds:
        drawn.append(np.linalg.eigvalsh(sampling.draw_teacher(ensemble, seed)).astype(float))
        if len(drawn) == 2 and np.ptp(drawn, axis=0).max() <= 1e-9 * np.max(drawn):
            return drawn[:1]
    return drawn


def custom_spectra(ensemble: Ensemble, runs: pd.DataFrame) -> list[Array]:
    """Return the eigenvalues of a user's own teacher for the first few seeds, as stored in `runs`.

    Such a teacher comes from a plugin or a file, and cannot be drawn again during analysis. The
    list is empty for a built-in teacher.
    """
    if not ensemble.has_custom_teacher:
        return []
    first = runs.drop_duplicates("seed").nsmallest(_MOST_TEACHERS, "seed")
    return [np.array(spectrum).clip(0) for spectrum in first["teacher_spectrum"]]


def minimiser_errors(
    ensemble: Ensemble,
    training: Training,
    seeds: Sequence[int],
    sizes: Array,
    custom_spectra: Sequence[Array] = (),
) -> Array:
    """Return the predicted mse of the regularised minimiser at each sample size.

    This is the column `mse_theory`, and is NaN where no theory applies. The prediction is the limit
    d → ∞ for a Gaussian teacher of many units. For any other teacher it is computed at the model's
    own d, and averaged over the spectra of the first few seeds.

    Args:
        ensemble: The model's settings.
        training: The settings of training.
        seeds: The group's seeds, in increasing order.
        sizes: The sample sizes n, in increasing order.
        custom_spectra: The result of `custom_spectra`, which is needed for a user's own teacher.
    """
    if arguments := erm_arguments(ensemble, training):
        return _asymptotic_errors(extensive.erm_mse, arguments, ensemble, sizes)
    errors = np.full(len(sizes), np.nan)
    known = bool(custom_spectra) or not ensemble.has_custom_teacher
    exact = ensemble.sensing == GOE and ensemble.width >= ensemble.d
    valid = sizes >= (1 if exact else _LEAST_ALPHA * ensemble.d)
    if known and valid.any() and _ends_at_the_minimiser(ensemble, training):
        problem = training.weight_decay, ensemble.noise_per_d, ensemble.width
        first_seeds = tuple(seeds[:_MOST_TEACHERS])
        spectra = custom_spectra or _spectra(ensemble.model_copy(update={"m": None}), first_seeds)

        def mean(n: Array) -> Array:
            return np.array(
                [extensive.spectrum_mse(spectrum, n, *problem) for spectrum in spectra]
            ).mean(axis=0)

        errors[valid] = _interpolated(mean, sizes[valid])
    return errors
