"""The figures of the paper that qsweep reproduces, and a comparison with its thresholds.

The paper is Sarao Mannelli, Vanden-Eijnden and Zdeborová, NeurIPS 2020. Figures B.6 and B.7 show
the population flow (gradient flow with infinite data), and need no runs. Each other figure is drawn
from those groups of a study that have the paper's settings.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import NullLocator

from qsweep._util.array_types import Array
from qsweep.analysis.paper_claims import PAPER_ESTIMATES, in_papers_model
from qsweep.figures import (
    curves_against_alpha,
    palette,
    panel_grouping,
    phase_diagram_figure,
    style,
    threshold_marks,
)
from qsweep.figures.page_layout import Drawing, Sheet
from qsweep.store.result_tables import Results
from qsweep.theory.lotka_volterra import LotkaVolterra
from qsweep.theory.population import late_loss


def _pair(draw: Callable[..., list[style.Key]], d: int, topics: tuple[str, str]) -> Sheet:
    """Return a figure with two views of the population flow, for teacher width 1 in dimension `d`.

    `draw(axes, system=..., second=...)` draws the first view or the second. `topics` names them.
    """
    draw = functools.partial(draw, system=LotkaVolterra(d, 1))
    title = f"$d$ = {d}, $m^*$ = 1"
    return Sheet(
        [Drawing(title, functools.partial(draw, second=bool(k)), topics[k]) for k in range(2)]
    )


def _portrait(axes: Axes, system: LotkaVolterra, second: bool) -> list[style.Key]:
    """Draw the phase portrait of the population flow, and return its legend entries.

    The plane is that of the student's eigenvalue λ along the teacher and its other eigenvalues ε.
    The panel shows streamlines, nullclines and the solution from (1, 1). If `second`, the axes are
    log₁₀ λ and log₁₀ ε. Otherwise they are linear, and the fixed points are marked.
    """
    path = system.solve(np.concatenate([[0], np.geomspace(1e-4, 1e3, 500)]))
    signal = np.concatenate([np.geomspace(1e-2, 0.9, 100), 1 - np.geomspace(0.1, 1e-5, 100)])
    field: style.Look = {"color": "0.7", "linewidth": 0.5, "arrowsize": 0.6, "density": 0.9}
    if second:
        x, y = np.meshgrid(np.linspace(-1.5, 0.2, 80), np.linspace(-3, 0.1, 80))
        axes.streamplot(x, y, *system.growth(10**x, 10**y), **field)
        axes.set(xlabel=r"$\log_{10}\lambda$", ylabel=r"$\log_{10}\epsilon$")
        axes.set(xlim=(-1.5, 0.2), ylim=(-3, 0.1))
    else:
        x, y = np.meshgrid(np.linspace(0, 1.2, 80), np.linspace(0, 1.05, 80))
        axes.streamplot(x, y, *(system.growth(x, y) * [x, y]), **field)
        axes.set(xlabel=r"eigenvalue along the teacher, $\lambda$")
        axes.set(ylabel=r"other eigenvalues, $\epsilon$", xlim=(-0.03, 1.2), ylim=(-0.03, 1.05))
    scale: Callable[[Array], Array] = np.log10 if second else np.asarray
    signal_nullcline, rest_nullcline = scale(system.nullclines(signal))
    handles = [
        *axes.plot(*scale(path.T), color=style.BLUE, lw=2, label="solution from (1, 1)"),
        *axes.plot(
            scale(signal), signal_nullcline, "--", c=style.VERMILION, label=r"$\lambda$-nullcline"
        ),
        *axes.plot(
            scale(signal), rest_nullcline, "-.", c=style.ORANGE, label=r"$\epsilon$-nullcline"
        ),
        style.key("flow", color="0.7", lw=0.5),
    ]
    if not second:
        points = system.fixed_points()
        handles += axes.plot(*points[:2].T, "ko", mfc="white", ms=5, label="unstable fixed point")
        handles += axes.plot(*points[2], "ko", ms=5, label="stable fixed point")
    return handles


def _against_time(axes: Axes, system: LotkaVolterra, second: bool) -> list[style.Key]:
    """Plot the population flow against time with its approximations. Return the legend entries.

    The panel shows the population loss E if `second`. Otherwise it shows the student's eigenvalue λ
    along the teacher, and its other eigenvalues ε.
    """
    times = np.geomspace(1e-5, 1e3, 600)
    signal, rest = system.solve(times).T
    dip, recovery_time = system.dip_time(), system.dip_time() + system.jump_time()
    early, late, after = times[times < 30], times[times > recovery_time], times[times > dip]
    exact = {"lw": 2.5, "alpha": 0.6}
    if second:
        before = times[times < dip]
        handles = axes.loglog(times, system.loss(signal, rest), c=style.GREEN, label="$E$", **exact)
        axes.plot(before, system.loss(*[system.early_rest(before)] * 2), "k:")
        axes.plot(late, late_loss(system.d, system.m_star, late), "k--", lw=0.9)
    else:
        logistic = system.logistic_signal(after)
        handles = [
            *axes.loglog(times, signal, color=style.BLUE, label=r"$\lambda$", **exact),
            *axes.loglog(times, rest, color=style.ORANGE, label=r"$\epsilon$", **exact),
            *axes.plot(after, logistic, "k-.", lw=0.9, label="logistic law (B.5)"),
            *axes.plot(early, system.early_rest(early), "k:", label="early law (B.3)"),
            *axes.plot(late, system.late_rest(late), "k--", lw=0.9, label="late law"),
        ]
    axes.set(xlabel="time, $t$", ylabel="population loss, $E$" if second else "eigenvalues of $A$")
    axes.axvline(dip, color="0.6", lw=0.7)
    return [
        *handles,
        axes.axvline(recovery_time, color="0.6", lw=0.7, label="$t_0$ and $t_0 + t_J$"),
    ]


def phase_portrait() -> Sheet:
    """Return the paper's Figure B.6: the phase portrait of the population flow at d = 16."""
    return _pair(_portrait, d=16, topics=("linear axes", "logarithmic axes"))


