"""Figures of convergence times and final errors against the sample ratio α = n/d.

Each panel has one curve for each group, that is, for each combination of the other settings.
"""

import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from qsweep.analysis.fit_warnings import LOOSE_THRESHOLD, UNSTABLE_RUNS, has_warning
from qsweep.figures import axis_scales, panel_grouping, sample_size_units, style, threshold_marks
from qsweep.figures.page_layout import Sheet
from qsweep.figures.panel_grouping import Panel

# The most groups in one panel of convergence times. A heuristic: more curves hide each other.
_MOST_CURVES = 4

# For each warning about the fitted threshold α_c, the sign that follows α_c in the legend.
_SIGNS = {UNSTABLE_RUNS: "†", LOOSE_THRESHOLD: "‖"}


def _lines(axes: Axes, panel: Panel, cells: pd.DataFrame, column: str) -> None:
    """Plot `column` of the `cells` table against α, with a line for each of the panel's groups."""
    handles = []
    for group, group_cells, look in panel.series(cells):
        axes.plot(group_cells["alpha"], group_cells[column], mew=0, lw=1, **look)
        handles += [style.key(group.label, **look)] * int(group_cells[column].notna().any())
    panel.legend(axes, handles)
    axis_scales.scale_sample_axis(axes, panel.groups, cells)
    axes.set_xlabel(sample_size_units.axis_label(panel.groups))


