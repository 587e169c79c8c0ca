"""Following the gradient flow: step control, the loss curve and the threshold crossing."""

import math

from qsweep.engines import linalg, monitor, rosenbrock, sensing
from qsweep.engines.jit import helper, inline
from qsweep.engines.linalg import matmul, norm_squared
from qsweep.engines.problem import (
    RECOVERED,
    RUNNING,
    SAMPLE_STEPS,
    SHARP,
    TOO_FAST,
    UNFINISHED,
    Problem,
    Scratch,
    State,
)
from qsweep.engines.rosenbrock import Solver, unpack
from qsweep.engines.sensing import Sensing

# A step's error in A relative to √E, and in W relative to W.
TOLERANCE = 5e-4
# The same for the residuals, which shape the training-loss curve but not the student.
DUAL_TOLERANCE = 0.03
# A leap shorter than this many descent steps costs more than they do, and follows them less well.
SHORTEST_LEAP = 30
# Far beyond what any run has needed: a guarantee that the flow ends.
MAX_ATTEMPTS = 100_000
PAUSE_FLOPS = 1e9


@inline
def _elapsed(h: float, rate: float) -> float:
    """The time that passes in h of the step's clock."""
    return math.expm1(rate * h) / rate if rate > 0 else h


@inline
def _on_clock(duration: float, rate: float) -> float:
    return math.log1p(rate * duration) / rate if rate > 0 else duration


@helper
def _take_off(p: Problem, s: Sensing, state: State, w: Scratch) -> int:
    """Set the dual vector and a first step size from the weights alone."""
    progress = state.progress[0]
    train, population = monitor.observe(p, state.weights, w)
    if progress.samples == 0:
        monitor.record(state, 0.0, train, population)
    if s.by_entry:
        for k in range(len(state.dual)):
            state.dual[k] = 0.0
        sensing.add_entries(p.d, w.descent, state.dual)
    else:
        linalg.copy(state.dual, w.residuals)
    pace = norm_squared(w.descent) ** 0.5 + p.weight_decay + 1e-10 * p.scale**0.5
    progress.step_size = max(0.2 * progress.time, 0.1 / pace)
    if not p.continuous:
        progress.step_size = max(progress.step_size, 2 * SHORTEST_LEAP * p.learning_rate)
    progress.clock_rate = 0.0
    progress.leaping = 1
    return RECOVERED if population < p.threshold else RUNNING


@helper
def _error(p: Problem, population: float, z: Solver, w: Scratch) -> float:
    """The step's estimated error, with 1 at the tolerance. NaN if the step broke down."""
    weights, _, dual = unpack(z.point, w.narrow[0])
    slip, _, dual_slip = unpack(z.stages[-1], weights)
    before = unpack(z.start, weights)[2]
    matmul(w.squares[0], weights.T, slip, 1.0, 0.0)
    matmul(w.squares[0], slip.T, weights, 1.0, 1.0)
    floor = monitor.LOSS_FLOOR * p.scale
    in_student = monitor.loss_norm(p, w.squares[0]) / (population + floor)
    in_weights = norm_squared(slip) / (norm_squared(weights) + 1e-300)
    size = max(linalg.dot(dual, dual), linalg.dot(before, before)) + 1e-4 * floor
    in_dual = linalg.dot(dual_slip, dual_slip) / size
    return ((in_student + in_weights) / TOLERANCE**2 + in_dual / DUAL_TOLERANCE**2) ** 0.5


@helper
def _visit(p: Problem, theta: float, growth: float, z: Solver, w: Scratch) -> float:
    """Move z.point to θ of the last step, in which ρh = `growth`, and return E there."""
    rosenbrock.interpolate(theta, math.exp(growth * theta), z, w.narrow[0])
    return monitor.population_loss(p, unpack(z.point, w.narrow[0])[0], w.difference)


@helper
def _crossing(p: Problem, level: float, end: float, growth: float, z: Solver, w: Scratch) -> float:
    """The θ ≤ `end` just after E falls below `level`, by the Illinois method on log E."""
    low, high = 0.0, end
    above = math.log(_visit(p, low, growth, z, w) / level)
    below = math.log(_visit(p, high, growth, z, w) / level + 1e-300)
    side = 0
    for _ in range(40):
        if not above > 0 > below:
            break
        theta = (low * below - high * above - 1e-7 * (high - low)) / (below - above)
        theta = min(max(theta, low), high)
        value = math.log(_visit(p, theta, growth, z, w) / level + 1e-300)
        if value >= 0:
            low, above, below = theta, value, below / 2 if side > 0 else below
        else:
            high, below, above = theta, value, above / 2 if side < 0 else above
            if value > -1e-6:
                break
        side = 1 if value >= 0 else -1
    return high


@helper
def _land(p: Problem, s: Sensing, state: State, h: float, z: Solver, w: Scratch) -> None:
    """Make z.point the state, with weights that exact descent or a user can take up."""
    if rosenbrock.linearise(p, s, z.point, h, z, w):
        rosenbrock.reconcile(p, s, z, w)
    linalg.copy(state.weights, z.point)
    state.progress[0].leaping = 0


