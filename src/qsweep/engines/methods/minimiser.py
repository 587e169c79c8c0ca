"""The minimiser of E_n + λ·tr A, by preconditioned L-BFGS on the weights.

In W the Hessian is about c·WWᵀ from the left plus λ − G from the right, where c is the data's mean
curvature. Scaling by the inverse of c·WWᵀ + μ, with μ the size of λ − G, takes the spread of A's
eigenvalues out of the problem. G is carried along in single precision, and retaken now and then.
"""

from typing import Any

import numpy as np
from scipy.linalg import blas

from qsweep.engines import stopping
from qsweep.engines.course import Method, Setting, fields
from qsweep.engines.landscape import Landscape, Spot, student_change
from qsweep.engines.stopping import RECOVERED, RUNNING, STALLED, UNFINISHED
from qsweep.model.losses import Array

MEMORY = 8  # pairs of a move and the change of the gradient over it
REST, GROWTH = 1e-6, 5e-5  # as in `stopping`
# G is retaken when the gradient has shrunk by this factor, and after this many iterations.
RETAKE_SHRINK, RETAKE_AFTER = 1e-3, 50
RESCALE_AFTER = 4  # iterations for which a preconditioner is kept
SLICE_FLOPS = 2e9

_PROGRESS = np.dtype(
    [
        ("pairs", "i8"),  # how many have been stored since the memory was last cleared
        ("age", "i8"),  # iterations since G was retaken
        ("retake_at", "f8"),  # the size of the gradient at which it is retaken
        ("train", "f8"),
        ("curvature", "f8"),  # c
    ]
)


