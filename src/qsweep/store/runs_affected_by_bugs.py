"""Tests that pick out the stored results which a correction to the numerics may have changed.

`corrected_bugs.py` pairs each correction with one of these tests. Most tests take a run spec and
the table of one shard, and return a boolean mask that is true for the rows to compute again. They
use only stored columns. E is the population loss, and a run's curve is its losses sampled over
time.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from qsweep._util.array_types import Array
from qsweep.engines.settings import UNSTABLE
from qsweep.store.arrow_conversion import to_integers, to_reals
from qsweep.store.run_identity import RunSpec

Mask = NDArray[np.bool_]
# The safety factor on the estimated length of the student's path between two samples of a curve. Of
# 192 dips below the threshold in 25,000 random runs, none needed a factor above 1.3.
_PATH_MARGIN = 1.6
# Once a loss has fallen to this fraction of its largest value, a float32 error of 10⁻⁷ of that
# value is more than 10⁻⁴ of the loss.
_LARGE_FALL = 1e-3


def _has_outcome(table: pa.Table, *outcomes: str) -> Mask:
    """Return a mask of the runs whose outcome is one of `outcomes`."""
    return np.isin(np.array(table["outcome"].to_pylist(), str), outcomes)


def _curves(table: pa.Table) -> tuple[Array, NDArray[np.int64]]:
    """Return all runs' population-loss curves end to end, and the table row of each sample."""
    curves = table["curve_population_loss"]
    return to_reals(pc.list_flatten(curves)), to_integers(pc.list_parent_indices(curves))


def near_dips(losses: Array, rows: NDArray[np.int64], threshold: float) -> NDArray[np.int64]:
    """Return the runs whose population loss E may have dipped below the threshold unseen.

    √E is a norm of the student's error, so between two samples a and b it stays above (√E_a + √E_b
    − L)/2, where L is the length of the student's path in that norm. L is estimated from the change
    of √E over the interval, and from the trend of the changes on either side. Only the intervals
    next to a local minimum of the sampled curve are tested.

    Args:
        losses: The samples of E of all runs, end to end.
        rows: For each sample, the row of its run in the table.
        threshold: The value of E below which a run counts as recovered.

    Returns:
        The row of the run for each suspect interval, so a row may appear more than once.
    """
    with np.errstate(all="ignore"):  # a diverged curve ends at ∞ or NaN
        norm = np.sqrt(losses)
        rise = np.pad(
            np.where(np.diff(rows) == 0, np.diff(norm), np.nan), 2, constant_values=np.nan
        )
        is_minimum = ~(rise[1:-2] > 0) & ~(rise[2:-1] < 0) & (losses >= threshold)
        change = np.abs(rise)
        before, current, after = change[1:-3], change[2:-2], change[3:-1]
        trend = np.fmin(before**2 / change[:-4], after**2 / change[4:])
        path_length = _PATH_MARGIN * np.fmax(current, np.fmin(trend, np.fmax(before, after)))
        close = (norm[:-1] + norm[1:] - path_length) / 2 < 1.01 * threshold**0.5
        return rows[1:][close & (is_minimum[:-1] | is_minimum[1:]) & (np.diff(rows) == 0)]


def may_have_dipped(spec: RunSpec, table: pa.Table) -> Mask:
    """Return a mask of the runs whose population loss may have dipped below the threshold."""
    assert spec.training is not None
    return np.isin(np.arange(len(table)), near_dips(*_curves(table), spec.training.threshold))


def checkpoint_may_have_dipped(spec: RunSpec, checkpoint: dict[str, np.ndarray]) -> bool:
    """Return whether a checkpointed run's population loss may have dipped below the threshold."""
    assert spec.training is not None
    losses = checkpoint["curve"][: int(np.ravel(checkpoint["samples"])[0]), 2]
    return len(near_dips(losses, np.zeros(len(losses), np.int64), spec.training.threshold)) > 0


