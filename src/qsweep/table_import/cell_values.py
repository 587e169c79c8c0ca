"""Numbers as spreadsheets and people write them, with either decimal mark.

The cells of a user's table as numbers, seeds and labels.
"""

import contextlib
import datetime
import math
import numbers
import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from qsweep._util.errors import QsweepError
from qsweep.table_import.column_roles import NUMERIC

_MISSING = {
    *["", "nan", "-nan", "na", "n/a", "<na>", "nat", "null", "none", "-", "–", "—"],
    *["#n/a", "#nv", "#n/d", "#n/b"],  # as spreadsheets write it, in several languages
}
_INFINITE = {"inf", "+inf", "infinity", "+infinity", "∞"}
_SPACED = re.compile(r"[+-]?\d{1,3}([\s'’]\d{3})+([.,]\d*)?")
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
_GROUPED = {
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{2,3})*(,\d{3})(\.\d*)?"),
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_OTHER = {".": ",", ",": "."}


def parse_number(text: str, decimal: str) -> float | None:
    """The value of a cell, NaN if it marks a missing one, or None if it is no number."""
    text = text.strip().lower().replace("−", "-")
    if text in _MISSING:
        return math.nan
    if text in _INFINITE:
        return math.inf
    if _SPACED.fullmatch(text):
        text = re.sub(r"[\s'’]", "", text)
    separator = _OTHER[decimal]
    if separator in text:
        if not _GROUPED[separator].fullmatch(text):
            return None
        text = text.replace(separator, "")
    text = text.replace(decimal, ".")
    return float(text) if _PLAIN.fullmatch(text) else None


def is_number(text: str) -> bool:
    """With either decimal mark."""
    values = (parse_number(text, mark) for mark in ".,")
    return any(value is not None and math.isfinite(value) for value in values)


def _reads(text: str, mark: str) -> bool:
    return parse_number(text, mark) is not None


def find_decimal_mark(columns: Mapping[str, Mapping[str, int]], delimiter: str | None) -> str:
    """The mark that the cells prove, or an error if 1.234 could be read both ways.

    `columns` has, by role, each distinct text with its first line.
    """
    doubts = []
    for role, cells in columns.items():
        bare = any(text.isdigit() for text in cells)
        for text in sorted((t for t in cells if "," in t or "." in t), key=cells.__getitem__):
            readable = [mark for mark in ".," if _reads(text, mark)]
            if len(readable) == 1:
                return readable[0]
            if readable and role == "alpha" and "," not in text and delimiter != ";":
                return "."  # no α is in the thousands
            # Commas between cells suggest decimal points, unless 16.000 stands beside 250.
            if readable and (delimiter != "," or "," in text or (bare and text.endswith("0"))):
                doubts.append((cells[text], text))
    for line, text in sorted(doubts):
        raise QsweepError(
            f"line {line}: {text!r} could have a decimal mark or a thousands separator; "
            "say which with --decimal . or --decimal ,"
        )
    return "."


_DURATION = re.compile(r"\d+ days?,? \d\d?:\d\d:\d\d(\.\d+)?")  # as pandas and Python print one


def _number(cell: object, mark: str) -> float | None:
    """None if the cell holds no number. Durations count in seconds."""
    if isinstance(cell, str):
        return (
            pd.Timedelta(cell).total_seconds()
            if _DURATION.fullmatch(cell)
            else parse_number(cell, mark)
        )
    if isinstance(cell, datetime.timedelta):
        return cell / datetime.timedelta(seconds=1)
    if cell is None or cell is pd.NaT:
        return math.nan
    return float(cell) if isinstance(cell, numbers.Number) and not isinstance(cell, bool) else None  # type: ignore[arg-type]


def _convert(column: pd.Series, mark: str) -> pd.Series:
    if column.dtype.kind in "iuf":
        return column.astype(float)
    if column.dtype.kind == "m":
        return column.dt.total_seconds()
    cells = column.tolist()
    known = {text: _number(text, mark) for text in {c for c in cells if isinstance(c, str)}}
    found = [known[cell] if isinstance(cell, str) else _number(cell, mark) for cell in cells]
    if None in found:
        k = found.index(None)
        marked = isinstance(cells[k], str) and is_number(cells[k])  # with the other mark
        raise QsweepError(
            f"line {column.index[k]}: {column.name} is {str(cells[k])[:80]!r}, which is not a "
            + (f"number with the decimal mark {mark!r}" if marked else "number")
        )
    return pd.Series(found, column.index, float)


def _checked(role: str, column: pd.Series) -> pd.Series:
    good, rule = (column > 0) & (column < 1e18), "a positive number"
    if role == "time":
        good, rule = ~(column < 0), "at least 0"
    elif role != "alpha":
        good, rule = good & (column == column.round()), "a positive whole number"
    for line, value in column[~good].items():
        got = "an empty or missing value" if math.isnan(value) else f"{value:g}"
        raise QsweepError(f"line {line}: {role} must be {rule} (got {got})")
    return column if role in ("alpha", "time") else column.astype(np.int64)


def with_numbers(table: pd.DataFrame, delimiter: str | None, decimal: str | None) -> pd.DataFrame:
    roles = [role for role in NUMERIC if role in table]
    texts = {
        role: {cell: line for line, cell in table[role][::-1].items() if isinstance(cell, str)}
        for role in roles
        if table[role].dtype.kind == "O"
    }
    mark = decimal or find_decimal_mark(texts, delimiter)
    return table.assign(**{role: _checked(role, _convert(table[role], mark)) for role in roles})


def as_text(column: pd.Series) -> pd.Series:
    return column.astype(object).where(column.notna(), "").map(str).astype(object)


def seeds(column: pd.Series) -> pd.Series:
    """Whole numbers if all are, so that 7, 07 and 7.0 are one seed; else text. None if empty."""
    text = as_text(column)
    wholes = {cell: re.fullmatch(r"([+-]?\d{1,99})([.,]0*)?", cell) for cell in set(text)}
    numbered = {cell: int(match[1]) for cell, match in wholes.items() if match}
    if len(numbered) == len(wholes):
        return pd.Series([numbered[cell] for cell in text], text.index, object)
    return text.mask(text == "")


def labels(column: pd.Series) -> pd.Series:
    """Text, or numbers if each label is just how its number is written: 1.10 is not 1.1."""
    text = as_text(column).str.normalize("NFC")
    distinct = set(text)
    with contextlib.suppress(ValueError):
        parsed = {
            cell: int(cell) if cell.lstrip("-").isdigit() else float(cell) for cell in distinct
        }
        faithful = all(repr(x) == cell and math.isfinite(x) for cell, x in parsed.items())
        if faithful and len(set(parsed.values())) == len(distinct):
            return pd.Series([parsed[cell] for cell in text], text.index, object)
    return text
