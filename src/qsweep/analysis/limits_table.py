"""Groups that differ only in d, and their rows of `limits`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from qsweep.analysis.diagnostics import LOOSE_THRESHOLD, UNFINISHED_RUNS, UNSTABLE_RUNS, doubted
from qsweep.analysis.limit_fit import (
    MIN_DIMENSIONS,
    NOT_CONSTRAINED,
    TOO_FEW_D,
    LimitFit,
    Thresholds,
)
from qsweep.analysis.power_law import OK
from qsweep.analysis.thresholds_table import NOT_TRAINED
from qsweep.analysis.varied_settings import CERTIFIED_BY, coordinates, settings_of
from qsweep.model.sensing import CENTRED, GOE
from qsweep.theory.thresholds import limit

# Nearer to full rank than this, the threshold follows d(d+1)/2 and not the large-d form.
LEAST_D_PER_UNIT = 4
_NORMAL_FREEDOM = 1e6  # with which Student's t is the normal law, as in the interval on a share
NO_LIMITS = (
    f"No limit: it takes {MIN_DIMENSIONS} values of d, each at least {LEAST_D_PER_UNIT}·m*, "
    "at one m* and the same settings, and sensing other than centred or goe."
)
# The warnings that cast doubt on the thresholds of each source, and so on their limit.
_DOUBTS = {
    "fit": (UNSTABLE_RUNS, LOOSE_THRESHOLD),
    "certificates": (),
    "half": (UNSTABLE_RUNS, LOOSE_THRESHOLD, UNFINISHED_RUNS),
}
_IN_DOUBT = "some of the thresholds have a warning, so they give no limit"


class Family(NamedTuple):
    groups: pd.DataFrame  # rows of `thresholds`, by d
    sources: dict[str, Thresholds]

    @property
    def m_star(self) -> int:
        return int(self.groups["m_star"].iloc[0])

    def conjecture(self, source: str) -> float | None:
        """Certificates are in its scope even where descent, for the reason in `note`, is not."""
        certified = source == "certificates" and len(self.sources[source].d) > 0
        return limit(self.m_star) if certified or self.groups["note"].isna().all() else None

    def extrapolate(self, source: str, confidence: float) -> LimitFit:
        """There is a limit only if theory or the data show one, and no threshold is in doubt."""
        points, convex = self.sources[source], self.conjecture(source) is not None
        fit = points.extrapolate(confidence, convex)
        for doubt in _DOUBTS[source] if fit.status != TOO_FEW_D else ():
            if (doubted(self.groups, doubt) & self.groups["d"].isin(points.d)).any():
                return replace(fit, status=NOT_CONSTRAINED, alpha_limit=None, note=_IN_DOUBT)
        return fit if convex or fit.status == OK else replace(fit, alpha_limit=None)

    def records(self, confidence: float) -> Iterator[dict[str, object]]:
        """A setting that changes with d, such as m = d, is left empty."""
        constant = (
            self.groups[[*settings_of(self.groups), "pieces", "estimated_on"]].nunique(dropna=False)
            == 1
        )
        settings = self.groups.iloc[0][constant.index[constant]].dropna().to_dict()
        for source in self.sources:
            yield {
                **settings,
                **vars(self.extrapolate(source, confidence)),
                "m_star": self.m_star,
                "source": source,
                "alpha_conjectured": self.conjecture(source),
            }


def _fitted(groups: pd.DataFrame, cells: pd.DataFrame, confidence: float) -> Thresholds:
    groups = groups[groups["ci_high"] > groups["ci_low"]]
    seeds = cells[cells["fitted"]].groupby("group")["runs"].median()
    freedom = np.maximum(seeds[groups["group"]].to_numpy(float) - 1, 1)
    d, alpha, high = groups[["d", "alpha_c", "ci_high"]].to_numpy(float).T
    variance = ((high - alpha) / stdtrit(freedom, (1 + confidence) / 2)) ** 2
    return Thresholds(d, alpha, variance, freedom, 1 / variance)


def comparable(groups: pd.DataFrame) -> pd.DataFrame:
    """Those whose `alpha_half` are of one kind: certificates join runs that they predict."""
    trained = groups["status"] != NOT_TRAINED
    return groups[trained | groups["note"].isna() | ~trained.any()].dropna(subset="alpha_half")


def _halves(groups: pd.DataFrame, confidence: float) -> Thresholds:
    groups = comparable(groups).dropna(subset=["alpha_half_low", "alpha_half_high"])
    names = ["d", "alpha_half", "alpha_half_low", "alpha_half_high"]
    d, alpha, low, high = groups[names].to_numpy(float).T
    variance = ((high - low) / 2 / ndtri((1 + confidence) / 2)) ** 2
    return Thresholds(d, alpha, variance, np.full(len(d), _NORMAL_FREEDOM), 1 / variance)


def _certified(groups: pd.DataFrame, certificates: pd.DataFrame) -> Thresholds:
    """Each seed's threshold is halfway between its two certified n, as `alpha_half` would be."""
    own = certificates.merge(groups.dropna(subset="alpha_unique")[CERTIFIED_BY])
    own = own.dropna(subset="n_unique")
    d, low, high = own[["d", "n_not_unique", "n_unique"]].to_numpy(float).T
    return Thresholds.of_seeds(d, (low + high) / 2 / d)


def across_d(thresholds: pd.DataFrame) -> list[pd.DataFrame]:
    """The sets of groups that differ only in d, by m*."""
    found = []
    # Apart, a width that follows d and one that does not are each seen to be one value.
    for _, part in thresholds.groupby(thresholds["m"] == thresholds["d"]):
        labels = coordinates(part).drop(columns="d").assign(m_star=part["m_star"])
        for _, rows in labels.groupby(list(labels), sort=False):
            found.append(part.loc[rows.index].sort_values("d"))
    return sorted(found, key=lambda groups: groups["m_star"].iloc[0])


def families(
    thresholds: pd.DataFrame, cells: pd.DataFrame, certificates: pd.DataFrame, confidence: float
) -> list[Family]:
    found = []
    for groups in across_d(thresholds):
        large = groups[groups["d"] >= LEAST_D_PER_UNIT * groups["m_star"]]
        large = large[~large["sensing"].isin([CENTRED, GOE])]  # there α grows as d/4
        sources = {
            "fit": _fitted(large, cells, confidence),
            "certificates": _certified(large, certificates),
            "half": _halves(large, confidence),
        }
        found.append(Family(groups, sources))
    return found
