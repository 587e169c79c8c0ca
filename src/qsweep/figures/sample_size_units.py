"""Sample sizes as a config gave them: in α = n/d, or in a = n/d²."""

import pandas as pd

MSE = r"mse $= \Vert A - A^*\Vert^2/d$"
LOSS = "final population loss, $E$"
HESSIAN = "lowest eigenvalue of the Hessian"
HESSIAN_OVERLAP = "overlap of the Hessian's\nlowest eigenvector"
_IN_ALPHA = r"^(alpha|ci_|bootstrap_|window_|transition_)"


def in_d2(groups: pd.DataFrame) -> bool:
    return "in_d2" in groups


def to_d2(groups: pd.DataFrame, cells: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """`thresholds` and `cells`, with a in every column that has α."""
    scaled = groups.filter(regex=_IN_ALPHA).astype(float).div(groups["d"], axis=0)
    amplitude = groups["amplitude"] * groups["d"] ** -groups["theta"]
    groups = groups.assign(**scaled, amplitude=amplitude, in_d2=True)
    return groups, cells.assign(alpha=cells["n_over_d2"])


def per(groups: pd.DataFrame, d: float) -> float:
    """What n is divided by."""
    return d * d if in_d2(groups) else d


def size(groups: pd.DataFrame) -> str:
    return "n_over_d2" if in_d2(groups) else "alpha"


def symbol(groups: pd.DataFrame) -> str:
    return "a" if in_d2(groups) else r"\alpha"


def samples(groups: pd.DataFrame) -> str:
    return "samples, $a = n/d^2$" if in_d2(groups) else r"samples per dimension, $\alpha = n/d$"


def error(groups: pd.DataFrame, cells: pd.DataFrame) -> str:
    """The column of `cells` that holds the final error."""
    return "mse_mean" if in_d2(groups) and cells["mse_mean"].notna().any() else "loss_median"
