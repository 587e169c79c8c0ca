"""The two coloured maps of the phase diagram, each over the sample size and one other setting.

One map shades the share of seeds that recover the teacher, over just the region that was measured.
The other shows the final error as tiles, for settings under which no run recovers.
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

# The edges of ten bands of colour, widened slightly so that shares of 0 and 1 fall inside.
_LEVELS = np.linspace(-1e-9, 1 + 1e-9, 11)
_COLOURS = LinearSegmentedColormap.from_list("share", ["#e6ddd0", "#d5e3ea", "#79b0d9"])
_SHARE = ScalarMappable(BoundaryNorm(_LEVELS, _COLOURS.N), _COLOURS)
_DOT: style.Look = {"color": "0.35", "marker": ".", "ms": 2.2, "mew": 0, "ls": "none", "zorder": 2}


class Column(NamedTuple):
    """One vertical line of the recovery map: a group's shares of recovered seeds along α = n/d.

    Attributes:
        x: The group's position on the horizontal axis.
        alpha: The measured sample ratios α, in increasing order.
        share: The share of seeds that recover at each α.
        boundary: The group's recovery threshold in α, or NaN if it has none.
        step: The change in α that one more sample makes.
    """

    x: float
    alpha: Array
    share: Array
    boundary: float
    step: float

    def knots(self) -> Array:
        """Return the column's lowest α, its recovery threshold and its highest α.

        The midpoint stands in for a threshold that is missing or out of that range. A column with
        only one measured α is given the height of one sample.
        """
        low, high = self.alpha[[0, -1]] + self.step / 2 * (len(self.alpha) == 1) * np.array([-1, 1])
        return np.array(
            [low, self.boundary if low < self.boundary < high else (low + high) / 2, high]
        )


def fill_shares(axes: Axes, columns: Sequence[Column], width: float) -> list[style.Key]:
    """Shade the share of seeds that recover between the `columns`, and return the legend entries.

    A single column is shaded as a strip of the given `width`. Dots mark the measured points.
    Neighbouring columns are interpolated at equal relative distances from their thresholds, because
    interpolating at equal α would draw a staircase where the threshold slopes.
    """
    for column in columns:
        dots = axes.plot(np.full(len(column.alpha), column.x), column.alpha, **_DOT)
    if len(columns) == 1:
        columns = [columns[0]._replace(x=columns[0].x + side * width / 2) for side in (-1, 1)]
    places = [np.interp(col.alpha, col.knots(), [0, 1, 2]) for col in columns]
    mesh = np.unique(np.concatenate([[0, 1, 2], *places]))
    alpha = np.array([np.interp(mesh, [0, 1, 2], col.knots()) for col in columns])
    share = np.array(
        [
            np.interp(heights, col.alpha, col.share)
            for heights, col in zip(alpha, columns, strict=True)
        ]
    )
    x = np.outer([col.x for col in columns], np.ones(len(mesh)))
    shading = axes.contourf(x, alpha, share, _LEVELS, cmap=_SHARE.cmap, norm=_SHARE.norm, zorder=1)
    shading.set(edgecolor="face", linewidth=0.2)  # or PDF viewers show seams between levels
    dots[0].set_label("where runs were made")
    return list(dots)


def colour_bar(all_axes: Sequence[Axes], label: str) -> None:
    """Add one colour bar for the share of seeds that recover, if any of the axes shows that map.

    The bar has the given `label`, and stands beside the map that is farthest to the right.
    """
    maps = [axes for axes in all_axes if axes.findobj(ContourSet)]
    if not maps:
        return
    axes = max(maps, key=lambda axes: axes.get_position().x1)
    bar_axes = axes.inset_axes((1.03, 0, 0.04, 1))
    bar = axes.figure.colorbar(_SHARE, cax=bar_axes, ticks=np.linspace(0, 1, 6))
    bar.set_label(label)
    bar.minorticks_off()
    assert bar.solids is not None
    bar.solids.set(rasterized=False, edgecolor="face")


def _edges(centres: Array, logarithmic: bool) -> Array:
    """Return the edges of tiles with the given centres: halfway between neighbouring centres.

    The outer tiles are symmetric about their centres. If `logarithmic`, all distances are measured
    on a logarithmic scale.
    """
    places = np.log(centres) if logarithmic else centres
    gaps = np.diff(places) if len(places) > 1 else [0.1 * (1 if logarithmic else places[0])]
    edges = np.append(
        places - np.append(gaps[0], gaps)[: len(places)] / 2, places[-1] + gaps[-1] / 2
    )
    return np.exp(edges) if logarithmic else edges


def draw_error_tiles(axes: Axes, panel: Panel, cells: pd.DataFrame) -> list[style.Key]:
    """Draw the final error as a coloured tile for each group and sample size of a panel.

    The logarithmic colour scale spans the errors in all of `cells`, so that panels can be compared.
    Returns the legend entries for the marks of diverged runs and of zero errors.
    """
    import seaborn as sns

    column = sample_size_units.error_column(panel.groups, cells)
    positive_errors = cells[column][cells[column] > 0]
    norm = LogNorm(positive_errors.min() / 1.1, positive_errors.max() * 1.1)
    cells, colours = cells[cells["group"].isin(panel.groups["group"])], sns.cm.mako_r
    logarithmic, handles = axis_scales.scale_sample_axis(axes, panel.groups, cells, along="y"), []
    for x, (_, group_cells, _) in enumerate(panel.series(cells)):
        if len(group_cells):
            edges, values = (
                _edges(group_cells["alpha"].to_numpy(), logarithmic),
                group_cells[[column]].to_numpy(),
            )
            tiles = axes.pcolormesh([x - 0.47, x + 0.47], edges, values, norm=norm, cmap=colours)
            tiles.set(edgecolor="face", linewidth=0.6)  # or PDF viewers show seams between tiles
        handles += threshold_marks.mark_where(
            axes, x, group_cells["alpha"], group_cells["diverged"] > 0, threshold_marks.DIVERGED
        )
        handles += threshold_marks.mark_where(
            axes, x, group_cells["alpha"], group_cells[column] == 0, threshold_marks.ZERO
        )
    panel.name_columns(axes, np.arange(len(panel.groups), dtype=float))
    axes.set(
        xlim=(-0.5, len(panel.groups) - 0.5), ylabel=sample_size_units.axis_label(panel.groups)
    )
    bar = axes.figure.colorbar(tiles, cax=axes.inset_axes((1.03, 0, 0.04, 1)))
    bar.set_label(
        f"mean {sample_size_units.MSE}"
        if column == "mse_mean"
        else f"median {sample_size_units.LOSS}"
    )
    assert bar.solids is not None
    bar.solids.set(rasterized=False, edgecolor="face")
    return handles
