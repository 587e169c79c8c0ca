"""The figure of one run: its losses and each quantity that it recorded, against time."""

import functools

import numpy as np
from matplotlib.axes import Axes

from qsweep._util.array_types import Array
from qsweep.analysis.varied_settings import some
from qsweep.engines.training.run_result import Run
from qsweep.figures import axis_scales, palette, panel_grouping, style
from qsweep.figures.page_layout import Drawing, Sheet

_MOST_ENTRIES = 8  # of a recorded array, beyond which the legend would crowd the panel


def _draw(
    axes: Axes, times: Array, series: dict[str, Array], labels: tuple[str, str]
) -> list[style.Key]:
    """Plot each named series against `times`, with the two axis `labels`."""
    colours, marker = palette.contrasting(len(series)), "o" * (len(times) < 20)
    lines = [
        axes.plot(times, values, color=colour, label=name, marker=marker, ms=2.5)[0]
        for (name, values), colour in zip(series.items(), colours, strict=True)
    ]
    axis_scales.scale_time_axis(axes, times)
    if axes.dataLim.ymin >= 0 and 30 * axes.dataLim.minposy < axes.dataLim.ymax:
        axes.set_yscale("log", nonpositive="mask")
    axes.set(xlabel=labels[0], ylabel=labels[1])
    if len(lines) > 1:
        panel_grouping.legend_beside(axes, lines, "")
    return []


def single_run(run: Run, title: str, timed: bool) -> Sheet:
    """Return the figure of one run's history. Recorded matrices are left out.

    Args:
        run: The run.
        title: The settings that identify it, separated by commas.
        timed: Whether its engine has a time, and does not count iterations.
    """
    times, train, population = run.curve.T
    panels = {"loss": (times, {"population, $E$": population, "training, $E_n$": train})}
    for name in run.trajectory.columns.drop("time") if len(run.trajectory) else []:
        values = np.array(run.trajectory[name].tolist())
        if values.ndim <= 2:
            columns = values.reshape(len(values), -1).T
            shown = some(range(len(columns)), _MOST_ENTRIES)
            panels[name] = (
                run.trajectory["time"].to_numpy(),
                {str(k + 1): columns[k] for k in shown},
            )
    clock = "time, $t$" if timed else "iterations"
    drawings = [
        Drawing(
            title, functools.partial(_draw, times=at, series=series, labels=(clock, name)), name
        )
        for name, (at, series) in panels.items()
    ]
    return Sheet(drawings, width=4.4)