class Minimiser(Method):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._landscape, self._record = Landscape(setting), np.zeros(1, _PROGRESS)
        self._progress, d = self._record[0], setting.instance.d
        self._descent, self._velocity = np.zeros((d, d)), np.zeros(setting.weights.shape)
        self._scaling = np.zeros((len(setting.weights),) * 2)
        self._moves, self._changes = np.zeros((2, MEMORY, *setting.weights.shape))
        # Unless the teacher is itself a minimiser, passing it on the way means nothing.
        exact = not (setting.decay or setting.instance.noise.any())
        self._stop = setting.stop._replace(
            rest=REST, growth=GROWTH, threshold=setting.stop.threshold * exact
        )

    def state(self) -> dict[str, Any]:
        own = {"descent": self._descent, "moves": self._moves, "changes": self._changes}
        return fields(self._record) | own | {"velocity": self._velocity, "scaling": self._scaling}

    def conclude(self) -> Array:
        return self._landscape.conclude()

    def advance(self) -> str | None:
        setting, instance = self.setting, self.setting.instance
        for _ in range(1 + int(SLICE_FLOPS / (2 * instance.n * instance.d**2 + 2e7))):
            setting.note()
            event = self._iterate() if self._progress["curvature"] else self._begin()
            if event == RUNNING and setting.time >= setting.max_steps:
                event = UNFINISHED
            if event not in (RUNNING, UNFINISHED):
                close = self._spot().population < setting.stop.threshold
                event = RECOVERED if close else event
            if event != RUNNING:
                return stopping.outcome(event)
        return None

    def _spot(self) -> Spot:
        weights, landscape = self.setting.weights.copy(), self._landscape
        difference = self.setting.instance.teacher - weights.T @ weights
        return Spot(
            weights=weights,
            difference=difference,
            descent=self._descent,
            velocity=self._velocity,
            train=self._progress["train"],
            population=landscape.loss(difference),
        )

    def _begin(self) -> int:
        probe = np.random.default_rng(0).standard_normal(self._descent.shape)
        probe += probe.T
        response = self._landscape.products.response(probe)
        self._progress["curvature"] = max(-np.vdot(probe, response) / np.vdot(probe, probe), 1e-100)
        event = self._retake()
        self._landscape.record(self._spot())
        return event

    def _measure(self) -> Spot:
        spot = self._landscape.here()
        self._descent[:], self._velocity[:] = spot.descent, spot.velocity
        self._progress["train"], self._progress["age"] = spot.train, 0
        return spot

    def _retake(self) -> int:
        spot, progress = self._measure(), self._progress
        speed, size = np.linalg.norm(spot.velocity), np.linalg.norm(spot.weights)
        at_rest = REST * ((2 * spot.train) ** 0.5 + self.setting.decay) * size
        progress["retake_at"] = max(RETAKE_SHRINK * speed, min(at_rest, speed / 3))
        event = self._landscape.verdict(spot, self._stop)
        if event == STALLED or (event == RUNNING and speed < 1e3 * at_rest):
            return RUNNING if self._revive(spot) else event
        return event

    def _revive(self, spot: Spot) -> bool:
        """Leave a saddle: turn a hidden unit that has died out to where the objective falls."""
        decay, curvature = self.setting.decay, self._progress["curvature"]
        pulls, directions = np.linalg.eigh(spot.descent)
        excess = pulls[-1] - decay
        sizes, units = np.linalg.eigh(spot.weights @ spot.weights.T)
        force = (2 * spot.train) ** 0.5 + decay
        if excess < GROWTH * force or sizes[0] * curvature > 1e-3 * excess:
            return False
        direction = np.outer(directions[:, -1], directions[:, -1])
        stiffness = -np.vdot(direction, self._landscape.products.response(direction))
        length = (excess / max(stiffness, curvature)) ** 0.5
        self.setting.weights += length * np.outer(units[:, 0], directions[:, -1])
        self._measure()
        self._progress["pairs"] = 0
        return True

    def _rescale(self) -> None:
        weights, d = self.setting.weights, len(self._descent)
        slack = np.linalg.norm(self._descent - self.setting.decay * np.eye(d)) / d**0.5
        gram = self._progress["curvature"] * (weights @ weights.T)
        gram.flat[:: len(gram) + 1] += slack + 1e-13 * gram.trace() + 1e-300
        self._scaling[:] = np.linalg.inv(gram)

    def _direction(self) -> Array:
        """The two-loop recursion, about the preconditioner. Each pair has a product of 1."""
        count = self._progress["pairs"]
        newest_first = [k % MEMORY for k in range(count - 1, max(count - MEMORY, 0) - 1, -1)]
        pairs = [(self._moves[k].ravel(), self._changes[k].ravel()) for k in newest_first]
        shape, direction, shares = self._velocity.shape, self._velocity.flatten(), []
        for move, change in pairs:
            shares.append(move @ direction)
            direction = blas.daxpy(change, direction, a=-shares[-1])
        direction = (self._scaling @ direction.reshape(shape)).ravel()
        direction /= (
            pairs[0][1] @ (self._scaling @ pairs[0][1].reshape(shape)).ravel() if pairs else 2
        )
        for (move, change), share in zip(pairs[::-1], shares[::-1], strict=True):
            direction = blas.daxpy(move, direction, a=share - change @ direction)
        return direction.reshape(shape)

    def _search(self, move: Array) -> tuple[Array, Array, float] | None:
        """A share of `move` that lowers the objective enough, with the changes of G and E_n."""
        for _ in range(30):
            slope = -2 * np.vdot(self._velocity, move)
            if not slope < 0:
                break
            change = student_change(self.setting.weights, move)
            response = self._landscape.products.response(change)
            train = -np.vdot(self._descent, change) - np.vdot(response, change) / 2  # exactly
            gain = train + self.setting.decay * change.trace()
            if gain < 1e-4 * slope:
                return move, response, train
            move = move * min(max(slope / (2 * (slope - gain)), 0.05), 0.5)
        return None

    def _iterate(self) -> int:
        setting, progress = self.setting, self._progress
        if progress["age"] % RESCALE_AFTER == 0:
            self._rescale()
        found = self._search(self._direction())
        setting.time += 1
        if found is None:  # rounding is all that is left, unless G or the memory misled it
            fresh, progress["pairs"] = not (progress["pairs"] or progress["age"]), 0
            event = self._retake()
            return STALLED if fresh and event == RUNNING else event
        self._take(*found)
        if setting.time >= setting.next_sample:
            self._landscape.record(self._spot())
        due = progress["age"] >= RETAKE_AFTER
        due |= np.linalg.norm(self._velocity) < progress["retake_at"]
        if due or (self._stop.threshold and self._spot().population < self._stop.threshold):
            return self._retake()
        return RUNNING

    def _take(self, move: Array, response: Array, train: float) -> None:
        progress = self._progress
        self.setting.weights += move
        self._descent += response
        progress["train"], progress["age"] = max(progress["train"] + train, 0), progress["age"] + 1
        velocity = self._landscape.velocity(self.setting.weights, self._descent)
        change, self._velocity[:] = self._velocity - velocity, velocity
        if (product := np.vdot(move, change)) > 0:
            slot = progress["pairs"] % MEMORY
            np.divide(move, product**0.5, out=self._moves[slot])
            np.divide(change, product**0.5, out=self._changes[slot])
            progress["pairs"] += 1
