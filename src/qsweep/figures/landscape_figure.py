"""The figure of the loss landscape: overlaps before training, and the Hessian along runs.

Some panels show the overlap with the teacher of the initial student, or of the Hessian's lowest
eigenvector there, against α = n/d. The others show the Hessian's lowest eigenvalue against time.
"""

import functools
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from qsweep.analysis.single_neuron_theory import (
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
from qsweep.figures.run_selection import GroupRuns
from qsweep.store.initial_overlaps import at_start
from qsweep.store.result_tables import Results
from qsweep.theory.landscape import ANY_ESTIMATOR, MESSAGE_PASSING, WEAK_RECOVERY

_MOST_RUNS = 30  # the most runs in one panel, a heuristic limit for legibility
# The thresholds in α of phase retrieval as d → ∞, each with its legend text and line style.
_LIMITS = [
    (WEAK_RECOVERY, "some overlap is possible", ":"),
    (ANY_ESTIMATOR, "recovery is possible", "--"),
    (MESSAGE_PASSING, "message passing recovers", "-."),
]


def _draw_theory(axes: Axes, panel: Panel, results: Results) -> list[style.Key]:
    """Draw the theory on a panel of initial overlaps, and return its legend entries.

    A curve gives the predicted overlap of the optimal spectral start. For phase retrieval, vertical
    lines mark the α from which some overlap is possible, from which recovery is possible, and from
    which message passing recovers the teacher.
    """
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
    """Plot an overlap measured before training against α, and return the legend entries.

    `column` is "overlap" or "hessian_overlap", and `points` holds its mean and standard error over
    seeds, for each group and sample size.
    """
    keys, series = [style.key(**threshold_marks.MEAN)], []
    for group, group_points, look in panel.series(points):
        axes.errorbar(
            group_points["alpha"],
            group_points["mean"],
            group_points["sem"],
            lw=0.7,
            ms=3.5,
            mew=0,
            **look,
        )
        series.append(style.key(group.label, lw=0.7, **look))
        spec = results.specs[group.group]
        if column == "hessian_overlap" and spec.training:
            alpha = hessian_transition(spec.ensemble, spec.training)
            keys += threshold_marks.draw_transition(axes, alpha or np.nan, look["color"])
    panel.legend(axes, series)
    axis_scales.scale_sample_axis(axes, panel.groups, points)
    quantity = (
        "overlap with the teacher" if column == "overlap" else sample_size_units.HESSIAN_OVERLAP
    )
    axes.set(
        xlabel=sample_size_units.axis_label(panel.groups),
        ylabel=f"{quantity}, at the start",
        ylim=(-0.03, 1.03),
    )
    return keys + (_draw_theory(axes, panel, results) if column == "overlap" else [])


def _starts(results: Results, column: str, first: str) -> Iterator[Drawing]:
    """Yield the panels that show the overlap `column`, measured before training, against α.

    Only groups measured at two sample sizes or more are shown. If the setting `first` varies, its
    values are the curves within a panel.
    """
    if (starts := at_start(results, results.thresholds, column)).empty:
        return
    groups, labels, points = start_curves(results.thresholds, starts, column)
    has_curve = groups["group"].map(points["group"].value_counts()) > 1
    draw = functools.partial(_draw_start, results=results, points=points, column=column)
    for panel in panel_grouping.split_into_panels(groups[has_curve], first, labels[has_curve]):
        yield Drawing(panel.title, functools.partial(draw, panel=panel), f"{column} at the start")


def _draw_runs(axes: Axes, group: GroupRuns, n: int) -> list[style.Key]:
    """Plot the Hessian's lowest eigenvalue against time for single runs with `n` samples.

    Each run is coloured by its outcome. Returns the legend entries.
    """
    final_samples = group.final_samples[group.final_samples["n"] == n].head(_MOST_RUNS)
    history = group.history("trajectories", ["hessian"]).merge(
        final_samples[["n", "seed", "outcome"]]
    )
    history["lowest"] = history["hessian"].str[0].astype(float)
    others = sorted(set(history["outcome"]) - {"recovered"})
    colours = dict(zip(["recovered", *others], palette.contrasting(1 + len(others)), strict=True))
    series = []
    for outcome, runs in history.groupby("outcome"):
        look: style.Look = {"color": colours[outcome], "lw": 0.7, "marker": "o", "ms": 2.5}
        for _, run in runs.groupby("seed"):
            axes.plot(run["time"], run["lowest"], alpha=0.7, markevery=[-1], **look)
        series.append(style.key(f"{outcome}: {runs['seed'].nunique()}", **look))
    panel_grouping.legend_beside(axes, series, "runs")
    axes.axhline(0, color="0.8", lw=0.6, zorder=0)
    axis_scales.scale_time_axis(axes, np.unique(history["time"]))
    axis_scales.scale_signed_axis(axes, history["lowest"].to_numpy())
    axes.set(xlabel=group.clock, ylabel=sample_size_units.HESSIAN)
    return [style.key("one run, to its last record", lw=0.7, marker="o", ms=2.5)]


def _along_runs(results: Results) -> tuple[list[Drawing], str]:
    """Return a panel of the Hessian's lowest eigenvalue in time for each group that records it.

    Each panel shows the sample size at which the share of seeds that recover is nearest to one
    half. The second result is a remark for the legend if some groups were left out, or else "".
    """
    drawings = []
    groups, remark = run_selection.groups(results, moving=True, recording=["hessian"])
    for group in groups:
        if (times := group.history("trajectories", []))["time"].nunique() > 1:
            final_samples = group.final_samples[group.final_samples["n"].isin(times["n"])]
            shares = (final_samples["outcome"] == "recovered").groupby(final_samples["n"]).mean()
            n = (shares - 0.5).abs().idxmin()
            draw = functools.partial(_draw_runs, group=group, n=n)
            drawings.append(Drawing(group.title_at(n), draw, "along runs"))
    return drawings, remark


def landscape(results: Results) -> Sheet:
    """Return the figure of the overlaps before training and of the Hessian's lowest eigenvalue.

    The overlaps with the teacher are drawn against α, and the eigenvalue against training time.
    """
    runs, remark = _along_runs(results)
    drawings = [
        *_starts(results, "overlap", first="init"),
        *_starts(results, "hessian_overlap", first="loss_offset"),
        *runs,
    ]
    return Sheet(drawings, width=5.2, height=3.6, remark=remark, columns=2)
