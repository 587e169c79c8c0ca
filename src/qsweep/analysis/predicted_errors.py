"""What the theory of extensive width says of a group's mse."""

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

_MOST_POINTS = 100  # beyond which a curve is interpolated
_MOST_TEACHERS = 8  # of those whose spectrum changes with the seed
_LEAST_ALPHA = 10  # below which `spectrum_mse` can be off by half
# The theory takes m* to infinity with d. With fewer units than this, and fewer than d/2, it is far
# too low: at m* = 1 and α = 0.8 it gives half of the true Bayes error.
_MANY_UNITS = 10


def bayes_arguments(ensemble: Ensemble) -> dict[str, float] | None:
    """Those of `extensive.bayes_mse`, with the teacher's scale taken out, if it applies."""
    delta = ensemble.noise_per_d / ensemble.teacher_scale**2
    extensive_width = ensemble.m_star >= max(min(_MANY_UNITS, ensemble.d / 2), 2)
    if not (ensemble.wishart and ensemble.isotropic and extensive_width) or delta > 1e6:
        return None
    return {"kappa_star": ensemble.m_star / ensemble.d, "delta": delta}


def _ends_at_the_minimiser(ensemble: Ensemble, training: Training) -> bool:
    """Of the problem that the theory is for. Without weight decay, the end depends on the start."""
    averaged = ensemble.starts > 1 and ensemble.width < ensemble.d  # over different minima
    sensed = ensemble.isotropic and ensemble.sensing in (CENTRED, GOE)
    return (
        sensed
        and training.weight_decay > 0
        and not (averaged or training.online or not training.is_ordinary)
    )


def erm_arguments(ensemble: Ensemble, training: Training) -> dict[str, float] | None:
    """Likewise for `extensive.erm_mse`."""
    shared, decay = bayes_arguments(ensemble), training.weight_decay / ensemble.teacher_scale
    if not (shared and decay <= 1e6 and _ends_at_the_minimiser(ensemble, training)):
        return None
    return shared | {"weight_decay": decay, "kappa": ensemble.width / ensemble.d}


def _curve(function: Callable[[Array], Array | float], sizes: Array) -> Array:
    if not len(sizes):
        return sizes
    some = np.union1d(sizes[:: 1 + len(sizes) // _MOST_POINTS], sizes[-1:])
    return np.interp(sizes, some, function(some))


def _as_d_grows(
    function: Callable[..., float], arguments: dict[str, float], ensemble: Ensemble, sizes: Array
) -> Array:
    ratios = np.clip(sizes / ensemble.d**2, 1e-6, 1e6)
    return ensemble.teacher_scale**2 * _curve(functools.partial(function, **arguments), ratios)


def bayes_errors(ensemble: Ensemble, training: Training, sizes: Array) -> Array:
    """`mse_bayes` at these rising n, and NaN where it does not apply."""
    arguments = bayes_arguments(ensemble)
    if arguments is None or training.online:
        return np.full(len(sizes), np.nan)
    return _as_d_grows(extensive.bayes_mse, arguments, ensemble, sizes)


@functools.lru_cache(maxsize=64)
def _spectra(ensemble: Ensemble, seeds: tuple[int, ...]) -> list[Array]:
    """Those of the first seeds' teachers, or one if the seed does not change it."""
    drawn: list[Array] = []
    for seed in seeds:
        drawn.append(np.linalg.eigvalsh(sampling.draw_teacher(ensemble, seed)).astype(float))
        if len(drawn) == 2 and np.ptp(drawn, axis=0).max() <= 1e-9 * np.max(drawn):
            return drawn[:1]
    return drawn


def own_spectra(ensemble: Ensemble, runs: pd.DataFrame) -> list[Array]:
    """Those of the first seeds' teachers, if they are the user's and so cannot be drawn here."""
    if not ensemble.has_custom_teacher:
        return []
    first = runs.drop_duplicates("seed").nsmallest(_MOST_TEACHERS, "seed")
    return [np.array(spectrum).clip(0) for spectrum in first["teacher_spectrum"]]


def minimiser_errors(
    ensemble: Ensemble,
    training: Training,
    seeds: Sequence[int],
    sizes: Array,
    own: Sequence[Array] = (),
) -> Array:
    """`mse_theory` likewise: as d → ∞ for the Gaussian teacher, and else at this d."""
    if arguments := erm_arguments(ensemble, training):
        return _as_d_grows(extensive.erm_mse, arguments, ensemble, sizes)
    errors = np.full(len(sizes), np.nan)
    known = bool(own) or not ensemble.has_custom_teacher
    exact = ensemble.sensing == GOE and ensemble.width >= ensemble.d
    sound = sizes >= (1 if exact else _LEAST_ALPHA * ensemble.d)
    if known and sound.any() and _ends_at_the_minimiser(ensemble, training):
        problem = training.weight_decay, ensemble.noise_per_d, ensemble.width
        first = tuple(seeds[:_MOST_TEACHERS])
        spectra = own or _spectra(ensemble.model_copy(update={"m": None}), first)

        def mean(n: Array) -> Array:
            return np.array([extensive.spectrum_mse(x, n, *problem) for x in spectra]).mean(axis=0)

        errors[sound] = _curve(mean, sizes[sound])
    return errors
