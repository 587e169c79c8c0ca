"""Reading a table of convergence times from a user's file.

The file holds delimited text, a workbook or Parquet, and may be compressed.
"""

import bz2
import contextlib
import csv
import gzip
import lzma
import re
import tarfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from qsweep._util.errors import QsweepError
from qsweep._util.text_encoding import decode
from qsweep.table_import import sheet_splitting, value_parsing
from qsweep.table_import.column_roles import LABEL, STUDY, Roles
from qsweep.table_import.data_rows import HEADER_WITHIN, data_cells, find_header, log_note

MAX_BYTES = 2**30  # the largest table that is read, after decompression
_STREAMS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path, compression="zstd"),
}
_Member = TypeVar("_Member")


def _only(members: list[_Member]) -> _Member:
    """Return the single member of an archive, or raise an error if it has none or several."""
    if len(members) != 1:
        raise ValueError(f"an archive must hold one file, and this one has {len(members)}")
    return members[0]


def _open(path: Path, stack: contextlib.ExitStack) -> Any:
    """Open a file for reading bytes, decompressing it according to its name's suffix.

    An archive that has to stay open meanwhile is entered into `stack`.
    """
    suffix = path.suffix.lower()
    if path.name.lower().endswith((".tar", ".tar.gz", ".tar.bz2", ".tar.xz")):
        tar = stack.enter_context(tarfile.open(path))  # noqa: SIM115
        return tar.extractfile(_only([member for member in tar if member.isfile()]))
    if suffix == ".zip":
        archive = stack.enter_context(zipfile.ZipFile(path))
        return archive.open(_only([member for member in archive.infolist() if not member.is_dir()]))
    return _STREAMS[suffix](path) if suffix in _STREAMS else path.open("rb")


def read_bytes(path: Path) -> bytes:
    """Return a file's bytes, decompressed if its suffix names a compression or an archive."""
    try:
        with contextlib.ExitStack() as stack, _open(path, stack) as file:
            data: bytes = file.read(MAX_BYTES + 1)
    except Exception as error:  # each kind of compression has errors of its own
        raise QsweepError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
    if len(data) > MAX_BYTES:
        raise QsweepError(f"{path} holds more than a table may ({MAX_BYTES >> 30} GB)")
    return data


def _from_parquet(data: bytes, roles: Roles) -> pd.DataFrame:
    """Return a Parquet file's wanted columns, named by role, with rows numbered from 1."""
    file = pq.ParquetFile(pa.BufferReader(data))
    header = file.schema_arrow.names
    positions = roles.locate(header)
    if positions is None:
        raise roles.missing(header)
    stored = file.read(sorted({header[k] for k in positions.values()}))
    columns = {
        r: stored[header[k]].to_pandas(integer_object_nulls=True) for r, k in positions.items()
    }
    return pd.DataFrame(columns).set_axis(range(1, len(stored) + 1))


def _from_workbook(data: bytes, roles: Roles, name: str | None) -> pd.DataFrame:
    """Return the data cells of a workbook's table, with a column for each role.

    The table is on the sheet `name` or, if that is None, on the only sheet that has the header.
    """
    sheets = dict(sheet_splitting.workbook(data))
    if name is not None and name not in sheets:
        raise QsweepError(f"there is no sheet {name!r}; the sheets are {', '.join(sheets)}")
    sheets = sheets if name is None else {name: sheets[name]}
    headers = {key: line for key in sheets if (line := find_header(sheets[key], roles))}
    if not headers:
        raise roles.missing(
            [c for sheet in sheets.values() for c in sheet.cells[:1].to_numpy().flat]
        )
    if len(headers) > 1:
        raise QsweepError(f"the sheets {', '.join(headers)} each hold a table; give --sheet")
    ((key, line),) = headers.items()
    table = data_cells(sheets[key], line, roles)
    # Calamine reads an error such as #REF! as an empty cell, so empty cells get a note.
    blank = sheets[key].lengths.loc[line:].index.difference(sheets[key].cells.index)
    log_note(blank, "rows that are empty or hold only errors are skipped")
    no_time = table.index[table["time"] == ""]
    log_note(no_time, "a time that is empty or an error counts as never recovered")
    for role in [role for role in table if role.startswith(LABEL) or role == "group"]:
        for k in table.index[table[role] == ""]:
            raise QsweepError(
                f"line {k}: {role.removeprefix(LABEL)} is empty; if cells are merged, give each "
                "row its own label"
            )
    return table


