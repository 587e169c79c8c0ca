"""What the theory of extensive width says of a group's mse."""

from typing import Any

import numpy as np

from qsweep.engines.settings import Training
from qsweep.model.losses import Array
from qsweep.model.sensing import CENTRED, GOE
from qsweep.model.settings import Ensemble
from qsweep.theory import extensive

_MOST_POINTS = 100  # beyond which a curve is interpolated


def bayes_arguments(ensemble: Ensemble) -> dict[str, float] | None:
    """Those of `extensive.bayes_mse`, with the teacher's scale taken out, if it applies."""
    shaped = ensemble.spectrum is not None or ensemble.spectrum_exponent is not None
    shaped = shaped or bool(ensemble.covariance_exponent)
    delta = ensemble.noise_per_d / ensemble.teacher_scale**2
    if shaped or (ensemble.teacher, ensemble.inputs) != ("gaussian", "gaussian") or delta > 1e6:
        return None
    return {"kappa_star": ensemble.m_star / ensemble.d, "delta": delta}


def erm_arguments(ensemble: Ensemble, training: Training) -> dict[str, float] | None:
    """Likewise for `extensive.erm_mse`. Without weight decay, the end depends on the start."""
    shared, decay = bayes_arguments(ensemble), training.weight_decay / ensemble.teacher_scale
    if not (shared and 0 < decay <= 1e6 and ensemble.sensing in (CENTRED, GOE)):
        return None
    if ensemble.starts > 1 and ensemble.width < ensemble.d:  # a mean of different minima
        return None
    return shared | {"weight_decay": decay, "kappa": ensemble.width / ensemble.d}


def theory_errors(ensemble: Ensemble, training: Training, ratios: Array) -> dict[str, Any]:
    """`mse_bayes` and `mse_theory` at these rising values of n/d²."""
    ratios = np.clip(ratios, 1e-6, 1e6)
    some = ratios[:: 1 + len(ratios) // _MOST_POINTS]
    some = np.union1d(some, ratios[-1:])

    def curve(function: Any, arguments: dict[str, float] | None) -> Any:
        if arguments is None or training.online or not len(ratios):
            return np.nan
        return ensemble.teacher_scale**2 * np.interp(ratios, some, function(some, **arguments))

    return {
        "mse_bayes": curve(extensive.bayes_mse, bayes_arguments(ensemble)),
        "mse_theory": curve(extensive.erm_mse, erm_arguments(ensemble, training)),
    }
