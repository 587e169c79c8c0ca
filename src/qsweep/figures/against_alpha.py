"""Figures against α, with a line for each group: times, recovery and final losses."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from qsweep.figures import marks, panels, style
from qsweep.figures.panels import Panel

_MOST_CURVES = 4  # in a panel of convergence times


def _lines(axes: Any, panel: Panel, cells: pd.DataFrame, column: str) -> None:
    handles = []
    for group, own, look in panel.series(cells):
        sns.lineplot(x=own["alpha"], y=own[column], estimator=None, ax=axes, mew=0, lw=1, **look)
        handles.append(style.key(group.label, **look))
    panel.legend(axes, handles)
    axes.set_xlabel(style.ALPHA)


def _draw_times(axes: Any, panel: Panel, cells: pd.DataFrame) -> list[Any]:
    fitted = panel.groups["alpha_c"].notna().any()
    inset = axes.inset_axes((0.64, 0.68, 0.35, 0.31)) if fitted else None
    handles: list[Any] = []
    times, left_out = [], 0
    for group, own, look in panel.series(cells):
        own = own[(own["median_time"] > 0) & np.isfinite(own["median_time"])]
        used, unused = own[own["fitted"]], own[~own["fitted"]]
        left_out += len(unused)
        times += own["median_time"].tolist()
        axes.plot(used["alpha"], used["median_time"], ls="none", ms=3.5, **look)
        axes.plot(unused["alpha"], unused["median_time"], ls="none", ms=3.5, mfc="none", **look)
        estimate = group.status
        if inset is not None and pd.notna(group.alpha_c):
            estimate = f"{group.alpha_c:.2f} ± {group.ci_high - group.alpha_c:.2f}"
            colour, gaps = look["color"], used["alpha"] - group.alpha_c
            fine = np.geomspace(gaps.min() * 0.7, gaps.max(), 80)
            law = group.amplitude * fine**-group.theta
            law *= (1 + fine / group.alpha_c) ** group.correction
            axes.plot(group.alpha_c + fine, law, color=colour, lw=0.9)
            height = 0.02 + 0.025 * len(handles)
            foot = {"color": colour, "transform": axes.get_xaxis_transform()}
            axes.plot([group.ci_low, group.ci_high], [height, height], lw=1.2, **foot)
            axes.plot(group.alpha_c, height, marker="|", ms=5, mew=1.2, **foot)
            inset.loglog(gaps, used["median_time"], ls="none", ms=1.8, **look)
            inset.loglog(fine, law, color=colour, lw=0.6)
        estimate += " †" * pd.notna(group.warning)
        handles.append(style.key(f"{group.label}: {estimate}".lstrip(": "), **look))
    title = f"{panels.name(panel.variable)}: " if panel.variable else ""
    panel.legend(axes, handles, title + r"$\alpha_c$")
    axes.set(xlabel=style.ALPHA, ylabel="median convergence time, $T$")
    if not times:
        axes.text(0.5, 0.5, "no finite, positive times", ha="center", transform=axes.transAxes)
        return []
    # Room above and below keeps the inset and the intervals clear of the data.
    spread = max(times) / min(times)
    axes.set(yscale="log", ylim=(min(times) / 2 / spread**0.12, max(times) * 2 * spread**0.35))
    if inset is not None:
        inset.set_xlabel(r"$\alpha - \alpha_c$", fontsize=7, labelpad=0)
        inset.set_ylabel("$T$", fontsize=7, labelpad=0)
        inset.tick_params(labelsize=6, length=2, pad=1)
        for axis in (inset.xaxis, inset.yaxis):
            axis.set_minor_locator(NullLocator())
            axis.set_major_locator(LogLocator(numticks=4))
        low, high = inset.get_xlim()
        inset.xaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 100 * low else (1,)))
        inset.xaxis.set_major_formatter("{x:g}")
    keys = [
        style.key("median over all seeds", marker="o", ls="none"),
        style.key("fitted power law", lw=0.9),
        style.key(r"$\alpha_c$, with its $t$ interval", marker="|", ms=5, mew=1.2, lw=1.2),
    ]
    if left_out:
        keys.append(style.key("not fitted: too few recover", marker="o", mfc="none", ls="none"))
    if panel.groups["warning"].notna().any():
        keys.append(style.key(f"† {marks.UNSTABLE['label']}", ls="none"))
    return keys


def _draw_recovery(axes: Any, panel: Panel, cells: pd.DataFrame) -> list[Any]:
    draw_share(axes, panel, cells, "recovered")
    handles = [style.key("recovered", marker="o", lw=1)]
    for group, own, look in panel.series(cells):
        if pd.notna(group.alpha_paper) and own["unique"].notna().any():
            axes.plot(own["alpha"], own["unique"], color=look["color"], lw=3.5, alpha=0.25)
            handles.append(style.key("certified unique", lw=3.5, alpha=0.25))
    return handles


def _draw_losses(axes: Any, panel: Panel, cells: pd.DataFrame) -> list[Any]:
    columns = ["loss_q1", "loss_median", "loss_q3"]
    cells = cells.assign(**{name: cells[name].clip(1e-32, 1e32) for name in columns})
    _lines(axes, panel, cells, "loss_median")
    handles = [style.key("median over seeds", marker="o", lw=1)]
    handles.append(style.key("middle half of the seeds", lw=7, alpha=0.2))
    for _, own, look in panel.series(cells):
        band = {"color": look["color"], "alpha": 0.18, "lw": 0}
        axes.fill_between(own["alpha"], own["loss_q1"], own["loss_q3"], **band)
    lowest = cells.loc[cells["group"].isin(panel.groups["group"]), "loss_q1"].min()
    for level in set(panel.groups["threshold"]):
        if level > lowest / 10:
            look = {"color": "0.4", "ls": "--", "lw": 0.8}
            handles.append(axes.axhline(level, label="threshold, at which runs stop", **look))
    axes.set(yscale="log", ylabel="final population loss, $E$")
    return handles


def draw_share(axes: Any, panel: Panel, cells: pd.DataFrame, column: str) -> None:
    _lines(axes, panel, cells, column)
    axes.set(ylabel="share of seeds", ylim=(-0.03, 1.03))


def extrapolation(dealt: Sequence[Panel], cells: pd.DataFrame) -> Iterator[Figure]:
    dealt = [part for panel in dealt for part in panel.thinned(_MOST_CURVES)]
    return panels.pages(dealt, functools.partial(_draw_times, cells=cells), width=5.0)


def recovery(dealt: Sequence[Panel], cells: pd.DataFrame) -> Iterator[Figure]:
    return panels.pages(dealt, functools.partial(_draw_recovery, cells=cells))


def final_loss(dealt: Sequence[Panel], cells: pd.DataFrame) -> Iterator[Figure]:
    return panels.pages(dealt, functools.partial(_draw_losses, cells=cells))
