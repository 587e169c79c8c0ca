"""The bytes of a user's file, decompressed as its name says."""

import bz2
import contextlib
import gzip
import lzma
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from qsweep._util.errors import QsweepError

MAX_BYTES = 2**30  # once decompressed
_STREAMS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path, compression="zstd"),
}
_Member = TypeVar("_Member")


def _only(members: list[_Member]) -> _Member:
    if len(members) != 1:
        raise ValueError(f"an archive must hold one file, and this one has {len(members)}")
    return members[0]


def _open(path: Path, stack: contextlib.ExitStack) -> Any:
    suffix = path.suffix.lower()
    if path.name.lower().endswith((".tar", ".tar.gz", ".tar.bz2", ".tar.xz")):
        tar = stack.enter_context(tarfile.open(path))  # noqa: SIM115
        return tar.extractfile(_only([member for member in tar if member.isfile()]))
    if suffix == ".zip":
        archive = stack.enter_context(zipfile.ZipFile(path))
        return archive.open(_only([member for member in archive.infolist() if not member.is_dir()]))
    return _STREAMS[suffix](path) if suffix in _STREAMS else path.open("rb")


def read_bytes(path: Path) -> bytes:
    try:
        with contextlib.ExitStack() as stack, _open(path, stack) as file:
            data: bytes = file.read(MAX_BYTES + 1)
    except Exception as error:  # each kind of compression has errors of its own
        raise QsweepError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
    if len(data) > MAX_BYTES:
        raise QsweepError(f"{path} holds more than a table may ({MAX_BYTES >> 30} GB)")
    return data
