"""Titles and legends of figures, including those of axes that several plotting calls share.

Each call leaves a `Layer` on the axes that it draws on. `caption` builds the titles and legends
from all layers, so that a second call on the same axes extends the legend of the first.
"""

import functools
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
from matplotlib.text import Text
from matplotlib.typing import ColorType

from qsweep.analysis.varied_settings import coordinates
from qsweep.figures import definitions, fitting, palette, panel_grouping, style
from qsweep.figures.fitting import OURS

# Mathematical markup that takes no room. A command such as \alpha keeps one letter, for its symbol.
_MARKUP = re.compile(r"[$^]|\\[a-zA-Z]+(?=[a-z])")
_LETTERS = 46  # the most characters in one line of a panel's title, a heuristic for its width


class Source(NamedTuple):
    """The data behind one plotting call, by which a shared legend tells the calls apart.

    Attributes:
        name: The name of the study, or the names of the studies, that the call drew.
        groups: The rows of the `thresholds` table that the call drew.
    """

    name: str
    groups: pd.DataFrame


def _in_view(key: style.Key) -> bool:
    """Return whether a legend entry stands for something visible within its axes' limits.

    The answer is False only for a plotted line that lies wholly outside those limits.
    """
    if not isinstance(key, Line2D) or key.axes is None:
        return True
    key.axes.autoscale_view()
    path = key.get_transform().transform_path(key.get_path())
    finite = np.isfinite(path.vertices).all(axis=1)
    return bool(finite.any() and path.intersects_bbox(key.axes.bbox.padded(1), filled=False))


class Layer(Artist):
    """The record of what one plotting call drew on one axes, kept there as an invisible artist.

    Later calls on the same axes find it, to pick new colours and to merge titles and legends.

    Attributes:
        keys: The legend entries that explain the call's kinds of mark.
        colours: The colours that the call gave to its series.
        source: The data that the call drew, if known.
        parts: The call's title, split into its settings.
        series: The legend that names the call's series, if it made one.
        users_title: The title that the user had given the axes, or "".
        written: The title that `caption` last composed for the axes.
    """

    colours: list[ColorType]
    written: str

    def __init__(
        self,
        axes: Axes,
        title: str,
        draw: Callable[[Axes], Sequence[style.Key]],
        source: Source | None,
    ) -> None:
        """Draw one panel by calling `draw(axes)`, and attach the record of it to the axes.

        `title` lists the panel's settings, and `source` identifies its data. Whatever earlier calls
        drew on the axes stays in view.
        """
        super().__init__()
        self.set(visible=False, in_layout=False)
        earlier, old_title = layers_on(axes), _title(axes)
        views = [(axis.get_scale(), tuple(axis.get_view_interval())) for axis in _axis_pair(axes)]
        if earlier:
            axes.set_autoscale_on(True)
        _remove_legends(axes)
        users_legend = axes.get_legend()
        colours = palette.Palette(axes, [layer.colours for layer in earlier])
        axes.set_title(title)
        with palette.using(colours):
            self.keys = list(draw(axes))
        self.colours, self.source = colours.given, source
        self.parts = [part for part in _title(axes).split(", ") if part]
        # A title that qsweep did not write is the user's, and is kept.
        is_ours = earlier and old_title.split() == earlier[-1].written.split()
        self.users_title = "" if is_ours else old_title
        self.written = ""
        self.series = None if axes.get_legend() is users_legend else axes.get_legend()
        if self.series:
            self.series.set_gid(OURS)
        for axis, (scale, (low, high)) in zip(
            _axis_pair(axes), views if earlier else [], strict=False
        ):
            if axis.get_scale() == scale:
                axes.autoscale_view()
                axis.set_view_interval(low, high)  # this only ever widens the view
        axes.add_artist(self)


def _axis_pair(axes: Axes) -> tuple[Axis, ...]:
    return axes.xaxis, axes.yaxis


def _title(axes: Axes) -> str:
    return axes.get_title(matplotlib.rcParams["axes.titlelocation"])


def _remove_legends(axes: Axes) -> None:
    """Remove the legends that qsweep put on the axes, and leave the user's own."""
    for legend in [*axes.artists, axes.get_legend()]:
        if isinstance(legend, Legend) and legend.get_gid() == OURS:
            legend.remove()


def layers_on(axes: Axes) -> list[Layer]:
    """Return the records of qsweep's plotting calls on the axes, oldest first."""
    return [artist for artist in axes.artists if isinstance(artist, Layer)]


def _shared(layers: Sequence[Layer]) -> list[str]:
    """Return the parts of a title, such as "d = 8", that all of the layers have in common."""
    return [part for part in layers[0].parts if all(part in layer.parts for layer in layers)]


def _wrapped(parts: Iterable[str], letters: float) -> str:
    """Join the parts of a title with commas, in lines of at most `letters` characters.

    Lines break only between parts, and mathematical markup does not count towards the length.
    """
    lines: list[str] = []
    for part in parts:
        if lines and len(_MARKUP.sub("", f"{lines[-1]}, {part}")) <= letters:
            lines[-1] += f", {part}"
        else:
            lines.append(part)
    return ",\n".join(lines)


