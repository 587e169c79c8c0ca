"""The placing of legends and notes, so that they fit the figure's size and cover no label."""

import re
from collections.abc import Callable, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.legend import Legend
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from matplotlib.transforms import ScaledTranslation, blended_transform_factory

from qsweep.figures import style

OURS = "qsweep"  # the Matplotlib `gid` that tells qsweep's legends and notes from the user's
# A word. Formulas, and words joined by non-breaking spaces, are never divided.
_WORD = re.compile(r"(?:\\\$|\$[^$]*\$|[^ ])+")
_SLACK = 1.05  # the factor by which text may be larger at another resolution
# The lengths below are in inches at qsweep's default font size, and are heuristics.
_NARROW = 4.5  # a figure of one panel that is narrower than this gets compact legends
_LEAST_HEIGHT = 1.9  # the least that a note must leave for a panel with its labels
_PAD = 0.05  # the gap between a text and its neighbour, or the figure's edge
_COMPACT: style.Look = {
    **{"fontsize": "x-small", "title_fontsize": "x-small", "frameon": False, "borderpad": 0.1},
    **{"labelspacing": 0.25, "handlelength": 1.8, "handletextpad": 0.7, "columnspacing": 0.8},
}


def _wrapped(text: str, font: FontProperties, inches: float) -> str:
    """Return `text` with more line breaks, so that in `font` no line is longer than `inches`."""

    def length(word: str) -> float:
        is_formula = word.count("$") - word.count(r"\$") > 1
        points = text_to_path.get_text_width_height_descent(word, font, is_formula)[0]
        return float(_SLACK * points / 72)

    lines, space = list[str](), length("n n") - length("nn")
    for line in text.split("\n"):
        lines.append("")
        used = 0.0
        for word in _WORD.findall(line):
            if used and used + length(word) > inches:
                lines.append("")
                used = 0.0
            lines[-1] += " " * bool(used) + word
            used += length(word) + space
    return "\n".join(lines)


def wrap(text: Text, inches: float) -> None:
    """Break those lines of `text` that are longer than `inches`."""
    text.set_text(_wrapped(text.get_text(), text.get_fontproperties(), inches))


def _size(artist: Legend | Text) -> tuple[float, float]:
    """Return the width and the height of a legend or a text, in inches."""
    assert artist.figure is not None
    box, dpi = artist.get_window_extent(), artist.figure.dpi
    return box.width / dpi, box.height / dpi


def _is_alone(axes: Axes) -> bool:
    """Return whether the axes is the only panel of its figure."""
    place = axes.get_subplotspec()
    whole = place is not None and place.get_geometry()[:2] == (1, 1)
    return whole and isinstance(axes.figure, Figure) and axes.figure.axes == [axes]


def _is_narrow(axes: Axes) -> bool:
    """Return whether the axes is the only panel of a figure about as wide as a journal's column."""
    return _is_alone(axes) and axes.figure.figure.get_figwidth() < style.in_ems(_NARROW)


