"""Approximate message passing, which reaches the Bayes-optimal error for the Gaussian teacher.

It is the algorithm of Maillard, Troiani, Martin, Krzakala and Zdeborová (NeurIPS 2024), in units
where the teacher's scale is 1 and a label is y = tr ZA* + noise, with Z = M/√d. A round is

    e ← y − tr ZA + b·e                  their y − ω; the last term is Onsager's
    R = A + Σ e·Z/(2ad)                  which is like A* + √ξ·GOE, for ξ = mean(e²)/(4a)
    A ← the best estimate of A* from R,  b ← that estimate's expected mse over 2aξ

Both e and A are damped. The paper carries the variance V + Δ of e along, where we measure it. As
d → ∞ that is the same, but at finite d it meets a large residual with more trust, and can run away.
"""

import numpy as np

from qsweep._util.array_types import Array
from qsweep._util.errors import QsweepError
from qsweep.devices.numpy_device import to_host
from qsweep.engines.objectives.objective import Point
from qsweep.engines.solvers.base_solver import Reached, Solver, State, fields
from qsweep.engines.state.stopping import StallTests
from qsweep.engines.state.task import Task
from qsweep.theory.noisy_spectrum import NoisySpectrum

REST = 1e-4  # the most that a round changes at a fixed point: of A's expected error, and of e
LEAST_XI, MOST_XI = 1e-9, 1e9  # beyond which rounding spoils the spectrum
# A damping of θ takes 1 − θ of a change: e takes its `share`, and A its `step`.
USUAL_SHARE, LEAST_STEP = 0.5, 0.1
WINDOW = 20  # rounds over which A's path is judged
_PROGRESS = [(name, "f8") for name in ("onsager", "share", "step", "path", "last_path")]


class Amp(Solver):
    stall_tests = StallTests(overfits=False)

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        instance, ensemble = task.instance, task.instance._ensemble
        if not instance._follows_law:
            raise QsweepError("amp must know the teacher's prior, so it needs an Instance.draw")
        self.objective = task.objective.for_many_products()
        self._device = device = self.objective.device
        d, self._scale = instance.d, ensemble.teacher_scale
        self._kappa_star, self._ratio = ensemble.m_star / d, instance.n / d**2
        # All but one teacher in 10⁵ have their eigenvalues below this.
        self._ceiling = (1 + (d**0.5 + 5) / ensemble.m_star**0.5) ** 2
        self._labels = self.objective.data.labels / (self._scale * d**0.5)
        self._estimate, self._move, self._anchor = device.eye(d), device.zeros(d, d), device.eye(d)
        self._residuals, self._record = device.zeros(instance.n), np.zeros(1, _PROGRESS)
        self._record[0] = 0.0, USUAL_SHARE, 1.0, 0.0, np.inf
        # Rank-one labels are centred ones plus tr A*, which is unknown: so their mean is not used.
        centred, sensing = ensemble.operator.zero_mean, self.objective.sensing
        self._mean_sample = None if centred else sensing.adjoint(self._residuals + 1)

    def state(self) -> State:
        matrices = {"estimate": self._estimate, "move": self._move, "anchor": self._anchor}
        return fields(self._record) | matrices | {"residuals": self._residuals}

    def point(self) -> Point:
        return Point(self.objective, None, self._scale * self._estimate)

    def advance(self, until: float) -> Reached | str:
        if until > self.task.time:
            at_rest = self._round()
            self.task.time += 1
            if at_rest:
                return "stalled"
        return Reached(self.point(), thorough=False)

    def _round(self) -> bool:
        """Whether it began at a fixed point, which is judged as if there were no damping."""
        now, device, d = self._record[0], self._device, len(self._estimate)
        share, old = float(now["share"]) if self.task.time else 1.0, self._residuals
        aim = old + share * (self._labels + float(now["onsager"] - 1) * old)
        residuals, pull = self.objective.products.residuals(share / d**0.5 * self._estimate, aim)
        if self._mean_sample is not None:
            pull, residuals = (
                pull - residuals.mean() * self._mean_sample,
                residuals - residuals.mean(),
            )
        size = device.norm(residuals)
        xi = min(max((size / (2 * self._ratio * d)) ** 2, LEAST_XI), MOST_XI)
        spectrum = NoisySpectrum(self._kappa_star, xi)
        values, vectors = device.xp.linalg.eigh(self._estimate + d**0.5 / 2 * pull)
        values = np.clip(spectrum.denoise(to_host(values)), 0, self._ceiling)
        factor = vectors * device.put(np.sqrt(values))
        move, error = factor @ factor.T - self._estimate, spectrum.posterior_mse()
        expected = (d * max(error, 0.0)) ** 0.5
        at_rest = device.norm(move) <= REST * expected
        at_rest &= device.norm(residuals - old) <= REST * share * size
        self._adapt(move)
        self._estimate += float(now["step"]) * move
        self._residuals[:], self._move[:] = residuals, move
        now["onsager"] = error / (2 * self._ratio * xi)
        return at_rest

    def _adapt(self, move: Array) -> None:
        """Slow A if it swings back or circles, and hardly settles. Let it go if it goes straight.

        It circles where the denoiser is steep and e lags behind, so e is then hastened too.
        """
        now, device = self._record[0], self._device
        length, last = device.norm(move), device.norm(self._move)
        swings = device.dot(move, self._move) < -0.3 * length * last and length > 0.9 * last
        factor = 0.7 if swings and self.task.time > 1 else 1.0
        if (self.task.time + 1) % WINDOW == 0:
            gone = device.norm(self._estimate - self._anchor)
            if gone < 0.5 * now["path"] and now["path"] > 0.7 * now["last_path"]:
                factor, now["share"] = 0.5 * factor, min(1.4 * now["share"], 1)
            elif gone > 0.9 * now["path"]:
                factor *= 1.3
            self._anchor[:], now["last_path"], now["path"] = self._estimate, now["path"], 0.0
        now["step"] = min(max(factor * now["step"], LEAST_STEP), 1)
        now["path"] += now["step"] * length
