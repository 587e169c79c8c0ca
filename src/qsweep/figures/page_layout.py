"""A figure as a list of panels, which can go on pages, on one sheet or on a user's axes."""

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

PER_PAGE, MOST_PANELS = 6, 60


class Titled(Protocol):
    @property
    def title(self) -> str: ...


class Drawing(NamedTuple):
    title: str
    draw: Callable[[Axes], Sequence[style.Key]]  # it returns legend entries for its kinds of mark


class Sheet(NamedTuple):
    drawings: Sequence[Drawing]
    width: float = 3.9  # of a panel, in inches
    height: float = 3.3
    finish: Callable[[Sequence[Axes]], None] | None = None  # given the axes that were drawn on
    remark: str = ""
    columns: int = 3  # the most panels in a row
    source: legends.Source | None = None

    @classmethod
    def of(
        cls, panels: Sequence[Titled], draw: Callable[..., Sequence[style.Key]], **look: Any
    ) -> "Sheet":
        """`draw` takes axes and a `panel`."""
        return cls([Drawing(p.title, functools.partial(draw, panel=p)) for p in panels], **look)

    def _fill(self, cells: Sequence[Axes], drawings: Sequence[Drawing]) -> None:
        for axes, drawing in zip(cells, drawings, strict=True):
            legends.Layer(axes, drawing.title, drawing.draw, self.source)
            axis_scales.tidy_ticks(axes)
        if self.finish:
            self.finish(cells)
        legends.caption(cells, self.remark)

    def _page(self, drawings: Sequence[Drawing]) -> Figure:
        figure, cells = style.grid(len(drawings), self.width, self.height, self.columns)
        self._fill(cells, drawings)
        style.follow_ink(figure)
        return figure

    def pages(self) -> Iterator[Figure]:
        count = len(self.drawings)
        for start in range(0, min(count, MOST_PANELS), PER_PAGE):
            yield self._page(self.drawings[start : start + PER_PAGE])
        if count > MOST_PANELS:
            yield style.notice(f"{count - MOST_PANELS} more panels are left out; see qsweep.plot.")

    def figure(self, ax: Axes | Sequence[Axes] | NDArray[np.object_] | None = None) -> Figure:
        count, cells = len(self.drawings), list(np.array([] if ax is None else ax, object).flat)
        if not all(isinstance(axes, Axes) for axes in cells):
            raise QsweepError("ax must be Matplotlib axes, or a list or an array of them")
        if count > (MOST_PANELS if ax is None else len(cells)):
            more = f"at most {MOST_PANELS} fit" if ax is None else "pass as many axes"
            raise QsweepError(
                f"this figure has {count} panels; {more}, or select fewer groups, as with d=8"
            )
        if ax is None:
            with style.themed():
                return self._page(self.drawings)
        with style.themed() if isinstance(cells[0].figure, style.Page) else nullcontext():
            self._fill(cells[:count], self.drawings)
        for axes in cells[:count]:
            style.follow_ink(axes)
        return cells[0].figure.figure  # past any subfigure
