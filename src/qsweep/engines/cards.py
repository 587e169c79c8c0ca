"""Which runs a GPU takes, and what they cost on an H100. This imports no PyTorch."""

import numpy as np
from numpy.typing import NDArray

from qsweep._util.array_types import Array
from qsweep.engines import costs
from qsweep.engines.flop_counts import Size, has_few_units
from qsweep.engines.settings import Training
from qsweep.model.model_settings import Ensemble

WHAT_RUNS = "erm, amp and the matrix-free flow, with built-in inputs, sensing and loss"
_LAUNCH_SECONDS = 3e-3  # of an iteration, however small
_CONTEXT_BYTES = 1e9  # CUDA's own, with its libraries' workspace


def can_take(ensemble: Ensemble, training: Training) -> bool:
    own = ensemble.has_own_samples or not training.is_ordinary
    return training.traits.on_cards is not None and not own


def is_large(ensemble: Ensemble, n: Array) -> NDArray[np.bool_]:
    """Whether a product takes a core longer than a card takes to launch an iteration."""
    return Size.of(ensemble).stage_flops(n) > _LAUNCH_SECONDS * costs.FLOPS


def takes(ensemble: Ensemble, training: Training, n: Array) -> NDArray[np.bool_]:
    """At which sample sizes. A flow that may need implicit steps stays with their kernels."""
    taken = is_large(ensemble, n) & can_take(ensemble, training)
    if training.traits.flows:
        taken &= not has_few_units(ensemble)
        taken &= np.isinf(Size.of(ensemble).leap_price(n, costs.horizon(ensemble, training)))
    return taken


def seconds(ensemble: Ensemble, training: Training, n: Array) -> Array:
    assert training.traits.on_cards is not None
    rough, exact = training.traits.on_cards(ensemble, training, n)
    entries = n * ensemble.columns
    flops = 0 if ensemble.operator.dense else 4 * entries * ensemble.d
    half, double = flops / 500e12 + entries * 7e-12, flops / 50e12 + entries * 2e-11
    each = _LAUNCH_SECONDS + 1e-12 * ensemble.d**3
    return ensemble.starts * (8 * entries / 8e9 + rough * (each + half) + exact * (each + double))


def memory_bytes(ensemble: Ensemble, n: int) -> float:
    """The samples in both precisions, two strips of products, and the method's matrices."""
    entries, side = n * ensemble.columns, max(ensemble.d, ensemble.width)
    return _CONTEXT_BYTES + 10.0 * entries + 16 * min(entries, 2**27) + 8 * 60 * side * ensemble.d
