"""The phase diagram: the sample sizes and settings at which training recovers the teacher.

The vertical axis is the sample ratio α = n/d, and the horizontal axis is one setting, such as the
teacher's width m*. The boundary between recovery and failure has three measured estimates.
`alpha_c` is extrapolated from convergence times, `alpha_half` is where half of the seeds recover,
and `alpha_unique` is the median α from which the teacher is certified to be the only fit.
"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from qsweep._util.array_types import Array
from qsweep.analysis.power_law import ZERO_TIME
from qsweep.analysis.summary_table import half_leads, never_recover
from qsweep.analysis.thresholds_table import NOT_TRAINED
from qsweep.figures import (
    axis_scales,
    curves_against_alpha,
    heat_maps,
    palette,
    panel_grouping,
    recovery_figure,
    sample_size_units,
    style,
    threshold_marks,
)
from qsweep.figures.heat_maps import Column
from qsweep.figures.page_layout import Drawing, Sheet
from qsweep.figures.panel_grouping import Panel
from qsweep.figures.threshold_marks import mark

# The columns of `thresholds` that estimate the recovery threshold, the most direct first.
_MEASURES = ["alpha_half", "alpha_c", "alpha_unique", "alpha_predicted"]
# The measured thresholds among those columns, and the ends of their intervals.
_ESTIMATES = [
    *_MEASURES[:-1],
    *(f"{name}_{end}" for name in ("ci", "alpha_half", "alpha_unique") for end in ("low", "high")),
]
# The settings along which the map is interpolated from one group to the next.
_CONTINUOUS = ("m_star", "d")
_WORDS: style.Look = {"fontsize": "small", "ha": "center", "va": "center", "color": "black"}


def _boundary(groups: pd.DataFrame) -> pd.Series:
    """Return each group's recovery threshold in α, from the most direct estimate that it has."""
    return groups[_MEASURES].astype(float).bfill(axis=1).iloc[:, 0]


def _half_leads(groups: pd.DataFrame) -> bool:
    """Return whether a panel's main threshold is `alpha_half` instead of the fitted `alpha_c`.

    `alpha_half` is the α at which half of the seeds recover. It is the main threshold if it was
    chosen for the whole figure, or if these groups alone call for it.
    """
    return bool(groups["half_is_main"].any()) or half_leads(groups)


def _positions(axes: Axes, panel: Panel) -> Array:
    """Set up the horizontal axis for the panel's varying setting. Return each group's position.

    The teacher's width m* is placed linearly, d logarithmically, and other values evenly spaced.
    """
    groups, variable = panel.groups, str(panel.variable)
    x = np.arange(len(groups), dtype=float)
    if variable == "m_star":
        x = groups["m_star"].to_numpy(float)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    elif variable == "d":
        x = np.log2(groups["d"].to_numpy(float))
    panel.name_columns(axes, None if variable == "m_star" else x)
    margin = 0.035 * np.ptp(x) if variable in _CONTINUOUS else 0.5
    axes.set(xlim=(x[0] - margin, x[-1] + margin))
    return x


def _stretches(panel: Panel, x: Array, cells: pd.DataFrame) -> Iterator[list[Column]]:
    """Yield lists of neighbouring map columns, each of which is shaded as one connected region.

    There is a column for each trained group, at its position in `x`. Columns are connected only
    along m* or d, and never across a group that was not trained.
    """
    groups, kinds, columns = panel.groups, [], []
    for place, boundary, group in zip(x, _boundary(groups), groups.itertuples(), strict=True):
        alpha, share = cells.loc[cells["group"] == group.group, ["alpha", "recovered"]].to_numpy().T
        columns.append(
            Column(
                place, alpha, share, boundary, step=1 / sample_size_units.divisor(groups, group.d)
            )
        )
        # A student that starts at the teacher has no threshold to interpolate with its neighbour's.
        joined = panel.variable in _CONTINUOUS
        kinds.append((len(alpha) > 0, group.status == ZERO_TIME if joined else place))
    for (trained, _), pairs in itertools.groupby(
        zip(kinds, columns, strict=True), lambda pair: pair[0]
    ):
        if trained:
            yield [column for _, column in pairs]


