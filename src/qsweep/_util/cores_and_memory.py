"""The cores and memory that this process may use, and the number of BLAS threads."""

import contextlib
import functools
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from threadpoolctl import ThreadpoolController

from qsweep._util.errors import QsweepError

# The fewest samples for which a uniqueness certificate is computed on a GPU. A smaller one would
# spend most of its time launching kernels. The value is a heuristic.
GPU_CERTIFICATE_MIN_N = 500


def available_cores() -> int:
    """Return the number of cores that this process's CPU affinity and cgroup quota allow."""
    import loky  # imported late, since most processes never ask

    return int(loky.cpu_count())


def cpu_model() -> str:
    """Return the CPU's model name if Linux gives one, and otherwise the CPU's architecture."""
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", info.read_text() if info.exists() else "", re.M)
    return named[1] if named else platform.machine()


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits, in bytes, of this process's cgroups and of all their ancestors.

    Both cgroup v1 and v2 are read. `root` is the root of the file system.
    """
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for level in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    yield int(Path(f"{root}/sys/fs/cgroup/{controllers}{level}", name).read_text())


@functools.cache
def total_memory(root: Path = Path("/")) -> int:
    """Return the bytes of memory that this process may use: the RAM, or a lower cgroup limit.

    `root` is the root of the file system in which the cgroup files are read.
    """
    limits = _cgroup_limits(root) if (root / "proc/self/cgroup").exists() else []
    return min([psutil.virtual_memory().total, *limits])


def require_memory(size: float, what: str) -> None:
    """Raise an error if `size` bytes exceed the total memory. `what` names what needs them."""
    if size > total_memory():
        raise QsweepError(
            f"{what} needs {size / 1e9:,.1f} GB of memory; "
            f"this machine has {total_memory() / 1e9:,.1f} GB"
        )


def is_big(n: int, d: int) -> bool:
    """Return whether a run with n samples in dimension d is large enough for several threads.

    Smaller runs use one BLAS thread: more would be slower, and could change their last bits. The
    cut-off on n·d², to which the flops of a step are proportional, is a heuristic.
    """
    return n * d * d >= 4_000_000


@functools.cache
def _controller() -> Any:
    """Return the threadpoolctl controller of NumPy's and SciPy's BLAS libraries."""
    import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that it is found)

    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def blas_threads(count: int | None) -> Iterator[None]:
    """Limit BLAS to `count` threads within a `with` block, or set no limit for None."""
    # threadpoolctl's own context manager takes a tenth as long as a whole small run.
    libraries = _controller().lib_controllers if count else []
    changed = [(blas, threads) for blas in libraries if (threads := blas.num_threads) != count]
    try:
        for blas, _ in changed:
            blas.set_num_threads(count)
        yield
    finally:
        for blas, threads in changed:
            blas.set_num_threads(threads)


def allowed_threads() -> int:
    """Return the number of threads that BLAS is currently allowed to use."""
    return max((int(library.num_threads) for library in _controller().lib_controllers), default=1)
