"""What may make a fit mislead, in the words of the column `warning`."""

import math

import numpy as np
import pandas as pd
from scipy.special import bdtr

from qsweep._util.array_types import Array
from qsweep.analysis.cells import Cells
from qsweep.analysis.half_recovery import Crossing
from qsweep.engines.settings import AUTO, UNSTABLE, Training

# A warning has a sentence for each doubt. Each sentence has one of these phrases, and after a
# semicolon it may say what to do.
TRAPPED = "runs are trapped and not slow"
UNSTABLE_RUNS = "unstable runs"
UNFINISHED_RUNS = "unfinished runs"
LOOSE_THRESHOLD = "loose threshold"

# If T diverges as 1/(α − α_c) or faster, then near the half point a tenth of the runs that recover
# take over four times their median.
_QUICK, _LEAST_QUICK_RUNS = 3.0, 20
# A power law is contradicted by a cell that lies this many times above its α_c, and where so many
# runs fail that a share of one half has less than this chance.
_ABOVE_ALPHA_C, _CHANCE = 1.05, 1e-3
_LOOSEST = 0.01  # a threshold, as a share of the loss of A = 0: an error of a tenth in A


def doubted(thresholds: pd.DataFrame, phrase: str) -> pd.Series:
    """Which rows have this doubt."""
    return thresholds["warning"].astype("string").str.contains(phrase, na=False).astype(bool)


def remedies(thresholds: pd.DataFrame, phrase: str) -> list[str]:
    """What the warnings of these rows say to do about this doubt, each once."""
    warnings = thresholds.loc[doubted(thresholds, phrase), "warning"].unique()
    sentences = [one for warning in warnings for one in warning.split(". ") if phrase in one]
    return list(dict.fromkeys(one.partition("; ")[2] for one in sentences if "; " in one))


def _rate_remedy(training: Training | None) -> str:
    if training is None or not training.uses_rate:
        return ""
    if training.traits.adaptive or training.learning_rate == AUTO:
        return "; try a lower learning_rate"
    return "; use learning_rate: auto"


def _budget_remedy(training: Training | None) -> str:
    if training is None:
        return ""
    if training.max_time:
        return "; raise max_time"
    return "; raise max_steps"


def unstable(cells: Cells, training: Training | None) -> str | None:
    """Unstable runs count as never recovering, which moves any median that could be finite."""
    counts = cells.count(*UNSTABLE)
    counted = counts[cells.shares + counts / cells.runs >= 0.5 - 1e-12].sum()
    if not counted:
        return None
    return (
        f"α_c and alpha_half may be too high: {counted:,} {UNSTABLE_RUNS} (oscillating or "
        f"diverged) count as not recovered{_rate_remedy(training)}"
    )


def _well_below(cells: Cells, crossing: Crossing) -> float:
    """Halfway from the half point to the low end of its interval."""
    return float((crossing.alpha or math.inf) + max(crossing.low, cells.alpha[0])) / 2


def unfinished(
    cells: Cells, crossing: Crossing, confidence: float, training: Training | None
) -> str | None:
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
        f"went on to recover{_budget_remedy(training)}"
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


def contradicts(cells: Cells, alpha_c: float, predicted: Array) -> bool:
    """Whether most runs fail at some α that lies well above α_c, where most should recover.

    A run that has overfit or stalled has failed. One that was only cut short has failed if the
    law gave it time enough, as shown by other runs that recovered later.

    Args:
        cells: The runs.
        alpha_c: The law's threshold.
        predicted: The law's median time at each α above that.
    """
    latest = max(times[np.isfinite(times)].max(initial=0.0) for times in cells.times)
    unrecovered = np.round(cells.runs * (1 - cells.shares)).astype(int) - cells.count(*UNSTABLE)
    failed = np.where(3 * predicted < latest, unrecovered, cells.count("overfit", "stalled"))
    unlikely = bdtr(cells.runs - failed, cells.runs, 0.5) < _CHANCE
    return bool((unlikely & (cells.alpha > _ABOVE_ALPHA_C * alpha_c)).any())


def loose(threshold: float, zero_student_loss: float) -> str | None:
    """A threshold that is not far below the loss of A = 0 is met far from the teacher."""
    if not 0 < _LOOSEST * zero_student_loss < threshold:
        return None
    return (
        f"runs far from the teacher count as recovered, under a {LOOSE_THRESHOLD} of "
        f"{threshold / zero_student_loss:.2g} times the loss of A = 0; lower threshold"
    )


def joined(*doubts: str | None) -> str | None:
    return ". ".join(filter(None, doubts)) or None
