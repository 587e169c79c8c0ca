"""Measurements over the theory of extensive width, each from the groups of a study that suit it."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from qsweep.analysis.axes import coordinates, show, some
from qsweep.analysis.predictions import bayes_arguments, erm_arguments
from qsweep.engines.settings import Training
from qsweep.figures import panels, style
from qsweep.figures.panels import Panel
from qsweep.figures.sheets import Drawing, Sheet
from qsweep.figures.units import MSE
from qsweep.model.losses import Array
from qsweep.model.sensing import RANK_ONE
from qsweep.store.identity import SETTING_NAMES, Subject
from qsweep.store.results import Results
from qsweep.theory import extensive

RATIO = "samples, $n/d^2$"
_BAYES: style.Look = {"color": style.INK, "ls": "--", "lw": 1, "label": "Bayes-optimal"}
_POINTS: style.Look = {
    "ls": "none",
    "ms": 4.5,
    "mfc": "none",
    "mew": 0.9,
    "elinewidth": 0.8,
    "clip_on": False,
}
_NAMES = {"kappa_star": r"$\kappa^*$", "kappa": r"$\kappa$", "delta": r"$\Delta$", "d": "$d$"}


def _described(groups: pd.DataFrame) -> pd.DataFrame:
    """With the field's units, and each group's arguments to the theory."""
    settings = groups[SETTING_NAMES].astype(object)
    subjects = [
        Subject.from_settings(row.dropna().drop("spectrum", errors="ignore").to_dict())
        for _, row in settings.iterrows()
    ]
    plain = groups["spectrum"].isna()
    bayes = [bayes_arguments(s.ensemble) for s in subjects]
    erm = [erm_arguments(s.ensemble, s.training or Training()) for s in subjects]
    return groups.assign(
        kappa_star=groups["m_star"] / groups["d"],
        kappa=groups["m"] / groups["d"],
        delta=[s.ensemble.noise_per_d for s in subjects],
        bayes=pd.Series(bayes, groups.index).where(plain, None),
        erm=pd.Series(erm, groups.index).where(plain, None),
    )


def _deal(groups: pd.DataFrame, named: list[str], varying: list[str]) -> list[Panel]:
    """A panel for each value of the `named` settings, and of any other that is not `varying`."""
    if groups.empty:
        return []
    in_units = {"m_star", "m", "label_noise", "d", "max_steps"}
    others = [name for name in coordinates(groups) if name not in {*in_units, *named, *varying}]
    labels = groups[named + others].astype(object).map(show)
    needed = labels.groupby(named)[others].transform("nunique") > 1 if others else {}
    labels = labels[named + [name for name in others if needed[name].any()]]
    dealt = []
    for values, rows in labels.groupby(list(labels), sort=False):
        pairs = zip(labels, values, strict=True)
        parts = (f"{_NAMES.get(name, name)}\xa0=\xa0{style.literal(x)}" for name, x in pairs)
        dealt.append(Panel(panels.wrapped(parts), None, groups.loc[rows.index]))
    return dealt


def _colours(values: pd.Series) -> dict[float, ColorType]:
    distinct = sorted(set(values))
    return dict(zip(distinct, style.ordered_colours(len(distinct)), strict=True))


def _markers(
    groups: pd.DataFrame, everywhere: pd.DataFrame
) -> tuple[dict[int, str], list[style.Key]]:
    """A marker for each d, the same in every panel, and the legend's entries."""
    sizes = sorted(set(everywhere["d"]))
    marker = {d: style.MARKERS[k % len(style.MARKERS)] for k, d in enumerate(sizes)}
    look: style.Look = {"ls": "none", "mfc": "none", "mew": 0.9}
    used = sorted(set(groups["d"]))
    return marker, [style.key(f"$d$ = {d}", marker=marker[d], **look) for d in used]


def _span(cells: pd.DataFrame, count: int = 60) -> Array:
    return np.linspace(0.9 * cells["n_over_d2"].min(), 1.03 * cells["n_over_d2"].max(), count)


def _bayes(axes: Axes, group: pd.Series, cells: pd.DataFrame) -> list[style.Key]:
    if not group.bayes:
        return []
    a = _span(cells, 120)
    return list(
        axes.plot(a, group.teacher_scale**2 * extensive.bayes_mse(a, **group.bayes), **_BAYES)
    )


def _against_samples(groups: pd.DataFrame, cells: pd.DataFrame, by: str, named: list[str]) -> Sheet:
    """The mse against n/d², with a colour for each value of `by`."""

    def draw(axes: Axes, panel: Panel) -> list[style.Key]:
        colour, (marker, keys) = _colours(panel.groups[by]), _markers(panel.groups, groups)
        shown, first = cells[cells["group"].isin(panel.groups["group"])], panel.groups.iloc[0]
        for group in panel.groups.itertuples():
            own = shown[shown["group"] == group.group]
            look: style.Look = {
                "color": colour[getattr(group, by)],
                "marker": marker[group.d],
                **_POINTS,
            }
            axes.errorbar(own["n_over_d2"], own["mse_mean"], own["mse_error"].fillna(0), **look)
        a = _span(shown)
        if first["erm"] and first["delta"]:
            arguments = {name: first["erm"][name] for name in ("kappa_star", "delta", "kappa")}
            edge = extensive.interpolation_threshold(**arguments)
            if a[0] < edge < a[-1]:
                label, a = (
                    "interpolation threshold",
                    np.union1d(a, edge + np.linspace(-0.02, 0.02, 17)),
                )
                keys.append(axes.axvline(edge, color="0.5", ls=":", lw=0.9, label=label))
        for group in panel.groups.dropna(subset="erm").drop_duplicates(by).itertuples():
            errors = group.teacher_scale**2 * extensive.erm_mse(a[a > 0], **group.erm)
            axes.plot(a[a > 0], errors, color=colour[getattr(group, by)], lw=1)
            keys.append(style.key("the minimiser, in theory", lw=1))
        keys += _bayes(axes, first, shown)
        panel.legend(axes, [style.key(show(x), color=c, lw=3) for x, c in colour.items()], by)
        axes.set(xlabel=RATIO, ylabel=MSE, ylim=(0, None))
        return keys

    return Sheet.of(_deal(groups, named, [by]), draw, width=4.8)