def _name_phases(axes: Axes, panel: Panel, x: Array, columns: list[Column]) -> None:
    """Write the names of the phases, such as "no recovery", on one connected region of the map.

    `columns` are the region's columns, and `x` holds the positions of all the panel's groups. A
    name is left out if the region has no room for it.
    """
    groups = panel.groups[np.isin(x, [column.x for column in columns])]
    at, full_rank = (
        np.array([column.x for column in columns]),
        (groups["m_star"] >= groups["d"]).to_numpy(),
    )
    low, boundary, high = np.array([column.knots() for column in columns]).T
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()

    def write(text: str, start: float, end: float, lower: Array, upper: Array) -> None:
        if end - start < 0.15 * (right - left):
            return
        middle = (start + end) / 2
        under, over = np.interp(middle, at, lower), min(np.interp(middle, at, upper), top)
        if over - under > 0.06 * (top - bottom):
            axes.text(middle, (under + over) / 2, text, **_WORDS)

    if (groups["status"] == ZERO_TIME).all():
        narrow = np.ptp(at) < 0.15 * (right - left)
        words = "$A(0) = A^*$:" + (" " if narrow else "\n") + "no training"
        beside = 0.04 * (right - left) * narrow  # keep clear of a single column's marks
        place = (at[0] + at[-1]) / 2 - beside, (low.max() + min(high.min(), top)) / 2
        axes.text(*place, words, rotation=90 * narrow, **_WORDS)
    elif groups["alpha_half"].notna().all() and groups["alpha_predicted"].notna().all():
        write("no recovery", at[0] + 0.4 * np.ptp(at), at[-1], low, (low + 3 * boundary) / 4)
        split = (
            np.clip(groups["d"].iloc[0], at[0], at[-1]) if panel.variable == "m_star" else at[-1]
        )
        if panel.variable == "m_star" or not full_rank.any():
            write(
                "recovery,\n$E \\sim 1/t^2$", at[0] + 0.1 * (split - at[0]), split, boundary, high
            )
        if panel.variable == "m_star" and split < at[-1]:
            write("exponential\nrecovery", split, at[-1], boundary, high)
            ends = np.interp(split, at, boundary), np.interp(split, at, high)
            axes.plot([split, split], ends, color="white", lw=0.8)


def _curve(theory: threshold_marks.Theory, panel: Panel, x: Array) -> tuple[Array, Array]:
    """Return the horizontal positions and the α values of a theory's threshold line in a panel.

    `x` holds the groups' positions. The α is NaN where the theory does not apply.
    """
    groups = panel.groups
    if panel.variable == "m_star" and groups[theory.column].notna().all():
        d, at = groups["d"].iloc[0], np.union1d(x, np.linspace(x[0], x[-1], 31))
        return at, np.array(
            [theory.samples(d, m_star) / sample_size_units.divisor(groups, d) for m_star in at]
        )
    values = groups[theory.column].to_numpy(float)
    if panel.variable in _CONTINUOUS:
        return x, values
    gaps = np.outer(values, [1, 1, np.nan])  # one horizontal stroke for each group
    return np.add.outer(x, [-0.4, 0.4, 0.5]).ravel(), gaps.ravel()


def _thresholds(
    axes: Axes, panel: Panel, x: Array, less_conjecture: bool = False
) -> list[style.Key]:
    """Draw a panel's predicted, measured and certified thresholds, and return the legend entries.

    `x` holds the groups' horizontal positions. If `less_conjecture`, the conjectured threshold is
    subtracted from every value.
    """
    groups, handles = panel.groups.copy(), list[style.Key]()
    if less_conjecture:
        groups[_ESTIMATES] = groups[_ESTIMATES].sub(groups["alpha_predicted"], axis=0)
        groups["warning"] = None
    for theory, theory_groups in threshold_marks.theories(panel.groups):
        at, values = _curve(theory, panel._replace(groups=theory_groups), x)
        zero = _curve(threshold_marks.CONJECTURE, panel, x)[1] if less_conjecture else 0
        handles += axes.plot(at, values - zero, **theory.look)
    half_is_main = _half_leads(panel.groups)
    value, interval = ("alpha_half", "alpha_half") if half_is_main else ("alpha_c", "ci")
    if panel.variable in _CONTINUOUS:
        low, middle, high = groups[[f"{interval}_low", value, f"{interval}_high"]].to_numpy(float).T
        axes.fill_between(x, low, high, color=style.VERMILION, alpha=0.3, lw=0, zorder=2)
        axes.plot(x, middle, color=style.VERMILION, lw=0.7, zorder=4)
    # Marks are shifted sideways so that they do not hide each other. Against m* the boundary is
    # steep, and a shift would look like a disagreement, so the map has none there.
    shift = 0.018 * np.ptp(axes.get_xlim()) if less_conjecture or panel.variable != "m_star" else 0
    if half_is_main:
        look = threshold_marks.half_look(groups) | {"color": style.VERMILION, "zorder": 7}
        handles += mark(axes, x, groups, value, interval=interval, look=look)
    fitted = threshold_marks.FITTED | ({"color": "0.35"} if half_is_main else {})
    handles += mark(axes, x - shift * half_is_main, groups, "alpha_c", interval="ci", look=fitted)
    measured = groups["alpha_half"].fillna(groups["alpha_c"])
    handles += threshold_marks.mark_warnings(axes, x, measured, groups)
    beside = x + shift * groups[value].notna().to_numpy()
    look = threshold_marks.CERTIFIED
    return handles + mark(axes, beside, groups, "alpha_unique", interval="alpha_unique", look=look)