def _within(make: Callable[[int], Legend], count: int, inches: float) -> Legend:
    """Return a legend of `count` entries, in as few rows as fit into a width of `inches`.

    `make(columns)` adds the legend to the figure. Entries too long for one column are wrapped.
    """
    for columns in sorted({-(-count // rows) for rows in range(1, count)} - {1}, reverse=True):
        if _size(legend := make(columns))[0] <= inches:
            return legend
        legend.remove()
    legend = make(1)
    if (excess := _size(legend)[0] - inches) > 0:
        longest = max(_size(text)[0] for text in legend.get_texts())
        for text in legend.get_texts():
            wrap(text, longest - excess)
    return legend


def _shrink_series(axes: Axes, height: float) -> float:
    """Make qsweep's legend of the series compact, and return the width that it takes.

    The legend goes beside the axes, in as many columns as keep it within `height` inches.
    """
    legend = axes.get_legend()
    if legend is None or legend.get_gid() != OURS:
        return 0
    width = axes.figure.figure.get_figwidth()
    handles = [handle for handle in legend.legend_handles if handle]
    labels, title = [text.get_text() for text in legend.get_texts()], legend.get_title().get_text()
    look: style.Look = _COMPACT | {
        "loc": "upper left",
        "bbox_to_anchor": (1, 1),
        "handlelength": 1.2,
    }
    for columns in (1, 2, 3):
        legend = axes.legend(handles, labels, title=title, ncols=columns, borderaxespad=0.2, **look)
        for text in [legend.get_title(), *legend.get_texts()]:
            wrap(text, 0.36 * width)
        if _size(legend)[1] <= height or _size(legend)[0] > 0.25 * width:
            break
    legend.set_gid(OURS)
    return _size(legend)[0]


def _fit_panel(axes: Axes, below: float) -> None:
    """Fit the labels and the series' legend of a narrow figure's only panel into the figure.

    `below` is the height, in inches, that the legend and the note take under the panel.
    """
    width, height = axes.figure.figure.get_size_inches()
    beside = _shrink_series(axes, height - below - style.in_ems(0.55))
    if beside > width / 4:
        axes.tick_params(axis="x", labelsize="x-small")
    for text in [axes.xaxis.label, axes.title]:
        wrap(text, width - max(beside, style.in_ems(0.7)))
    wrap(axes.yaxis.label, height - below - style.in_ems(0.55))
    for inset in axes.child_axes:
        if inset.yaxis.get_label_position() == "right":  # a colour bar
            inset.yaxis.label.set_fontsize("x-small")
            inset.tick_params(labelsize="x-small")
            wrap(inset.yaxis.label, height - below - style.in_ems(0.55))


def below_page(page: style.Page, keys: Sequence[style.Key], note: str, grow: bool = False) -> None:
    """Put a legend with the entries `keys` below a page, and the `note` below that.

    They replace any earlier ones. If `grow`, the page gets taller, so that the panels keep their
    size. Otherwise the note is left out of a page that is too low to hold it.
    """
    for artist in [*page.legends, *page.texts]:
        if artist.get_gid() == OURS:
            artist.remove()
    pad, narrow = style.in_ems(_PAD), any(map(_is_narrow, page.axes))
    room, look = page.get_figwidth() - 2 * pad, (_COMPACT if narrow else {}) | {"borderaxespad": 0}

    def make(columns: int) -> Legend:
        return page.legend(handles=keys, loc="lower center", ncols=columns, **look)

    legend = _within(make, len(keys), room - 2 * pad) if keys else None
    legend_height = _SLACK * _size(legend)[1] + pad if legend else 0
    text = page.text(pad, pad, note, size="x-small", va="bottom", transform=page.dpi_scale_trans)
    text.set(gid=OURS, alpha=0.8, in_layout=False)
    wrap(text, room)
    note_height = _SLACK * _size(text)[1] + pad if note else 0
    if grow:
        page.set_figheight(page.get_figheight() + legend_height + note_height + pad)
    elif page.get_figheight() - legend_height - note_height < style.in_ems(_LEAST_HEIGHT):
        text.remove()
        note_height = 0
    share = min((legend_height + note_height + pad) / page.get_figheight(), 0.9)
    if isinstance(engine := page.get_layout_engine(), ConstrainedLayoutEngine):
        engine.set(rect=(0, share, 1, 1 - share))
    if legend:
        legend.set_gid(OURS)
        legend.set_bbox_to_anchor((0.5, (note_height + pad) / page.get_figheight()))
    if narrow:
        _fit_panel(page.axes[0], legend_height + note_height)


def _keep_inside(axes: Axes) -> None:
    """Widen the margins around a figure's only axes until its labels and legends are inside."""
    figure = axes.figure.figure
    for _ in range(3):  # moving the axes can change its ticks
        whole, margins = axes.get_tightbbox(), figure.subplotpars
        assert whole is not None
        box = whole.padded(style.in_ems(_PAD) * figure.dpi * 1.5)
        box = box.transformed(figure.transFigure.inverted())
        left, bottom = margins.left - min(box.x0, 0), margins.bottom - min(box.y0, 0)
        right, top = margins.right - max(box.x1 - 1, 0), margins.top - max(box.y1 - 1, 0)
        if min(right - left, top - bottom) > 0.15:
            figure.subplots_adjust(left, bottom, right, top)


def below_axes(axes: Axes, keys: Sequence[style.Key], title: str) -> None:
    """Put a legend with the entries `keys` and the given title below the labels of a user's axes.

    If the axes already has a legend of its series, `axes.get_legend()` still returns that one. If
    it is alone in a figure that has no layout engine, the margins are widened to hold the legends.
    """
    figure, labels = axes.figure.figure, [str(key.get_label()) for key in keys]
    alone, narrow, series = _is_alone(axes), _is_narrow(axes), axes.get_legend()
    look: style.Look = (_COMPACT if narrow else {}) | {"loc": "upper center", "borderaxespad": 0}
    if not narrow and matplotlib.rcParams["legend.fontsize"] == "medium":
        look["fontsize"] = "small"

    def make(columns: int) -> Legend:
        if not series:
            return axes.legend(keys, labels, title=title, ncols=columns, **look)
        legend = Legend(axes, keys, labels, title=title, ncols=columns, **look)
        axes.add_artist(legend).set_clip_on(False)
        return legend

    room = figure.get_figwidth() - style.in_ems(0.3)
    legend = None
    if keys or title:
        legend = _within(make, len(keys), room) if alone and keys else make(1)
    if narrow:
        _fit_panel(axes, _size(legend)[1] if legend else 0)
    if legend:
        # The labels' depth is a length, which stays the same however the axes is resized.
        labelled = axes.xaxis.get_tightbbox()
        depth = max(axes.bbox.y0 - labelled.y0, 0) / figure.dpi if labelled else 0
        down = ScaledTranslation(0, -depth - style.in_ems(_PAD), figure.dpi_scale_trans)
        across = figure.transFigure if alone else axes.transAxes
        legend.set_bbox_to_anchor(
            (0.5, 0), blended_transform_factory(across, axes.transAxes) + down
        )
        legend.set_gid(OURS)
    if alone and figure.get_layout_engine() is None:
        _keep_inside(axes)
