"""Which stored results the corrections can affect, judged from what was stored of them.

Each function takes the settings and a shard, and returns a mask of its rows.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from qsweep._util.array_types import Array
from qsweep.engines.settings import UNSTABLE
from qsweep.store.arrow_conversion import to_integers, to_reals
from qsweep.store.identity import RunSpec

Mask = NDArray[np.bool_]
# A margin on the length of a path. Of 192 dips in 25,000 random runs, none needed more than 1.3.
_DETOUR = 1.6
_CARRIED_FALL = 1e-3  # of a loss, beyond which an error of 10⁻⁷ of its first value exceeds 10⁻⁴


def _ended(table: pa.Table, *outcomes: str) -> Mask:
    return np.isin(np.array(table["outcome"].to_pylist(), str), outcomes)


def _curves(table: pa.Table) -> tuple[Array, NDArray[np.int64]]:
    """All samples of E, and the row of each."""
    curves = table["curve_population_loss"]
    return to_reals(pc.list_flatten(curves)), to_integers(pc.list_parent_indices(curves))


def near_dips(losses: Array, rows: NDArray[np.int64], threshold: float) -> NDArray[np.int64]:
    """The rows whose curve has a low point, beside which E may have been below the threshold.

    √E is a norm, so between two samples it falls by at most half the length of the path. That
    length is judged from the change of √E there, and from its trend on either side.
    """
    with np.errstate(all="ignore"):  # a diverged curve ends at ∞ or NaN
        size = np.sqrt(losses)
        rise = np.pad(
            np.where(np.diff(rows) == 0, np.diff(size), np.nan), 2, constant_values=np.nan
        )
        low = ~(rise[1:-2] > 0) & ~(rise[2:-1] < 0) & (losses >= threshold)
        change = np.abs(rise)
        before, own, after = change[1:-3], change[2:-2], change[3:-1]
        trend = np.fmin(before**2 / change[:-4], after**2 / change[4:])
        path = _DETOUR * np.fmax(own, np.fmin(trend, np.fmax(before, after)))
        close = (size[:-1] + size[1:] - path) / 2 < 1.01 * threshold**0.5
        return rows[1:][close & (low[:-1] | low[1:]) & (np.diff(rows) == 0)]


def dipped(spec: RunSpec, table: pa.Table) -> Mask:
    assert spec.training is not None
    return np.isin(np.arange(len(table)), near_dips(*_curves(table), spec.training.threshold))


def dipped_so_far(spec: RunSpec, checkpoint: dict[str, np.ndarray]) -> bool:
    assert spec.training is not None
    losses = checkpoint["curve"][: int(np.ravel(checkpoint["samples"])[0]), 2]
    return len(near_dips(losses, np.zeros(len(losses), np.int64), spec.training.threshold)) > 0


def settled_at_the_budget(spec: RunSpec, table: pa.Table) -> Mask:
    """Unfinished, with E steady over the last interval of the curve."""
    losses, rows = _curves(table)
    last = np.searchsorted(rows, np.arange(len(table)), side="right") - 1
    with np.errstate(all="ignore"):
        return _ended(table, "unfinished") & (np.abs(losses[last] / losses[last - 1] - 1) < 0.01)


def flat_at_the_budget(spec: RunSpec, table: pa.Table) -> Mask:
    """Unfinished, with √E steady to rounding over the last interval of the curve."""
    losses, rows = _curves(table)
    ends = np.searchsorted(rows, np.arange(len(table) + 1))
    first, after = ends[:-1], ends[1:]
    with np.errstate(all="ignore"):
        size = np.sqrt(losses)
        change = np.abs(size[after - 1] - size[after - 2])
        return _ended(table, "unfinished") & (change < 1e-11 * (size[first] + size[after - 1]))


def judged_by_its_forces(spec: RunSpec, table: pa.Table) -> Mask:
    """Those whose `optimal` came from the test of G, and not from a perfect fit or from nothing."""
    assert spec.training is not None
    forceless = not (spec.ensemble.label_noise or spec.training.weight_decay)
    plain = _ended(table, "overfit", "diverged", *["recovered"] * forceless)
    return np.array([optimal is not None for optimal in table["optimal"].to_pylist()]) & ~plain


def not_shown_optimal(spec: RunSpec, table: pa.Table) -> Mask:
    """Those that neither recovered nor ended at a global minimum."""
    optimal = np.array([value is True for value in table["optimal"].to_pylist()], bool)
    return ~optimal & ~_ended(table, "recovered")


def stalled_short(spec: RunSpec, table: pa.Table) -> Mask:
    """Stalled, and not surely at a global minimum: nearly dependent columns could fool its test."""
    doubtful = not_shown_optimal(spec, table) | spec.ensemble.has_custom_inputs
    return _ended(table, "stalled") & doubtful


def carried_far(spec: RunSpec, table: pa.Table) -> Mask:
    """Those whose training loss fell so far that an error of float32 in it would show."""
    curves = table["curve_train_loss"].to_pylist()
    return np.array([bool(curve) and min(curve) < _CARRIED_FALL * max(curve) for curve in curves])


def diverged_in_range(spec: RunSpec, table: pa.Table) -> Mask:
    """Diverged, with a final E that has not grown by 10¹⁵."""
    losses, rows = _curves(table)
    first = losses[np.searchsorted(rows, np.arange(len(table)))]
    return _ended(table, "diverged") & (to_reals(table["population_loss"]) < 1e15 * first)


def advised(spec: RunSpec, table: pa.Table) -> Mask:
    return _ended(table, *UNSTABLE)


def abandoned(spec: RunSpec, table: pa.Table) -> Mask:
    """What an error cut short: a run that is unfinished before its budget, or an open bracket."""
    if spec.training is None:
        bounds = zip(table["n_not_unique"].to_pylist(), table["n_unique"].to_pylist(), strict=True)
        return np.array([low + 1 != high for low, high in bounds], bool)
    horizon = (spec.training.budget(spec.ensemble.d) or 0) * to_reals(table["learning_rate"])
    return _ended(table, "unfinished") & (to_reals(table["final_time"]) < (1 - 1e-12) * horizon)
