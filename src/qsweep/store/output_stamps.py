"""Stamps, by which each output says what it was made from.

A stamp is a hash of the settings and of qsweep's own code. An output carries it together with
its own name: in a table's metadata, in a PDF's keywords, or on a text's last line. A CSV file has
no room for one, so the table of the same name holds its checksum.
"""

import functools
import hashlib
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from qsweep.store import corrections

_KEY, _CSV_KEY = b"qsweep_stamp", b"qsweep_csv"
_PREFIX = "qsweep-stamp"


@functools.cache
def source_hash() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def stamp(*causes: object) -> str:
    text = json.dumps([source_hash(), corrections.current(), *causes], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def label(stamp: str, path: Path) -> str:
    return f"{_PREFIX} {stamp} {path.name}"


def last_line(stamp: str, path: Path) -> str:
    return f"\n<!-- {label(stamp, path)} -->\n"


def metadata(stamp: str, path: Path, csv: bytes = b"") -> dict[bytes, bytes]:
    """For a table, which vouches for the `csv` that lies beside it."""
    return {_KEY: label(stamp, path).encode()} | ({_CSV_KEY: _checksum(csv)} if csv else {})


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def _metadata_of(file: Path | pa.OSFile) -> dict[bytes, bytes]:
    return pq.read_metadata(file).metadata or {}


def of_table(file: Path | pa.OSFile) -> str:
    return _metadata_of(file)[_KEY].decode().split()[1]


def is_ours(figure: Path) -> bool:
    return figure.is_file() and _PREFIX.encode() in figure.read_bytes()


def carries(path: Path, stamp: str) -> bool:
    """Whether the file is there, is whole, and has this stamp."""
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
