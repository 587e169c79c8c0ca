"""What the trainer does at a point that a run has reached: sample it, and judge it.

The loop of one run: its samples, its budget, its end and its checkpoints, with any method.
"""

import functools
from collections.abc import Mapping

import numpy as np

from qsweep.devices.numpy_device import HOST, Device, fill, to_host
from qsweep.engines.choice import FEW_UNITS
from qsweep.engines.objectives import hessian_spectrum, sharpness_and_rates
from qsweep.engines.objectives.objective import Point
from qsweep.engines.objectives.objective_factory import objective_of
from qsweep.engines.objectives.whitening import as_given, is_beyond_float64
from qsweep.engines.recording import NOTHING, Recording
from qsweep.engines.settings import AUTO, UNSTABLE, Training
from qsweep.engines.solvers.base_solver import Reached, Solver, State
from qsweep.engines.state import stopping
from qsweep.engines.state.history import add_sample, closeness
from qsweep.engines.state.stopping import RUNNING, STALLED, UNFINISHED
from qsweep.engines.state.task import Task
from qsweep.engines.training.optimality import is_optimal, moves_along_faint_inputs
from qsweep.engines.training.plugin_observables import observe
from qsweep.engines.training.run_result import Run
from qsweep.engines.training.solver_classes import SOLVER_CLASSES
from qsweep.model.instance import Instance
from qsweep.model.sensing import RANK_ONE


def check(solver: Solver, reached: Reached) -> str | None:
    """The outcome, if the run ends here."""
    task, point = solver.task, reached.point
    history, limits, time = task.history, task.limits, task.time + task.slack
    history.observe_until(time, solver.point_at)
    if time >= history.next_sample * task.rate:
        add_sample(history.curve, task.time, train=point.train, population=point.population)
    event = stopping.crossed(limits, point.population)
    if event == RUNNING and reached.thorough:
        event = stopping.settled(limits, point, solver.stall_tests)
        if event == STALLED and solver.escape(point):
            event = RUNNING
    return stopping.outcome(UNFINISHED if event == RUNNING and time >= limits.horizon else event)


