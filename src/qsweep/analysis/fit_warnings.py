"""Checks for conditions that bias a threshold estimate, and the warnings that report them.

The warnings fill the column `warning` of the table `thresholds`. The two estimates are α_c, at
which a power law through the median convergence times diverges, and `alpha_half`, at which half of
the seeds recover. See docs/science/thresholds.md.
"""

import math

import numpy as np
import pandas as pd
from scipy.special import bdtr

from qsweep._util.array_types import Array
from qsweep.analysis.half_recovery_point import Crossing
from qsweep.analysis.times_by_alpha import Cells
from qsweep.engines.settings import AUTO, UNSTABLE, Training

# A warning has one sentence for each problem. Each sentence contains one of these phrases, by which
# other code recognises the problem, and may give a remedy after a semicolon.
TRAPPED = "runs are trapped and not slow"
UNSTABLE_RUNS = "unstable runs"
UNFINISHED_RUNS = "unfinished runs"
LOOSE_THRESHOLD = "loose threshold"
STOPPED_RUNS = "stopped runs"

# If the convergence time diverges as 1/(α − α_c) or faster, then near `alpha_half` a tenth of the
# recovered runs take over four times their median. So no run counts as slow if the 90th percentile
# is below this multiple of the median, in at least this many runs. The margin from 4 to 3 and the
# count are heuristics: a higher ratio or a lower count calls more groups trapped, some wrongly.
_MAX_TAIL_RATIO, _MIN_TAIL_RUNS = 3.0, 20
# A cell contradicts a power law if its α exceeds α_c by this factor, and a binomial test at this
# level shows that most of its runs fail. Both are heuristics, strict so that noise near α_c rarely
# discards a good fit.
_ABOVE_ALPHA_C, _SIGNIFICANCE = 1.05, 1e-3
# The highest threshold on the loss that gets no warning, as a share of the loss of the student
# A = 0. The loss is quadratic, so 0.01 stands for a relative error of a tenth in A.
_MAX_RELATIVE_THRESHOLD = 0.01


def has_warning(thresholds: pd.DataFrame, phrase: str) -> pd.Series:
    """Return a mask of the rows of `thresholds` whose warning contains `phrase`."""
    return thresholds["warning"].astype("string").str.contains(phrase, na=False).astype(bool)


def remedies(thresholds: pd.DataFrame, phrase: str) -> list[str]:
    """Return the distinct remedies that the rows' warnings give for one problem.

    `phrase` names the problem. A remedy is the text after the semicolon, in a sentence of the
    column `warning` that contains `phrase`.
    """
    warnings = thresholds.loc[has_warning(thresholds, phrase), "warning"].unique()
    sentences = [
        sentence for warning in warnings for sentence in warning.split(". ") if phrase in sentence
    ]
    return list(
        dict.fromkeys(sentence.partition("; ")[2] for sentence in sentences if "; " in sentence)
    )


def _rate_remedy(training: Training | None) -> str:
    """Return the advice on the learning rate that ends a warning about unstable runs.

    It is empty if `training` is unknown, or if the learning rate does not affect the engine's
    steps.
    """
    if training is None or not training.uses_rate:
        return ""
    if training.traits.adaptive or training.learning_rate == AUTO:
        return "; try a lower learning_rate"
    return "; use learning_rate: auto"


def _budget_remedy(training: Training | None) -> str:
    """Return the advice to raise `max_time` or `max_steps`, or "" if `training` is unknown."""
    if training is None:
        return ""
    if training.max_time:
        return "; raise max_time"
    return "; raise max_steps"


def unstable(cells: Cells, training: Training | None) -> str | None:
    """Return a warning if oscillating or diverged runs may have raised the threshold, else None.

    Such runs count as not recovered. They matter only in cells where at least half of the runs
    would have recovered with them. `training`, if it is known, selects the remedy.
    """
    counts = cells.count(*UNSTABLE)
    counted = counts[cells.shares + counts / cells.runs >= 0.5 - 1e-12].sum()
    if not counted:
        return None
    return (
        f"α_c and alpha_half may be too high: {counted:,} {UNSTABLE_RUNS} (oscillating or "
        f"diverged) count as not recovered{_rate_remedy(training)}"
    )


def _lower_midpoint(cells: Cells, crossing: Crossing) -> float:
    """Return the α midway between `alpha_half` and the lower end of its confidence interval.

    An estimate below this α counts as materially lower than `alpha_half`. The lower end is clipped
    to the smallest α of the cells. The result is infinite if there is no `alpha_half`.
    """
    return float((crossing.alpha or math.inf) + max(crossing.low, cells.alpha[0])) / 2


def unfinished(
    cells: Cells, crossing: Crossing, confidence: float, training: Training | None
) -> str | None:
    """Return a warning if runs that exhausted their budget may have raised `alpha_half`, else None.

    The warning is given if counting all unfinished runs as recovered would move `alpha_half` more
    than halfway to the lower end of its interval.

    Args:
        cells: The runs.
        crossing: `alpha_half` and its interval, with unfinished runs counted as failures.
        confidence: The level of that interval.
        training: How the runs were trained, if that is known. It selects the remedy.
    """
    counts, optimistic = cells.count("unfinished"), cells.recovery(confidence, also="unfinished")
    if not counts.any() or optimistic.share[-1] < 0.5 or cells.shares.min() >= 0.5:
        return None
    optimistic_half = optimistic.half_point()
    if optimistic_half is not None and optimistic_half >= _lower_midpoint(cells, crossing):
        return None
    where = (
        f"below {cells.alpha[0]:.3g}" if optimistic_half is None else f"at {optimistic_half:.3g}"
    )
    return (
        f"alpha_half may be too high: it would lie {where} if {counts.sum():,} {UNFINISHED_RUNS} "
        f"went on to recover{_budget_remedy(training)}"
    )