def eigenvalues() -> Sheet:
    """Return the paper's Figure B.7: the population flow's eigenvalues and loss at d = 512."""
    return _pair(_against_time, d=512, topics=("eigenvalues", "loss"))


# For Figure B.1, losses are raised to a hundredth of this before their logarithms are averaged, so
# that a loss of 0 does not make the mean −∞. It lies well below the bottom of the axis, 10⁻¹².
_FLOOR = 1e-16


def _mean_log_curve(curves: pd.DataFrame, end: float) -> tuple[pd.Index, pd.Series]:
    """Return times, and the geometric mean over seeds of the population loss at each time.

    `curves` holds the loss curves of one group at one sample size. The times extend to `end`, and a
    run that stopped earlier keeps its last loss.
    """
    table = curves.pivot(index="time", columns="seed", values="population_loss")
    table = table.reindex(table.index.union([end]))
    logs = np.log(table.clip(lower=_FLOOR / 100))
    logs.index = np.log(logs.index)
    return table.index, np.exp(logs.interpolate("index").mean(axis=1))


def _each(groups: pd.DataFrame, draw: Callable[..., list[style.Key]], title: str) -> list[Drawing]:
    """Return a panel for each row of `groups`, drawn by `draw(axes, group=row)`.

    `title` is a format string, in which `group` is the row.
    """
    return [
        Drawing(title.format(group=group), functools.partial(draw, group=group))
        for group in groups.itertuples()
    ]


def _trained(groups: pd.DataFrame, results: Results) -> pd.DataFrame:
    """Return the rows of `groups` for the groups that have training runs in `results`."""
    return groups[groups["group"].isin(results.cells["group"])]


def _gaussian_teachers(results: Results) -> pd.DataFrame:
    """Return the `thresholds` rows of the groups in the paper's model with a Gaussian teacher."""
    groups = in_papers_model(results.thresholds)
    return groups[groups["teacher"] == "gaussian"]


def _one_unit_teachers(results: Results) -> pd.DataFrame:
    """Return the `thresholds` rows for the paper's model with a Gaussian teacher of width m* = 1.

    Groups whose loss threshold is 0 are left out, since their runs never count as recovered.
    """
    groups = _gaussian_teachers(results)
    return groups[(groups["threshold"] > 0) & (groups["m_star"] == 1)]


def gaussian_diagram(results: Results) -> Sheet:
    """Return the paper's Figure 1: the phase diagram of recovery for the Gaussian teacher."""
    groups = _trained(_gaussian_teachers(results), results)
    return phase_diagram_figure.phase_diagram(groups[groups["threshold"] > 0], results.cells)


