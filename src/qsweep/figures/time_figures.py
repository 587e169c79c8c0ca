"""Figures against time, with a panel for each group: the seeds' median and middle half."""

import functools

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.typing import ColorType
from numpy.typing import NDArray

from qsweep._util.array_types import Array
from qsweep.analysis.time_curves import Spread, population_flow, spread
from qsweep.analysis.varied_settings import some
from qsweep.engines.recording import SCALARS
from qsweep.figures import (
    axis_scales,
    palette,
    panel_grouping,
    run_selection,
    sample_size_units,
    style,
)
from qsweep.figures.page_layout import Drawing, Sheet
from qsweep.figures.run_selection import Chosen
from qsweep.store.results import Results

_LABELS = {
    "overlap": "overlap with the teacher",
    "mse": sample_size_units.MSE,
    "eigenvalues": "eigenvalues of the student",
    "population_loss": "loss",
}
_LINEAR = {
    "hessian": "lowest eigenvalues of the Hessian",
    "hessian_overlap": sample_size_units.HESSIAN_OVERLAP,
}
_FLOW: style.Look = {"label": "population flow, for the median teacher", "ls": "--", "lw": 0.8}
_MEDIAN = "median over seeds; an ended run keeps its value"


def _recorded(group: Chosen, column: str) -> dict[int, Spread]:
    along = group.along("trajectories", [column])
    ends = [group.ends[list(along)]] if column in group.ends else []
    samples = pd.concat([along, *ends]).drop_duplicates(["n", "seed", "time"])
    by_size = samples.sort_values(["seed", "time"]).groupby("n")
    return {n: spread(rows, column, group.recording.record_times) for n, rows in by_size}


def _band(axes: Axes, found: Spread, colour: ColorType) -> None:
    marker = "o" if len(found.times) < 20 else ""
    axes.plot(found.times, found.median, color=colour, lw=1.1, marker=marker, ms=2.5)
    least = -np.inf if (found.median < 0).any() else 1e-300  # past rounding
    low, high = (np.maximum(ends, least) for ends in (found.low, found.high))
    axes.fill_between(found.times, low, high, color=colour, alpha=0.18, lw=0)


def _finish(
    axes: Axes, group: Chosen, column: str, times: Array, ranks: NDArray[np.int64] | None = None
) -> list[style.Key]:
    """Scale the axes to the measurements, and then add the population flow."""
    ensemble, training = group.spec.ensemble, group.spec.training
    assert training is not None
    axis_scales.times(axes, times)
    spans = column not in _LINEAR and 0 < 30 * axes.dataLim.ymin < axes.dataLim.ymax
    if column != "overlap" and axes.dataLim.ymax > 0 and (column in _LABELS or spans):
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
    axes: Axes, group: Chosen, column: str, found: dict[int, Spread]
) -> list[style.Key]:
    for n, colour in group.series():
        _band(axes, found[n], colour)
    group.legend(axes)
    return _finish(axes, group, column, max((f.times for f in found.values()), key=max))


def _draw_losses(axes: Axes, panel: Chosen) -> list[style.Key]:
    curves = dict(iter(panel.along("curves", ["train_loss", "population_loss"]).groupby("n")))
    for n, colour in panel.series():
        train = spread(curves[n], "train_loss")
        axes.plot(train.times, train.median, color=colour, lw=0.9, ls=":")
    found = {n: spread(rows, "population_loss") for n, rows in curves.items()}
    keys = [style.key(f"$E$: {_MEDIAN}", lw=1.1), style.key("training loss, $E_n$", lw=0.9, ls=":")]
    return keys + _draw_sizes(axes, panel, "population_loss", found)


def _draw_scalar(axes: Axes, group: Chosen, column: str) -> list[style.Key]:
    return [style.key(_MEDIAN, lw=1.1), *_draw_sizes(axes, group, column, _recorded(group, column))]


def _draw_entries(axes: Axes, group: Chosen, column: str) -> list[style.Key]:
    """At the largest n. Of eigenvalues, those at the ends of the teacher's rank and of the rest."""
    found, ensemble = _recorded(group, column)[group.sizes[-1]], group.spec.ensemble
    ranks, handles = some(range(1, found.median.shape[1] + 1), 5), []
    if column == "eigenvalues":
        width = min(ensemble.width, ensemble.d)
        ranks = [k for k in sorted({1, 2, ensemble.rank, ensemble.rank + 1, width}) if k <= width]
    for k, colour in zip(ranks, palette.contrasting(len(ranks)), strict=True):
        _band(axes, Spread(found.times, *(values[:, k - 1] for values in found[1:])), colour)
        handles.append(style.key(str(k), color=colour))
    panel_grouping.beside(
        axes, handles, "rank" if column in ("eigenvalues", "hessian") else "entry"
    )
    keys = _finish(axes, group, column, found.times, ranks=np.subtract(ranks, 1))
    return [style.key(_MEDIAN, lw=1.1), *keys]


def losses(results: Results) -> Sheet:
    groups, remark = run_selection.groups(results, moving=True)
    return Sheet.of(groups, _draw_losses, width=4.4, remark=remark)


def trajectories(results: Results) -> Sheet:
    record = results.recording.names
    own = {use.name: "array" in use.traits for use in results.recording.own}
    scalars = [
        name for name in record if name in (*SCALARS, "hessian_overlap") or own.get(name) is False
    ]
    arrays = [name for name in record if name in ("eigenvalues", "hessian") or own.get(name)]
    drawings, (groups, remark) = [], run_selection.groups(results, True, recording=scalars + arrays)
    for group in groups:
        for column in filter(group.recording.names.__contains__, scalars):
            draw = functools.partial(_draw_scalar, group=group, column=column)
            drawings.append(Drawing(group.title, draw))
        for column in filter(group.recording.names.__contains__, arrays):
            draw = functools.partial(_draw_entries, group=group, column=column)
            drawings.append(Drawing(group.title_at(group.sizes[-1]), draw))
    return Sheet(drawings, width=4.4, remark=remark)
