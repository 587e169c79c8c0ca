"""Running one job: compute what the store lacks, and save often and when told to stop."""

import logging
import math
import signal
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from qsweep.errors import QsweepError
from qsweep.machine import blas_threads, is_big
from qsweep.model.instance import Instance
from qsweep.model.losses import Array
from qsweep.store.arrays import to_integers
from qsweep.store.identity import Subject
from qsweep.store.schemas import CURVE_VALUES
from qsweep.store.shelves import Store
from qsweep.sweep.jobs import Job
from qsweep.theory.boundary import Boundary, BoundarySearch

log = logging.getLogger("qsweep")

# Bounds on a shard, which let aggregation read a few at a time.
SHARD_ROWS, SHARD_SEEDS = 2000, 250


def late_slope(curve: Array) -> float | None:
    """d log E/d log t over about the last half-decade of a curve."""
    if len(curve) < 8 or not (curve[[-6, -1], 2] > 0).all() or not np.isfinite(curve[-1, 2]):
        return None
    (t0, _, e0), (t1, _, e1) = curve[-6], curve[-1]
    return (math.log(e1) - math.log(e0)) / math.log(t1 / t0)


def _cells(result: Any) -> dict[str, Any]:
    """A Boundary or a Run, as part of a shard's row."""
    if isinstance(result, Boundary):
        return {"n_not_unique": result.largest_ambiguous, "n_unique": result.smallest_unique}
    names = "outcome time final_time train_loss population_loss stable_learning_rate".split()  # noqa: SIM905
    return {
        **{name: getattr(result, name) for name in names},
        **{f"curve_{name}": result.curve[:, k] for k, name in enumerate(CURVE_VALUES)},
        "learning_rate": result.learning_rate,
        "late_slope": late_slope(result.curve),
        "final_spectrum": result.spectrum,
    }


class Worker:
    def __init__(self, output: Path, job: Job) -> None:
        self._store, self._job = Store(output, repair=True), job
        self._saved_at = time.monotonic()
        self._stopping = False
        self._left = sum(len(seeds) for _, seeds, _ in job.parts)
        self.counts: Counter[str] = Counter()

    def run(self, threads: int = 1) -> None:
        """Do the job. On SIGTERM or SIGINT, save and raise."""

        def stop(*_: object) -> None:
            self._stopping = True

        self._threads = threads
        previous = {s: signal.signal(s, stop) for s in (signal.SIGTERM, signal.SIGINT)}
        log.info("started, with %d to do in about %.0f s", self._left, self._job.seconds)
        try:
            with blas_threads(1):
                for settings, seeds, sizes in self._job.parts:
                    self._run_part(Subject.from_settings(settings), seeds, sizes)
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _run_part(self, subject: Subject, seeds: list[int], sizes: list[int]) -> None:
        self._subject, self._shelf = subject, self._store.shelf(subject)
        self._rows: list[dict[str, Any]] = []
        self._seed_range = min(seeds), max(seeds)
        self._seeds_held: set[int] = set()
        self._look()
        try:
            for seed, n in zip(seeds, sizes, strict=True):
                if (seed, n) in self._stored:
                    self.counts["already stored"] += 1
                else:
                    shared = self._threads > 1 and is_big(n, subject.ensemble.d)
                    with blas_threads(self._threads if shared else None):
                        row = {"seed": seed, "n": n, **self._compute(seed, n)}
                    self._rows.append(row)
                    self._seeds_held.add(seed)
                    self.counts[row.get("outcome", "certified seeds")] += 1
                self._left -= 1
                if self._due():
                    self._save("")
                elif len(self._rows) >= SHARD_ROWS or len(self._seeds_held) >= SHARD_SEEDS:
                    self._flush()
        finally:
            self._flush()

    def _look(self) -> None:
        """See what is stored by now, since another worker may have the same job."""
        self._stored: set[tuple[int, int]] = set()
        for table in self._shelf.scan(*self._seed_range, ["seed", "n"]):
            keys = (to_integers(table[name]).tolist() for name in ("seed", "n"))
            self._stored.update(zip(*keys, strict=True))
        self._midway = self._shelf.checkpoints()

    def _start(self, seed: int, n: int) -> Any:
        """A Trainer or a BoundarySearch: both have advance, snapshot and restore."""
        ensemble, training = self._subject.ensemble, self._subject.training
        if training is None:
            return BoundarySearch.of_seed(ensemble, seed)
        from qsweep.engines.trainer import Trainer  # certificates alone need no kernels

        self._began = time.process_time()
        return Trainer(Instance._from(ensemble, n, seed), training)

    def _compute(self, seed: int, n: int) -> dict[str, Any]:
        self._began = time.process_time()
        task = self._start(seed, n)
        saved = self._shelf.load_checkpoint(seed, n) if (seed, n) in self._midway else None
        if saved is not None:
            task.restore(saved)
            self._began -= float(saved["cpu_seconds"])
            log.info("resuming seed %d at %s", seed, task.position())
        while (result := self._advance(task, seed, n)) is None:
            if self._due():
                spent = time.process_time() - self._began
                self._shelf.save_checkpoint(seed, n, {**task.snapshot(), "cpu_seconds": spent})
                self._save(f"; seed {seed} is at {task.position()}")
        return {**_cells(result), "cpu_seconds": time.process_time() - self._began}

    @staticmethod
    def _advance(task: Any, seed: int, n: int) -> Any:
        try:
            return task.advance()
        except (ArithmeticError, RuntimeError, np.linalg.LinAlgError) as error:
            log.warning("seed %d, n = %d is left unfinished: %r", seed, n, error)
            return task.abandon()

    def _due(self) -> bool:
        return self._stopping or time.monotonic() - self._saved_at >= self._job.checkpoint_seconds

    def _flush(self) -> None:
        rows, self._rows, self._seeds_held = self._rows, [], set()
        if rows:
            self._shelf.add(rows)

    def _save(self, detail: str) -> None:
        self._flush()
        log.info("saved, in %s, with %d to go%s", self._subject.key, self._left, detail)
        if self._stopping:
            raise QsweepError("stopped by a signal; all work so far is saved")
        self._look()
        self._saved_at = time.monotonic()