@helper
def _recover(
    p: Problem, s: Sensing, state: State, end: float, h: float, z: Solver, w: Scratch
) -> float:
    """Land just below the threshold, which the last step crossed before θ = `end`."""
    growth, level = state.progress[0].clock_rate * h, p.threshold
    for _ in range(4):
        theta = _crossing(p, level, end, growth, z, w)
        _visit(p, theta, growth, z, w)
        _land(p, s, state, h, z, w)
        population = monitor.population_loss(p, state.weights, w.difference)
        if population < p.threshold:
            return theta
        level *= (1 - 1e-5) * p.threshold / population  # landing raised E by a hair
    _visit(p, theta, growth, z, w)
    linalg.copy(state.weights, z.point)
    return theta


@helper
def _sample(p: Problem, s: Sensing, state: State, h: float, z: Solver, w: Scratch) -> float:
    """Record the curve along the last step. Return a θ with E below the threshold, or −1."""
    progress = state.progress[0]
    rate, dual = progress.clock_rate, unpack(z.point, state.weights)[2]
    while True:
        time = SAMPLE_STEPS[progress.samples] * p.learning_rate
        theta = _on_clock(max(time - progress.time, 0.0), rate) / h
        population = _visit(p, min(theta, 1.0), rate * h, z, w)
        if population < p.threshold:
            return min(theta, 1.0)
        if theta > 1:
            return -1.0
        monitor.record(state, time, sensing.train_loss(p, s, dual), population)


@helper
def _set_clock(state: State, h: float, duration: float, z: Solver) -> None:
    """Let the next step's clock follow the decay of the residuals, up to ρ = 1/t."""
    progress = state.progress[0]
    before, after = unpack(z.start, state.weights)[2], state.dual
    decay = math.log((linalg.dot(before, before) + 1e-300) / (linalg.dot(after, after) + 1e-300))
    if progress.time > duration:
        power = decay / 2 / -math.log1p(-duration / progress.time)
        progress.clock_rate = min(max(power, 0.0), 1.0) / progress.time
    progress.step_size = h if progress.clock_rate == 0 else min(h, 2 / progress.clock_rate)


def leap(p: Problem, s: Sensing, state: State, z: Solver, w: Scratch) -> int:
    """Follow the flow until the run ends or it is time to pause.

    When standing in for descent, also stop where the flow moves TOO_FAST to equal it, and
    before a step whose end, left in z.point, may be too SHARP for the learning rate.
    """
    progress = state.progress[0]
    if not progress.leaping and _take_off(p, s, state, w) == RECOVERED:
        return RECOVERED
    horizon = p.max_steps * p.learning_rate
    start_weights, start_descent, start_dual = unpack(z.start, state.weights)
    weights, descent, dual = unpack(z.point, state.weights)
    flops = len(dual) ** 3 / 3 + 50.0 * len(dual) * len(descent) ** 2 + 1e5
    for _ in range(1 + int(PAUSE_FLOPS / flops)):
        linalg.copy(start_weights, state.weights)
        linalg.copy(start_dual, state.dual)
        sensing.spread(p, s, start_dual, w, start_descent)
        rate = progress.clock_rate
        too_fast = not p.continuous and progress.step_size < SHORTEST_LEAP * p.learning_rate
        if too_fast or (p.continuous and progress.attempts >= MAX_ATTEMPTS):
            linalg.copy(z.point, z.start)
            _land(p, s, state, progress.step_size, z, w)
            return TOO_FAST if too_fast else UNFINISHED
        progress.attempts += 1

        last = _on_clock(horizon - progress.time, rate)
        h = min(progress.step_size, last)
        # The error estimate cannot see a faint direction grow, so resolve its rate directly.
        resolved = monitor.grows_slower(p, start_weights, start_descent, 1 / h, w)
        if not (resolved and rosenbrock.linearise(p, s, z.start, h, z, w)):
            progress.step_size = 0.6 * h
            continue
        rosenbrock.step(p, s, h, rate, z, w)
        error = _error(p, monitor.population_loss(p, weights, w.difference), z, w)
        if not error <= 1:
            progress.step_size = h * (0.85 * error**-0.25 if error < 300 else 0.2)
            continue

        stretch = math.exp(rate * h)
        if not p.continuous and not progress.cleared:
            linalg.shifted(w.descent, 0.0, 1 / stretch, descent)
            if not monitor.surely_stable(p, w.descent, w):
                progress.step_size = h
                return SHARP
        progress.cleared = progress.at_edge = 0
        theta = _sample(p, s, state, h, z, w)
        if theta >= 0:
            progress.time += _elapsed(h * _recover(p, s, state, theta, h, z, w), rate)
            return RECOVERED

        duration = _elapsed(h, rate)
        progress.time = horizon if h == last else min(horizon, progress.time + duration)
        linalg.copy(state.weights, z.point)
        linalg.copy(state.dual, dual)
        population = monitor.population_loss(p, weights, w.difference)
        verdict = monitor.hopeless(
            p, weights, descent, sensing.train_loss(p, s, dual), population, w
        )
        if verdict != RUNNING or progress.time >= horizon:
            _land(p, s, state, h, z, w)
            return UNFINISHED if verdict == RUNNING else verdict
        _set_clock(state, h * stretch * min(4.0, 0.85 * (error + 1e-10) ** -0.25), duration, z)
    return RUNNING
