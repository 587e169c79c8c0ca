"""Text from files in whatever encoding they were saved, and to a terminal in any locale."""

import io
import sys

import charset_normalizer

from qsweep._util.errors import QsweepError

_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252", "utf_16_le", "utf_16_be"]


def decode(data: bytes, name: object) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252 bytes as text with plain newlines."""
    # Tables and configs are not prose: none is too messy, and narrow encodings go by our order.
    matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=10)
    for match in sorted(matches, key=lambda m: min(_ENCODINGS.index(m.encoding), 4)):
        if "\0" not in str(match):
            return str(match).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    raise QsweepError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252")


def escape_unprintable() -> None:
    """Let letters that the locale lacks be printed as escapes, as they are in errors."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
