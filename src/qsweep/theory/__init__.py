"""Theoretical predictions, the population dynamics, and the certificate that a fit is unique.

Nothing here imports a training engine, so these results are an independent check on training. A is
the student's matrix and A* the teacher's, with m and m* hidden units; there are n samples in
dimension d. "The paper" is Sarao Mannelli, Vanden-Eijnden and Zdeborová (NeurIPS 2020), and labels
such as (A.16) refer to its appendix.
"""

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
