"""The sizes against which a run's quantities are judged, so that no verdict depends on units.

When a run ends, and how. The functions of numbers alone are also compiled into the kernels.
"""

import math
from typing import NamedTuple

import numpy as np

from qsweep._jit.compiler import shared
from qsweep._util.array_types import Array
from qsweep.engines.objectives.objective import Objective, Point
from qsweep.engines.settings import OUTCOMES


class Scales(NamedTuple):
    """For inputs x and labels y. The last two are 1 for the built-in laws."""

    loss: float  # the E of A = 0
    gain: float  # the squared residuals that one unit of E stands for
    sample: float  # the size of a sample's matrix, in x². G is in x²·y, and A in y/x²


def scales_of(objective: Objective, start: np.ndarray) -> Scales:
    """`start` is A(0), which sets the scale if the labels are all zero."""
    instance, gain, sample = objective.instance, 1.0, 1.0
    if not instance._follows_law:
        probes = np.random.default_rng(0).standard_normal((4, instance.d, instance.d))
        probes += probes.mT.copy()
        seen = sum(float(np.mean(objective.sensing.measure(probe) ** 2)) for probe in probes) / 2
        scored = sum(map(objective.population_loss, probes))
        if seen and scored:
            gain, sample = seen / scored, math.sqrt(seen / float(np.vdot(probes, probes)))
    loss = (
        objective.population_loss(instance.teacher)
        or float(np.mean(instance.noise**2)) / gain
        or objective.population_loss(start)
    )
    return Scales(loss or 1.0, gain, sample)


# An event is an index of OUTCOMES, RUNNING, or a lower number that is a method's own.
RECOVERED, OVERFIT, STALLED, OSCILLATING, DIVERGED, UNFINISHED = range(6)
RUNNING = -1

# Losses below this share of the problem's scale say more about rounding than about the run.
LOSS_FLOOR = 1e-20
_ORDINARY = 1e3  # the most that (tr A)² is, over that scale, where the floor holds as it is
# A wrong fit has E_n → 0 exponentially while E stays. Slow runs that do recover come close to
# the paper's ratio of 1e9·d once budgets are long, so the test is far stricter.
OVERFIT_RATIO = 1e19
# A run is at rest when its velocity is this small beside the forces that cancel in it, and
# no direction of the student grows faster than this.
REST, GROWTH = 1e-9, 1e-6
# The roots of the losses are flat if they change by this share of the problem's scale.
_FLAT = 1e-13
# A run is seen to improve if a loss falls by this share. That is judged from about step 200 on.
_LEAST_GAIN, _LEAST_SAMPLES = 3e-3, 18
# How far the path between two checks may stray from its chord, in lengths of the chord.
_BEND = 0.5


class Limits(NamedTuple):
    """What ends a run."""

    threshold: float
    blow_up: float  # a population loss beyond return
    max_steps: int
    horizon: float  # the budget in time
    weight_decay: float
    units: Scales
    has_teacher: bool


class StallTests(NamedTuple):
    """Which of the tests for a run that has settled suit a method, and their tolerances."""

    overfits: bool = True
    stalls: bool = True
    rest: float = REST
    growth: float = GROWTH


def outcome(event: int) -> str | None:
    return OUTCOMES[event] if event >= 0 else None


@shared
def crossed(limits: Limits, population: float) -> int:
    """RECOVERED or DIVERGED if E has left its range, else RUNNING."""
    if population < limits.threshold:
        return RECOVERED
    return RUNNING if population < limits.blow_up else DIVERGED  # NaN has diverged


@shared
def may_dip(first: float, last: float, length: float, share: float, threshold: float) -> bool:
    """Whether E may be below the threshold between two students, `share` of a check apart.

    √E is a norm of A* − A. So its least value on the chord follows from E at the chord's two
    ends, and from the E of their difference, which is `length`.
    """
    along = min(max((first - last + length) / (2 * length + 1e-300), 0.0), 1.0)
    least = first + along * (last - first - length) + along * along * length
    return max(least, 0.0) ** 0.5 - _BEND * share * length**0.5 < threshold**0.5


def passes_close(limits: Limits, start: Point, end: Point, share: float) -> bool:
    """`may_dip`, between two points."""
    if not limits.threshold:
        return False
    move = end.weights - start.weights
    length = start.objective.change_loss(start.weights + move / 2, move)
    return may_dip(start.population, end.population, length, share, limits.threshold)


@shared
def loss_floor(limits: Limits, size: float) -> float:
    """The E below which all is rounding, for weights of this squared norm.

    A student that dwarfs its labels, as along a faint input, magnifies the rounding in them.
    """
    labels = limits.units.loss * limits.units.gain
    swell = (size * limits.units.sample) ** 2 / (_ORDINARY * labels)
    return LOSS_FLOOR * limits.units.loss * max(swell, 1.0)


