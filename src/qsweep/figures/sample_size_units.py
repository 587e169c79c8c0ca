"""The unit of a figure's sample-size axis, α = n/d or a = n/d², and some shared axis labels.

Figures use the unit in which the config gave the sample sizes. `to_d2` converts a study's tables,
and the other functions tell the unit from `groups`, which holds rows of the `thresholds` table.
"""

import pandas as pd

# Axis labels that several figures share.
MSE = r"mse $= \Vert A - A^*\Vert^2/d$"
LOSS = "final population loss, $E$"
HESSIAN = "lowest eigenvalue of the Hessian"
HESSIAN_OVERLAP = "overlap of the Hessian's\nlowest eigenvector"
# Matches the names of the columns of `thresholds` whose values are in units of α.
_IN_ALPHA = r"^(alpha|ci_|bootstrap_|window_|transition_)"


def in_d2(groups: pd.DataFrame) -> bool:
    """Return whether `to_d2` has converted the sample sizes in `groups` from n/d to n/d²."""
    return "in_d2" in groups


def to_d2(groups: pd.DataFrame, cells: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the `thresholds` and `cells` tables with sample sizes converted from n/d to n/d².

    The columns keep their names, so `alpha` then holds n/d². The amplitude of the fitted power law
    is rescaled to match, and a column `in_d2` marks the thresholds as converted.
    """
    scaled = groups.filter(regex=_IN_ALPHA).astype(float).div(groups["d"], axis=0)
    amplitude = groups["amplitude"] * groups["d"] ** -groups["theta"]
    groups = groups.assign(**scaled, amplitude=amplitude, in_d2=True)
    return groups, cells.assign(alpha=cells["n_over_d2"])


def divisor(groups: pd.DataFrame, d: float) -> float:
    """Return the divisor of n on the sample-size axis: d² or d, by the unit of `groups`."""
    return d * d if in_d2(groups) else d


def size_column(groups: pd.DataFrame) -> str:
    """Return the name of the sample-size unit that `groups` use: "n_over_d2" or "alpha"."""
    return "n_over_d2" if in_d2(groups) else "alpha"


def symbol(groups: pd.DataFrame) -> str:
    """Return the TeX symbol for the sample ratio that `groups` use: a for n/d², or α for n/d."""
    return "a" if in_d2(groups) else r"\alpha"


def axis_label(groups: pd.DataFrame) -> str:
    """Return the label of the sample-size axis, in the unit that `groups` use."""
    return "samples, $a = n/d^2$" if in_d2(groups) else r"samples per dimension, $\alpha = n/d$"


def error_column(groups: pd.DataFrame, cells: pd.DataFrame) -> str:
    """Return the name of the column of `cells` that figures show as the final error.

    It is the mean squared error if `groups` are in units of n/d² and `cells` has that error.
    Otherwise it is the median population loss.
    """
    return "mse_mean" if in_d2(groups) and cells["mse_mean"].notna().any() else "loss_median"
