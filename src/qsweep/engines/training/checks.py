"""What the trainer does at a point that a run has reached: sample it, and judge it."""

from qsweep.engines.solvers.base_solver import Method, Reached
from qsweep.engines.state import stopping
from qsweep.engines.state.history import add_sample
from qsweep.engines.state.stopping import RUNNING, STALLED, UNFINISHED


def check(method: Method, reached: Reached) -> str | None:
    """The outcome, if the run ends here."""
    task, point = method.task, reached.point
    history, limits, time = task.history, task.limits, task.time + task.slack
    history.observe_until(time, method.point_at)
    if time >= history.next_sample * task.rate:
        add_sample(history.curve, task.time, train=point.train, population=point.population)
    event = stopping.crossed(limits, point.population)
    if event == RUNNING and reached.thorough:
        event = stopping.settled(limits, point, method.standstill)
        if event == STALLED and method.escape(point):
            event = RUNNING
    return stopping.outcome(UNFINISHED if event == RUNNING and time >= limits.horizon else event)
