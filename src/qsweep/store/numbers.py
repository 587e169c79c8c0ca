"""Numbers as spreadsheets and people write them, with either decimal mark."""

import math
import re
from collections.abc import Iterable

from qsweep.errors import QsweepError

_MISSING = {"", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "–", "—"}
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


def find_decimal_mark(cells: Iterable[tuple[int, str]], delimiter: str) -> str:
    """The mark that (line, text) cells prove, or an error if 1.234 could be read both ways."""
    doubtful = None
    for line, text in cells:
        if "," not in text and "." not in text:
            continue
        readable = [mark for mark in ".," if parse_number(text, mark) is not None]
        if len(readable) == 1:
            return readable[0]
        if readable and ("," in text or delimiter == ";"):
            doubtful = doubtful or (line, text)
    if doubtful:
        raise QsweepError(
            f"line {doubtful[0]}: {doubtful[1]!r} could have a decimal mark or a thousands "
            "separator; say which with --decimal . or --decimal ,"
        )
    return "."