def orthonormal_diagram(results: Results) -> Sheet:
    """Return the paper's Figure B.5: the phase diagram of recovery for the orthonormal teacher."""
    groups = in_papers_model(results.thresholds)
    groups = groups[(groups["teacher"] != "gaussian") & (groups["threshold"] > 0)]
    return phase_diagram_figure.phase_diagram(groups, results.cells)


def loss_curves(results: Results) -> Sheet:
    """Return the paper's Figure B.1: the population loss against time, for each α = n/d.

    Single runs are drawn faintly, under their geometric mean. There is a panel for each group with
    teacher width m* = 4 whose runs never stop at a loss threshold.
    """
    groups = _trained(_gaussian_teachers(results), results)

    def draw(axes: Axes, group: Any) -> list[style.Key]:
        wanted = [("group", "==", group.group), ("time", ">", 0)]
        curves = results.read("curves", ["alpha", "seed", "time", "population_loss"], wanted)
        start, end = curves["time"].min(), curves["time"].max()
        colours = palette.ordered(curves["alpha"].nunique())
        for colour, (alpha, rows) in zip(colours, curves.groupby("alpha"), strict=True):
            runs = [run[["time", "population_loss"]].to_numpy() for _, run in rows.groupby("seed")]
            axes.add_collection(LineCollection(runs, color=colour, lw=0.3, alpha=0.12))
            mean = _mean_log_curve(rows, end)
            axes.loglog(*mean, color=colour, lw=1.8, label=f"{alpha:g}", zorder=3)
        guide = np.array([1.0, end])
        axes.plot(guide, 0.05 / guide**2, "k:", zorder=4)
        axes.legend(title=r"$\alpha$", loc="lower left")
        axes.set(xlim=(start, end), ylim=(1e-12, 1e3), xlabel="time, $t$")
        axes.set(ylabel="population loss, $E$")
        keys = [style.key(r"mean of $\log E$", lw=1.8), style.key("one run", lw=0.3, alpha=0.5)]
        return [*keys, style.key("$1/t^2$", ls=":")]

    groups = groups.query("m_star == 4 and threshold == 0")
    return Sheet(_each(groups, draw, "$d$ = {group.d}, $m^*$ = 4"), width=4.3)


def success_criteria(results: Results) -> Sheet:
    """Return the paper's Figure B.2: the share of runs that succeed against α, by two criteria.

    One criterion is that the population loss E falls below the threshold. The other is that E is at
    most 10⁹·d times the training loss E_n. The teacher's width is 1.
    """
    panels = panel_grouping.split_into_panels(_trained(_one_unit_teachers(results), results))
    titles = {
        "recovered": "$E$ falls below the loss threshold",
        "not_overfit": r"$E/E_n \leq 10^9 d$",
    }

    def draw(axes: Axes, panel: panel_grouping.Panel, column: str) -> list[style.Key]:
        curves_against_alpha.draw_share(axes, panel, results.cells, column)
        return [axes.axvline(2, color="0.4", ls="--", lw=0.8, label=r"$\alpha = 2$ (Theorem 3.1)")]

    drawings = [
        Drawing(f"{panel.title}, {title}", functools.partial(draw, panel=panel, column=column))
        for panel in panels
        for column, title in titles.items()
    ]
    return Sheet(drawings, width=4.3)


def sorted_losses(results: Results) -> Sheet:
    """Return the paper's Figure B.3: each run's final losses, sorted by population loss.

    There is a panel for each group with d = 4, teacher width 1 and runs at n = 7 that never stop at
    a loss threshold.
    """
    groups = _trained(_gaussian_teachers(results), results)

    def draw(axes: Axes, group: Any) -> list[style.Key]:
        wanted = [("group", "==", group.group), ("n", "==", 7)]
        runs = results.read("runs", ["train_loss", "population_loss"], wanted).dropna()
        runs = runs.sort_values("population_loss", ignore_index=True).clip(lower=1e-24)
        dots: style.Look = {"ls": "none", "ms": 2.5, "mew": 0}
        handles: list[style.Key] = [
            *axes.plot(runs["population_loss"], "o", c=style.BLUE, label="population, $E$", **dots),
            *axes.plot(runs["train_loss"], "s", c=style.ORANGE, label="training, $E_n$", **dots),
            *axes.plot(runs["population_loss"] / 4e9, "k:", label="$E/(10^9 d)$, the test of B.2"),
        ]
        axes.set(yscale="log", ylim=(1e-25, 1e3), xlabel="runs, in order of $E$")
        axes.set(ylabel="final loss")
        return handles

    has_n_7 = groups["group"].isin(results.cells.query("n == 7")["group"])
    groups = groups[has_n_7].query("d == 4 and m_star == 1 and threshold == 0")
    return Sheet(_each(groups, draw, "$d$ = 4, $n$ = 7, up to {group.max_steps:,} steps"))


