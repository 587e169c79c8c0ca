"""Measurements over the theory of extensive width, each from the groups of a study that suit it."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.typing import ColorType
from scipy.interpolate import pchip_interpolate

from qsweep._util.array_types import Array
from qsweep.analysis.predicted_errors import (
    bayes_arguments,
    bayes_errors,
    erm_arguments,
    minimiser_errors,
    own_spectra,
)
from qsweep.analysis.varied_settings import coordinates, show, some, wants_logarithms
from qsweep.figures import axis_scales, palette, panel_grouping, style, threshold_marks
from qsweep.figures.page_layout import Drawing, Sheet
from qsweep.figures.panel_grouping import Panel
from qsweep.figures.sample_size_units import MSE
from qsweep.model.sensing import RANK_ONE
from qsweep.store.results import Results
from qsweep.store.study import Group
from qsweep.theory import extensive

_POINTS: style.Look = {"ls": "none", "ms": 4.5, "mfc": "none", "mew": 0.9, "elinewidth": 0.8}
_MINIMISER: style.Look = {"label": "the minimiser, in theory", "lw": 1}
_PRIOR = ["kappa_star", "delta", "teacher_scale"]
_PANEL_SETTINGS = ["sensing", "kappa_star", "kappa", "delta"]
_SIZES, _WIDTHS = 21, 10  # on a line of theory


def _own_spectra(results: Results, group: Group) -> list[Array]:
    if not group.ensemble.has_custom_teacher:
        return []
    runs = results.computed("runs", ["group", "seed", "teacher_spectrum"])
    return own_spectra(group.ensemble, runs[runs["group"] == group.key])


def _described(results: Results, groups: pd.DataFrame) -> pd.DataFrame:
    """With the field's units, each one's `Group`, and its arguments to the theory as d → ∞."""
    own = groups["group"].map({group.key: group for group in results.study.groups})
    return groups.assign(
        kappa_star=groups["m_star"] / groups["d"],
        kappa=groups["m"] / groups["d"],
        delta=[group.ensemble.noise_per_d for group in own],
        own=own,
        spectra=[_own_spectra(results, group) for group in own],
        bayesian=[group.training.traits.bayesian for group in own],
        bayes=[bayes_arguments(group.ensemble) is not None for group in own],
        erm=[erm_arguments(group.ensemble, group.training) for group in own],
    )


class _Tables(NamedTuple):
    """The rows of a study's tables from which the figures of extensive width are drawn.

    Attributes:
        groups: The `thresholds` rows of the groups that train a student by minimising a loss.
        estimates: The `thresholds` rows of the groups that use a Bayesian estimator, such as `amp`.
        cells: The rows of the `cells` table that have a mean squared error.
    """

    groups: pd.DataFrame
    estimates: pd.DataFrame
    cells: pd.DataFrame


def _tables(results: Results) -> _Tables | None:
    """Return the study's groups and cells that have a mean squared error, or None if none has."""
    cells = results.cells.dropna(subset="mse_mean")
    if cells.empty:
        return None
    groups = results.thresholds[results.thresholds["group"].isin(cells["group"])]
    groups = _described(results, groups)
    return _Tables(groups[~groups["bayesian"]], groups[groups["bayesian"]], cells)


def _minimiser(group: Group, spectra: list[Array], sizes: Array, **changes: int) -> Array:
    ensemble, seeds = group.ensemble.model_copy(update=changes), group.grid().seeds.tolist()
    return minimiser_errors(ensemble, group.training, seeds, sizes, spectra)


def _theory(axes: Axes, x: Array, errors: Array, colour: ColorType) -> list[style.Key]:
    """A smooth line through a few values, each of which takes a solver some time."""
    if (known := np.isfinite(errors)).sum() < 2:
        return []
    fine = np.union1d(np.geomspace(x[known][0], x[known][-1], 300), x[known])
    roots = pchip_interpolate(np.log(x[known]), np.sqrt(errors[known]), np.log(fine))
    axes.plot(fine, roots**2, color=colour, **_MINIMISER)
    return [style.key(**_MINIMISER)]


