"""Figures of the losses and of recorded quantities against training time.

Each group of runs has its own panels, which show the median over seeds and a band between the
quartiles. The population flow (gradient flow with infinite data) is added where it is known.
"""

import functools

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.typing import ColorType
from numpy.typing import NDArray

from qsweep._util.array_types import Array
from qsweep.analysis.time_curves import Spread, population_flow, spread
from qsweep.analysis.varied_settings import some
from qsweep.engines.recording_settings import SCALARS
from qsweep.figures import (
    axis_scales,
    palette,
    panel_grouping,
    run_selection,
    sample_size_units,
    style,
)
from qsweep.figures.page_layout import Drawing, Sheet
from qsweep.figures.run_selection import GroupRuns
from qsweep.store.result_tables import Results

# Axis labels of the built-in quantities. All but the overlap get a logarithmic axis.
_LABELS = {
    "overlap": "overlap with the teacher",
    "mse": sample_size_units.MSE,
    "eigenvalues": "eigenvalues of the student",
    "population_loss": "loss",
}
# Axis labels of the quantities that always keep a linear axis.
_LINEAR = {
    "hessian": "lowest eigenvalues of the Hessian",
    "hessian_overlap": sample_size_units.HESSIAN_OVERLAP,
}
_FLOW: style.Look = {"label": "population flow, for the median teacher", "ls": "--", "lw": 0.8}
_MEDIAN = "median over seeds; an ended run keeps its value"


def _recorded(group: GroupRuns, column: str) -> dict[int, Spread]:
    """Return the quartiles over seeds of the recorded `column` against time, by sample size n.

    Each run's final value is included, if the `runs` table has one for that quantity.
    """
    history = group.history("trajectories", [column])
    final_samples = [group.final_samples[list(history)]] if column in group.final_samples else []
    samples = pd.concat([history, *final_samples]).drop_duplicates(["n", "seed", "time"])
    by_size = samples.sort_values(["seed", "time"]).groupby("n")
    return {n: spread(rows, column, group.recording.record_times) for n, rows in by_size}


def _band(axes: Axes, quartiles: Spread, colour: ColorType) -> None:
    """Plot the median over seeds against time, with a shaded band between the quartiles."""
    marker = "o" if len(quartiles.times) < 20 else ""
    axes.plot(quartiles.times, quartiles.median, color=colour, lw=1.1, marker=marker, ms=2.5)
    # Unless the median itself goes negative, keep the band above 0, for a logarithmic axis.
    least = -np.inf if (quartiles.median < 0).any() else 1e-300
    low, high = (np.maximum(ends, least) for ends in (quartiles.low, quartiles.high))
    axes.fill_between(quartiles.times, low, high, color=colour, alpha=0.18, lw=0)


def _finish(
    axes: Axes, group: GroupRuns, column: str, times: Array, ranks: NDArray[np.int64] | None = None
) -> list[style.Key]:
    """Scale and label a panel of `column` against time, and add the infinite-data prediction.

    The axes fit the measurements alone. The prediction is the population flow at `times`, if it is
    known for this group. For eigenvalues, `ranks` gives the indices, from 0, of those to draw.
    Returns the legend entries of the band over seeds and of the prediction.
    """
    ensemble, training = group.spec.ensemble, group.spec.training
    assert training is not None
    axis_scales.scale_time_axis(axes, times)
    spans_decades = column not in _LINEAR and 0 < 30 * axes.dataLim.ymin < axes.dataLim.ymax
    if column != "overlap" and axes.dataLim.ymax > 0 and (column in _LABELS or spans_decades):
        axes.set_yscale("log", nonpositive="mask")
        high = 2 * axes.dataLim.ymax
        axes.set_ylim(max(axes.dataLim.minposy / 2, 1e-12 * high), high)
    axes.set(xlabel=group.clock, ylabel=(_LABELS | _LINEAR).get(column, column))
    flow = population_flow(ensemble, training, group.teacher, times)
    keys = group.band_key()
    if flow and column in flow:
        values = flow[column] if ranks is None else flow[column][:, ranks]
        measured = axes.dataLim.frozen()
        keys += axes.plot(times, values, color=style.INK, **_FLOW)
        axes.dataLim = measured
    return keys


