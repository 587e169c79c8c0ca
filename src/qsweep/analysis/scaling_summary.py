"""The summary's tables of exponents and of the best weight decay."""

import math
from collections.abc import Callable

import pandas as pd

from qsweep.analysis.power_law import OK
from qsweep.analysis.scaling_laws import Curve, Errors
from qsweep.analysis.summary_report import markdown
from qsweep.analysis.varied_settings import show

_MOST_ROWS = 200


def _table(rows: list[dict[str, str]], count: int, settings: pd.Index) -> str:
    """The `settings` that all rows share are said once, above it."""
    table = pd.DataFrame(rows).fillna("")
    shared = [name for name in table if name in settings and table[name].nunique() == 1]
    said = [f"{name} = {table[name][0]}" for name in shared if table[name][0] != "none"]
    table = table.loc[:, (table != "").any()].drop(columns=shared)
    parts = [f"With {', '.join(said)}:"] * bool(said) + [markdown(list(table), table.to_numpy())]
    return "\n\n".join(
        parts + [f"{count - len(rows):,} more rows are left out."] * (count > len(rows))
    )


def _exponent(curve: Curve, runs: pd.DataFrame, confidence: float) -> dict[str, str]:
    fit, slope = curve.fit(runs, confidence), curve.slope_in_theory()
    sizes = curve.cells[curve.against]
    return curve.labels | {
        "over": f"{curve.against} = {sizes.min()} to {sizes.max()}",
        "exponent": f"{fit.exponent:.3f}",
        "t interval": f"{fit.ci_low:.3f} to {fit.ci_high:.3f}",
        "in theory": "" if slope is None else f"{slope:.3f}",
        "verdict": "power law" if fit.status == OK else fit.status,
    }


def _decay(cell: pd.Series, labels: pd.Series) -> dict[str, str]:
    places = max(2 - math.floor(math.log10(cell["mse_mean"])), 0)  # three digits of the mean
    mean, error, theory = (
        f"{cell[name]:.{places}f}" * pd.notna(cell[name])
        for name in ("mse_mean", "mse_error", "mse_theory")
    )
    return labels.drop("weight_decay").to_dict() | {
        "n": str(cell["n"]),
        "best weight_decay": show(cell["weight_decay"]) + "°" * cell["outermost"],
        "mean mse": f"{mean} ± {error}" if error else mean,
        "in theory": theory,
    }


def scaling_findings(
    errors: Errors, runs: Callable[[], pd.DataFrame], confidence: float
) -> dict[str, str]:
    """By heading, those that the study has. `runs` is called only if there is a curve to fit."""
    found, curves, best = {}, list(errors.curves()), errors.best()
    if curves:
        table, parts = runs(), []
        for against in dict.fromkeys(curve.against for curve in curves):
            own = [curve for curve in curves if curve.against == against]
            rows = [_exponent(curve, table, confidence) for curve in own[:_MOST_ROWS]]
            parts.append(_table(rows, len(own), errors.labels.columns))
        words = "The slope of log mse. Where that is not a power law, it holds for this range only."
        found["Exponents"] = "\n\n".join([words, *parts])
    if len(best := best[best["tried"] > 1]):
        listed = best.head(_MOST_ROWS)
        rows = [_decay(cell, errors.labels.loc[k]) for k, cell in listed.iterrows()]
        note = "\n\n° At an end of the decays that were tried; a better one may lie beyond."
        words = "For each n, the weight decay with the least mean mse.\n\n"
        found["The best decay"] = words + _table(rows, len(best), errors.labels.columns)
        found["The best decay"] += note * bool(listed["outermost"].any())
    return found
