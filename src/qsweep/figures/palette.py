"""The colours of a panel's series: the user's cycle if they have set one, and else ours."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.typing import ColorType

from qsweep.figures import style

_LONGEST_CYCLE = 20
# For each later call on the same axes, a colour map and the stretch of it that is used.
_RAMPS = [("OrRd", 0.85, 0.45), ("RdPu", 0.6, 0.25), ("Greys", 0.65, 0.3), ("YlOrBr", 0.9, 0.4)]
_CONTRASTING = (
    *(style.BLUE, style.VERMILION, style.GREEN, style.PINK, style.ORANGE),
    *("#56b4e9", "#ca9161", "#949494"),
)


class Palette:
    """For one call's drawing on one axes. However often it is asked, it gives the same colours."""

    def __init__(self, axes: Axes, earlier: Sequence[Sequence[ColorType]]) -> None:
        """`earlier` holds the colours that each earlier call has given out there."""
        self.axes, self.earlier = axes, earlier
        self.given: list[ColorType] = []
        self._cycled: list[ColorType] = []

    def _next(self) -> ColorType:
        (line,) = self.axes.plot([], [])
        line.remove()
        return line.get_color()

    def _is_free(self, colour: ColorType) -> bool:
        return all(to_rgb(colour) != to_rgb(old) for colours in self.earlier for old in colours)

    def _users(self, count: int) -> list[ColorType]:
        """The next colours of the axes' cycle, unless that is Matplotlib's default or has one."""
        while len(self._cycled) < count:
            ahead = (self._next() for _ in range(_LONGEST_CYCLE))
            self._cycled.append(next((c for c in ahead if self._is_free(c)), None) or self._next())
        colours, default = self._cycled[:count], matplotlib.rcParamsDefault["axes.prop_cycle"]
        usual, found = set(map(str, default.by_key()["color"])), set(map(str, colours))
        untouched = matplotlib.rcParams["axes.prop_cycle"] == default and found <= usual
        return [] if untouched or len(found) < min(count, 2) else colours

    def _ramp(self, count: int) -> list[ColorType]:
        on_dark = sum(to_rgb(matplotlib.rcParams["text.color"])) > 1.5
        ramps = [("viridis", 0.3, 1.0) if on_dark else ("viridis", 0.0, 0.88), *_RAMPS]
        name, first, last = ramps[len(self.earlier) % len(ramps)]
        return [matplotlib.colormaps[name](place) for place in np.linspace(first, last, count)]

    def take(self, count: int, ordered: bool) -> list[ColorType]:
        free: list[ColorType] = list(filter(self._is_free, _CONTRASTING))
        ours = self._ramp(count) if ordered or len(free) < count else free[:count]
        colours = self._users(count) or ours
        self.given += colours
        return colours


_current: ContextVar[Palette] = ContextVar("palette")


@contextlib.contextmanager
def using(palette: Palette) -> Iterator[None]:
    token = _current.set(palette)
    try:
        yield
    finally:
        _current.reset(token)


def ordered(count: int) -> list[ColorType]:
    """For the values of a number. Ours stay in order under colour blindness and in grey."""
    return _current.get().take(count, ordered=True)


def contrasting(count: int) -> list[ColorType]:
    """For things that have no order."""
    return _current.get().take(count, ordered=False)
