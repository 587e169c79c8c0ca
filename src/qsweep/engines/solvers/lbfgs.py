"""The minimiser of E_n + λ·tr A, by preconditioned L-BFGS on the weights.

In W the Hessian is about c·WWᵀ from the left plus λ − G from the right, where c is the data's mean
curvature. Scaling by the inverse of c·WWᵀ + μ, with μ the size of λ − G, takes the spread of A's
eigenvalues out of the problem. G is carried along in low precision, and retaken now and then.
"""

import functools

import numpy as np

from qsweep._util.array_types import Array
from qsweep.engines.objectives.few_units import FewUnits
from qsweep.engines.objectives.objective import Point
from qsweep.engines.solvers.base_solver import Reached, Solver, State, fields
from qsweep.engines.solvers.gradient_cache import DenseGradientCache, FewUnitsGradientCache
from qsweep.engines.state import stopping
from qsweep.engines.state.stopping import StallTests
from qsweep.engines.state.task import Task

MEMORY = 8  # pairs of a move and the change of the gradient over it
REST, GROWTH = 1e-6, 5e-5  # as in `stopping`
# G is retaken after this many iterations, and when the gradient has shrunk by this factor, or to
# this many times the error of the products.
RETAKE_AFTER, RETAKE_SHRINK, RETAKE_MARGIN = 50, 1e-3, 20
RESCALE_AFTER = 4  # iterations for which a preconditioner is kept
# The E_n that is carried along is too rough to report once it has shrunk by this factor.
_TRUSTED_SHRINK = 0.1

_PROGRESS = [
    ("pairs", "i8"),  # how many have been stored since the memory was last cleared
    ("age", "i8"),  # iterations since G was retaken
    ("retake_at", "f8"),  # the size of the gradient at which it is retaken
    ("train", "f8"),
    ("retaken_train", "f8"),
    ("near_rest", "i8"),  # G was just retaken there, so this may be a saddle
    ("curvature", "f8"),  # c
]


