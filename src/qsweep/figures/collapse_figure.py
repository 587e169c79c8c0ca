"""The share that recovers at each d, and the same curves shifted and scaled onto one."""

import functools

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.special import ndtr, ndtri

from qsweep.analysis.limits_table import across_d, comparable
from qsweep.analysis.varied_settings import coordinates
from qsweep.figures import panel_grouping, recovery_figure, sample_size_units, style
from qsweep.figures.page_layout import Drawing, Sheet
from qsweep.figures.panel_grouping import Panel
from qsweep.store.results import Results

_REACH = 2.5  # widths on either side of the half point


def _draw_collapsed(axes: Axes, panel: Panel, cells: pd.DataFrame) -> list[style.Key]:
    series = []
    for group, own, look in panel.series(cells):
        if group.transition_width > 0:
            scaled = (own["alpha"] - group.alpha_half) / group.transition_width
            recovery_figure.draw(axes, own.assign(alpha=scaled), look | {"ls": "none"})
            series.append(style.key(f"{group.label}: {group.transition_width:.2g}", **look))
    panel.legend(axes, series, "$d$: $w$")
    symbol, fine = sample_size_units.symbol(panel.groups), np.linspace(-_REACH, _REACH, 100)
    label = f"$({symbol} - {symbol}_{{1/2}})/w$, with the transition's width $w$"
    axes.set(xlabel=label, xlim=(-_REACH, _REACH))
    normal = ndtr(2 * ndtri(0.75) * fine)
    return list(axes.plot(fine, normal, color=style.INK, lw=0.7, zorder=1, label="normal law"))


def collapse(results: Results) -> Sheet:
    """Two panels for each set of groups that differ only in d."""
    families = [comparable(groups) for groups in across_d(results.thresholds)]
    families = [own for own in families if (own["transition_width"] > 0).sum() > 1]
    if not families:
        return Sheet([])
    cells, drawings = recovery_figure.with_certified(results), []
    lasts = pd.concat([groups.tail(1) for groups in families], ignore_index=True)
    labels = coordinates(lasts).drop(columns="d").assign(m_star=lasts["m_star"])
    for groups, (_, row) in zip(families, labels.iterrows(), strict=True):
        panel = Panel(
            panel_grouping.title(row.items()), "d", groups.assign(label=groups["d"].map(str))
        )
        for draw in (recovery_figure.draw_groups, _draw_collapsed):
            drawings.append(Drawing(panel.title, functools.partial(draw, panel=panel, cells=cells)))
    return Sheet(drawings, width=4.6, columns=2)
