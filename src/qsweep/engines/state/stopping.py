"""The tests that decide when a run ends and with which outcome, and the scales that they use.

Each test compares a quantity with the problem's own `Scales`, so no outcome depends on the units of
the data. The functions marked `@shared` take only numbers, and compiled kernels call them too.

Throughout, W is the weights, A = WᵀW the student and A* the teacher. E is the population loss, E_n
the training loss, G = −∂E_n/∂A its negative gradient, and λ the weight decay. The velocity of the
gradient flow is W(G − λ). The "misfit" is half the mean squared residual, which equals E_n under
the square loss.
"""

import math
from typing import NamedTuple

import numpy as np

from qsweep._jit.compiler import shared
from qsweep._util.array_types import Array
from qsweep.engines.objectives.objective import Objective, Point
from qsweep.engines.settings import OUTCOMES


class Scales(NamedTuple):
    """The typical sizes of a problem's losses and inputs, which make the stopping tests unit-free.

    `gain` and `sample` are 1 for the built-in input laws.
    """

    loss: float  # the population loss E of the zero student
    gain: float  # half the mean squared residual that corresponds to E = 1
    # The size of a sample's sensing matrix. With inputs x and labels y, its unit is x². The unit of
    # the negative gradient G is then x²·y, and that of the student A is y/x².
    sample: float


def scales_of(objective: Objective, start: np.ndarray) -> Scales:
    """Return the typical sizes of the objective's losses and inputs, for the stopping tests.

    Inputs that follow no built-in law are measured with four random symmetric matrices. If the
    teacher is zero, the label noise sets the scale of the loss. If that is zero too, the initial
    weights `start` set it.
    """
    instance, gain, sample = objective.instance, 1.0, 1.0
    if not instance._follows_law:
        misfit, population, squared_norm = objective.probe()
        if misfit and population:
            gain, sample = misfit / population, math.sqrt(misfit / squared_norm)
    loss = (
        objective.teacher_size
        or float(np.mean(instance.noise**2)) / gain
        or objective.output_size(start)
    )
    return Scales(loss or 1.0, gain, sample)


# An event code is an index into OUTCOMES, or RUNNING, or a lower number that a solver defines.
RECOVERED, OVERFIT, STALLED, OSCILLATING, DIVERGED, UNFINISHED = range(6)
RUNNING = -1

# A loss below this fraction of the problem's scale counts as rounding error. It means residuals of
# 10⁻¹⁰ of the labels, a heuristic margin above the precision of float64.
LOSS_FLOOR = 1e-20
# The floor rises in proportion once (tr A)² exceeds this multiple of the problem's scale, since a
# large student has larger rounding errors. A heuristic.
_LARGE_STUDENT_RATIO = 1e3
# A run has overfitted once E/E_n exceeds this ratio: at a wrong fit, E_n falls exponentially while
# E stays. The paper uses 10⁹·d, but on long budgets slow runs that do recover come close to that.
# So this ratio is far stricter.
OVERFIT_RATIO = 1e19
# A run has stalled if its weights change at a relative rate below REST, and no direction of the
# student grows at a rate above GROWTH. Both are fractions of the terms that cancel in G − λ (see
# `force`). Heuristics: larger values stop sooner, but may take a slow run for a stalled one.
REST, GROWTH = 1e-9, 1e-6
# The loss curve is flat if the square root of each loss changes by at most this fraction of the
# root of its scale. A heuristic, at a few hundred times the precision of float64.
_FLAT_TOLERANCE = 1e-13
# Under a loss with a kink, a run still improves if a loss falls by the fraction _MIN_IMPROVEMENT.
# The test waits for _MIN_SAMPLES samples of the curve, or about 200 steps. Heuristics: a smaller
# fraction lets such runs go on for longer.
_MIN_IMPROVEMENT, _MIN_SAMPLES = 3e-3, 18
# The student's path between two checks is assumed to stay within this many chord lengths of the
# straight chord. A heuristic: a larger value misses fewer dips of E, but causes more extra checks.
_MAX_BEND = 0.5


class Limits(NamedTuple):
    """The thresholds and the budget that end a run, with the scales that the stopping tests use."""

    threshold: float  # the run has recovered once its population loss is below this
    blow_up: float  # the run has diverged once its population loss reaches this
    max_steps: int  # the budget in steps
    horizon: float  # the budget in time
    weight_decay: float
    units: Scales
    has_teacher: bool