def _find_delimiter(lines: list[str], roles: Roles) -> tuple[str, list[str], int]:
    """Return the delimiter that splits a line into the wanted column names.

    Also return the cells of that header and its line number. A comment that names the columns is
    the header only if no other line names them.
    """
    widest: list[str] = []
    for delimiter in sheet_splitting.DELIMITERS:
        top = (line + "\n" for line in lines[:HEADER_WITHIN])
        reader = csv.reader(top, delimiter=delimiter, skipinitialspace=delimiter != " ")
        rows = []
        with contextlib.suppress(csv.Error):  # a wrong delimiter can make a cell too long
            for row in reader:
                rows.append((row, reader.line_num))
        if headers := [(row, line) for row, line in rows if roles.locate(row)]:
            return delimiter, *min(headers, key=lambda header: header[0][0].startswith("#"))
        if delimiter != " " or len(widest) < 2:
            widest = max([widest, *(row for row, _ in rows)], key=len)
    if widest and widest[-1].endswith("\n"):  # the cell runs to the end of the text
        raise QsweepError("a quote in or above the header is never closed")
    raise roles.missing(widest)


def _is_single_spaced(header: list[str], lines: list[str]) -> bool:
    """Return whether each single space in the lines below `header` separates two cells.

    That is how pandas writes with `sep=" "`, and two spaces then enclose an empty cell.
    """
    unquoted = re.sub(r'"[^"]*"', "_", "\n".join(lines))
    rows = [line.split(" ") for line in unquoted.split("\n") if line.strip()]
    same_width = all(len(row) == len(header) for row in rows)
    return same_width and all(header[1:]) and any(row[-1] for row in rows)


def _from_text(text: str, roles: Roles) -> tuple[pd.DataFrame, str]:
    """Return the data cells of a text table, with a column for each role, and its delimiter."""
    lines = text.split("\n")
    delimiter, header, header_end = _find_delimiter(lines, roles)
    aligned = delimiter == " " and not _is_single_spaced(header, lines[header_end:])
    sheet = sheet_splitting.split(lines, delimiter, aligned)
    if not (line := find_header(sheet, roles)):
        raise roles.missing(header)
    return data_cells(sheet, line, roles), delimiter


def read_times(
    path: Path,
    *,
    names: Mapping[str, str],
    by: Sequence[str] = (),
    decimal: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a table of convergence times, and return it with a column for each role that it has.

    A column n is replaced by alpha = n/d. The index holds each row's line number in the file.

    Args:
        path: A text file, a workbook or a Parquet file, which may be compressed.
        names: The file's column name for each role, such as "time", that it names differently.
        by: Further columns to read, whose values label groups that are fitted separately.
        decimal: The decimal mark, "." or ",". If None, it is inferred from the cells.
        sheet: The name of a workbook's sheet. If None, the one sheet that holds a table is read.
    """
    data, roles, delimiter = read_bytes(path), Roles(names, by), None
    try:
        if sheet is not None and not sheet_splitting.is_workbook(data):
            raise QsweepError("--sheet is for a workbook, and this file is not one")
        if data.startswith(b"PAR1"):
            table = _from_parquet(data, roles)
        elif sheet_splitting.is_workbook(data):
            table = _from_workbook(data, roles, sheet)
        else:
            table, delimiter = _from_text(decode(data, "the file"), roles)
        if table.empty:
            raise QsweepError("the table has a header but no rows")
        table = value_parsing.with_numbers(table, delimiter, decimal)
    except (QsweepError, pa.ArrowException, OSError) as error:
        raise QsweepError(f"{path}: {error}") from None
    if "n" in table:
        table["alpha"] = table.pop("n") / table["d"]
    for role in table:
        if role == "seed":
            table[role] = value_parsing.seeds(table[role])
        elif role == "group" or role.startswith(LABEL):
            table[role] = value_parsing.labels(table[role])
        elif role.startswith(STUDY):
            table[role] = value_parsing.as_text(table[role])
    return table
