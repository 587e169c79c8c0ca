"""The fonts, colours and page size that all figures share, and helpers that apply them."""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator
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

# Colours of seaborn's "colorblind" palette. They are copied here because importing seaborn takes as
# long as drawing a figure.
BLUE, ORANGE, GREEN, VERMILION, PINK = "#0173b2", "#de8f05", "#029e73", "#d55e00", "#cc78bc"
INK = "0.15"  # the dark grey of neutral lines and marks
Look = dict[str, Any]  # keyword arguments that style a Matplotlib line or mark
Key = Artist | Container  # a legend entry: anything that Matplotlib accepts as a legend handle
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
    "ps.fonttype": 42,  # without this, Matplotlib 3.11 embeds each font twice, even in a PDF
}
# Labels mix Greek letters, users' text and Matplotlib's mathtext. LaTeX cannot typeset that mix.
_OWN_TYPESETTING: dict[Any, Any] = {"text.usetex": False, "text.parse_math": True}


class Page(Figure):
    """A Matplotlib figure that qsweep created, and whose layout it may therefore change.

    It displays itself in a notebook without pyplot, and never uses LaTeX for its text.

    Attributes:
        refit: A function that fits the legends and the note to the page, after each change of size.
    """

    refit: Callable[[], None] | None = None

    def set_size_inches(
        self, w: float | tuple[float, float], h: float | None = None, forward: bool = True
    ) -> None:
        """Resize the page, and fit its legends and its note to the new size."""
        before = self.get_size_inches()
        super().set_size_inches(w, h, forward)
        if self.refit and (before != self.get_size_inches()).any():
            with themed(), without_latex([]):
                self.refit()

    def draw(self, renderer: RendererBase) -> None:
        with matplotlib.rc_context(_OWN_TYPESETTING):  # some tick labels are made only at drawing
            super().draw(renderer)

    def _repr_png_(self) -> bytes:
        """Return the figure as a PNG image, which Jupyter displays."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def themed() -> contextlib.AbstractContextManager[None]:
    """Return a context that applies qsweep's style, except where the user has changed a default."""
    current, default = matplotlib.rcParams, matplotlib.rcParamsDefault
    return matplotlib.rc_context({k: v for k, v in _THEME.items() if current[k] == default[k]})


def standard() -> contextlib.AbstractContextManager[None]:
    """Return a context that applies qsweep's style alone, and ignores the user's matplotlibrc."""
    return matplotlib.style.context(["default", _THEME])


@contextlib.contextmanager
def without_latex(given: Iterable[object]) -> Iterator[None]:
    """Make Matplotlib typeset text itself, instead of calling LaTeX, within a `with` block.

    The text that is already on any axes in `given` is switched too, and stays switched.
    """
    with matplotlib.rc_context(_OWN_TYPESETTING):
        for axes in given:
            for text in axes.findobj(Text) if isinstance(axes, Axes) else []:
                text.set(usetex=False, parse_math=True)
        yield


def literal(text: object) -> str:
    """Return `text` on one line with dollar signs escaped, which Matplotlib prints literally."""
    return " ".join(str(text).split()).replace("$", r"\$")


def key(label: str, **style: Any) -> Key:
    """Return a legend entry with the text `label`, whose sample line has the keywords `style`."""
    return Line2D([], [], label=label, **{"color": INK, **style})


def in_ems(inches: float) -> float:
    """Scale a length in inches by the ratio of the current font size to qsweep's default size."""
    return float(inches * matplotlib.rcParams["font.size"] / _THEME["font.size"])


def grid(count: int, width: float, height: float, max_columns: int) -> tuple[Figure, list[Axes]]:
    """Return a new page and its `count` axes, in a grid with at most `max_columns` columns.

    Each axes gets about `width` by `height` inches. Four axes are always arranged two by two.
    """
    columns = 2 if count == 4 else min(count, max_columns)
    rows = -(-count // columns)
    size = in_ems(max(width * columns, 5.6)), in_ems(height * rows + 0.2)
    figure = Page(figsize=size, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, k + 1) for k in range(count)]


def follow_ink(figure: Artist) -> None:
    """Recolour the black and dark grey lines in a figure or axes to the user's text colour.

    This keeps them visible under a dark style. Nothing changes if the text colour is black.
    """
    ink = matplotlib.rcParams["text.color"]
    for line in figure.findobj(Line2D) if ink != "black" else []:
        if isinstance(line.get_color(), str) and line.get_color() in (INK, "k", "black"):
            line.set_color(ink)


def notice(text: str) -> Figure:
    """Return a small page that shows only the message `text`."""
    figure = Page(figsize=(6, 1.5))
    figure.text(0.5, 0.5, text, ha="center", va="center", wrap=True)
    return figure


def mark_partial(figure: Figure) -> None:
    """Add a heading to the figure which warns that the sweep has not finished."""
    words = f"PARTIAL: the sweep has not finished\n{figure.get_suptitle()}"
    figure.suptitle(words.strip(), color=VERMILION, weight="bold")
