"""The markers and line styles for thresholds, theories and warnings, and functions to draw them.

Every figure takes them from here, so that a mark means the same everywhere.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from qsweep._util.array_types import Array
from qsweep.analysis.fit_warnings import (
    LOOSE_THRESHOLD,
    STOPPED_RUNS,
    UNFINISHED_RUNS,
    UNSTABLE_RUNS,
    has_warning,
)
from qsweep.analysis.thresholds_table import NOT_TRAINED
from qsweep.figures import style
from qsweep.model.complex_field import COMPLEX
from qsweep.model.sensing import RANK_ONE
from qsweep.theory.thresholds import (
    paper_samples,
    predicted_samples,
    statistical_dimension,
    unpinned_samples,
)


class Theory(NamedTuple):
    """A theoretical prediction of the recovery threshold, and the style of its line.

    Attributes:
        column: The column of the `thresholds` table that holds the prediction.
        samples: The function from the dimension d and the teacher's width m* to the threshold in n.
        look: The Matplotlib keywords of the line, including its legend label.
    """

    column: str
    samples: Callable[[int, float], float]
    look: style.Look


_LINE: style.Look = {"color": style.INK, "lw": 0.9, "zorder": 3}
PAPER = Theory(
    "alpha_paper", paper_samples, _LINE | {"label": "the paper's prediction (A.16)", "ls": "--"}
)
CONJECTURE = Theory("alpha_predicted", predicted_samples, _LINE | {"label": "our conjecture"})
STATISTICAL = Theory(
    "alpha_statistical",
    statistical_dimension,
    _LINE | {"label": "statistical dimension", "ls": ":"},
)
THEORY = [PAPER, CONJECTURE, STATISTICAL]  # the predictions for rank-one sensing
# The same for complex signals, on which the paper makes no prediction.
COMPLEX_CONJECTURE = Theory(
    "alpha_predicted",
    functools.partial(predicted_samples, field=COMPLEX),
    _LINE | {"label": "our conjecture, for complex signals"},
)
COMPLEX_THEORY = [
    COMPLEX_CONJECTURE,
    STATISTICAL._replace(samples=functools.partial(statistical_dimension, field=COMPLEX)),
]
# The prediction for centred and GOE sensing, whose labels do not fix the student's trace.
UNPINNED = Theory(
    "alpha_predicted",
    unpinned_samples,
    _LINE | {"label": "threshold for centred or GOE sensing", "ls": "-."},
)

# Markers are small or open, so that they hide no interval.
FITTED: style.Look = {
    "label": "fitted threshold, with its interval",
    **{"color": style.VERMILION, "marker": "o", "ms": 2.2, "ls": "none", "zorder": 6},
}
CERTIFIED: style.Look = {
    "label": "certified median, with its interval",
    **{"color": "black", "marker": "D", "ms": 3.6, "mfc": "white", "mew": 0.7, "ls": "none"},
    "zorder": 5,
}
LEAST_TRACE: style.Look = CERTIFIED | {
    "label": "certified median for least trace, with its interval",
    **{"color": style.PINK, "marker": "s"},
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
STOPPED = UNSTABLE | {"label": "runs that stopped early may have raised this", "marker": "D"}
# For each warning about a threshold, the open marker that is drawn around the threshold.
DOUBTS = {
    UNSTABLE_RUNS: UNSTABLE,
    UNFINISHED_RUNS: UNFINISHED,
    LOOSE_THRESHOLD: LOOSE,
    STOPPED_RUNS: STOPPED,
}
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
# Short horizontal strokes, for predictions at points that no line joins.
STROKES: style.Look = {"marker": "_", "ms": 14, "mew": 1.2, "ls": "none"}
SPREAD: style.Look = {"label": "middle half of the seeds", "lw": 7, "alpha": 0.2}
ZERO: style.Look = {
    "label": "exactly 0",
    "color": style.INK,
    "marker": "v",
    "mfc": "none",
    "ls": "none",
}


def half_look(groups: pd.DataFrame) -> style.Look:
    """Return the marker style and legend label for the α at which half of the seeds succeed.

    The label says "recover", "are certified" or both, by which of the `groups` were trained.
    """
    untrained = groups["status"] == NOT_TRAINED
    verb = "recover" + " or are certified" * bool(untrained.any())
    verb = "are certified" if untrained.all() else verb
    return HALF | {"label": f"half of the seeds {verb}, with its interval"}


def mark_where(
    axes: Axes, x: ArrayLike, y: ArrayLike, chosen: pd.Series, look: style.Look
) -> list[style.Key]:
    """Mark the points (x, y) at which the mask `chosen` is true, in the style `look`.

    `x` or `y` may be one number for all points. Returns a list with the marks' legend entry, or an
    empty list if no point was chosen.
    """
    x, y = (np.broadcast_to(values, len(chosen))[chosen.to_numpy(bool)] for values in (x, y))
    return list(axes.plot(x, y, **look)) if len(x) else []


def mark_warnings(axes: Axes, x: ArrayLike, y: ArrayLike, groups: pd.DataFrame) -> list[style.Key]:
    """Draw an open marker around each threshold whose group has a warning. Return legend entries.

    `x` and `y` are the positions of the thresholds, one for each row of `groups`. Each kind of
    warning has its own marker.
    """
    x, y = (np.broadcast_to(np.asarray(values, float), len(groups)) for values in (x, y))
    drawn = np.isfinite(x + y)
    return [
        key
        for doubt, look in DOUBTS.items()
        for key in mark_where(axes, x, y, has_warning(groups, doubt) & drawn, look)
    ]


def draw_theory(
    axes: Axes, x: ArrayLike, y: pd.Series, colour: ColorType, look: style.Look
) -> list[style.Key]:
    """Plot the theory's values `y` against `x`, behind the measured series of the same `colour`.

    The line has the style `look`, and a single value is drawn as a short stroke. Returns a list
    with the legend entry, or an empty list if `y` has no values.
    """
    if not y.count():
        return []
    look = look if y.count() > 1 else STROKES
    axes.plot(x, y, color=colour, zorder=1, **look)
    return [style.key("theory", **look)]


def draw_transition(axes: Axes, x: float, colour: ColorType) -> list[style.Key]:
    """Draw a dashed vertical line at `x`, where theory predicts that a series rises from 0.

    Returns a list with the legend entry, or an empty list if `x` is NaN.
    """
    if pd.isna(x):
        return []
    look: style.Look = {"ls": (0, (5, 2)), "lw": 1.1}
    axes.axvline(x, color=colour, zorder=1, **look)
    return [style.key(r"predicted transition, as $d \to \infty$", **look)]


def theories(groups: pd.DataFrame) -> list[tuple[Theory, pd.DataFrame]]:
    """Return the threshold theories that apply to any of the groups, each with a table to plot.

    The table is a copy of `groups` in which the theory's column is NaN for the groups whose kind of
    sensing the theory does not cover.
    """
    rank_one = groups["sensing"] == RANK_ONE
    is_complex = groups["field"] == COMPLEX
    applicable = [(theory, rank_one & ~is_complex) for theory in THEORY] + [(UNPINNED, ~rank_one)]
    applicable += [(theory, is_complex) for theory in COMPLEX_THEORY]
    tables = [
        (theory, groups.assign(**{theory.column: groups[theory.column].where(rows)}))
        for theory, rows in applicable
    ]
    return [(theory, table) for theory, table in tables if table[theory.column].notna().any()]


def error_bars(rows: pd.DataFrame, value: str, interval: str) -> Array:
    """Return the lengths of error bars below and above the column `value`, as a 2 × rows array.

    The interval's ends are the columns `<interval>_low` and `<interval>_high` of `rows`. A missing
    end gives a length of 0.
    """
    ends = rows[[f"{interval}_low", f"{interval}_high"]].to_numpy(float).T
    return np.nan_to_num(np.abs(ends - rows[value].to_numpy(float)))


def mark(
    axes: Axes, x: Array, rows: pd.DataFrame, value: str, *, interval: str = "", look: style.Look
) -> list[style.Key]:
    """Plot the column `value` of `rows` at the positions `x`, with error bars, in the style `look`.

    The bars end at the columns `<interval>_low` and `<interval>_high`, and are left out if
    `interval` is empty. Returns a list with the legend entry, or an empty list if there is no
    value.
    """
    if rows[value].isna().all():
        return []
    spans = error_bars(rows, value, interval) if interval else None
    return [axes.errorbar(x, rows[value].astype(float), spans, elinewidth=0.9, capsize=1.8, **look)]