def settled_at_the_budget(spec: RunSpec, table: pa.Table) -> Mask:
    """Return a mask of the unfinished runs whose population loss had nearly stopped changing.

    The test is a change of less than 1% between the last two samples of the loss curve.
    """
    losses, rows = _curves(table)
    last = np.searchsorted(rows, np.arange(len(table)), side="right") - 1
    with np.errstate(all="ignore"):
        return _has_outcome(table, "unfinished") & (
            np.abs(losses[last] / losses[last - 1] - 1) < 0.01
        )


def flat_at_the_budget(spec: RunSpec, table: pa.Table) -> Mask:
    """Return a mask of the unfinished runs whose population loss E ended constant up to rounding.

    The test is that √E changed by less than 10⁻¹¹ of the sum of its first and last values, between
    the last two samples of the loss curve.
    """
    losses, rows = _curves(table)
    ends = np.searchsorted(rows, np.arange(len(table) + 1))
    first, after = ends[:-1], ends[1:]
    with np.errstate(all="ignore"):
        norm = np.sqrt(losses)
        change = np.abs(norm[after - 1] - norm[after - 2])
        return _has_outcome(table, "unfinished") & (
            change < 1e-11 * (norm[first] + norm[after - 1])
        )


def optimality_from_gradient(spec: RunSpec, table: pa.Table) -> Mask:
    """Return a mask of the runs whose column `optimal` was decided by testing the gradient.

    That leaves out runs where `optimal` is null, and runs whose outcome alone decided it: those
    that overfitted or diverged, or recovered with neither label noise nor weight decay.
    """
    assert spec.training is not None
    teacher_is_minimum = not (spec.ensemble.label_noise or spec.training.weight_decay)
    decided_by_outcome = _has_outcome(
        table, "overfit", "diverged", *["recovered"] * teacher_is_minimum
    )
    return (
        np.array([optimal is not None for optimal in table["optimal"].to_pylist()])
        & ~decided_by_outcome
    )


def not_shown_optimal(spec: RunSpec, table: pa.Table) -> Mask:
    """Return a mask of the runs that neither recovered nor passed the test for a global minimum."""
    optimal = np.array([value is True for value in table["optimal"].to_pylist()], bool)
    return ~optimal & ~_has_outcome(table, "recovered")


def stalled_before_minimum(spec: RunSpec, table: pa.Table) -> Mask:
    """Return a mask of the stalled runs that may have stopped short of a global minimum.

    With a user's own inputs, every stalled run is included, because nearly dependent input columns
    could fool the test for a global minimum.
    """
    doubtful = not_shown_optimal(spec, table) | spec.ensemble.has_custom_inputs
    return _has_outcome(table, "stalled") & doubtful


def train_loss_fell_far(spec: RunSpec, table: pa.Table) -> Mask:
    """Return a mask of the runs whose training loss fell so far that float32 errors would show."""
    curves = table["curve_train_loss"].to_pylist()
    return np.array([bool(curve) and min(curve) < _LARGE_FALL * max(curve) for curve in curves])


def diverged_in_range(spec: RunSpec, table: pa.Table) -> Mask:
    """Return a mask of the runs marked as diverged whose final loss does not show a divergence.

    Their final population loss is less than 10¹⁵ times the initial one.
    """
    losses, rows = _curves(table)
    first = losses[np.searchsorted(rows, np.arange(len(table)))]
    return _has_outcome(table, "diverged") & (to_reals(table["population_loss"]) < 1e15 * first)


def unstable(spec: RunSpec, table: pa.Table) -> Mask:
    """Return a mask of the runs that oscillated or diverged."""
    return _has_outcome(table, *UNSTABLE)


def cut_short_by_error(spec: RunSpec, table: pa.Table) -> Mask:
    """Return a mask of the results that an error may have cut short.

    These are runs that ended `unfinished` before their step budget was used up, and certificates
    whose bounds `n_not_unique` and `n_unique` are not consecutive sample sizes.
    """
    if spec.training is None:
        bounds = zip(table["n_not_unique"].to_pylist(), table["n_unique"].to_pylist(), strict=True)
        return np.array([low + 1 != high for low, high in bounds], bool)
    horizon = (spec.training.budget(spec.ensemble.d) or 0) * to_reals(table["learning_rate"])
    return _has_outcome(table, "unfinished") & (
        to_reals(table["final_time"]) < (1 - 1e-12) * horizon
    )
