"""Reading text files in whatever encoding an editor or a spreadsheet saved them."""

import codecs
from pathlib import Path

from qsweep.errors import QsweepError

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def read_bytes(path: Path, limit: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise QsweepError(f"cannot read {path}: {error.strerror}") from None


def decode(data: bytes, name: object) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252 bytes as text with plain newlines."""
    encodings = [encoding for mark, encoding in _MARKS if data.startswith(mark)][:1]
    if not encodings and b"\0" in data[:200]:
        odd, even = data[1:200:2].count(0), data[:200:2].count(0)
        encodings = ["utf-16-le" if odd > even else "utf-16-be"]
    for encoding in encodings or ["utf-8-sig", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    raise QsweepError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252")
