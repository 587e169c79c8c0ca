"""The training loop of one run, for any solver.

`Trainer` advances the solver, records the loss curve and the observables, applies the stopping
tests, saves and restores checkpoints, and builds the result.
"""

import functools
from collections.abc import Mapping

import numpy as np

from qsweep.devices.numpy_device import HOST, Device, fill, to_host
from qsweep.engines.objectives import hessian_spectrum, sharpness_and_rates
from qsweep.engines.objectives.objective import Point
from qsweep.engines.objectives.objective_factory import objective_of
from qsweep.engines.objectives.whitening import in_user_coordinates, is_beyond_float64
from qsweep.engines.recording_settings import NOTHING, Recording
from qsweep.engines.settings import AUTO, UNSTABLE, Training
from qsweep.engines.solver_choice import FEW_UNITS
from qsweep.engines.solvers.base_solver import Reached, Solver, State
from qsweep.engines.state import stopping
from qsweep.engines.state.cells import Cells
from qsweep.engines.state.history import add_sample, closeness
from qsweep.engines.state.stopping import RUNNING, STALLED, UNFINISHED
from qsweep.engines.state.training_task import Task
from qsweep.engines.training.global_minimum_check import is_optimal, moves_along_faint_inputs
from qsweep.engines.training.plugin_observables import observe
from qsweep.engines.training.run_result import Run
from qsweep.engines.training.solver_classes import SOLVER_CLASSES
from qsweep.model.instance import Instance
from qsweep.model.sensing import RANK_ONE


