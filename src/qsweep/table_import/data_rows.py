"""Finding the table in a sheet: its header, and which of the other rows are data."""

import logging
import re
from collections.abc import Mapping, Sequence

import pandas as pd

from qsweep._util.errors import QsweepError
from qsweep.table_import.column_roles import NUMERIC, Roles
from qsweep.table_import.sheet_splitting import Sheet
from qsweep.table_import.value_parsing import is_number, parse_number

log = logging.getLogger("qsweep")

HEADER_WITHIN = 200  # the header must be among this many lines at the top of a sheet
# An error value such as #REF!, #DIV/0! or #N/A, in several languages.
_SPREADSHEET_ERROR = re.compile(r"#([A-ZÀ-Ý¡¿/0_ ]+[!?]|N/?[A-Z])")


def find_header(sheet: Sheet, roles: Roles) -> int | None:
    """Return the number of the first line that names the wanted columns, or None if none does.

    A comment line that names the columns is the header only if no other line names them.
    """
    top = sheet.cells.loc[:HEADER_WITHIN]
    candidates = [k for k, *row in top.itertuples(name=None) if roles.locate(row) is not None]
    return next(
        (k for k in candidates if not str(top.at[k, 0]).startswith("#")),
        next(iter(candidates), None),
    )


def log_note(lines: Sequence[int], what: str) -> None:
    """Log the warning `what` with the first few of these line numbers, if there are any."""
    if len(lines):
        listed = ", ".join(map(str, lines[:5])) + (" …" if len(lines) > 5 else "")
        log.warning("Note: %s, on line%s %s", what, "s" * (len(lines) > 1), listed)


def _like_data(rows: pd.DataFrame, positions: Mapping[str, int]) -> pd.Series:
    """Return, for each row, whether its numeric columns hold numbers, ignoring a leading #.

    `positions` maps each role to its column index. A time may also be missing or infinite.
    """

    def plausible(role: str, cell: object) -> bool:
        text = str(cell).lstrip("# ")
        return is_number(text) or (role == "time" and parse_number(text, ".") is not None)

    roles = [role for role in NUMERIC if role in positions]
    cells = rows[[positions[role] for role in roles]].to_numpy()
    return pd.Series([all(map(plausible, roles, row)) for row in cells], rows.index, bool)


def _comments(rows: pd.DataFrame, positions: Mapping[str, int]) -> pd.Index:
    """Return the line numbers of the rows that are comments, which start with #.

    A row that starts with a spreadsheet error such as #N/A is data. So is a row of numbers whose
    first cell is a label such as #1. A warning lists the comments that look like data, and a row
    that could be either raises an error.
    """
    first = rows[0].astype(str)
    marked = first[first.str.startswith("#")]
    unmarked = set(first.drop(marked.index))
    marked = marked.loc[[not _SPREADSHEET_ERROR.fullmatch(cell) for cell in marked]]
    if marked.empty:
        return marked.index
    shifted = rows.loc[marked.index[marked == "#"]].shift(-1, axis=1, fill_value="")
    data = marked[_like_data(rows.loc[marked.index], positions)]
    commented_out = {*shifted.index[_like_data(shifted, positions)], *data.index}
    if all(positions.get(role) != 0 for role in NUMERIC):
        without_hash = data.str.lstrip("# ")
        is_label = any(k == 0 and role != "seed" for role, k in positions.items())
        is_count = bool(unmarked) and all(map(str.isdecimal, unmarked)) and not is_label
        numbered = without_hash.str.isdecimal() & is_count
        labels = data[~(without_hash.isin(unmarked) | numbered)]
        ambiguous = labels[labels.str.startswith("# ") & bool(unmarked)]
        if len(ambiguous):
            raise QsweepError(
                f"line {ambiguous.index[0]}: {ambiguous.iloc[0]!r} could start a comment or a row; "
                "delete the line or its #"
            )
        log_note(labels.index if unmarked else [], "rows that start with # are read as data")
        marked, commented_out = marked.drop(labels.index), commented_out - set(labels.index)
    log_note(sorted(commented_out), "rows that are commented out are skipped")
    return marked.index


def _has_row_names(sheet: Sheet, rows: pd.DataFrame, width: int) -> bool:
    """Return whether each row starts with a row number for which the header has no cell.

    R writes tables so, and pandas prints them so. `width` is the number of cells in the header.
    """
    names = rows[0].astype(str)
    if rows.empty or not (names.str.isdecimal() & (sheet.lengths[rows.index] > width)).all():
        return False
    if width == rows.shape[1] or (rows[width] == "").all():  # only a delimiter at each line's end
        return False
    if sheet.delimiter == ",":  # where 2,5 could be one number
        return names.map(int).tolist() in ([*range(len(rows))], [*range(1, len(rows) + 1)])
    return sheet.delimiter is not None and bool(names.is_unique)


def data_cells(sheet: Sheet, line: int, roles: Roles) -> pd.DataFrame:
    """Return the data rows below the header on `line`, with a column for each role.

    Comments, repeated headers and row numbers are dropped. A row with too few or too many cells
    raises an error, and so does a row of data above the header.
    """
    header = sheet.cells.loc[line].tolist()
    above, rows = sheet.cells.loc[: line - 1], sheet.cells.loc[line + 1 :]
    rows = rows[(rows.to_numpy() != sheet.cells.loc[line].to_numpy()).any(axis=1)]
    width = min(int(sheet.lengths[line]), len(header))
    if sheet.delimiter == " " and header[0] == "#":  # as NumPy writes it
        header, width = header[1:], width - 1
    positions = roles.locate(header)
    assert positions is not None
    above = above.loc[[not str(cell).startswith("#") for cell in above[0]]]
    for early in above.index[_like_data(above, positions) & (above[positions["time"]] != "")]:
        raise QsweepError(f"line {early} looks like data, but the header is below it")

    rows = rows.drop(_comments(rows, positions))
    lengths = sheet.lengths[rows.index]
    if _has_row_names(sheet, rows, width):
        rows, lengths = rows.shift(-1, axis=1, fill_value=""), lengths - 1
    last = max(positions.values())
    # A row may lack only one wanted cell: a time at the end of its line, which is then empty.
    short = (lengths <= last) & ~((lengths == last) & (last == positions["time"]))
    if sheet.delimiter == " " and last < width - 1:  # any of the cells could be the missing one
        short |= lengths < width
    for k in rows.index[short | (rows.to_numpy()[:, width:] != "").any(axis=1)]:
        count = f"{lengths[k]} cell" + "s" * int(lengths[k] != 1)
        raise QsweepError(f"line {k} has {count}, but the header has {width}; mend or delete it")
    return pd.DataFrame({role: rows[k] for role, k in positions.items()}, dtype=object)
