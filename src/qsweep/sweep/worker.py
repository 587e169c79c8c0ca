"""The worker, which computes one job's runs and certificates and writes them to the store.

It skips results that are stored already. It saves finished results, and a checkpoint of the run in
progress, at regular intervals and when a signal tells it to stop.
"""

import contextlib
import logging
import math
import signal
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.cores_and_memory import blas_threads, is_big
from qsweep._util.errors import SAVED, STOPPED, PluginError, QsweepError
from qsweep.devices.numpy_device import HOST, Device
from qsweep.engines.state.cells import Cells
from qsweep.engines.state.history import spectrum_of
from qsweep.engines.training.plugin_observables import observe
from qsweep.model.instance import Instance
from qsweep.model.sampling import draw_teacher
from qsweep.plugins.slow_call_watchdog import naming_slow_calls
from qsweep.store.arrow_conversion import to_integers
from qsweep.store.run_identity import RunSpec
from qsweep.store.schemas import CURVE_VALUES
from qsweep.store.seed_and_size_sets import Grid
from qsweep.store.shards import ShardSet, Store
from qsweep.sweep import gpu_jobs, plugin_staging
from qsweep.sweep.gpu_jobs import DrawnAhead
from qsweep.sweep.jobs import Job, kernels_of
from qsweep.sweep.plugin_versions import PluginGuard
from qsweep.theory.smallest_unique_n import Boundary, BoundarySearch

log = logging.getLogger("qsweep")

# Finished results are written as a shard once they reach this many rows, distinct seeds or bytes of
# recordings. The values are heuristics: smaller shards make more files, and larger ones make
# aggregation hold more in memory.
SHARD_ROWS, SHARD_SEEDS, SHARD_BYTES = 2000, 250, 32e6
# The attributes of a run's result that are stored unchanged, in columns of the same names.
_COPIED_ATTRIBUTES = [
    *["outcome", "time", "final_time", "train_loss", "population_loss", "mse", "overlap"],
    *["optimal", "learning_rate", "stable_learning_rate"],
]


def late_slope(curve: Array) -> float | None:
    """Return the slope d log E / d log t of the population loss E at the end of a loss curve.

    The curve has rows of (time, training loss, E), at eight times a decade. The slope is taken
    between the last row and the fifth before it, which is about half a decade. It is None if the
    curve has fewer than 8 rows, or if E is 0 or not finite there.
    """
    if len(curve) < 8:
        return None
    (t0, _, e0), (t1, _, e1) = curve[-6::5].tolist()
    if not (e0 > 0 and 0 < e1 < math.inf):
        return None
    return (math.log(e1) - math.log(e0)) / math.log(t1 / t0)


def _stored_values(result: Any) -> dict[str, Any]:
    """Return the values to store for a finished run or certificate, by their column in a shard.

    `result` is the `Run` of a training run, or the `Boundary` of a seed's certificates. A complex
    number is stored as its real part followed by its imaginary part.
    """
    if isinstance(result, Boundary):
        return {"n_not_unique": result.largest_ambiguous, "n_unique": result.smallest_unique}
    return {
        **{name: getattr(result, name) for name in _COPIED_ATTRIBUTES},
        **{f"curve_{name}": result.curve[:, k] for k, name in enumerate(CURVE_VALUES)},
        "late_slope": late_slope(result.curve),
        "final_spectrum": result.spectrum,
        **{f"track_{name}": values.ravel().view(float) for name, values in result._samples.items()},
    }


class _SaveTimer:
    """A timer that tells a worker when to save: at regular intervals, and after a stop signal."""

    def __init__(self, interval: float) -> None:
        self._interval, self._saved_at, self.stopping = interval, time.monotonic(), False

    def stop(self, *_: object) -> None:
        """Note that the worker must save and stop. This is the handler of SIGTERM and SIGINT."""
        self.stopping = True

    def due(self) -> bool:
        """Return whether to save, because the interval has passed or a stop signal has come."""
        return self.stopping or time.monotonic() - self._saved_at >= self._interval

    def saved(self) -> None:
        """Restart the interval after a save or, if a stop signal has come, raise QsweepError."""
        if self.stopping:
            raise QsweepError(f"{STOPPED}; all work so far is saved")
        self._saved_at = time.monotonic()


