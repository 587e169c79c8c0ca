"""The table `limits`: thresholds of groups that differ only in d, extrapolated to d → ∞."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from qsweep.analysis.fit_warnings import (
    LOOSE_THRESHOLD,
    STOPPED_RUNS,
    UNFINISHED_RUNS,
    UNSTABLE_RUNS,
    has_warning,
)
from qsweep.analysis.large_d_fit import (
    NOT_CONSTRAINED,
    TOO_FEW_D,
    LimitFit,
    Thresholds,
)
from qsweep.analysis.power_law import OK
from qsweep.analysis.thresholds_table import NOT_TRAINED
from qsweep.analysis.varied_settings import certified_by, differing_settings, settings_of
from qsweep.model.complex_field import COMPLEX
from qsweep.model.model_settings import LEAST_TRACE
from qsweep.model.sensing import CENTRED, GOE
from qsweep.theory.thresholds import limit

# A group enters an extrapolation only if d is at least this many times the teacher's width m*.
# Nearer to full rank, the threshold in n follows d(d+1)/2 and not the large-d form. The factor is a
# heuristic: a lower one keeps more points, and biases the limit.
LEAST_D_PER_UNIT = 4
# Enough degrees of freedom to make Student's t normal, as the interval on `alpha_half` assumes.
_NORMAL_DOF = 1e6
# For each source of thresholds, the warnings that make those thresholds unfit to extrapolate.
_BIASING_WARNINGS = {
    "fit": (UNSTABLE_RUNS, LOOSE_THRESHOLD),
    "certificates": (),
    LEAST_TRACE: (),
    "half": (UNSTABLE_RUNS, LOOSE_THRESHOLD, UNFINISHED_RUNS, STOPPED_RUNS),
}
_IN_DOUBT = "some of the thresholds have a warning, so they give no limit"


class Family(NamedTuple):
    """A set of groups that differ only in d, with their thresholds as a function of d.

    Attributes:
        groups: The groups' rows of the table `thresholds`, in order of d.
        sources: The thresholds from each source: "fit" (α_c, from convergence times),
            "certificates" (uniqueness of the fit), "half" (`alpha_half`) and, if it was
            certified, "least-trace".
    """

    groups: pd.DataFrame
    sources: dict[str, Thresholds]

    @property
    def m_star(self) -> int:
        """The teacher's width m*, which these groups share."""
        return int(self.groups["m_star"].iloc[0])

    @property
    def is_complex(self) -> bool:
        """Whether these groups have complex signals."""
        return bool(self.groups["field"].iloc[0] == COMPLEX)

    def conjecture(self, source: str) -> float | None:
        """Return the conjectured d → ∞ limit of the thresholds from `source`, if it applies.

        The conjecture is about uniqueness of the fit, so it always applies to certificates. It
        applies to training unless a group's `note` gives a reason why uniqueness does not predict
        recovery; the result is then None. For least trace, the limit is that of the statistical
        dimension, which for real signals is a theorem.
        """
        real_rank = self.m_star * (1 + self.is_complex)
        if source == LEAST_TRACE:
            return 3.0 * real_rank
        certified = source == "certificates" and len(self.sources[source].d) > 0
        return limit(real_rank) if certified or self.groups["note"].isna().all() else None

    def extrapolate(self, source: str, confidence: float) -> LimitFit:
        """Return the extrapolation to d → ∞ of the thresholds from `source`.

        Its `alpha_limit` is None if any of those thresholds has a warning that may bias it, or if
        neither theory nor the data show that a limit exists.
        """
        points, convex = self.sources[source], self.conjecture(source) is not None
        fit = points.extrapolate(confidence, convex)
        for phrase in _BIASING_WARNINGS[source] if fit.status != TOO_FEW_D else ():
            if (has_warning(self.groups, phrase) & self.groups["d"].isin(points.d)).any():
                return replace(fit, status=NOT_CONSTRAINED, alpha_limit=None, note=_IN_DOUBT)
        return fit if convex or fit.status == OK else replace(fit, alpha_limit=None)

    def records(self, confidence: float) -> Iterator[dict[str, object]]:
        """Yield this family's rows of the table `limits`, one for each source of thresholds.

        A setting whose value changes with d, such as the width when m = d, is left out of the rows.
        """
        names = dict.fromkeys([*settings_of(self.groups), "pieces", "estimated_on", "name"])
        constant = self.groups[list(names)].nunique(dropna=False) == 1
        settings = self.groups.iloc[0][constant.index[constant]].dropna().to_dict()
        for source in self.sources:
            yield {
                **settings,
                **vars(self.extrapolate(source, confidence)),
                "m_star": self.m_star,
                "source": source,
                "alpha_conjectured": self.conjecture(source),
            }


