"""Corrections to the numerics, each with the stored results that it may have changed.

A stored file states how many corrections had been made when it was written. The results that a
later one can affect count as missing, and are computed again. All others stay.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from qsweep.engines.settings import AUTO
from qsweep.plugins.plugin_registry import PluginUse
from qsweep.store import invalidation
from qsweep.store.arrow_conversion import to_arrow
from qsweep.store.identity import RunSpec


class Correction(NamedTuple):
    """The settings that it concerns and, of those, which rows of a shard and which checkpoints."""

    settings: Callable[[RunSpec], bool]
    rows: Callable[[RunSpec, pa.Table], np.ndarray] = lambda _, table: np.ones(len(table), bool)
    checkpoint: Callable[[RunSpec, dict[str, np.ndarray]], bool] = lambda spec, arrays: True
    last_wrong: float = math.inf  # the last numerics version that had the fault


def _none(spec: RunSpec, arrays: dict[str, np.ndarray]) -> bool:
    return False


def _runs(spec: RunSpec) -> bool:
    return spec.training is not None


def _can_recover(spec: RunSpec) -> bool:
    return spec.training is not None and spec.training.threshold > 0


def _leaps(spec: RunSpec) -> bool:
    return spec.training is not None and spec.training.engine != "gd-exact"


def _ends_off_the_fits(spec: RunSpec) -> bool:
    ensemble = spec.ensemble
    return _runs(spec) and (ensemble.width < ensemble.d or ensemble.label_noise > 0)


def _chooses_its_rate(spec: RunSpec) -> bool:
    return spec.training is not None and spec.training.learning_rate == AUTO


def _can_exhaust(spec: RunSpec) -> bool:
    """With a clock, a perfect fit still waits out its budget. Some steps never come to rest."""
    training = spec.training
    if training is None or training.traits.adaptive or training.online:
        return False
    return not training.traits.timed or bool(training.weight_decay) or _ends_off_the_fits(spec)


def _has_a_covariance(spec: RunSpec) -> bool:
    return _runs(spec) and spec.ensemble.covariance_exponent > 0


def _minimises(spec: RunSpec) -> bool:
    return spec.training is not None and spec.training.engine == "erm"


def _starts_spectrally(spec: RunSpec) -> bool:
    return _runs(spec) and spec.ensemble.init in ("spectral", "optimal-spectral")


def _has_shaped_inputs(spec: RunSpec) -> bool:
    return _has_a_covariance(spec) or (_runs(spec) and spec.ensemble.has_custom_samples)


def _minimises_on_shaped_inputs(spec: RunSpec) -> bool:
    return _minimises(spec) and _has_shaped_inputs(spec)


def _solves_for_another_loss(spec: RunSpec) -> bool:
    training = spec.training
    if training is None or training.engine not in ("gd", "flow", "erm"):
        return False
    return training.loss == "amplitude" or isinstance(training.loss, PluginUse)


def _has_plugin_loss(spec: RunSpec) -> bool:
    return spec.training is not None and isinstance(spec.training.loss, PluginUse)


def _has_no_rate(spec: RunSpec) -> bool:
    return spec.training is not None and not spec.training.uses_rate


# Append only. The first entry leads from numerics version 1 to 2.
CORRECTIONS = [
    # E is watched between checks, for dips below the threshold.
    Correction(_can_recover, invalidation.dipped, invalidation.dipped_so_far),
    # Leaps resolve a standstill by the end of the budget.
    Correction(_leaps, invalidation.settled_at_the_budget, _none),
    # A diverged run ends where its loss shows it.
    Correction(_runs, invalidation.diverged_in_range, _none),
    # The advised rate allows for an end that is sharper than the teacher.
    Correction(_ends_off_the_fits, invalidation.advised, _none),
    # An error is no result.
    Correction(lambda spec: True, invalidation.abandoned, _none),
    # An automatic rate that proves unstable is lowered.
    Correction(_chooses_its_rate, invalidation.advised, _none),
    # A run that only rounding moves has stalled.
    Correction(_can_exhaust, invalidation.flat_at_the_budget, _none),
    # Optimality is judged in each direction by the forces along it.
    Correction(_has_a_covariance, invalidation.judged_by_its_forces, _none),
    # The minimiser's curve has no training loss that was carried far in low precision.
    Correction(_minimises, invalidation.carried_far, _none, last_wrong=6),
    # A spectral start has the teacher's size.
    Correction(_starts_spectrally),
    # The minimiser whitens its inputs, so its checkpoints are in other coordinates.
    Correction(_minimises_on_shaped_inputs, invalidation.not_shown_optimal),
    # A run that still moves along faint inputs has not stalled.
    Correction(_has_shaped_inputs, invalidation.stalled_short, _none),
    # The flow crosses a kink of the loss, and does not stall in front of it. The minimiser
    # leaves a saddle only downhill.
    Correction(_solves_for_another_loss, invalidation.not_shown_optimal, _none),
    # Descent that chatters along a kink has not oscillated for as long as it improves.
    Correction(_has_plugin_loss, invalidation.advised, _none),
    # No rate is advised to an engine that takes none.
    Correction(_has_no_rate, invalidation.advised, _none),
]


def current() -> int:
    return len(CORRECTIONS) + 1


def since(version: int, spec: RunSpec) -> list[Correction]:
    """The corrections after `version` that concern these settings."""
    return [c for c in CORRECTIONS[version - 1 :] if version <= c.last_wrong and c.settings(spec)]


def still_valid(table: pa.Table, spec: RunSpec, corrections: list[Correction]) -> pa.Table:
    """The rows that none of the corrections can affect."""
    affected = np.any([correction.rows(spec, table) for correction in corrections], axis=0)
    return table.take(to_arrow(np.flatnonzero(~affected), pa.int64())) if affected.any() else table
