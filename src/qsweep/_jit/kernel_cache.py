"""The cache of compiled kernels on disk: its folder, and the reading and writing of its files.

This module does not import numba, so a process that compiles nothing can inspect the cache quickly.
"""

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

    These are the files of this package, and the files of its parent package that import from
    `compiler`. A kernel may use no function or constant from any other file, because an edit of
    that file would not invalidate the cache.
    """
    package = Path(__file__).parent
    decorator_import = f"{package.name}.compiler import".encode()
    texts = {path: path.read_bytes() for path in sorted(package.parent.rglob("*.py"))}
    return {
        path: text
        for path, text in texts.items()
        if path.parent == package or decorator_import in text
    }


def _fingerprint() -> str:
    """Return a hash of the kernels' sources, the CPU's name, and the versions of the compiler.

    The versions are those of Python, numba and llvmlite. The hash names the cache's folder.
    """
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvmlite.binding.get_host_cpu_name()
    compiler = sys.version, version("numba"), version("llvmlite"), cpu
    digest = hashlib.sha256(repr(compiler).encode())
    for text in kernel_sources().values():
        digest.update(text)
    return digest.hexdigest()[:16]


@functools.cache
def directory() -> Path:
    """Return the cache's folder for the current sources, compiler and CPU, creating it if need be.

    It lies under $NUMBA_CACHE_DIR or else the user's cache folder, whichever is first writable. If
    neither is, it is a temporary folder that is removed when the process exits.
    """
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
    """Return the checksum of a kernel's code, together with its key and its folder's name.

    A file that was renamed, or copied from another cache folder, then fails the check.
    """
    return hashlib.sha256(f"{directory().name}/{key}".encode() + code).hexdigest().encode()


def read(key: str) -> bytes | None:
    """Return the compiled code that is stored under `key`, or None if it is missing or damaged."""
    try:
        checksum, _, code = (directory() / f"{key}.kernel").read_bytes().partition(b"\n")
    except OSError:
        return None
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    """Store compiled `code` under `key`, with a checksum. Do nothing if the disk refuses it.

    The file is replaced atomically, so several processes may write the same key at once.
    """
    draft = directory() / f"{uuid.uuid4().hex}.draft"
    with contextlib.suppress(OSError):
        directory().mkdir(parents=True, exist_ok=True)  # the user may have emptied the cache
        try:
            draft.write_bytes(_checksum(key, code) + b"\n" + code)
            draft.replace(directory() / f"{key}.kernel")
        finally:
            draft.unlink(missing_ok=True)


def mark_compiled(kernels: str) -> None:
    """Leave a marker file in the cache, to say that the set of kernels so named is compiled."""
    with contextlib.suppress(OSError):
        (directory() / f"{kernels}.compiled").touch()


def seem_compiled(kernels: str) -> bool:
    """Return whether `mark_compiled` has been called for the set of kernels so named.

    The answer is only a hint. A process still compiles any kernel that it finds missing.
    """
    return (directory() / f"{kernels}.compiled").exists()
