"""The phase diagram: where descent finds the teacher."""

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
    alpha_figures,
    axis_scales,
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

# Estimates of the boundary between the phases, the most direct first.
_MEASURES = ["alpha_half", "alpha_c", "alpha_unique", "alpha_predicted"]
_ESTIMATES = [
    *_MEASURES[:-1],
    *(f"{name}_{end}" for name in ("ci", "alpha_half", "alpha_unique") for end in ("low", "high")),
]
# Variables with values in between the measured ones, so that the map may join its columns.
_CONTINUOUS = ("m_star", "d")
_WORDS: style.Look = {"fontsize": "small", "ha": "center", "va": "center", "color": "black"}


def _boundary(groups: pd.DataFrame) -> pd.Series:
    return groups[_MEASURES].astype(float).bfill(axis=1).iloc[:, 0]


def _half_leads(groups: pd.DataFrame) -> bool:
    return bool(groups["led"].any()) or half_leads(groups)


def _positions(axes: Axes, panel: Panel) -> Array:
    """Set up the horizontal axis. The groups' places on it."""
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
    """The trained groups, in runs that the map may join."""
    groups, kinds, columns = panel.groups, [], []
    for place, pivot, group in zip(x, _boundary(groups), groups.itertuples(), strict=True):
        alpha, share = cells.loc[cells["group"] == group.group, ["alpha", "recovered"]].to_numpy().T
        columns.append(
            Column(place, alpha, share, pivot, step=1 / sample_size_units.per(groups, group.d))
        )
        # A student that starts at the teacher has no boundary to blend with its neighbour's.
        joined = panel.variable in _CONTINUOUS
        kinds.append((len(alpha) > 0, group.status == ZERO_TIME if joined else place))
    for (trained, _), pairs in itertools.groupby(zip(kinds, columns, strict=True), lambda p: p[0]):
        if trained:
            yield [column for _, column in pairs]


def _name_phases(axes: Axes, panel: Panel, x: Array, columns: list[Column]) -> None:
    """Write each phase's name where the map has room for it."""
    own = panel.groups[np.isin(x, [column.x for column in columns])]
    at, full_rank = np.array([c.x for c in columns]), (own["m_star"] >= own["d"]).to_numpy()
    low, boundary, high = np.array([column.knots() for column in columns]).T
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()

    def write(text: str, start: float, end: float, lower: Array, upper: Array) -> None:
        if end - start < 0.15 * (right - left):
            return
        middle = (start + end) / 2
        under, over = np.interp(middle, at, lower), min(np.interp(middle, at, upper), top)
        if over - under > 0.06 * (top - bottom):
            axes.text(middle, (under + over) / 2, text, **_WORDS)

    if (own["status"] == ZERO_TIME).all():
        narrow = np.ptp(at) < 0.15 * (right - left)
        words = "$A(0) = A^*$:" + (" " if narrow else "\n") + "no training"
        beside = 0.04 * (right - left) * narrow  # clear of the marks on a lone column
        place = (at[0] + at[-1]) / 2 - beside, (low.max() + min(high.min(), top)) / 2
        axes.text(*place, words, rotation=90 * narrow, **_WORDS)
    elif own["alpha_half"].notna().all() and own["alpha_predicted"].notna().all():
        write("no recovery", at[0] + 0.4 * np.ptp(at), at[-1], low, (low + 3 * boundary) / 4)
        split = np.clip(own["d"].iloc[0], at[0], at[-1]) if panel.variable == "m_star" else at[-1]
        if panel.variable == "m_star" or not full_rank.any():
            write(
                "recovery,\n$E \\sim 1/t^2$", at[0] + 0.1 * (split - at[0]), split, boundary, high
            )
        if panel.variable == "m_star" and split < at[-1]:
            write("exponential\nrecovery", split, at[-1], boundary, high)
            ends = np.interp(split, at, boundary), np.interp(split, at, high)
            axes.plot([split, split], ends, color="white", lw=0.8)


def _curve(theory: threshold_marks.Theory, panel: Panel, x: Array) -> tuple[Array, Array]:
    """A theory's α along the panel, and NaN where it does not apply."""
    groups = panel.groups
    if panel.variable == "m_star" and groups[theory.column].notna().all():
        d, at = groups["d"].iloc[0], np.union1d(x, np.linspace(x[0], x[-1], 31))
        return at, np.array(
            [theory.samples(d, m_star) / sample_size_units.per(groups, d) for m_star in at]
        )
    values = groups[theory.column].to_numpy(float)
    if panel.variable in _CONTINUOUS:
        return x, values
    gaps = np.outer(values, [1, 1, np.nan])  # a level stroke for each value of an axis
    return np.add.outer(x, [-0.4, 0.4, 0.5]).ravel(), gaps.ravel()


