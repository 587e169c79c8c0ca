"""The choice between linear and logarithmic axes, and the limits and ticks of such axes.

The ratios at which these functions switch scales or ticks are heuristics for legibility.
"""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import AutoLocator, LogLocator, NullFormatter, NullLocator

from qsweep._util.array_types import Array
from qsweep.analysis.varied_settings import wants_logarithms


def scale_sample_axis(
    axes: Axes, groups: pd.DataFrame, cells: pd.DataFrame, along: str = "x"
) -> bool:
    """Make the sample-size axis logarithmic if the data call for it, and return whether they do.

    They do if the longest grid of sample sizes that `groups` have in `cells` is geometric, or if
    the teachers' eigenvalues decay as a power law. `along` names the axis, "x" or "y".
    """
    grids = cells[cells["group"].isin(groups["group"])].groupby("group")["alpha"]
    longest: pd.Series = max((sizes for _, sizes in grids), key=len, default=[])
    if logarithmic := wants_logarithms(longest, groups):
        axes.set(**{f"{along}scale": "log"})
    return logarithmic


def scale_time_axis(axes: Axes, sample_times: Array) -> None:
    """Make the x axis logarithmic if the increasing `sample_times` are far from evenly spaced."""
    gaps = np.diff(sample_times)
    if len(gaps) and gaps.max() > 5 * gaps.min():
        axes.set_xscale("log", nonpositive="mask")


def scale_signed_axis(axes: Axes, values: Array) -> None:
    """Give the y axis a symmetric log scale if the magnitudes of `values` span decades.

    That scale shows both signs: it is linear next to 0, and logarithmic farther out.
    """
    magnitudes = np.abs(values[np.isfinite(values)])
    if len(magnitudes) and magnitudes.max() > 30 * (small := np.quantile(magnitudes, 0.2)):
        axes.set_yscale(
            "symlog", linthresh=10 ** np.ceil(np.log10(max(small, magnitudes.max() / 1e4)))
        )


def widen(axis: Axis, low: float, high: float, share: float) -> tuple[float, float]:
    """Return the axis limits `low` and `high`, each moved outwards by a margin.

    The margin is `share` times the distance between the limits, measured on the scale of `axis`. On
    a logarithmic axis, `low` is first raised to at least `high`/1000.
    """
    scale = axis.get_transform()
    ends = scale.transform([max(low, high / 1e3) if axis.get_scale() == "log" else low, high])
    low, high = scale.inverted().transform(ends + share * np.ptp(ends) * np.array([-1, 1]))
    return low, high


def tidy_ticks(axes: Axes) -> None:
    """Adjust the ticks of logarithmic axes to the number of decades in view.

    Over few decades, ticks are added between the powers of ten, which are too few to read values
    by. Over many decades, the minor ticks are removed: they tell the reader nothing, and take half
    of the drawing time.
    """
    for axis in (axes.xaxis, axes.yaxis):
        low, high = sorted(axis.get_view_interval())
        if axis.get_scale() != "linear" and high > 300 * low:
            axis.set_minor_locator(NullLocator())
        elif isinstance(axis.get_major_locator(), LogLocator) and high < 100 * low:
            digits = (1, 2, 5) if high > 10 * low else (1, 2, 3, 5, 7)
            axis.set_major_locator(LogLocator(subs=digits) if high > 3 * low else AutoLocator())
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