def check(solver: Solver, reached: Reached) -> str | None:
    """Record what is due at the point that the solver has `reached`, and apply the stopping tests.

    Return the name of the outcome if the run ends there, or else None. Before a run is declared
    stalled, the solver may try to escape from the point.
    """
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
    """The driver of one training run. Call `advance` until it returns the result.

    The run may be paused, saved and restored between any two calls, and gives the same result bit
    for bit. A series of runs is set up faster if each is given the same `cells`. The trainer of an
    earlier run must then no longer be used.
    """

    def __init__(
        self,
        instance: Instance,
        training: Training,
        recording: Recording = NOTHING,
        device: Device = HOST,
        cells: Cells | None = None,
    ) -> None:
        self._arguments, self._cells = (instance, training.at(instance.n), recording, device), cells
        self._begin(rate=None)

    def _begin(self, rate: float | None) -> None:
        """Start the run from its initial weights, with a new task and a new solver.

        `rate`, if given, replaces the learning rate of the training settings.
        """
        self.task = Task(*self._arguments, rate=rate, cells=self._cells)
        self.solver = SOLVER_CLASSES[self.task.choice.solver](self.task)

    def _shared_state(self) -> State:
        """Return the live arrays that every solver's checkpoint has: weights, time and history."""
        return self.task.arrays | self.task.history.state()

    def snapshot(self) -> State:
        """Return a checkpoint: NumPy copies of all the arrays needed to resume the run, by name."""
        state = self._shared_state() | self.solver.state()
        copies = {name: to_host(array).copy(order="K") for name, array in state.items()}
        return copies | {"learning_rate": np.array(self.task.rate)}

    def restore(self, snapshot: Mapping[str, np.ndarray]) -> None:
        """Resume the run from a checkpoint that the method `snapshot` returned.

        The checkpoint must have recorded the same observables, unless this run records none.
        """
        if (rate := float(snapshot.get("learning_rate", self.task.rate))) != self.task.rate:
            self._begin(rate)
        for name, array in self._shared_state().items():
            fill(array, snapshot[name])
        self.solver.restore(snapshot)

    def position(self) -> str:
        """Return a short text for logs, with the run's sample size and its current time."""
        return f"n = {self.task.instance.n}, t = {self.task.time:.4g}"

    def advance(self) -> Run | None:
        """Train for a fraction of a second, or for one step if that takes longer.

        Return the result once the run has ended, and None until then.
        """
        with np.errstate(all="ignore"):  # a diverging run overflows
            outcome = self._move()
            if outcome in (None, "unfinished"):
                outcome = self._end_if_exhausted() or outcome
            if outcome is None:
                return None
            advice = self._advised_rate(outcome) if self._has_stable_rate(outcome) else None
            return (
                None
                if advice and self._restart_at_lower_rate(advice)
                else self._result(outcome, advice)
            )

    def _has_stable_rate(self, outcome: str) -> bool:
        """Return whether `outcome` is an instability that a lower learning rate would cure."""
        if outcome not in UNSTABLE or not self.task.training.uses_rate:
            return False
        return outcome == "diverged" or not self.task.objective.has_kink

    def _restart_at_lower_rate(self, advice: float) -> bool:
        """Restart an unstable run at a lower learning rate, if its rate was chosen automatically.

        `advice` is the advised stable rate. Return whether the run was restarted.
        """
        task, automatic = self.task, self.task.training.learning_rate == AUTO
        start = task.objective_for_rates.at(task.start)
        rate = sharpness_and_rates.lowered_rate(start, advice) if automatic else None
        if rate:
            self._begin(rate)
        return bool(rate)

    def _move(self) -> str | None:
        """Advance the solver once, and return the name of the outcome if the run ends, or None.

        The solver goes no further than the next time at which something must be recorded.
        """
        task, solver, history = self.task, self.solver, self.task.history
        observation = np.inf if solver.interpolates else history.next_observation
        result = solver.advance(min(task.next_stop, observation))
        if isinstance(result, Reached):
            return check(solver, result)
        if not solver.interpolates:
            history.observe_until(task.time + task.slack, solver.point_at)
        return result

    def _end_if_exhausted(self) -> str | None:
        """End the run if its losses are flat and only rounding error still moves the weights.

        Return "stalled" for such a run, and None for any other. The exception is a perfect fit
        under an engine with a learning rate. Its history is filled to the end of its budget without
        further steps, and it ends "unfinished".
        """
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

    def _advised_rate(self, outcome: str) -> float:
        """Return a learning rate that should be stable, for a run that oscillated or diverged.

        The rate follows from the Hessian's largest eigenvalue at the teacher, at the start and, if
        the run oscillated, at the last point.
        """
        task, objective = self.task, self.task.objective_for_rates
        visited = [task.start, task.weights] if outcome == "oscillating" else [task.start]
        points = [sharpness_and_rates.target(objective), *map(objective.at, visited)]
        rate = sharpness_and_rates.stable_rate(
            max(map(sharpness_and_rates.sharpness, points)), task.rate
        )
        ordinary = task.training.is_ordinary and not task.training.traits.takes
        ordinary &= not task.instance.noise.any()
        if ordinary and len(task.start) >= task.instance.d:
            return rate
        # A narrow student, noisy labels or other settings can take the run far from those points.
        # So the advice is capped at the automatic rate.
        return min(
            rate, sharpness_and_rates.automatic_rate(objective, task.training, task.instance.n)
        )

    def _result(self, outcome: str, advice: float | None) -> Run:
        """Return the `Run` for a run that has ended with `outcome` and the advised rate `advice`.

        The outcome may be corrected. An engine that counts iterations has recovered if it converged
        below the threshold. A stalled run that still moves along inputs of tiny variance is
        unfinished.
        """
        task, point = self.task, self.solver.point()
        add_sample(task.history.curve, task.time, train=point.train, population=point.population)
        timed = task.training.traits.timed
        if not timed and outcome != "unfinished" and point.population < task.training.threshold:
            outcome = "recovered"
        if timed and outcome == "stalled" and moves_along_faint_inputs(task.limits, point):
            outcome = "unfinished"  # the student still moves, but too slowly to be followed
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
        """Return the recorded observables and their times, by name, for a run that ends at `point`.

        The Hessian's eigenvalues and users' observables are computed here, from the weights and the
        students that were recorded along the run.
        """
        task, (instance, training, recording, _) = self.task, self._arguments
        samples = task.history.close(point, end=task.time, slack=task.slack)
        if recording.needs_weights:
            samples["weights"] = task.factor.weights(samples["weights"])
        if "hessian" in recording.record:
            samples |= hessian_spectrum.along_a_run(
                objective_of(instance, training), samples["weights"]
            )
        for use in recording.plugin_observables:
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
    """Return the `Run` for a final student, in the user's coordinates, with errors and optimality.

    Args:
        point: The final student, in the solver's coordinates.
        task: The run's task.
        outcome: The name of the outcome.
        final_time: The time at which the run ended.
        learning_rate: The learning rate that was used.
        advice: A learning rate to try if the run was unstable, or else None.
        curve: The loss curve, as rows of (time, training loss, population loss).
        samples: The recorded observables and their times, by name.
    """
    recovered, basis = outcome == "recovered", task.basis
    student, weights = in_user_coordinates(point, basis)
    sensing, teacher = task.objective.sensing, (basis.original if basis else task.instance).teacher
    is_blind = sensing.visible(teacher) is None
    mse, overlap = (None, None) if is_blind else closeness(student, teacher, sensing)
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
    """Compile an engine's kernels, or load them from the cache, by training a tiny instance.

    `sensing` names the sensing operator whose kernels are wanted. It may also be `FEW_UNITS`, for
    the kernels of students with few hidden units.
    """
    training = Training(engine=engine, learning_rate=1e-4, max_steps=1000)
    if sensing == FEW_UNITS:
        instance = Instance.draw(d=64, m_star=1, n=200, m=2, init="gaussian")
    else:
        instance = Instance.draw(d=2, m_star=1, n=3, sensing=sensing)
    trainer = Trainer(instance, training)
    while trainer.advance() is None:
        pass
