"""Atomic file writes: a reader sees either the whole new file or none of it.

The data go to a temporary file with a unique name, which is flushed with fsync and then renamed
within its folder. Shared file systems guarantee these operations. No stored file depends on a lock
or on appending.
"""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from qsweep._util.errors import QsweepError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename that file to `path` after the block.

    Missing folders are created. If the `with` block fails, the temporary file is deleted and `path`
    is left as it was. An OSError is raised again as a QsweepError.
    """
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        _sync(temporary)
        temporary.replace(path)
        with contextlib.suppress(OSError):  # some file systems cannot sync a folder
            _sync(path.parent)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise QsweepError(
            f"cannot write {path}: {reason}. Nothing stored was harmed; fix this and run again."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _sync(path: Path) -> None:
    """Flush a file or a folder to the disk with fsync."""
    # Windows can flush a file only if it is open for writing.
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(path: Path, data: bytes | str) -> None:
    """Write bytes, or text as UTF-8, to a file atomically, replacing any existing file."""
    with replacing(path) as temporary:
        temporary.write_bytes(data.encode() if isinstance(data, str) else data)


def check_writable(folder: Path) -> None:
    """Raise a QsweepError unless the folder is writable, or can be created."""
    existing = next(path for path in [folder, *folder.absolute().parents] if os.path.lexists(path))
    if not existing.is_dir():
        raise QsweepError(f"cannot write to {folder}: {existing} is not a folder")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise QsweepError(f"cannot write to {folder}: {existing} is read-only")
