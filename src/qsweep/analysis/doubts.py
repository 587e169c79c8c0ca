"""What may make a fit mislead, in the words of the column `warning`."""

import math

import numpy as np
import pandas as pd

from qsweep.analysis.cells import Cells
from qsweep.analysis.crossing import Crossing
from qsweep.engines.settings import UNSTABLE

# A warning has a clause for each doubt, and each clause has one of these phrases.
TRAPPED = "runs are trapped and not slow"
UNSTABLE_RUNS = "unstable runs"
UNFINISHED_RUNS = "unfinished runs"

# If T diverges as 1/(α − α_c) or faster, then near the half point a tenth of the runs that recover
# take over four times their median.
_QUICK, _LEAST_QUICK_RUNS = 3.0, 20


def doubted(thresholds: pd.DataFrame, phrase: str) -> pd.Series:
    """Which rows have this doubt."""
    return thresholds["warning"].astype("string").str.contains(phrase, na=False).astype(bool)


def unstable(cells: Cells) -> str | None:
    """Unstable runs count as never recovering, which moves any median that could be finite."""
    counts = cells.count(*UNSTABLE)
    counted = counts[cells.shares + counts / cells.runs >= 0.5 - 1e-12].sum()
    if not counted:
        return None
    return (
        f"α_c may be too high: {counted:,} {UNSTABLE_RUNS} (oscillating or diverged) count as not "
        "recovered; use learning_rate: auto"
    )


def _well_below(cells: Cells, crossing: Crossing) -> float:
    """Halfway from the half point to the low end of its interval."""
    return float((crossing.alpha or math.inf) + max(crossing.low, cells.alpha[0])) / 2


def unfinished(cells: Cells, crossing: Crossing, confidence: float) -> str | None:
    """If the half point would fall by much of its error, were they all to recover."""
    counts, hopeful = cells.count("unfinished"), cells.recovery(confidence, also="unfinished")
    if not counts.any() or hopeful.share[-1] < 0.5 or cells.shares.min() >= 0.5:
        return None
    moved = hopeful.half_point()
    if moved is not None and moved >= _well_below(cells, crossing):
        return None
    where = f"below {cells.alpha[0]:.3g}" if moved is None else f"at {moved:.3g}"
    return (
        f"alpha_half may be too high: it would lie {where} if {counts.sum():,} {UNFINISHED_RUNS} "
        "went on to recover; raise max_steps"
    )


def _stalled_at_half(cells: Cells, half: float | None) -> bool:
    """Whether most failures there are stalls. With no half point, the nearer end stands in."""
    if half is None:
        half = math.inf if cells.shares[-1] < 0.5 else 0.0
    share, stalled = (
        np.interp(half, cells.alpha, values)
        for values in (cells.shares, cells.count("stalled") / cells.runs)
    )
    return bool(0.1 <= share <= 0.9 and stalled > (1 - share) / 2)


def _quick_beside_failures(cells: Cells) -> bool:
    """Whether no run is slow near the half point, though other cells show that time was left."""
    recovered = [times[np.isfinite(times)] for times in cells.times]
    mixed = (cells.shares >= 0.5) & (cells.shares <= 0.75) & (cells.medians > 0)
    own = [recovered[k] for k in np.flatnonzero(mixed) if np.median(recovered[k]) > 0]
    if sum(map(len, own)) < _LEAST_QUICK_RUNS:
        return False
    spread = np.quantile(np.concatenate([times / np.median(times) for times in own]), 0.9)
    slowest = np.quantile(np.concatenate(own), 0.97)
    return bool(spread < _QUICK and slowest < np.concatenate(recovered).max() / 2)


def trapped(cells: Cells, crossing: Crossing, alpha_c: float | None) -> str | None:
    """Outcomes tell. Times alone must also fail to diverge where half of the seeds recover."""
    if not cells.shares.any():
        return None
    if cells.count("recovered").any():
        found = _stalled_at_half(cells, crossing.alpha)
    else:
        agrees = alpha_c is not None and alpha_c >= _well_below(cells, crossing)
        found = crossing.alpha is not None and not agrees and _quick_beside_failures(cells)
    return f"{TRAPPED}, so the power law does not apply: read alpha_half" if found else None


def joined(*doubts: str | None) -> str | None:
    return ". ".join(filter(None, doubts)) or None
