"""What a start knows of the teacher, against α, and the Hessian's lowest eigenvalue along runs."""

import functools
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from qsweep.analysis.single_neuron import (
    hessian_transition,
    is_phase_retrieval,
    start_curves,
    start_overlap,
)
from qsweep.figures import (
    axis_scales,
    palette,
    panel_grouping,
    run_selection,
    sample_size_units,
    style,
    threshold_marks,
)
from qsweep.figures.page_layout import Drawing, Sheet
from qsweep.figures.panel_grouping import Panel
from qsweep.figures.run_selection import Chosen
from qsweep.store.initial_overlaps import at_start
from qsweep.store.results import Results
from qsweep.theory.landscape import ANY_ESTIMATOR, MESSAGE_PASSING, WEAK_RECOVERY

_MOST_RUNS = 30  # in a panel
_LIMITS = [
    (WEAK_RECOVERY, "some overlap is possible", ":"),
    (ANY_ESTIMATOR, "recovery is possible", "--"),
    (MESSAGE_PASSING, "message passing recovers", "-."),
]


def _draw_theory(axes: Axes, panel: Panel, results: Results) -> list[style.Key]:
    """The best spectral start's overlap, and the limits of any estimator."""
    specs = [results.specs[key] for key in panel.groups["group"]]
    keys: list[style.Key] = []
    if all(is_phase_retrieval(spec.ensemble) for spec in specs):
        for alpha, words, dashes in _LIMITS:
            look: style.Look = {"color": "0.6", "lw": 0.7, "ls": dashes, "zorder": 0}
            keys.append(axes.axvline(alpha, label=rf"$\alpha$ = {alpha:g}: {words}", **look))
    for theory in {start_overlap(s.ensemble, s.training) for s in specs if s.training}:
        if theory:
            fine = np.geomspace(axes.dataLim.xmin, min(axes.dataLim.xmax, 1e6), 100)
            label = r"theory of optimal-spectral, as $d \to \infty$"
            keys[:0] = axes.plot(fine, theory(fine), color=style.INK, lw=4, alpha=0.25, label=label)
    return keys


def _draw_start(
    axes: Axes, panel: Panel, results: Results, points: pd.DataFrame, column: str
) -> list[style.Key]:
    keys, series = [style.key(**threshold_marks.MEAN)], []
    for group, own, look in panel.series(points):
        axes.errorbar(own["alpha"], own["mean"], own["sem"], lw=0.7, ms=3.5, mew=0, **look)
        series.append(style.key(group.label, lw=0.7, **look))
        spec = results.specs[group.group]
        if column == "hessian_overlap" and spec.training:
            alpha = hessian_transition(spec.ensemble, spec.training)
            keys += threshold_marks.transition(axes, alpha or np.nan, look["color"])
    panel.legend(axes, series)
    axis_scales.samples(axes, panel.groups, points)
    what = "overlap with the teacher" if column == "overlap" else sample_size_units.HESSIAN_OVERLAP
    axes.set(
        xlabel=sample_size_units.samples(panel.groups),
        ylabel=f"{what}, at the start",
        ylim=(-0.03, 1.03),
    )
    return keys + (_draw_theory(axes, panel, results) if column == "overlap" else [])


def _starts(results: Results, column: str, first: str) -> Iterator[Drawing]:
    """Those curves that have two sizes or more."""
    if (starts := at_start(results, results.thresholds, column)).empty:
        return
    groups, labels, points = start_curves(results.thresholds, starts, column)
    long = groups["group"].map(points["group"].value_counts()) > 1
    draw = functools.partial(_draw_start, results=results, points=points, column=column)
    for panel in panel_grouping.deal(groups[long], first, labels[long]):
        yield Drawing(panel.title, functools.partial(draw, panel=panel))


def _draw_runs(axes: Axes, group: Chosen, n: int) -> list[style.Key]:
    ends = group.ends[group.ends["n"] == n].head(_MOST_RUNS)
    along = group.along("trajectories", ["hessian"]).merge(ends[["n", "seed", "outcome"]])
    along["lowest"] = along["hessian"].str[0].astype(float)
    others = sorted(set(along["outcome"]) - {"recovered"})
    colours = dict(zip(["recovered", *others], palette.contrasting(1 + len(others)), strict=True))
    series = []
    for outcome, runs in along.groupby("outcome"):
        look: style.Look = {"color": colours[outcome], "lw": 0.7, "marker": "o", "ms": 2.5}
        for _, run in runs.groupby("seed"):
            axes.plot(run["time"], run["lowest"], alpha=0.7, markevery=[-1], **look)
        series.append(style.key(f"{outcome}: {runs['seed'].nunique()}", **look))
    panel_grouping.beside(axes, series, "runs")
    axes.axhline(0, color="0.8", lw=0.6, zorder=0)
    axis_scales.times(axes, np.unique(along["time"]))
    axis_scales.signed(axes, along["lowest"].to_numpy())
    axes.set(xlabel=group.clock, ylabel=sample_size_units.HESSIAN)
    return [style.key("one run, to its last record", lw=0.7, marker="o", ms=2.5)]


def _along_runs(results: Results) -> tuple[list[Drawing], str]:
    """For each group, the sample size at which the share that recovers is nearest to one half."""
    drawings, (groups, remark) = (
        [],
        run_selection.groups(results, moving=True, recording=["hessian"]),
    )
    for group in groups:
        if (times := group.along("trajectories", []))["time"].nunique() > 1:
            ends = group.ends[group.ends["n"].isin(times["n"])]
            shares = (ends["outcome"] == "recovered").groupby(ends["n"]).mean()
            n = (shares - 0.5).abs().idxmin()
            draw = functools.partial(_draw_runs, group=group, n=n)
            drawings.append(Drawing(group.title_at(n), draw))
    return drawings, remark


def landscape(results: Results) -> Sheet:
    runs, remark = _along_runs(results)
    drawings = [
        *_starts(results, "overlap", first="init"),
        *_starts(results, "hessian_overlap", first="loss_offset"),
        *runs,
    ]
    return Sheet(drawings, width=5.2, height=3.6, remark=remark, columns=2)
