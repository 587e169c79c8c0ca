"""Closed forms, population dynamics and the certificate. Nothing here knows an engine.

The public modules are `thresholds`, `cones`, `population`, `lotka_volterra` and `proximal`.
"""

from importlib import import_module
from types import ModuleType

__all__ = ["cones", "lotka_volterra", "population", "proximal", "thresholds"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