class StallTests(NamedTuple):
    """Which of the tests for overfitting and stalling apply to a solver, and their tolerances."""

    overfits: bool = True  # whether to test for overfitting; if False, neither test is applied
    stalls: bool = True  # whether to test for stalling too
    rest: float = REST  # the tolerance on the velocity
    growth: float = GROWTH  # the tolerance on the growth rate of any direction


def outcome(event: int) -> str | None:
    """Return the name of the outcome for an `event` code, or None if the run goes on."""
    return OUTCOMES[event] if event >= 0 else None


@shared
def crossed(limits: Limits, population: float) -> int:
    """Return the event code for a `population` loss: RECOVERED, DIVERGED or RUNNING.

    The run has recovered below the threshold, and has diverged from `limits.blow_up` on.
    """
    if population < limits.threshold:
        return RECOVERED
    return RUNNING if population < limits.blow_up else DIVERGED  # NaN counts as diverged


@shared
def may_dip(first: float, last: float, length: float, share: float, threshold: float) -> bool:
    """Return whether the population loss E may dip below `threshold` between two students.

    √E is a norm of A* − A, so E is a known quadratic along the chord between the students. The test
    takes the minimum on the chord, and allows a margin for the true path's bend.

    Args:
        first: E at the first student.
        last: E at the second student.
        length: E of the difference of the two students, which is the chord's squared length.
        share: The fraction of the interval between two regular checks that the chord spans. The
            margin is proportional to it.
        threshold: The loss threshold on E.
    """
    position = min(max((first - last + length) / (2 * length + 1e-300), 0.0), 1.0)
    minimum = first + position * (last - first - length) + position * position * length
    return max(minimum, 0.0) ** 0.5 - _MAX_BEND * share * length**0.5 < threshold**0.5


def passes_close(limits: Limits, start: Point, end: Point, share: float) -> bool:
    """Return whether the population loss may dip below the threshold between two points of a run.

    `share` is the fraction of the interval between two regular checks that lies between `start` and
    `end`. See `may_dip` for the test.
    """
    if not limits.threshold:
        return False
    length = start.objective.distance(start, end)
    return may_dip(start.population, end.population, length, share, limits.threshold)


@shared
def loss_floor(limits: Limits, size: float) -> float:
    """Return the population loss below which only rounding error is left.

    `size` is tr A, the squared norm of the weights. The floor rises for a student that is far
    larger than its labels, as along an input of tiny variance, because such a student magnifies
    rounding errors.
    """
    label_scale = limits.units.loss * limits.units.gain
    magnification = (size * limits.units.sample) ** 2 / (_LARGE_STUDENT_RATIO * label_scale)
    return LOSS_FLOOR * limits.units.loss * max(magnification, 1.0)


@shared
def error_scale(limits: Limits, misfit: float, population: float, floor: float) -> float:
    """Return the size, as a population loss, against which an integrator's step error is measured.

    It estimates the squared distance that the student has still to go: the `population` loss, plus
    the rounding `floor`. With no teacher, that loss is only the student's size. So it is capped at
    a multiple of the `misfit`, which is half the mean squared residual.
    """
    remaining = (
        population if limits.has_teacher else min(population, 100 * misfit / limits.units.gain)
    )
    return remaining + floor


@shared
def is_rounding(limits: Limits, misfit: float) -> bool:
    """Return whether the student fits the data to within rounding, and there is no weight decay.

    `misfit` is half the mean squared residual.
    """
    floor = LOSS_FLOOR * limits.units.loss * limits.units.gain
    return limits.weight_decay == 0 and misfit < floor


@shared
def is_overfit(limits: Limits, misfit: float, population: float, floor: float) -> bool:
    """Return whether the student fits the training data although it is not the teacher.

    That holds if the `population` loss is above the rounding `floor`, and vastly exceeds the
    `misfit`, which is half the mean squared residual. A smaller ratio suffices once the misfit is
    itself far below the floor. A run with weight decay never counts as overfitted.
    """
    train = misfit / limits.units.gain
    fitted = train * OVERFIT_RATIO < population
    at_rounding = train < 1e-6 * floor and train * 1e14 < population
    return limits.weight_decay == 0 and population > floor and (fitted or at_rounding)


@shared
def force(limits: Limits, slope: float) -> float:
    """Return the size of the terms that cancel in the negative gradient G − λ when a run settles.

    The tolerances on the gradient are fractions of this size. `slope` is the root mean square of
    the loss's derivative in the predictions, and λ is the weight decay.
    """
    return slope * limits.units.sample + limits.weight_decay


