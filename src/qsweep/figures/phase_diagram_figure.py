"""The phase diagram: the sample sizes and settings at which training recovers the teacher.

The vertical axis is the sample ratio α = n/d, and the horizontal axis is one setting, such as the
teacher's width m*. The boundary between recovery and failure has three measured estimates.
`alpha_c` is extrapolated from convergence times, `alpha_half` is where half of the seeds recover,
and `alpha_unique` is the median α from which the teacher is certified to be the only fit. The
diagram shows one of them for each group, beside one prediction.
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
from qsweep.analysis.summary_table import half_leads, never_recover, success_of
from qsweep.analysis.thresholds_table import NOT_TRAINED
from qsweep.figures import (
    axis_scales,
    curves_against_alpha,
    definitions,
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
_MEASURES = ["alpha_half", "alpha_c", "alpha_unique", "alpha_least_trace", "alpha_predicted"]
_MEASURED = "measured boundary"
_BOUNDARY = threshold_marks.FITTED | {"ms": 3.5}
_SECOND_BEST: style.Look = {"ms": 4.5, "mfc": "white"}  # where the main estimate is missing
_PREDICTION: style.Look = {"lw": 1.6, "zorder": 6.5}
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


def _theories(groups: pd.DataFrame) -> list[tuple[threshold_marks.Theory, pd.DataFrame]]:
    """Return the paper's prediction, or the sensing's own, each with the groups that it covers."""
    return [
        (theory, table)
        for theory, table in threshold_marks.theories(groups)
        if theory
        in (threshold_marks.PAPER, threshold_marks.UNPINNED, threshold_marks.COMPLEX_CONJECTURE)
    ]


def _estimates(groups: pd.DataFrame) -> list[tuple[pd.DataFrame, style.Look]]:
    """Return the one estimate of the threshold that each group shows, sorted by kind.

    A trained group shows the panel's main estimate, or else the other one. A group with no runs
    shows its certified threshold. Each kind has a style, and a table with a row for every group,
    whose columns `at`, `at_low` and `at_high` are NaN for the groups that show another kind.
    """
    trained = groups["status"] != NOT_TRAINED
    symbol = f"${sample_size_units.symbol(groups)}_c$"
    fitted = "alpha_c", "ci", symbol, f"fitted threshold {symbol}"
    half = "alpha_half", "alpha_half", "(half of the seeds recover)", "half of the seeds recover"
    main, other = (half, fitted) if _half_leads(groups) else (fitted, half)
    kinds = [
        (*main[:2], f"{_MEASURED} {main[2]}", trained, _BOUNDARY),
        (*other[:2], other[3], trained & groups[main[0]].isna(), _BOUNDARY | _SECOND_BEST),
        (
            "alpha_unique",
            "alpha_unique",
            "certified threshold",
            ~trained,
            threshold_marks.CERTIFIED,
        ),
    ]
    estimates = []
    for value, interval, words, rows, look in kinds:
        names = {value: "at", f"{interval}_low": "at_low", f"{interval}_high": "at_high"}
        table = groups[list(names)].astype(float).rename(columns=names)
        look = look | {"label": f"{words}, with its interval"}
        estimates.append((table.where(rows & table["at"].notna(), axis=0), look))
    return estimates


def _shown_threshold(groups: pd.DataFrame) -> pd.Series:
    """Return the value of the estimate that each group shows, or NaN if it has none."""
    return pd.concat([table["at"] for table, _ in _estimates(groups)], axis=1).max(axis=1)


def _thresholds(axes: Axes, panel: Panel, x: Array) -> list[style.Key]:
    """Draw a panel's measured boundary and the predicted one, and return the legend entries.

    `x` holds the groups' horizontal positions.
    """
    groups, handles, estimates = panel.groups, list[style.Key](), _estimates(panel.groups)
    if panel.variable in _CONTINUOUS:
        middle, low, high = estimates[0][0].fillna(estimates[1][0]).to_numpy().T
        axes.fill_between(x, low, high, color=style.VERMILION, alpha=0.3, lw=0, zorder=2)
        axes.plot(x, middle, color=style.VERMILION, lw=2, zorder=4)
        estimates[0][1].update(ls="-", lw=2)
    for table, look in estimates:
        handles += mark(axes, x, table, "at", interval="at", look=look)
    least = "alpha_least_trace"
    handles += mark(axes, x, groups, least, interval=least, look=threshold_marks.LEAST_TRACE)
    for theory, theory_groups in _theories(groups):
        line = _curve(theory, panel._replace(groups=theory_groups), x)
        handles += axes.plot(*line, **theory.look | _PREDICTION)
    return handles + threshold_marks.mark_warnings(axes, x, _shown_threshold(groups), groups)


def _share_label(groups: pd.DataFrame) -> str:
    """Return the label for the share of seeds that recover, which says what recovering means."""
    test = success_of(groups) or f"population loss $E$ < {definitions.loss_threshold(groups)}"
    return f"share of seeds that recover\n({test})"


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
        handles.append(style.key("share of seeds, with its interval", **look))
    axes.axhline(0.5, color="0.8", lw=0.6, zorder=0)
    places = []
    for table, look in _estimates(rows):
        if table["at"].notna().any():
            spans = threshold_marks.error_bars(table, "at", "at")
            handles.append(axes.errorbar(table["at"], 0.5, xerr=spans, capsize=3, lw=2, **look))
            places += table.iloc[0].tolist()
    if pd.notna(least := group["alpha_least_trace"]):
        spans = threshold_marks.error_bars(rows, "alpha_least_trace", "alpha_least_trace")
        handles.append(
            axes.errorbar(least, 0.5, xerr=spans, capsize=3, **threshold_marks.LEAST_TRACE)
        )
        places.append(least)
    for theory, _ in _theories(rows):
        handles.append(axes.axvline(group[theory.column], **theory.look | _PREDICTION))
        places.append(group[theory.column])
    if pd.isna(group["alpha_c"]) and len(group_cells) and not success_of(rows):
        handles.append(style.key(f"no fitted threshold: {group['status']}", ls="none"))
    handles += threshold_marks.mark_warnings(axes, _shown_threshold(rows), 0.5, rows)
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
            drawings.append(Drawing(panel.title, draw, panel.topic or "recovery"))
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
                    "final error where no run recovers",
                )
            )
    finish = functools.partial(heat_maps.colour_bar, label=_share_label(groups))
    leading = [
        _MEASURED,
        threshold_marks.PAPER.look["label"],
        threshold_marks.UNPINNED.look["label"],
    ]
    return Sheet(drawings, height=3.5, finish=finish, leading=leading)
