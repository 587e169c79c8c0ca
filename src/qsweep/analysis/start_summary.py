"""The summary's section on the groups that take no step."""

from collections.abc import Mapping

import pandas as pd

from qsweep.analysis.single_neuron import hessian_transition, start_curves, start_overlap
from qsweep.analysis.summary_report import MOST_SIZES, filled
from qsweep.analysis.varied_settings import some
from qsweep.engines.settings import Training
from qsweep.model.model_settings import Ensemble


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
