"""Stamps: hashes embedded in output files, which tell whether a file is up to date.

A stamp is a hash of the settings and of qsweep's own source code. Each output file holds its stamp
together with its own file name: a Parquet table in its metadata, a PDF in its keywords, and a text
file on its last line. A CSV file has no place for a stamp, so the Parquet table of the same name
holds the CSV file's checksum.
"""

import functools
import hashlib
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from qsweep.store import corrected_bugs

_KEY, _CSV_KEY = b"qsweep_stamp", b"qsweep_csv"
_PREFIX = "qsweep-stamp"


@functools.cache
def source_hash() -> str:
    """Return the SHA-256 hash of all the source files of the qsweep package."""
    package = Path(__file__).parents[1]
    sources = sorted([*package.rglob("*.py"), *package.glob("page/page.*")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def stamp(*inputs: object) -> str:
    """Return a hash of qsweep's source code, its numerics version and the given values.

    Args:
        *inputs: Whatever else an output depends on, as values that JSON can encode.
    """
    text = json.dumps([source_hash(), corrected_bugs.current(), *inputs], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def label(stamp: str, path: Path) -> str:
    """Return the text to embed in the output file `path`: a prefix, the stamp and the file name."""
    return f"{_PREFIX} {stamp} {path.name}"


def last_line(stamp: str, path: Path) -> str:
    """Return the HTML comment that ends the text file `path` and holds its stamp."""
    return f"\n<!-- {label(stamp, path)} -->\n"


def metadata(stamp: str, path: Path, csv: bytes = b"") -> dict[bytes, bytes]:
    """Return the Parquet metadata that holds the stamp of the table at `path`.

    If the bytes of the table's CSV copy are given as `csv`, the metadata has their checksum too.
    """
    return {_KEY: label(stamp, path).encode()} | ({_CSV_KEY: _checksum(csv)} if csv else {})


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def _metadata_of(file: Path | pa.OSFile) -> dict[bytes, bytes]:
    return pq.read_metadata(file).metadata or {}


def of_table(file: Path | pa.OSFile) -> str:
    """Return the stamp that is stored in a Parquet file's metadata."""
    return _metadata_of(file)[_KEY].decode().split()[1]


def is_ours(figure: Path) -> bool:
    """Return whether the figure's file exists and has a stamp, so that qsweep drew it."""
    return figure.is_file() and _PREFIX.encode() in figure.read_bytes()


def has_stamp(path: Path, stamp: str) -> bool:
    """Return whether an output file exists, is not truncated, and has this stamp.

    A CSV file has no stamp. It passes if it matches the checksum in the Parquet table beside it.
    """
    try:
        if path.suffix == ".parquet":
            return _metadata_of(path).get(_KEY) == label(stamp, path).encode()
        data = path.read_bytes()
        if path.suffix == ".csv":
            return _metadata_of(path.with_suffix(".parquet")).get(_CSV_KEY) == _checksum(data)
        if path.suffix == ".pdf":
            return label(stamp, path).encode() in data and data.rstrip().endswith(b"%%EOF")
        return data.endswith(last_line(stamp, path).encode())
    except (OSError, pa.ArrowException):
        return False
