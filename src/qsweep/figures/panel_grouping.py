"""The division of a study's groups into panels, and the panels' titles and axis labels.

A group is the set of runs that share every setting but the sample size and the seed. The groups in
one panel differ in a single setting.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.legend import Legend

from qsweep._util.array_types import Array
from qsweep.analysis.varied_settings import coordinates, is_determined, show
from qsweep.engines.settings import Training
from qsweep.figures import palette, style
from qsweep.store.run_identity import DECLARED

# Axis labels, by column.
_AXES = {"m_star": "teacher width, $m^*$", "d": "input dimension, $d$", "m": "student width, $m$"}
_AXES |= {"n": "samples, $n$", "n_over_d2": "samples, $n/d^2$"}
_AXES["alpha"] = r"samples per dimension, $\alpha = n/d$"
# The symbols that titles and legends use, by column.
_SYMBOLS = {
    **{"d": "$d$", "m_star": "$m^*$", "m": "$m$", "n": "$n$", "n_over_d2": "$n/d^2$"},
    **{"alpha": r"$\alpha$", "kappa_star": r"$\kappa^*$", "kappa": r"$\kappa$"},
    "delta": r"$\Delta$",
}
# A title with more settings than this omits those at their defaults. A heuristic for its length.
_MOST_SETTINGS = 5
# Each setting's default value, as the text that a title would show.
_DEFAULTS = {
    name: show(field.default) for name, field in DECLARED.items() if not field.is_required()
}
_DEFAULTS["max_steps"] = show(Training().budget(1))


class Panel(NamedTuple):
    """The groups of runs that one panel of a figure shows, which differ in a single setting.

    Attributes:
        title: The settings that the groups share, as text.
        variable: The setting in which the groups differ, or None if the panel has no such setting.
        groups: The groups' rows of the `thresholds` table, in order. An added column `label` holds
            each group's value of `variable` as text.
    """

    title: str
    variable: str | None
    groups: pd.DataFrame

    @property
    def topic(self) -> str:
        """Words that name the varying setting, to tell the panel from others of the same title."""
        return f"by {name(self.variable)}" if self.variable else ""

    def series(self, cells: pd.DataFrame) -> Iterator[tuple[Any, pd.DataFrame, style.Look]]:
        """Yield, for each group: its row, its rows of `cells`, and its colour and marker."""
        colours = (palette.contrasting if self.variable == "name" else palette.ordered)(
            len(self.groups)
        )
        for k, group in enumerate(self.groups.itertuples()):
            look = {"color": colours[k], "marker": style.MARKERS[k % len(style.MARKERS)]}
            yield group, cells[cells["group"] == group.group], look

    def thinned(self, most: int) -> list["Panel"]:
        """Split the panel into panels of at most `most` groups each.

        Neighbouring groups, whose curves lie close together, go into different panels. The title of
        each then lists its groups.
        """
        count = -(-len(self.groups) // most)
        parts = [self._replace(groups=self.groups.iloc[k::count]) for k in range(count)]
        return [part._listing_groups() for part in parts] if count > 1 else parts

    def _listing_groups(self) -> "Panel":
        """Return the panel with its groups' values of the varying setting added to its title."""
        variable = str(self.variable)
        values = self.groups["label" if "label" in self.groups else variable]
        listed = f"{name(variable)} = {', '.join(map(str, values))}".replace(" ", "\xa0")
        return self._replace(title=", ".join(filter(None, [self.title, listed])))

    def recovers(self, cells: pd.DataFrame) -> pd.Series:
        """Return, for each group, whether any of its runs in `cells` recovers the teacher."""
        return self.groups["group"].isin(cells.loc[cells["recovered"] > 0, "group"])

    def legend(self, axes: Axes, handles: Sequence[style.Key], title: str = "") -> None:
        """Put a legend of the panel's series, with the entries `handles`, beside the axes.

        Its title is `title`, or else the name of the varying setting. With neither, or with no
        entries, no legend is drawn.
        """
        if handles and (title or self.variable):
            legend_beside(axes, handles, title or name(str(self.variable)))

    def name_columns(self, axes: Axes, places: Array | None = None) -> None:
        """Label the horizontal axis with the name of the setting that varies in the panel.

        If `places` gives the groups' positions, each gets a tick with the group's value.
        """
        labels, variable = self.groups["label"], str(self.variable)
        if places is not None:
            axes.set_xticks(places, labels)
            if labels.str.len().sum() > 36:
                axes.set_xticklabels(labels, rotation=35, ha="right")
        axes.set_xlabel(axis_name(variable))


def legend_beside(axes: Axes, handles: Sequence[style.Key], title: str) -> Legend:
    """Add a legend with the entries `handles` to the right of the axes, and return the legend."""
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
    """Return a setting's name for titles and legends: its symbol if it has one, else its key."""
    return _SYMBOLS.get(variable, style.literal(variable))


def axis_name(variable: str) -> str:
    """Return the axis label for a setting, such as "input dimension, $d$"."""
    return _AXES.get(variable, name(variable))


def title(settings: Iterable[tuple[str, object]]) -> str:
    """Return a panel's title, such as "$d$ = 8, $m$ = 2", from pairs of a setting and its value.

    Settings with the value "none" are left out, and a long title also leaves out those at their
    defaults. An entry's name stands by itself. Spaces within a setting are non-breaking, so lines
    break only between settings.
    """
    listed = [(key, value) for key, value in settings if value != "none" or key == "name"]
    if len(listed) > _MOST_SETTINGS:
        listed = [(key, value) for key, value in listed if value != _DEFAULTS.get(key)]
    parts = (f"{name(key)} = " * (key != "name") + style.literal(value) for key, value in listed)
    return ", ".join(part.replace(" ", "\xa0") for part in parts)


def split_into_panels(
    groups: pd.DataFrame, first: str = "", labels: pd.DataFrame | None = None
) -> list[Panel]:
    """Divide the groups into panels, in each of which only one setting varies.

    Every group appears in at least one panel. The varying setting is the entry's name, then
    `first`, then each other swept setting, then m*, then d. A panel is made only if it shows a
    group that no earlier panel shows. Any group that is left over gets a panel of its own.

    Args:
        groups: Rows of the `thresholds` table.
        first: The setting to try first as the one that varies within a panel.
        labels: The settings that tell the groups apart, as text, with the index of `groups`. By
            default they are found from `groups`.
    """
    if groups.empty:
        return []
    labels = coordinates(groups) if labels is None else labels
    swept = [column for column in labels if column not in ("d", "m_star")]
    order = [*["name"] * ("name" in labels), first, *swept, "m_star", "d"]
    panels: list[Panel] = []
    shown: set[int] = set()
    for variable in [*(column for column in order if column in labels), None]:
        others = [column for column in labels if column != variable]
        if variable == "name":  # entries share a panel even if each has its own d or m*
            others = [
                column
                for column in others
                if labels[column].nunique() == 1
                or not is_determined(labels[column], [labels["name"]])
            ]
        for values, rows in labels.groupby(others, sort=False) if others else [((), labels)]:
            if (len(rows) > 1 or variable is None) and not shown.issuperset(rows.index):
                shown.update(rows.index)
                label = rows[variable].map(style.literal) if variable else ""
                members = groups.loc[rows.index].assign(label=label)
                panels.append(Panel(title(zip(others, values, strict=True)), variable, members))
    return panels