def _timed(cells: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `cells` whose median convergence time is positive and finite."""
    return cells[cells["median_time"].between(0, np.inf, inclusive="neither")]


def _draw_times(axes: Axes, panel: Panel, cells: pd.DataFrame) -> list[style.Key]:
    """Draw one panel of median convergence times T against α, and return its legend entries.

    A group with a fitted threshold α_c gets its law T = amplitude·(α − α_c)^−θ·(α/α_c)^correction,
    and the interval of α_c on the bottom edge. An inset shows T against α − α_c on log-log axes.
    """
    fitted, symbol = panel.groups["alpha_c"].notna().any(), sample_size_units.symbol(panel.groups)
    inset = axes.inset_axes((0.64, 0.68, 0.35, 0.31)) if fitted else None
    handles: list[style.Key] = []
    times, left_out, decimals = [], 0, 2 + sample_size_units.in_d2(panel.groups)
    for group, group_cells, look in panel.series(_timed(cells)):
        used, unused = group_cells[group_cells["fitted"]], group_cells[~group_cells["fitted"]]
        left_out += len(unused)
        times += group_cells["median_time"].tolist()
        axes.plot(used["alpha"], used["median_time"], ls="none", ms=3.5, **look)
        axes.plot(unused["alpha"], unused["median_time"], ls="none", ms=3.5, mfc="none", **look)
        estimate = group.status
        if inset is not None and pd.notna(group.alpha_c):
            estimate = (
                f"{group.alpha_c:.{decimals}f} ± {group.ci_high - group.alpha_c:.{decimals}f}"
            )
            colour, gaps = look["color"], used["alpha"] - group.alpha_c
            fine = np.geomspace(gaps.min() * 0.7, gaps.max(), 80)
            law = group.amplitude * fine**-group.theta
            law *= (1 + fine / group.alpha_c) ** group.correction
            axes.plot(group.alpha_c + fine, law, color=colour, lw=0.9)
            height = 0.02 + 0.025 * len(handles)
            on_bottom_edge = {"color": colour, "transform": axes.get_xaxis_transform()}
            axes.plot([group.ci_low, group.ci_high], [height, height], lw=1.2, **on_bottom_edge)
            axes.plot(group.alpha_c, height, marker="|", ms=5, mew=1.2, **on_bottom_edge)
            inset.loglog(gaps, used["median_time"], ls="none", ms=1.8, **look)
            inset.loglog(fine, law, color=colour, lw=0.6)
        estimate += "".join(f" {_SIGNS[doubt]}" for doubt in _SIGNS if doubt in str(group.warning))
        mark = look if len(group_cells) else {"ls": "none"}
        handles.append(style.key(f"{group.label}: {estimate}".lstrip(": "), **mark))
    title = f"{panel_grouping.name(panel.variable)}: " if panel.variable else ""
    panel.legend(axes, handles, f"{title}${symbol}_c$")
    axes.set(
        xlabel=sample_size_units.axis_label(panel.groups), ylabel="median convergence time, $T$"
    )
    axis_scales.scale_sample_axis(axes, panel.groups, cells)
    # Room above and below keeps the inset and the intervals clear of the data.
    spread = max(times) / min(times)
    axes.set(yscale="log", ylim=(min(times) / 2 / spread**0.12, max(times) * 2 * spread**0.35))
    if inset is not None:
        inset.set_xlabel(f"${symbol} - {symbol}_c$", fontsize="x-small", labelpad=0)
        inset.set_ylabel("$T$", fontsize="x-small", labelpad=0)
        inset.tick_params(labelsize="xx-small", length=2, pad=1)
        for axis in (inset.xaxis, inset.yaxis):
            axis.set_minor_locator(NullLocator())
            axis.set_major_locator(LogLocator(numticks=4))
        low, high = inset.get_xlim()
        decades = LogLocator(subs=(1, 3) if high < 100 * low else (1,))
        inset.xaxis.set_major_locator(decades if high > 12 * low else MaxNLocator(3))
        inset.xaxis.set_major_formatter("{x:g}")
    keys = [style.key("median over all seeds", marker="o", ls="none")]
    if fitted:
        keys.append(style.key("fitted power law", lw=0.9))
        keys.append(style.key(f"${symbol}_c$, with its interval", marker="|", ms=5, mew=1.2))
    if left_out:
        keys.append(style.key("not fitted: too few recover", marker="o", mfc="none", ls="none"))
    for doubt, sign in _SIGNS.items():
        if has_warning(panel.groups, doubt).any():
            keys.append(style.key(f"{sign} {threshold_marks.DOUBTS[doubt]['label']}", ls="none"))
    return keys


def _draw_mse(axes: Axes, panel: Panel, cells: pd.DataFrame) -> list[style.Key]:
    """Plot each group's mean squared error against the sample size. Return the legend entries."""
    _lines(axes, panel, cells, "mse_mean")
    handles = [style.key(str(threshold_marks.MEAN["label"]), marker="o", lw=1)]
    for _, group_cells, look in panel.series(cells):
        axes.errorbar(
            group_cells["alpha"],
            group_cells["mse_mean"],
            group_cells["mse_error"],
            ls="none",
            c=look["color"],
        )
    logarithmic = axes.get_xscale() == "log" and (cells["mse_mean"] > 0).any()
    axes.set(ylabel=sample_size_units.MSE, yscale="log" if logarithmic else "linear")
    return handles


def _draw_losses(axes: Axes, panel: Panel, cells: pd.DataFrame) -> list[style.Key]:
    """Plot each group's median final population loss against α. Return the legend entries.

    A band shows the quartiles over seeds. The axis is logarithmic, so a loss of exactly 0 is marked
    on the bottom edge.
    """
    positive = cells[["loss_q1", "loss_median", "loss_q3"]].where(lambda losses: losses > 0)
    _lines(axes, panel, cells.assign(**positive), "loss_median")
    handles = [style.key("median over seeds that did not diverge", marker="o", lw=1)]
    handles += [style.key(**threshold_marks.SPREAD)] * int((cells["runs"] > 1).any())
    on_bottom_edge = threshold_marks.ZERO | {
        "transform": axes.get_xaxis_transform(),
        "clip_on": False,
    }
    for _, group_cells, look in panel.series(cells):
        low, high = (
            positive.loc[group_cells.index, "loss_q1"],
            positive.loc[group_cells.index, "loss_q3"],
        )
        axes.fill_between(group_cells["alpha"], low, high, color=look["color"], alpha=0.18, lw=0)
        zero = on_bottom_edge | {"color": look["color"]}
        handles += threshold_marks.mark_where(
            axes, group_cells["alpha"], 0.0, group_cells["loss_median"] == 0, zero
        )
    for level in set(panel.groups["threshold"]):
        if level > positive.min(axis=None) / 10:
            look = {"color": "0.4", "ls": "--", "lw": 0.8}
            handles.append(axes.axhline(level, label="loss threshold, at which runs stop", **look))
    axes.set(yscale="log", ylabel=sample_size_units.LOSS)
    return handles


def draw_errors(axes: Axes, panel: Panel, cells: pd.DataFrame) -> list[style.Key]:
    """Draw one panel of final errors against the sample size, and return its legend entries.

    The error is the mean squared error if sample sizes are in n/d², and otherwise the median
    population loss. `cells` is the study's `cells` table. Sample sizes at which some runs diverged
    are marked. If all runs diverged there is no value, and the mark is on the top edge.
    """
    cells = cells[cells["group"].isin(panel.groups["group"])]
    column = sample_size_units.error_column(panel.groups, cells)
    handles = (_draw_mse if column == "mse_mean" else _draw_losses)(axes, panel, cells)
    handles += threshold_marks.mark_where(
        axes, cells["alpha"], cells[column], cells["diverged"] > 0, threshold_marks.DIVERGED
    )
    top = threshold_marks.DIVERGED | {"transform": axes.get_xaxis_transform(), "clip_on": False}
    top |= {"label": "all runs diverged", "marker": "^"}
    return handles + threshold_marks.mark_where(
        axes, cells["alpha"], 1.0, cells["diverged"] == 1, top
    )


def draw_share(axes: Axes, panel: Panel, cells: pd.DataFrame, column: str) -> None:
    """Plot a share of seeds against α, with a line for each of the panel's groups.

    `column` names the share in the `cells` table, for example "recovered".
    """
    _lines(axes, panel, cells, column)
    axes.set(ylabel="share of seeds that succeed", ylim=(-0.03, 1.03))


def _showing(panels: Sequence[Panel], cells: pd.DataFrame) -> list[Panel]:
    """Return the panels in which at least one group has a row in `cells`."""
    return [panel for panel in panels if panel.groups["group"].isin(cells["group"]).any()]


def extrapolation(panels: Sequence[Panel], cells: pd.DataFrame) -> Sheet:
    """Return the figure of median convergence times against α, with the fitted power laws.

    `panels` holds the groups to show, and `cells` their times. A panel with many groups is split
    into several, and a panel with no finite time is dropped.
    """
    panels = _showing(
        [part for panel in panels for part in panel.thinned(_MOST_CURVES)], _timed(cells)
    )
    return Sheet.of(panels, functools.partial(_draw_times, cells=cells), width=5.0)


def final_loss(panels: Sequence[Panel], cells: pd.DataFrame) -> Sheet:
    """Return the figure of the error at the end of training against the sample size.

    `panels` holds the groups to show, and `cells` their errors. A panel with no positive median
    loss is dropped.
    """
    panels = _showing(panels, cells[cells["loss_median"] > 0])
    return Sheet.of(panels, functools.partial(draw_errors, cells=cells))