@shared
def label_size(limits: Limits) -> float:
    """Return the typical size of a label: the square root of the zero student's training loss."""
    return (limits.units.loss * limits.units.gain) ** 0.5


@shared
def is_slow(limits: Limits, squared_speed: float, size: float, rate: float) -> bool:
    """Return whether the weights move by at most `rate` times their norm in a unit of time.

    `squared_speed` and `size` are the squared norms of the velocity and of the weights. If the
    teacher's weights have the larger norm, as judged from the labels, that norm is used.
    """
    return squared_speed <= rate**2 * max(size, label_size(limits) / limits.units.sample)


def fastest_growth(point: Point) -> float:
    """Return the highest growth rate, under the gradient flow, of any direction the student spans.

    This is the top eigenvalue of the negative gradient G − λ on the row space of the weights. A
    direction counts however small the student is along it.
    """
    device, weights, multiplier = point.objective.device, point.weights, point.multiplier
    if len(weights) == 1 and point.size:
        return float(device.dot(weights, point.neg_weight_grad - multiplier * weights)) / point.size
    linalg = device.xp.linalg
    span = linalg.qr(point.objective.student_factor(weights).T)[0]
    return float(
        linalg.eigvalsh((point.fit.times_neg_grad(span.T) - multiplier * span.T) @ span)[-1]
    )


def _is_at_rest(limits: Limits, point: Point, rest: float, growth: float) -> bool:
    """Return whether the run is stationary, and not merely passing a saddle.

    The weights' relative speed must be at most `rest`, and every direction of the student must grow
    at a rate below `growth`. Near a saddle the speed is tiny too, but some direction grows.
    """
    squared_speed = float(point.objective.device.dot(point.velocity, point.velocity))
    return is_slow(limits, squared_speed, point.size, rest) and fastest_growth(point) < growth


def settled(limits: Limits, point: Point, tests: StallTests) -> int:
    """Return OVERFIT or STALLED if the run has settled away from the teacher, or else RUNNING.

    `tests` says which of the two outcomes to test for at `point`, and with what tolerances.
    """
    if not tests.overfits:
        return RUNNING
    fit, floor = point.fit, loss_floor(limits, point.size)
    if is_overfit(limits, fit.misfit, point.population, floor):
        return OVERFIT
    if not tests.stalls or is_rounding(limits, fit.misfit):
        return RUNNING
    scale = force(limits, fit.slope)
    at_rest = _is_at_rest(
        limits, point, rest=tests.rest * scale, growth=tests.growth * scale or 1e-300
    )
    return STALLED if at_rest else RUNNING


def is_flat(limits: Limits, curve: Array) -> bool:
    """Return whether both losses are equal, to rounding, at the loss curve's last two samples.

    `curve` has rows of (time, training loss, population loss). It never counts as flat with fewer
    than 8 samples, or before the weight decay has had time to act.
    """
    if len(curve) < 8:
        return False
    (_, *before), (time, *after) = curve[-2:].tolist()
    if 0 < limits.weight_decay * time < 1:  # the decay has yet to act
        return False
    scales = limits.units.loss * limits.units.gain, limits.units.loss
    return all(
        abs(abs(earlier) ** 0.5 - abs(later) ** 0.5) <= _FLAT_TOLERANCE * scale**0.5
        for earlier, later, scale in zip(before, after, scales, strict=True)
    )


def still_improves(curve: Array) -> bool:
    """Return whether either loss reached a clear new low in the loss curve's last two samples.

    A curve that is too short to tell counts as improving. This test replaces the test for stalling
    under a loss with a kink, whose gradient never vanishes.
    """
    if len(curve) < _MIN_SAMPLES:
        return True
    earlier, recent = curve[:-2, 1:].min(axis=0), curve[-2:, 1:].min(axis=0)
    return bool((recent < (1 - _MIN_IMPROVEMENT) * earlier).any())


def is_exhausted(limits: Limits, point: Point, tests: StallTests) -> bool:
    """Return whether only rounding error still moves the weights at `point`.

    The trainer asks this once the loss curve is flat. The answer is False near a saddle, where some
    direction of the student still grows.
    """
    rounding = LOSS_FLOOR**0.5 * label_size(limits) * limits.units.sample
    growth = rounding + tests.growth * force(limits, point.fit.slope)
    return _is_at_rest(limits, point, rest=rounding, growth=growth)