class _Part:
    """The part of a job that belongs to one run spec, and so is stored in one shard set.

    It computes one (seed, n) at a time, and buffers the finished rows until it writes a shard.
    """

    def __init__(
        self,
        shard_set: ShardSet,
        seeds: list[int],
        timer: _SaveTimer,
        device: Device,
        guard: PluginGuard,
    ) -> None:
        self._device, self._guard, self._cells = device, guard, Cells()
        self._drawn_ahead: DrawnAhead | None = None
        self._spec, self._shard_set, self._timer = shard_set.spec, shard_set, timer
        self._seed_range, self._remaining = (min(seeds), max(seeds)), len(seeds)
        self._rows: list[dict[str, Any]] = []
        self._buffered_seeds: set[int] = set()
        self._buffered_bytes = 0
        self._scan_store()

    def draw_ahead(self, pairs: list[tuple[int, int]], threads: int) -> DrawnAhead:
        """Have `threads` background threads draw the instances of the pairs not yet stored.

        Returns the source of those instances, which the caller must close.
        """
        self._drawn_ahead = DrawnAhead(self._spec.ensemble, set(pairs) - self._stored, threads)
        return self._drawn_ahead

    def do(self, seed: int, n: int) -> str:
        """Compute the result for this seed and n unless it is stored, and save if that is due.

        Returns the label under which the job counts the result: a run's outcome, "certified seeds",
        "failed" or "already stored".
        """
        kind = "already stored"
        if (seed, n) not in self._stored:
            row = {"seed": seed, "n": n, **self._attempt(seed, n)}
            self._rows.append(row)
            self._buffered_seeds.add(seed)
            self._buffered_bytes += sum(row[k].nbytes for k in row if k.startswith("track_"))
            kind = "failed" if "error" in row else row.get("outcome", "certified seeds")
        self._remaining -= 1
        if self._timer.due():
            self._save("")
        elif (
            len(self._rows) >= SHARD_ROWS
            or len(self._buffered_seeds) >= SHARD_SEEDS
            or self._buffered_bytes >= SHARD_BYTES
        ):
            self.flush()
        return kind

    def flush(self) -> None:
        """Write the buffered rows as one shard, after checking the plugins' data files."""
        rows, self._rows, self._buffered_seeds, self._buffered_bytes = self._rows, [], set(), 0
        if rows:
            self._guard.check_files()
            self._shard_set.add(rows)

    def _scan_store(self) -> None:
        """Read which (seed, n) pairs the store has results for, and which it has checkpoints for.

        This is repeated after each save, since another worker may be running the same job.
        """
        self._stored: set[tuple[int, int]] = set()
        for table in self._shard_set.scan(*self._seed_range, ["seed", "n"]):
            keys = (to_integers(table[name]).tolist() for name in ("seed", "n"))
            self._stored.update(zip(*keys, strict=True))
        self._checkpointed = self._shard_set.checkpoints()

    def _start(self, seed: int, n: int) -> tuple[Any, Instance | None]:
        """Return a new trainer with its instance, or a `BoundarySearch` for a seed's certificates.

        Both have the methods `advance`, `snapshot`, `restore` and `position`.
        """
        ensemble, training = self._spec.ensemble, self._spec.training
        if training is None:
            return BoundarySearch.of_seed(ensemble, seed, self._device, self._spec.criterion), None
        from qsweep.engines.training.multiple_starts import trainer_for

        instance = (
            self._drawn_ahead(seed, n) if self._drawn_ahead else Instance._from(ensemble, n, seed)
        )
        recording = self._shard_set.recording
        return trainer_for(instance, training, recording, self._device, self._cells), instance

    def _attempt(self, seed: int, n: int) -> dict[str, Any]:
        """Compute one result and return its column values, or {"error": message} if it fails.

        One run's error thus does not fail its whole job. A stop signal, or trouble with the machine
        that the next run would meet too, is still raised.
        """
        try:
            with self._device.reporting_failures():
                return self._compute(seed, n)
        except Exception as error:
            if isinstance(error, QsweepError | MemoryError) and not isinstance(error, PluginError):
                raise
            log.info("seed %d, n = %d of %s failed", seed, n, self._spec.key, exc_info=True)
            kind = "" if isinstance(error, PluginError) else f"{type(error).__name__}: "
            return {"error": f"{kind}{error}"}

    def _compute(self, seed: int, n: int) -> dict[str, Any]:
        """Compute one run or certificate to its end, and return its column values.

        The computation resumes from its checkpoint if there is one, and writes a new checkpoint
        whenever a save is due.
        """
        checkpoint = (
            self._shard_set.load_checkpoint(seed, n) if (seed, n) in self._checkpointed else None
        )
        began = time.process_time()
        task, instance = self._start(seed, n)
        if checkpoint is not None:
            task.restore(checkpoint)
            began -= float(checkpoint["cpu_seconds"])
            log.info("resuming seed %d at %s", seed, task.position())
        while (result := task.advance()) is None:
            if self._timer.due():
                self._guard.check_files()
                spent = time.process_time() - began
                self._shard_set.save_checkpoint(seed, n, {**task.snapshot(), "cpu_seconds": spent})
                self._save(f"; seed {seed} is at {task.position()}")
        values, ensemble = _stored_values(result), self._spec.ensemble
        for use in self._shard_set.recording.plugin_observables:
            assert instance is not None and self._spec.training is not None
            with np.errstate(all="ignore"):
                (value,) = observe(use, result.student[None], instance, self._spec.training)
            values[f"last_{use.name}"] = None if value.ndim else value
        if ensemble.has_custom_teacher:  # readers of the tables cannot draw such a teacher again
            values["teacher_spectrum"] = spectrum_of(draw_teacher(ensemble, seed))
        return values | {"cpu_seconds": time.process_time() - began}

    def _save(self, detail: str) -> None:
        """Store the finished rows, log the progress followed by `detail`, and stop if signalled."""
        self.flush()
        log.info("%s %d to go in %s%s", SAVED, self._remaining, self._spec.key, detail)
        self._timer.saved()
        self._scan_store()


