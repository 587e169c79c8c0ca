"""Closed forms, population dynamics and the certificate. Nothing here knows an engine."""

import lazy_loader

_PUBLIC = [
    "cones",
    "extensive",
    "landscape",
    "lotka_volterra",
    "population",
    "proximal",
    "thresholds",
]
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=_PUBLIC)
