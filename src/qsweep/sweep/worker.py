"""Running one job: compute what the store lacks, and save often and when told to stop."""

import contextlib
import logging
import math
import signal
import time
from collections import Counter
from pathlib import Path
from typing import Any

from qsweep._util.array_types import Array
from qsweep._util.errors import SAVED, STOPPED, PluginError, QsweepError
from qsweep._util.machine import blas_threads, is_big
from qsweep.devices.numpy_device import HOST, Device
from qsweep.engines.state.history import spectrum_of
from qsweep.model.instance import Instance
from qsweep.model.sampling import draw_teacher
from qsweep.plugins.watchdog import naming_slow_calls
from qsweep.store.arrow_conversion import to_integers
from qsweep.store.identity import RunSpec
from qsweep.store.run_grid import Grid
from qsweep.store.schemas import CURVE_VALUES
from qsweep.store.shards import ShardSet, Store
from qsweep.sweep import gpu_jobs, staging
from qsweep.sweep.gpu_jobs import DrawnAhead
from qsweep.sweep.jobs import Job, kernels_of
from qsweep.sweep.plugin_versions import Guard
from qsweep.theory.smallest_unique_n import Boundary, BoundarySearch

log = logging.getLogger("qsweep")

# Bounds on a shard, which let aggregation read a few at a time.
SHARD_ROWS, SHARD_SEEDS, SHARD_BYTES = 2000, 250, 32e6
_AS_THEY_ARE = [
    *["outcome", "time", "final_time", "train_loss", "population_loss", "mse", "overlap"],
    *["optimal", "learning_rate", "stable_learning_rate"],
]


def late_slope(curve: Array) -> float | None:
    """d log E/d log t over about the last half-decade of a curve."""
    if len(curve) < 8:
        return None
    (t0, _, e0), (t1, _, e1) = curve[-6::5].tolist()
    if not (e0 > 0 and 0 < e1 < math.inf):
        return None
    return (math.log(e1) - math.log(e0)) / math.log(t1 / t0)


def _cells(result: Any) -> dict[str, Any]:
    """A Boundary or a Run, as part of a shard's row."""
    if isinstance(result, Boundary):
        return {"n_not_unique": result.largest_ambiguous, "n_unique": result.smallest_unique}
    return {
        **{name: getattr(result, name) for name in _AS_THEY_ARE},
        **{f"curve_{name}": result.curve[:, k] for k, name in enumerate(CURVE_VALUES)},
        "late_slope": late_slope(result.curve),
        "final_spectrum": result.spectrum,
        **{f"track_{name}": values.ravel() for name, values in result._samples.items()},
    }


class _Clock:
    """When a worker should save: now and then, and once it has been told to stop."""

    def __init__(self, interval: float) -> None:
        self._interval, self._saved_at, self.stopping = interval, time.monotonic(), False

    def stop(self, *_: object) -> None:
        self.stopping = True

    def due(self) -> bool:
        return self.stopping or time.monotonic() - self._saved_at >= self._interval

    def saved(self) -> None:
        if self.stopping:
            raise QsweepError(f"{STOPPED}; all work so far is saved")
        self._saved_at = time.monotonic()