@shared
def error_scale(limits: Limits, misfit: float, population: float, floor: float) -> float:
    """The E against which a step's error is held: about that of the way still to go.

    With no teacher, E is the student's size, and only the residuals tell that little is left.
    """
    left = population if limits.has_teacher else min(population, 100 * misfit / limits.units.gain)
    return left + floor


@shared
def is_rounding(limits: Limits, misfit: float) -> bool:
    """Whether half the mean squared residual is all rounding, with no decay to pull against."""
    floor = LOSS_FLOOR * limits.units.loss * limits.units.gain
    return limits.weight_decay == 0 and misfit < floor


@shared
def is_overfit(limits: Limits, misfit: float, population: float, floor: float) -> bool:
    train = misfit / limits.units.gain
    fitted = train * OVERFIT_RATIO < population
    at_rounding = train < 1e-6 * floor and train * 1e14 < population
    return limits.weight_decay == 0 and population > floor and (fitted or at_rounding)


@shared
def force(limits: Limits, slope: float) -> float:
    """The size of the terms that cancel in G − λ, where the loss has this slope."""
    return slope * limits.units.sample + limits.weight_decay


@shared
def label_size(limits: Limits) -> float:
    return (limits.units.loss * limits.units.gain) ** 0.5


@shared
def is_slow(limits: Limits, speed: float, size: float, rate: float) -> bool:
    """Whether weights move by less than `rate` of their length, or of the teacher's.

    `speed` and `size` are the squared norms of the velocity and of the weights.
    """
    return speed <= rate**2 * max(size, label_size(limits) / limits.units.sample)


def fastest_growth(point: Point) -> float:
    """The highest rate of any direction that the student spans, however faintly."""
    device, weights, held = point.objective.device, point.weights, point.multiplier
    if len(weights) == 1 and point.size:
        return float(device.dot(weights, point.neg_weight_grad - held * weights)) / point.size
    linalg = device.xp.linalg
    span = linalg.qr(weights.T)[0]
    return float(linalg.eigvalsh((point.fit.times_neg_grad(span.T) - held * span.T) @ span)[-1])


def _is_at_rest(limits: Limits, point: Point, rest: float, growth: float) -> bool:
    """Near a saddle the velocity is tiny too, but some faint direction is still growing."""
    speed = float(point.objective.device.dot(point.velocity, point.velocity))
    return is_slow(limits, speed, point.size, rest) and fastest_growth(point) < growth


def settled(limits: Limits, point: Point, tests: StallTests) -> int:
    """OVERFIT or STALLED if the run has settled away from the teacher, else RUNNING."""
    if not tests.overfits:
        return RUNNING
    fit, floor = point.fit, loss_floor(limits, point.size)
    if is_overfit(limits, fit.misfit, point.population, floor):
        return OVERFIT
    if not tests.stalls or is_rounding(limits, fit.misfit):
        return RUNNING
    pull = force(limits, fit.slope)
    still = _is_at_rest(limits, point, rest=tests.rest * pull, growth=tests.growth * pull or 1e-300)
    return STALLED if still else RUNNING


def is_flat(limits: Limits, curve: Array) -> bool:
    """Whether neither loss changed beyond rounding between the curve's last two samples."""
    if len(curve) < 8:
        return False
    (_, *before), (time, *after) = curve[-2:].tolist()
    if 0 < limits.weight_decay * time < 1:  # the decay has yet to act
        return False
    scales = limits.units.loss * limits.units.gain, limits.units.loss
    return all(
        abs(abs(one) ** 0.5 - abs(other) ** 0.5) <= _FLAT * scale**0.5
        for one, other, scale in zip(before, after, scales, strict=True)
    )


def still_improves(curve: Array) -> bool:
    """Whether either loss has reached a new low within the curve's last two samples.

    This stands in for the tests of a standstill under a loss with a kink, whose gradient
    never vanishes.
    """
    if len(curve) < _LEAST_SAMPLES:
        return True
    earlier, lately = curve[:-2, 1:].min(axis=0), curve[-2:, 1:].min(axis=0)
    return bool((lately < (1 - _LEAST_GAIN) * earlier).any())


def is_exhausted(limits: Limits, point: Point, tests: StallTests) -> bool:
    """On a flat curve: whether what moves the weights is rounding, and not a saddle's growth."""
    rounding = LOSS_FLOOR**0.5 * label_size(limits) * limits.units.sample
    growth = rounding + tests.growth * force(limits, point.fit.slope)
    return _is_at_rest(limits, point, rest=rounding, growth=growth)
