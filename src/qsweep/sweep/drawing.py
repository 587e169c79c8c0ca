"""Drawing instances ahead, so that a card need not wait for the host."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from qsweep.model.instance import Instance
from qsweep.model.model_settings import Ensemble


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