class Trainer:
    """One run in progress. Where it is paused, saved or restored does not affect a bit of it."""

    def __init__(
        self,
        instance: Instance,
        training: Training,
        recording: Recording = NOTHING,
        device: Device = HOST,
    ) -> None:
        self._given = instance, training, recording, device
        self._begin(rate=None)

    def _begin(self, rate: float | None) -> None:
        self.task = Task(*self._given, rate=rate)
        self.solver = SOLVER_CLASSES[self.task.choice.solver](self.task)

    def _shared_state(self) -> State:
        return self.task.arrays | self.task.history.state()

    def snapshot(self) -> State:
        state = self._shared_state() | self.solver.state()
        copies = {name: to_host(array).copy(order="K") for name, array in state.items()}
        return copies | {"learning_rate": np.array(self.task.rate)}

    def restore(self, snapshot: Mapping[str, np.ndarray]) -> None:
        """From a snapshot with the same recording, unless this run has none."""
        if (rate := float(snapshot.get("learning_rate", self.task.rate))) != self.task.rate:
            self._begin(rate)
        for name, array in self._shared_state().items():
            fill(array, snapshot[name])
        self.solver.restore(snapshot)

    def position(self) -> str:
        return f"n = {self.task.instance.n}, t = {self.task.time:.4g}"

    def advance(self) -> Run | None:
        """Work for a fraction of a second, or one step if that is longer. At last, the result."""
        with np.errstate(all="ignore"):  # a diverging run overflows
            outcome = self._move()
            if outcome in (None, "unfinished"):
                outcome = self._end_if_exhausted() or outcome
            if outcome is None:
                return None
            advice = self._advice(outcome) if self._has_stable_rate(outcome) else None
            return None if advice and self._tries_again(advice) else self._result(outcome, advice)

    def _has_stable_rate(self, outcome: str) -> bool:
        """Whether a lower learning rate would cure this outcome."""
        if outcome not in UNSTABLE or not self.task.training.uses_rate:
            return False
        return outcome == "diverged" or not self.task.objective.has_kink

    def _tries_again(self, advice: float) -> bool:
        """An automatic rate that proves unstable is lowered, and the run begun anew."""
        task, automatic = self.task, self.task.training.learning_rate == AUTO
        start = task.objective_for_rates.at(task.start)
        rate = sharpness_and_rates.lowered_rate(start, advice) if automatic else None
        if rate:
            self._begin(rate)
        return bool(rate)

    def _move(self) -> str | None:
        task, solver, history = self.task, self.solver, self.task.history
        observation = np.inf if solver.interpolates else history.next_observation
        found = solver.advance(min(task.next_stop, observation))
        if isinstance(found, Reached):
            return check(solver, found)
        if not solver.interpolates:
            history.observe_until(task.time + task.slack, solver.point_at)
        return found

    def _end_if_exhausted(self) -> str | None:
        """A run that only rounding moves has stalled. A perfect fit just waits out its budget."""
        task, tests = self.task, self.solver.stall_tests
        if not (tests.overfits and stopping.is_flat(task.limits, task.history.samples)):
            return None
        point = self.solver.point()
        if not stopping.is_exhausted(task.limits, point, tests):
            return None
        if not (task.training.traits.timed and stopping.is_rounding(task.limits, point.fit.misfit)):
            return "stalled"
        history, end = task.history, task.limits.horizon
        while (time := history.next_sample * task.rate) < end:
            add_sample(history.curve, time, train=point.train, population=point.population)
        history.observe_until(end, lambda _: point)
        task.time = end
        return "unfinished"

    def _advice(self, outcome: str) -> float:
        task, objective = self.task, self.task.objective_for_rates
        ends = [task.start, task.weights] if outcome == "oscillating" else [task.start]
        points = [sharpness_and_rates.target(objective), *map(objective.at, ends)]
        rate = sharpness_and_rates.stable_rate(
            max(map(sharpness_and_rates.sharpness, points)), task.rate
        )
        plain = task.training.is_ordinary and not task.training.traits.takes
        plain &= not task.instance.noise.any()
        if plain and len(task.start) >= task.instance.d:
            return rate
        # Less is known of where such a run ends.
        return min(
            rate, sharpness_and_rates.automatic_rate(objective, task.training, task.instance.n)
        )

    def _result(self, outcome: str, advice: float | None) -> Run:
        task, point = self.task, self.solver.point()
        add_sample(task.history.curve, task.time, train=point.train, population=point.population)
        at_its_end = not task.training.traits.timed and outcome != "unfinished"
        if at_its_end and point.population < task.training.threshold:
            outcome = "recovered"
        timed = task.training.traits.timed
        if timed and outcome == "stalled" and moves_along_faint_inputs(task.limits, point):
            outcome = "unfinished"  # it moves too slowly to be followed
        return result_at(
            point,
            task,
            outcome,
            final_time=task.time,
            learning_rate=task.rate,
            advice=advice,
            curve=task.history.samples.copy(),
            samples=self._recorded(point),
        )

    def _recorded(self, point: Point) -> dict[str, np.ndarray]:
        """With what is worked out afterwards from the students and weights on the way."""
        task, (instance, training, recording, _) = self.task, self._given
        samples = task.history.close(point, end=task.time, slack=task.slack)
        if recording.needs_weights:
            samples["weights"] = task.factor.weights(samples["weights"])
        if "hessian" in recording.record:
            samples |= hessian_spectrum.along_a_run(
                objective_of(instance, training), samples["weights"]
            )
        for use in recording.own:
            samples[use.name] = observe(use, samples["student"], instance, training)
        return {name: samples[name] for name in ("time", *recording.kept) if samples}


def result_at(
    point: Point,
    task: Task,
    outcome: str,
    *,
    final_time: float,
    learning_rate: float,
    advice: float | None,
    curve: np.ndarray,
    samples: dict[str, np.ndarray],
) -> Run:
    recovered, basis = outcome == "recovered", task.basis
    student, weights = as_given(point, basis)
    mse, overlap = closeness(student, (basis.original if basis else task.instance).teacher)
    inexact = bool(
        basis and weights is not None and is_beyond_float64(student, weights, basis.original)
    )
    may_be_optimal = outcome != "diverged" and not inexact
    return Run(
        outcome=outcome,
        time=final_time if recovered else None,
        final_time=final_time,
        train_loss=point.train,
        population_loss=point.population,
        stable_learning_rate=advice,
        student=student,
        curve=curve,
        learning_rate=learning_rate,
        mse=mse,
        overlap=overlap,
        optimal=may_be_optimal and is_optimal(task.limits, point, stopped=recovered),
        _samples=samples,
        _weights=None if weights is None else (task.factor, weights),
        _beyond_float64=inexact,
    )


@functools.cache
def load_kernels(engine: str, sensing: str = RANK_ONE) -> None:
    """Compile an engine's kernels, or load them from the cache, by a run that uses them all."""
    training = Training(engine=engine, learning_rate=1e-4, max_steps=1000)
    if sensing == FEW_UNITS:
        instance = Instance.draw(d=64, m_star=1, n=200, m=2, init="gaussian")
    else:
        instance = Instance.draw(d=2, m_star=1, n=3, sensing=sensing)
    trainer = Trainer(instance, training)
    while trainer.advance() is None:
        pass
