"""Which of a sweep's work goes to a GPU, what it costs there, and which card a job gets.

Drawing instances ahead, so that a card need not wait for the host.
"""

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
    """Where jobs are submitted there may be no card, but they run in this environment."""
    if importlib.util.find_spec("torch") is None:
        raise QsweepError("device cuda needs PyTorch, which comes with the extra qsweep[gpu]")


def visible() -> list["Device"]:
    """The cards that this process may use. Having none is an error."""
    from qsweep.devices.device_selection import (
        choose_device,  # planning imports neither SciPy nor PyTorch
    )

    count = choose_device("cuda").xp.cuda.device_count()
    return [choose_device(f"cuda:{index}") for index in range(count)]


@contextlib.contextmanager
def reserve(folder: Path) -> Iterator["Device"]:
    """A card that no other job with this folder holds or, if all are held, the first."""
    from qsweep.sweep.file_locks import try_lock  # planning works on systems that have no locks

    devices = visible()
    for index, device in enumerate(devices if len(devices) > 1 else []):
        if lock := try_lock(folder / f"gpu-{socket.gethostname()}-{index}.lock"):
            with lock:
                yield device
            return
    yield devices[0]


class DrawnAhead:
    """Each seed is drawn once, at its largest n, while up to `threads` earlier seeds train.

    Instances must be asked for in the order of `pairs`, by seed. Some may be left out.
    """

    def __init__(self, ensemble: Ensemble, pairs: Iterable[tuple[int, int]], threads: int) -> None:
        largest = dict(sorted(pairs))
        self._ensemble, self._threads, self._waiting = ensemble, threads, deque(largest.items())
        self._pool = ThreadPoolExecutor(threads)
        self._begun: dict[int, Future[Instance]] = {}

    def __call__(self, seed: int, n: int) -> Instance:
        self._begun = {other: draw for other, draw in self._begun.items() if other >= seed}
        while self._waiting and len(self._begun) <= self._threads:
            other, largest = self._waiting.popleft()
            if other >= seed:
                self._begun[other] = self._pool.submit(
                    Instance._from, self._ensemble, largest, other
                )
        return self._begun[seed].result()._leading(n)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
