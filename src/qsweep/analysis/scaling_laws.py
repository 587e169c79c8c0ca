"""Scaling laws in a study: how the error falls with the sample size n and the student's width m.

This module collects a study's cells into curves, fits an exponent to each, finds the best weight
decay at each n, and writes both as tables for `summary.md`. The error is mse = ‖A − A*‖²/d, between
the student A and the teacher A*. See docs/science/scaling.md.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pandas as pd

from qsweep.analysis.exponent_fit import ExponentFit, fit_exponent
from qsweep.analysis.markdown_tables import markdown
from qsweep.analysis.power_law import OK
from qsweep.analysis.summary_table import never_recover, takes_no_step
from qsweep.analysis.varied_settings import coordinates, show, wants_logarithms

# The columns of the table `runs` that `Curve.fit` needs.
RUN_COLUMNS = ["group", "n", "m", "seed", "outcome", "mse"]
DECAY, BEST = "weight_decay", "best"
# The fewest values of n or m that make a curve.
_LEAST_POINTS = 4


class Curve(NamedTuple):
    """The mean error as a function of the sample size or of the student's width.

    Attributes:
        against: The variable along the curve, "n" or "m".
        labels: The settings that distinguish this curve from the study's other curves, as text.
        cells: A row of the table `cells` for each value of the variable, in increasing order.
    """

    against: str
    labels: dict[str, str]
    cells: pd.DataFrame

    def fit(self, runs: pd.DataFrame, confidence: float) -> ExponentFit:
        """Return the power law fitted to the mse of those `runs` that belong to this curve."""
        curve_runs = runs.merge(self.cells[["group", "n"]])
        return fit_exponent(curve_runs[curve_runs["mse"] > 0], self.against, confidence=confidence)

    def slope_in_theory(self) -> float | None:
        """Return the exponent of a power law fitted to the predicted mse at this curve's points.

        Return None unless theory predicts a positive mse at every point.
        """
        if not (self.cells["mse_theory"] > 0).all():
            return None
        return fit_exponent(self.cells, self.against, "mse_theory").exponent


class Errors:
    """A study's mean errors (mse), from which curves and the best weight decays are selected.

    Attributes:
        cells: The rows of the table `cells` that have a positive mean mse and no diverged run.
        labels: For each of those rows, the settings that distinguish its group, as text.
    """

    def __init__(self, thresholds: pd.DataFrame, cells: pd.DataFrame) -> None:
        self.cells = cells[(cells["mse_mean"] > 0) & (cells["diverged"] == 0)]
        named = coordinates(thresholds).set_index(thresholds["group"])
        self.labels = named.loc[self.cells["group"]].set_index(self.cells.index)
        self._never_recovering = thresholds.loc[
            never_recover(thresholds, cells) & ~takes_no_step(thresholds), "group"
        ]

    def _labels_except(self, cells: pd.DataFrame, *names: str) -> list[pd.Series]:
        """Return the label columns of `cells` other than `names`, as keys to group them by."""
        return [texts[cells.index] for name, texts in self.labels.items() if name not in names]

    def best(self) -> pd.DataFrame:
        """Return the cell of least mean mse from each set that differs only in weight decay.

        Two columns are added. `tried` is the number of decays in the set. `outermost` is true if
        the best decay is positive and is the largest or smallest tried, so that a better one may
        lie beyond.
        """
        alternatives = self.cells.groupby(
            [*self._labels_except(self.cells, DECAY), self.cells["n"]]
        )
        decay, decays = self.cells[DECAY], alternatives[DECAY]
        ends = (decay == decays.transform("max")) | (decay == decays.transform("min"))
        rated = self.cells.assign(tried=decays.transform("nunique"), outermost=ends & (decay > 0))
        return rated.loc[alternatives["mse_mean"].idxmin()].sort_values(["d", "m_star", "m", "n"])

    def _curves(self, cells: pd.DataFrame, against: str, *free: str) -> Iterator[Curve]:
        """Yield the curves of mse against n or m (`against`) that can be formed from `cells`.

        The cells of a curve share all settings but `against` and those named in `free`. Only groups
        in which no run recovers are used. A curve needs at least four points, on a grid along which
        a power law is plausible.
        """
        cells = cells[cells["group"].isin(self._never_recovering)]
        keys = self._labels_except(cells, against, *free) + [cells["n"].map(str)] * (against != "n")
        for values, points in cells.groupby(keys, sort=False):
            points = points.sort_values(against).drop_duplicates(against)
            if len(points) >= _LEAST_POINTS and wants_logarithms(points[against], points):
                yield Curve(against, dict(zip((k.name for k in keys), values, strict=True)), points)

    def curves(self) -> Iterator[Curve]:
        """Yield the curves of mse against n and against m to which an exponent should be fitted.

        They come from groups in which no run recovers, and are of three kinds: at a fixed weight
        decay, at each point's best decay where several were tried, and through points that each
        have a single decay that varies along the curve.
        """
        best = self.best()
        for against in ("n", "m"):
            yield from self._curves(self.cells, against)
            for curve in self._curves(best[best["tried"] > 1], against, DECAY):
                yield curve._replace(labels=curve.labels | {DECAY: BEST})
            for curve in self._curves(best[best["tried"] == 1], against, DECAY):
                if curve.cells[DECAY].value_counts().max() < _LEAST_POINTS:
                    yield curve._replace(labels=curve.labels | {DECAY: "varies"})


# The most rows that one of the summary's tables lists.
_MOST_ROWS = 200


def _table(rows: list[dict[str, str]], count: int, settings: pd.Index) -> str:
    """Return `rows` as a Markdown table, with the settings that all rows share stated above it.

    `settings` names the columns that are settings. Empty columns are dropped. `count` is the number
    of rows before the list was truncated, and a last line says how many are left out.
    """
    table = pd.DataFrame(rows).fillna("")
    shared = [name for name in table if name in settings and table[name].nunique() == 1]
    statements = [f"{name} = {table[name][0]}" for name in shared if table[name][0] != "none"]
    table = table.loc[:, (table != "").any()].drop(columns=shared)
    parts = [f"With {', '.join(statements)}:"] * bool(statements) + [
        markdown(list(table), table.to_numpy())
    ]
    return "\n\n".join(
        parts + [f"{count - len(rows):,} more rows are left out."] * (count > len(rows))
    )


def _exponent_row(curve: Curve, runs: pd.DataFrame, confidence: float) -> dict[str, str]:
    """Fit a power law to `curve`, and return its row of the summary's table of exponents."""
    fit, slope = curve.fit(runs, confidence), curve.slope_in_theory()
    sizes = curve.cells[curve.against]
    return curve.labels | {
        "over": f"{curve.against} = {sizes.min()} to {sizes.max()}",
        "exponent": f"{fit.exponent:.3f}",
        "t interval": f"{fit.ci_low:.3f} to {fit.ci_high:.3f}",
        "in theory": "" if slope is None else f"{slope:.3f}",
        "verdict": "power law" if fit.status == OK else fit.status,
    }


