"""Converting the cells of a user's table to numbers, seeds and labels.

Numbers are read as spreadsheets write them: with a decimal point or a decimal comma, and with or
without thousands separators.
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

# Lower-case texts that stand for a missing value.
_MISSING = {
    *["", "nan", "-nan", "na", "n/a", "<na>", "nat", "null", "none", "-", "–", "—"],
    *["#n/a", "#nv", "#n/d", "#n/b"],  # as spreadsheets write it, in several languages
}
_INFINITE = {"inf", "+inf", "infinity", "+infinity", "∞"}
# Thousands that are separated by spaces or apostrophes, as in 4 000 and 4'000.
_SPACED = re.compile(r"[+-]?\d{1,3}([\s'’]\d{3})+([.,]\d*)?")
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
# Numbers with thousands separators, by separator. Commas may also group as in India: 1,00,000.
_GROUPED = {
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{2,3})*(,\d{3})(\.\d*)?"),
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_OTHER = {".": ",", ",": "."}


def parse_number(text: str, decimal: str) -> float | None:
    """Return the number in a cell's text, read with the decimal mark `decimal`.

    The result is NaN if the text marks a missing value, and None if the text is not a number.
    """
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
    """Return whether the text is a finite number, with either a decimal point or a comma."""
    values = (parse_number(text, mark) for mark in ".,")
    return any(value is not None and math.isfinite(value) for value in values)


def _reads(text: str, mark: str) -> bool:
    """Return whether the text is a number or a missing value under this decimal mark."""
    return parse_number(text, mark) is not None


def find_decimal_mark(columns: Mapping[str, Mapping[str, int]], delimiter: str | None) -> str:
    """Infer a table's decimal mark, "." or ",", from the cells that only one mark can read.

    If no cell decides, and one like 1.234 could be read both ways, raise an error that asks for
    --decimal. `columns` maps each numeric column's role to its distinct texts, and each text to the
    first line that has it. `delimiter` separates the file's cells, and is None if it is not text.
    """
    ambiguous = []
    for role, cells in columns.items():
        has_integers = any(text.isdigit() for text in cells)
        for text in sorted((t for t in cells if "," in t or "." in t), key=cells.__getitem__):
            readable = [mark for mark in ".," if _reads(text, mark)]
            if len(readable) == 1:
                return readable[0]
            if readable and role == "alpha" and "," not in text and delimiter != ";":
                return "."  # no α is in the thousands
            # Commas between cells suggest decimal points, unless 16.000 stands beside 250.
            if readable and (
                delimiter != "," or "," in text or (has_integers and text.endswith("0"))
            ):
                ambiguous.append((cells[text], text))
    for line, text in sorted(ambiguous):
        raise QsweepError(
            f"line {line}: {text!r} could have a decimal mark or a thousands separator; "
            "say which with --decimal . or --decimal ,"
        )
    return "."


_DURATION = re.compile(r"\d+ days?,? \d\d?:\d\d:\d\d(\.\d+)?")  # as pandas and Python print one


def _number(cell: object, mark: str) -> float | None:
    """Return a cell's value as a float, NaN if it is missing, or None if it is not a number.

    Text is read with the decimal mark `mark`. A duration is converted to seconds.
    """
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
    """Return a column as floats, or raise an error that names the first line with no number."""
    if column.dtype.kind in "iuf":
        return column.astype(float)
    if column.dtype.kind == "m":
        return column.dt.total_seconds()
    cells = column.tolist()
    parsed = {text: _number(text, mark) for text in {c for c in cells if isinstance(c, str)}}
    values = [parsed[cell] if isinstance(cell, str) else _number(cell, mark) for cell in cells]
    if None in values:
        k = values.index(None)
        wrong_mark = isinstance(cells[k], str) and is_number(cells[k])
        raise QsweepError(
            f"line {column.index[k]}: {column.name} is {str(cells[k])[:80]!r}, which is not a "
            + (f"number with the decimal mark {mark!r}" if wrong_mark else "number")
        )
    return pd.Series(values, column.index, float)


def _checked(role: str, column: pd.Series) -> pd.Series:
    """Return a numeric column, after checking that its values are valid for its role.

    A time is at least 0 or missing, and alpha is positive. The sizes n, d and m_star are positive
    whole numbers, and are returned as integers.
    """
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
    """Return the table with its columns alpha, n, d, m_star and time as checked numbers.

    `decimal` is the decimal mark. If it is None, the mark is inferred from the cells and from the
    file's `delimiter`.
    """
    roles = [role for role in NUMERIC if role in table]
    texts = {
        role: {cell: line for line, cell in table[role][::-1].items() if isinstance(cell, str)}
        for role in roles
        if table[role].dtype.kind == "O"
    }
    mark = decimal or find_decimal_mark(texts, delimiter)
    return table.assign(**{role: _checked(role, _convert(table[role], mark)) for role in roles})


def as_text(column: pd.Series) -> pd.Series:
    """Return a column as strings, with the empty string for each missing value."""
    return column.astype(object).where(column.notna(), "").map(str).astype(object)


def seeds(column: pd.Series) -> pd.Series:
    """Return a column of seeds as integers if all are whole numbers, and otherwise as text.

    As integers, 7, 07 and 7.0 are the same seed. An empty cell becomes a missing value.
    """
    text = as_text(column)
    wholes = {cell: re.fullmatch(r"([+-]?\d{1,99})([.,]0*)?", cell) for cell in set(text)}
    numbered = {cell: int(match[1]) for cell, match in wholes.items() if match}
    if len(numbered) == len(wholes):
        return pd.Series([numbered[cell] for cell in text], text.index, object)
    return text.mask(text == "")


def labels(column: pd.Series) -> pd.Series:
    """Return a column of group labels as numbers if that loses nothing, and otherwise as text.

    Nothing is lost if Python prints each number exactly as its label is written, and no two labels
    are equal as numbers. So the labels 1.1 and 1.10 stay text, and stay distinct.
    """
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
