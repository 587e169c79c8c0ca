"""`Sheet`, a figure as a list of panels, and its layout on pages or on a user's own axes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from qsweep._util.errors import QsweepError
from qsweep.figures import axis_scales, legends, style

# The most panels on one page of a PDF, and in a whole figure. Both are heuristics: more panels are
# harder to read, and slower to draw.
PER_PAGE, MOST_PANELS = 6, 60


class Titled(Protocol):
    """Any description of a panel that has a `title`."""

    @property
    def title(self) -> str: ...


class Drawing(NamedTuple):
    """One panel of a figure, not yet drawn.

    Attributes:
        title: The panel's title, as a list of settings separated by commas.
        draw: A function that draws the panel on the given axes, and returns the legend entries that
            explain its kinds of mark.
        topic: What the panel shows, which is added to a title that does not tell it from the rest.
    """

    title: str
    draw: Callable[[Axes], Sequence[style.Key]]
    topic: str = ""


def _told_apart(drawings: Sequence[Drawing]) -> list[Drawing]:
    """Return the panels with titles that all differ, even without the settings that they share.

    A title that says nothing beyond another one gets the panel's topic. Titles that are still equal
    get the panel's number.
    """

    def parts(title: str) -> set[str]:
        return set(title.split(", ")) - {""}

    titles = [drawing.title for drawing in drawings]
    settings = list(map(parts, titles))
    for k, drawing in enumerate(drawings):
        if drawing.topic and sum(settings[k] <= other for other in settings) > 1:
            titles[k] += f", {drawing.topic}"
    settings = list(map(parts, titles))
    return [
        drawing._replace(title=titles[k] + f", panel {k + 1}" * (settings.count(settings[k]) > 1))
        for k, drawing in enumerate(drawings)
    ]


class Sheet(NamedTuple):
    """A figure that is not yet drawn: its panels, and the options for their layout.

    Attributes:
        drawings: The panels. There are none if the study has nothing to show in this figure.
        width: The width of one panel, in inches.
        height: The height of one panel, in inches.
        finish: A function that is called with a page's axes once its panels are drawn, for example
            to add a colour bar.
        remark: An extra line of text for the legend.
        columns: The most panels in one row.
        source: The data behind the figure, by which a legend tells it from others on the same axes.
        leading: The beginnings of the labels that come first in the legend.
    """

    drawings: Sequence[Drawing]
    width: float = 3.9
    height: float = 3.3
    finish: Callable[[Sequence[Axes]], None] | None = None
    remark: str = ""
    columns: int = 3
    source: legends.Source | None = None
    leading: Sequence[str] = ()

    @classmethod
    def of(
        cls, panels: Sequence[Titled], draw: Callable[..., Sequence[style.Key]], **look: Any
    ) -> "Sheet":
        """Return a sheet that draws each of `panels` by calling `draw(axes, panel=panel)`.

        `look` sets the sheet's other fields, such as `width`.
        """
        drawings = [
            Drawing(panel.title, functools.partial(draw, panel=panel), getattr(panel, "topic", ""))
            for panel in panels
        ]
        return cls(drawings, **look)

    def _fill(self, all_axes: Sequence[Axes], drawings: Sequence[Drawing]) -> None:
        """Draw each panel on its own axes, and then add the titles and legends."""
        for axes, drawing in zip(all_axes, drawings, strict=True):
            legends.Layer(axes, drawing.title, drawing.draw, self.source)
            axis_scales.tidy_ticks(axes)
        if self.finish:
            self.finish(all_axes)
        legends.caption(all_axes, self.remark, self.leading)

    def _page(self, drawings: Sequence[Drawing]) -> Figure:
        """Return a new Matplotlib figure with the given panels drawn in a grid."""
        figure, all_axes = style.grid(len(drawings), self.width, self.height, self.columns)
        self._fill(all_axes, drawings)
        style.follow_ink(figure)
        return figure

    def pages(self) -> Iterator[Figure]:
        """Yield the pages of the figure's PDF, as Matplotlib figures of up to `PER_PAGE` panels.

        Panels beyond `MOST_PANELS` are left out, and a last page says how many.
        """
        count, drawings = len(self.drawings), _told_apart(self.drawings[:MOST_PANELS])
        for start in range(0, min(count, MOST_PANELS), PER_PAGE):
            yield self._page(drawings[start : start + PER_PAGE])
        if count > MOST_PANELS:
            yield style.notice(f"{count - MOST_PANELS} more panels are left out; see qsweep.plot.")

    def figure(self, ax: Axes | Sequence[Axes] | NDArray[np.object_] | None = None) -> Figure:
        """Draw all panels in one Matplotlib figure, and return that figure.

        `ax` gives the axes to draw on, at least one for each panel. If it is None, a new figure is
        made. Raises `QsweepError` if the panels do not fit.
        """
        count, all_axes = len(self.drawings), list(np.array([] if ax is None else ax, object).flat)
        if not all(isinstance(axes, Axes) for axes in all_axes):
            raise QsweepError("ax must be Matplotlib axes, or a list or an array of them")
        if count > (MOST_PANELS if ax is None else len(all_axes)):
            advice = f"at most {MOST_PANELS} fit" if ax is None else "pass as many axes"
            raise QsweepError(
                f"this figure has {count} panels; {advice}, or select fewer groups, as with d=8"
            )
        if ax is None:
            with style.themed():
                return self._page(_told_apart(self.drawings))
        with style.themed() if isinstance(all_axes[0].figure, style.Page) else nullcontext():
            self._fill(all_axes[:count], _told_apart(self.drawings))
        for axes in all_axes[:count]:
            style.follow_ink(axes)
        return all_axes[0].figure.figure  # the top-level figure, even for axes in a subfigure
