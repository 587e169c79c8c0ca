"""Where the theory of a single neuron applies, and the curves against α that it is drawn over.

The summary's section on the groups that take no step.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import pandas as pd
from numpy.typing import ArrayLike

from qsweep._util.array_types import Array
from qsweep.analysis.summary_report import MOST_SIZES, filled
from qsweep.analysis.varied_settings import coordinates, some
from qsweep.engines.settings import SPHERE, Training
from qsweep.model.model_settings import Ensemble
from qsweep.model.sensing import RANK_ONE
from qsweep.theory import landscape

# The settings of training on which each measurement of a start depends.
AT_START = {"overlap": (), "hessian_overlap": ("loss", "loss_offset", "constraint", "weight_decay")}


def is_phase_retrieval(ensemble: Ensemble) -> bool:
    """A teacher of one unit, seen through Gaussian inputs without noise."""
    plain = ensemble.isotropic and not (ensemble.label_noise or ensemble.has_custom_teacher)
    return plain and (ensemble.m_star, ensemble.sensing) == (1, RANK_ONE)


def _is_single(ensemble: Ensemble, training: Training) -> bool:
    return is_phase_retrieval(ensemble) and ensemble.width == 1 and training.traits.has_weights


def start_overlap(
    ensemble: Ensemble, training: Training
) -> Callable[[ArrayLike], Array | float] | None:
    """The start's overlap as a function of α, if there is a theory of it."""
    known = _is_single(ensemble, training) and ensemble.init == "optimal-spectral"
    return landscape.spectral_overlap if known else None


def hessian_transition(ensemble: Ensemble, training: Training) -> float | None:
    """The α from which `hessian_overlap` rises at the start, if there is a theory of it."""
    blind = ensemble.init in ("gaussian", "identity")  # the teacher's direction is random
    held = (training.loss, training.constraint) == ("normalised", SPHERE)
    if not (_is_single(ensemble, training) and blind and held and training.loss_offset <= 1):
        return None
    return float(landscape.hessian_threshold(training.loss_offset))


class StartCurves(NamedTuple):
    """Groups that differ only in how they go on from the start make one curve."""

    groups: pd.DataFrame  # a row of `thresholds` for each curve
    labels: pd.DataFrame  # the settings that tell them apart
    points: pd.DataFrame  # `group`, `n` and `alpha`, with `mean` and `sem` over seeds


def start_curves(thresholds: pd.DataFrame, starts: pd.DataFrame, column: str) -> StartCurves:
    """`starts` has this column for some runs, with their `group`, `n`, `alpha` and `seed`."""
    later = [name for name in Training.model_fields if name not in AT_START[column]]
    groups = thresholds[thresholds["group"].isin(starts["group"])]
    labels = coordinates(thresholds).drop(columns=later, errors="ignore").loc[groups.index]
    first = groups["group"].groupby([labels[name] for name in labels]).transform("first")
    pooled = starts.assign(group=starts["group"].map(first.set_axis(groups["group"])))
    by_size = pooled.drop_duplicates(["group", "n", "seed"]).groupby(["group", "n", "alpha"])
    kept = first == groups["group"]
    points = by_size[column].agg(["mean", "sem"]).reset_index()
    return StartCurves(groups[kept], labels[kept], points)


def start_tables(
    thresholds: pd.DataFrame,
    starts: pd.DataFrame,
    column: str,
    settings: Mapping[str, tuple[Ensemble, Training]],
) -> str:
    """One for each grid of sample sizes, with the theory where there is one."""
    groups, labels, points = start_curves(thresholds, starts, column)
    grids: dict[tuple[str, ...], list[dict[str, str]]] = {}
    for index, key in groups["group"].items():
        own = points[points["group"] == key]
        own = own[own["n"].isin(some(own["n"], MOST_SIZES))]
        texts, row = own["mean"].map("{:.2f}".format).tolist(), dict(labels.loc[index])
        if column == "hessian_overlap":
            alpha = hessian_transition(*settings[key])
            row["predicted transition"] = f"{alpha:.2f}" if alpha else ""
        elif theory := start_overlap(*settings[key]):
            texts = [f"{t} ({theory(a):.2f})" for t, a in zip(texts, own["alpha"], strict=True)]
        header = tuple(f"α = {alpha:.3g}" for alpha in own["alpha"])
        grids.setdefault(header, []).append(row | dict(zip(header, texts, strict=True)))
    brackets = any("(" in row[header[0]] for header, rows in grids.items() for row in rows)
    words = f"The mean `{column}` at the start" + ", with its theory in brackets" * brackets
    return "\n\n".join([f"{words}:", *map(filled, grids.values())])