def _fitted_thresholds(groups: pd.DataFrame, cells: pd.DataFrame, confidence: float) -> Thresholds:
    """Return the groups' α_c against d, with variances recovered from their t intervals."""
    groups = groups[groups["ci_high"] > groups["ci_low"]]
    seeds = cells[cells["fitted"]].groupby("group")["runs"].median()
    dof = np.maximum(seeds[groups["group"]].to_numpy(float) - 1, 1)
    d, alpha, high = groups[["d", "alpha_c", "ci_high"]].to_numpy(float).T
    variance = ((high - alpha) / stdtrit(dof, (1 + confidence) / 2)) ** 2
    return Thresholds(d, alpha, variance, dof, 1 / variance)


def comparable(groups: pd.DataFrame) -> pd.DataFrame:
    """Return the groups whose `alpha_half` can be compared with one another across d.

    Groups without an `alpha_half` are dropped. A group with no runs takes its `alpha_half` from
    certificates, so it is kept beside trained groups only if certificates predict recovery for its
    settings.
    """
    trained = groups["status"] != NOT_TRAINED
    return groups[trained | groups["note"].isna() | ~trained.any()].dropna(subset="alpha_half")


def _half_thresholds(groups: pd.DataFrame, confidence: float) -> Thresholds:
    """Return the groups' `alpha_half` against d, with variances recovered from their intervals."""
    groups = comparable(groups).dropna(subset=["alpha_half_low", "alpha_half_high"])
    names = ["d", "alpha_half", "alpha_half_low", "alpha_half_high"]
    d, alpha, low, high = groups[names].to_numpy(float).T
    variance = ((high - low) / 2 / ndtri((1 + confidence) / 2)) ** 2
    return Thresholds(d, alpha, variance, np.full(len(d), _NORMAL_DOF), 1 / variance)


def _certified_thresholds(
    groups: pd.DataFrame, certificates: pd.DataFrame, name: str
) -> Thresholds:
    """Return the mean certified threshold at each d of these groups, with its variance.

    `name` is "unique" or "least_trace". A seed's threshold is halfway between its largest
    non-unique n and its smallest unique n, divided by d. That matches the interpolation in
    `alpha_half`.
    """
    seeds = certificates.merge(certified_by(groups.dropna(subset=f"alpha_{name}")))
    seeds = seeds.dropna(subset=f"n_{name}")
    d, low, high = seeds[["d", f"n_not_{name}", f"n_{name}"]].to_numpy(float).T
    return Thresholds.of_seeds(d, (low + high) / 2 / d)


def across_d(thresholds: pd.DataFrame) -> list[pd.DataFrame]:
    """Split the rows of `thresholds` into sets that differ only in d.

    Each set is sorted by d, and the sets are sorted by the teacher's width m*.
    """
    sets = []
    # Groups with m = d are labelled separately from the others. Then m = d counts as a single value
    # of the width in one part, as a fixed m does in the other.
    for _, part in thresholds.groupby(thresholds["m"] == thresholds["d"]):
        labels = differing_settings(part).drop(columns="d").assign(m_star=part["m_star"])
        for _, rows in labels.groupby(list(labels), sort=False):
            sets.append(part.loc[rows.index].sort_values("d"))
    return sorted(sets, key=lambda groups: groups["m_star"].iloc[0])


def families(
    thresholds: pd.DataFrame, cells: pd.DataFrame, certificates: pd.DataFrame, confidence: float
) -> list[Family]:
    """Return a `Family` for each set of groups that differ only in d, ready to extrapolate.

    The first three arguments are the study's tables of those names, and `confidence` is the level
    of the intervals in them. A family's thresholds leave out the groups with d < 4·m*, and those
    with centred or goe sensing.
    """
    result = []
    for groups in across_d(thresholds):
        large = groups[groups["d"] >= LEAST_D_PER_UNIT * groups["m_star"]]
        large = large[~large["sensing"].isin([CENTRED, GOE])]  # their α grows as d/4
        sources = {
            "fit": _fitted_thresholds(large, cells, confidence),
            "certificates": _certified_thresholds(large, certificates, "unique"),
            "half": _half_thresholds(large, confidence),
        }
        if large["alpha_least_trace"].notna().any():
            sources[LEAST_TRACE] = _certified_thresholds(large, certificates, "least_trace")
        result.append(Family(groups, sources))
    return result
