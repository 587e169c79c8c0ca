"""One sweep at a time in an output folder. The lock ends with its process, however that ends."""

import contextlib
import os
import socket
from pathlib import Path

import filelock

from qsweep.errors import QsweepError
from qsweep.store import files


def acquire(output: Path) -> filelock.BaseFileLock:
    """The lock lasts while it is kept. If another process has it, the error says which."""
    lock, owner = filelock.FileLock(output / ".work/lock"), output / ".work/lock.owner"
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        who = ""
        with contextlib.suppress(OSError):
            who = f", as {owner.read_text(encoding='utf-8')}"
        raise QsweepError(f"another sweep is running in {output}{who}; wait, or stop it") from None
    except OSError:
        pass  # some shared file systems have no locks, and nothing stored depends on one
    host = socket.gethostname()
    files.write(owner, f"process {os.getpid()} on {host}, started by process {os.getppid()}")
    return lock