def _error_axis(axes: Axes) -> None:
    if axes.get_xscale() == "log":
        axes.set_yscale("log", nonpositive="mask")
    else:
        axes.set_ylim(0, None)
    axes.set_ylabel(MSE)


def _deal(groups: pd.DataFrame, named: list[str], varying: list[str]) -> list[Panel]:
    """A panel for each value of the `named` settings, and of any other that is not `varying`."""
    if groups.empty:
        return []
    in_units = {"m_star", "m", "label_noise", "d", "max_steps"}
    others = [name for name in coordinates(groups) if name not in {*in_units, *named, *varying}]
    labels = groups[named + others].astype(object).map(show)
    needed = labels.groupby(named)[others].transform("nunique") > 1 if others else {}
    labels = labels[named + [name for name in others if needed[name].any()]]
    return [
        Panel(panel_grouping.title(zip(labels, values, strict=True)), None, groups.loc[rows.index])
        for values, rows in labels.groupby(list(labels), sort=False)
    ]


def _colours(values: pd.Series) -> dict[float, ColorType]:
    distinct = sorted(set(values))
    return dict(zip(distinct, palette.ordered(len(distinct)), strict=True))


def _markers(
    groups: pd.DataFrame, everywhere: pd.DataFrame
) -> tuple[dict[int, str], list[style.Key]]:
    """A marker for each d, the same in every panel, and the legend's entries."""
    sizes = sorted(set(everywhere["d"]))
    marker = {d: style.MARKERS[k % len(style.MARKERS)] for k, d in enumerate(sizes)}
    look: style.Look = {"ls": "none", "mfc": "none", "mew": 0.9}
    used = sorted(set(groups["d"]))
    return marker, [style.key(f"$d$ = {d}", marker=marker[d], **look) for d in used]


def _with_prior_of(estimates: pd.DataFrame, groups: pd.DataFrame) -> pd.Series:
    """Which of `estimates` have the Bayes curve of any of `groups`."""
    priors = [pd.MultiIndex.from_frame(own[_PRIOR]) for own in (estimates, groups[groups["bayes"]])]
    return pd.Series(priors[0].isin(priors[1]), estimates.index)


def _against_samples(
    groups: pd.DataFrame, estimates: pd.DataFrame, cells: pd.DataFrame, by: str
) -> Sheet:
    """The mse against n/d², with a colour for each value of `by`, and theory at the largest d.

    The Bayesian `estimates` go into each panel that has their Bayes curve.
    """

    def draw(axes: Axes, panel: Panel) -> list[style.Key]:
        trained = panel.groups[~panel.groups["bayesian"]]
        every = pd.concat([trained, estimates[_with_prior_of(estimates, panel.groups)]])
        colour, (marker, keys) = (
            _colours(trained[by]),
            _markers(every, pd.concat([groups, estimates])),
        )
        shown = cells[cells["group"].isin(every["group"])]
        for group in every.itertuples():
            own = shown[shown["group"] == group.group]
            look: style.Look = _POINTS | {"marker": marker[group.d]}
            if group.bayesian:
                look |= {"color": style.VERMILION, "mfc": style.VERMILION, "ms": 3.5}
                keys.append(style.key(group.engine, color=style.VERMILION, marker="o", ls="none"))
            else:
                look["color"] = colour[getattr(group, by)]
            errors = own["mse_error"].fillna(0)
            axes.errorbar(own["n_over_d2"], own["mse_mean"], errors, clip_on=False, **look)
        spaced = np.geomspace if axis_scales.samples(axes, every, shown) else np.linspace
        a = spaced(0.9 * shown["n_over_d2"].min(), 1.03 * shown["n_over_d2"].max(), _SIZES)
        largest = panel.groups.sort_values("d").drop_duplicates(by, keep="last")
        first = largest.iloc[0]
        if first["erm"] and first["delta"]:
            arguments = {name: first["erm"][name] for name in ("kappa_star", "delta", "kappa")}
            edge = extensive.interpolation_threshold(**arguments)
            if a[0] < edge < a[-1]:
                a = np.union1d(a, edge * np.linspace(0.94, 1.06, 7))
                look = {"color": "0.5", "ls": ":", "lw": 0.9, "label": "interpolation threshold"}
                keys.append(axes.axvline(edge, **look))
        for group in largest[~largest["bayesian"]].itertuples():
            errors = _minimiser(group.own, group.spectra, a * group.d**2)
            keys += _theory(axes, a, errors, colour[getattr(group, by)])
        a = spaced(a[0], a[-1], 60)
        least = bayes_errors(first["own"].ensemble, first["own"].training, a * first["d"] ** 2)
        keys += axes.plot(a, least, **threshold_marks.BAYES)
        panel.legend(axes, [style.key(show(x), color=c, lw=3) for x, c in colour.items()], by)
        axes.set_xlabel(panel_grouping.axis_name("n_over_d2"))
        _error_axis(axes)
        return keys

    return Sheet.of(_deal(groups, _PANEL_SETTINGS, [by]), draw, width=4.8)


