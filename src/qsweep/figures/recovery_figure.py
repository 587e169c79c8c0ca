"""The share of seeds that recover, with its error bars, over the range where it changes."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from qsweep._util.array_types import Array
from qsweep.analysis.half_recovery import Shares
from qsweep.analysis.thresholds_table import NOT_TRAINED
from qsweep.analysis.varied_settings import CERTIFIED_BY
from qsweep.figures import axis_scales, sample_size_units, style, threshold_marks
from qsweep.figures.page_layout import Sheet
from qsweep.figures.panel_grouping import Panel
from qsweep.store.results import Results
from qsweep.store.run_grid import Grid

_SETTLED = 0.03  # a share this near to 0 or 1 has stopped changing
_LANE = 0.03  # between the intervals on half points that would hide each other
_COLUMNS = ["group", "alpha", "recovered", "recovered_low", "recovered_high"]


def with_certified(results: Results) -> pd.DataFrame:
    """The cells' shares and, for each group with no runs, the shares that are certified."""
    groups, parts = results.thresholds, [results.cells[_COLUMNS]]
    untrained = groups[(groups["status"] == NOT_TRAINED) & groups["alpha_half"].notna()]
    if untrained.empty:
        return parts[0]
    certificates = results.computed("certificates").dropna(subset="n_unique")
    blocks = {group.key: group.certified() for group in results.study.groups}
    for index, key, d in untrained[["group", "d"]].itertuples():
        own = certificates.merge(untrained.loc[[index], CERTIFIED_BY])
        sizes = own.loc[own["seed"].isin(Grid.union(blocks[key]).seeds), "n_unique"]
        found = Shares.of_thresholds(sizes.to_numpy(float), d, results.fit_settings["confidence"])
        columns = [
            key,
            found.alpha * d / sample_size_units.per(groups, d),
            found.share,
            found.low,
            found.high,
        ]
        parts.append(pd.DataFrame(dict(zip(_COLUMNS, columns, strict=True))))
    return pd.concat([part for part in parts if len(part)], ignore_index=True)


def draw(axes: Axes, cells: pd.DataFrame, look: style.Look) -> None:
    """One group's shares."""
    low, high = cells[["recovered_low", "recovered_high"]].to_numpy(float).T
    axes.plot(cells["alpha"], cells["recovered"], mew=0, lw=1, **look)
    axes.vlines(cells["alpha"], low, high, color=look["color"], lw=0.7, alpha=0.7)
    axes.set(ylabel="share of seeds", ylim=(-0.03, 1.03))


def _key() -> style.Key:
    return style.key("share of seeds, with its interval", marker="o", lw=1)


def zoom(axes: Axes, cells: pd.DataFrame, also: Sequence[float] = ()) -> None:
    """Cut the axis where every group's share has settled, but keep these places in view."""
    ends = []
    for _, own in cells.groupby("group"):
        alpha, share = own[["alpha", "recovered"]].to_numpy(float).T
        risen, short = np.flatnonzero(share > _SETTLED), np.flatnonzero(share < 1 - _SETTLED)
        if len(risen) and len(short):
            places = [risen[0] - 2, risen[0], short[-1], short[-1] + 2]
            ends += list(alpha[np.clip(places, 0, len(alpha) - 1)])
    if ends and np.ptp(ends):
        low, high = np.nanmin([*ends, *also]), np.nanmax([*ends, *also])
        axes.set_xlim(axis_scales.widen(axes.xaxis, low, high, 0.04))


def _lanes(lows: Array, highs: Array) -> Array:
    """A number for each interval, about 0, that differs between those that overlap."""
    lanes = np.zeros(len(lows))
    for k in range(len(lows)):
        taken = lanes[:k][(lows[:k] <= highs[k]) & (highs[:k] >= lows[k])]
        lanes[k] = min(set(range(k + 1)) - set(taken))
    return lanes - lanes.max() / 2


def mark_halves(
    axes: Axes, groups: pd.DataFrame, colours: Sequence[ColorType] = ()
) -> list[style.Key]:
    """Each group's `alpha_half` with its interval. The legend entry, if there were any."""
    colours = list(itertools.compress(colours, groups["alpha_half"].notna()))
    groups = groups.dropna(subset="alpha_half")
    if groups.empty:
        return []
    axes.axhline(0.5, color="0.8", lw=0.6, zorder=0)
    spans, look = (
        threshold_marks.errors(groups, "alpha_half", "alpha_half"),
        threshold_marks.half(groups),
    )
    at = groups["alpha_half"].to_numpy(float)
    ends = at - spans[0], at + spans[1]
    heights = 0.5 + _LANE * _lanes(*ends)
    if colours:
        axes.hlines(heights, *ends, list(colours), lw=4, alpha=0.5, zorder=5)
    bars = axes.errorbar(at, heights, xerr=spans, capsize=2, elinewidth=0.6, **look)
    return [bars, *threshold_marks.doubts(axes, at, heights, groups)]


def draw_groups(axes: Axes, panel: Panel, cells: pd.DataFrame) -> list[style.Key]:
    series, colours = [], []
    for group, own, look in panel.series(cells):
        draw(axes, own, look)
        series.append(style.key(group.label, **look))
        colours.append(look["color"])
    panel.legend(axes, series)
    axes.set_xlabel(sample_size_units.samples(panel.groups))
    axis_scales.samples(axes, panel.groups, cells)
    zoom(axes, cells[cells["group"].isin(panel.groups["group"])])
    return [_key(), *mark_halves(axes, panel.groups, colours)]


def _draw_recovery(axes: Axes, panel: Panel, cells: pd.DataFrame) -> list[style.Key]:
    handles = draw_groups(axes, panel, cells)
    for group, own, look in panel.series(cells):
        if pd.notna(group.alpha_paper) and own["unique"].notna().any():
            axes.plot(own["alpha"], own["unique"], color=look["color"], lw=3.5, alpha=0.25)
            handles.append(style.key("certified unique", lw=3.5, alpha=0.25))
        diverged = own["diverged"] > 0
        handles += threshold_marks.some(
            axes, own["alpha"], own["recovered"], diverged, threshold_marks.DIVERGED
        )
    return handles


def recovery(dealt: Sequence[Panel], cells: pd.DataFrame) -> Sheet:
    return Sheet.of(dealt, functools.partial(_draw_recovery, cells=cells), width=4.6)


def crossings(dealt: Sequence[Panel], cells: pd.DataFrame) -> Sheet:
    """For a table with no certificates: the panels in which some half point has an interval."""
    ends = ["alpha_half_low", "alpha_half_high"]
    dealt = [panel for panel in dealt if panel.groups[ends].notna().any(axis=None)]
    return Sheet.of(dealt, functools.partial(draw_groups, cells=cells), width=4.6)
