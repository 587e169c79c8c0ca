"""The figure behind `qsweep.plot.compare`: one column of the results against another.

Only seeds are averaged. Every other setting that varies gets its own colours, markers or panels.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import ColorType
from pandas.api.types import infer_dtype, is_numeric_dtype

from qsweep._util.errors import QsweepError
from qsweep.analysis.single_neuron_theory import AT_START, hessian_transition, start_overlap
from qsweep.analysis.varied_settings import engines_of, is_geometric, shown, wants_logarithms
from qsweep.figures import (
    legends,
    long_table,
    palette,
    panel_grouping,
    sample_size_units,
    style,
    threshold_marks,
)
from qsweep.figures.comparison_series import SeriesAssigner, Split
from qsweep.figures.long_table import SIZES, STUDY, TIME, JoinedTable
from qsweep.figures.page_layout import Drawing, Sheet
from qsweep.figures.row_filter import group_columns
from qsweep.store.result_tables import Results

# Heuristic limits for legibility: the most series in a figure, and the most points that a panel's
# shortest line may have if the lines are to get markers.
_MOST_SERIES, _MOST_MARKERS = 100, 25
_SERIES = ["_colour", "_mark"]  # the working columns that say which series a row belongs to
_DASHES = ["", (4, 1.5), (3, 1.25, 1.5, 1.25), (5, 1, 1, 1, 1, 1), (8, 3)]
# For a measured column, the column that holds the theory's prediction of it.
_THEORY = {
    **dict.fromkeys(["mse", "mse_mean"], "mse_theory"),
    **dict.fromkeys(["alpha_c", "alpha_half", "alpha_unique"], "alpha_predicted"),
}
# A column's interval is in PREFIX_low and PREFIX_high. Unless it is listed here, PREFIX is the
# column's own name.
_INTERVALS = {"alpha_c": "ci", "alpha_c_plain": "ci_plain"}
# The threshold estimates that get a mark if their group has a warning.
_ESTIMATES = ("alpha_c", "alpha_c_plain", "alpha_half")
# Columns with values from 0 to 1, which never get a logarithmic y axis.
_SHARES = (
    "overlap",
    "hessian_overlap",
    "recovered",
    "not_overfit",
    "unique",
    "diverged",
    "optimal",
)
# Axis labels, by column.
_NAMES = {
    **{
        "mse": sample_size_units.MSE,
        "mse_mean": sample_size_units.MSE,
        "overlap": "overlap with the teacher",
    },
    **{"population_loss": "population loss, $E$", "train_loss": "training loss, $E_n$"},
    **{TIME: "convergence time, $T$", "recovered": "share of seeds that recover"},
    **{"hessian": sample_size_units.HESSIAN, "hessian_overlap": sample_size_units.HESSIAN_OVERLAP},
}


def _drawable(column: pd.Series) -> pd.Series:
    """Return a column's values in a form that Matplotlib can plot.

    Strings are escaped, and numbers become floats, with NaN in place of infinities. A column of
    lists raises `QsweepError`.
    """
    if (kind := infer_dtype(column)) == "mixed":
        raise QsweepError(f"{column.name} {long_table.LISTS}")
    if kind == "string":
        return column.map(style.literal, na_action="ignore")
    return column.astype(float).replace([np.inf, -np.inf], np.nan)


def _spans_decades(values: pd.Series) -> bool:
    """Return whether no value is negative and the positive ones span more than a factor of 100."""
    return bool(values.min() >= 0 and values.max() > 100 * values[values > 0].min())


def _start_theory(
    rows: pd.DataFrame, studies: Mapping[str, Results], x: str, y: str, over_time: bool
) -> pd.DataFrame:
    """Return the single-neuron theory's predictions for the rows that describe an initial student.

    The result has the index of `rows` and two columns, which are NaN where no theory applies. If
    `y` is "overlap", `_theory` is the predicted overlap with the teacher. If `y` is
    "hessian_overlap", `_transition` is the sample size, in the unit of `x`, at which that overlap
    is predicted to rise from 0. `over_time` says whether `rows` are samples along runs.
    """
    predicted = pd.DataFrame(np.nan, rows.index, ["_theory", "_transition"])
    for (study, key), group_rows in (rows[rows[TIME] == 0] if over_time else rows).groupby(
        [STUDY, "group"]
    ):
        group = studies[study].study.by_key[key]
        times, settings = group.recording.record_times, (group.ensemble, group.training)
        if not (group.training.max_steps == 0 or (over_time and (times is None or times[0] == 0))):
            continue
        if y == "overlap" and (theory := start_overlap(*settings)):
            alpha, places = np.unique(group_rows["alpha"], return_inverse=True)
            predicted.loc[group_rows.index, "_theory"] = np.asarray(theory(alpha))[places]
        elif (
            y == "hessian_overlap"
            and x in SIZES
            and (alpha_transition := hessian_transition(*settings))
        ):
            predicted.loc[group_rows.index, "_transition"] = (
                alpha_transition * group.ensemble.d ** (1 - SIZES.index(x))
            )
    return predicted


class Comparison:
    """A plot of one column against another, for one study or several, ready to be laid out.

    The constructor reads and selects the rows, and `sheet` turns them into panels. `studies` maps
    names to results. The other arguments are those of `qsweep.plot.compare`.
    """

    def __init__(
        self,
        studies: Mapping[str, Results],
        x: str,
        y: str,
        hue: str | None,
        col: str | None,
        estimator: str | None,
        selection: Mapping[str, object],
    ) -> None:
        self._x, self._y, self._hue, self._col = x, y, hue, col
        asked = [name for name in (hue, col) if name]
        tables = JoinedTable(studies, x, y, asked, selection)
        self._source = legends.Source(", ".join(studies), tables.groups)
        self._over_time = tables.level == long_table.SAMPLES
        self._per_seed = tables.level > long_table.CELLS
        self._median = estimator == "median" if estimator else self._over_time
        self._interval = [f"{_INTERVALS.get(y, y)}_{end}" for end in ("low", "high")]
        self._theory = [] if self._over_time or y not in _THEORY else [_THEORY[y]]
        self._theory += ["mse_bayes"] * (self._theory == ["mse_theory"] and x in SIZES)
        rows = tables.rows([*tables.labels, *self._interval, *self._theory, "mse_error", "warning"])
        if y in AT_START and x != TIME:
            rows = rows.join(_start_theory(rows, studies, x, y, self._over_time))
            self._theory = ["_theory", "_transition"]
        drawable = {name: _drawable(rows[name]) for name in (x, y, *asked)}
        rows = rows.assign(_x=drawable[x], _y=drawable[y])
        if x in tables.settings and rows[x].isna().any():  # "not set" becomes one more category
            rows = rows.sort_values(x, kind="stable")
            rows["_x"] = _drawable(shown(rows, x))
        self._has_missing = bool(rows["_y"].isna().any())
        self._rows = rows.dropna(subset=["_x", "_y"]).reset_index(drop=True)
        if self._rows.empty:
            raise QsweepError(f"there is nothing to show: no row has both {x} and {y}")
        # Seeds can be averaged only where the study sets x, so that they share its values.
        controlled = x in [*tables.settings, *SIZES, STUDY, "seed"] or (
            self._over_time and x == TIME
        )
        self._averaged = controlled and is_numeric_dtype(rows["_y"])
        self._lines = self._averaged and is_numeric_dtype(rows["_x"])
        self._assigner = SeriesAssigner(self._rows, tables, x, [*asked, *selection])
        if self._over_time and x != TIME:
            self._assigner.by_time_too()

    def _estimates(self, rows: pd.DataFrame) -> tuple[pd.DataFrame, str]:
        """Average `rows` over seeds. Return the points to plot, and the legend text of their band.

        There is one point for each panel, series and x. Its value `_y` is the mean or the median,
        and `_low` and `_high` are the ends of its band. Rows that already summarise seeds keep
        their own standard error or confidence interval. The text is empty if there is no band.
        """
        by_point = rows.groupby(["_panel", *_SERIES, "_x"])
        values, band_label = by_point["_y"], ""
        middle = low = high = values.median() if self._median else values.mean()
        if self._per_seed and values.size().max() > 1:
            if self._median:
                low, high = values.quantile(0.25), values.quantile(0.75)
            else:
                low, high = middle - values.sem(), middle + values.sem()
            band_label = "median and middle half" if self._median else "mean and standard error"
            band_label += " over seeds" + " that have a value" * self._has_missing
            band_label += "; an ended run keeps its value" * self._over_time
        elif self._y == "mse_mean" and rows["mse_error"].notna().any():
            error, band_label = by_point["mse_error"].first(), "mean and standard error over seeds"
            low, high = middle - error, middle + error
        elif set(self._interval) <= set(rows):
            low, high = (by_point[end].first().astype(float) for end in self._interval)
            band_label = "confidence interval"
        points = by_point[self._theory].first().astype(float)
        points["warning"] = by_point["warning"].first()
        return points.assign(_y=middle, _low=low, _high=high).reset_index(), band_label

    def _draw_bands(
        self, axes: Axes, points: pd.DataFrame, colours: Sequence[ColorType]
    ) -> list[style.Key]:
        """Draw each series' error band and theory curves. Return the theory's legend entries."""
        keys, bounds = [], set()
        look: style.Look = {"ls": ":", "lw": 1.5} if self._lines else threshold_marks.STROKES
        for (colour_index, _), series in points.groupby(_SERIES):
            x, ends, colour = (
                series["_x"],
                series[["_low", "_high"]].to_numpy().T,
                colours[colour_index],
            )
            if self._lines and len(series) > 1:
                axes.fill_between(x, *ends, color=colour, alpha=0.18, lw=0)
            else:
                axes.vlines(x, *ends, color=colour, alpha=0.25, lw=7)
            if self._theory:
                keys += threshold_marks.draw_theory(axes, x, series[self._theory[0]], colour, look)
            if "_transition" in series and series["_transition"].nunique(dropna=False) == 1:
                keys += threshold_marks.draw_transition(axes, series["_transition"].iloc[0], colour)
            if "mse_bayes" in series and series["mse_bayes"].count() > 1:
                bounds.add((tuple(x), tuple(series["mse_bayes"])))
        for bound in sorted(bounds):
            keys += axes.plot(*bound, **threshold_marks.BAYES)
        return keys

    def _scale(self, axes: Axes, points: pd.DataFrame) -> None:
        """Choose a linear or a logarithmic scale for each of a panel's two axes.

        The choice rests on the `points` of all panels and on the x values of the longest series, so
        every panel gets the same scales.
        """
        x, y = points["_x"], points["_y"]
        grid = max(
            (series_x for _, series_x in points.groupby(["_panel", *_SERIES])["_x"]), key=len
        )
        if is_numeric_dtype(x):
            power_law = self._x in [*SIZES, "m"] and wants_logarithms(grid, self._source.groups)
            geometric = is_geometric(grid) if self._averaged else _spans_decades(x)
            if geometric and x.min() == 0 and self._x in group_columns(self._source.groups):
                axes.set_xscale("symlog", linthresh=x[x > 0].min(), linscale=0.5)
            elif power_law or (geometric and x.min() >= 0):
                axes.set_xscale("log", nonpositive="mask")
            elif self._rows[self._x].dtype.kind == "i" and axes.get_xscale() == "linear":
                axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        if is_numeric_dtype(y) and self._y not in _SHARES:
            error = ("mse" in self._y or "loss" in self._y) and y.min() > 0
            if _spans_decades(y) or (error and axes.get_xscale() != "linear"):
                axes.set_yscale("log")

    def _axis_name(self, name: str) -> str:
        """Return the axis label for the column called `name`."""
        if name == TIME and self._over_time:
            clocks = {engine.timed for engine in engines_of(self._source.groups)}
            return " or ".join("time, $t$" if timed else "iterations" for timed in sorted(clocks))
        return _NAMES.get(name) or panel_grouping.axis_name(name)

    def _draw(
        self, axes: Axes, panel: int, points: pd.DataFrame, colour: Split, mark: Split, band: str
    ) -> list[style.Key]:
        """Draw the points that belong to panel number `panel`, and return its legend entries.

        `colour` and `mark` divide the points into series, and `band` is the legend text of the
        error band.
        """
        panel_points, one_hue_column = points[points["_panel"] == panel], len(colour.names) == 1
        ordered = one_hue_column and is_numeric_dtype(self._rows[colour.names[0]])
        colours = (palette.ordered if ordered else palette.contrasting)(len(colour.texts))
        markers = dict(zip(range(len(mark.texts)), itertools.cycle(style.MARKERS)))
        dashes = dict(zip(markers, itertools.cycle(_DASHES)))
        with_markers = bool(
            not self._lines or panel_points.groupby(_SERIES).size().min() <= _MOST_MARKERS
        )
        look: style.Look = {"x": "_x", "y": "_y", "hue": "_colour", "style": "_mark", "ax": axes}
        look |= {
            "palette": dict(enumerate(colours)),
            "markers": with_markers and markers,
            "legend": False,
        }
        if self._lines:
            sns.lineplot(panel_points, estimator=None, dashes=dashes, mew=0, **look)
        else:
            sns.scatterplot(panel_points, s=25 if self._averaged else 10, linewidth=0, **look)
        keys = self._draw_bands(axes, panel_points, colours) if self._averaged else []
        if self._y in _ESTIMATES and is_numeric_dtype(panel_points["_x"]):
            keys += threshold_marks.mark_warnings(
                axes, panel_points["_x"], panel_points["_y"], panel_points
            )
        self._scale(axes, points)
        axes.set(xlabel=self._axis_name(self._x), ylabel=self._axis_name(self._y))

        def entry(label: str, ink: ColorType, k: int) -> style.Key:
            line = ((0, dashes[k]) if dashes[k] else "-") if self._lines else "none"
            return style.key(label, color=ink, marker=markers[k] * with_markers, ls=line)

        in_colour, marked = (sorted(set(panel_points[name])) for name in _SERIES)
        series = [entry(colour.label(k, True), colours[k], 0) for k in in_colour if colour.names]
        series += [entry(mark.label(k), style.INK, k) for k in marked if mark.names]
        if series:
            titled = one_hue_column and colour.names != [STUDY]
            panel_grouping.legend_beside(
                axes, series, panel_grouping.name(colour.names[0]) if titled else ""
            )
        return [style.key(band, lw=7, alpha=0.2)] * bool(band) + keys

    def sheet(self, one_axes: bool) -> Sheet:
        """Return the comparison as a sheet of panels, or raise an error if it has too many series.

        `one_axes` says that the user passed a single axes. Settings that would have had panels of
        their own then get markers and dashes.
        """
        colour, mark, panel = self._assigner.assign(self._hue, self._col, one_axes, self._averaged)
        if len(colour.texts) * len(mark.texts) > _MOST_SERIES:
            raise QsweepError(
                f"the values of {', '.join(colour.names + mark.names)} make more than "
                f"{_MOST_SERIES} series; select fewer, as with d=8"
            )
        rows = self._rows.assign(_colour=colour.places, _mark=mark.places, _panel=panel.places)
        points, band = self._estimates(rows) if self._averaged else (rows, "")
        draw = functools.partial(self._draw, points=points, colour=colour, mark=mark, band=band)
        shared = self._assigner.title(colour, mark, panel)
        drawings = [
            Drawing(f"{shared}, {panel.label(k)}", functools.partial(draw, panel=k))
            for k in range(len(panel.texts))
        ]
        return Sheet(drawings, width=4.8, height=3.5, source=self._source)