def _close_up(axes: Axes, panel: Panel, x: Array) -> None:
    """Add a strip below the map that shows each threshold minus the conjectured threshold.

    The confidence intervals, which are too small to read on the map, can be read on the strip.
    """
    place = axes.get_subplotspec()
    assert place is not None
    rows = place.subgridspec(2, 1, height_ratios=[2.7, 1], hspace=0)
    axes.set_subplotspec(rows[0])
    strip = axes.figure.add_subplot(rows[1])
    axes.figure.align_ylabels([axes, strip])
    _positions(strip, panel)
    _thresholds(strip, panel, x, less_conjecture=True)
    strip.set_ylabel(f"${sample_size_units.symbol(panel.groups)}$ − conjecture")
    strip.yaxis.set_major_locator(MaxNLocator(4))
    axes.set_xlabel("")
    axes.tick_params(labelbottom=False)


def _draw_lone(
    axes: Axes, panel: Panel, cells: pd.DataFrame, curves: pd.DataFrame
) -> list[style.Key]:
    """Draw a panel for a single group: the share of seeds that recover, against α.

    The group's measured and predicted thresholds are marked. `curves` holds the shares to plot, and
    `cells` the results of training. Returns the legend entries.
    """
    rows = panel.groups
    group, handles = rows.iloc[0], []
    group_cells, curve = (table[table["group"] == group["group"]] for table in (cells, curves))
    if len(curve):
        look: style.Look = {"color": palette.contrasting(1)[0], "marker": "o"}
        recovery_figure.draw(axes, curve, look)
        handles.append(style.key("measured, with its interval", **look))
    handles += recovery_figure.mark_halves(axes, rows)
    places = [group[name] for name in _ESTIMATES]
    for theory, _ in threshold_marks.theories(rows):
        handles.append(axes.axvline(group[theory.column], **theory.look))
        places.append(group[theory.column])
    for y, value, interval, look in [
        (0.44, "alpha_c", "ci", threshold_marks.FITTED),
        (0.38, "alpha_unique", "alpha_unique", threshold_marks.CERTIFIED),
    ]:
        if pd.notna(group[value]):
            spans = threshold_marks.error_bars(rows, value, interval)
            handles.append(axes.errorbar(group[value], y, xerr=spans, capsize=1.8, **look))
    if pd.isna(group["alpha_c"]) and len(group_cells):
        handles.append(style.key(f"no fitted threshold: {group['status']}", ls="none"))
    handles += threshold_marks.mark_warnings(
        axes, rows["alpha_c"].where(rows["alpha_half"].isna()), 0.44, rows
    )
    handles += threshold_marks.mark_where(
        axes,
        group_cells["alpha"],
        group_cells["recovered"],
        group_cells["diverged"] > 0,
        threshold_marks.DIVERGED,
    )
    criterion = "that recover" if len(group_cells) else "that are certified"
    axes.set(
        xlabel=sample_size_units.axis_label(rows),
        ylabel=f"share of seeds {criterion}",
        ylim=(-0.03, 1.03),
    )
    axis_scales.scale_sample_axis(axes, rows, group_cells)
    recovery_figure.zoom(axes, curve, also=np.array(places, float).tolist())
    return handles


