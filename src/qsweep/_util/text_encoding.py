"""Decoding text files in the usual encodings, and printing safely in any locale."""

import io
import sys

import charset_normalizer

from qsweep._util.errors import QsweepError

_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252", "utf_16_le", "utf_16_be"]


def decode(data: bytes, name: object) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252 bytes to text with Unix line endings.

    Other bytes raise an error, in which `name` stands for the file.
    """
    # Tables and configs are not prose, so the high threshold rejects no decoding as too messy. The
    # order of _ENCODINGS decides, except between the last two, which the library ranks.
    matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=10)
    for match in sorted(matches, key=lambda m: min(_ENCODINGS.index(m.encoding), 4)):
        if "\0" not in str(match):
            return str(match).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    raise QsweepError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252")


def escape_unprintable() -> None:
    """Make stdout print characters that its encoding lacks as backslash escapes, as stderr does."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
