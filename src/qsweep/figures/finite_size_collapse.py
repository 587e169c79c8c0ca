"""The figure that collapses the recovery curves of several dimensions d onto one curve.

A recovery curve is the share of seeds that recover the teacher, against the sample size.
"""

import functools

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.special import ndtr, ndtri

from qsweep.analysis.large_d_table import across_d, comparable
from qsweep.analysis.varied_settings import coordinates
from qsweep.figures import panel_grouping, recovery_figure, sample_size_units, style
from qsweep.figures.page_layout import Drawing, Sheet
from qsweep.figures.panel_grouping import Panel
from qsweep.store.result_tables import Results

# How far the collapsed panel extends on either side of 0, in transition widths. The normal law is
# within 0.1% of 0 or 1 there.
_REACH = 2.5


def _draw_collapsed(axes: Axes, panel: Panel, cells: pd.DataFrame) -> list[style.Key]:
    """Plot each group's share of recovered seeds against (α − α_half)/w. Return legend entries.

    α_half is the sample ratio at which half of the seeds recover, and w is the range of α over
    which the share rises from 1/4 to 3/4. A normal distribution function is drawn for comparison.
    """
    series = []
    for group, group_cells, look in panel.series(cells):
        if group.transition_width > 0:
            scaled = (group_cells["alpha"] - group.alpha_half) / group.transition_width
            recovery_figure.draw(axes, group_cells.assign(alpha=scaled), look | {"ls": "none"})
            series.append(style.key(f"{group.label}: {group.transition_width:.2g}", **look))
    panel.legend(axes, series, "$d$: $w$")
    symbol, fine = sample_size_units.symbol(panel.groups), np.linspace(-_REACH, _REACH, 100)
    label = f"$({symbol} - {symbol}_{{1/2}})/w$, with the transition's width $w$"
    axes.set(xlabel=label, xlim=(-_REACH, _REACH))
    # The normal distribution function, scaled so that its quartiles are one width apart.
    normal = ndtr(2 * ndtri(0.75) * fine)
    return list(axes.plot(fine, normal, color=style.INK, lw=0.7, zorder=1, label="normal law"))


def collapse(results: Results) -> Sheet:
    """Return the figure of recovery curves at several dimensions d, and of their collapse.

    Each set of groups that differ only in d gets two panels: the share of seeds that recover
    against the sample size, and the same curves shifted and scaled onto one. A set needs a measured
    transition width at two values of d.
    """
    families = [comparable(groups) for groups in across_d(results.thresholds)]
    families = [groups for groups in families if (groups["transition_width"] > 0).sum() > 1]
    if not families:
        return Sheet([])
    cells, drawings = recovery_figure.with_certified(results), []
    largest_d = pd.concat([groups.tail(1) for groups in families], ignore_index=True)
    labels = coordinates(largest_d).drop(columns="d").assign(m_star=largest_d["m_star"])
    for groups, (_, row) in zip(families, labels.iterrows(), strict=True):
        panel = Panel(
            panel_grouping.title(row.items()), "d", groups.assign(label=groups["d"].map(str))
        )
        views = {"as measured": recovery_figure.draw_groups, "shifted and scaled": _draw_collapsed}
        drawings += [
            Drawing(panel.title, functools.partial(draw, panel=panel, cells=cells), topic)
            for topic, draw in views.items()
        ]
    return Sheet(drawings, width=4.6, columns=2)
