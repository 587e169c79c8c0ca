"""The figure of the recovery threshold against the dimension d, with its limit as d → ∞."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from qsweep._util.array_types import Array
from qsweep.analysis.large_d_fit import FORM, GROWS, MIN_DIMENSIONS, TOO_FEW_D, LimitFit
from qsweep.analysis.large_d_table import Family, families
from qsweep.analysis.power_law import OK
from qsweep.analysis.varied_settings import coordinates
from qsweep.figures import panel_grouping, style, threshold_marks
from qsweep.figures.page_layout import Sheet
from qsweep.store.result_tables import Results

_FAR = 1e12  # a dimension that stands in for d = ∞: every theory is at its limit there
_DIGIT = 0.02  # the rough width of one digit of a tick label, as a share of the axis
# The marks for each source of thresholds: the fit to convergence times, the certificates, and the
# α at which half of the seeds recover.
_LOOKS = {
    "fit": threshold_marks.FITTED,
    "certificates": threshold_marks.CERTIFIED | {"label": "certified mean, with its interval"},
    "least-trace": threshold_marks.LEAST_TRACE
    | {"label": "certified mean for least trace, with its interval"},
    "half": threshold_marks.HALF | {"color": style.GREEN},
}
_COLOURS = {
    "fit": style.VERMILION,
    "certificates": style.BLUE,
    "half": style.GREEN,
    "least-trace": style.PINK,
}
# Each source's sideways shift, as a share of the axis, so that error bars do not hide each other.
_SHIFTS = {"fit": -0.01, "certificates": 0.0, "half": 0.01, "least-trace": 0.0}


def _towards_infinity(d: ArrayLike) -> Array:
    """Return the horizontal position −d^(−2/5) of each dimension d, so that d = ∞ lies at 0.

    On this axis the fitted finite-size form α∞ + c₁·d^(−2/5) + c₂·d^(−4/5) is a parabola.
    """
    return -(np.asarray(d, float) ** -FORM[0])


def _apart(labels: dict[float, str], digit_width: float) -> list[float]:
    """Return the positions of the tick labels that can be shown without overlapping.

    `labels` maps positions to texts, and `digit_width` is the width of one character. Labels are
    kept from right to left, so the largest dimensions take precedence.
    """
    kept = [max(labels)]
    for at in sorted(labels, reverse=True):
        if kept[0] - at > digit_width * (len(labels[at]) + len(labels[kept[0]]) + 1) / 2:
            kept.insert(0, at)
    return kept


def _verdict(fit: LimitFit) -> str:
    """Return the legend text for an extrapolation of the threshold to d → ∞.

    The text gives the limit with its interval, the rate of growth in ln d, or else the status.
    """
    if fit.status == OK:
        borrowed = ", with a borrowed exponent" * (fit.note is not None)
        return f"{fit.alpha_limit:.2f} ({fit.ci_low:.2f} to {fit.ci_high:.2f}){borrowed}"
    if fit.status == GROWS:
        interval = f"{fit.log_slope_low:.2f} to {fit.log_slope_high:.2f}"
        return f"grows as {fit.log_slope:.2f} ({interval}) $\\times \\ln d$"
    return fit.status


def _draw(axes: Axes, family: Family, confidence: float) -> list[style.Key]:
    """Plot thresholds against d for groups that differ only in d, and return the legend entries.

    Each source of thresholds gets points with intervals at the level `confidence`, and its fitted
    curve if there is one. The axis extends to d = ∞ only if some source has a limit to show there.
    Otherwise the axis is logarithmic in d.
    """
    sources = {name: points for name, points in family.sources.items() if len(points.d)}
    fits = {name: family.extrapolate(name, confidence) for name in sources}
    dimensions = np.unique(np.concatenate([points.d for points in sources.values()]))
    has_limit = any(fit.status == OK for fit in fits.values())
    position = _towards_infinity if has_limit else np.log
    fine = measured = np.geomspace(dimensions[0], dimensions[-1], 40)
    if has_limit:
        fine = np.append(np.linspace(-position(dimensions[0]), 0, 40)[:-1] ** (-1 / FORM[0]), _FAR)
    span, limit_x = float(np.ptp(position(fine))), 0.0
    handles: list[style.Key] = []
    theories = threshold_marks.COMPLEX_THEORY if family.is_complex else threshold_marks.THEORY
    for theory in theories if any(map(family.conjecture, sources)) else []:
        values = [theory.samples(d, family.m_star) / d for d in fine]
        handles += axes.plot(position(fine), values, **theory.look)
    verdicts = []
    for name, points in sources.items():
        look, fit = _LOOKS[name], fits[name]
        line: style.Look = {"color": _COLOURS[name], "alpha": 0.6}
        half_widths = stdtrit(points.freedom, (1 + confidence) / 2) * np.sqrt(points.variance)
        at = position(points.d) + _SHIFTS[name] * span * (len(sources) > 1)
        handles.append(axes.errorbar(at, points.alpha, half_widths, lw=0.9, capsize=1.8, **look))
        if fit.status == OK:
            limit_x += 0.035 * span
            axes.plot(position(fine), points.curve(fine), lw=1.6, **line)
            row, ending = pd.DataFrame([vars(fit)]), look | {"color": _COLOURS[name]}
            threshold_marks.mark(
                axes, np.array([limit_x]), row, "alpha_limit", interval="ci", look=ending
            )
            axes.vlines(
                limit_x, row["form_low"], row["form_high"], _COLOURS[name], lw=7, alpha=0.25
            )
        elif fit.status == GROWS:
            axes.plot(position(measured), points.line(measured), lw=1.6, ls="--", **line)
        if fit.status != TOO_FEW_D:
            dashes = {OK: "-", GROWS: "--"}.get(fit.status, "none")
            verdicts.append(style.key(f"from {name}: {_verdict(fit)}", lw=1.6, ls=dashes, **line))
    axes.legend(handles=verdicts, title=r"as $d \to \infty$", loc="upper left")
    # Raise the top of the axis, to make room for that legend.
    low, high = axes.get_ylim()
    axes.set_ylim(low, high + 0.06 * (high - low) * (1 + len(verdicts)))
    labels = {float(position(d)): f"{d:g}" for d in dimensions} | ({0.0: "∞"} if has_limit else {})
    ticks = _apart(labels, _DIGIT * span)
    axes.set_xticks(ticks, [labels[at] for at in ticks])
    scale = "$d^{-2/5}$" if has_limit else r"$\log d$"
    axes.set(xlabel=f"input dimension $d$, on a scale of {scale}")
    axes.set(ylabel=r"threshold in $\alpha = n/d$")
    if has_limit:
        axes.axvline(0, color="0.75", lw=0.6, zorder=0)
        handles.append(style.key("range over finite-size forms", lw=7, alpha=0.25))
    return handles


def limit(results: Results) -> Sheet:
    """Return the figure of the recovery threshold against d, with its extrapolation to d → ∞.

    Each set of groups that differ only in d gets a panel, if it has thresholds at `MIN_DIMENSIONS`
    values of d or more.
    """
    if results.thresholds["d"].nunique() < MIN_DIMENSIONS:
        return Sheet([])
    confidence, certificates = results.fit_settings["confidence"], results.computed("certificates")
    shown = [
        family
        for family in families(results.thresholds, results.cells, certificates, confidence)
        if max(len(points.d) for points in family.sources.values()) >= MIN_DIMENSIONS
    ]
    if not shown:
        return Sheet([])
    largest_d = pd.concat([family.groups.tail(1) for family in shown], ignore_index=True)
    labels = coordinates(largest_d).drop(columns="d").assign(m_star=largest_d["m_star"])
    panels = [
        panel_grouping.Panel(panel_grouping.title(row.items()), None, largest_d.loc[[k]])
        for k, row in labels.iterrows()
    ]

    def draw(axes: Axes, panel: panel_grouping.Panel) -> list[style.Key]:
        return _draw(axes, shown[panel.groups.index[0]], confidence)

    return Sheet.of(panels, draw, width=5.6, height=4)
