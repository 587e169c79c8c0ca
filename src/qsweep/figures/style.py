"""The look of every figure, and saving one as a vector PDF."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import seaborn as sns
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from qsweep.store import files

BLUE, ORANGE, GREEN, VERMILION, PINK = sns.color_palette("colorblind", 5)
CONTRASTING = (BLUE, VERMILION, GREEN, PINK, ORANGE)
INK = "0.15"
ALPHA = r"samples per dimension, $\alpha = n/d$"
MARKERS = "osD^vPX<>p*h"

sns.set_theme(
    context="paper",
    style="ticks",
    font="DejaVu Sans",
    rc={
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "legend.fontsize": 8,
        "legend.title_fontsize": 8,
        "lines.markersize": 4,
        "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    },
)
matplotlib.rcParams["axes.formatter.useoffset"] = False


def literal(text: object) -> str:
    """Text that matplotlib will not read as mathematics."""
    return " ".join(str(text).split()).replace("$", r"\$")


def ordered_colours(count: int) -> list[Any]:
    """Colours that stay in order, and apart, under colour blindness and in grey."""
    colours = sns.color_palette("viridis", as_cmap=True)
    return [colours(0.88 * k / max(count - 1, 1)) for k in range(count)]


def key(label: str, **style: Any) -> Line2D:
    """A legend entry."""
    return Line2D([], [], label=label, **{"color": INK, **style})


def grid(count: int, width: float = 3.9, height: float = 3.3) -> tuple[Figure, list[Any]]:
    """A page with `count` axes, up to three in a row."""
    columns = 2 if count == 4 else min(count, 3)
    rows = -(-count // columns)
    size = max(width * columns, 5.6), height * rows + 0.6
    figure = Figure(figsize=size, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, k + 1) for k in range(count)]


def explain(figure: Figure, handles: Sequence[Any]) -> None:
    """A legend below the panels, with each label once."""
    unique = list({handle.get_label(): handle for handle in handles}.values())
    if unique:
        columns = max(1, int(figure.get_figwidth() / 1.9))
        figure.legend(handles=unique, loc="outside lower center", ncols=columns)


def notice(text: str) -> Figure:
    figure = Figure(figsize=(6, 1.5))
    figure.text(0.5, 0.5, text, ha="center", va="center", wrap=True)
    return figure


def save(path: Path, pages: Iterable[Figure], partial: bool = False, keywords: str = "") -> None:
    """Write the pages, or one that says why there are none."""
    pages = iter(pages)
    first = next(pages, None) or notice("This study has no runs for this figure.")
    metadata = {"CreationDate": None, "Keywords": keywords}  # the same tables give the same bytes
    with files.replacing(path) as temporary, PdfPages(temporary, metadata=metadata) as pdf:
        for figure in itertools.chain([first], pages):
            if partial:
                figure.suptitle(
                    "PARTIAL: the sweep has not finished", color=VERMILION, weight="bold"
                )
            pdf.savefig(figure)
