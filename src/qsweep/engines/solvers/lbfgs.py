"""The engine `erm`: preconditioned L-BFGS on the weights W, which minimises E_n + λ·tr A.

E_n is the training loss, λ the weight decay, A = WᵀW the student, and G = −∂E_n/∂A the negative
gradient. The "velocity" W(G − λ) is minus half the objective's gradient in W. For L-BFGS and its
line search, see Nocedal and Wright, Numerical Optimization, 2nd edition (2006), chapters 7 and 3.

The Hessian in W acts roughly as c·WWᵀ from the left plus λ − G from the right, where c is the
loss's mean curvature in A. The preconditioner is the inverse of c·WWᵀ + μI, where μ is the typical
size of the eigenvalues of λ − G. It removes the ill-conditioning that comes from the spread of A's
eigenvalues. G is updated in low precision at each iteration, and "refreshed", which means
recomputed in float64, from time to time.
"""

import functools

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.objectives.objective import Point
from qsweep.engines.solvers.base_solver import Reached, Solver, State, fields
from qsweep.engines.solvers.lbfgs_gradient_cache import gradient_cache
from qsweep.engines.state import stopping
from qsweep.engines.state.stopping import StallTests
from qsweep.engines.state.training_task import Task

# The number of (step, gradient change) pairs that L-BFGS keeps. A heuristic in the usual range:
# each pair improves the Hessian's model, and costs two arrays of the weights' size.
MEMORY = 8
# The tolerances of the test for stalling, on the velocity and on the growth of any direction. They
# are heuristics, looser than the defaults that `state.stopping` explains.
REST, GROWTH = 1e-6, 5e-5
# G is refreshed after RETAKE_AFTER iterations, or once the gradient has shrunk by the factor
# RETAKE_SHRINK. That factor is kept at least RETAKE_MARGIN times the relative error of the
# low-precision products. Heuristics: a refresh costs a pass over the data, and removes drift.
RETAKE_AFTER, RETAKE_SHRINK, RETAKE_MARGIN = 50, 1e-3, 20
# The number of iterations between updates of the preconditioner. A heuristic: each update inverts
# an m × m matrix, and a stale preconditioner costs iterations.
RESCALE_AFTER = 4
# The running value of E_n is a sum of low-precision changes. It is reported only while it exceeds
# this fraction of its last refreshed value; below that, cancellation spoils it. A heuristic.
_TRUSTED_SHRINK = 0.1

# The solver's scalar state.
_PROGRESS = [
    ("pairs", "i8"),  # the number of pairs stored since the memory was last cleared
    ("age", "i8"),  # the number of iterations since G was refreshed
    ("retake_at", "f8"),  # G is refreshed when the velocity's norm falls below this
    ("train", "f8"),  # the running value of the training loss E_n
    ("retaken_train", "f8"),  # E_n at the last refresh
    ("near_rest", "i8"),  # 1 if the last refresh found a tiny gradient, as at a saddle
    ("curvature", "f8"),  # the loss's mean curvature c, or 0 before the first iteration
]


