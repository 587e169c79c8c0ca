"""Plots of the share of seeds that recover the teacher, against the sample ratio α = n/d.

The shares have error bars, and the axis is cut to the range in which they rise from 0 to 1.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from qsweep._util.array_types import Array
from qsweep.analysis.half_recovery_point import Shares
from qsweep.analysis.thresholds_table import NOT_TRAINED
from qsweep.analysis.varied_settings import certified_by
from qsweep.figures import axis_scales, sample_size_units, style, threshold_marks
from qsweep.figures.page_layout import Sheet
from qsweep.figures.panel_grouping import Panel
from qsweep.store.result_tables import Results
from qsweep.store.seed_and_size_sets import Grid

# A share within this distance of 0 or 1 counts as outside the transition. It is a heuristic: a
# smaller value keeps more of the flat tails in view.
_SETTLED = 0.03
# The vertical gap between intervals of `alpha_half` that would hide each other, also a heuristic.
_LANE = 0.03
_COLUMNS = ["group", "alpha", "recovered", "recovered_low", "recovered_high"]


def with_certified(results: Results) -> pd.DataFrame:
    """Return the share of seeds that recover, with its interval, for each group and sample size.

    A group that was not trained gets, in the same columns, the share of its seeds for which the
    teacher is certified to be the only fit of the data.
    """
    groups, parts = results.thresholds, [results.cells[_COLUMNS]]
    untrained = groups[(groups["status"] == NOT_TRAINED) & groups["alpha_half"].notna()]
    if untrained.empty:
        return parts[0]
    certificates = results.computed("certificates").dropna(subset="n_unique")
    blocks = {group.key: group.certified() for group in results.study.groups}
    for index, key, d in untrained[["group", "d"]].itertuples():
        group_certificates = certificates.merge(certified_by(untrained).loc[[index]])
        sizes = group_certificates.loc[
            group_certificates["seed"].isin(Grid.union(blocks[key]).seeds), "n_unique"
        ]
        shares = Shares.of_thresholds(sizes.to_numpy(float), d, results.fit_settings["confidence"])
        columns = [
            key,
            shares.alpha * d / sample_size_units.divisor(groups, d),
            shares.share,
            shares.low,
            shares.high,
        ]
        parts.append(pd.DataFrame(dict(zip(_COLUMNS, columns, strict=True))))
    return pd.concat([part for part in parts if len(part)], ignore_index=True)


def draw(axes: Axes, cells: pd.DataFrame, look: style.Look) -> None:
    """Plot one group's share of recovered seeds against α, with a bar for each interval.

    `cells` holds the group's rows, and `look` the Matplotlib keywords of its line.
    """
    low, high = cells[["recovered_low", "recovered_high"]].to_numpy(float).T
    axes.plot(cells["alpha"], cells["recovered"], mew=0, lw=1, **look)
    axes.vlines(cells["alpha"], low, high, color=look["color"], lw=0.7, alpha=0.7)
    axes.set(ylabel="share of seeds", ylim=(-0.03, 1.03))


def _key() -> style.Key:
    """Return the legend entry that explains the points and bars of the shares of seeds."""
    return style.key("share of seeds, with its interval", marker="o", lw=1)


def zoom(axes: Axes, cells: pd.DataFrame, also: Sequence[float] = ()) -> None:
    """Limit the x axis to the range in which the share of recovered seeds rises from 0 to 1.

    The range covers the transition of every group in `cells`, and the x values in `also`.
    """
    ends = []
    for _, group_cells in cells.groupby("group"):
        alpha, share = group_cells[["alpha", "recovered"]].to_numpy(float).T
        above_zero, below_one = (
            np.flatnonzero(share > _SETTLED),
            np.flatnonzero(share < 1 - _SETTLED),
        )
        if len(above_zero) and len(below_one):
            places = [above_zero[0] - 2, above_zero[0], below_one[-1], below_one[-1] + 2]
            ends += list(alpha[np.clip(places, 0, len(alpha) - 1)])
    if ends and np.ptp(ends):
        low, high = np.nanmin([*ends, *also]), np.nanmax([*ends, *also])
        axes.set_xlim(axis_scales.widen(axes.xaxis, low, high, 0.04))


def _lanes(lows: Array, highs: Array) -> Array:
    """Return a vertical offset for each interval, so that overlapping intervals get different ones.

    `lows` and `highs` are the intervals' ends. The offsets are one unit apart and centred on 0.
    """
    lanes = np.zeros(len(lows))
    for k in range(len(lows)):
        taken = lanes[:k][(lows[:k] <= highs[k]) & (highs[:k] >= lows[k])]
        lanes[k] = min(set(range(k + 1)) - set(taken))
    return lanes - lanes.max() / 2


def mark_halves(
    axes: Axes, groups: pd.DataFrame, colours: Sequence[ColorType] = ()
) -> list[style.Key]:
    """Mark each group's `alpha_half`, the α at which half of its seeds recover, with its interval.

    `colours`, if given, has a colour for each row of `groups`, in which the interval is
    highlighted. Returns the legend entries, of which there are none if nothing was marked.
    """
    colours = list(itertools.compress(colours, groups["alpha_half"].notna()))
    groups = groups.dropna(subset="alpha_half")
    if groups.empty:
        return []
    axes.axhline(0.5, color="0.8", lw=0.6, zorder=0)
    spans = threshold_marks.error_bars(groups, "alpha_half", "alpha_half")
    look = threshold_marks.half_look(groups)
    at = groups["alpha_half"].to_numpy(float)
    ends = at - spans[0], at + spans[1]
    heights = 0.5 + _LANE * _lanes(*ends)
    if colours:
        axes.hlines(heights, *ends, list(colours), lw=4, alpha=0.5, zorder=5)
    bars = axes.errorbar(at, heights, xerr=spans, capsize=2, elinewidth=0.6, **look)
    return [bars, *threshold_marks.mark_warnings(axes, at, heights, groups)]


def draw_groups(axes: Axes, panel: Panel, cells: pd.DataFrame) -> list[style.Key]:
    """Plot the share of seeds that recover against α, with a curve for each of a panel's groups.

    The shares come from `cells`. The α at which each curve crosses one half is marked. Returns the
    legend entries.
    """
    series, colours = [], []
    for group, group_cells, look in panel.series(cells):
        draw(axes, group_cells, look)
        series.append(style.key(group.label, **look))
        colours.append(look["color"])
    panel.legend(axes, series)
    if "status" not in panel.groups or (panel.groups["status"] != NOT_TRAINED).all():
        axes.set_ylabel("share of seeds that recover")
    axes.set_xlabel(sample_size_units.axis_label(panel.groups))
    axis_scales.scale_sample_axis(axes, panel.groups, cells)
    zoom(axes, cells[cells["group"].isin(panel.groups["group"])])
    return [_key(), *mark_halves(axes, panel.groups, colours)]


def _draw_recovery(axes: Axes, panel: Panel, cells: pd.DataFrame) -> list[style.Key]:
    """Draw one panel of the shares of seeds that recover, and return its legend entries.

    A pale line shows the share for which the teacher is certified to be the only fit or, under
    weight decay, the only one of least trace. Sample sizes at which some runs diverged are marked.
    """
    handles = draw_groups(axes, panel, cells)
    for group, group_cells, look in panel.series(cells):
        decays = group.weight_decay != 0 and pd.notna(group.alpha_least_trace)
        shares = group_cells["least_trace" if decays else "unique"]
        if (decays or pd.notna(group.alpha_statistical)) and shares.notna().any():
            axes.plot(group_cells["alpha"], shares, color=look["color"], lw=3.5, alpha=0.25)
            label = "share certified" + " of least trace" * decays
            handles.append(style.key(label, lw=3.5, alpha=0.25))
        diverged = group_cells["diverged"] > 0
        handles += threshold_marks.mark_where(
            axes, group_cells["alpha"], group_cells["recovered"], diverged, threshold_marks.DIVERGED
        )
    return handles


def recovery(panels: Sequence[Panel], cells: pd.DataFrame) -> Sheet:
    """Return the figure of the share of seeds that recover the teacher, against the sample size.

    `panels` holds the groups to show, and `cells` their measured and certified shares.
    """
    return Sheet.of(panels, functools.partial(_draw_recovery, cells=cells), width=4.6)


def crossings(panels: Sequence[Panel], cells: pd.DataFrame) -> Sheet:
    """Return the figure of the share of seeds that recover, for results that have no certificates.

    `qsweep fit` draws it for a user's table. Of `panels`, only those are kept in which some group
    has an interval for the α at which half of its seeds recover. `cells` holds the shares.
    """
    ends = ["alpha_half_low", "alpha_half_high"]
    panels = [panel for panel in panels if panel.groups[ends].notna().any(axis=None)]
    return Sheet.of(panels, functools.partial(draw_groups, cells=cells), width=4.6)
