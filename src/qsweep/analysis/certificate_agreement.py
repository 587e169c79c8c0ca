"""The summary's section that compares the outcomes of runs with their certificates."""

import pandas as pd

from qsweep.analysis.markdown_tables import markdown
from qsweep.analysis.varied_settings import CERTIFIED_BY, certified_by, coordinates, show, shown

_MOST_LISTED = 200  # for legibility, the most runs that are listed as disagreeing
# A run with weight decay counts as near the teacher below this mse, at a `teacher_scale` of 1.
_NEAR = 1e-3


def _disagreements(
    thresholds: pd.DataFrame, disagreeing: pd.DataFrame, certificates: pd.DataFrame
) -> list[str]:
    """Return paragraphs that explain and list the runs whose outcome contradicts their certificate.

    `disagreeing` holds those runs. Each recovered although the teacher is not the only fit, or
    overfit although it is.
    """
    small = thresholds[thresholds["init_scale"] < thresholds["teacher_scale"]].set_index("group")
    from_small = (disagreeing["outcome"] == "recovered") & disagreeing["group"].isin(small.index)
    parts, others = [], disagreeing[~from_small]
    if from_small.any():
        scales = small.loc[disagreeing.loc[from_small, "group"], "init_scale"].unique().tolist()
        parts.append(
            f"{from_small.sum():,} of those recovered from a small start (init_scale = "
            f"{', '.join(map(show, sorted(scales)))}). These are true recoveries. Among the "
            "networks that fit, a small start favours the one with the smallest weights, which "
            "can be the teacher even where it is not unique."
        )
    if others.empty:
        return parts
    labels = coordinates(thresholds).drop(columns=["d", "m_star"]).set_index(thresholds["group"])
    models = certified_by(thresholds).set_index(thresholds["group"])
    listed = others.head(_MOST_LISTED)[["group", "n", "seed", "outcome", "population_loss"]]
    listed = listed.join(models, on="group").merge(
        certificates[[*CERTIFIED_BY, "seed", "n_unique"]]
    )
    listed = listed.drop(columns=["covariance_exponent", "field"]).join(labels, on="group")
    names = ["d", "m_star", *labels, "n", "seed", "outcome", "population_loss", "n_unique"]
    return [
        *parts,
        "A run is `recovered` without being unique if it tends to another fit whose population "
        "loss is below the loss threshold; `qsweep train --threshold 0` shows where it ends. It is "
        "`overfit` though unique if a wrong network fits almost to rounding, so that leaving it "
        "would take longer than the overfit test waits. Below, `n_unique` is the least n at which "
        "that seed's teacher is unique."
        + (f" The first {_MOST_LISTED} such runs follow." if len(others) > _MOST_LISTED else ""),
        markdown(names, listed[names].astype(object).map(show).to_numpy()),
    ]


def _uniqueness(
    thresholds: pd.DataFrame, runs: pd.DataFrame, certificates: pd.DataFrame
) -> list[str]:
    """Return the summary's paragraphs that compare the runs' outcomes with the certificates.

    A run should recover exactly if the teacher is certified to be the only fit to its data. The
    paragraphs count and list the exceptions, and are empty if there is nothing to compare.
    """
    if certificates.empty or runs.empty:
        return []
    asked = certificates.dropna(subset="n_not_unique")
    undecided_seeds = (asked["n_unique"] != asked["n_not_unique"] + 1).sum()
    predicted = runs[runs["group"].isin(thresholds.loc[thresholds["note"].isna(), "group"])]
    ended = predicted[predicted["outcome"].isin(["recovered", "overfit"])].dropna(subset="unique")
    untrained = ended["final_time"] == 0
    ended = ended[~untrained]
    disagreeing = ended[(ended["outcome"] == "recovered") != ended["unique"].astype(bool)]
    notes = [f"This leaves out {untrained.sum():,} runs that start within the loss threshold."]
    notes *= bool(untrained.any())
    parts = [
        "A certificate says whether the teacher is unique: the only network, up to its choice of "
        "weights, that fits a run's data. A run should recover if it is, and overfit if it is not. "
        f"Of {len(ended):,} runs that recovered or overfit and have a verdict, "
        f"{len(disagreeing):,} disagree with it."
    ] * bool(len(ended))
    if undecided_seeds:
        parts.append(
            f"Rounding left the smallest unique n open for {undecided_seeds} of "
            f"{len(certificates):,} certified seeds."
        )
    if len(disagreeing):
        parts += _disagreements(thresholds, disagreeing, certificates)
    return parts + notes


def _least_trace(thresholds: pd.DataFrame, runs: pd.DataFrame) -> list[str]:
    """Return a paragraph for each weight decay that compares its runs with the fit of least trace.

    Only students that are at least d wide are counted, since narrower ones can be trapped.
    """
    groups = thresholds[(thresholds["m"] >= thresholds["d"]) & (thresholds["weight_decay"] != 0)]
    groups = groups.assign(decay=shown(groups, "weight_decay"))[["group", "decay", "teacher_scale"]]
    judged = runs[runs["least_trace"].map(lambda value: type(value) is bool)].merge(groups)
    paragraphs = []
    for decay, rows in judged.groupby("decay", sort=False):
        near, least = (
            rows["mse"] < _NEAR * rows["teacher_scale"] ** 2,
            rows["least_trace"].astype(bool),
        )
        paragraphs.append(
            f"A faint weight decay leads to the fit of least trace. At weight_decay = {decay}, "
            f"{near[least].sum():,} of the {least.sum():,} runs whose teacher is certified to be "
            f"that fit end with an mse below {_NEAR:g} times the square of teacher_scale, as do "
            f"{near[~least].sum():,} of the {(~least).sum():,} others."
        )
    return paragraphs


def agreement(
    thresholds: pd.DataFrame, runs: pd.DataFrame, certificates: pd.DataFrame
) -> list[str]:
    """Return the section's paragraphs, which are none if there is nothing to compare.

    Args:
        thresholds, runs, certificates: The study's tables of those names.
    """
    if runs.empty:
        return []
    return _uniqueness(thresholds, runs, certificates) + _least_trace(thresholds, runs)
