"""Driving one run through the kernels, in slices between which it can be saved."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qsweep.engines import kernels, stability
from qsweep.engines.flow import SHORTEST_LEAP
from qsweep.engines.problem import OSCILLATING, SHARP, SMOOTH, TOO_FAST, prepare
from qsweep.engines.rosenbrock import Solver, make_solver
from qsweep.engines.sensing import Sensing, choose_sensing
from qsweep.engines.settings import OUTCOMES, UNSTABLE, Training
from qsweep.model.instance import Instance
from qsweep.model.losses import Array

# Steps of oscillation that are borne if the teacher itself is too sharp for the learning rate,
# and if it is not, so that descent may yet settle there.
SHORT_PATIENCE, LONG_PATIENCE = 10_000, 1_000_000
# The edge of stability is located to this share of the time so far.
EDGE_PRECISION = 0.005


@dataclass(frozen=True, eq=False)
class Run:
    """How a run ended."""

    outcome: str
    time: float | None  # the convergence time T; None unless recovered
    final_time: float
    train_loss: float
    population_loss: float
    stable_learning_rate: float | None  # advice, if oscillating or diverged
    student: Array = field(repr=False)  # the final A
    curve: Array = field(repr=False)  # log-spaced rows of (time, train_loss, population_loss)
    learning_rate: float = field(default=0.003, repr=False)  # what `auto` chose, if it was that

    @property
    def spectrum(self) -> Array:
        """The final student's eigenvalues, largest first."""
        if not np.isfinite(self.student).all():
            return np.full(len(self.student), np.nan)
        return np.linalg.eigvalsh(self.student)[::-1].astype(float)


class Trainer:
    """One run in progress. Where it is paused, saved or restored does not affect a bit of it."""

    def __init__(self, instance: Instance, training: Training) -> None:
        self._instance = instance
        rate = training.learning_rate
        if isinstance(rate, str):
            rate = stability.automatic_rate(instance, training.weight_decay)
        self._problem, self._state, self._scratch = prepare(instance, training, rate)
        self._progress = self._state.progress[0]
        self._progress["patience"] = SHORT_PATIENCE
        self._start = self._unpadded(self._state.weights).copy()

    @property
    def time(self) -> float:
        return float(self._progress["time"])

    def snapshot(self) -> dict[str, Any]:
        return {name: array.copy() for name, array in self._state._asdict().items()}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        for name, array in self._state._asdict().items():
            array[:] = snapshot[name]

    def position(self) -> str:
        return f"n = {self._problem.n}, t = {self.time:.4g}"

    def abandon(self) -> Run:
        """End the run where it stands."""
        return self._result("unfinished")

    def advance(self) -> Run | None:
        """Work for a fraction of a second, or one step if that is longer. A Run at the end."""
        p, progress = self._problem, self._progress
        if p.continuous or progress["leaping"]:
            event = self._leap()
        else:
            event = kernels.descend(p, self._state, self._scratch)
            if event == SMOOTH:
                event = self._leap()
        if event == SHARP:
            self._examine_leap()
        elif event == TOO_FAST:
            progress["steps"] = round(self.time / p.learning_rate)
        elif event == OSCILLATING and self._may_yet_settle():
            progress["patience"] = LONG_PATIENCE
        elif event >= 0:
            return self._result(OUTCOMES[event])
        return None

    @functools.cached_property
    def _solver(self) -> tuple[Sensing, Solver]:
        sensing = choose_sensing(self._problem)
        return sensing, make_solver(sensing, self._state)

    def _leap(self) -> int:
        sensing, solver = self._solver
        state = self._state._replace(dual=self._state.dual[: len(sensing.offset)])
        return kernels.leap(self._problem, sensing, state, solver, self._scratch)

    def _unpadded(self, weights: Array) -> Array:
        return weights[: self._problem.m, : self._problem.d]

    def _sharpness(self, weights: Array) -> float:
        return stability.sharpness(self._instance, weights, self._problem.weight_decay)

    @functools.cached_property
    def _teacher_sharpness(self) -> float:
        return stability.teacher_sharpness(self._instance, self._problem.weight_decay)

    def _examine_leap(self) -> None:
        """Allow the proposed leap if descent is stable at its end; else shorten or forbid it."""
        progress, weights = self._progress, self._state.weights
        proposed = self._solver[1].point[: weights.size].reshape(weights.shape)
        if self._problem.learning_rate * self._sharpness(self._unpadded(proposed)) < 2:
            progress["cleared"] = 1
            return
        near = progress["at_edge"] or progress["step_size"] < EDGE_PRECISION * self.time
        progress["step_size"] = 0.0 if near else progress["step_size"] / 4
        if progress["step_size"] < SHORTEST_LEAP * self._problem.learning_rate:
            progress["at_edge"] = 1

    def _may_yet_settle(self) -> bool:
        return (
            self._progress["patience"] < LONG_PATIENCE
            and self._problem.learning_rate * self._teacher_sharpness < 2
        )

    def _result(self, outcome: str) -> Run:
        kernels.finish(self._problem, self._state, self._scratch)
        curve = self._state.curve[: self._progress["samples"]].copy()
        weights = self._unpadded(self._state.weights)
        advice = None
        if outcome in UNSTABLE:
            points = [self._start, weights] if outcome == "oscillating" else [self._start]
            sharpest = max(self._teacher_sharpness, *map(self._sharpness, points))
            advice = stability.stable_rate(sharpest, self._problem.learning_rate)
        with np.errstate(all="ignore"):  # diverged weights may overflow
            student = weights.T @ weights
        return Run(
            outcome=outcome,
            time=self.time if outcome == "recovered" else None,
            final_time=self.time,
            train_loss=float(curve[-1, 1]),
            population_loss=float(curve[-1, 2]),
            stable_learning_rate=advice,
            student=student,
            curve=curve,
            learning_rate=self._problem.learning_rate,
        )
