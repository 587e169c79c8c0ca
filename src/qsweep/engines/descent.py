"""Exact descent, with checks between stretches of steps."""

from qsweep.engines import linalg, monitor
from qsweep.engines.jit import helper
from qsweep.engines.linalg import norm_squared
from qsweep.engines.problem import (
    DIVERGED,
    OSCILLATING,
    RECOVERED,
    RUNNING,
    SAMPLE_STEPS,
    SMOOTH,
    UNFINISHED,
    Problem,
    Scratch,
    State,
)
from qsweep.engines.steps import take_steps

# Descent and flow drift apart in time by half the relative change of the velocity in a step.
SMOOTHNESS = 2e-3
# Checks come at least this often, in steps and in flops.
CHECK_STEPS, CHECK_FLOPS = 2000, 2e10
# The kernel returns to the driver, which may save the state, after about this many flops.
PAUSE_FLOPS = 2e9


@helper
def _between(p: Problem, population: float) -> bool:
    return p.threshold <= population < p.blow_up  # false for NaN


@helper
def _first_exit(p: Problem, state: State, w: Scratch, count: int) -> int:
    """Bisect the last `count` steps for the one that took E out of range, and stop there."""
    weights, before = state.weights, w.narrow[0]
    inside, outside = 0, count
    while True:
        middle = max((inside + outside) // 2, inside + 1)
        linalg.copy(weights, before)
        take_steps(p, state.weights, w, middle - inside)
        if middle == outside:
            return outside
        if _between(p, monitor.population_loss(p, state.weights, w.difference)):
            inside = middle
            linalg.copy(before, weights)
        else:
            outside = middle


@helper
def _roughness(p: Problem, state: State, w: Scratch) -> float:
    """The relative change of the velocity over the next step. Above 1, it turns back."""
    now, later, ahead = w.narrow[0], w.narrow[1], w.narrow[2]
    monitor.velocity(state.weights, w.descent, p.weight_decay, now)
    speed = norm_squared(now)
    if speed <= 1e-26 * p.scale * norm_squared(state.weights):
        return 0.0  # what is left is rounding noise
    linalg.copy(ahead, state.weights)
    linalg.add(ahead, p.learning_rate, now)
    monitor.observe(p, ahead, w)
    monitor.velocity(ahead, w.descent, p.weight_decay, later)
    linalg.add(later, -1.0, now)
    return (norm_squared(later) / speed) ** 0.5


def descend(p: Problem, state: State, w: Scratch) -> int:
    """Take steps until the run ends, a leap looks possible (SMOOTH), or it is time to pause."""
    progress = state.progress[0]
    flops = 4.0 * p.inputs.size * len(state.weights) + 1000
    longest = int(max(4.0, min(CHECK_STEPS, CHECK_FLOPS / flops)))
    spent = 0.0
    while spent < PAUSE_FLOPS:
        sample = int(SAMPLE_STEPS[progress.samples])
        count = max(0, min(sample, p.max_steps, progress.steps + longest) - progress.steps)
        linalg.copy(w.narrow[0], state.weights)
        take_steps(p, state.weights, w, count)
        spent += count * flops
        train, population = monitor.observe(p, state.weights, w)
        if not _between(p, population):
            if count:
                count = _first_exit(p, state, w, count)
            train, population = monitor.observe(p, state.weights, w)
            progress.time = (progress.steps + count) * p.learning_rate
            return RECOVERED if population < p.threshold else DIVERGED

        progress.steps += count
        progress.time = progress.steps * p.learning_rate
        if progress.steps >= sample:
            monitor.record(state, progress.time, train, population)
        verdict = monitor.hopeless(p, state.weights, w.descent, train, population, w)
        if verdict != RUNNING:
            return verdict
        roughness = _roughness(p, state, w)
        if roughness > 1 or progress.at_edge:
            progress.rough_steps += count
            if progress.rough_steps >= progress.patience:
                return OSCILLATING
        if progress.steps >= p.max_steps:
            return UNFINISHED
        if p.may_leap and roughness < SMOOTHNESS:
            return SMOOTH
    return RUNNING
