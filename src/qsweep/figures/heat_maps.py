"""A filled map of the share of seeds that recover, over just the region that was measured.

The final error over the sample size and one setting: the result where nothing recovers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm, LinearSegmentedColormap, LogNorm
from matplotlib.contour import ContourSet

from qsweep._util.array_types import Array
from qsweep.figures import axis_scales, sample_size_units, style, threshold_marks
from qsweep.figures.panel_grouping import Panel

_LEVELS = np.linspace(-1e-9, 1 + 1e-9, 11)
_COLOURS = LinearSegmentedColormap.from_list("share", ["#e6ddd0", "#d5e3ea", "#79b0d9"])
_SHARE = ScalarMappable(BoundaryNorm(_LEVELS, _COLOURS.N), _COLOURS)
_DOT: style.Look = {"color": "0.35", "marker": ".", "ms": 2.2, "mew": 0, "ls": "none", "zorder": 2}


class Column(NamedTuple):
    """One group's cells, at its place on the horizontal axis."""

    x: float
    alpha: Array
    share: Array
    pivot: float  # its boundary, or NaN
    step: float  # of α, from one n to the next

    def knots(self) -> Array:
        """The lowest α, the boundary and the highest. A lone cell is one n tall."""
        low, high = self.alpha[[0, -1]] + self.step / 2 * (len(self.alpha) == 1) * np.array([-1, 1])
        return np.array([low, self.pivot if low < self.pivot < high else (low + high) / 2, high])


def fill(axes: Axes, columns: Sequence[Column], width: float) -> list[style.Key]:
    """Shade from the first column to the last, or `width` about a lone one.

    Neighbours are blended at equal distances from their boundaries. Blending at equal α would
    draw a staircase where the boundary slopes.
    """
    for column in columns:
        dots = axes.plot(np.full(len(column.alpha), column.x), column.alpha, **_DOT)
    if len(columns) == 1:
        columns = [columns[0]._replace(x=columns[0].x + side * width / 2) for side in (-1, 1)]
    places = [np.interp(c.alpha, c.knots(), [0, 1, 2]) for c in columns]
    mesh = np.unique(np.concatenate([[0, 1, 2], *places]))
    alpha = np.array([np.interp(mesh, [0, 1, 2], c.knots()) for c in columns])
    share = np.array([np.interp(a, c.alpha, c.share) for a, c in zip(alpha, columns, strict=True)])
    x = np.outer([c.x for c in columns], np.ones(len(mesh)))
    shading = axes.contourf(x, alpha, share, _LEVELS, cmap=_SHARE.cmap, norm=_SHARE.norm, zorder=1)
    shading.set(edgecolor="face", linewidth=0.2)  # or a viewer shows seams between the levels
    dots[0].set_label("measured cell")
    return list(dots)


def colour_bar(cells: Sequence[Axes]) -> None:
    maps = [axes for axes in cells if axes.findobj(ContourSet)]
    if not maps:
        return
    figure = maps[-1].figure
    if isinstance(figure, style.Page) and not any(axes.child_axes for axes in cells):
        # The bar gets a margin of its own: the layout cannot place one beside nested axes.
        inch = style.in_ems(1) / figure.get_figwidth()
        figure.set_layout_engine("constrained", rect=(0, 0, 1 - 0.75 * inch, 1))
        place = figure.add_axes((1 - 0.68 * inch, 0.4, 0.1 * inch, 0.5))
    else:
        place = maps[-1].inset_axes((1.03, 0, 0.04, 1))
    bar = figure.colorbar(_SHARE, cax=place, ticks=np.linspace(0, 1, 6))
    bar.set_label("share of seeds that recover")
    bar.minorticks_off()
    assert bar.solids is not None
    bar.solids.set(rasterized=False, edgecolor="face")


def _edges(centres: Array, logarithmic: bool) -> Array:
    places = np.log(centres) if logarithmic else centres
    gaps = np.diff(places) if len(places) > 1 else [0.1 * (1 if logarithmic else places[0])]
    edges = np.append(
        places - np.append(gaps[0], gaps)[: len(places)] / 2, places[-1] + gaps[-1] / 2
    )
    return np.exp(edges) if logarithmic else edges


def draw(axes: Axes, panel: Panel, cells: pd.DataFrame) -> list[style.Key]:
    """A tile for each of the panel's cells, on a scale that spans all `cells`."""
    import seaborn as sns

    column = sample_size_units.error(panel.groups, cells)
    sizes = cells[column][cells[column] > 0]
    norm = LogNorm(sizes.min() / 1.1, sizes.max() * 1.1)
    cells, colours = cells[cells["group"].isin(panel.groups["group"])], sns.cm.mako_r
    logarithmic, handles = axis_scales.samples(axes, panel.groups, cells, along="y"), []
    for x, (_, own, _) in enumerate(panel.series(cells)):
        if len(own):
            edges, values = _edges(own["alpha"].to_numpy(), logarithmic), own[[column]].to_numpy()
            tiles = axes.pcolormesh([x - 0.47, x + 0.47], edges, values, norm=norm, cmap=colours)
            tiles.set(edgecolor="face", linewidth=0.6)  # or a viewer shows seams
        handles += threshold_marks.some(
            axes, x, own["alpha"], own["diverged"] > 0, threshold_marks.DIVERGED
        )
        handles += threshold_marks.some(
            axes, x, own["alpha"], own[column] == 0, threshold_marks.ZERO
        )
    panel.name_columns(axes, np.arange(len(panel.groups), dtype=float))
    axes.set(xlim=(-0.5, len(panel.groups) - 0.5), ylabel=sample_size_units.samples(panel.groups))
    bar = axes.figure.colorbar(tiles, cax=axes.inset_axes((1.03, 0, 0.04, 1)))
    bar.set_label(
        f"mean {sample_size_units.MSE}"
        if column == "mse_mean"
        else f"median {sample_size_units.LOSS}"
    )
    assert bar.solids is not None
    bar.solids.set(rasterized=False, edgecolor="face")
    return handles
