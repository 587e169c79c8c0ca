"""Following the flow with no matrix to factor: second-order Runge–Kutta–Chebyshev steps.

The scheme is that of Sommeijer, Shampine and Verwer (J. Comput. Appl. Math. 88, 1998). With s
stages it is stable for steps up to about s²/(2Λ), so a step's cost grows as the root of its length.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from qsweep.engines import dips
from qsweep.engines.course import Setting
from qsweep.engines.landscape import Landscape, Spot, student_change
from qsweep.engines.methods.leaps import COSTLY, MAX_ATTEMPTS, SHARP, STUCK, TOO_FAST
from qsweep.engines.stopping import LOSS_FLOOR, RECOVERED, RUNNING, UNFINISHED
from qsweep.model.losses import Array

# A step's error in A relative to √E and in W relative to W; and relative to the step's own move.
TOLERANCE, MOVE_TOLERANCE = 3e-4, 0.03
# Stiff parts shrink to 0.4 in a step. The usual 0.95 would save a sixth of the stages, but
# leave the training loss far too high, and never let a run come to rest.
DAMPING = 3.0
MOST_STAGES = 2000
SINGLE_STAGES = 200  # beyond which a step would magnify single precision's rounding too much
SHORTEST_LEAP = 10  # descent steps
_MARGIN = 1.15  # on the estimate of Λ, which is from below
_FASTEST_GROWTH = 0.2  # in a step, of a direction too faint for the error estimate to see


class _Scheme(NamedTuple):
    reach: float  # the largest stable hΛ
    stages: list[tuple[float, float, float, float]]  # weights of V₋₁, V₋₂, hF₋₁ and hF₀


@functools.lru_cache(maxsize=256)
def _scheme(count: int) -> _Scheme:
    """From the Chebyshev polynomials T_j at w₀ = cosh(DAMPING/count), and their derivatives."""
    angle, j = DAMPING / count, np.arange(count + 1)
    w0, values = math.cosh(angle), np.cosh(j * angle)
    slopes = j * np.sinh(j * angle) / math.sinh(angle)
    bends = (j * j * values - w0 * slopes) / math.sinh(angle) ** 2
    w1, b = slopes[-1] / bends[-1], bends[np.maximum(j, 2)] / slopes[np.maximum(j, 2)] ** 2
    stages = [(0.0, 0.0, b[1] * w1, 0.0)]
    for k in range(2, count + 1):
        push, lag = 2 * b[k] * w1 / b[k - 1], 1 - b[k - 1] * values[k - 1]
        stages.append((push * w0 / w1, -b[k] / b[k - 2], push, -lag * push))
    return _Scheme((1 + w0) / w1, stages)


def _stage_count(reach: float) -> int:
    count = max(2, int(math.sqrt(reach / 0.45)))
    while _scheme(count).reach < reach:
        count += 1
    return count


class Chebyshev:
    """`price` is the cost of an implicit step, in stages."""

    def __init__(self, setting: Setting, record: Any, for_descent: bool, price: float) -> None:
        self._setting, self._progress = setting, record[0]
        self._for_descent, self._price = for_descent, price
        self.landscape = Landscape(setting)
        self._sharpest, self._sharpness = np.zeros(setting.weights.shape), np.zeros(1)
        self._known: Spot | None = None  # saves taking the losses twice, and changes no result
        self._proposed = setting.weights

    def state(self) -> dict[str, Any]:
        return {"sharpest": self._sharpest, "sharpness": self._sharpness}

    def proposed_weights(self) -> Array:
        return self._proposed

    def _velocity(self, base: Spot, move: Array, single: bool = True) -> Array:
        products, change = self.landscape.products, student_change(base.weights, move)
        response = products.response(change) if single else products.residuals(change, 0.0)[1]
        return self.landscape.velocity(base.weights + move, base.descent + response)

    def _probe(self, base: Spot, rounds: int) -> None:
        """Improve the sharpest direction and its curvature, by Lanczos steps from the last."""
        if not self._sharpest.any():
            self._sharpest[:] = np.random.default_rng(0).standard_normal(self._sharpest.shape)
        nudge = 1e-6 * np.linalg.norm(base.weights) + 1e-150
        basis, images = [self._sharpest / np.linalg.norm(self._sharpest)], []
        for _ in range(rounds):
            images.append((base.velocity - self._velocity(base, nudge * basis[-1])) / nudge)
            rest = images[-1]
            for vector in basis:
                rest = rest - np.vdot(vector, rest) * vector
            if np.linalg.norm(rest) <= 1e-5 * np.linalg.norm(images[-1]):
                break
            basis.append(rest / np.linalg.norm(rest))
        span = np.array(basis[: len(images)])
        values, vectors = np.linalg.eigh(np.tensordot(span, images, axes=([1, 2], [1, 2])))
        self._sharpest[:] = np.tensordot(vectors[:, -1], span, axes=1)
        self._sharpness[0] = _MARGIN * np.abs(values).max() + 1e-300

    def _step(self, base: Spot, h: float) -> Spot:
        count = _stage_count(h * self._sharpness[0])
        move = earlier = np.zeros(base.weights.shape)
        velocity = base.velocity
        for stage, (last, before, push, first) in enumerate(_scheme(count).stages):
            if stage:
                velocity = self._velocity(base, move, single=count <= SINGLE_STAGES)
            drive = (h * push) * velocity + (h * first) * base.velocity
            move, earlier = last * move + before * earlier + drive, move
        return self.landscape.at(base.weights + move)

    def _error(self, base: Spot, end: Spot, h: float) -> float:
        """1 at the tolerance, and NaN if the step broke down."""
        move = end.weights - base.weights
        slip = 0.4 * h * (base.velocity + end.velocity) - 0.8 * move
        half, size = end.weights.T @ slip, np.vdot(end.weights, end.weights) + 1e-300
        floor = LOSS_FLOOR * self._setting.stop.scale
        in_student = self.landscape.loss(half + half.T) / (end.population + floor)
        slipped = np.vdot(slip, slip)
        # Rounding in the velocities, times a long step, is no error of the step.
        noise = 1e-30 * size * (1 + h * self._sharpness[0]) ** 2
        in_move = slipped / (MOVE_TOLERANCE**2 * np.vdot(move, move) + noise + 1e-300)
        return float(np.sqrt((in_student + slipped / size) / TOLERANCE**2 + in_move))

    def _longest(self, base: Spot) -> float:
        span = np.linalg.qr(base.weights.T)[0]
        growth = np.linalg.eigvalsh(span.T @ base.descent @ span)[-1] - self._setting.decay
        return min(
            0.44 * MOST_STAGES**2 / self._sharpness[0], _FASTEST_GROWTH / max(growth, 1e-300)
        )

    def _may_dip(self, base: Spot, end: Spot, h: float) -> bool:
        threshold, time = self._setting.stop.threshold, self._setting.time
        if not 0 < threshold <= end.population or h < 1e-4 * time:
            return False
        length = self.landscape.loss(end.difference - base.difference)
        share = h / (h + 0.33 * time)  # of the way between two samples
        return dips.too_close(base.population, end.population, length, share, threshold)

    def _cross(self, base: Spot, end: Spot, h: float) -> tuple[Spot, float]:
        """Shorten a step that ends below the threshold, until it ends just below."""
        threshold, low = self._setting.stop.threshold, 0.0
        above = math.log(base.population / threshold)
        for _ in range(8):
            below = math.log(end.population / threshold + 1e-300)
            if below > -1e-3:
                break
            trial = low + (h - low) * (above + 3e-4) / (above - below)
            spot = self._step(base, trial)
            if spot.population < threshold:
                end, h = spot, trial
            else:
                low, above = trial, math.log(spot.population / threshold)
        return end, h

    def _is_still(self, base: Spot) -> bool:
        """At the teacher, to rounding, with no threshold to stop the run."""
        setting = self._setting
        floor = 1e-6 * LOSS_FLOOR * setting.stop.scale
        return not setting.decay and max(base.population, base.train) < floor

    def _is_costly(self, h: float) -> bool:
        """Whether an implicit step, which takes t up by about a half, would be cheaper."""
        time, per_time = self._setting.time, (4 + _stage_count(h * self._sharpness[0])) / h
        return per_time * min(time / 2, (self._setting.stop.horizon - time) / 3) > self._price

    def _take_off(self, base: Spot) -> None:
        setting, progress = self._setting, self._progress
        if setting.next_sample == 0:
            self.landscape.record(base)
        self._probe(base, rounds=10)
        progress["step_size"] = max(0.05 * setting.time, 0.1 / self._sharpness[0])
        if self._for_descent:
            progress["step_size"] = max(progress["step_size"], 2 * SHORTEST_LEAP * setting.rate)
        progress["leaping"] = 1

    def leap(self) -> int:
        """Try one step."""
        setting, progress = self._setting, self._progress
        base = self._known
        if base is None or not np.array_equal(base.weights, setting.weights):
            base = self._known = self.landscape.here()
        if not progress["leaping"] or not self._sharpness[0]:
            self._take_off(base)
            if base.population < setting.stop.threshold:
                return RECOVERED
        wanted = min(progress["step_size"], self._longest(base))
        if self._for_descent and wanted < SHORTEST_LEAP * setting.rate:
            progress["leaping"] = 0
            return TOO_FAST
        if progress["attempts"] >= MAX_ATTEMPTS and not self._for_descent:
            return STUCK
        goal = min(setting.next_sample * setting.rate, setting.stop.horizon)
        if goal <= setting.time or self._is_still(base):
            return self._accept(base, base, 0.0, time=max(goal, setting.time))
        if self._is_costly(wanted):
            return COSTLY
        progress["attempts"] += 1
        parts = math.ceil((goal - setting.time) / wanted)  # steps end on the curve's samples
        h = (goal - setting.time) / parts
        with np.errstate(all="ignore"):
            end = self._step(base, h)
            error = self._error(base, end, h)
        if not error <= 1 or self._may_dip(base, end, h):
            progress["step_size"] = h * (
                min(0.85 * (error + 1e-9) ** (-1 / 3), 0.7) if error < 100 else 0.2
            )
            if not error < 10:  # it may have been unstable
                self._probe(base, rounds=8)
            return RUNNING
        if (
            self._for_descent
            and not progress["cleared"]
            and setting.rate * self._sharpness[0] > 1.9
        ):
            progress["step_size"], self._proposed = wanted, end.weights
            return SHARP
        progress["cleared"] = progress["at_edge"] = 0
        progress["step_size"] = min(4 * wanted, h * 0.85 * (error + 1e-9) ** (-1 / 3))
        return self._accept(base, end, h, time=goal if parts == 1 else setting.time + h)

    def _observe(self, base: Spot, end: Spot, h: float, time: float) -> None:
        """Take the observables that are due along a step, by cubic Hermite interpolation."""
        track = self._setting.track
        while track.due <= time:
            s = max(1 - (time - track.due) / h, 0.0) if h else 1.0
            bend = s * (1 - s) * h * ((1 - s) * base.velocity - s * end.velocity)
            track.note(base.weights + s * s * (3 - 2 * s) * (end.weights - base.weights) + bend)

    def _accept(self, base: Spot, end: Spot, h: float, time: float) -> int:
        setting = self._setting
        if end.population < setting.stop.threshold:
            end, h = self._cross(base, end, h)
            time = setting.time + h
        self._observe(base, end, h, time)
        setting.weights[:], setting.time, self._known = end.weights, time, end
        if time >= setting.next_sample * setting.rate:
            self.landscape.record(end)
        verdict = self.landscape.verdict(end, setting.stop)
        if verdict != RUNNING or time >= setting.stop.horizon:
            return UNFINISHED if verdict == RUNNING else verdict
        if h * self._sharpness[0] > 0.5 or (h and self._for_descent):
            self._probe(end, rounds=3)
        return RUNNING
