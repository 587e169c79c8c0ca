"""The phase diagram: where descent finds the teacher."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.cm import ScalarMappable
from matplotlib.collections import QuadMesh
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from qsweep.analysis.power_law import ZERO_TIME
from qsweep.figures import panels, style
from qsweep.figures.panels import Panel
from qsweep.model.losses import Array
from qsweep.theory.thresholds import paper_samples, statistical_dimension

SHARE = ScalarMappable(Normalize(0, 1), sns.blend_palette(["white", "#5b9fd0"], as_cmap=True))
_FAILED, _ALGEBRAIC, _EXPONENTIAL = "#ececec", "#fdf6dc", "#e0f1e8"

# Estimates of the boundary between the phases, the most direct first.
_MEASURES = ["alpha_half", "alpha_c", "alpha_unique", "alpha_statistical"]

THEORY: list[tuple[Any, dict[str, Any]]] = [
    (paper_samples, {"label": "the paper's threshold (A.16)", "color": style.INK, "ls": "-"}),
    (statistical_dimension, {"label": "statistical dimension", "color": style.INK, "ls": ":"}),
]
FITTED = {
    "label": r"fitted $\alpha_c$, with its $t$ interval",
    **{"color": style.VERMILION, "marker": "o", "ms": 4, "ls": "none", "zorder": 5},
}
CERTIFIED = {
    "label": "certified median, with its interval",
    **{"color": "black", "marker": "D", "ms": 6, "mfc": "none", "mew": 0.8, "ls": "none"},
}
HALF = {"label": "half of the seeds recover", "color": "black", "marker": "x", "ls": "none"}


def mark(
    axes: Any, x: Array, rows: pd.DataFrame, value: str, interval: str, look: Any
) -> list[Any]:
    """Draw a column of estimates with their intervals. The legend entry, if there were any."""
    if rows[value].isna().all():
        return []
    errors = None
    if interval:
        ends = rows[[f"{interval}_low", f"{interval}_high"]].to_numpy(float).T
        errors = np.nan_to_num(np.abs(ends - rows[value].to_numpy(float)))
    return [axes.errorbar(x, rows[value], errors, elinewidth=0.9, capsize=1.5, **look)]


def _strip(axes: Any, x: float, width: float, cells: pd.DataFrame, d: int, ceiling: float) -> None:
    """A column of cells, coloured by the share of seeds that recovered."""
    if cells.empty:
        return
    alpha = cells["alpha"].to_numpy()
    edges = np.array([alpha[0] - 0.5 / d, *(alpha[1:] + alpha[:-1]) / 2, alpha[-1] + 0.5 / d])
    edges, sides = np.minimum(edges, ceiling), [x - width / 2, x + width / 2]
    look = {"cmap": SHARE.cmap, "norm": SHARE.norm, "edgecolors": "face", "lw": 0.3, "zorder": 2}
    axes.pcolormesh(sides, edges, cells[["recovered"]], **look)
    outline = {"fill": False, "ec": "0.6", "lw": 0.3, "zorder": 2}
    axes.bar(x, edges[-1] - edges[0], width, edges[0], **outline)


def _label(axes: Any, x: float, y: float, text: str, ha: str = "center") -> None:
    axes.text(x, y, text, fontsize=8, ha=ha, va="center", transform=axes.transAxes, zorder=6)


def _phases(axes: Any, panel: Panel, x: Array) -> None:
    """Shade and name the phases, either side of the measured boundary."""
    groups = panel.groups
    boundary = groups[_MEASURES].astype(float).bfill(axis=1).iloc[:, 0].to_numpy()
    (left, right), top = axes.get_xlim(), axes.get_ylim()[1]
    full_rank = (groups["m_star"] >= groups["d"]).to_numpy()
    if panel.variable == "m_star":
        split = np.clip(groups["d"].iloc[0], left, right)
    elif full_rank.all() or not full_rank.any():
        split = left if full_rank.all() else right
    else:
        return
    edge = np.unique([left, split, right, *x])
    height = np.interp(edge, x, boundary)
    share = (split - left) / (right - left)
    # An orthonormal teacher of full rank is where the student starts.
    trivial = (groups["status"] == ZERO_TIME).any()
    end = split if trivial else right
    axes.fill_between(edge, 0, height, edge <= end, color=_FAILED, lw=0)
    axes.fill_between(edge, height, top, edge <= split, color=_ALGEBRAIC, lw=0)
    axes.fill_between(edge, 0 if trivial else height, top, edge >= split, fc=_EXPONENTIAL, lw=0)
    if end > left:
        _label(axes, 0.6 * (end - left) / (right - left), 0.07, "no recovery")
    if share > 0:
        _label(axes, share / 2, 0.935, r"recovery, $E \sim 1/t^2$")
    if share < 1:
        words = "$A(0) = A^*$:\nno training" if trivial else "exponential\nrecovery"
        _label(axes, (1 + share) / 2, 0.935, words)


def _positions(axes: Any, panel: Panel) -> tuple[Array, float]:
    """Set up the horizontal axis. The groups' places on it, and the width of their strips."""
    groups = panel.groups
    if panel.variable == "m_star":
        x, d = groups["m_star"].to_numpy(float), groups["d"].iloc[0]
        right = max(x[-1] + 0.7, 1.35 * d if x[-1] >= d / 2 else 0)
        axes.set(xlim=(max(0, x[0] - 0.06 * right - 0.3), right), xlabel="teacher width, $m^*$")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        return x, min(0.5 * np.diff(x).min(), right / 25)
    x = np.arange(len(groups), dtype=float)
    if panel.variable == "d":
        x = np.log2(groups["d"].to_numpy(float))
    gap = np.diff(x).min()
    names = {"d": "input dimension, $d$", "m": "student width, $m$"}
    axes.set(xlim=(x[0] - gap / 2, x[-1] + gap / 2))
    axes.set_xlabel(names.get(str(panel.variable), panels.name(str(panel.variable))))
    crowded = groups["label"].str.len().sum() > 36
    axes.set_xticks(x, groups["label"], **({"rotation": 35, "ha": "right"} if crowded else {}))
    return x, min(0.5 * gap, (np.ptp(x) + gap) / 20)