def _names(layers: Sequence[Layer]) -> list[str]:
    """Return a legend heading for each layer, which tells it from the other layers on its axes.

    A heading lists the parts of the title and the settings in which the layer differs. If that
    leaves two headings equal, the study's name is added, and then the number of the call.
    """
    shared = _shared(layers)
    names = [[part for part in layer.parts if part not in shared] for layer in layers]
    sources = [layer.source for layer in layers if layer.source]
    if len(sources) == len(layers):
        groups = pd.concat([source.groups for source in sources], keys=range(len(sources)))
        layer_index = groups.index.get_level_values(0)
        labels = coordinates(groups.reset_index(drop=True))
        if "engine" in labels:  # each engine has its own default budget, which adds nothing
            labels = labels.drop(columns="max_steps", errors="ignore")
        for name, texts in labels.items():
            values = texts.groupby(layer_index).unique()
            for k, layer_values in values.items() if texts.nunique() > 1 else []:
                names[k] += [panel_grouping.title([(name, layer_values[0])])] * (
                    len(layer_values) == 1
                )
    joined = [", ".join(filter(None, dict.fromkeys(parts))) for parts in names]
    for suffixes in (
        [style.literal(origin.name) for origin in sources],
        [f"({k + 1})" for k in range(99)],
    ):
        if len(set(joined)) < len(layers) <= len(set(suffixes)):
            joined = [
                f"{name} {suffix}".strip() for name, suffix in zip(joined, suffixes, strict=False)
            ]
    return [_wrapped(name.split(", "), 28) for name in joined]


def _merge_series(axes: Axes, layers: Sequence[Layer]) -> None:
    """Give the axes one legend that lists the series of every layer, under a heading for each."""
    titles = {layer.series.get_title().get_text() for layer in layers if layer.series}
    handles: list[style.Key] = []
    for layer, name in zip(layers, _names(layers), strict=True):
        if layer.series:
            series_title = layer.series.get_title().get_text() * (len(titles) > 1)
            handles.append(style.key("; ".join(filter(None, [name, series_title])), ls="none"))
            texts = layer.series.get_texts()
            for handle, text in zip(layer.series.legend_handles, texts, strict=True):
                assert handle is not None
                handle.set_label(text.get_text())
                handles.append(handle)
        elif layer.colours and name:
            handles.append(style.key(name, color=layer.colours[0]))
    if handles:
        panel_grouping.legend_beside(
            axes, handles, titles.pop() if len(titles) == 1 else ""
        ).set_gid(OURS)


def _note(page: style.Page, keys: Sequence[style.Key], layers: Sequence[Layer]) -> str:
    """Return the definitions of the terms in a page's panels and in the legend entries `keys`."""
    texts = [page.get_suptitle(), *(str(key.get_label()) for key in keys)]
    texts += [text.get_text() for axes in page.axes for text in axes.findobj(Text)]
    groups = [
        layer.source.groups.filter(["threshold", "status", "success"])
        for layer in layers
        if layer.source
    ]
    return definitions.note(dict.fromkeys(texts), pd.concat(groups) if groups else None)


def caption(all_axes: Sequence[Axes], remark: str = "", leading: Sequence[str] = ()) -> None:
    """Write the titles and the legend of a figure whose panels have been drawn on `all_axes`.

    Settings that all panels share are written once, and each panel's title keeps the rest. One
    legend, below the panels, explains each kind of mark once. `remark` is an extra line in it.
    Entries whose labels begin with one of `leading` come first, in that order. On a page of
    qsweep's own, a note under the legend defines the page's symbols.
    """
    page = all_axes[0].figure if isinstance(all_axes[0].figure, style.Page) else None
    all_axes = [axes for axes in page.axes if layers_on(axes)] if page else all_axes
    layers = [layer for axes in all_axes for layer in layers_on(axes)]
    shared = _shared(layers) if len(all_axes) > 1 else []
    for axes in all_axes:
        axes_layers = layers_on(axes)
        axes_layers[-1].written = _wrapped(
            (part for part in _shared(axes_layers) if part not in shared), _LETTERS
        )
        axes.set_title(axes_layers[-1].users_title or axes_layers[-1].written)
        if len(axes_layers) > 1:
            _merge_series(axes, axes_layers)
    keys = [key for layer in layers for key in layer.keys if _in_view(key)]
    keys += [style.key(remark, ls="none")] * bool(remark)
    keys = list({key.get_label(): key for key in keys}.values())
    for start in reversed(leading):
        keys.sort(key=lambda key: not str(key.get_label()).startswith(start))
    if page and (shared or page.get_suptitle()):
        page.suptitle(_wrapped(shared, 14 * page.get_figwidth() / style.in_ems(1)), size="medium")
    if page:
        is_new, note = page.refit is None, _note(page, keys, layers)
        fitting.below_page(page, keys, note, grow=is_new)
        page.refit = functools.partial(fitting.below_page, page, keys, note)
    else:
        fitting.below_axes(all_axes[-1], keys, _wrapped(shared, _LETTERS))
