"""The assignment of colours, markers and panels to the rows that `qsweep.plot.compare` draws.

Rows are divided so that no line mixes runs with different settings.
"""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from qsweep.analysis.varied_settings import shown
from qsweep.figures import panel_grouping, style
from qsweep.figures.long_table import SIZES, STUDY, TIME, JoinedTable


class Split(NamedTuple):
    """A division of a table's rows into parts, by the values of some columns.

    Each part gets one colour, one marker or one panel.

    Attributes:
        names: The columns whose values divide the rows.
        places: For each row, the index of its part.
        texts: For each part, the values of those columns as text.
    """

    names: list[str]
    places: pd.Series
    texts: list[tuple[str, ...]]

    def label(self, place: int, bare: bool = False) -> str:
        """Return the legend text of the part with index `place`, such as "d = 8, m = 2".

        If `bare` and only one column divides the rows, the text is that column's value alone.
        """
        pairs = dict(zip(self.names, self.texts[place], strict=True))
        if bare and len(pairs) == 1:
            return style.literal(*pairs.values())
        study = style.literal(pairs.pop(STUDY, ""))
        return ", ".join(filter(None, [study, panel_grouping.title(pairs.items())]))


class SeriesAssigner:
    """Decides which columns of a comparison get the colours, the markers and the panels."""

    def __init__(
        self, rows: pd.DataFrame, tables: JoinedTable, x: str, named: Sequence[str]
    ) -> None:
        """Prepare the text of each setting, for every row that will be drawn.

        Args:
            rows: The rows to draw, as `tables` returned them.
            tables: The joined tables of the studies.
            x: The column on the horizontal axis.
            named: The columns that the user named as `hue`, as `col` or in the selection.
        """
        self._rows, self._x, self._settings = rows, x, tables.settings
        self._labels = rows[[STUDY, "group"]].merge(tables.labels, how="left").drop(columns="group")
        if "n" in rows and x not in SIZES:
            sizes = [name for name in named if name in SIZES]
            size = min(sizes or SIZES, key=lambda name: rows[name].nunique())
            self._labels[size] = self._texts(size)

    def by_time_too(self) -> None:
        """Treat time as one more setting, so that rows at different times are never averaged."""
        self._labels[TIME] = self._texts(TIME)

    def _texts(self, name: str) -> pd.Series:
        """Return each row's value of the column `name`, as the text that a figure shows."""
        if name in self._labels:
            return self._labels[name]
        distinct = self._rows[[name]].drop_duplicates()
        texts = distinct.assign(_text=shown(distinct, name))
        return self._rows[[name]].merge(texts, how="left")["_text"]

    def _split(self, names: list[str]) -> Split:
        """Divide the rows into parts by their values in the columns `names`.

        The parts are sorted by value, except that studies keep the order in which they were given.
        """
        if not names:
            return Split([], pd.Series(0, self._rows.index), [()])
        order = self._rows[names].assign(**{STUDY: pd.factorize(self._rows[STUDY])[0]})
        texts = pd.DataFrame({name: self._texts(name) for name in names})
        parts = texts.loc[order.sort_values(names).index].drop_duplicates()
        places = texts.merge(parts.assign(_place=range(len(parts))), how="left")["_place"]
        return Split(names, places, list(parts.itertuples(index=False, name=None)))

    def _other_varying(self, asked: list[str]) -> list[str]:
        """Return the columns, other than x and those in `asked`, that vary among the rows.

        A setting that is determined by x and the other columns does not count, for example a weight
        decay that is tuned for each width.
        """
        rows, x = self._rows, self._x
        varying = [STUDY] * (rows[STUDY].nunique() > 1 and STUDY not in [*asked, x])
        known = [self._labels[STUDY], *map(self._texts, asked)]
        curves = x in SIZES and rows.groupby([STUDY, "group"])["n"].nunique().max() > 1
        if x in [*self._settings, *SIZES] and not curves:
            known.append(self._texts(x))
        for name in sorted(self._labels, key=lambda name: name in ("d", "m_star", *SIZES, TIME)):
            if name != x and self._labels[name].groupby(known).nunique().max() > 1:
                varying.append(name)
                known.append(self._labels[name])
        return varying

    def _is_common(self, name: str) -> bool:
        """Return whether the column `name` takes the same set of values in every study.

        Only then would a panel for each value show all of the studies together.
        """
        return self._labels[name].groupby(self._labels[STUDY]).agg(frozenset).nunique() == 1

    def assign(
        self, hue: str | None, col: str | None, one_axes: bool, averaged: bool
    ) -> tuple[Split, Split, Split]:
        """Return three divisions of the rows: by colour, by marker and by panel.

        A column that varies but that the user did not name takes the colours if they are free.
        Otherwise it gets panels, or markers if there is only one axes or its values differ between
        the studies.

        Args:
            hue: The column that the user chose for the colours, if any.
            col: The column that the user chose for the panels, if any.
            one_axes: Whether the user passed a single axes to draw on.
            averaged: Whether seeds are averaged. If not, every row is a point of its own, and
                unnamed settings need no markers or panels.
        """
        rest = self._other_varying([name for name in (hue, col) if name])
        study_specific = [name for name in rest if not self._is_common(name)]
        colours = [hue] if hue else study_specific or rest[:1]
        rest = [name for name in rest if name not in colours and (averaged or name == STUDY)]
        marks = [name for name in rest if one_axes or name in study_specific]
        panel_columns = [*filter(None, [col]), *(name for name in rest if name not in marks)]
        return self._split(colours), self._split(marks), self._split(panel_columns)

    def title(self, *splits: Split) -> str:
        """Return a title that lists the settings that all rows share and no `splits` display."""
        displayed = {self._x, STUDY, *(name for split in splits for name in split.names)}
        labels = self._labels.drop(columns=list(displayed), errors="ignore")
        return panel_grouping.title(labels.iloc[0][labels.nunique() == 1].items())
