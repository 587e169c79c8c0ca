"""Titles and legends, made from all that our calls have drawn on some axes."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType

from qsweep.analysis.varied_settings import coordinates
from qsweep.figures import palette, panel_grouping, style

_OURS = "qsweep"  # the gid of the legends that are made here
_MARKUP = re.compile(r"[$^]|\\[a-zA-Z]+(?=[a-z])")
_LETTERS = 46  # in a line of a panel's title


class Source(NamedTuple):
    """What tells one call's drawing from another's."""

    name: str
    groups: pd.DataFrame


def _in_view(key: style.Key) -> bool:
    """False for a line of data that has no point within its axes' limits, nor passes through."""
    if not isinstance(key, Line2D) or key.axes is None:
        return True
    key.axes.autoscale_view()
    path = key.get_transform().transform_path(key.get_path())
    finite = np.isfinite(path.vertices).all(axis=1)
    return bool(finite.any() and path.intersects_bbox(key.axes.bbox.padded(1), filled=False))


class Layer(Artist):
    """One call's drawing. It stays unseen among the axes' artists, for later calls to find."""

    colours: list[ColorType]
    written: str  # the title that we last gave the axes

    def __init__(
        self,
        axes: Axes,
        title: str,
        draw: Callable[[Axes], Sequence[style.Key]],
        source: Source | None,
    ) -> None:
        super().__init__()
        self.set(visible=False, in_layout=False)
        earlier, before = on(axes), _title(axes)
        views = [(axis.get_scale(), tuple(axis.get_view_interval())) for axis in _axis_pair(axes)]
        if earlier:
            axes.set_autoscale_on(True)
        _remove_legends(axes)
        users_legend, colours = (
            axes.get_legend(),
            palette.Palette(axes, [e.colours for e in earlier]),
        )
        axes.set_title(title)
        with palette.using(colours):
            self.keys = list(draw(axes))
        self.colours, self.source = colours.given, source
        self.parts = [part for part in _title(axes).split(", ") if part]
        # A title that we did not write is the user's, and stays.
        self.users_title = "" if earlier and before == earlier[-1].written else before
        self.written = ""
        self.series = None if axes.get_legend() is users_legend else axes.get_legend()
        if self.series:
            self.series.set_gid(_OURS)
        for axis, (scale, (low, high)) in zip(
            _axis_pair(axes), views if earlier else [], strict=False
        ):
            if axis.get_scale() == scale:
                axes.autoscale_view()
                axis.set_view_interval(low, high)  # which only widens it
        axes.add_artist(self)


def _axis_pair(axes: Axes) -> tuple[Axis, ...]:
    return axes.xaxis, axes.yaxis


def _title(axes: Axes) -> str:
    return axes.get_title(matplotlib.rcParams["axes.titlelocation"])


def _remove_legends(axes: Axes) -> None:
    for legend in [*axes.artists, axes.get_legend()]:
        if isinstance(legend, Legend) and legend.get_gid() == _OURS:
            legend.remove()


def on(axes: Axes) -> list[Layer]:
    return [artist for artist in axes.artists if isinstance(artist, Layer)]


def _shared(layers: Sequence[Layer]) -> list[str]:
    return [part for part in layers[0].parts if all(part in layer.parts for layer in layers)]


def _wrapped(parts: Iterable[str], letters: float) -> str:
    """Lines break between the parts, and markup takes no room."""
    lines: list[str] = []
    for part in parts:
        if lines and len(_MARKUP.sub("", f"{lines[-1]}, {part}")) <= letters:
            lines[-1] += f", {part}"
        else:
            lines.append(part)
    return ",\n".join(lines)