class Lbfgs(Solver):
    """The solver of the engine `erm`: preconditioned L-BFGS, with a way to escape saddles.

    It minimises the training loss plus the weight decay's penalty. Its time counts iterations. The
    module's docstring gives the preconditioner and the reference.
    """

    stall_tests = StallTests(rest=REST, growth=GROWTH)

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.objective, self._record = task.objective.for_many_products(), np.zeros(1, _PROGRESS)
        self._progress, d = self._record[0], task.instance.d
        self._device, zeros, m = task.device, task.device.zeros, len(task.weights)
        self._velocity, self._preconditioner = zeros(m, d), zeros(m, m)
        self._cache = gradient_cache(self.objective)
        self._moves, self._changes = zeros(2, MEMORY, m, d)

    @functools.cached_property
    def _second_derivative(self) -> float:
        """The loss's typical second derivative at a perfect fit, which is 1 for the square loss."""
        objective = self.objective
        if objective.is_square or objective.has_kink:
            return 1.0
        at_fit = objective.second_derivatives(objective.perfect_predictions)
        return max(float(np.median(at_fit)), 0.0) or 1.0

    def state(self) -> State:
        arrays = self._cache.state() | {"moves": self._moves, "changes": self._changes}
        return (
            fields(self._record)
            | arrays
            | {"velocity": self._velocity, "scaling": self._preconditioner}
        )

    def advance(self, until: float) -> Reached | str | None:
        task, progress = self.task, self._progress
        if not progress["curvature"]:
            progress["curvature"] = max(
                self._second_derivative * self._cache.mean_curvature(), 1e-100
            )
            return self._refresh_and_report()
        if self.objective.has_kink and not stopping.still_improves(task.history.samples):
            return "stalled"
        if progress["near_rest"]:
            self.escape(self.point())
        if progress["age"] % RESCALE_AFTER == 0:
            self._update_preconditioner()
        step = self._line_search(self._direction())
        task.time += 1
        if step is None:
            # The line search failed. If a stale G or the stored pairs may be the cause, discard
            # them and try again. Otherwise only rounding is left.
            stale, progress["pairs"] = progress["pairs"] or progress["age"], 0
            return self._refresh_and_report() if stale else self._escape_or_stall()
        self._take_step(*step)
        if (
            progress["age"] >= RETAKE_AFTER
            or self._device.norm(self._velocity) < progress["retake_at"]
        ):
            return self._refresh_and_report()
        if not task.limits.threshold and task.time + task.slack < until:
            return None  # nothing needs the population loss, which may cost more than an iteration
        point = self.point()
        if progress["train"] > _TRUSTED_SHRINK * progress["retaken_train"]:
            point.train = float(progress["train"])
        return Reached(point, thorough=False)

    def _escape_or_stall(self) -> str | None:
        """Return "stalled" after a failed line search, or None if the run escapes from a saddle."""
        return None if self.escape(self.point()) else "stalled"

    def _refresh(self) -> Point:
        """Recompute the cached gradient and training loss in float64, and return the point."""
        point, progress = self.point(), self._progress
        self._cache.refresh(point)
        self._velocity[:] = point.velocity
        progress["train"] = progress["retaken_train"] = point.train
        progress["age"] = 0
        return point

    def _refresh_and_report(self) -> Reached:
        """Recompute the gradient in float64, and return the point for the trainer to test.

        Also set the gradient's norm at which the next refresh is due, and note whether the gradient
        is so small that the point may be a saddle.
        """
        point, progress = self._refresh(), self._progress
        speed, weight_norm = self._device.norm(point.velocity), self._device.norm(point.weights)
        rest_speed = REST * stopping.force(self.task.limits, point.fit.slope) * weight_norm
        shrink = max(RETAKE_SHRINK, RETAKE_MARGIN * self.objective.products.roughness)
        progress["retake_at"] = max(shrink * speed, min(rest_speed, speed / 3))
        progress["near_rest"] = speed < 1e3 * rest_speed
        return Reached(point)

    def escape(self, point: Point) -> bool:
        """Try to leave a saddle by reviving a dead hidden unit, and return whether that worked.

        A dead unit is a combination of the weights' rows that is nearly zero. It is given a length
        along the top eigenvector of the negative gradient G − λI, where the objective falls
        fastest. The length is halved until the objective falls enough.
        """
        curvature, self._progress["near_rest"] = self._progress["curvature"], 0
        xp = self._device.xp
        top_eigenvalue, direction = self._cache.steepest_direction(point)
        if not top_eigenvalue > GROWTH * stopping.force(self.task.limits, point.fit.slope):
            return False
        squared_norms, combinations = xp.linalg.eigh(point.weights @ point.weights.T)
        if float(squared_norms[0]) * curvature > 1e-3 * top_eigenvalue:
            return False
        length = (
            top_eigenvalue
            / max(self._second_derivative * self._cache.curvature_along(direction), curvature)
        ) ** 0.5
        for fraction in 0.5 ** np.arange(10):  # the full length is optimal for the square loss
            move = float(fraction * length) * xp.outer(combinations[:, 0], direction)
            decrease = -sum(self._cache.attempt(self.task.weights, move))
            if decrease > 1e-2 * top_eigenvalue * (fraction * length) ** 2:
                self.task.weights += move
                self._refresh()
                self._progress["pairs"] = 0
                return True
        return False

    def _update_preconditioner(self) -> None:
        """Recompute the preconditioner (c·WWᵀ + μI)⁻¹ at the current weights W.

        c is the loss's mean curvature, and μ is the typical eigenvalue size of its gradient in A.
        """
        weights, device = self.task.weights, self._device
        shift = self._cache.gradient_scale(weights)
        gram = self._progress["curvature"] * (weights @ weights.T)
        device.shift(gram, shift + 1e-13 * gram.trace() + 1e-300)
        self._preconditioner[:] = device.xp.linalg.inv(gram)

    def _direction(self) -> Array:
        """Return the L-BFGS search direction, by the two-loop recursion.

        The initial inverse Hessian is a multiple of the preconditioner. Each stored pair of a step
        s and a gradient change y is scaled to s·y = 1, so the usual factors 1/(s·y) drop out.
        """
        count, add_multiple = self._progress["pairs"], self._device.add_multiple
        newest_first = [k % MEMORY for k in range(count - 1, max(count - MEMORY, 0) - 1, -1)]
        pairs = [(self._moves[k].ravel(), self._changes[k].ravel()) for k in newest_first]
        shape, direction, coefficients = (
            self._velocity.shape,
            self._device.copy(self._velocity).ravel(),
            [],
        )
        for move, change in pairs:
            coefficients.append(move @ direction)
            direction = add_multiple(direction, -coefficients[-1], change)
        direction = (self._preconditioner @ direction.reshape(shape)).ravel()
        direction /= (
            pairs[0][1] @ (self._preconditioner @ pairs[0][1].reshape(shape)).ravel()
            if pairs
            else 2
        )
        for (move, change), coefficient in zip(pairs[::-1], coefficients[::-1], strict=True):
            direction = add_multiple(direction, coefficient - change @ direction, move)
        return direction.reshape(shape)

    def _line_search(self, move: Array) -> tuple[Array, float] | None:
        """Backtrack along `move` until the objective falls enough, by Armijo's condition.

        Return the accepted step and its change of the training loss, or None if there is no such
        step. Each shorter trial comes from quadratic interpolation.
        """
        for _ in range(30):
            slope = -2 * self._device.dot(self._velocity, move)
            if not slope < 0:
                break
            train_change, penalty_change = self._cache.attempt(self.task.weights, move)
            change = train_change + penalty_change
            if change < 1e-4 * slope:
                return move, train_change
            move = move * min(max(slope / (2 * (slope - change)), 0.05), 0.5)
        return None

    def _take_step(self, move: Array, train_change: float) -> None:
        """Add the accepted step `move` to the weights, and store its pair in the L-BFGS memory.

        `train_change` is the step's change of the training loss. A pair whose curvature is not
        positive is not stored.
        """
        progress = self._progress
        self.task.weights += move
        progress["train"], progress["age"] = (
            max(progress["train"] + train_change, 0),
            progress["age"] + 1,
        )
        velocity = self._cache.accept(self.task.weights)
        change, self._velocity[:] = self._velocity - velocity, velocity
        if (product := self._device.dot(move, change)) > 0:
            slot = progress["pairs"] % MEMORY
            self._device.xp.divide(move, product**0.5, out=self._moves[slot])
            self._device.xp.divide(change, product**0.5, out=self._changes[slot])
            progress["pairs"] += 1
