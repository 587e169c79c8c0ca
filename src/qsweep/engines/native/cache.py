"""Where compiled code is kept. This imports no numba, so that planning a sweep may look."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding


def _fingerprint() -> str:
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvmlite.binding.get_host_cpu_name()
    digest = hashlib.sha256(f"{sys.version} {version('numba')} {cpu}".encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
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


def mark_compiled(kernels: str) -> None:
    with contextlib.suppress(OSError):
        (directory() / f"{kernels}.compiled").touch()


def seem_compiled(kernels: str) -> bool:
    """Only a hint: a job compiles whatever it finds missing."""
    return (directory() / f"{kernels}.compiled").exists()
