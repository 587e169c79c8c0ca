"""Numbers as spreadsheets and people write them, with either decimal mark."""

import math
import re
from collections.abc import Mapping

from qsweep._util.errors import QsweepError

_MISSING = {
    *["", "nan", "-nan", "na", "n/a", "<na>", "nat", "null", "none", "-", "–", "—"],
    *["#n/a", "#nv", "#n/d", "#n/b"],  # as spreadsheets write it, in several languages
}
_INFINITE = {"inf", "+inf", "infinity", "+infinity", "∞"}
_SPACED = re.compile(r"[+-]?\d{1,3}([\s'’_]\d{3})+([.,]\d*)?")
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
_GROUPED = {
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{2,3})*(,\d{3})(\.\d*)?"),
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_OTHER = {".": ",", ",": "."}


def parse_number(text: str, decimal: str) -> float | None:
    """The value of a cell, NaN if it marks a missing one, or None if it is no number."""
    text = text.strip().lower().replace("−", "-").removeprefix("'")
    if text in _MISSING:
        return math.nan
    if text in _INFINITE:
        return math.inf
    if _SPACED.fullmatch(text):
        text = re.sub(r"[\s'’_]", "", text)
    separator = _OTHER[decimal]
    if separator in text:
        if not _GROUPED[separator].fullmatch(text):
            return None
        text = text.replace(separator, "")
    text = re.sub(r"(?<=[\d.])d(?=[+-]?\d)", "e", text.replace(decimal, "."))  # Fortran's 1.5D3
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
