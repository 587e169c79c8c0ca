"""The marks and lines that stand for each kind of threshold, in every figure alike."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from qsweep._util.array_types import Array
from qsweep.analysis.diagnostics import LOOSE_THRESHOLD, UNFINISHED_RUNS, UNSTABLE_RUNS, doubted
from qsweep.analysis.thresholds_table import NOT_TRAINED
from qsweep.figures import style
from qsweep.model.sensing import RANK_ONE
from qsweep.theory.thresholds import (
    paper_samples,
    predicted_samples,
    statistical_dimension,
    unpinned_samples,
)


class Theory(NamedTuple):
    column: str  # of `thresholds`
    samples: Callable[[int, float], float]  # n at (d, m*)
    look: style.Look


_LINE: style.Look = {"color": style.INK, "lw": 0.9, "zorder": 3}
PAPER = Theory("alpha_paper", paper_samples, _LINE | {"label": "the paper's (A.16)", "ls": "--"})
CONJECTURE = Theory("alpha_predicted", predicted_samples, _LINE | {"label": "our conjecture"})
STATISTICAL = Theory(
    "alpha_statistical",
    statistical_dimension,
    _LINE | {"label": "statistical dimension", "ls": ":"},
)
THEORY = [PAPER, CONJECTURE, STATISTICAL]
UNPINNED = Theory(
    "alpha_predicted",
    unpinned_samples,
    _LINE | {"label": "threshold for centred or GOE sensing", "ls": "-."},
)

# Markers are small or open, so that they hide no interval.
FITTED: style.Look = {
    "label": "fitted threshold, with its $t$ interval",
    **{"color": style.VERMILION, "marker": "o", "ms": 2.2, "ls": "none", "zorder": 6},
}
CERTIFIED: style.Look = {
    "label": "certified median, with its interval",
    **{"color": "black", "marker": "D", "ms": 3.6, "mfc": "white", "mew": 0.7, "ls": "none"},
    "zorder": 5,
}
HALF: style.Look = {
    "label": "half of the seeds recover, with its interval",
    **{"color": "black", "marker": "x", "ms": 3.6, "mew": 0.9, "ls": "none", "zorder": 6},
}
UNSTABLE: style.Look = {
    "label": "unstable runs may have raised this",
    **{"color": style.VERMILION, "marker": "^", "ms": 9, "mfc": "none", "mew": 0.8, "ls": "none"},
    "zorder": 6,
}
UNFINISHED = UNSTABLE | {"label": "unfinished runs may have raised this", "marker": "s", "ms": 8}
LOOSE = UNSTABLE | {"label": "a loose threshold may have lowered this", "marker": "v"}
DOUBTS = {UNSTABLE_RUNS: UNSTABLE, UNFINISHED_RUNS: UNFINISHED, LOOSE_THRESHOLD: LOOSE}
DIVERGED: style.Look = {
    "label": "some runs diverged",
    **{"color": "crimson", "marker": "x", "ms": 4.5, "mew": 1.1, "ls": "none", "zorder": 7},
}
MEAN: style.Look = {
    "label": "mean over seeds, with its standard error",
    "marker": "o",
    "ls": "none",
}
BAYES: style.Look = {"label": "Bayes-optimal", "color": style.INK, "ls": "--", "lw": 1}
STROKES: style.Look = {"marker": "_", "ms": 14, "mew": 1.2, "ls": "none"}  # for points apart
SPREAD: style.Look = {"label": "middle half of the seeds", "lw": 7, "alpha": 0.2}
ZERO: style.Look = {
    "label": "exactly 0",
    "color": style.INK,
    "marker": "v",
    "mfc": "none",
    "ls": "none",
}


def half(groups: pd.DataFrame) -> style.Look:
    """The look of these groups' `alpha_half`."""
    untrained = groups["status"] == NOT_TRAINED
    verb = "recover" + " or are certified" * bool(untrained.any())
    verb = "are certified" if untrained.all() else verb
    return HALF | {"label": f"half of the seeds {verb}, with its interval"}


def some(
    axes: Axes, x: ArrayLike, y: ArrayLike, chosen: pd.Series, look: style.Look
) -> list[style.Key]:
    """Mark the chosen points. The legend entry, if there were any."""
    x, y = (np.broadcast_to(values, len(chosen))[chosen.to_numpy(bool)] for values in (x, y))
    return list(axes.plot(x, y, **look)) if len(x) else []


def doubts(axes: Axes, x: ArrayLike, y: ArrayLike, groups: pd.DataFrame) -> list[style.Key]:
    """Ring the thresholds, drawn at (x, y), of the groups with a warning. The legend entries."""
    x, y = (np.broadcast_to(np.asarray(values, float), len(groups)) for values in (x, y))
    drawn = np.isfinite(x + y)
    return [
        key
        for doubt, look in DOUBTS.items()
        for key in some(axes, x, y, doubted(groups, doubt) & drawn, look)
    ]


def theory(
    axes: Axes, x: ArrayLike, y: pd.Series, colour: ColorType, look: style.Look
) -> list[style.Key]:
    """A series' theory, behind its measurements. The legend entry, if there was any."""
    if not y.count():
        return []
    look = look if y.count() > 1 else STROKES
    axes.plot(x, y, color=colour, zorder=1, **look)
    return [style.key("theory", **look)]


def transition(axes: Axes, x: float, colour: ColorType) -> list[style.Key]:
    """Where a series is predicted to leave 0. The legend entry, if there is such a place."""
    if pd.isna(x):
        return []
    look: style.Look = {"ls": (0, (5, 2)), "lw": 1.1}
    axes.axvline(x, color=colour, zorder=1, **look)
    return [style.key(r"predicted transition, as $d \to \infty$", **look)]


def theories(groups: pd.DataFrame) -> list[tuple[Theory, pd.DataFrame]]:
    """Those that apply to some of the groups, each with a table that has no other's values."""
    pinned = groups["sensing"] == RANK_ONE
    own = [(theory, pinned) for theory in THEORY] + [(UNPINNED, ~pinned)]
    tables = [(t, groups.assign(**{t.column: groups[t.column].where(rows)})) for t, rows in own]
    return [(theory, table) for theory, table in tables if table[theory.column].notna().any()]


def errors(rows: pd.DataFrame, value: str, interval: str) -> Array:
    """How far the interval reaches below and above each value."""
    ends = rows[[f"{interval}_low", f"{interval}_high"]].to_numpy(float).T
    return np.nan_to_num(np.abs(ends - rows[value].to_numpy(float)))


def mark(
    axes: Axes, x: Array, rows: pd.DataFrame, value: str, *, interval: str = "", look: style.Look
) -> list[style.Key]:
    """Draw a column of estimates with their intervals. The legend entry, if there were any."""
    if rows[value].isna().all():
        return []
    spans = errors(rows, value, interval) if interval else None
    return [axes.errorbar(x, rows[value].astype(float), spans, elinewidth=0.9, capsize=1.8, **look)]