class Lbfgs(Solver):
    stall_tests = StallTests(rest=REST, growth=GROWTH)

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.objective, self._record = task.objective.for_many_products(), np.zeros(1, _PROGRESS)
        self._progress, d = self._record[0], task.instance.d
        self._device, zeros, m = task.device, task.device.zeros, len(task.weights)
        self._velocity, self._scaling = zeros(m, d), zeros(m, m)
        objective = self.objective
        self._cache = (
            FewUnitsGradientCache(objective)
            if isinstance(objective, FewUnits)
            else DenseGradientCache(objective)
        )
        self._moves, self._changes = zeros(2, MEMORY, m, d)

    @functools.cached_property
    def _second_derivative(self) -> float:
        """The loss's typical second derivative at a perfect fit, which is 1 for the square loss."""
        objective = self.objective
        if objective.is_square or objective.has_kink:
            return 1.0
        return (
            max(float(np.median(objective.second_derivatives(objective.data.labels))), 0.0) or 1.0
        )

    def state(self) -> State:
        own = self._cache.state() | {"moves": self._moves, "changes": self._changes}
        return fields(self._record) | own | {"velocity": self._velocity, "scaling": self._scaling}

    def advance(self, until: float) -> Reached | str | None:
        task, progress = self.task, self._progress
        if not progress["curvature"]:
            progress["curvature"] = max(
                self._second_derivative * self._cache.mean_stiffness(), 1e-100
            )
            return self._retake()
        if self.objective.has_kink and not stopping.still_improves(task.history.samples):
            return "stalled"
        if progress["near_rest"]:
            self.escape(self.point())
        if progress["age"] % RESCALE_AFTER == 0:
            self._rescale()
        found = self._search(self._direction())
        task.time += 1
        if found is None:  # rounding is all that is left, unless G or the memory misled it
            misled, progress["pairs"] = progress["pairs"] or progress["age"], 0
            return self._retake() if misled else self._give_up()
        self._take(*found)
        if (
            progress["age"] >= RETAKE_AFTER
            or self._device.norm(self._velocity) < progress["retake_at"]
        ):
            return self._retake()
        point = self.point()
        if progress["train"] > _TRUSTED_SHRINK * progress["retaken_train"]:
            point.train = float(progress["train"])
        return Reached(point, thorough=False)

    def _give_up(self) -> str | None:
        return None if self.escape(self.point()) else "stalled"

    def _measure(self) -> Point:
        point, progress = self.point(), self._progress
        self._cache.retake(point)
        self._velocity[:] = point.velocity
        progress["train"] = progress["retaken_train"] = point.train
        progress["age"] = 0
        return point

    def _retake(self) -> Reached:
        point, progress = self._measure(), self._progress
        speed, size = self._device.norm(point.velocity), self._device.norm(point.weights)
        at_rest = REST * stopping.force(self.task.limits, point.fit.slope) * size
        shrink = max(RETAKE_SHRINK, RETAKE_MARGIN * self.objective.products.roughness)
        progress["retake_at"] = max(shrink * speed, min(at_rest, speed / 3))
        progress["near_rest"] = speed < 1e3 * at_rest
        return Reached(point)

    def escape(self, point: Point) -> bool:
        """Leave a saddle: turn a hidden unit that has died out to where the objective falls."""
        curvature, self._progress["near_rest"] = self._progress["curvature"], 0
        xp = self._device.xp
        excess, direction = self._cache.steepest(point)
        if not excess > GROWTH * stopping.force(self.task.limits, point.fit.slope):
            return False
        sizes, units = xp.linalg.eigh(point.weights @ point.weights.T)
        if float(sizes[0]) * curvature > 1e-3 * excess:
            return False
        length = (
            excess / max(self._second_derivative * self._cache.stiffness(direction), curvature)
        ) ** 0.5
        for share in 0.5 ** np.arange(10):  # the first is exact for the square loss
            move = float(share * length) * xp.outer(units[:, 0], direction)
            gain = -sum(self._cache.attempt(self.task.weights, move))
            if gain > 1e-2 * excess * (share * length) ** 2:
                self.task.weights += move
                self._measure()
                self._progress["pairs"] = 0
                return True
        return False

    def _rescale(self) -> None:
        weights, device = self.task.weights, self._device
        slack = self._cache.slack(weights)
        gram = self._progress["curvature"] * (weights @ weights.T)
        device.shift(gram, slack + 1e-13 * gram.trace() + 1e-300)
        self._scaling[:] = device.xp.linalg.inv(gram)

    def _direction(self) -> Array:
        """The two-loop recursion, about the preconditioner. Each pair has a product of 1."""
        count, add_multiple = self._progress["pairs"], self._device.add_multiple
        newest_first = [k % MEMORY for k in range(count - 1, max(count - MEMORY, 0) - 1, -1)]
        pairs = [(self._moves[k].ravel(), self._changes[k].ravel()) for k in newest_first]
        shape, direction, shares = (
            self._velocity.shape,
            self._device.copy(self._velocity).ravel(),
            [],
        )
        for move, change in pairs:
            shares.append(move @ direction)
            direction = add_multiple(direction, -shares[-1], change)
        direction = (self._scaling @ direction.reshape(shape)).ravel()
        direction /= (
            pairs[0][1] @ (self._scaling @ pairs[0][1].reshape(shape)).ravel() if pairs else 2
        )
        for (move, change), share in zip(pairs[::-1], shares[::-1], strict=True):
            direction = add_multiple(direction, share - change @ direction, move)
        return direction.reshape(shape)

    def _search(self, move: Array) -> tuple[Array, float] | None:
        """A share of `move` that lowers the objective enough, with the change of E_n."""
        for _ in range(30):
            slope = -2 * self._device.dot(self._velocity, move)
            if not slope < 0:
                break
            train, penalty = self._cache.attempt(self.task.weights, move)
            gain = train + penalty
            if gain < 1e-4 * slope:
                return move, train
            move = move * min(max(slope / (2 * (slope - gain)), 0.05), 0.5)
        return None

    def _take(self, move: Array, train: float) -> None:
        progress = self._progress
        self.task.weights += move
        progress["train"], progress["age"] = max(progress["train"] + train, 0), progress["age"] + 1
        velocity = self._cache.accept(self.task.weights)
        change, self._velocity[:] = self._velocity - velocity, velocity
        if (product := self._device.dot(move, change)) > 0:
            slot = progress["pairs"] % MEMORY
            self._device.xp.divide(move, product**0.5, out=self._moves[slot])
            self._device.xp.divide(change, product**0.5, out=self._changes[slot])
            progress["pairs"] += 1