def error_by_decay(results: Results, noiseless: bool) -> Sheet:
    if (tables := _tables(results)) is None:
        return Sheet([])
    groups, estimates, cells = tables
    sizes = groups["group"].map(cells.groupby("group").size())
    curves = groups[(groups["starts"] == 1) & (groups["weight_decay"] > 0) & (sizes > 3)]
    shown = pd.concat([curves, estimates[~_with_prior_of(estimates, curves)]])
    shown = shown[(shown["delta"] == 0) == noiseless]
    return _against_samples(shown, estimates, cells, "weight_decay")


def error_by_starts(results: Results) -> Sheet:
    if (tables := _tables(results)) is None:
        return Sheet([])
    groups, estimates, cells = tables
    starts_vary = groups.groupby(_PANEL_SETTINGS)["starts"].transform("nunique") > 1
    return _against_samples(groups[starts_vary], estimates, cells, "starts")


def eigenvalue_density(results: Results) -> Sheet:
    """At the largest d, for up to three sample sizes of each of the first groups."""
    if (tables := _tables(results)) is None:
        return Sheet([])
    groups, cells = tables.groups, results.cells
    groups = groups[(groups["starts"] == 1) & groups["erm"].notna()]
    groups = groups[groups["d"] == groups["d"].max()].head(2)
    dealt = []
    for panel in _deal(groups, ["d", "kappa_star", "delta", "weight_decay"], []):
        sizes = cells.loc[cells["group"] == panel.groups["group"].iloc[0], "n"].to_numpy()
        for n in some(sizes, 3):
            ratio = f"{n / panel.groups['d'].iloc[0] ** 2:.3g}"
            title = f"{panel.title}, {panel_grouping.title([('n_over_d2', ratio)])}"
            dealt.append(panel._replace(title=title, groups=panel.groups.assign(n=n)))

    def draw(axes: Axes, panel: Panel) -> list[style.Key]:
        group = panel.groups.iloc[0]
        wanted = [("group", "==", group["group"]), ("n", "==", group["n"])]
        found = results.read("runs", ["final_spectrum"], wanted).dropna()
        values = np.concatenate(found["final_spectrum"].tolist())
        scale = group["teacher_scale"]
        kept = values[values > 1e-3 * scale]
        bins = np.linspace(0, 1.05 * kept.max(initial=scale), 31)
        heights = np.histogram(kept, bins)[0] / len(values) / bins[1]
        bars = axes.stairs(heights, bins, fill=True, color=palette.contrasting(1)[0], alpha=0.45)
        bars.set_label("measured, over all seeds")
        x = np.linspace(1e-6, bins[-1], 400)
        density = extensive.erm_spectrum(x / scale, group["n"] / group["d"] ** 2, **group["erm"])
        line = axes.plot(x, density / scale, color=style.INK, lw=1, label="theory")
        ranks = len(kept) / len(values), np.trapezoid(density, x / scale)
        words = "rank/$d$: {:.3f}\nin theory: {:.3f}".format(*ranks)
        axes.text(
            0.97, 0.95, words, ha="right", va="top", fontsize="small", transform=axes.transAxes
        )
        axes.set(xlabel="non-zero eigenvalues of $A$", ylabel="density", xlim=(0, None))
        return [bars, *line]

    return Sheet.of(dealt, draw, width=3.3, height=2.9)