def _stalled_at_half(cells: Cells, half: float | None) -> bool:
    """Return whether most of the failed runs at α = `half` stalled.

    `half` is the α at which half of the seeds recover. If it is None, the end of the grid nearer to
    the transition is used. The answer is False unless 10% to 90% of the runs there recover.
    """
    if half is None:
        half = math.inf if cells.shares[-1] < 0.5 else 0.0
    share, stalled = (
        np.interp(half, cells.alpha, values)
        for values in (cells.shares, cells.count("stalled") / cells.runs)
    )
    return bool(0.1 <= share <= 0.9 and stalled > (1 - share) / 2)


def _lacks_slow_runs(cells: Cells) -> bool:
    """Return whether the runs near the threshold either recover quickly or not at all.

    This is the sign of trapped runs in a table that has times but no outcomes. It is tested on the
    cells where 50% to 75% of the runs recover. Their recovery times must have no long tail, and
    some run in the table must have recovered much later, which shows that the step budget did not
    cut the tail off.
    """
    recovered = [times[np.isfinite(times)] for times in cells.times]
    mixed = (cells.shares >= 0.5) & (cells.shares <= 0.75) & (cells.medians > 0)
    near_half = [recovered[k] for k in np.flatnonzero(mixed) if np.median(recovered[k]) > 0]
    if sum(map(len, near_half)) < _MIN_TAIL_RUNS:
        return False
    tail_ratio = np.quantile(np.concatenate([times / np.median(times) for times in near_half]), 0.9)
    slowest = np.quantile(np.concatenate(near_half), 0.97)
    return bool(tail_ratio < _MAX_TAIL_RATIO and slowest < np.concatenate(recovered).max() / 2)


def trapped(cells: Cells, crossing: Crossing, alpha_c: float | None) -> str | None:
    """Return a warning if runs fail by being trapped and not by being slow, else None.

    If the table has outcomes, runs are trapped when most failures at `alpha_half` have stalled.
    With times alone, they are trapped when no run near `alpha_half` is slow, and the power law
    finds no divergence there either.

    Args:
        cells: The runs.
        crossing: `alpha_half` and its interval.
        alpha_c: The α at which the fitted power law diverges, or None if there is no fit.
    """
    if not cells.shares.any():
        return None
    if cells.count("recovered").any():
        is_trapped = _stalled_at_half(cells, crossing.alpha)
    else:
        agrees = alpha_c is not None and alpha_c >= _lower_midpoint(cells, crossing)
        is_trapped = crossing.alpha is not None and not agrees and _lacks_slow_runs(cells)
    return f"{TRAPPED}, so the power law does not apply: read alpha_half" if is_trapped else None


def contradicts(cells: Cells, alpha_c: float, predicted: Array) -> bool:
    """Return whether significantly more than half of the runs fail at some α well above α_c.

    That contradicts the fitted power law, by which most runs should recover there. A run that
    overfit or stalled is a failure. A run that the budget cut short is a failure only if some other
    run recovered after more than three times the predicted median. Unstable runs are never
    failures.

    Args:
        cells: The runs.
        alpha_c: The α at which the fitted power law diverges.
        predicted: The law's median convergence time for each cell.
    """
    latest = max(times[np.isfinite(times)].max(initial=0.0) for times in cells.times)
    unrecovered = np.round(cells.runs * (1 - cells.shares)).astype(int) - cells.count(*UNSTABLE)
    failed = np.where(3 * predicted < latest, unrecovered, cells.count("overfit", "stalled"))
    unlikely = bdtr(cells.runs - failed, cells.runs, 0.5) < _SIGNIFICANCE
    return bool((unlikely & (cells.alpha > _ABOVE_ALPHA_C * alpha_c)).any())


def loose(threshold: float, zero_student_loss: float) -> str | None:
    """Return a warning if the loss `threshold` that defines recovery is too high, else None.

    It is too high above 1% of `zero_student_loss`, the population loss of the student A = 0, since
    students far from the teacher then count as recovered. A `zero_student_loss` of 0 means that the
    loss is unknown, and gives no warning.
    """
    if not 0 < _MAX_RELATIVE_THRESHOLD * zero_student_loss < threshold:
        return None
    return (
        f"runs far from the teacher count as recovered, under a {LOOSE_THRESHOLD} of "
        f"{threshold / zero_student_loss:.2g} times the loss of A = 0; lower threshold"
    )


def stopped_early(count: int, column: str) -> str | None:
    """Return a warning if `count` runs failed the user's test of `column` although they recovered.

    Training stops at the loss threshold, so such runs might have passed later. A test of how long a
    run took gets no warning.
    """
    if not count or column in ("time", "final_time", "best_time", "cpu_seconds"):
        return None
    return (
        f"alpha_half may be too high: {count:,} {STOPPED_RUNS} reached the loss threshold and went "
        "no further, but fail the test of success; lower threshold"
    )


def joined(*warnings: str | None) -> str | None:
    """Return the warnings that are not None as one text, or None if there are none."""
    return ". ".join(filter(None, warnings)) or None