def spectrum(results: Results, groups: pd.DataFrame) -> Sheet:
    """At the largest d, for up to three sample sizes of each of the first groups."""
    cells = results.cells
    groups = groups[groups["d"] == groups["d"].max()].head(2)
    dealt = []
    for panel in _deal(groups, ["d", "kappa_star", "delta", "weight_decay"], []):
        sizes = cells.loc[cells["group"] == panel.groups["group"].iloc[0], "n"].to_numpy()
        for n in some(sizes, 3):
            title = f"{panel.title}\n$n/d^2$ = {n / panel.groups['d'].iloc[0] ** 2:.3g}"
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
        bars = axes.stairs(heights, bins, fill=True, color=style.BLUE, alpha=0.45)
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


def width(groups: pd.DataFrame, cells: pd.DataFrame) -> Sheet:
    """The mse against m/d, wherever a study has three widths or more."""
    named = ["sensing", "d", "kappa_star", "delta", "weight_decay"]
    dealt = [p for p in _deal(groups, named, []) if p.groups["m"].nunique() > 2]

    def draw(axes: Axes, panel: Panel) -> list[style.Key]:
        own = cells[cells["group"].isin(panel.groups["group"])]
        own = own[own.groupby("n")["m"].transform("nunique") > 2]
        first, colour = panel.groups.iloc[0], _colours(own["n_over_d2"])
        keys = [style.key("measured", marker="o", ls="none", mfc="none", mew=0.9)]
        for a, rows in own.groupby("n_over_d2"):
            look: style.Look = {"color": colour[a], "marker": "o", **_POINTS}
            axes.errorbar(
                rows["m"] / rows["d"], rows["mse_mean"], rows["mse_error"].fillna(0), **look
            )
            if first["erm"]:
                kappas = np.linspace(panel.groups["kappa"].min(), panel.groups["kappa"].max(), 45)
                errors = [extensive.erm_mse(a, **first["erm"] | {"kappa": k}) for k in kappas]
                axes.plot(
                    kappas, first["teacher_scale"] ** 2 * np.array(errors), color=colour[a], lw=1
                )
                keys.append(style.key("the minimiser, in theory", lw=1))
        keys.append(
            axes.axvline(
                first["kappa_star"], color="0.5", ls=":", lw=0.9, label="the teacher's width"
            )
        )
        panel.legend(
            axes, [style.key(f"{a:.3g}", color=c, lw=3) for a, c in colour.items()], "$n/d^2$"
        )
        axes.set(xlabel=r"student width, $\kappa = m/d$", ylabel=MSE, ylim=(0, None))
        return keys

    return Sheet.of(dealt, draw, width=4.8)


def _draw_thresholds(axes: Axes, groups: pd.DataFrame) -> list[style.Key]:
    """Where half of the seeds recover, against κ*."""
    marker, keys = _markers(groups, groups)
    fine = np.linspace(0.005, max(1.0, groups["kappa_star"].max()), 200)
    for (sensing, rows), colour in zip(groups.groupby("sensing"), style.CONTRASTING, strict=False):
        for d, own in rows.groupby("d"):
            look: style.Look = {
                "color": colour,
                "marker": marker[d],
                "ls": "none",
                "mfc": "none",
                "mew": 0.9,
            }
            axes.plot(own["kappa_star"], own["alpha_half"] / d, **look)
        theory = [extensive.recovery_threshold(k, regularised=sensing == RANK_ONE) for k in fine]
        keys += axes.plot(fine, theory, color=colour, lw=1, label=f"{sensing}, as $d \\to \\infty$")
    share = np.minimum(fine, 1)
    keys += axes.plot(fine, share - share**2 / 2, **_BAYES)
    axes.set(xlabel=r"teacher width, $\kappa^* = m^*/d$", xlim=(0, None), ylim=(0, None))
    axes.set(ylabel="$n/d^2$ at which half of the seeds recover")
    return keys


def sheet(name: str, results: Results) -> Sheet:
    cells = results.cells.dropna(subset="mse_mean")
    if cells.empty:
        return Sheet([])
    groups = _described(results.thresholds[results.thresholds["group"].isin(cells["group"])])
    single, wide = groups["starts"] == 1, groups["kappa"] >= 1
    sizes = groups["group"].map(cells.groupby("group").size())
    curves = groups[single & (groups["weight_decay"] > 0) & (sizes > 3)]
    named = ["sensing", "kappa_star", "kappa", "delta"]
    means = groups.groupby(named)["starts"].transform("nunique") > 1
    sharp = single & wide & (groups["weight_decay"] == 0) & (groups["delta"] == 0)
    if name in ("mse", "double_descent"):
        own = curves[(curves["delta"] == 0) == (name == "mse")]
        return _against_samples(own, cells, "weight_decay", named)
    if name == "spectrum":
        return spectrum(results, groups[single & groups["erm"].notna()])
    if name == "width":
        return width(groups[single], cells)
    if name == "starts":
        return _against_samples(groups[means], cells, "starts", named)
    sharp &= groups["alpha_half"].notna()
    drawing = Drawing("", lambda axes: _draw_thresholds(axes, groups[sharp]))
    return Sheet([drawing] if sharp.any() else [], width=4.8, height=3.6)
