"""Where compiled code is kept. This imports no numba, so that planning a sweep may look."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import sys
import tempfile
import uuid
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding


def kernel_sources() -> dict[Path, bytes]:
    """Return the text of each file that holds kernel code, by its path.

    These are the files of this layer, and the files around it that import its decorators. A kernel
    may use no function or constant from any other file, or an edit of that file would go unseen.
    """
    layer = Path(__file__).parent
    mark = f"{layer.name}.compiler import".encode()
    texts = {path: path.read_bytes() for path in sorted(layer.parent.rglob("*.py"))}
    return {path: text for path, text in texts.items() if path.parent == layer or mark in text}


def _fingerprint() -> str:
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvmlite.binding.get_host_cpu_name()
    compiler = sys.version, version("numba"), version("llvmlite"), cpu
    digest = hashlib.sha256(repr(compiler).encode())
    for text in kernel_sources().values():
        digest.update(text)
    return digest.hexdigest()[:16]


@functools.cache
def directory() -> Path:
    """In the first writable of $NUMBA_CACHE_DIR, the user's cache and a temporary folder."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    for base in filter(None, [os.environ.get("NUMBA_CACHE_DIR"), home]):
        folder = Path(base, "qsweep", _fingerprint())
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError:
            continue
        return folder
    folder = Path(tempfile.mkdtemp(prefix="qsweep-kernels-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _checksum(key: str, code: bytes) -> bytes:
    """Of the place too, so that one kernel's file cannot pass for another's."""
    return hashlib.sha256(f"{directory().name}/{key}".encode() + code).hexdigest().encode()


def read(key: str) -> bytes | None:
    """The code kept under this key; None if it is missing or damaged."""
    try:
        checksum, _, code = (directory() / f"{key}.kernel").read_bytes().partition(b"\n")
    except OSError:
        return None
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    """Keep the code if the disk will take it. Other processes may be doing the same."""
    draft = directory() / f"{uuid.uuid4().hex}.draft"
    with contextlib.suppress(OSError):
        directory().mkdir(parents=True, exist_ok=True)  # the user may have emptied the cache
        try:
            draft.write_bytes(_checksum(key, code) + b"\n" + code)
            draft.replace(directory() / f"{key}.kernel")
        finally:
            draft.unlink(missing_ok=True)


def mark_compiled(kernels: str) -> None:
    with contextlib.suppress(OSError):
        (directory() / f"{kernels}.compiled").touch()


def seem_compiled(kernels: str) -> bool:
    """Only a hint: a job compiles whatever it finds missing."""
    return (directory() / f"{kernels}.compiled").exists()