def _theory(axes: Any, panel: Panel, x: Array) -> list[Any]:
    groups = panel.groups
    valid = groups["alpha_paper"].notna().to_numpy()
    if not valid.any():
        return []
    lines = []
    for samples, look in THEORY:
        if panel.variable == "m_star" and valid.all():
            d = groups["d"].iloc[0]
            at = np.linspace(max(axes.get_xlim()[0], 1), axes.get_xlim()[1], 100)
            values = [samples(d, m_star) / d for m_star in at]
        else:
            values = [samples(g.d, g.m_star) / g.d for g in groups.itertuples()]
            at, values = x, np.where(valid, values, np.nan).tolist()
            if panel.variable != "d":  # a short level stroke for each value of an axis
                at = np.add.outer(x, [-0.5, 0.5]).ravel()
                values = np.repeat(values, 2).tolist()
        lines += axes.plot(at, values, lw=1, zorder=3, **look)
    return lines


def _draw_lone(axes: Any, panel: Panel, cells: pd.DataFrame) -> list[Any]:
    """One group: the share that recovers against α, with each threshold beside it."""
    group = panel.groups.iloc[0]
    own = cells[cells["group"] == group["group"]]
    handles = []
    if len(own):
        look = {"color": style.BLUE, "marker": "o", "label": "measured", "clip_on": False}
        handles += axes.plot(own["alpha"], own["recovered"], **look)
    for (_, look), column in zip(THEORY, ["alpha_paper", "alpha_statistical"], strict=True):
        if pd.notna(group[column]):
            handles.append(axes.axvline(group[column], lw=1, **look))
    for y, value, interval, look in [
        (0.5, "alpha_c", "ci", FITTED),
        (0.4, "alpha_unique", "alpha_unique", CERTIFIED),
    ]:
        if pd.notna(group[value]):
            ends = group[[f"{interval}_low", f"{interval}_high"]].to_numpy(float)
            errors = np.nan_to_num(np.abs(ends - group[value]))[:, None]
            handles.append(axes.errorbar(group[value], y, xerr=errors, capsize=1.5, **look))
    if pd.isna(group["alpha_c"]):
        _label(axes, 0.98, 0.2, rf"no fitted $\alpha_c$: {group['status']}", ha="right")
    axes.set(xlabel=style.ALPHA, ylabel="share of seeds that recover", ylim=(-0.03, 1.03))
    return handles


def _draw(axes: Any, panel: Panel, cells: pd.DataFrame) -> list[Any]:
    if panel.variable is None:
        return _draw_lone(axes, panel, cells)
    groups = panel.groups
    x, width = _positions(axes, panel)
    own = cells[cells["group"].isin(groups["group"])]
    ceiling = 1.4 * groups[_MEASURES].max().max()
    if groups[_MEASURES].isna().all(axis=1).any():  # nothing says where to look, so show all
        ceiling = np.fmax(ceiling, 1.05 * own["alpha"].max())
    # The strips stop short of the top, to leave room for the names of the phases.
    axes.set(ylim=(0, np.nan_to_num(ceiling, nan=1.0) / 0.87), ylabel=style.ALPHA)
    for place, group in zip(x, groups.itertuples(), strict=True):
        _strip(axes, place, width, own[own["group"] == group.group], group.d, ceiling)
    handles = _theory(axes, panel, x)
    handles += mark(axes, x, groups, "alpha_c", "ci", FITTED)
    handles += mark(axes, x, groups, "alpha_unique", "alpha_unique", CERTIFIED | {"zorder": 4})
    beyond_theory = groups["alpha_paper"].isna()
    unfitted = groups["alpha_c"].isna() & (groups["status"] != ZERO_TIME)
    if (beyond_theory | unfitted).any():
        handles += mark(axes, x, groups, "alpha_half", "", HALF | {"zorder": 6})
    if not beyond_theory.any():
        _phases(axes, panel, x)
        if groups["alpha_half"].notna().any():
            handles.append(Patch(fc=_FAILED, label="fewer than half of the seeds recover"))
    return handles


def _colour_bar(figure: Figure, axes: list[Any]) -> None:
    if any(isinstance(item, QuadMesh) for one in axes for item in one.collections):
        bar = figure.colorbar(SHARE, ax=axes, shrink=0.8, aspect=30, pad=0.015)
        bar.set_label("strips: share of seeds that recover")
        assert bar.solids is not None
        bar.solids.set(rasterized=False, edgecolor="face")


def phase_diagram(groups: pd.DataFrame, cells: pd.DataFrame) -> Iterator[Figure]:
    dealt = panels.deal(groups, widths_first=True)
    return panels.pages(dealt, functools.partial(_draw, cells=cells), _colour_bar)
