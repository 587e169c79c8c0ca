"""The look of every figure."""

import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import Any

import matplotlib
import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.container import Container
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

# seaborn's colorblind palette. To import seaborn takes as long as to draw a figure.
BLUE, ORANGE, GREEN, VERMILION, PINK = "#0173b2", "#de8f05", "#029e73", "#d55e00", "#cc78bc"
INK = "0.15"
Look = dict[str, Any]  # keywords for Matplotlib, whose values are of many types
Key = Artist | Container  # what a legend can explain
MARKERS = "osD^vPX<>p*h"

_THEME: dict[Any, Any] = {
    "font.size": 9.6,
    "axes.titlesize": "medium",
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "xtick.labelsize": "small",
    "ytick.labelsize": "small",
    "legend.frameon": False,
    "legend.fontsize": "small",
    "legend.title_fontsize": "small",
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "ps.fonttype": 42,  # or Matplotlib 3.11 embeds each font twice, in a PDF too
}
# Labels mix Greek letters, users' text and Matplotlib's own mathematics. LaTeX cannot set them.
_OWN_TYPESETTING: dict[Any, Any] = {"text.usetex": False, "text.parse_math": True}


class Page(Figure):
    """A figure that is ours to lay out. It shows itself in a notebook, without pyplot."""

    def draw(self, renderer: RendererBase) -> None:
        with matplotlib.rc_context(_OWN_TYPESETTING):  # some ticks are made only now
            super().draw(renderer)

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def themed() -> contextlib.AbstractContextManager[None]:
    """Our look, for a while, in whatever the user has left at Matplotlib's default."""
    now, default = matplotlib.rcParams, matplotlib.rcParamsDefault
    return matplotlib.rc_context({k: v for k, v in _THEME.items() if now[k] == default[k]})


def standard() -> contextlib.AbstractContextManager[None]:
    """Our look alone, for a while, whatever a matplotlibrc says."""
    return matplotlib.style.context(["default", _THEME])


@contextlib.contextmanager
def without_latex(given: Iterable[object]) -> Iterator[None]:
    """Have Matplotlib itself set the text that is made meanwhile, and that of the given axes."""
    with matplotlib.rc_context(_OWN_TYPESETTING):
        for axes in given:
            for text in axes.findobj(Text) if isinstance(axes, Axes) else []:
                text.set(usetex=False, parse_math=True)
        yield


def literal(text: object) -> str:
    """Text that matplotlib will not read as mathematics."""
    return " ".join(str(text).split()).replace("$", r"\$")


def key(label: str, **style: Any) -> Key:
    """A legend entry."""
    return Line2D([], [], label=label, **{"color": INK, **style})


def in_ems(inches: float) -> float:
    """A length that grows with the font."""
    return float(inches * matplotlib.rcParams["font.size"] / _THEME["font.size"])


def grid(count: int, width: float, height: float, most: int) -> tuple[Figure, list[Axes]]:
    """A page with `count` axes, up to `most` in a row."""
    columns = 2 if count == 4 else min(count, most)
    rows = -(-count // columns)
    size = in_ems(max(width * columns, 5.6)), in_ems(height * rows + 0.2)
    figure = Page(figsize=size, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, k + 1) for k in range(count)]


def follow_ink(figure: Artist) -> None:
    """Give our neutral lines the colour of the user's text, as a dark style needs."""
    ink = matplotlib.rcParams["text.color"]
    for line in figure.findobj(Line2D) if ink != "black" else []:
        if isinstance(line.get_color(), str) and line.get_color() in (INK, "k", "black"):
            line.set_color(ink)


def notice(text: str) -> Figure:
    figure = Page(figsize=(6, 1.5))
    figure.text(0.5, 0.5, text, ha="center", va="center", wrap=True)
    return figure


def mark_partial(figure: Figure) -> None:
    words = f"PARTIAL: the sweep has not finished\n{figure.get_suptitle()}"
    figure.suptitle(words.strip(), color=VERMILION, weight="bold")
