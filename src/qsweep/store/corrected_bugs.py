"""The list of fixes to qsweep's numerics, each with the stored results that it may change.

Each stored file states its numerics version: one more than the number of corrections that existed
when the file was written. A result that a later correction can affect is treated as missing, and is
computed again. All other results stay valid.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from qsweep.engines.settings import AUTO
from qsweep.plugins.plugin_registry import PluginUse
from qsweep.store import runs_affected_by_bugs
from qsweep.store.arrow_conversion import to_arrow
from qsweep.store.run_identity import RunSpec


class Correction(NamedTuple):
    """One fix to the numerics, described by tests for the stored results that it makes invalid.

    Attributes:
        settings: Returns whether the fix concerns a run spec at all.
        rows: For such a run spec, returns a mask of the invalid rows of a shard. By default, all
            rows are invalid.
        checkpoint: For such a run spec, returns whether a checkpoint is invalid. By default it is.
        last_wrong: The last numerics version that had the fault. Later files are not affected.
    """

    settings: Callable[[RunSpec], bool]
    rows: Callable[[RunSpec, pa.Table], np.ndarray] = lambda _, table: np.ones(len(table), bool)
    checkpoint: Callable[[RunSpec, dict[str, np.ndarray]], bool] = lambda spec, arrays: True
    last_wrong: float = math.inf


def _no_checkpoints(spec: RunSpec, arrays: dict[str, np.ndarray]) -> bool:
    """Return False: the checkpoint test of a correction that leaves all checkpoints valid."""
    return False


def _is_training(spec: RunSpec) -> bool:
    """Return whether the spec describes training runs, rather than certificates."""
    return spec.training is not None


def _can_recover(spec: RunSpec) -> bool:
    """Return whether the runs have a positive loss threshold, so that they can end `recovered`."""
    return spec.training is not None and spec.training.threshold > 0


def _may_leap(spec: RunSpec) -> bool:
    """Return whether the runs may leap, that is, replace many descent steps by one long step.

    To be safe, every engine except `gd-exact` is counted.
    """
    return spec.training is not None and spec.training.engine != "gd-exact"


def _may_not_fit_exactly(spec: RunSpec) -> bool:
    """Return whether an exact fit may be impossible: the width is below d, or labels are noisy."""
    ensemble = spec.ensemble
    return _is_training(spec) and (ensemble.width < ensemble.d or ensemble.label_noise > 0)


def _chooses_its_rate(spec: RunSpec) -> bool:
    """Return whether the runs use `learning_rate: auto`."""
    return spec.training is not None and spec.training.learning_rate == AUTO


def _can_stall_at_rounding(spec: RunSpec) -> bool:
    """Return whether the runs can end `stalled` because only rounding errors still move them.

    Adaptive optimisers and online steps never come to rest. An engine with a learning rate that
    fits the data exactly ends `unfinished` at its budget, and so does not stall either.
    """
    training = spec.training
    if training is None or training.traits.adaptive or training.online:
        return False
    return not training.traits.timed or bool(training.weight_decay) or _may_not_fit_exactly(spec)


def _has_a_covariance(spec: RunSpec) -> bool:
    """Return whether the runs draw inputs with a covariance other than the identity."""
    return _is_training(spec) and spec.ensemble.covariance_exponent > 0


def _minimises(spec: RunSpec) -> bool:
    """Return whether the runs use the engine `erm`, which minimises the loss by L-BFGS."""
    return spec.training is not None and spec.training.engine == "erm"


def _starts_spectrally(spec: RunSpec) -> bool:
    """Return whether the runs use a spectral initialisation."""
    return _is_training(spec) and spec.ensemble.init in ("spectral", "optimal-spectral")


def _has_shaped_inputs(spec: RunSpec) -> bool:
    """Return whether the runs' samples may be anisotropic: user-defined, or with a covariance."""
    return _has_a_covariance(spec) or (_is_training(spec) and spec.ensemble.has_custom_samples)


def _minimises_on_shaped_inputs(spec: RunSpec) -> bool:
    """Return whether the runs use the engine `erm` on samples that may be anisotropic."""
    return _minimises(spec) and _has_shaped_inputs(spec)


def _may_have_kinked_loss(spec: RunSpec) -> bool:
    """Return whether `gd`, `flow` or `erm` runs on a loss that may not be differentiable.

    Those losses are the amplitude loss and any loss from a plugin.
    """
    training = spec.training
    if training is None or training.engine not in ("gd", "flow", "erm"):
        return False
    return training.loss == "amplitude" or isinstance(training.loss, PluginUse)