def _names(layers: Sequence[Layer]) -> list[str]:
    """What sets each apart: its title, its settings, or else its folder or its turn."""
    shared = _shared(layers)
    names = [[part for part in layer.parts if part not in shared] for layer in layers]
    sources = [layer.source for layer in layers if layer.source]
    if len(sources) == len(layers):
        groups = pd.concat([source.groups for source in sources], keys=range(len(sources)))
        turns = groups.index.get_level_values(0)
        labels = coordinates(groups.reset_index(drop=True))
        if "engine" in labels:  # each has a budget of its own
            labels = labels.drop(columns="max_steps", errors="ignore")
        for name, texts in labels.items():
            values = texts.groupby(turns).unique()
            for k, own in values.items() if texts.nunique() > 1 else []:
                names[k] += [panel_grouping.title([(name, own[0])])] * (len(own) == 1)
    found = [", ".join(filter(None, dict.fromkeys(parts))) for parts in names]
    for spare in ([style.literal(s.name) for s in sources], [f"({k + 1})" for k in range(99)]):
        if len(set(found)) < len(layers) <= len(set(spare)):
            found = [f"{name} {more}".strip() for name, more in zip(found, spare, strict=False)]
    return [_wrapped(name.split(", "), 28) for name in found]


def _merge_series(axes: Axes, layers: Sequence[Layer]) -> None:
    """One legend, with each call's entries under its name."""
    titles = {layer.series.get_title().get_text() for layer in layers if layer.series}
    handles: list[style.Key] = []
    for layer, name in zip(layers, _names(layers), strict=True):
        if layer.series:
            own = layer.series.get_title().get_text() * (len(titles) > 1)
            handles.append(style.key("; ".join(filter(None, [name, own])), ls="none"))
            texts = layer.series.get_texts()
            for handle, text in zip(layer.series.legend_handles, texts, strict=True):
                assert handle is not None
                handle.set_label(text.get_text())
                handles.append(handle)
        elif layer.colours and name:
            handles.append(style.key(name, color=layer.colours[0]))
    if handles:
        panel_grouping.beside(axes, handles, titles.pop() if len(titles) == 1 else "").set_gid(
            _OURS
        )


def _below_page(page: style.Page, keys: Sequence[style.Key]) -> None:
    widths = [style.in_ems(0.55 + 0.055 * len(str(key.get_label()))) for key in keys]
    columns = len(keys)  # as many as fit. They fill from the top, one after another
    while columns > 1 and sum(map(max, np.array_split(widths, columns))) > page.get_figwidth():
        columns -= 1
    if not (earlier := [legend for legend in page.legends if legend.get_gid() == _OURS]):
        page.set_figheight(page.get_figheight() + style.in_ems(0.16) * -(-len(keys) // columns))
    for legend in earlier:
        legend.remove()
    page.legend(handles=keys, loc="outside lower center", ncols=columns).set_gid(_OURS)


def _below_axes(axes: Axes, keys: Sequence[style.Key], title: str) -> None:
    """The legend of the series stays the one that `get_legend` gives."""
    labels = [str(key.get_label()) for key in keys]
    place: style.Look = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2), "title": title}
    if axes.get_legend():
        axes.add_artist(Legend(axes, keys, labels, **place)).set(gid=_OURS, clip_on=False)
    else:
        axes.legend(keys, labels, **place).set_gid(_OURS)


def caption(cells: Sequence[Axes], remark: str = "") -> None:
    """Title the panels, say once what they share, and explain each kind of mark once."""
    page = cells[0].figure if isinstance(cells[0].figure, style.Page) else None
    cells = [axes for axes in page.axes if on(axes)] if page else cells
    layers = [layer for axes in cells for layer in on(axes)]
    shared = _shared(layers) if len(cells) > 1 else []
    for axes in cells:
        own = on(axes)
        own[-1].written = _wrapped((p for p in _shared(own) if p not in shared), _LETTERS)
        axes.set_title(own[-1].users_title or own[-1].written)
        if len(own) > 1:
            _merge_series(axes, own)
    keys = [key for layer in layers for key in layer.keys if _in_view(key)]
    keys += [style.key(remark, ls="none")] * bool(remark)
    keys = list({key.get_label(): key for key in keys}.values())
    if page and (shared or page.get_suptitle()):
        page.suptitle(_wrapped(shared, 14 * page.get_figwidth() / style.in_ems(1)), size="medium")
    if page and keys:
        _below_page(page, keys)
    elif not page and (keys or shared):
        _below_axes(cells[-1], keys, _wrapped(shared, _LETTERS))
