"""One sweep at a time in an output folder. The lock ends with its process, however that ends."""

import contextlib
import fcntl
import os
import socket
from pathlib import Path
from typing import BinaryIO

from qsweep._util.errors import QsweepError
from qsweep.store import atomic_files


def try_lock(path: Path) -> BinaryIO | None:
    """An open file whose lock lasts until it is closed, or None if another process holds that.

    Some shared file systems have no locks. There the file is returned unlocked, which is safe,
    since nothing that is stored depends on a lock.

    Args:
        path: The file, which is made if it is missing.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except OSError:
        pass
    return file


def acquire(output: Path) -> BinaryIO:
    """Lock an output folder until the result is closed. If another process has it, say which.

    Args:
        output: The folder.
    """
    owner = output / ".work/lock.owner"
    try:
        lock = try_lock(output / ".work/lock")
    except OSError as error:
        raise QsweepError(f"cannot write in {output}: {error.strerror}") from None
    if lock is None:
        who = ""
        with contextlib.suppress(OSError):
            who = f", as {owner.read_text(encoding='utf-8')}"
        raise QsweepError(f"another sweep is running in {output}{who}; wait, or stop it")
    host = socket.gethostname()
    atomic_files.write(owner, f"process {os.getpid()} on {host}, started by process {os.getppid()}")
    return lock
