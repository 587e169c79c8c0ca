"""Extrapolating the threshold α_c from convergence times."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from qsweep.analysis.cells import Cells
from qsweep.analysis.power_law import (
    MIN_POINTS,
    NO_DIVERGENCE,
    OK,
    TOO_FEW,
    ZERO_TIME,
    has_trend,
)
from qsweep.analysis.recipes import Calibrated, Plain
from qsweep.analysis.settings import Fit


@dataclass(frozen=True, eq=False)
class ThresholdFit:
    """T ≈ amplitude·(α − α_c)^−θ·(α/α_c)^correction.

    Unless `status` is "ok", it says why the numbers are None.
    """

    status: str
    points: int
    cells: pd.DataFrame = field(repr=False)  # alpha, runs, recovered, median_time, fitted
    alpha_c: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    bootstrap_low: float | None = None
    bootstrap_high: float | None = None
    window_low: float | None = None
    window_high: float | None = None
    theta: float | None = None
    amplitude: float | None = None
    alpha_half: float | None = None  # where half the seeds recover; needs no fit
    correction: float | None = None
    alpha_c_plain: float | None = None  # by the paper's recipe
    ci_plain_low: float | None = None
    ci_plain_high: float | None = None
    warning: str | None = None  # if unstable runs may have moved the fit

    def record(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "cells"}


def _estimate(recipe: Plain, confidence: float) -> dict[str, Any]:
    """The status and, if that is OK, the law with its t interval."""
    cells, used = recipe.cells, recipe.used
    if used.sum() < MIN_POINTS:
        return {"status": ZERO_TIME if not used.any() and (cells.medians == 0).any() else TOO_FEW}
    law = recipe.fit(used[None])
    if law.status[0] != OK:
        return {"status": str(law.status[0])}
    alpha_c, theta, correction, intercept = (float(values[0]) for values in law[1:5])
    if not has_trend(cells.alpha[used], cells.medians[used]):
        return {"status": NO_DIVERGENCE}
    half = recipe.half_width(alpha_c, theta, confidence)
    return {
        "status": OK,
        "alpha_c": alpha_c,
        "ci_low": alpha_c - half,
        "ci_high": alpha_c + half,
        "theta": theta,
        "correction": correction,
        "amplitude": math.exp(min(intercept + correction * math.log(alpha_c), 700)),
    }


def _bootstrap(recipe: Plain, settings: Fit) -> dict[str, float]:
    """The percentile interval from resampling whole seeds."""
    values = recipe.resampled(settings.bootstrap if recipe.cells.seeds > 1 else 0)
    if len(values) <= settings.bootstrap / 2:
        return {}
    low, high = np.quantile(values, [(1 - settings.confidence) / 2, (1 + settings.confidence) / 2])
    return {"bootstrap_low": float(low), "bootstrap_high": float(high)}


def _window_range(recipe: Plain) -> dict[str, float]:
    """The range of α_c when up to two of the lowest points and a third of the highest go."""
    count, index = recipe.used.sum(), recipe.used.cumsum() - 1
    cuts = [(low, high) for low in range(3) for high in {0, count // 6, count // 3}]
    laws = recipe.fit(np.array([recipe.used & (index >= a) & (index < count - b) for a, b in cuts]))
    values = laws.alpha_c[laws.status == OK].tolist()
    return {"window_low": min(values), "window_high": max(values)} if len(values) > 1 else {}


def _warning(cells: Cells) -> str | None:
    """Unstable runs count as never recovering, which moves any median that could be finite."""
    counted = cells.unstable[cells.shares + cells.unstable / cells.runs >= 0.5 - 1e-12].sum()
    if not counted:
        return None
    return (
        f"α_c may be too high: {counted:,} unstable runs (oscillating or diverged) count as not "
        "recovered; use learning_rate: auto"
    )


def fit_threshold(table: Any, **settings: Any) -> ThresholdFit:
    """Fit the median convergence time at each α to a power law that diverges at α_c.

    `table` has the columns `alpha`, `time` and optionally `seed`. A time of NaN or inf marks a
    run that never recovered; keep such rows, since dropping them biases α_c low. Only with seeds
    is the interval calibrated; without them, the fit is the paper's. An `outcome` column, as in
    a study's runs, lets the result warn of unstable runs. Takes the config's `fit` keys:
    `confidence`, `min_recovered` and `bootstrap`.
    """
    options, cells = Fit.parse(settings), Cells(table)
    recipe = Plain(cells, options.min_recovered)
    numbers = plain = _estimate(recipe, options.confidence)
    if Calibrated.applies(cells):
        recipe = Calibrated(cells, options.min_recovered)
        numbers = _estimate(recipe, options.confidence)
    if numbers["status"] == OK:
        numbers = numbers | _bootstrap(recipe, options) | _window_range(recipe)
    summary = {
        "alpha": cells.alpha,
        "runs": cells.runs,
        "recovered": cells.shares,
        "median_time": cells.medians,
        "fitted": recipe.used,
    }
    return ThresholdFit(
        **numbers,
        points=int(recipe.used.sum()),
        cells=pd.DataFrame(summary),
        alpha_half=cells.half_point(),
        alpha_c_plain=plain.get("alpha_c"),
        ci_plain_low=plain.get("ci_low"),
        ci_plain_high=plain.get("ci_high"),
        warning=_warning(cells),
    )