def error_against_width(results: Results) -> Sheet:
    """The mse against m/d, wherever a study has three widths or more."""
    if (tables := _tables(results)) is None:
        return Sheet([])
    groups, cells = tables.groups[tables.groups["starts"] == 1], tables.cells
    named = ["sensing", "d", "kappa_star", "delta", "weight_decay"]

    def across_widths(panel: Panel) -> pd.DataFrame:
        own = cells[cells["group"].isin(panel.groups["group"])]
        return own[own.groupby("n")["m"].transform("nunique") > 2]

    dealt = [p for p in _deal(groups, named, []) if len(across_widths(p))]

    def draw(axes: Axes, panel: Panel) -> list[style.Key]:
        own = across_widths(panel)
        first, colour = panel.groups.iloc[0], _colours(own["n_over_d2"])
        keys = [style.key("measured", marker="o", ls="none", mfc="none", mew=0.9)]
        logarithmic = wants_logarithms(own["m"], panel.groups)
        spaced = np.geomspace if logarithmic else np.linspace
        widths = np.union1d(spaced(own["m"].min(), own["m"].max(), _WIDTHS).astype(int), own["m"])
        for a, rows in own.groupby("n_over_d2"):
            look: style.Look = _POINTS | {"color": colour[a], "marker": "o", "clip_on": False}
            errors, n = rows["mse_error"].fillna(0), rows["n"].to_numpy(float)[:1]
            axes.errorbar(rows["m"] / rows["d"], rows["mse_mean"], errors, **look)
            errors = np.concatenate(
                [_minimiser(first["own"], first["spectra"], n, m=m) for m in widths.tolist()]
            )
            keys += _theory(axes, widths / first["d"], errors, colour[a])
        look = {"color": "0.5", "ls": ":", "lw": 0.9, "label": "the teacher's width"}
        keys.append(axes.axvline(first["kappa_star"], **look))
        series = [style.key(f"{a:.3g}", color=c, lw=3) for a, c in colour.items()]
        panel.legend(axes, series, "$n/d^2$")
        axes.set(xlabel=r"student width, $\kappa = m/d$", xscale="log" if logarithmic else "linear")
        _error_axis(axes)
        return keys

    return Sheet.of(dealt, draw, width=4.8)


def _draw_thresholds(axes: Axes, groups: pd.DataFrame) -> list[style.Key]:
    """Where half of the seeds recover, against κ*."""
    marker, keys = _markers(groups, groups)
    fine = np.linspace(0.005, max(1.0, groups["kappa_star"].max()), 200)
    colours = palette.contrasting(groups["sensing"].nunique())
    for (sensing, rows), colour in zip(groups.groupby("sensing"), colours, strict=True):
        for d, own in rows.groupby("d"):
            look: style.Look = {
                "color": colour,
                "marker": marker[d],
                "ls": "none",
                "mfc": "none",
                "mew": 0.9,
            }
            axes.plot(own["kappa_star"], own["alpha_half"] / d, **look)
            keys += threshold_marks.doubts(axes, own["kappa_star"], own["alpha_half"] / d, own)
        theory = [extensive.recovery_threshold(k, regularised=sensing == RANK_ONE) for k in fine]
        keys += axes.plot(fine, theory, color=colour, lw=1, label=f"{sensing}, as $d \\to \\infty$")
    share = np.minimum(fine, 1)
    keys += axes.plot(fine, share - share**2 / 2, **threshold_marks.BAYES)
    axes.set(xlabel=r"teacher width, $\kappa^* = m^*/d$", xlim=(0, None), ylim=(0, None))
    axes.set(ylabel="$n/d^2$ at which half of the seeds recover")
    return keys


def threshold_against_teacher_width(results: Results) -> Sheet:
    if (tables := _tables(results)) is None:
        return Sheet([])
    groups = tables.groups
    single, wide = groups["starts"] == 1, groups["kappa"] >= 1
    sharp = single & wide & (groups["weight_decay"] == 0) & (groups["delta"] == 0)
    sharp &= groups["alpha_half"].notna()
    drawing = Drawing("", lambda axes: _draw_thresholds(axes, groups[sharp]))
    return Sheet([drawing] if sharp.any() else [], width=4.8, height=3.6)
