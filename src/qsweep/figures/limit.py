"""The threshold against d, and its limit."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from qsweep.analysis.axes import coordinates
from qsweep.analysis.families import Family, families
from qsweep.analysis.limit import FORM, MIN_DIMENSIONS
from qsweep.figures import marks, panels, style
from qsweep.figures.sheets import Sheet
from qsweep.store.results import Results

_FAR = 1e12  # a d at which every theory has reached its limit
_LOOKS = {
    "fit": marks.FITTED,
    "certificates": marks.CERTIFIED | {"label": "certified mean, with its interval"},
}


def _place(d: Any) -> Any:
    """The form is a parabola on this axis, which ends at d = ∞."""
    return -(np.asarray(d, float) ** -FORM[0])


def _draw(axes: Any, family: Family, confidence: float) -> list[Any]:
    sizes = np.unique(np.concatenate([points.d for points in family.sources.values()]))
    span = -_place(sizes[0])
    fine = np.append(np.linspace(span, 0, 40)[:-1] ** (-1 / FORM[0]), _FAR)
    handles, results, beyond = [], [], 0.0
    for theory in marks.THEORY if any(map(family.conjecture, family.sources)) else []:
        values = [theory.samples(d, family.m_star) / d for d in fine]
        handles += axes.plot(_place(fine), values, **theory.look)
    for source, points in family.sources.items():
        if not len(points.d):
            continue
        look, fit = _LOOKS[source], points.extrapolate(confidence)
        halves = stdtrit(points.freedom, (1 + confidence) / 2) * np.sqrt(points.variance)
        at = _place(points.d) - 0.008 * span * (source == "fit")
        handles.append(axes.errorbar(at, points.alpha, halves, lw=0.9, capsize=1.8, **look))
        if fit.alpha_limit is None:
            continue
        colour = style.BLUE if source == "certificates" else style.VERMILION
        beyond += 0.035 * span
        axes.plot(_place(fine), points.curve(fine), color=colour, lw=1.6, alpha=0.6)
        row = pd.DataFrame([vars(fit)])
        ending = look | {"color": colour}
        marks.mark(axes, np.array([beyond]), row, "alpha_limit", interval="ci", look=ending)
        axes.vlines(beyond, fit.form_low, fit.form_high, color=colour, lw=7, alpha=0.25)
        text = f"from {source}: {fit.alpha_limit:.2f} ({fit.ci_low:.2f} to {fit.ci_high:.2f})"
        results.append(style.key(text, color=colour, lw=1.6, alpha=0.6))
    axes.legend(handles=results, title=r"limit as $d \to \infty$", loc="upper left")
    axes.axvline(0, color="0.75", lw=0.6, zorder=0)
    ticks = [sizes[0]]
    for d in sizes[1:]:  # without those that would overlap
        ticks += [d] * int(min(_place(d) - _place(ticks[-1]), -_place(d)) > 0.06 * span)
    axes.set_xticks([*_place(ticks), 0], [*(f"{d:g}" for d in ticks), "∞"])
    axes.set_xlabel("input dimension $d$, on a scale of $d^{-2/5}$")
    axes.set_ylabel(r"threshold in $\alpha = n/d$")
    return [*handles, style.key("range over finite-size forms", lw=7, alpha=0.25)]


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
        panels.Panel(panels.title(row.items()), None, lasts.loc[[k]])
        for k, row in labels.iterrows()
    ]

    def draw(axes: Any, panel: panels.Panel) -> list[Any]:
        return _draw(axes, able[panel.groups.index[0]], confidence)

    return Sheet.of(dealt, draw, width=5.6, height=4)
