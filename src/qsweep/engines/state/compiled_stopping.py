"""The tests of `engines.stopping`, for kernels.

Whether E may have dipped below the threshold between two points at which it was above.

A method that finds them too close to it looks at points in between; see `stopping.may_dip`.
"""

from typing import NamedTuple

from qsweep._jit import linalg
from qsweep._jit.aligned_arrays import allocate, padded
from qsweep._jit.compiler import helper
from qsweep._jit.linalg import matmul, norm_squared
from qsweep._util.array_types import Array
from qsweep.engines.objectives import compiled_operator as sensing
from qsweep.engines.state import stopping
from qsweep.engines.state.compiled_problem import Problem, velocity
from qsweep.engines.state.stopping import (
    GROWTH,
    OVERFIT,
    REST,
    RUNNING,
    STALLED,
    Limits,
    force,
    is_overfit,
    is_rounding,
    is_slow,
    loss_floor,
)


class Tests(NamedTuple):
    limits: Limits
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
    def build(cls, m: int, d: int, limits: Limits) -> "Tests":
        side = padded(d)
        narrow, square = (padded(m), side), (side, side)
        return cls(
            limits=limits,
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


@helper
def grows_slower(tests: Tests, weights: Array, neg_grad: Array, rate: float) -> bool:
    """Whether every direction that the student spans, however faintly, grows below `rate`."""
    if tests.full_width:
        linalg.shifted(tests.margin, neg_grad, scale=-1.0, shift=rate + tests.limits.weight_decay)
        return linalg.factor(tests.margin, tests.pivots, True) == 0
    basis = tests.basis
    linalg.copy(basis, weights)
    linalg.orthonormalise(basis, tests.m)
    matmul(tests.image, basis, neg_grad, alpha=1.0, beta=0.0)
    matmul(tests.projector, basis.T, basis, alpha=1.0, beta=0.0)
    matmul(tests.margin, tests.image.T, basis, alpha=1.0, beta=0.0)
    matmul(tests.projected, tests.projector, tests.margin, alpha=1.0, beta=0.0)
    linalg.shifted(
        tests.margin, tests.projected, scale=-1.0, shift=rate + tests.limits.weight_decay
    )
    return linalg.factor(tests.margin, tests.pivots, True) == 0


@helper
def settled(tests: Tests, weights: Array, neg_grad: Array, train: float, population: float) -> int:
    """OVERFIT or STALLED if the run has settled away from the teacher, else RUNNING."""
    limits, size = tests.limits, norm_squared(weights)
    if is_overfit(limits, train, population, loss_floor(limits, size)):
        return OVERFIT
    if is_rounding(limits, train):
        return RUNNING
    pull = force(limits, (2 * train) ** 0.5)
    velocity(weights, neg_grad, limits.weight_decay, out=tests.velocity)
    if not is_slow(limits, norm_squared(tests.velocity), size, REST * pull):
        return RUNNING
    return STALLED if grows_slower(tests, weights, neg_grad, rate=GROWTH * pull) else RUNNING


class Watch(NamedTuple):
    threshold: float
    anchor: Array  # D at the last point up to which E is known to have stayed above
    chord: Array  # scratch

    @classmethod
    def build(cls, p: Problem, threshold: float) -> "Watch":
        return cls(threshold, **allocate(anchor=p.teacher.shape, chord=p.teacher.shape))


@helper
def anchor(watch: Watch, p: Problem) -> None:
    """Watch from the point whose E was last taken."""
    linalg.copy(watch.anchor, p.difference)


@helper
def may_dip(watch: Watch, p: Problem, share: float) -> bool:
    """From the anchor to the point whose E was last taken: `share` of the way between checks."""
    if watch.threshold == 0:
        return False
    linalg.copy(watch.chord, p.difference)
    linalg.add(watch.chord, -1.0, watch.anchor)
    first = sensing.population_loss(p.sensing, watch.anchor)
    last = sensing.population_loss(p.sensing, p.difference)
    length = sensing.population_loss(p.sensing, watch.chord)
    return stopping.may_dip(first, last, length=length, share=share, threshold=watch.threshold)
