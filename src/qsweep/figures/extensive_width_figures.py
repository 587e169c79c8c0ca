"""Figures that compare a study's errors with the theory for widths proportional to d.

The sample size is measured in n/d², the teacher's width in κ* = m*/d, the student's in κ = m/d, and
the label noise in Δ, its variance over d. The error is mse = ‖A − A*‖²/d, for the student A and the
teacher A*. Each figure picks the groups of runs that suit it.
"""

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
    custom_spectra,
    erm_arguments,
    minimiser_errors,
)
from qsweep.analysis.varied_settings import differing_settings, show, some, wants_logarithms
from qsweep.figures import axis_scales, palette, panel_grouping, style, threshold_marks
from qsweep.figures.page_layout import Drawing, Sheet
from qsweep.figures.panel_grouping import Panel
from qsweep.figures.sample_size_units import MSE
from qsweep.model.sensing import RANK_ONE
from qsweep.store.result_tables import Results
from qsweep.store.study_definition import Group
from qsweep.theory import extensive

_POINTS: style.Look = {"ls": "none", "ms": 4.5, "mfc": "none", "mew": 0.9, "elinewidth": 0.8}
_MINIMISER: style.Look = {"label": "the minimiser, in theory", "lw": 1}
# The settings that determine the curve of the Bayes-optimal error.
_PRIOR = ["kappa_star", "delta", "teacher_scale"]
# A figure against n/d² has a panel for each combination of these settings.
_PANEL_SETTINGS = ["sensing", "kappa_star", "kappa", "delta"]
# The numbers of sample sizes and of widths at which a theory curve is evaluated. They are
# heuristics: more points give a truer curve, and each point costs a numerical solve.
_SIZES, _WIDTHS = 21, 10


def _custom_teacher_spectra(results: Results, group: Group) -> list[Array]:
    """Return the eigenvalues of a group's teachers for its first seeds, if the user supplied them.

    The list is empty for a built-in teacher, which the theory can draw for itself.
    """
    if not group.ensemble.has_custom_teacher:
        return []
    runs = results.computed("runs", ["group", "seed", "teacher_spectrum"])
    return custom_spectra(group.ensemble, runs[runs["group"] == group.key])