def _thresholds(
    axes: Axes, panel: Panel, x: Array, less_conjecture: bool = False
) -> list[style.Key]:
    """The theory lines, the measured boundary and the certified points."""
    groups, handles = panel.groups.copy(), list[style.Key]()
    if less_conjecture:
        groups[_ESTIMATES] = groups[_ESTIMATES].sub(groups["alpha_predicted"], axis=0)
        groups["warning"] = None
    for theory, own in threshold_marks.theories(panel.groups):
        at, values = _curve(theory, panel._replace(groups=own), x)
        zero = _curve(threshold_marks.CONJECTURE, panel, x)[1] if less_conjecture else 0
        handles += axes.plot(at, values - zero, **theory.look)
    leads = _half_leads(panel.groups)
    value, interval = ("alpha_half", "alpha_half") if leads else ("alpha_c", "ci")
    if panel.variable in _CONTINUOUS:
        low, middle, high = groups[[f"{interval}_low", value, f"{interval}_high"]].to_numpy(float).T
        axes.fill_between(x, low, high, color=style.VERMILION, alpha=0.3, lw=0, zorder=2)
        axes.plot(x, middle, color=style.VERMILION, lw=0.7, zorder=4)
    # Where the boundary is steep, a sideways shift would look like a disagreement.
    shift = 0.018 * np.ptp(axes.get_xlim()) if less_conjecture or panel.variable != "m_star" else 0
    if leads:
        look = threshold_marks.half(groups) | {"color": style.VERMILION, "zorder": 7}
        handles += mark(axes, x, groups, value, interval=interval, look=look)
    fitted = threshold_marks.FITTED | ({"color": "0.35"} if leads else {})
    handles += mark(axes, x - shift * leads, groups, "alpha_c", interval="ci", look=fitted)
    measured = groups["alpha_half"].fillna(groups["alpha_c"])
    handles += threshold_marks.doubts(axes, x, measured, groups)
    beside = x + shift * groups[value].notna().to_numpy()
    look = threshold_marks.CERTIFIED
    return handles + mark(axes, beside, groups, "alpha_unique", interval="alpha_unique", look=look)


def _close_up(axes: Axes, panel: Panel, x: Array) -> None:
    """A strip below the map, on whose scale the intervals can be read."""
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
    """One group: the share that recovers against α, with each threshold beside it."""
    rows = panel.groups
    group, handles = rows.iloc[0], []
    own, curve = (table[table["group"] == group["group"]] for table in (cells, curves))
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
            spans = threshold_marks.errors(rows, value, interval)
            handles.append(axes.errorbar(group[value], y, xerr=spans, capsize=1.8, **look))
    if pd.isna(group["alpha_c"]) and len(own):
        handles.append(style.key(f"no fitted threshold: {group['status']}", ls="none"))
    handles += threshold_marks.doubts(
        axes, rows["alpha_c"].where(rows["alpha_half"].isna()), 0.44, rows
    )
    handles += threshold_marks.some(
        axes, own["alpha"], own["recovered"], own["diverged"] > 0, threshold_marks.DIVERGED
    )
    what = "that recover" if len(own) else "that are certified"
    axes.set(
        xlabel=sample_size_units.samples(rows), ylabel=f"share of seeds {what}", ylim=(-0.03, 1.03)
    )
    axis_scales.samples(axes, rows, own)
    recovery_figure.zoom(axes, curve, also=np.array(places, float).tolist())
    return handles


def _draw(axes: Axes, panel: Panel, cells: pd.DataFrame, curves: pd.DataFrame) -> list[style.Key]:
    if panel.variable is None:
        return _draw_lone(axes, panel, cells, curves)
    groups, x = panel.groups, _positions(axes, panel)
    stretches = list(_stretches(panel, x, cells))
    width = 0.05 * np.ptp(x) if panel.variable in _CONTINUOUS else 0.8
    handles = [key for columns in stretches for key in heat_maps.fill(axes, columns, width)]
    handles += _thresholds(axes, panel, x)
    for place, (_, own, _) in zip(x, panel.series(cells), strict=True):
        handles += threshold_marks.some(
            axes, place, own["alpha"], own["diverged"] > 0, threshold_marks.DIVERGED
        )
    unfitted = groups["alpha_c"].isna() & ~groups["status"].isin([ZERO_TIME, NOT_TRAINED])
    if not _half_leads(groups) and (groups["alpha_predicted"].isna() | unfitted).any():
        trained = groups.assign(half=groups["alpha_half"].mask(groups["status"] == NOT_TRAINED))
        handles += mark(axes, x, trained, "half", interval="alpha_half", look=threshold_marks.HALF)

    # Far above every boundary the map is one colour, so it is cut off there.
    axis_scales.samples(axes, groups, cells, along="y")
    axes.use_sticky_edges = False
    axes.margins(y=0.02)
    bottom, top = axes.get_ylim()
    if groups[_MEASURES].notna().any(axis=1).all():
        top = min(top, max(1.35 * groups[_MEASURES].max().max(), 1.5 * bottom))
    axes.set(ylim=(max(bottom, 0), top), ylabel=sample_size_units.samples(groups))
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
    """The groups that never recover get a panel of their final errors, beside or instead.

    `curves` may add to the shares in `cells` those of groups with certificates alone.
    """
    curves = cells if curves is None else curves
    groups = groups.assign(led=half_leads(groups))  # so that a mark means the same in each panel
    drawings, blind = [], groups["group"][never_recover(groups, cells)]
    errors = cells[cells["group"].isin(blind)]
    sound = errors.loc[errors["loss_median"] > 0, "group"]
    widths_first = groups["m_star"].nunique() >= min(groups["d"].nunique(), 3)
    for panel in panel_grouping.deal(groups, first="m_star" if widths_first else "d"):
        keys = panel.groups["group"]
        if not (keys.isin(blind).all() and keys.isin(sound).any()):
            draw = functools.partial(_draw, panel=panel, cells=cells, curves=curves)
            drawings.append(Drawing(panel.title, draw))
        if keys.isin(sound).any():
            own = panel._replace(groups=panel.groups[keys.isin(blind)])
            show = heat_maps.draw if len(own.groups) > 1 else alpha_figures.draw_errors
            drawings.append(Drawing(panel.title, functools.partial(show, panel=own, cells=errors)))
    return Sheet(drawings, height=4.3, finish=heat_maps.colour_bar)
