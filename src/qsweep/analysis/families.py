"""Groups that differ only in d, and their rows of `limits`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from qsweep.analysis.axes import CERTIFIED_BY, SETTINGS, coordinates
from qsweep.analysis.limit import MIN_DIMENSIONS, Thresholds
from qsweep.model.sensing import RANK_ONE
from qsweep.theory.thresholds import limit

# Nearer to full rank than this, the threshold follows d(d+1)/2 and not the large-d form.
LEAST_D_PER_UNIT = 4
NO_LIMITS = (
    f"No limit: it takes {MIN_DIMENSIONS} values of d, each at least {LEAST_D_PER_UNIT}·m*, "
    "at one m*, with rank-one sensing and the same settings."
)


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

    def records(self, confidence: float) -> Iterator[dict[str, Any]]:
        """A setting that changes with d, such as m = d, is left empty."""
        constant = self.groups[SETTINGS].nunique(dropna=False) == 1
        settings = self.groups.iloc[0][constant.index[constant]].dropna().to_dict()
        for source, points in self.sources.items():
            yield {
                **settings,
                **vars(points.extrapolate(confidence)),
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


def _certified(groups: pd.DataFrame, certificates: pd.DataFrame) -> Thresholds:
    """Each seed's threshold is halfway between its two certified n, as `alpha_half` would be."""
    own = certificates.merge(groups.dropna(subset="alpha_unique")[CERTIFIED_BY])
    own = own.dropna(subset="n_unique")
    d, low, high = own[["d", "n_not_unique", "n_unique"]].to_numpy(float).T
    return Thresholds.of_seeds(d, (low + high) / 2 / d)


def families(
    thresholds: pd.DataFrame, cells: pd.DataFrame, certificates: pd.DataFrame, confidence: float
) -> list[Family]:
    found = []
    # Apart, a width that follows d and one that does not are each seen to be one value.
    for _, part in thresholds.groupby(thresholds["m"] == thresholds["d"]):
        labels = coordinates(part).drop(columns="d").assign(m_star=part["m_star"])
        for _, rows in labels.groupby(list(labels), sort=False):
            groups = part.loc[rows.index].sort_values("d")
            large = groups[groups["d"] >= LEAST_D_PER_UNIT * groups["m_star"]]
            large = large[large["sensing"] == RANK_ONE]  # under any other, α grows as d/4
            sources = {
                "fit": _fitted(large, cells, confidence),
                "certificates": _certified(large, certificates),
            }
            found.append(Family(groups, sources))
    return sorted(found, key=lambda family: family.m_star)
