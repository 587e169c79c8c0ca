"""Splitting a text file or a workbook into sheets of cells, without interpreting the cells."""

import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qsweep._util.errors import QsweepError
from qsweep.table_import.value_parsing import is_number

# In the order in which they are tried on the header. Spaces are last, since titles have them too.
DELIMITERS = (",", ";", "\t", "|", " ")
# The number of columns that an Excel sheet can have.
MAX_COLUMNS = 16_384


class Sheet(NamedTuple):
    """The cells of one text file or one worksheet, indexed by line number from 1."""

    # The rows that are not blank. A cell is stripped text or, in a workbook, also a number or date.
    cells: pd.DataFrame
    # An upper bound on the number of cells in each row, blank rows included.
    lengths: pd.Series
    delimiter: str | None  # None in a workbook


def _without_blanks(cells: pd.DataFrame, lengths: Any, delimiter: str | None) -> Sheet:
    """Return a `Sheet` of these cells, without the rows in which every cell is empty."""
    filled = (cells.to_numpy() != "").any(axis=1)
    return Sheet(cells[filled], pd.Series(lengths, cells.index), delimiter)


def _strip(cell: object) -> object:
    return cell.strip() if isinstance(cell, str) else cell


def split(lines: list[str], delimiter: str, aligned: bool = False) -> Sheet:
    """Parse the lines of a delimited text into a `Sheet`, or raise an error for a stray quote.

    A quoted cell may span lines, and its row then has the number of its first line. With `aligned`,
    any run of whitespace outside quotes counts as one delimiter.
    """
    if aligned:
        lines = [re.sub(r"""\s+(?=(?:[^"]*"[^"]*")*[^"]*$)""", " ", x.strip()) for x in lines]
    counts = np.array([line.count(delimiter) for line in lines])
    if counts.max() >= MAX_COLUMNS:
        raise QsweepError(f"line {counts.argmax() + 1} has more than {MAX_COLUMNS:,} cells")
    width = max(counts.max(), 2 * int(np.median(counts))) + 1  # a row may span lines
    try:
        cells = pd.read_csv(
            io.StringIO("\n".join([delimiter * (width - 1), *lines, ""])),
            sep=delimiter,
            header=None,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=delimiter != " ",
            names=range(width),
        )[1:]
    except pd.errors.ParserError:
        unclosed = next((k for k, line in enumerate(lines, 1) if line.count('"') % 2), 1)
        raise QsweepError(f"line {unclosed} opens a quote that is never closed") from None
    texts, spans = cells.to_numpy(object), np.ones(len(cells), int)
    if len(cells) < len(lines):
        spans += np.frompyfunc(str.count, 2, 1)(texts, "\n").astype(int).sum(axis=1)
    starts = spans.cumsum() - spans
    lengths = np.add.reduceat(counts, starts) + 1
    for k in np.flatnonzero(spans > 1):
        if any(_hides_a_row(cell, int(lengths[k]), delimiter) for cell in texts[k]):
            raise QsweepError(
                f"line {starts[k] + 1} opens a quote that runs on over what looks like a row; "
                "close the quote, or put the note on one line"
            )
    stripped = pd.DataFrame(np.frompyfunc(str.strip, 1, 1)(texts), starts + 1, dtype=object)
    return _without_blanks(stripped, lengths, delimiter)


def _hides_a_row(cell: str, length: int, delimiter: str) -> bool:
    """Return whether a quoted cell of several lines seems to have swallowed a row of data.

    A note may span lines, but so does the text between two stray quotes. The cell is suspect if it
    holds a number, and at least half of the delimiters of its row, which has `length` cells.
    """
    parts = cell.replace("\n", delimiter).split(delimiter)
    wide = "\n" in cell and 2 * cell.count(delimiter) >= length - 1
    return wide and any(is_number(part.strip('"')) for part in parts)


def is_workbook(data: bytes) -> bool:
    """Return whether a file's bytes begin as a ZIP (.xlsx, .ods) or an OLE2 file (.xls) does."""
    return data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"))


def workbook(data: bytes) -> Iterator[tuple[str, Sheet]]:
    """Yield the name and cells of each sheet. A cell with an error, such as #REF!, is empty."""
    try:
        sheets = pd.read_excel(
            io.BytesIO(data), None, header=None, dtype=object, na_filter=False, engine="calamine"
        )
    except Exception as error:  # each file format has errors of its own
        raise QsweepError(f"this is not a workbook that can be read: {error}") from None
    for name, cells in sheets.items():
        cells = cells.apply(lambda c: pd.Series(map(_strip, c), c.index, object))
        yield name, _without_blanks(cells.set_axis(cells.index + 1), cells.shape[1], None)