def _draw(axes: Axes, panel: Panel, cells: pd.DataFrame, curves: pd.DataFrame) -> list[style.Key]:
    """Draw one panel of the phase diagram, and return its legend entries.

    The panel is a map of the share of seeds that recover, from `cells`, with the thresholds on it.
    A panel with a single group shows that group's shares in `curves` against α instead.
    """
    if panel.variable is None:
        return _draw_lone(axes, panel, cells, curves)
    groups, x = panel.groups, _positions(axes, panel)
    stretches = list(_stretches(panel, x, cells))
    width = 0.05 * np.ptp(x) if panel.variable in _CONTINUOUS else 0.8
    handles = [key for columns in stretches for key in heat_maps.fill_shares(axes, columns, width)]
    handles += _thresholds(axes, panel, x)
    for place, (_, group_cells, _) in zip(x, panel.series(cells), strict=True):
        handles += threshold_marks.mark_where(
            axes, place, group_cells["alpha"], group_cells["diverged"] > 0, threshold_marks.DIVERGED
        )
    unfitted = groups["alpha_c"].isna() & ~groups["status"].isin([ZERO_TIME, NOT_TRAINED])
    if not _half_leads(groups) and (groups["alpha_predicted"].isna() | unfitted).any():
        trained = groups.assign(half=groups["alpha_half"].mask(groups["status"] == NOT_TRAINED))
        handles += mark(axes, x, trained, "half", interval="alpha_half", look=threshold_marks.HALF)

    # Far above every boundary the map is one colour, so it is cut off there.
    axis_scales.scale_sample_axis(axes, groups, cells, along="y")
    axes.use_sticky_edges = False
    axes.margins(y=0.02)
    bottom, top = axes.get_ylim()
    if groups[_MEASURES].notna().any(axis=1).all():
        top = min(top, max(1.35 * groups[_MEASURES].max().max(), 1.5 * bottom))
    axes.set(ylim=(max(bottom, 0), top), ylabel=sample_size_units.axis_label(groups))
    if panel.variable in _CONTINUOUS:
        for columns in stretches:
            _name_phases(axes, panel, x, columns)
        comparable = groups["alpha_paper"].notna().all() and groups["alpha_c"].notna().any()
        if stretches and comparable and isinstance(axes.figure, style.Page):
            _close_up(axes, panel, x)
    return handles


def phase_diagram(
    groups: pd.DataFrame, cells: pd.DataFrame, curves: pd.DataFrame | None = None
) -> Sheet:
    """Return the phase diagram: maps of the share of seeds that recover, with the thresholds.

    Groups in which no run recovers get a panel of their final errors. That panel stands beside the
    map, or replaces the map if none of its groups recovers.

    Args:
        groups: The rows of the `thresholds` table to show.
        cells: The `cells` table, with a row for each group and sample size.
        curves: The shares of seeds for panels that show a single group. Unlike `cells`, which is
            the default, it can include groups that were certified but not trained.
    """
    curves = cells if curves is None else curves
    # The main estimate is chosen for all groups at once, so a mark means the same in each panel.
    groups = groups.assign(half_is_main=half_leads(groups))
    drawings, unrecovered = [], groups["group"][never_recover(groups, cells)]
    error_cells = cells[cells["group"].isin(unrecovered)]
    with_error = error_cells.loc[error_cells["loss_median"] > 0, "group"]
    widths_first = groups["m_star"].nunique() >= min(groups["d"].nunique(), 3)
    for panel in panel_grouping.split_into_panels(groups, first="m_star" if widths_first else "d"):
        keys = panel.groups["group"]
        if not (keys.isin(unrecovered).all() and keys.isin(with_error).any()):
            draw = functools.partial(_draw, panel=panel, cells=cells, curves=curves)
            drawings.append(Drawing(panel.title, draw))
        if keys.isin(with_error).any():
            error_panel = panel._replace(groups=panel.groups[keys.isin(unrecovered)])
            draw_errors = (
                heat_maps.draw_error_tiles
                if len(error_panel.groups) > 1
                else curves_against_alpha.draw_errors
            )
            drawings.append(
                Drawing(
                    panel.title,
                    functools.partial(draw_errors, panel=error_panel, cells=error_cells),
                )
            )
    return Sheet(drawings, height=4.3, finish=heat_maps.colour_bar)