def _draw_sizes(
    axes: Axes, group: GroupRuns, column: str, by_size: dict[int, Spread]
) -> list[style.Key]:
    """Draw `column` against time with a curve for each sample size, and return the legend entries.

    `by_size` holds the quartiles over seeds for each sample size n.
    """
    for n, colour in group.series():
        _band(axes, by_size[n], colour)
    group.legend(axes)
    return _finish(
        axes, group, column, max((quartiles.times for quartiles in by_size.values()), key=max)
    )


def _draw_losses(axes: Axes, panel: GroupRuns) -> list[style.Key]:
    """Plot one group's population and training losses against time. Return the legend entries."""
    curves = dict(iter(panel.history("curves", ["train_loss", "population_loss"]).groupby("n")))
    for n, colour in panel.series():
        train = spread(curves[n], "train_loss")
        axes.plot(train.times, train.median, color=colour, lw=0.9, ls=":")
    by_size = {n: spread(rows, "population_loss") for n, rows in curves.items()}
    keys = [
        style.key(f"population loss, $E$: {panel.summarised(_MEDIAN)}", lw=1.1),
        style.key("training loss, $E_n$", lw=0.9, ls=":"),
    ]
    return keys + _draw_sizes(axes, panel, "population_loss", by_size)


def _draw_scalar(axes: Axes, group: GroupRuns, column: str) -> list[style.Key]:
    """Plot the recorded number `column` against time at each sample size. Return legend entries."""
    keys = _draw_sizes(axes, group, column, _recorded(group, column))
    return [style.key(group.summarised(_MEDIAN), lw=1.1), *keys]


def _draw_entries(axes: Axes, group: GroupRuns, column: str) -> list[style.Key]:
    """Plot a few entries of the recorded array `column` against time, at the largest sample size.

    Of the student's eigenvalues these are the first two, the two on either side of the teacher's
    rank, and the last that can be non-zero. Of any other array they are up to five entries, evenly
    spread. Returns the legend entries.
    """
    quartiles, ensemble = _recorded(group, column)[group.sizes[-1]], group.spec.ensemble
    ranks, handles = some(range(1, quartiles.median.shape[1] + 1), 5), []
    if column == "eigenvalues":
        width = min(ensemble.width, ensemble.d)
        ranks = [k for k in sorted({1, 2, ensemble.rank, ensemble.rank + 1, width}) if k <= width]
    for k, colour in zip(ranks, palette.contrasting(len(ranks)), strict=True):
        _band(
            axes, Spread(quartiles.times, *(values[:, k - 1] for values in quartiles[1:])), colour
        )
        handles.append(style.key(str(k), color=colour))
    panel_grouping.legend_beside(
        axes, handles, "place in\norder" if column in ("eigenvalues", "hessian") else "entry"
    )
    keys = _finish(axes, group, column, quartiles.times, ranks=np.subtract(ranks, 1))
    return [style.key(group.summarised(_MEDIAN), lw=1.1), *keys]


def losses(results: Results) -> Sheet:
    """Return the figure of the population and training losses against time, a panel per group."""
    groups, remark = run_selection.groups(results, moving=True)
    return Sheet.of(groups, _draw_losses, width=4.4, remark=remark)


def trajectories(results: Results) -> Sheet:
    """Return the figure of the recorded quantities against time, a panel per group and quantity.

    A recorded number is shown at several sample sizes. Of a recorded array, such as the
    eigenvalues, a few entries are shown at the largest sample size.
    """
    record = results.recording.names
    plugin_is_array = {
        use.name: "array" in use.traits for use in results.recording.plugin_observables
    }
    scalars = [
        name
        for name in record
        if name in (*SCALARS, "hessian_overlap") or plugin_is_array.get(name) is False
    ]
    arrays = [
        name for name in record if name in ("eigenvalues", "hessian") or plugin_is_array.get(name)
    ]
    drawings = []
    groups, remark = run_selection.groups(results, moving=True, recording=scalars + arrays)
    for group in groups:
        for column in filter(group.recording.names.__contains__, scalars):
            if column in SCALARS and group.final_samples[column].isna().all():
                continue  # the sensing is blind to part of the student
            draw = functools.partial(_draw_scalar, group=group, column=column)
            drawings.append(Drawing(group.title, draw, column))
        for column in filter(group.recording.names.__contains__, arrays):
            draw = functools.partial(_draw_entries, group=group, column=column)
            drawings.append(Drawing(group.title_at(group.sizes[-1]), draw, column))
    return Sheet(drawings, width=4.4, remark=remark)
