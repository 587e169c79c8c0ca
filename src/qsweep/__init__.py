"""Sample-complexity thresholds of shallow networks with quadratic activations."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qsweep.analysis.fit import ThresholdFit, fit_threshold
    from qsweep.analysis.limit import LimitFit, fit_limit
    from qsweep.engines.train import Run, train, train_many
    from qsweep.errors import LearningRateWarning, QsweepError
    from qsweep.model.instance import Instance
    from qsweep.theory.boundary import unique_threshold
    from qsweep.theory.certificate import Certificate, certify

__version__ = "0.1.0"
__all__ = [
    "Certificate",
    "Instance",
    "LearningRateWarning",
    "LimitFit",
    "QsweepError",
    "Run",
    "ThresholdFit",
    "certify",
    "fit_limit",
    "fit_threshold",
    "train",
    "train_many",
    "unique_threshold",
]

# Names load on first use, so that planning a sweep imports neither numba nor statsmodels.
_HOMES = {
    "Certificate": "theory.certificate",
    "Instance": "model.instance",
    "LearningRateWarning": "errors",
    "QsweepError": "errors",
    "Run": "engines.train",
    "ThresholdFit": "analysis.fit",
    "certify": "theory.certificate",
    "fit_threshold": "analysis.fit",
    "LimitFit": "analysis.limit",
    "fit_limit": "analysis.limit",
    "unique_threshold": "theory.boundary",
    "train": "engines.train",
    "train_many": "engines.train",
}


def __getattr__(name: str) -> Any:
    if name == "theory":
        return import_module("qsweep.theory")
    if name not in _HOMES:
        raise AttributeError(f"module 'qsweep' has no attribute {name!r}")
    return getattr(import_module(f"qsweep.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "theory"])
