"""Driving one run with any method, in slices between which it can be saved."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from qsweep.engines import stability
from qsweep.engines.course import Method, Setting
from qsweep.engines.recording import NOTHING, Recording
from qsweep.engines.registry import ENGINES
from qsweep.engines.run import Run, closeness, is_optimal
from qsweep.engines.settings import UNSTABLE, Training
from qsweep.model.instance import Instance
from qsweep.model.sensing import RANK_ONE
from qsweep.plugins import load


class Trainer:
    """One run in progress. Where it is paused, saved or restored does not affect a bit of it."""

    def __init__(
        self, instance: Instance, training: Training, recording: Recording = NOTHING
    ) -> None:
        self.setting = Setting(instance, training)
        if recording.record:
            self.setting.follow(recording)
        self._method: Method = load(ENGINES[training.engine].method)(self.setting)
        self._outcome: str | None = None

    def _state(self) -> dict[str, Any]:
        return self.setting.state() | self.setting.track.state() | self._method.state()

    def snapshot(self) -> dict[str, Any]:
        return {name: array.copy() for name, array in self._state().items()}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """From a snapshot with the same recording, unless this run has none."""
        for name, array in self._state().items():
            array[:] = snapshot[name]

    def position(self) -> str:
        return f"n = {self.setting.instance.n}, t = {self.setting.time:.4g}"

    def work(self) -> None:
        """For a fraction of a second, or one step if that is longer."""
        self._outcome = self._outcome or self._method.advance()

    def advance(self) -> Run | None:
        """`work`, and give a Run at the end."""
        self.work()
        return None if self._outcome is None else self._result(self._outcome)

    def _advice(self, outcome: str) -> float:
        setting = self.setting
        points = [setting.start, setting.weights] if outcome == "oscillating" else [setting.start]
        sharpest = max(setting.teacher_sharpness, *map(setting.sharpness, points))
        rate, instance = stability.stable_rate(sharpest, setting.rate), setting.instance
        plain = not ENGINES[setting.training.engine].takes
        if not plain or len(setting.start) < instance.d or instance.noise.any():
            return min(rate, stability.automatic_rate(instance, setting.training))  # less is known
        return rate

    def _result(self, outcome: str) -> Run:
        setting = self.setting
        descent = self._method.conclude()
        rows, filled = setting.curve
        curve = rows[: filled[0]].copy()
        with np.errstate(all="ignore"):  # diverged weights may overflow
            student = setting.weights.T @ setting.weights
        return Run(
            outcome=outcome,
            time=setting.time if outcome == "recovered" else None,
            final_time=setting.time,
            train_loss=float(curve[-1, 1]),
            population_loss=float(curve[-1, 2]),
            stable_learning_rate=self._advice(outcome) if outcome in UNSTABLE else None,
            student=student,
            curve=curve,
            learning_rate=setting.rate,
            _samples=setting.samples(),
            **closeness(student, setting.instance.teacher),
            optimal=outcome != "diverged"
            and is_optimal(
                setting.instance,
                student,
                descent=descent,
                train=curve[-1, 1],
                decay=setting.decay,
                stopped=outcome == "recovered",
            ),
        )


@functools.cache
def load_kernels(engine: str, sensing: str = RANK_ONE) -> None:
    """Compile an engine's kernels, or load them from the cache, by a run that uses them all."""
    training = Training(engine=engine, learning_rate=1e-4, max_steps=1000)
    trainer = Trainer(Instance.draw(d=2, m_star=1, n=3, sensing=sensing), training)
    while trainer.advance() is None:
        pass
