"""Support for GPU jobs: finding and reserving a GPU, and drawing instances ahead of training."""

import contextlib
import importlib.util
import socket
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from qsweep._util.errors import QsweepError
from qsweep.model.instance import Instance
from qsweep.model.model_settings import Ensemble

if TYPE_CHECKING:
    from qsweep.devices.numpy_device import Device


def require_pytorch() -> None:
    """Raise QsweepError if PyTorch is not installed.

    No GPU is looked for: a login node may have none, but its jobs use the same Python packages.
    """
    if importlib.util.find_spec("torch") is None:
        raise QsweepError("device cuda needs PyTorch, which comes with the extra qsweep[gpu]")


def visible() -> list["Device"]:
    """Return the CUDA devices that this process may use, and raise QsweepError if it has none."""
    from qsweep.devices.device_selection import (
        choose_device,  # imported here, so that planning loads neither SciPy nor PyTorch
    )

    count = choose_device("cuda").xp.cuda.device_count()
    return [choose_device(f"cuda:{index}") for index in range(count)]


@contextlib.contextmanager
def reserve(folder: Path) -> Iterator["Device"]:
    """Reserve a GPU for the length of a `with` block, and yield its device.

    Jobs on one host keep to different GPUs by lock files in `folder`. If every GPU is reserved, or
    there is only one, the first GPU is yielded without a lock.
    """
    # Imported here, so that planning works on systems that lack the module fcntl.
    from qsweep.sweep.file_locks import try_lock

    devices = visible()
    for index, device in enumerate(devices if len(devices) > 1 else []):
        if lock := try_lock(folder / f"gpu-{socket.gethostname()}-{index}.lock"):
            with lock:
                yield device
            return
    yield devices[0]


class DrawnAhead:
    """A source of problem instances that draws them in background threads while the GPU trains.

    Each seed of the (seed, n) `pairs` is drawn once, at its largest n, and a smaller n takes the
    leading samples. Up to `threads` seeds are drawn ahead of the one in use. Instances must be
    asked for in rising order of seed, though seeds may be skipped.
    """

    def __init__(self, ensemble: Ensemble, pairs: Iterable[tuple[int, int]], threads: int) -> None:
        largest = dict(sorted(pairs))
        self._ensemble, self._threads, self._waiting = ensemble, threads, deque(largest.items())
        self._pool = ThreadPoolExecutor(threads)
        self._draws: dict[int, Future[Instance]] = {}

    def __call__(self, seed: int, n: int) -> Instance:
        """Return the instance of this seed with n samples, and start drawing the next seeds."""
        self._draws = {
            queued_seed: draw for queued_seed, draw in self._draws.items() if queued_seed >= seed
        }
        while self._waiting and len(self._draws) <= self._threads:
            queued_seed, largest = self._waiting.popleft()
            if queued_seed >= seed:
                self._draws[queued_seed] = self._pool.submit(
                    Instance._from, self._ensemble, largest, queued_seed
                )
        return self._draws[seed].result()._leading(n)

    def close(self) -> None:
        """Cancel the draws that have not started, without waiting for those that have."""
        self._pool.shutdown(wait=False, cancel_futures=True)
