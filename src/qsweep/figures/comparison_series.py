"""Dealing a comparison's rows into colours, marks and panels, so that no line mixes unlike runs."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from qsweep.analysis.varied_settings import shown
from qsweep.figures import panel_grouping, style
from qsweep.figures.long_table import SIZES, STUDY, TIME, Joined


class Split(NamedTuple):
    """Columns whose values part the rows, and each row's place among these parts."""

    names: list[str]
    places: pd.Series
    texts: list[tuple[str, ...]]  # of each part

    def label(self, place: int, bare: bool = False) -> str:
        """If `bare`, a lone column's value goes without its name."""
        pairs = dict(zip(self.names, self.texts[place], strict=True))
        if bare and len(pairs) == 1:
            return style.literal(*pairs.values())
        study = style.literal(pairs.pop(STUDY, ""))
        return ", ".join(filter(None, [study, panel_grouping.title(pairs.items())]))


class Dealer:
    def __init__(self, rows: pd.DataFrame, tables: Joined, x: str, named: Sequence[str]) -> None:
        """`rows` are from `tables`. `named` are the columns that the user named."""
        self._rows, self._x, self._settings = rows, x, tables.settings
        self._labels = rows[[STUDY, "group"]].merge(tables.labels, how="left").drop(columns="group")
        if "n" in rows and x not in SIZES:
            sizes = [name for name in named if name in SIZES]
            size = min(sizes or SIZES, key=lambda name: rows[name].nunique())
            self._labels[size] = self._texts(size)

    def by_time_too(self) -> None:
        self._labels[TIME] = self._texts(TIME)

    def _texts(self, name: str) -> pd.Series:
        if name in self._labels:
            return self._labels[name]
        distinct = self._rows[[name]].drop_duplicates()
        texts = distinct.assign(_text=shown(distinct, name))
        return self._rows[[name]].merge(texts, how="left")["_text"]

    def _split(self, names: list[str]) -> Split:
        """In the order of the values, or of the studies."""
        if not names:
            return Split([], pd.Series(0, self._rows.index), [()])
        order = self._rows[names].assign(**{STUDY: pd.factorize(self._rows[STUDY])[0]})
        texts = pd.DataFrame({name: self._texts(name) for name in names})
        parts = texts.loc[order.sort_values(names).index].drop_duplicates()
        places = texts.merge(parts.assign(_place=range(len(parts))), how="left")["_place"]
        return Split(names, places, list(parts.itertuples(index=False, name=None)))

    def _unasked(self, asked: list[str]) -> list[str]:
        """What else varies. A setting that follows from the others and from x does not count, such
        as a decay that is tuned for each width."""
        rows, x = self._rows, self._x
        found = [STUDY] * (rows[STUDY].nunique() > 1 and STUDY not in [*asked, x])
        known = [self._labels[STUDY], *map(self._texts, asked)]
        curves = x in SIZES and rows.groupby([STUDY, "group"])["n"].nunique().max() > 1
        if x in [*self._settings, *SIZES] and not curves:
            known.append(self._texts(x))
        for name in sorted(self._labels, key=lambda name: name in ("d", "m_star", *SIZES, TIME)):
            if name != x and self._labels[name].groupby(known).nunique().max() > 1:
                found.append(name)
                known.append(self._labels[name])
        return found

    def _is_common(self, name: str) -> bool:
        """Whether every study has the same values of it, so that panels would not part them."""
        return self._labels[name].groupby(self._labels[STUDY]).agg(frozenset).nunique() == 1

    def deal(
        self, hue: str | None, col: str | None, one_axes: bool, averaged: bool
    ) -> tuple[Split, Split, Split]:
        """Colours, marks and panels. What varies unasked takes the first of these that is free."""
        rest = self._unasked([name for name in (hue, col) if name])
        own = [name for name in rest if not self._is_common(name)]
        colours = [hue] if hue else own or rest[:1]
        rest = [name for name in rest if name not in colours and (averaged or name == STUDY)]
        marks = [name for name in rest if one_axes or name in own]
        apart = [*filter(None, [col]), *(name for name in rest if name not in marks)]
        return self._split(colours), self._split(marks), self._split(apart)

    def title(self, *splits: Split) -> str:
        """What all rows share."""
        said = {self._x, STUDY, *(name for split in splits for name in split.names)}
        labels = self._labels.drop(columns=list(said), errors="ignore")
        return panel_grouping.title(labels.iloc[0][labels.nunique() == 1].items())
