"""The stopping tests of `stopping`, in the form that compiled kernels call.

`settled` tests for overfitting and stalling. `may_dip` tests whether the population loss may have
fallen below the threshold between two checks, in which case the solver checks points in between.
"""

from typing import NamedTuple

from qsweep._jit import linalg
from qsweep._jit.aligned_arrays import padded
from qsweep._jit.compiler import helper
from qsweep._jit.linalg import matmul, norm_squared
from qsweep._jit.workspace import Workspace
from qsweep._util.array_types import Array
from qsweep.engines.objectives import compiled_sensing_interface as sensing
from qsweep.engines.state import stopping
from qsweep.engines.state.kernel_data_and_losses import Problem, velocity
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
    """The limits and the scratch space for a kernel's tests for overfitting and stalling."""

    limits: Limits
    full_width: bool  # whether the weights have at least d rows
    m: int  # the number of rows of the weights
    # Scratch space. G is the negative gradient, and λ the weight decay.
    velocity: Array
    basis: Array  # Q: orthonormal rows that span the weights' rows
    image: Array  # QG
    projector: Array  # P = QᵀQ
    projected: Array  # PGP
    margin: Array  # (rate + λ)I − PGP, which is tested for being positive definite
    pivots: Array

    @classmethod
    def build(cls, problem: Problem, limits: Limits, workspace: Workspace) -> "Tests":
        """Allocate the scratch space of a problem's stopping tests in the `workspace`."""
        m, d, side = problem.m, problem.d, padded(problem.d)
        narrow, square = (padded(m), side), (side, side)
        return cls(
            limits=limits,
            full_width=m >= d,
            m=m,
            **workspace.allocate(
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
    """Return whether every direction that the student spans grows at less than `rate`.

    That holds if G − λ has all its eigenvalues below `rate` on the row space of `weights`, where G
    is the negative gradient `neg_grad` and λ the weight decay. A Cholesky-like factorisation
    decides it, without computing eigenvalues.
    """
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
    """Return OVERFIT or STALLED if the run has settled away from the teacher, or else RUNNING.

    `neg_grad`, `train` and `population` are the negative gradient G = −∂E_n/∂A, the training loss
    and the population loss at `weights`.
    """
    limits, size = tests.limits, norm_squared(weights)
    if is_overfit(limits, train, population, loss_floor(limits, size)):
        return OVERFIT
    if is_rounding(limits, train):
        return RUNNING
    scale = force(limits, (2 * train) ** 0.5)
    velocity(weights, neg_grad, limits.weight_decay, out=tests.velocity)
    if not is_slow(limits, norm_squared(tests.velocity), size, REST * scale):
        return RUNNING
    return STALLED if grows_slower(tests, weights, neg_grad, rate=GROWTH * scale) else RUNNING


class DipDetector(NamedTuple):
    """The state with which a kernel detects dips of the population loss below the threshold."""

    threshold: float
    anchor: Array  # A* − A at the last point up to which the loss is known not to have dipped
    chord: Array  # scratch space for the change of A* − A since that point

    @classmethod
    def build(cls, problem: Problem, threshold: float, workspace: Workspace) -> "DipDetector":
        """Allocate the arrays for detecting dips of the population loss below `threshold`."""
        square = problem.teacher.shape
        return cls(threshold, **workspace.allocate(anchor=square, chord=square))


@helper
def anchor(watch: DipDetector, problem: Problem) -> None:
    """Make the last student whose population loss was computed the start of the next dip test."""
    linalg.copy(watch.anchor, problem.difference)


@helper
def may_dip(watch: DipDetector, problem: Problem, share: float) -> bool:
    """Return whether the population loss may have dipped below the threshold since the anchor.

    The interval runs from the student saved by `anchor` to the last student whose population loss
    was computed. `share` is the fraction of the interval between two regular checks that it spans.
    See `stopping.may_dip` for the test.
    """
    if watch.threshold == 0:
        return False
    linalg.copy(watch.chord, problem.difference)
    linalg.add(watch.chord, -1.0, watch.anchor)
    first = sensing.population_loss(problem.sensing, watch.anchor)
    last = sensing.population_loss(problem.sensing, problem.difference)
    length = sensing.population_loss(problem.sensing, watch.chord)
    return stopping.may_dip(first, last, length=length, share=share, threshold=watch.threshold)
