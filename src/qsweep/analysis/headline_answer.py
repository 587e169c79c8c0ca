"""The sentence or two with which a study's summary opens, and which a sweep prints at its end."""

import pandas as pd

from qsweep.analysis.summary_table import half_leads, has_least_trace, success_of, takes_no_step
from qsweep.analysis.varied_settings import coordinates

_RECOVERY = "The recovery threshold, the sample ratio α = n/d at which half of the runs {},"
_CERTIFIED = (
    "The certified threshold, the sample ratio α = n/d at which the teacher is the only fit for "
    "half of the seeds,"
)
_FROM_TIMES, _FROM_OUTCOMES = (
    ["alpha_c", "ci_low", "ci_high"],
    ["alpha_half", "alpha_half_low", "alpha_half_high"],
)


def leading_estimates(groups: pd.DataFrame) -> pd.DataFrame:
    """Return the leading estimate of each group that has one, as alpha, low and high."""
    from_times, from_outcomes = (
        groups[names].set_axis(["alpha", "low", "high"], axis=1).astype(float)
        for names in (_FROM_TIMES, _FROM_OUTCOMES)
    )
    uses_times = from_times["alpha"].notna() & (not half_leads(groups))
    return from_times.where(uses_times, from_outcomes, axis=0).dropna(subset="alpha")


def _range_of(texts: pd.Series, values: pd.Series, names: pd.Series) -> str:
    """Say what one group's value is, or between which groups' values all of them lie."""
    lowest, highest = values.idxmin(), values.idxmax()
    if len(values) == 1:
        return f"is {texts[lowest]}, for {names[lowest]}"
    if texts[lowest] == texts[highest]:
        return f"is {texts[lowest]} for each of {len(values):,} combinations of settings"
    return (
        f"ranges from {texts[lowest]} for {names[lowest]} to {texts[highest]} for {names[highest]}"
    )


def _thresholds(
    subject: str, groups: pd.DataFrame, estimates: pd.DataFrame, names: pd.Series, level: float
) -> str:
    """State the groups' thresholds, and say how many groups have none or have a warning."""
    texts = estimates["alpha"].map("{:.2f}".format)
    if len(estimates) == 1 and estimates.notna().all(axis=None):
        _, low, high = estimates.iloc[0]
        texts += f" ({100 * level:g}% interval: {low:.2f} to {high:.2f})"
    sentence = f"{subject} {_range_of(texts, estimates['alpha'], names)}."
    warnings = groups.loc[estimates.index, "warning"].dropna()
    if len(groups) == len(warnings) == 1:
        return f"{sentence} Beware: {warnings.iloc[0]}."
    counts = {"a warning": len(warnings), "no estimate": len(groups) - len(estimates)}
    caveats = [f"{n:,} {'has' if n == 1 else 'have'} {what}" for what, n in counts.items() if n]
    return (
        sentence
        + f" Of the {len(groups):,} combinations of settings, {' and '.join(caveats)}."
        * bool(caveats)
    )


def _final_errors(groups: pd.DataFrame, cells: pd.DataFrame, names: pd.Series, in_d2: bool) -> str:
    """State the final error at each group's largest sample size, for groups that never recover."""
    last = cells.drop_duplicates("group", keep="last").set_index("group")
    in_mse = in_d2 and last["mse_mean"].notna().any()
    errors = groups["group"].map(last["mse_mean" if in_mse else "loss_median"]).dropna()
    if errors.empty:
        return "Every run at the largest sample size diverged, so there is no result."
    quantity = "the mean mse, ‖A − A*‖²/d," if in_mse else "the median final population loss"
    sentence = (
        f"At the largest sample size, {quantity} "
        f"{_range_of(errors.map('{:.3g}'.format), errors, names)}."
    )
    if (last["diverged"] > 0).any():
        return f"{sentence} That leaves out the runs that diverged."
    if success := success_of(groups):
        return f"{sentence} No run ended with {success}."
    return sentence + " No run reached the loss threshold." * bool(groups["threshold"].any())


def answer(thresholds: pd.DataFrame, cells: pd.DataFrame, in_d2: bool, confidence: float) -> str:
    """Return a study's main result in one or two sentences.

    That is its recovery threshold if it has one, or else its final error if no run recovered.

    Args:
        thresholds: The study's table of that name.
        cells: The study's table of that name.
        in_d2: Whether its sample sizes were given as n/d², for which the error is the mse.
        confidence: The level of its intervals.
    """
    labels = coordinates(thresholds)
    names = labels.apply(
        lambda row: f"({', '.join((row.index + ' = ' + row).mask(row.index == 'name', row))})",
        axis=1,
    )
    has_runs = thresholds["group"].isin(cells["group"])
    trained = thresholds[has_runs & ~takes_no_step(thresholds)]
    success = success_of(thresholds)
    recovery = _RECOVERY.format(f"end with {success}" if success else "find the teacher")
    for subject, groups in [(recovery, trained), (_CERTIFIED, thresholds[~has_runs])]:
        if len(estimates := leading_estimates(groups)):
            return _thresholds(subject, groups, estimates, names, confidence)
    if trained.empty and (least := has_least_trace(thresholds)).any():
        values = thresholds.loc[least, "alpha_least_trace"]
        span = " to ".join(dict.fromkeys(f"{value:.2f}" for value in (values.min(), values.max())))
        return f"The teacher is the only fit of least trace for half of the seeds from α = {span}."
    if trained.empty:
        only_starts = "This study takes no training step, and scores only the starting weights."
        return only_starts if has_runs.any() else "This study has no result yet."
    cells = cells[cells["group"].isin(trained["group"])]
    recovered = round((cells["recovered"] * cells["runs"]).sum())
    if not recovered:
        return _final_errors(trained, cells, names, in_d2)
    did = f"ended with {success}" if success else "recovered the teacher"
    return (
        f"{recovered:,} of {cells['runs'].sum():,} runs {did}. That gives no "
        "threshold, which needs sample sizes at which most runs fail, and larger ones at which "
        "most recover."
    )
