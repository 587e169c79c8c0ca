"""Rows of values formatted as Markdown tables, in which users' text stays text."""

import re
from collections.abc import Iterable, Mapping, Sequence

from tabulate import tabulate


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table of `rows` under `header`, padded to line up as plain text too."""
    names, *cells = ([_escaped(cell) for cell in row] for row in [header, *rows])
    return tabulate(cells, names, tablefmt="github", disable_numparse=True)


def _escaped(cell: object) -> str:
    """Return a value as text for a Markdown table: on one line, and with each | escaped."""
    return " ".join(str(cell).splitlines()).replace("|", "\\|")


def as_plain_text(text: str) -> str:
    """Return a user's text with a backslash before each character that Markdown would act on."""
    return re.sub(r"[\\`*<\[$~]|&(?=\S)|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def filled(rows: Sequence[Mapping[str, str]]) -> str:
    """Return a Markdown table of `rows`, leaving out the columns that are empty in every row.

    Each row maps a column's heading to its text.
    """
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return markdown(header, ([row[name] for name in header] for row in rows))
