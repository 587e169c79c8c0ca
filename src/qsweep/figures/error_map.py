"""The final error over the sample size and one setting: the result where nothing recovers."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from qsweep._util.array_types import Array
from qsweep.figures import axis_scales, style, threshold_marks, units
from qsweep.figures.panel_grouping import Panel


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

    column = units.error(panel.groups, cells)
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
    axes.set(xlim=(-0.5, len(panel.groups) - 0.5), ylabel=units.samples(panel.groups))
    bar = axes.figure.colorbar(tiles, cax=axes.inset_axes((1.03, 0, 0.04, 1)))
    bar.set_label(f"mean {units.MSE}" if column == "mse_mean" else f"median {units.LOSS}")
    assert bar.solids is not None
    bar.solids.set(rasterized=False, edgecolor="face")
    return handles
