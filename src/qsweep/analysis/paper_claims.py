"""Checks of the source paper's claims against a study's results, for a table in `summary.md`.

The paper is Sarao Mannelli, Vanden-Eijnden and Zdeborová (NeurIPS 2020). E is the population loss,
E_n the training loss, and m and m* are the widths of the student and the teacher.
"""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from qsweep.engines.settings import ENGINES
from qsweep.model.model_settings import Model

# The thresholds that section B.3 of the paper reports for m* = 1, as d → (α_c, and the two ends of
# its 95% interval).
PAPER_ESTIMATES = {4: (1.6, 1.3, 1.9), 8: (1.8, 1.4, 2.2), 16: (2.2, 2.0, 2.5), 32: (2.4, 2.0, 2.8)}
# The columns of the table `runs` that the summary reads, for these claims and its other sections.
RUN_COLUMNS = [
    *["group", "d", "m_star", "n", "seed", "outcome", "unique", "late_slope"],
    *["engine", "least_trace", "mse"],
    *["train_loss", "population_loss", "stable_learning_rate", "cpu_seconds", "final_time"],
]


class Claim(NamedTuple):
    """One row of the summary's table of the paper's claims.

    Attributes:
        claim: The claim, and the criterion by which it is checked.
        paper: What the paper reports.
        ours: What the study measured.
        agrees: Whether the measurement meets the criterion.
    """

    claim: str
    paper: str
    ours: str
    agrees: bool


def fails_ratio_test(runs: pd.DataFrame, d: int | pd.Series) -> pd.Series:
    """Return a mask of the runs that have overfit by the test of the paper's section B.2.

    The test is that the final population loss exceeds 10⁹·d times the final training loss.
    """
    return runs["population_loss"] > 1e9 * d * runs["train_loss"]


def in_papers_model(groups: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `groups` whose settings are those of the paper's model.

    Such a group has no plugins, is trained by plain gradient descent or its flow, and is covered by
    the theory of thresholds. Its model has the default settings, except that the teacher may be
    either of the paper's two, and the student may have any width from d up.
    """
    groups = groups[groups["pieces"].isna()]
    same = groups["note"].isna()
    same &= groups["engine"].isin([name for name, e in ENGINES.items() if e.timed and not e.takes])
    for name, field in Model.model_fields.items():
        if name not in ("teacher", "m", "delta"):
            same &= groups[name].isna() if field.default is None else groups[name] == field.default
    return groups[same]


def _threshold_claims(groups: pd.DataFrame) -> Iterator[Claim]:
    """Yield a claim for each d at which both the paper and the study estimate α_c for m* = 1.

    The study's estimate is the one by the paper's own recipe. They agree if their intervals
    overlap.
    """
    chosen = groups.query("m_star == 1 and teacher == 'gaussian' and alpha_c_plain.notna()")
    for row in chosen[chosen["d"].isin(PAPER_ESTIMATES)].itertuples():
        value, low, high = PAPER_ESTIMATES[row.d]
        yield Claim(
            f"α_c at d = {row.d}, m* = 1 (B.3), by the paper's recipe: the intervals overlap",
            f"{value} ({low}, {high})",
            f"{row.alpha_c_plain:.2f} ({row.ci_plain_low:.2f}, {row.ci_plain_high:.2f})",
            row.ci_plain_low <= high and row.ci_plain_high >= low,
        )


def _heuristic_claims(groups: pd.DataFrame) -> Iterator[Claim]:
    """Yield, for each d, a claim that the paper's formula (A.16) gives the certified threshold.

    It agrees if, for every teacher width, the formula is within one sample of the confidence
    interval of the median certified threshold.
    """
    certified = groups.dropna(subset="alpha_unique_low").drop_duplicates(["d", "m_star"])
    for d, rows in certified.groupby("d"):
        paper = rows["alpha_paper"]
        distance = pd.concat([rows["alpha_unique_low"] - paper, paper - rows["alpha_unique_high"]])
        worst = rows.loc[(rows["alpha_unique"] - paper).abs().idxmax()]
        yield Claim(
            f"(A.16) is within one sample of the certified interval at d = {d}, "
            f"m* = {', '.join(map(str, rows['m_star']))}",
            f"{worst['alpha_paper']:.2f} at m* = {worst['m_star']}, the widest gap",
            f"{worst['alpha_unique']:.2f} "
            f"({worst['alpha_unique_low']:.2f}, {worst['alpha_unique_high']:.2f})",
            distance.max() <= 1 / d + 1e-9,
        )


def _rate_claims(runs: pd.DataFrame) -> Iterator[Claim]:
    """Yield the claims that the population loss decays as 1/t² for m* < d, and faster for m* ≥ d.

    They are checked on the slope of log loss against log time over each run's last half-decade. At
    a loss of 1e-5 that slope is not yet asymptotic if the teacher has a small eigenvalue, so the
    verdict rests on the median over all runs.
    """
    converged = runs[runs["population_loss"].between(1e-15, 1e-5) & (runs["outcome"] != "overfit")]
    converged = converged.dropna(subset="late_slope")
    for low_rank, rows in converged.groupby(converged["m_star"] < converged["d"]):
        slope, by_group = rows["late_slope"].median(), rows.groupby("group")["late_slope"].median()
        ours = f"median {slope:.2f}; by group, {by_group.min():.2f} to {by_group.max():.2f}"
        if low_rank:
            claim, paper, agrees = "E ~ 1/t² for m* < d", "−2", abs(slope + 2) <= 0.1
        else:
            claim, paper, agrees = "E falls faster for m* ≥ d", "below −2", slope < -2.1
        yield Claim(f"{claim} (B.1): the last slope of log E in log t", paper, ours, agrees)


def _outcome_claims(runs: pd.DataFrame) -> Iterator[Claim]:
    """Yield the paper's two claims on how runs end, each if the study has runs that test it.

    The first is that a student of width m ≥ d never stalls (Theorem 4.1). The second is that the
    ratio of population loss to training loss tells failure from slow success (section B.2), which
    is checked against the certificates.
    """
    runs = runs[runs["final_time"] > 0]
    ended = runs[runs["outcome"].isin(["recovered", "overfit", "stalled"])]
    if len(ended):
        stalled = (ended["outcome"] == "stalled").sum()
        yield Claim(
            "Descent is never trapped when m ≥ d (Theorem 4.1)",
            "no run stalls",
            f"{stalled} of {len(ended):,} runs that ended",
            stalled == 0,
        )
    judged = runs[runs["outcome"].isin(["recovered", "overfit", "unfinished"])].dropna(
        subset="unique"
    )
    if len(judged):
        failed = fails_ratio_test(judged, judged["d"])
        failed &= judged["population_loss"] >= 1e-5
        share = (failed != judged["unique"].astype(bool)).mean()
        yield Claim(
            "E/E_n > 10⁹·d tells failure from slow success (B.2), in 95% of runs or more",
            "a valid criterion",
            f"matches the certificate in {share:.2%} of {len(judged):,} runs",
            share >= 0.95,
        )


def tested_claims(thresholds: pd.DataFrame, runs: pd.DataFrame) -> list[Claim]:
    """Return the paper's claims that a study tests, each with the measurement and a verdict.

    The arguments are the study's tables. Only the groups in the paper's model are used.
    """
    groups = in_papers_model(thresholds)
    runs = runs[runs["group"].isin(groups["group"])]
    return [
        *_threshold_claims(groups),
        *_heuristic_claims(groups),
        *_rate_claims(runs),
        *_outcome_claims(runs),
    ]
