"""The threshold against d, and its limit."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from qsweep._util.array_types import Array
from qsweep.analysis.limit_fit import FORM, GROWS, MIN_DIMENSIONS, TOO_FEW_D, LimitFit
from qsweep.analysis.limits_table import Family, families
from qsweep.analysis.power_law import OK
from qsweep.analysis.varied_settings import coordinates
from qsweep.figures import panel_grouping, style, threshold_marks
from qsweep.figures.page_layout import Sheet
from qsweep.store.results import Results

_FAR = 1e12  # a d at which every theory has reached its limit
_DIGIT = 0.02  # the width of one in a label, as a share of the axis
_LOOKS = {
    "fit": threshold_marks.FITTED,
    "certificates": threshold_marks.CERTIFIED | {"label": "certified mean, with its interval"},
    "half": threshold_marks.HALF | {"color": style.GREEN},
}
_COLOURS = {"fit": style.VERMILION, "certificates": style.BLUE, "half": style.GREEN}
_SHIFTS = {"fit": -0.01, "certificates": 0.0, "half": 0.01}  # of the axis, so that no bar is hidden


def _towards_infinity(d: ArrayLike) -> Array:
    """The form is a parabola on this axis, which ends at d = ∞."""
    return -(np.asarray(d, float) ** -FORM[0])


def _apart(labels: dict[float, str], digit: float) -> list[float]:
    """The places of those labels that leave each other room. The largest d come first in that."""
    kept = [max(labels)]
    for at in sorted(labels, reverse=True):
        if kept[0] - at > digit * (len(labels[at]) + len(labels[kept[0]]) + 1) / 2:
            kept.insert(0, at)
    return kept


def _verdict(fit: LimitFit) -> str:
    if fit.status == OK:
        borrowed = ", with a borrowed exponent" * (fit.note is not None)
        return f"{fit.alpha_limit:.2f} ({fit.ci_low:.2f} to {fit.ci_high:.2f}){borrowed}"
    if fit.status == GROWS:
        interval = f"{fit.log_slope_low:.2f} to {fit.log_slope_high:.2f}"
        return f"grows as {fit.log_slope:.2f} ({interval}) $\\times \\ln d$"
    return fit.status


def _draw(axes: Axes, family: Family, confidence: float) -> list[style.Key]:
    """The axis goes on to d = ∞ only if some source has a limit to show there."""
    sources = {name: points for name, points in family.sources.items() if len(points.d)}
    fits = {name: family.extrapolate(name, confidence) for name in sources}
    sizes = np.unique(np.concatenate([points.d for points in sources.values()]))
    ends = any(fit.status == OK for fit in fits.values())
    place = _towards_infinity if ends else np.log
    fine = measured = np.geomspace(sizes[0], sizes[-1], 40)
    if ends:
        fine = np.append(np.linspace(-place(sizes[0]), 0, 40)[:-1] ** (-1 / FORM[0]), _FAR)
    span, beyond = float(np.ptp(place(fine))), 0.0
    handles: list[style.Key] = []
    for theory in threshold_marks.THEORY if any(map(family.conjecture, sources)) else []:
        values = [theory.samples(d, family.m_star) / d for d in fine]
        handles += axes.plot(place(fine), values, **theory.look)
    results = []
    for name, points in sources.items():
        look, fit = _LOOKS[name], fits[name]
        line: style.Look = {"color": _COLOURS[name], "alpha": 0.6}
        halves = stdtrit(points.freedom, (1 + confidence) / 2) * np.sqrt(points.variance)
        at = place(points.d) + _SHIFTS[name] * span * (len(sources) > 1)
        handles.append(axes.errorbar(at, points.alpha, halves, lw=0.9, capsize=1.8, **look))
        if fit.status == OK:
            beyond += 0.035 * span
            axes.plot(place(fine), points.curve(fine), lw=1.6, **line)
            row, ending = pd.DataFrame([vars(fit)]), look | {"color": _COLOURS[name]}
            threshold_marks.mark(
                axes, np.array([beyond]), row, "alpha_limit", interval="ci", look=ending
            )
            axes.vlines(beyond, row["form_low"], row["form_high"], _COLOURS[name], lw=7, alpha=0.25)
        elif fit.status == GROWS:
            axes.plot(place(measured), points.line(measured), lw=1.6, ls="--", **line)
        if fit.status != TOO_FEW_D:
            dashes = {OK: "-", GROWS: "--"}.get(fit.status, "none")
            results.append(style.key(f"from {name}: {_verdict(fit)}", lw=1.6, ls=dashes, **line))
    axes.legend(handles=results, title=r"as $d \to \infty$", loc="upper left")
    low, high = axes.get_ylim()  # with room for that legend
    axes.set_ylim(low, high + 0.06 * (high - low) * (1 + len(results)))
    labels = {float(place(d)): f"{d:g}" for d in sizes} | ({0.0: "∞"} if ends else {})
    ticks = _apart(labels, _DIGIT * span)
    axes.set_xticks(ticks, [labels[at] for at in ticks])
    scale = "$d^{-2/5}$" if ends else r"$\log d$"
    axes.set(xlabel=f"input dimension $d$, on a scale of {scale}")
    axes.set(ylabel=r"threshold in $\alpha = n/d$")
    if ends:
        axes.axvline(0, color="0.75", lw=0.6, zorder=0)
        handles.append(style.key("range over finite-size forms", lw=7, alpha=0.25))
    return handles


def limit(results: Results) -> Sheet:
    if results.thresholds["d"].nunique() < MIN_DIMENSIONS:
        return Sheet([])
    confidence, certificates = results.fit_settings["confidence"], results.computed("certificates")
    found = families(results.thresholds, results.cells, certificates, confidence)
    able = [f for f in found if max(len(p.d) for p in f.sources.values()) >= MIN_DIMENSIONS]
    if not able:
        return Sheet([])
    lasts = pd.concat([family.groups.tail(1) for family in able], ignore_index=True)
    labels = coordinates(lasts).drop(columns="d").assign(m_star=lasts["m_star"])
    dealt = [
        panel_grouping.Panel(panel_grouping.title(row.items()), None, lasts.loc[[k]])
        for k, row in labels.iterrows()
    ]

    def draw(axes: Axes, panel: panel_grouping.Panel) -> list[style.Key]:
        return _draw(axes, able[panel.groups.index[0]], confidence)

    return Sheet.of(dealt, draw, width=5.6, height=4)
