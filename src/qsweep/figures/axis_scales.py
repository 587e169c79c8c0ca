"""Which axes are logarithmic."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import AutoLocator, LogLocator, NullFormatter, NullLocator

from qsweep._util.array_types import Array
from qsweep.analysis.varied_settings import wants_logarithms


def samples(axes: Axes, groups: pd.DataFrame, cells: pd.DataFrame, along: str = "x") -> bool:
    """Make the axis of sample sizes logarithmic if these groups' cells call for it. Whether so."""
    grids = cells[cells["group"].isin(groups["group"])].groupby("group")["alpha"]
    longest: pd.Series = max((sizes for _, sizes in grids), key=len, default=[])
    if logarithmic := wants_logarithms(longest, groups):
        axes.set(**{f"{along}scale": "log"})
    return logarithmic


def times(axes: Axes, clock: Array) -> None:
    """Make the axis of time logarithmic if these rising times are far from evenly spaced."""
    gaps = np.diff(clock)
    if len(gaps) and gaps.max() > 5 * gaps.min():
        axes.set_xscale("log", nonpositive="mask")


def signed(axes: Axes, values: Array) -> None:
    """For values of either sign: logarithmic away from 0, if they span decades."""
    sizes = np.abs(values[np.isfinite(values)])
    if len(sizes) and sizes.max() > 30 * (small := np.quantile(sizes, 0.2)):
        axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(max(small, sizes.max() / 1e4))))


def widen(axis: Axis, low: float, high: float, share: float) -> tuple[float, float]:
    """These limits, with a share of their distance on the axis' own scale added at each end."""
    scale = axis.get_transform()
    ends = scale.transform([max(low, high / 1e3) if axis.get_scale() == "log" else low, high])
    low, high = scale.inverted().transform(ends + share * np.ptp(ends) * np.array([-1, 1]))
    return low, high


def tidy_ticks(axes: Axes) -> None:
    """Over few decades, powers of ten are too few to read values by.

    Over many, minor ticks say nothing, and take half of the time to draw.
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
