"""The colours of a panel's series: the user's colour cycle if one is set, or else qsweep's own."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.typing import ColorType

from qsweep.figures import style

# How many colours of the user's cycle are tried in search of an unused one. Matplotlib's longest
# qualitative colour maps have 20.
_LONGEST_CYCLE = 20
# For the second and later plotting calls on one axes: a colour map, and the positions in it of the
# first and the last series.
_RAMPS = [("OrRd", 0.85, 0.45), ("RdPu", 0.6, 0.25), ("Greys", 0.65, 0.3), ("YlOrBr", 0.9, 0.4)]
_CONTRASTING = (
    *(style.BLUE, style.VERMILION, style.GREEN, style.PINK, style.ORANGE),
    *("#56b4e9", "#ca9161", "#949494"),
)


class Palette:
    """The source of colours for one plotting call on one axes.

    It avoids the colours of earlier calls on those axes. Repeating a request gives the same colours
    again. `given` lists every colour that has been handed out.
    """

    def __init__(self, axes: Axes, earlier: Sequence[Sequence[ColorType]]) -> None:
        """Start a palette for `axes`. `earlier` lists the colours of each earlier call there."""
        self.axes, self.earlier = axes, earlier
        self.given: list[ColorType] = []
        self._cycled: list[ColorType] = []

    def _next(self) -> ColorType:
        """Advance the axes' colour cycle by one, and return the colour that it gave."""
        (line,) = self.axes.plot([], [])
        line.remove()
        return line.get_color()

    def _is_free(self, colour: ColorType) -> bool:
        """Return whether no earlier plotting call on these axes has used `colour`."""
        return all(to_rgb(colour) != to_rgb(old) for colours in self.earlier for old in colours)

    def _users(self, count: int) -> list[ColorType]:
        """Return `count` colours from the user's colour cycle, preferring those not yet used.

        The list is empty if the cycle is Matplotlib's default, or if several colours are wanted and
        the cycle has only one.
        """
        while len(self._cycled) < count:
            ahead = (self._next() for _ in range(_LONGEST_CYCLE))
            self._cycled.append(
                next((colour for colour in ahead if self._is_free(colour)), None) or self._next()
            )
        colours, default = self._cycled[:count], matplotlib.rcParamsDefault["axes.prop_cycle"]
        usual, distinct = set(map(str, default.by_key()["color"])), set(map(str, colours))
        untouched = matplotlib.rcParams["axes.prop_cycle"] == default and distinct <= usual
        return [] if untouched or len(distinct) < min(count, 2) else colours

    def _ramp(self, count: int) -> list[ColorType]:
        """Return `count` evenly spaced colours of a sequential colour map.

        The first plotting call on the axes gets viridis, and later calls get other maps in turn.
        """
        on_dark = sum(to_rgb(matplotlib.rcParams["text.color"])) > 1.5
        ramps = [("viridis", 0.3, 1.0) if on_dark else ("viridis", 0.0, 0.88), *_RAMPS]
        name, first, last = ramps[len(self.earlier) % len(ramps)]
        return [matplotlib.colormaps[name](place) for place in np.linspace(first, last, count)]

    def take(self, count: int, ordered: bool) -> list[ColorType]:
        """Return `count` colours for a panel's series, and record them as used.

        The user's colour cycle comes first. Without one, the colours form a ramp if `ordered`, and
        otherwise contrast with each other, as long as enough contrasting colours are unused.
        """
        free: list[ColorType] = list(filter(self._is_free, _CONTRASTING))
        ours = self._ramp(count) if ordered or len(free) < count else free[:count]
        colours = self._users(count) or ours
        self.given += colours
        return colours


_current: ContextVar[Palette] = ContextVar("palette")


@contextlib.contextmanager
def using(palette: Palette) -> Iterator[None]:
    """Make `ordered` and `contrasting` take their colours from `palette` within a `with` block."""
    token = _current.set(palette)
    try:
        yield
    finally:
        _current.reset(token)


def ordered(count: int) -> list[ColorType]:
    """Return `count` colours from the current palette, for series that follow a number's values.

    The default colours stay in order for colour-blind readers, and when printed in grey.
    """
    return _current.get().take(count, ordered=True)


def contrasting(count: int) -> list[ColorType]:
    """Return `count` contrasting colours from the current palette, for unordered series."""
    return _current.get().take(count, ordered=False)
