"""Figures against time, with a panel for each group: the seeds' median and middle half."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from matplotlib.figure import Figure

from qsweep.analysis.axes import coordinates
from qsweep.analysis.over_time import Spread, median_teacher, population_flow, spread
from qsweep.engines.recording import SCALARS
from qsweep.engines.registry import ENGINES
from qsweep.figures import panels, style
from qsweep.figures.panels import Drawing
from qsweep.model.losses import Array
from qsweep.store.results import Results

_MOST_SIZES, _MOST_SEEDS = 5, 1000
_LABELS = {
    "overlap": "overlap with the teacher",
    "mse": r"mse, $\|A - A^*\|^2/d$",
    "eigenvalues": "eigenvalues of the student",
}
_FLOW = {"label": "population flow, for the median teacher", "ls": "--", "lw": 0.8}


def _some(values: Any, most: int) -> list[int]:
    """Evenly spread, with both ends."""
    values = np.unique(values)
    return list(
        np.unique(values[np.linspace(0, len(values) - 1, most).round().astype(int)]).tolist()
    )


class _Group:
    """The sound runs of one group, at a few of its n."""

    def __init__(self, results: Results, key: str) -> None:
        self._results, self._own = results, pc.field("group") == key
        self.subject = results.subjects[key]
        ends = {"final_time": "time", "final_spectrum": "eigenvalues"}
        columns = ["n", "seed", *SCALARS, *ends]
        runs = results.read("runs", columns, self._own & (pc.field("outcome") != "diverged"))
        self.sizes = _some(runs["n"], _MOST_SIZES) if len(runs) else []
        self._seeds = np.unique(runs["seed"])[:_MOST_SEEDS].tolist()
        self._ends = runs[runs["seed"].isin(self._seeds)].rename(columns=ends)

    def spread(self, column: str, n: int) -> Spread:
        ends = self._ends[self._ends["n"] == n][["seed", "time", column]]
        where = self._own & (pc.field("n") == n) & pc.field("seed").isin(ends["seed"].tolist())
        samples = self._results.read("trajectories", list(ends), where)
        samples = pd.concat([samples, ends]).drop_duplicates(["seed", "time"])
        ordered = samples.sort_values(["seed", "time"])
        return spread(ordered, column, self._results.recording.record_times)

    @functools.cached_property
    def teacher(self) -> Array:
        return median_teacher(self.subject.ensemble, self._seeds)

    def flow(self, times: Array) -> dict[str, Array] | None:
        assert self.subject.training is not None
        return population_flow(self.subject.ensemble, self.subject.training, self.teacher, times)


def _band(axes: Any, found: Spread, colour: Any) -> None:
    marker = "o" if len(found.times) < 20 else ""
    axes.plot(found.times, found.median, color=colour, lw=1.1, marker=marker, ms=2.5)
    axes.fill_between(found.times, found.low, found.high, color=colour, alpha=0.18, lw=0)


def _finish(axes: Any, group: _Group, column: str, times: Array) -> None:
    """Scale the axes to the measurements, before any theory is drawn."""
    assert group.subject.training is not None
    gaps = np.diff(times)
    if len(gaps) and gaps.max() > 5 * gaps.min():
        axes.set_xscale("log", nonpositive="mask")
    if column != "overlap":
        axes.set_yscale("log", nonpositive="mask")
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, 1e-12 * high), high)
    clock = "time, $t$" if ENGINES[group.subject.training.engine].timed else "iterations"
    axes.set(xlabel=clock, ylabel=_LABELS[column])


def _legend(axes: Any, title: str, handles: list[Any]) -> None:
    axes.legend(handles=handles, title=title, loc="upper left", bbox_to_anchor=(1, 1))


def _draw_scalar(axes: Any, group: _Group, column: str) -> list[Any]:
    handles, times = [], np.zeros(0)
    for n, colour in zip(group.sizes, style.ordered_colours(len(group.sizes)), strict=True):
        found = group.spread(column, n)
        _band(axes, found, colour)
        handles.append(style.key(f"{n / group.subject.ensemble.d:.3g}", color=colour))
        times = found.times if found.times[-1] >= times.max(initial=0) else times
    _legend(axes, r"$\alpha$", handles)
    _finish(axes, group, column, times)
    flow = group.flow(times)
    return axes.plot(times, flow[column], color=style.INK, **_FLOW) if flow else []


def _draw_eigenvalues(axes: Any, group: _Group, n: int) -> list[Any]:
    """Those at either end of the teacher's rank, and of the rest."""
    found, ensemble = group.spread("eigenvalues", n), group.subject.ensemble
    width = min(ensemble.width, ensemble.d)
    ranks = [k for k in sorted({1, 2, ensemble.rank, ensemble.rank + 1, width}) if k <= width]
    colours = style.CONTRASTING[: len(ranks)]
    for k, colour in zip(ranks, colours, strict=True):
        _band(axes, Spread(found.times, *(values[:, k - 1] for values in found[1:])), colour)
    _legend(axes, "rank", [style.key(str(k), color=c) for k, c in zip(ranks, colours, strict=True)])
    _finish(axes, group, "eigenvalues", found.times)
    flow = group.flow(found.times)
    chosen = flow["eigenvalues"][:, np.subtract(ranks, 1)] if flow else None
    return axes.plot(found.times, chosen, color=style.INK, **_FLOW) if flow else []


def trajectories(results: Results) -> Iterator[Figure]:
    groups = results.thresholds[results.thresholds["group"].isin(results.cells["group"])]
    record, drawings = results.recording.record, []
    labels = coordinates(groups if len(groups) else results.thresholds)
    for index, key in groups["group"].head(panels.MOST_PANELS).items():
        group, settings = _Group(results, key), list(labels.loc[index].items())
        for column in (name for name in SCALARS if name in record and group.sizes):
            draw = functools.partial(_draw_scalar, group=group, column=column)
            drawings.append(Drawing(panels.title(settings), draw))
        for n in _some(group.sizes, 2) if "eigenvalues" in record and group.sizes else []:
            alpha = ("α", f"{n / group.subject.ensemble.d:.3g}")
            draw = functools.partial(_draw_eigenvalues, group=group, n=n)
            drawings.append(Drawing(panels.title([*settings, alpha]), draw))
    keys = [
        style.key("median over seeds; an ended run keeps its value", lw=1.1),
        style.key("middle half of the seeds", lw=7, alpha=0.2),
    ]
    return panels.pages(drawings, lambda axes, panel: [*keys, *panel.draw(axes)], width=4.4)
