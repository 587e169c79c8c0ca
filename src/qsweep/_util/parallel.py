"""`in_parallel`, which shares independent pieces of work among copies of this process."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from qsweep._util.cores_and_memory import blas_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

# In a child process, the function that it applies to its items.
_function: Callable[[Any], Any]


def _exit_with_parent() -> None:
    """Wait until the parent process has ended, even by SIGKILL, and then end this one."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _start_child(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _apply(item: object) -> object:
    return _function(item)


def in_parallel(
    function: Callable[[Item], Result], items: Sequence[Item], processes: int
) -> list[Result]:
    """Return `function(item)` for each item, in order, computed by up to `processes` processes.

    The processes are forked, so they import nothing again and see all that `function` refers to.
    Only the items and the results are pickled. Ask for several processes only in a process that
    qsweep owns, since forking is unsafe beside a user's threads. BLAS gets one thread, so that the
    results do not depend on the number of processes.
    """
    with blas_threads(1):
        if (processes := min(processes, len(items))) <= 1:
            return list(map(function, items))
        fork = multiprocessing.get_context("fork")
        with ProcessPoolExecutor(processes, fork, _start_child, (function,)) as pool:
            results: list[Any] = list(pool.map(_apply, items))
        return results