def _against_d(axes: Axes, groups: pd.DataFrame) -> list[style.Key]:
    """Plot the thresholds of `groups` against the dimension d, and return the legend entries.

    The panel shows the paper's published fits, our fits by the paper's recipe and by the calibrated
    one, the certified thresholds, and the theory's curves.
    """
    d = groups["d"].to_numpy(float)
    fine = np.geomspace(max(d.min() / 1.2, 1), d.max() * 1.15, 100)
    handles: list[style.Key] = [
        axes.plot(fine, [theory.samples(x, 1) / x for x in fine], **theory.look)[0]
        for theory in threshold_marks.THEORY
    ]
    paper_fits = pd.DataFrame(PAPER_ESTIMATES, index=["alpha_c", "ci_low", "ci_high"]).T
    square = {"marker": "s", "ms": 3, "ls": "none"}
    published = square | {"label": "the paper's fit, with its interval", "color": style.BLUE}
    plain = square | {"label": "ours, by the paper's recipe", "color": style.GREEN}
    calibrated = threshold_marks.FITTED | {"label": "ours, calibrated"}
    for x, rows, value, interval, look in [
        (paper_fits.index.to_numpy() / 1.14, paper_fits, "alpha_c", "ci", published),
        (d / 1.07, groups, "alpha_c_plain", "ci_plain", plain),
        (d * 1.07, groups, "alpha_c", "ci", calibrated),
        (d, groups, "alpha_unique", "alpha_unique", threshold_marks.CERTIFIED),
    ]:
        handles += threshold_marks.mark(axes, x, rows, value, interval=interval, look=look)
    handles += threshold_marks.mark_warnings(axes, d * 1.07, groups["alpha_c"], groups)
    axes.set(xscale="log", xlabel="input dimension, $d$", ylabel=r"threshold in $\alpha = n/d$")
    axes.set_title("$m^*$ = 1 (fits are shifted sideways for clarity)")
    axes.set_xticks(d, [f"{x:g}" for x in d])
    axes.xaxis.set_minor_locator(NullLocator())
    return handles


def plain_extrapolation(results: Results) -> Sheet:
    """Return the paper's Figure B.4: convergence times T against α, fitted by the paper's recipe.

    That recipe fits the pure power law T ∝ (α − α_c)^−θ, with no correction factor, where a share
    of at least `min_recovered` of the seeds recovered. The tables hold its α_c, and its exponent
    and amplitude are fitted again here. The teacher's width is 1.
    """
    groups, cells = _trained(_one_unit_teachers(results), results), results.cells
    min_recovered = results.fit_settings["min_recovered"]
    finite = cells["median_time"].between(0, np.inf, inclusive="neither")
    cells = cells.assign(fitted=finite & (cells["recovered"] >= min_recovered - 1e-12))
    estimated = groups["alpha_c"].notna()  # `status` describes the calibrated fit, not the paper's
    plain = {"alpha_c": "alpha_c_plain", "ci_low": "ci_plain_low", "ci_high": "ci_plain_high"}
    groups = groups.assign(
        correction=0.0, **{name: groups[source] for name, source in plain.items()}
    )
    groups["status"] = groups["status"].mask(estimated, "no estimate")
    for index, group in groups.dropna(subset="alpha_c").iterrows():
        used = cells[cells["fitted"] & (cells["group"] == group["group"])]
        gaps = used["alpha"] - group["alpha_c"]
        slope, intercept = np.polyfit(np.log(gaps), np.log(used["median_time"]), 1)
        groups.loc[index, ["theta", "amplitude"]] = -slope, np.exp(intercept)
    return curves_against_alpha.extrapolation(panel_grouping.split_into_panels(groups), cells)


def compared_thresholds(results: Results) -> Sheet:
    """Return the figure of our thresholds and the paper's against d, for teachers of width 1."""
    groups = _one_unit_teachers(results)
    draw = functools.partial(_against_d, groups=groups.drop_duplicates("d"))
    return Sheet([Drawing("", draw)] if len(groups) else [], height=3.6)
