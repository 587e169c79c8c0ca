"""Dealing a study's groups into panels, in each of which one thing varies."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.legend import Legend

from qsweep._util.array_types import Array
from qsweep.analysis.varied_settings import coordinates, show
from qsweep.engines.settings import Training
from qsweep.figures import palette, style
from qsweep.store.identity import DECLARED

_AXES = {"m_star": "teacher width, $m^*$", "d": "input dimension, $d$", "m": "student width, $m$"}
_AXES |= {"n": "samples, $n$", "n_over_d2": "samples, $n/d^2$"}
_AXES["alpha"] = r"samples per dimension, $\alpha = n/d$"
_SYMBOLS = {
    **{"d": "$d$", "m_star": "$m^*$", "m": "$m$", "n": "$n$", "n_over_d2": "$n/d^2$"},
    **{"alpha": r"$\alpha$", "kappa_star": r"$\kappa^*$", "kappa": r"$\kappa$"},
    "delta": r"$\Delta$",
}
_MOST_SETTINGS = 5
_DEFAULTS = {
    name: show(field.default) for name, field in DECLARED.items() if not field.is_required()
}
_DEFAULTS["max_steps"] = show(Training().budget(1))


class Panel(NamedTuple):
    title: str
    variable: str | None  # None for a lone group
    groups: pd.DataFrame  # rows of `thresholds`, in order, with the variable's `label`

    def series(self, cells: pd.DataFrame) -> Iterator[tuple[Any, pd.DataFrame, style.Look]]:
        """Each group with its cells, and the colour and marker that stand for it."""
        colours = palette.ordered(len(self.groups))
        for k, group in enumerate(self.groups.itertuples()):
            look = {"color": colours[k], "marker": style.MARKERS[k % len(style.MARKERS)]}
            yield group, cells[cells["group"] == group.group], look

    def thinned(self, most: int) -> list["Panel"]:
        """Panels of at most `most` groups. Neighbours, whose curves lie close, are parted."""
        count = -(-len(self.groups) // most)
        return [self._replace(groups=self.groups.iloc[k::count]) for k in range(count)]

    def recovers(self, cells: pd.DataFrame) -> pd.Series:
        """Whether any run of each group does."""
        return self.groups["group"].isin(cells.loc[cells["recovered"] > 0, "group"])

    def legend(self, axes: Axes, handles: Sequence[style.Key], title: str = "") -> None:
        if handles and (title or self.variable):
            beside(axes, handles, title or name(str(self.variable)))

    def name_columns(self, axes: Axes, places: Array | None = None) -> None:
        """Put the variable on the horizontal axis, and each group's value at its place."""
        labels, variable = self.groups["label"], str(self.variable)
        if places is not None:
            axes.set_xticks(places, labels)
            if labels.str.len().sum() > 36:
                axes.set_xticklabels(labels, rotation=35, ha="right")
        axes.set_xlabel(axis_name(variable))


def beside(axes: Axes, handles: Sequence[style.Key], title: str) -> Legend:
    """Name a panel's series."""
    return axes.legend(
        handles,
        [str(handle.get_label()) for handle in handles],
        title=title,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=1 + len(handles) // 17,
        borderaxespad=0.2,
        handletextpad=0.4,
    )


def name(variable: str) -> str:
    return _SYMBOLS.get(variable, style.literal(variable))


def axis_name(variable: str) -> str:
    return _AXES.get(variable, name(variable))


def title(settings: Iterable[tuple[str, object]]) -> str:
    """Its only plain spaces follow the commas between settings, so lines break only there.

    A long one leaves out the defaults, as a config does.
    """
    said = [(key, value) for key, value in settings if value != "none"]
    if len(said) > _MOST_SETTINGS:
        said = [(key, value) for key, value in said if value != _DEFAULTS.get(key)]
    parts = (f"{name(key)} = {style.literal(value)}" for key, value in said)
    return ", ".join(part.replace(" ", "\xa0") for part in parts)


def deal(groups: pd.DataFrame, first: str = "", labels: pd.DataFrame | None = None) -> list[Panel]:
    """Panels that between them show every group: across each axis, then m*, then d.

    The variable `first` goes before all others. `labels` replaces the groups' own coordinates.
    """
    if groups.empty:
        return []
    labels = coordinates(groups) if labels is None else labels
    axes = [column for column in labels if column not in ("d", "m_star")]
    order = [first, *axes, "m_star", "d"]
    panels: list[Panel] = []
    shown: set[int] = set()
    for variable in [*(column for column in order if column in labels), None]:
        others = [column for column in labels if column != variable]
        for values, rows in labels.groupby(others, sort=False) if others else [((), labels)]:
            if (len(rows) > 1 or variable is None) and not shown.issuperset(rows.index):
                shown.update(rows.index)
                label = rows[variable].map(style.literal) if variable else ""
                members = groups.loc[rows.index].assign(label=label)
                panels.append(Panel(title(zip(others, values, strict=True)), variable, members))
    return panels