class Worker:
    """The runner of one job, which writes its results to the store in the folder `output`.

    Attributes:
        counts: How many results had each outcome, failed, or were already stored.
    """

    def __init__(self, output: Path, job: Job) -> None:
        self._store, self._job = Store(output, repair=True), job
        self._lock_folder = output / ".work"
        self._timer = _SaveTimer(job.checkpoint_seconds)
        self.counts: Counter[str] = Counter()

    def run(self, threads: int = 1) -> None:
        """Compute all of the job's results, using up to `threads` cores.

        On SIGTERM or SIGINT, the work so far is saved and QsweepError is raised.
        """
        previous_handlers = {
            sig: signal.signal(sig, self._timer.stop) for sig in (signal.SIGTERM, signal.SIGINT)
        }
        total = sum(grid.total for _, grid in self._job.parts)
        log.info("started, with %d to do in about %.0f s", total, self._job.seconds)
        gpu = (
            gpu_jobs.reserve(self._lock_folder)
            if self._job.gpu_bytes
            else contextlib.nullcontext(HOST)
        )
        try:
            specs = [spec for spec, _ in self._job.parts]
            staged = plugin_staging.load_staged(self._store, self._job.code, specs)
            with blas_threads(1), gpu as device, naming_slow_calls(), staged:
                for spec, grid in self._job.parts:
                    self._run_part(spec, grid, threads, device)
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def _checked_plugins(self, spec: RunSpec, grid: Grid) -> PluginGuard:
        """Check that the plugins of these runs still behave as they did at the sweep's launch.

        Returns the guard that goes on to watch the plugins' data files.
        """
        guard, ensemble = PluginGuard(self._store), spec.ensemble
        for use in sorted(spec.uses, key=lambda use: use.kind != "sensing"):
            guard.verify(use, ensemble, dict(use.arguments))
        for use in grid.recording.plugin_observables if spec.training else ():
            guard.verify(use, ensemble, spec.arguments())
        return guard

    def _run_part(self, spec: RunSpec, grid: Grid, threads: int, device: Device) -> None:
        """Compute and store every (seed, n) pair of one run spec's grid, on the given device."""
        for name in kernels_of(spec) if device is HOST else []:
            from qsweep.engines.training.trainer import (
                load_kernels,  # imported here, since a job of certificates needs no numba
            )

            load_kernels(*name.split("."))  # up front, so that no run's CPU time includes it
        seeds, sizes = grid.pairs()
        shard_set, guard = (
            self._store.shard_set(spec, grid.recording),
            self._checked_plugins(spec, grid),
        )
        part = _Part(shard_set, seeds, self._timer, device, guard)
        pairs = list(zip(seeds, sizes, strict=True))
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(part.flush)
            if spec.training is not None and device is not HOST:
                cleanup.callback(part.draw_ahead(pairs, max(threads - 1, 1)).close)
            for seed, n in pairs:
                multithreaded = device is HOST and threads > 1 and is_big(n, spec.ensemble.d)
                with blas_threads(threads if multithreaded else None):
                    self.counts[part.do(seed, n)] += 1
