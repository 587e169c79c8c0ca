"""How the error falls with the sample size and the width, and the best weight decay.

The summary's tables of exponents and of the best weight decay.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pandas as pd

from qsweep.analysis.exponent_fit import ExponentFit, fit_exponent
from qsweep.analysis.power_law import OK
from qsweep.analysis.summary_report import markdown
from qsweep.analysis.summary_table import never_recover, takes_no_step
from qsweep.analysis.varied_settings import coordinates, show, wants_logarithms

RUN_COLUMNS = ["group", "n", "m", "seed", "outcome", "mse"]
DECAY, BEST = "weight_decay", "best"
_LEAST_POINTS = 4


class Curve(NamedTuple):
    against: str  # n or m
    labels: dict[str, str]  # the settings that tell it from the other curves
    cells: pd.DataFrame  # one for each value, in order

    def fit(self, runs: pd.DataFrame, confidence: float) -> ExponentFit:
        own = runs.merge(self.cells[["group", "n"]])
        return fit_exponent(own[own["mse"] > 0], self.against, confidence=confidence)

    def slope_in_theory(self) -> float | None:
        """Over the same points."""
        if not (self.cells["mse_theory"] > 0).all():
            return None
        return fit_exponent(self.cells, self.against, "mse_theory").exponent


class Errors:
    """A study's cells in which every run has an error, each with the labels of its group."""

    def __init__(self, thresholds: pd.DataFrame, cells: pd.DataFrame) -> None:
        self.cells = cells[(cells["mse_mean"] > 0) & (cells["diverged"] == 0)]
        named = coordinates(thresholds).set_index(thresholds["group"])
        self.labels = named.loc[self.cells["group"]].set_index(self.cells.index)
        self._blind = thresholds.loc[
            never_recover(thresholds, cells) & ~takes_no_step(thresholds), "group"
        ]

    def _apart_from(self, cells: pd.DataFrame, *names: str) -> list[pd.Series]:
        return [texts[cells.index] for name, texts in self.labels.items() if name not in names]

    def best(self) -> pd.DataFrame:
        """The cell of least error among those that differ only in their decay.

        `tried` counts these, and `outermost` says that a better one may lie beyond them.
        """
        rivals = self.cells.groupby([*self._apart_from(self.cells, DECAY), self.cells["n"]])
        decay, decays = self.cells[DECAY], rivals[DECAY]
        ends = (decay == decays.transform("max")) | (decay == decays.transform("min"))
        rated = self.cells.assign(tried=decays.transform("nunique"), outermost=ends & (decay > 0))
        return rated.loc[rivals["mse_mean"].idxmin()].sort_values(["d", "m_star", "m", "n"])

    def _curves(self, cells: pd.DataFrame, against: str, *free: str) -> Iterator[Curve]:
        cells = cells[cells["group"].isin(self._blind)]
        keys = self._apart_from(cells, against, *free) + [cells["n"].map(str)] * (against != "n")
        for values, own in cells.groupby(keys, sort=False):
            own = own.sort_values(against).drop_duplicates(against)
            if len(own) >= _LEAST_POINTS and wants_logarithms(own[against], own):
                yield Curve(against, dict(zip((k.name for k in keys), values, strict=True)), own)

    def curves(self) -> Iterator[Curve]:
        """Where nothing recovers and a power law is plausible.

        There is one for each decay, one through the best where decays compete, and one through
        cells that each have a decay of their own.
        """
        best = self.best()
        for against in ("n", "m"):
            yield from self._curves(self.cells, against)
            for curve in self._curves(best[best["tried"] > 1], against, DECAY):
                yield curve._replace(labels=curve.labels | {DECAY: BEST})
            for curve in self._curves(best[best["tried"] == 1], against, DECAY):
                if curve.cells[DECAY].value_counts().max() < _LEAST_POINTS:
                    yield curve._replace(labels=curve.labels | {DECAY: "varies"})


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
