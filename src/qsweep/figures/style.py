"""The look of every figure."""

import contextlib
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import matplotlib
import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.colors import to_rgb
from matplotlib.container import Container
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import NullLocator
from matplotlib.typing import ColorType

# seaborn's colorblind palette. To import seaborn takes as long as to draw a figure.
BLUE, ORANGE, GREEN, VERMILION, PINK = "#0173b2", "#de8f05", "#029e73", "#d55e00", "#cc78bc"
CONTRASTING = (BLUE, VERMILION, GREEN, PINK, ORANGE)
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


def ordered_colours(count: int) -> list[ColorType]:
    """Colours that stay in order, and apart, under colour blindness and in grey."""
    colours = matplotlib.colormaps["viridis"]
    on_dark = sum(to_rgb(matplotlib.rcParams["text.color"])) > 1.5
    first, last = (0.3, 1) if on_dark else (0, 0.88)  # one end would fade into the page
    return [colours(place) for place in np.linspace(first, last, count)]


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


def explain(axes: Axes, handles: Sequence[Key]) -> None:
    """A legend with each label once: below our page, or below the user's axes."""
    figure, unique = axes.figure, list({handle.get_label(): handle for handle in handles}.values())
    if unique and isinstance(figure, Page):
        widths = [in_ems(0.55 + 0.055 * len(str(handle.get_label()))) for handle in unique]
        columns = len(unique)  # as many as fit. They fill from the top, one after another
        while (
            columns > 1 and sum(map(max, np.array_split(widths, columns))) > figure.get_figwidth()
        ):
            columns -= 1
        figure.set_figheight(figure.get_figheight() + in_ems(0.16) * -(-len(unique) // columns))
        figure.legend(handles=unique, loc="outside lower center", ncols=columns)
    elif unique:
        if earlier := axes.get_legend():
            axes.add_artist(earlier).set_clip_on(False)
        axes.legend(handles=unique, loc="upper center", bbox_to_anchor=(0.5, -0.2))


def thin_ticks(axes: Axes) -> None:
    """Over many decades, minor ticks say nothing, and take half of the time to draw."""
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        if axis.get_scale() != "linear" and high > 300 * low:
            axis.set_minor_locator(NullLocator())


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
    figure.suptitle("PARTIAL: the sweep has not finished", color=VERMILION, weight="bold")
