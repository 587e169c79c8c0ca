"""Overlaps with the teacher at the start of training, and their theory for a single neuron.

This module decides where the formulas of `qsweep.theory.landscape` apply, averages the measured
overlaps into curves against α = n/d, and writes the section of `summary.md` on the groups that take
no training step. `overlap` is that of the initial student, and `hessian_overlap` that of the
Hessian's lowest eigenvector.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import pandas as pd
from numpy.typing import ArrayLike

from qsweep._util.array_types import Array
from qsweep.analysis.markdown_tables import filled
from qsweep.analysis.summary_report import MOST_SIZES
from qsweep.analysis.varied_settings import coordinates, some
from qsweep.engines.settings import SPHERE, Training
from qsweep.model.model_settings import Ensemble
from qsweep.model.sensing import RANK_ONE
from qsweep.theory import landscape

# For each quantity that is measured at the start, the settings of training that affect it.
AT_START = {"overlap": (), "hessian_overlap": ("loss", "loss_offset", "constraint", "weight_decay")}


def is_phase_retrieval(ensemble: Ensemble) -> bool:
    """Return whether the model is noiseless phase retrieval.

    That is a built-in teacher with one hidden unit, under rank-one sensing of isotropic Gaussian
    inputs.
    """
    plain = ensemble.isotropic and not (ensemble.label_noise or ensemble.has_custom_teacher)
    return plain and (ensemble.m_star, ensemble.sensing) == (1, RANK_ONE)


def _is_single_neuron(ensemble: Ensemble, training: Training) -> bool:
    """Return whether a student with one hidden unit is trained on noiseless phase retrieval."""
    return is_phase_retrieval(ensemble) and ensemble.width == 1 and training.traits.has_weights


def start_overlap(
    ensemble: Ensemble, training: Training
) -> Callable[[ArrayLike], Array | float] | None:
    """Return the function of α that predicts the initial student's overlap with the teacher.

    Return None unless a single neuron starts from `init: optimal-spectral` in noiseless phase
    retrieval, the only case with a theory.
    """
    known = _is_single_neuron(ensemble, training) and ensemble.init == "optimal-spectral"
    return landscape.spectral_overlap if known else None


def hessian_transition(ensemble: Ensemble, training: Training) -> float | None:
    """Return the predicted α above which the Hessian at a random start reveals the teacher.

    Above it, the Hessian's lowest eigenvector has a positive overlap with the teacher. Return None
    unless the settings are those of the theory: a single neuron in noiseless phase retrieval, on
    the sphere, under the normalised loss with an offset of at most 1.
    """
    uninformed = ensemble.init in ("gaussian", "identity")  # independent of the teacher
    covered = (training.loss, training.constraint) == ("normalised", SPHERE)
    if not (
        _is_single_neuron(ensemble, training)
        and uninformed
        and covered
        and training.loss_offset <= 1
    ):
        return None
    return float(landscape.hessian_threshold(training.loss_offset))


class StartCurves(NamedTuple):
    """Curves of a quantity measured at the start of training, against α = n/d.

    Groups that differ only in settings that act after the start are pooled into one curve.

    Attributes:
        groups: For each curve, its first group's row of the table `thresholds`.
        labels: For each curve, the settings that distinguish it, as text.
        points: A row for each curve and sample size, with `group`, `n`, `alpha`, and the `mean`
            over seeds with its standard error `sem`.
    """

    groups: pd.DataFrame
    labels: pd.DataFrame
    points: pd.DataFrame


def start_curves(thresholds: pd.DataFrame, starts: pd.DataFrame, column: str) -> StartCurves:
    """Average a quantity measured at the start of training over seeds, into curves against α.

    Args:
        thresholds: The study's table of that name.
        starts: A row for each run that was measured, with `group`, `n`, `alpha`, `seed` and the
            quantity.
        column: The name of the quantity, "overlap" or "hessian_overlap".
    """
    irrelevant = [name for name in Training.model_fields if name not in AT_START[column]]
    groups = thresholds[thresholds["group"].isin(starts["group"])]
    labels = coordinates(thresholds).drop(columns=irrelevant, errors="ignore").loc[groups.index]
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
    """Return Markdown tables of a quantity's mean at the start of training, against α.

    There is one table for each grid of sample sizes. Theory's prediction is shown where there is
    one.

    Args:
        thresholds: The study's table of that name.
        starts: A row for each run that was measured, with `group`, `n`, `alpha`, `seed` and the
            quantity.
        column: The name of the quantity, "overlap" or "hessian_overlap".
        settings: The settings of the model and of training, by the key of each group.
    """
    groups, labels, points = start_curves(thresholds, starts, column)
    grids: dict[tuple[str, ...], list[dict[str, str]]] = {}
    for index, key in groups["group"].items():
        curve = points[points["group"] == key]
        curve = curve[curve["n"].isin(some(curve["n"], MOST_SIZES))]
        texts, row = curve["mean"].map("{:.2f}".format).tolist(), dict(labels.loc[index])
        if column == "hessian_overlap":
            alpha = hessian_transition(*settings[key])
            row["predicted transition"] = f"{alpha:.2f}" if alpha else ""
        elif theory := start_overlap(*settings[key]):
            texts = [f"{t} ({theory(a):.2f})" for t, a in zip(texts, curve["alpha"], strict=True)]
        header = tuple(f"α = {alpha:.3g}" for alpha in curve["alpha"])
        grids.setdefault(header, []).append(row | dict(zip(header, texts, strict=True)))
    brackets = any("(" in row[header[0]] for header, rows in grids.items() for row in rows)
    preface = f"The mean `{column}` at the start" + ", with its theory in brackets" * brackets
    return "\n\n".join([f"{preface}:", *map(filled, grids.values())])
