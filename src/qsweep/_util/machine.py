"""This machine's cores and memory, and how many threads BLAS may use."""

import contextlib
import functools
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import loky
import psutil
from threadpoolctl import ThreadpoolController

from qsweep._util.errors import QsweepError

# From this many samples, a GPU computes a certificate. Smaller ones are bound by launching kernels.
CERTIFICATES_FROM = 500


def available_cores() -> int:
    """Within this process's affinity and its cgroup's quota."""
    return int(loky.cpu_count())


def cpu_model() -> str:
    """Its name where Linux gives one, and else its architecture."""
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", info.read_text() if info.exists() else "", re.M)
    return named[1] if named else platform.machine()


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Those of this process's groups and of every group above them, in either version."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for level in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    yield int(Path(f"{root}/sys/fs/cgroup/{controllers}{level}", name).read_text())


@functools.cache
def total_memory(root: Path = Path("/")) -> int:
    """Within this process's cgroup."""
    limits = _cgroup_limits(root) if (root / "proc/self/cgroup").exists() else []
    return min([psutil.virtual_memory().total, *limits])


def require_memory(size: float, what: str) -> None:
    if size > total_memory():
        raise QsweepError(
            f"{what} needs {size / 1e9:,.1f} GB of memory; "
            f"this machine has {total_memory() / 1e9:,.1f} GB"
        )


def is_big(n: int, d: int) -> bool:
    """Whether a run's matrix products are large enough to share between cores.

    Smaller runs use one thread: more would be slower, and could change their last bits.
    """
    return n * d * d >= 4_000_000


@functools.cache
def _controller() -> Any:
    import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that it is found)

    return ThreadpoolController().select(user_api="blas")


def blas_threads(count: int | None) -> contextlib.AbstractContextManager[Any]:
    """Limit BLAS to `count` threads; None leaves the user's own setting."""
    return contextlib.nullcontext() if count is None else _controller().limit(limits=count)


def allowed_threads() -> int:
    """As many as BLAS may use now."""
    return max((int(library.num_threads) for library in _controller().lib_controllers), default=1)