def _may_clip_labels(spec: RunSpec) -> bool:
    """Return whether the amplitude loss may meet negative labels, which it takes as 0."""
    return bool(spec.training and spec.training.loss == "amplitude" and spec.ensemble.label_noise)


def _has_plugin_loss(spec: RunSpec) -> bool:
    return spec.training is not None and isinstance(spec.training.loss, PluginUse)


def _has_no_rate(spec: RunSpec) -> bool:
    """Return whether the runs use an engine whose steps do not depend on a learning rate."""
    return spec.training is not None and not spec.training.uses_rate


# Only ever append to this list: the first entry leads from numerics version 1 to 2, and so on. Each
# comment states the corrected behaviour.
CORRECTIONS = [
    # A dip of the population loss below the threshold between two checks counts as recovery.
    Correction(
        _can_recover,
        runs_affected_by_bugs.may_have_dipped,
        runs_affected_by_bugs.checkpoint_may_have_dipped,
    ),
    # Near the end of the step budget, leaps are accurate enough to show that a run has stalled.
    Correction(_may_leap, runs_affected_by_bugs.settled_at_the_budget, _no_checkpoints),
    # A diverged run is reported at a point where its loss shows the divergence.
    Correction(_is_training, runs_affected_by_bugs.diverged_in_range, _no_checkpoints),
    # The learning rate that is advised after an unstable run allows for a final student at which
    # the loss has more curvature than at the teacher.
    Correction(_may_not_fit_exactly, runs_affected_by_bugs.unstable, _no_checkpoints),
    # A run or a certificate that an error cut short is stored as an error, and not as a result.
    Correction(lambda spec: True, runs_affected_by_bugs.cut_short_by_error, _no_checkpoints),
    # A run that is unstable at its automatic learning rate starts again at a lower rate.
    Correction(_chooses_its_rate, runs_affected_by_bugs.unstable, _no_checkpoints),
    # A run whose weights change only by rounding errors ends `stalled`.
    Correction(_can_stall_at_rounding, runs_affected_by_bugs.flat_at_the_budget, _no_checkpoints),
    # The test for a global minimum scales its tolerance to the inputs' variance in each direction.
    Correction(_has_a_covariance, runs_affected_by_bugs.optimality_from_gradient, _no_checkpoints),
    # The curve of `erm` omits training losses that float32 updates have made inaccurate.
    Correction(
        _minimises, runs_affected_by_bugs.train_loss_fell_far, _no_checkpoints, last_wrong=6
    ),
    # A spectral initialisation is scaled to the size of the teacher.
    Correction(_starts_spectrally),
    # `erm` whitens anisotropic inputs, so its older checkpoints are in the wrong coordinates.
    Correction(_minimises_on_shaped_inputs, runs_affected_by_bugs.not_shown_optimal),
    # A run that still moves along input directions of tiny variance does not end `stalled`.
    Correction(_has_shaped_inputs, runs_affected_by_bugs.stalled_before_minimum, _no_checkpoints),
    # The gradient flow crosses a kink of the loss, instead of stalling in front of it. `erm` leaves
    # a saddle point only in a direction that lowers the objective.
    Correction(_may_have_kinked_loss, runs_affected_by_bugs.not_shown_optimal, _no_checkpoints),
    # Descent that zigzags along a kink does not end `oscillating` while its loss still falls.
    Correction(_has_plugin_loss, runs_affected_by_bugs.unstable, _no_checkpoints),
    # No stable learning rate is advised for an engine that does not use a learning rate.
    Correction(_has_no_rate, runs_affected_by_bugs.unstable, _no_checkpoints),
    # Under the amplitude loss, a student that predicts 0 for each negative label fits perfectly.
    Correction(_may_clip_labels, runs_affected_by_bugs.not_shown_optimal, _no_checkpoints),
]


def current() -> int:
    """Return the numerics version of this release: one more than the number of corrections."""
    return len(CORRECTIONS) + 1


def since(version: int, spec: RunSpec) -> list[Correction]:
    """Return the corrections that concern `spec` and were made after numerics version `version`."""
    return [
        correction
        for correction in CORRECTIONS[version - 1 :]
        if version <= correction.last_wrong and correction.settings(spec)
    ]


def still_valid(table: pa.Table, spec: RunSpec, corrections: list[Correction]) -> pa.Table:
    """Return the rows of a shard's table that none of the given corrections can affect."""
    affected = np.any([correction.rows(spec, table) for correction in corrections], axis=0)
    return table.take(to_arrow(np.flatnonzero(~affected), pa.int64())) if affected.any() else table
