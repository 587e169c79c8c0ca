"""When a run ends, and how."""

from typing import Any, NamedTuple

from qsweep.engines.native import linalg
from qsweep.engines.native.jit import helper, inline
from qsweep.engines.native.linalg import matmul, norm_squared
from qsweep.engines.native.memory import allocate, padded
from qsweep.engines.problem import velocity
from qsweep.engines.settings import OUTCOMES
from qsweep.model.losses import Array

# Kernels return an outcome's index, RUNNING, or a lower number that is their method's own.
RECOVERED, OVERFIT, STALLED, OSCILLATING, DIVERGED, UNFINISHED = range(len(OUTCOMES))
RUNNING = -1

# Losses below this share of the problem's scale say more about rounding than about the run.
LOSS_FLOOR = 1e-20
# A wrong fit has E_n → 0 exponentially while E stays. Slow runs that do recover come close to
# the paper's ratio of 1e9·d once budgets are long, so the test is far stricter.
OVERFIT_RATIO = 1e19
# A run is at rest when its velocity is this small beside the forces that cancel in it, and
# no direction of the student grows faster than this.
REST, GROWTH = 1e-9, 1e-6


class Stop(NamedTuple):
    threshold: float
    blow_up: float  # a population loss beyond return
    max_steps: int
    horizon: float  # the budget in time
    rest: float
    growth: float
    scale: float
    weight_decay: float
    full_width: bool
    m: int
    # Scratch
    velocity: Array
    basis: Array  # of the student's span
    image: Array
    projector: Array
    projected: Array
    margin: Array
    pivots: Array

    @classmethod
    def build(cls, m: int, d: int, **limits: Any) -> "Stop":
        side = padded(d)
        narrow, square = (padded(m), side), (side, side)
        return cls(
            **limits,
            rest=REST,
            growth=GROWTH,
            full_width=m >= d,
            m=m,
            **allocate(
                velocity=narrow,
                basis=narrow,
                image=narrow,
                projector=square,
                projected=square,
                margin=square,
                pivots=(6, side),
            ),
        )


class Moment(NamedTuple):
    """What the tests for a standstill look at."""

    weights: Array
    descent: Array  # G
    train: float
    population: float


def outcome(event: int) -> str | None:
    return OUTCOMES[event] if event >= 0 else None


@inline
def crossed(stop: Stop, population: float) -> int:
    """RECOVERED or DIVERGED if E has left its range, else RUNNING."""
    if population < stop.threshold:
        return RECOVERED
    return RUNNING if population < stop.blow_up else DIVERGED  # NaN has diverged


@helper
def grows_slower(stop: Stop, weights: Array, descent: Array, rate: float) -> bool:
    """Whether every direction that the student spans, however faintly, grows below `rate`."""
    if stop.full_width:
        linalg.shifted(stop.margin, descent, scale=-1.0, shift=rate + stop.weight_decay)
        return linalg.factor(stop.margin, stop.pivots, True) == 0
    basis = stop.basis
    linalg.copy(basis, weights)
    linalg.orthonormalise(basis, stop.m)
    matmul(stop.image, basis, descent, alpha=1.0, beta=0.0)
    matmul(stop.projector, basis.T, basis, alpha=1.0, beta=0.0)
    matmul(stop.margin, stop.image.T, basis, alpha=1.0, beta=0.0)
    matmul(stop.projected, stop.projector, stop.margin, alpha=1.0, beta=0.0)
    linalg.shifted(stop.margin, stop.projected, scale=-1.0, shift=rate + stop.weight_decay)
    return linalg.factor(stop.margin, stop.pivots, True) == 0


@helper
def hopeless(stop: Stop, now: Moment) -> int:
    """OVERFIT or STALLED if the run has settled away from the teacher, else RUNNING."""
    weights, descent, train, population = now
    floor = LOSS_FLOOR * stop.scale
    if stop.weight_decay == 0:
        fitted = train * OVERFIT_RATIO < population
        at_rounding = train < 1e-6 * floor and train * 1e14 < population
        if population > floor and (fitted or at_rounding):
            return OVERFIT
        if train < floor:
            return RUNNING
    force = (2 * train) ** 0.5 + stop.weight_decay
    size = max(norm_squared(weights), stop.scale**0.5)
    velocity(weights, descent, stop.weight_decay, out=stop.velocity)
    if norm_squared(stop.velocity) > (stop.rest * force) ** 2 * size:
        return RUNNING
    # Near a saddle the velocity is tiny too, but some faint direction is still growing.
    settled = grows_slower(stop, weights, descent, rate=stop.growth * force)
    return STALLED if settled else RUNNING


@helper
def verdict(stop: Stop, now: Moment) -> int:
    """How the run ends here, for any reason but its budget, or RUNNING."""
    event = crossed(stop, now.population)
    return hopeless(stop, now) if event == RUNNING else event
