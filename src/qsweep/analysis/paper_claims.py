"""The paper's claims that a study tests, each beside our measurement."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from qsweep.engines.settings import ENGINES
from qsweep.model.model_settings import Model

# Section B.3 of the paper, at m* = 1: d → (α_c, and its 95% interval).
PAPER_ESTIMATES = {4: (1.6, 1.3, 1.9), 8: (1.8, 1.4, 2.2), 16: (2.2, 2.0, 2.5), 32: (2.4, 2.0, 2.8)}
RUN_COLUMNS = [
    *["group", "d", "m_star", "n", "seed", "outcome", "unique", "late_slope"],
    *["covariance_exponent", "engine"],
    *["train_loss", "population_loss", "stable_learning_rate", "cpu_seconds", "final_time"],
]


class Claim(NamedTuple):
    claim: str
    paper: str
    ours: str
    agrees: bool


def fails_ratio_test(runs: pd.DataFrame, d: int | pd.Series) -> pd.Series:
    """The paper's sign of failure (B.2): E/E_n > 10⁹·d."""
    return runs["population_loss"] > 1e9 * d * runs["train_loss"]


def in_papers_model(groups: pd.DataFrame) -> pd.DataFrame:
    """The groups with either of the paper's teachers, and no other change to its model."""
    groups = groups[groups["pieces"].isna()]
    same = groups["note"].isna()
    same &= groups["engine"].isin([name for name, e in ENGINES.items() if e.timed and not e.takes])
    for name, field in Model.model_fields.items():
        if name not in ("teacher", "m", "delta"):
            same &= groups[name].isna() if field.default is None else groups[name] == field.default
    return groups[same]


def _estimates(groups: pd.DataFrame) -> Iterator[Claim]:
    """Like for like: by the paper's own recipe."""
    chosen = groups.query("m_star == 1 and teacher == 'gaussian' and alpha_c_plain.notna()")
    for row in chosen[chosen["d"].isin(PAPER_ESTIMATES)].itertuples():
        value, low, high = PAPER_ESTIMATES[row.d]
        yield Claim(
            f"α_c at d = {row.d}, m* = 1 (B.3), by the paper's recipe: the intervals overlap",
            f"{value} ({low}, {high})",
            f"{row.alpha_c_plain:.2f} ({row.ci_plain_low:.2f}, {row.ci_plain_high:.2f})",
            row.ci_plain_low <= high and row.ci_plain_high >= low,
        )


def _heuristic(groups: pd.DataFrame) -> Iterator[Claim]:
    certified = groups.dropna(subset="alpha_unique_low").drop_duplicates(["d", "m_star"])
    for d, rows in certified.groupby("d"):
        paper = rows["alpha_paper"]
        miss = pd.concat([rows["alpha_unique_low"] - paper, paper - rows["alpha_unique_high"]])
        worst = rows.loc[(rows["alpha_unique"] - paper).abs().idxmax()]
        yield Claim(
            f"(A.16) is within one sample of the certified interval at d = {d}, "
            f"m* = {', '.join(map(str, rows['m_star']))}",
            f"{worst['alpha_paper']:.2f} at m* = {worst['m_star']}, the widest gap",
            f"{worst['alpha_unique']:.2f} "
            f"({worst['alpha_unique_low']:.2f}, {worst['alpha_unique_high']:.2f})",
            miss.max() <= 1 / d + 1e-9,
        )


def _rates(runs: pd.DataFrame) -> Iterator[Claim]:
    """Slopes over each run's last half-decade. At E = 1e-5 they are not yet asymptotic for a
    teacher with a small eigenvalue, so the verdict rests on the median over all runs."""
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


def _endings(runs: pd.DataFrame) -> Iterator[Claim]:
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
    groups = in_papers_model(thresholds)
    runs = runs[runs["group"].isin(groups["group"])]
    return [*_estimates(groups), *_heuristic(groups), *_rates(runs), *_endings(runs)]
