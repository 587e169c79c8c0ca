"""The figure of scaling laws: the mean squared error against the sample size and the width.

The axes are logarithmic, and show the theory's predictions and the fitted power laws.
"""

import functools

import pandas as pd
from matplotlib.axes import Axes

from qsweep.analysis.exponent_fit import ExponentFit
from qsweep.analysis.power_law import OK
from qsweep.analysis.scaling_laws import BEST, DECAY, RUN_COLUMNS, Curve, Errors
from qsweep.figures import palette, panel_grouping, sample_size_units, style, threshold_marks
from qsweep.figures.page_layout import Sheet
from qsweep.figures.panel_grouping import Panel
from qsweep.store.result_tables import Results

_LAW: style.Look = {"label": "fitted power law", "ls": "--", "lw": 0.9, "zorder": 4}
_THEORY: style.Look = {"lw": 3.5, "alpha": 0.3}
# The ring around the error of the best weight decay at each sample size.
_RING: style.Look = {"color": style.INK, "marker": "o", "ms": 9, "mfc": "none", "mew": 0.8}


def _verdict(fit: ExponentFit) -> str:
    """Return the legend text for a fitted exponent: "value ± half-width", or else the fit's status.

    A dagger follows a value that is only a mean slope, because the curve is not a power law.
    """
    if fit.exponent is None or fit.ci_high is None:
        return fit.status
    slope = f"{fit.exponent:.3f} ± {fit.ci_high - fit.exponent:.3f}".replace("-", "−")
    return slope if fit.status == OK else f"{slope} †"


def _draw(
    axes: Axes, panel: Panel, curves: list[Curve], runs: pd.DataFrame, confidence: float
) -> list[style.Key]:
    """Draw one log-log panel of mean squared errors with their power laws. Return legend entries.

    The index of `panel.groups` picks the panel's curves from `curves`. Each exponent is fitted to
    the errors in `runs`, with an interval at the level `confidence`.
    """
    panel_curves = [(curves[k], label) for k, label in panel.groups["label"].items()]
    keys, series = [style.key(**threshold_marks.MEAN)], []
    colours = iter(palette.ordered(len(panel_curves)))
    for k, (curve, label) in enumerate(panel_curves):
        cells, fit = curve.cells, curve.fit(runs, confidence)
        x, errors = cells[curve.against].to_numpy(float), cells["mse_error"].fillna(0)
        if label == BEST:
            look: style.Look = _RING | {"ls": "none"}
            axes.plot(x, cells["mse_mean"], **look)
        else:
            marker = style.MARKERS[k % len(style.MARKERS)]
            look = {"color": next(colours), "marker": marker, "ls": "none", "ms": 3.5}
            axes.errorbar(x, cells["mse_mean"], errors, elinewidth=0.8, zorder=3, **look)
            keys += threshold_marks.draw_theory(
                axes, x, cells["mse_theory"], look["color"], _THEORY
            )
        if fit.status == OK:
            axes.plot(x, fit.amplitude * x**fit.exponent, color=look["color"], **_LAW)
            keys.append(style.key(**_LAW))
        elif fit.exponent is not None:
            keys.append(style.key(f"† {fit.status}: only the mean slope", ls="none"))
        series.append(style.key(f"{label}: {_verdict(fit)}".removeprefix(": "), **look))
    name = f"{panel_grouping.name(panel.variable)}: " if panel.variable else ""
    panel.legend(axes, series, f"{name}exponent")
    axes.set(
        xscale="log",
        yscale="log",
        xlabel=panel_grouping.axis_name(curve.against),
        ylabel=sample_size_units.MSE,
    )
    return keys


def scaling(results: Results) -> Sheet:
    """Return the figure of the mean squared error against the sample size n and the width m.

    Each curve gets the theory's prediction, if there is one, and a fitted exponent.
    """
    curves = list(Errors(results.thresholds, results.cells).curves())
    if not curves:
        return Sheet([])
    panels = []
    for against, first in [("n", DECAY), ("m", "n")]:
        labels = {k: curve.labels for k, curve in enumerate(curves) if curve.against == against}
        table = pd.DataFrame.from_dict(labels, orient="index")
        panels += panel_grouping.split_into_panels(table, first, labels=table)
    runs, confidence = results.computed("runs", RUN_COLUMNS), results.fit_settings["confidence"]
    draw = functools.partial(_draw, curves=curves, runs=runs, confidence=confidence)
    return Sheet.of(panels, draw, width=5.6, height=3.8, columns=2)
