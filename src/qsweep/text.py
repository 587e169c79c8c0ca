"""Reading text files in whatever encoding an editor or a spreadsheet saved them."""

import charset_normalizer

from qsweep.errors import QsweepError

_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252", "utf_16_le", "utf_16_be"]


def decode(data: bytes, name: object) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252 bytes as text with plain newlines."""
    # Tables and configs are not prose: none is too messy, and narrow encodings go by our order.
    matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=10)
    for match in sorted(matches, key=lambda m: min(_ENCODINGS.index(m.encoding), 4)):
        if "\0" not in str(match):
            return str(match).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    raise QsweepError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252")