def _described(results: Results, groups: pd.DataFrame) -> pd.DataFrame:
    """Return the `thresholds` rows `groups`, with the added columns that these figures need.

    `kappa_star` and `kappa` are the teacher's and the student's width over d, and `delta` is the
    noise's variance over d. `definition` is the row's `Group`, and `spectra` holds the eigenvalues
    of a user's own teachers. `bayesian` says whether the engine is a Bayesian estimator, and
    `bayes` whether the theory of the Bayes-optimal error applies. `erm` holds the arguments of
    `extensive.erm_mse`, or None if that theory does not apply.
    """
    definitions = groups["group"].map({group.key: group for group in results.study.groups})
    return groups.assign(
        kappa_star=groups["m_star"] / groups["d"],
        kappa=groups["m"] / groups["d"],
        delta=[group.ensemble.noise_per_d for group in definitions],
        definition=definitions,
        spectra=[_custom_teacher_spectra(results, group) for group in definitions],
        bayesian=[group.training.traits.bayesian for group in definitions],
        bayes=[bayes_arguments(group.ensemble) is not None for group in definitions],
        erm=[erm_arguments(group.ensemble, group.training) for group in definitions],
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
    """Return the predicted mean squared error of the loss's minimiser at each sample size n.

    The prediction is for the settings of `group`, with `changes` applied (such as another width m),
    and is NaN where no theory applies. `spectra` are the eigenvalues of a user's teachers.
    """
    ensemble, seeds = group.ensemble.model_copy(update=changes), group.grid().seeds.tolist()
    return minimiser_errors(ensemble, group.training, seeds, sizes, spectra)


def _theory(axes: Axes, x: Array, errors: Array, colour: ColorType) -> list[style.Key]:
    """Draw a smooth curve through the predicted `errors` at `x`, and return its legend entry.

    The predictions are few because each takes a numerical solve, so √error is interpolated in log x
    by monotone cubics. Nothing is drawn if fewer than two predictions are finite.
    """
    if (known := np.isfinite(errors)).sum() < 2:
        return []
    fine = np.union1d(np.geomspace(x[known][0], x[known][-1], 300), x[known])
    roots = pchip_interpolate(np.log(x[known]), np.sqrt(errors[known]), np.log(fine))
    axes.plot(fine, roots**2, color=colour, **_MINIMISER)
    return [style.key(**_MINIMISER)]


def _error_axis(axes: Axes) -> None:
    """Label the y axis as the mean squared error, and make it logarithmic if the x axis is."""
    if axes.get_xscale() == "log":
        axes.set_yscale("log", nonpositive="mask")
    else:
        axes.set_ylim(0, None)
    axes.set_ylabel(MSE)


def _panels(groups: pd.DataFrame, named: list[str], varying: list[str]) -> list[Panel]:
    """Divide `groups` into panels, one for each combination of values of the `named` settings.

    Any other setting that differs within such a panel divides the panel further. The exceptions are
    the settings in `varying`, the dimension d, and the settings that follow d.
    """
    if groups.empty:
        return []
    in_units = {"m_star", "m", "label_noise", "d", "max_steps"}
    others = [
        name for name in differing_settings(groups) if name not in {*in_units, *named, *varying}
    ]
    labels = groups[named + others].astype(object).map(show)
    needed = labels.groupby(named)[others].transform("nunique") > 1 if others else {}
    labels = labels[named + [name for name in others if needed[name].any()]]
    return [
        Panel(panel_grouping.title(zip(labels, values, strict=True)), None, groups.loc[rows.index])
        for values, rows in labels.groupby(list(labels), sort=False)
    ]


def _colours(values: pd.Series) -> dict[float, ColorType]:
    """Return a colour for each distinct value, taken in order along a colour ramp."""
    distinct = sorted(set(values))
    return dict(zip(distinct, palette.ordered(len(distinct)), strict=True))


def _markers(
    groups: pd.DataFrame, all_groups: pd.DataFrame
) -> tuple[dict[int, str], list[style.Key]]:
    """Return a marker for each dimension d, and legend entries for the dimensions in `groups`.

    The markers are assigned over `all_groups`, so that a d has the same marker in every panel.
    """
    dimensions = sorted(set(all_groups["d"]))
    marker = {d: style.MARKERS[k % len(style.MARKERS)] for k, d in enumerate(dimensions)}
    look: style.Look = {"ls": "none", "mfc": "none", "mew": 0.9}
    used = sorted(set(groups["d"]))
    return marker, [style.key(f"$d$ = {d}", marker=marker[d], **look) for d in used]


def _with_prior_of(estimates: pd.DataFrame, groups: pd.DataFrame) -> pd.Series:
    """Return a mask of the `estimates` that share a Bayes-optimal error curve with any of `groups`.

    Two groups share the curve if they have the same m*/d, noise level and teacher scale.
    """
    priors = [
        pd.MultiIndex.from_frame(table[_PRIOR]) for table in (estimates, groups[groups["bayes"]])
    ]
    return pd.Series(priors[0].isin(priors[1]), estimates.index)


def _against_samples(
    groups: pd.DataFrame, estimates: pd.DataFrame, cells: pd.DataFrame, by: str
) -> Sheet:
    """Return a figure of the mean squared error against n/d², with the theory's curves.

    Each value of the setting `by` gets a colour, and a theory curve computed at its largest d.
    `groups` are the groups to show, and `cells` holds their errors. `estimates` are the groups that
    use a Bayesian estimator. Each of those is added to every panel that has the same Bayes-optimal
    error curve.
    """

    def draw(axes: Axes, panel: Panel) -> list[style.Key]:
        trained = panel.groups[~panel.groups["bayesian"]]
        shown_groups = pd.concat([trained, estimates[_with_prior_of(estimates, panel.groups)]])
        colour = _colours(trained[by])
        marker, keys = _markers(shown_groups, pd.concat([groups, estimates]))
        shown = cells[cells["group"].isin(shown_groups["group"])]
        for group in shown_groups.itertuples():
            group_cells = shown[shown["group"] == group.group]
            look: style.Look = _POINTS | {"marker": marker[group.d]}
            if group.bayesian:
                look |= {"color": style.VERMILION, "mfc": style.VERMILION, "ms": 3.5}
                keys.append(style.key(group.engine, color=style.VERMILION, marker="o", ls="none"))
            else:
                look["color"] = colour[getattr(group, by)]
            errors = group_cells["mse_error"].fillna(0)
            axes.errorbar(
                group_cells["n_over_d2"], group_cells["mse_mean"], errors, clip_on=False, **look
            )
        spaced = (
            np.geomspace
            if axis_scales.scale_sample_axis(axes, shown_groups, shown)
            else np.linspace
        )
        ratios = spaced(0.9 * shown["n_over_d2"].min(), 1.03 * shown["n_over_d2"].max(), _SIZES)
        largest = panel.groups.sort_values("d").drop_duplicates(by, keep="last")
        first = largest.iloc[0]
        if first["erm"] and first["delta"]:
            arguments = {name: first["erm"][name] for name in ("kappa_star", "delta", "kappa")}
            edge = extensive.interpolation_threshold(**arguments)
            if ratios[0] < edge < ratios[-1]:
                ratios = np.union1d(ratios, edge * np.linspace(0.94, 1.06, 7))
                look = {"color": "0.5", "ls": ":", "lw": 0.9, "label": "interpolation threshold"}
                keys.append(axes.axvline(edge, **look))
        for group in largest[~largest["bayesian"]].itertuples():
            errors = _minimiser(group.definition, group.spectra, ratios * group.d**2)
            keys += _theory(axes, ratios, errors, colour[getattr(group, by)])
        ratios = spaced(ratios[0], ratios[-1], 60)
        bayes_mse = bayes_errors(
            first["definition"].ensemble, first["definition"].training, ratios * first["d"] ** 2
        )
        keys += axes.plot(ratios, bayes_mse, **threshold_marks.BAYES)
        panel.legend(axes, [style.key(show(x), color=ink, lw=3) for x, ink in colour.items()], by)
        axes.set_xlabel(panel_grouping.axis_name("n_over_d2"))
        _error_axis(axes)
        return keys

    return Sheet.of(_panels(groups, _PANEL_SETTINGS, [by]), draw, width=4.8)


def error_by_decay(results: Results, noiseless: bool) -> Sheet:
    """Return the figure of the mean squared error against n/d², coloured by weight decay.

    It shows the groups without label noise if `noiseless`, and otherwise those with noise. A
    trained group needs a single start, a positive weight decay and at least four sample sizes.
    """
    if (tables := _tables(results)) is None:
        return Sheet([])
    groups, estimates, cells = tables
    sizes = groups["group"].map(cells.groupby("group").size())
    curves = groups[(groups["starts"] == 1) & (groups["weight_decay"] > 0) & (sizes > 3)]
    shown = pd.concat([curves, estimates[~_with_prior_of(estimates, curves)]])
    shown = shown[(shown["delta"] == 0) == noiseless]
    return _against_samples(shown, estimates, cells, "weight_decay")


def error_by_starts(results: Results) -> Sheet:
    """Return the figure of the mean squared error against n/d², coloured by the number of starts.

    A run with several random starts reports the mean of their students. The figure shows the
    settings that the study ran with more than one value of `starts`.
    """
    if (tables := _tables(results)) is None:
        return Sheet([])
    groups, estimates, cells = tables
    starts_vary = groups.groupby(_PANEL_SETTINGS)["starts"].transform("nunique") > 1
    return _against_samples(groups[starts_vary], estimates, cells, "starts")


def eigenvalue_density(results: Results) -> Sheet:
    """Return histograms of the trained student's non-zero eigenvalues, with the predicted density.

    Of the groups that the theory covers, the first two at the largest d are shown, each at up to
    three sample sizes.
    """
    if (tables := _tables(results)) is None:
        return Sheet([])
    groups, cells = tables.groups, results.cells
    groups = groups[(groups["starts"] == 1) & groups["erm"].notna()]
    groups = groups[groups["d"] == groups["d"].max()].head(2)
    panels = []
    for panel in _panels(groups, ["d", "kappa_star", "delta", "weight_decay"], []):
        sizes = cells.loc[cells["group"] == panel.groups["group"].iloc[0], "n"].to_numpy()
        for n in some(sizes, 3):
            ratio = f"{n / panel.groups['d'].iloc[0] ** 2:.3g}"
            title = f"{panel.title}, {panel_grouping.title([('n_over_d2', ratio)])}"
            panels.append(panel._replace(title=title, groups=panel.groups.assign(n=n)))

    def draw(axes: Axes, panel: Panel) -> list[style.Key]:
        group = panel.groups.iloc[0]
        wanted = [("group", "==", group["group"]), ("n", "==", group["n"])]
        runs = results.read("runs", ["final_spectrum"], wanted).dropna()
        values = np.concatenate(runs["final_spectrum"].tolist())
        scale = group["teacher_scale"]
        nonzero = values[values > 1e-3 * scale]
        bins = np.linspace(0, 1.05 * nonzero.max(initial=scale), 31)
        heights = np.histogram(nonzero, bins)[0] / len(values) / bins[1]
        bars = axes.stairs(heights, bins, fill=True, color=palette.contrasting(1)[0], alpha=0.45)
        bars.set_label("measured, over all seeds")
        x = np.linspace(1e-6, bins[-1], 400)
        density = extensive.erm_spectrum(x / scale, group["n"] / group["d"] ** 2, **group["erm"])
        line = axes.plot(x, density / scale, color=style.INK, lw=1, label="theory")
        ranks = len(nonzero) / len(values), np.trapezoid(density, x / scale)
        words = "rank/$d$: {:.3f}\nin theory: {:.3f}".format(*ranks)
        axes.text(
            0.97, 0.95, words, ha="right", va="top", fontsize="small", transform=axes.transAxes
        )
        axes.set(xlabel="non-zero eigenvalues of $A$", ylabel="density", xlim=(0, None))
        axes.set_ylim(0, 1.4 * axes.dataLim.ymax)  # room for those words
        return [bars, *line]

    return Sheet.of(panels, draw, width=3.3, height=2.9)


def error_against_width(results: Results) -> Sheet:
    """Return the figure of the mean squared error against the student's relative width m/d.

    Each sample size at which the study has at least three widths gets a series and a theory curve.
    """
    if (tables := _tables(results)) is None:
        return Sheet([])
    groups, cells = tables.groups[tables.groups["starts"] == 1], tables.cells
    named = ["sensing", "d", "kappa_star", "delta", "weight_decay"]

    def across_widths(panel: Panel) -> pd.DataFrame:
        panel_cells = cells[cells["group"].isin(panel.groups["group"])]
        return panel_cells[panel_cells.groupby("n")["m"].transform("nunique") > 2]

    panels = [panel for panel in _panels(groups, named, []) if len(across_widths(panel))]

    def draw(axes: Axes, panel: Panel) -> list[style.Key]:
        panel_cells = across_widths(panel)
        first, colour = panel.groups.iloc[0], _colours(panel_cells["n_over_d2"])
        keys = [style.key("measured", marker="o", ls="none", mfc="none", mew=0.9)]
        logarithmic = wants_logarithms(panel_cells["m"], panel.groups)
        spaced = np.geomspace if logarithmic else np.linspace
        widths = np.union1d(
            spaced(panel_cells["m"].min(), panel_cells["m"].max(), _WIDTHS).astype(int),
            panel_cells["m"],
        )
        for ratio, rows in panel_cells.groupby("n_over_d2"):
            look: style.Look = _POINTS | {"color": colour[ratio], "marker": "o", "clip_on": False}
            errors, n = rows["mse_error"].fillna(0), rows["n"].to_numpy(float)[:1]
            axes.errorbar(rows["m"] / rows["d"], rows["mse_mean"], errors, **look)
            errors = np.concatenate(
                [_minimiser(first["definition"], first["spectra"], n, m=m) for m in widths.tolist()]
            )
            keys += _theory(axes, widths / first["d"], errors, colour[ratio])
        look = {"color": "0.5", "ls": ":", "lw": 0.9, "label": "the teacher's width"}
        keys.append(axes.axvline(first["kappa_star"], **look))
        series = [style.key(f"{ratio:.3g}", color=ink, lw=3) for ratio, ink in colour.items()]
        panel.legend(axes, series, "$n/d^2$")
        axes.set(xlabel=r"student width, $\kappa = m/d$", xscale="log" if logarithmic else "linear")
        _error_axis(axes)
        return keys

    return Sheet.of(panels, draw, width=4.8)


def _draw_thresholds(axes: Axes, groups: pd.DataFrame) -> list[style.Key]:
    """Plot the n/d² at which half of the seeds recover against m*/d. Return the legend entries.

    Each kind of sensing gets a colour, and a line for its predicted threshold as d → ∞.
    """
    marker, keys = _markers(groups, groups)
    fine = np.linspace(0.005, max(1.0, groups["kappa_star"].max()), 200)
    colours = palette.contrasting(groups["sensing"].nunique())
    for (sensing, rows), colour in zip(groups.groupby("sensing"), colours, strict=True):
        for d, at_d in rows.groupby("d"):
            look: style.Look = {
                "color": colour,
                "marker": marker[d],
                "ls": "none",
                "mfc": "none",
                "mew": 0.9,
            }
            axes.plot(at_d["kappa_star"], at_d["alpha_half"] / d, **look)
            keys += threshold_marks.mark_warnings(
                axes, at_d["kappa_star"], at_d["alpha_half"] / d, at_d
            )
        theory = [
            extensive.recovery_threshold(kappa_star, regularised=sensing == RANK_ONE)
            for kappa_star in fine
        ]
        keys += axes.plot(fine, theory, color=colour, lw=1, label=f"{sensing}, as $d \\to \\infty$")
    share = np.minimum(fine, 1)
    keys += axes.plot(fine, share - share**2 / 2, **threshold_marks.BAYES)
    axes.set(xlabel=r"teacher width, $\kappa^* = m^*/d$", xlim=(0, None), ylim=(0, None))
    axes.set(ylabel="$n/d^2$ at which half of the seeds recover")
    return keys


def threshold_against_teacher_width(results: Results) -> Sheet:
    """Return the figure of the recovery threshold, in n/d², against the teacher's width m*/d.

    It shows the real groups with one start, a student at least d wide, and no noise or weight
    decay.
    """
    if (tables := _tables(results)) is None:
        return Sheet([])
    groups = tables.groups
    single, wide = groups["starts"] == 1, groups["kappa"] >= 1
    suitable = single & wide & (groups["weight_decay"] == 0) & (groups["delta"] == 0)
    suitable &= groups["alpha_half"].notna() & (groups["field"] != "complex")
    drawing = Drawing("", lambda axes: _draw_thresholds(axes, groups[suitable]))
    return Sheet([drawing] if suitable.any() else [], width=4.8, height=3.6)