class _Part:
    """The work of a job on one shelf, and the finished rows that are not yet stored."""

    def __init__(
        self, shard_set: ShardSet, seeds: list[int], clock: _Clock, device: Device, guard: Guard
    ) -> None:
        self._device, self._guard = device, guard
        self._ahead: DrawnAhead | None = None
        self._spec, self._shard_set, self._clock = shard_set.spec, shard_set, clock
        self._seed_range, self._left = (min(seeds), max(seeds)), len(seeds)
        self._rows: list[dict[str, Any]] = []
        self._seeds_held: set[int] = set()
        self._bytes_held = 0
        self._look()

    def draw_ahead(self, pairs: list[tuple[int, int]], threads: int) -> DrawnAhead:
        self._ahead = DrawnAhead(self._spec.ensemble, set(pairs) - self._stored, threads)
        return self._ahead

    def do(self, seed: int, n: int) -> str:
        """Compute one result unless it is stored. Returns what to count it as."""
        kind = "already stored"
        if (seed, n) not in self._stored:
            row = {"seed": seed, "n": n, **self._attempt(seed, n)}
            self._rows.append(row)
            self._seeds_held.add(seed)
            self._bytes_held += sum(row[k].nbytes for k in row if k.startswith("track_"))
            kind = "failed" if "error" in row else row.get("outcome", "certified seeds")
        self._left -= 1
        if self._clock.due():
            self._save("")
        elif (
            len(self._rows) >= SHARD_ROWS
            or len(self._seeds_held) >= SHARD_SEEDS
            or self._bytes_held >= SHARD_BYTES
        ):
            self.flush()
        return kind

    def flush(self) -> None:
        rows, self._rows, self._seeds_held, self._bytes_held = self._rows, [], set(), 0
        if rows:
            self._guard.check_files()
            self._shard_set.add(rows)

    def _look(self) -> None:
        """See what is stored by now, since another worker may have the same job."""
        self._stored: set[tuple[int, int]] = set()
        for table in self._shard_set.scan(*self._seed_range, ["seed", "n"]):
            keys = (to_integers(table[name]).tolist() for name in ("seed", "n"))
            self._stored.update(zip(*keys, strict=True))
        self._midway = self._shard_set.checkpoints()

    def _start(self, seed: int, n: int) -> Any:
        """A Trainer or a BoundarySearch: both have advance, snapshot and restore."""
        ensemble, training = self._spec.ensemble, self._spec.training
        if training is None:
            return BoundarySearch.of_seed(ensemble, seed, self._device)
        from qsweep.engines.training.multiple_starts import trainer_for

        instance = self._ahead(seed, n) if self._ahead else Instance._from(ensemble, n, seed)
        return trainer_for(instance, training, self._shard_set.recording, self._device)

    def _attempt(self, seed: int, n: int) -> dict[str, Any]:
        """The result's cells or, so that one run does not fail its whole job, its error."""
        try:
            with self._device.reporting_failures():
                return self._compute(seed, n)
        except Exception as error:
            if isinstance(error, QsweepError | MemoryError) and not isinstance(error, PluginError):
                raise  # a signal, or trouble with the machine, which the next run would meet too
            log.info("seed %d, n = %d of %s failed", seed, n, self._spec.key, exc_info=True)
            kind = "" if isinstance(error, PluginError) else f"{type(error).__name__}: "
            return {"error": f"{kind}{error}"}

    def _compute(self, seed: int, n: int) -> dict[str, Any]:
        saved = self._shard_set.load_checkpoint(seed, n) if (seed, n) in self._midway else None
        began = time.process_time()
        task = self._start(seed, n)
        if saved is not None:
            task.restore(saved)
            began -= float(saved["cpu_seconds"])
            log.info("resuming seed %d at %s", seed, task.position())
        while (result := task.advance()) is None:
            if self._clock.due():
                self._guard.check_files()
                spent = time.process_time() - began
                self._shard_set.save_checkpoint(seed, n, {**task.snapshot(), "cpu_seconds": spent})
                self._save(f"; seed {seed} is at {task.position()}")
        cells, ensemble = _cells(result), self._spec.ensemble
        if ensemble.has_custom_teacher:  # which no reader of the tables could draw again
            cells["teacher_spectrum"] = spectrum_of(draw_teacher(ensemble, seed))
        return cells | {"cpu_seconds": time.process_time() - began}

    def _save(self, detail: str) -> None:
        self.flush()
        log.info("%s %d to go in %s%s", SAVED, self._left, self._spec.key, detail)
        self._clock.saved()
        self._look()


class Worker:
    def __init__(self, output: Path, job: Job) -> None:
        self._store, self._job = Store(output, repair=True), job
        self._locks = output / ".work"
        self._clock = _Clock(job.checkpoint_seconds)
        self.counts: Counter[str] = Counter()

    def run(self, threads: int = 1) -> None:
        """Do the job. On SIGTERM or SIGINT, save and raise."""
        previous = {s: signal.signal(s, self._clock.stop) for s in (signal.SIGTERM, signal.SIGINT)}
        total = sum(grid.total for _, grid in self._job.parts)
        log.info("started, with %d to do in about %.0f s", total, self._job.seconds)
        gpu = gpu_jobs.reserve(self._locks) if self._job.gpu_bytes else contextlib.nullcontext(HOST)
        try:
            specs = [spec for spec, _ in self._job.parts]
            provided = staging.provided(self._store, self._job.code, specs)
            with blas_threads(1), gpu as device, naming_slow_calls(), provided:
                for spec, grid in self._job.parts:
                    self._run_part(spec, grid, threads, device)
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _checked_plugins(self, spec: RunSpec, grid: Grid) -> Guard:
        """Check that the pieces are the versions that the launch found."""
        guard, ensemble = Guard(self._store), spec.ensemble
        for use in sorted(spec.uses, key=lambda use: use.kind != "sensing"):
            guard.admit(use, ensemble, dict(use.arguments))
        for use in grid.recording.own if spec.training else ():
            guard.admit(use, ensemble, spec.arguments())
        return guard

    def _run_part(self, spec: RunSpec, grid: Grid, threads: int, device: Device) -> None:
        for name in kernels_of(spec) if device is HOST else []:
            from qsweep.engines.training.trainer import (
                load_kernels,  # certificates alone need no numba
            )

            load_kernels(*name.split("."))  # now, so that no run's CPU time includes it
        seeds, sizes = grid.pairs()
        shard_set, guard = (
            self._store.shard_set(spec, grid.recording),
            self._checked_plugins(spec, grid),
        )
        part = _Part(shard_set, seeds, self._clock, device, guard)
        pairs = list(zip(seeds, sizes, strict=True))
        with contextlib.ExitStack() as ending:
            ending.callback(part.flush)
            if spec.training is not None and device is not HOST:
                ending.callback(part.draw_ahead(pairs, max(threads - 1, 1)).close)
            for seed, n in pairs:
                shared = device is HOST and threads > 1 and is_big(n, spec.ensemble.d)
                with blas_threads(threads if shared else None):
                    self.counts[part.do(seed, n)] += 1
