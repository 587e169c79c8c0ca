"""File locks, which allow one sweep at a time in an output folder, and one job on each GPU.

The operating system releases a lock when its process ends, even if the process is killed.
"""

import contextlib
import fcntl
import os
import socket
from pathlib import Path
from typing import BinaryIO

from qsweep._util.errors import QsweepError
from qsweep.store import atomic_files


def try_lock(path: Path) -> BinaryIO | None:
    """Try to lock a file, and return it open, or return None if another process holds the lock.

    The lock lasts until the returned file is closed. Some shared file systems have no locks. There
    the file is returned unlocked, which is safe, since the store's integrity depends on no lock.

    Args:
        path: The lock file, which is created if it is missing.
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
    """Lock an output folder for one sweep, and return the open file that holds the lock.

    Closing the file releases the lock. If another process holds the lock, QsweepError is raised,
    and names that process.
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
