"""Reading convergence times from someone else's table: CSV, TSV or Parquet."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from qsweep.errors import QsweepError
from qsweep.store.numbers import find_decimal_mark, parse_number
from qsweep.text import decode, read_bytes

NUMERIC = ("alpha", "n", "d", "m_star", "time")
_ALIASES = {"α": "alpha", "m*": "m_star", "mstar": "m_star"}
_DELIMITERS = (",", ";", "\t", "|", " ")
_HEADER_WITHIN = 200  # rows


def _plain(name: object) -> str:
    text = re.sub(r"[\s_-]+", "_", re.sub(r"[\u200b\ufeff]", "", str(name)).strip("# \t\xa0\"'"))
    return _ALIASES.get(text.casefold(), text.casefold())


class _Columns:
    """Which header each role is read from."""

    def __init__(self, names: Mapping[str, str], by: Sequence[str]) -> None:
        self.asked = {**names, **{name: name for name in by}}
        self.wanted = {role: role for role in (*NUMERIC, "seed", "group")} | self.asked

    def locate(self, header: Sequence[object]) -> dict[str, int] | None:
        """Positions by role, or None if this is not the header."""
        plain = [_plain(name) for name in header]
        found = {r: plain.index(_plain(n)) for r, n in self.wanted.items() if _plain(n) in plain}
        sized = "alpha" in found or {"n", "d"} <= found.keys()
        if not (sized and found.keys() >= {"time", *self.asked}):
            return None
        for position in found.values():
            if plain.count(plain[position]) > 1:
                raise QsweepError(f"two columns are named {str(header[position]).strip()!r}")
        if "alpha" in found and ("n" not in self.asked or "d" not in found):
            found.pop("n", None)
        else:
            found.pop("alpha", None)
        return found

    def missing(self, header: Sequence[object]) -> QsweepError:
        names = {role: repr(name) for role, name in self.wanted.items()}
        more = "".join(f", {names[r]}" for r in self.asked if r not in ("alpha", "n", "d", "time"))
        return QsweepError(
            f"no header has the columns {names['alpha']} (or {names['n']} and {names['d']}), "
            f"{names['time']}{more}; found {', '.join(map(str, header))[:200] or 'nothing'}. "
            "Name other columns with --alpha-column, --time-column and the like"
        )


def _rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, with their line numbers."""
    if delimiter == " ":
        text = "\n".join(" ".join(line.lstrip("#").split()) for line in text.split("\n"))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        return [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]
    except csv.Error as error:
        raise QsweepError(f"line {reader.line_num}: {error}") from None


def _split(text: str, columns: _Columns) -> tuple[pd.DataFrame, str]:
    """The wanted cells as text, indexed by line, and the delimiter."""
    head = "\n".join(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN])
    widest: list[str] = []
    for delimiter in _DELIMITERS:
        for start, (_, header) in enumerate(_rows(head, delimiter)):
            positions = columns.locate(header)
            if positions is not None:
                return _body(_rows(text, delimiter)[start + 1 :], header, positions), delimiter
            if len(header) > len(widest) and (delimiter != " " or len(widest) < 2):
                widest = header
    raise columns.missing(widest)


def _body(
    rows: list[tuple[int, list[str]]], header: list[str], positions: Mapping[str, int]
) -> pd.DataFrame:
    rows = [(line, row) for line, row in rows if row != header and not row[0].startswith("#")]
    # R writes its row names, 1, 2, 3 and so on, without a header cell.
    if all(len(r) == len(header) + 1 and r[0] == str(k) for k, (_, r) in enumerate(rows, 1)):
        rows = [(line, row[1:]) for line, row in rows]
    last = max(positions.values())
    for line, row in rows:
        # Only an empty time at the end of a line can be left out without doubt.
        short = len(row) <= last and not len(row) == last == positions["time"]
        if short or any(cell.strip() for cell in row[len(header) :]):
            raise QsweepError(f"line {line} has {len(row)} cells, but the header has {len(header)}")
    cells = {r: [[*row, ""][k].strip() for _, row in rows] for r, k in positions.items()}
    return pd.DataFrame(cells, index=[line for line, _ in rows], dtype=object)


def _convert(table: pd.DataFrame, delimiter: str, decimal: str | None) -> None:
    """Turn the numeric columns that are text into numbers."""
    textual = [r for r in NUMERIC if r in table and not pd.api.types.is_numeric_dtype(table[r])]
    texts = {role: table[role].fillna("").astype(str) for role in textual}
    cells = (cell for column in texts.values() for cell in column.items())
    mark = decimal or find_decimal_mark(cells, delimiter)
    for role, column in texts.items():
        values = [parse_number(text, mark) for text in column]
        if None in values:
            k = values.index(None)
            raise QsweepError(
                f"line {column.index[k]}: {role} is {column.iloc[k]!r}, which is not a number "
                f"with the decimal mark {mark!r}"
            )
        table[role] = np.array(values, dtype=float)


def _check(table: pd.DataFrame) -> None:
    if table.empty:
        raise QsweepError("the table has a header but no rows")
    for role in [role for role in NUMERIC if role in table]:
        values = table[role].to_numpy(dtype=float, na_value=np.nan)
        good, rule = (values > 0) & (values < 1e18), "a positive number"
        if role == "time":
            good, rule = ~(values < 0), "at least 0"
        elif role != "alpha":
            good, rule = good & (values == np.round(values)), "a positive whole number"
        if not good.all():
            k = good.argmin()
            raise QsweepError(f"line {table.index[k]}: {role} must be {rule} (got {values[k]:g})")
        table[role] = values if role in ("alpha", "time") else values.astype(np.int64)


def _labels(column: pd.Series) -> pd.Series:
    """Labels as numbers if all are, so that 7, 07 and 7.0 are one seed; else as text."""
    text = column.astype(object).where(column.notna(), "").astype(str)
    numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce")
    return numbers if numbers.notna().all() else text


def read_times(
    path: Path, names: Mapping[str, str], by: Sequence[str] = (), decimal: str | None = None
) -> pd.DataFrame:
    """Columns alpha and time, those in `by`, and seed, d, m_star and group where the file has them.

    `names` gives the file's own name for any of these, or for n. The index is the line number.
    """
    data, columns = read_bytes(path), _Columns(names, by)
    try:
        if data.startswith(b"PAR1"):
            file = pq.ParquetFile(pa.BufferReader(data))
            header = file.schema_arrow.names
            positions = columns.locate(header)
            if positions is None:
                raise columns.missing(header)
            stored = file.read(sorted({header[k] for k in positions.values()}))
            table = pd.DataFrame({r: stored[header[k]].to_pandas() for r, k in positions.items()})
            table.index, delimiter = table.index + 1, ","
        elif data.startswith(b"PK\x03\x04"):
            raise QsweepError("this is a workbook or an archive; save the sheet as CSV")
        else:
            table, delimiter = _split(decode(data, "the file"), columns)
        _convert(table, delimiter, decimal)
        _check(table)
    except (QsweepError, pa.ArrowException, OSError) as error:
        raise QsweepError(f"{path}: {error}") from None
    if "n" in table:
        table["alpha"] = table.pop("n") / table["d"]
    for role in [role for role in table if role not in NUMERIC]:
        table[role] = _labels(table[role])
    if "seed" in table:
        table["seed"] = table["seed"].mask(table["seed"] == "")
    return table