def _decay_row(cell: pd.Series, labels: pd.Series) -> dict[str, str]:
    """Return the row for `cell` in the summary's table of the best weight decay.

    `labels` are the settings of the cell's group, as text.
    """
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
    """Return the summary's sections on exponents and the best decay, as Markdown by heading.

    A section for which the study has no data is left out.

    Args:
        errors: The study's mean errors.
        runs: A function that loads the table `runs`. It is called only if there is a curve to fit.
        confidence: The level of the intervals on the exponents.
    """
    sections, curves, best = {}, list(errors.curves()), errors.best()
    if curves:
        table, parts = runs(), []
        for against in dict.fromkeys(curve.against for curve in curves):
            matching = [curve for curve in curves if curve.against == against]
            rows = [_exponent_row(curve, table, confidence) for curve in matching[:_MOST_ROWS]]
            parts.append(_table(rows, len(matching), errors.labels.columns))
        preface = (
            "The slope of log mse. Where that is not a power law, it holds for this range only."
        )
        sections["Exponents"] = "\n\n".join([preface, *parts])
    if len(best := best[best["tried"] > 1]):
        listed = best.head(_MOST_ROWS)
        rows = [_decay_row(cell, errors.labels.loc[k]) for k, cell in listed.iterrows()]
        note = "\n\n° At an end of the decays that were tried; a better one may lie beyond."
        preface = "For each n, the weight decay with the least mean mse.\n\n"
        sections["The best decay"] = preface + _table(rows, len(best), errors.labels.columns)
        sections["The best decay"] += note * bool(listed["outermost"].any())
    return sections
